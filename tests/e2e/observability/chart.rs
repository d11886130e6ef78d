//! The chart under real Helm. Every other test runs the daemon with its role and settings.

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};
use windlass_sim::kube_api::documents;
use windlass_sim::manifests::pool;
use windlass_sim::{Object, Scenario, Testbed, tools, wait};

use crate::WINDLASS;

const CRD: &str = "nodepools.karpenter.sh";
const OPTIONAL: &str = "dashboards.enabled=true,networkPolicy.enabled=true";

async fn helm(bed: &Testbed, command: &str, values: &str) -> Result<String> {
    let required = format!(
        "clusterId={},clientId=test,image.repository=windlass",
        bed.azure.cluster().id()
    );
    let arguments: Vec<_> = command.split(' ').collect();
    let mut helm = bed.tool("helm", &arguments)?;
    helm.arg(tools::repository().join("charts/windlass"));
    helm.args([
        "--namespace",
        "windlass",
        "--set",
        &required,
        "--set",
        values,
    ]);
    tools::output(helm).await
}

/// Runs a command as the pod would: under the chart's ServiceAccount, in its namespace.
async fn in_pod(bed: &Testbed, args: &[&str]) -> Result<String> {
    let (mut access, path) = (
        bed.control_plane.access().clone(),
        bed.dir.join("pod.kubeconfig"),
    );
    access.token = bed.kube.service_account_token("windlass/windlass").await?;
    access.write_kubeconfig(&path)?;
    let mut command = bed.windlass(args);
    command
        .env("KUBECONFIG", path)
        .env("SYSTEM_NAMESPACE", "windlass");
    tools::output(command).await
}

/// The API server says in each reply which FlowSchema the request fell under.
async fn check_lease_priority(bed: &Testbed) -> Result<()> {
    let file = kube::config::Kubeconfig::read_from(bed.dir.join("pod.kubeconfig"))?;
    let config = kube::Config::from_custom_kubeconfig(file, &Default::default()).await?;
    let client = kube::Client::try_from(config)?;
    let schema = bed.kube.get("flowschemas", "windlass-lease").await?;
    let lease =
        "/apis/coordination.k8s.io/v1/namespaces/kube-system/leases/karpenter-leader-election";
    wait::until(
        "the Lease to be read under the chart's FlowSchema",
        async || {
            let request = http::Request::get(lease).body(kube::client::Body::empty())?;
            let reply = client.send(request).await?;
            let matched = reply.headers().get("x-kubernetes-pf-flowschema-uid");
            ensure!(
                matched.is_some_and(|uid| uid == schema.text("/metadata/uid")),
                "{matched:?}"
            );
            Ok(())
        },
    )
    .await
}

async fn check_rendering(bed: &Testbed) -> Result<()> {
    helm(bed, "lint --strict", OPTIONAL).await?;
    let values = "crds.install=false,serviceMonitor.enabled=true,serviceMonitor.apiGroup=azmonitoring.coreos.com,\
                  prometheusRule.enabled=true,prometheusRule.grafanaUrl=https://grafana.test/,settings.KUBE_CLIENT_QPS=1000000";
    let objects = documents(&helm(bed, "template nodes", values).await?)?;
    let find = |kind: &str| {
        objects
            .iter()
            .find(|object| object["kind"] == kind)
            .with_context(|| format!("no {kind}"))
    };
    let (monitor, service) = (find("ServiceMonitor")?, find("Service")?);
    ensure!(monitor["apiVersion"] == "azmonitoring.coreos.com/v1");
    ensure!(
        service.label(monitor.text("/spec/jobLabel")) == "windlass",
        "the rules expect job=windlass"
    );
    let rules = include_str!("../../../alerts/prometheus.yaml")
        .replace(": /d/", ": https://grafana.test/d/");
    ensure!(find("PrometheusRule")?["spec"] == documents(&rules)?[0]);
    let env = find("Deployment")?.items("/spec/template/spec/containers/0/env");
    ensure!(
        env.contains(&json!({"name": "KUBE_CLIENT_QPS", "value": "1000000"})),
        "{env:?}"
    );

    let longest = format!("template {}", "a".repeat(53));
    let values =
        "crds.install=false,extraVolumes=null,autoscaler.enabled=true,autoscaler.tlsSecret=tls";
    for object in documents(&helm(bed, &longest, values).await?)? {
        ensure!(object.name().len() <= 63, "{} is too long", object.name());
    }

    for (values, named) in [
        ("replica=3", "replica"),
        ("clusterId=my-cluster", "clusterId"),
        ("settings.AZURE_CLIENT_SECRET=x", "extraEnv"),
        ("settings.METRICS_PORT=9000", "METRICS_PORT"),
        ("settings.DISABLE_LEADER_ELECTION=true", "replicas=1"),
    ] {
        let refusal = helm(bed, "template windlass", values)
            .await
            .err()
            .with_context(|| format!("{values} passed"))?;
        ensure!(refusal.to_string().contains(named), "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn the_chart_installs_upgrades_its_crds_and_leaves_them_behind() -> Result<()> {
    let bed = Testbed::with_crds(WINDLASS, Scenario::brisk(), "").await?;
    check_rendering(&bed).await?;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    bed.apply([json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "windlass", "labels": labels}})]).await?;
    helm(&bed, "install windlass", OPTIONAL).await?;

    // The pods exist only if Pod Security admitted them.
    let identified = |pod: &Value| pod.label("azure.workload.identity/use") == "true";
    bed.kube.await_count("pods", 2, identified).await?;
    let board = bed
        .kube
        .get("configmaps", "windlass/windlass-dashboard-azure")
        .await?;
    ensure!(board["data"]["windlass-azure.json"] == include_str!("../../../dashboards/azure.json"));
    bed.apply([pool("kept", json!({}))]).await?;
    ensure!(
        in_pod(&bed, &["doctor"])
            .await?
            .contains("OK    kubernetes-permissions")
    );
    ensure!(in_pod(&bed, &["status"]).await?.contains("kept"));
    check_lease_priority(&bed).await?;
    let may = async |verb, resource| {
        let spec = json!({"user": "system:serviceaccount:windlass:windlass", "resourceAttributes": {"verb": verb, "resource": resource}});
        let review = json!({"apiVersion": "authorization.k8s.io/v1", "kind": "SubjectAccessReview", "spec": spec});
        let path = "/apis/authorization.k8s.io/v1/subjectaccessreviews";
        anyhow::Ok(
            bed.kube
                .send(Method::POST, path, "application/json", &review)
                .await?["status"]["allowed"]
                == true,
        )
    };
    ensure!(
        may("delete", "nodes").await?
            && !may("get", "secrets").await?
            && !may("create", "pods").await?
    );

    // As if an older chart had installed a CRD with other columns.
    let mut older = bed.kube.get("customresourcedefinitions", CRD).await?;
    let current = older["spec"].clone();
    older["spec"]["versions"][0]["additionalPrinterColumns"] = json!([]);
    bed.kube
        .patch(
            "customresourcedefinitions",
            CRD,
            json!({"spec": older["spec"]}),
        )
        .await?;
    let force = if helm(&bed, "upgrade --help", OPTIONAL)
        .await?
        .contains("--force-conflicts")
    {
        " --force-conflicts"
    } else {
        ""
    };
    helm(&bed, &format!("upgrade{force} windlass"), OPTIONAL).await?;
    ensure!(bed.kube.get("customresourcedefinitions", CRD).await?["spec"] == current);

    tools::output(bed.tool(
        "helm",
        &["uninstall", "windlass", "--namespace", "windlass"],
    )?)
    .await?;
    bed.kube
        .await_gone("deployments", "windlass/windlass")
        .await?;
    ensure!(
        !bed.kube
            .get("customresourcedefinitions", CRD)
            .await?
            .is_deleting()
    );
    ensure!(!bed.kube.get("nodepools", "kept").await?.is_deleting());
    bed.show_logs(false);
    Ok(())
}

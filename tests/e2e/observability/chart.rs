//! The chart under real Helm. Every other test runs the daemon with its role and settings.

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};
use windlass_sim::kube_api::documents;
use windlass_sim::manifests::pool;
use windlass_sim::{Object, Scenario, Testbed, tools, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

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
        ("settings.LOG_LEVL=debug", "Did you mean LOG_LEVEL?"),
        ("settings.OTEL_EXPORTER_OTLP_ENDPONT=x", "OTLP_ENDPOINT?"),
        ("clientId=", "clientId"),
        ("serviceAccount.create=false", "serviceAccount.name"),
        (r"commonLabels.app\.kubernetes\.io/name=x", "selects"),
        (
            "podDisruptionBudget.minAvailable=1,podDisruptionBudget.maxUnavailable=0",
            "only one",
        ),
        (
            "prometheusRule.alerts.WindlassChrun.enabled=false",
            "WindlassChurn?",
        ),
        ("prometheusRule.alerts.WindlassChurn.enable=false", "enable"),
        (
            "prometheusRule.alerts.WindlassChurn.thresholds.move=1",
            "moves?",
        ),
        (
            "prometheusRule.alerts.WindlassSyncStale.thresholds.age=5",
            "a duration",
        ),
        (
            "prometheusRule.alerts.WindlassCeilingNear.thresholds.headroom=10",
            "a fraction",
        ),
    ] {
        let refusal = helm(bed, "template windlass", values)
            .await
            .err()
            .with_context(|| format!("{values} passed"))?;
        ensure!(refusal.to_string().contains(named), "{refusal}");
    }
    Ok(())
}

/// Each of the usual values reaches every object that it concerns.
async fn check_customizing(bed: &Testbed) -> Result<()> {
    let values = "commonLabels.team=nodes,podLabels.team=nodes,serviceAccount.create=false,serviceAccount.name=mine,\
        podDisruptionBudget.minAvailable=50%,settings.OTEL_TRACES_SAMPLER=always_off,settings.RUST_LOG=info,\
        dashboards.enabled=true,networkPolicy.enabled=true,\
        serviceMonitor.enabled=true,serviceMonitor.metricRelabelings[0].action=drop,\
        prometheusRule.enabled=true,prometheusRule.alertLabels.route=nodes,\
        prometheusRule.alerts.WindlassChurn.enabled=false,\
        prometheusRule.alerts.WindlassNodeReadyBudgetBurn.thresholds.target=0.95,\
        prometheusRule.alerts.WindlassProvisioningStuck.for=3m,\
        prometheusRule.alerts.WindlassProvisioningStuck.labels.severity=warning,\
        prometheusRule.alerts.WindlassProvisioningStuck.thresholds.age=20m";
    let objects = documents(&helm(bed, "template windlass", values).await?)?;
    let mut rules = Vec::new();
    for object in &objects {
        ensure!(object.label("team") == "nodes", "{}", object.name());
        let spec = &object["spec"];
        let is_right = match object.text("/kind") {
            "ServiceAccount" => false,
            "RoleBinding" | "ClusterRoleBinding" => object["subjects"][0]["name"] == "mine",
            "FlowSchema" => spec.text("/rules/0/subjects/0/serviceAccount/name") == "mine",
            "PodDisruptionBudget" => {
                spec["minAvailable"] == "50%" && spec["maxUnavailable"].is_null()
            }
            "ServiceMonitor" => spec.text("/endpoints/0/metricRelabelings/0/action") == "drop",
            "Deployment" => {
                let pod = &spec["template"]["spec"];
                pod["serviceAccountName"] == "mine"
                    && pod["topologySpreadConstraints"][0]["labelSelector"] == spec["selector"]
                    && (pod.items("/containers/0/env"))
                        .contains(&json!({"name": "AZURE_CLIENT_ID", "value": "test"}))
            }
            "PrometheusRule" => {
                let file = bed.dir.join("chart-rules.json");
                std::fs::write(&file, spec.to_string())?;
                let mut promtool = bed.tool("promtool", &["check", "rules"])?;
                promtool.arg(file);
                tools::output(promtool).await?;
                rules.extend(
                    spec.items("/groups")
                        .iter()
                        .flat_map(|it| it.items("/rules")),
                );
                true
            }
            _ => true,
        };
        ensure!(is_right, "{object:#}");
    }
    let named = |name: &str| {
        let found = rules
            .iter()
            .find(|it| it["alert"] == name || it["record"] == name);
        found.with_context(|| format!("no rule {name}"))
    };
    let stuck = named("WindlassProvisioningStuck")?;
    ensure!(
        stuck["labels"] == json!({"route": "nodes", "severity": "warning"})
            && stuck["for"] == "3m"
            && stuck.text("/expr").ends_with("> 1200")
            && stuck.text("/annotations/summary").contains("20m"),
        "{stuck:#}"
    );
    for rule in [
        "WindlassNodeReadyBudgetBurn",
        "slo:windlass_error_budget:ratio",
    ] {
        ensure!(named(rule)?.text("/expr").contains("(1 - 0.95)"), "{rule}");
    }
    ensure!(named("WindlassChurn").is_err());
    ensure!(
        rules
            .iter()
            .all(|it| it["alert"].is_string() == (it["labels"]["route"] == "nodes"))
    );
    Ok(())
}

#[test]
fn the_manual_lists_every_alert_with_its_thresholds() -> Result<()> {
    let rules = documents(include_str!("../../../charts/windlass/files/rules.yaml"))?;
    let manual = include_str!("../../../docs/alerts.md");
    for (alert, thresholds) in rules[0]["thresholds"]
        .as_object()
        .context("no thresholds")?
    {
        let row = manual
            .lines()
            .find(|row| row.starts_with(&format!("| [{alert}]")));
        let row = row.with_context(|| format!("{alert} has no row"))?;
        for (name, default) in thresholds.as_object().into_iter().flatten() {
            let entry = format!("`{name}: {}`", default.to_string().trim_matches('"'));
            ensure!(row.contains(&entry), "{alert} lacks {entry}");
        }
    }
    Ok(())
}

#[tokio::test]
async fn the_chart_installs_upgrades_its_crds_and_leaves_them_behind() -> Result<()> {
    let bed = Testbed::with_crds(WINDLASS, Scenario::brisk(), "").await?;
    check_rendering(&bed).await?;
    check_customizing(&bed).await?;
    let labels = json!({"pod-security.kubernetes.io/enforce": "restricted"});
    bed.apply([json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "windlass", "labels": labels}})]).await?;
    helm(&bed, "install windlass", OPTIONAL).await?;

    // The pods exist only if Pod Security admitted them.
    let identified = |pod: &Value| pod.label("azure.workload.identity/use") == "true";
    bed.kube.await_count("pods", 2, identified).await?;
    runbook("WindlassDown")
        .shows(&bed, &["0/1 Pending"])
        .await?;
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

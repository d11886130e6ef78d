//! Moving in: from Karpenter's Deployment to a dry run on classes that nobody has judged.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::kube_api::documents;
use windlass_sim::manifests::{class, deployment, pool};
use windlass_sim::{Object, Scenario, Testbed, tools, wait};

use crate::WINDLASS;

const TOKEN: &str = "abcdef.0123456789abcdef";

fn karpenter(bed: &Testbed) -> Result<[Value; 3]> {
    let id = bed.azure.cluster().id();
    let part = |index| id.split('/').nth(index).context("a short cluster ID");
    let env = [
        ("AZURE_SUBSCRIPTION_ID", part(2)?),
        ("ARM_RESOURCE_GROUP", part(4)?),
        ("CLUSTER_NAME", part(8)?),
        ("KUBELET_BOOTSTRAP_TOKEN", TOKEN),
        ("PROVISION_MODE", "aksscriptless"),
        ("FEATURE_GATES", "ReservedCapacity=false,NodeRepair=true"),
    ];
    let container = json!({
        "name": "controller",
        "image": "karpenter",
        "env": env.map(|(name, value)| json!({"name": name, "value": value})),
        "envFrom": [{"configMapRef": {"name": "karpenter"}}],
    });
    let labels = json!({"app.kubernetes.io/name": "karpenter"});
    let metadata = json!({
        "name": "karpenter", "namespace": "kube-system", "labels": labels,
        "annotations": {"azure.workload.identity/client-id": "theirs"},
    });
    // To Helm, a bare `yes` is a boolean.
    let pod = json!({"serviceAccountName": "karpenter", "nodeSelector": {"system": "yes"}, "containers": [container]});
    let template = json!({"metadata": {"labels": labels}, "spec": pod});
    let spec = json!({"replicas": 0, "selector": {"matchLabels": labels}, "template": template});
    Ok([
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata}),
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": {"ADDITIONAL_TAGS": "team=a"}}),
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}),
    ])
}

/// The variables that the chart gives windlass under the values that `migrate values` prints.
async fn migrated_settings(bed: &Testbed) -> Result<Vec<Value>> {
    let migrate = || tools::output(bed.windlass(&["migrate", "values"]));
    let refusal = migrate().await.err().context("it found a Karpenter")?;
    ensure!(
        refusal.to_string().contains("auto-provisioning"),
        "{refusal}"
    );

    bed.apply(karpenter(bed)?).await?;
    let (values, file) = (migrate().await?, bed.dir.join("values.yaml"));
    ensure!(
        !values.contains(TOKEN) && values.contains("plain VMs"),
        "{values}"
    );
    std::fs::write(&file, &values)?;
    let mut helm = bed.tool("helm", &["template", "windlass", "--values"])?;
    helm.arg(file)
        .arg(tools::repository().join("charts/windlass"));
    let objects = documents(&tools::output(helm).await.context(values)?)?;
    let rendered = objects.iter().find(|object| object["kind"] == "Deployment");
    let pod = &rendered.context("no Deployment")?["spec"]["template"]["spec"];
    ensure!(pod["nodeSelector"]["system"] == "yes", "{pod}");
    Ok(pod.items("/containers/0/env").to_vec())
}

#[tokio::test]
async fn karpenters_values_render_and_the_dry_run_needs_no_stored_status() -> Result<()> {
    let mut scenario = Scenario::brisk();
    scenario.azure.cluster.auto_provisioning = true;
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let env = migrated_settings(&bed).await?;
    let carried = [
        "AZURE_CLUSTER_ID",
        "ADDITIONAL_TAGS",
        "FEATURE_GATES",
        "DRY_RUN",
    ];
    let carried: Vec<_> = (env.iter().map(|it| (it.text("/name"), it.text("/value"))))
        .filter(|(name, _)| carried.contains(name))
        .collect();
    ensure!(
        carried.len() == 4 && carried.contains(&("DRY_RUN", "true")),
        "{env:?}"
    );

    let classless = json!({"template": {"spec": {"nodeClassRef": {"name": "missing"}}}});
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        pool("fixed", json!({"replicas": 2})),
        pool("classless", classless),
        deployment("web", 31, "1", json!({})),
        deployment("huge", 2, "9000", json!({})),
    ])
    .await?;
    let daemon = bed.daemon().brisk().dry_run().envs(carried).start().await?;
    wait::until("the dry run's report", async || {
        let (metrics, log) = (daemon.metrics().await?, daemon.log());
        let nodes = |pool| metrics.sum("windlass_dry_run_nodes", &[("pool", pool)]);
        let left_out = metrics.sum("windlass_dry_run_unschedulable_pods", &[]);
        ensure!(
            nodes("main") == 31.0 && nodes("fixed") == 2.0 && left_out == 2.0,
            "{log}"
        );
        for words in [
            "in NodePool main, for 11 pods",
            "such as default/huge-",
            "AKSNodeClass missing does not exist",
        ] {
            ensure!(log.contains(words), "no {words:?} in {log}");
        }
        Ok(())
    })
    .await?;
    ensure!(
        daemon
            .requests()
            .iter()
            .all(|call| !call.is_write() && call.status != 403)
    );
    ensure!(
        bed.azure
            .requests()
            .iter()
            .all(|call| !call.operation.is_write())
    );
    bed.show_logs(false);
    Ok(())
}

//! A Karpenter that runs without the shared Lease.

use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::json;
use windlass_sim::manifests::{class, deployment, pod, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

/// Waits until the daemon says that it yields, and sees that a new pod then causes no write.
async fn yields(bed: &Testbed, daemon: &Daemon, words: &str, replicas: usize) -> Result<()> {
    let says_so = |event: &serde_json::Value| {
        event["reason"] == "RivalProvisioner" && event.text("/message").contains(words)
    };
    bed.kube.await_count("events", 1, says_so).await?;
    runbook("WindlassRivalProvisioner")
        .shows(bed, &[words])
        .await?;
    assert_eq!(
        daemon
            .metrics()
            .await?
            .sum("windlass_rival_provisioner", &[]),
        1.0
    );
    let writes = || {
        let kubernetes = daemon
            .writes()
            .into_iter()
            .filter(|it| !it.path.contains("/events"));
        let azure = bed
            .azure
            .requests()
            .into_iter()
            .filter(|it| it.operation.is_write());
        (kubernetes.count(), azure.count())
    };
    let before = writes();
    bed.kube.scale("deployments", "web", replicas).await?;
    wait::throughout(Duration::from_secs(2), "no write", async || {
        ensure!(writes() == before, "{:?}", daemon.writes().last());
        Ok(())
    })
    .await
}

#[tokio::test]
async fn windlass_writes_nothing_while_karpenter_runs_or_writes_and_then_goes_on() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let launch = bed
        .daemon()
        .brisk()
        .elected()
        .env("RIVAL_QUIET_PERIOD", "6s");
    let daemon = launch.start().await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        deployment("web", 1, "1", json!({})),
    ])
    .await?;
    let claim = bed.await_claims(1).await?.remove(0);
    bed.await_running("web", 1).await?;
    let karpenter = |namespace: &str| {
        let mut pod = pod(
            "karpenter",
            "1m",
            json!({"nodeName": claim["status"]["nodeName"]}),
        );
        pod["metadata"]["namespace"] = namespace.into();
        pod["metadata"]["labels"] = json!({"app.kubernetes.io/name": "karpenter"});
        pod["spec"]["containers"][0]["env"] =
            json!([{"name": "DISABLE_LEADER_ELECTION", "value": "true"}]);
        pod
    };

    // A tenant's pod that only looks like Karpenter stays throughout, and stops nothing.
    bed.apply([karpenter("default"), karpenter("kube-system")])
        .await?;
    yields(&bed, &daemon, "pod kube-system/karpenter", 2).await?;
    bed.kube.delete("pods", "kube-system/karpenter").await?;
    bed.await_running("web", 2).await?;
    bed.await_claims(2).await?;

    // One that runs elsewhere shows only in what it writes.
    let path = "/apis/karpenter.sh/v1/nodepools/main?fieldManager=karpenter";
    let restamp =
        json!({"metadata": {"annotations": {"karpenter.sh/nodepool-hash-version": "v3"}}});
    bed.kube
        .send(
            Method::PATCH,
            path,
            "application/merge-patch+json",
            &restamp,
        )
        .await?;
    yields(&bed, &daemon, "has written NodePool main", 3).await?;
    bed.await_running("web", 3).await?;
    let claims = bed.await_claims(3).await?;
    assert!(claims.iter().any(|kept| kept.name() == claim.name()));
    assert_eq!(
        daemon
            .metrics()
            .await?
            .sum("windlass_rival_provisioner", &[]),
        0.0
    );
    bed.audit().await
}

#[tokio::test]
async fn karpenters_maintenance_window_holds_until_windlass_has_its_own() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let window = |namespace: &str, data: serde_json::Value| {
        let metadata = json!({"name": "upcoming-maintenance-window", "namespace": namespace});
        json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data})
    };
    let await_class = async |field: &str, words: &str| {
        wait::until(words, async || {
            let class = bed.kube.get("aksnodeclasses", "default").await?;
            ensure!(class["status"][field].to_string().contains(words));
            Ok(())
        })
        .await
    };
    let later = json!({
        "aksManagedNodeOSUpgradeSchedule-start": "2100-01-01T00:00:00Z",
        "aksManagedNodeOSUpgradeSchedule-end": "2100-01-01T02:00:00Z",
    });
    bed.apply([window("kube-system", later), class("default", json!({}))])
        .await?;
    let launch = bed.daemon().brisk().uncharted().envs([
        ("SYSTEM_NAMESPACE", "default"),
        ("CLASS_REFRESH_INTERVAL", "500ms"),
        ("IMAGE_REFRESH_INTERVAL", "1s"),
    ]);
    let _daemon = launch.start().await?;
    await_class("images", "/versions/").await?;

    bed.azure.publish_image("202601.07.0");
    await_class("conditions", "202601.07.0 waits").await?;
    bed.apply([window("default", json!({}))]).await?;
    await_class("images", "/versions/202601.07.0").await?;
    bed.audit().await
}

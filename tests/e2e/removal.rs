//! How nodes go: drained in order, within budgets, and only if they are ours.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};
use windlass_sim::azure::{Seed, Step, VmKind};
use windlass_sim::manifests::{class, daemon_set, deployment, pdb, pod, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, kubelet, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

/// Long enough for a brisk daemon to do what it must not.
const WHILE: Duration = Duration::from_secs(3);

/// The apps whose pods the daemon has evicted, in order.
fn evicted(daemon: &Daemon) -> Vec<String> {
    let granted = daemon
        .writes()
        .into_iter()
        .filter(|call| call.method == Method::POST && call.status == 201);
    let pod = |path: &str| {
        Some(
            path.strip_suffix("/eviction")?
                .rsplit('/')
                .next()?
                .split('-')
                .next()?
                .to_owned(),
        )
    };
    granted.filter_map(|call| pod(&call.path)).collect()
}

fn delete_was_sent(bed: &Testbed, node: &str) -> bool {
    bed.azure
        .changes()
        .iter()
        .any(|change| change.node_name == node && change.step == Step::DeleteRequested)
}

/// A pod put straight on a node, which no other node would take.
fn pinned(name: &str, node: &str, annotations: Value, priority_class: &str) -> Value {
    let mut pod = pod(
        name,
        "0",
        json!({"nodeName": node, "nodeSelector": {"nowhere": "else"}, "priorityClassName": priority_class}),
    );
    pod["metadata"]["annotations"] = annotations;
    pod
}

#[tokio::test]
async fn a_deleted_node_is_drained_in_order_and_waits_for_budgets_and_volumes() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let daemon = bed.daemon().brisk().start().await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        daemon_set("agent", "10m", json!({})),
        daemon_set(
            "vitalagent",
            "10m",
            json!({"template": {"spec": {"priorityClassName": "system-node-critical"}}}),
        ),
        deployment("web", 1, "1", json!({})),
        pdb("web", json!({"minAvailable": 1})),
    ])
    .await?;
    bed.await_running("web", 1).await?;
    let claim = bed.await_claims(1).await?.remove(0);
    let node = claim.text("/status/nodeName");
    let attachment = json!({
        "apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttachment", "metadata": {"name": "disk"},
        "spec": {"attacher": "disk.csi.azure.com", "nodeName": node, "source": {"persistentVolumeName": "data"}},
    });
    bed.apply([
        pinned("slow", node, json!({kubelet::SHUTDOWN: "2s"}), ""),
        pinned(
            "precious",
            node,
            json!({"karpenter.sh/do-not-disrupt": "true"}),
            "",
        ),
        pinned("vital", node, json!({}), "system-cluster-critical"),
        attachment,
    ])
    .await?;
    bed.kube.await_count("pods", 6, Object::is_ready).await?;

    bed.kube.delete("nodes", node).await?;
    bed.kube.await_gone("pods", "slow").await?;
    let draining = bed.kube.get("nodes", node).await?;
    assert!(draining.has_taint("karpenter.sh/disrupted"));
    assert_eq!(
        draining.label("node.kubernetes.io/exclude-from-external-load-balancers"),
        "karpenter"
    );
    wait::until("the claim to name what holds the drain", async || {
        let drained = bed
            .kube
            .get("nodeclaims", claim.name())
            .await?
            .condition("Drained")
            .clone();
        ensure!(
            drained["reason"] == "Draining" && drained.text("/message").contains("default/"),
            "{drained}"
        );
        Ok(())
    })
    .await?;
    wait::throughout(WHILE, "the PDB", async || {
        ensure!(evicted(&daemon) == ["slow"]);
        Ok(())
    })
    .await?;

    bed.kube.delete("poddisruptionbudgets", "web").await?;
    wait::until("web to go", async || {
        ensure!(evicted(&daemon).len() > 1);
        Ok(())
    })
    .await?;
    wait::throughout(WHILE, "do-not-disrupt", async || {
        ensure!(evicted(&daemon) == ["slow", "web"]);
        Ok(())
    })
    .await?;

    bed.kube
        .patch(
            "pods",
            "precious",
            json!({"metadata": {"annotations": null}}),
        )
        .await?;
    bed.kube
        .await_condition("nodeclaims", claim.name(), "VolumesDetached", "Unknown")
        .await?;
    assert_eq!(
        evicted(&daemon),
        ["slow", "web", "precious", "agent", "vital", "vitalagent"]
    );
    wait::throughout(WHILE, "the volume", async || {
        ensure!(!delete_was_sent(&bed, node));
        Ok(())
    })
    .await?;

    bed.kube.delete("volumeattachments", "disk").await?;
    bed.kube.await_gone("nodes", node).await?;
    bed.await_running("web", 1).await?;
    bed.await_claims(1).await?;
    bed.audit().await
}

#[tokio::test]
async fn empty_nodes_go_within_the_budget_and_a_grace_period_ends_a_drain() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let _daemon = bed.daemon().brisk().start().await?;
    let spec = json!({"template": {"spec": {"terminationGracePeriod": "3s"}}, "disruption": {"budgets": [{"nodes": "0"}]}});
    bed.apply([
        class("default", json!({})),
        pool("main", spec),
        deployment("web", 7, "1", json!({})),
    ])
    .await?;
    bed.await_running("web", 7).await?;
    let claims = bed.await_claims(7).await?;
    let [kept, busy] = [0, 1].map(|index| claims[index].text("/status/nodeName"));
    bed.kube
        .patch(
            "nodes",
            kept,
            json!({"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "true"}}}),
        )
        .await?;
    bed.apply([
        pinned("guarded", busy, json!({}), ""),
        pdb("guarded", json!({"minAvailable": 1})),
    ])
    .await?;
    bed.kube.scale("deployments", "web", 0).await?;
    bed.kube.await_count("pods", 1, |_| true).await?;
    wait::throughout(WHILE, "a budget of 0", async || {
        bed.has_claims(7).await.map(drop)
    })
    .await?;

    // The auditor holds the daemon to two at a time.
    bed.kube
        .patch(
            "nodepools",
            "main",
            json!({"spec": {"disruption": {"budgets": [{"nodes": "2"}]}}}),
        )
        .await?;
    let left = bed.await_claims(2).await?;
    assert!(
        left.iter()
            .all(|claim| [kept, busy].contains(&claim.text("/status/nodeName")))
    );

    bed.kube.delete("nodeclaims", claims[1].name()).await?;
    bed.await_claims(1).await?;
    bed.audit().await
}

#[tokio::test]
async fn orphans_are_drained_and_collected_and_other_machines_are_left_alone() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let cluster = bed.azure.cluster().name;
    let ours = |claim| Seed::karpenter(VmKind::Machine, &cluster, "main", claim);
    let idle = bed.azure.seed(ours("main-idle0"))?;
    let busy = bed.azure.seed(ours("main-busy0"))?;
    let foreign = bed.azure.seed(Seed {
        name: "by-hand".into(),
        ..Seed::default()
    })?;
    bed.apply([
        pinned("guarded", &busy.node_name, json!({}), ""),
        pdb("guarded", json!({"minAvailable": 1})),
    ])
    .await?;
    bed.await_running("guarded", 1).await?;
    let daemon = bed.daemon().brisk().start().await?;
    let machines = || {
        bed.azure
            .machines()
            .into_iter()
            .map(|machine| machine.name)
            .collect::<Vec<_>>()
    };

    bed.kube.await_gone("nodes", &idle.node_name).await?;
    wait::until("the busy orphan's taint", async || {
        bed.kube
            .get("nodes", &busy.node_name)
            .await?
            .has_taint("karpenter.sh/disrupted")
            .then_some(())
            .context("it has none")
    })
    .await?;
    runbook("WindlassLeakedMachines")
        .shows(&bed, &[&busy.node_name, "default/guarded"])
        .await?;
    wait::throughout(WHILE, "the PDB", async || {
        ensure!(!delete_was_sent(&bed, &busy.node_name));
        Ok(())
    })
    .await?;

    bed.kube.delete("poddisruptionbudgets", "guarded").await?;
    wait::until("only the foreign machine", async || {
        ensure!(machines() == [&*foreign.name], "{:?}", machines());
        Ok(())
    })
    .await?;
    assert_eq!(evicted(&daemon), ["guarded"]);
    bed.audit().await
}

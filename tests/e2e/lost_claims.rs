//! Claims that are lost by mistake, and readings from Azure that make a node look unowned.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind, Operation, Step};
use windlass_sim::manifests::{class, deployment, pdb, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, tools, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

const CRDS: &str = "customresourcedefinitions";
const CLAIM_CRD: &str = "nodeclaims.karpenter.sh";
const POOL_CRD: &str = "nodepools.karpenter.sh";
const CLASS_CRD: &str = "aksnodeclasses.karpenter.azure.com";

fn count(bed: &Testbed, step: Step) -> usize {
    bed.azure
        .changes()
        .iter()
        .filter(|it| it.step == step)
        .count()
}

/// The names of the `web` pods, once this many run.
async fn serving(bed: &Testbed, count: usize) -> Result<BTreeSet<String>> {
    let pods = bed.await_running("web", count).await?;
    Ok(pods.iter().map(|pod| pod.name().to_owned()).collect())
}

async fn await_gauge(daemon: &Daemon, name: &str, value: f64) -> Result<()> {
    wait::until(&format!("{name} to be {value}"), async || {
        let found = daemon.metrics().await?.sum(name, &[]);
        ensure!(found == value, "it is {found}");
        Ok(())
    })
    .await
}

/// Makes the claim own its Node, as Karpenter and earlier releases do.
async fn own_node(bed: &Testbed, claim: &Value) -> Result<()> {
    let owner = json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "name": claim.name(), "uid": claim["metadata"]["uid"]});
    let patch = json!({"metadata": {"ownerReferences": [owner]}});
    bed.kube
        .patch("nodes", claim.text("/status/nodeName"), patch)
        .await
        .map(drop)
}

async fn force_delete(bed: &Testbed, claim: &Value) -> Result<()> {
    bed.kube.delete("nodeclaims", claim.name()).await?;
    let released = json!({"metadata": {"finalizers": null}});
    bed.kube
        .patch("nodeclaims", claim.name(), released)
        .await
        .map(drop)
}

fn from_backup(claim: &Value) -> Value {
    let mut restored =
        json!({"apiVersion": "karpenter.sh/v1", "kind": "NodeClaim", "spec": claim["spec"]});
    for field in ["name", "labels", "annotations", "finalizers"] {
        restored["metadata"][field] = claim["metadata"][field].clone();
    }
    restored
}

#[tokio::test]
async fn working_nodes_outlive_their_crds_and_are_adopted_when_those_return() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let launch = bed.daemon().brisk().env("ORPHAN_GRACE_PERIOD", "1s");
    let mut daemon = launch.start().await?;
    let definitions = tools::output(bed.windlass(&["crds"])).await?;
    let objects = || [class("default", json!({})), pool("main", json!({}))];
    bed.apply(objects()).await?;
    bed.apply([deployment("web", 2, "1", json!({}))]).await?;
    let pods = serving(&bed, 2).await?;
    let claims = bed.await_claims(2).await?;

    // The pools go first, and Kubernetes deletes their claims.
    bed.kube.delete(CRDS, POOL_CRD).await?;
    bed.kube.await_count("nodeclaims", 0, |_| true).await?;
    await_gauge(&daemon, "windlass_unclaimed_nodes", 2.0).await?;
    await_gauge(&daemon, "windlass_missing_crds", 1.0).await?;
    bed.kube.await_gone(CRDS, POOL_CRD).await?;
    bed.kube.apply(&definitions).await?;
    bed.apply(objects()).await?;
    let adopted = bed.await_claims(2).await?;
    for (old, new) in claims.iter().zip(&adopted) {
        assert_eq!((old.name(), &old["spec"]), (new.name(), &new["spec"]));
    }

    // The other two go while windlass is down, and it restarts again while they are gone.
    daemon.kill();
    own_node(&bed, &adopted[0]).await?;
    for crd in [CLASS_CRD, CLAIM_CRD] {
        bed.kube.delete(CRDS, crd).await?;
    }
    bed.kube
        .await_count("nodeclaims", 2, Object::is_deleting)
        .await?;
    daemon.respawn()?;
    for crd in [CLASS_CRD, CLAIM_CRD] {
        bed.kube.await_gone(CRDS, crd).await?;
    }
    daemon.kill();
    daemon.respawn()?;
    bed.kube.apply(&definitions).await?;
    bed.apply(objects()).await?;
    let adopted = bed.await_claims(2).await?;
    await_gauge(&daemon, "windlass_unclaimed_nodes", 0.0).await?;
    assert!(adopted.iter().all(|claim| !claim.is("Drifted")));
    assert_eq!(serving(&bed, 2).await?, pods);
    assert_eq!(
        [Step::Created, Step::DeleteRequested].map(|step| count(&bed, step)),
        [2, 0]
    );

    bed.kube.delete("nodeclaims", adopted[0].name()).await?;
    bed.kube
        .await_gone("nodes", adopted[0].text("/status/nodeName"))
        .await?;
    bed.await_running("web", 2).await?;
    bed.kube.delete("deployments", "web").await?;
    bed.kube.delete("nodepools", "main").await?;
    bed.await_claims(0).await?;
    bed.audit().await
}

#[tokio::test]
async fn forced_deletions_cause_no_outage_and_a_node_without_a_claim_goes_voluntarily() -> Result<()>
{
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let launch = bed.daemon().brisk().env("ORPHAN_GRACE_PERIOD", "3s");
    let mut daemon = launch.start().await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({"disruption": {"budgets": [{"nodes": "1"}]}})),
        deployment("web", 5, "1", json!({})),
        pdb("web", json!({"maxUnavailable": 0})),
    ])
    .await?;
    let pods = serving(&bed, 5).await?;
    let claims = bed.await_claims(5).await?;
    let [collected, unrestored, retagged] = [0, 1, 2].map(|index| &claims[index]);

    daemon.kill();
    own_node(&bed, collected).await?;
    for claim in &claims {
        force_delete(&bed, claim).await?;
    }
    bed.kube
        .await_count("nodes", 1, Object::is_deleting)
        .await?;
    daemon.restart().await?;
    await_gauge(&daemon, "windlass_orphan_collection_halted", 1.0).await?;
    runbook("WindlassClaimsLost")
        .shows(&bed, &[unrestored.name(), "does not exist. The node stays"])
        .await?;
    let others = claims.iter().filter(|claim| *claim != unrestored);
    bed.apply(others.map(from_backup)).await?;
    bed.kube
        .await_count("nodeclaims", 4, |it| {
            it.is_ready() && it.name() != unrestored.name()
        })
        .await?;
    let tag = "karpenter.azure.com_aksmachine_nodeclaim";
    bed.azure.add_tag(retagged.name(), tag, "another")?;

    // Two nodes are to be replaced, and the PodDisruptionBudget lets neither go.
    let drifted = bed
        .kube
        .await_count("nodeclaims", 2, |it| it.is("Drifted"))
        .await?;
    assert!(
        drifted
            .iter()
            .map(Object::name)
            .eq([collected.name(), unrestored.name()])
    );
    wait::throughout(Duration::from_secs(3), "the nodes", async || {
        let nodes = bed.kube.list("nodes").await?;
        ensure!(
            !nodes
                .iter()
                .any(|node| node.has_taint("karpenter.sh/disrupted"))
        );
        ensure!(count(&bed, Step::DeleteRequested) == 0);
        Ok(())
    })
    .await?;
    assert_eq!(serving(&bed, 5).await?, pods);

    bed.kube
        .patch(
            "poddisruptionbudgets",
            "web",
            json!({"spec": {"maxUnavailable": 1}}),
        )
        .await?;
    for claim in [collected, unrestored] {
        bed.kube
            .await_gone("nodes", claim.text("/status/nodeName"))
            .await?;
    }
    bed.await_claims(5).await?;
    assert_eq!(serving(&bed, 5).await?.intersection(&pods).count(), 3);

    bed.azure.add_tag(retagged.name(), tag, retagged.name())?;
    bed.kube.delete("poddisruptionbudgets", "web").await?;
    bed.kube.delete("nodepools", "main").await?;
    bed.await_claims(0).await?;
    bed.audit().await
}

#[tokio::test]
async fn booting_nodes_are_no_strays_and_creates_that_nobody_needs_are_dropped() -> Result<()> {
    let mut scenario = Scenario::brisk();
    scenario.kubernetes.daemon_sets = false;
    scenario.azure.switches.list_lag = Duration::from_secs(60);
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let launch = bed.daemon().brisk().env("ORPHAN_GRACE_PERIOD", "1s");
    let launch = launch.env("MACHINE_LIST_LAG", "60s");
    let daemon = launch.env("MACHINE_LIST_INTERVAL", "1s").start().await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        deployment("web", 12, "1", json!({})),
    ])
    .await?;
    bed.await_running("web", 12).await?;
    bed.await_claims(12).await?;
    assert!(
        daemon
            .writes()
            .iter()
            .all(|call| call.method != http::Method::DELETE)
    );

    let throttle = Fault::new(FaultKind::Throttle).operation(Operation::PutMachine);
    bed.azure.add_fault(throttle.delay(Duration::from_secs(6)));
    bed.kube.scale("deployments", "web", 22).await?;
    let throttled = |claim: &Value| claim.condition("Launched")["reason"] == "Throttled";
    bed.kube.await_count("nodeclaims", 10, throttled).await?;
    bed.kube.scale("deployments", "web", 14).await?;
    bed.kube.await_count("nodeclaims", 14, |_| true).await?;
    bed.azure.clear_faults();
    bed.await_running("web", 14).await?;
    bed.await_claims(14).await?;
    assert_eq!(count(&bed, Step::Created), 14);
    bed.audit().await
}

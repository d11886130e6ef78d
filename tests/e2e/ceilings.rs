//! The pod range and subnets limit what is bought, and cluster kinds in doubt are named.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Cidr, Step};
use windlass_sim::manifests::{claim, class, deployment, pool};
use windlass_sim::{Object, Scenario, Testbed, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

fn in_pool(name: &str, replicas: usize) -> Value {
    let spec = json!({"template": {"spec": {"nodeSelector": {"karpenter.sh/nodepool": name}}}});
    deployment(name, replicas, "1", spec)
}

/// Waits for an event on an object whose name starts so, with `words` in its reason or message.
async fn await_told(bed: &Testbed, object: &str, words: &str) -> Result<()> {
    wait::until(&format!("{object} to be told of {words}"), async || {
        let events = bed.kube.list("events").await?;
        ensure!(events.iter().any(|event| {
            event.text("/involvedObject/name").starts_with(object)
                && format!("{}: {}", event.text("/reason"), event.text("/message")).contains(words)
        }));
        Ok(())
    })
    .await
}

/// Fails if Azure was ever asked for more machines than this, or failed one.
fn ensure_bought(bed: &Testbed, most: usize) -> Result<()> {
    let changes = bed.azure.changes();
    let created = changes.iter().filter(|it| it.step == Step::Created).count();
    let failed = changes.iter().any(|it| matches!(it.step, Step::Failed(_)));
    ensure!(
        created <= most && !failed,
        "{created} created; failures: {failed}"
    );
    Ok(())
}

#[tokio::test]
async fn no_machine_is_bought_past_the_pod_range_or_a_subnet() -> Result<()> {
    let mut scenario = Scenario::brisk().with_few_sizes();
    let cluster = &mut scenario.azure.cluster;
    // Eight nodes, of which the system pool has one.
    cluster.pod_cidr = Cidr::new([10, 244, 0, 0], 21);
    (cluster.custom_vnet, cluster.ipv6) = (true, true);
    // Three addresses, of which a neighbour has one.
    let narrow = cluster.subnet().replace("/nodes", "/narrow");
    cluster.subnets.push(narrow.clone());
    cluster.subnet_cidrs = [("narrow".into(), Cidr::new([10, 1, 0, 0], 29))].into();
    cluster.subnet_addresses_taken = [("narrow".into(), 1)].into();
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let mut daemon = bed.daemon().brisk().start().await?;

    let of_narrow = json!({"template": {"spec": {"nodeClassRef": {"name": "narrow"}}}});
    bed.apply([
        class("default", json!({})),
        class("narrow", json!({"vnetSubnetID": narrow})),
        pool("narrow", of_narrow),
        pool("wide", json!({})),
        in_pool("narrow", 3),
    ])
    .await?;
    bed.await_claims(2).await?;
    await_told(&bed, "narrow-", "SubnetFull: ").await?;
    daemon.restart().await?;

    // Each of the two would fit alone, and they are planned side by side.
    let fixed = |name| pool(name, json!({"replicas": 4}));
    tokio::try_join!(bed.apply([fixed("one")]), bed.apply([fixed("two")]))?;
    bed.await_claims(7).await?;
    bed.apply([in_pool("wide", 1), claim("own", json!({}))])
        .await?;
    await_told(&bed, "wide-", "pod range 10.244.0.0/21").await?;
    await_told(&bed, "own", "PodRangeFull").await?;
    for (condition, reason) in [
        ("ClusterHasRoom", "PodRangeFull"),
        ("ClusterSupported", "IPv6"),
    ] {
        let pool = (bed.kube)
            .await_condition("nodepools", "wide", condition, "False")
            .await?;
        ensure!(pool.is_ready() && pool.condition(condition)["reason"] == reason);
    }
    wait::until("the room left to be exported", async || {
        let metrics = daemon.metrics().await?;
        let room = |name| metrics.sum("windlass_ceiling_headroom_nodes", &[("name", name)]);
        let found = ["10.244.0.0/21", "narrow", "nodes", "Free"].map(room);
        ensure!(found == [0.0, 0.0, 65_525.0, 992.0], "{found:?}");
        Ok(())
    })
    .await?;
    runbook("WindlassCeilingNear")
        .shows(&bed, &["WARN ceilings", "10.244.0.0/21"])
        .await?;
    let mut doctor = tokio::process::Command::from(bed.windlass(&["doctor"]));
    let report = doctor.output().await?;
    let report = String::from_utf8_lossy(&report.stdout);
    for (start, words) in [
        ("WARN  cluster-kind", "IPv6"),
        ("WARN  ceilings", "10.244.0.0/21"),
    ] {
        let says = |line: &str| line.starts_with(start) && line.contains(words);
        ensure!(report.lines().any(says), "{report}");
    }

    // A replacement has to stand beside its node, so it waits for room too.
    let drift = json!({"spec": {"template": {"metadata": {"labels": {"new": "yes"}}}}});
    for name in ["one", "narrow"] {
        bed.kube.patch("nodepools", name, drift.clone()).await?;
    }
    wait::throughout(Duration::from_secs(4), "the count to hold", async || {
        ensure_bought(&bed, 7)
    })
    .await?;

    // The nodes in the full subnet do not count against the one that their class moves to.
    for name in ["one", "two"] {
        bed.kube.delete("nodepools", name).await?;
    }
    let moved = json!({"spec": {"vnetSubnetID": null}});
    bed.kube.patch("aksnodeclasses", "narrow", moved).await?;
    bed.await_running("wide", 1).await?;
    bed.await_running("narrow", 3).await?;
    bed.audit().await
}

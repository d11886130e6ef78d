//! Two replicas, one writer.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::json;
use windlass_sim::azure::{Fault, FaultKind, Operation};
use windlass_sim::manifests::{class, deployment, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

const LEASE: &str = "kube-system/karpenter-leader-election";

async fn holder(bed: &Testbed) -> Result<String> {
    Ok(bed
        .kube
        .get("leases", LEASE)
        .await?
        .text("/spec/holderIdentity")
        .to_owned())
}

/// Waits until the replica with this host name holds the lease, and gives the time that it took it.
async fn await_leader(bed: &Testbed, host: &str) -> Result<Timestamp> {
    wait::until(&format!("{host} to lead"), async || {
        ensure!(holder(bed).await?.starts_with(host));
        Ok(())
    })
    .await?;
    Ok(bed
        .kube
        .get("leases", LEASE)
        .await?
        .text("/spec/acquireTime")
        .parse()?)
}

async fn replica(bed: &Testbed, host: &str) -> Result<Daemon> {
    let launch = bed
        .daemon()
        .brisk()
        .elected()
        .env("HOSTNAME", host)
        .env("LEADER_ELECTION_RETRY_PERIOD", "1s");
    launch
        .env("LEADER_ELECTION_RENEW_DEADLINE", "6s")
        .env("LEADER_ELECTION_LEASE_DURATION", "8s")
        .start()
        .await
}

/// Fails if a process that wrote to Azure before `handover` also did so after it. No two share a token.
fn ensure_one_writer(bed: &Testbed, handover: Timestamp) -> Result<()> {
    let writes = bed
        .azure
        .requests()
        .into_iter()
        .filter(|call| call.operation.is_write());
    let (before, after): (Vec<_>, Vec<_>) =
        writes.partition(|call| call.time < handover.as_duration().as_secs_f64());
    ensure!(
        !before.is_empty() && !after.is_empty(),
        "one side of the handover has no write"
    );
    let late = after
        .iter()
        .find(|late| before.iter().any(|early| early.token == late.token));
    ensure!(late.is_none(), "a former leader sent {late:?}");
    Ok(())
}

#[tokio::test]
async fn a_leader_that_is_paused_cut_off_or_stopped_hands_over_and_writes_no_more() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let first = replica(&bed, "first").await?;
    await_leader(&bed, "first").await?;
    let second = replica(&bed, "second").await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        deployment("web", 2, "1", json!({})),
    ])
    .await?;
    bed.await_claims(2).await?;
    assert!(
        second.writes().is_empty(),
        "a standby wrote {:?}",
        second.writes()
    );

    // Each leader is struck while it has creates that Azure keeps turning away, so that it has
    // something to send when it should no longer.
    let load = async |replicas| {
        let before = bed.calls(Operation::PutMachine);
        bed.azure.add_fault(
            Fault::new(FaultKind::Throttle)
                .operation(Operation::PutMachine)
                .delay(Duration::from_secs(1)),
        );
        bed.kube.scale("deployments", "web", replicas).await?;
        wait::until("a create", async || {
            ensure!(bed.calls(Operation::PutMachine) > before);
            Ok(())
        })
        .await
    };

    load(4).await?;
    // A write that has passed the fence when the pause comes is still sent after it.
    wait::until("a lull in the leader's writes", async || {
        let settled = Timestamp::now() - Duration::from_secs(1);
        ensure!(first.writes().iter().all(|write| write.time < settled));
        Ok(())
    })
    .await?;
    first.pause();
    let handover = await_leader(&bed, "second").await?;
    bed.azure.clear_faults();
    first.resume();
    assert!(
        !first.await_exit().await?.success(),
        "a deposed leader ends, to start again as a standby"
    );
    bed.await_claims(4).await?;
    ensure_one_writer(&bed, handover)?;
    assert!(
        first.writes().iter().all(|write| write.time < handover),
        "{:?}",
        first.writes().last()
    );

    let third = replica(&bed, "third").await?;
    load(6).await?;
    second.set_connected(false);
    let handover = await_leader(&bed, "third").await?;
    bed.azure.clear_faults();
    second.await_exit().await?;
    bed.await_claims(6).await?;
    ensure_one_writer(&bed, handover)?;

    // On the default timers, a successor that had to wait out the lease would take 8 s or more.
    let _fourth = bed
        .daemon()
        .brisk()
        .elected()
        .env("HOSTNAME", "fourth")
        .start()
        .await?;
    let asked = Instant::now();
    assert!(third.terminate().await?.success());
    await_leader(&bed, "fourth").await?;
    assert!(
        asked.elapsed() < Duration::from_secs(5),
        "the handover took {:?}",
        asked.elapsed()
    );
    bed.audit().await
}

#[tokio::test]
async fn no_machine_is_written_while_the_cluster_has_its_own_provisioner_on() -> Result<()> {
    let mut scenario = Scenario::brisk();
    scenario.azure.cluster.auto_provisioning = true;
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let _daemon = bed.daemon().brisk().start().await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        deployment("web", 1, "1", json!({})),
    ])
    .await?;

    bed.kube
        .await_count("events", 1, |event| {
            event["involvedObject"]["kind"] == "Pod" && event.text("/message").contains("Auto")
        })
        .await?;
    runbook("WindlassLaunchesSuspended")
        .shows(&bed, &["RivalProvisioner", "Auto"])
        .await?;
    let silent = async || {
        ensure!(
            !bed.azure
                .requests()
                .iter()
                .any(|call| call.operation.is_write())
        );
        Ok(())
    };
    wait::throughout(Duration::from_secs(5), "writing nothing", silent).await?;

    bed.azure
        .set_cluster(|cluster| cluster.auto_provisioning = false);
    bed.await_running("web", 1).await?;
    bed.audit().await
}

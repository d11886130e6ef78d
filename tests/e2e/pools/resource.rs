//! The AgentPool resource on a real API server, with no other CRD installed.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{ClusterConfig, Operation};
use windlass_sim::{Object, Scenario, Testbed, tools, wait};

use super::{D2, D4, agent_pool, command, vms, without_machines};
use crate::WINDLASS;
use crate::runbooks::runbook;

async fn only_agent_pools(scenario: Scenario) -> Result<Testbed> {
    let mut crds = std::process::Command::new(WINDLASS);
    crds.arg("crds");
    let crds = tools::output(crds).await?;
    let ours = crds
        .split("\n---\n")
        .find(|crd| crd.contains("agentpools.windlass.dev"));
    Testbed::with_crds(WINDLASS, scenario, ours.context("no AgentPool CRD")?).await
}

async fn await_reason(bed: &Testbed, name: &str, reason: &str) -> Result<Value> {
    wait::until(&format!("{name} to be {reason}"), async || {
        let object = bed.kube.get("agentpools", name).await?;
        let ready = object
            .items("/status/conditions")
            .iter()
            .find(|condition| condition["type"] == "Ready");
        let current = object["status"]["observedGeneration"] == object["metadata"]["generation"];
        ensure!(
            current && ready.is_some_and(|ready| ready["reason"] == reason),
            "{}",
            object["status"]
        );
        Ok(object)
    })
    .await
}

#[tokio::test]
async fn pools_that_were_replaced_while_windlass_was_down_are_not_deleted() -> Result<()> {
    let bed = only_agent_pools(Scenario::brisk()).await?;
    let theirs = json!({"mode": "User", "vmSize": D2, "count": 1, "osDiskType": "Managed"});
    bed.azure.seed_pool("adopted", theirs.clone())?;
    let mut daemon = without_machines(&bed, "").start().await?;
    bed.apply([
        agent_pool("adopted", json!({"adopt": true})),
        agent_pool("created", json!({})),
    ])
    .await?;
    for name in ["adopted", "created"] {
        ensure!(await_reason(&bed, name, "Ready").await?["status"]["tagged"] == true);
    }

    daemon.kill();
    for name in ["adopted", "created"] {
        bed.azure.remove_pool(name)?;
        bed.azure.seed_pool(name, theirs.clone())?;
        bed.kube.delete("agentpools", name).await?;
    }
    daemon.restart().await?;
    bed.kube.await_gone("agentpools", "adopted").await?;
    ensure!(bed.kube.await_event("PoolKept").await?["type"] == "Warning");
    await_reason(&bed, "created", "OwnerTagMissing").await?;
    ensure!(bed.calls(Operation::DeletePool) == 0);
    bed.audit().await
}

async fn refuses(bed: &Testbed, object: Value, words: &str) -> Result<()> {
    let error = bed
        .kube
        .apply_object(&object)
        .await
        .err()
        .with_context(|| format!("{object} was admitted"))?;
    ensure!(format!("{error:#}").contains(words), "{object}: {error:#}");
    Ok(())
}

/// Runs before the daemon does, so nothing comes of the objects that are admitted.
async fn the_api_server_checks_the_spec(bed: &Testbed) -> Result<()> {
    let (bounds, spot) = (json!({"minSize": 1, "maxSize": 2}), "Spot");
    let sizes = |skus: [&str; 2]| skus.map(|sku| json!({"sku": sku}));
    for (spec, words) in [
        (
            json!({"mode": "System", "scaleSetPriority": spot}),
            "System pool cannot be Spot",
        ),
        (
            json!({"mode": "System", "replicas": 0}),
            "at least one node",
        ),
        (
            json!({"mode": "System", "osType": "Windows"}),
            "must be Linux",
        ),
        (json!({"spotMaxPrice": 1}), "need scaleSetPriority Spot"),
        (
            json!({"scaleSetPriority": spot, "spotMaxPrice": 0}),
            "five decimals",
        ),
        (
            json!({"scaleSetPriority": spot, "spotMaxPrice": 0.123456}),
            "five decimals",
        ),
        (
            json!({"nodeLabels": {"kubernetes.azure.com/mode": "x"}}),
            "are AKS's",
        ),
        (
            json!({"taints": [{"key": "kubernetes.azure.com/x", "effect": "NoSchedule"}]}),
            "are AKS's",
        ),
        (
            json!({"scaling": bounds, "clusterAutoscaler": bounds}),
            "one owner",
        ),
        (
            json!({"scaling": {"minSize": 3, "maxSize": 2}}),
            "cannot exceed",
        ),
        (json!({"sku": null}), "either sku or sizes"),
        (
            json!({"sku": null, "sizes": sizes([D2, D4])}),
            "needs type VirtualMachines",
        ),
        (
            json!({"sku": null, "type": "VirtualMachines", "sizes": sizes([D2, &D2.to_lowercase()])}),
            "only once",
        ),
        (
            json!({"name": "sevenup", "osType": "Windows"}),
            "6 on Windows",
        ),
        (
            json!({"enableNodePublicIP": true, "nodePublicIPPrefixID": "x"}),
            "public IP prefix",
        ),
        (
            json!({"linuxOSConfig": {"swapFileSizeMB": 1}}),
            "failSwapOn",
        ),
    ] {
        refuses(bed, agent_pool("new", spec), words).await?;
    }
    refuses(bed, agent_pool("has-a-dash", json!({})), "the pool's name").await?;

    let zones = |zones: [&str; 2]| json!({"availabilityZones": zones});
    for (before, same, changes) in [
        (
            json!({}),
            json!({"scaleSetPriority": "Regular", "name": "old", "osDiskSizeGB": 0, "enableFIPS": false}),
            vec![
                json!({"scaleSetPriority": spot}),
                json!({"name": "other"}),
                json!({"sku": D4}),
                json!({"type": "VirtualMachines"}),
                json!({"maxPods": 30}),
                json!({"kubeletConfig": {"podMaxPids": 9}}),
                zones(["1", "2"]),
            ],
        ),
        (
            json!({"scaleSetPriority": spot}),
            json!({"scaleSetPriority": spot, "spotMaxPrice": -1, "scaleSetEvictionPolicy": "Delete"}),
            vec![
                json!({}),
                json!({"scaleSetPriority": spot, "spotMaxPrice": 0.07}),
                json!({"scaleSetPriority": spot, "scaleSetEvictionPolicy": "Deallocate"}),
            ],
        ),
        (
            zones(["1", "2"]),
            zones(["2", "1"]),
            vec![zones(["1", "3"]), json!({})],
        ),
    ] {
        bed.apply([
            agent_pool("old", before.clone()),
            agent_pool("old", same),
            agent_pool("old", before),
        ])
        .await?;
        for change in changes {
            refuses(bed, agent_pool("old", change), "is immutable").await?;
        }
        bed.kube.delete("agentpools", "old").await?;
    }
    Ok(())
}

#[tokio::test]
async fn agent_pools_run_alone_from_admission_to_deletion() -> Result<()> {
    let mut scenario = Scenario::brisk();
    let other = ClusterConfig {
        subscription: "11111111-1111-1111-1111-111111111111".into(),
        name: "other".into(),
        ..ClusterConfig::default()
    };
    scenario.azure.other_clusters.push(other.clone());
    let bed = only_agent_pools(scenario).await?;
    the_api_server_checks_the_spec(&bed).await?;
    bed.azure.seed_pool(
        "theirs",
        json!({"mode": "User", "vmSize": D2, "count": 1, "osDiskType": "Managed"}),
    )?;
    let launch = without_machines(&bed, &format!("agentPools.clusters={{{}}}", other.id()));
    let mut daemon = launch.start().await?;

    // Killed after the finalizer, the ID and the PUT in turn, it makes the pool once.
    let spot = json!({"scaleSetPriority": "Spot", "spotMaxPrice": 88.88888, "replicas": 2, "nodeLabels": {"a": "b"}});
    daemon.kill_after_writes(1);
    bed.apply([agent_pool("spot", spot)]).await?;
    while bed.calls(Operation::PutPool) == 0 {
        daemon.await_exit().await?;
        if bed.calls(Operation::PutPool) == 0 {
            daemon.kill_after_writes(1);
            daemon.respawn()?;
        }
    }
    daemon.await_exit().await?;
    daemon.restart().await?;
    let made = await_reason(&bed, "spot", "Ready").await?;
    ensure!(
        made["status"]["replicas"] == 2 && made.text("/status/version").starts_with("1."),
        "{made}"
    );
    ensure!(made.items("/status/conditions").len() == 1 && bed.calls(Operation::PutPool) == 1);

    bed.apply([
        agent_pool("theirs", json!({})),
        agent_pool("twin", json!({"name": "spot", "adopt": true})),
        agent_pool("away", json!({"clusterID": other.id()})),
        agent_pool(
            "barred",
            json!({"clusterID": other.id().replace("other", "third")}),
        ),
    ])
    .await?;
    for (name, reason) in [
        ("theirs", "NotAdopted"),
        ("twin", "AlreadyClaimed"),
        ("away", "Ready"),
        ("barred", "ClusterNotAllowed"),
    ] {
        await_reason(&bed, name, reason).await?;
    }
    ensure!(bed.azure.pool_json("other/away").is_some() && bed.azure.pool_json("away").is_none());
    ensure!(bed.kube.await_event("NotAdopted").await?["type"] == "Warning");
    runbook("WindlassAgentPoolNotReady")
        .about("twin")
        .shows(&bed, &["AlreadyClaimed"])
        .await?;
    let explained = command(&bed, &["explain", "agentpool/theirs"]).await?;
    ensure!(
        explained.contains("NotAdopted") && explained.contains("spec.adopt"),
        "{explained}"
    );
    let status = command(&bed, &["status"]).await?;
    ensure!(
        status.contains("AlreadyClaimed") && !status.contains("NodePool"),
        "{status}"
    );
    let table =
        tools::output(bed.tool("kubectl", &["get", "agentpool", "spot", "--no-headers"])?).await?;
    ensure!(
        table
            .split_whitespace()
            .take(4)
            .eq(["spot", "User", "Spot", "2"]),
        "{table}"
    );

    for name in ["twin", "barred"] {
        bed.kube.delete("agentpools", name).await?;
        bed.kube.await_gone("agentpools", name).await?;
    }
    bed.kube
        .patch("agentpools", "theirs", json!({"spec": {"adopt": true}}))
        .await?;
    bed.kube
        .patch("agentpools", "spot", json!({"spec": {"nodeLabels": null}}))
        .await?;
    ensure!(await_reason(&bed, "theirs", "Ready").await?["status"]["adopted"] == true);
    await_reason(&bed, "spot", "Ready").await?;
    ensure!(bed.calls(Operation::PutPool) == 4 && vms(&bed, "spot").len() == 2);

    let quiet = || {
        (
            daemon.writes().len(),
            bed.calls(Operation::PutPool),
            daemon.log().len(),
        )
    };
    wait::until("a refresh of every pool to write nothing", async || {
        let (before, reads) = (quiet(), bed.calls(Operation::GetPool));
        wait::until_within(Duration::from_secs(60), "four reads", async || {
            (bed.calls(Operation::GetPool) >= reads + 4)
                .then_some(())
                .context("not yet")
        })
        .await?;
        ensure!(quiet() == before);
        Ok(())
    })
    .await?;

    for name in ["spot", "theirs", "away"] {
        bed.kube.delete("agentpools", name).await?;
    }
    bed.kube.await_count("agentpools", 0, |_| true).await?;
    ensure!(
        ["spot", "theirs", "other/away"]
            .iter()
            .all(|pool| bed.azure.pool_json(pool).is_none())
    );
    ensure!(
        daemon
            .requests()
            .iter()
            .all(|request| !request.path.contains("karpenter"))
    );
    bed.audit().await
}

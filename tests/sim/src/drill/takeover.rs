//! A cluster as Karpenter leaves it, with machines and plain VMs, from the dry run to the rollback.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use serde_json::{Value, json};

use crate::azure::{Seed, Step, VmKind, VmView};
use crate::harness::{Daemon, Testbed};
use crate::kube_api::Object;
use crate::manifests::{claim, class, deployment, pool};
use crate::wait;

const LEASE: &str = "kube-system/karpenter-leader-election";
const POOL_HASH: &str = "karpenter.sh/nodepool-hash";
const CLASS_HASH: &str = "karpenter.azure.com/aksnodeclass-hash";
const MACHINE_ID: &str = "karpenter.azure.com/aks-machine-resource-id";
const SIZE: &str = "Standard_D2s_v5";
const FAMILY: &str = "Ubuntu2204";
const WHILE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// Azure has taken the create, and Karpenter has not written that down.
    Launching,
    Ready,
}

fn stamps(keys: &[&str]) -> Value {
    let pairs = keys.iter().flat_map(|key| {
        [
            (key.to_string(), "4178235071935129046"),
            (format!("{key}-version"), "v3"),
        ]
    });
    pairs.collect()
}

fn met(kind: &str) -> Value {
    json!({"type": kind, "status": "True", "reason": kind, "message": "", "observedGeneration": 1, "lastTransitionTime": format!("{:.0}", Timestamp::now())})
}

fn seed(bed: &Testbed, kind: VmKind, name: &str, creating: bool) -> Result<VmView> {
    let taints =
        Vec::from_iter(creating.then(|| "karpenter.sh/unregistered=true:NoExecute".to_owned()));
    bed.azure.seed(Seed {
        size: SIZE.into(),
        creating,
        taints,
        properties: json!({"operatingSystem": {"osSKU": FAMILY}}),
        ..Seed::karpenter(kind, &bed.azure.cluster().name, "main", name)
    })
}

/// Makes a claim, its machine or VM and its Node, as Karpenter writes them.
async fn karpenters_node(bed: &Testbed, name: &str, kind: VmKind, stage: Stage) -> Result<()> {
    let (vm, owner) = (
        seed(bed, kind, name, stage == Stage::Launching)?,
        bed.kube.get("nodepools", "main").await?,
    );
    let mut claim = claim(
        name,
        json!({"expireAfter": "720h", "resources": {"requests": {"cpu": "1", "pods": "1"}}}),
    );
    claim["metadata"] = json!({
        "name": name,
        "labels": {"karpenter.sh/nodepool": "main", "karpenter.azure.com/aksnodeclass": "default"},
        "annotations": stamps(&[POOL_HASH]),
        "finalizers": ["karpenter.sh/termination"],
        "ownerReferences": [{"apiVersion": "karpenter.sh/v1", "kind": "NodePool", "name": "main", "uid": owner["metadata"]["uid"], "blockOwnerDeletion": true}],
    });
    bed.apply([claim]).await?;
    if stage == Stage::Launching {
        return Ok(());
    }
    let node = bed
        .kube
        .await_condition("nodes", &vm.node_name, "Ready", "True")
        .await?;
    let marks = json!({"labels": {"karpenter.sh/registered": "true", "karpenter.sh/initialized": "true"}, "finalizers": ["karpenter.sh/termination"]});
    bed.kube
        .patch("nodes", &vm.node_name, json!({ "metadata": marks }))
        .await?;
    let mut annotations = stamps(&[CLASS_HASH]);
    annotations["karpenter.azure.com/in-place-update-hash"] = "8431770613281722210".into();
    annotations[MACHINE_ID] = (kind == VmKind::Machine).then_some(&*vm.id).into();
    let zone = "topology.kubernetes.io/zone";
    let labels = json!({"node.kubernetes.io/instance-type": SIZE, "karpenter.sh/capacity-type": "on-demand", zone: node.label(zone)});
    bed.kube
        .patch(
            "nodeclaims",
            name,
            json!({"metadata": {"labels": labels, "annotations": annotations}}),
        )
        .await?;
    let conditions = ["Launched", "Registered", "Initialized", "Ready"].map(met);
    let status = json!({
        "providerID": vm.provider_id, "nodeName": vm.node_name, "imageID": (kind == VmKind::Machine).then_some(vm.image),
        "capacity": node["status"]["capacity"], "allocatable": node["status"]["allocatable"], "conditions": conditions,
    });
    bed.kube
        .patch_status("nodeclaims", name, status)
        .await
        .map(drop)
}

fn count(bed: &Testbed, step: Step) -> usize {
    bed.azure
        .changes()
        .iter()
        .filter(|change| change.step == step)
        .count()
}

async fn await_ready_claims(bed: &Testbed, count: usize) -> Result<Vec<Value>> {
    bed.kube
        .await_count("nodeclaims", count, |claim| {
            claim.is_ready() && !claim.is_deleting()
        })
        .await
}

/// `bed` must be brisk and empty.
pub async fn run(bed: &Testbed) -> Result<()> {
    let (mut class, mut pool) = (
        class("default", json!({"imageFamily": FAMILY})),
        pool("main", json!({"disruption": {"consolidateAfter": "Never"}})),
    );
    (
        class["metadata"]["annotations"],
        pool["metadata"]["annotations"],
    ) = (stamps(&[CLASS_HASH]), stamps(&[POOL_HASH]));
    let spec = json!({"holderIdentity": "karpenter-5d7f_1", "leaseDurationSeconds": 3600, "renewTime": format!("{:.6}", Timestamp::now())});
    let metadata = json!({"namespace": "kube-system", "name": "karpenter-leader-election"});
    bed.apply([class, pool, json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": metadata, "spec": spec})]).await?;
    bed.kube
        .patch_status(
            "aksnodeclasses",
            "default",
            json!({"conditions": [met("Ready")]}),
        )
        .await?;
    for (name, kind, stage) in [
        ("main-mach1", VmKind::Machine, Stage::Ready),
        ("main-plain", VmKind::PlainVm, Stage::Ready),
        ("main-mach2", VmKind::Machine, Stage::Launching),
        ("main-late1", VmKind::PlainVm, Stage::Launching),
    ] {
        karpenters_node(bed, name, kind, stage).await?;
    }
    // Two of these wait for the claims in mid-launch.
    bed.apply([deployment("web", 4, "1", json!({}))]).await?;
    rehearse(bed).await?;
    let mut daemon = take_over(bed).await?;
    update_tags(bed, &daemon).await?;
    look_after_only(bed, &mut daemon).await?;
    move_to_machines(bed, &mut daemon).await?;

    // Karpenter restamps every claim when it finds a foreign version on their owner, and replaces none.
    daemon.terminate().await?;
    ensure!(
        bed.kube
            .get("leases", LEASE)
            .await?
            .text("/spec/holderIdentity")
            .is_empty(),
        "the Lease is still held"
    );
    for (plural, name, key) in [
        ("nodepools", "main", POOL_HASH),
        ("aksnodeclasses", "default", CLASS_HASH),
    ] {
        ensure!(
            bed.kube
                .get(plural, name)
                .await?
                .annotation(&format!("{key}-version"))
                == "windlass-1"
        );
    }
    for claim in bed.kube.list("nodeclaims").await? {
        let machine = bed.azure.machines().into_iter().find(|machine| {
            machine
                .id
                .eq_ignore_ascii_case(claim.annotation(MACHINE_ID))
        });
        let machine = machine.context("Karpenter would not find the machine")?;
        ensure!(
            machine.name == claim.name()
                && machine.tags["karpenter.azure.com_aksmachine_nodeclaim"] == claim.name()
        );
        ensure!(
            machine.provider_id == claim.text("/status/providerID")
                && machine.image == claim.text("/status/imageID")
        );
    }
    Ok(())
}

/// Under the chart's read-only role, the dry run asks for no write and is refused nothing.
async fn rehearse(bed: &Testbed) -> Result<()> {
    let daemon = bed.daemon().brisk().dry_run().start().await?;
    wait::until("the dry run's figures", async || {
        let launches = [("action", "launch"), ("reason", "PendingPods")];
        let metrics = daemon.metrics().await?;
        ensure!(metrics.sum("windlass_dry_run_nodes", &launches) == 2.0);
        ensure!(metrics.sum("windlass_dry_run_nodes", &[("action", "remove")]) == 0.0);
        Ok(())
    })
    .await?;
    ensure!(daemon.terminate().await?.success());
    for call in daemon.requests() {
        ensure!(
            call.method == http::Method::GET && call.status != 403 && !call.path.contains("leases"),
            "{call:?}"
        );
    }
    ensure!(
        bed.azure
            .requests()
            .iter()
            .all(|call| !call.operation.is_write())
    );
    let log = daemon.log();
    ensure!(
        log.contains("would launch")
            && log
                .lines()
                .all(|line| line.contains(r#""level":"info""#)
                    || line.contains(r#""level":"debug""#)),
        "{log}"
    );
    Ok(())
}

async fn take_over(bed: &Testbed) -> Result<Daemon> {
    let launch = bed
        .daemon()
        .brisk()
        .elected()
        .env("LEADER_ELECTION_RETRY_PERIOD", "1s");
    let launch = launch
        .env("MACHINE_LIST_INTERVAL", "2s")
        .env("ORPHAN_GRACE_PERIOD", "3s");
    let theirs = launch
        .env("FEATURE_GATES", "ReservedCapacity=true,NodeOverlay=false")
        .env("KUBELET_BOOTSTRAP_TOKEN", "unused");
    let calls = bed.azure.requests().len();
    let daemon = theirs.start().await?;
    wait::throughout(WHILE, "Karpenter's Lease", async || {
        ensure!(daemon.writes().is_empty() && bed.azure.requests().len() == calls);
        Ok(())
    })
    .await?;

    let orphan = seed(bed, VmKind::PlainVm, "main-lost1", false)?;
    bed.azure.seed_nic("aks-main-lost2", orphan.tags.clone());
    bed.kube
        .patch("leases", LEASE, json!({"spec": {"holderIdentity": ""}}))
        .await?;
    await_ready_claims(bed, 4).await?;
    wait::until("the leftovers to go", async || {
        ensure!(
            bed.azure
                .nics()
                .keys()
                .eq(["aks-main-late1", "aks-main-plain"])
        );
        Ok(())
    })
    .await?;
    bed.kube.await_gone("nodes", &orphan.node_name).await?;
    bed.await_running("web", 4).await?;
    for claim in await_ready_claims(bed, 4).await? {
        ensure!(
            claim.annotation(&format!("{POOL_HASH}-version")) == "windlass-1"
                && !claim.is("Drifted"),
            "{claim}"
        );
    }
    let changed =
        [Step::Created, Step::Updated, Step::DeleteRequested].map(|step| count(bed, step));
    ensure!(
        changed == [0, 0, 1],
        "created, updated, deleted: {changed:?}"
    );
    Ok(daemon)
}

async fn update_tags(bed: &Testbed, daemon: &Daemon) -> Result<()> {
    for name in ["main-mach1", "aks-main-plain"] {
        bed.azure.add_tag(name, "policy", "theirs")?;
    }
    for (tags, team, old) in [
        (json!({"team": "a", "old": "x"}), "a", true),
        (json!({"team": "b", "old": null}), "b", false),
    ] {
        bed.kube
            .patch("aksnodeclasses", "default", json!({"spec": {"tags": tags}}))
            .await?;
        wait::until("the new tags", async || {
            let vms = bed
                .azure
                .vms()
                .into_iter()
                .filter(|vm| vm.kind != VmKind::PoolVm);
            let mut all = vms.map(|vm| vm.tags).chain(bed.azure.nics().into_values());
            ensure!(
                all.all(|tags| tags.get("team").is_some_and(|it| it == team)
                    && tags.contains_key("old") == old),
                "{}",
                daemon.log()
            );
            Ok(())
        })
        .await?;
    }
    ensure!(
        bed.azure
            .vms()
            .iter()
            .filter(|vm| vm.tags.contains_key("policy"))
            .count()
            == 2,
        "another's tag was lost"
    );
    let changed = [Step::Created, Step::Updated].map(|step| count(bed, step));
    ensure!(changed == [0, 8], "created, updated: {changed:?}");
    Ok(())
}

async fn look_after_only(bed: &Testbed, daemon: &mut Daemon) -> Result<()> {
    daemon.terminate().await?;
    daemon.set_env("PROVISION_MODE", "aksscriptless");
    daemon.respawn()?;
    ensure!(
        !daemon.await_exit().await?.success()
            && daemon
                .log()
                .contains("aksmachineapiheaderbatch and aksmachineapi")
    );

    daemon.set_env("MANAGE_EXISTING_AKS_MACHINES", true);
    daemon.set_env("USE_SIG", true);
    daemon.restart().await?;
    let pool = bed
        .kube
        .await_condition("nodepools", "main", "LaunchesPossible", "False")
        .await?;
    ensure!(pool.condition("LaunchesPossible")["reason"] == "LaunchesSuspended");
    bed.kube.scale("deployments", "web", 5).await?;
    bed.kube
        .await_count("nodeclaims", 2, |claim| {
            claim
                .annotation("windlass.dev/hold")
                .contains("LaunchesSuspended")
        })
        .await?;
    ensure!(
        bed.kube.await_event("FailedScheduling").await.is_ok()
            && bed.kube.list("nodeclaims").await?.len() == 4
    );
    ensure!(
        daemon
            .metrics()
            .await?
            .sum("windlass_launches_suspended", &[])
            == 1.0
    );
    bed.kube.scale("deployments", "web", 4).await?;
    bed.kube.await_count("pods", 4, |_| true).await?;
    ensure!(count(bed, Step::Created) == 0);
    Ok(())
}

/// With the shared gallery asked for, the plain VMs have drifted. Machines replace them.
async fn move_to_machines(bed: &Testbed, daemon: &mut Daemon) -> Result<()> {
    daemon.terminate().await?;
    daemon.set_env("PROVISION_MODE", "aksmachineapiheaderbatch");
    daemon.restart().await?;
    wait::until("the plain VMs to go", async || {
        ensure!(bed.azure.nics().is_empty());
        Ok(())
    })
    .await?;
    bed.await_running("web", 4).await?;
    let claims = bed.await_claims(4).await?;
    ensure!(
        claims
            .iter()
            .filter(|claim| claim.name().starts_with("main-mach"))
            .count()
            == 2
            && count(bed, Step::Created) == 2
    );
    bed.audit().await
}

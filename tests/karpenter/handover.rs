//! The takeover and the rollback of `docs/migrate.md`, each with machines in mid-launch.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::Step;
use windlass_sim::karpenter::{Build, Karpenter, MACHINES_POOL, described};
use windlass_sim::manifests::{class, deployment, pool};
use windlass_sim::process::Signal;
use windlass_sim::{Daemon, Object, Scenario, Testbed, tools, wait};

use crate::{WINDLASS, audit_own_conduct, path};

const LEASE: &str = "kube-system/karpenter-leader-election";
const OUTGOING: &str = "windlass.dev/outgoing";
/// Longer than either program takes to find, validate and begin a replacement.
const WATCH: Duration = Duration::from_secs(40);

struct Cluster {
    bed: Testbed,
    build: Build,
    values: String,
    /// Each fills a node.
    pods: usize,
}

/// The Lease and the settings that `windlass migrate values` gives for the chart, as `--set` takes them.
async fn migrated_values(bed: &Testbed) -> Result<String> {
    bed.apply([described(bed)?]).await?;
    let report = tools::output(bed.windlass(&["migrate", "values", "-o", "json"])).await?;
    let (report, mut values) = (serde_json::from_str::<Value>(&report)?, Vec::new());
    for group in ["lease", "settings"] {
        for (key, value) in report["values"][group].as_object().into_iter().flatten() {
            values.push(format!("{group}.{key}={}", value.text("")));
        }
    }
    Ok(values.join(","))
}

impl Cluster {
    /// Karpenter's CRDs, and Karpenter with two nodes.
    async fn start() -> Result<(Self, Karpenter)> {
        let build = Build {
            binary: path("KARPENTER")?,
            crds: path("KARPENTER_CRDS")?,
        };
        let mut scenario = Scenario::default();
        scenario.azure.cluster.machines_pools = vec![MACHINES_POOL.into()];
        scenario.azure.throttles.enabled = false;
        // A create is answered at Azure's pace, and the next program leads before the Node joins.
        scenario.azure.timings.write_latency = Duration::from_millis(3500);
        scenario.azure.timings.boot = Duration::from_secs(30);
        let bed = Testbed::with_crds(WINDLASS, scenario, &build.read_crds()?).await?;
        let karpenter = Karpenter::start(&build, &bed, true).await?;
        bed.apply([
            class("default", json!({})),
            pool("main", json!({})),
            deployment("web", 2, "1", json!({})),
        ])
        .await?;
        bed.await_claims(2).await?;
        let values = migrated_values(&bed).await?;
        Ok((
            Self {
                bed,
                build,
                values,
                pods: 2,
            },
            karpenter,
        ))
    }

    async fn windlass(&self) -> Result<Daemon> {
        self.bed.daemon().values(&self.values).start().await
    }

    async fn karpenter(&self) -> Result<Karpenter> {
        Karpenter::start(&self.build, &self.bed, true).await
    }

    /// Adds two pods, and returns as soon as Azure has their machines, before it has answered.
    async fn begin_launch(&mut self) -> Result<()> {
        self.pods += 2;
        self.bed.kube.scale("deployments", "web", self.pods).await?;
        wait::until("the new machines", async || {
            ensure!(self.bed.azure.machines().len() >= self.pods);
            Ok(())
        })
        .await
    }

    async fn windlass_leads(&self) -> Result<bool> {
        let lease = self.bed.kube.get("leases", LEASE).await?;
        Ok(lease.text("/spec/holderIdentity").starts_with("windlass"))
    }

    /// Every pod runs, on the one machine that was bought for it, and that stays so.
    async fn expect_no_replacement(&self, by_windlass: bool) -> Result<()> {
        let bed = &self.bed;
        bed.await_claims(self.pods).await?;
        bed.await_running("web", self.pods).await?;
        wait::throughout(WATCH, "keeping every node", async || {
            ensure!(
                self.windlass_leads().await? == by_windlass,
                "the other program leads"
            );
            let changes = bed.azure.changes();
            let count = |step| changes.iter().filter(|it| it.step == step).count();
            let counts = (count(Step::Created), count(Step::DeleteRequested));
            ensure!(counts == (self.pods, 0), "created, deleted: {counts:?}");
            for claim in bed.has_claims(self.pods).await? {
                ensure!(!claim.is("Drifted"), "{claim}");
            }
            Ok(())
        })
        .await?;
        for claim in bed.kube.list("nodeclaims").await? {
            let version = claim.annotation("karpenter.sh/nodepool-hash-version");
            ensure!(
                version.starts_with("windlass") == by_windlass,
                "not adopted: {claim}"
            );
        }
        Ok(())
    }

    /// Whoever leads removes the machines that both have made.
    async fn empty(self, daemon: &Daemon) -> Result<()> {
        self.bed.kube.scale("deployments", "web", 0).await?;
        self.bed.await_claims(0).await?;
        self.bed.kube.await_count("nodes", 0, |_| true).await?;
        let refused = daemon.requests().into_iter().find(|it| it.status == 403);
        ensure!(refused.is_none(), "the chart lacks a right: {refused:?}");
        audit_own_conduct(&self.bed).await?;
        self.bed.close();
        Ok(())
    }
}

#[tokio::test]
async fn the_manuals_takeover_and_rollback_replace_no_node() -> Result<()> {
    let (mut cluster, karpenter) = Cluster::start().await?;
    let dry_run = cluster.bed.daemon().dry_run();
    let dry_run = dry_run
        .values(&format!("dryRun=true,{}", cluster.values))
        .start()
        .await?;
    cluster.expect_no_replacement(false).await?;
    dry_run.terminate().await?;
    ensure!(dry_run.writes().is_empty(), "{:?}", dry_run.writes());

    cluster.begin_launch().await?;
    karpenter.stop(Signal::TERM).await?;
    let daemon = cluster.windlass().await?;
    cluster.expect_no_replacement(true).await?;

    cluster.begin_launch().await?;
    ensure!(daemon.terminate().await?.success());
    let karpenter = cluster.karpenter().await?;
    cluster.expect_no_replacement(false).await?;

    let kube = &cluster.bed.kube;
    let kubectl = async |arguments: &str| {
        let arguments = Vec::from_iter(arguments.split(' '));
        tools::output(cluster.bed.tool("kubectl", &arguments)?).await
    };
    // A consolidation that was under way leaves this taint on some nodes.
    let nodes = kube.list("nodes").await?;
    let node = nodes[0].text("/metadata/name");
    kubectl(&format!("taint node {node} {OUTGOING}:PreferNoSchedule")).await?;
    // It reports "not found" for the other nodes, and so fails.
    _ = kubectl(&format!("taint nodes --all {OUTGOING}-")).await;
    for node in kube.list("nodes").await? {
        let mut taints = node.items("/spec/taints").iter();
        ensure!(taints.all(|it| it["key"] != OUTGOING), "{node}");
    }

    // Karpenter keeps the conditions that it does not know, and writes its own again when all are cleared.
    ensure!(kube.get("nodepools", "main").await?.is("LaunchesPossible"));
    let clear = r#"patch nodepool.karpenter.sh/main --subresource status --type merge -p {"status":{"conditions":null}}"#;
    kubectl(clear).await?;
    let pool = kube
        .await_condition("nodepools", "main", "Ready", "True")
        .await?;
    ensure!(pool.condition("LaunchesPossible").is_null(), "{pool}");

    cluster.empty(&daemon).await?;
    karpenter.ensure_running()
}

#[tokio::test]
async fn the_two_take_turns_on_one_lease_when_each_is_killed() -> Result<()> {
    let (mut cluster, karpenter) = Cluster::start().await?;
    let mut daemon = cluster.windlass().await?;
    cluster.begin_launch().await?;
    ensure!(daemon.writes().is_empty(), "{:?}", daemon.writes());
    karpenter.stop(Signal::KILL).await?;
    cluster.expect_no_replacement(true).await?;

    let karpenter = cluster.karpenter().await?;
    cluster.begin_launch().await?;
    ensure!(cluster.windlass_leads().await?);
    daemon.kill();
    cluster.expect_no_replacement(false).await?;

    daemon.restart().await?;
    karpenter.stop(Signal::TERM).await?;
    cluster.empty(&daemon).await
}

//! Either program on a cluster of its own, behind one interface.

use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::bench::meter::Usage;
use crate::harness::Binary;
use crate::karpenter::{Build, Karpenter, MACHINES_POOL, SHARED_SETTINGS};
use crate::manifests::class;
use crate::{Daemon, Object, Scenario, Testbed};

#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    clap::ValueEnum,
    Deserialize,
    Serialize,
    strum::Display,
)]
#[serde(rename_all = "lowercase")]
pub enum Program {
    #[strum(to_string = "windlass")]
    Windlass,
    Karpenter,
}

#[derive(clap::Args)]
pub struct Binaries {
    #[command(flatten)]
    windlass: Binary,
    #[command(flatten)]
    karpenter: Build,
}

impl Binaries {
    pub fn check(&self) -> Result<()> {
        self.windlass.path()?;
        self.karpenter.read_crds().map(drop)
    }
}

enum Process {
    Windlass(Box<Daemon>),
    Karpenter(Box<Karpenter>),
}

pub struct Run {
    process: Process,
    pub bed: Testbed,
}

impl Run {
    /// Returns once `pool` is Ready. The program takes no Lease, and goes straight to the API server.
    pub async fn start(
        binaries: &Binaries,
        program: Program,
        mut scenario: Scenario,
        pool: Value,
    ) -> Result<Self> {
        scenario.azure.cluster.machines_pools = vec![MACHINES_POOL.into()];
        let windlass = binaries.windlass.path()?;
        let (process, bed) = match program {
            Program::Windlass => {
                let bed = Testbed::with(windlass, scenario).await?;
                let launch = bed.daemon().unproxied().without_lease(true);
                let daemon = launch.envs(SHARED_SETTINGS).start().await?;
                (Process::Windlass(daemon.into()), bed)
            }
            Program::Karpenter => {
                let crds = binaries.karpenter.read_crds()?;
                let bed = Testbed::with_crds(windlass, scenario, &crds).await?;
                let karpenter = Karpenter::start(&binaries.karpenter, &bed, false).await?;
                (Process::Karpenter(karpenter.into()), bed)
            }
        };
        // The auditor's reads would delay the answers to Karpenter's writes more than to windlass's.
        bed.azure.clear_write_hook();
        bed.apply([class("default", json!({}))]).await?;
        let name = bed.kube.apply_object(&pool).await?.name().to_owned();
        (bed.kube
            .await_condition("nodepools", &name, "Ready", "True"))
        .await?;
        Ok(Self { process, bed })
    }

    fn running_pid(&self) -> Result<u32> {
        match &self.process {
            Process::Windlass(it) => it.ensure_running().map(|()| it.pid()),
            Process::Karpenter(it) => it.ensure_running().map(|()| it.pid()),
        }
    }

    /// The seconds from `start` until `done`, or `None` if that takes longer than `limit`.
    pub async fn time(
        &self,
        start: Duration,
        limit: Duration,
        mut done: impl AsyncFnMut() -> Result<bool>,
    ) -> Result<Option<f64>> {
        loop {
            self.running_pid()?;
            let (done, taken) = (done().await?, self.bed.azure.elapsed() - start);
            if done || taken > limit {
                return Ok(done.then_some(taken.as_secs_f64()));
            }
            sleep(Duration::from_millis(500)).await;
        }
    }

    /// How many of all Deployments' pods are Ready.
    pub async fn ready_pods(&self) -> Result<usize> {
        let deployments = self.bed.kube.list("deployments").await?;
        let ready = deployments.iter().map(|it| &it["status"]["readyReplicas"]);
        Ok(ready.filter_map(Value::as_u64).sum::<u64>() as usize)
    }

    pub fn usage(&self) -> Result<Usage> {
        Usage::of_process(self.running_pid()?)
    }

    /// Stops the program and its cluster.
    pub fn finish(self) {
        drop(self.process);
        self.bed.close();
    }
}

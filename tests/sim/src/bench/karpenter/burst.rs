//! A Deployment with a pod for each node is scaled up from nothing, and down again.

use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio::time::sleep;

use super::Args;
use super::program::{Program, Run};
use crate::Scenario;
use crate::azure::Step;
use crate::bench::WARM_UP;
use crate::bench::meter::{Calls, Usage};
use crate::manifests::{deployment, pool};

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
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Throttles {
    Off,
    /// A bucket of 60 for each AKS operation
    PerOperation,
    /// One bucket of 60 for them all
    Shared,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Burst {
    pub program: Program,
    pub nodes: usize,
    pub throttles: Throttles,
    pub boot_seconds: f64,
    pub limit_seconds: f64,
    pub machines_created: usize,
    /// Until Azure had accepted as many machines as there are pods.
    pub accepted_seconds: Option<f64>,
    /// What the program had taken before the first pod.
    pub idle: Usage,
    pub up: Phase,
    /// Absent if the way up was not finished.
    pub down: Option<Phase>,
}

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Phase {
    pub calls: Calls,
    /// Absent if the time limit came first.
    pub seconds: Option<f64>,
    /// The pods that were not Ready, or the machines that were not gone, at the end.
    pub left: usize,
    /// At the end.
    pub usage: Usage,
}

impl Burst {
    /// What two programs' bursts must share to be compared.
    pub fn job(&self) -> (usize, Throttles, f64) {
        (self.nodes, self.throttles, self.boot_seconds)
    }
}

pub async fn run(
    args: &Args,
    program: Program,
    nodes: usize,
    throttles: Throttles,
) -> anyhow::Result<Burst> {
    let mut scenario = Scenario::large(args.boot);
    scenario.azure.throttles.enabled = throttles != Throttles::Off;
    scenario.azure.switches.bucket_per_operation = throttles == Throttles::PerOperation;
    let run = Run::start(&args.binaries, program, scenario, pool("burst", json!({}))).await?;
    let (bed, azure) = (&run.bed, &run.bed.azure);
    bed.apply([deployment("web", 0, "1", json!({}))]).await?;
    let scale = async |replicas| {
        sleep(WARM_UP).await;
        let begun = (azure.requests().len(), azure.elapsed(), run.usage()?);
        bed.kube.scale("deployments", "web", replicas).await?;
        anyhow::Ok(begun)
    };

    let (mark, start, idle) = scale(nodes).await?;
    let all_ready = async || Ok(run.ready_pods().await? == nodes);
    let up = Phase {
        seconds: run.time(start, args.limit, all_ready).await?,
        calls: Calls::of(&azure.requests()[mark..]),
        left: nodes.saturating_sub(run.ready_pods().await?),
        usage: run.usage()?,
    };

    let mut down = None;
    if up.seconds.is_some() {
        let (mark, start, _) = scale(0).await?;
        let all_gone = async || {
            Ok(azure.machines().is_empty() && bed.kube.list("nodeclaims").await?.is_empty())
        };
        down = Some(Phase {
            seconds: run.time(start, args.limit, all_gone).await?,
            calls: Calls::of(&azure.requests()[mark..]),
            left: azure.machines().len(),
            usage: run.usage()?,
        });
    }
    let mut created = azure.changes();
    created.retain(|change| change.step == Step::Created);
    run.finish();
    Ok(Burst {
        program,
        nodes,
        throttles,
        boot_seconds: args.boot.as_secs_f64(),
        limit_seconds: args.limit.as_secs_f64(),
        machines_created: created.len(),
        accepted_seconds: (created.get(nodes - 1)).map(|last| (last.at - start).as_secs_f64()),
        idle,
        up,
        down,
    })
}

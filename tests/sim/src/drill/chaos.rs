//! Random faults against a churning workload, then an audit.
//!
//! The seed fixes the order of faults and of workload sizes. What each fault meets still depends on
//! real timing, so a repeat is alike, not identical.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::storm::{BLOWS, Storm};
use crate::harness::{Binary, Testbed};
use crate::manifests::{class, deployment, pdb, pool};
use crate::{Scenario, wait};

const MOST_PODS: usize = 12;
/// How long a fault waits for something to strike before the workload is changed to give it one.
const IDLE: Duration = Duration::from_millis(1500);

#[derive(clap::Args)]
pub struct Args {
    /// How many faults must strike
    #[arg(long, default_value_t = 1000)]
    faults: usize,
    /// Deals the faults of an earlier run again [default: random]
    #[arg(long, env = "WINDLASS_SEED")]
    seed: Option<u64>,
    #[command(flatten)]
    windlass: Binary,
}

pub async fn command(args: Args) -> Result<()> {
    let report = run(
        args.windlass.path()?,
        args.seed.unwrap_or_else(rand::random),
        args.faults,
    )
    .await?;
    println!("{report}");
    Ok(())
}

/// A run that kept every promise.
pub struct Report {
    pub seed: u64,
    /// Faults that struck, by kind. One that found nothing to strike is not counted.
    pub struck: BTreeMap<String, usize>,
    pub machines: usize,
    pub took: Duration,
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            seed,
            struck,
            machines,
            took,
        } = self;
        let faults: usize = struck.values().sum();
        writeln!(
            out,
            "Seed {seed}: {faults} faults struck in {took:.0?}, over the lives of {machines} simulated machines"
        )?;
        for (kind, count) in struck {
            writeln!(out, "  {count:5} {kind}")?;
        }
        write!(out, "The auditor finds every promise kept.")
    }
}

struct Chaos<'a> {
    bed: &'a Testbed,
    storm: Storm<'a>,
    sizes: StdRng,
}

/// Deals faults until `faults` have struck. The first ones are one of each kind.
pub async fn run(binary: PathBuf, seed: u64, faults: usize) -> Result<Report> {
    println!("Chaos seed {seed}; WINDLASS_SEED={seed} deals the same faults again");
    let bed = Testbed::with(binary, Scenario::brisk()).await?;
    // An API server that has just started refuses a ServiceAccount until it has loaded the roles.
    let launch = bed
        .daemon()
        .uncharted()
        .brisk()
        .env("AZURE_REQUEST_TIMEOUT", "2s");
    let daemon = launch.start().await?;
    let web = deployment("web", MOST_PODS / 2, "1", json!({}));
    bed.apply([
        class("default", json!({})),
        pool("chaos", json!({})),
        web,
        pdb("web", json!({"maxUnavailable": 2})),
    ])
    .await?;

    let mut chaos = Chaos {
        bed: &bed,
        storm: Storm::new(&bed, daemon, seed),
        sizes: StdRng::seed_from_u64(!seed),
    };
    let start = Instant::now();
    chaos
        .rage(faults)
        .await
        .with_context(|| format!("seed {seed}"))?;
    chaos
        .recover()
        .await
        .with_context(|| format!("after the faults of seed {seed}"))?;
    Ok(Report {
        seed,
        struck: chaos.storm.struck(),
        machines: chaos.storm.machines(),
        took: start.elapsed(),
    })
}

impl Chaos<'_> {
    fn total(&self) -> usize {
        self.storm.struck().values().sum()
    }

    async fn rage(&mut self, faults: usize) -> Result<()> {
        let mut progress = (0, Instant::now());
        for round in 0.. {
            let before = self.total();
            if before >= faults {
                break;
            }
            if before > progress.0 {
                if before / 100 > progress.0 / 100 {
                    println!("{before} faults have struck");
                }
                progress = (before, Instant::now());
            }
            ensure!(
                progress.1.elapsed() < wait::PATIENCE,
                "the daemon has stopped calling Azure"
            );

            let blow = match BLOWS.get(round) {
                Some(each) => each.0,
                None => self.storm.draw()?,
            };
            self.storm.deal(blow).await?;
            let struck = async || {
                ensure!(self.total() > before || self.storm.daemon.exited().is_some());
                Ok(())
            };
            let idle = wait::until_within(IDLE, "a strike", struck).await.is_err();
            self.storm.revive()?;
            // A pause lets some work get through between faults.
            tokio::time::sleep(Duration::from_millis(self.storm.dice.random_range(0..400))).await;
            if idle || round % 6 == 5 {
                self.churn().await?;
            }
        }
        Ok(())
    }

    /// Resizes the workload, and checks that nothing has been broken for good so far.
    async fn churn(&mut self) -> Result<()> {
        self.bed
            .kube
            .scale("deployments", "web", self.sizes.random_range(0..=MOST_PODS))
            .await?;
        if self.sizes.random_ratio(1, 10) {
            self.storm.audit_so_far().await?;
        }
        Ok(())
    }

    /// With the faults over, the daemon must get there by itself, up and then down.
    async fn recover(&mut self) -> Result<()> {
        self.storm.calm()?;
        super::scale_up_and_down(self.bed, "web", MOST_PODS + 1).await?;
        self.storm.daemon.ensure_running()
    }
}

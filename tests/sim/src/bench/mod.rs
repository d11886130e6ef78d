//! Benchmarks of the real binary. Use release builds on an idle machine.

mod burst;
mod commands;
mod fleet;
mod karpenter;
mod meter;
mod roll;
mod rounds;
mod scale;
mod weighty;

use std::time::Duration;

use anyhow::Result;

use self::fleet::await_fleet;

/// A new process earns its bucket at one call a second.
const WARM_UP: Duration = Duration::from_secs(65);

#[derive(clap::Subcommand)]
pub enum Bench {
    /// Calls and times for a fleet that is created at once, rests, is adopted and is removed
    Burst(burst::Args),
    /// Calls and time for a new node image to replace a fleet
    Roll(roll::Args),
    /// The daemon's memory and processor time in a large cluster
    Scale(scale::Args),
    /// Its memory and series while a cluster grows from nothing and shrinks again, ten times
    Rounds(rounds::Args),
    /// Calls, times, memory, bills and evictions, beside a real Karpenter
    Karpenter(Box<karpenter::Args>),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(crate) enum Output {
    Table,
    Json,
}

pub async fn run(bench: Bench) -> Result<()> {
    match bench {
        Bench::Burst(args) => burst::run(args).await,
        Bench::Roll(args) => roll::run(args).await,
        Bench::Scale(args) => scale::run(args).await,
        Bench::Rounds(args) => rounds::run(args).await,
        Bench::Karpenter(args) => karpenter::run(*args).await,
    }
}

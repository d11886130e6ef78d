use std::io::{ErrorKind, Write};

use anyhow::{Context, Result};
use clap::{CommandFactory, Parser};
use windlass_sim::drill::{chaos, soak};
use windlass_sim::{bench, demo, up};

/// A simulated Azure and kubelets around a real Kubernetes control plane, for testing windlass.
#[derive(Parser)]
#[command(name = "windlass-sim", version)]
enum Command {
    /// Start a simulated AKS cluster on free loopback ports, until SIGTERM or Ctrl-C
    Up(up::Args),
    /// Watch windlass scale a simulated cluster up and down
    Demo(demo::Args),
    /// Strike windlass with random faults while a workload churns, then audit it
    Chaos(chaos::Args),
    /// Churn with every feature on, under faults, and look for broken promises and for growth
    Soak(soak::Args),
    /// Run a benchmark
    #[command(subcommand)]
    Bench(bench::Bench),
    /// Print a completion script for a shell
    Completions {
        /// The shell that will read it
        shell: clap_complete::Shell,
    },
}

#[tokio::main]
async fn main() -> Result<()> {
    match Command::parse() {
        Command::Up(args) => up::until_signal(up::run(args)).await.map(drop),
        Command::Chaos(args) => up::until_signal(chaos::command(args))
            .await?
            .context("interrupted"),
        Command::Soak(args) => up::until_signal(soak::command(args))
            .await?
            .context("interrupted"),
        Command::Bench(bench) => up::until_signal(bench::run(bench))
            .await?
            .context("interrupted"),
        Command::Demo(args) => up::until_signal(demo::run(args)).await.map(drop),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "windlass-sim", &mut script);
            match std::io::stdout().write_all(&script) {
                Err(error) if error.kind() != ErrorKind::BrokenPipe => Err(error.into()),
                _ => Ok(()),
            }
        }
    }
}

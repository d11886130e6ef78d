//! windlass and a real Karpenter do the same jobs, one after the other, each on a fresh cluster with
//! its own CRDs and default settings. Every figure is the simulator's or the kernel's.

mod burst;
mod chart;
mod program;
mod report;
mod settle;
#[cfg(test)]
mod tests;
mod workloads;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use itertools::iproduct;

use self::burst::Throttles;
use self::program::{Binaries, Program};
use self::report::Report;
use self::workloads::Workload;
use super::Output;

#[derive(clap::Args)]
#[group(id = "beside")]
pub struct Args {
    #[command(flatten)]
    binaries: Binaries,
    /// Which programs to run
    #[arg(long, value_delimiter = ',', default_value = "windlass,karpenter")]
    programs: Vec<Program>,
    /// The size of each burst
    #[arg(long, value_delimiter = ',', default_value = "100,1000", value_parser = clap::value_parser!(u16).range(1..=5000))]
    nodes: Vec<u16>,
    /// Azure's throttles, for a burst of each size
    #[arg(
        long,
        value_delimiter = ',',
        default_value = "off,per-operation,shared"
    )]
    throttles: Vec<Throttles>,
    /// From an accepted create to its Node, in a burst
    #[arg(long, default_value = "90s", value_parser = humantime::parse_duration)]
    boot: Duration,
    /// The workloads whose settled bills are compared [default: all]
    #[arg(long, value_delimiter = ',')]
    workloads: Vec<Workload>,
    /// How long no machine may come or go, and no pod be evicted, for a workload to be settled
    #[arg(long, default_value = "90s", value_parser = humantime::parse_duration)]
    quiet: Duration,
    /// How long a program has to go up, to go down or to settle, before it is reported unfinished
    #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
    limit: Duration,
    /// Parts to leave out
    #[arg(long, value_delimiter = ',')]
    skip: Vec<Part>,
    /// Keeps the figures in this JSON file after each job, and does no job that it already has
    #[arg(long, value_name = "FILE")]
    results: Option<PathBuf>,
    /// Draws the bursts without throttles, and the bills, in this SVG file
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    /// A table for people, or JSON for scripts
    #[arg(short, long, default_value = "table")]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Bursts,
    Bills,
}

pub async fn run(args: Args) -> Result<()> {
    args.binaries.check()?;
    let mut report = match &args.results {
        Some(path) if path.exists() => {
            let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(path)?)?);
            read().with_context(|| format!("reading the results {}", path.display()))?
        }
        _ => Report::default(),
    };
    // A failure after an hour must not lose the figures so far.
    let outcome = measure(&args, &mut report).await;
    match args.output {
        Output::Table => print!("{}", report.tables()),
        Output::Json => println!("{}", serde_json::to_string_pretty(&report)?),
    }
    outcome
}

async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    keep(args, report)?;
    if !args.skip.contains(&Part::Bursts) {
        for (&nodes, &throttles, &program) in
            iproduct!(&args.nodes, &args.throttles, &args.programs)
        {
            let job = ((nodes.into(), throttles, args.boot.as_secs_f64()), program);
            if (report.bursts.iter()).all(|it| (it.job(), it.program) != job) {
                eprintln!("{program}: {nodes} nodes, throttles {throttles}");
                let burst = burst::run(args, program, nodes.into(), throttles);
                report.bursts.push(burst.await?);
                keep(args, report)?;
            }
        }
    }
    if !args.skip.contains(&Part::Bills) {
        let workloads = match &args.workloads[..] {
            [] => clap::ValueEnum::value_variants(),
            chosen => chosen,
        };
        for (&workload, &program) in iproduct!(workloads, &args.programs) {
            if (report.bills.iter()).all(|it| (it.workload, it.program) != (workload, program)) {
                eprintln!("{program}: the workload {workload}");
                let bill = settle::run(args, program, workload);
                report.bills.push(bill.await?);
                keep(args, report)?;
            }
        }
    }
    Ok(())
}

fn keep(args: &Args, report: &mut Report) -> Result<()> {
    report.sort();
    write(
        args.results.as_deref(),
        serde_json::to_string_pretty(report)?,
    )?;
    write(args.chart.as_deref(), chart::draw(report))
}

fn write(path: Option<&Path>, text: String) -> Result<()> {
    path.map_or(Ok(()), |path| {
        std::fs::write(path, text).with_context(|| format!("writing {}", path.display()))
    })
}

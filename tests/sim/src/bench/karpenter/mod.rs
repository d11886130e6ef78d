//! windlass and a real Karpenter do the same jobs, one after the other, each on a fresh cluster with
//! its own CRDs and default settings. Every figure is the simulator's or the kernel's.

mod burst;
mod program;
mod report;
mod settle;
mod workloads;

use std::time::Duration;

use anyhow::Result;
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
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    quiet: Duration,
    /// How long a program has to go up, to go down or to settle, before it is reported unfinished
    #[arg(long, default_value = "15m", value_parser = humantime::parse_duration)]
    limit: Duration,
    /// Parts to leave out
    #[arg(long, value_delimiter = ',')]
    skip: Vec<Part>,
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
    let mut report = Report::default();
    // A failure after an hour must not lose the figures so far.
    let outcome = measure(&args, &mut report).await;
    match args.output {
        Output::Table => print!("{}", report.tables()),
        Output::Json => println!("{}", serde_json::to_string_pretty(&report)?),
    }
    outcome
}

async fn measure(args: &Args, report: &mut Report) -> Result<()> {
    if !args.skip.contains(&Part::Bursts) {
        for (&nodes, &throttles, &program) in
            iproduct!(&args.nodes, &args.throttles, &args.programs)
        {
            eprintln!("{program}: {nodes} nodes, throttles {throttles}");
            let burst = burst::run(args, program, nodes.into(), throttles);
            report.bursts.push(burst.await?);
        }
    }
    if !args.skip.contains(&Part::Bills) {
        let workloads = match &args.workloads[..] {
            [] => clap::ValueEnum::value_variants(),
            chosen => chosen,
        };
        for (&workload, &program) in iproduct!(workloads, &args.programs) {
            eprintln!("{program}: the workload {workload}");
            report
                .bills
                .push(settle::run(args, program, workload).await?);
        }
    }
    Ok(())
}

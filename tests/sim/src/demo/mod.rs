//! `windlass-sim demo`: the example pool and workload, scaled up and down where one can watch.

mod progress;
mod summary;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use self::progress::Progress;
use self::summary::Summary;
use crate::harness::{Binary, Daemon, Testbed};
use crate::prometheus::Prometheus;
use crate::scenario::Scenario;

const RULES: &str = include_str!("rules.yaml");
const POOL: &str = include_str!("pool.yaml");
const WORKLOAD: &str = include_str!("workload.yaml");

#[derive(clap::Args)]
pub struct Args {
    /// How many pods to ask for, of one CPU each
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..=700))]
    replicas: u16,
    /// How long the quickest machine takes to boot. Azure takes about 90s
    #[arg(long, default_value = "4s", value_parser = crate::azure::span::parse)]
    boot: Duration,
    /// Run Prometheus too, and keep everything running afterwards, until Ctrl-C
    #[arg(long)]
    keep: bool,
    #[command(flatten)]
    windlass: Binary,
}

pub async fn run(args: Args) -> Result<()> {
    let mut scenario = Scenario::default();
    (
        scenario.azure.timings.boot,
        scenario.azure.timings.boot_spread,
    ) = (args.boot, Duration::from_secs(5));
    println!(
        "Starting a real Kubernetes control plane, and a simulated Azure with its published throttles"
    );
    let bed = Testbed::with(args.windlass.path()?, scenario).await?;
    // An interruption is no failure.
    bed.show_logs(false);
    let outcome = show(&bed, &args).await;
    bed.show_logs(outcome.is_err());
    outcome
}

async fn show(bed: &Testbed, args: &Args) -> Result<()> {
    let mut daemon = bed.daemon().uncharted().start().await?;
    // From the start, so that the boards have the demo to show.
    let prometheus = if args.keep {
        Some(prometheus(bed, &daemon).await?)
    } else {
        None
    };
    println!("windlass is running. Applying a NodePool and a Deployment");
    bed.kube.apply(POOL).await?;
    bed.kube.apply(WORKLOAD).await?;
    bed.kube
        .await_condition("nodepools", "general", "Ready", "True")
        .await?;

    let patience = args.boot + crate::wait::PATIENCE;
    let replicas = args.replicas.into();
    println!("\nScaling to {replicas} pods");
    bed.kube.scale("deployments", "web", replicas).await?;
    let up = Progress::follow(bed, &mut daemon, patience, |now| {
        now.running == replicas && now.ready == now.machines
    })
    .await?;
    let bought = bed.azure.machines();
    let cost = report(bed, &["cost"]).await?;

    println!("\nScaling to 0");
    bed.kube.scale("deployments", "web", 0).await?;
    let down = Progress::follow(bed, &mut daemon, patience, |now| {
        now.claims + now.machines + now.nodes == 0
    })
    .await?;

    // The audit waits for the gauges to catch up.
    let verdict = bed.audit().await;
    let findings = bed.findings().await?;
    let summary = Summary {
        up,
        down,
        bought,
        requests: bed.azure.requests(),
        findings,
    };
    println!("\n{summary}");
    println!("{}", report(bed, &["history", "--limit", "3"]).await?);
    println!("And the bill, while the {replicas} pods ran:\n\n{cost}");
    verdict?;

    let Some(prometheus) = prometheus else {
        println!(
            "To keep it all running, with Prometheus, and drive it yourself: make demo KEEP=1"
        );
        return Ok(());
    };
    keep(bed, &mut daemon, &prometheus).await
}

/// A command of windlass's, as a terminal would show it.
async fn report(bed: &Testbed, args: &[&str]) -> Result<String> {
    let text = crate::tools::output(bed.windlass(args)).await?;
    Ok(format!("$ windlass {}\n{text}", args.join(" ")))
}

async fn prometheus(bed: &Testbed, daemon: &Daemon) -> Result<Prometheus> {
    let rules = bed.dir.join("rules.yaml");
    std::fs::write(&rules, RULES)?;
    Prometheus::start(
        &bed.dir,
        &[daemon.metrics_address()],
        &rules,
        Duration::from_secs(2),
    )
    .await
}

async fn keep(bed: &Testbed, daemon: &mut Daemon, prometheus: &Prometheus) -> Result<()> {
    let kubectl = crate::tools::find("kubectl").unwrap_or_else(|_| PathBuf::from("kubectl"));
    println!("Everything keeps running until Ctrl-C. In another terminal:\n");
    println!("  set -a; . {}; set +a", bed.write_env()?.display());
    println!("  {} scale deployment web --replicas 50", kubectl.display());
    println!("  {} status\n", bed.binary().display());
    println!("Metrics     http://{}/metrics", daemon.metrics_address());
    println!("Prometheus  {}", prometheus.url());
    println!(
        "Grafana     add that as a Prometheus data source; then Dashboards, New, Import, dashboards/*.json"
    );
    loop {
        tokio::time::sleep(Duration::from_secs(1)).await;
        bed.control_plane.ensure_running()?;
        keep_running(daemon)?;
    }
}

/// On a busy machine the API server can stall long enough to cost the daemon its Lease. It then ends,
/// and is started again as its pod would be. Any other end is a failure.
fn keep_running(daemon: &mut Daemon) -> Result<()> {
    if daemon.has_lost_lease() {
        println!("windlass could not renew its Lease on this busy machine, and is restarted");
        return daemon.respawn();
    }
    daemon.ensure_running()
}

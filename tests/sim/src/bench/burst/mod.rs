//! A fleet is created, rests, is adopted after a restart and is removed, with Azure's published
//! throttles and recorded pace. Every figure is taken from the simulator's own record.

mod floor;
mod report;

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::time::sleep;

use self::report::{Down, Figures, Rest, Up};
use super::meter::Calls;
use super::{Output, WARM_UP, await_fleet};
use crate::azure::{Fault, FaultKind, Operation, Step, Timings};
use crate::harness::Binary;
use crate::manifests::{class, on_demand, pod, pool};
use crate::{Daemon, Object, Scenario, Testbed, wait};

const SIZES: [&str; 10] = [
    "Standard_D2s_v5",
    "Standard_D4s_v5",
    "Standard_D8s_v5",
    "Standard_D16s_v5",
    "Standard_D2as_v5",
    "Standard_D4as_v5",
    "Standard_E2s_v5",
    "Standard_E4s_v5",
    "Standard_F2s_v2",
    "Standard_F4s_v2",
];
const LATE_FAILURES: usize = 16;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    binary: Binary,
    /// How many nodes
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(20..=5000))]
    nodes: u16,
    /// How many sizes they are spread over, each in a static pool of its own
    #[arg(long, default_value = "1", value_parser = clap::value_parser!(u8).range(1..=10))]
    sizes: u8,
    /// From an accepted create to its Node
    #[arg(long, default_value = "90s", value_parser = humantime::parse_duration)]
    boot: Duration,
    /// Calls a second that another client takes from the shared bucket, which refills at 1
    #[arg(long, default_value = "0", value_parser = share)]
    neighbour: f64,
    /// How long the settled fleet is watched [default: 2 minutes, or 15 s for each 50 nodes]
    #[arg(long, value_parser = humantime::parse_duration)]
    rest: Option<Duration>,
    /// Run the daemon without a Lease, which it may lose when the API server is short of cores
    #[arg(long)]
    no_lease: bool,
    /// Parts to leave out
    #[arg(long, value_delimiter = ',')]
    skip: Vec<Part>,
    /// A table for people, or JSON for scripts
    #[arg(short, long, default_value = "table")]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// One pending pod on the idle cluster
    Pod,
    Rest,
    Restart,
    /// The removal, and so the failures too
    Down,
    /// A second burst, in which some creates fail late
    Failures,
}

fn share(text: &str) -> Result<f64, &'static str> {
    let share = text
        .parse()
        .ok()
        .filter(|share| (0.0..=0.9).contains(share));
    share.ok_or("expected a number from 0 to 0.9")
}

pub async fn run(args: Args) -> Result<()> {
    let (nodes, sizes) = (usize::from(args.nodes), usize::from(args.sizes));
    let counts: Vec<_> = (0..sizes).map(|index| (nodes + index) / sizes).collect();
    let mut scenario = Scenario::large(args.boot);
    scenario.azure.cluster.machines_pools = vec!["windlass".into()];
    scenario.azure.throttles.neighbour = args.neighbour;

    let bed = Testbed::with(args.binary.path()?, scenario.clone()).await?;
    let daemon = bed.daemon().uncharted();
    let daemon = daemon.without_lease(args.no_lease).start().await?;
    bed.apply([class("default", json!({}))]).await?;
    let mut bench = Bench {
        bed: &bed,
        daemon,
        counts: &counts,
        nodes,
        boot: args.boot,
    };
    let wanted = |part| !args.skip.contains(&part);

    let mut figures = Figures::new(nodes, sizes, args.boot, args.neighbour);
    if wanted(Part::Pod) {
        figures.pod_to_put_seconds = Some(bench.lone_pod().await?);
    }
    figures.up = bench.up().await?;
    if wanted(Part::Rest) {
        let pages = Duration::from_secs(15) * u32::from(args.nodes / 50);
        figures.rest = Some(
            bench
                .rest(args.rest.unwrap_or(pages.max(Duration::from_secs(120))))
                .await,
        );
    }
    if wanted(Part::Restart) {
        figures.restart = Some(bench.restart().await?);
    }
    if wanted(Part::Down) {
        figures.down = Some(bench.down().await?);
    }
    bed.audit().await?;
    if wanted(Part::Down) && wanted(Part::Failures) {
        figures.failure_noticed_seconds = Some(bench.late_failures().await?);
    }
    figures.total = bench.calls_since(0);
    drop(bench);
    bed.close();

    figures.floor = floor::floor(&counts, &scenario.azure);
    match args.output {
        Output::Table => println!("{}", figures.table()),
        Output::Json => println!("{}", serde_json::to_string_pretty(&figures)?),
    }
    Ok(())
}

struct Bench<'a> {
    bed: &'a Testbed,
    daemon: Daemon,
    counts: &'a [usize],
    nodes: usize,
    boot: Duration,
}

impl Bench<'_> {
    fn begin(&self, what: &str) -> (usize, Duration) {
        let now = self.bed.azure.elapsed();
        eprintln!("{:>5} s  {what}", now.as_secs());
        (self.bed.azure.requests().len(), now)
    }

    fn calls_since(&self, mark: usize) -> Calls {
        Calls::of(&self.bed.azure.requests()[mark..])
    }

    fn seconds_since(&self, start: Duration) -> f64 {
        (self.bed.azure.elapsed() - start).as_secs_f64()
    }

    /// Long enough for a client that spends a call on each machine.
    fn patience(&self) -> Duration {
        wait::PATIENCE + self.boot * 2 + Duration::from_secs(self.nodes as u64)
    }

    /// The slowest of three, each from a pod's creation to the arrival of its machine's PUT.
    async fn lone_pod(&self) -> Result<f64> {
        let (bed, mut slowest) = (self.bed, 0.0_f64);
        self.begin("one pod at a time");
        bed.azure
            .set_timings(|timings| *timings = Timings::default());
        bed.apply([pool("lone", json!({}))]).await?;
        bed.kube
            .await_condition("nodepools", "lone", "Ready", "True")
            .await?;
        for round in 0..3 {
            sleep(Duration::from_secs(8)).await;
            let (name, mark, start) = (
                format!("lone-{round}"),
                bed.azure.requests().len(),
                bed.azure.elapsed(),
            );
            bed.apply([pod(&name, "1", json!({}))]).await?;
            bed.await_running(&name, 1).await?;
            let requests = bed.azure.requests();
            let put = requests[mark..]
                .iter()
                .find(|request| request.operation == Operation::PutMachine);
            slowest =
                slowest.max((put.context("the pod ran without a PUT")?.at - start).as_secs_f64());
            bed.kube.delete("pods", &name).await?;
            for claim in bed.await_claims(1).await? {
                bed.kube.delete("nodeclaims", claim.name()).await?;
            }
            bed.await_claims(0).await?;
        }
        bed.kube.delete("nodepools", "lone").await?;
        bed.azure.set_timings(|timings| {
            *timings = Timings {
                boot: self.boot,
                ..Timings::recorded()
            }
        });
        Ok(slowest)
    }

    async fn scale(&self, full: bool) -> Result<()> {
        let pools = self
            .counts
            .iter()
            .zip(SIZES)
            .enumerate()
            .map(|(index, (count, size))| {
                let template = json!({"spec": {"requirements": on_demand(&[size])}});
                let replicas = if full { *count } else { 0 };
                pool(
                    &format!("burst{index}"),
                    json!({"replicas": replicas, "template": template}),
                )
            });
        self.bed.apply(pools).await
    }

    async fn await_fleet(&self, size: usize) -> Result<()> {
        await_fleet(self.bed, &self.daemon, size, self.patience()).await
    }

    async fn warm_up(&self) {
        self.begin("idle, to fill the bucket");
        sleep(WARM_UP).await;
    }

    async fn up(&self) -> Result<Up> {
        self.warm_up().await;
        let (mark, start) = self.begin("up");
        self.scale(true).await?;
        self.await_fleet(self.nodes).await?;
        let changes = self.bed.azure.changes();
        let created = changes
            .iter()
            .filter(|change| change.step == Step::Created)
            .map(|change| change.at);
        Ok(Up {
            calls: self.calls_since(mark),
            accepted_seconds: (created.max().context("nothing was created")? - start).as_secs_f64(),
            ready_seconds: self.seconds_since(start),
        })
    }

    async fn rest(&self, period: Duration) -> Rest {
        // The last status writes and events of the burst are no part of the rest.
        sleep(Duration::from_secs(15)).await;
        let ((mark, _), writes) = (self.begin("at rest"), self.daemon.writes().len());
        sleep(period).await;
        let calls = self.calls_since(mark);
        Rest {
            seconds: period.as_secs_f64(),
            calls_per_second: calls.all as f64 / period.as_secs_f64(),
            calls,
            kubernetes_writes: self.daemon.writes().len() - writes,
        }
    }

    /// The calls of a new process until it has listed the fleet, and for 20 s more.
    async fn restart(&mut self) -> Result<Calls> {
        self.daemon.kill();
        let (mark, _) = self.begin("restart after SIGKILL");
        self.daemon.respawn()?;
        wait::until_within(self.patience(), "a complete list", async || {
            let scrape = self.daemon.metrics().await?;
            ensure!(
                scrape.sum(
                    "windlass_last_sync_timestamp_seconds",
                    &[("source", "machines")]
                ) > 0.0
            );
            Ok(())
        })
        .await?;
        sleep(Duration::from_secs(20)).await;
        self.bed.has_claims(self.nodes).await?;
        Ok(self.calls_since(mark))
    }

    async fn down(&self) -> Result<Down> {
        self.warm_up().await;
        let (mark, start) = self.begin("down");
        self.scale(false).await?;
        self.await_fleet(0).await?;
        Ok(Down {
            calls: self.calls_since(mark),
            gone_seconds: self.seconds_since(start),
        })
    }

    /// The longest time from a machine's failure to the arrival of its delete. The failures are
    /// spread over the fleet and over the boot, so that one comes just after each read.
    async fn late_failures(&self) -> Result<f64> {
        let azure = &self.bed.azure;
        for index in 1..=LATE_FAILURES as u32 {
            let fault = Fault::new(FaultKind::CreateFailed)
                .count(1)
                .delay(self.boot * index / (LATE_FAILURES as u32 + 1));
            azure.add_fault(Fault {
                skip: (self.nodes / LATE_FAILURES - 1) as u32,
                ..fault
            });
        }
        self.warm_up().await;
        self.begin("up again, with late failures");
        self.scale(true).await?;
        wait::until_within(
            self.patience(),
            "every failed machine's delete",
            async || {
                let changes = azure.changes();
                let failures = changes
                    .iter()
                    .filter(|change| matches!(change.step, Step::Failed(_)));
                let waits: Vec<_> = failures
                    .filter_map(|failure| {
                        let delete = changes
                            .iter()
                            .find(|c| c.step == Step::DeleteRequested && c.name == failure.name)?;
                        Some(delete.at.saturating_sub(failure.at).as_secs_f64())
                    })
                    .collect();
                ensure!(
                    waits.len() == LATE_FAILURES,
                    "{} of {LATE_FAILURES} were deleted",
                    waits.len()
                );
                Ok(waits.into_iter().fold(0.0, f64::max))
            },
        )
        .await
    }
}

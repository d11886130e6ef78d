//! The daemon buys a large cluster, sees it fill, rests, follows some turnover and is restarted.
//!
//! One pending pod for each node makes it buy the fleet. The other pods are created already bound,
//! since scheduling them would only measure the control plane.

use std::time::Duration;

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};
use futures::{StreamExt, TryStreamExt, stream};
use http::Method;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::{Instant, interval, sleep};

use super::commands::CommandTimes;
use super::meter::{Usage, attended, verdict};
use super::{Output, await_fleet, weighty};
use crate::harness::Binary;
use crate::manifests::{class, deployment, on_demand, pool};
use crate::{Daemon, Object, Scenario, Testbed, wait};

const PODS: &str = "/api/v1/namespaces/default/pods";
const PODS_PER_APP: usize = 50;
const HEARTBEAT: Duration = Duration::from_secs(300);
/// Pods that go and come each second during the turnover.
const TURNOVER: u32 = 2;
const PATIENCE: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    binary: Binary,
    /// How many nodes
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(10..=5000))]
    nodes: u16,
    /// How many pods each of them runs
    #[arg(long, default_value = "10", value_parser = clap::value_parser!(u8).range(2..=15))]
    pods_per_node: u8,
    /// How long the rest, and then the turnover, are watched
    #[arg(long, default_value = "2m", value_parser = humantime::parse_duration)]
    watch: Duration,
    /// Run the daemon without a Lease, which it may lose when the API server is short of cores
    #[arg(long)]
    no_lease: bool,
    /// A table for people, or JSON for scripts
    #[arg(short, long, default_value = "table")]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    nodes: usize,
    pods: usize,
    pod_bytes: usize,
    /// The first process, once the nodes were bought and ran their first pods.
    bought: Usage,
    /// The first process, once the cluster was full.
    built: Usage,
    rest_cpu_percent: f64,
    turnover_cpu_percent: f64,
    /// The first process, at its end.
    last: Usage,
    /// A second process, with `KARPENTER_METRICS`, once it was ready.
    restarted: Usage,
    karpenter_metrics_rest_cpu_percent: f64,
    karpenter_metrics_peak_mib: f64,
    commands: CommandTimes,
}

pub async fn run(args: Args) -> Result<()> {
    let nodes = usize::from(args.nodes);
    let scenario = Scenario::large(Duration::from_secs(20));
    let bed = Testbed::with(args.binary.path()?, scenario).await?;
    let daemon = bed.daemon().unproxied().without_lease(args.no_lease);
    let mut daemon = daemon.start().await?;
    let cluster = attended(&daemon, Cluster::buy(&bed, &daemon, nodes)).await?;
    let bought = Usage::of(&daemon)?;
    attended(&daemon, cluster.fill(args.pods_per_node.into())).await?;
    let built = Usage::of(&daemon)?;
    let rest_cpu_percent = cluster.watch(&daemon, args.watch, false).await?;
    let turnover_cpu_percent = cluster.watch(&daemon, args.watch, true).await?;
    let last = Usage::of(&daemon)?;
    // A large run is too dear to lose these to a failure of what follows.
    cluster.begin(&format!(
        "so far: {:.1} MiB at the peak, {:.0} processor seconds to build, \
         {rest_cpu_percent:.1}% of a core at rest, {turnover_cpu_percent:.1}% with turnover",
        last.peak_mib, built.cpu_seconds
    ));

    let commands = attended(&daemon, CommandTimes::measure(&bed)).await?;
    cluster.begin(&format!("commands:\n{}", commands.table(nodes)));

    cluster.begin("restart, with Karpenter's metrics");
    daemon.terminate().await?;
    daemon.set_env("KARPENTER_METRICS", true);
    daemon.respawn()?;
    let ready = async || daemon.probe("/readyz").await;
    wait::until_within(PATIENCE, "the cluster to be listed", ready).await?;
    let restarted = Usage::of(&daemon)?;
    let karpenter_metrics_rest_cpu_percent = cluster.watch(&daemon, args.watch, false).await?;
    let karpenter_metrics_peak_mib = Usage::of(&daemon)?.peak_mib;
    let pods = nodes * usize::from(args.pods_per_node);
    let running = [("phase", "Running")];
    let seen = daemon
        .metrics()
        .await?
        .sum("karpenter_pods_state", &running);
    ensure!(seen == pods as f64, "the daemon sees {seen} of {pods} pods");

    let sample = bed.kube.get("pods", &Cluster::pod_name(0, 0)).await?;
    let figures = Figures {
        nodes,
        pods,
        pod_bytes: sample.to_string().len(),
        bought,
        built,
        rest_cpu_percent,
        turnover_cpu_percent,
        last,
        restarted,
        karpenter_metrics_rest_cpu_percent,
        karpenter_metrics_peak_mib,
        commands,
    };
    match args.output {
        Output::Table => println!("{}", figures.table()),
        Output::Json => println!("{}", serde_json::to_string_pretty(&figures)?),
    }
    bed.audit().await
}

struct Cluster<'a> {
    bed: &'a Testbed,
    nodes: Vec<String>,
}

impl<'a> Cluster<'a> {
    async fn buy(bed: &'a Testbed, daemon: &Daemon, count: usize) -> Result<Self> {
        let nodes = Vec::new();
        let mut cluster = Self { bed, nodes };
        cluster.begin("pending pods buy the nodes");
        // Consolidation is on, and finds nothing: no size here holds two of the large pods.
        let sizes = ["Standard_D4s_v5", "Standard_D4as_v5", "Standard_E4s_v5"];
        let spec = json!({
            "template": {"spec": {"requirements": on_demand(&sizes)}},
            "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized", "consolidateAfter": "20s"},
        });
        for first in (0..count).step_by(PODS_PER_APP) {
            let (app, replicas) = (format!("large{first}"), PODS_PER_APP.min(count - first));
            let template = json!({"template": weighty::template(&app, 2500)});
            bed.apply([deployment(&app, replicas, "0", template)])
                .await?;
        }
        bed.apply([class("default", json!({})), pool("main", spec)])
            .await?;
        await_fleet(bed, daemon, count, PATIENCE).await?;
        cluster.await_running().await?;
        let claims = bed.kube.list("nodeclaims").await?;
        let names = claims.iter().map(|claim| claim.text("/status/nodeName"));
        cluster.nodes = names.map(str::to_owned).collect();
        Ok(cluster)
    }

    async fn fill(&self, pods_per_node: usize) -> Result<()> {
        self.begin("the other pods arrive");
        let beats = (0..self.nodes.len()).map(|node| self.beat(node));
        let beats = stream::iter(beats).buffer_unordered(8);
        beats.try_collect::<()>().await?;
        let pods = 0..self.nodes.len() * (pods_per_node - 1);
        let pods = stream::iter(pods.map(|index| self.add_pod(index, 0)));
        pods.buffer_unordered(8).try_collect::<()>().await?;
        self.await_running().await
    }

    fn begin(&self, what: &str) {
        eprintln!("{:>5} s  {what}", self.bed.azure.elapsed().as_secs());
    }

    async fn send(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let kind = match method {
            Method::PATCH => "application/strategic-merge-patch+json",
            _ => "application/json",
        };
        Ok(self.bed.kube.send(method, path, kind, body).await?)
    }

    async fn await_running(&self) -> Result<()> {
        // Version 0 is served from the API server's cache, where a search costs little.
        let path = format!("{PODS}?resourceVersion=0&fieldSelector=status.phase!=Running");
        wait::until_within(PATIENCE, "every pod to run", async || {
            sleep(Duration::from_secs(3)).await;
            let left = self.send(Method::GET, &path, &Value::Null).await?;
            let left = left.items("/items").len();
            ensure!(left == 0, "{left} do not");
            Ok(())
        })
        .await
    }

    fn pod_name(index: usize, generation: usize) -> String {
        format!("small{}-{generation}-{index}", index / PODS_PER_APP)
    }

    async fn add_pod(&self, index: usize, generation: usize) -> Result<()> {
        let (app, name) = (index / PODS_PER_APP, Self::pod_name(index, generation));
        let mut pod = weighty::template(&format!("small{app}"), 10 + app % 50);
        if app.is_multiple_of(5) {
            pod["metadata"]["labels"]["statefulset.kubernetes.io/pod-name"] = name.clone().into();
        }
        pod["metadata"]["name"] = name.into();
        pod["spec"]["nodeName"] = self.nodes[index % self.nodes.len()].clone().into();
        self.send(Method::POST, PODS, &pod).await.map(drop)
    }

    async fn beat(&self, node: usize) -> Result<()> {
        let path = format!("/api/v1/nodes/{}/status", self.nodes[node]);
        self.send(Method::PATCH, &path, &weighty::heartbeat())
            .await
            .map(drop)
    }

    async fn heartbeats(&self) -> Result<()> {
        let mut ticks = interval(HEARTBEAT / self.nodes.len() as u32);
        for node in (0..self.nodes.len()).cycle() {
            ticks.tick().await;
            self.beat(node).await?;
        }
        Ok(())
    }

    /// Each step adds a pod and deletes it again a little later, so the count stays the same.
    async fn turnover(&self, period: Duration) -> Result<()> {
        let (mut ticks, end) = (
            interval(Duration::from_secs(1) / (2 * TURNOVER)),
            Instant::now() + period,
        );
        for index in (0..).take_while(|_| Instant::now() < end) {
            self.add_pod(index, 1).await?;
            ticks.tick().await;
            let path = format!("{PODS}/{}", Self::pod_name(index, 1));
            self.send(Method::DELETE, &path, &Value::Null).await?;
            ticks.tick().await;
        }
        Ok(())
    }

    /// The share of a core that the daemon takes, in percent, while nodes report as they really do.
    async fn watch(&self, daemon: &Daemon, period: Duration, turnover: bool) -> Result<f64> {
        let measure = async {
            if !turnover {
                // Nodes become candidates for consolidation, and are marked with why they stay.
                sleep(Duration::from_secs(45 + self.nodes.len() as u64 / 50)).await;
            }
            self.begin(if turnover { "turnover" } else { "at rest" });
            let (before, start) = (Usage::of(daemon)?, Instant::now());
            match turnover {
                true => self.turnover(period).await?,
                false => sleep(period).await,
            }
            let spent = Usage::of(daemon)?.cpu_seconds - before.cpu_seconds;
            Ok(100.0 * spent / start.elapsed().as_secs_f64())
        };
        tokio::select! {
            share = attended(daemon, measure) => share,
            Err(error) = self.heartbeats() => Err(error),
        }
    }
}

impl Figures {
    #[rustfmt::skip]
    fn table(&self) -> String {
        let small = self.nodes <= 1000;
        let (memory, cpu) = (Some(if small { 100.0 } else { 400.0 }), small.then_some(2.0));
        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header(["", "windlass", "target"]);
        for (name, figure, limit) in [
            ("Peak memory, MiB", self.last.peak_mib, memory),
            ("Memory at the end, MiB", self.last.resident_mib, None),
            ("Processor seconds to buy the nodes", self.bought.cpu_seconds, None),
            ("Processor seconds while the other pods arrive", self.built.cpu_seconds - self.bought.cpu_seconds, None),
            ("At rest, % of a core", self.rest_cpu_percent, cpu),
            ("With turnover, % of a core", self.turnover_cpu_percent, None),
            ("Processor seconds from a restart to ready", self.restarted.cpu_seconds, None),
            ("With KARPENTER_METRICS: peak memory, MiB", self.karpenter_metrics_peak_mib, memory),
            ("With KARPENTER_METRICS: at rest, % of a core", self.karpenter_metrics_rest_cpu_percent, cpu),
        ] {
            table.add_row([name.into(), format!("{figure:.1}"), verdict(figure, limit)]);
        }
        let Self { nodes, pods, pod_bytes, .. } = self;
        let commands = self.commands.table(*nodes);
        format!("Simulated Azure: {nodes} nodes, and {pods} pods of {pod_bytes} bytes\n\n{table}\n\n{commands}")
    }
}

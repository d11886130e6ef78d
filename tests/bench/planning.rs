//! Times the planner, and compares its bill with first-fit-decreasing's, with a lower bound, and with
//! its own bills when fewer sizes are allowed. `strain` adds the shapes that are hard on it.

mod catalogs;
mod strain;

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use clap::Parser;
use jiff::Timestamp;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};
use windlass::harness::planning::{
    Catalog, Manifests, Market, Options, Snapshot, Strategy, lower_bound, provision,
};
use windlass_sim::manifests::{class, commitment, overlay, pod, pool, reservation};

#[derive(Parser)]
struct Args {
    #[command(flatten)]
    catalogs: catalogs::Args,
    #[arg(long, value_delimiter = ',', default_value = "500,5000,50000")]
    pods: Vec<usize>,
    #[command(flatten)]
    strain: strain::Args,
}

/// A pod of random size. With `mixed`, a fifth each have no rule, a spread over zones, a spread over
/// nodes, a zonal affinity to their own group, and an anti-affinity to each other over the hostname.
/// A pod's label and its spread's selector are drawn independently, from seven values.
fn one_pod(number: usize, mixed: bool, rng: &mut StdRng) -> Value {
    let cpu = [100, 250, 500, 1000, 1500][rng.random_range(0..5)];
    let memory = [100, 256, 512, 1024, 2048, 4096][rng.random_range(0..6)];
    let mut labels = json!({"group": rng.random_range(0..7).to_string()});
    let other = json!({"group": rng.random_range(0..7).to_string()});
    let (zone, host) = ("topology.kubernetes.io/zone", "kubernetes.io/hostname");
    let spread = |key| json!({"topologySpreadConstraints": [{"maxSkew": 1, "topologyKey": key, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": other}}]});
    let mut self_selecting = |kind: &str, key, own: Value| {
        labels = own;
        json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": [{"topologyKey": key, "labelSelector": {"matchLabels": labels}}]}}})
    };
    let mut spec = match if mixed { number % 5 } else { 0 } {
        0 => json!({}),
        1 => spread(zone),
        2 => spread(host),
        3 => self_selecting("podAffinity", zone, json!({"friends": other["group"]})),
        _ => self_selecting("podAntiAffinity", host, json!({"app": "loner"})),
    };
    spec["containers"] = json!([{"name": "main", "resources": {"requests": {"cpu": format!("{cpu}m"), "memory": format!("{memory}Mi")}}}]);
    let mut pod = pod(&format!("pod-{number}"), "0", spec);
    pod["metadata"]["labels"] = labels;
    pod
}

fn snapshot(pods: usize, mixed: bool, now: Timestamp) -> Result<Snapshot> {
    let mut rng = StdRng::seed_from_u64(42);
    let anything = pool("any", json!({"template": {"spec": {"requirements": []}}}));
    let pods = (0..pods).map(|number| one_pod(number, mixed, &mut rng));
    let objects = [class("default", json!({})), anything]
        .into_iter()
        .chain(pods);
    with(&Snapshot::default(), objects, now)
}

fn with(
    snapshot: &Snapshot,
    objects: impl IntoIterator<Item = Value>,
    now: Timestamp,
) -> Result<Snapshot> {
    let mut manifests = Manifests::default();
    for object in objects {
        manifests.add(object).map_err(|fault| anyhow!("{fault}"))?;
    }
    manifests
        .apply(snapshot.clone(), now)
        .map_err(|error| anyhow!(error))
}

fn require(key: &str, operator: &str, value: impl ToString) -> Value {
    json!([{"key": format!("karpenter.azure.com/sku-{key}"), "operator": operator, "values": [value.to_string()]}])
}

/// Twenty overlays, four reservations and a savings plan. The commitments are unused, and too small
/// for 5,000 pods.
fn own_prices() -> impl Iterator<Item = Value> {
    let overlays = (1..=20).map(|n| {
        let requirements = match n % 2 {
            0 => require("version", "In", n / 2),
            _ => require("cpu", "In", n + 1),
        };
        overlay(
            &format!("o{n}"),
            json!({"weight": n, "priceAdjustment": format!("-{n}%"), "requirements": requirements}),
        )
    });
    let reservations = ["Fsv2", "Dsv3", "Dsv4", "Dsv5"].map(|series| reservation(series, 200));
    let plan = commitment(
        "plan",
        json!({"savingsPlan": {"hourly": 10, "discount": "30%"}}),
    );
    overlays.chain(reservations).chain([plan])
}

/// The time of a pass with [`own_prices`], which includes resolving them.
fn time_with_own_prices(snapshot: &Snapshot, market: &Market, now: Timestamp) -> Result<f64> {
    let snapshot = with(snapshot, own_prices(), now)?;
    let plan = || {
        let mut market = market.clone();
        market.set_prices(&snapshot, now);
        provision(&snapshot, &market, &Options::default(), now)
    };
    ensure!(plan().price().prepaid > 0.0, "no commitment was used");
    Ok(time(|| drop(plan())).0)
}

/// The lowest bill among pools that allow only some of the sizes.
fn least_with_fewer_sizes(snapshot: &Snapshot, market: &Market, now: Timestamp) -> Result<f64> {
    let by_cores = [2, 4, 8, 16, 32, 64]
        .into_iter()
        .flat_map(|cores| ["In", "Gt", "Lt"].map(|it| require("cpu", it, cores)));
    let by_family = ["D", "E", "F"].map(|it| require("family", "In", it));
    let by_version = (2..=6).map(|it| require("version", "In", it));
    let mut least = f64::INFINITY;
    for requirements in by_cores.chain(by_family).chain(by_version) {
        let narrow = pool(
            "any",
            json!({"template": {"spec": {"requirements": requirements}}}),
        );
        let plan = provision(
            &with(snapshot, [narrow], now)?,
            market,
            &Options::default(),
            now,
        );
        if plan.unschedulable.is_empty() {
            least = least.min(plan.hourly());
        }
    }
    Ok(least)
}

/// This thread's processor time, if the system reports it. It advances in scheduler ticks.
fn cpu_time() -> Option<Duration> {
    let counters = std::fs::read_to_string("/proc/thread-self/schedstat").ok()?;
    Some(Duration::from_nanos(
        counters.split(' ').next()?.parse().ok()?,
    ))
}

/// The mean wall and processor time of a pass, in milliseconds, over at least a second and five passes.
fn time(pass: impl Fn()) -> (f64, Option<f64>) {
    let (start, cpu_start, mut passes) = (Instant::now(), cpu_time(), 0);
    while passes < 5 || start.elapsed() < Duration::from_secs(1) {
        pass();
        passes += 1;
    }
    let each = |total: Duration| total.as_secs_f64() * 1000.0 / f64::from(passes);
    (
        each(start.elapsed()),
        cpu_time()
            .zip(cpu_start)
            .map(|(end, start)| each(end - start)),
    )
}

fn measure(snapshot: &Snapshot, market: &Market, now: Timestamp) -> Result<[String; 10]> {
    let plan = |strategy| {
        provision(
            snapshot,
            market,
            &Options {
                strategy,
                ..Options::default()
            },
            now,
        )
    };
    let (ours, first_fit) = (plan(Strategy::Cheapest), plan(Strategy::FirstFit));
    ensure!(
        ours.unschedulable.is_empty() && first_fit.unschedulable.is_empty(),
        "pods were left out"
    );
    ensure!(
        ours.hourly() <= first_fit.hourly() + 1e-6,
        "the bill is above first-fit-decreasing's"
    );
    let (wall, cpu) = time(|| drop(plan(Strategy::Cheapest)));

    let sizes = market
        .catalog
        .instance_types(&snapshot.classes[0], &market.facts, &market.learned);
    let priced_sizes: Vec<_> = sizes
        .into_iter()
        .filter(|size| !size.is_burstable())
        .map(|size| (size.allocatable, size.offerings[0].quote.rank()))
        .collect();
    let shapes = snapshot.pods.iter().map(|pod| &pod.shape);
    let pods = shapes.map(|shape| (&shape.requests, !shape.anti_affinity.is_empty()));
    let bound = lower_bound(pods, &priced_sizes);
    ensure!(
        bound <= ours.hourly() + 1e-6,
        "the bill is below its lower bound"
    );
    Ok([
        priced_sizes.len().to_string(),
        format!("{wall:.1}"),
        cpu.map_or("-".into(), |cpu| format!("{cpu:.1}")),
        format!("{:.1}", time_with_own_prices(snapshot, market, now)?),
        format!("{:.0}", snapshot.pods.len() as f64 / wall * 1000.0),
        ours.launches.len().to_string(),
        format!("{:.2}", ours.hourly()),
        format!("{:.1}%", 100.0 * (1.0 - ours.hourly() / first_fit.hourly())),
        format!("{:.1}%", 100.0 * (ours.hourly() / bound - 1.0)),
        format!(
            "{:+.1}%",
            100.0 * (ours.hourly() / least_with_fewer_sizes(snapshot, market, now)? - 1.0)
        ),
    ])
}

fn main() -> Result<()> {
    let (args, now) = (Args::parse(), Timestamp::now());
    let catalogs = args.catalogs.all()?;
    if args.strain.shape.is_none() {
        workloads(&args, &catalogs, now)?;
    }
    strain::run(&args.strain, &catalogs[catalogs.len() - 1].1)
}

fn workloads(args: &Args, catalogs: &[(&str, Catalog)], now: Timestamp) -> Result<()> {
    let mut table = catalogs::table(&[
        "Workload",
        "Pods",
        "Catalogue",
        "Sizes",
        "Wall ms",
        "CPU ms",
        "With own prices, ms",
        "Pods/s",
        "Nodes",
        "USD/h",
        "Below first-fit",
        "Above bound",
        "Above fewer sizes",
    ]);
    for (workload, mixed) in [("plain", false), ("mix", true)] {
        for &pods in &args.pods {
            let snapshot = snapshot(pods, mixed, now)?;
            for (name, catalog) in catalogs {
                let market = Market {
                    catalog: Arc::new(catalog.clone()),
                    ..Market::default()
                };
                table.add_row(
                    [workload.to_owned(), pods.to_string(), (*name).to_owned()]
                        .into_iter()
                        .chain(measure(&snapshot, &market, now)?),
                );
            }
        }
    }
    println!("{table}");
    Ok(())
}

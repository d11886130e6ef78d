//! Times the planner on many one-pod tenants whose rules all differ.

use std::time::Instant;

use anyhow::{Result, ensure};
use itertools::Itertools;
use serde_json::{Value, json};
use windlass::harness::disruption::World;
use windlass::harness::planning::{Catalog, RemovalTrial, WhatIf};
use windlass_sim::manifests::{class, deployment, pool};
use windlass_sim::tenants::{OWNER, SHAPES, Shape};

use crate::{catalogs, cpu_time};

const BYSTANDERS: usize = 100;

#[derive(clap::Args)]
#[group(id = "strain")]
pub struct Args {
    /// How many tenants each shape has
    #[arg(long, value_delimiter = ',', default_value = "1000,10000")]
    tenants: Vec<usize>,
    /// Time only the shapes with this in their name, and nothing else
    #[arg(long)]
    pub shape: Option<String>,
}

/// An ordinary workload, which must get its nodes whatever the tenants ask for.
fn bystanders() -> Value {
    let (app, zone) = ("bystander", "topology.kubernetes.io/zone");
    let spread = json!({"maxSkew": 1, "topologyKey": zone, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": app}}});
    let spec = json!({"topologySpreadConstraints": [spread], "nodeSelector": {"kubernetes.io/os": "linux"}});
    let mut workload = deployment(app, BYSTANDERS, "1", json!({"template": {"spec": spec}}));
    workload["metadata"]["namespace"] = "bystanders".into();
    workload
}

/// The Node of tenant `n`, with room for many more.
fn node(n: usize) -> Value {
    let (name, room) = (
        format!("node-{n}"),
        json!({"cpu": "4", "memory": "16Gi", "pods": "30"}),
    );
    let labels = json!({"kubernetes.io/hostname": name, "kubernetes.io/os": "linux", "topology.kubernetes.io/zone": format!("bench-{}", n % 3 + 1)});
    let status = json!({"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]});
    json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels}, "status": status})
}

/// The first `running` tenants have a Node each, and the others wait.
fn world(catalog: &Catalog, shape: Shape, tenants: usize, running: usize) -> World {
    let open = json!([{"key": OWNER, "operator": "NotIn", "values": ["nobody"]}]);
    let pool = pool("any", json!({"template": {"spec": {"requirements": open}}}));
    let pods = (0..tenants).map(|n| {
        let mut pod = shape(n);
        if n < running {
            pod["spec"]["nodeName"] = format!("node-{n}").into();
        }
        pod
    });
    let objects = [class("default", json!({})), pool, bystanders()].into_iter();
    let objects = objects.chain((0..running).map(node)).chain(pods);
    World::with_catalog(catalog.clone(), objects)
}

/// The mean processor time of some work over a third of a second, in milliseconds.
fn time(mut work: impl FnMut()) -> String {
    let (start, cpu_start, mut runs) = (Instant::now(), cpu_time(), 0);
    let spent = || (cpu_time().zip(cpu_start)).map_or(start.elapsed(), |(end, start)| end - start);
    while spent().as_millis() < 333 {
        work();
        runs += 1;
    }
    format!("{:.0}", spent().as_secs_f64() * 1000.0 / f64::from(runs))
}

/// As consolidation does: prepares, and then tries a tenth of the Nodes one by one.
fn try_removals(world: &World) {
    let mut what_if = WhatIf::new(&world.snapshot, &world.market, &world.options, world.now);
    for node in world.snapshot.nodes.iter().step_by(10) {
        what_if.simulate(&RemovalTrial::without(&[&node.name]));
    }
}

fn measure(catalog: &Catalog, shape: Shape, tenants: usize) -> Result<Vec<String>> {
    let mut row = Vec::new();
    for running in [0, tenants / 2] {
        let mut world = world(catalog, shape, tenants, running);
        row.push(time(|| drop(world.plan())));
        let trials = (running > 0).then(|| time(|| try_removals(&world)));
        let plan = world.launch();
        let deferred = (plan.unschedulable.iter())
            .filter(|it| it.cause.reason.as_str() == "PlanningDeferred")
            .map(|it| it.pod.namespace())
            .collect_vec();
        ensure!(!deferred.contains(&"bystanders"), "a bystander had to wait");
        let left_out = plan.unschedulable.len() - deferred.len();
        row.push(format!(
            "{}, {}, {left_out}",
            plan.launches.len(),
            deferred.len()
        ));
        row.push(trials.unwrap_or_else(|| time(|| drop(world.plan()))));
    }
    Ok(row)
}

pub fn run(args: &Args, catalog: &Catalog) -> Result<()> {
    let mut table = catalogs::table(&[
        "Shape",
        "Tenants",
        "All pending, CPU ms",
        "Nodes, deferred, left out",
        "Next pass",
        "Half running",
        "Nodes, deferred, left out",
        "Removal trials",
    ]);
    for (name, shape) in SHAPES {
        if args.shape.as_ref().is_none_or(|part| name.contains(part)) {
            for &tenants in &args.tenants {
                let head = [name.to_owned(), tenants.to_string()];
                table.add_row(head.into_iter().chain(measure(catalog, shape, tenants)?));
            }
        }
    }
    println!("{table}");
    Ok(())
}

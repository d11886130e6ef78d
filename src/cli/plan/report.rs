//! A plan as `windlass plan` prints it.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;

use crate::api::Reason;
use crate::api::text::counted;
use crate::api::text::line;
use crate::catalog::HOURS_A_MONTH;
use crate::cli::output::table;
use crate::cli::price::PriceParts;
use crate::scheduling::Plan;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PlanReport {
    nodes: Vec<NewNode>,
    unschedulable: Vec<LeftOut>,
    #[serde(flatten)]
    price: PriceParts,
    /// Pods that fit on nodes that exist or are on their way.
    placed: Vec<Placed>,
    buffers: Vec<Buffer>,
    notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct NewNode {
    pool: String,
    size: String,
    zone: String,
    capacity_type: &'static str,
    #[serde(flatten)]
    price: PriceParts,
    pods: Vec<String>,
    /// How many pods of buffers it has room for as well.
    buffer_pods: usize,
    /// Shares of allocatable, daemons included.
    cpu_used: f64,
    memory_used: f64,
}

#[derive(Serialize)]
struct LeftOut {
    pod: String,
    /// The reason's name and its message, as in the pod's event.
    reason: String,
    code: Reason,
}

#[derive(Serialize)]
struct Placed {
    pod: String,
    node: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Buffer {
    name: String,
    pods: usize,
    /// How many of them can have no room, and why.
    left_out: usize,
    reason: Option<String>,
}

fn buffers(plan: &Plan) -> Vec<Buffer> {
    let placed = plan.buffered.iter().map(|it| &it.pod);
    let with_room = placed.chain(plan.launches.iter().flat_map(|it| &it.buffer_pods));
    let all = with_room.chain(plan.unbuffered.iter().map(|it| &it.pod));
    let counts = all
        .filter_map(|pod| pod.buffer())
        .counts()
        .into_iter()
        .sorted();
    let buffers = counts.map(|(name, pods)| {
        let left = plan
            .unbuffered
            .iter()
            .filter(|it| it.pod.buffer() == Some(name))
            .collect_vec();
        Buffer {
            name: name.to_owned(),
            pods,
            left_out: left.len(),
            reason: left
                .first()
                .map(|it| format!("{}: {}", it.cause.reason, it.cause.message)),
        }
    });
    buffers.collect()
}

fn rounded(number: f64, places: i32) -> f64 {
    (number * 10_f64.powi(places)).round() / 10_f64.powi(places)
}

impl PlanReport {
    pub fn new(plan: &Plan, region: &str, notes: Vec<String>) -> Self {
        let share = |used: i64, all: i64| rounded(used as f64 / all.max(1) as f64, 3);
        let launches = plan.launches.iter().sorted_by_key(|launch| {
            (
                &launch.pool,
                std::cmp::Reverse(launch.capacity.cpu),
                &launch.offering,
            )
        });
        let nodes = launches.map(|launch| NewNode {
            pool: launch.pool.clone(),
            size: launch.offering.size.clone(),
            zone: launch.offering.zone.label(region),
            capacity_type: launch.offering.capacity_type.as_str(),
            price: PriceParts::of(launch.price),
            buffer_pods: launch.buffer_pods.len(),
            pods: launch.pods.iter().map(|pod| pod.key()).collect(),
            cpu_used: share(launch.requests.cpu, launch.allocatable.cpu),
            memory_used: share(launch.requests.memory, launch.allocatable.memory),
        });
        let left_out = plan
            .unschedulable
            .iter()
            .chain(&plan.ignored)
            .map(|left| LeftOut {
                pod: left.pod.key(),
                reason: format!("{}: {}", left.cause.reason, left.cause.message),
                code: left.cause.reason,
            });
        let placed = plan.placed.iter().map(|placed| Placed {
            pod: placed.pod.key(),
            node: placed
                .node
                .clone()
                .or(placed.claim.clone())
                .unwrap_or_default(),
        });
        Self {
            nodes: nodes.collect(),
            unschedulable: left_out.sorted_by(|a, b| a.pod.cmp(&b.pod)).collect(),
            price: PriceParts::of(plan.price()),
            buffers: buffers(plan),
            placed: placed.collect(),
            notes,
        }
    }
}

impl fmt::Display for PlanReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.nodes.is_empty() {
            let idle = self.placed.is_empty() && self.unschedulable.is_empty();
            writeln!(
                f,
                "No new node{}.",
                if idle { ": no pod waits for one" } else { "" }
            )?;
        } else {
            let alike = self.nodes.chunk_by(|a, b| {
                (&a.pool, &a.size, &a.zone, a.capacity_type)
                    == (&b.pool, &b.size, &b.zone, b.capacity_type)
            });
            let rows = alike.map(|nodes| {
                let sum = |part: fn(&NewNode) -> f64| nodes.iter().map(part).sum::<f64>();
                let percent = |part| format!("{:.0}%", 100.0 * sum(part) / nodes.len() as f64);
                let node = &nodes[0];
                [
                    node.pool.clone(),
                    node.size.clone(),
                    node.zone.clone(),
                    node.capacity_type.to_owned(),
                    nodes.len().to_string(),
                    sum(|node| node.pods.len() as f64).to_string(),
                    percent(|node| node.cpu_used),
                    percent(|node| node.memory_used),
                    format!("{:.4}", sum(|node| node.price.price_per_hour)),
                ]
            });
            writeln!(
                f,
                "{}\n",
                table(
                    [
                        "POOL", "SIZE", "ZONE", "CAPACITY", "NODES", "PODS", "CPU", "MEMORY",
                        "USD/HOUR"
                    ],
                    rows
                )
            )?;
            let (nodes, pods) = (
                counted(self.nodes.len(), "new node"),
                counted(self.nodes.iter().map(|node| node.pods.len()).sum(), "pod"),
            );
            writeln!(
                f,
                "{nodes} for {pods}: ${:.4} an hour, ${:.0} a month.\nAn hour: {}.",
                self.price.price_per_hour,
                self.price.price_per_hour * HOURS_A_MONTH,
                self.price.parts(4)
            )?;
        }
        if !self.placed.is_empty() {
            writeln!(
                f,
                "Nodes that exist or are on their way have room for {}.",
                counted(self.placed.len(), "pod")
            )?;
        }
        for buffer in &self.buffers {
            let (room, pods) = (buffer.pods - buffer.left_out, counted(buffer.pods, "pod"));
            writeln!(
                f,
                "Buffer {} gets room for {room} of {pods}.",
                line(&buffer.name)
            )?;
            buffer
                .reason
                .iter()
                .try_for_each(|why| writeln!(f, "    {}", line(why)))?;
        }
        if !self.unschedulable.is_empty() {
            writeln!(
                f,
                "\n{} left out:",
                counted(self.unschedulable.len(), "pod")
            )?;
        }
        for (reason, pods) in self
            .unschedulable
            .iter()
            .map(|left| (&left.reason, &left.pod))
            .into_group_map()
            .into_iter()
            .sorted_by_key(|(_, pods)| pods[0])
        {
            const NAMED: usize = 5;
            let more = pods
                .len()
                .checked_sub(NAMED)
                .filter(|more| *more > 0)
                .map(|more| format!(" and {more} more"));
            writeln!(
                f,
                "  {}{}\n    {}",
                line(pods.iter().take(NAMED).join(", ")),
                more.unwrap_or_default(),
                line(reason).replace("; pool ", "\n    pool ")
            )?;
        }
        Ok(())
    }
}

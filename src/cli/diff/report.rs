//! The answer of `windlass diff`, as its JSON has it.

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::changes::Changes;
use super::forecast::{Fleet, Forecast, Start};
use crate::cli::plan::edit::Edit;
use crate::controllers::disruption::decide::budget;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DiffReport {
    pub objects: Vec<Edit>,
    /// Whether the edit changes anything about nodes, pods or the bill.
    pub has_effect: bool,
    pub workloads: Vec<WorkloadChange>,
    /// What happens only with the edit, with or without it, and only without it.
    pub caused: Changes,
    pub anyway: Changes,
    pub averted: Changes,
    pub timing: Timing,
    pub bill: Bills,
    pub most_nodes: usize,
    /// Whether both forecasts came to rest.
    pub complete: bool,
    pub notes: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct WorkloadChange {
    pub workload: String,
    pub added_pods: usize,
    pub removed_pods: usize,
    pub replaced_pods: usize,
    /// The old pods that stay because the new ones get no node.
    pub stalled_pods: usize,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Timing {
    pub now: Timestamp,
    /// Until the last node that the edit causes has come or gone.
    pub seconds: i64,
    /// The same for what happens anyway, with the edit and without it.
    pub anyway_seconds: i64,
    pub anyway_seconds_without: i64,
    /// What a node is taken to need to come, and again to go.
    pub boot_seconds: u64,
    pub budgets: Vec<BudgetPace>,
}

/// The budget that the edit's moves in a pool begin under.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct BudgetPace {
    pub pool: String,
    pub budget: String,
    pub nodes_at_once: usize,
}

#[derive(Serialize)]
pub struct Bills {
    pub now: Fleet,
    pub without: Fleet,
    pub with: Fleet,
}

impl DiffReport {
    pub fn new(
        objects: Vec<Edit>,
        after: &Start,
        today: Fleet,
        without: Forecast,
        with: Forecast,
        notes: Vec<String>,
    ) -> Self {
        let seconds =
            |end: Option<Timestamp>| end.map_or(0, |at| at.duration_since(after.now).as_secs());
        let [_, anyway_without, _] = Changes::split(without.changes.clone(), with.changes.clone());
        let [caused, anyway, averted] = Changes::split(with.changes, without.changes);
        let timing = Timing {
            now: after.now,
            seconds: seconds(caused.end()),
            anyway_seconds: seconds(anyway.end()),
            anyway_seconds_without: seconds(anyway_without.end()),
            boot_seconds: after.boot().as_secs(),
            budgets: budgets(&caused, after),
        };
        let workloads = after.releases.iter().map(|it| {
            let stalled = with.stalled.iter().find(|(name, _)| *name == it.workload);
            let stalled_pods = stalled.map_or(0, |(_, pods)| *pods);
            WorkloadChange {
                workload: it.workload.clone(),
                added_pods: it.added,
                removed_pods: it.surplus.len(),
                replaced_pods: it.replaced.len() - stalled_pods,
                stalled_pods,
            }
        });
        let workloads = workloads
            .filter(|it| it.added_pods + it.removed_pods + it.replaced_pods + it.stalled_pods > 0)
            .collect_vec();
        let bill = Bills {
            now: today,
            without: without.last,
            with: with.last,
        };
        Self {
            has_effect: !(caused.is_empty() && averted.is_empty() && workloads.is_empty())
                || timing.anyway_seconds != timing.anyway_seconds_without
                || bill.difference() != 0.0,
            objects,
            workloads,
            caused,
            anyway,
            averted,
            timing,
            bill,
            most_nodes: with.most_nodes,
            complete: with.is_complete && without.is_complete,
            notes,
        }
    }
}

impl Bills {
    /// What the edit adds, in USD an hour.
    pub fn difference(&self) -> f64 {
        let difference = self.with.price.price_per_hour - self.without.price.price_per_hour;
        (difference * 1e6).round() / 1e6 + 0.0
    }
}

fn budgets(caused: &Changes, after: &Start) -> Vec<BudgetPace> {
    let snapshot = &after.snapshot;
    let moves =
        (caused.removed.iter()).filter_map(|it| Some((&it.pool, (it.decided.0, it.decided.1?))));
    let first = moves.into_grouping_map().min().into_iter().sorted();
    let paces = first.filter_map(|(name, (at, reason))| {
        let pool = snapshot.pools.iter().find(|it| it.name_any() == *name)?;
        let size = (snapshot.claims.iter())
            .filter(|it| it.pool() == Some(name))
            .count();
        let limit = budget::limit(pool, reason, size, at);
        Some(BudgetPace {
            pool: name.clone(),
            budget: limit.source,
            nodes_at_once: limit.nodes,
        })
    });
    paces.collect()
}

//! Metrics of what the bill is spent on.

use std::iter::Sum;

use jiff::Timestamp;
use serde::Serialize;

use super::metric::{self, Counter, Gauge, Label, POOL, metrics};
use crate::api::record::Record;

/// How many namespaces get a series of their own.
const NAMESPACES: usize = 50;
/// No namespace can have this name.
const OTHERS: &str = "(other)";

const USE: Label = Label::among("use", || Uses::default().named().map(|it| it.0).into());
// Prometheus gives `namespace` to the daemon's own.
const NAMESPACE: Label = Label::known_later(
    "workload_namespace",
    "One of the 50 dearest namespaces, or `(other)` for the rest",
);

metrics! {
    "Cost";
    /// What a pool's hourly cost is spent on, in US dollars, as `windlass cost` splits it.
    BY_USE: Gauge = "windlass_pool_hourly_cost_by_use_dollars" [POOL, USE].leader_only();
    /// A namespace's part of the `workloads` of all pools, in US dollars an hour.
    BY_NAMESPACE: Gauge = "windlass_namespace_hourly_cost_dollars" [NAMESPACE].leader_only();
    /// Machines that were removed without ever having had a pod other than a daemon.
    UNUSED: Counter = "windlass_unused_nodes_total" [POOL];
    /// What those machines cost in their whole lives, before commitments, in millionths of a US dollar.
    UNUSED_COST: Counter = "windlass_unused_nodes_cost_microdollars_total" [POOL];
}

/// What a price is spent on, in USD an hour.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Uses {
    pub workloads: f64,
    /// DaemonSets' pods and mirror pods.
    pub daemons: f64,
    /// The room that buffers keep.
    pub headroom: f64,
    pub idle: f64,
}

impl Uses {
    pub fn named(self) -> [(&'static str, f64); 4] {
        [
            ("workloads", self.workloads),
            ("daemons", self.daemons),
            ("headroom", self.headroom),
            ("idle", self.idle),
        ]
    }

    pub fn total(self) -> f64 {
        self.workloads + self.daemons + self.headroom + self.idle
    }
}

impl Sum for Uses {
    fn sum<I: Iterator<Item = Self>>(all: I) -> Self {
        all.fold(Self::default(), |a, b| Self {
            workloads: a.workloads + b.workloads,
            daemons: a.daemons + b.daemons,
            headroom: a.headroom + b.headroom,
            idle: a.idle + b.idle,
        })
    }
}

/// Replaces the gauges. A pool may come many times, and `namespaces` has the dearest first.
pub fn publish<'a>(pools: impl Iterator<Item = (&'a str, Uses)>, namespaces: &[(&str, f64)]) {
    metric::atomically(|| {
        GROUP.reset_gauges();
        for (pool, uses) in pools {
            for (name, price) in uses.named() {
                BY_USE.add(&[pool, name], price);
            }
        }
        BY_NAMESPACE.set(&[OTHERS], 0.0);
        for (rank, &(name, price)) in namespaces.iter().enumerate() {
            BY_NAMESPACE.add(&[if rank < NAMESPACES { name } else { OTHERS }], price);
        }
    });
}

/// Counts a claim that has gone, if its machine never had a pod.
pub(super) fn removed(pool: &str, record: &Record, now: Timestamp) {
    if let Some(cost) = record.cost_in_vain(now) {
        UNUSED.inc(&[pool]);
        UNUSED_COST.add(&[pool], (cost * 1e6).round() as u64);
    }
}

#[cfg(test)]
mod tests {
    use itertools::Itertools;

    use super::*;

    #[test]
    fn any_number_of_namespaces_makes_few_series_with_the_same_sum() {
        let names = (0..500).map(|n| n.to_string()).collect_vec();
        publish(
            [].into_iter(),
            &names.iter().map(|name| (&**name, 1.0)).collect_vec(),
        );
        let family = BY_NAMESPACE.0.collector().collect().remove(0);
        let values = family
            .get_metric()
            .iter()
            .map(|it| it.get_gauge().get_value());
        assert_eq!((values.len(), values.sum::<f64>()), (NAMESPACES + 1, 500.0));
    }
}

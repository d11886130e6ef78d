//! Metrics and log lines that say what a dry run would do.

use strum::{EnumIter, IntoStaticStr};

use super::metric::{self, Gauge, Label, POOL, metrics};

const ACTION: Label = Label::of::<Verb>("action");
const REASON: Label =
    Label::known_later("reason", "`PendingPods`, `Replicas`, or why nodes would go");

metrics! {
    "Dry run";
    /// Nodes that windlass would launch or remove next.
    NODES: Gauge = "windlass_dry_run_nodes" [ACTION, POOL, REASON];
    /// The hourly cost, in US dollars, of the nodes that windlass would launch or remove.
    COST: Gauge = "windlass_dry_run_hourly_cost_dollars" [ACTION, POOL, REASON];
    /// Pending pods for which windlass would launch no node.
    LEFT_OUT: Gauge = "windlass_dry_run_unschedulable_pods" [Label::known_later("reason", "As in the pod's event")];
    /// What the removals would save an hour, less their replacements. Only a dry run has it.
    SAVINGS: Gauge = "windlass_dry_run_hourly_savings_dollars" [].absent_until_known();
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Verb {
    Launch,
    Remove,
}

#[derive(Clone, Debug, PartialEq)]
pub struct DryRunAction {
    pub verb: Verb,
    pub pool: String,
    pub reason: &'static str,
    pub nodes: usize,
    /// USD an hour, for all of them.
    pub hourly: f64,
    /// What it would take off the hourly bill by choice. An expiry or a pending pod counts for nothing.
    pub saving: f64,
    pub detail: String,
}

/// Something that would keep windlass from launching.
#[derive(Clone, Debug)]
pub struct Obstacle {
    pub reason: String,
    /// The pods that it leaves without a node, unless another obstacle counts them.
    pub pods: usize,
    pub detail: String,
}

pub fn announce_obstacle(Obstacle { reason, detail, .. }: &Obstacle) {
    tracing::info!(reason, detail, "dry run: would not launch");
}

pub fn announce(action: &DryRunAction) {
    let (
        DryRunAction {
            pool,
            reason,
            nodes,
            hourly,
            detail,
            ..
        },
        verb,
    ) = (action, <&str>::from(action.verb));
    tracing::info!(
        pool,
        reason,
        nodes,
        hourly_dollars = hourly,
        detail,
        "dry run: would {verb}"
    );
}

pub fn publish(actions: &[DryRunAction], obstacles: &[Obstacle]) {
    metric::atomically(|| {
        GROUP.reset_gauges();
        SAVINGS.set(&[], 0.0);
        for obstacle in obstacles.iter().filter(|obstacle| obstacle.pods > 0) {
            LEFT_OUT.add(&[&obstacle.reason], obstacle.pods as f64);
        }
        for action in actions {
            let labels = [action.verb.into(), &*action.pool, action.reason];
            NODES.add(&labels, action.nodes as f64);
            COST.add(&labels, action.hourly);
            SAVINGS.add(&[], action.saving);
        }
    });
}

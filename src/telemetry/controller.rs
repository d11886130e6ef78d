//! Metrics of the controllers and their queues.

use std::time::Duration;

use jiff::Timestamp;
use strum::{EnumIter, IntoStaticStr};

use super::karpenter;
use super::metric::{self, Counter, Gauge, Histogram, Label, metrics};

const CONTROLLER: Label = Label::known_later("controller", "The controller's name");
const EDGES: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0];

metrics! {
    "Controllers";
    /// Finished passes over an object.
    RECONCILES: Counter = "windlass_reconciles_total" [CONTROLLER, Label::of::<PassResult>("result")];
    /// How long a pass took.
    DURATION: Histogram = "windlass_reconcile_duration_seconds" [CONTROLLER].buckets(EDGES);
    /// When a pass last succeeded; 0 if none has.
    LAST_SUCCESS: Gauge = "windlass_reconcile_success_timestamp_seconds" [CONTROLLER];
    /// Objects that are due and wait for a worker.
    DEPTH: Gauge = "windlass_queue_depth" [CONTROLLER];
    /// How long a due object waited for a worker.
    QUEUE_WAIT: Histogram = "windlass_queue_wait_seconds" [CONTROLLER].buckets(EDGES);
    /// How long it took to plan nodes for the pending pods.
    PLANNING: Histogram = "windlass_planning_duration_seconds" [].buckets(EDGES);
    /// Requests to evict a pod.
    EVICTIONS: Counter = "windlass_evictions_total" [Label::of::<Eviction>("result")];
    /// Writes to Kubernetes that an admission policy or RBAC refused.
    WRITES_REFUSED: Counter = "windlass_writes_refused_total" [];
    /// Journal entries that were lost because its ConfigMaps could not be written for too long.
    JOURNAL_DROPPED: Counter = "windlass_journal_entries_dropped_total" [];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum PassResult {
    Success,
    /// A write lost a race with another, and the pass will simply run again.
    Conflict,
    Error,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Eviction {
    Evicted,
    /// A disruption budget refused.
    Blocked,
    Error,
}

/// A controller has started; its series now exist.
pub fn started(controller: &'static str) {
    metric::introduce(&CONTROLLER, controller);
}

pub fn reconciled(controller: &'static str, result: PassResult, took: Duration) {
    RECONCILES.inc(&[controller, result.into()]);
    DURATION.observe(&[controller], took.as_secs_f64(), None);
    karpenter::reconciled(controller, result == PassResult::Error, took);
    if result == PassResult::Success {
        LAST_SUCCESS.set_time(&[controller], Timestamp::now());
    }
}

pub fn queue_depth(controller: &'static str, due: usize) {
    DEPTH.set(&[controller], due as f64);
    karpenter::queue_depth(controller, due);
}

/// A worker took an object that had been due for this long.
pub fn dequeued(controller: &'static str, waited: Duration) {
    QUEUE_WAIT.observe(&[controller], waited.as_secs_f64(), None);
}

/// A planning pass over pending pods has ended.
pub fn planned(took: Duration) {
    PLANNING.observe(&[], took.as_secs_f64(), None);
    karpenter::planned(took);
}

pub fn eviction(result: Eviction) {
    EVICTIONS.inc(&[result.into()]);
}

pub fn write_refused() {
    WRITES_REFUSED.inc(&[]);
}

pub fn journal_entry_dropped() {
    JOURNAL_DROPPED.inc(&[]);
}

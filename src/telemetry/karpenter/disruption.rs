//! Karpenter's series on voluntary disruption.

use std::time::Duration;

use super::{SECONDS, label};
use crate::api::DisruptionReason;
use crate::telemetry::disruption::{DisruptionGauges, MoveLabels, MoveOutcome};
use crate::telemetry::metric::{Counter, Gauge, Histogram, Label, NODEPOOL, metrics};

const DECISION: Label = Label::among("decision", || vec!["delete", "replace"]);
const REASON: Label = Label::among("reason", || vec!["empty", "underutilized", "drifted"]);
const KIND: Label = Label::among("consolidation_type", || {
    vec!["empty", "single", "multi", ""]
});

metrics! {
    "Karpenter's series: disruption";
    /// Moves begun.
    DECISIONS: Counter = "karpenter_voluntary_disruption_decisions_total" [DECISION, REASON, KIND].only(occurs);
    /// Moves undone.
    FAILURES: Counter = "karpenter_voluntary_disruption_queue_failures_total" [DECISION, REASON, KIND].only(occurs);
    /// Consolidations that did not pass their second check.
    REJECTIONS: Counter = "karpenter_voluntary_disruption_failed_validations_total" [KIND];
    /// Candidates for disruption, before budgets and simulations are applied.
    ELIGIBLE: Gauge = "karpenter_voluntary_disruption_eligible_nodes" [REASON].leader_only();
    /// How long a search for a consolidation took. One search covers single nodes and groups.
    EVALUATION: Histogram = "karpenter_voluntary_disruption_decision_evaluation_duration_seconds"
        [Label::among("reason", || vec!["underutilized"]), Label::among("consolidation_type", || vec!["multi"])].buckets(SECONDS);
    /// How many nodes a pool's budgets allow to go at once.
    ALLOWED: Gauge = "karpenter_nodepools_allowed_disruptions" [NODEPOOL, label("reason")].leader_only();
    /// Nodes that count against a pool's budgets.
    CONSUMING: Gauge = "karpenter_nodepools_nodes_consuming_budgets" [NODEPOOL, label("reason")].leader_only();
}

fn occurs(labels: &[&str]) -> bool {
    matches!(
        labels,
        ["delete", "empty", "empty"]
            | [_, "underutilized", "single" | "multi"]
            | [_, "drifted", ""]
    )
}

fn lower(reason: DisruptionReason) -> String {
    reason.to_string().to_lowercase()
}

pub(in crate::telemetry) fn moved(subject: &MoveLabels, outcome: MoveOutcome) {
    // Karpenter does not count expiry and scale-in as voluntary.
    let Some(reason) = subject.reason.in_budgets() else {
        return;
    };
    let labels = [
        if subject.replaces {
            "replace"
        } else {
            "delete"
        },
        &lower(reason),
        subject.kind,
    ];
    match outcome {
        MoveOutcome::Begun => DECISIONS.inc(&labels),
        MoveOutcome::Undone => FAILURES.inc(&labels),
        MoveOutcome::Rejected => REJECTIONS.inc(&[subject.kind]),
        MoveOutcome::Done | MoveOutcome::Paused | MoveOutcome::NotDelivered => {}
    }
}

pub(in crate::telemetry) fn searched(took: Duration) {
    EVALUATION.observe(&["underutilized", "multi"], took.as_secs_f64(), None);
}

pub(in crate::telemetry) fn publish(gauges: &DisruptionGauges) {
    GROUP.reset_gauges();
    for (reason, nodes) in gauges.eligible {
        if let Some(reason) = reason.in_budgets() {
            ELIGIBLE.set(&[&lower(reason)], *nodes as f64);
        }
    }
    let budgets = gauges.budgets.iter();
    for (pool, reason, limit, used) in budgets.filter(|it| it.1.in_budgets().is_some()) {
        ALLOWED.set(&[pool, reason.into()], *limit as f64);
        CONSUMING.set(&[pool, reason.into()], *used as f64);
    }
}

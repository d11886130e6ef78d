//! The series that Karpenter's dashboards and alerts read, under its names, types and labels.
//!
//! They are exported only with `KARPENTER_METRICS`. The counters follow from windlass's own
//! events, so the two sets agree.

pub(super) mod disruption;
pub mod inventory;

use std::time::Duration;

use super::lifecycle::ClaimLabels;
use super::metric::{Counter, Gauge, Histogram, Label, NODEPOOL, Summary, metrics};
pub use super::settings::karpenter_enabled as enabled;
use crate::api::{ConsolidationPolicy, Reason};

const fn label(name: &'static str) -> Label {
    Label::known_later(name, "")
}

const ZONE: Label = label("zone");
const CAPACITY_TYPE: Label = label("capacity_type");
const CONTROLLER: Label = label("controller");
const PROVISIONER: Label = Label::among("controller", || vec!["provisioner"]);
const SECONDS: &[f64] = &[
    0.005, 0.025, 0.1, 0.5, 1., 5., 15., 30., 60., 120., 300., 600., 1800., 3600.,
];

metrics! {
    "Karpenter's series: events";
    /// Claims created.
    CLAIMS_CREATED: Counter = "karpenter_nodeclaims_created_total"
        [label("reason"), NODEPOOL, label("min_values_relaxed")];
    /// Claims that windlass itself deleted.
    CLAIMS_DISRUPTED: Counter = "karpenter_nodeclaims_disrupted_total"
        [label("reason"), NODEPOOL, CAPACITY_TYPE, label("consolidation_policy"), label("termination_mode")];
    /// Claims that are gone.
    CLAIMS_TERMINATED: Counter = "karpenter_nodeclaims_terminated_total" [NODEPOOL, CAPACITY_TYPE, ZONE];
    /// From a claim's deletion to its being gone.
    CLAIM_TERMINATION: Histogram = "karpenter_nodeclaims_termination_duration_seconds"
        [NODEPOOL].buckets(SECONDS);
    /// Nodes that registered.
    NODES_CREATED: Counter = "karpenter_nodes_created_total" [NODEPOOL, ZONE];
    /// Nodes that are gone.
    NODES_TERMINATED: Counter = "karpenter_nodes_terminated_total" [NODEPOOL, ZONE];
    /// From the start of a node's removal to its being gone.
    NODE_TERMINATION: Summary = "karpenter_nodes_termination_duration_seconds" [NODEPOOL];
    /// From a node's registration to its being gone.
    NODE_LIFETIME: Histogram = "karpenter_nodes_lifetime_duration_seconds" [NODEPOOL]
        .buckets(&[900., 3600., 14400., 43200., 86400., 259200., 604800., 1296000., 2592000.]);
    /// From a pod's creation to its running.
    POD_STARTUP: Summary = "karpenter_pods_startup_duration_seconds" [].leader_only();
    /// How long it took to plan nodes for the pending pods.
    SCHEDULING: Histogram = "karpenter_scheduler_scheduling_duration_seconds"
        [PROVISIONER].buckets(SECONDS);
    /// Failed launches, and failed deletes and reads of machines.
    CLOUD_ERRORS: Counter = "karpenter_cloudprovider_errors_total"
        [CONTROLLER, label("method"), label("provider"), label("error")];
    /// Finished passes over an object.
    RECONCILES: Counter = "controller_runtime_reconcile_total" [CONTROLLER, label("result")];
    /// How long a pass took.
    RECONCILE_TIME: Histogram = "controller_runtime_reconcile_time_seconds"
        [CONTROLLER].buckets(SECONDS);
    /// Objects that are due and wait for a worker.
    QUEUE_DEPTH: Gauge = "workqueue_depth" [label("name"), CONTROLLER];
}

/// Karpenter's label for why it deletes a claim. It does not count claims that someone else
/// deleted.
fn disruption(reason: Reason) -> Option<&'static str> {
    Some(match reason {
        Reason::Deleted | Reason::ScaledIn | Reason::Stranded | Reason::Orphaned => return None,
        Reason::Empty => "empty",
        Reason::Underutilized => "underutilized",
        Reason::Drifted => "drifted",
        Reason::Expired => "expired",
        Reason::Unhealthy => "unhealthy",
        Reason::SpotEviction => "spot_interrupted",
        Reason::MachineGone => "garbage_collected",
        Reason::NodeClassNotReady => "nodeclass_not_ready",
        Reason::LaunchTimeout => "launch_timeout",
        Reason::RegistrationTimeout | Reason::InitializationTimeout => "registration_timeout",
        reason if reason.is_lack_of_capacity() => "insufficient_capacity",
        _ => "async_provisioning",
    })
}

pub(super) fn claim_created(claim: &ClaimLabels) {
    let relaxed = claim.min_values_relaxed.to_string();
    let reason = claim.replaces.and_then(disruption).unwrap_or("provisioned");
    CLAIMS_CREATED.inc(&[reason, claim.pool, &relaxed]);
}

pub(super) fn node_registered(claim: &ClaimLabels) {
    NODES_CREATED.inc(&[claim.pool, claim.zone]);
}

pub(super) fn launch_failed(reason: Reason) {
    match disruption(reason) {
        Some("insufficient_capacity") => cloud_error("Create", "InsufficientCapacityError"),
        Some("nodeclass_not_ready") => cloud_error("Create", "NodeClassNotReadyError"),
        Some("async_provisioning") => cloud_error("Create", ""),
        _ => {}
    }
}

pub(super) fn cloud_error(method: &str, error: &str) {
    CLOUD_ERRORS.inc(&["nodeclaim.lifecycle", method, "azure", error]);
}

pub(super) fn deletion_begun(
    claim: &ClaimLabels,
    reason: Reason,
    policy: Option<ConsolidationPolicy>,
) {
    let (policy, mode) = (
        policy_label(reason, policy),
        termination_mode(claim, reason),
    );
    if let Some(reason) = disruption(reason) {
        CLAIMS_DISRUPTED.inc(&[reason, claim.pool, claim.capacity_type, policy, mode]);
    }
}

/// Only consolidation names its pool's policy.
fn policy_label(reason: Reason, policy: Option<ConsolidationPolicy>) -> &'static str {
    match policy.filter(|_| matches!(reason, Reason::Empty | Reason::Underutilized)) {
        None => "",
        Some(ConsolidationPolicy::WhenEmpty) => "when_empty",
        Some(ConsolidationPolicy::WhenEmptyOrUnderutilized) => "when_empty_or_underutilized",
        Some(ConsolidationPolicy::Balanced) => "balanced",
    }
}

/// Whether the drain waits for its pods without limit, until a deadline, or not at all.
fn termination_mode(claim: &ClaimLabels, reason: Reason) -> &'static str {
    match claim.deadline {
        _ if matches!(reason, Reason::Unhealthy | Reason::MachineGone) => "forceful",
        None => "graceful",
        deadline if deadline > claim.deleted => "eventual",
        Some(_) => "forceful",
    }
}

pub(super) fn deletion_finished(claim: &ClaimLabels, seconds: f64) {
    CLAIMS_TERMINATED.inc(&[claim.pool, claim.capacity_type, claim.zone]);
    CLAIM_TERMINATION.observe(&[claim.pool], seconds, claim.removal_trace);
    if claim.record.registered.is_some() || claim.node.is_some() {
        NODES_TERMINATED.inc(&[claim.pool, claim.zone]);
        NODE_TERMINATION.observe(&[claim.pool], seconds);
        let born = claim.record.registered.unwrap_or(claim.created);
        let lifetime = jiff::Timestamp::now().duration_since(born);
        NODE_LIFETIME.observe(&[claim.pool], lifetime.as_secs_f64(), None);
    }
}

/// A pod has begun to run, this long after it was created.
pub fn pod_started(after: Duration) {
    POD_STARTUP.observe(&[], after.as_secs_f64());
}

pub(super) fn planned(took: Duration) {
    SCHEDULING.observe(&["provisioner"], took.as_secs_f64(), None);
}

pub(super) fn reconciled(controller: &str, failed: bool, took: Duration) {
    RECONCILES.inc(&[controller, if failed { "error" } else { "success" }]);
    RECONCILE_TIME.observe(&[controller], took.as_secs_f64(), None);
}

pub(super) fn queue_depth(controller: &str, due: usize) {
    QUEUE_DEPTH.set(&[controller, controller], due as f64);
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;

    use super::*;

    #[test]
    fn a_disruption_is_labelled_with_its_policy_and_its_drains_deadline() {
        let (meta, at) = (Default::default(), |second| {
            Timestamp::from_second(second).ok()
        });
        for (reason, deadline, expected) in [
            (Reason::Empty, None, ["balanced", "graceful"]),
            (Reason::Underutilized, at(70), ["balanced", "eventual"]),
            (Reason::Drifted, at(70), ["", "eventual"]),
            (Reason::Expired, at(10), ["", "forceful"]),
            (Reason::SpotEviction, at(40), ["", "eventual"]),
            (Reason::Unhealthy, at(11), ["", "forceful"]),
        ] {
            let claim = ClaimLabels {
                deleted: at(10),
                deadline,
                ..ClaimLabels::new(&meta, None)
            };
            let policy = policy_label(reason, Some(ConsolidationPolicy::Balanced));
            assert_eq!(
                [policy, termination_mode(&claim, reason)],
                expected,
                "{reason}"
            );
        }
    }
}

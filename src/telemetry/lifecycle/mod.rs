//! The events of a claim's launch and removal.
//!
//! Each event is reported once, right after the write that stores it on the claim, so a restart
//! counts nothing twice. Spans and phase durations are rebuilt from the stored record when an
//! operation ends, which keeps a trace whole across a change of leader.

mod claim;
pub mod phases;

use jiff::Timestamp;
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

pub use self::claim::ClaimLabels;
use self::phases::{Interval, TimedPhase};
use super::metric::{self, Counter, Histogram, Label, POOL, metrics};
use super::trace::Span;
use super::{TraceContext, karpenter};
use crate::api::record::{Cause, SloVerdict};
use crate::api::{ConsolidationPolicy, Reason};

const OPERATION: Label = Label::of::<ClaimOperation>("operation");
const REASON: Label = Label::among("reason", || {
    let reasons = LAUNCH_FAILURES.iter().chain(REMOVALS);
    [""].into_iter()
        .chain(reasons.map(|r| r.as_str()))
        .collect()
});
const WHOLE: &[f64] = &[
    5., 15., 30., 60., 90., 120., 180., 240., 300., 450., 600., 900., 1800., 3600.,
];
const PART: &[f64] = &[
    0.1, 0.5, 1., 2.5, 5., 15., 30., 60., 120., 300., 600., 1800.,
];

metrics! {
    "Node lifecycle";
    /// From a pod's being found unschedulable to its node's being Ready and initialized.
    PROVISIONING: Histogram = "windlass_provisioning_duration_seconds" [POOL].buckets(WHOLE);
    /// From a claim's deletion to its machine's being seen gone.
    DELETION: Histogram = "windlass_deletion_duration_seconds" [POOL].buckets(WHOLE);
    /// Provisioning and deletion durations by phase. An operation's phases add up to its whole.
    PHASES: Histogram = "windlass_phase_duration_seconds"
        [POOL, OPERATION, Label::of::<TimedPhase>("phase")].buckets(PART).only(phase_is_possible);
    /// Operations begun.
    STARTED: Counter = "windlass_operations_started_total" [POOL, OPERATION];
    /// Operations that reached a terminal state, each counted once. The reason says why a launch
    /// failed or why a node was removed.
    ENDED: Counter = "windlass_operations_total"
        [POOL, OPERATION, Label::of::<OperationOutcome>("state"), REASON].only(ending_is_possible);
    /// One verdict for each request, given when it ends or the moment its deadline passes.
    VERDICTS: Counter = "windlass_slo_events_total" [
        POOL,
        Label::of::<Slo>("slo"),
        Label::among("verdict", || vec!["in_time", "late", "failed"]),
    ].only(|labels| !matches!(labels, [_, "node_deleted", "failed"]));
}

const LAUNCH_FAILURES: &[Reason] = &[
    Reason::SubscriptionQuotaReached,
    Reason::RegionalQuotaReached,
    Reason::SkuNotAvailable,
    Reason::ZonalAllocationFailure,
    Reason::AllocationFailure,
    Reason::OverconstrainedZonalAllocationFailure,
    Reason::OverconstrainedAllocationFailure,
    Reason::ZoneNotSupported,
    Reason::SubnetFull,
    Reason::PodRangeFull,
    Reason::ClusterFull,
    Reason::CredentialRejected,
    Reason::PermissionDenied,
    Reason::AzureUnavailable,
    Reason::CreateInstanceFailed,
    Reason::MachineNameTaken,
    Reason::WriteRefused,
    Reason::NoCompatibleInstanceTypes,
    Reason::NodeClassNotReady,
    Reason::InstanceTypeResolutionFailed,
    Reason::LaunchTimeout,
    Reason::RegistrationTimeout,
    Reason::InitializationTimeout,
];

const REMOVALS: &[Reason] = &[
    Reason::Deleted,
    Reason::Empty,
    Reason::Underutilized,
    Reason::Drifted,
    Reason::Expired,
    Reason::Unhealthy,
    Reason::SpotEviction,
    Reason::ScaledIn,
    Reason::MachineGone,
];

fn phase_is_possible(labels: &[&str]) -> bool {
    let &[_, operation, name] = labels else {
        return false;
    };
    TimedPhase::iter().any(|phase| {
        <&str>::from(phase) == name && phase.is_of_deletion() == (operation == "delete")
    })
}

fn ending_is_possible(labels: &[&str]) -> bool {
    let among = |reasons: &[Reason], name| reasons.iter().any(|r| r.as_str() == name);
    match *labels {
        [_, "provision", "failed", reason] => {
            among(LAUNCH_FAILURES, reason) || reason == Reason::MachineGone.as_str()
        }
        [_, "provision", _, reason] => reason.is_empty(),
        [_, _, state, reason] => state == "succeeded" && !reason.is_empty(),
        _ => false,
    }
}

#[derive(Clone, Copy, PartialEq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum ClaimOperation {
    Provision,
    Delete,
}

#[derive(Clone, Copy, PartialEq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum OperationOutcome {
    Succeeded,
    Failed,
    /// The claim was deleted before its node was Ready.
    Cancelled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Slo {
    NodeReady,
    NodeDeleted,
}

impl ClaimLabels<'_> {
    fn trace_of(&self, operation: ClaimOperation) -> Option<TraceContext> {
        match operation {
            ClaimOperation::Provision => self.trace,
            ClaimOperation::Delete => self.removal_trace,
        }
    }

    /// Gives the pool its series, and puts the claim's identity on the log lines that follow.
    fn enter(&self, operation: ClaimOperation) -> tracing::span::EnteredSpan {
        metric::pool_seen(self.pool);
        let trace = self.trace_of(operation);
        tracing::error_span!(
            "claim",
            nodeclaim = self.name,
            pool = self.pool,
            node = self.node,
            size = self.size,
            zone = self.zone,
            capacity_type = self.capacity_type,
            trace_id = trace.map(|trace| trace.trace_id().to_string()),
            span_id = trace.map(|trace| trace.span_id().to_string()),
        )
        .entered()
    }

    /// Every span repeats this, as a trace store may show a long trace in pieces.
    fn identify(&self, span: Span) -> Span {
        span.text("windlass.nodeclaim", self.name)
            .text("windlass.pool", self.pool)
            .text("windlass.capacity_type", self.capacity_type)
            .text("host.type", self.size)
            .text("cloud.availability_zone", self.zone)
            .text("cloud.resource_id", self.machine_id)
            .text("k8s.node.name", self.node)
    }
}

/// The claim has its offering and will be launched. For a claim that someone else made, this is
/// reported once it is prepared.
pub fn created(claim: &ClaimLabels) {
    let _scope = claim.enter(ClaimOperation::Provision);
    STARTED.inc(&[claim.pool, ClaimOperation::Provision.into()]);
    karpenter::claim_created(claim);
    tracing::info!(price = claim.record.price, "claim created");
}

/// The claim's Node has appeared.
pub fn registered(claim: &ClaimLabels) {
    let _scope = claim.enter(ClaimOperation::Provision);
    karpenter::node_registered(claim);
    tracing::info!("node registered");
}

/// The node is Ready and initialized.
pub fn initialized(claim: &ClaimLabels) {
    let _scope = claim.enter(ClaimOperation::Provision);
    let seconds = end_provisioning(claim, OperationOutcome::Succeeded, None);
    tracing::info!(seconds, "node ready");
}

/// The launch was given up, for the cause in `record.failure`.
pub fn launch_failed(claim: &ClaimLabels) {
    let _scope = claim.enter(ClaimOperation::Provision);
    let cause = claim.removal_cause();
    end_provisioning(claim, OperationOutcome::Failed, Some(&cause));
    karpenter::launch_failed(cause.reason);
    let (reason, code) = (cause.reason.as_str(), cause.code.as_deref());
    tracing::warn!(reason, code, error = cause.message, "launch failed");
}

/// A request has been judged: when it ended, or the moment its deadline passed, and only once.
///
/// A launch that fails and is tried again under another claim gets no verdict. The request goes
/// on, with the same clock.
pub fn judged(claim: &ClaimLabels, slo: Slo, verdict: SloVerdict) {
    let _scope = claim.enter(match slo {
        Slo::NodeReady => ClaimOperation::Provision,
        Slo::NodeDeleted => ClaimOperation::Delete,
    });
    let slo = slo.into();
    let label = match verdict {
        SloVerdict::InTime => "in_time",
        SloVerdict::Late => "late",
        SloVerdict::Failed => "failed",
    };
    VERDICTS.inc(&[claim.pool, slo, label]);
    if verdict == SloVerdict::Late {
        tracing::warn!(slo, "deadline passed");
    }
}

/// The claim's removal has begun. A launch of ours that was still under way ends as cancelled.
pub fn deletion_begun(claim: &ClaimLabels, policy: Option<ConsolidationPolicy>) {
    let _scope = claim.enter(ClaimOperation::Delete);
    let record = &claim.record;
    if record.prepared.is_some() && record.initialized.is_none() && record.failure.is_none() {
        end_provisioning(claim, OperationOutcome::Cancelled, None);
    }
    STARTED.inc(&[claim.pool, ClaimOperation::Delete.into()]);
    let reason = claim.removal_cause().reason;
    karpenter::deletion_begun(claim, reason, policy);
    tracing::info!(reason = reason.as_str(), "removal begun");
}

/// The machine is seen to be gone and the finalizer is off.
pub fn deletion_finished(claim: &ClaimLabels) {
    let _scope = claim.enter(ClaimOperation::Delete);
    let (now, cause) = (Timestamp::now(), claim.removal_cause());
    let phases = phases::deletion(&claim.record, claim.deleted.unwrap_or(now), now);
    let seconds = end(
        claim,
        ClaimOperation::Delete,
        OperationOutcome::Succeeded,
        Some(&cause),
        &phases,
    );
    karpenter::deletion_finished(claim, seconds);
    super::cost::removed(claim.pool, &claim.record, now);
    tracing::info!(reason = cause.reason.as_str(), seconds, "node removed");
}

fn end_provisioning(claim: &ClaimLabels, state: OperationOutcome, cause: Option<&Cause>) -> f64 {
    let ended = claim.record.initialized.unwrap_or_else(Timestamp::now);
    let phases = phases::provisioning(&claim.record, claim.created, ended);
    end(claim, ClaimOperation::Provision, state, cause, &phases)
}

/// Counts a terminal state, writes the operation's trace, and returns how many seconds it took.
fn end(
    claim: &ClaimLabels,
    operation: ClaimOperation,
    state: OperationOutcome,
    cause: Option<&Cause>,
    phases: &[Interval],
) -> f64 {
    let (pool, trace) = (claim.pool, claim.trace_of(operation));
    let reason = cause.map_or("", |cause| cause.reason.as_str());
    ENDED.inc(&[pool, operation.into(), state.into(), reason]);
    let seconds = phases.iter().map(Interval::seconds).sum();
    let (whole, name, earlier) = match operation {
        ClaimOperation::Provision => (&PROVISIONING, "provision node", None),
        ClaimOperation::Delete => (&DELETION, "remove node", claim.trace),
    };
    if state == OperationOutcome::Succeeded {
        whole.observe(&[pool], seconds, trace);
        for interval in phases {
            let labels = [pool, operation.into(), interval.phase.into()];
            PHASES.observe(&labels, interval.seconds(), trace);
        }
    }

    let (Some(trace), Some(first), Some(last)) = (trace, phases.first(), phases.last()) else {
        return seconds;
    };
    let blame = |span: Span| match cause.filter(|_| state == OperationOutcome::Failed) {
        Some(cause) => span
            .failed(reason, &cause.message)
            .text("windlass.azure.error_code", cause.code.as_deref()),
        None => span,
    };
    for interval in phases {
        let name: &str = interval.phase.into();
        let span = claim.identify(Span::child(name, trace, interval.start, interval.end));
        if interval == last { blame(span) } else { span }.emit();
    }
    let root = claim.identify(Span::root(name, trace, first.start, last.end));
    blame(root)
        .text("windlass.state", <&str>::from(state))
        .text("windlass.reason", reason)
        .linked(earlier)
        .emit();
    seconds
}

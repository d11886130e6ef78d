//! The states `Deleted`, `Draining` and `Deleting`: from a deleted claim to a machine that is
//! confirmed gone.

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

use super::decision::{Action, Milestone};
use super::draft::Draft;
use super::observed::{DrainStep, WriteKind};
use crate::api::conditions::{DRAINED, INSTANCE_TERMINATING, VOLUMES_DETACHED};
use crate::api::period::after;
use crate::api::record::{Cause, SloVerdict};
use crate::api::{Condition, Reason, TERMINATION_FINALIZER, annotations, record, taints};
use crate::model::Node;
use crate::provider::InstanceState;
use crate::telemetry::lifecycle::Slo;

/// How often a drain looks at budgets and deadlines. A pod that leaves wakes it sooner.
const DRAIN_TICK: Duration = Duration::from_secs(1);
/// A drain whose deadline is nearer than this does not wait for `MIN_DRAIN_DURATION` before it
/// begins.
const SHORT_DRAIN: Duration = Duration::from_secs(300);

impl Draft<'_> {
    /// Begins the removal of a deleted claim, unless the deletion came from a mistake such as a
    /// deleted CRD. In that case its node keeps running.
    pub(super) fn confirm_deletion(&mut self) {
        let seen = self.seen;
        let mut nodes = seen.nodes.iter();
        let working = nodes.find(|node| node.is_registered() && node.deleted.is_none());
        let Some(node) = working.filter(|_| !self.record.is_given_up()) else {
            return self.begin_removal();
        };
        match &seen.crds {
            Some(Ok(crds)) => {
                if let Some(why) = self.why_deleted_by_mistake(node, crds) {
                    return self.leave_running(node, why);
                }
            }
            Some(Err(cause)) if seen.has_workload => {
                self.set_waiting(DRAINED, cause);
                return self.recheck_after(10 * DRAIN_TICK);
            }
            _ => {}
        }
        // A forced deletion is a delete followed by the removal of the finalizer. This short wait
        // leaves the node undrained in that case, so that its claim can be restored.
        let deleted = self.claim.metadata.deletion_timestamp.as_ref();
        let deleted = deleted.map_or(self.now, |time| time.0);
        let is_urgent = self
            .claim
            .drain_deadline()
            .is_some_and(|at| at < after(deleted, SHORT_DRAIN));
        if !seen.has_workload
            || is_urgent
            || self.reached(after(deleted, self.deadlines.min_drain_duration))
        {
            self.begin_removal();
        }
    }

    pub(super) fn begin_removal(&mut self) {
        self.annotate(record::REMOVAL_TRACEPARENT, self.seen.new_trace);
        self.record.had_pod = self.seen.has_workload.then_some(true).or(self.seen.had_pod);
        if let Some(deadline) = self.claim.drain_deadline() {
            self.annotate(annotations::TERMINATION_TIMESTAMP, format!("{deadline:.0}"));
            let message = format!("All pods will be deleted by {deadline:.0}");
            self.warn("TerminationGracePeriodExpiring", message);
        }
        self.report(Milestone::DeletionBegun);
        self.drain();
    }

    pub(super) fn drain(&mut self) {
        if !self.may_remove() {
            return;
        }
        let seen = self.seen;
        // Only a pod that tolerates everything can be on a Node that never registered.
        let has_pods =
            |node: &&Arc<Node>| seen.has_workload || !node.has_taint(taints::UNREGISTERED);
        let node = seen.nodes.iter().chain(&seen.booting).find(has_pods);
        if let Some(node) = node.filter(|_| !self.vm_is_gone())
            && !(self.pods_have_left(node) && self.volumes_have_left(node))
        {
            return self.recheck_after(DRAIN_TICK);
        }
        self.record.drained = Some(self.now);
        // Setting this together with the drain's conditions saves a write.
        if node.is_some() {
            self.set(Condition::met(INSTANCE_TERMINATING));
        }
    }

    /// Records a missed removal SLO, and returns whether the machine belongs to this cluster.
    fn may_remove(&mut self) -> bool {
        let deleted = self.claim.metadata.deletion_timestamp.clone();
        if let (Some(deleted), None) = (deleted, self.record.removal_verdict)
            && self.reached(after(deleted.0, self.deadlines.slo_node_deleted))
        {
            self.record.removal_verdict = Some(SloVerdict::Late);
            self.report(Milestone::Judged(Slo::NodeDeleted, SloVerdict::Late));
        }
        if let Err(why) = &self.seen.instance {
            let message =
                format!("{why}; remove the finalizer by hand once you have dealt with the VM");
            let cause = Cause::new(Reason::MachineNameTaken, message);
            self.set_waiting(INSTANCE_TERMINATING, &cause);
        }
        self.seen.instance.is_ok()
    }

    /// Takes the next step of the drain, and returns whether the drain is over.
    fn pods_have_left(&mut self, node: &Arc<Node>) -> bool {
        if self.is(DRAINED) {
            return true;
        }
        let (seen, deadline) = (self.seen, self.claim.drain_deadline());
        let taint_refusal = self.refusal(WriteKind::NodeTaint);
        let is_closed =
            node.has_taint(taints::DISRUPTED) || (taint_refusal.is_some() && node.unschedulable);
        let cannot_close =
            taint_refusal.filter(|_| !is_closed && self.refusal(WriteKind::NodeCordon).is_some());
        let refusal = cannot_close.or(self.refusal(WriteKind::Eviction));
        let overdue = deadline.is_some_and(|at| at <= self.now);
        if seen.drain == Some(DrainStep::Done)
            || (refusal.is_some() && (overdue || !seen.has_workload))
        {
            self.set(Condition::met(DRAINED));
            return true;
        }

        self.act(Action::Taint(node.clone()));
        if taint_refusal.is_some() && !is_closed {
            self.act(Action::Cordon(node.clone()));
        }
        // Evicted pods return to a Node that is neither tainted nor cordoned, so evicting from one
        // is worthwhile only with a deadline.
        if seen.drain.is_none() && (is_closed || (cannot_close.is_some() && deadline.is_some())) {
            let cause = self
                .record
                .failure
                .as_ref()
                .or(self.record.removal.as_ref());
            let why = cause.map_or(Reason::Deleted, |cause| cause.reason);
            self.act(Action::Drain(node.clone(), why, deadline));
        }
        if let Some(cause) = refusal {
            self.set_waiting(DRAINED, cause);
        } else if let Some(DrainStep::Waiting(cause)) = &seen.drain {
            self.set_waiting(DRAINED, cause);
        }
        false
    }

    /// Whether the volumes have detached, or the drain's deadline has passed.
    fn volumes_have_left(&mut self, node: &Arc<Node>) -> bool {
        let overdue = self.claim.drain_deadline().is_some_and(|at| at <= self.now);
        match &self.seen.volumes {
            None => self.set(Condition::met(VOLUMES_DETACHED)),
            Some(cause) if overdue => self.set(Condition::unmet(
                VOLUMES_DETACHED,
                Reason::TerminationGracePeriodElapsed,
                &cause.message,
            )),
            Some(cause) => {
                self.act(Action::AnnounceVolumes(node.clone(), cause.clone()));
                self.set_waiting(VOLUMES_DETACHED, cause);
                return false;
            }
        }
        true
    }

    /// Waits for the provider to confirm that the machine is gone, and then releases the Node and
    /// the claim.
    pub(super) fn delete(&mut self) {
        if !self.may_remove() {
            return;
        }
        let machine = &self.seen.machine;
        match (&machine.state, &machine.error) {
            (InstanceState::Gone, _) => return self.release(),
            (_, Some(error)) => self.set_waiting(INSTANCE_TERMINATING, &error.cause()),
            (_, None) => self.set(Condition::met(INSTANCE_TERMINATING)),
        }
        self.recheck_after(10 * DRAIN_TICK);
    }

    /// Releases the Node before the claim, so that a crash in between leaves a claim to finish the
    /// job.
    fn release(&mut self) {
        let seen = self.seen;
        let nodes = Vec::from_iter(seen.nodes.iter().chain(&seen.booting).cloned());
        let awaited = if !nodes.is_empty() && !seen.nodes_released {
            self.act(Action::ReleaseNodes(nodes));
            WriteKind::NodeRelease
        } else if !self.claim.is_deleting() {
            WriteKind::ClaimDelete
        } else {
            self.drop_finalizer();
            self.report(Milestone::DeletionFinished);
            WriteKind::ClaimMetadata
        };
        if let Some(cause) = self.refusal(awaited) {
            self.set_waiting(INSTANCE_TERMINATING, cause);
        }
    }

    pub(super) fn drop_finalizer(&mut self) {
        let finalizers = self.claim.finalizers_mut();
        finalizers.retain(|name| name != TERMINATION_FINALIZER);
    }
}

//! From a deleted claim to a machine that Azure is seen not to have.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::pass::Pass;
use crate::api::conditions::{DRAINED, INSTANCE_TERMINATING, VOLUMES_DETACHED};
use crate::api::record::{self, Cause, Verdict};
use crate::api::{Condition, Reason, TERMINATION_FINALIZER, annotations, taints};
use crate::controllers::drain;
use crate::controllers::events::Subject;
use crate::fleet::{Instance, State};
use crate::plan;
use crate::plan::lifecycle::after;
use crate::plan::model::Node;
use crate::telemetry::TraceContext;
use crate::telemetry::lifecycle::{self, Slo};

/// How often a drain looks at budgets and deadlines. A pod that leaves wakes it sooner.
const DRAIN_TICK: Duration = Duration::from_secs(1);

impl Pass<'_> {
    pub async fn terminate(&mut self) -> anyhow::Result<()> {
        if !self
            .claim
            .finalizers()
            .iter()
            .any(|name| name == TERMINATION_FINALIZER)
        {
            return Ok(());
        }
        self.begin_removal().await?;
        let id = match self.instance() {
            Ok(id) => id,
            Err(error) => {
                let message =
                    format!("{error:#}; remove the finalizer by hand once the VM is dealt with");
                self.waits(
                    INSTANCE_TERMINATING,
                    &Cause::new(Reason::MachineNameTaken, message),
                );
                return Ok(());
            }
        };
        if self.record.drained.is_none() {
            if !self.vacate(&id).await? {
                return Ok(());
            }
            self.record.drained = Some(Timestamp::now());
        }
        let status = self.ctx.fleet.remove(&id, &self.origin());
        match (status.state, status.error) {
            (State::Gone, _) => return self.release().await,
            (_, Some(error)) => self.waits(INSTANCE_TERMINATING, &error.cause()),
            (_, None) => self.set(Condition::met(INSTANCE_TERMINATING)),
        }
        self.wake_after(10 * DRAIN_TICK);
        Ok(())
    }

    /// Starts the removal's trace, once, and watches its clock.
    async fn begin_removal(&mut self) -> anyhow::Result<()> {
        if self.claim.annotation(record::REMOVAL_TRACEPARENT).is_none() {
            self.annotate(record::REMOVAL_TRACEPARENT, TraceContext::start());
            if let Some(deadline) = plan::lifecycle::drain::deadline(&self.claim) {
                self.annotate(annotations::TERMINATION_TIMESTAMP, format!("{deadline:.0}"));
                let message = format!("All pods will be deleted by {deadline:.0}");
                self.ctx
                    .events
                    .warning(self.subject(), "TerminationGracePeriodExpiring", message);
            }
            let pool = self
                .claim
                .pool()
                .and_then(|name| self.ctx.cluster.pools.get(name));
            let policy = pool.map(|pool| pool.spec.disruption.consolidation_policy);
            self.report(move |claim| lifecycle::deletion_begun(claim, policy));
            self.commit().await?;
        }
        if let (Some(deleted), None) = (
            &self.claim.metadata.deletion_timestamp,
            self.record.removal_verdict,
        ) {
            let due = after(deleted.0, self.ctx.settings.deadlines.slo_node_deleted);
            if due > self.now {
                self.wake_at(due);
            } else {
                self.record.removal_verdict = Some(Verdict::Late);
                self.report(|claim| lifecycle::judged(claim, Slo::NodeDeleted, Verdict::Late));
            }
        }
        Ok(())
    }

    /// Empties the claim's Node, and tells whether the machine may go now.
    async fn vacate(&mut self, id: &Instance) -> anyhow::Result<bool> {
        if let Instance::Machine(id) = id
            && let State::Present(machine) = self.ctx.fleet.status_for(id, &self.origin()).state
        {
            self.identify(&machine);
        }
        // No pod of the user's can be on a Node that still has the unregistered taint.
        let nodes = self
            .nodes()
            .into_iter()
            .filter(|node| !node.has_taint(taints::UNREGISTERED));
        for node in nodes {
            if !node.is_ready() && self.vm_is_gone(id) {
                continue;
            }
            if !self.drain(&node).await? {
                self.wake_after(DRAIN_TICK);
                return Ok(false);
            }
        }
        Ok(true)
    }

    fn vm_is_gone(&self, id: &Instance) -> bool {
        match self.ctx.fleet.doubt(id, &self.origin()).state {
            State::Gone => true,
            State::Present(machine) => machine.vm_deleted,
            _ => false,
        }
    }

    async fn drain(&mut self, node: &Node) -> anyhow::Result<bool> {
        let deadline = plan::lifecycle::drain::deadline(&self.claim);
        if !self.is(DRAINED) {
            let (drains, uid) = (
                &self.controller.drains,
                self.claim.uid().unwrap_or_default(),
            );
            let why = lifecycle::Claim::new(&self.claim.metadata, None)
                .removal_cause()
                .reason;
            let mut draining = drains.lock().remove(&uid).unwrap_or_default();
            let waiting = draining.step(self.ctx, node, why, deadline).await;
            drains.lock().insert(uid, draining);
            if let Some(cause) = waiting? {
                self.waits(DRAINED, &cause);
                return Ok(false);
            }
            self.set(Condition::met(DRAINED));
        }
        match drain::volumes(self.ctx, node) {
            None => self.set(Condition::met(VOLUMES_DETACHED)),
            Some(cause) if deadline.is_some_and(|deadline| deadline <= self.now) => {
                self.set(Condition::unmet(
                    VOLUMES_DETACHED,
                    Reason::TerminationGracePeriodElapsed,
                    cause.message,
                ));
            }
            Some(cause) => {
                self.ctx
                    .events
                    .normal(Subject::node(node), cause.reason.as_str(), &cause.message);
                self.waits(VOLUMES_DETACHED, &cause);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The Node goes first, so that a crash in between leaves a claim to finish the job.
    async fn release(&mut self) -> anyhow::Result<()> {
        for node in self.nodes() {
            drain::release(self.ctx, &node).await?;
        }
        self.claim
            .finalizers_mut()
            .retain(|name| name != TERMINATION_FINALIZER);
        self.report(lifecycle::deletion_finished);
        if self.record.removal_verdict.is_none() {
            self.report(|claim| lifecycle::judged(claim, Slo::NodeDeleted, Verdict::InTime));
        }
        self.discard_status();
        Ok(())
    }
}

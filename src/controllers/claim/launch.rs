//! From a prepared claim to a machine that Azure has accepted, and the clocks that run meanwhile.

use std::time::Duration;

use kube::ResourceExt;

use super::pass::Pass;
use crate::api::conditions::{INITIALIZED, LAUNCHED, REGISTERED};
use crate::api::record::{self, Cause, Verdict};
use crate::api::{Condition, OfferingKey, Reason, TERMINATION_FINALIZER, annotations};
use crate::azure::MachineId;
use crate::catalog::InstanceType;
use crate::catalog::machine::MachineSpec;
use crate::fleet::{State, Status};
use crate::plan;
use crate::plan::lifecycle::{Launching, after, requested};
use crate::telemetry::lifecycle::{self, Slo};

/// How soon to look again when waiting for something that sends no word.
pub(super) const POLL: Duration = Duration::from_secs(2);

/// Why a claim's machine cannot be asked for.
pub(super) enum Obstacle {
    /// Azure or the class has not been read yet.
    NotYet(Cause),
    Lasting(Cause),
}

impl Pass<'_> {
    pub async fn launch(&mut self) -> anyhow::Result<()> {
        if self.record.is_given_up() {
            return self.ctx.delete(&self.claim).await;
        }
        if !self
            .claim
            .finalizers()
            .iter()
            .any(|name| name == TERMINATION_FINALIZER)
        {
            self.claim
                .finalizers_mut()
                .push(TERMINATION_FINALIZER.into());
            self.commit().await?;
        }
        let prepared = self.claim.annotation(annotations::MACHINE_ID).is_some();
        if !prepared && self.claim.provider_id().is_some() {
            return self.follow(None).await;
        }
        let id = match self.machine_id() {
            Ok(id) => id,
            Err(error) => return self.out_of_reach(format!("{error:#}")).await,
        };
        if !prepared && !self.prepare(&id).await? {
            return Ok(());
        }
        self.follow(Some(&id)).await
    }

    /// The claim names no machine of this cluster. Without a Node it is given up in time, or pods
    /// would wait for it for ever. With one it stays, since it is the settings that may be wrong.
    async fn out_of_reach(&mut self, why: String) -> anyhow::Result<()> {
        let cause = Cause::new(Reason::CreateInstanceFailed, why);
        self.waits(LAUNCHED, &cause);
        let created = self
            .claim
            .creation_timestamp()
            .map_or(self.now, |time| time.0);
        let due = after(created, self.ctx.settings.deadlines.launch_timeout);
        if self.now < due {
            self.wake_at(due);
        } else if self.nodes().is_empty() {
            self.remove(cause).await?;
        }
        Ok(())
    }

    async fn follow(&mut self, id: Option<&MachineId>) -> anyhow::Result<()> {
        let (status, obstacle) = id.map_or_else(
            || (self.plain_vm().unwrap_or_default(), None),
            |id| self.ask_for(id),
        );
        self.note(&status, obstacle.as_ref());
        let failure = match &status.state {
            State::Refused(failure) => Some((**failure).clone()),
            // Once a Node works, a failed operation on its machine is no reason to take it away.
            State::Present(machine) if !self.is(REGISTERED) => machine.failure(),
            _ => None,
        };
        if let Some(failure) = failure {
            let late = matches!(status.state, State::Present(_));
            return self.fail_in_azure(&failure, late).await;
        }
        let gone = match &status.state {
            State::Gone => true,
            State::Present(machine) => machine.vm_deleted,
            _ => false,
        };
        if gone && !self.nodes().iter().any(|node| node.is_ready()) {
            return self.lost(obstacle).await;
        }
        if self.is(LAUNCHED) && !self.join(id).await? {
            return Ok(());
        }
        if !self.is(INITIALIZED) {
            self.watch_clocks(&status).await?;
        }
        Ok(())
    }

    /// Until the machine has been identified the create is repeated, which the fleet makes harmless.
    fn ask_for(&self, id: &MachineId) -> (Status, Option<Obstacle>) {
        let (fleet, origin) = (&self.ctx.fleet, self.origin());
        if self.claim.provider_id().is_some() || self.record.prepared.is_none() {
            return (fleet.track(id, &origin), None);
        }
        // A create already on its way is not called off because its class has changed since.
        let status = fleet.status_for(id, &origin);
        if status.times.queued.is_some() {
            return (status, None);
        }
        match self.machine_spec() {
            Ok(spec) => (fleet.create(id, spec, &origin), None),
            // A machine that Azure has taken is followed even while its create cannot be worded.
            Err(obstacle @ Obstacle::NotYet(_)) if !self.is(LAUNCHED) => {
                (Status::default(), Some(obstacle))
            }
            Err(obstacle) => (fleet.track(id, &origin), Some(obstacle)),
        }
    }

    fn machine_spec(&self) -> Result<MachineSpec, Obstacle> {
        let lasting = |message: String| {
            Obstacle::Lasting(Cause::new(Reason::InstanceTypeResolutionFailed, message))
        };
        let offering = self
            .offering()
            .ok_or_else(|| lasting(format!("{} cannot be read", record::OFFERING)))?;
        let (class, market) = (self.ready_class()?, self.market()?);
        let size = market.catalog.size(&offering.size);
        let size = size
            .ok_or_else(|| lasting(format!("{} is not offered in this region", offering.size)))?;
        plan::machine::spec(
            &self.claim,
            &class,
            size,
            &offering,
            &market.facts,
            &self.ctx.settings.machine,
        )
        .map_err(|problem| lasting(problem.to_string()))
    }

    pub(super) fn offering(&self) -> Option<OfferingKey> {
        self.claim.annotation(record::OFFERING)?.parse().ok()
    }

    pub(super) fn instance_type(&self, offering: &OfferingKey) -> Option<InstanceType> {
        let class = self
            .ctx
            .cluster
            .classes
            .get(&self.claim.spec.node_class_ref.name)?;
        let read = self.market().ok()?;
        read.catalog.instance_type(
            &offering.size,
            &class,
            &read.facts,
            &self.ctx.memory.read().learned,
        )
    }

    /// Writes down how far the create has come.
    pub(super) fn note(&mut self, status: &Status, obstacle: Option<&Obstacle>) {
        let machine = match &status.state {
            State::Present(machine) => Some(machine),
            _ => None,
        };
        if let Some(machine) = machine {
            self.identify(machine);
        }
        // After a restart this holds up even a launched claim, whose machine is yet to be identified.
        if obstacle.is_some() {
            self.wake_after(POLL);
        }
        if self.is(LAUNCHED) {
            return;
        }
        if machine.is_none()
            && status.times.accepted.is_none()
            && self.claim.provider_id().is_none()
        {
            let cause = match (obstacle, &status.error) {
                (Some(Obstacle::NotYet(cause) | Obstacle::Lasting(cause)), _) => cause.clone(),
                (None, Some(error)) => error.cause(),
                (None, None) => Cause::new(
                    Reason::AwaitingAzure,
                    "waiting for Azure to take the machine",
                ),
            };
            // The usual wait is over before a write about it would be.
            let began = self.record.prepared.unwrap_or_default();
            if cause.reason != Reason::AwaitingAzure
                || self.now >= after(began, Duration::from_secs(30))
            {
                self.waits(LAUNCHED, &cause);
            }
            return self.wake_after(5 * POLL);
        }
        let accepted = status.times.accepted.unwrap_or(self.now);
        self.record
            .sent
            .get_or_insert(status.times.sent.unwrap_or(accepted));
        self.record.accepted.get_or_insert(accepted);
        let expected = self
            .offering()
            .and_then(|offering| self.instance_type(&offering));
        if let Some(expected) = &expected {
            self.status().capacity = expected.capacity.to_quantities();
            self.status().allocatable = expected.allocatable.to_quantities();
        }
        let image = machine.and_then(|machine| machine.image_version.clone());
        self.status().image_id = image.or_else(|| expected?.image);
        self.set(Condition::met(LAUNCHED));
    }

    async fn watch_clocks(&mut self, status: &Status) -> anyhow::Result<()> {
        let deadlines = &self.ctx.settings.deadlines;
        if let (Some(requested), None) = (requested(&self.record), self.record.ready_verdict) {
            let due = after(requested, deadlines.slo_node_ready);
            if due <= self.now {
                self.judge(Verdict::Late);
            } else {
                self.wake_at(due);
            }
        }
        let throttled = status
            .error
            .as_ref()
            .is_some_and(|error| error.reason == Reason::Throttled);
        let launching = match (&status.state, status.times.sent) {
            (State::Present(_), _) => Launching::Seen,
            _ if self.claim.provider_id().is_some() => Launching::Seen,
            (_, Some(sent)) if !throttled && status.times.accepted.is_none() => {
                Launching::Trying(sent)
            }
            _ => Launching::Waiting,
        };
        if launching == Launching::Seen {
            // Karpenter's claims have no record of when they were launched.
            self.record.accepted.get_or_insert(self.now);
        }
        match deadlines.of_launch(&self.record, launching) {
            Some((due, cause)) if due <= self.now => self.time_out(cause).await,
            Some((due, _)) => {
                self.wake_at(due);
                Ok(())
            }
            None => Ok(()),
        }
    }

    /// Gives the request its one verdict.
    pub(super) fn judge(&mut self, verdict: Verdict) {
        if self.record.prepared.is_some() && self.record.ready_verdict.is_none() {
            self.record.ready_verdict = Some(verdict);
            self.report(move |claim| lifecycle::judged(claim, Slo::NodeReady, verdict));
        }
    }
}

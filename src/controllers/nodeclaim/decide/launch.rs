//! The states from `Unprepared` to `Ready`: prepares a claim, follows its create, and watches for
//! the loss of its Node or VM.

use std::time::Duration;

use kube::ResourceExt;

use super::decision::Milestone;
use super::draft::Draft;
use super::observed::{Obstacle, WriteKind};
use super::state::has_finalizer;
use crate::api::conditions::{LAUNCHED, REGISTERED};
use crate::api::period::after;
use crate::api::record::Cause;
use crate::api::{Condition, Reason, TERMINATION_FINALIZER, annotations, record};
use crate::provider::{Instance, InstanceState};

/// Recheck interval for states that no watch reports.
const POLL: Duration = Duration::from_secs(2);
/// A wait for Azure that is shorter than this is normal, and is not written to the claim's status.
const USUAL_WAIT: Duration = Duration::from_secs(30);

impl Draft<'_> {
    /// Stores the machine's ID and offering on a claim that someone else made, before its create is
    /// sent.
    pub(super) fn prepare(&mut self) {
        self.add_finalizer();
        let seen = self.seen;
        if self.give_up_if_unstorable() {
            return;
        }
        match (&seen.instance, &seen.preparation, &seen.obstacle) {
            (Err(why), ..) => self.handle_foreign_machine(why),
            (Ok(instance), Some(preparation), _) => {
                self.claim.labels_mut().extend(preparation.labels.clone());
                self.record.price = preparation.price;
                let (Instance::Machine(id), Some(offering)) = (instance, &preparation.offering)
                else {
                    return self.note_launch();
                };
                self.record.prepared = Some(self.now);
                self.annotate(annotations::MACHINE_ID, id);
                self.annotate(record::OFFERING, offering);
                self.annotate(record::TRACEPARENT, seen.new_trace);
                self.report(Milestone::Created);
            }
            (_, None, Some(Obstacle::Lasting(_))) => self.fail_as_lost(),
            (_, None, _) => self.await_azure(),
        }
    }

    /// Advances a prepared claim through launch, registration and initialization, and then watches
    /// it.
    pub(super) fn advance(&mut self) {
        self.add_finalizer();
        self.forget_earlier_removal();
        let seen = self.seen;
        if let Err(why) = &seen.instance
            && self.claim.annotation(annotations::MACHINE_ID).is_some()
        {
            return self.handle_foreign_machine(why);
        }
        if !has_finalizer(self.before) && seen.provider_id.is_none() && self.give_up_if_unstorable()
        {
            return;
        }
        // A machine that may exist may have pods already, so it joins and then goes by a drain.
        if seen.machine.is_unsent && seen.is_unneeded && !self.is(LAUNCHED) {
            let cause = Cause::new(
                Reason::Empty,
                "no pod needed it any more before its create was sent",
            );
            self.record.removal = Some(cause);
            return;
        }
        self.note_launch();
        // Once a Node takes pods, a failed operation on its machine is no reason to take it away.
        let in_use = self.is(REGISTERED) || seen.nodes.iter().any(|node| node.is_registered());
        match &seen.machine.state {
            InstanceState::Refused(failure) => return self.fail_in_azure(failure, false),
            InstanceState::Present(machine) if !in_use => {
                if let Some(failure) = machine.failure() {
                    return self.fail_in_azure(&failure, true);
                }
            }
            _ => {}
        }
        if self.vm_is_gone() {
            return self.fail_as_lost();
        }
        if self.node_was_deleted() {
            self.record.removal = Some(Cause::new(Reason::Deleted, "its Node was deleted"));
            return;
        }
        if self.is(LAUNCHED) {
            self.await_node();
        }
        self.watch_deadlines();
    }

    fn add_finalizer(&mut self) {
        if !has_finalizer(&self.claim) {
            let finalizers = self.claim.finalizers_mut();
            finalizers.push(TERMINATION_FINALIZER.into());
        }
    }

    /// No machine is created before the claim's finalizer and offering are stored. If that write is
    /// refused, this reports it, and gives the claim up at the launch deadline. Returns whether it
    /// did.
    fn give_up_if_unstorable(&mut self) -> bool {
        let Some(cause) = self.refusal(WriteKind::ClaimMetadata) else {
            return false;
        };
        self.set_waiting(LAUNCHED, cause);
        let overdue = self.reached(after(self.created(), self.deadlines.launch_timeout));
        if overdue {
            self.give_up(LAUNCHED, cause.clone(), None);
        }
        overdue
    }

    /// Handles a claim that names no machine of this cluster. Without a Node it is removed at the
    /// launch deadline, or pods would wait for it for ever. With a Node it stays, since the
    /// daemon's settings may be what is wrong.
    fn handle_foreign_machine(&mut self, why: &str) {
        let cause = Cause::new(Reason::CreateInstanceFailed, why);
        self.set_waiting(LAUNCHED, &cause);
        let overdue = self.reached(after(self.created(), self.deadlines.launch_timeout));
        if overdue && self.seen.nodes.is_empty() {
            self.record.removal = Some(cause);
        }
    }

    /// Records how far the create has come, and sets `Launched` once Azure has accepted it.
    fn note_launch(&mut self) {
        let seen = self.seen;
        // After a restart even a launched claim can have an obstacle, until its machine is
        // identified.
        if seen.obstacle.is_some() {
            self.recheck_after(POLL);
        }
        if self.is(LAUNCHED) {
            return;
        }
        let times = seen.machine.times;
        let machine = match &seen.machine.state {
            InstanceState::Present(machine) => Some(machine),
            _ => None,
        };
        if machine.is_none() && times.accepted.is_none() && seen.provider_id.is_none() {
            return self.await_azure();
        }
        let accepted = times.accepted.unwrap_or(self.now);
        let sent = times.sent.unwrap_or(accepted);
        self.record.sent.get_or_insert(sent);
        self.record.accepted.get_or_insert(accepted);
        if let Some(expected) = &seen.expected {
            self.status().capacity = expected.capacity.to_quantities();
            self.status().allocatable = expected.allocatable.to_quantities();
        }
        let image = machine.and_then(|machine| machine.image_version.clone());
        self.status().image_id = image.or_else(|| seen.expected.as_ref()?.image.clone());
        self.set(Condition::met(LAUNCHED));
    }

    fn await_azure(&mut self) {
        let seen = self.seen;
        let cause = match (&seen.obstacle, &seen.machine.error) {
            (Some(Obstacle::NotYet(cause) | Obstacle::Lasting(cause)), _) => cause.clone(),
            (None, Some(error)) => error.cause(),
            (None, None) => Cause::new(
                Reason::AwaitingAzure,
                "waiting for Azure to accept the machine",
            ),
        };
        let began = self.record.prepared.unwrap_or_default();
        let usual = cause.reason == Reason::AwaitingAzure
            && seen.machine.error.is_none()
            && self.now < after(began, USUAL_WAIT);
        if !usual && self.refusal(WriteKind::ClaimMetadata).is_none() {
            self.set_waiting(LAUNCHED, &cause);
        }
        self.recheck_after(match seen.obstacle {
            Some(_) => POLL,
            None => 5 * POLL,
        });
    }
}

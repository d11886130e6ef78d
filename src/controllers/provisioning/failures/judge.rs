//! Decides whether a purchase has failed, and in which way.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::Settings;
use crate::api::record::Cause;
use crate::api::{CapacityType, OfferingKey, Reason};
use crate::catalog::Avoid;
use crate::model::Node;
use crate::scheduling::Purchase;

/// A bad outcome of a purchase.
#[derive(Clone, Debug, PartialEq)]
pub struct PurchaseFailure {
    pub kind: FailureKind,
    pub cause: Cause,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum FailureKind {
    /// Azure lacked the capacity, or the subscription the quota.
    Shortage(Avoid),
    /// Azure took a Spot VM back.
    Evicted,
    /// The machine never became a usable node, for any other reason.
    Failed,
    /// The node worked for only `age`, and failed `at` that time.
    Died { at: Timestamp, age: Duration },
}

impl Purchase<'_> {
    /// How long its node has been in service, if it still is.
    pub fn healthy_for(&self, node: Option<&Node>, now: Timestamp) -> Option<Duration> {
        let serves = self.claim.is_staying() && node.is_some_and(Node::is_ready);
        Some(span(self.initialized.filter(|_| serves)?, now))
    }

    /// Classifies a failed launch. `shortage` is the offerings that Azure's error says to avoid.
    pub fn failure(&self, cause: &Cause, shortage: Option<Avoid>) -> PurchaseFailure {
        let kind = match shortage {
            Some(avoid) => FailureKind::Shortage(avoid),
            None if self.was_evicted(cause) => return eviction(cause),
            None => FailureKind::Failed,
        };
        let cause = cause.clone();
        PurchaseFailure { kind, cause }
    }

    /// What has gone wrong since the launch, if anything has.
    pub fn judge(
        &self,
        node: Option<&Node>,
        settings: &Settings,
        now: Timestamp,
    ) -> Option<PurchaseFailure> {
        let (at, message) = match &self.removal {
            Some(cause) if self.was_evicted(cause) => return Some(eviction(cause)),
            Some(cause) if matches!(cause.reason, Reason::Unhealthy | Reason::MachineGone) => {
                if self.initialized.is_none() {
                    return Some(self.failure(cause, None));
                }
                let failed = node.and_then(not_ready).and_then(|(since, _)| since);
                (failed.unwrap_or(now), cause.message.clone())
            }
            _ if !self.claim.is_staying() => return None,
            _ => {
                let (since, message) = not_ready(node?)?;
                (since.unwrap_or(now), format!("it is not Ready: {message}"))
            }
        };
        let age = span(self.initialized?, at);
        (age.max(span(at, now)) < settings.node_probation).then(|| {
            let (name, seconds) = (self.claim.name_any(), age.as_secs());
            let message =
                format!("the node of {name} failed {seconds}s after it joined: {message}");
            PurchaseFailure {
                kind: FailureKind::Died { at, age },
                cause: Cause::new(Reason::EarlyNodeFailure, message),
            }
        })
    }

    /// Whether Azure evicted the VM. A Spot VM that is gone counts too, since its notice may have
    /// been missed.
    fn was_evicted(&self, cause: &Cause) -> bool {
        let is_spot = |offering: &OfferingKey| offering.capacity_type == CapacityType::Spot;
        cause.reason == Reason::SpotEviction
            || (cause.reason == Reason::MachineGone && self.offering.as_ref().is_some_and(is_spot))
    }
}

fn eviction(cause: &Cause) -> PurchaseFailure {
    PurchaseFailure {
        kind: FailureKind::Evicted,
        cause: Cause::new(Reason::SpotEviction, &cause.message),
    }
}

/// Since when a Node has not been Ready, and the message of that condition.
fn not_ready(node: &Node) -> Option<(Option<Timestamp>, &str)> {
    let ready = node.condition("Ready").filter(|_| !node.is_ready())?;
    Some((ready.since, &ready.message))
}

/// The time from `from` to `to`, or zero if `to` is earlier.
pub(super) fn span(from: Timestamp, to: Timestamp) -> Duration {
    to.duration_since(from).try_into().unwrap_or_default()
}

/// Whether another offering might have worked. A full subnet, a policy or a broken class fails them
/// all.
pub(super) fn may_depend_on_offering(reason: Reason) -> bool {
    matches!(
        reason,
        Reason::CreateInstanceFailed
            | Reason::RegistrationTimeout
            | Reason::InitializationTimeout
            | Reason::Unhealthy
            | Reason::EarlyNodeFailure
    )
}

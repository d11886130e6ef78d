//! Tells `windlass explain` and `status` why a node stays, from the cluster's objects alone.

use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::budget_use::Budgets;
use super::hold::{Hold, HoldReason};
use super::outgoing;
use super::required::RequiredRemovals;
use super::view::{ManagedNode, ManagedNodes, PodEvents, name_of};
use crate::api::conditions::DISRUPTION_REASON;
use crate::api::record::Record;
use crate::api::{MoveReason, NodeClaim, Reason, taints};
use crate::model::Snapshot;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct DisruptionStatus {
    /// `Stays`, `Eligible`, `Chosen` or `Going`.
    pub state: &'static str,
    pub reason: String,
    pub message: String,
}

pub struct DisruptionStatuses<'a> {
    view: ManagedNodes<'a>,
    budgets: Budgets<'a>,
    required: RequiredRemovals<'a>,
}

impl<'a> DisruptionStatuses<'a> {
    /// `buffered` are the claims on which a buffer has room.
    pub fn new<'b>(
        snapshot: &'a Snapshot,
        buffered: impl IntoIterator<Item = &'b String>,
        now: Timestamp,
    ) -> Self {
        let mut view = ManagedNodes::new(snapshot, &PodEvents::new(), now);
        for claim in buffered {
            if let Some(managed) = view.nodes.get_mut(claim.as_str()) {
                managed.has_buffer = true;
            }
        }
        let is_chosen = |other: &ManagedNode| other.claim.conditions().is_true(DISRUPTION_REASON);
        let budgets = Budgets::new(&view, is_chosen);
        let required = RequiredRemovals::new(&view, &budgets, is_chosen);
        Self {
            view,
            budgets,
            required,
        }
    }

    /// Whether its replacement for `expireAfter` is due or under way.
    pub fn is_expired(&self, claim: &NodeClaim) -> bool {
        let managed = self.view.nodes.get(name_of(&claim.metadata));
        let start = managed.and_then(|it| self.required.expiry_start(it));
        let chosen = claim.conditions().get(DISRUPTION_REASON);
        start.is_some_and(|start| start <= self.view.now)
            || chosen.is_some_and(|it| it.reason == Reason::Expired.as_str())
    }

    /// A hold that the snapshot shows comes first, and then the hold that the daemon last stored on
    /// the claim.
    pub fn of(&self, claim: &NodeClaim) -> DisruptionStatus {
        let (view, budgets, now) = (&self.view, &self.budgets, self.view.now);
        let status = |state, reason: &dyn ToString, message: &str| DisruptionStatus {
            state,
            reason: reason.to_string(),
            message: message.into(),
        };
        let stays = |hold: Hold| status("Stays", &hold.reason, &hold.message);
        if claim.is_deleting() {
            return match Record::read(claim.annotations()).removal {
                Some(cause) => status("Going", &cause.reason, &cause.message),
                None => status("Going", &Reason::Deleted, "its claim was deleted"),
            };
        }
        if let Some(chosen) = claim.conditions().get(DISRUPTION_REASON) {
            return status("Chosen", &chosen.reason, &chosen.message);
        }
        if let Some(pause) = view.snapshot.pauses.of_claim(claim, now) {
            return stays(Hold::paused(pause));
        }
        let Some(managed) = view.nodes.get(name_of(&claim.metadata)) else {
            return stays(match claim.pool() {
                Some(_) => HoldReason::NotInitialized
                    .because("the node is not initialized, or its NodePool does not exist"),
                None => HoldReason::NoPool
                    .because("the claim has no NodePool, so consolidation and drift do not apply"),
            });
        };
        let due = self.required.reason(managed, now);
        let reason = due.unwrap_or_else(|| managed.consolidation_reason());
        let visible_hold = view
            .check_disruptable(managed, reason)
            .and_then(|()| budgets.allow(managed, reason, 0))
            .err();
        let stored = Hold::stored_on(claim).filter(|_| reason != MoveReason::Empty);
        let is_outgoing = managed.node.has_taint(taints::OUTGOING);
        let hold = match visible_hold.or(stored) {
            Some(hold) if is_outgoing => Some(Hold {
                message: format!("{}; {}", hold.message, outgoing::hold().message),
                ..hold
            }),
            hold => hold.or_else(|| is_outgoing.then(outgoing::hold)),
        };
        match hold {
            Some(hold) => stays(hold),
            None => status(
                "Eligible",
                &reason,
                "nothing blocks its removal; windlass will consider it shortly, unless pods are about to be scheduled on it",
            ),
        }
    }
}

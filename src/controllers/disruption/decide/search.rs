//! Finds new moves, in this order: relocations, empty nodes, a static pool's surplus, expired and
//! drifted nodes, and consolidation.
//!
//! This file chooses the candidates and removes empty nodes. `relocate`, `scale_in`, `replace` and
//! `consolidate` add the other methods to [`Search`].

use std::cell::OnceCell;
use std::collections::{HashMap, HashSet};
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

use super::active::ActiveMoves;
use super::budget_use::Budgets;
use super::history::MoveHistory;
use super::hold::{Hold, HoldReason};
use super::limits::Limits;
use super::moves::Move;
use super::outgoing::Outgoing;
use super::pass::{DisruptionInputs, DisruptionPass, Replacement};
use super::report::{Method, MoveReport, MovedNode};
use super::required::RequiredRemovals;
use super::view::{ManagedNode, ManagedNodes};
use crate::api::conditions::INITIALIZED;
use crate::api::period::after;
use crate::api::record::REPLACES;
use crate::api::{MoveReason, Resources, taints};
use crate::scheduling::{Bill, Options, Plan};

/// How often a nominated node is checked again, since no watch reports the end of a nomination.
const NOMINATION_TICK: Duration = Duration::from_secs(2);

/// The choices that are waiting to be validated, kept from pass to pass.
#[derive(Default)]
pub(super) struct PendingValidation {
    /// By reason and claim: since when the node has been a candidate. Consolidation uses
    /// `proposals`.
    since: HashMap<MoveReason, HashMap<String, Timestamp>>,
    pub proposals: Vec<Proposal>,
    pub outgoing: Outgoing,
    /// The earliest time for the next consolidation search.
    pub next_search: Option<Timestamp>,
    /// Whether the last consolidation search found nothing, with no replacement pending.
    pub found_nothing: bool,
}

/// A consolidation that was found, and that is simulated again before it begins.
pub(super) struct Proposal {
    pub report: MoveReport,
    pub validate_at: Timestamp,
    pub in_waves: bool,
    /// What all pods requested when it was found.
    pub demand: Resources,
}

/// One pass's search for new moves.
pub(super) struct Search<'s, 'a> {
    pub inputs: &'s DisruptionInputs<'a>,
    pub view: &'s ManagedNodes<'a>,
    pub budgets: Budgets<'a>,
    pub limits: Limits<'a>,
    pub required: &'s RequiredRemovals<'a>,
    /// See [`ActiveMoves::pools_awaiting_replacement`].
    pub awaiting_replacement: HashSet<&'a str>,
    pub bill: OnceCell<Bill>,
    pub history: &'s MoveHistory,
    pub moves: &'s mut ActiveMoves,
    pub pending: &'s mut PendingValidation,
    pub pass: &'s mut DisruptionPass,
}

impl<'s, 'a> Search<'s, 'a> {
    pub fn run(mut self) {
        if let Some(market) = self.inputs.market {
            self.relocate(market);
        }
        self.remove_empty();
        let (required, now) = (self.required, self.inputs.now);
        let [surplus, expired, drifted] = [
            MoveReason::ScaledIn,
            MoveReason::Expired,
            MoveReason::Drifted,
        ]
        .map(|reason| {
            let due = self.candidates(reason, |managed| {
                required.reason(managed, now) == Some(reason)
            });
            self.past_validation_wait(reason, due)
        });
        let underutilized =
            self.candidates(MoveReason::Underutilized, |managed| !managed.is_empty());
        let Some(market) = self.inputs.market else {
            return;
        };
        // Each method waits until the snapshot has all earlier replacements. Creating one triggers
        // another pass.
        if !self.moves.has_unseen_replacement(self.view) {
            self.scale_in(surplus, market);
        }
        if !self.moves.has_unseen_replacement(self.view) {
            self.replace(expired, drifted, market);
        }
        if !self.moves.has_unseen_replacement(self.view) && !self.moves.consolidating() {
            self.consolidate(underutilized, market);
        }
    }

    /// Reports a hold that was found while considering the node for `reason`. A node that must be
    /// removed reports only the hold on that removal, and none on its consolidation.
    pub fn hold(&mut self, managed: &ManagedNode, reason: MoveReason, hold: Hold) {
        let due = self.required.reason(managed, self.inputs.now);
        if due.map_or(reason.is_consolidation(), |due| due == reason) {
            self.pass.holds.insert(managed.name.into(), Some(hold));
        }
    }

    /// Begins a move whose pods go where `plan` puts them.
    pub fn begin(&mut self, mut new: Move, plan: Plan) {
        let reason = new.report.method.reason();
        let pools = new.report.leaving.iter().map(|moved| moved.pool.as_str());
        self.limits.charge(pools, &plan.launches);
        let replacements = plan
            .launches
            .into_iter()
            .filter_map(|launch| Replacement::new(launch, reason, self.inputs));
        new.assign_pods(&plan.placed, replacements.collect());
        new.demand = self.view.demand().clone();
        new.utilization = self.view.utilization(new.report.pool()).unwrap_or(0.0);
        let going = new
            .wave()
            .filter_map(|moved| self.view.nodes.get(&*moved.claim));
        for managed in going.collect_vec() {
            self.pass.holds.insert(managed.name.into(), None);
            // A static pool would take the replacement of an unmarked node for a surplus.
            let keeps_room = managed.has_buffer && !managed.pool.is_static();
            if keeps_room && !new.unlaunched.is_empty() && new.relocation.is_none() {
                new.marks_due = None;
                self.pass
                    .recheck_after(Duration::from_millis(1), self.inputs.now);
            }
        }
        self.moves.begin(new, self.pass);
    }

    /// Charges the node to its pool's budget and returns true, or else reports the hold.
    pub fn try_charge(&mut self, managed: &ManagedNode, reason: MoveReason) -> bool {
        let allowed = self.budgets.allow(managed, reason, 0);
        allowed
            .map(|()| self.budgets.charge(managed))
            .map_err(|hold| self.hold(managed, reason, hold))
            .is_ok()
    }

    pub fn moved_node(&self, managed: &ManagedNode) -> MovedNode {
        let bill = self.bill.get_or_init(|| self.inputs.bill());
        MovedNode::leaving(managed, bill.marginal(managed.name))
    }

    /// The `concerned` nodes that nothing holds, budgets aside. The holds of the others are
    /// reported.
    fn candidates(
        &mut self,
        reason: MoveReason,
        concerned: impl Fn(&ManagedNode) -> bool,
    ) -> Vec<&'s ManagedNode<'a>> {
        let mut found = Vec::new();
        for managed in self.view.nodes.values() {
            if managed.is_leaving() || self.moves.removes(managed.name) || !concerned(managed) {
                continue;
            }
            match self.check_candidate(managed, reason) {
                Ok(()) => found.push(managed),
                Err(hold) => self.hold(managed, reason, hold),
            }
        }
        self.pass.eligible.insert(reason, found.len());
        found
    }

    /// Checks what the cluster's objects say against removing the node, and then what the daemon
    /// remembers.
    fn check_candidate(&mut self, managed: &ManagedNode, reason: MoveReason) -> Result<(), Hold> {
        let now = self.inputs.now;
        self.view.check_disruptable(managed, reason)?;
        match reason {
            MoveReason::Drifted => self.history.drift_stops.check(managed.pool_name)?,
            MoveReason::Underutilized => self.history.hold_offs.check(managed, self.view)?,
            MoveReason::Empty
            | MoveReason::Expired
            | MoveReason::ScaledIn
            | MoveReason::Stranded => {}
        }
        if let Some((hold, until)) = self
            .moves
            .backoff_hold(managed.name, now)
            .filter(|_| reason != MoveReason::Empty)
        {
            self.pass.recheck(until, now);
            return Err(hold);
        }
        // A new replacement counts as nominated: if a restart lost its move, that move is about to
        // be found again.
        let grace = self
            .inputs
            .settings
            .consolidation_validation_wait
            .saturating_mul(2);
        let ready = managed
            .claim
            .annotation(REPLACES)
            .and(managed.claim.conditions().true_since(INITIALIZED));
        let awaited = ready.is_some_and(|ready| now < after(ready, grace));
        if awaited
            || self.inputs.nominated.contains(managed.name)
            || self.moves.nominates(managed.name)
        {
            self.pass.recheck_after(NOMINATION_TICK, now);
            return Err(Hold::nominated());
        }
        if managed.node.has_taint(taints::DISRUPTED) {
            return Err(
                HoldReason::Validating.because("an earlier attempt to remove it is being undone")
            );
        }
        Ok(())
    }

    /// The nodes that have been candidates without a break for `REMOVAL_VALIDATION_WAIT`.
    fn past_validation_wait(
        &mut self,
        reason: MoveReason,
        candidates: Vec<&'s ManagedNode<'a>>,
    ) -> Vec<&'s ManagedNode<'a>> {
        let (inputs, now) = (self.inputs, self.inputs.now);
        let before = self.pending.since.remove(&reason).unwrap_or_default();
        let first_seen = |managed: &ManagedNode| before.get(managed.name).copied().unwrap_or(now);
        let since = candidates.iter().map(|it| (it.name.into(), first_seen(it)));
        self.pending.since.insert(reason, since.collect());
        let validate_at = |managed: &ManagedNode| {
            // A pod that came and went between two passes restarts an empty node's wait.
            let start = match inputs.pod_events.get(&managed.node.name) {
                Some(&event) if reason == MoveReason::Empty => first_seen(managed).max(event),
                _ => first_seen(managed),
            };
            after(start, inputs.settings.removal_validation_wait)
        };
        let (due, not_due): (Vec<_>, Vec<_>) = candidates
            .into_iter()
            .map(|managed| (managed, validate_at(managed)))
            .partition(|(_, at)| *at <= now);
        for (managed, at) in not_due {
            self.pass.recheck(at, now);
            self.hold(managed, reason, Hold::validating());
        }
        due.into_iter().map(|(managed, _)| managed).collect()
    }

    /// Begins a move for each empty node, the most expensive first in case the budget runs out.
    fn remove_empty(&mut self) {
        let empty = self.candidates(MoveReason::Empty, |managed| managed.is_empty());
        let empty = self
            .past_validation_wait(MoveReason::Empty, empty)
            .into_iter()
            .map(|managed| (managed, self.moved_node(managed)));
        for (managed, moved) in empty.sorted_by(|(_, a), (_, b)| b.hourly.total_cmp(&a.hourly)) {
            if self.try_charge(managed, MoveReason::Empty) {
                let why = "the node is empty".into();
                let new = Move::new(Method::Empty, why, vec![moved], self.inputs.now);
                self.begin(new, Plan::default());
            } else if self.moves.consolidating() {
                // kube-scheduler would choose it for the moved pods, which would then keep it.
                self.pending.outgoing.add(&[managed], self.inputs);
            }
        }
    }

    /// The scheduler's options, with the nodes of every active move counted as leaving.
    pub fn options(&self) -> Options {
        let taken = self
            .view
            .nodes
            .values()
            .filter(|managed| self.moves.removes(managed.name));
        Options {
            leaving: taken.map(|managed| managed.node.name.clone()).collect(),
            ..self.inputs.options.clone()
        }
    }
}

/// Refuses a launch in a pool that still awaits an earlier replacement.
pub(super) fn check_no_replacement_pending(
    awaiting_replacement: &HashSet<&str>,
    pool: &str,
) -> Result<(), Hold> {
    if awaiting_replacement.contains(pool) {
        return Err(HoldReason::AwaitingCapacity.because("an earlier replacement is not ready yet"));
    }
    Ok(())
}

//! Consolidation: finds nodes whose pods would cost less on other nodes.
//!
//! One pass proposes moves. After `CONSOLIDATION_VALIDATION_WAIT`, a later pass simulates each
//! proposal again and begins those that still save money.
//!
//! Every move lowers the bill, so a steady workload runs out of moves. Among the proposals of one
//! pass no node both loses and receives pods, so each move can be validated and undone independently.

mod appraiser;
mod consolidation;
mod finder;
mod large_merge;
mod look_ahead;
mod simulator;

use std::collections::HashMap;
use std::time::Duration;

use itertools::Itertools;

use self::appraiser::Appraiser;
use self::finder::{Finder, Found};
use self::simulator::Simulator;
use super::hold::{Hold, HoldReason};
use super::moves::Move;
use super::pass::DisruptionEvent;
use super::report::{Method, MoveReport, MovedNode};
use super::search::{Proposal, Search};
use super::spot;
use super::view::ManagedNode;
use super::waves::Waves;
use crate::api::MoveReason::Underutilized;
use crate::api::period::after;
use crate::api::record::REPLACES;
use crate::scheduling::{Market, Options};

/// The [allowance](Finder::allowance) of each search. It keeps a pass over 1,000 nodes under a second.
const ALLOWANCE: usize = 20_000;

/// What each simulation needs besides the pass's inputs.
type Basis<'t> = (&'t Market, &'t Options);

impl<'s, 'a> Search<'s, 'a> {
    /// Validates the pending proposals once they are due, or else searches for new ones.
    pub(super) fn consolidate(
        &mut self,
        mut candidates: Vec<&'s ManagedNode<'a>>,
        market: &Market,
    ) {
        let (now, settings) = (self.inputs.now, self.inputs.settings);
        candidates.retain(|managed| {
            !self.moves.removes(managed.name) && !self.moves.nominates(managed.name)
        });
        let due = self
            .pending
            .proposals
            .first()
            .map(|proposal| proposal.validate_at)
            .or(self.pending.next_search);
        if candidates.is_empty() && self.pending.proposals.is_empty() {
            return;
        }
        if let Some(due) = due.filter(|due| now < *due) {
            return self.pass.recheck(due, now);
        }
        let options = self.options();
        if self.pending.proposals.is_empty() {
            self.pass.searched = true;
            self.pending.next_search = Some(after(now, settings.consolidation_interval));
            self.propose(candidates, (market, &options));
            self.pending.found_nothing =
                self.pending.proposals.is_empty() && self.awaiting_replacement.is_empty();
        } else {
            self.validate_proposals(&candidates, (market, &options));
        }
    }

    /// A search that sends no pod to the nodes `avoided`, nor to any that is outgoing, has had
    /// recent activity, or may be evicted.
    fn finder<'t>(&self, basis: Basis<'t>, avoided: &[&ManagedNode<'a>]) -> Finder<'t, 's, 'a>
    where
        's: 't,
    {
        // An empty replacement, whose move was forgotten in a restart, may take pods before its
        // `consolidateAfter` has passed: it was launched to take them.
        let unused = |managed: &ManagedNode| {
            managed.claim.annotation(REPLACES).is_some() && managed.is_empty()
        };
        let unsettled = self.view.nodes.values().filter(|managed| {
            (managed.has_recent_activity(self.inputs.now) && !unused(managed))
                || spot::notice(managed.node).is_some()
                || self.pending.outgoing.has(managed)
        });
        let avoided = unsettled.chain(avoided.iter().copied());
        let awaiting_replacement = self.awaiting_replacement.clone();
        Finder {
            simulator: Simulator::new(
                self.inputs,
                Appraiser::new(self.inputs, self.view, basis.0, awaiting_replacement),
                basis,
                avoided.map(|managed| &*managed.node.name).collect(),
            ),
            budgets: self.budgets.clone(),
            limits: self.limits.clone(),
            looks_ahead: false,
            allowance: ALLOWANCE,
            found: Vec::new(),
            holds: Vec::new(),
        }
    }

    /// Proposes the first of the moves that lead to a settled cluster, so that each pod moves once.
    fn propose(&mut self, mut candidates: Vec<&'s ManagedNode<'a>>, basis: Basis) {
        candidates.retain(|managed| {
            (self.budgets.allow(managed, Underutilized, 0))
                .map_err(|hold| self.hold(managed, Underutilized, hold))
                .is_ok()
        });
        // An outgoing node that is held just now, say by a PodDisruptionBudget, stays outgoing.
        self.pending.outgoing.forget(&candidates);
        let later = self.look_ahead(&candidates, basis);
        if later.is_empty() {
            return;
        }
        let outgoing = later.iter().flat_map(|it| &it.consolidation.group);
        let outgoing = outgoing.copied().collect_vec();
        let mut finder = self.finder(basis, &outgoing);
        finder.merge_all((later.iter().filter(|it| it.in_waves)).map(|it| &it.consolidation));
        finder.search(&outgoing);
        let mut found = finder.into_found();
        // The nodes that go now get a stronger taint, so only others call for this one.
        let at_once = found.iter().filter(|it| !it.in_waves);
        let at_once: usize = at_once.map(|it| it.leaving.len()).sum();
        if found.is_empty() {
            // No move spares the outgoing nodes, so some pods will move twice.
            let mut finder = self.finder(basis, &[]);
            finder.allowance = ALLOWANCE / 10;
            finder.search(&candidates);
            found = finder.into_found();
        } else if at_once < outgoing.len() {
            self.pending.outgoing.add(&outgoing, self.inputs);
            for managed in outgoing {
                self.hold(managed, Underutilized, super::outgoing::hold());
            }
        }
        found.into_iter().for_each(|it| self.add_proposal(it));
    }

    /// The moves that would settle the cluster. It also reports the [holds](Finder::holds) that it finds.
    fn look_ahead(
        &mut self,
        candidates: &[&'s ManagedNode<'a>],
        basis: Basis,
    ) -> Vec<Found<'s, 'a>> {
        let start = || Finder {
            looks_ahead: true,
            ..self.finder(basis, &[])
        };
        let mut finder = start();
        let pools = candidates.iter().map(|managed| managed.pool_name);
        let with_waves = (pools.sorted().dedup()).filter(|pool| self.moves.allows_waves(pool));
        let merges = with_waves
            .filter_map(|pool| finder.best_large_merge(candidates, pool))
            .collect_vec();
        finder.allowance += finder.simulator.work;
        let mut sequence = finder.settle(candidates);
        let holds = std::mem::take(&mut finder.holds);
        // Only one simulation is kept at a time, since each is as large as the cluster.
        drop(finder);
        if !sequence.moves.is_empty() || !merges.is_empty() {
            sequence = look_ahead::best(sequence, start, candidates, &merges);
        }
        for (managed, hold) in holds {
            self.hold(managed, Underutilized, hold);
        }
        sequence.moves
    }

    /// Records a consolidation as a proposal, to be validated in a later pass.
    fn add_proposal(&mut self, found: Found<'s, 'a>) {
        let (now, settings) = (self.inputs.now, self.inputs.settings);
        for managed in &found.consolidation.group {
            self.hold(managed, Underutilized, Hold::validating());
        }
        let mut proposed = new_move(found.leaving, now);
        proposed.assign_pods(&found.plan.placed, Vec::new());
        let launches = found.plan.launches.iter();
        let report = MoveReport {
            arriving: launches.map(|it| MovedNode::arriving("", it)).collect(),
            ..proposed.report
        };
        let wait = settings.consolidation_validation_wait;
        let validate_at = after(now, wait.max(Duration::from_millis(1)));
        self.pass.recheck(validate_at, now);
        (self.pass.events).push(DisruptionEvent::Proposed(report.clone()));
        self.pending.proposals.push(Proposal {
            report,
            validate_at,
            in_waves: found.in_waves,
            demand: self.view.demand().clone(),
        });
    }

    /// Simulates each proposal on the current cluster, and begins those that still pass.
    fn validate_proposals(&mut self, candidates: &[&'s ManagedNode<'a>], basis: Basis) {
        let by_name: HashMap<_, _> = candidates.iter().map(|it| (it.name, *it)).collect();
        let proposals = std::mem::take(&mut self.pending.proposals);
        let proposed = proposals.iter().flat_map(|it| &it.report.leaving);
        let proposed = proposed.filter_map(|moved| self.view.nodes.get(&*moved.claim));
        let mut finder = self.finder(basis, &proposed.collect_vec());
        finder.allowance = usize::MAX;
        for Proposal {
            report,
            in_waves,
            demand,
            ..
        } in proposals
        {
            let group = report.leaving.iter();
            let group: Option<Vec<_>> = group.map(|it| by_name.get(&*it.claim).copied()).collect();
            let group = group.ok_or_else(|| {
                HoldReason::Validating.because("one of its nodes can no longer be removed")
            });
            let consolidation = group.and_then(|group| {
                // A move that was planned in the middle of a scale-down would need another after it.
                if !demand.times(9).fits(&self.view.demand().times(10)) {
                    return Err(HoldReason::Validating.because(
                        "many pods have gone since it was found, so a better move may exist",
                    ));
                }
                if in_waves {
                    return finder.evaluate_large_merge(&group);
                }
                finder.check_budgets(&group)?;
                finder.evaluate(&group)
            });
            match consolidation {
                Ok(consolidation) => finder.commit(consolidation, in_waves),
                Err(hold) => (self.pass.events).push(DisruptionEvent::Rejected(report, hold)),
            }
        }
        for found in finder.found {
            let mut budgets = self.budgets.clone();
            (found.consolidation.group.iter()).for_each(|it| self.budgets.charge(it));
            let claims = found.leaving.iter().map(|it| it.claim.clone()).collect();
            let mut new = new_move(found.leaving, self.inputs.now);
            new.waves =
                (found.in_waves).then(|| Waves::new(claims, self.view, &mut budgets, self.pass));
            self.begin(new, found.plan);
        }
        self.pending.next_search = None;
        self.pass
            .recheck_after(self.inputs.settings.consolidation_interval, self.inputs.now);
    }
}

fn new_move(leaving: Vec<MovedNode>, now: jiff::Timestamp) -> Move {
    let method = match leaving.len() {
        1 => Method::Single,
        _ => Method::Multi,
    };
    Move::new(method, "its pods cost less elsewhere".into(), leaving, now)
}

//! Consolidation: finds nodes whose pods would cost less on other nodes.
//!
//! One pass proposes moves. After `CONSOLIDATION_VALIDATION_WAIT`, a later pass simulates each
//! proposal again and begins those that still save money.
//!
//! Every move lowers the bill, so a steady workload runs out of moves. Within one search no node
//! both loses and receives pods, so each move can be validated and undone independently.

mod large_merge;
mod simulator;

use std::collections::HashMap;

use itertools::Itertools;

use self::simulator::{Consolidation, Simulator};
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
use crate::scheduling::{Market, Plan};

/// The most nodes in one move.
const LARGEST_GROUP: usize = 100;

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
        let proposed = self
            .pending
            .proposals
            .iter()
            .flat_map(|proposal| &proposal.report.leaving);
        let proposed = proposed.filter_map(|moved| self.view.nodes.get(&*moved.claim));
        // An empty replacement, whose move was forgotten in a restart, may take pods before its
        // `consolidateAfter` has passed: it was launched to take them.
        let unused = |managed: &ManagedNode| {
            managed.claim.annotation(REPLACES).is_some() && managed.is_empty()
        };
        let avoided = self
            .view
            .nodes
            .values()
            .filter(|managed| {
                (managed.has_recent_activity(now) && !unused(managed))
                    || spot::notice(managed.node).is_some()
            })
            .chain(proposed);
        let mut simulator = Simulator::new(
            self.inputs,
            self.view,
            (market, &options),
            avoided.map(|managed| &*managed.node.name).collect(),
            self.awaiting_replacement.clone(),
        );
        if self.pending.proposals.is_empty() {
            self.pass.searched = true;
            self.pending.next_search = Some(after(now, settings.consolidation_interval));
            self.propose(candidates, &mut simulator);
            self.pending.found_nothing =
                self.pending.proposals.is_empty() && self.awaiting_replacement.is_empty();
        } else {
            self.validate_proposals(&candidates, &mut simulator);
        }
    }

    /// Simulates each proposal on the current cluster, and begins those that still pass.
    fn validate_proposals(
        &mut self,
        candidates: &[&'s ManagedNode<'a>],
        simulator: &mut Simulator<'_, 'a>,
    ) {
        let by_name: HashMap<_, _> = candidates
            .iter()
            .map(|managed| (managed.name, *managed))
            .collect();
        for Proposal {
            report, in_waves, ..
        } in std::mem::take(&mut self.pending.proposals)
        {
            let group: Option<Vec<_>> = report
                .leaving
                .iter()
                .map(|moved| by_name.get(&*moved.claim).copied())
                .collect();
            let group = group.ok_or_else(|| {
                HoldReason::Validating.because("one of its nodes can no longer be removed")
            });
            let consolidation = group.and_then(|group| {
                if in_waves {
                    return self.evaluate_large_merge(&group, simulator);
                }
                self.check_budgets(&group)?;
                self.evaluate(&group, simulator)
            });
            match consolidation {
                Ok(consolidation) => {
                    let mut budgets = self.budgets.clone();
                    let (mut new, plan) = self.commit(&consolidation, simulator);
                    let claims = new.report.leaving.iter().map(|it| it.claim.clone());
                    new.waves = in_waves
                        .then(|| Waves::new(claims.collect(), self.view, &mut budgets, self.pass));
                    self.begin(new, plan);
                }
                Err(hold) => self
                    .pass
                    .events
                    .push(DisruptionEvent::Rejected(report, hold)),
            }
        }
        self.pending.next_search = None;
        self.pass
            .recheck_after(self.inputs.settings.consolidation_interval, self.inputs.now);
    }

    /// The consolidation that removes `group`, if it saves enough and fits the pools' limits.
    fn evaluate(
        &self,
        group: &[&'s ManagedNode<'a>],
        simulator: &mut Simulator<'_, 'a>,
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        let consolidation = simulator.evaluate(group)?;
        self.limits.allow(group.len(), &consolidation.launches)?;
        Ok(consolidation)
    }

    /// Checks that the disruption budgets allow all of `group` to be removed together.
    fn check_budgets(&self, group: &[&ManagedNode]) -> Result<(), Hold> {
        let mut ahead = HashMap::new();
        group.iter().try_for_each(|managed| {
            let ahead = ahead.entry(managed.pool_name).or_insert(0);
            self.budgets.allow(managed, Underutilized, *ahead)?;
            *ahead += usize::from(managed.node.is_ready());
            Ok(())
        })
    }

    /// Commits a consolidation for the rest of this search. Returns its move, and the plan for its
    /// pods.
    fn commit(
        &mut self,
        consolidation: &Consolidation<'s, 'a>,
        simulator: &mut Simulator<'_, 'a>,
    ) -> (Move, Plan) {
        consolidation
            .group
            .iter()
            .for_each(|managed| self.budgets.charge(managed));
        let method = if consolidation.group.len() == 1 {
            Method::Single
        } else {
            Method::Multi
        };
        let leaving = consolidation
            .group
            .iter()
            .map(|managed| {
                MovedNode::leaving(managed, consolidation.part_of(simulator.hourly(managed)))
            })
            .collect();
        (
            Move::new(
                method,
                "its pods cost less elsewhere".into(),
                leaving,
                self.inputs.now,
            ),
            simulator.commit(consolidation),
        )
    }

    /// Records a consolidation as a proposal, to be validated in a later pass.
    fn add_proposal(
        &mut self,
        consolidation: &Consolidation<'s, 'a>,
        simulator: &mut Simulator<'_, 'a>,
    ) {
        let in_waves = self.check_budgets(&consolidation.group).is_err();
        let (mut proposed, plan) = self.commit(consolidation, simulator);
        let pools = consolidation.group.iter().map(|managed| managed.pool_name);
        self.limits.charge(pools, &plan.launches);
        proposed.assign_pods(&plan.placed, Vec::new());
        let report = MoveReport {
            arriving: plan
                .launches
                .iter()
                .map(|launch| MovedNode::arriving("", launch))
                .collect(),
            ..proposed.report
        };

        consolidation
            .group
            .iter()
            .for_each(|managed| self.hold(managed, Underutilized, Hold::validating()));
        let validate_at = after(
            self.inputs.now,
            self.inputs
                .settings
                .consolidation_validation_wait
                .max(std::time::Duration::from_millis(1)),
        );
        self.pass.recheck(validate_at, self.inputs.now);
        self.pass
            .events
            .push(DisruptionEvent::Proposed(report.clone()));
        self.pending.proposals.push(Proposal {
            report,
            validate_at,
            in_waves,
        });
    }

    /// Searches for new proposals: groups of nodes first, since they save the most for each
    /// replacement, and then single nodes.
    fn propose(
        &mut self,
        mut candidates: Vec<&'s ManagedNode<'a>>,
        simulator: &mut Simulator<'_, 'a>,
    ) {
        candidates.retain(|managed| {
            self.check_budgets(&[managed])
                .map_err(|hold| self.hold(managed, Underutilized, hold))
                .is_ok()
        });
        let sort_by = |score: &mut dyn FnMut(&ManagedNode<'a>) -> f64| {
            let scored = candidates.iter().map(|managed| (score(managed), *managed));
            scored
                .sorted_by(|(a, _), (b, _)| b.total_cmp(a))
                .map(|(_, managed)| managed)
                .collect_vec()
        };
        let least_disturbing =
            sort_by(&mut |managed| simulator.hourly(managed) / managed.disruption_cost());
        let least_used = sort_by(&mut |managed| -managed.utilization());
        let pools = candidates
            .iter()
            .map(|managed| managed.pool_name)
            .sorted()
            .dedup()
            .collect_vec();
        for pool in &pools {
            let own = candidates.iter().filter(|it| it.pool_name == *pool);
            if let Some(merge) = self.best_large_merge(own.copied().collect(), simulator) {
                self.add_proposal(&merge, simulator);
            }
        }
        // Groups are prefixes of an order, so one node that cannot be merged hides all groups
        // behind it. Trying each pool alone, and two orders, makes that less likely.
        let scopes = pools
            .iter()
            .copied()
            .map(Some)
            .chain((pools.len() > 1).then_some(None));
        for (pool, order) in scopes.cartesian_product([&least_used, &least_disturbing]) {
            let scope = order
                .iter()
                .copied()
                .filter(|managed| pool.is_none_or(|pool| managed.pool_name == pool))
                .collect_vec();
            while let Some(consolidation) = self.best_group(&scope, simulator) {
                self.add_proposal(&consolidation, simulator);
            }
        }
        self.try_singles(&least_disturbing, simulator);
    }

    /// The consolidation with the largest saving that a binary search finds among the prefixes of
    /// `order`.
    fn best_group(
        &mut self,
        order: &[&'s ManagedNode<'a>],
        simulator: &mut Simulator<'_, 'a>,
    ) -> Option<Consolidation<'s, 'a>> {
        let mut budgets = self.budgets.clone();
        let free = order
            .iter()
            .copied()
            .filter(|managed| !simulator.is_taken(managed));
        let affordable = free.filter(|managed| {
            budgets
                .allow(managed, Underutilized, 0)
                .map(|()| budgets.charge(managed))
                .is_ok()
        });
        let group = affordable.take(LARGEST_GROUP).collect_vec();
        let (mut least, mut most, mut best) = (2, group.len(), None::<Consolidation>);
        while least <= most {
            let size = least.midpoint(most);
            match self.evaluate(&group[..size], simulator) {
                Ok(consolidation) => {
                    best = best
                        .filter(|best| best.saving >= consolidation.saving)
                        .or(Some(consolidation));
                    least = size + 1;
                }
                Err(_) => most = size - 1,
            }
        }
        // Small nodes may save money only when all of them are merged, and a binary search that
        // keeps failing never tries the whole group.
        best.or_else(|| (group.len() > 2).then(|| self.evaluate(&group, simulator).ok())?)
    }

    fn try_singles(&mut self, order: &[&'s ManagedNode<'a>], simulator: &mut Simulator<'_, 'a>) {
        for managed in order {
            if simulator.is_taken(managed) || self.check_budgets(&[managed]).is_err() {
                continue;
            }
            match self.evaluate(&[managed], simulator) {
                Ok(consolidation) => self.add_proposal(&consolidation, simulator),
                // The obstacle may be another proposal of this search, so it is not reported as a
                // hold.
                Err(_) if !self.pending.proposals.is_empty() => {}
                Err(hold) => self.hold(managed, Underutilized, hold),
            }
        }
    }
}

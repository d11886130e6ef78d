//! One search for consolidations. It changes nothing but its own simulation, so a pass may try several.

use itertools::Itertools;

use super::appraiser::SEVERAL_MARGIN;
use super::consolidation::Consolidation;
use super::simulator::Simulator;
use crate::api::MoveReason::Underutilized;
use crate::controllers::disruption::decide::budget_use::Budgets;
use crate::controllers::disruption::decide::hold::Hold;
use crate::controllers::disruption::decide::limits::Limits;
use crate::controllers::disruption::decide::report::MovedNode;
use crate::controllers::disruption::decide::view::ManagedNode;
use crate::scheduling::Plan;

/// The most nodes in one move.
const LARGEST_GROUP: usize = 100;

/// A consolidation that the rest of its search builds on.
pub(super) struct Found<'s, 'a> {
    pub consolidation: Consolidation<'s, 'a>,
    pub leaving: Vec<MovedNode>,
    pub plan: Plan,
    pub in_waves: bool,
}

pub(super) struct Finder<'t, 's, 'a> {
    pub simulator: Simulator<'t, 'a>,
    pub budgets: Budgets<'a>,
    pub limits: Limits<'a>,
    /// Whether each move is taken to have ended before the next. It then uses up no budget, and the
    /// nodes that it fills may go too.
    pub looks_ahead: bool,
    /// The [work](Simulator::work) after which a search ends, once it has found anything.
    pub allowance: usize,
    pub found: Vec<Found<'s, 'a>>,
    /// Why single nodes stay, until the first consolidation is found. Later, that may be the obstacle.
    pub holds: Vec<(&'s ManagedNode<'a>, Hold)>,
}

impl<'s, 'a> Finder<'_, 's, 'a> {
    /// Tries groups of nodes first, since they save the most for each replacement, and then single
    /// nodes.
    pub fn search(&mut self, candidates: &[&'s ManagedNode<'a>]) {
        let sort_by = |score: &dyn Fn(&ManagedNode<'a>) -> f64| {
            let scored = candidates.iter().map(|managed| (score(managed), *managed));
            scored
                .sorted_by(|(a, _), (b, _)| b.total_cmp(a))
                .map(|(_, managed)| managed)
                .collect_vec()
        };
        let least_disturbing =
            sort_by(&|it| self.simulator.appraiser.hourly(it) / it.disruption_cost());
        let least_used = sort_by(&|it| -it.utilization());
        let pools = candidates.iter().map(|managed| managed.pool_name);
        let pools = pools.sorted().dedup().collect_vec();
        // Groups are prefixes of an order, so one node that cannot be merged hides all groups
        // behind it. Trying each pool alone, and two orders, makes that less likely.
        let scopes = (pools.iter().copied().map(Some)).chain((pools.len() > 1).then_some(None));
        for (pool, order) in scopes.cartesian_product([&least_used, &least_disturbing]) {
            let scope = order.iter().copied();
            let scope = scope.filter(|managed| pool.is_none_or(|pool| managed.pool_name == pool));
            let scope = scope.collect_vec();
            while !self.has_enough()
                && let Some(consolidation) = self.best_group(&scope)
            {
                self.commit(consolidation, false);
            }
        }
        for managed in least_disturbing {
            if self.has_enough() {
                break;
            }
            if !self.is_free(managed) || self.check_budgets(&[managed]).is_err() {
                continue;
            }
            match self.evaluate(&[managed]) {
                Ok(consolidation) => self.commit(consolidation, false),
                Err(hold) if self.found.is_empty() => self.holds.push((managed, hold)),
                Err(_) => {}
            }
        }
    }

    /// Ends the simulation, which is as large as the cluster.
    pub fn into_found(self) -> Vec<Found<'s, 'a>> {
        self.found
    }

    fn is_free(&self, managed: &ManagedNode) -> bool {
        !self.simulator.removes(managed) && (self.looks_ahead || !self.simulator.fills(managed))
    }

    fn is_spent(&self) -> bool {
        self.simulator.work > self.allowance
    }

    fn has_enough(&self) -> bool {
        self.is_spent() && !self.found.is_empty()
    }

    /// The most worthwhile consolidation that a binary search finds among the prefixes of `order`.
    fn best_group(&mut self, order: &[&'s ManagedNode<'a>]) -> Option<Consolidation<'s, 'a>> {
        let mut budgets = self.budgets.clone();
        let free = order.iter().copied().filter(|it| self.is_free(it));
        let affordable = free.filter(|managed| {
            budgets
                .allow(managed, Underutilized, 0)
                .map(|()| budgets.charge(managed))
                .is_ok()
        });
        let group = affordable.take(LARGEST_GROUP).collect_vec();
        let (mut least, mut most, mut best) = (2, group.len(), None::<Consolidation>);
        while least <= most && !(self.is_spent() && (best.is_some() || self.has_enough())) {
            let size = least.midpoint(most);
            match self.evaluate(&group[..size]) {
                Ok(consolidation) => {
                    best = best
                        .filter(|best| {
                            best.worth(SEVERAL_MARGIN) >= consolidation.worth(SEVERAL_MARGIN)
                        })
                        .or(Some(consolidation));
                    least = size + 1;
                }
                Err(_) => most = size - 1,
            }
        }
        // Small nodes may save money only when all of them are merged, and a binary search that
        // keeps failing never tries the whole group.
        best.or_else(|| {
            (group.len() > 2 && !self.has_enough()).then(|| self.evaluate(&group).ok())?
        })
    }

    /// The consolidation that removes `group`, if it saves enough and fits the pools' limits.
    pub fn evaluate(
        &mut self,
        group: &[&'s ManagedNode<'a>],
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        let consolidation = self.simulator.evaluate(group)?;
        self.limits.allow(group.len(), &consolidation.launches)?;
        Ok(consolidation)
    }

    /// Checks that the disruption budgets allow all of `group` to be removed together.
    pub fn check_budgets(&self, group: &[&ManagedNode]) -> Result<(), Hold> {
        self.budgets.allow_all(group, Underutilized)
    }

    /// Adds a consolidation to those found, so that the rest of the search starts from its result.
    pub fn commit(&mut self, consolidation: Consolidation<'s, 'a>, in_waves: bool) {
        let split = (!in_waves && !self.is_spent()).then(|| self.simulator.split(&consolidation));
        let is_allowed =
            |it: &Consolidation| self.limits.allow(it.group.len(), &it.launches).is_ok();
        let consolidation = split.flatten().filter(is_allowed).unwrap_or(consolidation);
        let (group, plan) = (&consolidation.group, self.simulator.commit(&consolidation));
        if !self.looks_ahead {
            group.iter().for_each(|it| self.budgets.charge(it));
            (self.limits).charge(group.iter().map(|it| it.pool_name), &plan.launches);
        }
        let leaving = group.iter().map(|managed| {
            MovedNode::leaving(
                managed,
                consolidation.part_of(self.simulator.appraiser.hourly(managed)),
            )
        });
        self.found.push(Found {
            leaving: leaving.collect(),
            consolidation,
            plan,
            in_waves,
        });
    }
}

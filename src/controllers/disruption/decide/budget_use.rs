//! Tracks how much of each pool's disruption budget is used, as one pass chooses nodes.

use std::collections::BTreeMap;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

use super::budget;
use super::budget::ActiveBudget;
use super::hold::{Hold, HoldReason};
use super::view::{ManagedNode, ManagedNodes, name_of};
use crate::api::MoveReason;
use crate::api::conditions::DISRUPTION_REASON;
use crate::api::period::after;

/// A drift budget of this many nodes or more is spent in rounds, so that the replacements share
/// their calls to Azure. A lone one needs a create, a delete, polls and reads of its own.
const ROUNDS_FROM: usize = 20;
/// Further moves may join a round for this long after its last one began.
const ROUND_IS_OPEN: Duration = Duration::from_secs(15);
/// The next round then waits for a fifth of the budget to be free, but no longer than this.
const LONGEST_ROUND: Duration = Duration::from_secs(300);

#[derive(Clone)]
pub struct Budgets<'a> {
    pub pools: BTreeMap<&'a str, PoolBudget>,
}

#[derive(Clone)]
pub struct PoolBudget {
    pub limits: BTreeMap<MoveReason, ActiveBudget>,
    /// How many nodes count against the budget: those being deleted, not Ready, or in a move.
    pub used: usize,
    /// Whether any of the pool's nodes is being deleted or in a move.
    busy: bool,
    /// Set while drifted nodes wait for the next round: when that begins at the latest.
    next_round: Option<Timestamp>,
}

impl<'a> Budgets<'a> {
    /// `moving` tells whether a node is already part of a move.
    pub fn new(view: &ManagedNodes<'a>, moving: impl Fn(&ManagedNode) -> bool) -> Self {
        let by_pool = view
            .nodes
            .values()
            .into_group_map_by(|managed| managed.pool_name);
        let ours = view
            .snapshot
            .pools
            .iter()
            .filter(|pool| pool.class_ref().is_ours());
        let pools = ours.map(|pool| {
            let name = name_of(&pool.metadata);
            let nodes = by_pool.get(name).map_or(&[][..], Vec::as_slice);
            let reasons = <MoveReason as strum::IntoEnumIterator>::iter();
            let limits: BTreeMap<_, _> = reasons
                .map(|reason| (reason, budget::limit(pool, reason, nodes.len(), view.now)))
                .collect();
            let (going, staying): (Vec<&&ManagedNode>, Vec<_>) =
                nodes.iter().partition(|it| it.is_leaving() || moving(it));
            let used = going.len() + staying.iter().filter(|it| !it.node.is_ready()).count();
            let began = going.iter().filter_map(|it| {
                let marked = it.claim.conditions().true_since(DISRUPTION_REASON);
                marked.or((!it.is_leaving()).then_some(view.now))
            });
            let for_drift = limits.get(&MoveReason::Drifted).map_or(0, |it| it.nodes);
            let budget = PoolBudget {
                next_round: (began.max()).and_then(|at| next_round(for_drift, used, at, view.now)),
                busy: !going.is_empty(),
                limits,
                used,
            };
            (name, budget)
        });
        Self {
            pools: pools.collect(),
        }
    }

    /// Checks that the budget has a place for this node, after `ahead` other nodes of its pool that
    /// have not been charged yet. An expired node may always go if no other is going.
    pub fn allow(
        &self,
        managed: &ManagedNode,
        reason: MoveReason,
        ahead: usize,
    ) -> Result<(), Hold> {
        let pool = managed.pool_name;
        let found = self
            .pools
            .get(pool)
            .and_then(|budget| Some((budget, budget.limits.get(&reason)?)));
        let (budget, limit) = found.ok_or_else(|| {
            HoldReason::NoPool.because(format!("NodePool {pool} is not for an AKSNodeClass"))
        })?;
        // `used` already counts a node that is not Ready.
        let used = budget.used + ahead + usize::from(managed.node.is_ready());
        let has_room = used <= limit.nodes || (reason == MoveReason::Expired && !budget.busy);
        let state = if limit.nodes == 0 && !has_room {
            "allows no disruption"
        } else if !has_room {
            "is used up by nodes that are being removed or are not Ready"
        } else if reason == MoveReason::Drifted && budget.next_round.is_some() {
            "is nearly used up, so the next nodes wait to go together"
        } else {
            return Ok(());
        };
        Err(HoldReason::Budget.because(format!(
            "{} of NodePool {pool} {state} (reason {reason})",
            limit.source
        )))
    }

    /// Checks that the budgets have places for all of `group` together.
    pub fn allow_all(&self, group: &[&ManagedNode], reason: MoveReason) -> Result<(), Hold> {
        let mut ahead = BTreeMap::new();
        group.iter().try_for_each(|managed| {
            let ahead = ahead.entry(managed.pool_name).or_insert(0);
            self.allow(managed, reason, *ahead)?;
            *ahead += usize::from(managed.node.is_ready());
            Ok(())
        })
    }

    /// Checks only that the budget is not zero, however much of it is used.
    pub fn allow_any(&self, managed: &ManagedNode, reason: MoveReason) -> Result<(), Hold> {
        let limit = self
            .pools
            .get(managed.pool_name)
            .and_then(|it| it.limits.get(&reason));
        if limit.is_some_and(|limit| limit.nodes > 0) {
            return Ok(());
        }
        self.allow(managed, reason, 1)
    }

    /// Counts a node that has just been chosen.
    pub fn charge(&mut self, managed: &ManagedNode) {
        if let Some(budget) = self.pools.get_mut(managed.pool_name) {
            budget.used += usize::from(managed.node.is_ready());
            budget.busy = true;
        }
    }

    /// How many of a pool's nodes may go at once for `reason`.
    pub fn at_once(&self, pool: &str, reason: MoveReason) -> usize {
        let limit = self.pools.get(pool).and_then(|it| it.limits.get(&reason));
        limit.map_or(0, |limit| limit.nodes)
    }

    /// The times at which a scheduled budget starts or ends, or a round is due.
    pub fn timers(&self) -> impl Iterator<Item = Timestamp> {
        self.pools
            .values()
            .flat_map(|budget| budget.limits.values())
            .filter_map(|limit| limit.until)
            .chain(self.pools.values().filter_map(|budget| budget.next_round))
    }
}

/// If drifted nodes are to wait for the next round, until when at most. `began` is the time of the
/// pool's latest move that has not ended.
fn next_round(limit: usize, used: usize, began: Timestamp, now: Timestamp) -> Option<Timestamp> {
    let is_nearly_used = limit >= ROUNDS_FROM && limit.saturating_sub(used) < limit / 5;
    let closed = after(began, ROUND_IS_OPEN)..after(began, LONGEST_ROUND);
    (is_nearly_used && closed.contains(&now)).then_some(closed.end)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_budget_waits_for_a_fifth_of_its_places_but_not_for_ever() {
        for (limit, used, age, waits) in [
            (100, 90, 60, true),
            (100, 81, 60, true),
            (100, 80, 60, false),
            (100, 90, 14, false),
            (100, 90, 300, false),
            (19, 18, 60, false),
            (usize::MAX, 90, 60, false),
        ] {
            let at = |seconds| after(Timestamp::UNIX_EPOCH, Duration::from_secs(seconds));
            let until = next_round(limit, used, at(0), at(age));
            assert_eq!(until, waits.then(|| at(300)), "{limit} {used} {age}");
        }
    }
}

//! Replaces drifted nodes, as many at a time as budgets allow.

use itertools::Itertools;

use super::hold::{Hold, Why};
use super::moves::Move;
use super::report::Method;
use super::search::{Search, no_place, not_bought_yet};
use super::view::Member;
use crate::api::DisruptionReason::Drifted;
use crate::api::conditions::DRIFTED;
use crate::plan::provision::{Market, Plan, Trial, WhatIf, launches_for};

impl<'s, 'a> Search<'s, 'a> {
    /// Empty nodes go first, then those that drifted first.
    pub(super) fn replace_drifted(&mut self, mut drifted: Vec<&'s Member<'a>>, market: &Market) {
        drifted.retain(|member| {
            let free = if self.world.switches.launches_suspended {
                Err(Why::LaunchesSuspended.because(
                    "it has drifted, but PROVISION_MODE allows no replacement to be launched",
                ))
            } else {
                not_bought_yet(&self.expecting, member.pool_name)
            };
            free.map_err(|hold| self.hold(member, Drifted, hold))
                .is_ok()
        });
        drifted.sort_by_key(|member| {
            (
                !member.is_empty(),
                member
                    .drift()
                    .map(|condition| condition.last_transition_time),
            )
        });
        let (fixed, dynamic): (Vec<_>, Vec<_>) = drifted
            .into_iter()
            .partition(|member| member.pool.is_static());
        for (_, members) in fixed
            .into_iter()
            .into_group_map_by(|member| member.pool_name)
            .into_iter()
            .sorted_by_key(|(pool, _)| *pool)
        {
            self.replace_static(members, market);
        }
        self.replace_dynamic(dynamic, market);
    }

    fn begin_replacing(&mut self, member: &Member, plan: Plan) {
        let why = member
            .drift()
            .map(|condition| format!("{} ({})", condition.reason, condition.message));
        let new = Move::new(
            Method::Drift,
            why.unwrap_or_default(),
            vec![self.party(member)],
            self.world.now,
        );
        self.begin(new, plan);
    }

    /// One for one, whatever runs on the node.
    fn replace_static(&mut self, mut members: Vec<&'s Member<'a>>, market: &Market) {
        members.retain(|member| self.spend(member, Drifted));
        let (world, Some(first)) = (self.world, members.first()) else {
            return;
        };
        let (launches, short) = launches_for(
            first.pool,
            members.len(),
            world.snapshot,
            market,
            world.options,
            world.now,
        );
        let why = short
            .map(|cause| format!(": {}: {}", cause.reason, cause.message))
            .unwrap_or_default();
        let mut launches = launches.into_iter();
        for member in members {
            match launches.next() {
                Some(launch) => self.begin_replacing(
                    member,
                    Plan {
                        launches: vec![launch],
                        ..Plan::default()
                    },
                ),
                None => self.hold(
                    member,
                    Drifted,
                    Why::PodsDoNotFit
                        .because(format!("no replacement can be launched beside it{why}")),
                ),
            }
        }
    }

    fn replace_dynamic(&mut self, members: Vec<&'s Member<'a>>, market: &Market) {
        let (world, options) = (self.world, self.options());
        let drifted = self
            .view
            .claims
            .values()
            .filter(|claim| claim.conditions().is_true(DRIFTED));
        let drifted = drifted.filter_map(|claim| claim.node_name());
        let mut what_if = None;
        for member in members {
            if let Err(hold) = self.budgets.allow(member, Drifted, 0) {
                self.hold(member, Drifted, hold);
                continue;
            }
            if self.moves.reserves(member.name) {
                continue;
            }
            let what_if = what_if.get_or_insert_with(|| {
                WhatIf::new(world.snapshot, market, &options, world.now).avoiding(drifted.clone())
            });
            // A pod sent to another drifted node moves twice, so that is the second choice.
            let without = [member.name];
            let mut trial = Trial::without(&without);
            let mut plan = what_if.try_out(&trial);
            if !plan.unschedulable.is_empty() {
                trial.anywhere = true;
                plan = what_if.try_out(&trial);
            }
            match self.is_workable(&plan) {
                Ok(()) => {
                    self.budgets.charge(member);
                    self.begin_replacing(member, what_if.commit(&trial));
                }
                Err(hold) => self.hold(member, Drifted, hold),
            }
        }
    }

    /// A replacement may come from another pool than the node, as when that has a higher weight.
    fn is_workable(&self, plan: &Plan) -> Result<(), Hold> {
        if let Some(left) = plan.unschedulable.last() {
            return Err(no_place(left));
        }
        plan.launches.iter().try_for_each(|launch| {
            self.history.drift_allowed(&launch.pool)?;
            not_bought_yet(&self.expecting, &launch.pool)
        })
    }
}

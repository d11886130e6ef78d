//! Begins relocations: moves that evict one leader for a [stranded](super::stranded) pod, and leave
//! its node in place.
//!
//! There is one at a time in the cluster. Leaders that were evicted together could all be bound to
//! the same node, which is the fault to be mended.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;

use super::leaders::{Leader, Leaders};
use super::moves::{Move, Relocation};
use super::report::Method;
use super::search::Search;
use super::spot;
use super::stranded::{Pair, bound_pods, host_terms, plan_evicted};
use super::view::ManagedNode;
use crate::api::Reason;
use crate::api::period::after;
use crate::api::{MoveReason, taints};
use crate::model::Pod;
use crate::scheduling::{Market, Plan, provision};

impl<'s, 'a> Search<'s, 'a> {
    pub(super) fn relocate(&mut self, market: &Market) {
        let (inputs, mut waiting) = (self.inputs, self.waiting_followers());
        if waiting.is_empty() {
            return;
        }
        let leaders = Leaders::new(self.view, waiting.iter().flatten().map(|pod| &***pod));
        waiting.retain(|pods| {
            pods.iter()
                .take(1)
                .any(|it| leaders.of(it).next().is_some())
        });
        if waiting.is_empty() {
            return;
        }
        let current = provision(inputs.snapshot, market, inputs.options, inputs.now);
        let stranded: HashSet<_> = (current.unschedulable.iter())
            .filter(|it| it.cause.reason != Reason::PlanningDeferred)
            .map(|it| &it.pod.uid)
            .collect();
        let chosen = waiting.into_iter().filter_map(|pods| {
            let follower = pods.into_iter().find(|pod| stranded.contains(&pod.uid))?;
            self.choose_leader(follower, leaders.of(follower))
        });
        let chosen = chosen.collect_vec();
        if chosen.is_empty() {
            return;
        }
        let going = (self.view.nodes.values())
            .filter(|it| self.moves.removes(it.name) || spot::notice(it.node).is_some());
        let pairs = chosen.iter().map(|(pair, _)| pair).collect_vec();
        let closed = going.map(|it| it.node.name.clone());
        let plan = plan_evicted(&pairs, closed, &current, (inputs, market));
        for (pair, managed) in chosen {
            let may_launch = !inputs.switches.launches_suspended;
            let room = pair.room(&plan);
            let Some(room) = room.filter(|it| may_launch || it.launches.is_empty()) else {
                self.refuse(&pair, "no node can be had that holds both");
                continue;
            };
            // An empty node that went while this pair waits its turn would have to be bought again.
            let until = after(inputs.now, inputs.settings.consolidation_validation_wait);
            let claims = room.placed.iter().filter_map(|it| it.claim.as_deref());
            claims.for_each(|claim| self.moves.nominate(claim, until));
            if self.is_its_turn(&pair, managed) {
                self.begin_relocation(pair, managed, room);
            }
        }
    }

    /// The waiting followers of each workload, the longest waiting first.
    fn waiting_followers(&self) -> Vec<Vec<&'a Arc<Pod>>> {
        let followers = (self.inputs.snapshot.pods.iter())
            .filter(|pod| pod.needs_node() && host_terms(pod).next().is_some())
            .sorted_by_key(|pod| (pod.unschedulable_since, &pod.name))
            .into_group_map_by(|pod| pod.workload());
        let followers = followers.into_iter().sorted_by(|a, b| a.0.cmp(&b.0));
        followers.map(|(_, pods)| pods).collect()
    }

    /// The first leader that may be evicted. If there is none, the follower is told why.
    fn choose_leader(
        &mut self,
        follower: &Arc<Pod>,
        leaders: impl Iterator<Item = Leader<'s, 'a>>,
    ) -> Option<(Pair, &'s ManagedNode<'a>)> {
        let mut first_refusal = None;
        for (leader, managed) in leaders {
            let (follower, leader) = (Arc::clone(follower), Arc::clone(leader));
            let allowed = self.view.check_leader(managed, &leader).and_then(|()| {
                let budget = self.budgets.allow_any(managed, MoveReason::Stranded);
                budget.map_err(|hold| hold.message)?;
                match self.moves.removes(managed.name) {
                    true => Ok(()),
                    false => self.history.relocations.check(&leader),
                }
            });
            let pair = Pair { follower, leader };
            match allowed {
                Ok(()) => return Some((pair, managed)),
                Err(why) => _ = first_refusal.get_or_insert((pair, why)),
            }
        }
        let (pair, why) = first_refusal?;
        self.refuse(&pair, &why);
        None
    }

    /// Whether the waits are over, and the budget has a place.
    fn is_its_turn(&mut self, pair: &Pair, managed: &ManagedNode) -> bool {
        let (inputs, now) = (self.inputs, self.inputs.now);
        if self.moves.relocation().is_some()
            || self.moves.has_unseen_replacement(self.view)
            || managed.node.has_taint(taints::DISRUPTED)
        {
            return false;
        }
        let patience = inputs.options.settings.binding_patience;
        let since = (pair.leader.started.or(pair.leader.created))
            .max(pair.follower.unschedulable_since)
            .unwrap_or(now);
        let mut due = (self.history.relocations).due(&pair.leader, patience, inputs.settings);
        due = due.max(after(since, patience));
        if let Some((_, until)) = self.moves.backoff_hold(managed.name, now) {
            due = due.max(until);
        }
        // The taint would keep off the pods that are about to be bound here.
        if inputs.nominated.contains(managed.name) || self.moves.nominates(managed.name) {
            due = due.max(after(now, patience));
        }
        self.pass.recheck(due, now);
        if now < due || self.moves.removes(managed.name) {
            return false;
        }
        let budget = self.budgets.allow(managed, MoveReason::Stranded, 0);
        budget.map_err(|it| self.refuse(pair, &it.message)).is_ok()
    }

    fn begin_relocation(&mut self, pair: Pair, managed: &ManagedNode, room: Plan) {
        let (follower, leader) = (pair.follower.key(), pair.leader.key());
        let why = format!("pod {follower} does not fit beside pod {leader}, which it needs");
        let message = format!("Pod {leader} will be evicted once a node that holds both is Ready");
        self.pass.stranded.push((pair.follower.clone(), message));
        self.budgets.charge(managed);
        let (leaving, now) = (vec![self.moved_node(managed)], self.inputs.now);
        let mut new = Move::new(Method::Relocation, why, leaving, now);
        new.relocation = Some(Relocation {
            replicas: bound_pods(&pair.leader.workload(), self.inputs.snapshot),
            pair,
            asked: None,
        });
        self.begin(new, room);
    }

    fn refuse(&mut self, Pair { follower, leader }: &Pair, why: &str) {
        let message = format!(
            "It does not fit beside pod {}, which is not evicted: {why}",
            leader.key()
        );
        self.pass.stranded.push((follower.clone(), message));
    }
}

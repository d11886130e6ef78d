//! Chooses the topology domains of a pod's new node, and hands the pod to the packer.

use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;

use super::assigner::{Assigner, StageAttempt};
use super::assignment::GroupPods;
use super::followers::AffinityNeed;
use crate::model::Pod;
use crate::scheduling::math::ResourceVector;
use crate::scheduling::pack::Item;
use crate::scheduling::topology::RuleKind;

impl<'a> Assigner<'_, 'a> {
    /// Adds the pod to the packer's items, in the best placement that its rules allow. False if
    /// there is none.
    pub(super) fn send_to_new_node(
        &mut self,
        pod: &'a Arc<Pod>,
        attempt: &StageAttempt<'a>,
    ) -> bool {
        if self.allowance.get(&attempt.id) == Some(&0) {
            return false;
        }
        let (groups, stage) = (Rc::clone(&self.groups), &attempt.stage);
        let group = &groups.all[attempt.group];
        let choices = self.affinity_needs.choices(
            group,
            &attempt.placements,
            &mut self.planner.sets,
            &self.scope.balance,
        );
        // A follower waits for a leader to be sent, and then goes where that can be.
        let rules = &attempt.new_node_rules;
        let leaders = (group.host_affinity())
            .filter(|it| rules.affinities.contains(it) && !rules.counts.contains(it));
        let mut reachable = (0..attempt.placements.len()).collect_vec();
        if let Some(leaders) = leaders {
            let (needs, sets) = (&self.affinity_needs, &mut self.planner.sets);
            reachable.retain(|at| needs.can_meet(leaders, attempt.placements[*at].offerings, sets));
        }
        // The best placement suits the most followers, and then has the first pool. For a pod with
        // domain rules, one that the plan already uses comes next, because kube-scheduler will not
        // wait for a node elsewhere unless a rule makes it. Then come the fewest pods that spreads
        // count, the lowest price, and the zone in which the pool has the fewest nodes.
        let allowed = reachable.into_iter().filter(|at| {
            self.allows_discounting(attempt, &attempt.placements[*at].domains, |_| true)
        });
        let best = allowed.min_by_key(|&at| {
            let placement = &attempt.placements[at];
            let (pool, price, nodes_in_zone) = attempt.ranks[at];
            let unused = !self.pods_per_placement.contains_key(&placement.offerings);
            (
                Reverse(choices.get(at).map(|choice| choice.met.len())),
                pool,
                unused && !stage.domain_rules.is_empty(),
                self.topology
                    .spread_pods_in(&group.counters, stage, placement),
                price,
                unused,
                nodes_in_zone,
            )
        });
        let Some(best) = best else {
            return false;
        };
        let placement = &attempt.placements[best];
        let offerings = choices.get(best).map_or(placement.offerings, |choice| {
            self.affinity_needs.fulfil(choice)
        });
        self.affinity_needs.note_sent(&rules.counts, offerings);
        self.allowance
            .entry(attempt.id)
            .and_modify(|left| *left -= 1);
        *self
            .pods_per_placement
            .entry(placement.offerings)
            .or_default() += 1;
        self.topology
            .add_on_new_node(&group.counters, stage, placement, &mut self.planner.sets);
        let item = *self
            .item_numbers
            .entry((offerings, group.need, Rc::as_ptr(&attempt.new_node_rules)))
            .or_insert_with(|| {
                self.out.items.push(Item {
                    offerings,
                    need: group.need,
                    rules: Rc::clone(&attempt.new_node_rules),
                    may_be_first: false,
                    count: 0,
                });
                self.out.item_pods.push(Vec::new());
                self.out.items.len() - 1
            });
        self.out.items[item].count += 1;
        self.out.item_pods[item].push((pod, attempt.id));
        true
    }

    /// Marks the items whose pods may open a node although their affinity over the hostname is not
    /// met.
    pub(super) fn mark_first_pods(&mut self) {
        for item in 0..self.out.items.len() {
            let rules = Rc::clone(&self.out.items[item].rules);
            self.out.items[item].may_be_first = rules.affinities.iter().all(|counter| {
                self.may_be_first(&rules, *counter)
                    || (rules.counts.contains(counter)
                        && self.affinity_needs.first_on_new_node.contains(counter))
            });
        }
    }

    /// The group's stage that has no preferences left, with the first node selector term for which a
    /// node can be launched, or else the last.
    pub(super) fn required_attempt(&mut self, group: usize) -> StageAttempt<'a> {
        let steps = self.planner.stage_count(group);
        let last = steps.saturating_sub(1);
        (steps.saturating_sub(self.groups.all[group].terms.len())..last)
            .map(|step| self.attempt(group, step))
            .find(|attempt| !attempt.placements.is_empty())
            .unwrap_or_else(|| self.attempt(group, last))
    }

    /// Records where a batch needs the pods that it has a required affinity to.
    pub(super) fn note_affinity_needs(&mut self, batch: &GroupPods<'a>) {
        let groups = Rc::clone(&self.groups);
        let group = &groups.all[batch.group];
        let follows = group
            .relaxation
            .rules
            .iter()
            .any(|rule| matches!(rule.kind, RuleKind::Affinity));
        if !follows && group.volumes.shared.is_empty() {
            return;
        }
        let attempt = self.required_attempt(batch.group);
        if attempt.placements.is_empty() {
            return;
        }
        let stage = &attempt.stage;
        for counter in &attempt.new_node_rules.affinities {
            let offerings = self
                .planner
                .sets
                .union(attempt.placements.iter().map(|it| it.offerings));
            self.affinity_needs.add(
                *counter,
                AffinityNeed {
                    offerings,
                    extra: group.need,
                },
            );
        }
        for (counts, own) in self.counts_of(stage).into_iter().zip(&stage.domain_rules) {
            if !matches!(own.rule.kind, RuleKind::Affinity) {
                continue;
            }
            let domains = attempt
                .placements
                .iter()
                .filter_map(|placement| placement.domains[own.key]);
            let domains = domains.sorted().dedup().collect_vec();
            // Followers that spread out or repel each other need a matching pod in each domain.
            // Others need one in any domain.
            let spreads_out = stage.domain_rules.iter().any(|other| {
                other.key == own.key
                    && other.counts_itself
                    && !matches!(other.rule.kind, RuleKind::Affinity)
            });
            let each = if spreads_out { 1 } else { domains.len().max(1) };
            for alternatives in domains.chunks(each).take(batch.pods.len()) {
                if !alternatives
                    .iter()
                    .any(|domain| self.topology.has_pods(counts.all, *domain))
                {
                    let in_domains = alternatives
                        .iter()
                        .map(|domain| stage.keys[own.key].offerings_in(*domain));
                    let offerings = self.planner.sets.union(in_domains);
                    let extra = ResourceVector::default();
                    self.affinity_needs
                        .add(own.rule.counter, AffinityNeed { offerings, extra });
                }
            }
        }
    }
}

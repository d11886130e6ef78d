//! The state of one assignment, and the checks that hosts and new nodes have in common.

use std::collections::VecDeque;
use std::rc::Rc;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::assignment::{Assignment, SolveScope};
use super::domain_counts::{CountedRule, RuleCounts, TopologyCounts};
use super::followers::AffinityNeeds;
use crate::api::Resources;
use crate::scheduling::hosts::{Hosts, OpenHosts};
use crate::scheduling::math::{BitSet, ResourceVector};
use crate::scheduling::offerings::OfferingSet;
use crate::scheduling::planner::Planner;
use crate::scheduling::topology::{
    ColocationRules, Counter, Domain, DomainRule, DoubtfulZone, GroupStage, HostPodCounts,
    PodGroups, Stage, TopologyPlacement,
};

pub struct Assigner<'p, 'a> {
    pub planner: &'p mut Planner<'a>,
    pub hosts: Rc<Hosts<'a>>,
    pub groups: Rc<PodGroups<'a>>,
    pub scope: &'p SolveScope,
    /// How many more pods each stage may send to new nodes, where that is limited.
    pub allowance: FnvHashMap<GroupStage, u32>,
    pub topology: TopologyCounts,
    pub affinity_needs: AffinityNeeds,
    pub open: OpenHosts,
    /// The hosts that have been given pods.
    pub host_usage: FnvHashMap<usize, HostUsage<'a>>,
    /// The cache of [`Self::holders`].
    pub holders: FnvHashMap<Counter, BitSet>,
    /// Whether a counter has a pod on a host. Filled in as counters are asked about or added to.
    pub occupied: FnvHashMap<Counter, bool>,
    /// A cache of the best offer in a set for one pod.
    pub cheapest: FnvHashMap<(OfferingSet, ResourceVector), Option<usize>>,
    /// The index of each of the packer's items, by what its pods have in common.
    pub item_numbers: FnvHashMap<(OfferingSet, ResourceVector, *const ColocationRules), usize>,
    /// How many pods have been sent to new nodes of each topology placement.
    pub pods_per_placement: FnvHashMap<OfferingSet, u32>,
    pub out: Assignment<'a>,
}

/// What a host has left after the pods assigned to it.
pub struct HostUsage<'a> {
    pub free: Resources,
    pub pod_counts: HostPodCounts,
    pub attachable: Vec<(&'a str, i64)>,
}

/// How far a search of the hosts has come.
#[derive(Default)]
pub struct HostSearch {
    /// The first host that has not been ruled out.
    pub next: usize,
    pub ruled_out: usize,
    /// In a long search, the only hosts that are worth a look.
    pub candidates: Option<BitSet>,
}

/// A stage as it applies in this solve, and how far its search of the hosts has come.
pub struct StageAttempt<'a> {
    pub group: usize,
    pub id: GroupStage,
    pub stage: Rc<Stage<'a>>,
    /// One for each of the stage's domain rules.
    pub counted_rules: Vec<CountedRule>,
    /// The stage's placements in which a node that holds the pod can be launched.
    pub placements: Vec<TopologyPlacement>,
    /// Per placement: the pool and price of its best offer, and how many nodes that pool has in the
    /// zone.
    pub ranks: Vec<(usize, u64, u32)>,
    /// The rules about one node, less affinities that a new node's daemons satisfy.
    pub new_node_rules: Rc<ColocationRules>,
    pub search: HostSearch,
    /// The hosts that the pod fits but whose domains the rules excluded, by domains. Later pods try
    /// them again, since the counts change.
    pub deferred: Vec<(Vec<Option<Domain>>, VecDeque<usize>)>,
    /// The first host that may take an overdue pod.
    pub next_unused: usize,
}

impl<'a> Assigner<'_, 'a> {
    /// Starts the domain counts of all the group's rules. This must precede the first placement.
    pub fn start_counts(&mut self, group: usize) {
        // Later stages only drop rules. But the nodes that a `ScheduleAnyway` spread counts change
        // with the node preference, so then every level needs its counts.
        let relaxation = &self.groups.all[group].relaxation;
        let steps = if relaxation.node_preferences.is_empty() {
            1
        } else {
            self.planner.stage_count(group)
        };
        for step in (0..steps).step_by(self.groups.all[group].terms.len().max(1)) {
            let stage = self.planner.stage(group, step);
            self.counts_of(&stage);
        }
    }

    /// The domain counts of each of a stage's domain rules.
    pub fn counts_of(&mut self, stage: &Stage<'a>) -> Vec<RuleCounts> {
        let start = |own: &DomainRule| {
            let mut start = |counter| {
                (self.topology).start(self.planner, stage, (own, counter), &self.scope.removed)
            };
            RuleCounts {
                all: start(own.rule.counter),
                spared: own.rule.spared.iter().copied().map(start).collect(),
            }
        };
        stage.domain_rules.iter().map(start).collect()
    }

    /// Narrows a stage to the offers that can be launched in this solve.
    pub fn attempt(&mut self, group: usize, step: usize) -> StageAttempt<'a> {
        let (stage, need) = (self.planner.stage(group, step), self.groups.all[group].need);
        let (mut offerings, mut new_node_rules) =
            (self.scope.offerings, Rc::clone(&stage.host_rules));
        let rules = self
            .counts_of(&stage)
            .into_iter()
            .zip(&stage.domain_rules)
            .collect_vec();
        if stage.keeps_to_zones
            && !(rules.iter())
                .any(|(counts, rule)| self.topology.calls_for_regional(counts.all, rule))
        {
            offerings = self.planner.sets.intersect(offerings, self.planner.zonal);
        }
        for counter in &stage.host_rules.affinities {
            let with_daemon = self.planner.with_daemon(*counter);
            if with_daemon != OfferingSet::EMPTY {
                offerings = self.planner.sets.intersect(offerings, with_daemon);
                Rc::make_mut(&mut new_node_rules)
                    .affinities
                    .retain(|other| other != counter);
            }
        }
        let (mut placements, mut ranks) = (Vec::new(), Vec::new());
        for placement in &stage.placements {
            let sets = &mut self.planner.sets;
            let offerings = sets.intersect(placement.offerings, offerings);
            if let Some(at) = *self
                .cheapest
                .entry((offerings, need))
                .or_insert_with(|| sets.cheapest(offerings, &need, &self.scope.balance))
            {
                let offer = &sets.offers.all[at];
                // A regional node is the last choice among equals.
                let nodes = if sets.offers.label_set(at).zone.is_regional() {
                    u32::MAX
                } else {
                    sets.offers.nodes_in_zone(at)
                };
                ranks.push((offer.pool, offer.price.to_bits(), nodes));
                placements.push(TopologyPlacement {
                    offerings,
                    domains: placement.domains.clone(),
                });
            }
        }
        let counted_rules = rules
            .into_iter()
            .map(|(counts, rule)| self.topology.count_rule(counts, rule, &placements));
        StageAttempt {
            group,
            id: (group, step),
            counted_rules: counted_rules.collect(),
            stage,
            placements,
            ranks,
            new_node_rules,
            search: HostSearch::default(),
            next_unused: 0,
            deferred: Vec::new(),
        }
    }

    /// Whether the domain rules let the pod onto a host in these domains.
    pub fn allows(&self, attempt: &StageAttempt, domains: &[Option<Domain>]) -> bool {
        self.allows_discounting(attempt, domains, |doubtful| doubtful.is_probed)
    }

    /// Whether the domain rules allow the pod in these domains, and would still do so if the
    /// in-flight nodes never came in any one of the doubtful zones that `discounts` picks.
    pub fn allows_discounting(
        &self,
        attempt: &StageAttempt,
        domains: &[Option<Domain>],
        discounts: fn(&DoubtfulZone) -> bool,
    ) -> bool {
        let mut rules = attempt
            .counted_rules
            .iter()
            .zip(&attempt.stage.domain_rules);
        rules.all(|(counted_rule, rule)| {
            let mut discounted = rule.doubtful.iter().filter(|doubtful| discounts(doubtful));
            self.topology.allows(counted_rule, rule, domains[rule.key])
                && discounted.all(|doubtful| {
                    self.topology
                        .allows_despite(doubtful.zone, counted_rule, rule, domains)
                })
        })
    }

    /// Whether a pod may go where its affinity is not met yet. As in kube-scheduler, it may if it
    /// matches its own affinity and no host has such a pod.
    pub fn may_be_first(&mut self, rules: &ColocationRules, counter: Counter) -> bool {
        let running = || {
            self.groups.residents[counter]
                .iter()
                .any(|host| self.scope.removed.binary_search(host).is_err())
        };
        rules.adds_to(counter) && !*self.occupied.entry(counter).or_insert_with(running)
    }
}

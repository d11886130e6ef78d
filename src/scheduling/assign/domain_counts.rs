//! Counts the pods in each topology domain as a plan grows, and checks spreads and affinities
//! against the counts.

use std::cell::Cell;
use std::rc::Rc;

use fnv::FnvHashMap;
use itertools::Itertools;

use crate::api::{Zone, labels};
use crate::scheduling::offerings::{OfferingSet, OfferingSets};
use crate::scheduling::planner::Planner;
use crate::scheduling::topology::{
    Counter, Domain, DomainRule, NodeFilter, RuleKind, Stage, TopologyKey, TopologyPlacement,
};

/// The number of one counter's pods in each domain of one topology key.
struct DomainCounts {
    key: Rc<TopologyKey>,
    /// For a spread, the nodes that count.
    node_filter: Option<Rc<NodeFilter>>,
    pods: Vec<u32>,
    /// How many of `pods` are planned for nodes that have yet to join.
    in_flight: Vec<u32>,
    /// Whether each domain has a node that passes `node_filter`.
    exists: Vec<bool>,
    /// Whether some rule has left the domain out of its minimum.
    uncounted: Vec<bool>,
    /// How many pods have been added.
    added: usize,
}

/// All the domain counts of one assignment.
pub struct TopologyCounts {
    /// The offers that the plan is known to launch.
    opened: Vec<usize>,
    all: Vec<DomainCounts>,
    of_counter: FnvHashMap<Counter, Vec<usize>>,
}

/// The counts of a rule's counter and of the pods that it spares, as indexes of [`TopologyCounts::all`].
pub struct RuleCounts {
    pub all: usize,
    pub spared: Vec<usize>,
}

/// A domain rule's link to its counts.
pub struct CountedRule {
    counts: RuleCounts,
    /// Whether a node for the pod could be launched in each domain.
    creatable: Vec<bool>,
    /// A spread's minimum, and the value of [`DomainCounts::added`] at which it was worked out.
    least: Cell<Option<(u32, usize)>>,
}

impl CountedRule {
    /// The fewest pods in any domain that a spread counts.
    fn least(&self, counts: &DomainCounts, min_domains: u32) -> u32 {
        if let Some((least, _)) = self.least.get().filter(|(_, added)| *added == counts.added) {
            return least;
        }
        let counted = (0..counts.pods.len()).filter(|d| counts.exists[*d] || self.creatable[*d]);
        let (domains, least) = counted.fold((0, u32::MAX), |(domains, least), domain| {
            (domains + 1, least.min(counts.pods[domain]))
        });
        let least = if domains < min_domains { 0 } else { least };
        self.least.set(Some((least, counts.added)));
        least
    }
}

impl TopologyCounts {
    pub fn new(opened: Vec<usize>) -> Self {
        Self {
            opened,
            all: Vec::new(),
            of_counter: FnvHashMap::default(),
        }
    }

    /// Returns the index of a counter's counts as a rule reads them. If they are new, they start from the
    /// running pods, less those on the `removed` hosts. All counts must be started before the first
    /// pod is added.
    pub fn start<'a>(
        &mut self,
        planner: &mut Planner<'a>,
        stage: &Stage<'a>,
        (rule, counter): (&DomainRule, Counter),
        removed: &[usize],
    ) -> usize {
        let (key, node_filter) = (&stage.keys[rule.key], rule.node_filter.as_ref());
        let known = self.of_counter.entry(counter).or_default();
        let same = |counts: &DomainCounts| {
            counts.key.number == key.number
                && counts.node_filter.as_ref().map(|f| f.number) == node_filter.map(|f| f.number)
        };
        if let Some(counts) = known.iter().find(|counts| same(&self.all[**counts])) {
            return *counts;
        }
        let domain = |host: &usize| domain_of_host(key, node_filter, *host);
        let mut pods = vec![0; key.values.len()];
        let residents = planner.groups.residents[counter]
            .iter()
            .filter(|host| removed.binary_search(host).is_err());
        residents
            .filter_map(domain)
            .for_each(|domain| pods[domain] += 1);
        let mut hosts = node_filter
            .map(|node_filter| planner.filters.hosts_per_domain(node_filter, key).to_vec())
            .unwrap_or_default();
        removed
            .iter()
            .filter(|_| node_filter.is_some())
            .filter_map(domain)
            .for_each(|domain| hosts[domain] -= 1);
        let of_offer = |offer: &usize| {
            let counted = node_filter
                .is_none_or(|node_filter| planner.sets.contains(node_filter.offerings, *offer));
            key.of_offer(*offer, &planner.sets).filter(|_| counted)
        };
        let bought = planner.committed.bought.get(&counter).into_iter().flatten();
        bought
            .filter_map(of_offer)
            .for_each(|domain| pods[domain] += 1);
        let opened = self.opened.iter().filter(|_| node_filter.is_some());
        opened
            .filter_map(of_offer)
            .for_each(|domain| hosts[domain] += 1);
        known.push(self.all.len());
        self.all.push(DomainCounts {
            key: Rc::clone(key),
            node_filter: node_filter.cloned(),
            in_flight: vec![0; pods.len()],
            pods,
            exists: hosts.iter().map(|hosts| *hosts > 0).collect(),
            uncounted: vec![false; hosts.len()],
            added: 0,
        });
        self.all.len() - 1
    }

    /// Links a rule to its counts, given the placements in which its pod could get a node.
    pub fn count_rule(
        &mut self,
        counts: RuleCounts,
        rule: &DomainRule,
        placements: &[TopologyPlacement],
    ) -> CountedRule {
        let mut creatable = vec![false; self.all[counts.all].pods.len()];
        placements
            .iter()
            .filter_map(|placement| placement.domains[rule.key])
            .for_each(|domain| creatable[domain] = true);
        let DomainCounts {
            exists, uncounted, ..
        } = &mut self.all[counts.all];
        for (domain, uncounted) in uncounted.iter_mut().enumerate() {
            *uncounted |= !exists[domain] && !creatable[domain];
        }
        CountedRule {
            counts,
            creatable,
            least: Cell::new(None),
        }
    }

    /// The offers that would add a domain which some spread has not counted.
    pub fn uncounted_domains(&self, sets: &mut OfferingSets) -> Vec<OfferingSet> {
        let mut blind = Vec::new();
        for counts in &self.all {
            for domain in counts.uncounted.iter().positions(|uncounted| *uncounted) {
                let node_filter = counts.node_filter.iter();
                blind.extend(node_filter.map(|node_filter| {
                    sets.intersect(node_filter.offerings, counts.key.offerings_in(domain))
                }));
            }
        }
        blind.into_iter().sorted().dedup().collect()
    }

    /// Whether a domain has any of the counted pods.
    pub fn has_pods(&self, counts: usize, domain: Domain) -> bool {
        self.all[counts].pods[domain] > 0
    }

    /// Whether zone `0` is already a domain of this spread, or has the pods that this affinity
    /// selects.
    pub fn calls_for_regional(&self, counts: usize, rule: &DomainRule) -> bool {
        if rule.rule.key != labels::ZONE {
            return false;
        }
        let (counts, regional) = (&self.all[counts], Zone::REGIONAL.to_string());
        let regional = counts.key.values.binary_search(&regional);
        regional.is_ok_and(|domain| match rule.rule.kind {
            RuleKind::Spread(_) => counts.exists[domain],
            RuleKind::Affinity => counts.pods[domain] > 0,
            RuleKind::AntiAffinity | RuleKind::Port => false,
        })
    }

    /// Whether the rule lets one more pod into a domain of its key, or onto a node without one.
    pub fn allows(
        &self,
        counted_rule: &CountedRule,
        rule: &DomainRule,
        domain: Option<Domain>,
    ) -> bool {
        let counts = &self.all[counted_rule.counts.all];
        let Some(domain) = domain else {
            return matches!(rule.rule.kind, RuleKind::AntiAffinity);
        };
        let spared = counted_rule.counts.spared.iter();
        let spared = spared.map(|it| self.all[*it].pods[domain]).sum();
        let here = counts.pods[domain].saturating_sub(spared);
        match rule.rule.kind {
            RuleKind::AntiAffinity | RuleKind::Port => here == 0,
            RuleKind::Affinity => {
                here > 0 || (rule.counts_itself && counts.pods.iter().all(|pods| *pods == 0))
            }
            RuleKind::Spread(spread) => {
                let least = counted_rule.least(counts, spread.min_domains);
                (here + u32::from(rule.counts_itself)).saturating_sub(least) <= spread.max_skew
            }
        }
    }

    /// Whether a spread would still let one more pod into these domains if the in-flight nodes of
    /// another, doubtful zone never joined.
    pub fn allows_despite(
        &self,
        doubtful: Domain,
        counted_rule: &CountedRule,
        rule: &DomainRule,
        domains: &[Option<Domain>],
    ) -> bool {
        let (RuleKind::Spread(spread), Some(here)) = (rule.rule.kind, domains[rule.key]) else {
            return true;
        };
        let counts = &self.all[counted_rule.counts.all];
        let certain = counts.pods[doubtful] - counts.in_flight[doubtful];
        here == doubtful
            || !(counts.exists[doubtful] || counted_rule.creatable[doubtful])
            || (counts.pods[here] + u32::from(rule.counts_itself)).saturating_sub(certain)
                <= spread.max_skew
    }

    /// How many pods the spreads over these counters count in a placement's domains.
    pub fn spread_pods_in(
        &self,
        counters: &[Counter],
        stage: &Stage,
        placement: &TopologyPlacement,
    ) -> u32 {
        let spreads = self
            .counting(counters)
            .map(|counts| &self.all[counts])
            .filter(|counts| counts.node_filter.is_some());
        spreads
            .filter_map(|counts| Some(counts.pods[domain_of(&counts.key, stage, placement)?]))
            .sum()
    }

    fn counting(&self, counters: &[Counter]) -> impl Iterator<Item = usize> {
        counters
            .iter()
            .filter_map(|counter| self.of_counter.get(counter))
            .flatten()
            .copied()
    }

    /// Counts a pod that goes to a host.
    pub fn add_on_host(&mut self, counters: &[Counter], host: usize, is_in_flight: bool) {
        self.add(counters, is_in_flight, |counts| {
            domain_of_host(&counts.key, counts.node_filter.as_ref(), host)
        });
    }

    /// Counts a pod that goes to a new node.
    pub fn add_on_new_node(
        &mut self,
        counters: &[Counter],
        stage: &Stage,
        placement: &TopologyPlacement,
        sets: &mut OfferingSets,
    ) {
        self.add(counters, true, |counts| {
            domain_of(&counts.key, stage, placement).filter(|_| {
                counts.node_filter.as_ref().is_none_or(|node_filter| {
                    sets.intersect(node_filter.offerings, placement.offerings) != OfferingSet::EMPTY
                })
            })
        });
    }

    fn add(
        &mut self,
        counters: &[Counter],
        is_in_flight: bool,
        mut domain: impl FnMut(&DomainCounts) -> Option<Domain>,
    ) {
        let indexes = counters.iter().filter_map(|it| self.of_counter.get(it));
        for at in indexes.flatten() {
            let counts = &mut self.all[*at];
            if let Some(domain) = domain(counts) {
                counts.added += 1;
                counts.pods[domain] += 1;
                counts.in_flight[domain] += u32::from(is_in_flight);
                if let Some(exists) = counts.exists.get_mut(domain) {
                    *exists = true;
                }
            }
        }
    }
}

fn domain_of(key: &TopologyKey, stage: &Stage, placement: &TopologyPlacement) -> Option<Domain> {
    placement.domains[stage.keys.iter().position(|own| own.number == key.number)?]
}

/// The host's domain, unless the node filter leaves the host out.
fn domain_of_host(
    key: &TopologyKey,
    node_filter: Option<&Rc<NodeFilter>>,
    host: usize,
) -> Option<Domain> {
    key.of_host[host].filter(|_| node_filter.is_none_or(|filter| filter.hosts.has(host)))
}

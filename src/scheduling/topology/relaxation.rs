//! Lists a pod's topology rules, and the order in which its preferences are dropped when they
//! cannot be met.

use super::colocation::Counter;
use super::counters::Counters;
use crate::api::labels;
use crate::model::requirements::Requirements;
use crate::model::{PodShape, Spread};
use crate::scheduling::settings::{PreferencePolicy, Settings};

#[derive(Clone, Copy, Debug)]
pub enum RuleKind<'a> {
    Affinity,
    AntiAffinity,
    Spread(&'a Spread),
    Port,
}

/// A condition on how many of a counter's pods are in the same domain as this pod.
#[derive(Clone, Debug)]
pub struct TopologyRule<'a> {
    pub kind: RuleKind<'a>,
    pub counter: Counter,
    /// For an anti-affinity, the parts of `counter` that it does not select. They do not overlap.
    pub spared: Vec<Counter>,
    pub key: &'a str,
    /// The first level at which the rule no longer applies; `usize::MAX` for a required rule.
    pub dropped_at: usize,
}

impl TopologyRule<'_> {
    pub fn counters(&self) -> impl Iterator<Item = Counter> {
        [self.counter]
            .into_iter()
            .chain(self.spared.iter().copied())
    }

    /// Whether it counts a pod that is in these counters, which are sorted.
    pub fn selects(&self, counters: &[Counter]) -> bool {
        let is_in = |counter: &Counter| counters.binary_search(counter).is_ok();
        is_in(&self.counter) && !self.spared.iter().any(is_in)
    }
}

/// A shape's rules and preferences. Preferences are dropped one at a time, and a level is the
/// number dropped so far.
#[derive(Default)]
pub struct Relaxation<'a> {
    pub rules: Vec<TopologyRule<'a>>,
    /// Preferred node affinities, each with the level at which it is dropped. Only the first that
    /// is left applies.
    pub node_preferences: Vec<(&'a Requirements, usize)>,
    /// The level with no preference left.
    pub last_level: usize,
}

impl<'a> Relaxation<'a> {
    /// Preferences are dropped in Karpenter's order: pod affinity, pod anti-affinity, node
    /// affinity, spreads.
    pub fn new(shape: &'a PodShape, settings: &Settings, counters: &mut Counters<'a>) -> Self {
        let respected = settings.preference_policy == PreferencePolicy::Respect;
        let mut last_level = 0;
        let mut dropped_at = |required: bool| {
            last_level += usize::from(!required);
            if required { usize::MAX } else { last_level }
        };
        let mut rules = Vec::new();
        let mut all_required = None;
        for term in shape
            .affinity
            .iter()
            .filter(|term| term.required || respected)
        {
            // kube-scheduler looks for pods that match all of the required terms at once.
            let counter = if term.required {
                let required = shape.affinity.iter().filter(|term| term.required);
                *all_required.get_or_insert_with(|| counters.matching(required))
            } else {
                counters.matching([term])
            };
            rules.push(TopologyRule {
                kind: RuleKind::Affinity,
                counter,
                spared: Vec::new(),
                key: &term.topology_key,
                dropped_at: dropped_at(term.required),
            });
        }
        for term in shape
            .anti_affinity
            .iter()
            .filter(|term| term.required || respected)
        {
            let (counter, spared) = counters.repelled_by(term);
            rules.push(TopologyRule {
                kind: RuleKind::AntiAffinity,
                counter,
                spared: spared.into_iter().collect(),
                key: &term.topology_key,
                dropped_at: dropped_at(term.required),
            });
        }
        let node_preferences = shape
            .preferred_node_terms
            .iter()
            .filter(|_| respected)
            .map(|term| (term, dropped_at(false)))
            .collect();
        for spread in shape
            .spreads
            .iter()
            .filter(|spread| spread.required || respected)
        {
            let counter = counters.in_namespace(&shape.namespace, &spread.selector);
            rules.push(TopologyRule {
                kind: RuleKind::Spread(spread),
                counter,
                spared: Vec::new(),
                key: &spread.topology_key,
                dropped_at: dropped_at(spread.required),
            });
        }
        for port in &shape.host_ports {
            rules.push(TopologyRule {
                kind: RuleKind::Port,
                counter: counters.port(port),
                spared: Vec::new(),
                key: labels::HOSTNAME,
                dropped_at: usize::MAX,
            });
        }
        Self {
            rules,
            node_preferences,
            last_level,
        }
    }
}

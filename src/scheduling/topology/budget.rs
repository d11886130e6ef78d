//! Bounds the work of one pass, by choosing the pods that it plans for.
//!
//! A class whose rules cost no more than its share of the input is always planned for. The others
//! draw on a fixed budget, and those that it does not cover are deferred to a later pass. Work is
//! counted and not timed, so equal inputs give equal plans. Its unit is one test of a selector.

use std::cell::LazyCell;
use std::cmp::Reverse;
use std::hash::BuildHasher;
use std::rc::Rc;
use std::sync::Arc;

use fnv::{FnvBuildHasher, FnvHashMap, FnvHashSet};
use itertools::Itertools;
use jiff::Timestamp;

use super::classes::Class;
use super::colocation::Counter;
use super::counters::Counters;
use super::relaxation::Relaxation;
use crate::api::labels::{self, HOSTNAME, ZONE};
use crate::model::requirements::Requirements;
use crate::model::{Pod, PodShape, Snapshot, Toleration};
use crate::scheduling::hosts::Hosts;
use crate::scheduling::options::Options;

/// About half a second of a core.
const BUDGET: usize = 16_000_000;
/// The cost of a pod in a counter, and the further cost of a class there that is planned for.
const MEMBER: usize = 8;
const PLANNED_CLASS: usize = 100;
/// The cost of packing an [`entangled`] class, for each counter that it is in. Such classes draw on a
/// second budget of the same size.
const PACKED_MEMBER: usize = 200;
const MANY: usize = 32;
/// The cost of finding the offers that pass a node filter or are in each domain of a key, and that
/// of a filter on a label which a pool leaves open, since each of its values multiplies the offers.
const OFFERS: usize = 5_000;
const OPEN_LABEL: usize = 40_000;
/// The cost of each domain in each stage.
const DOMAIN: usize = 20;
/// How many of the commonest node filters, and of the first topology keys, are free.
const FREE_FILTERS: usize = 64;
const FREE_KEYS: usize = 8;
/// So many domains or choices count as none.
const FEW: usize = 16;

/// Limits for one pod. A pass may try each of its node selector terms at each level of its
/// [`Relaxation`]: those are its choices.
const MAX_CHOICES: usize = 512;
const MAX_TERMS: usize = 512;

/// The running pods that removal trials can move change this often, in seconds. A move's second
/// check should find the same ones as its search.
const TURN: i64 = 600;

/// What makes a shape's node filters.
type Filter<'a> = (&'a [Requirements], &'a [Requirements], &'a [Toleration]);

fn filter_of(shape: &PodShape) -> Filter<'_> {
    let preferred = &shape.preferred_node_terms;
    (&shape.node_terms, preferred, &shape.tolerations)
}

/// The pods that a planner may have to place.
pub struct PodsToPlan<'p, 'a> {
    pub pods: &'p [&'a Arc<Pod>],
    /// How many of them, from the start, wait now.
    pub waiting: usize,
    /// How many sizes the catalogue has.
    pub sizes: usize,
    pub options: &'p Options,
    pub now: Timestamp,
}

/// The inputs of [`admit`].
pub struct Demand<'d, 'a> {
    pub to_plan: &'d PodsToPlan<'d, 'a>,
    pub class_of_pod: &'d [Class],
    /// The classes of the pods on hosts.
    pub running: &'d [Class],
    pub hosts: &'d Hosts<'a>,
    pub snapshot: &'a Snapshot,
}

/// What a pass does with a class.
#[derive(Clone)]
pub enum Verdict<'a> {
    Planned(Rc<Relaxation<'a>>),
    Deferred,
    /// No pass could plan for it.
    Refused(String),
}

/// The verdict on each class of the pods to plan, and the counters that each class is in.
pub fn admit<'a>(
    demand: &Demand<'_, 'a>,
    counters: &mut Counters<'a>,
) -> (Vec<Verdict<'a>>, Vec<Rc<[Counter]>>) {
    let mut pods = vec![0; counters.classes.len()];
    demand.class_of_pod.iter().for_each(|it| pods[*it] += 1);
    let asking = pods.iter().positions(|pods| *pods > 0).collect_vec();
    let filters = (asking.iter()).map(|it| (filter_of(counters.classes[*it].shape), pods[*it]));
    let filters = filters.into_grouping_map().sum().into_iter();
    let commonest = filters.k_largest_by_key(FREE_FILTERS, |(filter, pods)| {
        (*pods, FnvBuildHasher::default().hash_one(filter))
    });
    let pools = demand.snapshot.pools.iter();
    let required = pools.flat_map(|pool| &pool.spec.template.spec.requirements);
    let mut budget = Budget {
        demand,
        verdicts: vec![Verdict::Deferred; pods.len()],
        counters,
        host_values: LazyCell::new(Box::new(|| host_values(demand.hosts))),
        open_labels: (required.map(|it| labels::canonical(&it.key)))
            .filter(|key| !labels::WELL_KNOWN.contains(key))
            .collect(),
        common_filters: commonest.map(|(filter, _)| filter).collect(),
        filters: FnvHashSet::default(),
        keys: FnvHashSet::default(),
        shapes: FnvHashMap::default(),
        inverse_counters: FnvHashMap::default(),
    };
    budget.enforce_anti_affinities();
    let mut costly = asking;
    costly.retain(|class| budget.admit(*class, false).is_none());
    let (mut spent, most) = (0, demand.to_plan.options.budget.unwrap_or(BUDGET));
    for class in turns(demand, &costly) {
        spent += (budget.admit(class, spent < most)).unwrap_or(0);
    }
    let of_class = (0..pods.len()).map(|class| {
        let shape: *const PodShape = budget.counters.classes[class].shape;
        let inverse = budget.inverse_counters.get(&shape);
        budget.counters.take(class, inverse.map_or(&[], |it| it))
    });
    let (of_class, mut verdicts) = (of_class.collect_vec(), budget.verdicts);
    let mut spent = 0;
    for class in turns(demand, &entangled(&verdicts, &of_class)) {
        if spent >= most {
            verdicts[class] = Verdict::Deferred;
        }
        spent += of_class[class].len() * PACKED_MEMBER;
    }
    (verdicts, of_class)
}

/// The planned classes that are in many counters, and whose own rules count many classes. However
/// cheaply they were matched, each must be checked against all those counters on every node tried.
fn entangled(verdicts: &[Verdict], of_class: &[Rc<[Counter]>]) -> Vec<Class> {
    let classes_in = LazyCell::new(|| of_class.iter().flat_map(|it| it.iter()).counts());
    let is_entangled = |(verdict, counters): (&Verdict, &Rc<[Counter]>)| match verdict {
        Verdict::Planned(own) if counters.len() > MANY => {
            let mut counted = own.rules.iter().flat_map(|rule| rule.counters());
            counted.any(|it| classes_in.get(&it).is_some_and(|classes| *classes > MANY))
        }
        _ => false,
    };
    verdicts
        .iter()
        .zip(of_class)
        .positions(is_entangled)
        .collect()
}

/// The order in which costly classes draw on the budget. Pods that have no place come first: their
/// namespaces take turns, and each puts forward the class that has been deferred the longest. Then
/// come the pods that have a host already, and last those that run, node by node.
fn turns(demand: &Demand, costly: &[Class]) -> Vec<Class> {
    if costly.is_empty() {
        return Vec::new();
    }
    let (nominations, turn) = (
        &demand.to_plan.options.nominations,
        demand.to_plan.now.as_second() / TURN,
    );
    let pods = demand
        .to_plan
        .pods
        .iter()
        .zip(demand.class_of_pod)
        .enumerate();
    let pods = pods.filter(|(_, (_, class))| costly.binary_search(class).is_ok());
    let ranked = pods.map(|(at, (pod, class))| {
        let tier = match nominations.of(&pod.uid) {
            _ if at >= demand.to_plan.waiting => 2,
            Some(nomination) if !nomination.late => 1,
            _ => 0,
        };
        let node = pod.node_name.as_ref().filter(|_| tier == 2);
        let lot = node.map(|node| FnvBuildHasher::default().hash_one((turn, node, turn)));
        let deferrals = Reverse(nominations.deferrals(&pod.uid));
        let rank = (tier, deferrals, lot, pod.created, &pod.uid);
        (*class, (rank, pod.namespace(), *class))
    });
    let mut earlier = FnvHashMap::default();
    (ranked.into_grouping_map().min().into_values().sorted())
        .map(|((tier, ..), namespace, class)| {
            let before: &mut usize = earlier.entry(namespace).or_default();
            *before += 1;
            (tier, if tier == 0 { *before } else { 0 }, class)
        })
        .sorted_by_key(|(tier, before, _)| (*tier, *before))
        .map(|(.., class)| class)
        .collect()
}

/// How many values each label has on the hosts.
type HostValues<'d> = FnvHashMap<&'d str, usize>;

fn host_values<'d>(hosts: &'d Hosts) -> HostValues<'d> {
    let labels = hosts.all.iter().flat_map(|host| host.labels.iter());
    let mut values = HostValues::default();
    for (key, _) in labels.collect::<FnvHashSet<_>>() {
        *values.entry(key).or_default() += 1;
    }
    values
}

struct Budget<'b, 'd, 'a> {
    demand: &'b Demand<'d, 'a>,
    counters: &'b mut Counters<'a>,
    verdicts: Vec<Verdict<'a>>,
    host_values: LazyCell<HostValues<'d>, Box<dyn FnOnce() -> HostValues<'d> + 'b>>,
    open_labels: FnvHashSet<&'a str>,
    common_filters: FnvHashSet<Filter<'a>>,
    /// The node filters and topology keys that have been paid for.
    filters: FnvHashSet<Filter<'a>>,
    keys: FnvHashSet<&'a str>,
    /// Each shape's rules, and whether they have been paid for.
    shapes: FnvHashMap<*const PodShape, (Rc<Relaxation<'a>>, bool)>,
    inverse_counters: FnvHashMap<*const PodShape, Vec<Counter>>,
}

impl<'a> Budget<'_, '_, 'a> {
    /// The anti-affinities of the pods that have a place bind others even if those pods are not
    /// planned for.
    fn enforce_anti_affinities(&mut self) {
        let (demand, nominations) = (self.demand, &self.demand.to_plan.options.nominations);
        let pods = demand.to_plan.pods.iter().zip(demand.class_of_pod);
        let nominated = pods.filter(|(pod, _)| {
            !pod.shape.anti_affinity.is_empty() && nominations.place_of(&pod.uid).is_some()
        });
        for class in nominated.map(|(_, class)| class).chain(demand.running) {
            let shape = self.counters.classes[*class].shape;
            if shape.anti_affinity.is_empty() {
                continue;
            }
            self.inverse_counters.entry(shape).or_insert_with(|| {
                let is_known = |key: &str| {
                    key == HOSTNAME || key == ZONE || self.host_values.contains_key(key)
                };
                let own = self.counters.inverse_counters(shape, is_known);
                own.iter().for_each(|it| self.counters.enforce(*it));
                own
            });
        }
    }

    /// Gives a class its verdict, and returns the cost. Without `may_spend`, a costly class stays
    /// deferred.
    fn admit(&mut self, class: Class, may_spend: bool) -> Option<usize> {
        let shape = self.counters.classes[class].shape;
        let (rules, is_paid) = match self.rules_of(shape) {
            Ok(known) => known,
            Err(why) => {
                self.verdicts[class] = Verdict::Refused(why);
                return Some(0);
            }
        };
        let unpaid = if is_paid { &[][..] } else { &rules.rules };
        let mut cost = if is_paid {
            0
        } else {
            self.cost_of_nodes(shape, &rules)
        };
        let is_cheap = cost == 0
            && self.counters.is_cheap_to_match(class)
            && (unpaid.iter().flat_map(|rule| rule.counters()))
                .all(|it| self.counters.is_cheap_to_fill(it));
        if !is_cheap && !may_spend {
            return None;
        }
        self.verdicts[class] = Verdict::Planned(Rc::clone(&rules));
        let mut tested = |class: Class, pods: usize| {
            let is_planned = pods > 0 && matches!(self.verdicts[class], Verdict::Planned(_));
            cost += 1 + pods * MEMBER + usize::from(is_planned) * PLANNED_CLASS;
        };
        self.counters.match_repelled(class, &mut tested);
        for rule in unpaid {
            self.keys.insert(rule.key);
            for counter in rule.counters() {
                self.counters.count_over(counter, rule.key);
                self.counters.fill(counter, &mut tested);
            }
        }
        if !is_paid {
            self.filters.insert(filter_of(shape));
            self.shapes.insert(shape, (Rc::clone(&rules), true));
            let inverse = self.counters.inverse_counters(shape, |_| true);
            self.inverse_counters.insert(shape, inverse);
        }
        Some(if is_cheap { 0 } else { cost })
    }

    fn rules_of(&mut self, shape: &'a PodShape) -> Result<(Rc<Relaxation<'a>>, bool), String> {
        if shape.claims_devices {
            return Err("it has dynamic resource claims, and Azure does not say which devices a new node would have".to_owned());
        }
        if shape.affinity.len() + shape.anti_affinity.len() + shape.spreads.len() > MAX_TERMS {
            return Err(format!(
                "its pod affinity, anti-affinity and spread terms exceed the limit of {MAX_TERMS}"
            ));
        }
        let known = self.shapes.entry(shape).or_insert_with(|| {
            let rules =
                Relaxation::new(shape, &self.demand.to_plan.options.settings, self.counters);
            (Rc::new(rules), false)
        });
        if (known.0.last_level + 1).saturating_mul(shape.node_terms.len()) > MAX_CHOICES {
            return Err(format!(
                "its node selector terms, times one more than its preferences, exceed the limit of {MAX_CHOICES}"
            ));
        }
        Ok(known.clone())
    }

    /// The cost of finding the nodes and domains for a shape's stages, as far as it is not free.
    fn cost_of_nodes(&self, shape: &'a PodShape, rules: &Relaxation<'a>) -> usize {
        let (filter, every_node) = (filter_of(shape), self.demand.hosts.all.len() + OFFERS);
        let choices = (rules.last_level + 1) * shape.node_terms.len();
        let filters = (rules.node_preferences.len() + 1) * shape.node_terms.len();
        let mut cost = if choices > FEW {
            choices * FEW * DOMAIN
        } else {
            0
        };
        if !self.filters.contains(&filter)
            && (filters > FEW || !self.common_filters.contains(&filter))
        {
            let mut asked = filter.0.iter().chain(filter.1).flat_map(Requirements::iter);
            let is_open = asked.any(|it| self.open_labels.contains(&*it.key));
            cost += filters * (every_node + usize::from(is_open) * OPEN_LABEL);
        }
        let keys = rules.rules.iter().map(|rule| rule.key);
        for key in keys.filter(|key| *key != HOSTNAME && *key != ZONE) {
            if self.keys.len() >= FREE_KEYS && !self.keys.contains(key) {
                cost += FEW * every_node;
            }
            let domains = match labels::is_size_key(key) {
                true => self.demand.to_plan.sizes,
                false => self.host_values.get(key).copied().unwrap_or(0),
            };
            cost += choices * DOMAIN * domains.saturating_sub(FEW);
        }
        cost
    }
}

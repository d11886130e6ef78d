//! Packs by price, choosing sizes and their pods together.
//!
//! Each round takes the hardest pod left, and fills a node of each promising size around it. It
//! buys the node whose pods have the most value, at the [`UnitPrices`], for its price, and repeats
//! that node while enough of the same pods are left.

use std::cmp::Reverse;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::buckets::PodSizeBuckets;
use super::packer::Packer;
use super::packing::{Bin, Item};
use super::unit_prices::UnitPrices;
use crate::scheduling::math::ResourceVector;
use crate::scheduling::offerings::{OfferingSet, PRICE_TOLERANCE};

/// The most sizes that a survey tries. A survey is a round that has no shortlist to go by.
const SURVEYED: usize = 48;
/// How many of a survey's best sizes the following rounds try.
const SHORTLISTED: usize = 4;
/// Once a price group's pods have fallen to this share, its unit prices and shortlists are worked
/// out again.
const REPRICE_AT: f64 = 0.7;

/// The biases to try in [`PodSizeBuckets::fill`], which says what they mean. None is best for every
/// input, and small inputs gain the most from another try.
pub fn biases(items: &[Item]) -> &'static [f64] {
    match items.len() {
        1 => &[0.5],
        2..=40 => &[0.5, 1.0, 0.0],
        _ => &[0.5, 1.0],
    }
}

/// The pods that choose among the same sizes at the same prices.
struct PriceGroup {
    offerings: OfferingSet,
    demand: ResourceVector,
    pods: u32,
    unit_prices: UnitPrices,
    /// The value of `pods` when `unit_prices` was last worked out.
    priced_at: u32,
}

/// The sizes that did best in the last survey of a set of offers.
struct Shortlist {
    offers: Vec<usize>,
    priced_at: u32,
}

/// The state of packing one pool by price.
struct PricedPacking {
    buckets: PodSizeBuckets,
    price_groups: FnvHashMap<usize, PriceGroup>,
    /// By set of offers, and by whether the first pod limits how many of its kind share a node.
    shortlists: FnvHashMap<(OfferingSet, bool), Shortlist>,
    /// Per item, the least value of one pod. If a node takes only a few such pods, each is worth
    /// its share of the cheapest node.
    min_pod_value: Vec<f64>,
    bias: f64,
}

impl Packer<'_, '_> {
    pub(super) fn by_price(&mut self, bias: f64) {
        for &pool in self.pools {
            self.fill_pool(pool, bias);
        }
    }

    pub(super) fn fill_pool(&mut self, pool: OfferingSet, bias: f64) {
        let items = self.items;
        let mut alone = FnvHashMap::default();
        let mut min_pod_value = vec![0.0; items.len()];
        let mut price_groups = FnvHashMap::default();
        let mut queue = Vec::new();
        for at in (0..items.len())
            .filter(|at| self.is_packable(*at))
            .collect_vec()
        {
            let (item, pods) = (&items[at], self.out.left[at]);
            let offerings = self.sets.intersect(pool, item.offerings);
            let Some(offer) = *alone
                .entry((offerings, item.need))
                .or_insert_with(|| self.cheapest(offerings, &item.need))
            else {
                continue;
            };
            let cap = item.rules.own_cap();
            min_pod_value[at] = cap.map_or(0.0, |cap| self.cost(offer) / f64::from(cap.max(1)));
            let empty = PriceGroup {
                offerings,
                demand: ResourceVector::default(),
                pods: 0,
                unit_prices: UnitPrices::default(),
                priced_at: u32::MAX,
            };
            let group = price_groups
                .entry(self.sets.price_group(offerings))
                .or_insert(empty);
            group.demand = group.demand.plus(&item.need, pods);
            group.pods += pods;
            let difficulty = (cap.is_some(), item.rules.separates(), offer, item.need);
            queue.push((at, offerings, difficulty));
        }
        // Hardest first: pods that need many nodes, then those whose cheapest node is dearest.
        let queue = queue
            .into_iter()
            .sorted_by_key(|(.., difficulty)| Reverse(*difficulty))
            .map(|(at, offerings, _)| (at, offerings))
            .collect_vec();
        let mut state = PricedPacking {
            buckets: PodSizeBuckets::new(items, &queue),
            price_groups,
            shortlists: FnvHashMap::default(),
            min_pod_value,
            bias,
        };
        for group in state.price_groups.values_mut() {
            self.reprice(group);
        }
        for (seed, _) in queue {
            while self.out.left[seed] > 0 {
                let Some(bin) = self.best_bin(&mut state, seed) else {
                    let is_affordable = |it| self.sets.offers.affordable(it, &self.out.balance);
                    if !self.sets.bits(pool).iter().any(is_affordable) {
                        return;
                    }
                    self.remove_demand(&mut state, seed, self.out.left[seed]);
                    state.buckets.remove(seed);
                    break;
                };
                let mut copies = 0;
                while bin
                    .contents
                    .iter()
                    .all(|(item, pods)| self.out.left[*item] >= *pods)
                    && self.sets.offers.affordable(bin.offer, &self.out.balance)
                {
                    self.buy(bin.clone());
                    copies += 1;
                }
                for &(item, pods) in &bin.contents {
                    self.remove_demand(&mut state, item, pods * copies);
                    if self.out.left[item] == 0 {
                        state.buckets.remove(item);
                    }
                }
            }
        }
    }

    /// Subtracts pods from the demand of their price group.
    fn remove_demand(&self, state: &mut PricedPacking, item: usize, pods: u32) {
        let number = self.sets.price_group(state.buckets.offerings_of[item]);
        if let Some(group) = state.price_groups.get_mut(&number) {
            let packed = ResourceVector::default().plus(&self.items[item].need, pods);
            group.demand = group.demand.minus(&packed);
            group.pods -= pods;
            self.reprice(group);
        }
    }

    fn reprice(&self, group: &mut PriceGroup) {
        if group.pods > 0 && f64::from(group.pods) <= REPRICE_AT * f64::from(group.priced_at) {
            let frontier = self
                .sets
                .affordable_frontier(group.offerings, &self.out.balance);
            let sizes = frontier
                .iter()
                .map(|offer| (self.available(*offer), self.cost(*offer)));
            group.unit_prices = UnitPrices::new(&group.demand, sizes);
            group.priced_at = group.pods;
        }
    }

    /// The affordable node with a pod of `seed` on it that holds the most value for its price.
    fn best_bin(&mut self, state: &mut PricedPacking, seed: usize) -> Option<Bin> {
        let (item, offerings) = (&self.items[seed], state.buckets.offerings_of[seed]);
        let smallest = self.cheapest(offerings, &item.need)?;
        let group = state.price_groups.get(&self.sets.price_group(offerings))?;
        let key = (offerings, item.rules.own_cap().is_some());
        let priced_at = group.priced_at;
        let demand = group.demand;
        let offers = &self.sets.offers;
        let usable = |offer: &usize| {
            offers.holds(*offer, &item.need) && offers.affordable(*offer, &self.out.balance)
        };
        let known = state
            .shortlists
            .get(&key)
            .filter(|list| list.priced_at == priced_at && list.offers.first().is_some_and(usable));
        let surveying = known.is_none();
        let candidates = match known {
            Some(list) => list
                .offers
                .iter()
                .copied()
                .filter(usable)
                .chain([smallest])
                .sorted()
                .dedup()
                .collect(),
            None => self.survey_sizes(offerings, &item.need, group),
        };
        let mut tried = Vec::new();
        for offer in candidates {
            let mut bin = state.buckets.fill(self, offer, seed, &demand, state.bias);
            if bin.contents.is_empty() {
                continue;
            }
            bin.offer = self.cheapest(bin.offerings, &bin.used).unwrap_or(offer);
            let value = |(item, pods): &(usize, u32)| {
                let number = self.sets.price_group(state.buckets.offerings_of[*item]);
                let group = state.price_groups.get(&number);
                let each = group.map_or(0.0, |it| it.unit_prices.of(&self.items[*item].need));
                each.max(state.min_pod_value[*item]) * f64::from(*pods)
            };
            // The score is rounded so that near ties go to the dearer node, which makes for fewer
            // nodes.
            let total: f64 = bin.contents.iter().map(value).sum();
            let score = total / self.cost(bin.offer).max(PRICE_TOLERANCE);
            tried.push(((score / PRICE_TOLERANCE).round(), bin));
        }
        tried.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.offer.cmp(&a.1.offer)));
        if surveying {
            let offers = tried
                .iter()
                .map(|(_, bin)| bin.offer)
                .filter(|offer| self.sets.contains(offerings, *offer))
                .unique()
                .take(SHORTLISTED)
                .collect();
            state
                .shortlists
                .insert(key, Shortlist { offers, priced_at });
        }
        tried.into_iter().next().map(|(_, bin)| bin)
    }

    /// The sizes to try for a pod: all of them if they are few. Otherwise those that could hold the
    /// most value for their price, and a sample of the rest that thins out as they get dearer.
    fn survey_sizes(
        &self,
        offerings: OfferingSet,
        need: &ResourceVector,
        group: &PriceGroup,
    ) -> Vec<usize> {
        let mut frontier = self.sets.affordable_frontier(offerings, &self.out.balance);
        frontier.retain(|offer| self.available(*offer).holds(need));
        if frontier.len() <= SURVEYED {
            return frontier;
        }
        let best_case = |offer: usize| {
            let useful = self.available(offer).each_min(&group.demand);
            group.unit_prices.of(&useful) / self.cost(offer)
        };
        let best = frontier
            .iter()
            .map(|offer| (best_case(*offer), *offer))
            .k_largest_by(SURVEYED / 3, |a, b| a.0.total_cmp(&b.0));
        let sample = std::iter::successors(Some(0), |at| Some(at + 1 + at / 6))
            .map_while(|at| frontier.get(at).copied());
        best.map(|(_, offer)| offer)
            .chain(sample)
            .sorted()
            .dedup()
            .collect()
    }
}

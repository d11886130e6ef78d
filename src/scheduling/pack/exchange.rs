//! Improves a packing by moving single pods between its bins, and swapping them.
//!
//! Pods that keep others off their node leave many bins partly filled, which packing by price cannot
//! foresee. An exchange is kept if it lowers the price, or at the same price gathers the free room in
//! fewer bins, so that a later one can shrink those.

use itertools::Itertools;

use super::packer::Packer;
use super::packing::Bin;
use super::unit_prices::UnitPrices;
use crate::scheduling::math::ResourceVector;
use crate::scheduling::offerings::{OfferingSet, PRICE_TOLERANCE};

/// The least and the most exchanges that are tried for each pod. Small plans have the most to gain, so
/// within these bounds the tries are `EFFORT` divided by the pods.
const TRIES_PER_POD: (usize, usize) = (4, 400);
const EFFORT: usize = 100_000_000;
/// A try takes longer the more counters and caps its pods have. Above this mean there are fewer tries.
const RULES_PER_POD: usize = 8;
/// The search ends when this many tries for each pod have saved nothing.
const PATIENCE_PER_POD: usize = 100;

/// A fixed sequence that looks random, so that equal inputs give equal plans.
struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self
            .0
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        (((self.0 >> 32) * bound as u64) >> 32) as usize
    }

    /// The least of several throws.
    fn low(&mut self, throws: usize, bound: usize) -> usize {
        (0..throws).map(|_| self.below(bound)).min().unwrap_or(0)
    }
}

/// One bin's side of an exchange: the items of which it loses and gains a pod.
#[derive(Clone, Copy)]
struct Side {
    bin: usize,
    loses: Option<usize>,
    gains: Option<usize>,
}

impl Packer<'_, '_> {
    /// With `keeps_prepaid`, the bins that a commitment could pay for stay as they are.
    pub(super) fn exchange_pods(&mut self, keeps_prepaid: bool) {
        let items = self.items;
        let is_free = |bin: &Bin| {
            let mut rules = bin.contents.iter().map(|(item, _)| &items[*item].rules);
            rules.all(|it| it.affinities.is_empty())
                && !(keeps_prepaid && self.sets.offers.coverable(bin.offer).commitments != 0)
        };
        let mut bins = self.out.bins.iter().positions(is_free).collect_vec();
        if bins.len() < 2 || items.len() < 2 || !items.iter().any(|item| item.rules.separates()) {
            return;
        }
        let all = &self.out.bins;
        let demand = all
            .iter()
            .fold(ResourceVector::default(), |sum, bin| sum.plus(&bin.used, 1));
        let offers = all.iter().map(|bin| bin.offer).unique();
        let prices = UnitPrices::new(
            &demand,
            offers.map(|it| (self.available(it), self.price(it))),
        );
        let pods: usize = items.iter().map(|item| item.count as usize).sum();
        let (mut dice, mut last_saving) = (Dice(0), 0);
        let tries = (EFFORT / pods).clamp(pods * TRIES_PER_POD.0, pods * TRIES_PER_POD.1);
        let rules = items
            .iter()
            .map(|it| (it.rules.counts.len() + it.rules.caps.len()) * it.count as usize);
        for turn in 0..tries / (rules.sum::<usize>() / (pods * RULES_PER_POD)).max(1) {
            if turn - last_saving > pods * PATIENCE_PER_POD {
                break;
            }
            // The bins that waste the most are drawn the most.
            if turn % (8 * bins.len()) == 0 {
                bins.sort_by_cached_key(|at| {
                    let bin = &self.out.bins[*at];
                    ((prices.of(&bin.used) - self.price(bin.offer)) / PRICE_TOLERANCE) as i64
                });
            }
            let other = if turn % 2 == 0 { 16 } else { 1 };
            let [a, b] = [8, other].map(|throws| bins[dice.low(throws, bins.len())]);
            let [given, taken] = [a, b].map(|bin| {
                let contents = &self.out.bins[bin].contents;
                contents
                    .get(dice.below(contents.len()))
                    .map(|(item, _)| *item)
            });
            if a == b || given.is_none() || taken.is_none() || given == taken {
                continue;
            }
            let (given, taken) = match dice.below(4) {
                0 => (given, None),
                1 => (None, taken),
                _ => (given, taken),
            };
            let side = |bin, loses, gains| Side { bin, loses, gains };
            // Now and then any exchange at the same price will do, to get out of a rut.
            let prices = Some(&prices).filter(|_| dice.below(4) > 0);
            let saving = self.try_exchange([side(a, given, taken), side(b, taken, given)], prices);
            if saving > Some(PRICE_TOLERANCE) {
                last_saving = turn;
            }
        }
        self.out.bins.retain(|bin| !bin.contents.is_empty());
    }

    /// Returns the saving, if it made the exchange. Free room is valued at `prices`.
    fn try_exchange(&mut self, sides: [Side; 2], prices: Option<&UnitPrices>) -> Option<f64> {
        let offers = std::rc::Rc::clone(&self.sets.offers);
        let old = sides.map(|side| self.out.bins[side.bin].offer);
        let pool = Some(offers.all[old[0]].pool).filter(|it| *it == offers.all[old[1]].pool)?;
        let mut new = [None; 2];
        let (mut saving, mut gathered) = (0.0, 0.0);
        for (at, side) in sides.into_iter().enumerate() {
            let (offerings, used) = self.after(side)?;
            if used != ResourceVector::default() {
                new[at] = Some(self.cheapest(offerings, &used)?);
            }
            let (before, after) = (
                self.price(old[at]),
                new[at].map_or(0.0, |it| self.price(it)),
            );
            let free = |price: f64, used| prices.map_or(0.0, |it| price - it.of(used));
            saving += before - after;
            gathered +=
                free(after, &used).powi(2) - free(before, &self.out.bins[side.bin].used).powi(2);
        }
        if saving < -PRICE_TOLERANCE || (saving <= PRICE_TOLERANCE && gathered < 0.0) {
            return None;
        }
        let mut balance = self.out.balance.clone();
        old.iter()
            .for_each(|it| balance.refund(offers.charges(*it)));
        for offer in new.into_iter().flatten() {
            offers
                .affordable(offer, &balance)
                .then(|| balance.pay(offers.charges(offer)))?;
        }
        let changed = [
            self.rebuilt(sides[0], pool, new[0])?,
            self.rebuilt(sides[1], pool, new[1])?,
        ];
        for (side, bin) in sides.into_iter().zip(changed) {
            self.out.bins[side.bin] = bin;
        }
        self.out.balance = balance;
        Some(saving)
    }

    /// The offers and the usage that a bin would have. `None` if it cannot take the pod.
    fn after(&mut self, side: Side) -> Option<(OfferingSet, ResourceVector)> {
        let bin = &self.out.bins[side.bin];
        let used = side
            .loses
            .map_or(bin.used, |item| bin.used.minus(&self.items[item].need));
        let Some(item) = side.gains.map(|item| &self.items[item]) else {
            return Some((bin.offerings, used));
        };
        let offerings = self.sets.intersect(bin.offerings, item.offerings);
        (offerings != OfferingSet::EMPTY).then(|| (offerings, used.plus(&item.need, 1)))
    }

    /// The bin after the exchange, on `offer` unless it is empty. `None` if it would break a rule.
    fn rebuilt(&mut self, side: Side, pool: usize, offer: Option<usize>) -> Option<Bin> {
        let old = &self.out.bins[side.bin];
        let mut bin = Bin::new(self.pools[pool], offer.unwrap_or(old.offer));
        let mut loses = side.loses;
        for (item, pods) in old
            .contents
            .iter()
            .copied()
            .chain(side.gains.map(|item| (item, 1)))
        {
            let pods = pods - u32::from(loses.take_if(|lost| *lost == item).is_some());
            if pods > 0 {
                bin.offerings = self
                    .sets
                    .intersect(bin.offerings, self.items[item].offerings);
                bin.add(item, &self.items[item], pods);
            }
        }
        let (offers, bits) = (&self.sets.offers, self.sets.bits(bin.offerings));
        let is_sound = bin.pod_counts.is_within_caps()
            && offers.holds(bin.offer, &bin.used)
            && offers.meets_min_values(pool, bits, &bin.used);
        (bin.contents.is_empty() == offer.is_none() && is_sound).then_some(bin)
    }
}

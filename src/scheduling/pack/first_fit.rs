//! Packs by first-fit-decreasing: a node takes pods for as long as any size could hold them all.

use std::cmp::Reverse;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::packer::Packer;
use super::packing::Bin;
use crate::scheduling::math::ResourceVector;
use crate::scheduling::offerings::OfferingSet;

/// First fit may look at bins this many times, and this many more for each pod. After that an item
/// tries only the newest bins, and those of the pods that it spares.
const LOOKS: usize = 200_000;
const LOOKS_PER_POD: usize = 64;
const NEWEST: usize = 16;

impl Packer<'_, '_> {
    pub(super) fn first_fit(&mut self) {
        let items = self.items;
        let order = (0..items.len())
            .filter(|item| self.is_packable(*item))
            .sorted_by_key(|item| Reverse(items[*item].need))
            .collect_vec();
        let least = ResourceVector::least(order.iter().map(|item| items[*item].need));
        // Bins only fill up. So one that is full, or has rejected some rules or set of offers, is
        // not tried again for them.
        let mut first_open = FnvHashMap::default();
        let mut live = (0..self.out.bins.len()).collect_vec();
        let allowed = LOOKS + LOOKS_PER_POD * self.out.pods_left() as usize;
        let (mut looks, mut by_spared) = (0, FnvHashMap::<_, Vec<usize>>::default());
        for (need, same_need) in &order.iter().chunk_by(|item| items[**item].need) {
            let holds = |packer: &Self, bin: usize, need: &ResourceVector| {
                let bin = &packer.out.bins[bin];
                packer.sets.max_pods(bin.offerings, &bin.used, need) > 0
            };
            looks += live.len();
            live.retain(|bin| holds(self, *bin, &least));
            let mut candidates = live
                .iter()
                .copied()
                .filter(|bin| holds(self, *bin, &need))
                .collect_vec();
            let mut full = 0;
            for &at in same_need {
                let item = &items[at];
                let spared = item.rules.exclusions.first().map(|it| &it.spared);
                let mut own = spared.map(|it| by_spared.entry(it).or_default());
                if looks > allowed {
                    live.drain(..live.len().saturating_sub(NEWEST));
                    candidates.drain(..candidates.len().saturating_sub(NEWEST));
                    full = 0;
                    for &bin in own.iter().flat_map(|it| it.iter().rev()).take(NEWEST) {
                        self.grow(bin, at, self.out.left[at]);
                    }
                }
                let open = first_open
                    .entry((std::rc::Rc::as_ptr(&item.rules), item.offerings))
                    .or_insert(0);
                full += candidates[full..]
                    .iter()
                    .take_while(|bin| !holds(self, **bin, &need))
                    .count();
                let mut next = live.partition_point(|bin| bin < open);
                while let Some(&bin) = live.get(next).filter(|bin| self.rejects(**bin, at)) {
                    (*open, next) = (bin + 1, next + 1);
                    looks += 1;
                }
                for &bin in &candidates[candidates.partition_point(|bin| bin < open).max(full)..] {
                    looks += 1;
                    self.grow(bin, at, self.out.left[at]);
                    if self.out.left[at] == 0 {
                        break;
                    }
                }
                while self.out.left[at] > 0 && self.open(at, self.out.left[at]) {
                    own.iter_mut()
                        .for_each(|it| it.push(self.out.bins.len() - 1));
                    live.push(self.out.bins.len() - 1);
                    candidates.push(self.out.bins.len() - 1);
                }
            }
        }
    }

    /// Whether the item's rules or offers exclude the bin, whatever its size.
    fn rejects(&mut self, bin: usize, item: usize) -> bool {
        let (bin, item) = (&self.out.bins[bin], &self.items[item]);
        bin.pod_counts.admits(&item.rules) == 0
            || self.sets.intersect(bin.offerings, item.offerings) == OfferingSet::EMPTY
    }

    /// Adds up to `most` pods of an item to a bin, moving it to a larger size if need be.
    fn grow(&mut self, at: usize, item: usize, most: u32) -> bool {
        let (bin, pod) = (&self.out.bins[at], &self.items[item]);
        let most = most.min(bin.pod_counts.admits(&pod.rules));
        if most == 0 {
            return false;
        }
        let (offerings, current) = (self.sets.intersect(bin.offerings, pod.offerings), bin.offer);
        let (used, need) = bin.usage_for(pod);
        let most = self.cap_for_min_values(
            offerings,
            current,
            &used,
            &need,
            most.min(self.sets.max_pods(offerings, &used, &need)),
        );
        if most == 0 {
            return false;
        }
        let suffices = self.sets.contains(offerings, current)
            && self.sets.offers.holds(current, &used.plus(&need, most));
        self.out.balance.refund(self.sets.offers.charges(current));
        let found = if suffices {
            Some((current, most))
        } else {
            self.largest_step(offerings, &used, &need, most)
        };
        let charged = found.map_or(current, |(offer, _)| offer);
        self.out.balance.pay(self.sets.offers.charges(charged));
        let Some((offer, pods)) = found else {
            return false;
        };
        let bin = &mut self.out.bins[at];
        (bin.offerings, bin.offer) = (offerings, offer);
        bin.add(item, pod, pods);
        self.out.left[item] -= pods;
        true
    }

    /// Opens a bin with up to `most` pods of an item, in the first pool that can.
    fn open(&mut self, item: usize, most: u32) -> bool {
        let pod = &self.items[item];
        for &pool in self.pools {
            let offerings = self.sets.intersect(pool, pod.offerings);
            let Some(smallest) = self.cheapest(offerings, &pod.need) else {
                continue;
            };
            let mut bin = Bin::new(offerings, smallest);
            let (used, need) = bin.usage_for(pod);
            let most = most
                .min(bin.pod_counts.admits(&pod.rules))
                .min(self.sets.max_pods(offerings, &used, &need));
            let most = self.cap_for_min_values(offerings, smallest, &used, &need, most);
            if let Some((offer, pods)) = self.largest_step(offerings, &used, &need, most) {
                bin.offer = offer;
                bin.add(item, pod, pods);
                self.buy(bin);
                return true;
            }
        }
        false
    }

    /// The affordable offer that holds the most pods, up to `most`, on top of `used`, and that
    /// number of pods.
    fn largest_step(
        &self,
        offerings: OfferingSet,
        used: &ResourceVector,
        need: &ResourceVector,
        most: u32,
    ) -> Option<(usize, u32)> {
        let step = |pods| {
            Some((self.cheapest(offerings, &used.plus(need, pods))?, pods)).filter(|_| pods > 0)
        };
        step(most).or_else(|| {
            let (mut best, mut high) = (step(most.min(1))?, most);
            while high - best.1 > 1 {
                let middle = best.1 + (high - best.1) / 2;
                match step(middle) {
                    Some(larger) => best = larger,
                    None => high = middle,
                }
            }
            Some(best)
        })
    }
}

//! Fills one node of a given size from the pods that are left.
//!
//! Pods of about the same size that accept the same offers share a bucket. Each step chooses a
//! bucket rather than a pod, so a fill takes the same time however many pods wait.

use std::array;
use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

use super::packer::Packer;
use super::packing::{Bin, Item};
use crate::scheduling::math::{DIMENSIONS, ResourceVector};
use crate::scheduling::offerings::OfferingSet;

/// The most buckets that one fill looks at.
const MAX_BUCKETS: usize = 96;
/// A bucket is skipped once this many of its items have not fitted.
const MAX_MISSES: u32 = 12;

struct PodSizeBucket {
    /// The least that any of its items needs of each resource.
    least: ResourceVector,
    /// They leave from near the front.
    items: VecDeque<usize>,
}

pub struct PodSizeBuckets {
    buckets: Vec<PodSizeBucket>,
    by_offerings: BTreeMap<OfferingSet, Vec<usize>>,
    /// Per item, its bucket.
    bucket_of: Vec<usize>,
    /// Per item, the offers that it accepts in the current pool.
    pub offerings_of: Vec<OfferingSet>,
    /// Per item, how many of its pods the current fill has taken.
    taken: Vec<u32>,
}

/// How far one fill has come through a bucket.
struct BucketCursor {
    bucket: usize,
    next: usize,
    misses: u32,
    /// The dot product of these with the node's free resources scores the bucket.
    weights: [f32; DIMENSIONS],
}

/// Amounts within a factor of √2 of each other get the same number.
fn size_class(amount: i64) -> u32 {
    u128::from(amount.unsigned_abs())
        .pow(2)
        .checked_ilog2()
        .map_or(0, |log| log + 1)
}

impl PodSizeBuckets {
    /// `queue` lists the items with the offers that they accept, in the order in which they should
    /// be tried.
    pub fn new(items: &[Item], queue: &[(usize, OfferingSet)]) -> Self {
        let mut by_size_class: BTreeMap<_, Vec<usize>> = BTreeMap::new();
        let mut offerings_of = vec![OfferingSet::EMPTY; items.len()];
        for &(item, offerings) in queue {
            by_size_class
                .entry((offerings, Reverse(items[item].need.0.map(size_class))))
                .or_default()
                .push(item);
            offerings_of[item] = offerings;
        }
        let (bucket_of, taken) = (vec![0; items.len()], vec![0; items.len()]);
        let mut all = Self {
            buckets: Vec::new(),
            by_offerings: BTreeMap::new(),
            bucket_of,
            offerings_of,
            taken,
        };
        for ((offerings, _), members) in by_size_class {
            for item in &members {
                all.bucket_of[*item] = all.buckets.len();
            }
            all.by_offerings
                .entry(offerings)
                .or_default()
                .push(all.buckets.len());
            let least = ResourceVector::least(members.iter().map(|item| items[*item].need));
            all.buckets.push(PodSizeBucket {
                least,
                items: members.into(),
            });
        }
        all
    }

    pub fn remove(&mut self, item: usize) {
        let (bucket, offerings) = (self.bucket_of[item], self.offerings_of[item]);
        let members = &mut self.buckets[bucket].items;
        if let Some(at) = members.iter().position(|it| *it == item) {
            members.remove(at);
        }
        if let Some(buckets) = self
            .by_offerings
            .get_mut(&offerings)
            .filter(|_| self.buckets[bucket].items.is_empty())
        {
            buckets.retain(|other| *other != bucket);
            if buckets.is_empty() {
                self.by_offerings.remove(&offerings);
            }
        }
    }

    /// Fills a node of this offer, starting with pods of the item `seed`. `demand` is the total of
    /// all waiting pods: the resources that it would use up first weigh the most. `bias` runs from
    /// 0, for large pods first, to 1, for pods in the same proportions as the free resources first.
    pub(super) fn fill(
        &mut self,
        packer: &mut Packer,
        offer: usize,
        seed: usize,
        demand: &ResourceVector,
        bias: f64,
    ) -> Bin {
        let available = packer.available(offer);
        let mut bin = Bin::new(self.offerings_of[seed], offer);
        if self.take(
            packer,
            &mut bin,
            seed,
            step_size(&available, &packer.items[seed].need),
        ) == 0
        {
            return bin;
        }
        let mut cursors = self.cursors(packer, &bin, demand, bias);
        loop {
            let free = available.minus(&bin.used);
            cursors.retain(|cursor| free.holds(&self.buckets[cursor.bucket].least));
            let free_amounts = free.0.map(|amount| amount as f32);
            let score = |cursor: &BucketCursor| {
                cursor
                    .weights
                    .iter()
                    .zip(&free_amounts)
                    .map(|(weights, free)| weights * free)
                    .sum::<f32>()
            };
            let Some((best, _)) = cursors
                .iter()
                .map(score)
                .enumerate()
                .min_by(|a, b| b.1.total_cmp(&a.1))
            else {
                break;
            };
            let BucketCursor {
                bucket,
                next,
                misses,
                ..
            } = &mut cursors[best];
            let mut wanted = step_size(&free, &self.buckets[*bucket].least);
            while let Some(&item) = self.buckets[*bucket]
                .items
                .get(*next)
                .filter(|_| wanted > 0 && *misses < MAX_MISSES)
            {
                wanted -= self.take(packer, &mut bin, item, wanted);
                if wanted > 0 {
                    *misses += u32::from(self.taken[item] == 0);
                    *next += 1;
                }
            }
            if wanted > 0 {
                cursors.swap_remove(best);
            }
        }
        for (item, _) in &bin.contents {
            self.taken[*item] = 0;
        }
        bin
    }

    /// A cursor for each bucket that could add to the bin. Those with the bin's own set of offers
    /// come first.
    fn cursors(
        &self,
        packer: &Packer,
        bin: &Bin,
        demand: &ResourceVector,
        bias: f64,
    ) -> Vec<BucketCursor> {
        let available = packer.available(bin.offer);
        let free = available.minus(&bin.used);
        let available = available.floats();
        let demand = demand.floats();
        let nodes: [f64; DIMENSIONS] = array::from_fn(|d| {
            if available[d] > 0.0 {
                demand[d] / available[d]
            } else {
                0.0
            }
        });
        let tightest = nodes.into_iter().fold(f64::MIN_POSITIVE, f64::max);
        let scale: [f64; DIMENSIONS] =
            array::from_fn(|d| nodes[d] / tightest / available[d].max(1.0).powi(2));
        let others = self.by_offerings.iter().filter(|(offerings, _)| {
            **offerings != bin.offerings && packer.sets.contains(**offerings, bin.offer)
        });
        (self
            .by_offerings
            .get(&bin.offerings)
            .into_iter()
            .chain(others.map(|(_, buckets)| buckets))
            .flatten())
        .filter(|bucket| free.holds(&self.buckets[**bucket].least))
        .take(MAX_BUCKETS)
        .map(|&bucket| {
            let need = self.buckets[bucket].least.floats();
            let length = (0..DIMENSIONS)
                .map(|d| scale[d] * need[d] * need[d])
                .sum::<f64>()
                .sqrt();
            let discount = (1.0 - bias) / 4.0 + bias * length;
            BucketCursor {
                bucket,
                next: 0,
                misses: 0,
                weights: array::from_fn(|d| (scale[d] * need[d] / discount) as f32),
            }
        })
        .collect()
    }

    /// Adds up to `most` pods of the item `at` to the bin, and returns how many it added.
    fn take(&mut self, packer: &mut Packer, bin: &mut Bin, at: usize, most: u32) -> u32 {
        let item = &packer.items[at];
        let mut pods = most
            .min(packer.out.left[at] - self.taken[at])
            .min(bin.pod_counts.admits(&item.rules));
        if pods == 0 {
            return 0;
        }
        let (used, need) = bin.usage_for(item);
        pods = pods.min(packer.available(bin.offer).copies_after(&used, &need));
        if pods > 0 {
            let offerings = packer.sets.intersect(bin.offerings, self.offerings_of[at]);
            pods = packer.cap_for_min_values(offerings, bin.offer, &used, &need, pods);
            if pods > 0 {
                bin.offerings = offerings;
                bin.add(at, item, pods);
                self.taken[at] += pods;
            }
        }
        pods
    }
}

/// How many pods to add in one step: a third of what would fit, so that later steps can even out
/// the resources.
fn step_size(free: &ResourceVector, need: &ResourceVector) -> u32 {
    (free.copies(need) / 3).max(1)
}

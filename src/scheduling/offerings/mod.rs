//! Offers: every node that could be launched. An offer is an offering (size, zone and capacity
//! type) as one pool would launch it, with all its labels and daemons.
//!
//! Offers are numbered in order of preference: by pool, then by price. The first member of any set
//! of them is therefore the best.

mod balance;
mod build;
mod burstable;
mod explain;
mod min_values;
mod probes;
mod reserved;
mod sets;
mod sources;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use fnv::FnvHashMap;
use itertools::Itertools;

use self::balance::Charge;
pub use self::balance::{QuotaBalance, UNLIMITED, in_millionths};
pub use self::explain::{PoolExplainer, mismatch};
pub use self::sets::{OfferingSet, OfferingSets};
pub use self::sources::{LabelChoice, NodeSource};
use super::math::{BitSet, Dimensions, ResourceVector};
use super::pricing::Coverable;
use crate::api::labels::is_size_key;
use crate::api::record::Cause;
use crate::api::{CapacityType, OfferingKey, Resources, Zone, resources};
use crate::catalog::{Avoidance, InstanceType, Quote};
use crate::model::requirements::{LabelRequirement, Labels, Requirements};

/// Prices closer than this are equal.
pub const PRICE_TOLERANCE: f64 = 1e-9;

pub struct Offer<'a> {
    /// An index of [`Offers::pools`]. The next four fields likewise index `sizes`, `label_sets`,
    /// `overheads` and `charges`.
    pub pool: usize,
    pub size: usize,
    pub label_set: usize,
    pub overhead: usize,
    charges: usize,
    /// What is left for pods after the daemons.
    pub available: ResourceVector,
    /// The price to compare by: its quote's rank.
    pub price: f64,
    /// An index of [`Offers::quotes`].
    quote: usize,
    /// Whether it is burstable, and its pool does not name it.
    needs_naming: bool,
    /// Set while the offering is avoided because of a failure.
    pub avoidance: Option<&'a Avoidance>,
}

/// All of a node's labels that do not follow from its size.
pub struct OfferLabels {
    pub pool: usize,
    pub zone: Zone,
    pub capacity_type: CapacityType,
    /// Which of its pool's [variants](NodeSource::variants) this is. The default is 0.
    variant: usize,
    pub labels: Labels,
}

impl OfferLabels {
    /// The order among equal prices: Spot first, then zonal, then the pool's default labels.
    pub fn rank(&self) -> (CapacityType, bool, usize) {
        (self.capacity_type, self.zone.is_regional(), self.variant)
    }
}

/// The daemons that a new node would run, and what they and its static pods request.
#[derive(Default)]
pub struct DaemonOverhead {
    /// Indexes of the hosts' list of daemons.
    pub daemons: Vec<usize>,
    pub requests: Resources,
}

#[derive(Default)]
pub struct Offers<'a> {
    pub all: Vec<Offer<'a>>,
    pub pools: Vec<NodeSource<'a>>,
    pub sizes: Vec<InstanceType>,
    pub label_sets: Vec<OfferLabels>,
    pub overheads: Vec<DaemonOverhead>,
    charges: Vec<Vec<Charge>>,
    quotes: Vec<(Quote, Coverable)>,
    pub dimensions: Dimensions,
    /// Each commitment's account. It limits nothing until the packer fills that commitment.
    pub commitment_accounts: Vec<usize>,
    /// What limits, quota and ceilings have left before anything is planned.
    pub balance: QuotaBalance,
    /// Per pool, the account of each resource that it limits.
    pub limits: Vec<BTreeMap<&'a str, usize>>,
    /// The number of nodes by pool and zone. Removal trials change it as they remove and launch
    /// nodes.
    pub nodes_per_zone: RefCell<FnvHashMap<(usize, Zone), u32>>,
    /// The cluster's Spot nodes, by size and zone.
    pub spot_nodes: FnvHashMap<(String, Zone), u32>,
    /// The accounts that allow one machine at a time, each with the reason.
    probe_accounts: Vec<(usize, Cause)>,
    /// The accounts of capacity reservations' free units.
    reserved_accounts: Vec<usize>,
    /// The avoidances that have a probe in flight.
    probed: Vec<&'a Avoidance>,
    /// By pool, the [variants](NodeSource::variants) that it had no room for in this pass.
    unbuilt: FnvHashMap<usize, Vec<Labels>>,
    /// Whether an unmet `minValues` forbids a node, or is only noted on its claim.
    pub strict: bool,
}

impl<'a> Offers<'a> {
    /// How many nodes the offer's pool has in the offer's zone.
    pub fn nodes_in_zone(&self, offer: usize) -> u32 {
        let key = (self.all[offer].pool, self.label_set(offer).zone);
        self.nodes_per_zone.borrow().get(&key).copied().unwrap_or(0)
    }

    /// Adds `more`, which may be negative, to a pool's number of nodes in a zone.
    pub fn count_nodes(&self, pool: usize, zone: Zone, more: i32) {
        let mut all = self.nodes_per_zone.borrow_mut();
        let nodes = all.entry((pool, zone)).or_default();
        *nodes = nodes.saturating_add_signed(more);
    }

    /// What a node with this capacity and these labels takes from its pool's limits.
    pub fn limit_charges(&self, pool: usize, capacity: &Resources, labels: &Labels) -> Vec<Charge> {
        let capacity = capacity.clone().in_cards(labels);
        let amount = |name| {
            if name == resources::NODES {
                1
            } else {
                capacity.get(name)
            }
        };
        self.limits[pool]
            .iter()
            .map(|(name, account)| (*account, amount(*name)))
            .filter(|(_, amount)| *amount > 0)
            .collect()
    }

    /// The offers that match any of the node selector terms, in the pools that `admits` accepts.
    pub fn select(&self, terms: &[Requirements], admits: impl Fn(&NodeSource) -> bool) -> BitSet {
        let admitted = self.pools.iter().map(admits).collect_vec();
        let passing = |term: &Requirements| {
            let (on_size, on_others): (Vec<&LabelRequirement>, Vec<_>) =
                term.iter().partition(|r| is_size_key(&r.key));
            let sizes = BitSet::of(self.sizes.len(), |size| {
                on_size.iter().all(|r| r.matches(&self.sizes[size].labels))
            });
            let label_sets = BitSet::of(self.label_sets.len(), |at| {
                let set = &self.label_sets[at];
                admitted[set.pool] && on_others.iter().all(|r| r.matches(&set.labels))
            });
            (sizes, label_sets)
        };
        let mut terms = terms.iter().map(passing).collect_vec();
        terms.retain(|(sizes, label_sets)| !sizes.is_empty() && !label_sets.is_empty());
        if terms.is_empty() {
            return BitSet::default();
        }
        self.filter(|offer| {
            terms
                .iter()
                .any(|(sizes, label_sets)| sizes.has(offer.size) && label_sets.has(offer.label_set))
        })
    }

    pub fn filter(&self, passes: impl Fn(&Offer) -> bool) -> BitSet {
        BitSet::of(self.all.len(), |at| passes(&self.all[at]))
    }

    /// Whether the offer has at least `need` left for pods.
    #[inline]
    pub fn holds(&self, offer: usize, need: &ResourceVector) -> bool {
        self.all[offer].available.holds(need)
    }

    pub fn label_set(&self, offer: usize) -> &OfferLabels {
        &self.label_sets[self.all[offer].label_set]
    }

    pub fn quote(&self, offer: usize) -> &Quote {
        &self.quotes[self.all[offer].quote].0
    }

    pub fn coverable(&self, offer: usize) -> Coverable {
        self.quotes[self.all[offer].quote].1
    }

    pub fn size(&self, offer: usize) -> &InstanceType {
        &self.sizes[self.all[offer].size]
    }

    pub fn key(&self, offer: usize) -> OfferingKey {
        let labels = self.label_set(offer);
        OfferingKey::new(&self.size(offer).name, labels.zone, labels.capacity_type)
    }

    pub fn label(&self, offer: usize, key: &str) -> Option<&str> {
        self.label_set(offer)
            .labels
            .get(key)
            .or_else(|| self.size(offer).labels.get(key))
            .map(String::as_str)
    }

    /// What launching the offer takes from limits, quota and ceilings.
    #[inline]
    pub fn charges(&self, offer: usize) -> &[Charge] {
        &self.charges[self.all[offer].charges]
    }

    #[inline]
    pub fn affordable(&self, offer: usize, balance: &QuotaBalance) -> bool {
        balance.first_shortfall(self.charges(offer)).is_none()
    }

    /// The offers of the same pool at the same price, this one included.
    pub fn equally_priced(&self, offer: usize) -> Range<usize> {
        let this = &self.all[offer];
        let ties = |other: &&Offer| {
            other.pool == this.pool && (other.price - this.price).abs() <= PRICE_TOLERANCE
        };
        offer - self.all[..offer].iter().rev().take_while(ties).count()
            ..offer + self.all[offer..].iter().take_while(ties).count()
    }
}

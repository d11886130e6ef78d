//! Keeps replacements within their pools' `limits`.
//!
//! The scheduler treats a node's share of a limit as free once the node is chosen for removal. But
//! the node and its replacement both exist until the old machine is deleted, so here every claim
//! counts.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;
use kube::ResourceExt;

use super::hold::{Hold, HoldReason};
use super::view::{ManagedNodes, class_named, name_of};
use crate::api::{NodeClaim, Resources, labels, resources};
use crate::scheduling::{Launch, Market};

/// What is left of each pool's limits, by pool. Pools without limits are absent.
#[derive(Clone, Default)]
pub(super) struct Limits<'a>(HashMap<&'a str, Headroom<'a>>);

#[derive(Clone)]
struct Headroom<'a> {
    /// What is left of the limit on each resource.
    left: BTreeMap<&'a str, i64>,
    /// Whether any of the pool's nodes is being deleted or in a move, so that waiting will help.
    frees_up: bool,
}

fn amount(resource: &str, capacity: &Resources) -> i64 {
    match resource {
        resources::NODES => 1,
        _ => capacity.get(resource),
    }
}

impl Headroom<'_> {
    fn charge(&mut self, capacity: &Resources) {
        for (resource, left) in &mut self.left {
            *left = left.saturating_sub(amount(resource, capacity));
        }
    }
}

impl<'a> Limits<'a> {
    pub fn new(view: &ManagedNodes<'a>, market: &Market, moving: impl Fn(&str) -> bool) -> Self {
        let limited = view.snapshot.pools.iter().filter_map(|pool| {
            let left = pool.limits().ok().filter(|limits| !limits.is_empty())?;
            let frees_up = false;
            Some((name_of(&pool.metadata), Headroom { left, frees_up }))
        });
        let mut pools: HashMap<_, _> = limited.collect();
        for (name, claim) in &view.claims {
            if let Some(headroom) = claim.pool().and_then(|pool| pools.get_mut(pool)) {
                headroom.charge(&capacity(claim, view, market));
                headroom.frees_up |= moving(name) || !claim.is_staying();
            }
        }
        Self(pools)
    }

    /// Checks that `launches`, which replace `leaving` nodes, fit their pools' limits.
    ///
    /// A move is let through if waiting would not help and it cannot be split into smaller moves. A
    /// full dynamic pool can therefore exceed its limit by one move; otherwise its nodes could
    /// never be replaced.
    pub fn allow(&self, leaving: usize, launches: &[Launch]) -> Result<(), Hold> {
        let divisible = leaving > 1 && launches.len() > 1;
        let mut pools = launches.iter().map(|launch| &launch.pool).dedup();
        pools.try_for_each(|pool| {
            let own = || launches.iter().filter(|launch| launch.pool == *pool);
            self.check(pool, divisible, |resource| {
                let amounts = own().map(|launch| amount(resource, &launch.capacity));
                amounts.fold(0, i64::saturating_add)
            })
        })
    }

    /// Checks that `launch` fits its pool's limits, with no exception.
    pub fn allow_within(&self, launch: &Launch) -> Result<(), Hold> {
        self.check(&launch.pool, true, |resource| {
            amount(resource, &launch.capacity)
        })
    }

    /// As [`Self::allow`], for one node of a size that is not known yet.
    pub fn allow_one_node(&self, pool: &str) -> Result<(), Hold> {
        self.check(pool, false, |resource| {
            i64::from(resource == resources::NODES)
        })
    }

    fn check(&self, pool: &str, divisible: bool, need: impl Fn(&str) -> i64) -> Result<(), Hold> {
        let headroom = self.0.get(pool).filter(|it| it.frees_up || divisible);
        let mut left = headroom.into_iter().flat_map(|headroom| &headroom.left);
        match left.find(|(resource, left)| need(resource) > (**left).max(0)) {
            Some((resource, _)) => Err(HoldReason::PoolLimits.because(format!(
                "limits.{resource} of NodePool {pool} leaves no room for a replacement until other nodes have been deleted"
            ))),
            None => Ok(()),
        }
    }

    /// Counts a new move. `leaving` gives the pool of each node that it removes.
    pub fn charge<'p>(&mut self, leaving: impl Iterator<Item = &'p str>, launches: &[Launch]) {
        for pool in leaving {
            if let Some(headroom) = self.0.get_mut(pool) {
                headroom.frees_up = true;
            }
        }
        for launch in launches {
            if let Some(headroom) = self.0.get_mut(&*launch.pool) {
                headroom.charge(&launch.capacity);
            }
        }
    }
}

/// A claim's capacity as limits count it: from its Node, or else its status, or else the catalogue.
fn capacity(claim: &NodeClaim, view: &ManagedNodes, market: &Market) -> Resources {
    let reported = (view.nodes.get(name_of(&claim.metadata))).map(|it| it.node.capacity.clone());
    let stored = || {
        let status = claim.status.as_ref()?;
        (!status.capacity.is_empty()).then(|| Resources::from_quantities(&status.capacity))
    };
    let expected = || {
        let class = class_named(view.snapshot, &claim.spec.node_class_ref.name)?;
        let size = claim.label(labels::INSTANCE_TYPE)?;
        let size = (market.catalog).instance_type(size, class, &market.facts, &market.learned)?;
        Some(size.capacity)
    };
    (reported.or_else(stored).or_else(expected))
        .unwrap_or_default()
        .in_cards(claim.labels())
}

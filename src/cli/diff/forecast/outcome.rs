//! What a forecast has found.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use super::world::{World, node_name};
use crate::api::conditions::DRIFTED;
use crate::api::{MoveReason, NodeClaim};
use crate::cli::diff::changes::{Block, Changes, NodeChange, PendingPod, Prevented};
use crate::cli::price::PriceParts;
use crate::controllers::disruption::decide::expiry;
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::nodepool::decide::headcount;
use crate::model::Snapshot;
use crate::scheduling::{ClaimQuotes, Launch, Market};

/// Some nodes and their bill.
#[derive(Clone, Serialize)]
pub struct Fleet {
    pub nodes: usize,
    #[serde(flatten)]
    pub price: PriceParts,
    /// By claim.
    #[serde(skip)]
    prices: HashMap<String, f64>,
}

pub struct Forecast {
    pub changes: Changes,
    pub last: Fleet,
    pub most_nodes: usize,
    pub launches: Vec<Launch>,
    /// The workloads whose rollout cannot end, each with the count of old pods that stay.
    pub stalled: Vec<(String, usize)>,
    /// Whether the later times are extrapolated.
    pub is_hurried: bool,
    /// Whether the cluster came to rest.
    pub is_complete: bool,
}

impl Fleet {
    pub fn of(snapshot: &Snapshot, market: &Market) -> Self {
        let quotes = ClaimQuotes::new(market, &snapshot.pools, &snapshot.classes);
        let bill = quotes.bill(snapshot.claims.iter().map(|it| &**it));
        let names = snapshot.claims.iter().map(|it| it.name_any());
        let prices = names
            .filter_map(|name| Some((bill.price(&name)?, name)))
            .collect_vec();
        let hourly = |(price, name)| (name, PriceParts::of(price).price_per_hour);
        Self {
            nodes: snapshot.claims.len(),
            price: PriceParts::of(prices.iter().map(|it| it.0).sum()),
            prices: prices.into_iter().map(hourly).collect(),
        }
    }
}

impl World {
    /// What holds the nodes that are still there.
    fn blocks(&self) -> Vec<Block> {
        use HoldReason::*;
        let snapshot = &self.snapshot;
        let too_large: HashSet<_> = (snapshot.pools.iter())
            .filter(|it| headcount(it, &snapshot.claims).is_some_and(|(has, wanted)| has > wanted))
            .map(|it| it.metadata.name.as_deref())
            .collect();
        let used = snapshot.pods.iter().filter(|pod| pod.is_movable());
        let used: HashSet<_> = used.filter_map(|pod| pod.node_name.as_ref()).collect();
        let block = |claim: &NodeClaim| {
            let hold = self.holds.get(&claim.name_any())?;
            let prevents = match hold.reason {
                _ if claim.is_deleting() || too_large.contains(&claim.pool()) => Prevented::Removal,
                _ if claim.conditions().is_true(DRIFTED) || expiry::is_expired(claim, self.now) => {
                    Prevented::Replacement
                }
                Budget | DoNotDisrupt | PodDisruptionBudget | Paused => {
                    match used.contains(&node_name(claim)) {
                        true => Prevented::Consolidation,
                        false => Prevented::Removal,
                    }
                }
                _ => return None,
            };
            let is_real = prevents != Prevented::Removal || hold.reason != StaticPool;
            let pool = claim.pool().unwrap_or_default();
            is_real.then(|| Block::of(Some(node_name(claim)), pool, prevents, hold))
        };
        let growth = self.shortfalls.iter().map(|(pool, cause)| Block {
            node: None,
            pool: pool.clone(),
            prevents: Prevented::Growth,
            reason: cause.reason.to_string(),
            message: cause.message.clone(),
            until: None,
        });
        let held = snapshot.claims.iter().filter_map(|it| block(it));
        held.chain(growth).collect()
    }
}

impl Block {
    fn of(node: Option<String>, pool: &str, prevents: Prevented, hold: &Hold) -> Self {
        Self {
            node,
            pool: pool.to_owned(),
            prevents,
            reason: hold.reason.to_string(),
            message: hold.message.clone(),
            until: None,
        }
    }
}

/// Gives the moves that were decided once budgets were lifted the pace that their pool had before.
fn extrapolate(removed: &mut [NodeChange], hurried: Timestamp) {
    let moves = removed.iter_mut().filter(|it| it.decided.1.is_some());
    for (_, nodes) in moves.into_group_map_by(|it| it.pool.clone()) {
        let (early, late): (Vec<_>, Vec<_>) =
            nodes.into_iter().partition(|it| it.decided.0 <= hurried);
        let first = early.iter().map(|it| it.decided.0).min();
        let Some((first, last)) = first.zip(early.iter().map(|it| it.at).max()) else {
            continue;
        };
        let each = last.duration_since(first).div_f64(early.len() as f64);
        for (node, turn) in late.into_iter().zip(1..) {
            node.at =
                (last.checked_add(each.saturating_mul(turn))).map_or(node.at, |at| at.max(node.at));
        }
    }
}

impl Forecast {
    pub(super) fn at_end_of(world: World, first: &Fleet, is_complete: bool) -> Self {
        let (last, mut blocked) = (Fleet::of(&world.snapshot, &world.market), world.blocks());
        let remaining: HashSet<_> = world
            .snapshot
            .claims
            .iter()
            .map(|it| it.name_any())
            .collect();
        let priced = |name: &String, change: &NodeChange, fleet: &Fleet| NodeChange {
            price_per_hour: fleet.prices.get(name).copied().unwrap_or(0.0),
            ..change.clone()
        };
        let gone = (world.going.iter())
            .filter(|(name, _)| !remaining.contains(*name) && !world.bought.contains_key(*name));
        blocked.extend(gone.clone().filter_map(|(name, it)| {
            let prevents = match it.decided.1 {
                Some(MoveReason::Drifted | MoveReason::Expired) => Prevented::Replacement,
                Some(MoveReason::Underutilized) => Prevented::Consolidation,
                _ => Prevented::Removal,
            };
            let (hold, end) = world.waits.get(name)?;
            Some(Block {
                until: Some(*end),
                ..Block::of(it.node.clone(), &it.pool, prevents, hold)
            })
        }));
        let mut removed = gone.map(|(name, it)| priced(name, it, first)).collect_vec();
        world
            .hurried
            .into_iter()
            .for_each(|at| extrapolate(&mut removed, at));
        let added = (world.bought.iter()).filter(|(name, _)| remaining.contains(*name));
        let pending = (world.unschedulable.iter())
            .filter(|it| it.pod.node_name.is_none())
            .map(|it| PendingPod {
                pod: it.pod.key(),
                reason: it.cause.reason.to_string(),
                message: it.cause.message.clone(),
            });
        let stalled = (world.rollouts.iter())
            .map(|it| (it.workload.clone(), it.pods.len() - it.deleted))
            .filter(|(_, old)| *old > 0 && is_complete);
        Self {
            changes: Changes {
                removed,
                added: added.map(|(name, it)| priced(name, it, &last)).collect(),
                moved_pods: world.moved.into_iter().collect(),
                lost_pods: world.lost.into_iter().collect(),
                forced_pods: world.forced.into_iter().collect(),
                pending_pods: pending.sorted_by(|a, b| a.pod.cmp(&b.pod)).collect(),
                blocked,
            },
            most_nodes: world.most_nodes.max(last.nodes),
            last,
            launches: world.launches,
            stalled: stalled.collect(),
            is_hurried: world.hurried.is_some(),
            is_complete,
        }
    }
}

//! Asks the decisions that controllers make one object at a time, for a whole snapshot. The dry run
//! and `windlass diff` look ahead with it.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::sync::Arc;

use fnv::FnvHashMap;
use jiff::Timestamp;

use super::disruption::count_health;
use super::disruption::decide::claim_updates::set_drift;
use super::disruption::decide::drift::DriftInputs;
use super::disruption::decide::forced::{self, Forced};
use super::disruption::decide::{Settings, Switches};
use super::nodepool::decide::{Scaling, ScalingInputs, scale};
use crate::api::{NodeClaim, NodePool};
use crate::catalog::Catalog;
use crate::model::join::{NodeIndex, pods_by_node};
use crate::model::{Node, Pod, Snapshot};

fn pods_on(pods: &FnvHashMap<&str, Vec<&Arc<Pod>>>, node: &str) -> Vec<Arc<Pod>> {
    let own = pods.get(node).into_iter().flatten();
    own.copied().cloned().collect()
}

/// Sets `Drifted` on the claims that are `due`. Machines are not read, so drift that only AKS reports
/// stays as the claim has it.
pub fn judge_drift(
    snapshot: &mut Snapshot,
    due: impl Fn(&NodeClaim) -> bool,
    (catalog, settings): (&Catalog, &Settings),
    now: Timestamp,
) {
    let nodes = LazyCell::new(|| NodeIndex::new(&snapshot.nodes));
    for claim in snapshot.claims.iter_mut().filter(|it| due(it)) {
        let mut pools = snapshot.pools.iter();
        let Some(pool) = pools.find(|it| it.metadata.name.as_deref() == claim.pool()) else {
            continue;
        };
        let (mut classes, class) = (snapshot.classes.iter(), &claim.spec.node_class_ref.name);
        let class = classes.find(|it| it.metadata.name.as_ref() == Some(class));
        let drift = DriftInputs {
            claim,
            pool,
            class: class.map(Arc::as_ref),
            node: nodes.of_claim(claim).map(Arc::as_ref),
            machine: None,
            catalog: Some(catalog),
            settings,
            now,
        }
        .judge();
        set_drift(Arc::make_mut(claim), drift, now);
    }
}

/// For each claim that is staying: its Node, and whether its removal is forced.
pub fn forced_removals<'a>(
    snapshot: &'a Snapshot,
    (settings, switches): (&Settings, Switches),
    now: Timestamp,
) -> Vec<(&'a NodeClaim, Option<&'a Node>, Forced)> {
    let nodes = NodeIndex::new(&snapshot.nodes);
    let (pods, mut health) = (
        LazyCell::new(|| pods_by_node(&snapshot.pods)),
        HashMap::new(),
    );
    let claims = snapshot.claims.iter().map(Arc::as_ref);
    let staying = claims.filter(|it| it.spec.node_class_ref.is_ours() && it.is_staying());
    let judged = staying.map(|claim| {
        let node = nodes.of_claim(claim).map(Arc::as_ref);
        let own = || node.map_or_else(Vec::new, |node| pods_on(&pods, &node.name));
        let node_of = |it: &NodeClaim| nodes.of_claim(it).cloned();
        let count = || count_health(claim.pool(), &snapshot.claims, node_of, settings, now);
        let health = || *health.entry(claim.pool()).or_insert_with(count);
        let rules = (settings, switches, &*snapshot.pauses);
        (
            claim,
            node,
            forced::decide(claim, node, own, health, rules, now),
        )
    });
    judged.collect()
}

/// What a static pool does next. `static_capacity` is the feature gate of that name.
pub fn scaling(
    pool: &NodePool,
    snapshot: &Snapshot,
    static_capacity: bool,
    now: Timestamp,
) -> Scaling {
    let pods = LazyCell::new(|| pods_by_node(&snapshot.pods));
    let inputs = ScalingInputs {
        snapshot,
        is_growing: false,
        static_capacity,
    };
    scale(pool, &inputs, |node| pods_on(&pods, node), now)
}

//! How many claims a static pool adds, and which it removes at once.
//!
//! Surplus nodes that have pods are left to disruption, which honours budgets and
//! PodDisruptionBudgets.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::{self, INITIALIZED, LAUNCHED};
use crate::api::record::Cause;
use crate::api::{Condition, NodeClaim, NodePool, Reason, annotations, labels, resources};
use crate::model::join::{NodeIndex, claims_and_nodes};
use crate::model::{Node, Pause, Pod, Snapshot};

/// Informative, and present only while False: a static pool has nodes with pods beyond its `replicas`.
pub const SCALED_IN: &str = "ScaledIn";

pub struct ScalingInputs<'a> {
    /// Only its claims, Nodes and pauses are read.
    pub snapshot: &'a Snapshot,
    /// Claims of the pool have been submitted, and are not in the snapshot yet.
    pub is_growing: bool,
    /// The feature gate `StaticCapacity`.
    pub static_capacity: bool,
}

#[derive(Debug)]
pub enum Scaling {
    /// The pool has its replicas, or windlass does not keep it at a count.
    Settled,
    /// The missing claims are on their way: submitted, or about to be made again for their Nodes.
    Wait,
    /// Claims are missing, and none may be added.
    Blocked(Cause),
    Grow(usize),
    /// Remove these claims now. The list is empty while every surplus node has pods, is protected or is paused.
    Shrink(Vec<Arc<NodeClaim>>, Cause),
}

/// What to do next about the pool's `replicas`. `pods_on` gives the pods of a Node.
pub fn scale(
    pool: &NodePool,
    inputs: &ScalingInputs,
    pods_on: impl Fn(&str) -> Vec<Arc<Pod>>,
    now: Timestamp,
) -> Scaling {
    let snapshot = inputs.snapshot;
    let count = headcount(pool, &snapshot.claims).filter(|_| inputs.static_capacity);
    let Some((has, replicas)) = count.filter(|(has, replicas)| has != replicas) else {
        return Scaling::Settled;
    };
    if has < replicas {
        return match inputs.is_growing {
            true => Scaling::Wait,
            false => grow(pool, replicas - has, snapshot),
        };
    }
    let members = members(pool, snapshot, pods_on);
    if excess(&members, replicas) == 0 {
        return Scaling::Settled;
    }
    let message = format!("NodePool {} was scaled to {replicas}", pool.name_any());
    let mut surplus = surplus(&members, replicas, now);
    surplus.retain(|claim| snapshot.pauses.of_claim(claim, now).is_none());
    Scaling::Shrink(surplus, Cause::new(Reason::ScaledIn, message))
}

fn grow(pool: &NodePool, missing: usize, snapshot: &Snapshot) -> Scaling {
    let missing = missing.saturating_sub(awaiting_adoption(&pool.name_any(), snapshot));
    match allowed_beside_going(pool, &snapshot.claims) {
        _ if missing == 0 => Scaling::Wait,
        Some(0) => {
            let message = "limits.nodes leaves no room until the nodes that are going are gone";
            Scaling::Blocked(Cause::new(Reason::LimitsExceeded, message))
        }
        allowed => Scaling::Grow(allowed.unwrap_or(missing).min(missing)),
    }
}

/// How many of the pool's working Nodes have lost their claims, and will get them back.
fn awaiting_adoption(pool: &str, snapshot: &Snapshot) -> usize {
    let pairs = claims_and_nodes(snapshot).into_iter();
    let unclaimed = pairs.filter_map(|(claim, node)| node.filter(|_| claim.is_none()));
    unclaimed
        .filter(|node| {
            node.label(labels::NODEPOOL) == Some(pool) && node.label(labels::REGISTERED).is_some()
        })
        .filter(|node| node.is_ready() && node.deleted.is_none())
        .count()
}

/// How many more machines `limits.nodes` lets a static pool have, if some of its `claims` are going.
/// The planner does not count those, though their machines still exist.
fn allowed_beside_going(pool: &NodePool, claims: &[Arc<NodeClaim>]) -> Option<usize> {
    let limit = usize::try_from(*pool.limits().ok()?.get(resources::NODES)?).ok()?;
    let own = || (claims.iter()).filter(|claim| claim.pool() == pool.metadata.name.as_deref());
    (own().any(|claim| !claim.is_staying())).then(|| limit.saturating_sub(own().count()))
}

/// One of a pool's claims, with its Node and that Node's pods.
pub struct PoolNode {
    pub claim: Arc<NodeClaim>,
    pub node: Option<Arc<Node>>,
    pub pods: Vec<Arc<Pod>>,
}

/// How many nodes a static pool has and how many it should have, if windlass holds it at a count.
pub fn headcount(pool: &NodePool, claims: &[Arc<NodeClaim>]) -> Option<(usize, usize)> {
    let held = pool.class_ref().is_ours() && !pool.is_deleting();
    let wanted = replicas_of(pool).filter(|_| held)?;
    let name = pool.metadata.name.as_deref();
    let own = (claims.iter()).filter(|claim| claim.pool() == name && claim.is_staying());
    Some((own.count(), wanted))
}

/// The pool's claims that are staying. Their pods are looked up only if a static pool has too many.
pub fn members(
    pool: &NodePool,
    snapshot: &Snapshot,
    pods_on: impl Fn(&str) -> Vec<Arc<Pod>>,
) -> Vec<PoolNode> {
    let (name, nodes) = (
        pool.metadata.name.as_deref(),
        NodeIndex::new(&snapshot.nodes),
    );
    let own = snapshot
        .claims
        .iter()
        .filter(|claim| claim.pool() == name && claim.is_staying());
    let member = |claim: &Arc<NodeClaim>| PoolNode {
        claim: claim.clone(),
        node: nodes.of_claim(claim).cloned(),
        pods: Vec::new(),
    };
    let mut members = own.map(member).collect_vec();
    if replicas_of(pool).is_some_and(|replicas| excess(&members, replicas) > 0) {
        for member in &mut members {
            member.pods = member
                .node
                .iter()
                .flat_map(|node| pods_on(&node.name))
                .collect();
        }
    }
    members
}

pub(super) fn replicas_of(pool: &NodePool) -> Option<usize> {
    usize::try_from(pool.spec.replicas?).ok()
}

/// Whether a Node is unprotected and has no pod that its removal would disturb.
pub fn is_idle<'p>(node: &Node, mut pods: impl Iterator<Item = &'p Pod>, now: Timestamp) -> bool {
    !node.is_protected()
        && !pods.any(|pod| {
            pod.is_movable()
                || pod.protects_node(now)
                || (!pod.belongs_to_node() && pod.is_stopping(now))
        })
}

impl PoolNode {
    fn is_chosen(&self) -> bool {
        (self.claim.conditions()).is_true(conditions::DISRUPTION_REASON)
    }

    /// What has the do-not-disrupt annotation, in words.
    fn protection(&self, now: Timestamp) -> Option<String> {
        let node = self.node.as_ref()?;
        let pods = self.pods.iter().filter(|pod| pod.protects_node(now));
        let pod = pods.map(|pod| format!("pod {}", pod.key())).min();
        (node.is_protected().then(|| format!("Node {}", node.name))).or(pod)
    }

    /// Whether a static pool may give it up at once, without a move.
    fn is_spare(&self, now: Timestamp) -> bool {
        match &self.node {
            _ if self.is_chosen() => false,
            Some(node) if self.claim.conditions().is_true(INITIALIZED) => {
                is_idle(node, self.pods.iter().map(|pod| &**pod), now)
            }
            _ => self.protection(now).is_none(),
        }
    }
}

/// How many nodes a static pool has too many. One that a move has chosen is as good as gone.
fn excess(members: &[PoolNode], replicas: usize) -> usize {
    let staying = members.iter().filter(|member| !member.is_chosen());
    staying.count().saturating_sub(replicas)
}

/// The claims that a static pool gives up at once: not launched, then not initialized, then idle.
/// Nodes with pods go by a move.
pub(super) fn surplus(
    members: &[PoolNode],
    replicas: usize,
    now: Timestamp,
) -> Vec<Arc<NodeClaim>> {
    let spare = members.iter().filter(|member| member.is_spare(now));
    let ranked = spare.sorted_by_cached_key(|member| {
        let conditions = member.claim.conditions();
        (
            conditions.is_true(LAUNCHED),
            conditions.is_true(INITIALIZED),
            member.node.as_ref().is_some_and(|node| node.is_ready()),
            !conditions.is_true(conditions::DRIFTED),
            member.claim.name_any(),
        )
    });
    (ranked.take(excess(members, replicas)))
        .map(|member| member.claim.clone())
        .collect()
}

/// The pool's `ScaledIn`, while it has more nodes than it can give up at once.
pub(super) fn scale_in_wait(
    members: &[PoolNode],
    replicas: usize,
    pause: Option<&Pause>,
    now: Timestamp,
) -> Option<Condition> {
    let excess = excess(members, replicas);
    let state = format!("the pool has more nodes than its {replicas} replicas");
    if let Some(pause) = pause.filter(|_| excess > 0) {
        let message = format!("{state}, but {pause}");
        return Some(Condition::unmet(SCALED_IN, "Paused", message));
    }
    if excess <= members.iter().filter(|it| it.is_spare(now)).count() {
        return None;
    }
    let staying = || members.iter().filter(|member| !member.is_chosen());
    let protections = staying()
        .filter_map(|it| it.protection(now))
        .sorted()
        .collect_vec();
    Some(if protections.len() > replicas {
        let (key, some) = (
            annotations::DO_NOT_DISRUPT,
            protections.iter().take(3).join(", "),
        );
        let message = format!("{state}, and waits while these have {key}: {some}");
        Condition::unmet(SCALED_IN, "DoNotDisrupt", message)
    } else {
        let message = format!(
            "{state}; nodes with pods go as budgets and PodDisruptionBudgets allow (`windlass explain node/NAME`)"
        );
        Condition::unmet(SCALED_IN, "AwaitingDisruption", message)
    })
}

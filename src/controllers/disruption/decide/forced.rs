//! Removals that ignore disruption budgets: Spot evictions, dead nodes, repair, and the expiry of a
//! claim that has no pool. A pause holds back all but the evictions.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::{Settings, Switches, expiry, spot};
use crate::api::conditions::INITIALIZED;
use crate::api::period::after;
use crate::api::record::Cause;
use crate::api::{NodeClaim, Reason};
use crate::model::{Node, NodeCondition, Pauses, Pod, PodPhase};

const AKS_HEALTH: &str = "kubernetes.azure.com/NodeHealthy";
/// A Node may be not Ready for this long while it joins, however short `REPAIR_TOLERATION` is.
const SHORTEST_JOIN: Duration = Duration::from_secs(60);
/// No watch reports that the daemon may read the pauses again.
const FAULT_RECHECK: Duration = Duration::from_secs(60);

#[derive(Debug, PartialEq)]
pub enum Forced {
    /// Remove the node. The time is the drain's deadline, if it has one.
    Remove(Cause, Option<Timestamp>),
    /// The node is unhealthy but stays, for this reason.
    RepairPaused(String),
    /// Do nothing, and decide again at this time or when something changes.
    Wait(Option<Timestamp>),
}

/// How many nodes a pool has, and how many of them are unhealthy.
#[derive(Clone, Copy, Debug, Default)]
pub struct NodeHealthCounts {
    pub nodes: usize,
    pub unhealthy: usize,
}

impl NodeHealthCounts {
    pub fn of<'a>(
        nodes: impl IntoIterator<Item = &'a Node>,
        settings: &Settings,
        now: Timestamp,
    ) -> Self {
        nodes.into_iter().fold(Self::default(), |sum, node| Self {
            nodes: sum.nodes + 1,
            unhealthy: sum.unhealthy
                + usize::from(unhealthy_condition(node, settings, now).is_some()),
        })
    }
}

/// Decides whether one node must be removed. `pods` gives the Node's pods. It and `pool_health` are
/// called only if the Node is unhealthy.
pub fn decide(
    claim: &NodeClaim,
    node: Option<&Node>,
    pods: impl FnOnce() -> Vec<Arc<Pod>>,
    pool_health: impl FnOnce() -> NodeHealthCounts,
    (settings, switches, pauses): (&Settings, Switches, &Pauses),
    now: Timestamp,
) -> Forced {
    if let Some(deadline) = node.and_then(|node| spot::eviction_time(node, now)) {
        let message = format!("Azure takes the VM back at {deadline:.0}");
        return Forced::Remove(Cause::new(Reason::SpotEviction, message), Some(deadline));
    }
    if switches.launches_suspended {
        return Forced::Wait(None);
    }
    // Under a pause, a drain that is under way is not hurried either.
    let pause = pauses.of_pool(claim.pool(), now);
    if let Some(pause) = pause.filter(|_| claim.conditions().is_true(INITIALIZED)) {
        return Forced::Wait(Some(pause.until.unwrap_or(after(now, FAULT_RECHECK))));
    }
    let dead = node.and_then(|node| dead_at(claim, node, settings, now));
    let mut blocked = None;
    if let Some((_, ready)) = dead.filter(|(due, _)| *due <= now) {
        match deadline_once_evicted(ready, &pods(), now) {
            Ok(deadline) => return unhealthy(ready, deadline),
            Err(why) => blocked = Some(why),
        }
    }
    let repairable = node.filter(|_| switches.repair && claim.conditions().is_true(INITIALIZED));
    let repair = repairable.and_then(|node| unhealthy_condition(node, settings, now));
    if let Some((_, condition)) = repair.filter(|(due, _)| *due <= now) {
        let health = pool_health();
        if health.unhealthy <= health.nodes.div_ceil(5) {
            return unhealthy(condition, now);
        }
        let why = "more than 20% of the pool's nodes are unhealthy, so replacing them is unlikely to help";
        blocked = Some(why.into());
    }
    // A claim in a pool expires by a move, which launches its replacement first. A claim without a
    // pool can have no replacement, so it is simply deleted.
    let expires =
        claim.pool().is_none() && !claim.is_deleting() && !node.is_some_and(Node::is_protected);
    let expiry = expiry::expires_at(claim).filter(|_| expires);
    if expiry.is_some_and(|end| end <= now) {
        return Forced::Remove(Cause::new(Reason::Expired, expiry::describe(claim)), None);
    }
    let due_times = dead.into_iter().chain(repair).map(|(due, _)| due);
    blocked.map_or_else(
        || Forced::Wait(due_times.chain(expiry).min()),
        Forced::RepairPaused,
    )
}

fn unhealthy(condition: &NodeCondition, deadline: Timestamp) -> Forced {
    let status = condition.status.map_or("Unknown", |_| "False");
    let message = format!("the Node's {} condition is {status}", condition.kind);
    Forced::Remove(Cause::new(Reason::Unhealthy, message), Some(deadline))
}

/// For a Node that is not Ready: when it counts as dead, and its `Ready` condition.
fn dead_at<'a>(
    claim: &NodeClaim,
    node: &'a Node,
    settings: &Settings,
    now: Timestamp,
) -> Option<(Timestamp, &'a NodeCondition)> {
    let ready = (node.condition("Ready")).filter(|it| it.status != Some(true))?;
    let joining = ready.status == Some(false) && !claim.conditions().is_true(INITIALIZED);
    let toleration = match joining {
        true => settings.repair_toleration.max(SHORTEST_JOIN),
        false => settings.repair_toleration,
    };
    Some((after(ready.since.unwrap_or(now), toleration), ready))
}

/// The drain's deadline for a dead Node, once Kubernetes has evicted all of its pods. Until then,
/// the error names a pod that remains.
///
/// Kubernetes evicts nothing while most Nodes are unreachable, and never a pod that tolerates the
/// outage. Such pods may still be working.
fn deadline_once_evicted(
    ready: &NodeCondition,
    pods: &[Arc<Pod>],
    now: Timestamp,
) -> Result<Timestamp, String> {
    let workloads =
        || (pods.iter()).filter(|pod| !pod.belongs_to_node() && pod.phase != PodPhase::Finished);
    if let Some(pod) = workloads()
        .filter(|pod| pod.is_active())
        .min_by_key(|pod| &pod.name)
    {
        return Err(format!(
            "the Node is dead, but stays until Kubernetes has evicted pod {}",
            pod.key()
        ));
    }
    // A kubelet that still reports its status is given time to stop its pods.
    let last_shutdown = workloads().filter_map(|pod| pod.deleted).max();
    Ok(last_shutdown
        .filter(|_| ready.status.is_some())
        .map_or(now, |end| end.max(now)))
}

/// The condition that makes a Node unhealthy, and when it has lasted long enough for a repair.
pub fn unhealthy_condition<'a>(
    node: &'a Node,
    settings: &Settings,
    now: Timestamp,
) -> Option<(Timestamp, &'a NodeCondition)> {
    let reported = node
        .condition(AKS_HEALTH)
        .filter(|it| it.status == Some(false));
    let unready = node.condition("Ready").filter(|it| it.status != Some(true));
    let tolerated = unready.map(|it| {
        (
            after(it.since.unwrap_or(now), settings.repair_toleration),
            it,
        )
    });
    reported.map(|it| (now, it)).or(tolerated)
}

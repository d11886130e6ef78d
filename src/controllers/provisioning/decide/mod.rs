//! What one provisioning pass does: which claims to create, and what to say of the pods that no
//! claim helps. No await, no clock, no lock.

pub mod learn;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::LAUNCHED;
use crate::api::record::{Cause, Record, SloVerdict};
use crate::api::{NodeClaim, labels};
use crate::controllers::buffer::room::{BufferRoom, rooms};
use crate::model::{Pod, Snapshot};
use crate::scheduling::{
    self, ClaimQuotes, Launch, Market, Options, Plan, UnboundPods, Unschedulable,
};

pub struct Observed {
    pub snapshot: Snapshot,
    /// What can be bought, or why nothing may be launched just now.
    pub market: Result<Market, Cause>,
    pub options: Options,
    /// The UIDs of pods whose wait was already judged late, under a claim that then failed.
    pub late_pods: HashSet<String>,
    pub unbound_pod_retry: Duration,
}

pub struct Decision {
    pub plan: Plan,
    /// False if no pod needed a node, or nothing may be launched.
    pub ran_scheduler: bool,
    /// What to store on the claim of each of the plan's launches.
    pub records: Vec<Record>,
    /// The unlaunched claims that have no pod any more; `None` while that cannot be told.
    pub unneeded_claims: Option<HashSet<String>>,
    /// The new history of pods that are not bound to the nodes bought for them.
    pub unbound: UnboundPods,
    /// The room that each buffer has; `None` while that cannot be told.
    pub buffers: Option<BTreeMap<String, BufferRoom>>,
    /// The pods that no purchase helps, each with its cause.
    pub unschedulable: Vec<Unschedulable>,
}

pub fn decide(seen: &Observed, now: Timestamp) -> Decision {
    let Observed {
        snapshot,
        market,
        options,
        ..
    } = seen;
    let (plan, ran_scheduler) = match market
        .as_ref()
        .map(|it| schedule(snapshot, it, options, now))
    {
        Ok(Some(plan)) => (plan, true),
        Ok(None) => (Plan::default(), false),
        Err(cause) => (refuse_all(snapshot, cause), false),
    };
    let mut unbound = options.unbound.clone();
    unbound.review(&plan, (snapshot, options), seen.unbound_pod_retry, now);
    Decision {
        ran_scheduler,
        records: plan
            .launches
            .iter()
            .map(|launch| record(launch, &seen.late_pods, now))
            .collect(),
        unneeded_claims: market
            .is_ok()
            .then(|| unneeded_claims(&snapshot.claims, &plan)),
        unbound,
        buffers: (market.as_ref().ok()).map(|market| buffers(&plan, snapshot, market)),
        unschedulable: unschedulable(&plan, snapshot, options, now),
        plan,
    }
}

fn buffers(plan: &Plan, snapshot: &Snapshot, market: &Market) -> BTreeMap<String, BufferRoom> {
    if snapshot.buffer_pods.is_empty() {
        return BTreeMap::new();
    }
    let quotes = ClaimQuotes::new(market, &snapshot.pools, &snapshot.classes);
    rooms(
        plan,
        snapshot,
        &quotes.bill(snapshot.claims.iter().map(Arc::as_ref)),
    )
}

/// The scheduler's plan, unless there is no buffer and no pod waits for a node or is about to lose
/// its own.
pub fn schedule(
    snapshot: &Snapshot,
    market: &Market,
    options: &Options,
    now: Timestamp,
) -> Option<Plan> {
    let going = snapshot.claims.iter().filter(|claim| !claim.is_staying());
    let going: HashSet<_> = going.filter_map(|claim| claim.node_name()).collect();
    let loses_node = |pod: &Pod| {
        pod.node_name
            .as_deref()
            .is_some_and(|node| going.contains(node))
            && pod.is_movable()
    };
    let has_demand = snapshot
        .pods
        .iter()
        .any(|pod| pod.needs_node() || loses_node(pod));
    (has_demand || !snapshot.buffer_pods.is_empty()).then(|| {
        let mut plan = scheduling::provision(snapshot, market, options, now);
        scheduling::note_avoidances(&mut plan, snapshot, market, options, now);
        plan
    })
}

/// Whether the claim does not say yet which size it is. One that Karpenter left in mid-launch does
/// not until its machine has been found, and planning before that would buy its pods a second node.
pub fn awaits_adoption(claim: &NodeClaim) -> bool {
    claim.spec.node_class_ref.is_ours()
        && claim.pool().is_some()
        && !claim.is_deleting()
        && claim.label(labels::INSTANCE_TYPE).is_none()
}

/// A plan in which every pending pod is unschedulable for the same cause.
fn refuse_all(snapshot: &Snapshot, cause: &Cause) -> Plan {
    let cause = Arc::new(cause.clone());
    let pending = snapshot.pods.iter().filter(|pod| pod.needs_node());
    let left_out = |pod: &Arc<Pod>| Unschedulable {
        pod: pod.clone(),
        cause: cause.clone(),
    };
    Plan {
        unschedulable: pending.map(left_out).collect(),
        ..Plan::default()
    }
}

/// The claims that were made for pods, are not launched, and have no pod in the plan. The NodeClaim
/// controller drops those whose create has not been sent.
fn unneeded_claims(claims: &[Arc<NodeClaim>], plan: &Plan) -> HashSet<String> {
    let needed: HashSet<_> = (plan.placed.iter().chain(&plan.buffered))
        .filter_map(|it| it.claim.as_ref())
        .collect();
    let is_unneeded = |claim: &&Arc<NodeClaim>| {
        !claim.conditions().is_true(LAUNCHED)
            && !needed.contains(&claim.name_any())
            && Record::read(claim.annotations()).requested.is_some()
    };
    claims
        .iter()
        .filter(is_unneeded)
        .map(|claim| claim.name_any())
        .collect()
}

/// The pods that no purchase helps: those that fit no pool, those that fit a node and are not
/// bound, and daemons that do not fit their nodes.
fn unschedulable(
    plan: &Plan,
    snapshot: &Snapshot,
    options: &Options,
    now: Timestamp,
) -> Vec<Unschedulable> {
    let settings = &options.settings;
    let unbound = plan.placed.iter().filter_map(|placed| {
        let cause = options
            .unbound
            .cause(&placed.pod, settings.overdue_after(), now)?;
        Some(Unschedulable {
            pod: placed.pod.clone(),
            cause: Arc::new(cause),
        })
    });
    let daemons = scheduling::unfit_daemons(snapshot, settings.binding_patience, now);
    (plan.unschedulable.iter().cloned())
        .chain(unbound)
        .chain(daemons)
        .collect()
}

fn record(launch: &Launch, late_pods: &HashSet<String>, planning: Timestamp) -> Record {
    Record {
        requested: launch
            .pods
            .iter()
            .map(|pod| pod.unschedulable_since.unwrap_or(planning).min(planning))
            .min(),
        planning: Some(planning),
        ready_verdict: launch
            .pods
            .iter()
            .any(|pod| late_pods.contains(&pod.uid))
            .then_some(SloVerdict::Late),
        ..Record::default()
    }
}

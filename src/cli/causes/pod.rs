//! Why each pending pod has no node yet.

use std::collections::HashMap;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use kube::ResourceExt;

use super::claim::of_claim;
use super::diagnosis::Diagnosis;
use crate::api::NodeClaim;
use crate::api::conditions::INITIALIZED;
use crate::cli::view::ClusterView;
use crate::controllers::journal::{Outlook, follow_workloads};
use crate::model::Pod;
use crate::model::requirements::Requirements;
use crate::scheduling::{digest, planned_for};

/// The reason of a pod for which no leader has decided anything.
pub const NOT_PLANNED: &str = "NotPlanned";
/// A leader that works plans for a pod well within this time.
const PLANNED_WITHIN: SignedDuration = SignedDuration::from_secs(30);

pub struct WaitingPod<'a> {
    pub pod: &'a Pod,
    pub since: Timestamp,
    /// The claim that it waits for, or has been planned onto.
    pub claim: Option<&'a NodeClaim>,
    /// A Node that has room for it.
    pub node: Option<String>,
    /// The pool that should give it a node.
    pub pool: Option<String>,
    /// `None` if it has a `node`, or windlass has not planned for it yet.
    pub cause: Option<Diagnosis>,
}

/// The pods that need a node, and the DaemonSets' pods that do not fit theirs, oldest first.
pub fn waiting_pods(view: &ClusterView) -> Vec<WaitingPod<'_>> {
    let claims: HashMap<_, _> = view.claims().map(|it| (it.name_any(), it)).collect();
    let mut outlooks = outlooks(view);
    follow_workloads(&mut outlooks, |name| {
        (claims.get(name)).is_some_and(|claim| claim.conditions().is_true(INITIALIZED))
    });
    let mut of_claims = HashMap::new();
    let waiting = outlooks.into_iter().map(|(pod, outlook)| {
        let claim = outlook
            .claim
            .as_ref()
            .and_then(|name| claims.get(name))
            .copied();
        let claim = claim.filter(|_| outlook.cause.is_none());
        let of_claim = claim.and_then(|claim| {
            let known = of_claims.entry(claim.name_any());
            known.or_insert_with(|| of_claim(view, claim)).clone()
        });
        let since = pod.unschedulable_since.or(pod.created).unwrap_or(view.now);
        let is_neglected = outlook == Outlook::default()
            && view.now.duration_since(since) >= PLANNED_WITHIN
            && !(pod.shape.node_terms.iter()).all(Requirements::excludes_pools);
        let neglect = is_neglected.then(|| Diagnosis {
            reason: NOT_PLANNED.into(),
            message:
                "windlass has not planned for it; `windlass doctor` says whether a replica leads"
                    .into(),
            is_fault: true,
        });
        let cause = outlook
            .cause
            .as_deref()
            .map(Diagnosis::of)
            .or(of_claim)
            .or(neglect);
        let node = claim.and_then(|claim| claim.node_name()).map(String::from);
        let pool = claim.and_then(|claim| claim.pool()).map(String::from);
        WaitingPod {
            pod,
            since,
            claim,
            node: node.or(outlook.node).filter(|_| cause.is_none()),
            pool: pool.or_else(|| outlook.cause?.pool.clone()),
            cause,
        }
    });
    waiting.sorted_by_key(|it| it.since).collect()
}

/// The leader's last word on each pod. For a pod that it has not stored, that is the claim made for
/// the pod, or else the trouble of another pod of its workload.
fn outlooks(view: &ClusterView) -> Vec<(&Pod, Outlook)> {
    let stored = |pod: &Pod| {
        let wait = view.pending.get(&pod.key());
        let wait = wait.filter(|wait| pod.created <= Some(wait.since))?;
        Some(wait.steps.last()?.outlook.clone())
    };
    let staying = view.claims().filter(|claim| claim.is_staying());
    let bought: HashMap<_, _> = staying
        .flat_map(|claim| planned_for(claim).map(move |pod| (pod, claim)))
        .collect();
    let troubles: HashMap<_, _> = (view.pending.values())
        .filter_map(|wait| Some((&wait.workload, wait.steps.last()?.outlook.cause.as_ref()?)))
        .collect();
    let inferred = |pod: &Pod| {
        let claim = bought.get(&digest(pod)).map(|claim| claim.name_any());
        let cause = troubles
            .get(&pod.workload_name())
            .filter(|_| claim.is_none());
        Outlook {
            cause: cause.copied().cloned(),
            claim,
            node: None,
        }
    };
    let pending =
        (view.snapshot.pods.iter()).filter(|pod| pod.node_name.is_none() && pod.is_active());
    let outlooks = pending.filter_map(|pod| match (pod.needs_node(), stored(pod)) {
        (true, stored) => Some((&**pod, stored.unwrap_or_else(|| inferred(pod)))),
        (false, stored) => Some((&**pod, stored.filter(|_| pod.belongs_to_node())?)),
    });
    outlooks.collect()
}

//! Finds stranded pods, and plans a node for each together with the pod that it needs.
//!
//! A *follower* has a required affinity over the hostname to a *leader*. kube-scheduler binds a
//! leader with no regard for its followers, and a follower that does not fit beside it is *stranded*:
//! no purchase helps until the leader moves.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;

use super::pass::DisruptionInputs;
use super::view::{ManagedNode, ManagedNodes};
use crate::api::{annotations, labels};
use crate::model::{Owner, Pod, PodPhase, PodTerm, Snapshot};
use crate::scheduling::{Market, Plan, provision};

/// A waiting follower, and a leader of it that has a node.
#[derive(Clone)]
pub struct Pair {
    pub follower: Arc<Pod>,
    pub leader: Arc<Pod>,
}

/// The terms by which the pod must share a node with others.
pub(super) fn host_terms(pod: &Pod) -> impl Iterator<Item = &PodTerm> {
    let terms = pod.shape.affinity.iter();
    terms.filter(|term| term.required && term.topology_key == labels::HOSTNAME)
}

pub(super) fn follows(follower: &Pod, leader: &Pod, snapshot: &Snapshot) -> bool {
    let namespace = leader.namespace();
    let in_scope = |term: &PodTerm| {
        let mut spaces = snapshot.namespaces.iter().filter(|it| it.name == namespace);
        term.namespaces.iter().any(|it| it == namespace)
            || (term.namespace_selector.as_ref())
                .is_some_and(|it| it.0.is_empty() || spaces.any(|space| it.matches(&space.labels)))
    };
    host_terms(follower).any(|term| term.selector.matches(&leader.labels) && in_scope(term))
        && follower.uid != leader.uid
}

/// How many active pods of the workload have a node.
pub(super) fn bound_pods(workload: &str, snapshot: &Snapshot) -> usize {
    let bound = (snapshot.pods.iter()).filter(|pod| pod.node_name.is_some() && pod.is_active());
    bound.filter(|pod| pod.workload() == workload).count()
}

impl ManagedNodes<'_> {
    /// Checks that the leader may be evicted from this node, the pool's budgets aside.
    pub(super) fn check_leader(&self, managed: &ManagedNode, leader: &Pod) -> Result<(), String> {
        const KEY: &str = annotations::DO_NOT_DISRUPT;
        managed.check_unpaused().map_err(|hold| hold.message)?;
        let served = (managed.pods.iter())
            .filter(|pod| pod.phase != PodPhase::Finished && follows(pod, leader, self.snapshot));
        let why = if let Some(pod) = served.map(|pod| pod.key()).min() {
            format!("pod {pod} needs it where it is")
        } else if managed.node.is_protected() {
            format!("its Node has the annotation {KEY}")
        } else if leader.is_protected(self.now) {
            format!("it has the annotation {KEY}")
        } else if leader.shape.owner == Owner::None {
            "it has no controller, so nothing would create it again".into()
        } else if leader.shape.owner == Owner::Job {
            "it belongs to a Job, which would lose its progress".into()
        } else {
            let refusal = self.eviction_refusal(leader, |pdb| pdb.disruptions_allowed <= 0);
            return refusal.map_or(Ok(()), Err);
        };
        Err(why)
    }
}

/// Plans as if the leaders had been evicted. Their Nodes, and the `closed` ones, take no pods. The
/// pods that `current` launches nodes for are left out, since provisioning buys those.
pub(super) fn plan_evicted(
    pairs: &[&Pair],
    closed: impl Iterator<Item = String>,
    current: &Plan,
    (inputs, market): (&DisruptionInputs, &Market),
) -> Plan {
    let mut snapshot = inputs.snapshot.clone();
    let leaders = pairs.iter().map(|it| &it.leader).unique_by(|it| &it.uid);
    let launched = current.launches.iter().flat_map(|launch| &launch.pods);
    let launched = launched.filter(|pod| pod.node_name.is_none());
    let absent: HashSet<_> = launched.chain(leaders.clone()).map(|it| &it.uid).collect();
    snapshot.pods.retain(|pod| !absent.contains(&pod.uid));
    snapshot.buffer_pods.clear();
    snapshot.pods.extend(leaders.clone().map(|leader| {
        Arc::new(Pod {
            uid: successor_uid(leader),
            node_name: None,
            phase: PodPhase::Pending,
            unschedulable_since: Some(inputs.now),
            ..Pod::clone(leader)
        })
    }));
    let left = leaders.filter_map(|leader| leader.node_name.clone());
    let closed: HashSet<_> = closed.chain(left).collect();
    for node in (snapshot.nodes.iter_mut()).filter(|node| closed.contains(&node.name)) {
        Arc::make_mut(node).unschedulable = true;
    }
    provision(&snapshot, market, inputs.options, inputs.now)
}

/// A UID that no claim was planned for.
fn successor_uid(leader: &Pod) -> String {
    format!("after-{}", leader.uid)
}

impl Pair {
    /// The part of a [`plan_evicted`] that is the leader's node, if it takes a follower too.
    pub fn room(&self, plan: &Plan) -> Option<Plan> {
        let (uid, workload) = (successor_uid(&self.leader), self.follower.workload());
        let is_follower = |pod: &Pod| pod.uid != uid && pod.workload() == workload;
        let mut room = Plan::default();
        if let Some(leader) = plan.placed.iter().find(|it| it.pod.uid == uid) {
            let mut beside = (plan.placed.iter()).filter(|it| it.target() == leader.target());
            room.placed = vec![
                leader.clone(),
                beside.find(|it| is_follower(&it.pod))?.clone(),
            ];
        } else {
            let launch = plan.launches.iter().find(|launch| {
                launch.pods.iter().any(|pod| pod.uid == uid)
                    && launch.pods.iter().any(|pod| is_follower(pod))
            });
            room.launches.push(launch?.clone());
        }
        Some(room)
    }
}

//! Keeps each new node for the pods that were planned for it, until the others have theirs.
//!
//! kube-scheduler gives the first node to arrive whichever pods it tries first. Those that they displace
//! may suit no other node of the plan, which then stays empty while a further one is bought. So where the
//! order can matter, a node joins with a taint of its own, and its pods are given the toleration.
//!
//! A pod's `nominatedNodeName` would not do: kube-scheduler clears it with every failed attempt, and it
//! keeps no pod from the spare room of another node. Holding nodes back until all have come would make
//! every pod wait for the slowest.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::lifecycle::after;
use super::model::{DaemonSet, Node, Pod, Taint, untolerated};
use crate::api::{NodeClaim, Resources, taints};

/// A reservation costs a write for each pod, so more pods than this are left to kube-scheduler.
const MOST_PODS: usize = 2000;
/// One for the node planned for a pod, and one for that node's successor. A pod that keeps losing its
/// place shows that the plan has come apart, and more tolerations would let it take others' places.
const MOST_TICKETS: usize = 2;
/// The limit on a taint's value.
const LONGEST_VALUE: usize = 63;

/// Whether it can matter in which order nodes arrive, given the pods that wait for each.
pub fn is_fragile(nodes: &[&[Arc<Pod>]]) -> bool {
    let pods = || nodes.iter().copied().flatten();
    let alike = || {
        pods().all(|pod| pod.shape.spreads.is_empty() && pod.volume_claims.is_empty())
            && pods().map(|pod| Arc::as_ptr(&pod.shape)).all_equal()
    };
    nodes.len() > 1 && pods().count() <= MOST_PODS && !alike()
}

/// The value of a claim's taint: its name, or the end of a long one, which is the part that differs.
pub fn ticket(claim: &str) -> &str {
    let end = claim.get(claim.len().saturating_sub(LONGEST_VALUE)..);
    end.unwrap_or(claim).trim_start_matches(['-', '.'])
}

/// A claim, and a pod that waits for it.
type Place = (String, Arc<Pod>);

/// The claims whose tolerations each pod has been given, by its UID.
#[derive(Default)]
pub struct Tickets(HashMap<String, (Arc<Pod>, Vec<String>)>);

impl Tickets {
    pub fn keep(&mut self, still_waits: impl Fn(&Pod) -> bool) {
        self.0.retain(|_, (pod, _)| still_waits(pod));
    }

    /// Up to `most` of the `waiting` pods that lack their claim's toleration, taken to be given it now;
    /// and the claims that must be opened to all, because a pod of theirs gets no more.
    pub fn issue(&mut self, waiting: Vec<Place>, most: usize) -> (Vec<Place>, HashSet<String>) {
        let held = |pod: &Pod| self.0.get(&pod.uid).map_or(&[][..], |(_, claims)| claims);
        let lacking = waiting
            .into_iter()
            .filter(|(claim, pod)| !held(pod).contains(claim));
        let (spent, mut due): (Vec<_>, Vec<_>) =
            lacking.partition(|(_, pod)| held(pod).len() >= MOST_TICKETS);
        let given_up: HashSet<_> = spent.into_iter().map(|(claim, _)| claim).collect();
        due.retain(|(claim, _)| !given_up.contains(claim));
        due.truncate(most);
        for (claim, pod) in &due {
            let entry = self.0.entry(pod.uid.clone());
            entry
                .or_insert_with(|| (pod.clone(), Vec::new()))
                .1
                .push(claim.clone());
        }
        (due, given_up)
    }
}

pub fn toleration(claim: &str) -> core::Toleration {
    core::Toleration {
        key: Some(taints::RESERVED.into()),
        operator: Some("Equal".into()),
        value: Some(ticket(claim).into()),
        effect: Some(taints::NO_SCHEDULE.into()),
        ..core::Toleration::default()
    }
}

/// The taint for a claim's Node. There is none if it could keep away a daemon that the node's own pods
/// wait for: the owner of a startup taint, or a device plugin.
pub fn taint(
    claim: &NodeClaim,
    node: &Node,
    daemons: &[Arc<DaemonSet>],
    now: Timestamp,
) -> Option<core::Taint> {
    let taint = core::Taint {
        key: taints::RESERVED.into(),
        value: Some(ticket(&claim.name_any()).into()),
        effect: taints::NO_SCHEDULE.into(),
        time_added: Some(Time(now)),
    };
    let requests = Resources::from_quantities(&claim.spec.resources.requests);
    if claim.spec.startup_taints.is_empty() && requests.extended().next().is_none() {
        return Some(taint);
    }
    let mut labels = claim.labels().clone();
    labels.extend(node.labels.clone());
    let lasting = claim.spec.taints.iter().map(Taint::from_api).collect_vec();
    let kept_away = |daemon: &Arc<DaemonSet>| {
        daemon.runs_on(&labels, &lasting)
            && untolerated(&[Taint::from_api(&taint)], &daemon.shape.tolerations, false).is_some()
    };
    (!daemons.iter().any(kept_away)).then_some(taint)
}

/// The ticket for which a Node is reserved, unless that has lasted as long as it may, or is of unknown age.
pub fn in_force(node: &Node, limit: Duration, now: Timestamp) -> Option<&str> {
    let taint = node
        .taints
        .iter()
        .find(|taint| taint.key == taints::RESERVED)?;
    let added = taint.time_added.as_ref()?.0;
    let current = added <= after(now, limit) && now < after(added, limit);
    taint.value.as_deref().filter(|_| current)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use windlass_sim::manifests::{daemon_set, deployment, pod, pool};

    use super::*;
    use crate::api::labels::ZONE;
    use crate::plan::fixtures::World;

    fn workload(name: &str, replicas: usize, cpu: &str, spec: Value) -> Value {
        deployment(name, replicas, cpu, json!({"template": {"spec": spec}}))
    }

    #[test]
    fn only_several_nodes_for_pods_that_differ_or_spread_are_fragile() {
        let fragile = |workloads: &[Value]| {
            let plan = World::new([&[pool("small", json!({}))], workloads].concat()).plan();
            is_fragile(
                &plan
                    .launches
                    .iter()
                    .map(|launch| &launch.pods[..])
                    .collect_vec(),
            )
        };
        let plain = |name, replicas, cpu| workload(name, replicas, cpu, json!({}));
        let spread = json!({"maxSkew": 2, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {}});
        assert!(fragile(&[plain("a", 2, "1"), plain("b", 2, "500m")]));
        assert!(fragile(&[workload(
            "a",
            4,
            "1",
            json!({"topologySpreadConstraints": [spread]})
        )]));
        assert!(!fragile(&[plain("a", 9, "500m")]));
        assert!(!fragile(&[plain("a", 1, "1"), plain("b", 1, "500m")]));
        assert!(!fragile(&[
            plain("a", MOST_PODS, "100m"),
            plain("b", 1, "500m")
        ]));
    }

    #[test]
    fn a_reserved_node_is_still_room_for_any_pod_and_its_toleration_changes_no_shape() {
        let mut world = World::new([pool("small", json!({})), workload("a", 1, "1", json!({}))]);
        world.settle();
        let (claim, now) = (world.claim("small-0001").clone(), world.now);
        let node = world.node("small-0001");
        node.taints
            .extend(taint(&claim, &Node::default(), &[], now));
        let limit = Duration::from_secs(60);
        let node = &*node;
        let holder = |seconds| in_force(node, limit, now + Duration::from_secs(seconds));
        assert_eq!([holder(59), holder(60)], [Some("small-0001"), None]);

        world.apply([workload("b", 1, "100m", json!({}))]);
        let plan = world.plan();
        assert_eq!((plan.placed.len(), plan.launches.len()), (1, 0));

        let shape =
            |spec| Pod::from_api(&serde_json::from_value(pod("p", "1", spec)).unwrap()).shape;
        assert_eq!(
            shape(json!({"tolerations": [toleration("small-0001")]})),
            shape(json!({}))
        );
    }

    #[test]
    fn a_node_is_not_reserved_against_a_daemon_that_it_may_wait_for() {
        let reserved = |template: Value, daemon: Value| {
            let mut world = World::new([
                pool("small", json!({"template": {"spec": template}})),
                daemon_set("agent", "0", json!({"template": {"spec": daemon}})),
                workload("a", 1, "1", json!({})),
            ]);
            world.launch();
            let snapshot = &world.snapshot;
            taint(
                &snapshot.claims[0],
                &Node::default(),
                &snapshot.daemon_sets,
                world.now,
            )
            .is_some()
        };
        let startup = || json!({"startupTaints": [{"key": "agent", "effect": "NoSchedule"}]});
        assert!(reserved(json!({}), json!({})));
        assert!(!reserved(
            startup(),
            json!({"tolerations": [{"key": "agent", "operator": "Exists"}]})
        ));
        assert!(reserved(
            startup(),
            json!({"tolerations": [{"operator": "Exists"}]})
        ));
        assert!(reserved(
            startup(),
            json!({"nodeSelector": {"other": "nodes"}})
        ));
    }

    #[test]
    fn a_pod_is_patched_twice_at_most_and_its_third_node_is_opened_to_all() {
        let world = World::new([workload("a", 2, "1", json!({}))]);
        let (mut tickets, pods) = (Tickets::default(), &world.snapshot.pods);
        let mut issue = |claim: &str, count: usize| {
            let waiting = pods[..count]
                .iter()
                .map(|pod| (claim.to_owned(), pod.clone()));
            let (due, given_up) = tickets.issue(waiting.collect(), 9);
            (due.len(), given_up.contains(claim))
        };
        assert_eq!(
            [
                issue("x", 1),
                issue("x", 1),
                issue("y", 1),
                issue("z", 2),
                issue("x", 2)
            ],
            [(1, false), (0, false), (1, false), (0, true), (1, false)]
        );
    }

    #[test]
    fn a_long_name_gives_a_valid_value_that_keeps_its_end() {
        let name = format!("pool-{}-x7k2p", "a".repeat(56));
        assert_eq!(ticket(&name), &name["pool-".len()..]);
    }
}

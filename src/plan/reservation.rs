//! Keeps each new node for the pods that were planned for it, until the others have theirs.
//!
//! kube-scheduler gives the first node to arrive whichever pods it tries first. Those that they displace
//! may suit no other node of the plan, which then stays empty while a further one is bought. So where the
//! order can matter, a node joins with a taint of its own, and its pods are given the toleration.
//!
//! A pod's `nominatedNodeName` would not do: kube-scheduler clears it with every failed attempt, and it
//! keeps no pod from the spare room of another node. Holding nodes back until all have come would make
//! every pod wait for the slowest.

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
    fn a_long_name_gives_a_valid_value_that_keeps_its_end() {
        let name = format!("pool-{}-x7k2p", "a".repeat(56));
        assert_eq!(ticket(&name), &name["pool-".len()..]);
    }
}

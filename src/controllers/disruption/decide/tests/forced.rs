//! Spot evictions, dead nodes and repair.

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::*;
use crate::api::conditions::INITIALIZED;
use crate::api::{Reason, annotations};
use crate::controllers::disruption::decide::forced::{Forced, NodeHealthCounts, decide};
use crate::controllers::nodeclaim::decide::drain;
use crate::model::{DoNotDisrupt, NodeCondition, Owner, PodPhase};

impl Rig {
    pub(super) fn condition(
        &mut self,
        node: &str,
        kind: &str,
        status: Option<bool>,
        message: &str,
    ) {
        let since = Some(self.world.now);
        let conditions = &mut self.world.node(node).conditions;
        conditions.retain(|condition| condition.kind != kind);
        conditions.push(NodeCondition {
            kind: kind.into(),
            status,
            reason: String::new(),
            message: message.into(),
            since,
        });
    }

    pub(super) fn forced(&self, unhealthy: usize) -> Forced {
        let (snapshot, health) = (
            &self.world.snapshot,
            NodeHealthCounts {
                nodes: 11,
                unhealthy,
            },
        );
        decide(
            &snapshot.claims[0],
            Some(&snapshot.nodes[0]),
            || snapshot.pods.clone(),
            || health,
            (&self.settings, self.switches, &snapshot.pauses),
            self.world.now,
        )
    }

    pub(super) fn removal(&self, unhealthy: usize) -> Option<(Reason, Option<Timestamp>)> {
        if let Forced::Remove(cause, deadline) = self.forced(unhealthy) {
            Some((cause.reason, deadline))
        } else {
            None
        }
    }
}

#[test]
fn only_a_claim_without_a_pool_is_simply_deleted_at_its_age() {
    let mut rig = full_nodes(1, json!({}));
    assert_eq!(rig.forced(0), Forced::Wait(None));
    rig.world
        .claim("main-0001")
        .labels_mut()
        .remove(labels::NODEPOOL);
    assert_eq!(
        rig.forced(0),
        Forced::Wait(Some(rig.world.now + Duration::from_secs(720 * HOUR)))
    );
    rig.world.advance(720 * HOUR);
    assert_eq!(rig.removal(0), Some((Reason::Expired, None)));
    rig.switches.launches_suspended = true;
    assert_eq!(rig.removal(0), None);
}

#[test]
fn a_spot_notice_gives_the_time_left_whatever_else_is_going_on() {
    for (message, seconds) in [
        (
            "Preempt Scheduled: Mon, 05 Jan 2026 12:00:25 GMT. For more information, see the portal",
            25,
        ),
        ("Preempt Scheduled: 2026-01-05T12:00:40Z.", 40),
        ("Preempt Scheduled: Tue, 99 Jan 2026 12:00:25 GMT", 30),
        ("Preempt Started", 0),
        ("", 30),
    ] {
        let mut rig = full_nodes(1, json!({}));
        rig.switches.launches_suspended = true;
        rig.condition("main-0001", "PreemptionScheduled", Some(true), message);
        assert_eq!(
            rig.removal(11),
            Some((
                Reason::SpotEviction,
                Some(rig.world.now + Duration::from_secs(seconds))
            )),
            "{message}"
        );
    }
}

#[test]
fn repair_needs_its_gate_its_toleration_and_a_mostly_healthy_pool() {
    let mut rig = full_nodes(1, json!({}));
    rig.condition("main-0001", "Ready", None, "");
    rig.world.advance(10 * MINUTE - 1);
    rig.switches.repair = true;
    assert_eq!(
        rig.forced(1),
        Forced::Wait(Some(rig.world.now + Duration::from_secs(1)))
    );
    rig.world.advance(1);
    assert_eq!(
        rig.removal(3),
        Some((Reason::Unhealthy, Some(rig.world.now)))
    );
    assert!(matches!(rig.forced(4), Forced::RepairPaused(_)));
    rig.condition("main-0001", "Ready", Some(true), "");
    rig.condition(
        "main-0001",
        "kubernetes.azure.com/NodeHealthy",
        Some(false),
        "",
    );
    assert!(rig.removal(1).is_some());
    rig.switches.repair = false;
    assert_eq!(rig.removal(1), None);
}

/// Field case: a spot eviction notice. The clock stands still, so no step waits for a timer.
#[test]
fn half_a_pool_under_notice_drains_and_is_replaced_at_once_whatever_the_budget() {
    let mut rig = full_nodes(10, json!({"budgets": [{"nodes": "0"}]}));
    let (now, grace) = (rig.world.now, Duration::from_secs(20));
    for (n, name) in rig.names()[..5].iter().enumerate() {
        rig.condition(name, "PreemptionScheduled", Some(true), "");
        Arc::make_mut(&mut rig.pod_on(name).shape).termination_grace = grace;
        let (claim, node) = (&rig.world.snapshot.claims[n], &rig.world.snapshot.nodes[n]);
        let health = || NodeHealthCounts {
            nodes: 10,
            unhealthy: 5,
        };
        let rules = (&rig.settings, rig.switches, &*rig.world.snapshot.pauses);
        let Forced::Remove(_, Some(deadline)) =
            decide(claim, Some(node), Vec::new, health, rules, now)
        else {
            panic!("{name} stays");
        };
        let claim = rig.world.claim(name);
        claim.metadata.deletion_timestamp = Some(Time(now));
        claim.annotations_mut().insert(
            annotations::TERMINATION_TIMESTAMP.into(),
            deadline.to_string(),
        );
        let pods = [Arc::new(rig.pod_on(name).clone())];
        assert_eq!(
            drain::next(&pods, &[], &Default::default(), Some(deadline), now).evict,
            pods
        );
    }
    assert_eq!(rig.world.plan().launches.len(), 5);

    // A protected pod goes too, as late as leaves it its grace period, and so needs a node as well.
    rig.pod_on("main-0001").do_not_disrupt = DoNotDisrupt::Always;
    assert_eq!(rig.world.plan().launches.len(), 5);
    let pods = [Arc::new(rig.pod_on("main-0001").clone())];
    let deadline = rig.world.claim("main-0001").drain_deadline();
    let deleted = |seconds| {
        drain::next(
            &pods,
            &[],
            &Default::default(),
            deadline,
            now + Duration::from_secs(seconds),
        )
        .delete
    };
    assert_eq!(
        (deleted(9), deleted(10)),
        (vec![], vec![(pods[0].clone(), grace)])
    );
}

#[test]
fn an_advisory_removes_nothing_until_it_turns_into_a_notice() {
    for message in [
        "SpotRebalanceRecommendation Advisory",
        "SpotRebalanceRecommendation Advisory: Mon, 05 Jan 2026 12:00:25 GMT. Preempt Scheduled may follow",
        "Präventiv: words that AKS has not used before",
    ] {
        let mut rig = full_nodes(3, json!({}));
        rig.switches.repair = true;
        rig.condition("main-0001", "PreemptionScheduled", Some(true), message);
        assert_eq!((rig.run(HOUR), rig.removal(0)), (0, None), "{message}");

        // The status stays True, so the condition keeps its old time.
        let notice = rig.world.node("main-0001").conditions.last_mut().unwrap();
        notice.message = "Preempt Scheduled".into();
        let deadline = rig.world.now + Duration::from_secs(30);
        assert_eq!(rig.removal(0), Some((Reason::SpotEviction, Some(deadline))));
    }
}

#[test]
fn a_dead_node_goes_without_the_gate_once_kubernetes_has_given_up_on_its_pods() {
    type Change = fn(&mut Pod, Timestamp);
    let evicted: Change = |pod, now| pod.deleted = Some(now + Duration::from_secs(20));
    // The Ready status and what became of the pod; the seconds that the drain gets.
    let cases: [(_, Change, _); 5] = [
        (None, |_, _| {}, None),
        (None, evicted, Some(0)),
        (Some(false), evicted, Some(20)),
        (None, |pod, _| pod.phase = PodPhase::Finished, Some(0)),
        (
            None,
            |pod, _| Arc::make_mut(&mut pod.shape).owner = Owner::DaemonSet("logs".into()),
            Some(0),
        ),
    ];
    for (n, (status, change, seconds)) in cases.into_iter().enumerate() {
        for gate in [false, true] {
            let mut rig = full_nodes(1, json!({"budgets": [{"nodes": "0"}]}));
            rig.switches.repair = gate;
            rig.condition("main-0001", "Ready", status, "");
            let due = rig.world.now + Duration::from_secs(10 * MINUTE);
            change(rig.pod_on("main-0001"), due);
            rig.world.advance(10 * MINUTE - 1);
            assert_eq!(rig.forced(11), Forced::Wait(Some(due)), "case {n}");
            rig.world.advance(1);
            let deadline = seconds.map(|seconds| Some(due + Duration::from_secs(seconds)));
            assert_eq!(
                rig.removal(11),
                deadline.map(|at| (Reason::Unhealthy, at)),
                "case {n}"
            );
        }
    }
}

#[test]
fn a_node_that_never_initialized_is_dead_too_but_gets_time_to_join() {
    for (toleration, status, dead_after) in
        [(600, Some(false), 600), (5, Some(false), 60), (5, None, 5)]
    {
        let mut rig = full_nodes(1, json!({}));
        rig.settings.repair_toleration = Duration::from_secs(toleration);
        rig.world.snapshot.pods.clear();
        let claim = rig.world.claim("main-0001");
        claim
            .status
            .as_mut()
            .unwrap()
            .conditions
            .remove(INITIALIZED);
        rig.condition("main-0001", "Ready", status, "");
        rig.world.advance(dead_after - 1);
        assert_eq!(rig.removal(0), None);
        rig.world.advance(1);
        assert_eq!(
            rig.removal(0),
            Some((Reason::Unhealthy, Some(rig.world.now)))
        );
    }
}

#[test]
fn a_node_that_aks_repairs_in_time_stays() {
    let mut rig = full_nodes(1, json!({}));
    rig.world.snapshot.pods.clear();
    // AKS reboots it after five minutes, and its kubelet then needs a while to be Ready.
    for (status, minutes) in [(None, 7), (Some(false), 4), (Some(true), 60)] {
        rig.condition("main-0001", "Ready", status, "");
        rig.world.advance(minutes * MINUTE);
        assert_eq!(rig.removal(1), None);
    }
}

use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::*;
use crate::api::{Reason, annotations};
use crate::plan::disruption::forced::{Forced, Health, decide};
use crate::plan::lifecycle::drain;
use crate::plan::model::{DoNotDisrupt, NodeCondition};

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

    fn forced(&self, unhealthy: usize) -> Forced {
        let (snapshot, health) = (
            &self.world.snapshot,
            Health {
                nodes: 11,
                unhealthy,
            },
        );
        decide(
            &snapshot.claims[0],
            Some(&snapshot.nodes[0]),
            || health,
            (&self.settings, self.switches),
            self.world.now,
        )
    }

    fn removal(&self, unhealthy: usize) -> Option<(Reason, Option<Timestamp>)> {
        if let Forced::Remove(cause, deadline) = self.forced(unhealthy) {
            Some((cause.reason, deadline))
        } else {
            None
        }
    }
}

#[test]
fn a_node_expires_at_its_age_unless_nothing_could_replace_it() {
    let mut rig = fleet(1, json!({}));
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
        ("not before 2026-01-05T12:00:40Z.", 40),
        ("Tue, 99 Jan 2026 12:00:25 GMT", 30),
        ("", 30),
    ] {
        let mut rig = fleet(1, json!({}));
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
    let mut rig = fleet(1, json!({}));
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
    let mut rig = fleet(10, json!({"budgets": [{"nodes": "0"}]}));
    let (now, grace) = (rig.world.now, Duration::from_secs(20));
    for (n, name) in rig.names()[..5].iter().enumerate() {
        rig.condition(name, "PreemptionScheduled", Some(true), "");
        Arc::make_mut(&mut rig.pod_on(name).shape).termination_grace = grace;
        let (claim, node) = (&rig.world.snapshot.claims[n], &rig.world.snapshot.nodes[n]);
        let health = || Health {
            nodes: 10,
            unhealthy: 5,
        };
        let rules = (&rig.settings, rig.switches);
        let Forced::Remove(_, Some(deadline)) = decide(claim, Some(node), health, rules, now)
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
        assert_eq!(drain::next(&pods, &[], Some(deadline), now).evict, pods);
    }
    assert_eq!(rig.world.plan().launches.len(), 5);

    // A protected pod goes too, as late as leaves it its grace period, and so needs a node as well.
    rig.pod_on("main-0001").do_not_disrupt = DoNotDisrupt::Always;
    assert_eq!(rig.world.plan().launches.len(), 5);
    let pods = [Arc::new(rig.pod_on("main-0001").clone())];
    let deadline = drain::deadline(rig.world.claim("main-0001"));
    let deleted =
        |seconds| drain::next(&pods, &[], deadline, now + Duration::from_secs(seconds)).delete;
    assert_eq!(
        (deleted(9), deleted(10)),
        (vec![], vec![(pods[0].clone(), grace)])
    );
}

//! The replacement of nodes that reach `expireAfter`.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windlass_sim::manifests::pdb;

use super::*;
use crate::api::Period;
use crate::api::annotations::DO_NOT_DISRUPT;
use crate::controllers::disruption::decide::DisruptionStatuses;
use crate::model::DoNotDisrupt;

/// Nodes of one burst, which took 90 s to boot and expire `left` seconds from now.
pub(super) fn burst(nodes: usize, budgets: Value, left: u64) -> Rig {
    let mut rig = full_nodes(nodes, json!({ "budgets": budgets }));
    let created = Time(rig.world.now - rig.boot);
    for name in rig.names() {
        rig.world.claim(&name).metadata.creation_timestamp = Some(created.clone());
    }
    rig.world.advance(720 * HOUR - 90 - left);
    rig.deletion = Duration::from_secs(60);
    rig
}

#[test]
fn a_burst_is_replaced_first_within_the_budget_and_is_gone_about_on_time() {
    for (budgets, at_once) in [
        (json!([{"nodes": "10%"}]), 1),
        (json!([{"nodes": "2"}]), 2),
        (json!([{"nodes": "100%"}]), 6),
        (json!([{"nodes": "0"}]), 1),
        (json!([{"nodes": "6", "reasons": ["Drifted"]}]), 1),
    ] {
        let mut rig = burst(6, budgets.clone(), HOUR);
        assert_eq!(rig.run(40 * MINUTE), 0, "{budgets}");
        assert_eq!(
            rig.run_without_outage(20 * MINUTE),
            6 + at_once,
            "{budgets}"
        );
        assert_eq!(
            (rig.originals().len(), rig.names().len(), rig.evictions),
            (0, 6, 6),
            "{budgets}"
        );
        assert!(rig.done().iter().all(|it| it.method == Method::Expiry));
    }
}

#[test]
fn no_node_loses_more_than_half_of_its_life() {
    let mut rig = full_nodes(100, json!({"budgets": [{"nodes": "1"}]}));
    for name in rig.names() {
        rig.world.claim(&name).spec.expire_after = Period::from_secs(10 * MINUTE);
    }
    assert_eq!((rig.run(5 * MINUTE - 5), rig.run(15)), (0, 1));
}

#[test]
fn a_node_that_is_not_ready_does_not_stop_expiry() {
    let mut rig = burst(3, json!([{"nodes": "1"}]), 0);
    rig.condition("main-0003", "Ready", None, "");
    assert_eq!(rig.run(MINUTE), 1);
}

#[test]
fn protections_hold_an_expired_node_unless_the_user_wrote_a_grace_period() {
    let protections: [(fn(&mut Rig), _, _); 3] = [
        (
            |rig| rig.pod_on("main-0001").do_not_disrupt = DoNotDisrupt::Always,
            HoldReason::DoNotDisrupt,
            false,
        ),
        (
            |rig| rig.world.apply([pdb("web", json!({"maxUnavailable": 0}))]),
            HoldReason::PodDisruptionBudget,
            false,
        ),
        (
            |rig| {
                _ = rig
                    .world
                    .node("main-0001")
                    .annotations
                    .insert(DO_NOT_DISRUPT.into(), "true".into())
            },
            HoldReason::DoNotDisrupt,
            true,
        ),
    ];
    for (protect, why, outlasts_grace) in protections {
        for grace in [None, Some(Period::from_secs(60))] {
            let mut rig = burst(1, json!([]), HOUR);
            let stays = grace.is_none() || outlasts_grace;
            rig.world.claim("main-0001").spec.termination_grace_period = grace;
            protect(&mut rig);
            assert_eq!(rig.run(HOUR - 5), 0, "not before its time");
            rig.assert_held("main-0001", why, "");
            let claim = rig.world.claim("main-0001").clone();
            assert_eq!(
                DisruptionStatuses::new(&rig.world.snapshot, [], rig.world.now)
                    .of(&claim)
                    .reason,
                why.to_string()
            );
            rig.run_without_outage(HOUR);
            assert_eq!(rig.originals().len(), usize::from(stays), "{why}");
        }
    }
}

#[test]
fn an_expired_node_stays_while_no_replacement_can_be_had() {
    let mut rig = burst(1, json!([]), 0);
    rig.boot = Duration::from_secs(100 * HOUR);
    assert_eq!(rig.run_without_outage(2 * HOUR), 2);
    assert_eq!((rig.evictions, rig.marked()), (0, 0));

    let mut rig = burst(1, json!([]), 0);
    rig.switches.launches_suspended = true;
    assert_eq!(rig.run(HOUR), 0);
    rig.assert_held("main-0001", HoldReason::LaunchesSuspended, "it has expired");
}

#[test]
fn a_static_pool_expires_one_for_one() {
    let mut rig = burst(4, json!([{"nodes": "2"}]), 0);
    rig.pool().spec.replicas = Some(4);
    assert_eq!(rig.run_without_outage(HOUR), 6);
    assert_eq!((rig.originals().len(), rig.names().len()), (0, 4));
}

//! The replacement of drifted nodes.

use super::drift::shared;
use super::*;
use crate::api::{Period, annotations};
use crate::controllers::disruption::decide::{DisruptionPass, DisruptionWrite, Disruptor, budget};
use crate::model::DoNotDisrupt;

#[test]
fn a_roll_keeps_within_its_budget_and_moves_each_pod_once() {
    let mut rig = full_nodes(20, json!({"budgets": [{"nodes": "4"}]})).imaged();
    rig.publish(shared("s", "2"));
    for _ in 0..120 {
        rig.run(5);
        assert!(
            rig.marked() <= 4 && rig.all_running(),
            "a replacement is ready before its node goes"
        );
    }
    assert_eq!(
        (rig.drifted(), rig.names().len(), rig.evictions),
        (0, 20, 20)
    );
}

#[test]
fn a_large_roll_goes_in_rounds_although_replacements_raise_its_budget() {
    let mut rig = full_nodes(200, json!({"budgets": [{"nodes": "10%"}]})).imaged();
    rig.deletion = std::time::Duration::from_secs(40);
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(2 * MINUTE), 20);
    rig.assert_held("main-0199", HoldReason::Budget, "wait to go together");
    assert_eq!(rig.run(25 * MINUTE), 20);
    assert_eq!((rig.drifted(), rig.evictions), (0, 200));
}

/// Field case: a new image on a weekday. The class's own tests hold the image back until the window.
#[test]
fn a_budget_for_the_window_paces_the_roll_inside_it_and_the_default_does_after() {
    let window =
        json!({"nodes": "1", "reasons": ["Drifted"], "schedule": "0 3 * * 6", "duration": "2h"});
    let mut rig = full_nodes(6, json!({ "budgets": [window] })).imaged();
    let now = rig.world.now;
    assert_eq!(budget::warnings(rig.pool(), now).len(), 1);
    for day in ["06", "07", "08"] {
        rig.world.now = format!("2026-01-{day}T12:00:00Z").parse().unwrap();
        rig.disruptor = Disruptor::default();
        assert_eq!(rig.run(MINUTE), 0);
    }
    rig.world.now = "2026-01-10T04:55:00Z".parse().unwrap();
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(5 * MINUTE - 5), 1);
    assert_eq!(rig.run(15 * MINUTE), 1);
    assert_eq!(rig.drifted(), 0);
}

#[test]
fn replacements_that_come_up_drifted_stop_the_roll_until_the_goal_changes() {
    let mut rig = full_nodes(10, json!({"budgets": [{"nodes": "2"}]})).imaged();
    rig.forced_image = Some(shared("s", "1"));
    rig.publish(shared("s", "2"));
    rig.run(6 * HOUR);
    assert_eq!(
        (rig.undone().len(), rig.evictions, rig.names().len()),
        (2, 0, 10)
    );
    rig.assert_held("main-0009", HoldReason::ReplacementsDrift, "ImageDrift");
    assert_eq!(
        rig.events
            .iter()
            .filter(|event| matches!(event, DisruptionEvent::DriftStopped(..)))
            .count(),
        1
    );

    rig.forced_image = None;
    rig.publish(shared("s", "3"));
    rig.run(HOUR);
    assert_eq!(rig.drifted(), 0);
}

#[test]
fn a_restart_uses_the_replacement_that_is_on_its_way() {
    let mut rig = full_nodes(1, json!({})).imaged();
    rig.publish(shared("s", "2"));
    rig.run(30);
    rig.disruptor = Disruptor::default();
    rig.run(10 * MINUTE);
    assert_eq!(rig.names(), ["main-new0000"]);
}

#[test]
fn a_grace_period_overrides_a_pods_protection_but_not_a_nodes() {
    let mut rig = full_nodes(3, json!({})).imaged();
    for name in ["main-0002", "main-0003"] {
        rig.world.claim(name).spec.termination_grace_period = Some(Period::from_secs(60));
    }
    rig.names()
        .iter()
        .for_each(|name| rig.pod_on(name).do_not_disrupt = DoNotDisrupt::Always);
    rig.world
        .node("main-0003")
        .annotations
        .insert(annotations::DO_NOT_DISRUPT.into(), "true".into());
    rig.publish(shared("s", "2"));
    rig.run(10 * MINUTE);
    assert_eq!(rig.names(), ["main-0001", "main-0003", "main-new0000"]);
}

#[test]
fn a_static_pool_replaces_first_if_its_limit_leaves_room() {
    let mut rig = full_nodes(2, json!({})).imaged();
    rig.pool().spec.replicas = Some(2);
    rig.pool().spec.limits = serde_json::from_value(json!({"nodes": "2"})).unwrap();
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(10 * MINUTE), 0);
    rig.assert_held("main-0001", HoldReason::PodsDoNotFit, "LimitsExceeded");
    rig.pool().spec.limits = serde_json::from_value(json!({"nodes": "3"})).unwrap();
    assert_eq!(rig.run(MINUTE), 1);
    rig.run(10 * MINUTE);
    assert_eq!((rig.drifted(), rig.names().len()), (0, 2));
}

#[test]
fn nothing_is_replaced_without_a_place_for_its_pods_or_the_right_to_launch() {
    let mut rig = full_nodes(1, json!({}));
    rig.allow(&["Standard_Unheard_v9"]);
    assert_eq!(rig.run(10 * MINUTE), 0);
    rig.assert_held("main-0001", HoldReason::PodsDoNotFit, "default/web-0");
    rig.allow(&["Standard_D4s_v5"]);
    rig.switches.launches_suspended = true;
    assert_eq!(rig.run(10 * MINUTE), 0);
    rig.assert_held("main-0001", HoldReason::LaunchesSuspended, "PROVISION_MODE");
}

#[test]
fn a_budget_of_zero_stops_the_moves_that_have_not_begun_to_drain() {
    let mut rig = full_nodes(2, json!({})).imaged();
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(30), 2);
    rig.pool().spec.disruption.budgets[0].nodes = "0".into();
    rig.run(HOUR);
    assert_eq!((rig.undone().len(), rig.marked(), rig.evictions), (2, 0, 0));
    rig.pool().spec.disruption.budgets[0].nodes = "100%".into();
    rig.run(HOUR);
    assert_eq!(
        (rig.drifted(), rig.names().len(), rig.all_running()),
        (0, 2, true)
    );
}

/// One drifted node of `main`, whose pod would get its next node from `preferred`.
fn outweighed() -> Rig {
    let mut rig = full_nodes(1, json!({})).imaged();
    let preferred = json!({"weight": 10, "disruption": {"consolidateAfter": "Never"}});
    rig.world.apply([pool("preferred", preferred)]);
    rig.publish(shared("s", "2"));
    rig
}

#[test]
fn a_restart_uses_a_replacement_that_comes_from_another_pool() {
    let mut rig = outweighed();
    rig.run(30);
    rig.disruptor = Disruptor::default();
    rig.run(10 * MINUTE);
    assert_eq!(rig.names(), ["preferred-new0000"]);
}

#[test]
fn no_more_is_launched_in_another_pool_whose_replacements_come_up_drifted() {
    let mut rig = outweighed();
    rig.forced_image = Some(shared("s", "1"));
    rig.run(6 * HOUR);
    assert_eq!(rig.names(), ["main-0001", "preferred-new0000"]);
    rig.assert_held(
        "main-0001",
        HoldReason::ReplacementsDrift,
        "NodePool preferred",
    );
}

#[test]
fn a_roll_leaves_a_pool_as_evenly_over_its_zones_as_it_was() {
    for budget in ["1", "100%"] {
        let mut rig = full_nodes(6, json!({"budgets": [{"nodes": budget}]})).imaged();
        rig.publish(shared("s", "2"));
        rig.run(20 * MINUTE);
        let claims = rig.world.snapshot.claims.iter();
        let zones = claims.counts_by(|claim| claim.label(labels::ZONE));
        assert_eq!(
            (rig.drifted(), zones.into_values().collect_vec()),
            (0, vec![2; 3]),
            "{budget}"
        );
    }
}

#[test]
fn the_rest_between_passes_grows_with_the_cluster_unless_a_move_is_under_way() {
    let rest = |rig: &Rig, pass: &DisruptionPass, took, claims| {
        let took = std::time::Duration::from_millis(took);
        let rest = rig.disruptor.rest(pass, took, claims, &rig.settings);
        rest.as_millis()
    };
    let (mut rig, mut pass) = (full_nodes(1, json!({})).imaged(), DisruptionPass::default());
    let idle = [10, 1000, 5000, 50_000].map(|claims| rest(&rig, &pass, 1, claims));
    assert_eq!(idle, [200, 2000, 10_000, 10_000]);
    assert_eq!(rest(&rig, &pass, 500, 1000), 4500);

    rig.publish(shared("s", "2"));
    rig.run(30);
    assert_eq!(rest(&rig, &pass, 100, 5000), 900);
    pass.writes
        .push(DisruptionWrite::Unmark("main-0001".into()));
    assert_eq!(rest(&rig, &pass, 100, 5000), 200);
}

#[test]
fn a_move_waits_for_the_answer_to_its_replacements_create() {
    let mut rig = full_nodes(1, json!({}));
    rig.edit_template();
    rig.run(30);
    rig.world.snapshot.claims.pop();
    rig.disruptor.unanswered.insert("main-new0000".into());
    rig.run_pass();
    assert_eq!((rig.marked(), rig.undone().len()), (1, 0));
    rig.disruptor.unanswered.clear();
    rig.run_pass();
    assert_eq!((rig.marked(), rig.undone().len()), (0, 1));
}

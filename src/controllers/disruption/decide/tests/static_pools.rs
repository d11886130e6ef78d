//! Scale-in and replacement in static pools.

use windlass_sim::manifests::pdb;

use super::*;
use crate::api::annotations::DO_NOT_DISRUPT;
use crate::model::DoNotDisrupt;

/// Four static nodes with a pod each, lowered to `replicas`, and a dynamic pool that can take the pods.
pub(super) fn lowered_to(replicas: i64, budget: &str) -> Rig {
    let mut rig = full_nodes(4, json!({"budgets": [{"nodes": budget}]}));
    rig.pool().spec.replicas = Some(replicas);
    rig.world.apply([pool("other", json!({}))]);
    rig
}

#[test]
fn nodes_with_pods_are_given_up_within_the_budget_once_their_pods_have_another() {
    for (budget, at_once) in [("1", 1), ("100%", 3)] {
        let mut rig = lowered_to(1, budget);
        assert_eq!(rig.run_without_outage(HOUR), 4 + at_once);
        assert_eq!(
            (rig.originals().len(), rig.names().len(), rig.evictions),
            (1, 4, 3)
        );
    }
}

#[test]
fn scale_in_waits_for_every_protection_and_says_which() {
    type Protect = fn(&mut Rig, &str);
    let protections: [(Protect, _); 4] = [
        (
            |rig, node| {
                _ = rig
                    .world
                    .node(node)
                    .annotations
                    .insert(DO_NOT_DISRUPT.into(), "true".into())
            },
            HoldReason::DoNotDisrupt,
        ),
        (
            |rig, node| rig.pod_on(node).do_not_disrupt = DoNotDisrupt::Always,
            HoldReason::DoNotDisrupt,
        ),
        (
            |rig, _| rig.world.apply([pdb("web", json!({"maxUnavailable": 0}))]),
            HoldReason::PodDisruptionBudget,
        ),
        (
            |rig, _| rig.pool().spec.disruption.budgets[0].nodes = "0".into(),
            HoldReason::Budget,
        ),
    ];
    for (protect, why) in protections {
        let mut rig = lowered_to(2, "100%");
        rig.names().iter().for_each(|name| protect(&mut rig, name));
        assert_eq!(rig.run(HOUR), 0, "{why}");
        rig.assert_held("main-0001", why, "");
    }
}

#[test]
fn only_the_unprotected_nodes_go_even_if_their_pods_fit_nowhere() {
    let mut rig = full_nodes(4, json!({}));
    rig.pool().spec.replicas = Some(0);
    rig.pod_on("main-0001").do_not_disrupt = DoNotDisrupt::Always;
    rig.run(HOUR);
    assert_eq!(rig.names(), ["main-0001"]);
}

#[test]
fn raising_the_count_again_undoes_the_move() {
    let mut rig = lowered_to(3, "100%");
    assert_eq!(rig.run(30), 1);
    rig.pool().spec.replicas = Some(4);
    rig.run(HOUR);
    assert_eq!(
        (rig.undone(), rig.evictions),
        (vec!["the pool needs the node again"], 0)
    );
}

#[test]
fn a_replacement_is_in_the_zone_of_the_node_that_it_replaces() {
    let mut rig = full_nodes(4, json!({"budgets": [{"nodes": "1"}]}));
    rig.pool().spec.replicas = Some(4);
    let zones = |rig: &Rig| {
        let claims = rig.world.snapshot.claims.iter();
        claims
            .map(|claim| claim.label(labels::ZONE).map(str::to_owned))
            .collect_vec()
    };
    let before = zones(&rig);
    rig.edit_template();
    rig.run_without_outage(HOUR);
    assert_eq!((rig.originals().len(), zones(&rig)), (0, before));
}

#[test]
fn a_node_stays_if_its_replacement_could_not_take_its_pods() {
    let edits: [fn(&mut Rig); 2] = [
        |rig| rig.allow(&["Standard_D2s_v5"]),
        |rig| {
            let taint = json!({"key": "dedicated", "effect": "NoSchedule"});
            rig.pool().spec.template.spec.taints = vec![serde_json::from_value(taint).unwrap()];
        },
    ];
    for edit in edits {
        let mut rig = full_nodes(0, json!({}));
        rig.allow(&["Standard_D8s_v5"]);
        rig.world.apply([deployment("web", 1, "6", json!({}))]);
        rig.world.settle();
        rig.pool().spec.replicas = Some(1);
        edit(&mut rig);
        assert_eq!(rig.run(HOUR), 0);
        rig.assert_held("main-0001", HoldReason::PodsDoNotFit, "default/web-0");
    }
}

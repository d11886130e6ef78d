//! Consolidation: which moves are made, and that the cluster then settles.

use std::time::Duration;

use proptest::prelude::*;
use windlass_sim::manifests::pdb;

use super::*;
use crate::catalog::Prices;
use crate::controllers::disruption::decide::{DisruptionStatuses, Disruptor, hold};
use crate::model::DoNotDisrupt;

const SMALL: &str = "Standard_D2s_v5";
const MEDIUM: &str = "Standard_D4s_v5";
const LARGE: &str = "Standard_D8s_v5";

fn consolidating(requirements: Value) -> Value {
    pool(
        "main",
        json!({"template": {"spec": {"requirements": requirements}}, "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized"}}),
    )
}

/// One node for each app, sized for a pod of `was` CPUs that now asks for `is` millicores.
pub(super) fn shrunk(requirements: Value, was: &str, apps: &[(&str, i64)]) -> Rig {
    let mut world = World::new([consolidating(requirements)]);
    for (app, _) in apps {
        world.apply([deployment(app, 1, was, json!({}))]);
        world.settle();
    }
    for (pod, (_, is)) in world.snapshot.pods.iter_mut().zip(apps) {
        Arc::make_mut(&mut Arc::make_mut(pod).shape).requests.cpu = *is;
    }
    Rig::new(world)
}

#[test]
fn a_node_is_swapped_for_a_cheaper_one_that_is_ready_first() {
    let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
    rig.run(MINUTE);
    assert_eq!((rig.sizes(), rig.evictions), (vec![SMALL, LARGE], 0));
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.evictions), (vec![SMALL], 1));
    let [report] = rig.done()[..] else {
        panic!("{:?}", rig.events)
    };
    assert_eq!(
        (report.method, report.hourly_before(), report.hourly_after()),
        (Method::Single, 0.384, 0.096)
    );
}

#[test]
fn small_nodes_merge_once_and_nothing_moves_afterwards() {
    let mut rig = shrunk(
        on_demand(&[SMALL, MEDIUM, LARGE]),
        "6",
        &[("a", 1800), ("b", 1800)],
    );
    rig.run(6 * HOUR);
    assert_eq!((rig.bill(), rig.done().len(), rig.evictions), (0.192, 1, 2));
    assert_eq!(rig.done()[0].method, Method::Multi);
}

/// Field case: merge two nodes, add one back, repeat.
#[test]
fn a_merge_that_the_scheduler_will_not_honour_is_tried_twice_at_most() {
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &[("db", 1500), ("web", 1500)]);
    rig.apart = |a, b| a.labels != b.labels;
    rig.run(6 * HOUR);
    assert_eq!(
        (rig.done().len(), rig.names().len(), rig.all_running()),
        (2, 2, true),
        "{:?}",
        rig.events
    );
    assert_eq!(
        rig.events
            .iter()
            .filter(|event| matches!(event, DisruptionEvent::NotDelivered(..)))
            .count(),
        2
    );
    rig.names().iter().for_each(|name| {
        rig.assert_held(
            name,
            HoldReason::MoveDidNotDeliver,
            "though the plan had room",
        )
    });

    let stored = serde_json::to_string(&rig.disruptor.history).unwrap();
    rig.disruptor = Disruptor::new(serde_json::from_str(&stored).unwrap());
    assert_eq!(rig.run(HOUR), 0, "a restart forgets nothing");
    assert_eq!(
        rig.run(72 * HOUR),
        0,
        "nothing has changed, so it would fail again"
    );
    rig.pool().metadata.generation = Some(100);
    rig.run(HOUR);
    assert_eq!(rig.done().len(), 3, "one more try");
}

#[test]
fn moves_that_did_not_deliver_do_not_hold_a_pool_that_has_emptied_since() {
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &[("db", 1500), ("web", 1500)]);
    rig.apart = |a, b| a.labels != b.labels;
    rig.run(HOUR);
    rig.allow(&[SMALL, MEDIUM]);
    assert_eq!((rig.run(HOUR), rig.done().len()), (0, 2));
    rig.apart = |_, _| false;
    for pod in &mut rig.world.snapshot.pods {
        Arc::make_mut(&mut Arc::make_mut(pod).shape).requests.cpu = 500;
    }
    rig.run(HOUR);
    assert_eq!(rig.sizes(), [SMALL]);
}

#[test]
fn a_new_node_for_new_demand_is_no_failure_of_the_last_move() {
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &[("db", 1500), ("web", 1500)]);
    rig.run(2 * MINUTE);
    rig.world.apply([
        deployment("web", 2, "1500m", json!({})),
        deployment("db", 2, "1500m", json!({})),
    ]);
    rig.run(HOUR);
    assert_eq!(rig.names().len(), 2);
    assert!(
        !rig.events
            .iter()
            .any(|event| matches!(event, DisruptionEvent::NotDelivered(..)))
    );
}

/// Field case: why is this node still here, and why did that one go?
#[test]
fn every_node_that_stays_has_its_reason_and_one_that_goes_its_record() {
    let apps = [
        ("guarded", 3000),
        ("precious", 3000),
        ("busy", 7000),
        ("idle", 1000),
    ];
    let mut rig = shrunk(on_demand(&[SMALL, MEDIUM, LARGE]), "7", &apps);
    let frozen =
        json!({"consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": "0"}]});
    let there =
        json!({"template": {"spec": {"nodeSelector": {"karpenter.sh/nodepool": "frozen"}}}});
    rig.world.apply([
        pool("frozen", json!({ "disruption": frozen })),
        deployment("cold", 1, "1", there),
        pdb("guarded", json!({"minAvailable": 1})),
    ]);
    rig.world.settle();
    rig.pod_on("main-0002").do_not_disrupt = DoNotDisrupt::Always;
    rig.run(HOUR);

    for (name, stored) in rig
        .holds
        .clone()
        .into_iter()
        .filter(|(_, hold)| hold.reason.is_stored())
    {
        rig.world
            .claim(&name)
            .metadata
            .annotations
            .get_or_insert_default()
            .insert(hold::ANNOTATION.into(), stored.encode());
    }
    for (name, reason, words) in [
        ("main-0001", "PodDisruptionBudget", "default/guarded"),
        ("main-0002", "DoNotDisrupt", "default/precious-0"),
        (
            "main-0003",
            "NothingCheaper",
            "1 on-demand Standard_D8s_v5 at $0.3840",
        ),
        ("frozen-0005", "Budget", r#"{nodes: "0"}"#),
    ] {
        let claim = rig.world.claim(name).clone();
        let found = DisruptionStatuses::new(&rig.world.snapshot, [], rig.world.now).of(&claim);
        assert!(
            found.state == "Stays" && found.reason == reason && found.message.contains(words),
            "{name}: {found:?}"
        );
    }
    let mut reports = rig.disruptor.history.reports();
    let report = (reports.find(|it| it.leaving[0].claim == "main-0004")).unwrap();
    assert_eq!(
        (
            report.hourly_before(),
            report.hourly_after(),
            &*report.pods[0].0
        ),
        (0.384, 0.0, "default/idle-0")
    );
    assert!(rig.names().contains(&report.pods[0].1));
}

#[test]
fn the_policy_decides_what_is_worth_a_move() {
    let left = |policy: &str, now_asks| {
        let mut rig = shrunk(on_demand(&["Standard_E8s_v5"]), "6", &[("web", now_asks)]);
        rig.allow(&["Standard_E8s_v5", LARGE, SMALL]);
        rig.pool().spec.disruption.consolidation_policy =
            serde_json::from_value(json!(policy)).unwrap();
        rig.run(HOUR);
        (
            rig.sizes()[0].to_owned(),
            rig.holds.get("main-0001").map(|hold| hold.reason),
        )
    };
    assert_eq!(
        left("WhenEmpty", 1000),
        ("Standard_E8s_v5".into(), Some(HoldReason::Policy))
    );
    assert_eq!(left("WhenEmptyOrUnderutilized", 7000), (LARGE.into(), None));
    assert_eq!(
        left("Balanced", 7000),
        ("Standard_E8s_v5".into(), Some(HoldReason::NotWorthwhile)),
        "a quarter saved for all pods moved"
    );
    assert_eq!(left("Balanced", 1000), (SMALL.into(), None));
}

#[test]
fn spot_gives_way_to_spot_only_with_the_gate_and_a_wide_choice() {
    let spot = json!([{"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]}]);
    let mut rig = shrunk(spot.clone(), "60", &[("web", 1000)]);
    assert_eq!(rig.run(HOUR), 0);
    rig.assert_held(
        "main-0001",
        HoldReason::SpotToSpot,
        "SpotToSpotConsolidation is off",
    );
    rig.switches.spot_to_spot = true;
    assert_eq!(rig.run(HOUR), 1);

    let mut narrow = shrunk(spot, "6", &[("web", 1000)]);
    narrow.switches.spot_to_spot = true;
    assert_eq!(narrow.run(HOUR), 0);
    narrow.assert_held("main-0001", HoldReason::SpotToSpot, "fewer than 15");
}

#[test]
fn a_small_saving_on_estimated_prices_moves_nothing() {
    let mut rig = shrunk(on_demand(&["Standard_E8s_v5"]), "6", &[("web", 7000)]);
    rig.allow(&["Standard_E8s_v5", LARGE]);
    Arc::make_mut(&mut rig.world.market.catalog).prices = Prices::default();
    assert_eq!(rig.run(HOUR), 0);
    rig.assert_held("main-0001", HoldReason::NothingCheaper, "estimates");
}

#[test]
fn two_budgets_on_one_pod_hold_it_and_an_unready_pod_may_be_let_go() {
    let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
    let mut second = pdb("web", json!({}));
    second["metadata"]["name"] = "again".into();
    rig.world.apply([
        pdb("web", json!({"unhealthyPodEvictionPolicy": "AlwaysAllow"})),
        second,
    ]);
    rig.pod_on("main-0001").ready = false;
    assert_eq!(rig.run(MINUTE), 0);
    rig.assert_held(
        "main-0001",
        HoldReason::PodDisruptionBudget,
        "default/again, default/web",
    );
    rig.world.snapshot.pdbs.retain(|pdb| pdb.name == "web");
    assert_eq!(rig.run(MINUTE), 1);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: proptest::test_runner::RngSeed::Fixed(6), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_steady_workload_settles_within_its_budget_at_no_higher_bill(
        apps in prop::collection::vec((1_usize..12, 1_u32..30), 1..5),
        kept in 2_usize..5,
        budget in 1_usize..4,
    ) {
        let mut world = World::new([consolidating(on_demand(&[SMALL, MEDIUM, LARGE]))]);
        world.apply(apps.iter().enumerate().map(|(n, (pods, cpu))| deployment(&format!("app{n}"), *pods, &format!("{cpu}00m"), json!({}))));
        let mut rig = Rig::new(world);
        rig.pool().spec.disruption.budgets[0].nodes = budget.to_string();
        rig.world.snapshot.pods = rig.world.snapshot.pods.iter().step_by(kept).cloned().collect();
        let before = rig.bill();
        prop_assert!(rig.run(HOUR) <= budget);
        prop_assert_eq!(rig.run(20 * MINUTE), 0);
        prop_assert!(rig.all_running() && rig.bill() <= before + 1e-9);
    }
}

#[test]
fn a_small_node_that_the_scheduler_makes_necessary_does_not_spoil_a_large_saving() {
    let mut rig = shrunk(
        on_demand(&[SMALL, LARGE]),
        "6",
        &[("db", 6000), ("web", 1000)],
    );
    rig.apart = |a, b| a.labels != b.labels;
    rig.world.options.settings.binding_patience = Duration::from_secs(5);
    // Either pod fits beside the other; the small one is the one to move.
    rig.pod_on("main-0001").do_not_disrupt = DoNotDisrupt::Always;
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.all_running()), (vec![SMALL, LARGE], true));
    // The try at removing the small node too rightly counts as a miss; the first move does not.
    let was_large = |report: &MoveReport| report.hourly_before() == 0.384;
    assert!(was_large(rig.done()[0]));
    let missed = |event: &DisruptionEvent| matches!(event, DisruptionEvent::NotDelivered(report, _) if was_large(report));
    assert!(!rig.events.iter().any(missed));
}

#[test]
fn the_successor_of_an_evicted_pod_is_no_new_demand() {
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &[("db", 1500), ("web", 1500)]);
    rig.apart = |a, b| a.labels != b.labels;
    rig.run(10);
    rig.world.advance(15);
    assert!(
        rig.run_pass() && rig.run_pass(),
        "it is marked, and then deleted"
    );
    let going = rig
        .world
        .snapshot
        .claims
        .iter()
        .find(|claim| claim.is_deleting());
    let (going, now) = (going.unwrap().metadata.name.clone().unwrap(), rig.world.now);
    rig.pod_on(&going).deleted = Some(now);
    rig.run_pass();
    assert_eq!(rig.done().len(), 1);
    rig.pod_on(&going).deleted = None;
    rig.run(5 * MINUTE);
    assert!(
        rig.events
            .iter()
            .any(|event| matches!(event, DisruptionEvent::NotDelivered(..)))
    );
    assert_eq!(rig.done().len(), 1);
}

#[test]
fn a_search_that_finds_nothing_is_repeated_less_often_if_it_is_slow_or_the_cluster_large() {
    for (took, claims, rest) in [(0, 1000, 10), (3, 1000, 60), (0, 5000, 50), (99, 1, 300)] {
        let mut rig = shrunk(on_demand(&[SMALL]), "1", &[("web", 1000)]);
        assert!(rig.decide().searched);
        let (took, now) = (Duration::from_secs(took), rig.world.now);
        rig.disruptor
            .delay_next_search(took, claims, &rig.settings, now);
        rig.world.advance(rest - 1);
        assert!(!rig.decide().searched);
        rig.world.advance(1);
        assert!(rig.decide().searched);
    }
}

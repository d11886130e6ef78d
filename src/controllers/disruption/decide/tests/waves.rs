//! Merges of more nodes than the budget allows at once.

use std::time::Duration;

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use windlass_sim::manifests::pdb;

use super::*;
use crate::api::conditions::DISRUPTION_REASON;
use crate::controllers::disruption::decide::Disruptor;
use crate::model::DoNotDisrupt;

const SMALL: &str = "Standard_D2s_v5";
const LARGE: &str = "Standard_D8s_v5";

/// Seven small nodes, bought one by one under a budget of one. One large node holds all their pods.
fn fragmented() -> Rig {
    let disruption =
        json!({"consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": "10%"}]});
    let template = json!({"spec": {"requirements": on_demand(&[SMALL, LARGE])}});
    let mut world = World::new([pool(
        "main",
        json!({"template": template, "disruption": disruption}),
    )]);
    for app in 0..7 {
        world.apply([deployment(&format!("app{app}"), 1, "1", json!({}))]);
        world.settle();
    }
    let mut rig = Rig::new(world);
    rig.deletion = Duration::from_secs(40);
    assert_eq!(rig.sizes(), [SMALL; 7]);
    rig
}

/// Until the replacement is Ready and the first node has gone.
fn after_first_wave() -> Rig {
    let mut rig = fragmented();
    rig.run(2 * MINUTE);
    assert_eq!((rig.names().len(), rig.marked(), rig.evictions), (8, 1, 0));
    rig
}

#[test]
fn small_nodes_merge_within_a_budget_of_one_and_each_pod_moves_once() {
    let mut rig = fragmented();
    assert_eq!(rig.run(6 * HOUR), 1);
    assert_eq!(
        (rig.sizes(), rig.evictions, rig.all_running()),
        (vec![LARGE], 7, true)
    );
    let [report] = rig.done()[..] else {
        panic!("{:?}", rig.events)
    };
    assert_eq!((report.leaving.len(), report.hourly_after()), (7, 0.384));
}

#[test]
fn a_node_that_waits_its_turn_is_untouched_and_says_why() {
    let rig = after_first_wave();
    let waiting = rig
        .holds
        .values()
        .filter(|it| it.reason == HoldReason::Merging);
    assert_eq!(waiting.count(), 6, "{:?}", rig.holds);
}

#[test]
fn what_comes_to_protect_a_waiting_node_keeps_it() {
    let protections: [fn(&mut Rig); 2] = [
        |rig| rig.pod_on("main-0003").do_not_disrupt = DoNotDisrupt::Always,
        |rig| rig.world.apply([pdb("app2", json!({"minAvailable": 1}))]),
    ];
    for protect in protections {
        let mut rig = after_first_wave();
        protect(&mut rig);
        assert_eq!(rig.run(48 * HOUR), 1);
        assert_eq!(rig.originals(), ["main-0003"]);
        assert_eq!((rig.evictions, rig.undone().len(), rig.marked()), (6, 1, 0));
    }
}

#[test]
fn a_stalled_merge_holds_up_no_other_pool() {
    let mut rig = after_first_wave();
    rig.pool().spec.disruption.budgets[0].nodes = "0".into();
    let disruption = json!({"consolidationPolicy": "WhenEmptyOrUnderutilized"});
    let template = json!({"spec": {"requirements": on_demand(&[SMALL, LARGE])}});
    let own = json!({"template": {"spec": {"nodeSelector": {labels::NODEPOOL: "other"}}}});
    rig.world.apply([
        pool(
            "other",
            json!({"template": template, "disruption": disruption}),
        ),
        deployment("shrunk", 1, "6", own),
    ]);
    rig.world.settle();
    let mut pods = rig.world.snapshot.pods.iter_mut();
    let pod = pods.find(|it| it.name.starts_with("shrunk")).unwrap();
    Arc::make_mut(&mut Arc::make_mut(pod).shape).requests.cpu = 500;
    rig.run(5 * MINUTE);
    let done = rig.done().into_iter().map(|it| it.pool());
    assert_eq!((done.collect_vec(), rig.undone().len()), (vec!["other"], 0));
}

#[test]
fn a_removed_node_is_told_its_wave_and_not_the_pods_of_others() {
    let rig = after_first_wave();
    let claims = rig.world.snapshot.claims.iter();
    let mut chosen = claims.filter_map(|it| it.conditions().get(DISRUPTION_REASON));
    let message = &chosen.next().unwrap().message;
    assert!(
        message.contains("wave 1 of a merge, with 6 nodes still to go"),
        "{message}"
    );
    assert!(!message.contains("app"), "{message}");
}

#[test]
fn a_budget_that_closes_stops_the_waves() {
    let mut rig = after_first_wave();
    rig.pool().spec.disruption.budgets[0].nodes = "0".into();
    rig.run(HOUR);
    assert_eq!(
        (rig.originals().len(), rig.evictions, rig.marked()),
        (6, 1, 0)
    );
}

#[test]
fn a_restart_between_waves_ends_at_the_same_bill() {
    for seconds in [0, 60, 120, 200] {
        let mut rig = after_first_wave();
        rig.run(seconds);
        rig.disruptor = Disruptor::default();
        assert_eq!(rig.run(6 * HOUR), 1);
        assert_eq!(rig.sizes(), [LARGE], "{seconds}");
        assert!(rig.evictions < 14, "{seconds}: {}", rig.evictions);
    }
}

#[test]
fn it_counts_on_no_spare_room_but_its_replacements() {
    let mut rig = fragmented();
    rig.world.apply([deployment("tiny", 7, "100m", json!({}))]);
    rig.world.apply([deployment("kept", 1, "1500m", json!({}))]);
    rig.world.settle();
    rig.pod_on("main-0008").do_not_disrupt = DoNotDisrupt::Always;
    rig.run(6 * HOUR);
    let [report] = rig.done()[..] else {
        panic!("{:?}", rig.events)
    };
    let places = report.pods.iter().map(|(_, place)| place).unique();
    assert_eq!(places.collect_vec(), [&report.arriving[0].claim]);
}

#[test]
fn it_needs_room_in_the_pools_limits() {
    let mut rig = fragmented();
    rig.set_limits(json!({"cpu": "20"}));
    assert_eq!(rig.run(HOUR), 0);
}

#[test]
fn services_that_arrive_in_stages_settle_near_a_plan_from_nothing() {
    let (mut settled, mut ideal, mut evictions, mut pods) = (0.0, 0.0, 0, 0);
    for seed in 0..8 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut class = windlass_sim::manifests::class("default", json!({}));
        class["spec"]["osDiskSizeGB"] = 256.into();
        let mut pool = any_size();
        pool["spec"]["disruption"]["budgets"] = json!([{"nodes": "10%"}]);
        let mut afresh = World::new([class, pool]);
        let mut rig = Rig::new(afresh.clone());
        rig.boot = Duration::from_secs(15);
        for stage in 0..4 {
            let services = (0..5).map(|index| {
                let cpu = ["100m", "250m", "500m", "1"][rng.random_range(0..4)];
                deployment(
                    &format!("s{stage}{index}"),
                    rng.random_range(5..=15),
                    cpu,
                    json!({}),
                )
            });
            let services = services.collect_vec();
            afresh.apply(services.clone());
            rig.world.apply(services);
            rig.run(30);
        }
        rig.run(2 * HOUR);
        assert!(rig.all_running() && rig.run(HOUR) == 0);
        (settled, ideal) = (settled + rig.bill(), ideal + afresh.plan().hourly());
        (evictions, pods) = (evictions + rig.evictions, pods + afresh.snapshot.pods.len());
    }
    assert!(
        settled < 1.06 * ideal && evictions < pods / 20,
        "${settled} against ${ideal}, {evictions} of {pods} pods"
    );
}

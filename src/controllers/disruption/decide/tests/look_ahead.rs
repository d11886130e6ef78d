//! Consolidation moves each pod once, and only where kube-scheduler will find it room.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::consolidation::shrunk;
use super::*;
use crate::controllers::disruption::decide::{DisruptionStatuses, Disruptor};
use crate::model::DoNotDisrupt;

const SMALL: &str = "Standard_D2s_v5";
const MEDIUM: &str = "Standard_D4s_v5";
const LARGE: &str = "Standard_D8s_v5";

impl Rig {
    fn outgoing(&self) -> Vec<&str> {
        let nodes = self.world.snapshot.nodes.iter();
        let tainted = nodes.filter(|node| node.has_taint(taints::OUTGOING));
        tainted.map(|node| &*node.name).collect()
    }

    fn undelivered(&self) -> usize {
        let is_miss = |it: &&DisruptionEvent| matches!(it, DisruptionEvent::NotDelivered(..));
        self.events.iter().filter(is_miss).count()
    }
}

/// Ten nodes of one size with a pod each, under a budget of one. Three nodes hold all the pods.
fn mostly_empty() -> Rig {
    let apps = (0..10).map(|n| format!("app{n}")).collect_vec();
    let apps = apps.iter().map(|app| (&**app, 900)).collect_vec();
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &apps);
    rig.pool().spec.disruption.budgets[0].nodes = "1".into();
    rig
}

#[test]
fn no_pod_is_sent_to_a_node_that_goes_later() {
    let mut rig = mostly_empty();
    rig.run(10);
    assert_eq!((rig.outgoing().len(), rig.marked()), (7, 0));
    assert_eq!(rig.run(HOUR), 1);
    assert_eq!((rig.names().len(), rig.evictions), (3, 7));
    assert_eq!(rig.outgoing(), [""; 0]);
}

#[test]
fn an_outgoing_node_says_why_it_is_tainted() {
    let mut rig = mostly_empty();
    for (seconds, reason) in [(10, "Outgoing"), (10, "Budget")] {
        rig.deletion = std::time::Duration::from_secs(HOUR);
        rig.run(seconds);
        let name = rig.outgoing()[6].to_owned();
        let claim = rig.world.claim(&name).clone();
        let status = DisruptionStatuses::new(&rig.world.snapshot, [], rig.world.now).of(&claim);
        assert_eq!(status.reason, reason);
        assert!(status.message.contains(taints::OUTGOING), "{status:?}");
    }
}

#[test]
fn an_empty_node_that_waits_for_the_budget_gets_no_moved_pod() {
    let mut rig = shrunk(on_demand(&[LARGE]), "7", &[("web", 1000), ("job", 7500)]);
    rig.allow(&[SMALL, LARGE]);
    rig.pool().spec.disruption.budgets[0].nodes = "1".into();
    rig.run(30);
    assert_eq!(rig.marked(), 1);
    (rig.world.snapshot.pods).retain(|pod| pod.name.starts_with("web"));
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.evictions), (vec![SMALL], 1));
}

#[test]
fn a_move_that_was_found_in_the_middle_of_a_scale_down_is_sought_again() {
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &[("db", 3000), ("web", 3000)]);
    rig.allow(&[SMALL, MEDIUM]);
    for node in ["main-0001", "main-0002"] {
        Arc::make_mut(&mut rig.pod_on(node).shape).requests.cpu = 500;
        rig.run(10);
    }
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.evictions), (vec![SMALL], 2));
    let is_dropped = |it: &DisruptionEvent| matches!(it, DisruptionEvent::Rejected(_, hold) if hold.message.contains("many pods have gone"));
    assert!(rig.events.iter().any(is_dropped), "{:?}", rig.events);
}

#[test]
fn a_node_is_not_filled_only_to_be_replaced() {
    let apps = ["a", "b", "c", "d"].map(|app| (app, 300));
    let mut rig = shrunk(on_demand(&[LARGE]), "3", &apps);
    rig.allow(&[SMALL, LARGE]);
    rig.pool().spec.disruption.budgets[0].nodes = "1".into();
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.evictions), (vec![SMALL], 4));
}

#[test]
fn a_merge_that_saves_no_more_than_removing_one_node_is_not_made() {
    let apps = ["a", "b", "c", "d", "e", "f"].map(|app| (app, 1800));
    let mut rig = shrunk(on_demand(&[LARGE]), "3", &apps);
    rig.allow(&[LARGE, "Standard_D16s_v5"]);
    rig.pool().spec.disruption.budgets[0].nodes = "1".into();
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.evictions), (vec![LARGE; 2], 2));
}

#[test]
fn a_lone_move_taints_no_other_node() {
    let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &[("db", 1500), ("web", 1500)]);
    rig.run(10);
    assert!(matches!(rig.events[..], [DisruptionEvent::Proposed(_)]));
    assert_eq!(rig.outgoing(), [""; 0]);
}

#[test]
fn the_taint_goes_when_the_node_is_no_longer_expected_to() {
    type Change = fn(&mut Rig, &str);
    let changes: [(Change, u64); 4] = [
        (
            |rig, node| rig.pod_on(node).do_not_disrupt = DoNotDisrupt::Always,
            5,
        ),
        (
            |rig, _| {
                rig.pool().spec.disruption.consolidation_policy =
                    crate::api::ConsolidationPolicy::WhenEmpty
            },
            5,
        ),
        (
            |rig, _| rig.pool().spec.disruption.budgets[0].nodes = "0".into(),
            5,
        ),
        (
            |rig, _| {
                rig.pool().spec.disruption.budgets[0].nodes = "0".into();
                rig.disruptor = Disruptor::default();
            },
            5,
        ),
    ];
    for (row, (change, seconds)) in changes.into_iter().enumerate() {
        let mut rig = mostly_empty();
        rig.run(10);
        let node = rig.outgoing()[6].to_owned();
        change(&mut rig, &node);
        rig.run(seconds);
        assert!(!rig.outgoing().contains(&&*node), "row {row}");
    }
}

#[test]
fn an_outgoing_node_still_counts_as_room_for_a_pending_pod() {
    let mut rig = mostly_empty();
    rig.run(10);
    rig.world
        .apply([deployment("late", 10, "2500m", json!({}))]);
    let plan = rig.world.plan();
    assert_eq!((plan.launches.len(), plan.placed.len()), (0, 10));
}

/// Two nodes have 1.8 and 1.0 cores free. The third has a pod for each, but kube-scheduler would
/// give the larger room to whichever comes first.
#[test]
fn pods_that_fit_in_only_one_order_stay() {
    for (small, nodes) in [(900, 3), (100, 2)] {
        let apps = [("a", 0), ("b", 0), ("large", 1600)];
        let mut rig = shrunk(on_demand(&[MEDIUM]), "3", &apps);
        rig.world
            .apply([deployment("small", 1, &format!("{small}m"), json!({}))]);
        rig.world.bind(|_| Some("main-0003".into()));
        for (node, free) in [("main-0001", 1800), ("main-0002", 1000)] {
            let cpu = rig.world.node(node).allocatable.cpu - free;
            let pod = rig.pod_on(node);
            pod.do_not_disrupt = DoNotDisrupt::Always;
            Arc::make_mut(&mut pod.shape).requests.cpu = cpu;
        }
        rig.run(HOUR);
        assert_eq!((rig.names().len(), rig.undelivered()), (nodes, 0));
        if nodes == 3 {
            rig.assert_held("main-0003", HoldReason::TightFit, "default/large-0");
        }
    }
}

#[test]
fn a_pool_that_loses_most_of_its_pods_evicts_fewer_pods_than_it_keeps() {
    let (mut evictions, mut pods) = (0, 0);
    for seed in 0..14 {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut pool = any_size();
        pool["spec"]["disruption"]["budgets"] = json!([{"nodes": "10%"}]);
        let mut world = World::new([pool]);
        world.apply((0..20).map(|index| {
            let cpu = ["100m", "250m", "500m", "1"][rng.random_range(0..4)];
            deployment(
                &format!("s{index}"),
                rng.random_range(5..=15),
                cpu,
                json!({}),
            )
        }));
        let mut afresh = world.clone();
        let mut rig = Rig::new(world);
        for snapshot in [&mut rig.world.snapshot, &mut afresh.snapshot] {
            snapshot.pods = snapshot.pods.iter().step_by(3).cloned().collect();
        }
        rig.run(HOUR);
        let (bill, ideal) = (rig.bill(), afresh.plan().hourly());
        assert!(bill < 1.15 * ideal, "seed {seed}: ${bill} against ${ideal}");
        assert_eq!(rig.undelivered(), 0, "seed {seed}");
        evictions += rig.evictions;
        pods += afresh.snapshot.pods.len();
    }
    assert!(10 * evictions < 9 * pods, "{evictions} of {pods}");
}

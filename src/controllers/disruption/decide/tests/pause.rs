//! A pause against every way in which windlass removes a node.

use std::time::Duration;

use kube::ResourceExt;

use super::*;
use crate::api::Reason;
use crate::api::conditions::INITIALIZED;
use crate::controllers::disruption::decide::forced::Forced;
use crate::controllers::disruption::decide::{DisruptionStatuses, DisruptionWrite};
use crate::controllers::nodepool::decide::{Scaling, ScalingInputs, scale};
use crate::model::pause::scope_key;
use crate::model::{Pause, Pauses};

const FIRST: &str = "main-0001";

impl Rig {
    fn pause(&mut self, pool: Option<&str>, seconds: u64) {
        let pause = Pause {
            pool: pool.map(Into::into),
            until: Some(self.world.now + Duration::from_secs(seconds)),
            ..Pause::default()
        };
        self.world.snapshot.pauses = Arc::new(Pauses([(scope_key(pool), pause)].into()));
    }
}

/// For each method, a cluster in which it is about to be used.
fn about_to_move() -> [(Method, Rig); 6] {
    let (mut empty, mut drifted) = (full_nodes(1, json!({})), full_nodes(1, json!({})));
    empty.world.snapshot.pods.clear();
    drifted.edit_template();
    let sizes = on_demand(&["Standard_D2s_v5", "Standard_D8s_v5"]);
    [
        (Method::Empty, empty),
        (
            Method::Single,
            consolidation::shrunk(sizes, "6", &[("web", 1000)]),
        ),
        (Method::Drift, drifted),
        (Method::Expiry, expiry::burst(1, json!([]), 0)),
        (Method::ScaleIn, static_pools::lowered_to(3, "1")),
        (Method::Relocation, stranded::stranded()),
    ]
}

#[test]
fn no_move_begins_under_a_pause_and_each_follows_when_it_ends() {
    for pool in [None, Some("main")] {
        for (method, mut rig) in about_to_move() {
            let before = rig.names();
            rig.pause(pool, 2 * HOUR);
            assert_eq!((rig.run(2 * HOUR - MINUTE), rig.evictions), (0, 0));
            assert_eq!(rig.names(), before, "{method:?}");
            rig.assert_held(FIRST, HoldReason::Paused, "are paused until");
            let (snapshot, now) = (&rig.world.snapshot, rig.world.now);
            let status = DisruptionStatuses::new(snapshot, [], now).of(&snapshot.claims[0]);
            assert_eq!((status.state, &*status.reason), ("Stays", "Paused"));
            rig.run(20 * MINUTE);
            assert_eq!(rig.done()[0].method, method);
        }
    }
}

#[test]
fn a_pause_of_another_pool_stops_no_move() {
    for (method, mut rig) in about_to_move() {
        rig.pause(Some("other"), 2 * HOUR);
        rig.run(HOUR);
        assert_eq!(rig.done()[0].method, method);
    }
}

#[test]
fn a_move_under_way_is_called_off_and_is_no_failure() {
    for (method, mut rig) in about_to_move() {
        for _ in 0..100 {
            if rig.marked() == 0 {
                match method {
                    // One turn of the rig would see its removal through.
                    Method::Empty => _ = (rig.world.advance(5), rig.run_pass()),
                    _ => _ = rig.run(5),
                }
            }
        }
        assert_eq!(rig.marked(), 1, "{method:?}");
        let before = rig.originals();
        rig.pause(None, HOUR);
        rig.run(HOUR - MINUTE);
        assert_eq!(
            (rig.marked(), rig.evictions, rig.originals()),
            (0, 0, before)
        );
        let paused = (rig.events.iter()).filter(|it| matches!(it, DisruptionEvent::Paused(..)));
        assert_eq!((paused.count(), rig.undone()), (1, vec![]), "{method:?}");
        rig.run(20 * MINUTE);
        assert!(
            rig.done().iter().any(|it| it.method == method),
            "{method:?}"
        );
    }
}

#[test]
fn a_move_of_several_nodes_spares_those_whose_drain_has_not_begun() {
    let sizes = on_demand(&["Standard_D2s_v5"]);
    let mut rig = consolidation::shrunk(sizes, "1", &[("a", 100), ("b", 100), ("c", 100)]);
    let removals = |rig: &mut Rig| {
        let writes = rig.decide().writes.into_iter();
        let removals = writes.filter(|it| matches!(it, DisruptionWrite::Remove(..)));
        removals.map(|it| it.claim().to_owned()).collect_vec()
    };
    for _ in 0..100 {
        if rig.marked() == 0 {
            rig.world.advance(5);
            rig.run_pass();
        }
    }
    let [first, _] = &removals(&mut rig)[..] else {
        panic!("{:?}", rig.events)
    };
    rig.world.claim(first).metadata.deletion_timestamp = Some(rig.world.now.into());
    rig.pause(None, HOUR);
    rig.run(MINUTE);
    assert_eq!((rig.names().len(), rig.marked()), (2, 0));
}

#[test]
fn a_pause_holds_repair_and_expiry_but_no_eviction_or_failed_launch() {
    type Fault = fn(&mut Rig);
    let dead: Fault = |rig| {
        rig.world.snapshot.pods.clear();
        rig.condition(FIRST, "Ready", None, "");
    };
    let sick: Fault = |rig| {
        rig.switches.repair = true;
        rig.condition(FIRST, "kubernetes.azure.com/NodeHealthy", Some(false), "");
    };
    let poolless: Fault = |rig| _ = rig.world.claim(FIRST).labels_mut().remove(labels::NODEPOOL);
    let evicted: Fault = |rig| rig.condition(FIRST, "PreemptionScheduled", Some(true), "");
    let unfinished: Fault = |rig| {
        let status = rig.world.claim(FIRST).status.as_mut().unwrap();
        status.conditions.remove(INITIALIZED);
    };
    for (faults, reason, held) in [
        (vec![dead], Reason::Unhealthy, true),
        (vec![sick], Reason::Unhealthy, true),
        (vec![poolless], Reason::Expired, true),
        (vec![evicted], Reason::SpotEviction, false),
        (vec![dead, unfinished], Reason::Unhealthy, false),
    ] {
        let mut rig = full_nodes(1, json!({}));
        faults.iter().for_each(|fault| fault(&mut rig));
        rig.world.advance(720 * HOUR);
        rig.pause(None, HOUR);
        if held {
            let end = rig.world.now + Duration::from_secs(HOUR);
            assert_eq!(rig.forced(1), Forced::Wait(Some(end)), "{reason}");
            rig.world.advance(HOUR);
        }
        assert_eq!(rig.removal(1).map(|it| it.0), Some(reason));
    }
}

#[test]
fn a_paused_static_pool_keeps_its_idle_nodes_and_still_grows() {
    let mut rig = full_nodes(2, json!({}));
    rig.pause(None, HOUR);
    for (replicas, later, expected) in [(3, 0, 1), (0, 0, 0), (0, HOUR, -2)] {
        rig.pool().spec.replicas = Some(replicas);
        rig.world.advance(later);
        let snapshot = &rig.world.snapshot;
        let inputs = ScalingInputs {
            snapshot,
            is_growing: false,
            static_capacity: true,
        };
        let change = match scale(&snapshot.pools[0], &inputs, |_| Vec::new(), rig.world.now) {
            Scaling::Grow(count) => count as i64,
            Scaling::Shrink(claims, _) => -(claims.len() as i64),
            other => panic!("{other:?}"),
        };
        assert_eq!(change, expected);
    }
}

//! A consolidation that is under way when the cluster, its pool or the daemon changes.

use std::time::Duration;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use windlass_sim::manifests::pdb;

use super::consolidation::shrunk;
use super::*;
use crate::api::{ConsolidationPolicy, Period, record};
use crate::controllers::disruption::decide::{DisruptionWrite, Disruptor};
use crate::model::DoNotDisrupt;

const SMALL: &str = "Standard_D2s_v5";
const MEDIUM: &str = "Standard_D4s_v5";
const LARGE: &str = "Standard_D8s_v5";

#[test]
fn a_proposal_that_no_longer_holds_touches_nothing() {
    let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
    rig.run(10);
    rig.world.apply([deployment("late", 1, "5", json!({}))]);
    assert_eq!(rig.run(HOUR), 0);
    assert!(
        matches!(
            rig.events[..],
            [DisruptionEvent::Proposed(_), DisruptionEvent::Rejected(..)]
        ),
        "{:?}",
        rig.events
    );
}

#[test]
fn a_replacement_that_fails_or_never_comes_undoes_the_move_and_backs_off() {
    let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
    rig.boot = Duration::from_secs(100 * HOUR);
    rig.run(MINUTE);
    rig.world.snapshot.claims.pop();
    rig.run(10);
    rig.assert_held("main-0001", HoldReason::MoveUndone, "is gone");
    assert_eq!(rig.marked(), 0);
    rig.run(11 * MINUTE + 30);
    assert!(
        rig.undone()[1].contains("not ready in time"),
        "{:?}",
        rig.undone()
    );
    assert_eq!((rig.marked(), rig.evictions), (0, 0));
}

#[test]
fn a_pod_that_is_protected_while_the_replacement_boots_is_not_moved() {
    let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
    rig.run(MINUTE);
    rig.pod_on("main-0001").do_not_disrupt = DoNotDisrupt::For(Duration::from_secs(HOUR));
    rig.run(50 * MINUTE);
    assert_eq!(
        (rig.sizes(), rig.evictions),
        (vec![LARGE], 0),
        "the unused replacement has gone too"
    );
    rig.run(20 * MINUTE);
    assert_eq!(rig.sizes(), [SMALL]);
}

/// A large node whose small replacement is booting.
fn mid_swap() -> Rig {
    let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
    rig.run(30);
    assert_eq!((rig.marked(), rig.sizes()), (1, vec![SMALL, LARGE]));
    rig
}

#[test]
fn a_restart_buys_no_second_replacement_whatever_the_quiet_period() {
    for quiet in [0, 600] {
        let mut rig = shrunk(on_demand(&[SMALL, LARGE]), "6", &[("web", 1000)]);
        rig.pool().spec.disruption.consolidate_after = Period::from_secs(quiet);
        rig.run(quiet + 30);
        assert_eq!((rig.marked(), rig.names().len()), (1, 2));
        rig.disruptor = Disruptor::default();
        for _ in 0..120 {
            rig.run(5);
            assert!(rig.names().len() <= 2, "{quiet}: {:?}", rig.names());
        }
        assert_eq!(rig.names(), ["main-new0000"], "{quiet}");
    }
}

#[test]
fn a_create_that_azure_never_takes_leaves_no_node_tainted_and_is_not_repeated() {
    let mut rig = mid_swap();
    rig.boot = Duration::from_secs(100 * HOUR);
    let replacement = &mut rig.world.claim("main-new0000").metadata;
    replacement
        .annotations
        .as_mut()
        .unwrap()
        .remove(record::ANNOTATION);
    rig.run(29 * MINUTE);
    assert_eq!(rig.marked(), 1);
    rig.run(2 * HOUR);
    assert_eq!(
        (rig.marked(), rig.names().len(), rig.undone().len()),
        (0, 2, 1)
    );
}

#[test]
fn a_change_of_policy_stops_a_move() {
    let mut rig = mid_swap();
    rig.pool().spec.disruption.consolidation_policy = ConsolidationPolicy::WhenEmpty;
    rig.run(HOUR);
    assert_eq!((rig.sizes(), rig.evictions), (vec![LARGE], 0));
}

#[test]
fn a_move_whose_room_was_taken_while_its_replacement_booted_is_undone() {
    let mut rig = mid_swap();
    rig.world.apply([deployment("late", 1, "1500m", json!({}))]);
    rig.run(90);
    assert_eq!(
        rig.undone(),
        ["the room planned for pod default/web-0 has been taken"]
    );
    assert_eq!((rig.evictions, rig.all_running()), (0, true));
}

#[test]
fn a_merge_that_has_begun_to_drain_goes_on_without_a_node_that_is_protected_meanwhile() {
    let mut rig = shrunk(
        on_demand(&[SMALL, MEDIUM, LARGE]),
        "6",
        &[("a", 1800), ("b", 1800)],
    );
    rig.run(MINUTE);
    let [first, second, new] = <[_; 3]>::try_from(rig.names()).unwrap();
    rig.world.arrive(&new);
    assert!(matches!(
        rig.decide().writes[..],
        [DisruptionWrite::Remove(..), DisruptionWrite::Remove(..)]
    ));
    // Only one of the two could be written.
    rig.world.claim(&first).metadata.deletion_timestamp = Some(Time(rig.world.now));
    rig.pod_on(&second).do_not_disrupt = DoNotDisrupt::Always;
    rig.run(HOUR);
    assert_eq!((rig.names().contains(&second), rig.marked()), (true, 0));
    assert_eq!(rig.done()[0].leaving.len(), 1);
}

#[test]
fn a_node_with_a_grace_period_waits_while_a_budget_of_its_pods_is_closed() {
    let mut rig = mid_swap();
    rig.world.claim("main-0001").spec.termination_grace_period = Some(Period::from_secs(60));
    rig.world.apply([pdb("web", json!({"minAvailable": 1}))]);
    rig.run(5 * MINUTE);
    assert_eq!((rig.marked(), rig.evictions), (1, 0));
    Arc::make_mut(&mut rig.world.snapshot.pdbs[0]).disruptions_allowed = 1;
    rig.run(MINUTE);
    assert_eq!(rig.names(), ["main-new0000"]);
}

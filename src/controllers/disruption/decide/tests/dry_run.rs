//! What a dry run reports.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

use super::*;
use crate::api::Period;
use crate::controllers::dry_run::decide::decide;
use crate::telemetry::dry_run::Verb::{self, Launch, Remove};

impl Rig {
    /// Each action's verb, reason and nodes, and the hourly saving in tenths of a cent.
    fn dry_run(&self) -> (Vec<(Verb, &'static str, usize)>, f64) {
        let actions = self.with_inputs(|inputs| decide(inputs, true).0);
        let saving: f64 = actions.iter().map(|it| it.saving).sum();
        let actions = actions.iter().map(|it| (it.verb, it.reason, it.nodes));
        (actions.collect(), (saving * 1000.0).round())
    }
}

#[test]
fn a_dry_run_tells_of_evictions_expiry_and_repair_and_calls_none_a_saving() {
    let mut rig = full_nodes(4, json!({}));
    assert_eq!(rig.dry_run(), (vec![], 0.0));
    rig.switches.repair = true;
    rig.condition("main-0001", "PreemptionScheduled", Some(true), "");
    rig.world.claim("main-0002").spec.expire_after = Period::from_secs(60);
    rig.condition("main-0003", "Ready", Some(false), "");
    rig.world.advance(10 * MINUTE);
    let (actions, saving) = rig.dry_run();
    let (removals, launches): (Vec<_>, Vec<_>) = actions.into_iter().partition(|it| it.0 == Remove);
    assert_eq!(
        removals,
        ["SpotEviction", "Unhealthy", "Expired"].map(|why| (Remove, why, 1))
    );
    assert_eq!(
        (launches.iter().map(|it| it.2).sum::<usize>(), saving),
        (3, 0.0)
    );
}

#[test]
fn a_dry_run_tells_of_drift_that_no_condition_shows_yet() {
    let mut rig = full_nodes(1, json!({}));
    rig.allow(&["Standard_D4s_v5"]);
    assert_eq!(
        rig.dry_run(),
        (vec![(Remove, "Drifted", 1), (Launch, "Drifted", 1)], -96.0)
    );
}

#[test]
fn a_dry_run_fills_a_static_pool_unless_it_is_being_deleted() {
    let mut rig = full_nodes(0, json!({}));
    rig.pool().spec.replicas = Some(1);
    assert_eq!(rig.dry_run().0, [(Launch, "Replicas", 1)]);
    rig.pool().metadata.deletion_timestamp = Some(Time(rig.world.now));
    assert_eq!(rig.dry_run().0, []);
}

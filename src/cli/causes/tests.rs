use jiff::SignedDuration;
use serde_json::{Value, json};
use windlass_sim::manifests::{deployment, on_demand, pool};

use super::*;
use crate::api::bought_for::BoughtFor;
use crate::api::conditions::{LAUNCHED, OFFERINGS_AVAILABLE};
use crate::api::record::Cause;
use crate::api::{CapacityType, Condition, OfferingKey, Reason, Zone};
use crate::catalog::{Avoid, AvoidSizes, AvoidZones, Avoidance};
use crate::cli::view::ClusterView;
use crate::fixtures::World;
use crate::scheduling::note_avoidances;

fn view(world: &World) -> ClusterView {
    ClusterView {
        now: world.now,
        snapshot: world.snapshot.clone(),
        ..ClusterView::default()
    }
}

fn sold_out(world: &mut World, size: &str) {
    let avoid = Avoid {
        sizes: AvoidSizes::This,
        zones: AvoidZones::All,
        both_capacity_types: true,
        duration: std::time::Duration::from_secs(3600),
    };
    let tried = OfferingKey::new(size, Zone(1), CapacityType::OnDemand);
    let avoidance = Avoidance::new(
        avoid,
        &tried,
        None,
        Reason::AllocationFailure,
        "AllocationFailed",
        world.now,
    );
    world.market.unavailable.insert(avoidance);
}

fn sizes(sizes: &[&str]) -> Value {
    json!({"template": {"spec": {"requirements": on_demand(sizes)}}})
}

#[test]
fn a_boot_is_a_fault_only_once_it_is_overdue_and_anothers_stock_out_is_not_the_pools_cause() {
    let mut world = World::new([pool("a", json!({})), deployment("web", 1, "1", json!({}))]);
    world.launch();
    let now = world.now;
    let status = world.claim("a-0001").status.get_or_insert_default();
    status.conditions.set(Condition::met(LAUNCHED), None, now);
    let avoided = Condition::unmet(OFFERINGS_AVAILABLE, Reason::AllocationFailure, "");
    let status = std::sync::Arc::make_mut(&mut world.snapshot.pools[0])
        .status
        .get_or_insert_default();
    status.conditions.set(avoided, None, now);

    for (seconds, is_fault) in [(18, false), (301, true)] {
        let mut view = view(&world);
        view.now += SignedDuration::from_secs(seconds);
        let pods = waiting_pods(&view);
        let of_pool = of_pools(&view, &pods).remove("a").unwrap();
        assert_eq!(of_pool, [pods[0].cause.clone().unwrap()]);
        assert_eq!(
            (&*of_pool[0].reason, of_pool[0].is_fault),
            ("NodeNotFound", is_fault)
        );
    }
}

#[test]
fn a_pod_is_not_given_the_trouble_of_a_pool_that_it_cannot_use() {
    for selector in [
        json!({"karpenter.sh/nodepool": "a"}),
        json!({"team": "a"}),
        json!({"node.kubernetes.io/instance-type": "Standard_D2s_v5"}),
    ] {
        let mut world = World::new([
            pool(
                "a",
                json!({"template": {"metadata": {"labels": {"team": "a"}}}}),
            ),
            pool("b", sizes(&["Standard_D4s_v5"])),
            deployment(
                "web",
                1,
                "1",
                json!({"template": {"spec": {"nodeSelector": selector}}}),
            ),
        ]);
        let never_joins = Cause::new(Reason::RegistrationTimeout, "no Node joined");
        world.options.held.insert("b".into(), never_joins);
        sold_out(&mut world, "Standard_D2s_v5");
        let cause = world.plan().unschedulable.remove(0).cause;
        assert_eq!(
            (cause.reason, cause.pool.as_deref()),
            (Reason::AllocationFailure, Some("a"))
        );
        assert!(cause.message.starts_with("pool a: "), "{cause:?}");
    }
}

#[test]
fn a_claim_says_which_offering_it_stands_in_for_and_how_much_dearer_it_is() {
    // The sizes sold out, the pods, and how many times dearer their one node is.
    for (avoided, pods, times) in [
        ("Standard_D2s_v5", 1, Some(8)),
        ("Standard_D2s_v5", 2, Some(4)),
        ("Standard_D4s_v5", 1, None),
    ] {
        let allowed = sizes(&["Standard_D2s_v5", "Standard_D16s_v5"]);
        let mut world = World::new([pool("a", allowed), deployment("web", pods, "1", json!({}))]);
        sold_out(&mut world, avoided);
        let mut plan = world.plan();
        note_avoidances(
            &mut plan,
            &world.snapshot,
            &world.market,
            &world.options,
            world.now,
        );
        let launch = &plan.launches[0];
        let bought_for = BoughtFor::of(&launch.claim(&world.snapshot.pools[0], "a-1"));
        assert_eq!(bought_for.workloads.into_values().sum::<usize>(), pods);
        let ratio = |wanted: f64| (launch.price.hourly() / wanted).round() as u32;
        assert_eq!(bought_for.fallback.map(|it| ratio(it.wanted_price)), times);
    }
}

#[test]
fn a_pod_that_no_leader_plans_for_is_a_fault_after_half_a_minute() {
    let world = World::new([pool("a", json!({})), deployment("web", 1, "1", json!({}))]);
    for (seconds, reason) in [(5, None), (30, Some(NOT_PLANNED))] {
        let mut view = view(&world);
        view.now = waiting_pods(&view)[0].since + SignedDuration::from_secs(seconds);
        let cause = waiting_pods(&view).remove(0).cause;
        assert_eq!(cause.map(|it| it.reason).as_deref(), reason);
    }
}

#[test]
fn a_pod_that_names_its_pool_hears_of_no_other() {
    let on_b = json!({"template": {"spec": {"nodeSelector": {"karpenter.sh/nodepool": "b"}}}});
    let pools = || ["a", "b", "c"].map(|name| pool(name, json!({})));
    for (spec, start, pool) in [
        (on_b, "pool b: cpu 900", Some("b")),
        (json!({}), "each of the pools a, b, c: cpu 900", None),
    ] {
        let world = World::new(
            pools()
                .into_iter()
                .chain([deployment("web", 1, "900", spec)]),
        );
        let cause = world.plan().unschedulable.remove(0).cause;
        assert!(
            cause.message.starts_with(start) && !cause.message.contains(';'),
            "{cause:?}"
        );
        assert_eq!(cause.pool.as_deref(), pool);
    }
}

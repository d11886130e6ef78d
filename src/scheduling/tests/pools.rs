//! Which pool serves a pod, within weights, limits, quota and stock, and why none does.

use std::sync::Arc;
use std::time::Duration;

use windlass_sim::manifests::pool;

use super::*;
use crate::api::CapacityType;
use crate::api::record::Cause;
use crate::catalog::tests::size;
use crate::catalog::{Avoid, AvoidSizes, AvoidZones, Avoidance, Quota, Usage};
use crate::fixtures;
use crate::scheduling::{static_pool_launches, validate};

fn quota(counters: &[(&str, i64)]) -> Quota {
    Quota::new(counters.iter().map(|&(name, limit)| Usage {
        name: name.into(),
        used: 0,
        limit,
    }))
}

fn vcpus(plan: &Plan, pool: &str) -> i64 {
    plan.launches
        .iter()
        .filter(|launch| launch.pool == pool)
        .map(|launch| launch.capacity.cpu / 1000)
        .sum()
}

#[test]
fn weight_beats_price_but_not_room_on_a_node_bought_anyway() {
    let pools = [
        pool_with("dear", &[family("E")], json!({"weight": 10})),
        general(),
    ];
    let mut world = World::new(pools.into_iter().chain([pods("web", 1, "100m", json!({}))]));
    assert_eq!(sizes(&world.plan()), "E2s_v5");
    world.apply([pods(
        "picky",
        1,
        "1",
        json!({"nodeSelector": {labels::SKU_FAMILY: "D"}}),
    )]);
    assert_eq!(sizes(&world.plan()), "D2s_v5");
}

#[test]
fn limits_count_the_capacity_chosen_and_that_already_claimed() {
    let mut world = World::new([
        pool_with("general", &[family("D")], json!({"limits": {"cpu": 20}})),
        pods("web", 7, "1", json!({})),
    ]);
    assert_eq!(vcpus(&world.launch(), "general"), 8);
    world.apply([pods("more", 30, "1", json!({}))]);
    let plan = world.plan();
    assert_eq!(sizes(&plan), "D4s_v5 D8s_v5");
    assert_left_out(
        &plan,
        20,
        Reason::LimitsExceeded,
        "its limit of 20 cpu has 0 left",
    );
}

#[test]
fn a_limit_on_nodes_leads_to_larger_ones() {
    let plan = World::new([
        pool_with("general", &[family("D")], json!({"limits": {"nodes": 1}})),
        pods("web", 17, "1", json!({})),
    ])
    .plan();
    assert_eq!(
        (sizes(&plan).as_str(), plan.unschedulable.len()),
        ("D32s_v5", 0)
    );
}

#[test]
fn a_tight_limit_or_quota_leads_to_the_cheapest_sizes_that_stay_within_it() {
    // The small size is the cheapest for each pod but wastes half its vCPUs; the large one holds all.
    let mut catalog = fixtures::catalog();
    for (size, price) in [
        (size("B2s", 2, 4.0), 0.04),
        (size("M128s", 128, 2048.0), 20.0),
    ] {
        catalog
            .prices
            .insert(&size.name, CapacityType::OnDemand, price);
        catalog.sizes.push(size);
    }
    let two_f64 = 2.0 * 64.0 * 0.0423;
    for (limits, cores) in [
        (json!({"cpu": 130}), 1000),
        (json!({"nodes": 2}), 1000),
        (json!({}), 130),
    ] {
        let pool = pool_with("any", &[], json!({"limits": limits}));
        let mut world = World::new([pool, pods("web", 120, "1", json!({}))]);
        (world.market.catalog, world.market.quota) =
            (Arc::new(catalog.clone()), quota(&[("cores", cores)]));
        let plan = world.plan();
        assert!(
            plan.unschedulable.is_empty() && plan.hourly() < two_f64 + 1e-6,
            "{limits}: {}",
            sizes(&plan)
        );
    }
}

#[test]
fn when_quota_runs_out_under_the_preferred_pool_the_next_takes_the_rest() {
    let a = pool_with("a", &[family("F")], json!({"weight": 100}));
    let mut world = World::new([
        a,
        pool_with("b", &[family("D")], json!({"weight": 10})),
        pods("web", 400, "1", json!({})),
    ]);
    world.market.quota = quota(&[("Fs_v2 Family", 16), ("cores", 1000)]);
    let plan = world.plan();
    assert_eq!((vcpus(&plan, "a"), plan.unschedulable.len()), (16, 0));
    world.market.quota = quota(&[("cores", 64)]);
    assert_left_out(
        &world.plan(),
        337,
        Reason::RegionalQuotaReached,
        "pool b: the regional quota (cores) has 0 vCPUs left",
    );
    world.market.quota = quota(&[
        ("cores", 64),
        ("Fs_v2 Family", 0),
        ("Ds_v5 Family", 0),
        ("Dps_v5 Family", 1),
    ]);
    assert_left_out(
        &world.plan(),
        400,
        Reason::SubscriptionQuotaReached,
        "pool a: the quota of fs_v2family has 0 vCPUs left",
    );
}

#[test]
fn a_stock_out_is_avoided_and_named_until_it_ends() {
    let mut world = World::new([
        pool("one", json!({})),
        pods(
            "web",
            1,
            "1",
            json!({"nodeSelector": {labels::PLACEMENT_SCOPE: "zonal"}}),
        ),
    ]);
    let mut zones = Vec::new();
    while let Some(launch) = world.plan().launches.first() {
        let avoid = Avoid {
            sizes: AvoidSizes::This,
            zones: AvoidZones::This,
            both_capacity_types: true,
            duration: Duration::from_secs(3600),
        };
        world.market.unavailable.insert(Avoidance::new(
            avoid,
            &launch.offering,
            None,
            Reason::ZonalAllocationFailure,
            "ZonalAllocationFailed",
            world.now,
        ));
        zones.push(launch.offering.zone.0);
    }
    assert_eq!(zones, [1, 2, 3]);
    assert_left_out(
        &world.plan(),
        1,
        Reason::ZonalAllocationFailure,
        "/on-demand. Every offering that fits is avoided, the first until 2026-01-05T13:00:00Z",
    );
    world.advance(3600);
    assert_eq!(sizes(&world.plan()), "D2s_v5");
}

#[test]
fn a_pod_left_out_hears_what_each_pool_lacked_and_holds_up_no_other() {
    let taints =
        json!({"template": {"spec": {"taints": [{"key": "gpu", "effect": "NoSchedule"}]}}});
    let classless = json!({"template": {"spec": {"nodeClassRef": {"name": "gone"}}}});
    let pools = [
        general(),
        pool_with("tainted", &[], taints),
        pool_with("f", &[family("F")], json!({})),
        pool_with("lost", &[], classless),
        pool("held", json!({})),
    ];
    let mut world = World::new(pools.into_iter().chain([
        pods(
            "huge",
            1,
            "100",
            json!({"nodeSelector": {labels::SKU_FAMILY: "D"}}),
        ),
        pods("web", 1, "1", json!({})),
    ]));
    world.options.held.insert(
        "held".into(),
        Cause::new(Reason::SubnetFull, "its subnet is full"),
    );
    let plan = world.plan();
    assert_eq!(sizes(&plan), "D2s_v5");
    let expected = "pool held: its subnet is full; pool lost: its AKSNodeClass gone does not exist; \
        pool general: cpu 100 is asked for, and its matching sizes have at most 63260m free after daemons; \
        pool tainted: the pod does not tolerate its taint gpu:NoSchedule; \
        pool f: none of its nodes would have karpenter.azure.com/sku-family In [D]";
    assert_left_out(&plan, 1, Reason::SubnetFull, expected);
}

#[test]
fn pods_that_no_pool_is_meant_for_buy_nothing() {
    let outside = required(
        "nodeAffinity",
        json!({"nodeSelectorTerms": [{"matchExpressions": [require(labels::NODEPOOL, "DoesNotExist", &[])]}]}),
    );
    let plan = World::new([
        general(),
        pods("outside", 1, "1", outside),
        pods("dra", 1, "1", json!({"resourceClaims": [{"name": "gpu"}]})),
    ])
    .plan();
    assert_eq!((plan.launches.len(), plan.ignored.len()), (0, 1));
    assert_left_out(
        &plan,
        1,
        Reason::NoCompatibleInstanceTypes,
        "dynamic resource claims",
    );
}

#[test]
fn a_pod_with_too_many_choices_is_refused_and_the_others_are_planned() {
    let choosy = |name, terms, preferences| {
        let term = |n| json!({"matchExpressions": [require("team", "NotIn", &[&format!("t{n}")])]});
        let preferred = (0..preferences).map(|n| json!({"weight": 1, "preference": term(n)}));
        let affinity = json!({"nodeAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution":
                {"nodeSelectorTerms": (0..terms).map(term).collect::<Vec<_>>()},
            "preferredDuringSchedulingIgnoredDuringExecution": preferred.collect::<Vec<_>>(),
        }});
        pods(name, 1, "1", json!({"affinity": affinity}))
    };
    let plan = World::new([
        general(),
        choosy("within", 32, 15),
        choosy("past", 1000, 100),
    ])
    .plan();
    assert_eq!(plan.launches.len(), 1);
    assert_left_out(&plan, 1, Reason::NoCompatibleInstanceTypes, "limit of 512");
}

#[test]
fn a_static_pool_spreads_its_nodes_within_its_limit_and_takes_no_orders_from_pods() {
    let world = World::new([
        pool("fixed", json!({"replicas": 9, "limits": {"nodes": 6}})),
        pods("web", 1, "1", json!({})),
    ]);
    let (launches, lack) = static_pool_launches(
        &world.snapshot.pools[0],
        9,
        &world.snapshot,
        &world.market,
        &world.options,
        world.now,
    );
    assert_eq!(
        launches
            .iter()
            .map(|launch| launch.offering.zone.0)
            .collect_vec(),
        [1, 2, 3, 1, 2, 3]
    );
    assert_eq!(lack.map(|cause| cause.reason), Some(Reason::LimitsExceeded));
    assert_left_out(
        &world.plan(),
        1,
        Reason::NoCompatibleInstanceTypes,
        "no NodePool",
    );
}

#[test]
fn an_invalid_pool_names_its_fields_and_stops_no_other() {
    let mut world = World::new([
        general(),
        pool("z", json!({})),
        pods("web", 1, "1", json!({})),
    ]);
    let bad = Arc::make_mut(world.snapshot.pools.last_mut().unwrap());
    bad.spec
        .template
        .metadata
        .labels
        .insert(HOSTNAME.into(), "x".into());
    bad.spec.template.spec.requirements[0].values = vec!["reserved".into()];
    let expected = "spec.template.metadata.labels.kubernetes.io/hostname: kubernetes.io/hostname is reserved; \
        spec.template.spec.requirements[0]: karpenter.sh/capacity-type can only be on-demand or spot";
    assert_eq!(validate(bad).unwrap_err(), expected);
    assert_eq!(world.plan().launches[0].pool, "general");
}

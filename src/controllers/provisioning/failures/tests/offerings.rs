//! Offerings and zones that fail, sell out or are evicted are avoided and then probed.

use super::*;

fn out_in(zone: u8) -> impl Fn(&OfferingKey) -> Outcome {
    move |key| {
        if key.zone.0 == zone {
            Outcome::SoldOut
        } else {
            Outcome::Joins
        }
    }
}

#[test]
fn after_a_node_that_never_became_usable_the_next_try_goes_to_another_zone() {
    for reason in [
        Reason::InitializationTimeout,
        Reason::RegistrationTimeout,
        Reason::Unhealthy,
    ] {
        let mut rig = Rig::new([four_families(), web(3, json!({}))]);
        let outcome = |key: &OfferingKey| {
            if key.zone.0 == 1 {
                Outcome::Fails(reason)
            } else {
                Outcome::Joins
            }
        };
        rig.run(60, outcome);
        let zones = rig.bought.iter().map(|(_, key)| key.zone.0).collect_vec();
        assert_eq!(
            (rig.waiting(), &zones[..]),
            (0, &[1, 2, 3, 2][..]),
            "{reason}"
        );

        // A growing workload tries the zone again with single machines, ever less often.
        for replicas in (8..=400).step_by(4) {
            rig.world.apply([web(replicas, json!({}))]);
            rig.run(60, outcome);
            assert_eq!(rig.waiting(), 0);
        }
        let tries = rig.bought.iter().filter(|(_, key)| key.zone.0 == 1);
        let gaps = tries.tuple_windows().map(|(a, b)| b.0 - a.0).collect_vec();
        assert!(
            gaps.len() >= 3 && gaps.iter().tuple_windows().all(|(a, b)| a < b),
            "{gaps:?}"
        );
    }
}

#[test]
fn an_offering_that_has_failed_twice_is_probed_after_a_rest_or_a_new_image() {
    const DAY: u64 = 86_400;
    type Change = fn(&mut World);
    let a_day: Change = |world| world.advance(DAY);
    let a_week: Change = |world| world.advance(7 * DAY);
    let new_image: Change = |world| {
        let class = Arc::make_mut(&mut world.snapshot.classes[0]);
        let image = json!({"id": world.now, "requirements": []});
        class.status.get_or_insert_default().images = vec![serde_json::from_value(image).unwrap()];
    };
    let edit: Change = |world| {
        let pool = Arc::make_mut(&mut world.snapshot.pools[0]);
        (pool.spec.template.metadata.labels)
            .insert(format!("at{}", world.now.as_second()), "1".into());
    };
    for (name, between, expected) in [
        ("a day", vec![a_day], [5, 5, 1, 1]),
        ("a new image", vec![new_image], [5, 5, 1, 1]),
        ("both", vec![a_day, new_image], [5, 5, 1, 1]),
        ("two weeks", vec![a_week, new_image, a_week], [5; 4]),
        ("an edit", vec![edit], [5; 4]),
    ] {
        let mut rig = Rig::new([pool_of(on_demand(&["Standard_D2s_v5"]))]);
        let burst = |rig: &mut Rig, outcome, steps| {
            rig.world.apply([web(5, in_zone(1))]);
            (0..steps).for_each(|_| _ = rig.step(|_| outcome));
            rig.world.snapshot.pods.clear();
            for change in &between {
                change(&mut rig.world);
                rig.pass();
            }
            rig.bought.drain(..).count()
        };
        let failing = Outcome::Fails(Reason::RegistrationTimeout);
        assert_eq!(
            [(); 4].map(|()| burst(&mut rig, failing, 1)),
            expected,
            "{name}"
        );
        assert_eq!(burst(&mut rig, Outcome::Joins, 2), 5, "{name}");
    }
}

#[test]
fn an_evicted_spot_offering_is_avoided_and_on_demand_comes_last() {
    for reason in [Reason::SpotEviction, Reason::MachineGone] {
        let mut requirements = on_demand(&["Standard_D2s_v5"]);
        requirements[0]["values"] = json!(["spot", "on-demand"]);
        let mut rig = Rig::new([pool_of(requirements), web(1, json!({}))]);
        for n in 1..=4 {
            rig.run(10, |_| Outcome::Joins);
            rig.evict_node(&format!("a-000{n}"), reason);
        }
        rig.run(10, |_| Outcome::Joins);
        let bought = rig
            .bought
            .iter()
            .map(|(_, key)| format!("{}/{}", key.zone, key.capacity_type));
        assert_eq!(
            bought.collect_vec(),
            ["1/spot", "2/spot", "3/spot", "0/spot", "1/on-demand"]
        );
    }
}

#[test]
fn a_pod_that_has_only_the_evicted_offering_gets_it_again_at_once() {
    let mut requirements = on_demand(&["Standard_D2s_v5"]);
    requirements[0]["values"] = json!(["spot"]);
    let mut rig = Rig::new([pool_of(requirements), web(1, in_zone(1))]);
    rig.run(10, |_| Outcome::Joins);
    rig.evict_node("a-0001", Reason::SpotEviction);
    assert_eq!(rig.pass().1.len(), 1);
}

#[test]
fn spot_nodes_are_spread_over_sizes_and_zones_of_about_equal_price() {
    let sizes = ["Standard_D2s_v5", "Standard_D2ps_v5", "Standard_E2s_v5"];
    let requirements = |kind: CapacityType| {
        json!([
            {"key": CAPACITY_TYPE, "operator": "In", "values": [kind]},
            {"key": INSTANCE_TYPE, "operator": "In", "values": sizes},
        ])
    };
    for (kind, expected) in [
        (CapacityType::Spot, vec![2; 6]),
        (CapacityType::OnDemand, vec![4; 3]),
    ] {
        let mut rig = Rig::new([pool_of(requirements(kind))]);
        for replicas in [1, 2, 3, 4, 12] {
            rig.world.apply([web(replicas, json!({}))]);
            rig.run(10, |_| Outcome::Joins);
        }
        let counts = rig.bought.iter().map(|(_, key)| key).counts();
        assert!(counts.keys().all(|key| key.size != "Standard_E2s_v5"));
        assert_eq!(counts.into_values().collect_vec(), expected, "{kind}");
    }
}

#[test]
fn a_stock_out_is_probed_every_three_minutes_while_pods_have_no_alternative() {
    let mut rig = Rig::new([pool("a", json!({})), web(4, in_zone(2))]);
    rig.run(600, out_in(2));
    assert_eq!(rig.times(), [0, 0, 0, 0, 190, 380, 570]);
    rig.run(200, |_| Outcome::Joins);
    assert_eq!((rig.waiting(), rig.bought.len()), (0, 11));

    // With an alternative there is no probe.
    let mut rig = Rig::new([pool("a", json!({})), web(3, json!({}))]);
    rig.run(900, out_in(2));
    assert_eq!((rig.waiting(), rig.bought.len()), (0, 4));
}

#[test]
fn probes_take_turns_over_the_zones_one_an_interval_and_heed_min_values() {
    let mut requirements = on_demand(&["Standard_D2s_v5", "Standard_D4s_v5"]);
    requirements[1]["minValues"] = 2.into();
    let mut rig = Rig::new([pool_of(requirements), web(1, json!({}))]);
    rig.run(100, |_| Outcome::SoldOut);
    assert_eq!(rig.bought.drain(..).count(), 4);
    rig.run(3000, |key| {
        if key.zone.0 == 3 {
            Outcome::Joins
        } else {
            Outcome::SoldOut
        }
    });
    assert_eq!(rig.waiting(), 0);
    assert!(
        rig.times()
            .iter()
            .tuple_windows()
            .all(|(a, b)| b - a >= 180),
        "{:?}",
        rig.bought
    );
}

#[test]
fn a_static_pool_and_an_avoidance_from_an_earlier_release_are_probed_too() {
    let mut requirements = on_demand(&["Standard_D2s_v5"]).as_array().unwrap().clone();
    requirements.push(json!({"key": ZONE, "operator": "In", "values": ["westus2-1"]}));
    let mut rig = Rig::new([pool_of(requirements.into())]);
    rig.world.market.unavailable = serde_json::from_value(json!([{
        "sizes": {"one": "Standard_D2s_v5"}, "zones": {"one": 1}, "capacityType": null,
        "tried": {"size": "Standard_D2s_v5", "zone": 1, "capacityType": "on-demand"},
        "reason": "ZonalAllocationFailure", "code": "ZonalAllocationFailed", "until": "2026-01-05T13:00:00Z",
    }]))
    .unwrap();
    for expected in [0, 1] {
        rig.pass();
        let World {
            snapshot,
            market,
            options,
            now,
            ..
        } = &rig.world;
        let (launches, shortfall) =
            static_pool_launches(&snapshot.pools[0], 5, snapshot, market, options, *now);
        assert_eq!(
            (launches.len(), shortfall.unwrap().reason),
            (expected, Reason::ZonalAllocationFailure)
        );
        rig.world.advance(180);
    }
}

#[test]
fn a_sold_out_zone_costs_few_failures_and_no_further_node_that_a_spread_forbids() {
    let spread = json!({"topologySpreadConstraints": [{
        "maxSkew": 1, "minDomains": 3, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }]});
    let mut rig = Rig::new([four_families(), web(3, spread.clone())]);
    rig.run(10, out_in(2));
    rig.world.apply([web(9, spread)]);
    rig.run(1800, out_in(2));
    let (failed, elsewhere): (Vec<_>, Vec<_>) =
        rig.bought.iter().partition(|(_, key)| key.zone.0 == 2);
    assert_eq!((elsewhere.len(), rig.waiting()), (2, 7));
    let early = failed.iter().filter(|(second, _)| *second < 180).count();
    assert!(early <= 6 && failed.len() <= early + 10, "{failed:?}");

    rig.run(300, |_| Outcome::Joins);
    assert_eq!((rig.waiting(), rig.world.snapshot.claims.len()), (0, 9));
}

#[test]
fn a_probe_keeps_no_node_in_another_zone_for_pods_that_may_not_use_it() {
    let spread = json!({"topologySpreadConstraints": [{
        "maxSkew": 1, "minDomains": 3, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule",
        "labelSelector": {"matchLabels": {"app": "web"}},
    }]});
    let mut rig = Rig::new([pool("a", json!({})), web(6, spread)]);
    let joined = rig.step(out_in(2));
    let zone_of = |name: &&String| rig.world.node(name).labels[ZONE].clone();
    let usable = joined.iter().unique_by(zone_of).cloned().collect_vec();
    let nominations = rig.world.options.nominations.clone();
    rig.world.bind(|uid| {
        let target = nominations.target_of(uid)?.to_owned();
        usable.contains(&target).then_some(target)
    });
    rig.world.advance(200);
    let (plan, new) = rig.pass();
    assert_eq!((new.len(), plan.placed.len()), (1, 0));
    // Only the probe's own pod has a place while it is on its way.
    assert_eq!(rig.pass().0.placed.len(), 1);
}

#[test]
fn a_third_family_is_still_tried_at_once_where_two_are_sold_out() {
    let mut rig = Rig::new([four_families(), web(3, in_zone(2))]);
    let is_out = |key: &OfferingKey| ["Standard_F2s_v2", "Standard_D2s_v5"].contains(&&*key.size);
    rig.run(40, |key| {
        if is_out(key) {
            Outcome::SoldOut
        } else {
            Outcome::Joins
        }
    });
    assert_eq!(rig.times(), [0, 0, 0, 10, 10, 10, 20, 30, 30]);
    assert_eq!(rig.waiting(), 0);
}

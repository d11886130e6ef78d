//! Many tenants whose rules all differ: the indexes against the plain definitions, and the budget.

use std::collections::BTreeSet;
use std::sync::Arc;

use windlass_sim::tenants::{OWNER, SHAPES, generated};

use super::*;
use crate::api::Resources;
use crate::catalog::Size;
use crate::model::{Node, Pod, PodTerm, Snapshot};
use crate::scheduling::planner::Planner;
use crate::scheduling::topology::RuleKind;
use crate::scheduling::{Placement, RemovalTrial, WhatIf};

fn seeds() -> std::ops::Range<u64> {
    0..std::env::var("PLANNER_SEEDS").map_or(12, |seeds| seeds.parse().unwrap())
}

fn tenants(seed: u64, numbers: std::ops::Range<usize>) -> impl Iterator<Item = Value> {
    numbers.map(move |n| generated(seed * 1000 + n as u64, n, 30))
}

fn shaped(name: &str, count: usize) -> impl Iterator<Item = Value> {
    (0..count).map(SHAPES.iter().find(|it| it.0 == name).unwrap().1)
}

/// As Kubernetes defines it.
fn selects(term: &PodTerm, pod: &Pod, snapshot: &Snapshot) -> bool {
    let by_labels = term.namespace_selector.as_ref().is_some_and(|selector| {
        let mut all = snapshot.namespaces.iter();
        selector.0.is_empty()
            || all.any(|it| it.name == pod.namespace() && selector.matches(&it.labels))
    });
    (by_labels || term.namespaces.contains(&pod.shape.namespace))
        && term.selector.matches(&pod.labels)
}

#[test]
fn counters_hold_the_pods_that_their_rules_select() {
    let mut spared = 0;
    for seed in seeds() {
        let mut world = World::new(tenants(seed, 0..90).chain([general()]));
        world.snapshot.namespaces.remove(1);
        let snapshot = &world.snapshot;
        let planner = Planner::for_waiting_pods(snapshot, &world.market, &world.options, world.now);
        let Planner { pods, groups, .. } = planner.unwrap();
        let all = (pods.iter().zip(&groups.of_pod))
            .map(|(pod, group)| (pod, &groups.all[*group.as_ref().unwrap()]));
        for (pod, group) in all.clone() {
            let (shape, rules) = (&pod.shape, group.rules(0, &groups.counters));
            let (own, inverse) = rules.split_at(group.relaxation.rules.len());
            spared += own.iter().filter(|it| !it.spared.is_empty()).count();
            for (other, its) in all.clone() {
                let matches = |term| selects(term, other, snapshot);
                let all_required = shape.affinity.iter().filter(|it| it.required).all(matches);
                let plain = (shape.affinity.iter())
                    .map(|it| {
                        if it.required {
                            all_required
                        } else {
                            matches(it)
                        }
                    })
                    .chain(shape.anti_affinity.iter().map(matches))
                    .chain(shape.spreads.iter().map(|it| {
                        other.namespace() == pod.namespace() && it.selector.matches(&other.labels)
                    }))
                    .chain(shape.host_ports.iter().map(|port| {
                        (other.shape.host_ports.iter()).any(|it| it.clashes_with(port))
                    }));
                let found = own.iter().map(|rule| rule.selects(&its.counters));
                let pair = format!("seed {seed}: {} and {}", pod.name, other.name);
                assert_eq!(found.collect_vec(), plain.collect_vec(), "{pair}");

                let plain = (other.shape.anti_affinity.iter())
                    .filter(|term| term.required && selects(term, pod, snapshot))
                    .map(|term| &*term.topology_key);
                let found = inverse.iter().filter(|rule| rule.selects(&its.counters));
                assert_eq!(found.map(|it| it.key).counts(), plain.counts(), "{pair}");
                // Only parts that do not overlap can be subtracted.
                for rule in &rules {
                    let parts = rule.spared.iter().filter(|it| its.counters.contains(it));
                    let whole = usize::from(its.counters.contains(&rule.counter));
                    assert!(parts.count() <= whole, "{pair}");
                    assert!(rule.spared.is_empty() || matches!(rule.kind, RuleKind::AntiAffinity));
                }
            }
        }
    }
    assert!(spared > 100, "only {spared} rules were split");
}

/// Whether an anti-affinity or a host port forbids two pods to be on these nodes.
fn clash((a, on_a): (&Pod, &Node), (b, on_b): (&Pod, &Node), snapshot: &Snapshot) -> bool {
    let repels = |from: &Pod, to| {
        from.shape.anti_affinity.iter().any(|term| {
            let key = &term.topology_key;
            term.required && on_a.label(key) == on_b.label(key) && selects(term, to, snapshot)
        })
    };
    let mut ports = (a.shape.host_ports.iter()).cartesian_product(&b.shape.host_ports);
    a.uid != b.uid
        && (repels(a, b)
            || repels(b, a)
            || (on_a.name == on_b.name && ports.any(|(a, b)| a.clashes_with(b))))
}

#[test]
fn tenants_never_clash_and_get_no_node_while_one_would_take_them() {
    let (mut bought, mut placed) = (0, 0);
    for seed in seeds() {
        let mut world = World::new([general()]);
        for wave in [0..50, 50..90] {
            // A zone that one tenant keeps to itself would leave little to plan.
            let wave = tenants(seed, wave);
            world.apply(wave.filter(|it| seed % 3 == 0 || !it["spec"].to_string().contains(ZONE)));
            let (old, plan) = (world.snapshot.nodes.clone(), world.settle());
            let snapshot = &world.snapshot;
            let running = snapshot.pods.iter().filter_map(|pod| {
                let mut nodes = snapshot.nodes.iter();
                Some((
                    &**pod,
                    &**nodes.find(|it| pod.node_name.as_ref() == Some(&it.name))?,
                ))
            });
            let running = running.collect_vec();
            let clashes = |own| running.iter().any(|other| clash(own, *other, snapshot));
            for &own in &running {
                assert!(!clashes(own), "seed {seed}: {}", own.0.name);
            }
            let launched = plan.launches.iter().flat_map(|it| &it.pods);
            let simple = launched.filter(|pod| {
                let shape = &pod.shape;
                (shape.affinity.is_empty() && shape.spreads.is_empty())
                    && shape.anti_affinity.iter().all(|it| it.required)
            });
            for (pod, node) in simple.cartesian_product(&old) {
                let used = running.iter().filter(|it| it.1.name == node.name);
                let used: Resources = used.map(|it| &it.0.shape.requests).sum();
                let takes = pod.shape.requests.fits(&(&node.allocatable - &used))
                    && pod.shape.selects(&node.labels)
                    && !clashes((&**pod, &**node));
                // A spread of a pod that was planned there keeps others off too.
                let is_spread =
                    |it: &Placement| it.target() == node.name && !it.pod.shape.spreads.is_empty();
                let is_kept = plan.placed.iter().any(is_spread);
                assert!(
                    !takes || is_kept,
                    "seed {seed}: {} on {}",
                    pod.name,
                    node.name
                );
                bought += 1;
            }
            placed += plan.placed.len();
        }
    }
    assert!(bought > 100 && placed > 100, "{bought} and {placed}");
}

#[test]
fn each_of_many_tenants_that_keep_apart_gets_one_node_for_all_its_pods() {
    let pods = shaped("apart by mismatchLabelKeys, three sizes each", 2100);
    let plan = World::new(pods.chain([general()])).plan();
    assert_eq!((plan.launches.len(), plan.unschedulable.len()), (700, 0));
    for launch in &plan.launches {
        assert!(launch.pods.iter().map(|it| &it.labels["team"]).all_equal());
    }
}

fn names<'p>(pods: impl IntoIterator<Item = &'p Arc<Pod>>) -> BTreeSet<String> {
    pods.into_iter().map(|pod| pod.name.clone()).collect()
}

/// A hundred tenants whose selectors all overlap, and a budget for a few of them.
fn crowded(others: impl IntoIterator<Item = Value>) -> World {
    let pods = shaped("overlapping anti-affinities", 100);
    let mut world = World::new(pods.chain([general()]));
    world.apply(others);
    world.options.budget = Some(60_000);
    world
}

#[test]
fn costly_pods_hold_up_neither_ordinary_ones_nor_another_namespace() {
    let mut costly = shaped("overlapping anti-affinities", 101).last().unwrap();
    costly["metadata"]["namespace"] = "other".into();
    let terms = &mut costly["spec"]["affinity"]["podAntiAffinity"];
    terms["requiredDuringSchedulingIgnoredDuringExecution"][0]["namespaces"] = json!(["default"]);
    let plan = crowded([pods("web", 6, "1", spread("web", ZONE)), costly]).plan();
    let deferred = names(&plan.deferred);
    assert!((80..98).contains(&deferred.len()), "{deferred:?}");
    assert!(
        deferred
            .iter()
            .all(|it| it.starts_with('t') && it != "t100")
    );
    assert_left_out(&plan, deferred.len(), Reason::PlanningDeferred, "its turn");
}

/// Sixty selectors that are cheap to match, but that each select every pod.
#[test]
fn pods_that_are_costly_only_to_pack_are_deferred_too() {
    let shared = json!({"a": "x", "b": "x", "c": "x"});
    let tenants = (0..200).map(|n| {
        let (key, values) = (["a", "b", "c"][n % 3], ["x".into(), format!("v{}", n % 20)]);
        let selector = json!({"matchExpressions": [{"key": key, "operator": "In", "values": values}]});
        let spread = json!({"maxSkew": 500, "topologyKey": HOSTNAME, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": selector});
        let mut tenant = pods(&format!("t{n}"), 1, "100m", json!({"topologySpreadConstraints": [spread]}));
        let labels = &mut tenant["spec"]["template"]["metadata"]["labels"];
        (labels.as_object_mut().unwrap()).extend(shared.as_object().unwrap().clone());
        tenant
    });
    let mut web = pods("web", 6, "1", spread("web", ZONE));
    let labels = &mut web["spec"]["template"]["metadata"]["labels"];
    (labels.as_object_mut().unwrap()).extend(shared.as_object().unwrap().clone());
    let mut world = World::new(tenants.chain([general(), web]));
    assert_eq!(world.plan().deferred.len(), 0);
    world.options.budget = Some(600_000);
    let deferred = names(&world.plan().deferred);
    assert_eq!(deferred.len(), 150);
    assert!(deferred.iter().all(|it| it.starts_with('t')));
}

#[test]
fn deferred_pods_keep_their_claims_and_all_get_one_in_the_end() {
    let (mut world, mut served) = (crowded([]), BTreeSet::new());
    for _ in 0..40 {
        let plan = world.launch();
        assert_eq!(names(plan.placed.iter().map(|it| &it.pod)), served);
        assert!(plan.placed.iter().map(|it| it.target()).all_unique());
        served.extend(names(plan.launches.iter().flat_map(|it| &it.pods)));
    }
    assert_eq!((served.len(), world.snapshot.claims.len()), (100, 100));
    world.options.nominations = Default::default();
    let restarted = world.plan();
    assert!(!restarted.deferred.is_empty());
    assert_eq!((restarted.placed.len(), restarted.launches.len()), (100, 0));
}

#[test]
fn pods_that_can_have_no_node_do_not_keep_the_budget() {
    let mut world = crowded([pool_with("general", &[], json!({"limits": {"cpu": "0"}}))]);
    let mut waiting = names(&world.snapshot.pods);
    for _ in 0..20 {
        let deferred = names(&world.launch().deferred);
        assert!(!deferred.is_empty());
        waiting.retain(|it| deferred.contains(it));
    }
    assert_eq!(waiting, BTreeSet::new());
}

#[test]
fn removal_trials_hold_the_nodes_of_deferred_pods_in_turn() {
    let mut world = crowded([]);
    world.options.budget = None;
    world.settle();
    world.options.budget = Some(500_000);
    let mut held: BTreeSet<_> = (world.snapshot.nodes.iter().map(|it| it.name.clone())).collect();
    for turn in 0..30 {
        let mut what_if = WhatIf::new(&world.snapshot, &world.market, &world.options, world.now);
        held.retain(|node| {
            let plan = what_if.simulate(&RemovalTrial::without(&[node]));
            assert_eq!(
                (
                    plan.placed.len(),
                    plan.launches.len() + plan.unschedulable.len()
                ),
                (0, 1)
            );
            plan.launches.is_empty()
        });
        assert!(turn > 0 || !held.is_empty());
        world.advance(600);
    }
    assert_eq!(held, BTreeSet::new());
}

#[test]
fn values_of_an_open_label_that_a_pool_has_no_room_for_get_their_turn() {
    let open = pool_with("open", &[require(OWNER, "Exists", &[])], json!({}));
    let mut world = World::new(shaped("own node label", 30).chain([open]));
    let catalog = Arc::make_mut(&mut world.market.catalog);
    let size = catalog.size("Standard_D2s_v5").unwrap().clone();
    catalog.sizes.extend((6..1200).map(|n| Size {
        name: format!("Standard_D2s_v{n}"),
        ..size.clone()
    }));
    catalog.sizes.sort_by(|a, b| a.name.cmp(&b.name));
    let mut first = world.plan();
    let deferred = names(&first.deferred);
    assert_left_out(
        &first,
        deferred.len(),
        Reason::PlanningDeferred,
        "open labels",
    );
    first.launches.clear();
    world.options.nominations.renew(&first, world.now);
    assert!(names(&world.plan().deferred).is_disjoint(&deferred));
}

#[test]
fn a_pod_with_too_many_terms_is_refused_by_name() {
    let terms = Value::from_iter((0..513).map(|n| term(&n.to_string(), HOSTNAME)));
    let plan = World::new([
        general(),
        pods("a", 1, "1", required("podAntiAffinity", terms)),
    ])
    .plan();
    assert_left_out(&plan, 1, Reason::NoCompatibleInstanceTypes, "limit of 512");
}

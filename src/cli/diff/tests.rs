//! Edits of a settled cluster, each with the answer that it must get.

use std::sync::Arc;

use itertools::Itertools;
use serde_json::{Value, json};
use windlass_sim::manifests::{class, daemon_set, deployment, on_demand, overlay, pdb, pod, pool};

use super::changes::Prevented;
use super::*;
use crate::cli::plan::edit;
use crate::cli::plan::manifests::Manifests;
use crate::fixtures::World;

const D2: &str = "Standard_D2s_v5";
const D4: &str = "Standard_D4s_v5";
const E2: &str = "Standard_E2s_v5";

/// A cluster at rest whose nodes took a minute to boot, and the objects that were applied to it.
struct Cluster(World, Vec<Value>);

impl Cluster {
    fn of(objects: impl IntoIterator<Item = Value>) -> Self {
        let mut objects = objects.into_iter().collect_vec();
        objects.insert(0, class("default", json!({})));
        for it in &mut objects {
            let kind = it["kind"].as_str().unwrap().to_owned();
            crate::cli::plan::manifests::schema::add_defaults(&kind, &mut it["spec"]);
        }
        let mut world = World::new(objects.clone());
        for fixed in world
            .snapshot
            .pools
            .clone()
            .iter()
            .filter(|it| it.is_static())
        {
            let (count, at) = (fixed.spec.replicas.unwrap() as usize, &world);
            let (launches, _) = crate::scheduling::static_pool_launches(
                fixed,
                count,
                &at.snapshot,
                &at.market,
                &at.options,
                at.now,
            );
            for (n, launch) in launches.iter().enumerate() {
                let mut claim = launch.claim(fixed, &format!("fixed-{n}"));
                claim.metadata.creation_timestamp = Some(world.now.into());
                world.snapshot.claims.push(Arc::new(claim));
            }
        }
        world.launch();
        world.advance(60);
        world.settle();
        world.advance(3600);
        Self(world, objects)
    }

    fn diff(&self, files: impl IntoIterator<Item = Value>) -> DiffReport {
        let (world, mut manifests) = (&self.0, Manifests::default());
        manifests.sources = Some(Default::default());
        (files.into_iter()).for_each(|it| assert_eq!(manifests.add_from_file(it), Ok(vec![])));
        let edits = manifests
            .sources
            .take()
            .unwrap()
            .into_iter()
            .map(|(key, given)| {
                let is_same =
                    |it: &&Value| it["kind"] == *key.0 && it["metadata"]["name"] == *key.2;
                let mut live = self.1.iter().find(is_same).cloned().unwrap_or_default();
                if let Some(metadata) = live.get_mut("metadata") {
                    metadata["namespace"] = given["metadata"]["namespace"].clone();
                }
                Edit::new(key, &given, live)
            });
        let mut edits = edits.collect_vec();
        edit::store(&mut edits, &mut manifests).unwrap();
        let before = Start {
            snapshot: world.snapshot.clone(),
            releases: Vec::new(),
            market: world.market.clone(),
            options: world.options.clone(),
            history: Default::default(),
            gates: "".parse().unwrap(),
            now: world.now,
        };
        let (snapshot, releases) = manifests.stage(world.snapshot.clone(), world.now).unwrap();
        let after = Start {
            snapshot,
            releases,
            ..before.clone()
        };
        let report = compare(before, after, edits, Vec::new()).unwrap();
        let text = report.to_string();
        assert!(
            report.complete && text.lines().all(|it| it.len() <= 100),
            "{text}"
        );
        report
    }
}

/// The nodes removed and added, the pods moved and pending, and the nodes blocked.
fn counts(it: &changes::Changes) -> [usize; 5] {
    let (pods, pending) = (it.moved_pods.len(), it.pending_pods.len());
    [
        it.removed.len(),
        it.added.len(),
        pods,
        pending,
        it.blocked.len(),
    ]
}

#[track_caller]
fn assert_causes(report: &DiffReport, expected: [usize; 5], words: &str) {
    let text = report.to_string();
    let unwrapped = text.split_whitespace().join(" ");
    assert!(
        counts(&report.caused) == expected && unwrapped.contains(words),
        "{:?}\n{text}",
        counts(&report.caused)
    );
    assert_eq!(report.has_effect, !text.contains("No effect"));
}

fn template(spec: Value) -> Value {
    json!({"template": {"spec": spec}})
}

fn budgets(budgets: Value) -> Value {
    json!({"disruption": {"budgets": budgets}})
}

fn web(replicas: usize, cpu: &str) -> Value {
    deployment("web", replicas, cpu, json!({}))
}

fn bigger_disks() -> Value {
    class("default", json!({"osDiskSizeGB": 256}))
}

#[test]
fn each_edit_of_a_pool_or_class_gets_its_answer() {
    let cluster = Cluster::of([pool("main", json!({})), web(4, "1")]);
    let main = |spec| pool("main", spec);
    let taint = json!([{"key": "gpu", "effect": "NoSchedule"}]);
    let sizes = |sizes| main(template(json!({"requirements": on_demand(sizes)})));
    let (none, roll) = ([0; 5], [4, 4, 4, 0, 0]);
    for (edit, expected, words) in [
        (main(json!({})), none, "NodePool main: unchanged No effect"),
        (
            class("default", json!({"osDiskSizeGB": 128})),
            none,
            "unchanged",
        ),
        (
            class("default", json!({"tags": {"a": "b"}})),
            none,
            "changed in place",
        ),
        (class("other", json!({})), none, "created No effect"),
        (bigger_disks(), roll, "on-demand -0.3840 NodeClassDrift"),
        (
            bigger_disks(),
            roll,
            "128 -> 256 The edit replaces 4 nodes and moves 4 pods, in about 2m",
        ),
        (
            main(json!({"template": {"metadata": {"labels": {"a": "b"}}}})),
            roll,
            "NodePoolDrifted",
        ),
        (
            main(template(json!({"expireAfter": "24h"}))),
            roll,
            "about 4.0 nodes a day",
        ),
        (
            main(template(json!({"expireAfter": "43200m"}))),
            none,
            "No effect",
        ),
        (
            main(template(json!({"taints": taint}))),
            [0, 0, 0, 0, 4],
            "4 nodes of main cannot be replaced",
        ),
        (sizes(&[D2, D4]), none, "No effect"),
        (sizes(&[E2]), roll, "RequirementsDrifted"),
        (sizes(&["Standard_D2s_v9"]), [0, 0, 0, 0, 4], "PodsDoNotFit"),
        (
            main(json!({"limits": {"cpu": 4}})),
            none,
            "it has cpu 8, which leaves nothing",
        ),
        (main(json!({"weight": 5})), none, "moves none"),
        (
            main(budgets(json!([{"nodes": "50%"}]))),
            none,
            "let 2 of its 4 nodes",
        ),
        (
            main(template(json!({"nodeClassRef": {"name": "x"}}))),
            [0, 0, 0, 0, 4],
            "no AKSNodeClass x",
        ),
        (
            pool("fixed", json!({"replicas": 2})),
            [0, 2, 0, 0, 0],
            "Replicas",
        ),
    ] {
        assert_causes(&cluster.diff([edit]), expected, words);
    }
}

#[test]
fn each_edit_of_a_static_pool_gets_its_answer() {
    let fixed = |replicas: usize, mut spec: Value| {
        spec["replicas"] = replicas.into();
        pool("fixed", spec)
    };
    let cluster = Cluster::of([fixed(3, json!({})), web(2, "1")]);
    let labels = json!({"template": {"metadata": {"labels": {"a": "b"}}}});
    for (edit, expected, words) in [
        (fixed(5, json!({})), [0, 2, 0, 0, 0], "adds 2 nodes"),
        (fixed(2, json!({})), [1, 0, 0, 0, 0], "ScaledIn"),
        (
            fixed(1, json!({})),
            [2, 0, 1, 1, 0],
            "1 pod will get no node",
        ),
        (
            fixed(5, json!({"limits": {"nodes": 4}})),
            [0, 1, 0, 0, 1],
            "cannot reach its replicas",
        ),
        (fixed(3, labels), [3, 3, 2, 0, 0], "replaces 3 nodes"),
    ] {
        assert_causes(&cluster.diff([edit]), expected, words);
    }
}

#[test]
fn budgets_set_the_time_and_say_when_a_roll_begins() {
    let cluster = Cluster::of([pool("main", json!({})), web(6, "1")]);
    let roll = |all| cluster.diff([bigger_disks(), pool("main", budgets(all))]);
    for (nodes, minutes, most) in [("100%", 2, 12), ("2", 6, 8), ("1", 12, 7)] {
        let report = roll(json!([{"nodes": nodes}]));
        assert_eq!(
            (report.timing.seconds, report.most_nodes),
            (60 * minutes, most)
        );
    }
    assert_causes(
        &roll(json!([{"nodes": "0"}])),
        [0, 0, 0, 0, 6],
        "allows no disruption",
    );
    let by_day = json!({"nodes": "0", "schedule": "0 8 * * *", "duration": "10h"});
    let report = roll(json!([by_day, {"nodes": "100%"}]));
    assert_causes(
        &report,
        [6, 6, 6, 0, 6],
        "cannot be replaced until Mon 05 Jan 18:00 UTC",
    );
    assert_eq!(report.timing.seconds, (5 * 60 + 1) * 60);
}

#[test]
fn a_roll_too_long_to_follow_is_extrapolated() {
    let cluster = Cluster::of([
        pool("main", budgets(json!([{"nodes": "1"}]))),
        web(150, "1"),
    ]);
    let report = cluster.diff([bigger_disks()]);
    assert_causes(&report, [150, 150, 150, 0, 0], "extrapolated");
    assert_eq!((report.timing.seconds, report.most_nodes), (150 * 120, 151));
}

#[test]
fn protected_pods_block_a_roll_or_are_named_as_its_victims() {
    let annotations = json!({"karpenter.sh/do-not-disrupt": "true"});
    let kept = deployment(
        "kept",
        1,
        "1",
        json!({"template": {"metadata": {"annotations": annotations}}}),
    );
    let objects = |main| {
        [
            pool("main", main),
            web(2, "1"),
            kept.clone(),
            pod("bare", "1", json!({})),
        ]
    };
    let cluster = Cluster::of(objects(json!({})));
    let report = cluster.diff([bigger_disks()]);
    assert_causes(&report, [3, 2, 2, 0, 1], "DoNotDisrupt: pod default/kept-0");
    assert_eq!(report.caused.lost_pods, ["default/bare"]);
    for (spec, expected) in [
        (json!({"minAvailable": 2}), [1, 0, 0, 0, 3]),
        (json!({"maxUnavailable": "1%"}), [3, 2, 2, 0, 1]),
    ] {
        assert_causes(
            &cluster.diff([bigger_disks(), pdb("web", spec)]),
            expected,
            "",
        );
    }
    let cluster = Cluster::of(objects(template(json!({"terminationGracePeriod": "1h"}))));
    let report = cluster.diff([bigger_disks()]);
    assert_causes(&report, [4, 3, 3, 0, 1], "in about 1h 2m");
    assert_causes(&report, [4, 3, 3, 0, 1], "until Mon 05 Jan 14:02 UTC");
    assert_eq!(report.caused.forced_pods, ["default/kept-0"]);
}

#[test]
fn a_release_is_followed_step_by_step() {
    let sizes = template(json!({"requirements": on_demand(&[D4])}));
    let cluster = Cluster::of([pool("main", sizes), web(6, "100m")]);
    let with = |cpu, spec| deployment("web", 6, cpu, spec);
    let mut image = web(6, "100m");
    image["spec"]["template"]["spec"]["containers"][0]["image"] = "new".into();
    let recreate = json!({"strategy": {"type": "Recreate"}});
    for (edit, expected, words) in [
        (web(6, "0.1"), [0; 5], "unchanged"),
        (
            image,
            [0; 5],
            "pause -> new The edit makes no node come or go",
        ),
        (
            web(6, "3"),
            [0, 5, 0, 0, 0],
            "Deployment default/web replaces 6 pods",
        ),
        (web(0, "100m"), [1, 0, 0, 0, 0], "removes 6 pods"),
        (
            web(6, "30"),
            [0, 0, 0, 3, 0],
            "stalls with 5 pods of the old version",
        ),
        (
            with("30", recreate),
            [1, 0, 0, 6, 0],
            "6 pods will get no node",
        ),
        (
            with("3", json!({"paused": true})),
            [0; 5],
            "6 of its pods keep the old template",
        ),
        (
            daemon_set("agent", "3500m", json!({})),
            [0; 5],
            "does not fit on 1 of today's nodes",
        ),
    ] {
        assert_causes(&cluster.diff([edit]), expected, words);
    }
}

#[test]
fn an_overlay_moves_pods_only_where_the_pool_consolidates() {
    let dearer = overlay(
        "dear",
        json!({"requirements": on_demand(&[D2]), "price": "1"}),
    );
    for (policy, wait, expected, words) in [
        ("WhenEmpty", "0s", [0; 5], "The edit adds $1.8080 an hour"),
        (
            "WhenEmptyOrUnderutilized",
            "0s",
            [2, 2, 2, 0, 0],
            "Underutilized",
        ),
        (
            "WhenEmptyOrUnderutilized",
            "3h",
            [2, 2, 2, 0, 2],
            "RecentPodActivity",
        ),
    ] {
        let mut spec = template(json!({"requirements": on_demand(&[D2, E2])}));
        spec["disruption"] = json!({"consolidationPolicy": policy, "consolidateAfter": wait});
        let cluster = Cluster::of([pool("main", spec), web(2, "1")]);
        assert_causes(&cluster.diff([dearer.clone()]), expected, words);
    }
}

#[test]
fn what_would_happen_anyway_is_not_the_edits_doing() {
    let main = |nodes: &str| pool("main", budgets(json!([{"nodes": nodes}])));
    let mut cluster = Cluster::of([main("1"), web(4, "1")]);
    cluster
        .0
        .apply([deployment("late", 1, "1", json!({})), bigger_disks()]);
    cluster.1[0] = bigger_disks();

    let report = cluster.diff([main("1")]);
    assert_causes(
        &report,
        [0; 5],
        "With or without the edit, windlass replaces 4 nodes, adds 1 node",
    );
    assert!(!report.has_effect);
    assert_causes(
        &cluster.diff([main("4")]),
        [0; 5],
        "about 2m with the edit, and 8m without",
    );
    let report = cluster.diff([main("0")]);
    assert_causes(
        &report,
        [0, 0, 0, 0, 4],
        "Only without the edit, windlass replaces 4 nodes",
    );
    assert_eq!(report.caused.blocked[0].prevents, Prevented::Replacement);
    let report = cluster.diff([class("default", json!({}))]);
    assert_eq!(
        (counts(&report.averted), report.bill.with.nodes),
        ([4, 4, 4, 0, 0], 5)
    );
}

#[test]
fn a_pause_blocks_removals_until_it_ends_and_no_purchase() {
    let fixed = |replicas| {
        let mut spec = template(json!({"taints": [{"key": "a", "effect": "NoSchedule"}]}));
        spec["replicas"] = json!(replicas);
        pool("fixed", spec)
    };
    let mut cluster = Cluster::of([pool("main", json!({})), fixed(1), web(4, "1")]);
    let timed = json!({"until": "2026-01-05T15:00:00Z", "by": "ana"}).to_string();
    let paused = "Paused: removals in the cluster are paused until 2026-01-05T15:00:00Z by ana";
    for (data, edit, expected, words) in [
        (
            json!({"cluster": timed}),
            bigger_disks(),
            [5, 5, 4, 0, 5],
            paused,
        ),
        (
            json!({"pool.main": timed}),
            bigger_disks(),
            [5, 5, 4, 0, 4],
            "4 nodes of main cannot be replaced until Mon 05 Jan 15:00 UTC",
        ),
        (
            json!({"cluster": "?"}),
            bigger_disks(),
            [0, 0, 0, 0, 5],
            "with no end",
        ),
        (
            json!({"cluster": timed}),
            web(3, "1"),
            [1, 0, 0, 0, 1],
            paused,
        ),
        (
            json!({"cluster": "?"}),
            web(3, "1"),
            [0, 0, 0, 0, 1],
            "1 node of main cannot be removed",
        ),
        (json!({"cluster": timed}), fixed(0), [1, 0, 0, 0, 1], paused),
        (
            json!({"cluster": timed}),
            web(5, "1"),
            [0, 1, 0, 0, 0],
            "in about 1m",
        ),
        (json!({"cluster": timed}), web(4, "1"), [0; 5], "No effect"),
    ] {
        let map = serde_json::from_value(json!({"data": data})).unwrap();
        cluster.0.snapshot.pauses = Arc::new(crate::model::Pauses::from_api(&map));
        assert_causes(&cluster.diff([edit]), expected, words);
    }
}

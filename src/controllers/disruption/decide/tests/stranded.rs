//! Pods that do not fit beside the pod that they need.

use windlass_sim::manifests::pdb;

use super::*;
use crate::controllers::disruption::decide::Disruptor;
use crate::model::{DoNotDisrupt, Owner};

const SOURCE: &str = "main-0001";

fn app(name: &str, cpu: &str, cache: &str) -> Value {
    let term =
        json!({"topologyKey": labels::HOSTNAME, "labelSelector": {"matchLabels": {"app": cache}}});
    let near = json!({"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}});
    deployment(
        name,
        1,
        cpu,
        json!({"template": {"spec": {"affinity": near}}}),
    )
}

/// A cache that runs beside another pod, which leaves no room for the app that then comes.
pub(super) fn stranded() -> Rig {
    let mut rig = Rig::new(World::new([
        pool("main", json!({})),
        deployment("cache", 1, "100m", json!({})),
        deployment("other", 1, "1", json!({})),
    ]));
    rig.world.apply([app("app", "1200m", "cache")]);
    rig
}

impl Rig {
    fn pod_of(&mut self, workload: &str) -> &mut Pod {
        let mut pods = self.world.snapshot.pods.iter_mut();
        Arc::make_mut(pods.find(|pod| pod.name.starts_with(workload)).unwrap())
    }

    fn set_budgets(&mut self, budgets: Value) {
        self.pool().spec.disruption.budgets = serde_json::from_value(budgets).unwrap();
    }

    fn restart(&mut self) {
        let stored = serde_json::to_string(&self.disruptor.history).unwrap();
        self.disruptor = Disruptor::new(serde_json::from_str(&stored).unwrap());
    }

    fn bought(&self) -> usize {
        let bought = self.events.iter().map(|event| match event {
            DisruptionEvent::Begun(report) => report.arriving.len(),
            _ => 0,
        });
        bought.sum()
    }

    fn told(&mut self) -> String {
        self.decide().stranded.iter().map(|it| &it.1).join("; ")
    }
}

/// What the waiting pod or the undone move is told, and the change that forbids the eviction.
type Protection = (&'static str, fn(&mut Rig));

const PROTECTIONS: [Protection; 8] = [
    ("it has the annotation", |rig| {
        rig.pod_of("cache").do_not_disrupt = DoNotDisrupt::Always;
    }),
    ("its Node has the annotation", |rig| {
        let annotation = (
            crate::api::annotations::DO_NOT_DISRUPT.into(),
            "true".into(),
        );
        rig.world.node(SOURCE).annotations.extend([annotation]);
    }),
    ("no controller", |rig| {
        Arc::make_mut(&mut rig.pod_of("cache").shape).owner = Owner::None;
    }),
    ("a Job", |rig| {
        Arc::make_mut(&mut rig.pod_of("cache").shape).owner = Owner::Job;
    }),
    ("PodDisruptionBudget default/cache", |rig| {
        rig.world
            .apply([pdb("cache", json!({"maxUnavailable": 0}))]);
    }),
    ("allows no disruption", |rig| {
        rig.set_budgets(json!([{"nodes": "0"}]));
    }),
    ("allows no disruption", |rig| {
        rig.set_budgets(json!([{"nodes": "0", "reasons": ["Underutilized"]}]));
    }),
    ("needs it where it is", |rig| {
        rig.world.apply([app("small", "100m", "cache")]);
        rig.pod_of("small").node_name = Some(SOURCE.into());
    }),
];

#[test]
fn only_the_leader_is_evicted_and_only_once_a_node_for_both_is_ready() {
    let mut rig = stranded();
    rig.pod_of("other").do_not_disrupt = DoNotDisrupt::Always;
    assert_eq!((rig.run(10), rig.bought()), (0, 0));
    assert_eq!((rig.run(90), rig.bought(), rig.evictions), (1, 1, 0));
    rig.run(HOUR);
    assert!(rig.all_running());
    assert_eq!((rig.evictions, rig.bought(), rig.marked()), (1, 1, 0));
    assert_eq!(rig.pod_of("other").node_name.as_deref(), Some(SOURCE));
    assert_eq!(rig.disruptor.history, Default::default());
}

#[test]
fn a_protected_leader_stays_and_its_follower_is_told_why() {
    let no_room: [Protection; 3] = [
        ("no node can be had", |rig| {
            rig.set_limits(json!({"cpu": "2"}))
        }),
        ("no node can be had", |rig| {
            rig.switches.launches_suspended = true
        }),
        ("no node can be had", |rig| {
            Arc::make_mut(&mut rig.pod_of("app").shape).requests.cpu *= 2;
        }),
    ];
    for (words, protect) in PROTECTIONS.into_iter().chain(no_room) {
        let mut rig = stranded();
        protect(&mut rig);
        let marked = rig.run(10 * MINUTE);
        assert_eq!((marked, rig.evictions, rig.bought()), (0, 0, 0), "{words}");
        let told = rig.told();
        assert!(told.contains(words), "{words}: {told}");
    }
}

#[test]
fn a_change_while_the_node_boots_undoes_the_relocation() {
    let needless: Protection = ("no longer waits", |rig| {
        (rig.world.snapshot.pods).retain(|pod| !pod.name.starts_with("app"));
    });
    for (words, protect) in PROTECTIONS.into_iter().chain([needless]) {
        let mut rig = stranded();
        assert_eq!(rig.run(30), 1);
        protect(&mut rig);
        rig.run(10 * MINUTE);
        assert_eq!((rig.marked(), rig.evictions), (0, 0), "{words}");
        assert!(
            matches!(rig.undone()[..], [why] if why.contains(words)),
            "{words}"
        );
        assert_eq!(rig.bought(), 1, "{words}");
    }
}

#[test]
fn a_leader_stays_if_other_pods_take_the_room() {
    let mut rig = stranded();
    rig.run(30);
    rig.world.apply([deployment("thief", 1, "1", json!({}))]);
    rig.run(90);
    assert_eq!(rig.evictions, 0);
    assert!(matches!(rig.undone()[..], [why] if why.contains("taken")));
    rig.run(HOUR);
    assert!(rig.all_running() && rig.evictions == 1);
}

#[test]
fn a_leader_that_keeps_landing_badly_is_left_alone_across_restarts() {
    let mut rig = stranded();
    let mut evicted_at = Vec::new();
    for second in (0..HOUR).step_by(5) {
        rig.run(5);
        let now = rig.world.now;
        let cache = rig.pod_of("cache");
        if cache.node_name.is_none() {
            (cache.node_name, cache.started) = (Some(SOURCE.into()), Some(now));
            evicted_at.push(second);
        } else if rig.marked() == 0 {
            rig.restart();
        }
    }
    let gaps = evicted_at.iter().tuple_windows().map(|(a, b)| b - a);
    assert_eq!(gaps.map(|gap| gap / MINUTE).collect_vec(), [1, 2]);
    rig.world.advance(100 * HOUR);
    rig.run(10 * MINUTE);
    assert_eq!((rig.evictions, rig.bought()), (3, 1));
    assert_eq!(rig.names(), [SOURCE]);
    assert!(rig.told().contains("3 attempts"));
}

#[test]
fn leaders_that_crowded_one_node_move_to_the_nodes_that_were_bought_for_them() {
    let mut rig = full_nodes(0, json!({}));
    for n in 0..6 {
        let cache = format!("cache{n}");
        let app = app(&format!("app{n}"), "1600m", &cache);
        rig.world
            .apply([deployment(&cache, 1, "100m", json!({})), app]);
    }
    rig.world.launch();
    rig.world.arrive(SOURCE);
    rig.run(HOUR);
    assert!(rig.all_running());
    assert_eq!((rig.names().len(), rig.bought()), (6, 0));
    assert_eq!(rig.evictions, 5);
}

#[test]
fn the_leader_is_found_however_the_selector_names_it() {
    let is =
        |operator, values: &[&str]| json!({"key": "app", "operator": operator, "values": values});
    let selectors = [
        (json!([is("In", &["absent", "cache"])]), 1),
        (
            json!([is("Exists", &[]), is("NotIn", &["other", "app"])]),
            1,
        ),
        (
            json!([is("In", &["cache", "other"]), is("In", &["cache"])]),
            1,
        ),
        (json!([is("In", &["absent"])]), 0),
    ];
    for (expressions, evictions) in selectors {
        let mut follower = app("app", "1200m", "cache");
        let near = &mut follower["spec"]["template"]["spec"]["affinity"]["podAffinity"];
        near["requiredDuringSchedulingIgnoredDuringExecution"][0]["labelSelector"] =
            json!({"matchExpressions": expressions});
        let mut rig = Rig::new(World::new([
            pool("main", json!({})),
            deployment("cache", 1, "100m", json!({})),
            deployment("other", 1, "1", json!({})),
        ]));
        rig.pod_of("other").do_not_disrupt = DoNotDisrupt::Always;
        rig.world.apply([follower]);
        rig.run(HOUR);
        let outcome = (rig.evictions, rig.all_running());
        assert_eq!(outcome, (evictions, evictions > 0), "{expressions}");
    }
}

//! Drift: each cause, and the replacement of drifted nodes.

use kube::ResourceExt;

use super::*;
use crate::api::conditions::{DRIFTED, IMAGES_READY, KUBERNETES_VERSION_READY};
use crate::api::nodeclass::StatusImage;
use crate::api::{AksNodeClass, Condition, ConditionStatus, Period, annotations};
use crate::controllers::disruption::decide::drift::{
    DriftInputs, DriftReason, DriftStatus, MachineFacts, restamp,
};
use crate::controllers::disruption::decide::{DisruptionPass, DisruptionWrite, Disruptor, budget};
use crate::model::DoNotDisrupt;

fn shared(subscription: &str, version: &str) -> String {
    format!(
        "/subscriptions/{subscription}/resourceGroups/AKS-Ubuntu/providers/Microsoft.Compute/galleries/AKSUbuntu/images/2404gen2containerd/versions/{version}"
    )
}

fn community(version: &str) -> String {
    format!("/CommunityGalleries/AKSUbuntu-38d80f77/images/2404gen2containerd/versions/{version}")
}

impl Rig {
    fn class(&mut self) -> &mut AksNodeClass {
        Arc::make_mut(&mut self.world.snapshot.classes[0])
    }

    fn publish(&mut self, id: String) {
        let now = self.world.now;
        let status = self.class().status.get_or_insert_default();
        (status.images, status.kubernetes_version) = (
            vec![StatusImage {
                id,
                requirements: Vec::new(),
            }],
            Some("1.34.3".into()),
        );
        for condition in [IMAGES_READY, KUBERNETES_VERSION_READY] {
            status.conditions.set(Condition::met(condition), None, now);
        }
    }

    /// Every node runs the class's one image.
    fn imaged(mut self) -> Self {
        self.publish(shared("s", "1"));
        for name in self.names() {
            self.world.claim(&name).status.as_mut().unwrap().image_id = Some(shared("s", "1"));
        }
        self
    }

    fn drifted(&self) -> usize {
        self.world
            .snapshot
            .claims
            .iter()
            .filter(|claim| claim.conditions().is_true(DRIFTED))
            .count()
    }

    fn judge(&self, machine: Option<MachineFacts>) -> DriftStatus {
        self.drift_inputs(machine).judge()
    }

    fn drift_inputs<'a>(&'a self, machine: Option<MachineFacts<'a>>) -> DriftInputs<'a> {
        let snapshot = &self.world.snapshot;
        let (class, node) = (
            snapshot.classes.first().map(|it| &**it),
            Some(&*snapshot.nodes[0]),
        );
        let (catalog, now) = (Some(&*self.world.market.catalog), self.world.now);
        DriftInputs {
            claim: &snapshot.claims[0],
            pool: &snapshot.pools[0],
            class,
            node,
            machine,
            catalog,
            settings: &self.settings,
            now,
        }
    }
}

fn kind_after(machine: Option<MachineFacts>, change: impl FnOnce(&mut Rig)) -> Option<DriftReason> {
    let mut rig = full_nodes(1, json!({})).imaged();
    rig.world.node("main-0001").kubelet_version = "v1.34.3".into();
    change(&mut rig);
    if let DriftStatus::Drifted(kind, _) = rig.judge(machine) {
        Some(kind)
    } else {
        None
    }
}

fn with_image(image: &str) -> Option<MachineFacts<'_>> {
    Some(MachineFacts {
        image: Some(image),
        drift: None,
    })
}

fn withdraw_size(rig: &mut Rig) {
    Arc::make_mut(&mut rig.world.market.catalog)
        .sizes
        .retain(|size| size.name != "Standard_D2s_v5");
}

#[test]
fn each_cause_has_its_reason() {
    assert_eq!(
        kind_after(None, |rig| rig.pool().spec.template.spec.expire_after =
            Period::never()),
        Some(DriftReason::Pool)
    );
    assert_eq!(
        kind_after(None, |rig| rig.allow(&["Standard_D4s_v5"])),
        Some(DriftReason::Requirements)
    );
    assert_eq!(
        kind_after(None, |rig| (withdraw_size(rig), rig.world.advance(HOUR)).0),
        Some(DriftReason::Size)
    );
    assert_eq!(
        kind_after(None, |rig| rig.class().spec.max_pods = Some(20)),
        Some(DriftReason::Class)
    );
    assert_eq!(
        kind_after(None, |rig| rig.world.node("main-0001").kubelet_version =
            "v1.34.2".into()),
        Some(DriftReason::Kubernetes)
    );
    assert_eq!(
        kind_after(with_image("AKSUbuntu-2404gen2containerd-0"), |_| {}),
        Some(DriftReason::Image)
    );
    assert_eq!(
        kind_after(with_image(&community("1")), |_| {}),
        Some(DriftReason::Image),
        "a change of gallery"
    );
    assert_eq!(
        kind_after(with_image(&community("1")), |rig| rig
            .publish(community("2"))),
        Some(DriftReason::Image)
    );
    assert_eq!(
        kind_after(
            Some(MachineFacts {
                image: None,
                drift: Some("")
            }),
            |_| {}
        ),
        Some(DriftReason::ClusterConfig)
    );
    let requested = |rig: &mut Rig| {
        let notes = rig.world.claim("main-0001").annotations_mut();
        notes.insert(annotations::REPLACE.into(), "its claim was lost".into());
    };
    assert_eq!(kind_after(None, requested), Some(DriftReason::Requested));
    let other_identity = |rig: &mut Rig| {
        rig.settings.kubelet_identity_client_id = Some("new".into());
        rig.world.node("main-0001").labels.insert(
            "kubernetes.azure.com/kubelet-identity-client-id".into(),
            "old".into(),
        );
    };
    assert_eq!(
        kind_after(None, other_identity),
        Some(DriftReason::KubeletIdentity)
    );
}

#[test]
fn what_changes_nothing_or_is_in_doubt_drifts_nothing() {
    let harmless: [fn(&mut Rig); 9] = [
        |rig| rig.allow(&["Standard_D2s_v5", "Standard_D4s_v5"]),
        |rig| rig.pool().spec.weight = Some(5),
        |rig| _ = rig.class().spec.tags.insert("team".into(), "a".into()),
        withdraw_size,
        |rig| {
            (
                Arc::make_mut(&mut rig.world.market.catalog).sizes.clear(),
                rig.world.advance(HOUR),
            )
                .0
        },
        |rig| rig.class().status.as_mut().unwrap().images.clear(),
        |rig| rig.world.snapshot.classes.clear(),
        |rig| rig.publish(shared("another", "1")),
        |rig| rig.publish(community("2")),
    ];
    for (n, change) in harmless.into_iter().enumerate() {
        assert_eq!(kind_after(None, change), None, "change {n}");
    }
    assert_eq!(
        kind_after(with_image("aksubuntu-2404gen2containerd-1"), |_| {}),
        None
    );
    assert_eq!(
        kind_after(with_image("AKSUbuntu-2404gen2containerd-1"), |rig| rig
            .publish(community("2"))),
        None
    );
}

#[test]
fn a_drift_that_cannot_be_checked_stands_and_one_that_is_reverted_clears() {
    let mut rig = full_nodes(1, json!({})).imaged();
    let (now, drifted) = (
        rig.world.now,
        Condition::new(
            DRIFTED,
            ConditionStatus::True,
            DriftReason::ClusterConfig,
            "",
        ),
    );
    rig.world
        .claim("main-0001")
        .status
        .as_mut()
        .unwrap()
        .conditions
        .set(drifted, None, now);
    assert_eq!(rig.judge(None), DriftStatus::Unchanged);
    assert_eq!(
        rig.judge(Some(MachineFacts::default())),
        DriftStatus::Current
    );
}

#[test]
fn karpenters_hashes_are_restamped_and_only_a_stale_one_drifts() {
    let theirs = |hash: &str| {
        [
            (annotations::NODEPOOL_HASH.to_owned(), hash.to_owned()),
            (
                annotations::NODEPOOL_HASH_VERSION.to_owned(),
                "v3".to_owned(),
            ),
        ]
    };
    for (hash, drifts) in [("123", false), ("456", true)] {
        let mut rig = full_nodes(1, json!({}));
        rig.world
            .claim("main-0001")
            .annotations_mut()
            .extend(theirs(hash));
        assert_eq!(
            rig.judge(None),
            DriftStatus::Current,
            "not before it is restamped"
        );
        let stamps = rig.pool().hash_annotations();
        let claim = rig.world.claim("main-0001");
        *claim = restamp(claim, &theirs("123").into(), stamps, DriftReason::Pool).unwrap();
        assert_eq!(
            matches!(rig.judge(None), DriftStatus::Drifted(DriftReason::Pool, _)),
            drifts
        );
    }
}

#[test]
fn a_roll_keeps_within_its_budget_and_moves_each_pod_once() {
    let mut rig = full_nodes(20, json!({"budgets": [{"nodes": "4"}]})).imaged();
    rig.publish(shared("s", "2"));
    for _ in 0..120 {
        rig.run(5);
        assert!(
            rig.marked() <= 4 && rig.all_running(),
            "a replacement is ready before its node goes"
        );
    }
    assert_eq!(
        (rig.drifted(), rig.names().len(), rig.evictions),
        (0, 20, 20)
    );
}

#[test]
fn a_large_roll_goes_in_rounds_although_replacements_raise_its_budget() {
    let mut rig = full_nodes(200, json!({"budgets": [{"nodes": "10%"}]})).imaged();
    rig.deletion = std::time::Duration::from_secs(40);
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(2 * MINUTE), 20);
    rig.assert_held("main-0199", HoldReason::Budget, "wait to go together");
    assert_eq!(rig.run(25 * MINUTE), 20);
    assert_eq!((rig.drifted(), rig.evictions), (0, 200));
}

/// Field case: a new image on a weekday. The class's own tests hold the image back until the window.
#[test]
fn a_budget_for_the_window_paces_the_roll_inside_it_and_the_default_does_after() {
    let window =
        json!({"nodes": "1", "reasons": ["Drifted"], "schedule": "0 3 * * 6", "duration": "2h"});
    let mut rig = full_nodes(6, json!({ "budgets": [window] })).imaged();
    let now = rig.world.now;
    assert_eq!(budget::warnings(rig.pool(), now).len(), 1);
    for day in ["06", "07", "08"] {
        rig.world.now = format!("2026-01-{day}T12:00:00Z").parse().unwrap();
        rig.disruptor = Disruptor::default();
        assert_eq!(rig.run(MINUTE), 0);
    }
    rig.world.now = "2026-01-10T04:55:00Z".parse().unwrap();
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(5 * MINUTE - 5), 1);
    assert_eq!(rig.run(15 * MINUTE), 1);
    assert_eq!(rig.drifted(), 0);
}

#[test]
fn replacements_that_come_up_drifted_stop_the_roll_until_the_goal_changes() {
    let mut rig = full_nodes(10, json!({"budgets": [{"nodes": "2"}]})).imaged();
    rig.forced_image = Some(shared("s", "1"));
    rig.publish(shared("s", "2"));
    rig.run(6 * HOUR);
    assert_eq!(
        (rig.undone().len(), rig.evictions, rig.names().len()),
        (2, 0, 10)
    );
    rig.assert_held("main-0009", HoldReason::ReplacementsDrift, "ImageDrift");
    assert_eq!(
        rig.events
            .iter()
            .filter(|event| matches!(event, DisruptionEvent::DriftStopped(..)))
            .count(),
        1
    );

    rig.forced_image = None;
    rig.publish(shared("s", "3"));
    rig.run(HOUR);
    assert_eq!(rig.drifted(), 0);
}

#[test]
fn a_restart_uses_the_replacement_that_is_on_its_way() {
    let mut rig = full_nodes(1, json!({})).imaged();
    rig.publish(shared("s", "2"));
    rig.run(30);
    rig.disruptor = Disruptor::default();
    rig.run(10 * MINUTE);
    assert_eq!(rig.names(), ["main-new0000"]);
}

#[test]
fn a_grace_period_overrides_a_pods_protection_but_not_a_nodes() {
    let mut rig = full_nodes(3, json!({})).imaged();
    for name in ["main-0002", "main-0003"] {
        rig.world.claim(name).spec.termination_grace_period = Some(Period::from_secs(60));
    }
    rig.names()
        .iter()
        .for_each(|name| rig.pod_on(name).do_not_disrupt = DoNotDisrupt::Always);
    rig.world
        .node("main-0003")
        .annotations
        .insert(annotations::DO_NOT_DISRUPT.into(), "true".into());
    rig.publish(shared("s", "2"));
    rig.run(10 * MINUTE);
    assert_eq!(rig.names(), ["main-0001", "main-0003", "main-new0000"]);
}

#[test]
fn a_static_pool_replaces_first_if_its_limit_leaves_room() {
    let mut rig = full_nodes(2, json!({})).imaged();
    rig.pool().spec.replicas = Some(2);
    rig.pool().spec.limits = serde_json::from_value(json!({"nodes": "2"})).unwrap();
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(10 * MINUTE), 0);
    rig.assert_held("main-0001", HoldReason::PodsDoNotFit, "LimitsExceeded");
    rig.pool().spec.limits = serde_json::from_value(json!({"nodes": "3"})).unwrap();
    assert_eq!(rig.run(MINUTE), 1);
    rig.run(10 * MINUTE);
    assert_eq!((rig.drifted(), rig.names().len()), (0, 2));
}

#[test]
fn nothing_is_replaced_without_a_place_for_its_pods_or_the_right_to_launch() {
    let mut rig = full_nodes(1, json!({}));
    rig.allow(&["Standard_Unheard_v9"]);
    assert_eq!(rig.run(10 * MINUTE), 0);
    rig.assert_held("main-0001", HoldReason::PodsDoNotFit, "default/web-0");
    rig.allow(&["Standard_D4s_v5"]);
    rig.switches.launches_suspended = true;
    assert_eq!(rig.run(10 * MINUTE), 0);
    rig.assert_held("main-0001", HoldReason::LaunchesSuspended, "PROVISION_MODE");
}

#[test]
fn a_budget_of_zero_stops_the_moves_that_have_not_begun_to_drain() {
    let mut rig = full_nodes(2, json!({})).imaged();
    rig.publish(shared("s", "2"));
    assert_eq!(rig.run(30), 2);
    rig.pool().spec.disruption.budgets[0].nodes = "0".into();
    rig.run(HOUR);
    assert_eq!((rig.undone().len(), rig.marked(), rig.evictions), (2, 0, 0));
    rig.pool().spec.disruption.budgets[0].nodes = "100%".into();
    rig.run(HOUR);
    assert_eq!(
        (rig.drifted(), rig.names().len(), rig.all_running()),
        (0, 2, true)
    );
}

/// One drifted node of `main`, whose pod would get its next node from `preferred`.
fn outweighed() -> Rig {
    let mut rig = full_nodes(1, json!({})).imaged();
    let preferred = json!({"weight": 10, "disruption": {"consolidateAfter": "Never"}});
    rig.world.apply([pool("preferred", preferred)]);
    rig.publish(shared("s", "2"));
    rig
}

#[test]
fn a_restart_uses_a_replacement_that_comes_from_another_pool() {
    let mut rig = outweighed();
    rig.run(30);
    rig.disruptor = Disruptor::default();
    rig.run(10 * MINUTE);
    assert_eq!(rig.names(), ["preferred-new0000"]);
}

#[test]
fn no_more_is_launched_in_another_pool_whose_replacements_come_up_drifted() {
    let mut rig = outweighed();
    rig.forced_image = Some(shared("s", "1"));
    rig.run(6 * HOUR);
    assert_eq!(rig.names(), ["main-0001", "preferred-new0000"]);
    rig.assert_held(
        "main-0001",
        HoldReason::ReplacementsDrift,
        "NodePool preferred",
    );
}

#[test]
fn a_roll_leaves_a_pool_as_evenly_over_its_zones_as_it_was() {
    for budget in ["1", "100%"] {
        let mut rig = full_nodes(6, json!({"budgets": [{"nodes": budget}]})).imaged();
        rig.publish(shared("s", "2"));
        rig.run(20 * MINUTE);
        let claims = rig.world.snapshot.claims.iter();
        let zones = claims.counts_by(|claim| claim.label(labels::ZONE));
        assert_eq!(
            (rig.drifted(), zones.into_values().collect_vec()),
            (0, vec![2; 3]),
            "{budget}"
        );
    }
}

#[test]
fn the_rest_between_passes_grows_with_the_cluster_unless_a_move_is_under_way() {
    let rest = |rig: &Rig, pass: &DisruptionPass, took, claims| {
        let took = std::time::Duration::from_millis(took);
        let rest = rig.disruptor.rest(pass, took, claims, &rig.settings);
        rest.as_millis()
    };
    let (mut rig, mut pass) = (full_nodes(1, json!({})).imaged(), DisruptionPass::default());
    let idle = [10, 1000, 5000, 50_000].map(|claims| rest(&rig, &pass, 1, claims));
    assert_eq!(idle, [200, 1000, 5000, 10_000]);
    assert_eq!(rest(&rig, &pass, 500, 1000), 4500);

    rig.publish(shared("s", "2"));
    rig.run(30);
    assert_eq!(rest(&rig, &pass, 100, 5000), 900);
    pass.writes
        .push(DisruptionWrite::Unmark("main-0001".into()));
    assert_eq!(rest(&rig, &pass, 100, 5000), 200);
}

#[test]
fn drift_that_only_a_reading_from_azure_shows_needs_a_second_one() {
    let recreate = Some(MachineFacts {
        image: None,
        drift: Some(""),
    });
    let old_image = with_image("AKSUbuntu-2404gen2containerd-1");
    let cases: [(_, fn(&mut Rig), _); 6] = [
        (recreate, |_| {}, Some(DriftReason::ClusterConfig)),
        (
            with_image("AKSUbuntu-2404gen2containerd-0"),
            |_| {},
            Some(DriftReason::Image),
        ),
        (
            None,
            |rig| (withdraw_size(rig), rig.world.advance(HOUR)).0,
            Some(DriftReason::Size),
        ),
        // The image on the claim is the first reading.
        (old_image, |rig| rig.publish(shared("s", "2")), None),
        (None, Rig::edit_template, None),
        (
            recreate,
            |rig| {
                let status = rig.world.claim("main-0001").status.as_mut().unwrap();
                status
                    .conditions
                    .remove(crate::api::conditions::INITIALIZED);
            },
            None,
        ),
    ];
    for (n, (machine, change, expected)) in cases.into_iter().enumerate() {
        let mut rig = full_nodes(1, json!({})).imaged();
        change(&mut rig);
        let inputs = rig.drift_inputs(machine);
        let status = inputs.judge();
        assert!(matches!(status, DriftStatus::Drifted(..)), "case {n}");
        assert_eq!(inputs.needs_confirmation(&status), expected, "case {n}");
    }
}

#[test]
fn a_move_waits_for_the_answer_to_its_replacements_create() {
    let mut rig = full_nodes(1, json!({}));
    rig.edit_template();
    rig.run(30);
    rig.world.snapshot.claims.pop();
    rig.disruptor.unanswered.insert("main-new0000".into());
    rig.run_pass();
    assert_eq!((rig.marked(), rig.undone().len()), (1, 0));
    rig.disruptor.unanswered.clear();
    rig.run_pass();
    assert_eq!((rig.marked(), rig.undone().len()), (0, 1));
}

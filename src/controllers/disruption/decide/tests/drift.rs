//! Drift: each cause, and when it counts.

use kube::ResourceExt;

use super::*;
use crate::api::conditions::{DRIFTED, IMAGES_READY, KUBERNETES_VERSION_READY};
use crate::api::nodeclass::StatusImage;
use crate::api::{AksNodeClass, Condition, ConditionStatus, Period, annotations};
use crate::controllers::disruption::decide::drift::{
    DriftInputs, DriftReason, DriftStatus, MachineFacts, restamp,
};

pub(super) fn shared(subscription: &str, version: &str) -> String {
    format!(
        "/subscriptions/{subscription}/resourceGroups/AKS-Ubuntu/providers/Microsoft.Compute/galleries/AKSUbuntu/images/2404gen2containerd/versions/{version}"
    )
}

fn community(version: &str) -> String {
    format!("/CommunityGalleries/AKSUbuntu-38d80f77/images/2404gen2containerd/versions/{version}")
}

impl Rig {
    pub(super) fn class(&mut self) -> &mut AksNodeClass {
        Arc::make_mut(&mut self.world.snapshot.classes[0])
    }

    pub(super) fn publish(&mut self, id: String) {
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
    pub(super) fn imaged(mut self) -> Self {
        self.publish(shared("s", "1"));
        for name in self.names() {
            self.world.claim(&name).status.as_mut().unwrap().image_id = Some(shared("s", "1"));
        }
        self
    }

    pub(super) fn drifted(&self) -> usize {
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

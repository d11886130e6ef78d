//! The body, name and tags of a machine, for each field of a class and a claim.

use std::collections::{BTreeMap, BTreeSet};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::api::Zone;
use crate::catalog::Arch;
use crate::catalog::tests::size;

fn class(spec: Value) -> AksNodeClass {
    let mut class = crate::catalog::tests::class(spec);
    let version = Version::parse("202512.18.0").unwrap();
    let definitions = images::family(&class.spec, None).unwrap().definitions;
    let status = class.status.insert(Default::default());
    status.kubernetes_version = Some("1.34.3".into());
    status.images = definitions
        .iter()
        .map(|it| it.status(it.shared_id("sub", &version)))
        .collect();
    class
}

fn claim(name: &str, labels: Value, mut spec: Value) -> NodeClaim {
    spec["nodeClassRef"] = json!(crate::api::NodeClassRef::default());
    spec.as_object_mut()
        .unwrap()
        .entry("requirements")
        .or_insert(json!([]));
    serde_json::from_value(json!({"metadata": {"name": name, "labels": labels}, "spec": spec}))
        .unwrap()
}

fn machine(
    claim: &NodeClaim,
    class: &AksNodeClass,
    size: &Size,
    zone: u8,
) -> Result<MachineSpec, Unsupported> {
    let facts = ClusterFacts {
        name: "prod".into(),
        ..ClusterFacts::default()
    };
    let settings = Settings {
        additional_tags: tags::parse_additional("Team=all, env=prod").unwrap(),
    };
    spec(
        claim,
        class,
        size,
        &OfferingKey::new(&size.name, Zone(zone), CapacityType::Spot),
        &facts,
        &settings,
    )
}

fn body(spec: Value, size: &Size) -> Value {
    json!(
        machine(&claim("a", json!({}), json!({})), &class(spec), size, 1)
            .unwrap()
            .template
    )
}

#[test]
fn names_follow_karpenters_rule_wherever_aks_accepts_it() {
    assert_eq!(
        name("memory-optimised-batch-workers-eu-x7k2p"),
        "memory-optimised-batchr8jr3q-x7k2p"
    );
    for same in ["default-x7k2p", "4xlarge-x7k2p", &"a".repeat(34)] {
        assert_eq!(name(same), same);
    }
    assert!(name("v1.2-x7k2p").starts_with("v1-2-x7k2p"));
    assert_ne!(name("v1.2-x7k2p"), name("v1-2-x7k2p"));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn alike_claims_get_distinct_names_that_aks_accepts(start in "[a-z0-9][a-z0-9.-]{0,60}", end in "[a-z0-9.-]{0,40}[a-z0-9]") {
        let names: BTreeSet<_> = ["a", "b", ".", "-"].iter().map(|middle| name(&format!("{start}{middle}{end}"))).collect();
        prop_assert_eq!(names.len(), 4);
        for name in names {
            prop_assert!(name.len() <= 34 && !name.starts_with('-') && !name.ends_with('-') && !name.contains('.'), "{name}");
        }
    }
}

#[test]
fn a_plain_class_gives_a_plain_machine() {
    let expected = json!({
        "hardware": {"vmSize": "Standard_D2s_v5"},
        "priority": "Spot",
        "mode": "User",
        "nodeImageVersion": "AKSUbuntu-2404gen2containerd-202512.18.0",
        "operatingSystem": {"osType": "Linux", "osSKU": "Ubuntu2404", "osDiskSizeGB": 128, "osDiskType": "Managed", "enableFIPS": false},
        // No spot taint: the pool did not ask for one.
        "kubernetes": {"orchestratorVersion": "1.34.3", "nodeInitializationTaints": ["karpenter.sh/unregistered:NoExecute"]},
        "security": {"sshAccess": "LocalUser", "enableEncryptionAtHost": false, "enableVTPM": false, "enableSecureBoot": false},
    });
    assert_eq!(body(json!({}), &size("D2s_v5", 2, 8.0)), expected);
}

#[test]
fn a_reservation_group_is_named_on_the_machine_and_takes_no_spot_or_ultra_disk() {
    let class = class(json!({"capacityReservation": {"groupID": "/a/Group"}}));
    let (size, facts) = (size("D2s_v5", 2, 8.0), ClusterFacts::default());
    let named = json!({"capacityReservationGroup": {"id": "/a/Group"}});
    for (capacity_type, ultra, expected) in [
        (CapacityType::OnDemand, "false", Some(named)),
        (CapacityType::OnDemand, "true", None),
        (CapacityType::Spot, "false", None),
    ] {
        let claim = claim("a", json!({labels::SKU_ULTRA_SSD: ultra}), json!({}));
        let key = OfferingKey::new(&size.name, Zone(1), capacity_type);
        let made = spec(&claim, &class, &size, &key, &facts, &Settings::default());
        let sent = made.map(|it| it.template.properties()["capacityReservation"].clone());
        assert_eq!(sent.ok(), expected);
    }
}

#[test]
fn image_disk_and_driver_follow_the_size() {
    let image = |size| {
        body(
            json!({"imageFamily": "AzureLinux", "fipsMode": "FIPS"}),
            &size,
        )["nodeImageVersion"]
            .clone()
    };
    assert_eq!(
        image(Size {
            gen2: false,
            ..size("D2_v3", 2, 8.0)
        }),
        "AKSAzureLinux-V3fips-202512.18.0"
    );
    assert_eq!(
        image(Size {
            arch: Arch::Arm64,
            ..size("D2ps_v5", 2, 8.0)
        }),
        "AKSAzureLinux-V3gen2arm64fips-202512.18.0"
    );

    let gpu = Size {
        gpus: 1,
        ephemeral_os_bytes: 176 << 30,
        ..size("NC4as_T4_v3", 4, 28.0)
    };
    for (spec, disk, driver) in [
        (json!({"osDiskSizeGB": 176}), "Ephemeral", "Install"),
        (
            json!({"osDiskSizeGB": 177, "gpu": {"mode": "None"}}),
            "Managed",
            "None",
        ),
    ] {
        let body = body(spec, &gpu);
        assert_eq!(body["operatingSystem"]["osDiskType"], disk);
        assert_eq!(body["hardware"]["gpuProfile"]["driver"], driver);
    }
}

#[test]
fn kubelet_values_are_converted_to_what_aks_takes() {
    for (field, value, wire, sent) in [
        (
            "containerLogMaxSize",
            json!("50M"),
            "containerLogMaxSizeMB",
            json!(48),
        ),
        (
            "containerLogMaxSize",
            json!("2000K"),
            "containerLogMaxSizeMB",
            json!(2),
        ),
        ("podPidsLimit", json!(-7), "podMaxPids", json!(-1)),
        (
            "podPidsLimit",
            json!(1_u64 << 40),
            "podMaxPids",
            json!(i32::MAX),
        ),
        (
            "cpuCFSQuotaPeriod",
            json!("0s"),
            "cpuCfsQuotaPeriod",
            Value::Null,
        ),
        (
            "cpuCFSQuotaPeriod",
            json!("0.2s"),
            "cpuCfsQuotaPeriod",
            json!("200ms"),
        ),
    ] {
        let body = body(json!({"kubelet": {field: value}}), &size("D2s_v5", 2, 8.0));
        assert_eq!(body["kubernetes"]["kubeletConfig"][wire], sent, "{field}");
    }
}

#[test]
fn what_cannot_be_honoured_is_named() {
    let many: BTreeMap<_, _> = (0..47).map(|n| (n.to_string(), "")).collect();
    for (spec, field) in [
        (
            json!({"kubelet": {"cpuCFSQuotaPeriod": "soon"}}),
            "kubelet.cpuCFSQuotaPeriod",
        ),
        (
            json!({"kubelet": {"cpuCFSQuotaPeriod": "2s"}}),
            "kubelet.cpuCFSQuotaPeriod",
        ),
        (
            json!({"kubelet": {"containerLogMaxSize": "100Ki"}}),
            "kubelet.containerLogMaxSize",
        ),
        (
            json!({"linuxOSConfig": {"swapFileSize": "9Ei"}}),
            "linuxOSConfig.swapFileSize",
        ),
        (
            json!({"linuxOSConfig": {"sysctls": {"vmNew": 1}}}),
            "linuxOSConfig.sysctls.vmNew",
        ),
        (
            json!({"security": {"sshAccess": "Disabled"}}),
            "security.sshAccess",
        ),
        (json!({"podSubnetID": "x"}), "podSubnetID"),
        (json!({"osDiskType": "Ephemeral"}), "osDiskType"),
        (json!({"workloadRuntime": "WasmWasi"}), "workloadRuntime"),
        (
            json!({"security": {"trustedLaunch": {"attest": true}}}),
            "security.trustedLaunch.attest",
        ),
        (
            json!({"artifactStreaming": {"cache": 1}}),
            "artifactStreaming.cache",
        ),
        (
            json!({"localDNS": {"mode": "Disabled", "vnetDNSOverrides": [], "kubeDNSOverrides": [], "hosts": true}}),
            "localDNS.hosts",
        ),
        (
            json!({"localDNS": {"mode": "Disabled", "vnetDNSOverrides": [], "kubeDNSOverrides": [{
                "zone": ".", "queryLogging": "Error", "protocol": "PreferUDP", "forwardDestination": "VnetDNS",
                "forwardPolicy": "Random", "maxConcurrent": 1, "cacheDuration": "1h", "serveStaleDuration": "1h",
                "serveStale": "Verify", "prefetch": 2,
            }]}}),
            "localDNS.kubeDNSOverrides[].prefetch",
        ),
        (
            json!({"imageFamily": "Ubuntu2404", "fipsMode": "FIPS"}),
            "fipsMode",
        ),
        (json!({"tags": {"a/b": "1", "A_b": "2"}}), "tags"),
        (json!({"tags": {"": "1"}}), "tags"),
        (json!({"tags": many}), "tags"),
    ] {
        let class = crate::catalog::tests::class(spec);
        let mut problems = unsupported(&class, &Settings::default());
        let unknown = crate::api::unknown::refusal(&class.spec.unknown_fields(), &Value::Null);
        problems.extend(unknown.map(Unsupported));
        assert!(
            matches!(&problems[..], [only] if only.0.starts_with(&format!("{field}: "))),
            "{field}: {problems:?}"
        );
    }
}

#[test]
fn a_claim_with_no_pool_has_no_pool_tag() {
    let claim = claim("lone", json!({}), json!({}));
    let machine = machine(&claim, &class(json!({})), &size("D2s_v5", 2, 8.0), 1).unwrap();
    assert!(
        !json!(machine.tags)
            .to_string()
            .contains("karpenter.sh_nodepool")
    );
}

#[test]
fn later_tags_win_whatever_their_case() {
    let class =
        class(json!({"tags": {"team": "db", "cost/centre": "7", "Karpenter.sh/NodePool": "mine"}}));
    let claim = claim("a-x7k2p", json!({labels::NODEPOOL: "a"}), json!({}));
    let expected = json!({
        "env": "prod",
        "team": "db",
        "cost_centre": "7",
        "karpenter.azure.com_cluster": "prod",
        "karpenter.sh_nodepool": "a",
        "karpenter.azure.com_aksmachine_nodeclaim": "a-x7k2p",
        "compute.aks.billing": "linux",
    });
    assert_eq!(
        json!(
            machine(&claim, &class, &size("D2s_v5", 2, 8.0), 1)
                .unwrap()
                .tags
        ),
        expected
    );
    for bad in ["a", "a/b=1", "a=1,A=2", "a=1,a=1", "a<=1"] {
        assert!(tags::parse_additional(bad).is_err(), "{bad}");
    }
}

#[test]
fn a_node_boots_with_the_labels_and_taints_that_aks_and_the_kubelet_allow() {
    let kept = [
        "team",
        "karpenter.sh/nodepool",
        "node.kubernetes.io/role",
        "x.kubelet.kubernetes.io/y",
        "notkubernetes.io/a",
    ];
    let dropped = [
        labels::INSTANCE_TYPE,
        labels::ARCH,
        labels::AKS_EBPF_DATAPLANE,
        "agentpool",
        "node-role.kubernetes.io/x",
        "k8s.io/a",
    ];
    let labels: BTreeMap<_, _> = kept.iter().chain(&dropped).map(|key| (key, "v")).collect();
    let is = |key, values: &[&str]| json!({"key": key, "operator": "In", "values": values});
    let claim = claim(
        "a",
        json!(labels),
        json!({
            "requirements": [is("one", &["v"]), is("two", &["v", "w"]), is(labels::AKS_MODE, &["system"]), is(labels::SKU_ULTRA_SSD, &["true"])],
            "taints": [{"key": "gpu", "value": "yes", "effect": "NoSchedule"}],
            "startupTaints": [{"key": "cni", "effect": "NoExecute"}, {"key": "karpenter.sh/unregistered", "effect": "NoExecute"}],
        }),
    );
    let template = machine(&claim, &class(json!({})), &size("D2s_v5", 2, 8.0), 1)
        .unwrap()
        .template;
    let body = template.properties();
    let sent: BTreeSet<_> = body["kubernetes"]["nodeLabels"]
        .as_object()
        .unwrap()
        .keys()
        .map(String::as_str)
        .collect();
    assert_eq!(
        sent,
        kept.into_iter()
            .chain(["one", labels::SKU_ULTRA_SSD])
            .collect()
    );
    assert_eq!(
        body["kubernetes"]["nodeInitializationTaints"],
        json!([
            "gpu=yes:NoSchedule",
            "cni:NoExecute",
            "karpenter.sh/unregistered:NoExecute"
        ])
    );
    assert!(body["hardware"]["ultraSsdEnabled"] == true && body["mode"] == "System");

    let bad = self::claim(
        "a",
        json!({}),
        json!({"requirements": [is("one", &["has space"])]}),
    );
    let refused = machine(&bad, &class(json!({})), &size("D2s_v5", 2, 8.0), 1).unwrap_err();
    assert!(refused.0.starts_with("label one: "), "{refused}");
}

#[test]
fn machines_that_differ_in_name_zone_and_tags_share_a_template() {
    let [a, b] = [("a", Zone(1)), ("b", Zone::REGIONAL)].map(|(name, zone)| {
        let label = zone.label("westus2");
        let labels = json!({labels::ZONE: label, labels::DISK_ZONE: label, labels::PLACEMENT_SCOPE: zone.scope()});
        let requirements = json!([{"key": "failure-domain.beta.kubernetes.io/zone", "operator": "In", "values": [label]}]);
        let class = class(json!({"tags": {"name": name}}));
        machine(&claim(name, labels, json!({"requirements": requirements})), &class, &size("D2s_v5", 2, 8.0), zone.0).unwrap()
    });
    assert!(a.zone != b.zone && a.tags != b.tags);
    assert_eq!(a.template, b.template);
}

#[test]
fn a_classs_subnet_wins_over_the_settings() {
    let facts = ClusterFacts {
        machine_subnet: Some("set".into()),
        ..ClusterFacts::default()
    };
    let sent = |fields| {
        let (claim, size) = (claim("a", json!({}), json!({})), size("D2s_v5", 2, 8.0));
        let offering = OfferingKey::new(&size.name, Zone(1), CapacityType::Spot);
        let machine = spec(
            &claim,
            &class(fields),
            &size,
            &offering,
            &facts,
            &Settings::default(),
        );
        machine.unwrap().template.properties()["network"]["vnetSubnetID"].clone()
    };
    assert_eq!(
        [sent(json!({})), sent(json!({"vnetSubnetID": "own"}))],
        ["set", "own"]
    );
}

//! Literal samples of what windlass stores, which every later release must read whole.
//!
//! Never edit a sample to make a test pass: clusters hold that form. Add one for each new form, and
//! a migration for the old. Drift hashes, machine names and pod digests are pinned where they are made.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, from_value, json};

use crate::agentpool::autoscaler::GroupStatus;
use crate::agentpool::decide::Intent;
use crate::api::bought_for::BoughtFor;
use crate::api::record::{self, Record};
use crate::api::{
    CLASS_FINALIZER, CapacityType, NodeClaim, OfferingKey, Reason, TERMINATION_FINALIZER, Zone,
    agentpool, taints,
};
use crate::catalog::machine::{CLAIM_TAG, CLUSTER_TAG, POOL_TAG};
use crate::controllers::disruption::decide::Method;
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::journal::Entry;
use crate::controllers::stored_state::StoredState;
use crate::provider::template::Applied;

const TIME: &str = "2026-12-01T10:00:00.25Z";

/// Fails unless all of `sample` is in `again`, which may have more fields.
#[track_caller]
fn assert_kept(sample: &Value, again: &Value) {
    match (sample, again) {
        (Value::Object(fields), Value::Object(kept)) => {
            for (name, field) in fields {
                assert!(kept.contains_key(name), "{name} is lost from {sample}");
                assert_kept(field, &kept[name]);
            }
        }
        (Value::Array(items), Value::Array(kept)) if items.len() == kept.len() => {
            for (item, kept) in items.iter().zip(kept) {
                assert_kept(item, kept);
            }
        }
        _ => assert_eq!(sample, again),
    }
}

#[track_caller]
fn assert_read_whole<T: Serialize + DeserializeOwned>(sample: Value) {
    assert_kept(&sample, &json!(from_value::<T>(sample.clone()).unwrap()));
}

fn annotated(key: &str, text: impl ToString) -> NodeClaim {
    let mut claim = NodeClaim::default();
    claim.annotations_mut().insert(key.into(), text.to_string());
    claim
}

#[test]
fn a_claims_annotations_are_read_whole() {
    let sample = json!({
        "requested": TIME, "planning": TIME, "prepared": TIME, "sent": TIME, "accepted": TIME,
        "registered": TIME, "initialized": TIME, "drained": TIME,
        "readyVerdict": "InTime", "removalVerdict": "Late", "price": 0.192, "diskPrice": 0.027,
        "hadPod": false,
        "failure": {"reason": "SKUNotAvailable", "message": "sold out", "code": "SkuNotAvailable"},
        "removal": {"reason": "Drifted", "message": "a new image"},
    });
    let claim = annotated("windlass.dev/record", &sample);
    assert_kept(&sample, &json!(Record::read(claim.annotations())));

    let sample = json!({"reason": "NothingCheaper", "message": "no cheaper node fits"});
    let claim = annotated("windlass.dev/hold", &sample);
    assert_kept(&sample, &json!(Hold::stored_on(&claim)));

    let sample = json!({"digest": "0123456789abcdef", "keys": ["team"]});
    let claim = annotated("windlass.dev/tags", &sample);
    assert_kept(&sample, &json!(Applied::stored_on(&claim)));

    for (text, zone, capacity_type) in [
        ("Standard_D4s_v5/2/spot", 2, CapacityType::Spot),
        ("Standard_D4s_v5/0/on-demand", 0, CapacityType::OnDemand),
    ] {
        let claim = annotated("windlass.dev/offering", text);
        let stored = claim.annotation(record::OFFERING).unwrap();
        let offering = OfferingKey::new("Standard_D4s_v5", Zone(zone), capacity_type);
        assert_eq!(stored.parse().ok(), Some(offering));
    }
}

#[test]
fn what_a_claim_was_bought_for_is_read_whole() {
    let claim = annotated("windlass.dev/bought-for", bought_for());
    assert_kept(&bought_for(), &json!(BoughtFor::of(&claim)));
}

fn bought_for() -> Value {
    let cause =
        json!({"reason": "AllocationFailure", "message": "sold out", "code": "AllocationFailed"});
    let wanted = json!({"size": "Standard_D4s_v5", "zone": 1, "capacityType": "on-demand"});
    json!({
        "workloads": {"shop/web": 3}, "buffers": {"shop/spare": 1}, "probe": cause,
        "fallback": {"wanted": wanted, "wantedPrice": 0.192, "cause": cause},
    })
}

#[test]
fn the_journals_entries_are_read_whole() {
    let cause = json!({"reason": "LimitsExceeded", "message": "full", "pool": "a"});
    assert_read_whole::<Entry>(json!({"node": {
        "uid": "1", "claim": "a-1", "node": "n", "pool": "a", "size": "Standard_D4s_v5", "zone": "westus2-1",
        "capacityType": "spot", "machine": "/subscriptions/1", "created": TIME, "boughtFor": bought_for(),
        "replaces": "Drifted", "traceId": "01", "removalTraceId": "02", "deleted": TIME, "gone": TIME,
        "record": {"prepared": TIME, "price": 0.192, "removal": {"reason": "Empty", "message": "no pods"}},
        "hosted": {"shop/web": 2},
    }}));
    assert_read_whole::<Entry>(json!({"wait": {
        "pod": "shop/web-1", "workload": "shop/web", "since": TIME, "ended": TIME, "node": "n",
        "steps": [{"at": TIME, "cause": cause, "failedLaunches": 2}, {"at": TIME, "claim": "a-1"}, {"at": TIME, "node": "n"}],
    }}));
    let node =
        json!({"claim": "a", "node": "n", "pool": "p", "size": "Standard_D4s_v5", "hourly": 0.192});
    assert_read_whole::<Entry>(json!({"move": {
        "method": "Drift", "why": "a new image", "decided": TIME, "leaving": [node], "arriving": [node],
        "pods": [["shop/web-1", "a-2"]],
    }}));
}

#[test]
fn the_state_config_map_is_read_whole() {
    let tried = json!({"size": "Standard_D4s_v5", "zone": 1, "capacityType": "on-demand"});
    let avoidance = |sizes, zones, capacity_type| {
        json!({
            "sizes": sizes, "zones": zones, "capacityType": capacity_type, "tried": tried,
            "reason": "AllocationFailure", "code": "AllocationFailed", "until": TIME,
        })
    };
    let family = json!({"family": {"family": "standarddsv5family", "fromVcpus": 4}});
    let resources = json!({"cpu": "3860m", "memory": "13Gi", "pods": "110"});
    let daemons = json!({"unforeseen": ["kube-system/agent"], "staticPods": {"cpu": "100m"}});
    let node =
        json!({"claim": "a", "node": "n", "pool": "p", "size": "Standard_D4s_v5", "hourly": 0.192});
    let samples = json!({
        "unavailable.json": [
            avoidance(json!({"one": "Standard_D4s_v5"}), json!({"one": 1}), json!(null)),
            avoidance(family, json!("zonal"), json!("on-demand")),
            avoidance(json!("all"), json!("all"), json!("spot")),
            {
                "sizes": "all", "zones": {"one": 1}, "capacityType": null, "tried": tried,
                "reason": "InitializationTimeout", "code": "InitializationTimeout", "until": TIME,
                "pool": "general", "since": TIME, "rounds": 2, "probeAt": TIME, "lifted": false,
                "rememberedUntil": TIME, "group": "web-0123456789abcdef", "pastQuantity": true,
            },
        ],
        "backoffs.json": {"general": {
            "revision": "0123456789abcdef", "deaths": 2, "lastDeath": TIME,
            "streak": {
                "rounds": 2, "firstRound": TIME, "lastRound": TIME, "pausedUntil": TIME,
                "cause": {"reason": "EarlyNodeFailure", "message": "not Ready"},
                "trial": {"plannedFrom": TIME, "healthySeconds": 60},
            },
        }},
        "unbound.json": {"6f1c2a34": {"rounds": 1, "since": TIME, "until": TIME, "mayWaitForOthers": false}},
        "learned.json": {
            "rooms": {"51c0e2942c149cce": {"Standard_D4s_v5": {"capacity": resources, "allocatable": resources}}},
            "daemons": {"general": {"Standard_D4s_v5": daemons}},
        },
        "prices.json": {"general/51c0e2942c149cce/Standard_D4s_v5/1/on-demand": {"vm": 0.192, "disk": 0.027}},
        "buffers.json": {"shop/web": {
            "pods": 4, "ready": 3, "nodes": ["general-x7k2p"], "pricePerHour": 0.219,
            "requests": {"general-x7k2p": resources},
            "leftOut": {"reason": "LimitsExceeded", "message": "full"},
        }},
        "pauses.json": {
            "pool.general": {"pool": "general", "since": TIME, "until": TIME, "by": "ana", "reason": "a sale"},
            "cluster": {"fault": "damaged"},
        },
        "retries.json": {"cluster": "0123456789abcdef"},
        "disruption.json": {
            "strikes": {"default/web": {
                "at": TIME, "until": TIME, "why": "stranded",
                "pool": "general", "utilization": 0.5, "repeatedIn": "4000/8589934592/1",
            }},
            "relocations": {"default/cache": {"count": 1, "last": TIME, "follower": "default/app", "bound": 0}},
            "stops": {"general": {"goal": "0123456789abcdef", "until": TIME, "why": "drifted"}},
            "reports": [{
                "method": "Single", "why": "cheaper", "decided": TIME,
                "leaving": [node], "arriving": [node], "pods": [["default/web-1", "n"]],
            }],
        },
    });
    let samples = samples.as_object().unwrap();
    let data: BTreeMap<_, _> = samples
        .iter()
        .map(|(key, sample)| (key.clone(), sample.to_string()))
        .collect();
    let again = StoredState::decode(&data).encode().unwrap();
    for (key, sample) in samples {
        assert_kept(sample, &serde_json::from_str(&again[key]).unwrap());
    }
}

#[test]
fn the_pause_config_map_is_read_whole() {
    let sample = json!({"since": TIME, "until": TIME, "by": "ana", "reason": "a sale"});
    let data = json!({"cluster": sample.to_string(), "pool.general": sample.to_string()});
    let read = crate::model::Pauses::from_api(&from_value(json!({"data": data})).unwrap());
    assert_kept(
        &json!({"cluster": sample, "pool.general": sample}),
        &json!(read),
    );
}

#[test]
fn the_reports_behind_what_was_learned_are_read_whole() {
    let resources = json!({"cpu": "3860m", "memory": "13Gi", "pods": "110"});
    assert_read_whole::<crate::catalog::Learned>(json!({"reports": [{
        "claim": "general-x7k2p", "joined": TIME, "gone": TIME, "size": "Standard_D4s_v5",
        "classHash": "51c0e2942c149cce", "room": {"capacity": resources, "allocatable": resources},
        "pool": "general", "daemons": {"unforeseen": ["kube-system/agent"]},
    }]}));
    let slices = json!({"nvidia.com/gpu": "4"});
    assert_read_whole::<crate::catalog::Learned>(json!({
        "extended": {"gpu": {"Standard_NC4as_T4_v3": slices}}, "reports": [{"extended": slices}],
    }));
}

#[test]
fn the_autoscaler_config_map_is_read_whole() {
    assert_read_whole::<Intent>(json!({
        "goals": {"standard_d4s_v5": {"machines": 3, "tickets": [7, 8]}},
        "deleting": ["aks-web-12345678-vmss000001"],
        "since": TIME,
    }));
    assert_read_whole::<Intent>(json!({
        "deleting": ["aks-web-12345678-vmss000001"],
        "tainted": {"aks-web-12345678-vmss000001": "azure:///subscriptions/s/virtualmachines/1"},
    }));
    assert_read_whole::<Vec<GroupStatus>>(json!([{
        "id": "web", "min": 1, "max": 9, "target": 5, "running": 3, "creating": 2, "failed": 1,
        "deleting": 1, "refusal": "stopped", "error": "throttled", "pendingSince": TIME,
    }]));
}

#[test]
fn taints_finalizers_and_tags_keep_their_spelling() {
    assert_eq!(
        [taints::unregistered(), taints::disrupted()].map(|taint| taints::spell(&taint)),
        [
            "karpenter.sh/unregistered:NoExecute",
            "karpenter.sh/disrupted:NoSchedule"
        ]
    );
    assert_eq!(
        taints::spell(&taints::outgoing()),
        "windlass.dev/outgoing:PreferNoSchedule"
    );
    assert_eq!(taints::RESERVED, "windlass.dev/reserved");
    assert_eq!(
        [TERMINATION_FINALIZER, CLASS_FINALIZER, agentpool::FINALIZER],
        [
            "karpenter.sh/termination",
            "karpenter.azure.com/termination",
            "windlass.dev/agent-pool"
        ]
    );
    assert_eq!(
        [CLAIM_TAG, POOL_TAG, CLUSTER_TAG, agentpool::OWNER_TAG],
        [
            "karpenter.azure.com_aksmachine_nodeclaim",
            "karpenter.sh_nodepool",
            "karpenter.azure.com_cluster",
            "windlass.dev_agentpool"
        ]
    );
}

/// One unknown enum value makes its whole record unreadable.
#[test]
fn every_stored_word_is_still_known() {
    let words = |text: &str| json!(Vec::from_iter(text.split_whitespace()));
    assert_read_whole::<Vec<Reason>>(words(
        "SubscriptionQuotaReached RegionalQuotaReached SKUNotAvailable ZonalAllocationFailure
         AllocationFailure OverconstrainedZonalAllocationFailure OverconstrainedAllocationFailure
         ZoneNotSupported SubnetFull Throttled CredentialRejected PermissionDenied AzureUnavailable
         CreateInstanceFailed MachineNameTaken RivalProvisioner LaunchesSuspended
         NoCompatibleInstanceTypes LimitsExceeded NodeClassNotReady InstanceTypeResolutionFailed
         AwaitingAzure NodeNotFound MultipleNodesFound NodeNotReady StartupTaintsExist
         KnownEphemeralTaintsExist ResourceNotRegistered LaunchTimeout RegistrationTimeout
         InitializationTimeout Draining AwaitingVolumeDetachment TerminationGracePeriodElapsed
         Deleted Empty Underutilized Drifted Expired Unhealthy SpotEviction ScaledIn MachineGone Stranded",
    ));
    assert_read_whole::<Vec<HoldReason>>(words(
        "PodsDoNotFit NothingCheaper SpotToSpot NotWorthwhile MoveUndone MoveDidNotDeliver
         ReplacementsDrift LaunchesSuspended PoolLimits Merging TightFit",
    ));
    assert_read_whole::<Vec<Method>>(words("Empty Single Multi Drift Expiry ScaleIn"));
    assert_read_whole::<Vec<record::SloVerdict>>(words("InTime Late Failed"));
}

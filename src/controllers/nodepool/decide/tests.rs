use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::replicas::*;
use super::status::*;
use crate::api::conditions::{INITIALIZED, LAUNCHED};
use crate::api::record::Cause;
use crate::api::{Condition, NodeClaim, NodePool, Reason, Resources, annotations, resources};
use crate::fixtures;
use crate::model::{Node, Pod};

fn member(name: &str, launched: bool, pods: usize, protected: bool) -> PoolNode {
    let mut claim = NodeClaim::new(name, Default::default());
    if launched {
        let status = claim.status.get_or_insert_default();
        status
            .conditions
            .set(Condition::met(LAUNCHED), None, Timestamp::UNIX_EPOCH);
        (status.conditions).set(Condition::met(INITIALIZED), None, Timestamp::UNIX_EPOCH);
        status.capacity = Resources::new(2000, 1 << 30, 10).to_quantities();
    }
    let pod =
        json!({"metadata": {"annotations": {annotations::DO_NOT_DISRUPT: protected.to_string()}}});
    let pod = Arc::new(Pod::from_api(&serde_json::from_value(pod).unwrap()));
    PoolNode {
        claim: Arc::new(claim),
        node: launched.then(|| {
            Arc::new(Node {
                capacity: Resources::new(2000, 1 << 30, 10),
                ..Node::default()
            })
        }),
        pods: vec![pod; pods],
    }
}

fn members() -> [PoolNode; 5] {
    [
        member("protected", true, 1, true),
        member("busy", true, 5, false),
        member("light", true, 2, false),
        member("empty", true, 0, false),
        member("unlaunched", false, 0, false),
    ]
}

#[test]
fn a_static_pool_gives_up_at_once_only_what_nobody_misses_and_says_what_it_waits_for() {
    let going = |replicas| {
        surplus(&members(), replicas, Timestamp::UNIX_EPOCH)
            .iter()
            .map(|claim| claim.name_any())
            .collect_vec()
    };
    assert_eq!(going(1), ["unlaunched", "empty"]);
    assert_eq!(going(4), ["unlaunched"]);
    assert!(going(9).is_empty());
    let waits = [3, 1, 0].map(|replicas| {
        scale_in_wait(&members(), replicas, None, Timestamp::UNIX_EPOCH).map(|it| it.reason)
    });
    assert_eq!(
        waits.each_ref().map(Option::as_deref),
        [None, Some("AwaitingDisruption"), Some("DoNotDisrupt")]
    );
}

#[test]
fn a_pool_that_can_never_launch_says_so_before_any_pod_asks() {
    use crate::api::labels::{INSTANCE_TYPE, SKU_GPU_NAME, ZONE};
    for (key, value, sold) in [
        (INSTANCE_TYPE, "Standard_D2s_v5", true),
        (INSTANCE_TYPE, "standard_d2s_v5", false),
        (SKU_GPU_NAME, "T4", true),
        (SKU_GPU_NAME, "A100", false),
        (ZONE, "westus2-1", true),
        (ZONE, "1", false),
        ("team", "blue", true),
    ] {
        let spec = json!({"template": {"spec": {"requirements": [{"key": key, "operator": "In", "values": [value]}]}}});
        let world = fixtures::World::new([windlass_sim::manifests::pool("p", spec)]);
        let (pool, class) = (&world.snapshot.pools[0], &*world.snapshot.classes[0]);
        let found = availability(pool, Some(class), &world.market, world.now);
        assert_eq!(
            (found.is_true(), warning(&found)),
            (sold, (!sold).then_some("NoCompatibleInstanceTypes")),
            "{key}={value}"
        );
    }
    assert_eq!(
        warning(&class_readiness("absent", None)),
        Some("NodeClassResolutionError")
    );
}

#[test]
fn usage_counts_launched_claims_and_is_zero_not_absent_for_none() {
    let (nodes, sum) = usage(&members());
    assert_eq!((nodes, Resources::from_quantities(&sum).cpu), (4, 8000));
    assert_eq!(usage(&[]).1[resources::CPU].0, "0");
}

#[test]
fn the_status_names_what_keeps_a_pool_from_launching() {
    let world = fixtures::World::new([windlass_sim::manifests::pool("p", json!({}))]);
    let cause = |reason| Cause::new(reason, "why");
    for (change, unmet) in [
        ("", ""),
        ("azure-unread", ""),
        ("no-class", "NodeClassNotFound"),
        ("invalid", "NodePoolValidationFailed"),
        ("crd-unread", "CRDUnreadable"),
        ("blocked", "PermissionDenied"),
        ("backing-off", "SubnetFull"),
        ("not-joining", "RegistrationFailed"),
    ] {
        let mut inputs = StatusInputs {
            class: Some(world.snapshot.classes[0].clone()),
            refusal: Ok(None),
            blockers: Vec::new(),
            backoff: None,
            prices_unreachable: Some(None),
            registration: None,
            market: None,
            members: Vec::new(),
            pause: None,
        };
        match change {
            "azure-unread" => inputs.blockers.push(cause(Reason::AwaitingAzure)),
            "no-class" => inputs.class = None,
            "invalid" => inputs.refusal = Ok(Some("why".into())),
            "crd-unread" => inputs.refusal = Err("why".into()),
            "blocked" => inputs.blockers.push(cause(Reason::PermissionDenied)),
            "backing-off" => inputs.backoff = Some(cause(Reason::SubnetFull)),
            "not-joining" => inputs.registration = Some(Err(cause(Reason::RegistrationTimeout))),
            _ => {}
        }
        let pool = NodePool {
            status: None,
            ..NodePool::clone(&world.snapshot.pools[0])
        };
        let first = status(&pool, &inputs, world.now);
        let conditions = first.pool.conditions().iter();
        let mut found = conditions
            .filter(|it| !it.is_true() && it.type_ != "Ready")
            .map(|it| &it.reason);
        assert_eq!(
            (&*found.join(" "), first.is_healthy),
            (unmet, unmet.is_empty()),
            "{change}"
        );
        assert_eq!(first.warnings.len(), usize::from(change == "no-class"));
        let again = status(&first.pool, &inputs, world.now);
        assert!(
            again.pool == first.pool && again.warnings.is_empty(),
            "{change}"
        );
    }
}

//! Manifests are read as kubectl and the API server would read them.

use std::sync::Arc;

use serde_json::{Value, json};
use windlass_sim::manifests::{class, daemon_set, deployment, overlay, pdb, pod, pool};

use super::Manifests;
use crate::fixtures::World;

fn add(object: Value) -> Result<usize, String> {
    let added = Manifests::default().add_from_file(object);
    added
        .map(|remarks| remarks.len())
        .map_err(|fault| fault.to_string())
}

#[test]
fn what_kubectl_takes_passes_without_a_remark() {
    for object in [
        pool("p", json!({"template": {"metadata": {"labels": {}}}})),
        json!({"kind": "Kustomization", "resources": ["web.yaml"]}),
        class("c", json!({"maxPods": 250, "osDiskSizeGB": 30})),
    ] {
        assert_eq!(add(object.clone()), Ok(0), "{object}");
    }
    let container = json!({"name": "c", "ports": [{"containerPort": 80}]});
    let spec = json!({"hostNetwork": "yes", "hostPID": "Off", "nodeSelector": {"fast": "yes"}, "containers": [container]});
    let world = World::new([pod("p", "1", spec)]);
    let shape = &world.snapshot.pods[0].shape;
    assert_eq!(shape.host_ports.len(), 1);
    assert!(shape.selects(&[("fast".into(), "yes".into())].into()));
}

#[test]
fn what_the_api_server_refuses_is_named() {
    let spread = json!([{"maxSkew": 1, "topologyKey": "k", "whenUnsatisfiable": "scheduleAnyway"}]);
    for (object, expected) in [
        (
            class("c", json!({"maxPods": 500})),
            "spec.maxPods: 500 is more than 250",
        ),
        (
            class("c", json!({"osDiskSizeGB": 0})),
            "spec.osDiskSizeGB: 0 is less than 30",
        ),
        (
            pod("p", "1", json!({"topologySpreadConstraints": spread})),
            "spec.topologySpreadConstraints[0].whenUnsatisfiable",
        ),
        (
            pod("p", "1", json!({"tolerations": [{"operator": "exists"}]})),
            "spec.tolerations[0].operator",
        ),
        (
            pod("p", "1", json!({"hostNetwork": "maybe"})),
            "spec.hostNetwork",
        ),
        (
            pod("p", "1", json!({"priority": "yes"})),
            "spec.priority: invalid type: string \"yes\"",
        ),
    ] {
        let error = add(object).unwrap_err();
        assert!(error.starts_with(expected), "{error}");
    }
}

#[test]
fn what_would_be_refused_is_not_priced() {
    let web = |spec| deployment("web", 1, "1", spec);
    let spec = |spec| web(json!({"template": {"spec": spec}}));
    let container = |mut it: Value| {
        (it["name"], it["image"]) = ("c".into(), "i".into());
        spec(json!({"containers": [it]}))
    };
    let asks = |requests, limits| {
        container(json!({"resources": {"requests": requests, "limits": limits}}))
    };
    let with = |mut object: Value, key: &str, value: &str| {
        object[key] = value.into();
        object
    };
    let budget = |it| pool("p", json!({"disruption": {"budgets": [it]}}));
    let term =
        json!({"nodeSelectorTerms": [{"matchExpressions": [{"key": "a", "operator": "In"}]}]});
    let affinity =
        json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": term}});
    let spread = json!([{"maxSkew": 0, "topologyKey": "k", "whenUnsatisfiable": "DoNotSchedule"}]);
    let stuck = json!({"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": "0%"}}});
    for (object, expected) in [
        (
            asks(json!({"cpu": 2}), json!({"cpu": "1500m"})),
            "cpu: 2 is more than the limit of 1500m",
        ),
        (
            asks(json!({"nvidia.com/gpu": 1}), json!({})),
            "needs a limit of the same amount",
        ),
        (
            asks(json!({}), json!({"nvidia.com/gpu": 0.5})),
            "must be a whole number",
        ),
        (
            asks(json!({"gpu": 1}), json!({})),
            "requests.gpu: is not a resource",
        ),
        (
            container(json!({"volumeMounts": [{"name": "v", "mountPath": "/"}]})),
            "there is no volume",
        ),
        (
            spec(json!({"containers": [{"name": "c"}]})),
            "image: is missing",
        ),
        (
            spec(json!({"initContainers": [{"name": "main", "image": "i"}]})),
            "is used twice",
        ),
        (
            spec(json!({"restartPolicy": "Never"})),
            "restartPolicy: must be Always",
        ),
        (
            spec(json!({"nodeSelector": {"a": "b c"}})),
            "not a valid label value",
        ),
        (
            spec(json!({"tolerations": [{"operator": "Exists", "value": "v"}]})),
            "takes no value",
        ),
        (
            spec(json!({"affinity": affinity})),
            "values: In and NotIn need a value",
        ),
        (
            spec(json!({"topologySpreadConstraints": spread})),
            "maxSkew: must be from 1",
        ),
        (web(json!({"selector": null})), "spec.selector: is missing"),
        (
            web(json!({"selector": {"matchLabels": {"app": "x"}}})),
            "do not match spec.selector",
        ),
        (web(stuck), "cannot both be 0"),
        (
            with(web(json!({})), "apiVersion", "extensions/v1beta1"),
            "is not served",
        ),
        (
            with(
                with(web(json!({})), "apiVersion", "batch/v1"),
                "kind",
                "Job",
            ),
            "Never or OnFailure",
        ),
        (
            pdb("web", json!({"minAvailable": 1, "maxUnavailable": 1})),
            "cannot both be set",
        ),
        (
            pool(
                "p",
                json!({"disruption": {"consolidateAfter": null, "consolidateAftr": "5m"}}),
            ),
            "consolidateAfter: is missing, and there is no field \"consolidateAftr\"",
        ),
        (
            pool("p", json!({"replicas": 1, "weight": 1})),
            "weight: cannot be set together with replicas",
        ),
        (
            pool("p", json!({"replicas": 1, "limits": {"cpu": 1}})),
            "can limit only nodes",
        ),
        (
            pool("p", json!({"template": {"spec": {"expireAfter": "1.5h"}}})),
            "expireAfter",
        ),
        (
            budget(json!({"nodes": "150%"})),
            "budgets[0].nodes: \"150%\" does not match",
        ),
        (
            budget(json!({"schedule": "@daily"})),
            "must be set together",
        ),
        (
            overlay("o", json!({"price": "1", "priceAdjustment": "+1"})),
            "cannot be set together",
        ),
        (
            overlay("o", json!({"priceAdjustment": "10%"})),
            "does not match",
        ),
        (
            class("c", json!({"kubelet": {"cpuManagerPolicy": "Static"}})),
            "cpuManagerPolicy",
        ),
        (
            class("c", json!({"linuxOSConfig": {"swapFileSize": "1Gi"}})),
            "failSwapOn",
        ),
        (
            class(
                "c",
                json!({"kubelet": {"imageGCHighThresholdPercent": 1, "imageGCLowThresholdPercent": 2}}),
            ),
            "imageGC",
        ),
        (
            class(
                "c",
                json!({"linuxOSConfig": {"sysctls": {"netCoreRmemDefault": 300_000, "netCoreRmemMax": 250_000}}}),
            ),
            "cannot exceed netCoreRmemMax",
        ),
    ] {
        let outcome = add(object);
        assert!(
            outcome.as_ref().is_err_and(|it| it.contains(expected)),
            "{expected}: {outcome:?}"
        );
    }
}

#[test]
fn a_pod_that_a_limit_range_would_refuse_is_not_priced() {
    for (item, expected) in [
        (
            json!({"max": {"cpu": 1}}),
            Some("its request, 2, is more than its limit, 1"),
        ),
        (
            json!({"min": {"cpu": 3}}),
            Some("the minimum, 3, is more than its request, 2"),
        ),
        (json!({"default": {"cpu": 2}, "max": {"cpu": 4}}), None),
    ] {
        let mut range = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": [item]}});
        range["spec"]["limits"][0]["type"] = "Container".into();
        let mut manifests = Manifests::default();
        for object in [range, deployment("web", 1, "2", json!({}))] {
            manifests.add_from_file(object).unwrap();
        }
        let error = manifests
            .apply(Default::default(), Default::default())
            .err();
        assert_eq!(
            error.as_deref().and_then(|it| it.rsplit(": ").next()),
            expected
        );
    }
}

#[test]
fn a_release_replaces_its_own_pods_and_keeps_what_a_webhook_adds() {
    let (old, new) = (
        deployment("web", 3, "100m", json!({})),
        deployment("web", 2, "3", json!({})),
    );
    let mut world = World::new([pool("p", json!({})), old.clone()]);
    world.settle();
    for (pod, name) in (world.snapshot.pods.iter_mut()).zip([
        "web-a1-bcdfg",
        "web-a1-hjklm",
        "web-canary-a1-npqrs",
    ]) {
        let pod = Arc::make_mut(pod);
        pod.name = name.into();
        Arc::make_mut(&mut pod.labels).insert("pod-template-hash".into(), "a1".into());
        Arc::make_mut(&mut pod.shape).requests.cpu += 50;
    }
    for (live, expected) in [(None, [150, 3000, 3000]), (Some(&old), [150, 3050, 3050])] {
        let mut manifests = Manifests::default();
        manifests.add_from_file(new.clone()).unwrap();
        let key = ("Deployment".into(), "default".into(), "web".into());
        live.into_iter()
            .for_each(|it| manifests.follows(&key, it, true));
        let after = manifests.apply(world.snapshot.clone(), world.now).unwrap();
        assert_eq!(
            Vec::from_iter(after.pods.iter().map(|it| it.shape.requests.cpu)),
            expected
        );
    }
}

#[test]
fn an_autoscaler_raises_its_workload_to_the_fewest_replicas_it_allows() {
    for (replicas, target, pods) in [(1, "web", 5), (7, "web", 7), (0, "web", 0), (1, "other", 1)] {
        let autoscaler = json!({
            "apiVersion": "autoscaling/v2", "kind": "HorizontalPodAutoscaler", "metadata": {"name": "h"},
            "spec": {"minReplicas": 5, "maxReplicas": 9, "scaleTargetRef": {"kind": "Deployment", "name": target}},
        });
        let world = World::new([deployment("web", replicas, "1", json!({})), autoscaler]);
        assert_eq!(world.snapshot.pods.len(), pods);
    }
}

#[test]
fn a_limit_range_fills_in_a_daemons_requests_too() {
    let limits = json!([{"type": "Container", "defaultRequest": {"ephemeral-storage": 1000}}]);
    let range = json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "r"}, "spec": {"limits": limits}});
    let world = World::new([daemon_set("agent", "1", json!({})), range]);
    assert_eq!(
        world.snapshot.daemon_sets[0]
            .shape
            .requests
            .ephemeral_storage,
        1000
    );
}

//! Admission policies that refuse the writes of a claim's life.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::manifests::{claim, class, deployment, pool};
use windlass_sim::{Object, Scenario, Testbed, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

const POOL: &str = "karpenter.sh/nodepool";
/// The pool of the claim or Node that a request is about, in CEL.
const ITS_POOL: &str =
    "(object == null ? oldObject : object).metadata.?labels[?'karpenter.sh/nodepool'].orValue('')";
const BY_WINDLASS: &str = "request.userInfo.username.matches('^system:serviceaccount:.*windlass')";

/// A policy that refuses these requests when `condition` holds, with the words `NAME says no`.
fn policy(name: &str, operation: &str, resource: &str, condition: &str) -> [Value; 2] {
    let object = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
    let rule = json!({"apiGroups": ["*"], "apiVersions": ["*"], "operations": [operation], "resources": [resource]});
    let validation =
        json!({"expression": format!("!({condition})"), "message": format!("{name} says no")});
    [
        object(
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [rule]}, "validations": [validation]}),
        ),
        object(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": name, "validationActions": ["Deny"]}),
        ),
    ]
}

/// Refuses windlass these requests for the pool that has the policy's name.
fn against(pool: &str, operation: &str, resource: &str) -> [Value; 2] {
    policy(
        pool,
        operation,
        resource,
        &format!("{BY_WINDLASS} && {ITS_POOL} == '{pool}'"),
    )
}

/// Policies take effect in no particular order, a moment after they are stored. This applies them,
/// and then one more whose effect the test itself can see.
async fn enforce(
    bed: &Testbed,
    policies: impl IntoIterator<Item = [Value; 2]>,
    canary: &str,
) -> Result<()> {
    let last = policy(
        canary,
        "CREATE",
        "nodeclaims",
        &format!("object.metadata.name == '{canary}'"),
    );
    bed.apply(policies.into_iter().chain([last]).flatten())
        .await?;
    let path = "/apis/karpenter.sh/v1/nodeclaims?dryRun=All";
    wait::until("the policies to take effect", async || {
        let claim = claim(canary, json!({}));
        let reply = bed
            .kube
            .send(http::Method::POST, path, "application/json", &claim);
        reply
            .await
            .err()
            .map(drop)
            .context("the canary is admitted")
    })
    .await
}

/// A pool, and a workload that needs one of its nodes.
fn workload(name: &str) -> [Value; 2] {
    let selector = json!({"template": {"spec": {"nodeSelector": {POOL: name}}}});
    [pool(name, json!({})), deployment(name, 1, "1", selector)]
}

fn machines_of(bed: &Testbed, pool: &str) -> usize {
    let machines = bed.azure.machines();
    machines
        .iter()
        .filter(|it| it.name.starts_with(&format!("{pool}-")))
        .count()
}

/// Waits until an object of this pool has the condition, with the words of the pool's policy.
async fn await_words(bed: &Testbed, plural: &str, pool: &str, condition: &str) -> Result<Value> {
    wait::until(&format!("the words of {pool} in {condition}"), async || {
        let all = bed.kube.list(plural).await?.into_iter();
        let mut own = all.filter(|it| it.name() == pool || it.label(POOL) == pool);
        let says = |it: &Value| {
            let said = it.condition(condition);
            said["reason"] == "WriteRefused"
                && said.text("/message").contains(&format!("{pool} says no"))
        };
        own.find(says).context("nothing has them")
    })
    .await
}

async fn await_no_machine(bed: &Testbed, pool: &str) -> Result<()> {
    wait::until(&format!("the machines of {pool} to go"), async || {
        ensure!(machines_of(bed, pool) == 0);
        Ok(())
    })
    .await
}

#[tokio::test]
async fn a_refused_launch_says_why_stops_its_pool_and_leaves_no_machine() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let policies = [
        against("create", "CREATE", "nodeclaims"),
        against("status", "UPDATE", "nodeclaims/status"),
        against("node", "UPDATE", "nodes"),
        // Nothing can be stored on this claim, nor can it be deleted. Its Node is refused as well.
        against("all", "*", "nodes"),
        policy(
            "all-claims",
            "UPDATE",
            "nodeclaims",
            &format!("{BY_WINDLASS} && {ITS_POOL} == 'all'"),
        ),
        policy(
            "all-deletes",
            "DELETE",
            "nodeclaims",
            &format!("{BY_WINDLASS} && {ITS_POOL} == 'all'"),
        ),
    ];
    enforce(&bed, policies, "canary").await?;
    let launch = bed.daemon().brisk().env("LAUNCH_BACKOFF", "10m");
    let daemon = launch.env("REGISTRATION_TIMEOUT", "10s").start().await?;
    let pools = ["create", "status", "node", "all"];
    bed.apply([class("default", json!({}))]).await?;
    bed.apply(pools.into_iter().flat_map(workload)).await?;

    await_words(&bed, "nodeclaims", "node", "Registered").await?;
    for pool in pools {
        let paused = bed
            .kube
            .await_condition("nodepools", pool, "LaunchesPossible", "False")
            .await?;
        let said = paused.condition("LaunchesPossible");
        ensure!(
            said["reason"] == "WriteRefused" && said.text("/message").contains("says no"),
            "{said}"
        );
    }
    let event = bed.kube.await_event("WriteRefused").await?;
    assert!(event.text("/message").contains("says no"));
    runbook("WindlassWritesRefused")
        .shows(&bed, &["says no"])
        .await?;
    for pool in pools {
        await_no_machine(&bed, pool).await?;
    }
    assert!(
        daemon
            .metrics()
            .await?
            .sum("windlass_writes_refused_total", &[])
            >= 4.0
    );
    let made = bed.azure.changes().into_iter();
    assert_eq!(
        made.filter(|it| it.step == windlass_sim::azure::Step::Created)
            .count(),
        3
    );

    for name in pools.into_iter().chain(["all-claims", "all-deletes"]) {
        bed.kube
            .delete("validatingadmissionpolicybindings", name)
            .await?;
    }
    bed.await_claims(0).await?;
    bed.audit().await
}

#[tokio::test]
async fn a_refused_removal_spares_working_pods_and_still_ends_the_bill() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let _daemon = bed.daemon().brisk().start().await?;
    let pools = ["taint", "frozen", "evict", "release", "finalizer"];
    bed.apply([class("default", json!({}))]).await?;
    bed.apply(pools.into_iter().flat_map(workload)).await?;
    for pool in pools {
        bed.await_running(pool, 1).await?;
    }
    bed.await_claims(pools.len()).await?;

    let (report, _) = crate::observability::json(&bed, &["doctor"]).await?;
    let admission = |report: &Value| {
        let mut checks = report.items("/checks").iter();
        checks
            .find(|check| check["name"] == "admission")
            .cloned()
            .unwrap_or_default()
    };
    let passed = admission(&report);
    ensure!(
        passed["result"] == "ok" && passed.text("/detail").contains("evicting a pod"),
        "{passed}"
    );
    ensure!(!bed.kube.list("pods").await?.iter().any(Object::is_deleting));
    bed.has_claims(pools.len()).await?;

    let retaints = "object.spec.?taints != oldObject.spec.?taints";
    let releases = "!has(object.metadata.finalizers) || size(object.metadata.finalizers) == 0";
    let policies = [
        policy(
            "taint",
            "UPDATE",
            "nodes",
            &format!("{BY_WINDLASS} && {ITS_POOL} == 'taint' && {retaints}"),
        ),
        against("frozen", "UPDATE", "nodes"),
        policy(
            "evict",
            "CREATE",
            "pods/eviction",
            "request.name.startsWith('evict-')",
        ),
        against("release", "DELETE", "nodes"),
        policy(
            "finalizer",
            "UPDATE",
            "nodeclaims",
            &format!("{ITS_POOL} == 'finalizer' && ({releases})"),
        ),
        policy("doctor", "UPDATE", "nodes", "request.dryRun"),
    ];
    enforce(&bed, policies, "canary").await?;
    let (report, healthy) = crate::observability::json(&bed, &["doctor"]).await?;
    let failed = admission(&report);
    let detail = failed.text("/detail");
    ensure!(
        !healthy
            && detail.contains("tainting a Node is refused")
            && detail.contains("doctor says no"),
        "{failed}"
    );

    for pool in pools {
        bed.kube.delete("nodepools", pool).await?;
    }
    // These can be drained, the first behind a cordon.
    for pool in ["taint", "release", "finalizer"] {
        await_no_machine(&bed, pool).await?;
    }
    await_words(&bed, "nodeclaims", "finalizer", "InstanceTerminating").await?;
    for pool in ["frozen", "evict"] {
        await_words(&bed, "nodeclaims", pool, "Drained").await?;
    }
    wait::throughout(
        Duration::from_secs(2),
        "the pods that cannot be moved",
        async || {
            ensure!(machines_of(&bed, "frozen") + machines_of(&bed, "evict") == 2);
            Ok(())
        },
    )
    .await?;
    for pool in ["frozen", "evict"] {
        bed.await_running(pool, 1).await?;
        bed.kube.scale("deployments", pool, 0).await?;
    }
    for pool in ["frozen", "evict"] {
        await_no_machine(&bed, pool).await?;
    }

    for name in pools {
        bed.kube
            .delete("validatingadmissionpolicybindings", name)
            .await?;
    }
    bed.await_claims(0).await?;
    bed.audit().await
}

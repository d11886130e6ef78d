//! New nodes are kept for the pods planned for them, and never for longer than that helps.

use anyhow::{Context, Result, ensure};
use http::Method;
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind};
use windlass_sim::manifests::{class, deployment, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, wait};

use crate::WINDLASS;
use crate::scheduling::is_open;

/// Two pods wait for a node each, and one of those nodes will never come.
async fn contest() -> Result<Testbed> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    bed.azure
        .add_fault(Fault::new(FaultKind::NeverRegisters).count(1));
    // Either pod fits either node, but not both.
    bed.apply([
        deployment("a", 1, "1", json!({})),
        deployment("b", 1, "1100m", json!({})),
    ])
    .await?;
    let refused = |pod: &Value| pod.text("/status/conditions/0/reason") == "Unschedulable";
    bed.kube.await_count("pods", 2, refused).await?;
    Ok(bed)
}

async fn start(bed: &Testbed, limit: &str) -> Result<Daemon> {
    let daemon = bed.daemon().brisk().env("RESERVATION_LIMIT", limit);
    let daemon = daemon.start().await?;
    bed.apply([class("default", json!({})), pool("small", json!({}))])
        .await?;
    Ok(daemon)
}

/// Gives up on the node that never came, and waits for every pod to run.
async fn finish(bed: &Testbed, pods: usize) -> Result<()> {
    let absent = |claim: &Value| claim.text("/status/nodeName").is_empty();
    let absent = bed.kube.await_count("nodeclaims", 1, absent).await?;
    bed.kube.delete("nodeclaims", absent[0].name()).await?;
    bed.kube
        .await_count("pods", pods, |pod: &Value| pod.is_ready())
        .await?;
    bed.audit().await
}

#[tokio::test]
async fn a_node_takes_only_its_own_pods_until_the_others_have_come_or_its_time_is_up() -> Result<()>
{
    let bed = contest().await?;
    let _daemon = start(&bed, "15s").await?;
    let node = bed
        .kube
        .await_count("nodes", 1, |node: &Value| !is_open(node))
        .await?
        .remove(0);
    let claim = node.text("/metadata/ownerReferences/0/name");
    let running = bed
        .kube
        .await_count("pods", 1, |pod: &Value| pod.is_ready())
        .await?;
    ensure!(
        running[0]["spec"]["tolerations"]
            .to_string()
            .contains(claim)
    );
    // A pod that comes later is let in as well, once it has been planned for the node.
    bed.apply([deployment("late", 1, "100m", json!({}))])
        .await?;
    let late = bed.await_running("late", 1).await?;
    ensure!(late[0]["spec"]["tolerations"].to_string().contains(claim));
    bed.kube.await_count("nodes", 1, is_open).await?;

    check_pod_policy(&bed, running[0].name()).await?;

    finish(&bed, 3).await
}

/// The chart's right to patch pods reaches no further than a reservation's toleration.
async fn check_pod_policy(bed: &Testbed, pod: &str) -> Result<()> {
    for (path, value) in [
        ("/spec/containers/0/image", json!("other")),
        ("/spec/activeDeadlineSeconds", json!(1)),
        ("/metadata/labels/app", json!("other")),
        ("/spec/tolerations/-", json!({"operator": "Exists"})),
    ] {
        let request =
            http::Request::patch(format!("/api/v1/namespaces/default/pods/{pod}?dryRun=All"))
                .header(
                    "Impersonate-User",
                    "system:serviceaccount:kube-system:under-test-windlass",
                )
                .header("Content-Type", "application/json-patch+json")
                .body(serde_json::to_vec(
                    &json!([{"op": "add", "path": path, "value": value}]),
                )?)?;
        let answer = bed.kube.client().request_text(request).await;
        let refusal = answer
            .err()
            .with_context(|| format!("{path} could be changed"))?;
        ensure!(refusal.to_string().contains("windlass may"), "{refusal}");
    }
    Ok(())
}

#[tokio::test]
async fn a_restart_ends_a_reservation() -> Result<()> {
    let bed = contest().await?;
    let mut daemon = start(&bed, "1h").await?;
    bed.kube
        .await_count("nodes", 1, |node: &Value| !is_open(node))
        .await?;
    bed.kube
        .await_count("pods", 1, |pod: &Value| pod.is_ready())
        .await?;
    daemon.restart().await?;
    bed.kube.await_count("nodes", 1, is_open).await?;
    finish(&bed, 2).await
}

#[tokio::test]
async fn no_node_is_kept_for_pods_that_cannot_be_patched() -> Result<()> {
    let bed = contest().await?;
    let object = |kind: &str, spec: Value| json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "frozen"}, "spec": spec});
    let updates = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["pods"]});
    let frozen =
        json!({"expression": "object.spec == oldObject.spec", "message": "pods are frozen"});
    bed.apply([
        object(
            "ValidatingAdmissionPolicy",
            json!({"matchConstraints": {"resourceRules": [updates]}, "validations": [frozen]}),
        ),
        object(
            "ValidatingAdmissionPolicyBinding",
            json!({"policyName": "frozen", "validationActions": ["Deny"]}),
        ),
    ])
    .await?;
    let pods = bed.kube.list("pods").await?;
    let path = format!(
        "/api/v1/namespaces/default/pods/{}?dryRun=All",
        pods[0].name()
    );
    let change = json!({"spec": {"activeDeadlineSeconds": 1}});
    wait::until("the policy to take effect", async || {
        let answer = bed
            .kube
            .send(
                Method::PATCH,
                &path,
                "application/merge-patch+json",
                &change,
            )
            .await;
        ensure!(answer.is_err_and(|error| error.to_string().contains("pods are frozen")));
        Ok(())
    })
    .await?;
    let _daemon = start(&bed, "1h").await?;
    bed.kube.await_event("FailedReservation").await?;
    bed.kube
        .await_count("pods", 1, |pod: &Value| pod.is_ready())
        .await?;
    finish(&bed, 2).await
}

#[tokio::test]
async fn with_a_limit_of_zero_no_pod_is_patched() -> Result<()> {
    let bed = contest().await?;
    let daemon = start(&bed, "0s").await?;
    bed.kube
        .await_count("pods", 1, |pod: &Value| pod.is_ready())
        .await?;
    ensure!(bed.kube.list("nodes").await?.iter().all(is_open));
    ensure!(
        !daemon
            .writes()
            .iter()
            .any(|write| write.path.contains("/pods/"))
    );
    finish(&bed, 2).await
}

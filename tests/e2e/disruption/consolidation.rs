//! What is consolidated, what stays, and the reasons given for both.

use super::*;
use crate::runbooks::runbook;

#[tokio::test]
async fn each_node_that_stays_says_why_and_one_that_went_has_a_record() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let daemon = start(&bed, &[]).await?;
    // Apps of 2 CPUs get a node each, of the larger size.
    let large = |name| {
        pool(
            name,
            json!({"template": {"spec": {"requirements": on_demand(&SIZES[1..])}}}),
        )
    };
    let on = |pool: &str, annotations| json!({"template": {"metadata": {"annotations": annotations}, "spec": {"nodeSelector": {"karpenter.sh/nodepool": pool}}}});
    bed.apply([
        class("default", json!({})),
        large("main"),
        large("frozen"),
        large("spare"),
        pdb("guarded", json!({"minAvailable": 1})),
    ])
    .await?;
    let apps = [
        ("guarded", "2", "main"),
        ("precious", "2", "main"),
        ("busy", "2", "main"),
        ("cold", "1", "frozen"),
        ("idle", "1", "spare"),
    ];
    let protected = |app| json!({"karpenter.sh/do-not-disrupt": (app == "precious").to_string()});
    bed.apply(apps.map(|(app, cpu, pool)| deployment(app, 1, cpu, on(pool, protected(app)))))
        .await?;
    bed.await_claims(5).await?;
    let idle = node_of(&bed, "idle").await?;

    // The dry run sees the same saving first, and touches nothing.
    daemon.kill();
    for (pool, budget) in [("main", "100%"), ("spare", "100%"), ("frozen", "0")] {
        let disruption = json!({"consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": budget}]});
        edit_pool(&bed, pool, json!({"template": {"spec": {"requirements": on_demand(&SIZES)}}, "disruption": disruption})).await?;
    }
    bed.apply([deployment("late", 1, "3", on("frozen", json!({})))])
        .await?;
    let rehearsal = bed
        .daemon()
        .brisk()
        .elected()
        .arg("--dry-run")
        .start()
        .await?;
    wait::until("the dry run's figures", async || {
        let metrics = rehearsal.metrics().await?;
        ensure!(
            metrics.sum(
                "windlass_dry_run_nodes",
                &[("action", "launch"), ("reason", "PendingPods")]
            ) == 1.0
        );
        ensure!((metrics.sum("windlass_dry_run_hourly_savings_dollars", &[]) - 0.112).abs() < 1e-6);
        Ok(())
    })
    .await?;
    assert!(rehearsal.log().contains("would remove") && rehearsal.log().contains(&idle));
    assert!(
        rehearsal
            .requests()
            .iter()
            .all(|call| call.method == http::Method::GET && !call.path.contains("leases"))
    );
    assert_eq!(created(&bed), 5);
    drop(rehearsal);
    bed.kube.delete("deployments", "late").await?;
    bed.kube.await_count("pods", 5, |_| true).await?;

    let daemon = quick(&bed).restful().start().await?;
    bed.kube.await_gone("nodes", &idle).await?;
    let successor = node_of(&bed, "idle").await?;
    for (app, words) in [
        ("guarded", "PodDisruptionBudget default/guarded"),
        ("precious", "pod default/precious-"),
        ("cold", r#"budget {nodes: "0"}"#),
        ("busy", "Standard_D4s_v5 at $0.2510"),
    ] {
        let node = node_of(&bed, app).await?;
        wait::until(words, async || {
            ensure!(explain(&bed, &node).await?.contains(words));
            Ok(())
        })
        .await?;
    }
    bed.await_claims(5).await?;
    runbook("WindlassChurn")
        .about("spare")
        .shows(&bed, &["Removed spare Underutilized 1", "default/idle"])
        .await?;
    let record = explain(&bed, &idle).await?;
    assert!(
        record.contains("default/idle-") && record.contains("0.2510") && record.contains("0.1390"),
        "{record}"
    );
    assert_eq!(
        bed.kube
            .get("nodes", &successor)
            .await?
            .label("node.kubernetes.io/instance-type"),
        SIZES[0]
    );
    assert_eq!(
        daemon
            .metrics()
            .await?
            .sum("windlass_disruption_hourly_savings_microdollars_total", &[]),
        112_000.0
    );
    let labels = [
        ("consolidation_policy", "when_empty_or_underutilized"),
        ("termination_mode", "graceful"),
    ];
    assert_eq!(
        daemon
            .metrics()
            .await?
            .sum("karpenter_nodeclaims_disrupted_total", &labels),
        1.0
    );
    bed.await_rest(&daemon, 2 * WHILE).await?;
    bed.audit().await
}

#[tokio::test]
async fn a_node_that_only_looks_empty_to_a_lagging_watch_stays() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let daemon = start(&bed, &[]).await?;
    let patient = json!({"disruption": {"consolidateAfter": "Never"}});
    let web = deployment("web", 1, "1", json!({}));
    bed.apply([class("default", json!({})), pool("main", patient), web])
        .await?;
    let node = node_of(&bed, "web").await?;
    bed.await_claims(1).await?;
    let sees = async |pods: f64| {
        wait::until("the daemon to see the pods", async || {
            let own = [("namespace", "default")];
            ensure!(daemon.metrics().await?.sum("karpenter_pods_state", &own) == pods);
            Ok(())
        })
        .await
    };
    sees(1.0).await?;
    bed.kube.scale("deployments", "web", 0).await?;
    sees(0.0).await?;

    daemon.set_lagging(Some("pods"));
    bed.apply([pod("unseen", "1", json!({"nodeName": node}))])
        .await?;
    edit_pool(
        &bed,
        "main",
        json!({"disruption": {"consolidateAfter": "0s"}}),
    )
    .await?;
    wait::until("the removal to be refused", async || {
        ensure!(daemon.log().contains("until the watch has caught up"));
        Ok(())
    })
    .await?;
    daemon.set_lagging(None);
    bed.kube.await_event("DisruptionUndone").await?;
    assert_eq!((node_of(&bed, "unseen").await?, created(&bed)), (node, 1));
    bed.audit().await
}

/// Stands in for kube-scheduler, with a rule that windlass cannot see: one pod to a node.
async fn schedule_one_pod_to_a_node(bed: &Testbed) -> Result<()> {
    let (pods, nodes) = (bed.kube.list("pods").await?, bed.kube.list("nodes").await?);
    let Some(pod) = pods
        .iter()
        .find(|pod| pod.text("/spec/nodeName").is_empty())
    else {
        return Ok(());
    };
    let taken = |node: &Value| {
        pods.iter()
            .any(|pod| pod.text("/spec/nodeName") == node.name())
    };
    if let Some(node) = nodes
        .iter()
        .find(|node| node.is_ready() && node.items("/spec/taints").is_empty() && !taken(node))
    {
        let binding = json!({"apiVersion": "v1", "kind": "Binding", "metadata": {"name": pod.name()}, "target": {"name": node.name()}});
        bed.kube
            .send(
                http::Method::POST,
                &format!("/api/v1/namespaces/default/pods/{}/binding", pod.name()),
                "application/json",
                &binding,
            )
            .await?;
    } else if pod.condition("PodScheduled").is_null() {
        // A pod that waits for a claim still on its way would count as bought for, and get no other.
        let claims = bed.kube.list("nodeclaims").await?;
        ensure!(claims.iter().all(Object::is_ready), "a claim is not Ready");
        let refused = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable"});
        bed.kube
            .patch_status("pods", pod.name(), json!({"conditions": [refused]}))
            .await?;
    }
    Ok(())
}

#[tokio::test]
async fn a_merge_that_the_scheduler_will_not_honour_is_not_repeated() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let _daemon = start(
        &bed,
        &[("BINDING_PATIENCE", "300ms"), ("REPLAN_INTERVAL", "1s")],
    )
    .await?;
    let picky = json!({"template": {"spec": {"schedulerName": "picky"}}});
    let merging = json!({"disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized"}});
    bed.apply([
        class("default", json!({})),
        pool("main", merging),
        deployment("web", 2, "500m", picky),
    ])
    .await?;
    // The scheduler takes the first pod by name. Were that made second, both would wait at once.
    bed.kube.await_count("pods", 2, |_| true).await?;
    wait::until("both nodes to be held", async || {
        schedule_one_pod_to_a_node(&bed).await?;
        ensure!(bed.has_claims(2).await?.iter().all(|claim| {
            claim
                .annotation("windlass.dev/hold")
                .contains("MoveDidNotDeliver")
        }));
        Ok(())
    })
    .await?;
    assert!(
        bed.kube
            .await_event("MoveDidNotDeliver")
            .await?
            .text("/message")
            .contains("default/web-")
    );
    assert_eq!(created(&bed), 3);
    bed.audit().await
}

#[tokio::test]
async fn three_nodes_merge_into_one_under_a_budget_of_one() -> Result<()> {
    const OUTGOING: &str = "windlass.dev/outgoing";
    let mut scenario = Scenario::brisk();
    // Long enough for `status` to see the merge between its waves.
    scenario.azure.timings.delete = Duration::from_secs(8);
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let _daemon = start(&bed, &[]).await?;
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        deployment("web", 3, "1", json!({})),
        pdb("web", json!({"maxUnavailable": 1})),
    ])
    .await?;
    bed.await_running("web", 3).await?;
    bed.await_claims(3).await?;

    let disruption =
        json!({"consolidationPolicy": "WhenEmptyOrUnderutilized", "budgets": [{"nodes": "1"}]});
    let template = json!({"spec": {"requirements": on_demand(&SIZES)}});
    edit_pool(
        &bed,
        "main",
        json!({"template": template, "disruption": disruption}),
    )
    .await?;
    wait::until("status to show the merge", async || {
        let status = tools::output(bed.windlass(&["status"])).await?;
        ensure!(status.contains("Merging in waves: "), "{status}");
        let nodes = serde_json::to_string(&bed.kube.list("nodes").await?)?;
        ensure!(nodes.contains(OUTGOING), "no Node is outgoing");
        Ok(())
    })
    .await?;
    let claims = bed.await_claims(1).await?;
    bed.await_running("web", 3).await?;
    assert_eq!(
        claims[0].label("node.kubernetes.io/instance-type"),
        SIZES[1]
    );
    assert_eq!(created(&bed), 4);
    let nodes = serde_json::to_string(&bed.kube.list("nodes").await?)?;
    assert!(!nodes.contains(OUTGOING), "{nodes}");
    bed.audit().await
}

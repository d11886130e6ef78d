//! The commands of whoever is on call: `pause`, `resume`, `retry`, `cost` and `status --watch`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind};
use windlass_sim::manifests::{buffer, class, deployment, pool};
use windlass_sim::{Object, Scenario, Testbed, tools, wait};

use crate::WINDLASS;

/// Several times as long as an empty node lasts.
const WHILE: Duration = Duration::from_secs(3);

async fn report(bed: &Testbed, args: &[&str]) -> Result<Value> {
    let text = tools::output(bed.windlass(&[args, &["-o", "json"]].concat())).await?;
    serde_json::from_str(&text).context(text)
}

/// Gives an order as someone who has nothing but the chart's role of this name.
async fn order(bed: &Testbed, role: &str, args: &[&str]) -> Result<Value> {
    let account = json!({"kind": "ServiceAccount", "name": role, "namespace": "default"});
    bed.apply([
        json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": role, "namespace": "default"}}),
        json!({
            "apiVersion": "rbac.authorization.k8s.io/v1", "kind": "ClusterRoleBinding", "metadata": {"name": role},
            "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": format!("under-test-windlass-{role}")},
            "subjects": [account],
        }),
    ])
    .await?;
    let (mut access, path) = (bed.control_plane.access().clone(), bed.dir.join(role));
    access.token = bed
        .kube
        .service_account_token(&format!("default/{role}"))
        .await?;
    access.write_kubeconfig(&path)?;
    let mut command = bed.windlass(&[args, &["--wait", "60s", "-o", "json"]].concat());
    command.env("KUBECONFIG", path);
    let report: Value = serde_json::from_str(&tools::output(command).await?)?;
    ensure!(report["confirmed"] == true, "{report}");
    Ok(report)
}

async fn keeps(bed: &Testbed, claims: usize) -> Result<()> {
    wait::throughout(WHILE, "the nodes", async || {
        bed.has_claims(claims).await.map(drop)
    })
    .await
}

#[tokio::test]
async fn a_pause_keeps_every_node_until_it_ends_and_a_retry_buys_at_once() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let mut daemon = bed.daemon().brisk().start().await?;
    let pools = || [pool("a", json!({})), pool("fixed", json!({"replicas": 1}))];
    bed.apply([class("default", json!({}))]).await?;
    bed.apply(pools()).await?;
    bed.await_claims(1).await?;

    for (role, args, refusal) in [
        ("retry", &["pause"][..], "forbidden"),
        ("pause", &["retry"], "forbidden"),
        ("pause", &["pause", "--pool", "typo"], "no NodePool typo"),
        ("pause", &["pause", "--for", "0s"], "expected a duration"),
    ] {
        let error = order(&bed, role, args).await.err().context("it passed")?;
        ensure!(format!("{error:#}").contains(refusal), "{error:#}");
    }
    order(
        &bed,
        "pause",
        &["pause", "--for", "2h", "--reason", "a sale"],
    )
    .await?;

    // Buying goes on, and what is sold out is tried again on request.
    bed.azure.add_fault(Fault::new(FaultKind::Stockout));
    bed.apply([deployment("web", 2, "1", json!({}))]).await?;
    wait::until("the pool to be sold out", async || {
        let status = report(&bed, &["status"]).await?;
        ensure!(!status.items("/unschedulable").is_empty(), "{status}");
        bed.has_claims(1).await?;
        Ok(())
    })
    .await?;
    bed.azure.clear_faults();
    let retried = order(&bed, "retry", &["retry"]).await?;
    ensure!(
        !retried.items("/forgotten/offerings").is_empty(),
        "{retried}"
    );
    let pods = bed.await_running("web", 2).await?;
    bed.await_claims(2).await?;

    // Neither a new leader nor the manifests, applied again, end it.
    daemon.kill();
    bed.apply(pools()).await?;
    bed.kube.scale("deployments", "web", 0).await?;
    bed.kube.scale("nodepools", "fixed", 0).await?;
    bed.kube
        .await_count("pods", 0, |pod| pod.label("app") == "web")
        .await?;
    daemon.restart().await?;
    wait::until("the pause to show", async || {
        let metrics = daemon.metrics().await?;
        ensure!(metrics.sum("windlass_nodes_held", &[("hold", "Paused")]) == 2.0);
        ensure!(metrics.sum("windlass_pool_paused", &[]) == 2.0);
        Ok(())
    })
    .await?;
    keeps(&bed, 2).await?;
    let shown = report(&bed, &["status"]).await?;
    ensure!(
        shown["pauses"][0]["by"] == "system:serviceaccount:default:pause",
        "{shown}"
    );
    let node = format!("node/{}", pods[0].text("/spec/nodeName"));
    let explained = report(&bed, &["explain", &node]).await?.to_string();
    ensure!(
        explained.contains("\"Paused\"") && explained.contains("a sale"),
        "{explained}"
    );

    // A damaged entry holds its pool alone, and says so.
    let damage = json!({"data": {"pool.a": "tomorrow"}});
    bed.kube
        .patch("configmaps", "kube-system/windlass-pause", damage)
        .await?;
    bed.kube.await_event("PauseUnreadable").await?;
    let resumed = order(&bed, "pause", &["resume"]).await?;
    ensure!(
        resumed.text("/pauses/0/fault").contains("pool.a"),
        "{resumed}"
    );
    ensure!(bed.await_claims(1).await?[0].label("karpenter.sh/nodepool") == "a");
    keeps(&bed, 1).await?;
    ensure!(
        daemon
            .metrics()
            .await?
            .sum("windlass_unreadable_pauses", &[])
            == 1.0
    );

    order(&bed, "pause", &["pause", "--pool", "a", "--for", "2s"]).await?;
    bed.await_claims(0).await?;
    ensure!(report(&bed, &["status"]).await?["pauses"] == json!([]));
    bed.audit().await
}

#[tokio::test]
async fn the_bill_is_split_and_a_node_bought_in_vain_is_counted() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let daemon = bed.daemon().brisk().start().await?;

    bed.apply([
        class("default", json!({})),
        pool("a", json!({})),
        deployment("web", 1, "1", json!({})),
        buffer("web", json!({"replicas": 1})),
    ])
    .await?;
    bed.await_running("web", 1).await?;
    bed.await_claims(2).await?;

    wait::until(
        "the command, the gauges and the auditor to agree",
        async || {
            let (cost, metrics) = (report(&bed, &["cost"]).await?, daemon.metrics().await?);
            let agree = |a: f64, b: f64| a > 0.0 && (a - b).abs() < 1e-6;
            let price = |row: &Value| row["pricePerHour"].as_f64().unwrap_or_default();
            let rows = cost.items("/rows");
            ensure!(rows.len() == 4 && rows[0]["name"] == "default", "{cost}");
            for row in rows {
                let gauge = metrics.sum(
                    "windlass_pool_hourly_cost_by_use_dollars",
                    &[("use", row.text("/use"))],
                );
                ensure!(agree(price(row), gauge), "{row} is not {gauge}");
            }
            ensure!(agree(
                price(&rows[0]),
                metrics.sum("windlass_namespace_hourly_cost_dollars", &[])
            ));
            // The audit holds this gauge to its own bill.
            let bill = metrics.sum("windlass_pool_hourly_cost_dollars", &[]);
            ensure!(
                agree(rows.iter().map(price).sum(), bill),
                "{cost} is not {bill}"
            );
            Ok(())
        },
    )
    .await?;
    bed.audit().await?;

    // Of the two nodes, only the buffer's never had a pod. Removing them is no consolidation.
    bed.kube.delete("capacitybuffers", "web").await?;
    bed.kube.scale("deployments", "web", 0).await?;
    bed.await_claims(0).await?;
    let metrics = wait::until("both removals to be counted", async || {
        let metrics = daemon.metrics().await?;
        ensure!(metrics.sum("windlass_slo_events_total", &[("slo", "node_deleted")]) == 2.0);
        ensure!(metrics.sum("windlass_disruption_moves_total", &[("outcome", "done")]) == 2.0);
        Ok(metrics)
    })
    .await?;
    ensure!(metrics.sum("windlass_unused_nodes_total", &[]) == 1.0);
    ensure!(metrics.sum("windlass_unused_nodes_cost_microdollars_total", &[]) > 0.0);
    ensure!(metrics.sum("windlass_disruption_hourly_savings_microdollars_total", &[]) == 0.0);
    wait::until("the journal to count it too", async || {
        let cost = report(&bed, &["cost"]).await?;
        let unused = &cost["unusedLastDay"];
        ensure!(
            unused["nodes"] == 1 && unused["cost"].as_f64() > Some(0.0),
            "{cost}"
        );
        Ok(())
    })
    .await?;
    bed.audit().await
}

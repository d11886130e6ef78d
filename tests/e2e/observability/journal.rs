//! The morning after: what the journal tells once the daemon has restarted and the Events are gone.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind};
use windlass_sim::harness::ApiFault;
use windlass_sim::manifests::{class, deployment, on_demand, pdb, pool};
use windlass_sim::{Object, Scenario, Testbed, wait};

use super::{json, run};
use crate::WINDLASS;

const ZONE: &str = "topology.kubernetes.io/zone";

/// A pool, and an app of the same name on it.
async fn demand(
    bed: &Testbed,
    name: &str,
    pods: usize,
    template: Value,
    mut pod: Value,
) -> Result<()> {
    pod["nodeSelector"] = json!({"karpenter.sh/nodepool": name});
    pod["tolerations"] =
        json!([{"key": "kubernetes.azure.com/scalesetpriority", "operator": "Exists"}]);
    bed.apply([pool(name, json!({"template": {"spec": template}}))])
        .await?;
    bed.kube
        .await_condition("nodepools", name, "Ready", "True")
        .await?;
    bed.apply([deployment(
        name,
        pods,
        "1",
        json!({"template": {"spec": pod}}),
    )])
    .await
}

async fn explain(bed: &Testbed, object: &str) -> Result<Value> {
    let (text, _) = run(bed, &["explain", object]).await?;
    let mut lines = text.lines().filter(|line| !line.starts_with("Machine"));
    ensure!(lines.all(|line| line.chars().count() <= 100), "{text}");
    Ok(json(bed, &["explain", object]).await?.0)
}

/// Empties the state ConfigMap of moves, and deletes the Events.
async fn forget_all_but_the_journal(bed: &Testbed) -> Result<()> {
    let no_moves = json!({"data": {"disruption.json": "{}"}});
    bed.kube
        .patch("configmaps", "kube-system/windlass-state", no_moves)
        .await?;
    windlass_sim::tools::output(bed.tool(
        "kubectl",
        &["delete", "--raw", "/api/v1/namespaces/default/events"],
    )?)
    .await?;
    Ok(())
}

#[tokio::test]
async fn nodes_that_have_gone_and_moves_of_an_earlier_release_are_explained_after_a_restart()
-> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let old = json!({"claim": "old-1", "node": "old-node", "pool": "old", "size": "Standard_D4s_v5", "hourly": 0.192});
    let report = json!({"method": "Drift", "why": "a new image", "decided": jiff::Timestamp::now(), "leaving": [old], "arriving": [], "pods": []});
    let state = json!({
        "apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "windlass-state", "namespace": "kube-system"},
        "data": {"disruption.json": json!({"reports": [report]}).to_string()},
    });
    bed.apply([state, class("default", json!({}))]).await?;
    let mut daemon = bed.daemon().brisk().start().await?;

    let spot = json!([
        {"key": "karpenter.sh/capacity-type", "operator": "In", "values": ["spot"]},
        {"key": "node.kubernetes.io/instance-type", "operator": "In", "values": ["Standard_D2as_v5"]},
    ]);
    let cases = [
        (
            "expired",
            json!({"expireAfter": "12s"}),
            "Expired",
            "windlass",
        ),
        ("empty", json!({}), "Empty", "windlass"),
        (
            "evicted",
            json!({"requirements": spot}),
            "SpotEviction",
            "azure",
        ),
        ("deleted", json!({}), "Deleted", "user"),
    ];
    // Until all four have gone, no write of the journal gets an answer.
    let outage = bed.add_api_fault(ApiFault::hang().body("windlass-journal"));
    let mut nodes = Vec::new();
    for (name, template, ..) in &cases {
        demand(&bed, name, 1, template.clone(), json!({})).await?;
        let pods = bed.await_running(name, 1).await?;
        nodes.push(pods[0].text("/spec/nodeName").to_owned());
    }
    let never = json!({"spec": {"template": {"spec": {"expireAfter": "Never"}}}});
    bed.kube.scale("deployments", "empty", 0).await?;
    bed.azure.evict(&nodes[2])?;
    bed.kube.delete("nodes", &nodes[3]).await?;
    for node in &nodes {
        bed.kube.await_gone("nodes", node).await?;
    }
    bed.kube.patch("nodepools", "expired", never).await?;
    outage.await_hit().await?;
    outage.remove();
    wait::until("the journal to have all four", async || {
        let (history, _) = json(&bed, &["history"]).await?;
        let entries = history.items("/entries");
        let has_ended = |node: &String| {
            entries.iter().any(|it| {
                it["node"] == *node && it["what"] == "Removed" && it["seconds"].is_number()
            })
        };
        ensure!(nodes.iter().all(has_ended), "{history:#}");
        Ok(())
    })
    .await?;

    daemon.kill();
    forget_all_but_the_journal(&bed).await?;
    daemon.restart().await?;
    for (node, (name, _, reason, remover)) in nodes.iter().zip(cases) {
        let said = explain(&bed, &format!("node/{node}")).await?;
        let phases = Vec::from_iter(said.items("/timeline").iter().map(|it| it.text("/what")));
        ensure!(
            said["reason"] == reason
                && said["removedBy"] == remover
                && said["traceId"].is_string()
                && said["details"]
                    .to_string()
                    .contains(&format!("1 pod of default/{name}"))
                && ["registration", "azure_delete"]
                    .iter()
                    .all(|it| phases.contains(it)),
            "{said:#}"
        );
    }
    let said = explain(&bed, "node/old-node").await?;
    ensure!(
        said["reason"] == "Drifted" && said["removal"] == report,
        "{said:#}"
    );
    bed.audit().await
}

#[tokio::test]
async fn a_sold_out_zone_is_every_spread_pods_cause_and_a_fallback_is_named() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let launch = bed.daemon().brisk().env("STOCK_OUT_PROBE_INTERVAL", "4s");
    let mut daemon = launch.start().await?;
    bed.apply([
        class("default", json!({})),
        pdb("web", json!({"maxUnavailable": 0})),
    ])
    .await?;
    bed.azure
        .add_fault(Fault::new(FaultKind::Stockout).zone("2"));
    bed.azure
        .add_fault(Fault::new(FaultKind::AllocationFailed).size("Standard_D2as_v5"));

    let spread = json!({"maxSkew": 1, "minDomains": 3, "topologyKey": ZONE, "whenUnsatisfiable": "DoNotSchedule", "labelSelector": {"matchLabels": {"app": "web"}}});
    demand(
        &bed,
        "web",
        9,
        json!({}),
        json!({"topologySpreadConstraints": [spread]}),
    )
    .await?;
    let mut requirements = on_demand(&["Standard_D2as_v5", "Standard_D16s_v5"]);
    let first_zone = json!({"key": ZONE, "operator": "In", "values": ["westus2-1"]});
    requirements
        .as_array_mut()
        .context("no list")?
        .push(first_zone);
    demand(
        &bed,
        "dear",
        1,
        json!({"requirements": requirements}),
        json!({}),
    )
    .await?;
    bed.await_running("dear", 1).await?;
    bed.await_running("web", 2).await?;

    let pending = wait::until("every pending pod to name the zone", async || {
        let (status, _) = json(&bed, &["status"]).await?;
        let waits = status.items("/unschedulable");
        ensure!(
            waits.len() == 1
                && waits[0]["reason"] == "ZonalAllocationFailure"
                && waits[0]["pods"] == 7,
            "{status:#}"
        );
        let reasons = Vec::from_iter(status.items("/pools").iter().map(|it| it.text("/reason")));
        ensure!(reasons == ["", "ZonalAllocationFailure"], "{status:#}");
        Ok(waits[0].text("/oldest").replace("default/", "pod/"))
    })
    .await?;
    let (text, _) = run(&bed, &["status"]).await?;
    let words = Vec::from_iter(text.split_whitespace()).join(" ");
    ensure!(
        words.contains("1 node of Standard_D16s_v5 in place of Standard_D2as_v5"),
        "{text}"
    );
    ensure!(
        text.lines().all(|line| line.chars().count() <= 100),
        "{text}"
    );

    daemon.restart().await?;
    bed.azure.clear_faults();
    bed.await_running("web", 9).await?;
    wait::until("the whole wait to be told", async || {
        let said = explain(&bed, &pending).await?;
        let lost = said
            .items("/wait")
            .iter()
            .any(|it| it["reason"] == "ZonalAllocationFailure");
        let (history, _) = json(
            &bed,
            &[
                "history",
                "--workload",
                "web",
                "--reason",
                "ZonalAllocationFailure",
            ],
        )
        .await?;
        let count = |what: &str| {
            history
                .items("/entries")
                .iter()
                .filter(|it| it["what"] == what)
                .count()
        };
        ensure!(lost && said["reason"].is_null(), "{said:#}");
        ensure!(
            count("LaunchFailed") >= 3 && count("PodWaited") >= 7,
            "{history:#}"
        );
        Ok(())
    })
    .await?;
    bed.audit().await
}

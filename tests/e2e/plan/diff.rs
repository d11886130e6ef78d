//! `windlass diff`: each previewed edit is applied, and the outcome compared.

use std::collections::BTreeSet;

use anyhow::ensure;
use windlass_sim::manifests::{on_demand, overlay};
use windlass_sim::wait;

use super::*;

const SIZE: &str = "node.kubernetes.io/instance-type";

async fn ask(bed: &Testbed, command: &[&str], objects: &[Value]) -> Result<Value> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, objects.iter().join("\n---\n"))?;
    let path = file.path().to_string_lossy();
    let args = [command, &["-o", "json", "-f", &path]].concat();
    Ok(serde_json::from_str(
        &tools::output(bed.windlass(&args)).await?,
    )?)
}

/// The name and size of each claim's node.
fn nodes(claims: &[Value]) -> BTreeSet<(String, String)> {
    let size = |claim: &Value| claim["metadata"]["labels"][SIZE].as_str().map(Into::into);
    let node = |it: &Value| {
        (
            it.text("/status/nodeName").into(),
            size(it).unwrap_or_default(),
        )
    };
    claims.iter().map(node).collect()
}

async fn versions(bed: &Testbed) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for kind in ["nodepools", "aksnodeclasses", "nodeoverlays", "deployments"] {
        let objects = bed.kube.list(kind).await?;
        all.extend(
            objects
                .iter()
                .map(|it| json!([it["metadata"]["generation"], it["spec"]])),
        );
    }
    Ok(all)
}

/// Previews the edit, applies it, and waits for the very nodes, moves and bill that were foretold.
async fn comes_true(bed: &Testbed, edit: &[Value], expected: [usize; 3]) -> Result<Value> {
    let (claims, pods) = (
        bed.kube.list("nodeclaims").await?,
        bed.kube.list("pods").await?,
    );
    let (before, stored) = (nodes(&claims), versions(bed).await?);
    let diff = ask(bed, &["diff"], edit).await?;
    assert_eq!(versions(bed).await?, stored);
    let [removed, added, moved] =
        ["removed", "added", "movedPods"].map(|it| diff.items(&format!("/caused/{it}")));
    assert_eq!(
        [removed.len(), added.len(), moved.len()],
        expected,
        "{diff:#}"
    );
    let removed: BTreeSet<_> = removed.iter().map(|it| it.text("/node")).collect();
    let added = added
        .iter()
        .map(|it| it.text("/size"))
        .sorted()
        .collect_vec();

    bed.apply(edit.to_vec()).await?;
    wait::until("the foretold nodes and bill", async || {
        let after = nodes(
            &bed.has_claims(before.len() - removed.len() + added.len())
                .await?,
        );
        let gone: BTreeSet<_> = before.difference(&after).map(|it| &*it.0).collect();
        let new = after
            .difference(&before)
            .map(|it| &*it.1)
            .sorted()
            .collect_vec();
        ensure!(
            (&gone, &new) == (&removed, &added),
            "{gone:?} went, {new:?} came"
        );
        let now = bed.kube.list("pods").await?;
        ensure!(
            now.iter()
                .all(|it| it.condition("Ready")["status"] == "True"),
            "pods wait"
        );
        let status = tools::output(bed.windlass(&["status", "-o", "json"])).await?;
        let status: Value = serde_json::from_str(&status)?;
        let [billed, foretold] =
            [&status, &diff["bill"]["with"]].map(|it| it["pricePerHour"].as_f64());
        ensure!(
            billed
                .zip(foretold)
                .is_some_and(|(a, b)| (a - b).abs() < 1e-6),
            "{billed:?}, {foretold:?}"
        );
        Ok(now)
    })
    .await
    .map(|now| {
        let left = pods
            .iter()
            .filter(|pod| now.iter().all(|it| it.key() != pod.key()));
        if diff.items("/workloads").is_empty() {
            let left = left.map(|it| format!("default/{}", it.text("/metadata/name")));
            assert_eq!(
                json!(left.sorted().collect_vec()),
                diff["caused"]["movedPods"]
            );
        }
    })?;
    let again = ask(bed, &["diff"], edit).await?;
    assert_eq!(
        (&again["hasEffect"], &again["bill"]["now"]),
        (&json!(false), &again["bill"]["without"]),
        "{again:#}"
    );
    Ok(diff)
}

#[tokio::test]
async fn each_previewed_edit_comes_true() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let _daemon = bed.daemon().brisk().start().await?;
    let main = |labels: Value| {
        let requirements = on_demand(&["Standard_D2s_v5", "Standard_E2s_v5"]);
        let template =
            json!({"metadata": {"labels": labels}, "spec": {"requirements": requirements}});
        pool(
            "main",
            json!({"template": template, "disruption": {"consolidationPolicy": "WhenEmptyOrUnderutilized"}}),
        )
    };
    let web = |cpu| deployment("web", 2, cpu, json!({}));
    bed.apply([
        class("default", json!({})),
        main(json!({"a": "b"})),
        web("100m"),
    ])
    .await?;
    bed.await_running("web", 2).await?;
    bed.await_claims(1).await?;

    let plan = ask(&bed, &["plan", "--live"], &[web("1")]).await?;
    assert_eq!(sizes(&plan), ["Standard_D2s_v5"], "{plan:#}");
    comes_true(&bed, &[web("1")], [0, 1, 0]).await?;
    let diff = comes_true(
        &bed,
        &[class("default", json!({"osDiskSizeGB": 256}))],
        [2, 2, 2],
    )
    .await?;
    assert_eq!(diff.text("/caused/removed/0/reason"), "NodeClassDrift");
    // The label is one that the file no longer has.
    comes_true(&bed, &[main(json!({}))], [2, 2, 2]).await?;
    let dear = overlay(
        "dear",
        json!({"requirements": on_demand(&["Standard_D2s_v5"]), "price": "1"}),
    );
    let diff = comes_true(&bed, &[dear], [2, 2, 2]).await?;
    assert_eq!(diff.text("/caused/added/0/size"), "Standard_E2s_v5");
    comes_true(&bed, &[pool("fixed", json!({"replicas": 1, "template": {"spec": {"taints": [{"key": "a", "effect": "NoSchedule"}]}}}))], [0, 1, 0]).await?;

    let refusal = ask(&bed, &["diff"], &[pool("main", json!({"replicas": 1}))]).await;
    let refusal = format!("{:#}", refusal.unwrap_err());
    assert!(refusal.contains("replicas cannot be added"), "{refusal}");
    bed.audit().await
}

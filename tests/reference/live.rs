//! Users' own manifests, and the crash sweep, on the CRDs that Karpenter publishes.

use std::path::Path;

use anyhow::{Context, Result};
use windlass_sim::drill::{self, crash};
use windlass_sim::{Object, Scenario, Testbed};

const WINDLASS: &str = env!("CARGO_BIN_EXE_windlass");

fn read(path: &str) -> Result<String> {
    let path = Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("../shared/karpenter")
        .join(path);
    std::fs::read_to_string(&path).with_context(|| format!("reading {}", path.display()))
}

async fn on_published_crds(scenario: Scenario) -> Result<Testbed> {
    let names = [
        "karpenter.sh_nodepools",
        "karpenter.sh_nodeclaims",
        "karpenter.azure.com_aksnodeclasses",
    ];
    let crds = names
        .iter()
        .map(|name| read(&format!("crds/{name}.yaml")))
        .collect::<Result<Vec<_>>>()?;
    Testbed::with_crds(WINDLASS, scenario, &crds.join("\n---\n")).await
}

async fn run_users_manifests(bed: Testbed) -> Result<()> {
    let _daemon = bed.daemon().without_lease(true).start().await?;
    for old in ["general-purpose", "multi-arch", "system-surge"] {
        let refusal = bed
            .kube
            .apply(&read(&format!("manifests/v1beta1/{old}.yaml"))?)
            .await
            .err();
        let refusal = format!("{:#}", refusal.context("an old pool was taken")?);
        assert!(
            refusal.contains(r#"no kind "NodePool" in version "karpenter.sh/v1beta1""#),
            "{refusal}"
        );
    }

    bed.kube
        .apply(&read("manifests/v1/general-purpose.yaml")?)
        .await?;
    bed.kube
        .apply(&read("manifests/workloads/inflate.yaml")?)
        .await?;
    bed.kube.scale("deployments", "inflate", 200).await?;
    bed.await_running("inflate", 200).await?;
    let claims = bed.kube.list("nodeclaims").await?;
    let planned = claims
        .iter()
        .flat_map(|claim| claim.annotation("windlass.dev/planned-pods").split(','));
    // A pod may be planned twice, but only if one that was not planned yet took its place.
    let places = planned.count();
    assert!(places <= 200, "{places} places were bought for 200 pods");
    drill::scale_up_and_down(&bed, "inflate", 200).await?;
    bed.kube.delete("nodepools", "general-purpose").await?;

    bed.kube.apply(&read("manifests/v1/perftest.yaml")?).await?;
    bed.kube
        .await_count("nodepools", 2, Object::is_ready)
        .await?;
    assert_eq!(
        drill::scale_up_and_down(&bed, "inflate", 60).await?,
        60,
        "its size holds one pod"
    );
    Ok(())
}

#[tokio::test]
async fn users_manifests_run_unchanged_on_our_crds() -> Result<()> {
    run_users_manifests(Testbed::start(WINDLASS).await?).await
}

#[tokio::test]
async fn users_manifests_run_unchanged_on_the_published_crds() -> Result<()> {
    run_users_manifests(on_published_crds(Scenario::default()).await?).await
}

/// Shares the writes out among this many clusters.
async fn sweep(operation: crash::Operation, parts: usize) -> Result<()> {
    let sweeps = (1..=parts).map(async |part| {
        let bed = on_published_crds(Scenario::brisk()).await?;
        crash::sweep_part(&bed, operation, part, parts).await
    });
    let kills = futures::future::try_join_all(sweeps).await?;
    let kills: Vec<_> = kills.into_iter().flatten().collect();
    kills.iter().for_each(|kill| println!("{kill:?}"));
    for write in crash::LANDMARKS {
        assert!(
            kills.iter().any(|kill| kill.write.contains(write)),
            "no kill followed {write}"
        );
    }
    Ok(())
}

#[tokio::test]
async fn a_kill_after_any_write_of_a_create_or_a_delete_breaks_no_promise() -> Result<()> {
    sweep(crash::Operation::Create, 1).await
}

#[tokio::test]
async fn a_kill_after_any_write_of_a_failed_create_breaks_no_promise() -> Result<()> {
    sweep(crash::Operation::FailedCreate, 1).await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_kill_after_any_write_of_a_replacement_breaks_no_promise() -> Result<()> {
    sweep(crash::Operation::Replace, 5).await
}

#[tokio::test]
async fn karpenters_cluster_is_taken_over_on_its_own_crds() -> Result<()> {
    drill::takeover::run(&on_published_crds(Scenario::brisk()).await?).await
}

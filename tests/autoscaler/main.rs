//! An unmodified cluster-autoscaler, which `make test-autoscaler` names, against windlass.

#[path = "../e2e/pools/rig.rs"]
mod rig;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use windlass_sim::azure::{Fault, FaultKind, Operation, Step};
use windlass_sim::manifests::deployment;
use windlass_sim::process::{Port, Process};
use windlass_sim::{Scenario, Testbed, wait};

use self::rig::{D2, D4, Endpoint, mixed, vms};

const WINDLASS: &str = env!("CARGO_BIN_EXE_windlass");

const FLAGS: &str = "--cloud-provider=externalgrpc --leader-elect=false --expander=price --scan-interval=1s --v=2 \
    --scale-down-unneeded-time=3s --scale-down-delay-after-add=1s --scale-down-delay-after-failure=1s \
    --unremovable-node-recheck-timeout=1s --node-delete-delay-after-taint=0s --node-deletion-delay-timeout=0s \
    --kube-client-qps=100 --kube-client-burst=200";

async fn await_machines(bed: &Testbed, expected: [usize; 2]) -> Result<()> {
    wait::until(&format!("{expected:?} machines"), async || {
        let found = ["mix", "set"].map(|pool| vms(bed, pool).len());
        ensure!(found == expected, "there are {found:?}");
        Ok(())
    })
    .await
}

#[tokio::test]
async fn cluster_autoscaler_scales_through_windlass() -> Result<()> {
    let binary =
        std::env::var("CLUSTER_AUTOSCALER").context("CLUSTER_AUTOSCALER must name the binary")?;
    let mut scenario = Scenario::brisk();
    // As in a real cluster, there is a node that belongs to no group.
    scenario.azure.cluster.system_pool_joins = true;
    let bed = Testbed::with_crds(WINDLASS, scenario, "").await?;
    bed.azure.seed_pool("mix", mixed(&[(D2, 0), (D4, 0)]))?;
    bed.azure.seed_pool(
        "set",
        json!({"mode": "User", "vmSize": "Standard_E2s_v5", "count": 0}),
    )?;
    let endpoint = Endpoint::new()?;
    let launch = endpoint.served_by(
        &bed,
        &format!("agentPools.enabled=false,autoscaler.nodes={{0:9:mix/{D2},0:9:set}}"),
    );
    let mut daemon = launch.start().await?;

    let config = json!({
        "address": endpoint.port.address(),
        "cert": endpoint.file("client.crt"),
        "key": endpoint.file("client.key"),
        "cacert": endpoint.file("ca.crt"),
    });
    std::fs::write(endpoint.file("config.json"), config.to_string())?;
    let kubeconfig = bed
        .env()
        .into_iter()
        .find(|(name, _)| name == "KUBECONFIG")
        .context("no kubeconfig")?
        .1;
    let (mut command, metrics) = (std::process::Command::new(binary), Port::reserve()?);
    command
        .env_clear()
        .current_dir(endpoint.dir.path())
        .args(FLAGS.split_whitespace());
    command.args([
        "--cloud-config=config.json",
        &format!("--kubeconfig={kubeconfig}"),
        &format!("--address={}", metrics.address()),
    ]);
    let mut autoscaler = Process::spawn(&mut command, bed.dir.join("cluster-autoscaler.log"))?;

    // Up from zero, on the cheaper size, with windlass killed as Azure takes the PUT.
    let user_nodes =
        json!({"template": {"spec": {"nodeSelector": {"kubernetes.azure.com/mode": "user"}}}});
    bed.azure.add_fault(
        Fault::new(FaultKind::HangAfterWrite)
            .operation(Operation::PutPool)
            .count(1),
    );
    bed.apply([deployment("web", 3, "1500m", user_nodes)])
        .await?;
    wait::until("the PUT", async || {
        autoscaler.ensure_running()?;
        (!vms(&bed, "mix").is_empty())
            .then_some(())
            .context("no machine yet")
    })
    .await?;
    daemon.restart().await?;
    bed.await_running("web", 3).await?;
    await_machines(&bed, [3, 0]).await?;

    // The cheaper size runs out: its failed machines are deleted and the other group grows.
    bed.azure
        .add_fault(Fault::new(FaultKind::Stockout).size(D2));
    bed.kube.scale("deployments", "web", 5).await?;
    bed.await_running("web", 5).await?;
    await_machines(&bed, [3, 2]).await?;
    bed.kube.await_event("ScaleUpFailed").await?;

    bed.kube.scale("deployments", "web", 0).await?;
    await_machines(&bed, [0, 0]).await?;
    let booted = bed
        .azure
        .changes()
        .into_iter()
        .filter(|change| change.step == Step::Booted && change.pool != "nodepool1");
    ensure!(booted.count() == 5, "a machine was bought for nothing");

    // With Azure refusing everything its loops go on, and the times of their calls are shown.
    bed.azure.add_fault(Fault::new(FaultKind::Throttle));
    let answered = async |result| {
        anyhow::Ok(daemon.metrics().await?.sum(
            "windlass_autoscaler_calls_total",
            &[("method", "Refresh"), ("result", result)],
        ))
    };
    let before = (answered("ok").await?, answered("unavailable").await?);
    wait::until("twenty more loops", async || {
        (answered("ok").await? >= before.0 + 20.0)
            .then_some(())
            .context("not yet")
    })
    .await?;
    ensure!(answered("unavailable").await? == before.1);
    let metrics = daemon.metrics().await?;
    for edge in ["0.005", "0.05", "+Inf"] {
        println!(
            "calls answered within {edge} s: {}",
            metrics.sum(
                "windlass_autoscaler_call_duration_seconds_bucket",
                &[("le", edge)]
            )
        );
    }
    autoscaler.ensure_running()?;
    bed.audit().await
}

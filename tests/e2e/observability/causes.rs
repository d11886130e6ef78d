//! The true cause comes first: every fault of the simulator, two at a time in different pools.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind, Operation};
use windlass_sim::manifests::{class, deployment, pool};
use windlass_sim::{Daemon, Object, Scenario, Testbed, wait};

use super::{json, run};
use crate::WINDLASS;

const REQUEST_TIMEOUT: &str = "5s";

/// The two pools of a round. Their sizes are of different families, and the first alone is regular.
const SIDES: [(&str, &str); 2] = [
    ("Standard_D2s_v5", "on-demand"),
    ("Standard_D2as_v5", "spot"),
];

/// The reasons for a pool's pod, one of its claims, and the pool. Empty where nothing is amiss.
fn expected(kind: FaultKind) -> [&'static str; 3] {
    use FaultKind::*;
    let all = |reason| [reason; 3];
    match kind {
        Stockout => all("ZonalAllocationFailure"),
        Quota => all("SubscriptionQuotaReached"),
        RegionalQuota => all("RegionalQuotaReached"),
        SkuNotAvailable | SizeNotSupported => all("SKUNotAvailable"),
        AllocationFailed => all("AllocationFailure"),
        Overconstrained => all("OverconstrainedZonalAllocationFailure"),
        CreateFailed => all("CreateInstanceFailed"),
        SubnetFull => all("SubnetFull"),
        ZoneNotSupported => all("ZoneNotSupported"),
        NeverRegisters | NeverFinishes => all("RegistrationTimeout"),
        NeverReady | StartupTaintStays => all("InitializationTimeout"),
        ComputeThrottled | Throttle | ArmThrottle => all("Throttled"),
        EntryError | ServerError | GatewayError | LoseRequest | Hang => all("AzureUnavailable"),
        Slow | Conflict => all("AwaitingAzure"),
        Denied => all("PermissionDenied"),
        BadCredential => all("CredentialRejected"),
        TurnsNotReady => ["", "NodeNotReady", "NodeNotReady"],
        DeleteFails => ["", "AzureUnavailable", "AzureUnavailable"],
        PricesUnreachable => ["", "", "AzureUnavailable"],
        // The pod gets its node all the same.
        SpotAdvisory | LowMemory | ErrorAfterWrite | LoseReply | HangAfterWrite | ExpiredToken => {
            all("")
        }
    }
}

fn restart(daemon: &mut Daemon, request_timeout: &str) -> Result<()> {
    daemon.kill();
    daemon.set_env("AZURE_REQUEST_TIMEOUT", request_timeout);
    daemon.respawn()
}

fn deal(bed: &Testbed, daemon: &mut Daemon, kind: FaultKind, size: &str) -> Result<()> {
    use FaultKind::*;
    let (fault, second) = (Fault::new(kind), Duration::from_secs(1));
    bed.azure.add_fault(match kind {
        SpotAdvisory => fault.size(size).count(1).delay(second),
        TurnsNotReady => fault.size(size).delay(3 * second),
        _ if !is_of_requests(kind) => fault.size(size),
        Throttle | ArmThrottle => fault.operation(Operation::PutMachine).delay(second),
        Slow => fault.operation(Operation::PutMachine).delay(25 * second),
        ExpiredToken => fault.count(1),
        BadCredential | PricesUnreachable => fault,
        _ => fault.operation(Operation::PutMachine),
    });
    match kind {
        BadCredential => bed.azure.add_fault(Fault::new(ExpiredToken).count(1)),
        // Prices are read at a start, and then only every few hours.
        PricesUnreachable => restart(daemon, REQUEST_TIMEOUT)?,
        // The create must outlast the checks, and still be answered.
        Slow => restart(daemon, "40s")?,
        _ => {}
    }
    Ok(())
}

/// A fault of requests strikes whichever pool launches next, so it is dealt second.
fn is_of_requests(kind: FaultKind) -> bool {
    kind as usize >= FaultKind::Throttle as usize
}

async fn demand(bed: &Testbed, name: &str, (size, capacity): (&str, &str)) -> Result<()> {
    let only = |key: &str, value: &str| json!({"key": key, "operator": "In", "values": [value]});
    let requirements = [
        only("node.kubernetes.io/instance-type", size),
        only("karpenter.sh/capacity-type", capacity),
        only("topology.kubernetes.io/zone", "westus2-1"),
    ];
    let on_pool = json!({"nodeSelector": {"karpenter.sh/nodepool": name}, "tolerations": [{"key": "kubernetes.azure.com/scalesetpriority", "operator": "Exists"}]});
    bed.apply([pool(
        name,
        json!({"template": {"spec": {"requirements": requirements}}}),
    )])
    .await?;
    bed.kube
        .await_condition("nodepools", name, "Ready", "True")
        .await?;
    bed.apply([deployment(
        name,
        1,
        "1",
        json!({"template": {"spec": on_pool}}),
    )])
    .await
}

async fn explain(bed: &Testbed, object: &str) -> Result<Value> {
    Ok(json(bed, &["explain", object]).await?.0)
}

async fn check(bed: &Testbed, name: &str, kind: FaultKind) -> Result<()> {
    let [of_pod, of_claim, of_pool] = expected(kind);
    let said = explain(bed, &format!("nodepool/{name}")).await?;
    ensure!(said.text("/reason") == of_pool, "{kind}: {said:#}");
    for pod in bed.kube.select("pods", &format!("app={name}")).await? {
        let said = explain(bed, &format!("pod/{}", pod.name())).await?;
        let has_node = !pod.text("/spec/nodeName").is_empty();
        ensure!(
            said.text("/reason") == of_pod && has_node == of_pod.is_empty(),
            "{kind}: {said:#}"
        );
    }
    let (history, _) = json(bed, &["history", "--pool", name]).await?;
    let mut claims = history
        .items("/entries")
        .iter()
        .map(|it| it.text("/nodeClaim"));
    let first = claims
        .find(|it| !it.is_empty())
        .with_context(|| format!("{kind}: no claim"))?;
    let said = explain(bed, &format!("nodeclaim/{first}")).await?;
    let is_right = match of_claim {
        "" => said.text("/summary").starts_with("is up") && said["runbook"].is_null(),
        reason => said["reason"] == reason,
    };
    // These two have no reason of their own.
    let words = match kind {
        FaultKind::Conflict => "OperationNotAllowed",
        FaultKind::SpotAdvisory => "SpotAdvisory",
        _ => "",
    };
    ensure!(
        is_right && said.to_string().contains(words),
        "{kind}: {said:#}"
    );
    Ok(())
}

#[tokio::test]
async fn every_fault_is_named_for_its_own_pod_claim_and_pool() -> Result<()> {
    let bed = Testbed::long(WINDLASS, Scenario::brisk()).await?;
    let launch = bed.daemon().brisk().envs([
        ("LAUNCH_BACKOFF", "10m"),
        ("REGISTRATION_TIMEOUT", "12s"),
        ("INITIALIZATION_TIMEOUT", "12s"),
        ("AZURE_REQUEST_TIMEOUT", REQUEST_TIMEOUT),
    ]);
    let mut daemon = launch.start().await?;
    bed.apply([class("default", json!({}))]).await?;

    use FaultKind::*;
    let all = FaultKind::all().into_iter();
    let (mut second, mut first): (Vec<_>, Vec<_>) = all.partition(|kind| is_of_requests(*kind));
    // These need a Spot machine, or go on sending requests of their own.
    let later = [SpotAdvisory, EntryError, ComputeThrottled];
    first.retain(|kind| !later.contains(kind));
    second.splice(..0, later);
    first.push(Stockout);
    ensure!(first.len() == second.len());

    for (round, pair) in first.into_iter().zip(second).enumerate() {
        let sides = [(format!("a{round}"), pair.0), (format!("b{round}"), pair.1)];
        for (dealt, (name, kind)) in sides.iter().enumerate() {
            deal(&bed, &mut daemon, *kind, SIDES[dealt].0)?;
            demand(&bed, name, SIDES[dealt]).await?;
            if *kind == DeleteFails {
                bed.await_running(name, 1).await?;
                bed.kube.scale("deployments", name, 0).await?;
            }
            wait::until(&format!("the true causes of {pair:?}"), async || {
                for (name, kind) in sides[..=dealt].iter().rev() {
                    check(&bed, name, *kind).await?;
                }
                Ok(())
            })
            .await?;
        }
        bed.azure.clear_faults();
        for (name, _) in &sides {
            bed.kube.delete("deployments", name).await?;
            bed.kube.delete("nodepools", name).await?;
        }
        bed.kube.await_count("nodeclaims", 0, |_| true).await?;
        ensure!(run(&bed, &["retry"]).await?.1);
        if pair.1 == Slow {
            restart(&mut daemon, REQUEST_TIMEOUT)?;
        }
    }
    bed.audit().await
}

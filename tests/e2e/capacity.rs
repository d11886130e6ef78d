//! When Azure has nothing to sell, or the subscription no quota.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use windlass_sim::azure::{Fault, FaultKind, Operation, Priority, Step};
use windlass_sim::manifests::{class, deployment, on_demand, pod, pool};
use windlass_sim::{Object, Scenario, Testbed, wait};

use crate::WINDLASS;
use crate::runbooks::runbook;

fn pool_of(name: &str, weight: u8, requirements: Value) -> Value {
    pool(
        name,
        json!({"weight": weight, "template": {"spec": {"requirements": requirements}}}),
    )
}

async fn await_event_saying(bed: &Testbed, kind: &str, words: &str) -> Result<()> {
    wait::until(
        &format!("an event on a {kind} that says {words}"),
        async || {
            let says = |event: &Value| {
                event.text("/involvedObject/kind") == kind && event.text("/message").contains(words)
            };
            ensure!(bed.kube.list("events").await?.iter().any(says));
            Ok(())
        },
    )
    .await
}

#[tokio::test]
async fn sold_out_spot_is_tried_once_a_placement_and_then_on_demand_runs_the_pod() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let _daemon = bed
        .daemon()
        .brisk()
        .env("MACHINE_WATCH_INTERVAL", "1s")
        .start()
        .await?;
    bed.apply([class("default", json!({}))]).await?;
    let spot = |kind| Fault::new(kind).priority(Priority::Spot);
    // Each is of another family, since a failure speaks for a family's larger sizes too. There
    // are four placements: three zones and the region. A quota error closes all Spot for an hour, so it comes last.
    let cases = [
        (
            "Standard_NC4as_T4_v3",
            spot(FaultKind::Overconstrained).at_put(),
            "Overconstrained",
            4,
        ),
        (
            "Standard_NC6s_v3",
            spot(FaultKind::Overconstrained),
            "Overconstrained",
            4,
        ),
        (
            "Standard_NC24ads_A100_v4",
            spot(FaultKind::Quota),
            "LowPriorityCores",
            1,
        ),
    ];
    for (index, (size, fault, code, most)) in cases.into_iter().enumerate() {
        let (name, mark) = (format!("gpu{index}"), bed.azure.requests().len());
        bed.azure.clear_faults();
        bed.azure.add_fault(fault);
        let mut requirements = on_demand(&[size]);
        requirements[0]["values"] = json!(["spot", "on-demand"]);
        let container = json!({"name": "main", "image": "pause", "resources": {"limits": {"nvidia.com/gpu": 1}}});
        let wants =
            json!({"nodeSelector": {"karpenter.sh/nodepool": name}, "containers": [container]});
        bed.apply([pool_of(&name, 1, requirements), pod(&name, "1", wants)])
            .await?;

        bed.await_running(&name, 1).await?;
        bed.await_claims(index + 1).await?;
        assert!(bed.azure.machines().iter().all(|machine| !machine.spot));
        let requests = bed.azure.requests().split_off(mark);
        let puts = requests
            .iter()
            .filter(|call| call.operation == Operation::PutMachine && call.status != 404);
        let attempts = puts.count() - 1;
        assert!(
            (1..=most).contains(&attempts),
            "{size}: {attempts} Spot attempts"
        );
        await_event_saying(&bed, "NodeClaim", code).await?;
    }
    bed.audit().await
}

#[tokio::test]
async fn quota_is_read_ahead_and_scaling_resumes_when_it_is_raised() -> Result<()> {
    let mut scenario = Scenario::brisk();
    scenario
        .azure
        .quota
        .insert("standardDASv5Family".into(), 16);
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let daemon = bed
        .daemon()
        .brisk()
        .env("QUOTA_RETRY_INTERVAL", "1s")
        .start()
        .await?;
    let refusals = || {
        bed.azure
            .changes()
            .iter()
            .filter(|change| matches!(change.step, Step::Failed(_)))
            .count()
    };
    bed.apply([
        class("default", json!({})),
        pool_of("preferred", 100, on_demand(&["Standard_D8as_v5"])),
        pool_of("other", 10, on_demand(&["Standard_E16s_v5"])),
    ])
    .await?;
    for name in ["preferred", "other"] {
        bed.kube
            .await_condition("nodepools", name, "Ready", "True")
            .await?;
    }

    // 406 vCPUs: one pod to each preferred node, two to each other one.
    bed.apply([deployment("web", 58, "7", json!({}))]).await?;
    bed.await_running("web", 58).await?;
    let preferred = bed
        .azure
        .machines()
        .into_iter()
        .filter(|machine| machine.size == "Standard_D8as_v5");
    assert_eq!((preferred.count(), refusals()), (2, 0));
    runbook("WindlassQuotaNearlySpent")
        .shows(&bed, &["WARN quota", "standardDASv5Family"])
        .await?;

    // The region runs out behind the daemon's back.
    bed.azure.set_quota_left("cores", 0);
    bed.apply([deployment("more", 2, "15", json!({}))]).await?;
    await_event_saying(&bed, "Pod", "RegionalQuotaReached").await?;
    wait::until("the headroom to show", async || {
        let metrics = daemon.metrics().await?;
        let cores = metrics.series("windlass_quota_headroom_cores", &[("quota", "cores")]);
        ensure!(cores.first().context("no series")?.value <= 0.0);
        Ok(())
    })
    .await?;
    wait::throughout(Duration::from_secs(3), "backing off", async || {
        ensure!(refusals() <= 2);
        Ok(())
    })
    .await?;

    bed.azure.set_quota_left("cores", 1000);
    bed.await_running("more", 2).await?;
    bed.audit().await
}

#[tokio::test]
async fn what_is_sold_out_is_shown_and_not_tried_again_after_a_restart() -> Result<()> {
    let bed = Testbed::with(WINDLASS, Scenario::brisk()).await?;
    let mut daemon = bed.daemon().brisk().start().await?;
    bed.azure
        .add_fault(Fault::new(FaultKind::Stockout).size("Standard_D2s_v5"));
    bed.apply([
        class("default", json!({})),
        pool("main", json!({})),
        deployment("web", 2, "1", json!({})),
    ])
    .await?;

    await_event_saying(&bed, "Pod", "AllocationFail").await?;
    bed.await_claims(0).await?;
    let tried = bed
        .azure
        .changes()
        .iter()
        .filter(|change| change.step == Step::Created)
        .count();
    assert!(
        tried <= 2 * 4,
        "{tried} machines for two pods in four placements"
    );
    let shown = bed
        .kube
        .await_condition("nodepools", "main", "OfferingsAvailable", "False")
        .await?;
    let message = shown
        .condition("OfferingsAvailable")
        .text("/message")
        .to_owned();
    assert!(
        ["dsv5family", "AllocationFail", "until"]
            .iter()
            .all(|words| message.contains(words)),
        "{message}"
    );

    daemon.restart().await?;
    wait::until("the marks to be back", async || {
        let marks = daemon
            .metrics()
            .await?
            .sum("windlass_unavailable_offerings", &[]);
        ensure!(marks >= 3.0, "{marks} marks");
        Ok(())
    })
    .await?;
    bed.apply([pool_of("spare", 1, on_demand(&["Standard_E2s_v5"]))])
        .await?;
    bed.await_running("web", 2).await?;
    let made = bed
        .azure
        .changes()
        .into_iter()
        .filter(|change| change.step == Step::Created);
    assert!(
        made.skip(tried)
            .all(|change| change.size == "Standard_E2s_v5")
    );
    bed.audit().await
}

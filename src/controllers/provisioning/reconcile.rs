//! One provisioning pass: observe, decide, carry out, report. It chooses nothing and waits for no write.

use std::sync::Arc;
use std::time::{Duration, Instant};

use itertools::{Itertools, izip};
use jiff::Timestamp;
use kube::ResourceExt;

use super::decide::learn::learn;
use super::decide::{Decision, Observed, decide};
use super::{observe, outcomes};
use crate::api::Reason;
use crate::cluster::events::{FAILED_SCHEDULING, Subject};
use crate::controllers::{Context, journal, nodeclaim};
use crate::model::Snapshot;
use crate::scheduling::{Market, Unschedulable};
use crate::telemetry;

pub(super) const NAME: &str = "provisioner";
/// How long a pod's `FailedScheduling` event is not repeated.
const REPEAT_UNSCHEDULABLE: Duration = Duration::from_secs(300);

pub(super) async fn reconcile(ctx: &Context) -> anyhow::Result<()> {
    let _turn = telemetry::health::turn(NAME);
    let (now, snapshot) = (Timestamp::now(), observe::snapshot(ctx));
    outcomes::review(ctx, &snapshot, now);
    let market = ctx
        .open_market()
        .map(|market| corrected(ctx, &snapshot, market));
    let seen = Arc::new(Observed {
        market: market.ok_or_else(|| ctx.why_no_market()),
        options: observe::options(ctx, now),
        late_pods: ctx.shared.demand.late_pods(),
        unbound_pod_retry: ctx.settings.failures.unbound_pod_retry,
        snapshot,
    });
    let (inputs, started) = (seen.clone(), Instant::now());
    let decision = tokio::task::spawn_blocking(move || decide(&inputs, now)).await?;
    if decision.ran_scheduler {
        telemetry::controller::planned(started.elapsed());
    }
    carry_out(ctx, decision, &seen.snapshot, now);
    Ok(())
}

/// Corrects the market by the Nodes that have joined, so that this very pass plans with real figures.
fn corrected(ctx: &Context, snapshot: &Snapshot, mut market: Market) -> Market {
    let lifetime = ctx.settings.classes.learned_lifetime;
    if let Some(correction) = learn(snapshot, &market, lifetime, Timestamp::now()) {
        ctx.stored
            .set(|state| &mut state.learned, &correction.learned);
        market.learned = correction.learned;
        for shortfall in correction.shortfalls {
            ctx.events.warning(
                Subject::of(&*shortfall.claim),
                "LessRoomThanExpected",
                shortfall.message,
            );
        }
    }
    market
}

fn carry_out(ctx: &Context, decision: Decision, snapshot: &Snapshot, now: Timestamp) {
    let (plan, demand) = (&decision.plan, &ctx.shared.demand);
    if let Some(claims) = decision.unneeded_claims {
        demand.set_unneeded(claims);
    }
    ctx.stored
        .set(|state| &mut state.unbound, &decision.unbound);
    if let Some(buffers) = &decision.buffers {
        ctx.stored.set(|state| &mut state.buffers, buffers);
    }
    report_unschedulable(ctx, &decision.unschedulable, now);

    // Pods are nominated before their claims are submitted, so that a claim that fails at once
    // already has its pods.
    let names = plan
        .launches
        .iter()
        .map(|launch| nodeclaim::new_name(ctx, &launch.pool))
        .collect_vec();
    for (pod, target) in demand.nominate(plan, &names, ctx.settings.batch_max_duration, now) {
        ctx.events.nominated(&pod, &target);
    }
    journal::observe::planned(ctx, plan, &names, &decision.unschedulable);
    demand.forget_late_unless_pending(&snapshot.pods);
    if !plan.launches.is_empty() {
        ctx.provider.expect(plan.launches.len());
    }
    for (launch, name, record) in izip!(&plan.launches, names, decision.records) {
        if let Some(pool) = snapshot
            .pools
            .iter()
            .find(|it| it.name_any() == launch.pool)
        {
            ctx.shared
                .submissions
                .submit(pool, launch.clone(), name, record);
        }
    }
}

fn report_unschedulable(ctx: &Context, pods: &[Unschedulable], now: Timestamp) {
    for Unschedulable { pod, cause } in pods {
        if cause.reason != Reason::AwaitingAzure {
            ctx.events.failure(
                Subject::pod(pod),
                FAILED_SCHEDULING,
                cause,
                REPEAT_UNSCHEDULABLE,
            );
        }
    }
    ctx.note_quota_shortage(pods.iter().map(|pod| pod.cause.reason));
    ctx.shared.demand.set_unschedulable(pods, now);
}

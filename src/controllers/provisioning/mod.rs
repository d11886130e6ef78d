//! The provisioning controller: turns pending pods into claims. This file says when a pass runs.

pub mod decide;
pub(super) mod demand;
pub mod failures;
mod observe;
pub(super) mod outcomes;
mod reconcile;
pub(super) mod registration_health;
pub(super) mod submissions;
mod submitter;
mod window;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;

pub(super) use self::observe::{options, snapshot};
use self::reconcile::{NAME, reconcile};
use self::window::{BatchWindow, Delays};
use super::Context;
use crate::api::conditions::INITIALIZED;
use crate::api::{NodeClaim, NodePool};
use crate::cluster::Change;
use crate::controllers::disruption::decide::is_pod_event;
use crate::model::Pod;
use crate::telemetry::controller as health;
use crate::telemetry::controller::PassResult;

/// Changes other than new pods come in bursts too; a pass waits this long for the rest.
const SETTLE: Duration = Duration::from_millis(200);
/// A pass looks at every claim, and a Node that has joined seldom changes its answer.
const JOIN_DELAY_PER_CLAIM: Duration = Duration::from_millis(2);
const ADOPTION_TIMEOUT: Duration = Duration::from_secs(30);

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let window = Arc::new(BatchWindow::default());
    let listener = (ctx.clone(), window.clone());
    outcomes::watch(&ctx);
    ctx.cluster
        .on_change(move |_, change| notice(&listener.0, &listener.1, change));
    let (mut market, mut stored) = (ctx.provider.catalog(), ctx.stored.changes());
    let mut subnets = ctx.shared.subnets.changes();
    let other_changes = async {
        loop {
            tokio::select! {
                changed = market.changed() => changed?,
                changed = stored.changed() => changed?,
                changed = subnets.changed() => changed?,
            }
            window.change();
        }
    };
    let passes = async {
        health::started(NAME);
        let mut adopted = false;
        loop {
            if !adopted && ctx.open_market().is_some() {
                _ = tokio::time::timeout(ADOPTION_TIMEOUT, await_adoption(&ctx)).await;
                adopted = true;
            }
            let (started, began) = (Instant::now(), Timestamp::now());
            reconcile(&ctx).await?;
            let result = match ctx.shared.submissions.take_failure() {
                true => PassResult::Error,
                false => PassResult::Success,
            };
            health::reconciled(NAME, result, started.elapsed());
            window.close(delays(&ctx, began)).await;
        }
    };
    tokio::select! {
        ended = other_changes => ended,
        ended = passes => ended,
        ended = submitter::run(&ctx) => ended,
    }
}

/// The waits before the pass that follows the one begun at `began`. It runs at the latest when a
/// pool's backoff or an offering's avoidance ends.
fn delays(ctx: &Context, began: Timestamp) -> Delays {
    let (settings, stored) = (&ctx.settings, ctx.stored.read());
    let releases = [
        stored.backoffs.next_release(began),
        stored.unavailable.next_release(began),
    ];
    let waits = releases.into_iter().flatten().map(|at| {
        at.duration_since(Timestamp::now())
            .try_into()
            .unwrap_or_default()
    });
    let retry = waits
        .fold(settings.replan_interval, Duration::min)
        .max(Duration::from_millis(100));
    Delays {
        idle: settings.batch_idle_duration,
        longest: settings.batch_max_duration,
        change: ctx.cluster.scaled_delay(SETTLE),
        join: SETTLE + JOIN_DELAY_PER_CLAIM.mul_f64(ctx.cluster.claims.size() as f64),
        retry,
    }
}

/// Waits until every claim says which size it is.
async fn await_adoption(ctx: &Context) {
    while ctx
        .cluster
        .claims
        .all()
        .iter()
        .any(|claim| decide::awaits_adoption(claim))
    {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
}

fn notice(ctx: &Context, window: &BatchWindow, change: &Change) {
    let has_buffers = || ctx.cluster.buffers.size() > 0;
    match change {
        Change::Pod(delta) => {
            let needs = |pod: &Option<Arc<Pod>>| pod.as_ref().is_some_and(|pod| pod.needs_node());
            if needs(&delta.new) && !needs(&delta.old) {
                window.arrival();
            } else if needs(&delta.old) && delta.new.as_ref().is_none_or(|pod| !pod.is_active()) {
                window.change();
            } else if has_buffers() && is_pod_event(delta.old.as_deref(), delta.new.as_deref()) {
                // A pod that takes a buffer's room is bound without ever being unschedulable.
                window.join();
            }
        }
        Change::Claim(delta) => {
            let counts =
                |claim: &Option<Arc<_>>| claim.as_deref().is_some_and(NodeClaim::is_staying);
            let joined = |claim: &Option<Arc<NodeClaim>>| {
                claim
                    .as_ref()
                    .is_some_and(|claim| claim.node_name().is_some())
            };
            let initialized = |claim: &Option<Arc<NodeClaim>>| {
                (claim.as_ref()).is_some_and(|claim| claim.conditions().is_true(INITIALIZED))
            };
            let may_be_probe = || {
                let stored = ctx.stored.read();
                !stored.backoffs.is_empty() || stored.unavailable.unproven().next().is_some()
            };
            if !counts(&delta.new) && counts(&delta.old) {
                window.change();
            } else if (joined(&delta.new) && !joined(&delta.old))
                || (initialized(&delta.new)
                    && !initialized(&delta.old)
                    && (may_be_probe() || has_buffers()))
            {
                window.join();
            }
        }
        Change::Pool(delta) => {
            let relevant =
                |pool: &Arc<NodePool>| (pool.metadata.generation, pool.conditions().clone());
            if delta.old.as_ref().map(relevant) != delta.new.as_ref().map(relevant) {
                window.change();
            }
        }
        Change::Class(_) | Change::Overlay | Change::Buffer => window.change(),
        Change::Workload if has_buffers() => window.change(),
        _ => {}
    }
}

//! The two passes over a NodePool, one for its status and one for its replicas. Each observes,
//! decides and carries out; neither chooses anything.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::decide::{self, Scaling, StatusDecision, StatusInputs};
use super::turns::in_turns;
use crate::api::record::{Cause, Record};
use crate::api::{AksNodeClass, NodePool, Reason};
use crate::cluster::events::{Severity, Subject};
use crate::cluster::queue::ReconcileResult;
use crate::controllers::{Context, nodeclaim, provisioning};
use crate::model::Snapshot;
use crate::scheduling;

/// Requeue interval for states that no watch reports: the end of a backoff or an avoidance, a node
/// that turns idle, a claim that could not be created.
const RECHECK: Duration = Duration::from_secs(2);
const REPEAT_SHORTFALL: Duration = Duration::from_secs(60);

pub(super) async fn status(ctx: Arc<Context>, name: String) -> ReconcileResult {
    let Some(pool) = ours(&ctx, &name) else {
        return Ok(None);
    };
    let class = ctx.cluster.classes.get(&pool.class_ref().name);
    let decision = judge(&ctx, &pool, class).await;

    ctx.writer.update(&*pool, &decision.pool).await?;
    ctx.events.conditions(
        Subject::of(&*pool),
        pool.conditions(),
        decision.pool.conditions(),
    );
    for (event, message) in decision.warnings {
        ctx.events.warning(Subject::of(&*pool), event, message);
    }
    Ok(Some(if decision.is_healthy {
        5 * RECHECK
    } else {
        RECHECK
    }))
}

/// The status that the pool should have with this class.
pub(in crate::controllers) async fn judge(
    ctx: &Context,
    pool: &NodePool,
    class: Option<Arc<AksNodeClass>>,
) -> StatusDecision {
    let (now, name) = (Timestamp::now(), pool.name_any());
    let refusal = match decide::validate(pool, ctx.settings.feature_gates.static_capacity) {
        Ok(()) => {
            ctx.judge_unknown::<NodePool>(pool.spec.unknown_fields())
                .await
        }
        Err(why) => Ok(Some(why)),
    };
    let region = ctx.provider.catalog().borrow().clone();
    let inputs = StatusInputs {
        class,
        refusal: refusal.map_err(|error| error.to_string()),
        blockers: ctx.provider.blockers(),
        backoff: ctx.stored.read().backoffs.cause(&name, now),
        prices_unreachable: region.map(|region| region.prices_unreachable.clone()),
        registration: ctx.shared.registrations.of_pool(&name),
        market: ctx.market(),
        pause: ctx.cluster.pauses().of_pool(Some(&name), now).cloned(),
        members: decide::members(pool, &claims_and_nodes(ctx), |node| {
            ctx.cluster.pods_on(node)
        }),
    };
    decide::status(pool, &inputs, now)
}

pub(super) async fn replicas(
    ctx: Arc<Context>,
    turn: Arc<tokio::sync::Mutex<()>>,
    name: String,
) -> ReconcileResult {
    let (ctx, now) = (&*ctx, Timestamp::now());
    let Some(pool) = ours(ctx, &name).filter(|pool| pool.is_static()) else {
        ctx.shared.shortfalls.clear(&name);
        return Ok(None);
    };
    // Asked before the claims are read, so that one which is confirmed meanwhile is not missed.
    let is_growing = ctx.shared.submissions.has_any_for(&name);
    let inputs = decide::ScalingInputs {
        snapshot: &claims_and_nodes(ctx),
        is_growing,
        static_capacity: ctx.settings.feature_gates.static_capacity,
    };
    match decide::scale(&pool, &inputs, |node| ctx.cluster.pods_on(node), now) {
        Scaling::Settled => {
            ctx.shared.shortfalls.clear(&name);
            return Ok(None);
        }
        Scaling::Wait => {}
        Scaling::Blocked(cause) => ctx.shared.shortfalls.record(&name, cause.reason, now),
        Scaling::Grow(count) => grow(ctx, &pool, count, now).await?,
        Scaling::Shrink(claims, cause) => {
            ctx.shared.shortfalls.clear(&name);
            let cause = &cause;
            let removals = (claims.into_iter())
                .map(|claim| async move {
                    Box::pin(nodeclaim::remove(ctx, &claim, cause.clone())).await
                })
                .collect_vec();
            in_turns(&turn, removals, || is_current(ctx, &pool)).await?;
        }
    }
    Ok(Some(RECHECK))
}

/// Has the scheduler choose up to `count` launches, and submits their claims.
async fn grow(
    ctx: &Context,
    pool: &Arc<NodePool>,
    count: usize,
    now: Timestamp,
) -> anyhow::Result<()> {
    let (launches, short) = match ctx.open_market() {
        Some(market) => {
            let options = provisioning::options(ctx, now);
            let (pool, snapshot) = (pool.clone(), provisioning::snapshot(ctx));
            tokio::task::spawn_blocking(move || {
                scheduling::static_pool_launches(&pool, count, &snapshot, &market, &options, now)
            })
            .await?
        }
        None => (Vec::new(), Some(ctx.why_no_market())),
    };
    match short {
        Some(cause) => report_shortfall(ctx, pool, cause, now),
        None => ctx.shared.shortfalls.clear(&pool.name_any()),
    }
    ctx.provider.expect(launches.len());
    let record = || Record {
        planning: Some(now),
        ..Record::default()
    };
    for launch in launches {
        let name = nodeclaim::new_name(ctx, &launch.pool);
        ctx.shared.submissions.submit(pool, launch, name, record());
    }
    Ok(())
}

fn report_shortfall(ctx: &Context, pool: &NodePool, cause: Cause, now: Timestamp) {
    ctx.note_quota_shortage([cause.reason]);
    ctx.shared
        .shortfalls
        .record(&pool.name_any(), cause.reason, now);
    if !matches!(
        cause.reason,
        Reason::AwaitingAzure | Reason::NodeClassNotReady
    ) {
        ctx.events.publish(
            Subject::of(pool),
            Severity::Warning,
            cause.reason.as_str(),
            cause.message,
            REPEAT_SHORTFALL,
        );
    }
}

fn ours(ctx: &Context, name: &str) -> Option<Arc<NodePool>> {
    ctx.cluster
        .pools
        .get(name)
        .filter(|pool| pool.class_ref().is_ours())
}

/// A snapshot without pods, which would be costly to copy on every pass.
fn claims_and_nodes(ctx: &Context) -> Snapshot {
    Snapshot {
        claims: ctx.cluster.claims.all(),
        nodes: ctx.cluster.nodes.all(),
        pauses: ctx.cluster.pauses(),
        ..Snapshot::default()
    }
}

/// Whether this copy of the pool is still the latest. An edit or a deletion voids what was
/// decided from it, and queues the pool again.
fn is_current(ctx: &Context, pool: &NodePool) -> bool {
    ours(ctx, &pool.name_any()).is_some_and(|now| {
        !now.is_deleting()
            && (&now.metadata.uid, now.metadata.generation)
                == (&pool.metadata.uid, pool.metadata.generation)
    })
}

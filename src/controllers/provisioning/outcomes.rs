//! Records how each purchase turned out, so that the next one is chosen better.

use std::collections::HashMap;
use std::mem::{Discriminant, discriminant};
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;

use super::failures;
use super::failures::{FailureContext, FailureKind, Purchase, PurchaseFailure};
use crate::api::NodeClaim;
use crate::api::record::{Cause, Record, TRACEPARENT};
use crate::catalog::{Avoid, Catalog, Unavailable};
use crate::cluster::Change;
use crate::cluster::events::{LAUNCH_FAILED, REPEAT_AFTER, Subject};
use crate::controllers::stored_state::StoredState;
use crate::controllers::{Context, journal};
use crate::model::Snapshot;
use crate::telemetry::TraceContext;

/// Records a failed launch. `shortage` is what Azure's answer says of other offerings; without one
/// the pool backs off. Recording the same claim again changes nothing.
pub fn failed(ctx: &Context, claim: &NodeClaim, cause: &Cause, shortage: Option<Avoid>) {
    if let Some(pool) = claim.pool() {
        ctx.shared.registrations.failed(pool, cause);
    }
    let purchase = Purchase::of(claim);
    record(ctx, &purchase, &purchase.failure(cause, shortage));
}

pub fn registered(ctx: &Context, claim: &NodeClaim) {
    if let Some(pool) = claim.pool() {
        ctx.shared.registrations.registered(pool);
    }
}

/// Says in events why the claim failed, on it and on the pods that now wait longer.
pub fn announce_failed_launch(ctx: &Context, claim: &NodeClaim, cause: &Cause) {
    let name = claim.name_any();
    journal::observe::launch_failed(ctx, &name, cause);
    let trace = claim.annotation(TRACEPARENT).and_then(TraceContext::parse);
    let trace = trace
        .map(|trace| format!(" (trace {})", trace.trace_id()))
        .unwrap_or_default();
    let message = format!("NodeClaim {name}{trace} failed: {}", cause.message);
    let cause = Cause::new(cause.reason, message);
    let was_judged = Record::read(claim.annotations()).ready_verdict.is_some();
    let pods = ctx.shared.demand.take_pods_of(&name, was_judged);
    for subject in
        std::iter::once(Subject::of(claim)).chain(pods.iter().map(|pod| Subject::pod(pod)))
    {
        ctx.events
            .failure(subject, LAUNCH_FAILED, &cause, REPEAT_AFTER);
    }
}

fn record(ctx: &Context, purchase: &Purchase, failure: &PurchaseFailure) {
    let mut snapshot = Snapshot {
        pools: ctx.cluster.pools.all(),
        classes: ctx.cluster.classes.all(),
        ..Snapshot::default()
    };
    let in_group = crate::catalog::reserved::reservation_of(purchase.claim).is_some();
    if in_group || matches!(failure.kind, FailureKind::Died { .. }) {
        (snapshot.claims, snapshot.nodes) = (ctx.cluster.claims.all(), ctx.cluster.nodes.all());
    }
    let context = FailureContext {
        snapshot: &snapshot,
        catalog: &catalog(ctx).unwrap_or_default(),
        settings: &ctx.settings.failures,
        now: Timestamp::now(),
    };
    change(ctx, |held| {
        failures::record(held, purchase, failure, &context)
    });
}

/// Lifts the backoffs and avoidances that the latest purchases have shown to be needless.
pub(super) fn review(ctx: &Context, snapshot: &Snapshot, now: Timestamp) {
    let Some(catalog) = catalog(ctx) else { return };
    let context = FailureContext {
        snapshot,
        catalog: &catalog,
        settings: &ctx.settings.failures,
        now,
    };
    change(ctx, |held| failures::review(held, &context));
}

fn catalog(ctx: &Context) -> Option<Arc<Catalog>> {
    Some(ctx.provider.catalog().borrow().as_ref()?.catalog.clone())
}

fn change(ctx: &Context, edit: impl FnOnce((&mut failures::Backoffs, &mut Unavailable))) {
    ctx.stored.change(|it| {
        let before = (it.backoffs.clone(), it.unavailable.clone());
        edit((&mut it.backoffs, &mut it.unavailable));
        (&it.backoffs, &it.unavailable) != (&before.0, &before.1)
    });
}

/// Judges every launched claim, now and whenever it or its Node changes. This happens as the change
/// arrives, so that no controller replaces a node before its failure has been recorded.
pub(super) fn watch(ctx: &Arc<Context>) {
    let judge = Arc::new(PurchaseJudge {
        ctx: ctx.clone(),
        inherited: ctx.stored.read(),
        recorded: Mutex::default(),
    });
    let listener = judge.clone();
    ctx.cluster.on_change(move |cluster, change| match change {
        Change::Claim(delta) => match &delta.new {
            Some(claim) if !claim.is_staying() => listener.judge(claim),
            Some(_) => {}
            None => delta
                .both()
                .for_each(|claim| _ = listener.recorded.lock().remove(&claim.name_any())),
        },
        Change::Node(delta) => {
            let unready = delta.new.as_ref().filter(|node| !node.is_ready());
            if let Some(claim) = unready.and_then(|node| cluster.claim_of(node)) {
                listener.judge(&claim);
            }
        }
        Change::Pool(delta) if delta.new.is_none() => {
            let registrations = &listener.ctx.shared.registrations;
            delta
                .both()
                .for_each(|pool| registrations.forget(&pool.name_any()));
        }
        _ => {}
    });
    for claim in ctx.cluster.claims.all() {
        judge.judge(&claim);
    }
}

struct PurchaseJudge {
    ctx: Arc<Context>,
    /// What earlier leaders had recorded.
    inherited: Arc<StoredState>,
    /// The kind of failure last recorded for each claim.
    recorded: Mutex<HashMap<String, Discriminant<FailureKind>>>,
}

impl PurchaseJudge {
    fn judge(&self, claim: &NodeClaim) {
        let ctx = &*self.ctx;
        if !claim.spec.node_class_ref.is_ours() {
            return;
        }
        let (purchase, node) = (Purchase::of(claim), ctx.cluster.node_of(claim));
        let judged = purchase.judge(node.as_deref(), &ctx.settings.failures, Timestamp::now());
        let Some(failure) = judged else { return };
        let kind = discriminant(&failure.kind);
        if self.recorded.lock().insert(claim.name_any(), kind) == Some(kind) {
            return;
        }
        let pool = claim.pool().unwrap_or_default();
        if let FailureKind::Died { at, .. } = failure.kind
            && self.inherited.backoffs.has_counted_death(pool, at)
        {
            return;
        }
        let Cause {
            reason, message, ..
        } = &failure.cause;
        if failure.kind != FailureKind::Evicted {
            ctx.events
                .warning(Subject::of(claim), reason.as_str(), message);
        }
        record(ctx, &purchase, &failure);
    }
}

//! Turns what happens to claims and pods into entries.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;

use super::format::Entry;
use super::life::NodeLife;
use super::wait::{Outlook, PodWait, follow_workloads};
use crate::api::conditions::INITIALIZED;
use crate::api::record::Cause;
use crate::api::{NodeClaim, Reason};
use crate::cluster::Change;
use crate::controllers::Context;
use crate::model::Pod;
use crate::scheduling::{Plan, Unschedulable, price_key};

pub(super) fn notice(ctx: &Context, change: &Change) {
    match change {
        Change::Claim(delta) => {
            let is_same = |old: &&Arc<NodeClaim>| {
                (delta.new.as_ref()).is_some_and(|new| new.metadata.uid == old.metadata.uid)
            };
            if let Some(old) = delta.old.as_ref().filter(|old| !is_same(old)) {
                record_claim(ctx, old, Some(Timestamp::now()));
            }
            let was_deleting =
                (delta.old.as_ref().filter(is_same)).is_some_and(|it| it.is_deleting());
            if let Some(new) = (delta.new.as_ref()).filter(|new| new.is_deleting() && !was_deleting)
            {
                record_claim(ctx, new, None);
            }
        }
        Change::Pod(delta) => {
            let Some(old) = delta.old.as_ref().filter(|old| is_waiting(old)) else {
                return;
            };
            let new = delta.new.as_ref().filter(|new| new.uid == old.uid);
            if new.is_none_or(|new| !is_waiting(new)) {
                let node = new.and_then(|new| new.node_name.clone());
                end_wait(ctx, &old.key(), node, Timestamp::now());
            }
        }
        _ => {}
    }
}

fn is_waiting(pod: &Pod) -> bool {
    pod.node_name.is_none() && pod.is_active()
}

pub(super) fn record_claim(ctx: &Context, claim: &NodeClaim, gone: Option<Timestamp>) {
    if !claim.spec.node_class_ref.is_ours() {
        return;
    }
    let mut life = NodeLife {
        gone,
        ..NodeLife::of(claim)
    };
    let pods = life.node.iter().flat_map(|node| ctx.cluster.pods_on(node));
    let pods = pods.filter(|pod| pod.is_movable());
    life.hosted = pods
        .counts_by(|pod| pod.workload_name())
        .into_iter()
        .collect();
    let current_price = || {
        let price = *ctx.stored.read().prices.get(&price_key(claim)?)?;
        Some(price.before_commitments())
    };
    life.record.price = life.record.price.or_else(current_price);
    let is_gone = |pool| {
        ctx.cluster
            .pools
            .get(pool)
            .is_none_or(|it| it.is_deleting())
    };
    if !life.record.is_given_up() && claim.pool().is_some_and(is_gone) {
        let message = format!("its NodePool {} was deleted", life.pool);
        life.record.removal = Some(Cause::new(Reason::Deleted, message));
    }
    ctx.shared.journal.record(&Entry::Node(life.into()));
}

/// Records a launch that failed because its claim could not be created.
pub fn claim_refused(ctx: &Context, claim: &NodeClaim, cause: &Cause) {
    let mut life = NodeLife::of(claim);
    (life.record.failure, life.gone) = (Some(cause.clone()), life.created);
    launch_failed(ctx, &life.claim, cause);
    ctx.shared.journal.record(&Entry::Node(life.into()));
}

/// Records the removal of a machine that had no claim.
pub fn orphan_removed(ctx: &Context, claim: &str, node: Option<&crate::model::Node>) {
    let label = |key| node.and_then(|node| node.label(key)).unwrap_or_default();
    let mut life = NodeLife {
        claim: claim.into(),
        node: node.map(|node| node.name.clone()),
        pool: label(crate::api::labels::NODEPOOL).into(),
        size: label(crate::api::labels::INSTANCE_TYPE).into(),
        gone: Some(Timestamp::now()),
        ..NodeLife::default()
    };
    let message = format!("its NodeClaim {claim} did not exist, so the machine was an orphan");
    life.record.removal = Some(Cause::new(Reason::Orphaned, message));
    ctx.shared.journal.record(&Entry::Node(life.into()));
}

pub fn launch_failed(ctx: &Context, claim: &str, cause: &Cause) {
    let journal = &ctx.shared.journal;
    journal.waits.lock().launch_failed(claim, cause);
    journal.waits_changed.notify_one();
}

/// Records what a provisioning pass has decided for each pending pod. `names` are those of the
/// plan's launches.
pub fn planned(ctx: &Context, plan: &Plan, names: &[String], left_out: &[Unschedulable]) {
    let on = |claim: Option<&String>, node: Option<&String>| Outlook {
        claim: claim.cloned(),
        node: node.filter(|_| claim.is_none()).cloned(),
        cause: None,
    };
    let in_trouble = left_out.iter().map(|it| {
        let cause = Some(it.cause.clone());
        (
            &*it.pod,
            Outlook {
                cause,
                ..Outlook::default()
            },
        )
    });
    let placed = (plan.placed.iter()).map(|it| (&*it.pod, on(it.claim.as_ref(), it.node.as_ref())));
    let launched = (plan.launches.iter().zip(names)).flat_map(|(launch, name)| {
        launch
            .pods
            .iter()
            .map(move |pod| (&**pod, on(Some(name), None)))
    });
    let all = in_trouble.chain(placed).chain(launched);
    let mut outlooks = all.unique_by(|(pod, _)| &pod.uid).collect_vec();

    // The pods are looked up under the lock, so that a wait that has just ended is not begun again.
    let journal = &ctx.shared.journal;
    let mut waits = journal.waits.lock();
    outlooks.retain(|(pod, _)| {
        let current = ctx.cluster.pods.get(&pod.key());
        current.is_some_and(|it| it.uid == pod.uid && is_waiting(&it))
    });
    follow_workloads(&mut outlooks, |claim| {
        let claim = ctx.cluster.claims.get(claim);
        claim.is_some_and(|claim| claim.conditions().is_true(INITIALIZED))
    });
    if waits.planned(outlooks, Timestamp::now()) {
        journal.waits_changed.notify_one();
    }
}

fn end_wait(ctx: &Context, pod: &str, node: Option<String>, at: Timestamp) {
    let journal = &ctx.shared.journal;
    let Some(wait) = journal.waits.lock().end(pod, node, at) else {
        return;
    };
    journal.waits_changed.notify_one();
    if wait.is_long(at) {
        journal.record(&Entry::Wait(wait));
    }
}

/// Goes on with a wait that an earlier leader stored, or records that it has ended meanwhile.
pub(super) fn resume(ctx: &Context, mut wait: PodWait) {
    let journal = &ctx.shared.journal;
    let mut waits = journal.waits.lock();
    // A later pod may have the same name.
    let pod = (ctx.cluster.pods.get(&wait.pod)).filter(|pod| pod.created <= Some(wait.since));
    if pod.as_deref().is_some_and(is_waiting) {
        return waits.resume(wait);
    }
    let started = pod.as_ref().and_then(|pod| pod.started);
    let last = wait.steps.last().map_or(wait.since, |step| step.at);
    wait.ended = Some(started.unwrap_or_else(Timestamp::now).max(last));
    wait.node = pod.and_then(|pod| pod.node_name.clone());
    if wait.is_long(last) {
        journal.record(&Entry::Wait(wait));
    }
}

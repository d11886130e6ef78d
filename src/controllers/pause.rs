//! Reports the pauses in the stored state, metrics, logs and events. The controllers that remove
//! nodes read them from the cluster's view themselves.

use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use tokio::sync::Notify;

use super::Context;
use crate::cluster::Change;
use crate::cluster::events::{Severity, Subject};
use crate::model::Pause;
use crate::telemetry::pause::{PauseGauges, publish};

/// No watch reports that a pause has ended.
const RECHECK: Duration = Duration::from_secs(1);

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let changed = Arc::new(Notify::new());
    let listener = changed.clone();
    ctx.cluster.on_change(move |_, change| {
        if let Change::Pause = change {
            listener.notify_one();
        }
    });
    let mut before = Vec::new();
    loop {
        let (pauses, now) = (ctx.cluster.pauses(), Timestamp::now());
        ctx.stored.set(|state| &mut state.pauses, &*pauses);
        let pools = ctx.cluster.pools.all().into_iter();
        let pools = pools.filter(|pool| pool.class_ref().is_ours());
        let end = |pool: Option<&str>| pauses.of_pool(pool, now).map(Pause::end);
        let in_force = pauses.in_force(now).cloned().collect_vec();
        publish(&PauseGauges {
            cluster: end(None).is_some(),
            pools: (pools.map(|pool| (pool.name_any(), end(pool.metadata.name.as_deref()))))
                .collect(),
            faults: in_force.iter().filter(|it| it.fault.is_some()).count(),
        });
        announce(&ctx, &before, &in_force);
        before = in_force;
        _ = tokio::time::timeout(RECHECK, changed.notified()).await;
    }
}

fn announce(ctx: &Context, before: &[Pause], in_force: &[Pause]) {
    let on_pools = |pause: &Pause, severity, event, message: String| {
        for pool in ctx.cluster.pools.all() {
            let is_covered = pause.pool.is_none() || pause.pool == pool.metadata.name;
            if is_covered && pool.class_ref().is_ours() {
                let subject = Subject::of(&*pool);
                (ctx.events).publish(subject, severity, event, message.clone(), RECHECK);
            }
        }
    };
    for pause in in_force.iter().filter(|pause| !before.contains(pause)) {
        let detail = pause.to_string();
        if pause.fault.is_some() {
            tracing::error!(detail, "a pause cannot be read");
            on_pools(pause, Severity::Warning, "PauseUnreadable", detail);
        } else {
            tracing::info!(detail, "paused");
            on_pools(pause, Severity::Normal, "Paused", detail);
        }
    }
    let has_ended = |pause: &&Pause| in_force.iter().all(|other| other.pool != pause.pool);
    for pause in before.iter().filter(has_ended) {
        let detail = format!("the pause of {} has ended", pause.scope());
        tracing::info!(detail, "resumed");
        on_pools(pause, Severity::Normal, "Resumed", detail);
    }
}

//! The NodePool controller: writes each pool's status, and keeps static pools at their replicas.

pub mod decide;
mod reconcile;
pub(super) mod shortfalls;
mod turns;

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

pub(super) use self::reconcile::judge;
use super::Context;
use crate::api::NodePool;
use crate::cluster::Change;
use crate::cluster::queue::Queue;

/// A burst of claims is looked at this often at most.
const SETTLE: Duration = Duration::from_millis(500);
/// Nothing waits for a pool's usage, so its status is written this much less often.
const STATUS_DELAY_FACTOR: u32 = 3;

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    // Two queues, so that a pool's status keeps moving while a thousand claims are created.
    let (statuses, replicas) = (Queue::new("nodepool"), Queue::new("replicas"));
    let queues = [
        (statuses.clone(), STATUS_DELAY_FACTOR),
        (replicas.clone(), 1),
    ];
    let add = move |name: &str, delay: Duration| {
        (queues.iter()).for_each(|(queue, factor)| queue.add_after(name, delay * *factor))
    };
    let listener = add.clone();
    ctx.cluster.on_change(move |cluster, change| match change {
        Change::Pool(delta) => {
            // The usage that a pass has just written is no reason for the next to hurry.
            let relevant = |pool: &Arc<NodePool>| {
                (
                    pool.metadata.generation,
                    pool.is_deleting(),
                    pool.conditions().clone(),
                )
            };
            let delay = match delta.old.as_ref().map(relevant) == delta.new.as_ref().map(relevant) {
                true => cluster.scaled_delay(SETTLE),
                false => Duration::ZERO,
            };
            delta
                .latest()
                .into_iter()
                .for_each(|pool| listener(&pool.name_any(), delay))
        }
        Change::Class(_) | Change::Pause => cluster
            .pools
            .all()
            .iter()
            .for_each(|pool| listener(&pool.name_any(), Duration::ZERO)),
        Change::Claim(delta) => delta
            .both()
            .filter_map(|claim| claim.pool())
            .for_each(|pool| listener(pool, cluster.scaled_delay(SETTLE))),
        _ => {}
    });
    ctx.cluster
        .pools
        .all()
        .iter()
        .for_each(|pool| add(&pool.name_any(), Duration::ZERO));
    // Held by the static pool whose turn it is to remove claims.
    let turn = Arc::new(tokio::sync::Mutex::new(()));
    tokio::select! {
        ended = statuses.run(4, |name| reconcile::status(ctx.clone(), name)) => ended,
        ended = replicas.run(16, |name| reconcile::replicas(ctx.clone(), turn.clone(), name)) => ended,
    }
}

//! The disruption controller: removes and replaces nodes. This file wires its watches and queues.
//!
//! Four loops share the work, so that none waits for another:
//!
//! | Loop | Job | Decided by |
//! |---|---|---|
//! | [`reconcile`] | Voluntary moves: consolidation, drift, expiry, scale-in | [`decide::Disruptor`] |
//! | [`forced`] | Spot evictions, dead nodes and repair | [`decide::forced`] |
//! | [`conditions`] | Each claim's `Drifted`, `Consolidatable` and hold | [`decide::drift`], [`claim_updates`] |
//! | [`pool_hash`] | The hash on each pool and its claims | [`decide::drift`] |

mod conditions;
mod controller;
pub mod decide;
mod events;
mod forced;
mod observe;
mod pool_hash;
mod pool_health;
mod reconcile;
mod writes;

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use jiff::Timestamp;
use kube::ResourceExt;

use self::controller::DisruptionController;
use self::decide::is_pod_event;
pub(super) use self::observe::with_inputs;
pub(super) use self::pool_health::count_health;
use super::Context;
use crate::api::record::REPLACES;
use crate::api::{NodeClaim, NodePool};
use crate::cluster::{Change, Cluster};

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let controller = Arc::new(DisruptionController::new(ctx.clone()));
    let listener = controller.clone();
    ctx.cluster
        .on_change(move |cluster, change| listener.notice(cluster, change));
    controller.queue_all(&ctx.cluster, Duration::ZERO);
    ctx.cluster
        .pools
        .all()
        .iter()
        .for_each(|pool| controller.hash_queue.add(pool.name_any()));
    tokio::select! {
        ended = controller.hash_queue.clone().run(4, |name| pool_hash::stamp(ctx.clone(), name)) => ended,
        ended = controller.run_passes() => ended,
        ended = controller.follow_azure() => ended,
        ended = controller.forced_queue.clone().run(32, |name| controller.clone().reconcile_forced(name)) => ended,
        ended = controller.condition_queue.clone().run(4, |name| controller.clone().reconcile_conditions(name)) => ended,
    }
}

impl DisruptionController {
    fn queue_claim(&self, claim: &NodeClaim, delay: Duration) {
        let name = claim.metadata.name.as_deref().unwrap_or_default();
        self.forced_queue.add(name);
        self.condition_queue.add_after(name, delay);
    }

    fn queue_all(&self, cluster: &Cluster, delay: Duration) {
        cluster
            .claims
            .all()
            .iter()
            .for_each(|claim| self.queue_claim(claim, delay));
    }

    fn notice(&self, cluster: &Cluster, change: &Change) {
        if let Change::Node(delta) = change {
            self.pool_health
                .notice(delta, &self.ctx.settings.disruption);
        }
        match change {
            Change::Pod(delta) => {
                let node = delta
                    .latest()
                    .and_then(|pod| cluster.nodes.get(pod.node_name.as_deref()?));
                let claim = node.as_ref().and_then(|node| cluster.claim_of(node));
                if let Some((_, claim)) = node.iter().zip(&claim).find(|(it, _)| !it.is_ready()) {
                    self.forced_queue.add(claim.name_any());
                }
                if let Some((node, claim)) = node
                    .zip(claim)
                    .filter(|_| is_pod_event(delta.old.as_deref(), delta.new.as_deref()))
                {
                    self.pod_events
                        .lock()
                        .insert(node.name.clone(), Timestamp::now());
                    self.condition_queue
                        .add_after(claim.name_any(), conditions::SETTLE);
                }
            }
            Change::Node(delta) => match &delta.new {
                Some(node) => cluster
                    .claim_of(node)
                    .iter()
                    .for_each(|claim| self.queue_claim(claim, conditions::SETTLE)),
                None => delta
                    .old
                    .iter()
                    .for_each(|node| _ = self.pod_events.lock().remove(&node.name)),
            },
            Change::Claim(delta) => match &delta.new {
                // A replacement that has drifted must be known to have before it is ready.
                Some(claim) if claim.annotation(REPLACES).is_some() => {
                    self.queue_claim(claim, Duration::ZERO)
                }
                Some(claim) => self.queue_claim(claim, conditions::SETTLE),
                None => delta
                    .old
                    .iter()
                    .flat_map(|claim| &claim.metadata.name)
                    .for_each(|name| {
                        self.holds.lock().remove(name);
                        self.unconfirmed.lock().remove(name);
                    }),
            },
            // A pool's status follows its claims, and says nothing new about them.
            Change::Pool(delta) => {
                delta
                    .new
                    .iter()
                    .for_each(|pool| self.hash_queue.add(pool.name_any()));
                let generation = |pool: &Option<Arc<NodePool>>| {
                    pool.as_ref().map(|pool| pool.metadata.generation)
                };
                if generation(&delta.old) != generation(&delta.new) {
                    self.queue_all(cluster, Duration::ZERO);
                }
            }
            Change::Class(_) | Change::Pause => self.queue_all(cluster, Duration::ZERO),
            _ => {}
        }
        self.pass_due.notify_one();
    }

    /// Queues the claims whose machines, sizes or prices have changed, which no watch reports.
    async fn follow_azure(&self) -> anyhow::Result<()> {
        let (mut machines, mut market) = (self.ctx.provider.changes(), self.ctx.provider.catalog());
        loop {
            tokio::select! {
                Some(name) = machines.next() => self.condition_queue.add_after(name, conditions::SETTLE),
                changed = market.changed() => {
                    changed?;
                    self.queue_all(&self.ctx.cluster, Duration::ZERO);
                    self.pass_due.notify_one();
                }
            }
        }
    }
}

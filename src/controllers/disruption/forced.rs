//! Deletes the claims of nodes that are being evicted or are unhealthy, and expired claims that have no pool.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::Api;

use super::controller::DisruptionController;
use super::decide::claim_updates::with_drain_deadline;
use super::decide::forced::{Forced, NodeHealthCounts};
use super::decide::{forced, spot};
use super::observe::{switches, until};
use super::pool_health::{RECOUNT, count_health};
use crate::api::{NodeClaim, Reason};
use crate::cluster::events::{Severity, Subject};
use crate::cluster::queue::ReconcileResult;
use crate::cluster::write;
use crate::controllers::nodeclaim;
use crate::model::{Node, Pod};

const REPEAT_PAUSED: Duration = Duration::from_secs(900);
const REPEAT_ADVISORY: Duration = Duration::from_secs(3600);

impl DisruptionController {
    pub(super) async fn reconcile_forced(self: Arc<Self>, name: String) -> ReconcileResult {
        let ctx = &*self.ctx;
        let Some(mut claim) = ctx
            .cluster
            .claims
            .get(&name)
            .filter(|claim| claim.spec.node_class_ref.is_ours())
        else {
            return Ok(None);
        };
        let (node, now) = (ctx.cluster.node_of(&claim), Timestamp::now());
        let switches = switches(ctx);
        let decide = |node: Option<&Node>, pods: &dyn Fn() -> Vec<Arc<Pod>>| {
            let health = || self.health_of(claim.pool(), now);
            let rules = (&ctx.settings.disruption, switches, &*ctx.cluster.pauses());
            forced::decide(&claim, node, pods, health, rules, now)
        };
        let mut decision = decide(node.as_deref(), &|| {
            (node.iter().flat_map(|node| ctx.cluster.pods_on(&node.name))).collect()
        });
        // An unhealthy node is judged again on live reads, since a watch that has fallen behind
        // would miss a recovery, such as AKS's own repair brings.
        if let (Forced::Remove(cause, _), Some(node)) = (&decision, &node)
            && cause.reason == Reason::Unhealthy
            && claim.drain_deadline().is_none()
        {
            let live = Api::<core::Node>::all(ctx.client.clone())
                .get(&node.name)
                .await?;
            let pods = nodeclaim::drain::live_pods(ctx, node).await?;
            decision = decide(Some(&Node::from_api(&live)), &|| pods.clone());
        }
        if let Some((node, words)) = node
            .as_deref()
            .and_then(|it| Some((it, spot::advisory(it)?)))
        {
            ctx.events.publish(
                Subject::node(node),
                Severity::Warning,
                "SpotAdvisory",
                format!("No eviction is scheduled, so the node stays. AKS says: {words}"),
                REPEAT_ADVISORY,
            );
        }
        match decision {
            // A suspension ends without a change to any object.
            Forced::Wait(_) if switches.launches_suspended => return Ok(Some(4 * RECOUNT)),
            Forced::Wait(due) => return Ok(due.map(until)),
            Forced::RepairPaused(why) => {
                let subject = node
                    .as_deref()
                    .map_or_else(|| Subject::of(&*claim), Subject::node);
                ctx.events.publish(
                    subject,
                    Severity::Warning,
                    "NodeRepairBlocked",
                    why,
                    REPEAT_PAUSED,
                );
                return Ok(Some(RECOUNT));
            }
            Forced::Remove(cause, deadline) => {
                if let Some(hurried) =
                    deadline.and_then(|at| with_drain_deadline(&claim, at, &cause))
                {
                    match ctx.writer.update(&*claim, &hurried).await {
                        Ok(stored) => claim = Arc::new(stored),
                        // The node must go even if its deadline cannot be stored.
                        Err(error) if write::refusal(&error).is_some() && !claim.is_deleting() => {}
                        Err(error) => return Err(error),
                    }
                }
                if !claim.is_deleting() {
                    let message = format!("{}: {}", cause.reason, cause.message);
                    nodeclaim::remove(ctx, &claim, cause).await?;
                    node.iter().for_each(|node| {
                        ctx.events
                            .normal(Subject::node(node), "DisruptionTerminating", &message)
                    });
                }
            }
        }
        Ok(None)
    }

    fn health_of(&self, pool: Option<&str>, now: Timestamp) -> NodeHealthCounts {
        let (cluster, settings) = (&self.ctx.cluster, &self.ctx.settings.disruption);
        let node_of = |claim: &NodeClaim| cluster.node_of(claim);
        self.pool_health.health(pool, || {
            count_health(pool, &cluster.claims.all(), node_of, settings, now)
        })
    }
}

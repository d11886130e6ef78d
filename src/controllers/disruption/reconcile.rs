//! The passes of voluntary disruption: observe, decide, report, carry out. They choose nothing.

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::json;

use super::controller::DisruptionController;
use super::decide::{DisruptionPass, DisruptionWrite, Disruptor};
use super::observe::{until, with_inputs};
use super::writes::Writes;
use crate::api::conditions::DISRUPTION_REASON;
use crate::api::record::{Cause, Record};
use crate::api::{Condition, ConditionStatus, NodeClaim, Reason, labels, taints};
use crate::cluster::events::Subject;
use crate::cluster::write::refusal;
use crate::controllers::nodeclaim::drain;
use crate::controllers::{Context, nodeclaim};
use crate::model::{DoNotDisrupt, PodPhase};
use crate::telemetry::controller as health;
use crate::telemetry::controller::PassResult;

const NAME: &str = "disruption";
/// The longest time between passes, since no watch reports backoffs, avoided offerings or quota.
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(1);

impl DisruptionController {
    pub(super) async fn run_passes(self: &Arc<Self>) -> anyhow::Result<()> {
        health::started(NAME);
        let mut disruptor = Disruptor::new(self.ctx.stored.read().disruption.clone());
        let mut warned = Default::default();
        let mut writes = Writes::new();
        self.ctx
            .provider
            .catalog()
            .wait_for(Option::is_some)
            .await?;
        loop {
            // A node drained while AKS's own provisioner is on could not be deleted.
            if self
                .ctx
                .provider
                .suspension()
                .is_some_and(|cause| cause.reason == Reason::RivalProvisioner)
            {
                tokio::time::sleep(RETRY).await;
                continue;
            }
            let turn = crate::telemetry::health::turn(NAME);
            disruptor.unanswered.clone_from(&writes.unanswered);
            let (started, this) = (Instant::now(), self.clone());
            let decide = move || {
                let (ctx, pod_events) = (&this.ctx, this.pod_events.lock().clone());
                let pass = with_inputs(
                    ctx,
                    &pod_events,
                    &|pool| nodeclaim::new_name(ctx, pool),
                    |inputs| disruptor.decide(inputs),
                );
                (disruptor, pass)
            };
            let mut pass: DisruptionPass;
            (disruptor, pass) = tokio::task::spawn_blocking(decide).await?;
            let decided_in = started.elapsed();
            let (claims, settings) = (&self.ctx.cluster.claims, &self.ctx.settings.disruption);
            disruptor.delay_next_search(decided_in, claims.size(), settings, Timestamp::now());
            self.ctx
                .stored
                .set(|state| &mut state.disruption, &disruptor.history);
            self.report(&mut pass, decided_in);
            self.warn_of_settings(&mut warned);

            let acted = !pass.writes.is_empty() || !writes.unanswered.is_empty();
            let rest = disruptor.rest(&pass, decided_in, claims.size(), settings);
            self.carry_out(pass.writes, &mut writes);
            let result = writes.settle().await?;
            health::reconciled(NAME, result, started.elapsed());
            drop(turn);
            tokio::time::sleep(if result == PassResult::Error {
                RETRY
            } else {
                rest
            })
            .await;
            if !acted {
                let timeout = pass
                    .recheck_at
                    .map_or(LONGEST_INTERVAL, until)
                    .min(LONGEST_INTERVAL);
                _ = tokio::time::timeout(timeout, self.pass_due.notified()).await;
            }
        }
    }

    fn carry_out(self: &Arc<Self>, steps: Vec<DisruptionWrite>, writes: &mut Writes) {
        let launches = steps
            .iter()
            .filter(|step| matches!(step, DisruptionWrite::Launch(_)))
            .count();
        if launches > 0 {
            self.ctx.provider.expect(launches);
        }
        for step in steps {
            let (this, claim) = (self.clone(), step.claim().to_owned());
            // Boxed, so that the thousands that wait for their turn take little memory.
            writes.start(claim, async move { Box::pin(this.write(step)).await });
        }
    }

    async fn write(&self, step: DisruptionWrite) -> anyhow::Result<()> {
        let ctx = &*self.ctx;
        let live = |name: &str| {
            ctx.cluster
                .claims
                .get(name)
                .filter(|claim| !claim.is_deleting())
        };
        match step {
            DisruptionWrite::Launch(new) => {
                let record = Record {
                    planning: Some(Timestamp::now()),
                    ..Record::default()
                };
                let created = nodeclaim::create(ctx, new.claim, &new.launch, record).await?;
                let message = "The pods that it is for stay where they are until it is Ready";
                ctx.events
                    .normal(Subject::of(&created), "DisruptionWaitingReadiness", message);
            }
            DisruptionWrite::Mark(name, cause) => {
                if let Some(claim) = live(&name) {
                    match set_disruption_marks(ctx, &claim, Some(cause.clone())).await {
                        // An empty node that may not be tainted would be billed for ever.
                        Err(error)
                            if cause.reason == Reason::Empty && refusal(&error).is_some() =>
                        {
                            confirm_pods(ctx, &claim, &[]).await?;
                            nodeclaim::remove(ctx, &claim, cause).await?;
                        }
                        Err(error) => {
                            if let Some(Cause {
                                reason, message, ..
                            }) = refusal(&error)
                            {
                                ctx.events
                                    .warning(Subject::of(&*claim), reason.as_str(), message);
                            }
                            return Err(error);
                        }
                        Ok(()) => {}
                    }
                }
            }
            DisruptionWrite::Unmark(name) => {
                if let Some(claim) = live(&name) {
                    set_disruption_marks(ctx, &claim, None).await?;
                }
            }
            DisruptionWrite::SetOutgoing(name, is_outgoing) => {
                if let Some(node) = live(&name).and_then(|claim| ctx.cluster.node_of(&claim)) {
                    let all = taints::with(&node.taints, taints::outgoing(), is_outgoing);
                    (ctx.writer
                        .patch_node(&node, json!({"spec": {"taints": all}})))
                    .await?;
                }
            }
            DisruptionWrite::Evict(name, pod, judged) => {
                if let Some(claim) = live(&name) {
                    confirm_pods(ctx, &claim, &judged).await?;
                    if !ctx.is_paused(&claim) {
                        drain::evict_one(ctx, pod, Reason::Stranded).await?;
                    }
                }
            }
            DisruptionWrite::Remove(name, cause, judged) => {
                if let Some(claim) = live(&name) {
                    confirm_pods(ctx, &claim, &judged).await?;
                    nodeclaim::remove(ctx, &claim, cause).await?;
                }
            }
        }
        Ok(())
    }
}

/// Fails if the API server has a workload pod on the claim's Node that was not `judged`. The move was
/// validated against the cache, which may lag.
async fn confirm_pods(
    ctx: &Context,
    claim: &NodeClaim,
    judged: &[(String, DoNotDisrupt)],
) -> anyhow::Result<()> {
    let Some(node) = ctx.cluster.node_of(claim) else {
        return Ok(());
    };
    let live = drain::live_pods(ctx, &node).await?;
    let workloads = live.iter().filter(|pod| !pod.belongs_to_node());
    for pod in workloads.filter(|pod| pod.phase != PodPhase::Finished) {
        anyhow::ensure!(
            judged.contains(&(pod.uid.clone(), pod.do_not_disrupt)),
            "Node {} stays until the watch has caught up with its pod {}",
            node.name,
            pod.key()
        );
    }
    Ok(())
}

/// Puts the taint and the `DisruptionReason` condition on, or takes them off.
async fn set_disruption_marks(
    ctx: &Context,
    claim: &NodeClaim,
    cause: Option<Cause>,
) -> anyhow::Result<()> {
    if let Some(node) = ctx
        .cluster
        .node_of(claim)
        .filter(|node| node.has_taint(taints::DISRUPTED) != cause.is_some())
    {
        let all = taints::with(&node.taints, taints::disrupted(), cause.is_some());
        let mut patch = json!({"spec": {"taints": all}});
        // The label is left from an orphan's drain that ended when its claim came back.
        if cause.is_none()
            && node.label(labels::EXCLUDE_FROM_LOAD_BALANCERS) == Some(drain::EXCLUDED_BY)
        {
            patch["metadata"] = json!({"labels": {labels::EXCLUDE_FROM_LOAD_BALANCERS: null}});
        }
        ctx.writer.patch_node(&node, patch).await?;
    }
    let mut marked = claim.clone();
    let conditions = &mut marked.status.get_or_insert_default().conditions;
    match cause {
        Some(cause) => {
            let condition = Condition::new(
                DISRUPTION_REASON,
                ConditionStatus::True,
                cause.reason,
                cause.message,
            );
            conditions.set(condition, claim.metadata.generation, Timestamp::now())
        }
        None => conditions.remove(DISRUPTION_REASON),
    };
    ctx.writer.update(claim, &marked).await.map(drop)
}

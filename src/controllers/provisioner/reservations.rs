//! Lets pods onto the nodes that are kept for them, and opens those nodes to all in the end.
//!
//! Only the taint outlives the process. A successor knows of no contest, and so lifts it at once.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{StreamExt, stream};
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::api::Patch;
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::sync::Notify;

use super::WRITES_AT_ONCE;
use crate::api::{NodeClaim, taints};
use crate::cluster::Change;
use crate::controllers::Context;
use crate::controllers::events::Subject;
use crate::controllers::write::{ignore_missing, is_stale, patch_params, status_code};
use crate::plan::model::{Node, Pod};
use crate::plan::reservation::{self, Tickets};

/// Between looks, while a reservation is under way, and after a write to a Node has failed.
const TICK: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_secs(2);
/// A patch that takes longer, as behind a webhook that hangs, counts as refused.
const PATIENCE: Duration = Duration::from_secs(10);

/// The taint with which a claim's Node is to join, if any.
pub fn taint(ctx: &Context, claim: &NodeClaim, node: &Node) -> Option<core::Taint> {
    let name = claim.name_any();
    let contested = ctx.memory.demand.lock().contested.contains(&name);
    (contested && has_rivals(&unfilled(ctx), &name)).then(|| {
        reservation::taint(
            claim,
            node,
            &ctx.cluster.daemon_sets.all(),
            Timestamp::now(),
        )
    })?
}

fn has_rivals(unfilled: &[String], claim: &str) -> bool {
    unfilled.iter().any(|other| other != claim)
}

fn still_waits(ctx: &Context, pod: &Pod) -> bool {
    let now = ctx.cluster.pods.get(&pod.key());
    now.is_some_and(|now| now.uid == pod.uid && now.needs_node())
}

/// The pods that were planned for these claims and have no node yet.
fn waiting_for(ctx: &Context, claims: &HashSet<String>) -> Vec<(String, Arc<Pod>)> {
    let demand = ctx.memory.demand.lock();
    let awaited = claims
        .iter()
        .filter_map(|claim| demand.awaited.get_key_value(claim));
    let mut pods = awaited
        .flat_map(|(claim, pods)| pods.iter().map(|pod| (claim.clone(), pod.clone())))
        .collect_vec();
    drop(demand);
    pods.retain(|(_, pod)| still_waits(ctx, pod));
    pods
}

/// The contested claims for which some pod still waits.
fn unfilled(ctx: &Context) -> Vec<String> {
    let contested = ctx.memory.demand.lock().contested.clone();
    let pods = waiting_for(ctx, &contested).into_iter();
    pods.map(|(claim, _)| claim).dedup().collect()
}

/// `planned` tells that a planning pass has given pods their places.
pub(super) async fn run(ctx: &Context, planned: &Notify) -> anyhow::Result<()> {
    let tainted = Arc::new(Notify::new());
    let listener = tainted.clone();
    ctx.cluster.on_change(move |_, change| {
        if let Change::Node(delta) = change
            && delta
                .new
                .as_ref()
                .is_some_and(|node| node.has_taint(taints::RESERVED))
        {
            listener.notify_one();
        }
    });
    let mut tickets = Tickets::default();
    let mut refused_before = false;
    loop {
        let mut reserved = ctx.cluster.nodes.all();
        reserved.retain(|node| node.has_taint(taints::RESERVED));
        let claims = ctx.memory.demand.lock().contested.clone();
        tickets.keep(|pod| still_waits(ctx, pod));

        // A few at a time, so that a slow API server keeps no reservation past its limit.
        let (due, given_up) = tickets.issue(waiting_for(ctx, &claims), WRITES_AT_ONCE);
        (ctx.memory.demand.lock().contested).retain(|claim| !given_up.contains(claim));
        let writes = due
            .into_iter()
            .map(|(claim, pod)| admit(ctx, claim, pod))
            .collect_vec();
        let more = writes.len() == WRITES_AT_ONCE;
        let outcomes = futures::future::join_all(writes).await;
        if !outcomes.is_empty() {
            let refusal = outcomes.into_iter().find_map(Result::err);
            if let Some((pod, error)) = &refusal {
                ctx.memory.demand.lock().contested.clear();
                tickets = Tickets::default();
                if !refused_before {
                    report_refusal(ctx, pod, error);
                }
            }
            refused_before = refusal.is_some();
        }

        let (unfilled, now) = (unfilled(ctx), Timestamp::now());
        let contested = ctx.memory.demand.lock().contested.clone();
        // By the taint's value, since a Node can join before its claim has a provider ID.
        let kept: HashSet<&str> = (contested.iter())
            .filter(|claim| has_rivals(&unfilled, claim))
            .map(|claim| reservation::ticket(claim))
            .collect();
        let stands = |node: &Node| {
            reservation::in_force(node, ctx.settings.reservation_limit, now)
                .is_some_and(|ticket| kept.contains(ticket))
        };
        let lifts = reserved
            .iter()
            .filter(|node| !stands(node))
            .map(|node| lift(ctx, node.clone()));
        let lifts = stream::iter(lifts.collect_vec()).buffer_unordered(WRITES_AT_ONCE);
        if lifts.collect::<Vec<_>>().await.contains(&false) {
            tokio::time::sleep(RETRY).await;
        } else if !more && reserved.is_empty() {
            tokio::select! {
                () = planned.notified() => {}
                () = tainted.notified() => {}
            }
        } else if !more {
            tokio::time::sleep(TICK).await;
        }
    }
}

/// Gives a pod its claim's toleration, unless it has stopped waiting meanwhile.
async fn admit(
    ctx: &Context,
    claim: String,
    pod: Arc<Pod>,
) -> Result<(), (Arc<Pod>, anyhow::Error)> {
    let toleration = json!(reservation::toleration(&claim));
    let mut outcome = add(ctx, &pod, "/spec/tolerations/-", toleration.clone()).await;
    let no_list = |error: &anyhow::Error| error.downcast_ref().and_then(status_code) == Some(422);
    if pod.shape.tolerations.is_empty() && outcome.as_ref().is_err_and(no_list) {
        outcome = add(ctx, &pod, "/spec/tolerations", json!([toleration])).await;
    }
    match outcome {
        Err(error) if still_waits(ctx, &pod) => Err((pod, error)),
        _ => Ok(()),
    }
}

fn report_refusal(ctx: &Context, pod: &Pod, error: &anyhow::Error) {
    let error = format!("{error:#}");
    tracing::warn!(pod = pod.key(), error, "could not reserve nodes");
    let message =
        format!("new nodes take any pod, since this one could not be given a toleration: {error}");
    ctx.events
        .warning(Subject::pod(pod), "FailedReservation", message);
}

async fn add(ctx: &Context, pod: &Pod, path: &str, value: Value) -> anyhow::Result<()> {
    let patch = Patch::Json::<()>(serde_json::from_value(json!([
        {"op": "test", "path": "/metadata/uid", "value": pod.uid},
        {"op": "add", "path": path, "value": value},
    ]))?);
    let api = Api::<core::Pod>::namespaced(ctx.client.clone(), pod.namespace());
    let params = patch_params();
    let write = api.patch_metadata(&pod.name, &params, &patch);
    ignore_missing(tokio::time::timeout(PATIENCE, write).await?)?;
    Ok(())
}

/// False if that failed for a reason that will not pass at once.
async fn lift(ctx: &Context, node: Arc<Node>) -> bool {
    let others = node
        .taints
        .iter()
        .filter(|taint| taint.key != taints::RESERVED);
    let patch = json!({"spec": {"taints": others.collect_vec()}});
    match ctx.patch_node(&node, patch).await {
        Err(error) if !is_stale(&error) => {
            let error = format!("{error:#}");
            tracing::warn!(node = node.name, error, "could not end a reservation");
            false
        }
        _ => true,
    }
}

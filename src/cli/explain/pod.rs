//! Explains why a pod waits, or how long it waited and for what.

use anyhow::Context as _;
use jiff::Timestamp;

use super::explanation::{Explanation, TimelineEntry, WaitPart};
use super::node;
use crate::cli::causes::{NOT_PLANNED, WaitingPod, waiting_pods};
use crate::cli::output::span;
use crate::cli::story;
use crate::cli::view::ClusterView;
use crate::controllers::journal::PodWait;
use crate::model::requirements::Requirements;
use crate::model::{Pod, PodPhase};

pub(super) fn explain(view: &ClusterView, name: &str, out: &mut Explanation) -> anyhow::Result<()> {
    let namespace = view.namespace.as_str();
    let key = format!("{namespace}/{name}");
    let mut pods = view.snapshot.pods.iter();
    let pod = pods.find(|pod| pod.name == name && pod.namespace() == namespace);
    // An earlier pod may have had the same name.
    let is_own =
        |wait: &&PodWait| wait.pod == key && pod.is_none_or(|it| it.created <= Some(wait.since));
    let ended = view.journal.waits.iter().rfind(is_own);
    let Some(pod) = pod else {
        let wait = ended.with_context(|| {
            format!("there is no pod {name:?} in namespace {namespace:?}, nor a long wait of one")
        })?;
        out.summary = format!("is gone. {}", past(view, wait, out));
        return Ok(());
    };
    (out.timeline).extend(view.events_of(&pod.uid).iter().map(TimelineEntry::from));
    let open = view.pending.get(&key).filter(is_own);
    if let Some(on) = &pod.node_name {
        // The leader stores the end of a wait a moment after it.
        let just_ended = open.map(|wait| PodWait {
            ended: Some(pod.started.unwrap_or(view.now)),
            node: Some(on.clone()),
            ..wait.clone()
        });
        let wait = match ended.or(just_ended.as_ref()) {
            Some(wait) => past(view, wait, out),
            None => {
                add_node(view, on, out);
                started(pod)
            }
        };
        out.summary = format!("is on node {on}. {wait}");
        out.node = Some(on.clone());
    } else if let Some(waiting) = waiting_pods(view).iter().find(|it| it.pod.uid == pod.uid) {
        let unplanned = PodWait {
            since: waiting.since,
            ..PodWait::default()
        };
        add_wait(open.unwrap_or(&unplanned), view.now, out);
        let (waited, outlook) = (span(waiting.since, view.now), outlook(view, waiting, out));
        out.summary = format!("has waited {waited} for a node. {outlook}");
    } else {
        out.summary = why_not_waiting(pod).into();
    }
    Ok(())
}

fn add_node(view: &ClusterView, name: &str, out: &mut Explanation) {
    if let Some(claim) = node::claim_named(view, name) {
        node::add_claim(view, claim, out);
    } else if let Some(life) = view.journal.life_of(name) {
        node::add_life(view, life, None, out);
    }
}

fn add_wait(wait: &PodWait, now: Timestamp, out: &mut Explanation) {
    let parts = wait.intervals(now).into_iter().enumerate();
    let parts = parts.map(|(at, (step, end))| WaitPart {
        start: step.at,
        end,
        seconds: end.duration_since(step.at).as_secs_f64(),
        reason: step.outlook.reason(),
        message: story::step(&step, at == 0),
        failed_launches: step.failed_launches,
        node_claim: step.outlook.claim,
    });
    out.wait = parts.collect();
    out.waited_seconds = Some(out.wait.iter().map(|part| part.seconds).sum());
}

/// Adds a wait that has ended, and returns a sentence about it.
fn past(view: &ClusterView, wait: &PodWait, out: &mut Explanation) -> String {
    add_wait(wait, view.now, out);
    if let Some(name) = &wait.node {
        add_node(view, name, out);
    }
    let waited = span(wait.since, wait.ended.unwrap_or(view.now));
    let outcome = if wait.node.is_some() {
        "for a node"
    } else {
        "and got no node"
    };
    match wait.main_cause(view.now) {
        Some(cause) => format!("It waited {waited} {outcome}, held up by {}.", cause.reason),
        None => format!("It waited {waited} {outcome}."),
    }
}

fn started(pod: &Pod) -> String {
    match pod.created.zip(pod.started) {
        Some((created, started)) => {
            format!("It started {} after it was made.", span(created, started))
        }
        None => "It needs nothing from windlass.".into(),
    }
}

fn why_not_waiting(pod: &Pod) -> &'static str {
    match pod.phase {
        PodPhase::Finished => "has finished.",
        _ if pod.deleted.is_some() => "is being deleted.",
        _ if pod.belongs_to_node() => "belongs to one node, so no other is launched for it.",
        _ if pod.nominated_node.is_some() => "waits for pods that it has preempted to leave.",
        _ => "has not been found unschedulable; it may have scheduling gates or another scheduler.",
    }
}

/// Adds the cause of a wait that goes on, and returns a sentence about what comes next.
fn outlook(view: &ClusterView, waiting: &WaitingPod, out: &mut Explanation) -> String {
    if let Some(claim) = waiting.claim {
        node::add_claim(view, claim, out);
    }
    if let Some(cause) = &waiting.cause {
        out.diagnosed(cause);
    }
    let opts_out = (waiting.pod.shape.node_terms.iter()).all(Requirements::excludes_pools);
    match (&waiting.node, waiting.claim, &waiting.cause) {
        (Some(node), ..) => {
            format!(
                "It should fit on node {node}; `kubectl describe pod` has the scheduler's view."
            )
        }
        (_, Some(claim), _) => format!(
            "The NodeClaim that it waits for {}",
            node::progress(claim, view.now)
        ),
        (.., Some(cause)) if cause.reason != NOT_PLANNED => {
            "No node can be launched for it now.".into()
        }
        _ if opts_out => {
            "It asks for a node outside every NodePool, so windlass launches none.".into()
        }
        _ => "windlass has said nothing of it yet. If that lasts, run `windlass doctor`.".into(),
    }
}

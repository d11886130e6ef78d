//! Explains a Node or a NodeClaim, whether it is launching, up, or gone.

use anyhow::ensure;
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::explanation::{Explanation, TimelineEntry};
use super::target::TargetKind;
use crate::api::NodeClaim;
use crate::api::conditions::DRIFTED;
use crate::api::record::TRACEPARENT;
use crate::cli::output::span;
use crate::cli::price::PriceParts;
use crate::cli::view::ClusterView;
use crate::cli::{causes, story};
use crate::controllers::journal::{NodeLife, Remover};
use crate::controllers::nodeclaim::decide::stage::stage;
use crate::model::Node;
use crate::telemetry::TraceContext;
use crate::telemetry::lifecycle::phases;

/// Either kind may be asked for by the other's name, since `history` shows claims.
pub(super) fn explain(
    view: &ClusterView,
    kind: TargetKind,
    name: &str,
    out: &mut Explanation,
) -> anyhow::Result<()> {
    if let Some(claim) = claim_named(view, name) {
        live(view, claim, out);
    } else if let Some(life) = view.journal.life_of(name) {
        gone(view, life, out);
    } else if find_node(view, name).is_some() {
        out.summary = "has no NodeClaim, so windlass neither made it nor will remove it.".into();
    } else {
        out.summary = "is gone, and only its events tell of it.".into();
        add_events(view, &[name], out);
        ensure!(
            !out.timeline.is_empty(),
            "there is no {kind} {name:?}, nor any record of one"
        );
    }
    Ok(())
}

fn find_node<'a>(view: &'a ClusterView, name: &str) -> Option<&'a Node> {
    let mut nodes = view.snapshot.nodes.iter();
    nodes.find(|node| node.name == name).map(AsRef::as_ref)
}

pub(super) fn claim_named<'a>(view: &'a ClusterView, name: &str) -> Option<&'a NodeClaim> {
    let on_node = view.claims().find(|claim| claim.node_name() == Some(name));
    on_node.or_else(|| view.claim(name))
}

/// Adds the identity, purchase, phases and events of a claim that exists.
pub(super) fn add_claim(view: &ClusterView, claim: &NodeClaim, out: &mut Explanation) {
    let life = NodeLife::of(claim);
    let price = view.bill().price(&life.claim);
    add_life(
        view,
        &life,
        price.map(|it| PriceParts::of(it).describe(4)),
        out,
    );
    let buffers = view.buffers_on(claim).into_iter();
    (out.details).extend(buffers.map(|name| format!("CapacityBuffer {name} has room on it.")));
    let trace = claim.annotation(TRACEPARENT).and_then(TraceContext::parse);
    if trace.is_some_and(|trace| !trace.is_sampled()) {
        (out.details)
            .push("The trace was not exported; its ID is in the logs all the same.".into());
    }
}

/// `price` is today's, if there is one.
pub(super) fn add_life(
    view: &ClusterView,
    life: &NodeLife,
    price: Option<String>,
    out: &mut Explanation,
) {
    let record = &life.record;
    out.node_claim = Some(life.claim.clone());
    out.node.clone_from(&life.node);
    out.machine.clone_from(&life.machine);
    out.trace_id.clone_from(&life.trace_id);
    out.removal_trace_id.clone_from(&life.removal_trace_id);
    out.removal = life.deleted.and(view.journal.move_of(&life.claim)).cloned();
    out.fallback.clone_from(&life.bought_for.fallback);
    if !life.size.is_empty() {
        let price = price.or(record.price.map(|price| format!("${price:.4} an hour")));
        let parts = [story::offering(life)].into_iter().chain(price);
        out.details.push(format!("{}.", parts.format(", ")));
    }
    let fallback = life.bought_for.fallback.iter();
    (out.details)
        .extend(fallback.map(|it| format!("It was bought {}.", it.describe(record.price))));
    if life.created.is_some() {
        out.details
            .push(format!("It was made {}.", story::purpose(life)));
    }

    let end = life.gone.unwrap_or(view.now);
    let ready = record.initialized.or(life.deleted).unwrap_or(end);
    let created = record.prepared.and(life.created);
    let launch = created.map(|created| phases::provisioning(record, created, ready));
    let has_end = life.gone.is_some() || view.claim(&life.claim).is_some();
    let deleted = life.deleted.filter(|_| has_end && !life.lost_its_claim());
    let removal = deleted.map(|deleted| phases::deletion(record, deleted, end));
    let phases = launch.into_iter().chain(removal).flatten();
    out.timeline.extend(phases.map(|interval| TimelineEntry {
        time: interval.start,
        what: <&str>::from(interval.phase).to_owned(),
        end: Some(interval.end),
        message: String::new(),
    }));
    let names = [Some(&*life.claim), life.node.as_deref()];
    add_events(view, &names.into_iter().flatten().collect_vec(), out);
}

/// Adds the events of a claim and of its Node, which often say the same.
fn add_events(view: &ClusterView, names: &[&str], out: &mut Explanation) {
    let own = view.events.values().flatten().filter(|event| {
        names.contains(&&*event.subject) && ["Node", "NodeClaim"].contains(&&*event.kind)
    });
    let own = own.unique_by(|event| (event.time, &event.reason, &event.message));
    out.timeline.extend(own.map(TimelineEntry::from));
}

/// A clause such as `is registering, 18s after it was asked for`.
pub(super) fn progress(claim: &NodeClaim, now: Timestamp) -> String {
    let stage = stage(claim);
    let phase = <&str>::from(stage.phase);
    match claim.creation_timestamp().filter(|_| !claim.is_deleting()) {
        Some(created) => format!("is {phase}, {} after it was made.", span(created.0, now)),
        None => format!("is {phase}, {} after its deletion.", span(stage.since, now)),
    }
}

fn live(view: &ClusterView, claim: &NodeClaim, out: &mut Explanation) {
    add_claim(view, claim, out);
    let Some(cause) = causes::of_claim(view, claim) else {
        return add_disruption_status(view, claim, out);
    };
    out.diagnosed(&cause);
    out.summary = progress(claim, view.now);
    let recorded = view.journal.life_of(&claim.name_any());
    let recorded = recorded.filter(|life| Some(&life.uid) == claim.metadata.uid.as_ref());
    let life = recorded.cloned().unwrap_or_else(|| NodeLife::of(claim));
    if let Some((why, remover)) = life.ending() {
        let ending = story::ending(&life, &why, remover);
        out.details
            .push(format!("It goes ({}) {ending}", why.reason));
        out.removed_by = Some(remover);
    }
}

/// Explains why a claim that is up is, or is not, being disrupted.
fn add_disruption_status(view: &ClusterView, claim: &NodeClaim, out: &mut Explanation) {
    let pods = view.snapshot.pods.iter().filter(|pod| pod.is_movable());
    let pods =
        pods.filter(|pod| pod.node_name.is_some() && pod.node_name.as_deref() == claim.node_name());
    let status = view.disruption().of(claim);
    let outlook = match status.state {
        "Stays" => "stays",
        "Eligible" => "may be removed",
        _ => "has been chosen for removal",
    };
    let pods = format!("Pods on it, DaemonSets aside: {}.", pods.count());
    out.summary = format!("is up and {outlook}. {pods}");
    out.because(&status.reason, &status.message);
    if let Some(drift) = claim.conditions().get(DRIFTED).filter(|it| it.is_true()) {
        (out.details).push(format!(
            "It has drifted ({}): {}",
            drift.reason, drift.message
        ));
    }
    let node = claim.node_name().and_then(|name| find_node(view, name));
    // That the node is down matters more than why it is not consolidated.
    if let Some(down) = node.and_then(causes::of_node) {
        out.summary = format!("is not Ready and {outlook}. {pods}");
        out.details
            .push(format!("{}: {}", status.reason, status.message));
        out.diagnosed(&down);
    }
}

fn gone(view: &ClusterView, life: &NodeLife, out: &mut Explanation) {
    add_life(view, life, None, out);
    let Some((cause, remover)) = life.ending() else {
        return;
    };
    out.because(cause.reason, &story::ending(life, &cause, remover));
    let removed = life.deleted.or(life.gone).unwrap_or(view.now);
    let ago = span(removed, view.now);
    let lived = life
        .created
        .map(|at| format!(", after {}", span(at, removed)));
    let lived = lived.unwrap_or_default();
    if life.record.failure.is_some() {
        out.summary = format!("is gone: its launch failed {ago} ago{lived}.");
        return;
    }
    let node = life.node.as_ref().and_then(|name| find_node(view, name));
    out.summary = match node {
        Some(_) if life.lost_its_claim() => format!("lost its NodeClaim {ago} ago."),
        _ => format!("is gone: its removal began {ago} ago{lived}."),
    };
    if life.node.is_none() {
        out.summary += " It never had a Node.";
    }
    out.removed_by = Some(remover);
    if !life.hosted.is_empty() {
        out.details
            .push(format!("It had {} then.", story::pods_of(&life.hosted)));
    }
    if remover == Remover::User {
        (out.details).push("Kubernetes tells who deleted an object only in its audit log.".into());
    }
}

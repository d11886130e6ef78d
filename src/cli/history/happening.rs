//! The rows of `windlass history`, from the journal and from the claims and waits that still exist.

use std::collections::{BTreeMap, HashMap, HashSet};

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use crate::api::Reason;
use crate::cli::causes::NOT_PLANNED;
use crate::cli::output::span;
use crate::cli::story;
use crate::cli::view::ClusterView;
use crate::controllers::journal::{NodeLife, PodWait, Remover};

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, strum::Display,
)]
pub(super) enum What {
    #[default]
    Bought,
    LaunchFailed,
    /// A claim was removed before it had a Node.
    Cancelled,
    Removed,
    PodWaited,
}

impl What {
    pub fn changes_the_bill(self) -> bool {
        matches!(self, Self::Bought | Self::Cancelled | Self::Removed)
    }
}

#[derive(Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Happening {
    pub time: Timestamp,
    pub what: What,
    pub reason: String,
    /// Azure's error code.
    pub code: Option<String>,
    pub message: String,
    pub pool: Option<String>,
    pub node_claim: Option<String>,
    pub node: Option<String>,
    pub pod: Option<String>,
    pub size: Option<String>,
    /// In USD, before commitments.
    pub price_per_hour: Option<f64>,
    /// Why a purchase is not of the offering that was wanted.
    pub fallback_reason: Option<String>,
    pub removed_by: Option<Remover>,
    /// The pods that it was bought for, or that were on it, by workload.
    pub workloads: BTreeMap<String, usize>,
    /// How long the launch, the removal or the wait took.
    pub seconds: Option<f64>,
    pub trace_id: Option<String>,
}

/// Oldest first.
pub(super) fn happenings(view: &ClusterView) -> Vec<Happening> {
    let journal = &view.journal;
    let recorded: HashSet<_> = journal.lives.iter().map(|life| &life.uid).collect();
    let live = view.claims().map(NodeLife::of);
    let live = live
        .filter(|life| !recorded.contains(&life.uid))
        .collect_vec();
    let lives = || journal.lives.iter().chain(&live);
    let claims: HashMap<_, _> = lives().map(|life| (&life.claim, life)).collect();

    let open = (view.pending.values()).filter(|wait| wait.is_long(view.now));
    let open = open.sorted_by_key(|wait| &wait.pod);
    let waits = journal.waits.iter().chain(open);
    let waits = waits.map(|wait| waited(wait, &claims, view.now));
    let all = lives()
        .flat_map(|life| [bought(life), ended(life)])
        .flatten();
    all.chain(waits)
        .sorted_by_key(|it| (it.time, it.what))
        .collect()
}

fn about(life: &NodeLife) -> Happening {
    let known = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    Happening {
        pool: known(&life.pool),
        node_claim: known(&life.claim),
        node: life.node.clone(),
        size: known(&life.size),
        price_per_hour: life.record.price,
        workloads: life.bought_for.workloads.clone(),
        trace_id: life.trace_id.clone(),
        ..Happening::default()
    }
}

fn seconds(from: Timestamp, to: Timestamp) -> f64 {
    to.duration_since(from).as_secs_f64().max(0.0)
}

fn had_machine(life: &NodeLife) -> bool {
    life.node.is_some() || life.record.accepted.is_some()
}

fn bought(life: &NodeLife) -> Option<Happening> {
    let record = &life.record;
    if record.failure.is_some() || (life.ending().is_some() && !had_machine(life)) {
        return None;
    }
    let time = record.prepared.or(life.created)?;
    let price = record.price.map(|price| format!(" at ${price:.3}/h"));
    let fallback = life.bought_for.fallback.as_ref();
    let instead = fallback.map(|it| format!(", {}", it.describe(record.price)));
    Some(Happening {
        time,
        what: What::Bought,
        reason: story::purchase_reason(life).into(),
        message: format!(
            "{}{} {}{}",
            life.size,
            price.unwrap_or_default(),
            story::purpose(life),
            instead.unwrap_or_default()
        ),
        fallback_reason: fallback.map(|it| it.cause.reason.to_string()),
        seconds: record.initialized.map(|ready| seconds(time, ready)),
        ..about(life)
    })
}

fn ended(life: &NodeLife) -> Option<Happening> {
    let (cause, remover) = life.ending()?;
    let time = life.deleted.or(life.gone)?;
    let mut row = Happening {
        time,
        reason: cause.reason.to_string(),
        code: cause.code.clone(),
        message: story::ending(life, &cause, remover),
        ..about(life)
    };
    if life.record.failure.is_some() {
        row.what = What::LaunchFailed;
        row.message = format!("{}: {}", story::offering(life), row.message);
        row.seconds = life.created.map(|created| seconds(created, time));
        return Some(row);
    }
    row.what = if life.node.is_some() {
        What::Removed
    } else {
        What::Cancelled
    };
    row.price_per_hour.take_if(|_| !had_machine(life));
    if let Some(accepted) = life.record.accepted.filter(|_| life.node.is_none()) {
        row.message += &format!(". Its machine had no Node after {}", span(accepted, time));
    }
    row.removed_by = Some(remover);
    row.seconds = life.gone.map(|gone| seconds(time, gone));
    row.trace_id.clone_from(&life.removal_trace_id);
    if !life.hosted.is_empty() {
        row.message += &format!(". It had {}", story::pods_of(&life.hosted));
    }
    if let Some((drained, gone)) = life
        .record
        .drained
        .zip(life.gone)
        .filter(|_| row.node.is_some())
    {
        let (drain, delete) = (span(time, drained), span(drained, gone));
        row.message += &format!(". The drain took {drain}, and the delete {delete}");
    }
    // A node that went empty still concerns the workloads that it was bought for.
    row.workloads.values_mut().for_each(|pods| *pods = 0);
    row.workloads.extend(life.hosted.clone());
    Some(row)
}

/// For a wait in which nothing is known to have failed: what its longest part was spent on.
fn slowest_part(
    wait: &PodWait,
    claims: &HashMap<&String, &NodeLife>,
    now: Timestamp,
) -> (String, String) {
    let parts = wait.intervals(now).into_iter().enumerate();
    let longest = parts.max_by_key(|(_, (step, end))| end.duration_since(step.at));
    let Some((at, (step, _))) = longest else {
        return Default::default();
    };
    let claim = step.outlook.claim.as_ref();
    let told = story::step(&step, at == 0);
    match (claim, claim.and_then(|claim| claims.get(claim))) {
        (_, Some(life)) if life.node.is_none() => (
            Reason::NodeNotFound.to_string(),
            format!("{told}, which had no Node"),
        ),
        (Some(_), _) => ("SlowLaunch".into(), told),
        _ if step.outlook.node.is_some() => (Reason::PodNotBinding.to_string(), told),
        _ => (NOT_PLANNED.into(), told),
    }
}

fn waited(wait: &PodWait, claims: &HashMap<&String, &NodeLife>, now: Timestamp) -> Happening {
    let (cause, end) = (wait.main_cause(now), wait.ended.unwrap_or(now));
    let outcome = match (&wait.ended, &wait.node) {
        (None, _) => "so far",
        (_, None) => "until it was deleted",
        (_, Some(_)) => "until it got a node",
    };
    let (reason, why) = match &cause {
        Some(cause) => (cause.reason.to_string(), cause.message.clone()),
        None => slowest_part(wait, claims, now),
    };
    let mut steps = wait.steps.iter().rev();
    let last = steps.find_map(|step| claims.get(step.outlook.claim.as_ref()?));
    let pool = cause.as_ref().and_then(|cause| cause.pool.clone());
    Happening {
        time: end,
        what: What::PodWaited,
        reason,
        code: cause.and_then(|cause| cause.code.clone()),
        message: format!("{} {outcome}: {why}", span(wait.since, end)),
        pool: pool.or(last.map(|life| life.pool.clone())),
        node: wait.node.clone(),
        pod: Some(wait.pod.clone()),
        workloads: [(wait.workload.clone(), 1)].into(),
        seconds: Some(seconds(wait.since, end)),
        ..Happening::default()
    }
}

//! A node's life and a pod's wait, in the words that `history` and `explain` share.

use std::collections::BTreeMap;

use itertools::Itertools;

use crate::api::Reason;
use crate::api::record::Cause;
use crate::api::text::counted;
use crate::controllers::journal::{NodeLife, Remover, WaitStep};

/// Such as `3 pods of shop/web, 1 pod of shop/cache`, the largest first.
pub fn pods_of(workloads: &BTreeMap<String, usize>) -> String {
    const NAMED: usize = 3;
    let largest = workloads
        .iter()
        .sorted_by_key(|(_, pods)| std::cmp::Reverse(**pods));
    let named =
        (largest.take(NAMED)).map(|(name, pods)| format!("{} of {name}", counted(*pods, "pod")));
    let others = workloads.len().checked_sub(NAMED).filter(|more| *more > 0);
    let others = others.map(|more| format!("and {}", counted(more, "more workload")));
    named.chain(others).join(", ")
}

/// One word for why it was bought: the reason for which the nodes before it went, or what asked for it.
pub fn purchase_reason(life: &NodeLife) -> &'static str {
    let bought_for = &life.bought_for;
    match life.replaces {
        Some(reason) => reason.as_str(),
        None if !bought_for.workloads.is_empty() || life.record.requested.is_some() => {
            "PendingPods"
        }
        None if !bought_for.buffers.is_empty() => "CapacityBuffer",
        None if life.record.planning.is_some() => "Replicas",
        None => "Unplanned",
    }
}

/// A clause such as `for 3 pods of shop/web`.
pub fn purpose(life: &NodeLife) -> String {
    let bought_for = &life.bought_for;
    let replaces = life
        .replaces
        .map(|reason| format!("to replace nodes that were {reason}"));
    let pods = Some(&bought_for.workloads).filter(|it| !it.is_empty());
    let pods = pods.map(|pods| format!("for {}", pods_of(pods)));
    let buffers = (bought_for.buffers.keys()).map(|name| format!("for CapacityBuffer {name}"));
    let known = replaces.into_iter().chain(pods).chain(buffers).join(", ");
    match purchase_reason(life) {
        _ if !known.is_empty() => known,
        "PendingPods" => "for pending pods".into(),
        "Replicas" => "for its static pool's replicas".into(),
        _ => "for a NodeClaim that windlass did not plan".into(),
    }
}

/// Such as `Standard_D2s_v5, spot, zone westus2-1`, of as much as is known.
pub fn offering(life: &NodeLife) -> String {
    let zone = Some(&life.zone).filter(|zone| !zone.is_empty());
    let zone = match zone.map(String::as_str) {
        Some("0") => "regional".into(),
        Some(zone) => format!("zone {zone}"),
        None => String::new(),
    };
    let parts = [&life.size, &life.capacity_type, &zone];
    parts.iter().filter(|part| !part.is_empty()).join(", ")
}

/// A clause that says who ended it, and how.
pub fn ending(life: &NodeLife, cause: &Cause, remover: Remover) -> String {
    match remover {
        _ if life.lost_its_claim() => {
            "its NodeClaim was removed without a drain, as by a forced delete; the machine was left running".into()
        }
        _ if life.record.failure.is_some() => cause.message.clone(),
        Remover::Windlass => format!("by windlass: {}", cause.message),
        Remover::Azure if cause.reason == Reason::SpotEviction => format!("by Azure: {}", cause.message),
        Remover::Azure => format!("in Azure, not by windlass: {}", cause.message),
        Remover::User => format!("by a user or another program: {}", cause.message),
    }
}

/// What a pod waited for during one step.
pub fn step(step: &WaitStep, is_first: bool) -> String {
    let outlook = &step.outlook;
    let what = match (&outlook.cause, &outlook.claim, &outlook.node) {
        (Some(cause), ..) => cause.message.clone(),
        (None, Some(claim), _) => format!("it waited for NodeClaim {claim}"),
        (None, None, Some(node)) => {
            format!("node {node} had room, and kube-scheduler had not bound it")
        }
        _ if is_first => "windlass had not planned for it yet".into(),
        _ => "several changes, which are not kept".into(),
    };
    match step.failed_launches {
        0 => what,
        1 => format!("a launch failed; {what}"),
        count => format!("{count} launches failed; {what}"),
    }
}

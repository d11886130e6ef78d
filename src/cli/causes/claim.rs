//! Why a claim is not Ready yet, or not gone yet.

use jiff::SignedDuration;
use kube::ResourceExt;

use super::diagnosis::Diagnosis;
use crate::api::bought_for::BoughtFor;
use crate::api::conditions::{READY, WRITES_ACCEPTED};
use crate::api::record::{Cause, Record};
use crate::api::{NodeClaim, Reason};
use crate::cli::output::span;
use crate::cli::view::ClusterView;
use crate::controllers::nodeclaim::decide::stage::stage;
use crate::model::Node;

/// A launch or a removal that has lasted this long is no longer routine.
const OVERDUE: SignedDuration = SignedDuration::from_mins(5);

/// `None` for a claim that is Ready and stays.
pub fn of_claim(view: &ClusterView, claim: &NodeClaim) -> Option<Diagnosis> {
    let (stage, record) = (stage(claim), Record::read(claim.annotations()));
    let own = Diagnosis::of(&stage.waits_for?);
    if let Some(refused) = (claim.conditions().get(WRITES_ACCEPTED)).filter(|it| !it.is_true()) {
        return Some(Diagnosis {
            reason: refused.reason.clone(),
            message: refused.message.clone(),
            is_fault: true,
        });
    }
    if own.is_fault {
        return Some(own);
    }
    if let Some(failure) = &record.failure {
        return Some(Diagnosis::of(failure));
    }
    if let Some(cause) = probed(view, claim, &record).filter(|_| !claim.is_deleting()) {
        return Some(Diagnosis::of(&cause));
    }
    let launched = record.prepared.filter(|_| !claim.is_deleting());
    let began = launched.unwrap_or(stage.since);
    Some(match view.now.duration_since(began) >= OVERDUE {
        true => Diagnosis {
            message: format!("overdue after {}: {}", span(began, view.now), own.message),
            is_fault: true,
            ..own
        },
        false => own,
    })
}

/// The cause for a Node that was Ready and is no longer.
pub fn of_node(node: &Node) -> Option<Diagnosis> {
    let ready = node.condition(READY).filter(|it| it.status != Some(true))?;
    Some(Diagnosis {
        reason: Reason::NodeNotReady.to_string(),
        message: format!(
            "Node {} is not Ready ({}): {}",
            node.name, ready.reason, ready.message
        ),
        is_fault: true,
    })
}

/// The failure of which this launch must show that it is over.
fn probed(view: &ClusterView, claim: &NodeClaim, record: &Record) -> Option<Cause> {
    let of_pool = || view.stored.backoffs.cause(claim.pool()?, view.now);
    let of_offering = || {
        let cause = BoughtFor::of(claim).probe?;
        let has_capacity = cause.reason.is_lack_of_capacity() && record.registered.is_some();
        let message = format!("this machine is a probe, because {}", cause.message);
        (!has_capacity).then_some(Cause { message, ..cause })
    };
    of_pool().or_else(of_offering)
}

//! Summarizes a claim for metrics, `windlass status` and `windlass explain`: its phase, and what it
//! waits for. A phase is coarser than a [`super::ClaimState`], and no decision depends on it.

use jiff::Timestamp;
use kube::ResourceExt;

use super::deadline::requested;
use crate::api::conditions::{
    DRAINED, INITIALIZED, INSTANCE_TERMINATING, LAUNCHED, REGISTERED, VOLUMES_DETACHED,
};
use crate::api::record::{Cause, Record};
use crate::api::{NodeClaim, Reason};
use crate::telemetry::state::ClaimPhase;

pub struct ClaimStage {
    pub phase: ClaimPhase,
    /// What the claim waits for, according to its conditions. `None` once it is Ready.
    pub waits_for: Option<Cause>,
    /// When its node was requested or, if the claim is being deleted, when that began.
    pub since: Timestamp,
}

pub fn stage(claim: &NodeClaim) -> ClaimStage {
    let (record, meta) = (Record::read(claim.annotations()), &claim.metadata);
    let is = |condition| claim.conditions().is_true(condition);
    let waits = |condition, usual, words| {
        let stated = claim.conditions().get(condition);
        let reason = stated
            .and_then(|stated| stated.reason.parse().ok())
            .unwrap_or(usual);
        Some(Cause::new(
            reason,
            stated.map_or(words, |stated| stated.message.as_str()),
        ))
    };
    let (phase, waits_for) = match claim.is_deleting() {
        true if record.drained.is_some() => (
            ClaimPhase::Deleting,
            waits(
                INSTANCE_TERMINATING,
                Reason::AwaitingAzure,
                "its machine is being deleted",
            ),
        ),
        true if is(DRAINED) => (
            ClaimPhase::Draining,
            waits(
                VOLUMES_DETACHED,
                Reason::AwaitingVolumeDetachment,
                "its volumes are being detached",
            ),
        ),
        true => (
            ClaimPhase::Draining,
            waits(DRAINED, Reason::Draining, "its Node is being drained"),
        ),
        false if is(INITIALIZED) => (ClaimPhase::Ready, None),
        false if is(REGISTERED) => (
            ClaimPhase::Initializing,
            waits(INITIALIZED, Reason::NodeNotReady, "its Node is starting"),
        ),
        false if is(LAUNCHED) => (
            ClaimPhase::Registering,
            waits(REGISTERED, Reason::NodeNotFound, "its machine is booting"),
        ),
        false => (
            ClaimPhase::Launching,
            waits(
                LAUNCHED,
                Reason::AwaitingAzure,
                "its machine is being asked for",
            ),
        ),
    };
    let [deleted, created] = [&meta.deletion_timestamp, &meta.creation_timestamp]
        .map(|time| time.as_ref().map(|time| time.0));
    ClaimStage {
        phase,
        waits_for,
        since: deleted
            .or(requested(&record))
            .or(created)
            .unwrap_or_default(),
    }
}

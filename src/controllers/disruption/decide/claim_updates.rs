//! What disruption writes on a claim: its conditions, its hold and its drain deadline. No await, no
//! clock, no lock.

use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::drift::DriftStatus;
use super::hold::Hold;
use super::{hold, last_activity, quiet_from};
use crate::api::conditions::{CONSOLIDATABLE, DRIFTED};
use crate::api::period::after;
use crate::api::record::{self, Cause, Record};
use crate::api::{Condition, ConditionStatus, NodeClaim, NodePool, annotations};

/// `lastPodEventTime` moves in steps of at least this. Decisions use the exact time in memory.
const POD_EVENT_STEP: Duration = Duration::from_secs(10);

/// Sets or clears the claim's `Drifted` condition.
pub fn set_drift(claim: &mut NodeClaim, drift: DriftStatus, now: Timestamp) {
    match drift {
        DriftStatus::Drifted(kind, message) => put(
            claim,
            DRIFTED,
            Some(Condition::new(
                DRIFTED,
                ConditionStatus::True,
                kind,
                message,
            )),
            now,
        ),
        DriftStatus::Current => put(claim, DRIFTED, None, now),
        DriftStatus::Unchanged => {}
    }
}

/// Sets `Consolidatable` and `lastPodEventTime`, given when a pod was last `seen` to come or go.
/// Returns when there will be more to write.
pub fn set_activity(
    claim: &mut NodeClaim,
    pool: &NodePool,
    seen: Option<Timestamp>,
    now: Timestamp,
) -> Option<Timestamp> {
    let quiet = last_activity(claim, seen).and_then(|last| quiet_from(pool, last));
    put(
        claim,
        CONSOLIDATABLE,
        quiet
            .filter(|quiet| *quiet <= now)
            .map(|_| Condition::met(CONSOLIDATABLE)),
        now,
    );
    let stored = &mut claim
        .status
        .as_mut()
        .filter(|_| quiet.is_some())?
        .last_pod_event_time;
    let unwritten = seen
        .and_then(|seen| Timestamp::from_second(seen.as_second()).ok())
        .filter(|seen| Some(*seen) > *stored);
    let due = unwritten.map(|_| stored.map_or(now, |stored| after(stored, POD_EVENT_STEP)));
    if due.is_some_and(|due| due <= now) {
        *stored = unwritten;
    }
    [quiet, due]
        .into_iter()
        .flatten()
        .filter(|at| *at > now)
        .min()
}

/// Stores or clears the claim's hold. A hold that can be read off the cluster leaves the stored one
/// alone, so that a PodDisruptionBudget that opens and closes causes no writes. But any
/// other hold shows that a merge has ended, and a move outdates every stored hold.
pub fn set_hold(claim: &mut NodeClaim, hold: Option<&Hold>) {
    let is_outdated = hold.is_none_or(|it| it.reason.has_move()) || Hold::is_merging(claim);
    match (hold, &mut claim.metadata.annotations) {
        (Some(hold), all) if hold.reason.is_stored() => {
            all.get_or_insert_default()
                .insert(hold::ANNOTATION.into(), hold.encode());
        }
        (_, Some(all)) if is_outdated => _ = all.remove(hold::ANNOTATION),
        _ => {}
    }
}

/// The claim with this drain deadline, unless it has one as early. A drain that is under way for
/// another reason gets the earlier deadline too.
pub fn with_drain_deadline(
    claim: &NodeClaim,
    deadline: Timestamp,
    cause: &Cause,
) -> Option<NodeClaim> {
    if claim
        .drain_deadline()
        .is_some_and(|old| old.as_second() <= deadline.as_second())
    {
        return None;
    }
    let mut hurried = claim.clone();
    hurried.annotations_mut().insert(
        annotations::TERMINATION_TIMESTAMP.into(),
        format!("{deadline:.0}"),
    );
    // The removal is stored in the same write: a claim that got the deadline and then lived on
    // would have its next drain cut short.
    if !claim.is_deleting() {
        let record = Record {
            removal: Some(cause.clone()),
            ..Record::read(claim.annotations())
        };
        hurried
            .annotations_mut()
            .insert(record::ANNOTATION.into(), record.encode());
    }
    Some(hurried)
}

fn put(claim: &mut NodeClaim, kind: &str, condition: Option<Condition>, now: Timestamp) {
    let generation = claim.metadata.generation;
    if let Some(status) = &mut claim.status {
        match condition {
            Some(condition) => status.conditions.set(condition, generation, now),
            None => status.conditions.remove(kind),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::api::Reason;

    #[test]
    fn a_drain_deadline_only_moves_earlier_and_comes_with_the_removal() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let cause = Cause::new(Reason::SpotEviction, "why");
        let first = with_drain_deadline(&NodeClaim::default(), at(100), &cause).unwrap();
        assert_eq!(
            Record::read(first.annotations()).removal.as_ref(),
            Some(&cause)
        );
        for (second, expected) in [(99, Some(at(99))), (100, None), (101, None)] {
            let next = with_drain_deadline(&first, at(second), &cause);
            assert_eq!(next.and_then(|claim| claim.drain_deadline()), expected);
        }
    }

    #[test]
    fn only_a_hold_that_cannot_be_read_off_the_cluster_is_stored() {
        use hold::HoldReason::{Budget, Merging, NothingCheaper, Outgoing, Validating};
        let hold = |reason| Hold {
            reason,
            message: "why".into(),
        };
        let mut claim = NodeClaim::default();
        for (reason, stored) in [
            (Some(Budget), None),
            (Some(NothingCheaper), Some(NothingCheaper)),
            (Some(Budget), Some(NothingCheaper)),
            (None, None),
            (Some(NothingCheaper), Some(NothingCheaper)),
            (Some(Outgoing), None),
            (Some(NothingCheaper), Some(NothingCheaper)),
            (Some(Validating), None),
            (Some(Merging), Some(Merging)),
            (Some(Budget), None),
        ] {
            set_hold(&mut claim, reason.map(hold).as_ref());
            assert_eq!(Hold::stored_on(&claim).map(|hold| hold.reason), stored);
        }
    }
}

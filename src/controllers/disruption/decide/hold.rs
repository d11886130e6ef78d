//! Holds: the reasons why a node is not disrupted, as `windlass explain`, events and the metric
//! `windlass_nodes_held` give them.
//!
//! # Adding a kind of hold
//!
//! Add a variant to [`HoldReason`]. The compiler then asks how it is reported, in
//! [`HoldReason::is_stored`] and [`HoldReason::event`].
//!
//! Return it, with [`HoldReason::because`], from the check that finds it. A rule that reads only
//! the node, its pods or its pool belongs in `protection.rs`. One that needs the daemon's memory
//! belongs in `Search::check_candidate`, and one about savings in `consolidate/simulator.rs`.
//! Cached pods and Nodes are trimmed, so first add to `model` any field that the rule reads. A
//! static pool removes idle nodes without a move, by `is_idle` in `nodepool/decide/replicas.rs`.
//!
//! Add a case to `tests/protection.rs`, a row to `docs/disruption.md`, and a stored hold to the
//! samples in `src/compatibility.rs`.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, IntoStaticStr};

use crate::api::NodeClaim;
use crate::model::Pause;
use crate::scheduling::Unschedulable;

/// The annotation that holds a claim's last stored [`Hold`], as JSON.
pub const ANNOTATION: &str = "windlass.dev/hold";

#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
    Display,
    EnumIter,
    IntoStaticStr,
    Serialize,
    Deserialize,
)]
pub enum HoldReason {
    /// Someone has run `windlass pause`.
    Paused,
    NotInitialized,
    NoPool,
    StaticPool,
    /// The pool's `consolidationPolicy` or `consolidateAfter: Never`, or a field that is not known.
    Policy,
    /// `consolidateAfter` has not passed since a pod came or went.
    RecentPodActivity,
    DoNotDisrupt,
    PodDisruptionBudget,
    PodWithoutController,
    JobRunning,
    /// A workload's pods do not become Ready on the nodes that would replace this one.
    PodsNotReady,
    /// The claim's `terminationGracePeriod` would cut a pod's shutdown short.
    PodStopping,
    /// The pool's disruption budget.
    Budget,
    /// It waits for its wave of a merge that is under way.
    Merging,
    /// Consolidation expects to remove it in a later move.
    Outgoing,
    /// Pods are planned onto the node and have not arrived yet.
    Nominated,
    Validating,
    /// An earlier replacement must be ready first.
    AwaitingCapacity,
    PodsDoNotFit,
    /// Its pods fit elsewhere, but not in every order in which kube-scheduler may bind them.
    TightFit,
    NothingCheaper,
    SpotToSpot,
    /// The saving is too small for `consolidationPolicy: Balanced`.
    NotWorthwhile,
    MoveUndone,
    MoveDidNotDeliver,
    ReplacementsDrift,
    PoolLimits,
    LaunchesSuspended,
}

impl HoldReason {
    /// Whether the hold is written to the claim's [`ANNOTATION`], for `windlass explain` to read.
    pub fn is_stored(self) -> bool {
        use HoldReason::*;
        match self {
            // `explain` works these out from the cluster's objects.
            NotInitialized | NoPool | StaticPool | Policy | RecentPodActivity | DoNotDisrupt
            | PodDisruptionBudget | PodWithoutController | JobRunning | PodsNotReady
            | PodStopping | Budget | Outgoing | Paused => false,
            // These end too soon to be worth a write.
            Nominated | Validating | AwaitingCapacity => false,
            // These take a simulation or the daemon's memory to find.
            PodsDoNotFit | TightFit | NothingCheaper | SpotToSpot | NotWorthwhile | MoveUndone
            | MoveDidNotDeliver | ReplacementsDrift | PoolLimits | LaunchesSuspended | Merging => {
                true
            }
        }
    }

    /// Whether a search has found a move for the node, so that an earlier search's hold is outdated.
    pub fn has_move(self) -> bool {
        matches!(self, Self::Outgoing | Self::Validating)
    }

    /// The reason of the Kubernetes Event that reports the hold on its claim, if it gets one.
    pub fn event(self) -> Option<&'static str> {
        use HoldReason::*;
        match self {
            DoNotDisrupt | PodDisruptionBudget | PodsNotReady | ReplacementsDrift | PoolLimits
            | LaunchesSuspended => Some("DisruptionBlocked"),
            PodWithoutController | JobRunning | PodsDoNotFit | TightFit | NothingCheaper
            | SpotToSpot | NotWorthwhile | MoveUndone | MoveDidNotDeliver => {
                Some("Unconsolidatable")
            }
            NotInitialized | NoPool | StaticPool | Policy | RecentPodActivity | PodStopping
            | Budget | Merging | Outgoing | Nominated | Validating | AwaitingCapacity => None,
            // It is reported once, on the pool.
            Paused => None,
        }
    }

    pub fn because(self, message: impl Into<String>) -> Hold {
        Hold {
            reason: self,
            message: message.into(),
        }
    }
}

/// Why one node stays. The message must not contain a count or a time that changes from pass to
/// pass, because each change to a stored hold is a write.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Hold {
    pub reason: HoldReason,
    pub message: String,
}

impl Hold {
    pub(super) fn paused(pause: &Pause) -> Self {
        HoldReason::Paused.because(pause.to_string())
    }

    pub(super) fn nominated() -> Self {
        HoldReason::Nominated.because("pods are about to be scheduled on it")
    }

    pub(super) fn merging() -> Self {
        HoldReason::Merging.because("it goes in a later wave of a merge that is under way")
    }

    pub(super) fn validating() -> Self {
        HoldReason::Validating.because("it will be removed if it passes a second check shortly")
    }

    pub(super) fn no_node_for(Unschedulable { pod, cause, .. }: &Unschedulable) -> Self {
        HoldReason::PodsDoNotFit.because(format!(
            "pod {} would have no node: {}: {}",
            pod.key(),
            cause.reason,
            cause.message
        ))
    }

    pub fn stored_on(claim: &NodeClaim) -> Option<Self> {
        serde_json::from_str(claim.annotation(ANNOTATION)?).ok()
    }

    /// Whether the claim was last seen waiting for its wave of a merge.
    pub fn is_merging(claim: &NodeClaim) -> bool {
        Self::stored_on(claim).is_some_and(|it| it.reason == HoldReason::Merging)
    }

    pub fn encode(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

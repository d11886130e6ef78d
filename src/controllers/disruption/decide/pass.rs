//! What one disruption pass reads, and what it returns.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::drift::{self, GOAL};
use super::hold::Hold;
use super::report::MoveReport;
use super::settings::{Settings, Switches};
use super::view::{ManagedNodes, PodEvents, name_of, pool_named};
use crate::api::period::after;
use crate::api::record::{Cause, REPLACES};
use crate::api::{MoveReason, NodeClaim};
use crate::model::{DoNotDisrupt, Pod, Snapshot};
use crate::scheduling::{Bill, ClaimQuotes, Launch, Market, Options, place_buffers};

/// Everything that a pass reads.
pub struct DisruptionInputs<'a> {
    pub snapshot: &'a Snapshot,
    /// Sizes and prices. Until they have been read, only empty nodes are removed.
    pub market: Option<&'a Market>,
    pub options: &'a Options,
    /// The claims that provisioning has recently planned pending pods onto.
    pub nominated: &'a HashSet<String>,
    pub pod_events: &'a PodEvents,
    pub settings: &'a Settings,
    pub switches: Switches,
    /// Gives the name for a new claim in the given pool.
    pub new_name: &'a dyn Fn(&str) -> String,
    pub now: Timestamp,
}

impl<'a> DisruptionInputs<'a> {
    /// What the claims that are not leaving cost. Until prices have been read, each has the price
    /// that it was launched at.
    pub fn bill(&self) -> Bill {
        let (snapshot, unread) = (self.snapshot, Market::default());
        let quotes = ClaimQuotes::new(
            self.market.unwrap_or(&unread),
            &snapshot.pools,
            &snapshot.classes,
        );
        quotes.bill(
            snapshot
                .claims
                .iter()
                .map(|it| &**it)
                .filter(|it| it.is_staying()),
        )
    }

    /// The cluster, with each node that has room for a buffer known as such.
    pub(super) fn view(&self) -> ManagedNodes<'a> {
        let unread = Market::default();
        let placed = place_buffers(
            self.snapshot,
            self.market.unwrap_or(&unread),
            self.options,
            self.now,
        );
        let mut view = ManagedNodes::new(self.snapshot, self.pod_events, self.now);
        for it in placed {
            if let Some(managed) = view.nodes.get_mut(it.target()) {
                managed.has_buffer = true;
            }
        }
        view
    }
}

/// A write for the controller to make. If it fails, the next pass asks again or undoes the move.
#[derive(Debug)]
pub enum DisruptionWrite {
    /// Taint the claim's Node and set `DisruptionReason`.
    Mark(String, Cause),
    /// Remove that taint and condition.
    Unmark(String),
    /// Put the taint of an [outgoing](super::outgoing) node on the claim's Node, or take it off.
    SetOutgoing(String, bool),
    Launch(Box<Replacement>),
    /// Delete the claim. The list holds the UID and protection of each pod that the pass saw on the
    /// Node; the controller first checks it against the API server.
    Remove(String, Cause, Vec<(String, DoNotDisrupt)>),
    /// Evict one pod from the claim's Node, after the same check.
    Evict(String, Arc<Pod>, Vec<(String, DoNotDisrupt)>),
}

impl DisruptionWrite {
    /// The name of the claim that it writes or creates.
    pub fn claim(&self) -> &str {
        match self {
            Self::Mark(name, _) | Self::Unmark(name) | Self::Remove(name, ..) => name,
            Self::Evict(name, ..) | Self::SetOutgoing(name, _) => name,
            Self::Launch(new) => new.name(),
        }
    }
}

/// Something that happened to a move, to be published as events, logs and metrics.
#[derive(Debug)]
pub enum DisruptionEvent {
    /// A consolidation was found, and will be validated after a wait.
    Proposed(MoveReport),
    /// A proposed consolidation failed its validation.
    Rejected(MoveReport, Hold),
    Begun(MoveReport),
    /// The move's old nodes have been deleted.
    Done(MoveReport),
    Undone(MoveReport, String),
    /// A pause has called the move off.
    Paused(MoveReport, String),
    /// A consolidation finished, but its pods then needed another node.
    NotDelivered(MoveReport, String),
    /// Drifted nodes of this pool are no longer replaced, for this reason.
    DriftStopped(String, String),
}

/// The result of one pass.
#[derive(Default)]
pub struct DisruptionPass {
    pub writes: Vec<DisruptionWrite>,
    pub events: Vec<DisruptionEvent>,
    /// Why each node stays, by claim. `None` clears a node's hold. A node that this pass did not
    /// examine is absent.
    pub holds: BTreeMap<String, Option<Hold>>,
    /// For each pool and reason: how many nodes the budgets allow in all, and how many count against them.
    pub budgets: Vec<(String, MoveReason, usize, usize)>,
    /// By reason: how many nodes were candidates, before budgets and simulations.
    pub eligible: BTreeMap<MoveReason, usize>,
    /// Pods that do not fit beside the pod that they need, and what is done about it or why not.
    pub stranded: Vec<(Arc<Pod>, String)>,
    /// Whether the pass searched for a consolidation.
    pub searched: bool,
    /// When to make the next pass, if nothing changes sooner.
    pub recheck_at: Option<Timestamp>,
}

impl DisruptionPass {
    /// Asks for another pass no later than `at`, unless that time has passed.
    pub(super) fn recheck(&mut self, at: Timestamp, now: Timestamp) {
        if at > now {
            self.recheck_at = Some(self.recheck_at.map_or(at, |known| known.min(at)));
        }
    }

    pub(super) fn recheck_after(&mut self, delay: Duration, now: Timestamp) {
        self.recheck(after(now, delay), now);
    }
}

/// A claim to create for the pods of a node that is being removed.
#[derive(Debug)]
pub struct Replacement {
    pub claim: NodeClaim,
    pub launch: Launch,
}

impl Replacement {
    pub(super) fn new(
        launch: Launch,
        reason: MoveReason,
        inputs: &DisruptionInputs,
    ) -> Option<Self> {
        let pool = pool_named(inputs.snapshot, &launch.pool)?;
        let mut claim = launch.claim(pool, &(inputs.new_name)(&launch.pool));
        claim.annotations_mut().extend([
            (REPLACES.into(), reason.to_string()),
            (GOAL.into(), drift::goal(pool, inputs.snapshot)),
        ]);
        Some(Self { claim, launch })
    }

    pub(super) fn name(&self) -> &str {
        name_of(&self.claim.metadata)
    }
}

//! One move: the nodes that it removes, their replacements, and where their pods should go.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use jiff::Timestamp;
use kube::ResourceExt;

use super::pass::Replacement;
use super::report::{Method, MoveReport, MovedNode};
use super::stranded::Pair;
use super::view::{ManagedNode, ManagedNodes};
use super::waves::Waves;
use crate::api::record::{Cause, Record};
use crate::api::text::counted;
use crate::api::{MoveReason, Resources};
use crate::model::{Pause, Pod};
use crate::scheduling::Placement;

pub(super) struct Move {
    pub report: MoveReport,
    /// The claims, new or existing, that will take its pods. The move waits until all are
    /// initialized.
    pub destinations: BTreeSet<String>,
    /// For each moved workload: the Nodes and new claims that its pods are planned onto.
    pub workloads: HashMap<String, BTreeSet<String>>,
    /// The requests of the moved pods, by the claim (or, without one, the Node) that they are
    /// planned onto.
    pub planned_requests: BTreeMap<String, Resources>,
    /// The requests of all pods in the cluster when the move began.
    pub demand: Resources,
    /// The utilization of its first node's pool when the move began.
    pub utilization: f64,
    /// The replacements that have not been created yet. They wait for any marks that are due.
    pub unlaunched: Vec<Replacement>,
    /// Since when its nodes are to be marked. A taint would close a buffer's room, so for a node that
    /// has some this is `None` until the replacements are ready.
    pub marks_due: Option<Timestamp>,
    /// Whether its latest validation allowed the old nodes to be deleted.
    pub may_remove: bool,
    /// Set if it evicts one pod, and removes no node.
    pub relocation: Option<Relocation>,
    /// Set if its nodes go a few at a time.
    pub waves: Option<Waves>,
}

pub(super) struct Relocation {
    pub pair: Pair,
    /// How many pods of the leader's workload had a node when the move began.
    pub replicas: usize,
    /// When the eviction was first asked for.
    pub asked: Option<Timestamp>,
}

impl Move {
    pub fn new(method: Method, why: String, leaving: Vec<MovedNode>, now: Timestamp) -> Self {
        let report = MoveReport {
            method,
            why,
            decided: now,
            leaving,
            arriving: Vec::new(),
            pods: Vec::new(),
        };
        Self {
            report,
            destinations: BTreeSet::new(),
            workloads: HashMap::new(),
            planned_requests: BTreeMap::new(),
            demand: Resources::default(),
            utilization: 0.0,
            unlaunched: Vec::new(),
            marks_due: Some(now),
            may_remove: false,
            relocation: None,
            waves: None,
        }
    }

    /// Records where the pods are planned to go: onto existing nodes, and onto `replacements`.
    pub fn assign_pods(&mut self, placed: &[Placement], replacements: Vec<Replacement>) {
        placed
            .iter()
            .for_each(|it| self.add_pod(&it.pod, it.claim.as_deref(), it.node.as_deref()));
        for new in &replacements {
            self.report
                .arriving
                .push(MovedNode::arriving(new.name(), &new.launch));
            self.destinations.insert(new.name().into());
            new.launch
                .pods
                .iter()
                .for_each(|pod| self.add_pod(pod, Some(new.name()), None));
        }
        self.unlaunched = replacements;
    }

    /// Records that `pod` is planned onto a claim, a Node, or both.
    fn add_pod(&mut self, pod: &Pod, claim: Option<&str>, node: Option<&str>) {
        let place = node.or(claim).unwrap_or_default();
        self.report.pods.push((pod.key(), place.into()));
        self.workloads
            .entry(pod.workload())
            .or_default()
            .insert(place.into());
        self.destinations.extend(claim.map(Into::into));
        *self
            .planned_requests
            .entry(claim.unwrap_or(place).into())
            .or_default() += &pod.shape.requests;
    }

    /// The nodes that it removes now: all of them, or those of the current wave.
    pub fn wave(&self) -> impl Iterator<Item = &MovedNode> {
        let all = self.report.leaving.iter();
        all.filter(|moved| {
            self.waves
                .as_ref()
                .is_none_or(|it| it.current.contains(&moved.claim))
        })
    }

    /// Why the nodes of [`Self::wave`] go.
    pub fn cause(&self) -> Cause {
        let Some(waves) = &self.waves else {
            return self.report.cause();
        };
        let left = counted(waves.queued.len(), "node");
        let (why, number) = (&self.report.why, waves.number);
        let whole = MoveReport {
            why: format!(
                "{why}. This is wave {number} of a merge, with {left} still to go. The whole merge"
            ),
            pods: Vec::new(),
            ..self.report.clone()
        };
        whole.cause()
    }

    /// When it began, or its current wave.
    pub fn began(&self) -> Timestamp {
        self.waves
            .as_ref()
            .map_or(self.report.decided, |it| it.began)
    }

    /// The nodes that it removes now and that are not being deleted yet.
    pub fn remaining_nodes<'v, 'a>(
        &self,
        view: &'v ManagedNodes<'a>,
    ) -> impl Iterator<Item = &'v ManagedNode<'a>> {
        self.wave()
            .filter_map(|moved| view.nodes.get(&*moved.claim))
            .filter(|managed| !managed.is_deleting())
    }

    pub fn is_marked(&self, view: &ManagedNodes) -> bool {
        self.remaining_nodes(view).all(ManagedNode::is_marked)
    }

    /// Whether the removal of one of its claims has been written. Until then the move can be
    /// undone.
    pub fn is_past_undoing(&self, view: &ManagedNodes) -> bool {
        let is_removed = |moved: &MovedNode| {
            view.claims.get(&*moved.claim).is_none_or(|claim| {
                claim.is_deleting() || Record::read(claim.annotations()).removal.is_some()
            })
        };
        self.may_remove && self.wave().any(is_removed)
    }

    /// The pause that calls it off, if one covers a node of it and no pod has been touched yet.
    pub fn stopped_by<'a>(&self, view: &ManagedNodes<'a>) -> Option<&'a Pause> {
        let pause = self.remaining_nodes(view).find_map(|it| it.pause)?;
        let has_evicted = (self.relocation.as_ref()).is_some_and(|it| it.asked.is_some());
        (!has_evicted && !self.is_past_undoing(view)).then_some(pause)
    }

    /// Its report, less the nodes that earlier waves have removed.
    pub fn into_unfinished(mut self, view: &ManagedNodes) -> MoveReport {
        let stays = |moved: &MovedNode| {
            view.nodes
                .get(&*moved.claim)
                .is_some_and(|it| !it.is_leaving())
        };
        if self.waves.is_some() && self.report.leaving.iter().any(stays) {
            self.report.leaving.retain(stays);
        }
        self.report
    }

    /// Drops from the move the nodes that have become protected, or that were empty and now have a
    /// pod.
    pub fn spare_protected(&mut self, view: &ManagedNodes) {
        let reason = self.report.method.reason();
        let staying = self
            .remaining_nodes(view)
            .filter(|managed| managed.claim.is_staying());
        let spared = staying.filter(|managed| {
            managed.check_unprotected(reason, view.now).is_err()
                || (reason == MoveReason::Empty && !managed.is_empty())
        });
        let spared: HashSet<_> = spared.map(|managed| managed.name).collect();
        (self.report.leaving).retain(|moved| !spared.contains(&*moved.claim));
    }
}

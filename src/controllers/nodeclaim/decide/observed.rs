//! What the controller observes about a claim before each decision.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::api::record::Cause;
use crate::api::{NodePool, OfferingKey};
use crate::catalog::InstanceType;
use crate::controllers::garbage::decide::Crds;
use crate::model::Node;
use crate::provider::{Instance, InstanceStatus};
use crate::telemetry::TraceContext;

/// Everything that a decision reads besides the claim.
#[derive(Clone)]
pub struct Observed {
    /// The claim's machine or plain VM, whether or not it exists yet. An error says why the claim
    /// names none in this cluster.
    pub instance: Result<Instance, String>,
    /// What the provider knows of that instance.
    pub machine: InstanceStatus,
    /// The provider ID that the claim, its machine or its Node gives.
    pub provider_id: Option<String>,
    /// Why the claim's machine cannot be requested, if it cannot.
    pub obstacle: Option<Obstacle>,
    /// For an unprepared claim: what to store on it.
    pub preparation: Option<Preparation>,
    /// For a claim that is about to be launched: its size, as the catalogue has it.
    pub expected: Option<InstanceType>,
    /// Whether the claim was made for pending pods, and the last plan put none on it.
    pub is_unneeded: bool,
    /// The Nodes with its provider ID.
    pub nodes: Vec<Arc<Node>>,
    /// The machine's Node while that has no provider ID yet.
    pub booting: Option<Arc<Node>>,
    /// Whether the API server confirms that the Node which the claim names does not exist.
    pub node_is_gone: bool,
    /// Whether its Node has pods other than DaemonSet and mirror pods.
    pub has_workload: bool,
    /// For a claim that is about to be removed: whether it ever had such a pod, if that is known.
    pub had_pod: Option<bool>,
    /// The NodePool that the claim's label names.
    pub pool: Option<Arc<NodePool>>,
    /// For a claim that someone else has just deleted: the CRDs, or why they cannot be read.
    pub crds: Option<Result<Crds, Cause>>,
    /// Names the volumes that are still attached to its Node, if any are.
    pub volumes: Option<Cause>,
    /// Whether the stored status has `Launched` and the provider ID, which other controllers need
    /// to match the claim with its Node.
    pub is_matchable: bool,
    /// The writes whose last attempt failed, other than by a conflict.
    pub failures: BTreeMap<WriteKind, WriteFailure>,
    /// The result of this pass's drain step, once it has run.
    pub drain: Option<DrainStep>,
    /// Whether this pass has already released the claim's Nodes.
    pub nodes_released: bool,
    /// A fresh trace context, in case this decision begins a launch or a removal.
    pub new_trace: TraceContext,
}

impl Observed {
    /// Why this kind of write was last refused, if it was.
    pub fn refusal(&self, write: WriteKind) -> Option<&Cause> {
        match self.failures.get(&write)? {
            WriteFailure::Refused(cause) => Some(cause),
            WriteFailure::Other => None,
        }
    }
}

/// Why a claim's machine cannot be requested.
#[derive(Clone, Debug)]
pub enum Obstacle {
    /// Azure or the class has not been read yet.
    NotYet(Cause),
    /// Waiting will not help.
    Lasting(Cause),
}

/// What to store on a claim that someone else made.
#[derive(Clone, Debug)]
pub struct Preparation {
    pub labels: BTreeMap<String, String>,
    pub price: Option<f64>,
    /// What its machine is or will be. `None` for a plain VM.
    pub offering: Option<OfferingKey>,
}

/// The result of one step of a drain.
#[derive(Clone, Debug, PartialEq)]
pub enum DrainStep {
    Waiting(Cause),
    Done,
}

/// The kinds of write to Kubernetes that a claim needs. Each can be refused separately.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum WriteKind {
    NodePatch,
    NodeTaint,
    NodeCordon,
    /// Evictions, and the deletes of pods at the drain's deadline.
    Eviction,
    /// The Node's finalizer and its delete.
    NodeRelease,
    ClaimDelete,
    /// Annotations, labels, owners and the finalizer.
    ClaimMetadata,
    ClaimStatus,
}

#[derive(Clone, Debug, PartialEq)]
pub enum WriteFailure {
    /// An admission policy or RBAC refused the write, with this message.
    Refused(Cause),
    /// Any other error, which may be transient.
    Other,
}

//! A Pod. Its labels and its [`PodShape`] are shared with the pods that have the same, to save memory.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;

use super::metadata::{name_of, namespace_of};
use super::requirements::Labels;
use super::{Owner, PodShape, Taint};
use crate::api::intern::Interner;
use crate::api::{annotations, parse_duration, taints};

static SHAPES: Interner<PodShape> = Interner::new();
static LABELS: Interner<Labels> = Interner::new();

#[derive(Clone, Debug, PartialEq)]
pub struct Pod {
    pub name: String,
    pub uid: String,
    /// Kept out of the shape, because the pods of a StatefulSet or an indexed Job differ only in
    /// their labels.
    pub labels: Arc<Labels>,
    pub shape: Arc<PodShape>,
    /// The PersistentVolumeClaims that it mounts, generic ephemeral volumes included.
    pub volume_claims: Box<[String]>,
    /// How many `azureDisk` volumes its spec names without a claim.
    pub inline_disks: usize,
    pub node_name: Option<String>,
    pub phase: PodPhase,
    pub ready: bool,
    /// Set while kube-scheduler says that no node fits.
    pub unschedulable_since: Option<Timestamp>,
    /// The node on which kube-scheduler is preempting other pods for this one.
    pub nominated_node: Option<String>,
    pub created: Option<Timestamp>,
    pub started: Option<Timestamp>,
    /// The deletion timestamp: when its grace period ends.
    pub deleted: Option<Timestamp>,
    pub do_not_disrupt: DoNotDisrupt,
    pub deletion_cost: i32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PodPhase {
    Pending,
    Running,
    /// Succeeded or Failed.
    Finished,
}

/// The `karpenter.sh/do-not-disrupt` annotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DoNotDisrupt {
    No,
    Always,
    /// Counted from the pod's start.
    For(Duration),
    /// Neither `true`, `false` nor a duration. It protects nothing, and gets a warning.
    Invalid,
}

impl Pod {
    pub fn from_api(pod: &core::Pod) -> Self {
        let (meta, status) = (&pod.metadata, pod.status.as_ref());
        let no_spec = core::PodSpec::default();
        let spec = pod.spec.as_ref().unwrap_or(&no_spec);
        let name = name_of(meta);
        let labels = meta.labels.clone().unwrap_or_default();
        let annotation = |key: &str| {
            meta.annotations
                .as_ref()
                .and_then(|all| all.get(key))
                .map(String::as_str)
        };
        let condition = |kind: &str| {
            status?
                .conditions
                .as_ref()?
                .iter()
                .find(|condition| condition.type_ == kind)
        };
        let created = meta.creation_timestamp.as_ref().map(|time| time.0);
        let shape = PodShape {
            owner: Owner::of(meta),
            ..PodShape::new(namespace_of(meta), &labels, spec, status)
        };
        Self {
            uid: meta
                .uid
                .clone()
                .unwrap_or_else(|| format!("{}/{name}", shape.namespace)),
            labels: LABELS.share(labels),
            shape: SHAPES.share(shape),
            volume_claims: (spec.volumes.iter().flatten())
                .filter_map(|volume| match &volume.persistent_volume_claim {
                    Some(source) => Some(source.claim_name.clone()),
                    None => volume
                        .ephemeral
                        .as_ref()
                        .map(|_| format!("{name}-{}", volume.name)),
                })
                .collect(),
            inline_disks: (spec.volumes.iter().flatten())
                .filter(|volume| volume.azure_disk.is_some())
                .count(),
            name,
            node_name: spec.node_name.clone().filter(|name| !name.is_empty()),
            phase: match status.and_then(|status| status.phase.as_deref()) {
                Some("Succeeded" | "Failed") => PodPhase::Finished,
                Some("Running" | "Unknown") => PodPhase::Running,
                _ => PodPhase::Pending,
            },
            ready: condition("Ready").is_some_and(|ready| ready.status == "True"),
            unschedulable_since: condition("PodScheduled")
                .filter(|scheduled| {
                    scheduled.status == "False"
                        && scheduled.reason.as_deref() == Some("Unschedulable")
                })
                .map(|scheduled| {
                    scheduled
                        .last_transition_time
                        .as_ref()
                        .map(|time| time.0)
                        .or(created)
                        .unwrap_or_default()
                }),
            nominated_node: status
                .and_then(|status| status.nominated_node_name.clone())
                .filter(|name| !name.is_empty()),
            created,
            started: status
                .and_then(|status| status.start_time.as_ref())
                .map(|time| time.0),
            deleted: meta.deletion_timestamp.as_ref().map(|time| time.0),
            do_not_disrupt: match annotation(annotations::DO_NOT_DISRUPT) {
                None | Some("false") => DoNotDisrupt::No,
                Some("true") => DoNotDisrupt::Always,
                Some(text) => parse_duration(text).map_or(DoNotDisrupt::Invalid, DoNotDisrupt::For),
            },
            deletion_cost: annotation("controller.kubernetes.io/pod-deletion-cost")
                .and_then(|cost| cost.parse().ok())
                .unwrap_or(0),
        }
    }

    pub fn namespace(&self) -> &str {
        &self.shape.namespace
    }

    /// `namespace/name`.
    pub fn key(&self) -> String {
        format!("{}/{}", self.namespace(), self.name)
    }

    /// Whether it is a DaemonSet's pod or a mirror pod, which comes and goes with its node.
    pub fn belongs_to_node(&self) -> bool {
        matches!(self.shape.owner, Owner::DaemonSet(_) | Owner::Node)
    }

    /// The buffer that it stands for, as `namespace/name`, if it is no real pod.
    pub fn buffer(&self) -> Option<&str> {
        match &self.shape.owner {
            Owner::Buffer(key) => Some(key),
            _ => None,
        }
    }

    /// Whether it is neither finished nor terminating.
    pub fn is_active(&self) -> bool {
        self.phase != PodPhase::Finished && self.deleted.is_none()
    }

    /// Whether the pod or its replacement needs another node when its own goes. A StatefulSet
    /// creates the replacement only once the old pod is gone, so its terminating pods still count.
    pub fn is_movable(&self) -> bool {
        !self.belongs_to_node()
            && self.phase != PodPhase::Finished
            && (self.deleted.is_none() || self.shape.owner == Owner::StatefulSet)
    }

    /// Whether it is movable and has a controller that will replace it.
    pub fn has_successor(&self) -> bool {
        self.is_movable() && self.shape.owner != Owner::None
    }

    /// Whether it has been deleted and is still within its grace period.
    pub fn is_stopping(&self, now: Timestamp) -> bool {
        self.phase != PodPhase::Finished && self.deleted.is_some_and(|end| now < end)
    }

    /// A name shared by the pods that replace one another: the namespace and name, less the suffix
    /// that the controller adds.
    pub fn workload(&self) -> String {
        let stem = (self.name.rsplit_once('-')).filter(|_| self.shape.owner != Owner::None);
        let stem = stem.map_or(&*self.name, |(stem, _)| stem);
        format!("{}/{stem}", self.namespace())
    }

    /// The workload as its user names it: a Deployment, and not its current ReplicaSet.
    pub fn workload_name(&self) -> String {
        let workload = self.workload();
        let hash = self.labels.get("pod-template-hash");
        let deployment = hash.and_then(|hash| workload.strip_suffix(hash)?.strip_suffix('-'));
        deployment.unwrap_or(&workload).to_owned()
    }

    /// Whether kube-scheduler has found it unschedulable, and a new node could help.
    pub fn needs_node(&self) -> bool {
        self.unschedulable_since.is_some()
            && self.node_name.is_none()
            && self.nominated_node.is_none()
            && self.is_active()
            && !self.belongs_to_node()
    }

    /// Whether do-not-disrupt keeps it from being evicted at `now`.
    pub fn is_protected(&self, now: Timestamp) -> bool {
        self.is_active() && self.asks_for_protection(now)
    }

    /// Whether do-not-disrupt keeps its node from being disrupted. That also holds while the pod
    /// shuts down.
    pub fn protects_node(&self, now: Timestamp) -> bool {
        (self.is_active() || self.is_stopping(now)) && self.asks_for_protection(now)
    }

    /// Whether its do-not-disrupt annotation is in force. A duration does not begin to run until
    /// the pod has started.
    fn asks_for_protection(&self, now: Timestamp) -> bool {
        match self.do_not_disrupt {
            DoNotDisrupt::No | DoNotDisrupt::Invalid => false,
            DoNotDisrupt::Always => true,
            DoNotDisrupt::For(span) => self
                .started
                .and_then(|start| start.checked_add(span).ok())
                .is_none_or(|end| now < end),
        }
    }

    /// Whether the pod or its replacement can be scheduled onto a Node that is being drained.
    pub fn tolerates_drain(&self) -> bool {
        self.tolerates(&Taint::from_api(&taints::disrupted()))
    }

    pub fn tolerates(&self, taint: &Taint) -> bool {
        self.shape
            .tolerations
            .iter()
            .any(|toleration| toleration.tolerates(taint))
    }
}

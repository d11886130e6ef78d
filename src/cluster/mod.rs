//! The daemon's view of the cluster: one watch and cache per kind, trimmed to what decisions read.
//!
//! Controllers read from [`Cluster`] and never list. They learn of changes through listeners, which
//! only put keys on queues: every pass then reads the current state, so a missed or merged event is
//! harmless. A part that needs another kind, or a label selector, makes a [`WatchCache`].
//!
//! | File | Job |
//! |---|---|
//! | `stream` | Lists and watches one kind, with backoff |
//! | `store` | Holds the objects of one kind, and applies the watch's events to them |
//! | `kinds`, `watch`, `trimmed` | Which kinds [`Cluster`] keeps, and the task that follows each |
//! | `unread` | The fields that are skipped while parsing |
//! | `read`, `cached_list` | One list of everything, for commands |
//! | `watch_cache` | A watch and its store, apart from [`Cluster`] |
//! | `write`, `events` | Guarded writes, and Kubernetes Events |
//! | `queue` | The controllers' work queue |

mod cached_list;
pub mod events;
mod kinds;
pub mod queue;
mod read;
mod store;
mod stream;
mod trimmed;
mod unread;
mod watch;
mod watch_cache;
pub mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use self::read::Extras;
use k8s_openapi::api::core::v1::ConfigMap;
pub use kinds::written_by_karpenter;
use kube::Resource;
use parking_lot::RwLock;
pub use store::{Delta, Store};
use store::{ObjectVersion, UpdateSource};
pub use watch_cache::WatchCache;

use crate::api::{AksNodeClass, CapacityBuffer, Commitment, NodeClaim, NodeOverlay, NodePool};
use crate::model::{
    Admission, CsiNode, DaemonSet, LimitRange, Namespace, Node, Pauses, Pdb, Pod, RuntimeClass,
    Service, Snapshot, StorageClass, Volume, VolumeAttachment, VolumeClaim, Workload,
};

/// Something that decisions read has changed.
pub enum Change {
    Pod(Delta<Pod>),
    Node(Delta<Node>),
    Claim(Delta<NodeClaim>),
    Pool(Delta<NodePool>),
    Class(Delta<AksNodeClass>),
    Attachment(Delta<VolumeAttachment>),
    Overlay,
    Commitment,
    Buffer,
    Workload,
    Pdb,
    Pause,
    /// A DaemonSet, a namespace, or something about storage or admission.
    Other,
}

type Listener = Box<dyn Fn(&Cluster, &Change) + Send + Sync>;

pub struct Cluster {
    pub pods: Store<Pod>,
    pub nodes: Store<Node>,
    pub claims: Store<NodeClaim>,
    pub pools: Store<NodePool>,
    pub classes: Store<AksNodeClass>,
    pub daemon_sets: Store<DaemonSet>,
    pub pdbs: Store<Pdb>,
    pub volume_claims: Store<VolumeClaim>,
    pub overlays: Store<NodeOverlay>,
    pub commitments: Store<Commitment>,
    pub buffers: Store<CapacityBuffer>,
    /// Empty unless [`Self::watch_pauses`] runs.
    pauses: Store<Pauses>,
    limit_ranges: Store<LimitRange>,
    runtime_classes: Store<RuntimeClass>,
    deployments: Store<Workload>,
    stateful_sets: Store<Workload>,
    replica_sets: Store<Workload>,
    replication_controllers: Store<Workload>,
    pod_templates: Store<Workload>,
    services: Store<Service>,
    /// Whether to watch Services and every kind of workload, and not only those that buffers name.
    watches_workloads: bool,
    namespaces: Store<Namespace>,
    volumes: Store<Volume>,
    storage_classes: Store<StorageClass>,
    csi_nodes: Store<CsiNode>,
    attachments: Store<VolumeAttachment>,
    listeners: RwLock<Vec<Listener>>,
    /// The kinds that have not been listed yet, each with its last error.
    unsynced: tokio::sync::watch::Sender<BTreeMap<String, String>>,
    /// The optional kinds that we may not list, each with the refusal.
    forbidden: RwLock<BTreeMap<String, String>>,
    /// When every watch was last told to begin again with a list.
    relist: tokio::sync::watch::Sender<tokio::time::Instant>,
    /// Wakes the watches that wait for a buffer to need them.
    buffers_changed: tokio::sync::watch::Sender<()>,
    /// For each kind, a time before its last complete list began.
    listed_since: tokio::sync::watch::Sender<BTreeMap<String, Option<tokio::time::Instant>>>,
    /// When a list or a watch last failed to start.
    refused_at: RwLock<Option<tokio::time::Instant>>,
}

impl Cluster {
    pub fn new(watches_workloads: bool) -> Self {
        Self {
            watches_workloads,
            overlays: Store::new().written(),
            commitments: Store::new().written(),
            buffers: Store::new().written(),
            pauses: Store::new(),
            limit_ranges: Store::new(),
            runtime_classes: Store::new(),
            deployments: Store::new(),
            stateful_sets: Store::new(),
            replica_sets: Store::new(),
            replication_controllers: Store::new(),
            pod_templates: Store::new(),
            services: Store::new(),
            pods: Store::new().indexed(|pod: &Pod| pod.node_name.clone()),
            nodes: Store::new()
                .written()
                .indexed(|node: &Node| node.provider_id.as_deref().map(str::to_lowercase)),
            claims: Store::new()
                .written()
                .indexed(|claim: &NodeClaim| claim.provider_id().map(str::to_lowercase)),
            pools: Store::new().written(),
            classes: Store::new().written(),
            daemon_sets: Store::new(),
            pdbs: Store::new(),
            volume_claims: Store::new(),
            namespaces: Store::new(),
            volumes: Store::new(),
            storage_classes: Store::new(),
            csi_nodes: Store::new(),
            attachments: Store::new()
                .indexed(|attachment: &VolumeAttachment| Some(attachment.node_name.clone())),
            listeners: RwLock::default(),
            unsynced: Default::default(),
            forbidden: RwLock::default(),
            relist: tokio::sync::watch::Sender::new(tokio::time::Instant::now()),
            buffers_changed: Default::default(),
            listed_since: Default::default(),
            refused_at: RwLock::default(),
        }
    }

    /// Calls `listener` after each change from now on. It must be quick and must not write.
    pub fn on_change(&self, listener: impl Fn(&Self, &Change) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

    /// Drops every listener, once the controllers that added them have stopped.
    pub fn clear_listeners(&self) {
        self.listeners.write().clear();
    }

    /// Lengthens `delay` by as much again for each 1,000 claims. Work that looks at every claim,
    /// and waits this long for changes to gather, then takes about the same share of a core in any
    /// cluster.
    pub fn scaled_delay(&self, delay: std::time::Duration) -> std::time::Duration {
        delay.mul_f64(1.0 + self.claims.size() as f64 / 1000.0)
    }

    fn notify_listeners(&self, change: Change) {
        if let Change::Node(Delta {
            old: Some(old),
            new: Some(new),
        }) = &change
            && old.same_as(new)
        {
            return;
        }
        if let Change::Buffer = change {
            self.buffers_changed.send_replace(());
        }
        for listener in self.listeners.read().iter() {
            listener(self, &change);
        }
    }

    /// Waits until every watched kind has been listed.
    pub async fn synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.unsynced.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    /// Lists every kind again, and waits however long that takes. The view then holds all that
    /// was written before the call. A watch cannot tell that it has fallen behind, and a new leader
    /// with such a watch would buy again what its predecessor has just bought.
    pub async fn catch_up(&self) {
        let asked = tokio::time::Instant::now();
        self.relist.send_replace(asked);
        let mut listed = self.listed_since.subscribe();
        // The sender lives as long as `self`.
        let _ = listed
            .wait_for(|kinds| kinds.values().all(|since| *since >= Some(asked)))
            .await;
    }

    /// Whether some kind's cache may be out of date, because its list or watch was refused. A watch
    /// that resumes sends nothing until an object changes, so a failure counts until a retry would
    /// have failed again.
    pub fn is_stale(&self) -> bool {
        self.refused_at
            .read()
            .is_some_and(|at| at.elapsed() < stream::LONGEST_RETRY)
    }

    /// Why the view is not complete yet; empty once it is.
    pub fn blockers(&self) -> Vec<String> {
        self.unsynced
            .borrow()
            .iter()
            .map(|(kind, why)| format!("{kind}: {why}"))
            .collect()
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            claims: self.claims.all(),
            nodes: self.nodes.all(),
            pools: self.pools.all(),
            classes: self.classes.all(),
            daemon_sets: self.daemon_sets.all(),
            pdbs: self.pdbs.all(),
            namespaces: self.namespaces.all(),
            volume_claims: self.volume_claims.all(),
            volumes: self.volumes.all(),
            storage_classes: self.storage_classes.all(),
            csi_nodes: self.csi_nodes.all(),
            pods: self.pods.all(),
            overlays: self.overlays.all(),
            commitments: self.commitments.all(),
            buffers: self.buffers.all(),
            admission: self.admission(),
            pauses: self.pauses(),
            workloads: self.workloads(),
            services: self.services.all(),
            buffer_pods: Vec::new(),
        }
    }

    pub fn pauses(&self) -> Arc<Pauses> {
        match self.knows(&ConfigMap::kind(&())) {
            Err(Some(_)) => Arc::new(Pauses::forbidden()),
            _ => self.pauses.all().pop().unwrap_or_default(),
        }
    }

    pub fn admission(&self) -> Admission {
        Admission {
            limit_ranges: self.limit_ranges.all(),
            runtime_classes: self.runtime_classes.all(),
        }
    }

    pub fn workloads(&self) -> Vec<Arc<Workload>> {
        let stores = [
            &self.deployments,
            &self.stateful_sets,
            &self.replica_sets,
            &self.replication_controllers,
            &self.pod_templates,
        ];
        stores.into_iter().flat_map(Store::all).collect()
    }

    /// Whether the objects of this kind are known; `Some` of why not, if that will last.
    pub fn knows(&self, kind: &str) -> Result<(), Option<String>> {
        match self.forbidden.read().get(kind) {
            Some(refusal) => Err(Some(refusal.clone())),
            None if self.unsynced.borrow().contains_key(kind) => Err(None),
            None => Ok(()),
        }
    }

    pub fn pods_on(&self, node: &str) -> Vec<Arc<Pod>> {
        self.pods.find(node)
    }

    pub fn attachments_on(&self, node: &str) -> Vec<Arc<VolumeAttachment>> {
        self.attachments.find(node)
    }

    /// The Nodes with this provider ID, whatever its letter case. More than one is a fault.
    pub fn nodes_of(&self, provider_id: &str) -> Vec<Arc<Node>> {
        self.nodes.find(&provider_id.to_lowercase())
    }

    pub fn node_of(&self, claim: &NodeClaim) -> Option<Arc<Node>> {
        self.nodes_of(claim.provider_id()?).into_iter().next()
    }

    pub fn claim_of(&self, node: &Node) -> Option<Arc<NodeClaim>> {
        self.claims
            .find(&node.provider_id.as_ref()?.to_lowercase())
            .into_iter()
            .next()
    }
}

/// A kind of object that the cluster keeps.
pub trait Cached: Resource + Sized {
    type Kept: PartialEq + Clone + Send;

    fn store(cluster: &Cluster) -> &Store<Self::Kept>;
    fn trim(self) -> Self::Kept;
    fn change(delta: Delta<Self::Kept>) -> Change;

    /// Caches the API server's reply to a write, before the watch reports it.
    fn cache_reply(self, cluster: &Cluster) {
        let (version, kept) = (ObjectVersion::of(self.meta()), self.trim());
        if let Some(delta) = Self::store(cluster).put(version, kept, UpdateSource::Reply) {
            cluster.notify_listeners(Self::change(delta));
        }
    }
}

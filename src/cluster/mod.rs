//! One watch per kind, trimmed to the fields that planning reads.
//!
//! Controllers read from here and never list. They learn of changes through listeners, which only
//! put keys on queues: every pass then reads the current state, so a missed or merged event is harmless.

mod store;
mod trimmed;
mod watch;

use std::collections::BTreeMap;
use std::sync::Arc;

use k8s_openapi::api::{
    apps::v1 as apps, core::v1 as core, policy::v1 as policy, storage::v1 as storage,
};
use kube::api::ListParams;
use kube::{Resource, ResourceExt};
use parking_lot::RwLock;

pub use store::{Delta, Store};
use store::{Source, Stamp};
use trimmed::Trimmed;

use crate::api::{AksNodeClass, NodeClaim, NodePool};
use crate::plan::model::{
    CsiNode, DaemonSet, Namespace, Node, Pdb, Pod, Snapshot, StorageClass, Volume,
    VolumeAttachment, VolumeClaim,
};

/// Something that decisions read has changed.
pub enum Change {
    Pod(Delta<Pod>),
    Node(Delta<Node>),
    Claim(Delta<NodeClaim>),
    Pool(Delta<NodePool>),
    Class(Delta<AksNodeClass>),
    Attachment(Delta<VolumeAttachment>),
    Pdb,
    /// A DaemonSet, a namespace or something about storage.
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
    namespaces: Store<Namespace>,
    volumes: Store<Volume>,
    storage_classes: Store<StorageClass>,
    csi_nodes: Store<CsiNode>,
    attachments: Store<VolumeAttachment>,
    listeners: RwLock<Vec<Listener>>,
    /// The kinds that have not been listed yet, each with its last error.
    unsynced: tokio::sync::watch::Sender<BTreeMap<String, String>>,
    /// When a list or a watch last failed to start.
    refused_at: RwLock<Option<tokio::time::Instant>>,
}

impl Default for Cluster {
    fn default() -> Self {
        Self {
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
            refused_at: RwLock::default(),
        }
    }
}

impl Cluster {
    /// Calls `listener` after each change from now on. It must be quick and must not write.
    pub fn on_change(&self, listener: impl Fn(&Self, &Change) + Send + Sync + 'static) {
        self.listeners.write().push(Box::new(listener));
    }

    /// `delay`, and as much again for each 1,000 claims. Work that looks at every claim, and waits
    /// this long for changes to gather, takes about the same share of a core in any cluster.
    pub fn paced(&self, delay: std::time::Duration) -> std::time::Duration {
        delay.mul_f64(1.0 + self.claims.size() as f64 / 1000.0)
    }

    fn announce(&self, change: Change) {
        if let Change::Node(Delta {
            old: Some(old),
            new: Some(new),
        }) = &change
            && old.same_as(new)
        {
            return;
        }
        for listener in self.listeners.read().iter() {
            listener(self, &change);
        }
    }

    /// Reads the cluster once, for commands that look and leave.
    pub async fn read(
        client: &kube::Client,
        patience: std::time::Duration,
    ) -> anyhow::Result<Arc<Self>> {
        let cluster = Arc::new(Self::default());
        let _watches = cluster.watch(client);
        if tokio::time::timeout(patience, cluster.synced())
            .await
            .is_err()
        {
            anyhow::bail!(
                "could not read the cluster: {}",
                cluster.blockers().join("; ")
            );
        }
        Ok(cluster)
    }

    /// Waits until every watched kind has been listed.
    pub async fn synced(&self) {
        // The sender lives as long as `self`.
        let _ = self.unsynced.subscribe().wait_for(BTreeMap::is_empty).await;
    }

    /// Waits until the view holds every claim that the API server has. A new leader whose watch had
    /// fallen behind would otherwise buy again what its predecessor has just bought. It gives up
    /// after `patience`.
    pub async fn catch_up(&self, client: &kube::Client, patience: std::time::Duration) {
        let api = kube::Api::<Trimmed<NodeClaim>>::all(client.clone());
        let behind = async || {
            let mut params = ListParams::default().limit(watch::PAGE);
            while let Ok(page) = api.list(&params).await {
                let mut readable = page.iter().filter(|claim| claim.kept.is_ok());
                if readable.any(|claim| self.claims.get(&claim.name_any()).is_none()) {
                    break;
                }
                let token = page.metadata.continue_.clone();
                params.continue_token = token.filter(|token| !token.is_empty());
                if params.continue_token.is_none() {
                    return false;
                }
            }
            true
        };
        let wait = async {
            while behind().await {
                tokio::time::sleep(patience / 60).await;
            }
        };
        if tokio::time::timeout(patience, wait).await.is_err() {
            tracing::warn!("starting although some claims are not in view");
        }
    }

    /// Whether some kind may not be followed just now. A watch that resumes says nothing until an
    /// object changes, so a failure counts until a retry would have failed again.
    pub fn is_stale(&self) -> bool {
        self.refused_at
            .read()
            .is_some_and(|at| at.elapsed() < watch::LONGEST_RETRY)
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

    /// Takes the API server's reply to a write, ahead of the watch.
    fn absorb_into(self, cluster: &Cluster) {
        keep::<Self>(cluster, Stamp::of(self.meta()), self.trim(), Source::Reply);
    }
}

fn keep<K: Cached>(cluster: &Cluster, stamp: Stamp, kept: K::Kept, source: Source) {
    if let Some(delta) = K::store(cluster).put(stamp, kept, source) {
        cluster.announce(K::change(delta));
    }
}

fn whole<K: Resource>(mut object: K) -> K {
    object.meta_mut().managed_fields = None;
    object
}

macro_rules! cached {
    ($($kind:ty => $store:ident: $kept:ty, $trim:expr, $change:expr;)*) => {
        $(impl Cached for $kind {
            type Kept = $kept;

            fn store(cluster: &Cluster) -> &Store<$kept> {
                &cluster.$store
            }

            fn trim(self) -> $kept {
                $trim(self)
            }

            fn change(delta: Delta<$kept>) -> Change {
                $change(delta)
            }
        })*

        impl Cluster {
            /// Keeps every kind up to date for ever. Until each is listed it stands among the blockers.
            pub fn watch(self: &Arc<Self>, client: &kube::Client) -> impl Future<Output = anyhow::Result<()>> + use<> {
                let mut watches = tokio::task::JoinSet::new();
                $(watches.spawn(watch::follow::<$kind>(self.clone(), client.clone()));)*
                async move { Ok(watches.join_next().await.transpose().map(drop)?) }
            }
        }
    };
}

cached! {
    NodeClaim => claims: NodeClaim, whole, Change::Claim;
    NodePool => pools: NodePool, whole, Change::Pool;
    AksNodeClass => classes: AksNodeClass, whole, Change::Class;
    core::Pod => pods: Pod, |it| Pod::from_api(&it), Change::Pod;
    core::Node => nodes: Node, |it| Node::from_api(&it), Change::Node;
    apps::DaemonSet => daemon_sets: DaemonSet, |it| DaemonSet::from_api(&it), |_| Change::Other;
    policy::PodDisruptionBudget => pdbs: Pdb, |it| Pdb::from_api(&it), |_| Change::Pdb;
    core::Namespace => namespaces: Namespace, |it| Namespace::from_api(&it), |_| Change::Other;
    core::PersistentVolumeClaim => volume_claims: VolumeClaim, |it| VolumeClaim::from_api(&it), |_| Change::Other;
    core::PersistentVolume => volumes: Volume, |it| Volume::from_api(&it), |_| Change::Other;
    storage::StorageClass => storage_classes: StorageClass, |it| StorageClass::from_api(&it), |_| Change::Other;
    storage::CSINode => csi_nodes: CsiNode, |it| CsiNode::from_api(&it), |_| Change::Other;
    storage::VolumeAttachment => attachments: VolumeAttachment, |it| VolumeAttachment::from_api(&it), Change::Attachment;
}

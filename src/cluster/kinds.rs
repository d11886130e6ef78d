//! The kinds that [`Cluster`] watches, and what it keeps of each.

use std::sync::Arc;

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::api::node::v1 as node;
use k8s_openapi::api::policy::v1 as policy;
use k8s_openapi::api::storage::v1 as storage;
use kube::runtime::watcher;
use kube::{Api, Resource};

use super::cached_list::listed_once;
use super::store::{Delta, Store};
use super::stream::events;
use super::watch::Need::{Always, IfServed, OnDemand};
use super::{Cached, Change, Cluster, watch};
use crate::api::{AksNodeClass, CapacityBuffer, Commitment, NodeClaim, NodeOverlay, NodePool};
use crate::model::{
    CsiNode, DaemonSet, LimitRange, Namespace, Node, Pauses, Pdb, Pod, RuntimeClass, Service,
    StorageClass, Volume, VolumeAttachment, VolumeClaim, Workload, pause,
};

/// The field manager that the API server derives from Karpenter's user agent.
const KARPENTER: &str = "karpenter";

/// Keeps the whole object, except that of its managed fields only the time of Karpenter's last
/// write stays.
fn whole<K: Resource>(mut object: K) -> K {
    let managed = &mut object.meta_mut().managed_fields;
    let by_karpenter = (managed.take().into_iter().flatten())
        .filter(|entry| entry.manager.as_deref() == Some(KARPENTER))
        .max_by_key(|entry| entry.time.clone());
    *managed = by_karpenter.map(|mut entry| {
        entry.fields_v1 = None;
        vec![entry]
    });
    object
}

/// When Karpenter last wrote a claim, pool or class of the view, by the API server's clock.
pub fn written_by_karpenter(object: &impl Resource) -> Option<jiff::Timestamp> {
    let entry = object.meta().managed_fields.as_ref()?.first()?;
    entry.time.as_ref().map(|time| time.0)
}

macro_rules! cached {
    ($($need:ident: $kind:ty => $store:ident: $kept:ty, $trim:expr, $change:expr;)*) => {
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
            /// Keeps every kind up to date for ever. [`Cluster::blockers`] names each until it is
            /// listed.
            pub fn watch(self: &Arc<Self>, client: &kube::Client) -> impl Future<Output = anyhow::Result<()>> + use<> {
                let mut watches = tokio::task::JoinSet::new();
                $(let api = Api::all(client.clone());
                let watch = move || events(api.clone(), Default::default());
                watches.spawn(watch::follow::<$kind>(self.clone(), watch, $need));)*
                async move { Ok(watches.join_next().await.transpose().map(drop)?) }
            }

            /// Lists every kind once, while the tasks are kept.
            pub(super) fn list(self: &Arc<Self>, client: &kube::Client, with_pods: bool) -> tokio::task::JoinSet<()> {
                let mut lists = tokio::task::JoinSet::new();
                $(if with_pods || <$kind>::kind(&()) != core::Pod::kind(&()) {
                    let api = Api::all(client.clone());
                    let events = move || listed_once(api.clone());
                    lists.spawn(watch::follow::<$kind>(self.clone(), events, $need));
                })*
                lists
            }
        }
    };
}

cached! {
    Always: NodeClaim => claims: NodeClaim, whole, Change::Claim;
    Always: NodePool => pools: NodePool, whole, Change::Pool;
    Always: AksNodeClass => classes: AksNodeClass, whole, Change::Class;
    Always: core::Pod => pods: Pod, |it| Pod::from_api(&it), Change::Pod;
    Always: core::Node => nodes: Node, |it| Node::from_api(&it), Change::Node;
    Always: apps::DaemonSet => daemon_sets: DaemonSet, |it| DaemonSet::from_api(&it), |_| Change::Other;
    Always: policy::PodDisruptionBudget => pdbs: Pdb, |it| Pdb::from_api(&it), |_| Change::Pdb;
    Always: core::Namespace => namespaces: Namespace, |it| Namespace::from_api(&it), |_| Change::Other;
    Always: core::PersistentVolumeClaim => volume_claims: VolumeClaim, |it| VolumeClaim::from_api(&it), |_| Change::Other;
    Always: core::PersistentVolume => volumes: Volume, |it| Volume::from_api(&it), |_| Change::Other;
    Always: storage::StorageClass => storage_classes: StorageClass, |it| StorageClass::from_api(&it), |_| Change::Other;
    Always: storage::CSINode => csi_nodes: CsiNode, |it| CsiNode::from_api(&it), |_| Change::Other;
    Always: storage::VolumeAttachment => attachments: VolumeAttachment, |it| VolumeAttachment::from_api(&it), Change::Attachment;
    IfServed: NodeOverlay => overlays: NodeOverlay, whole, |_| Change::Overlay;
    IfServed: Commitment => commitments: Commitment, whole, |_| Change::Commitment;
    IfServed: CapacityBuffer => buffers: CapacityBuffer, whole, |_| Change::Buffer;
    IfServed: core::LimitRange => limit_ranges: LimitRange, |it| LimitRange::from_api(&it), |_| Change::Other;
    IfServed: node::RuntimeClass => runtime_classes: RuntimeClass, |it| RuntimeClass::from_api(&it), |_| Change::Other;
    OnDemand: apps::Deployment => deployments: Workload, Workload::of_deployment, |_| Change::Workload;
    OnDemand: apps::StatefulSet => stateful_sets: Workload, Workload::of_stateful_set, |_| Change::Workload;
    OnDemand: apps::ReplicaSet => replica_sets: Workload, Workload::of_replica_set, |_| Change::Workload;
    OnDemand: core::ReplicationController => replication_controllers: Workload, Workload::of_replication_controller, |_| Change::Workload;
    OnDemand: core::PodTemplate => pod_templates: Workload, Workload::of_pod_template, |_| Change::Workload;
    OnDemand: core::Service => services: Service, |it| Service::from_api(&it), |_| Change::Other;
}

/// The only ConfigMap in the view is that of the pauses.
impl Cached for core::ConfigMap {
    type Kept = Pauses;

    fn store(cluster: &Cluster) -> &Store<Pauses> {
        &cluster.pauses
    }

    fn trim(self) -> Pauses {
        Pauses::from_api(&self)
    }

    fn change(_: Delta<Pauses>) -> Change {
        Change::Pause
    }
}

impl Cluster {
    /// Adds the pauses to the view, so that no leader acts before it has listed them.
    pub fn watch_pauses(
        self: &Arc<Self>,
        client: &kube::Client,
        namespace: &str,
    ) -> impl Future<Output = anyhow::Result<()>> + use<> {
        let api = Api::namespaced(client.clone(), namespace);
        let only =
            watcher::Config::default().fields(&format!("metadata.name={}", pause::CONFIG_MAP));
        let watch = move || events(api.clone(), only.clone());
        let watch = watch::follow::<core::ConfigMap>(self.clone(), watch, IfServed);
        async move {
            watch.await;
            Ok(())
        }
    }
}

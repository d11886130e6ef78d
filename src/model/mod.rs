//! Kubernetes objects, trimmed to what decisions read.
//!
//! Each type is built by `from_api`, which never fails: a field that cannot be read is kept in a
//! form that affects only that object. A watcher compares the old and new value to tell whether
//! anything that matters has changed.

mod admission;
pub mod buffer;
mod daemon_set;
mod default_spreads;
pub mod join;
mod metadata;
mod node;
mod owner;
pub mod pause;
mod pdb;
mod pod;
mod requests;
pub mod requirements;
mod shape;
mod storage;
mod taint;
#[cfg(test)]
mod tests;
mod workload;

use std::sync::Arc;

pub use admission::{Admission, LimitRange, RuntimeClass};
pub use daemon_set::DaemonSet;
pub use default_spreads::DefaultSpreads;
use k8s_openapi::api::core::v1 as core;
pub use node::{Node, NodeCondition};
pub use owner::Owner;
pub use pause::{Pause, Pauses};
pub use pdb::{Pdb, share_of_pods};
pub use pod::{DoNotDisrupt, Pod, PodPhase};
pub use shape::{HostPort, PodShape, PodTerm, Spread};
pub use storage::{
    CsiNode, DISK_DRIVER, DiskSku, StorageClass, Volume, VolumeAttachment, VolumeClaim,
};
pub use taint::{Taint, TaintEffect, Toleration, untolerated};
pub use workload::{PodTemplate, Service, Workload};

use self::metadata::name_of;
use self::requirements::Labels;
use crate::api::{AksNodeClass, CapacityBuffer, Commitment, NodeClaim, NodeOverlay, NodePool};

/// The cluster at one moment. No decision depends on the order of the objects.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub pods: Vec<Arc<Pod>>,
    pub nodes: Vec<Arc<Node>>,
    pub claims: Vec<Arc<NodeClaim>>,
    pub pools: Vec<Arc<NodePool>>,
    pub classes: Vec<Arc<AksNodeClass>>,
    pub daemon_sets: Vec<Arc<DaemonSet>>,
    pub pdbs: Vec<Arc<Pdb>>,
    pub namespaces: Vec<Arc<Namespace>>,
    pub volume_claims: Vec<Arc<VolumeClaim>>,
    pub volumes: Vec<Arc<Volume>>,
    pub storage_classes: Vec<Arc<StorageClass>>,
    pub csi_nodes: Vec<Arc<CsiNode>>,
    pub overlays: Vec<Arc<NodeOverlay>>,
    pub commitments: Vec<Arc<Commitment>>,
    pub buffers: Vec<Arc<CapacityBuffer>>,
    pub admission: Admission,
    pub pauses: Arc<Pauses>,
    /// Only those of the kinds that buffers or default spreads need.
    pub workloads: Vec<Arc<Workload>>,
    pub services: Vec<Arc<Service>>,
    /// The pods that buffers keep room for. [`Self::prepare`] makes them.
    pub buffer_pods: Vec<Arc<Pod>>,
}

impl Snapshot {
    /// Adds what scheduling needs and no object states: DaemonSets' pods as they will be admitted,
    /// the pods of buffers, and kube-scheduler's default spreads.
    pub fn prepare(&mut self, spreads: &DefaultSpreads) {
        for set in &mut self.daemon_sets {
            if let Some(admitted) = set.admitted(&self.admission) {
                *set = Arc::new(admitted);
            }
        }
        let buffers = buffer::resolve(&self.buffers, &self.workloads, &self.admission);
        let resolved = buffers
            .iter()
            .filter_map(|(_, result)| result.as_ref().ok());
        self.buffer_pods = resolved.flat_map(buffer::ResolvedBuffer::pods).collect();
        if !spreads.is_empty() {
            let pods = self.pods.iter_mut().chain(&mut self.buffer_pods);
            spreads.apply(pods, &self.services, &self.workloads);
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Namespace {
    pub name: String,
    pub labels: Labels,
}

impl Namespace {
    pub fn from_api(namespace: &core::Namespace) -> Self {
        let name = name_of(&namespace.metadata);
        let mut labels = namespace.metadata.labels.clone().unwrap_or_default();
        labels.insert("kubernetes.io/metadata.name".to_owned(), name.clone());
        Self { name, labels }
    }
}

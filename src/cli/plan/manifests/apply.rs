//! Works out the cluster that applying the manifests would lead to, up to the point where their
//! pods wait for nodes.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::{Manifest, Manifests, Release, admission, pods, release};
use crate::api::annotations::IMAGE_VERSION;
use crate::api::{AksNodeClass, CapacityBuffer, Condition, conditions};
use crate::catalog::Version;
use crate::model::{DaemonSet, LimitRange, Snapshot, VolumeClaim};

/// Gives an edited class the images that its controller would, as far as that needs no call to Azure.
fn update_images(class: &mut AksNodeClass, old: &AksNodeClass) -> Result<(), String> {
    let pin = |class: &AksNodeClass| class.annotations().get(IMAGE_VERSION).cloned();
    let (name, is_same) = (class.name_any(), class.drift_hash() == old.drift_hash());
    let new_pin = pin(class).filter(|it| Some(it) != pin(old).as_ref());
    let images = &mut class.status.get_or_insert_default().images;
    images.retain(|_| is_same);
    if let Some(pin) = new_pin {
        let version = Version::parse(pin.trim()).ok_or_else(|| {
            format!("AKSNodeClass {name}: {IMAGE_VERSION} must be a version such as 202512.18.0")
        })?;
        for image in images {
            let stem = image.id.rsplit_once('/').map_or("", |(stem, _)| stem);
            image.id = format!("{stem}/{version}");
        }
    }
    Ok(())
}

impl Manifests {
    /// Lays the objects over a cluster, which may be empty, and takes every rollout to its end.
    #[cfg(feature = "harness")]
    pub fn apply(&self, cluster: Snapshot, now: Timestamp) -> Result<Snapshot, String> {
        Ok(self.release(cluster, now)?.0)
    }

    /// As [`Self::stage`], but pods that ask something new of their nodes are replaced at once.
    pub fn release(
        &self,
        cluster: Snapshot,
        now: Timestamp,
    ) -> Result<(Snapshot, Vec<Release>), String> {
        let (mut cluster, releases) = self.stage(cluster, now)?;
        release::finish(&releases, &mut cluster);
        Ok((cluster, releases))
    }

    /// The cluster just after the objects are applied, before any rollout has replaced a pod.
    /// Classes among them are taken to be ready.
    pub fn stage(
        &self,
        mut cluster: Snapshot,
        now: Timestamp,
    ) -> Result<(Snapshot, Vec<Release>), String> {
        fn put<T: Clone, K: PartialEq>(all: &mut Vec<Arc<T>>, new: &T, key: impl Fn(&T) -> K) {
            let own = key(new);
            all.retain(|old| key(old) != own);
            all.push(Arc::new(new.clone()));
        }
        let mut default_class = None;
        let keys = self.objects.keys();
        let given: HashSet<_> = keys
            .map(|(kind, namespace, name)| (&**kind, &**namespace, &**name))
            .collect();
        (cluster.workloads).retain(|it| !given.contains(&(&it.kind, &it.namespace, &it.name)));
        (cluster.services).retain(|it| !given.contains(&("Service", &it.namespace, &it.name)));
        let given_nodes: HashSet<_> = self
            .objects
            .keys()
            .filter(|key| key.0 == "Node")
            .map(|key| &key.2)
            .collect();
        let given_claims: HashSet<_> = self
            .objects
            .keys()
            .filter(|key| key.0 == "NodeClaim")
            .map(|key| &key.2)
            .collect();
        cluster
            .nodes
            .retain(|node| !given_nodes.contains(&node.name));
        cluster.claims.retain(|claim| {
            claim
                .metadata
                .name
                .as_ref()
                .is_none_or(|name| !given_claims.contains(name))
        });
        for (key @ (_, _, name), object) in &self.objects {
            match object {
                Manifest::Pool(pool) => {
                    put(&mut cluster.pools, pool, |pool| pool.metadata.name.clone())
                }
                Manifest::Class(class) => {
                    let mut class = (**class).clone();
                    if let Some(old) = cluster.classes.iter().find(|it| it.name_any() == *name) {
                        update_images(&mut class, old)?;
                    }
                    class.status.get_or_insert_default().conditions.set(
                        Condition::met(conditions::READY),
                        class.metadata.generation,
                        now,
                    );
                    put(&mut cluster.classes, &class, |class| {
                        class.metadata.name.clone()
                    });
                }
                Manifest::Claim(claim) => cluster.claims.push(Arc::new((**claim).clone())),
                Manifest::Node(node) => cluster.nodes.push(Arc::new((**node).clone())),
                Manifest::DaemonSet(set) => {
                    let key = |it: &DaemonSet| (it.shape.namespace.clone(), it.name.clone());
                    let mut old = cluster.daemon_sets.iter().filter(|it| key(it) == key(set));
                    // The planner keeps room for the template on each node that lacks its pod.
                    if old.any(|it| it.shape != set.shape) {
                        cluster.pods.retain(|pod| !set.owns(pod));
                    }
                    put(&mut cluster.daemon_sets, set, key)
                }
                Manifest::Overlay(it) => {
                    put(&mut cluster.overlays, it, |it| it.metadata.name.clone())
                }
                Manifest::Commitment(it) => {
                    put(&mut cluster.commitments, it, |it| it.metadata.name.clone())
                }
                Manifest::Buffer(it) => put(&mut cluster.buffers, it, CapacityBuffer::key),
                Manifest::Workload(it) => cluster.workloads.push(Arc::new(it.model(key))),
                Manifest::PodTemplate(it) => cluster.workloads.push(Arc::new((**it).clone())),
                Manifest::Service(it) => cluster.services.push(Arc::new(it.clone())),
                Manifest::Pdb(pdb) => put(&mut cluster.pdbs, pdb, |pdb| {
                    (pdb.namespace.clone(), pdb.name.clone())
                }),
                Manifest::Namespace(space) => {
                    put(&mut cluster.namespaces, space, |space| space.name.clone())
                }
                Manifest::Volume(volume) => cluster.volumes.push(Arc::new(volume.clone())),
                Manifest::CsiNode(node) => cluster.csi_nodes.push(Arc::new(node.clone())),
                Manifest::StorageClass(class, is_default) => {
                    put(&mut cluster.storage_classes, class, |class| {
                        class.name.clone()
                    });
                    default_class = default_class.or(is_default.then_some(name));
                }
                Manifest::LimitRange(range) => put(
                    &mut cluster.admission.limit_ranges,
                    &LimitRange::from_api(range),
                    |it| (it.namespace.clone(), it.name.clone()),
                ),
                Manifest::RuntimeClass(class) => {
                    put(&mut cluster.admission.runtime_classes, class, |it| {
                        it.name.clone()
                    })
                }
                Manifest::Pod(_) | Manifest::Autoscaler { .. } | Manifest::VolumeClaim(_) => {}
            }
        }
        let mut claims = Vec::new();
        let releases = pods::make_pods(
            &self.objects,
            &cluster.admission.clone(),
            &mut cluster,
            &mut claims,
            now,
        )?;
        let given = self.objects.values().filter_map(|object| match object {
            Manifest::VolumeClaim(claim) => Some(VolumeClaim::from_api(claim)),
            _ => None,
        });
        admission::add_volume_claims(default_class, given.chain(claims), &mut cluster);
        admission::add_namespaces(&mut cluster);
        Ok((cluster, releases))
    }
}

//! Collects the manifests that bear on a plan, each checked as the API server would check it.
//! `apply` then works out the cluster that they lead to.

mod admission;
mod apply;
mod field;
mod fields;
mod pods;
mod reader;
mod refusals;
mod release;
pub mod schema;
#[cfg(test)]
mod tests;
mod workloads;

use std::collections::{BTreeMap, HashMap};

pub use fields::Fault;
use k8s_openapi::api::core::v1 as core;
use reader::ManifestReader;
pub use release::{Pace, Release};
use serde_json::Value;
use workloads::Workload;

use crate::api::{
    AksNodeClass, CapacityBuffer, Commitment, NodeClaim, NodeOverlay, NodePool, hash, unknown,
};
use crate::model::{
    self, CsiNode, DaemonSet, Namespace, Node, Pdb, RuntimeClass, Service, StorageClass, Volume,
};
use crate::provider::template;
use crate::scheduling::validate;

/// The most objects that are kept: twice the pods that Kubernetes supports in a cluster.
const MAX_OBJECTS: usize = 300_000;

const CLUSTER_SCOPED: [&str; 11] = [
    "AKSNodeClass",
    "CSINode",
    "Commitment",
    "Namespace",
    "Node",
    "NodeClaim",
    "NodeOverlay",
    "NodePool",
    "PersistentVolume",
    "RuntimeClass",
    "StorageClass",
];

/// An object's kind, namespace and name.
pub type Key = (String, String, String);

/// As with `kubectl apply`, the last object of a name counts.
#[derive(Default)]
pub struct Manifests {
    objects: BTreeMap<Key, Manifest>,
    /// Of the objects from files, to tell a repeat from another object of the same name.
    digests: HashMap<Key, String>,
    /// For objects that name none, in place of `default`.
    pub namespace: Option<String>,
    /// If set, it gathers the objects that can be compared with a cluster's, as they were given.
    pub sources: Option<BTreeMap<Key, Value>>,
}

#[derive(Clone, Copy, PartialEq)]
enum Origin {
    File,
    /// The API server has admitted it, or a test has built it.
    Trusted,
}

enum Manifest {
    Pool(Box<NodePool>),
    Class(Box<AksNodeClass>),
    Claim(Box<NodeClaim>),
    Node(Box<Node>),
    Pod(Box<core::Pod>),
    Workload(Box<Workload>),
    DaemonSet(DaemonSet),
    Overlay(Box<NodeOverlay>),
    Commitment(Box<Commitment>),
    Buffer(Box<CapacityBuffer>),
    PodTemplate(Box<model::Workload>),
    Service(Service),
    /// A HorizontalPodAutoscaler.
    Autoscaler {
        target_kind: String,
        target_name: String,
        min_replicas: usize,
    },
    Pdb(Pdb),
    Namespace(Namespace),
    VolumeClaim(Box<core::PersistentVolumeClaim>),
    Volume(Volume),
    /// The class, and whether it is the default.
    StorageClass(StorageClass, bool),
    CsiNode(CsiNode),
    LimitRange(Box<core::LimitRange>),
    RuntimeClass(RuntimeClass),
}

impl Manifest {
    /// Whether it is worth comparing with the object of its name in a cluster.
    fn is_edit(&self) -> bool {
        use Manifest::*;
        match self {
            Workload(workload) => workload.deployment.is_none(),
            Pool(_) | Class(_) | Overlay(_) | Commitment(_) | Buffer(_) | DaemonSet(_) => true,
            Autoscaler { .. } | Pdb(_) | LimitRange(_) => true,
            _ => false,
        }
    }
}

impl Manifests {
    /// Adds one object, or skips it if its kind has no bearing on nodes. On success it returns
    /// remarks on what is ignored although it may have been meant to count.
    pub fn add_from_file(&mut self, object: Value) -> Result<Vec<Fault>, Fault> {
        self.insert(object, Origin::File)
    }

    /// As [`Self::add_from_file`], for an object that need not pass the API server's checks again.
    pub fn add(&mut self, object: Value) -> Result<Vec<Fault>, Fault> {
        self.insert(object, Origin::Trusted)
    }

    fn insert(&mut self, object: Value, origin: Origin) -> Result<Vec<Fault>, Fault> {
        let mut reader = ManifestReader {
            object,
            remarks: Vec::new(),
        };
        let (version, kind) = (reader.text("/apiVersion"), reader.text("/kind"));
        let group = version.split_once('/').map_or("", |(group, _)| group);
        let hook = reader.helm_hook();
        let is_released =
            |events: &&String| events.contains("install") || events.contains("upgrade");
        if let Some(events) = hook.as_ref().filter(|events| !is_released(events)) {
            let why = format!("skipped: Helm creates it for {events}, and not with a release");
            return Ok(Vec::from_iter(
                reader.has_pods().then(|| Fault::new(&[], why)),
            ));
        }
        let has_namespace = !reader.text("/metadata/namespace").is_empty();
        if let Some(Value::Object(metadata)) = reader.object.get_mut("metadata") {
            if CLUSTER_SCOPED.contains(&&*kind) {
                metadata.remove("namespace");
            } else if !has_namespace {
                let namespace = self.namespace.as_deref().unwrap_or("default");
                metadata.insert("namespace".into(), namespace.into());
            }
        }
        match (group, &*kind) {
            ("apps" | "extensions", "Deployment" | "ReplicaSet" | "StatefulSet" | "DaemonSet") => {
                reader.needs_version(&["apps/v1"])?
            }
            ("batch", "Job") => reader.needs_version(&["batch/v1"])?,
            ("policy", "PodDisruptionBudget") => reader.needs_version(&["policy/v1"])?,
            ("autoscaling", "HorizontalPodAutoscaler") => {
                reader.needs_version(&["autoscaling/v2", "autoscaling/v1"])?
            }
            _ => {}
        }
        let object = match (group, &*kind) {
            (_, "") if version.is_empty() => {
                return Ok(vec![Fault::new(
                    &[],
                    "skipped: it has neither apiVersion nor kind",
                )]);
            }
            ("", "Kustomization") => return Ok(Vec::new()),
            (_, "") => return Err(Fault::new(&["kind"], "is missing")),
            _ if version.is_empty() => return Err(Fault::new(&["apiVersion"], "is missing")),
            ("karpenter.sh", "NodePool" | "Provisioner") => {
                reader.needs_version(&["karpenter.sh/v1"])?;
                let pool: Box<NodePool> = reader.read_known()?;
                validate(&pool).map_err(|faults| Fault::from_message(&faults))?;
                Manifest::Pool(pool)
            }
            ("karpenter.sh", "NodeClaim") => reader
                .needs_version(&["karpenter.sh/v1"])
                .and_then(|()| reader.read())
                .map(Manifest::Claim)?,
            ("karpenter.azure.com", "AKSNodeClass") => {
                reader.needs_version(&[
                    "karpenter.azure.com/v1beta1",
                    "karpenter.azure.com/v1alpha2",
                ])?;
                let class: AksNodeClass = reader.read()?;
                if origin == Origin::File {
                    refusals::check(&kind, &reader.object)?;
                }
                // With no installed CRD at hand, no unknown field can be taken for a default.
                let unknown = class.spec.unknown_fields();
                let mut unknown = unknown::refusal(&unknown[..unknown.len().min(1)], &Value::Null)
                    .filter(|_| origin == Origin::File);
                // In a cluster, the API server has the last word on it.
                let doubt = unknown.take_if(|_| self.sources.is_some());
                reader
                    .remarks
                    .extend(doubt.map(|it| Fault::from_message(&it)));
                let unsupported = template::unsupported(&class, &template::Settings::default());
                if let Some(fault) = unknown.or(unsupported.first().map(ToString::to_string)) {
                    let mut fault = Fault::from_message(&fault);
                    if fault
                        .path
                        .first()
                        .is_none_or(|first| !["metadata", "spec"].contains(&&**first))
                    {
                        fault.path.insert(0, "spec".to_owned());
                    }
                    return Err(fault);
                }
                Manifest::Class(class.into())
            }
            ("", "Node") => Manifest::Node(Node::from_api(&reader.read()?).into()),
            ("", "Pod") => Manifest::Pod(workloads::read_pod(&mut reader)?.into()),
            ("apps", "Deployment" | "ReplicaSet" | "StatefulSet")
            | ("", "ReplicationController")
            | ("batch", "Job") => Manifest::Workload(Workload::read(&kind, &mut reader)?.into()),
            ("batch", "CronJob") => {
                return Ok(vec![Fault::new(
                    &["kind"],
                    "skipped: a CronJob has no pods between its runs; give it as a Job to plan for one",
                )]);
            }
            ("apps", "DaemonSet") => Manifest::DaemonSet(DaemonSet::from_api(&reader.read()?)),
            ("karpenter.sh", "NodeOverlay") => {
                reader.needs_version(&["karpenter.sh/v1alpha1"])?;
                Manifest::Overlay(reader.read_known()?)
            }
            ("windlass.dev", "Commitment") => {
                reader.needs_version(&["windlass.dev/v1alpha1"])?;
                Manifest::Commitment(reader.read_known()?)
            }
            ("autoscaling.x-k8s.io", "CapacityBuffer") => {
                reader.needs_version(&["autoscaling.x-k8s.io/v1beta1"])?;
                Manifest::Buffer(reader.read_known()?)
            }
            ("", "PodTemplate") => {
                Manifest::PodTemplate(model::Workload::of_pod_template(reader.read()?).into())
            }
            ("", "Service") => Manifest::Service(Service::from_api(&reader.read()?)),
            ("autoscaling", "HorizontalPodAutoscaler") => {
                // These fields are the same in every version of the kind.
                let least = reader.object["spec"]["minReplicas"].as_u64();
                Manifest::Autoscaler {
                    target_kind: reader.text("/spec/scaleTargetRef/kind"),
                    target_name: reader.text("/spec/scaleTargetRef/name"),
                    min_replicas: least.and_then(|least| least.try_into().ok()).unwrap_or(1),
                }
            }
            ("policy", "PodDisruptionBudget") => Manifest::Pdb(Pdb::from_api(&reader.read()?)),
            ("", "Namespace") => Manifest::Namespace(Namespace::from_api(&reader.read()?)),
            ("", "PersistentVolumeClaim") => Manifest::VolumeClaim(reader.read()?),
            ("", "PersistentVolume") => Manifest::Volume(Volume::from_api(&reader.read()?)),
            ("storage.k8s.io", "StorageClass") => {
                let is_default = reader
                    .text("/metadata/annotations/storageclass.kubernetes.io~1is-default-class")
                    == "true";
                Manifest::StorageClass(StorageClass::from_api(&reader.read()?), is_default)
            }
            ("storage.k8s.io", "CSINode") => Manifest::CsiNode(CsiNode::from_api(&reader.read()?)),
            ("", "LimitRange") => Manifest::LimitRange(reader.read()?),
            ("node.k8s.io", "RuntimeClass") => {
                Manifest::RuntimeClass(RuntimeClass::from_api(&reader.read()?))
            }
            _ => return reader.skip(group, &kind),
        };
        let name = match (
            reader.text("/metadata/name"),
            reader.text("/metadata/generateName"),
        ) {
            (name, _) if !name.is_empty() => name,
            (_, stem)
                if !stem.is_empty()
                    && matches!(object, Manifest::Pod(_) | Manifest::Workload(_)) =>
            {
                format!("{stem}{}", self.objects.len())
            }
            _ => return Err(Fault::new(&["metadata", "name"], "is missing")),
        };
        if name.len() > 253
            || !name
                .chars()
                .all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || "-.".contains(c))
        {
            return Err(Fault::new(
                &["metadata", "name"],
                "may have only lower-case letters, digits, - and ., 253 at most",
            ));
        }
        let namespace = Some(reader.text("/metadata/namespace")).filter(|it| !it.is_empty());
        let key = (kind, namespace.unwrap_or_else(|| "default".into()), name);
        if origin == Origin::File {
            refusals::check(&key.0, &reader.object)?;
            // Helm deletes a hook and makes it again, and a generated name is always new.
            let is_new = hook.is_some() || reader.text("/metadata/name").is_empty();
            if let Some(sources) = self
                .sources
                .as_mut()
                .filter(|_| object.is_edit() && !is_new)
            {
                sources.insert(key.clone(), reader.object.clone());
            }
            let digest = hash::digest(reader.object.take());
            if (self.digests.insert(key.clone(), digest.clone())).is_some_and(|it| it != digest) {
                let why = "an earlier object has this name too, and differs. Only this one counts, as with kubectl apply";
                reader.remarks.push(Fault::new(&["metadata", "name"], why));
            }
        }
        self.objects.insert(key, object);
        if self.objects.len() > MAX_OBJECTS {
            let why = format!("there are more than {MAX_OBJECTS} objects that bear on a plan");
            return Err(Fault::new(&[], why));
        }
        Ok(reader.remarks)
    }

    pub fn remove(&mut self, key: &Key) {
        self.objects.remove(key);
    }

    /// Tells a workload what it is in the cluster now, and whether its pod template changes.
    pub fn follows(&mut self, key: &Key, live: &Value, has_new_template: bool) {
        if let Some(Manifest::Workload(workload)) = self.objects.get_mut(key) {
            let template = serde_json::from_value(live["spec"]["template"].clone());
            workload.previous = template.ok().map(|it| (it, has_new_template));
        }
    }

    /// Drops what only controllers make, as a saved copy of a cluster has it. Returns how many.
    pub fn drop_generated(&mut self) -> usize {
        let before = self.objects.len();
        self.objects.retain(|_, object| match object {
            Manifest::Node(_) | Manifest::Claim(_) | Manifest::CsiNode(_) => false,
            Manifest::Pod(pod) => pod.metadata.owner_references.is_none(),
            Manifest::Workload(workload) => workload.deployment.is_none(),
            _ => true,
        });
        before - self.objects.len()
    }

    pub fn has_buffers(&self) -> bool {
        self.objects
            .values()
            .any(|it| matches!(it, Manifest::Buffer(_)))
    }

    pub fn is_empty(&self) -> bool {
        self.objects
            .values()
            .all(|it| matches!(it, Manifest::Service(_)))
    }
}

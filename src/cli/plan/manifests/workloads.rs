//! Reads pods and workloads, and gives the pod that a workload's controller would make.

use k8s_openapi::api::apps::v1 as apps;
use k8s_openapi::api::batch::v1 as batch;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, ObjectMeta, OwnerReference};

use super::fields::Fault;
use super::reader::ManifestReader;
use super::release::Pace;
use crate::model::requirements::{LabelRequirement, Requirements};
use crate::model::{self, Admission};

/// The most pods that manifests may stand for.
pub const MAX_PODS: usize = 500_000;

/// A Deployment, ReplicaSet, StatefulSet, ReplicationController or Job.
pub struct Workload {
    pub replicas: usize,
    selector: Option<LabelSelector>,
    pub template: core::PodTemplateSpec,
    pub pace: Pace,
    /// The template that it has in the cluster, if that was read, and whether the new one differs.
    pub previous: Option<(core::PodTemplateSpec, bool)>,
    /// A StatefulSet's volume claim templates.
    pub claims: Vec<core::PersistentVolumeClaim>,
    /// The Deployment that manages this ReplicaSet.
    pub deployment: Option<String>,
}

fn needs_containers(spec: Option<&core::PodSpec>, path: &[&str]) -> Result<(), Fault> {
    if spec.is_none_or(|spec| spec.containers.is_empty()) {
        Err(Fault::new(&[path, &["containers"]].concat(), "is missing"))
    } else {
        Ok(())
    }
}

pub fn read_pod(reader: &mut ManifestReader) -> Result<core::Pod, Fault> {
    let mut pod: core::Pod = reader.read()?;
    needs_containers(pod.spec.as_ref(), &["spec"])?;
    // Every pod is kept until all input is read, so its large fields that do not bear on scheduling
    // are dropped.
    for container in pod.spec.iter_mut().flat_map(|spec| &mut spec.containers) {
        (container.command, container.args) = (None, None);
        (container.env, container.volume_mounts) = (None, None);
    }
    Ok(pod)
}

impl Workload {
    pub fn read(kind: &str, reader: &mut ManifestReader) -> Result<Self, Fault> {
        let mut claims = Vec::new();
        let parts = match kind {
            "Deployment" => reader
                .read::<apps::Deployment>()?
                .spec
                .map(|spec| (spec.replicas, Some(spec.selector), Some(spec.template))),
            "ReplicaSet" => reader
                .read::<apps::ReplicaSet>()?
                .spec
                .map(|spec| (spec.replicas, Some(spec.selector), spec.template)),
            "StatefulSet" => reader.read::<apps::StatefulSet>()?.spec.map(|spec| {
                claims = spec.volume_claim_templates.unwrap_or_default();
                (spec.replicas, Some(spec.selector), Some(spec.template))
            }),
            "Job" => {
                let job: batch::Job = reader.read()?;
                let status = job.status.unwrap_or_default();
                let ended = status.conditions.iter().flatten().any(|ended| {
                    ["Complete", "Failed"].contains(&&*ended.type_) && ended.status == "True"
                });
                job.spec.map(|spec| {
                    let to_do = spec.completions.map_or(i32::MAX, |all| {
                        all.saturating_sub(status.succeeded.unwrap_or(0)).max(0)
                    });
                    let running = if ended || spec.suspend == Some(true) {
                        0
                    } else {
                        spec.parallelism.unwrap_or(1).min(to_do)
                    };
                    (Some(running), None, Some(spec.template))
                })
            }
            _ => reader
                .read::<core::ReplicationController>()?
                .spec
                .map(|spec| {
                    (
                        spec.replicas,
                        spec.selector.map(|labels| LabelSelector {
                            match_labels: Some(labels),
                            match_expressions: None,
                        }),
                        spec.template,
                    )
                }),
        };
        let (replicas, selector, template) = parts.unwrap_or_default();
        let template = template.unwrap_or_default();
        needs_containers(template.spec.as_ref(), &["spec", "template", "spec"])?;
        let replicas = replicas.unwrap_or(1);
        let field = if kind == "Job" {
            "parallelism"
        } else {
            "replicas"
        };
        let in_range = usize::try_from(replicas)
            .ok()
            .filter(|replicas| *replicas <= MAX_PODS);
        Ok(Self {
            replicas: in_range.ok_or_else(|| {
                Fault::new(
                    &["spec", field],
                    format!("{replicas} is not from 0 to {MAX_PODS}"),
                )
            })?,
            selector: selector.filter(|selector| *selector != LabelSelector::default()),
            template,
            pace: Pace::of(kind, &reader.object["spec"], in_range.unwrap_or(0)),
            previous: None,
            claims,
            deployment: (reader.text("/metadata/ownerReferences/0/kind") == "Deployment")
                .then(|| reader.text("/metadata/ownerReferences/0/name")),
        })
    }

    /// The workload as buffers and default spreads read it.
    pub fn model(&self, (kind, namespace, name): &(String, String, String)) -> model::Workload {
        let meta = ObjectMeta {
            namespace: Some(namespace.clone()),
            name: Some(name.clone()),
            ..ObjectMeta::default()
        };
        let parts = (
            self.replicas.try_into().ok(),
            self.selector.as_ref(),
            Some(&self.template),
        );
        model::Workload::new(kind, &meta, Some(parts))
    }

    /// A pod of this workload, without a name or volume claims, and the selector of its pods.
    pub fn template_pod(
        &self,
        template: &core::PodTemplateSpec,
        (kind, namespace, name): &(String, String, String),
        admission: &Admission,
    ) -> (core::Pod, Requirements) {
        let mut pod = core::Pod {
            metadata: template.metadata.clone().unwrap_or_default(),
            spec: template.spec.clone(),
            status: None,
        };
        pod.metadata.namespace = Some(namespace.clone());
        pod.metadata.owner_references = Some(vec![OwnerReference {
            kind: kind.clone(),
            name: name.clone(),
            controller: Some(true),
            ..OwnerReference::default()
        }]);
        let labels = pod.metadata.labels.get_or_insert_default();
        if kind == "Job" {
            labels.extend(
                ["job-name", "batch.kubernetes.io/job-name"]
                    .map(|key| (key.to_owned(), name.clone())),
            );
        }
        let selector = match &self.selector {
            Some(selector) => Requirements::from_selector(Some(selector)),
            None => labels
                .iter()
                .map(|(key, value)| LabelRequirement::equals(key, value))
                .collect(),
        };
        admission.admit(namespace, pod.spec.get_or_insert_default());
        (pod, selector)
    }
}

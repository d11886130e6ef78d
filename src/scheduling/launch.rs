//! A node that the planner has decided to launch, and the NodeClaim that asks for it.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;

use super::history::{PLANNED_PODS, encode_planned_pods};
use crate::api::bought_for::{BoughtFor, Fallback};
use crate::api::record::Cause;
use crate::api::{
    NodeClaim, NodeClaimSpec, NodePool, OfferingKey, Operator, Requirement, Resources, annotations,
    labels,
};
use crate::catalog::{Price, PriceSource};
use crate::model::Pod;
use crate::model::requirements::Labels;

/// The CRD's limit on a claim's requirements.
const MAX_REQUIREMENTS: usize = 100;

#[derive(Clone, Debug)]
pub struct Launch {
    /// Empty for a claim that has no pool.
    pub pool: String,
    pub offering: OfferingKey,
    /// What it adds to the bill, after the launches before it in its plan.
    pub price: Price,
    pub price_source: PriceSource,
    pub(super) is_price_overlaid: bool,
    pub(super) is_capacity_overlaid: bool,
    /// All the labels that windlass gives the node.
    pub labels: Arc<Labels>,
    /// The requests of its pods and daemons.
    pub requests: Resources,
    /// As its pool's limits count it.
    pub capacity: Resources,
    pub allocatable: Resources,
    pub pods: Vec<Arc<Pod>>,
    /// The pods of buffers that it has room for as well.
    pub buffer_pods: Vec<Arc<Pod>>,
    /// The other sizes that the claim lists to satisfy `minValues`. They would hold the pods too.
    pub alternatives: Vec<String>,
    /// Whether the pool's `minValues` is not met, which only `BestEffort` allows.
    pub min_values_relaxed: bool,
    /// As in [`BoughtFor`]. Only launches for waiting pods have these two.
    pub probe: Option<Box<Cause>>,
    pub fallback: Option<Box<Fallback>>,
    /// The annotations that hold the drift hash of its class.
    pub(super) class_hash: Arc<[(&'static str, String)]>,
}

impl Launch {
    /// The claim for this launch: owned by its pool, with its final labels and both drift hashes.
    pub fn claim(&self, pool: &NodePool, name: &str) -> NodeClaim {
        let template = &pool.spec.template;
        let mut spec = NodeClaimSpec::from(template.spec.clone());
        spec.requirements = self.requirements(&spec.requirements);
        spec.resources.requests = self.requests.to_quantities();
        let mut annotated = template.metadata.annotations.clone();
        let relaxed = (
            annotations::MIN_VALUES_RELAXED,
            self.min_values_relaxed.to_string(),
        );
        let overlaid = [
            (self.is_price_overlaid, annotations::PRICE_OVERLAY_APPLIED),
            (
                self.is_capacity_overlaid,
                annotations::CAPACITY_OVERLAY_APPLIED,
            ),
        ];
        let overlaid =
            (overlaid.into_iter().filter(|(is, _)| *is)).map(|(_, key)| (key, "true".to_owned()));
        annotated.extend(
            pool.hash_annotations()
                .into_iter()
                .chain(self.class_hash.iter().cloned())
                .chain([relaxed])
                .chain(overlaid)
                .map(|(key, value)| (key.to_owned(), value)),
        );
        annotated.extend(
            (!self.pods.is_empty())
                .then(|| (PLANNED_PODS.to_owned(), encode_planned_pods(&self.pods))),
        );
        annotated.extend(self.bought_for().annotation());
        let mut claim = NodeClaim::new(name, spec);
        claim.metadata.labels = Some((*self.labels).clone());
        claim.metadata.annotations = Some(annotated);
        claim.metadata.owner_references = pool.owner_ref(&()).map(|owner| {
            vec![OwnerReference {
                block_owner_deletion: Some(true),
                ..owner
            }]
        });
        claim
    }

    fn bought_for(&self) -> BoughtFor {
        let workloads = self.pods.iter().map(|pod| pod.workload_name());
        let buffers = self.buffer_pods.iter().filter_map(|pod| pod.buffer());
        BoughtFor {
            workloads: workloads.counts().into_iter().collect(),
            buffers: buffers.map(String::from).counts().into_iter().collect(),
            probe: self.probe.as_deref().cloned(),
            fallback: self.fallback.as_deref().cloned(),
        }
    }

    /// The pool's requirements, narrowed to what was chosen.
    fn requirements(&self, of_pool: &[Requirement]) -> Vec<Requirement> {
        let key = |requirement: &Requirement| labels::canonical(&requirement.key).to_owned();
        let custom = of_pool
            .iter()
            .map(key)
            .filter(|key| !labels::WELL_KNOWN.contains(&key.as_str()));
        let asked = [
            (labels::AKS_MODE, "system"),
            (labels::SKU_ULTRA_SSD, "true"),
        ]
        .into_iter()
        .filter(|(key, value)| self.labels.get(*key).is_some_and(|has| has == value));
        let always = [
            labels::NODEPOOL,
            labels::NODECLASS,
            labels::ZONE,
            labels::CAPACITY_TYPE,
        ]
        .into_iter()
        .chain(asked.map(|(key, _)| key));
        let fixed: BTreeSet<String> = always
            .map(str::to_owned)
            .chain(custom)
            .filter(|key| self.labels.contains_key(key))
            .collect();

        let sizes = Requirement::new(
            labels::INSTANCE_TYPE,
            Operator::In,
            [&self.offering.size].into_iter().chain(&self.alternatives),
        );
        let least = of_pool
            .iter()
            .filter(|r| key(r) == labels::INSTANCE_TYPE)
            .filter_map(|r| r.min_values)
            .max();
        let sizes = Requirement {
            min_values: least
                .map(|least| least.min(sizes.values.len().try_into().unwrap_or(least))),
            ..sizes
        };
        let chosen = fixed
            .iter()
            .map(|key| Requirement::new(key, Operator::In, self.labels.get(key)));
        let rest = of_pool
            .iter()
            .filter(|r| key(r) != labels::INSTANCE_TYPE && !fixed.contains(&key(r)));
        let rest = rest.map(|r| Requirement {
            min_values: r.min_values.filter(|_| !self.min_values_relaxed),
            ..r.clone()
        });
        [sizes]
            .into_iter()
            .chain(chosen)
            .chain(rest)
            .take(MAX_REQUIREMENTS)
            .collect()
    }
}

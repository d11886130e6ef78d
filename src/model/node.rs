//! A Node, without its heartbeats and image list.

use std::collections::BTreeMap;

use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::Taint;
use super::metadata::name_of;
use super::requirements::Labels;
use crate::api::{Resources, annotations, labels, taints};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Node {
    pub name: String,
    pub uid: String,
    /// Changes with every heartbeat; see [`Node::same_as`].
    pub resource_version: String,
    pub provider_id: Option<String>,
    pub labels: Labels,
    /// Only the annotations in Karpenter's and windlass's domains.
    pub annotations: BTreeMap<String, String>,
    /// The taints as the API has them, since changing one means writing the whole list back.
    pub taints: Vec<core::Taint>,
    pub finalizers: Vec<String>,
    /// Whether it is cordoned.
    pub unschedulable: bool,
    pub conditions: Vec<NodeCondition>,
    pub capacity: Resources,
    pub allocatable: Resources,
    pub kubelet_version: String,
    /// Its first internal IPv4 address.
    pub address: Option<std::net::Ipv4Addr>,
    pub created: Option<Timestamp>,
    /// When it was deleted. Unset if `deleted_while_owned`.
    pub deleted: Option<Timestamp>,
    /// Whether it was deleted while a claim was its owner, as Karpenter and earlier releases
    /// arranged. Kubernetes may then have deleted it only because the claim was lost, so this is
    /// not a request to remove the node.
    pub deleted_while_owned: bool,
    pub owners: Vec<OwnerReference>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct NodeCondition {
    pub kind: String,
    /// `None` is `Unknown`.
    pub status: Option<bool>,
    pub reason: String,
    pub message: String,
    pub since: Option<Timestamp>,
}

fn is_claim(owner: &OwnerReference) -> bool {
    owner.kind == "NodeClaim"
}

impl Node {
    pub fn from_api(node: &core::Node) -> Self {
        let (meta, spec, status) = (&node.metadata, node.spec.as_ref(), node.status.as_ref());
        let ours = |key: &str| {
            let domain = key.split('/').next().unwrap_or_default();
            ["karpenter.sh", "karpenter.azure.com", "windlass.dev"]
                .iter()
                .any(|ours| domain.ends_with(ours))
        };
        let resources = |list: Option<&_>| list.map(Resources::from_quantities).unwrap_or_default();
        let owners = meta.owner_references.clone().unwrap_or_default();
        let owned = owners.iter().any(is_claim);
        let deleted = meta.deletion_timestamp.as_ref().map(|time| time.0);
        Self {
            name: name_of(meta),
            uid: meta.uid.clone().unwrap_or_default(),
            resource_version: meta.resource_version.clone().unwrap_or_default(),
            provider_id: spec
                .and_then(|spec| spec.provider_id.clone())
                .filter(|id| !id.is_empty()),
            labels: meta.labels.clone().unwrap_or_default(),
            annotations: meta
                .annotations
                .iter()
                .flatten()
                .filter(|(key, _)| ours(key))
                .map(|(k, v)| (k.clone(), v.clone()))
                .collect(),
            taints: spec
                .and_then(|spec| spec.taints.clone())
                .unwrap_or_default(),
            finalizers: meta.finalizers.clone().unwrap_or_default(),
            unschedulable: spec.and_then(|spec| spec.unschedulable).unwrap_or(false),
            conditions: status
                .into_iter()
                .flat_map(|status| status.conditions.iter().flatten())
                .map(|condition| NodeCondition {
                    kind: condition.type_.clone(),
                    status: condition.status.to_lowercase().parse().ok(),
                    reason: condition.reason.clone().unwrap_or_default(),
                    message: condition.message.clone().unwrap_or_default(),
                    since: condition.last_transition_time.as_ref().map(|time| time.0),
                })
                .collect(),
            capacity: resources(status.and_then(|status| status.capacity.as_ref())),
            allocatable: resources(status.and_then(|status| status.allocatable.as_ref())),
            kubelet_version: status
                .and_then(|status| status.node_info.as_ref())
                .map(|info| info.kubelet_version.clone())
                .unwrap_or_default(),
            address: (status.into_iter())
                .flat_map(|status| status.addresses.iter().flatten())
                .filter(|address| address.type_ == "InternalIP")
                .find_map(|address| address.address.parse().ok()),
            created: meta.creation_timestamp.as_ref().map(|time| time.0),
            deleted: deleted.filter(|_| !owned),
            deleted_while_owned: deleted.is_some() && owned,
            owners,
        }
    }

    /// Whether the two differ at most in their resource version, as after a heartbeat.
    pub fn same_as(&self, other: &Self) -> bool {
        *other
            == Self {
                resource_version: other.resource_version.clone(),
                ..self.clone()
            }
    }

    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn condition(&self, kind: &str) -> Option<&NodeCondition> {
        self.conditions
            .iter()
            .find(|condition| condition.kind == kind)
    }

    /// Whether a claim has registered the Node and removed its `unregistered` taint.
    pub fn is_registered(&self) -> bool {
        self.label(labels::REGISTERED) == Some("true") && !self.has_taint(taints::UNREGISTERED)
    }

    pub fn is_ready(&self) -> bool {
        self.condition("Ready")
            .is_some_and(|ready| ready.status == Some(true))
    }

    /// Whether the Node itself has the do-not-disrupt annotation.
    pub fn is_protected(&self) -> bool {
        (self.annotations.get(annotations::DO_NOT_DISRUPT)).is_some_and(|value| value == "true")
    }

    /// The UID of the claim that owns it by owner reference, if one does.
    pub fn claim_owner(&self) -> Option<&str> {
        Some(&self.owners.iter().find(|owner| is_claim(owner))?.uid)
    }

    pub fn other_owners(&self) -> Vec<&OwnerReference> {
        self.owners
            .iter()
            .filter(|owner| !is_claim(owner))
            .collect()
    }

    pub fn has_taint(&self, key: &str) -> bool {
        self.taints.iter().any(|taint| taint.key == key)
    }

    /// The taints that scheduling must honour: all but [`taints::RESERVED`], which is about to be
    /// removed, and [`taints::OUTGOING`], which is no reason to buy a node.
    pub fn scheduling_taints(&self) -> impl Iterator<Item = Taint> {
        let lasting = self
            .taints
            .iter()
            .filter(|taint| ![taints::RESERVED, taints::OUTGOING].contains(&&*taint.key));
        lasting.map(Taint::from_api)
    }
}

//! The one way to match a snapshot's claims, Nodes and pods with each other.

use std::cell::OnceCell;
use std::hash::Hasher;
use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet, FnvHasher};
use itertools::Itertools;

use super::{Node, Pod, Snapshot};
use crate::api::NodeClaim;

/// Finds a claim's Node.
pub struct NodeIndex<'a> {
    by_name: FnvHashMap<&'a str, &'a Arc<Node>>,
    nodes: &'a [Arc<Node>],
    /// The [`vm_hash`] and index of each Node, sorted. Made when a claim first needs it.
    by_provider_id: OnceCell<Vec<(u64, usize)>>,
}

/// A hash of the VM's name in a provider ID, in either case. The rest is long, and mostly the same.
fn vm_hash(id: &str) -> u64 {
    let mut hasher = FnvHasher::default();
    let name = id.bytes().rev().take_while(|byte| *byte != b'/');
    name.for_each(|byte| hasher.write_u8(byte.to_ascii_lowercase()));
    hasher.finish()
}

impl<'a> NodeIndex<'a> {
    pub fn new(nodes: &'a [Arc<Node>]) -> Self {
        Self {
            by_name: nodes.iter().map(|node| (&*node.name, node)).collect(),
            nodes,
            by_provider_id: OnceCell::new(),
        }
    }

    pub fn named(&self, name: &str) -> Option<&'a Arc<Node>> {
        self.by_name.get(name).copied()
    }

    /// The Node that the claim names, unless it belongs to another VM, or else the one with the
    /// claim's provider ID. A Node has no provider ID for a moment after it registers.
    pub fn of_claim(&self, claim: &NodeClaim) -> Option<&'a Arc<Node>> {
        let is_same_vm = |node: &&Arc<Node>| {
            let ids = node.provider_id.as_deref().zip(claim.provider_id());
            ids.is_none_or(|(a, b)| a == b || a.eq_ignore_ascii_case(b))
        };
        let named = claim.node_name().and_then(|name| self.named(name));
        (named.filter(is_same_vm)).or_else(|| self.with_provider_id(claim.provider_id()?))
    }

    /// Case is ignored, since Azure and the kubelet spell IDs differently.
    fn with_provider_id(&self, id: &str) -> Option<&'a Arc<Node>> {
        let index = self.by_provider_id.get_or_init(|| {
            let nodes = self.nodes.iter().enumerate();
            let hashes = nodes.filter_map(|(at, it)| Some((vm_hash(it.provider_id.as_ref()?), at)));
            hashes.sorted_unstable().collect()
        });
        let hash = vm_hash(id);
        let from = index.partition_point(|(its, _)| *its < hash);
        let alike = index[from..].iter().take_while(|(its, _)| *its == hash);
        let is_same = |its: &str| its == id || its.to_lowercase() == id.to_lowercase();
        let nodes = alike.map(|(_, at)| &self.nodes[*at]);
        (nodes.filter(|node| node.provider_id.as_deref().is_some_and(is_same))).last()
    }
}

/// A claim with its Node, a claim without one, or a Node without a claim.
pub type ClaimAndNode<'a> = (Option<&'a Arc<NodeClaim>>, Option<&'a Arc<Node>>);

/// Every claim with its Node if it has one, then the other Nodes. No Node appears twice.
pub fn claims_and_nodes(snapshot: &Snapshot) -> Vec<ClaimAndNode<'_>> {
    let nodes = NodeIndex::new(&snapshot.nodes);
    let mut taken = FnvHashSet::default();
    let mut pairs = Vec::new();
    for claim in &snapshot.claims {
        let node = nodes.of_claim(claim);
        pairs.push((Some(claim), node.filter(|node| taken.insert(&node.name))));
    }
    let unclaimed = (snapshot.nodes.iter()).filter(|node| !taken.contains(&node.name));
    pairs.extend(unclaimed.map(|node| (None, Some(node))));
    pairs
}

/// The registered claims that are neither failed nor being deleted, each with its Node, if that is
/// Ready.
pub fn in_service(snapshot: &Snapshot) -> impl Iterator<Item = (&Arc<NodeClaim>, &Arc<Node>)> {
    let nodes = NodeIndex::new(&snapshot.nodes);
    (snapshot.claims.iter())
        .filter(|claim| claim.is_staying() && claim.node_name().is_some())
        .filter_map(move |claim| Some((claim, nodes.of_claim(claim)?)))
        .filter(|(_, node)| node.is_ready())
}

/// The pods that are bound to each Node, by its name.
pub fn pods_by_node(pods: &[Arc<Pod>]) -> FnvHashMap<&str, Vec<&Arc<Pod>>> {
    let mut by_node: FnvHashMap<_, Vec<_>> = FnvHashMap::default();
    for pod in pods {
        if let Some(node) = &pod.node_name {
            by_node.entry(node.as_str()).or_default().push(pod);
        }
    }
    by_node
}

#[cfg(test)]
mod tests {
    use super::*;

    fn node(name: &str, provider_id: Option<&str>) -> Arc<Node> {
        Arc::new(Node {
            name: name.into(),
            provider_id: provider_id.map(Into::into),
            ..Node::default()
        })
    }

    fn claim(node_name: Option<&str>, provider_id: Option<&str>) -> Arc<NodeClaim> {
        let mut claim = NodeClaim::new("claim", Default::default());
        let status = claim.status.get_or_insert_default();
        status.node_name = node_name.map(Into::into);
        status.provider_id = provider_id.map(Into::into);
        Arc::new(claim)
    }

    #[test]
    fn a_claims_node_is_found_by_name_unless_it_is_another_vm_and_then_by_provider_id() {
        let nodes = [
            node("a", Some("vm-A")),
            node("b", Some("vm-b")),
            node("new", None),
            node("x", Some("/Group-X/0")),
            node("y", Some("/group-y/0")),
        ];
        let index = NodeIndex::new(&nodes);
        for (name, id, expected) in [
            (Some("a"), Some("vm-a"), Some("a")),
            (None, Some("VM-a"), Some("a")),
            (Some("new"), Some("vm-c"), Some("new")),
            (Some("a"), Some("vm-b"), Some("b")),
            (Some("a"), Some("vm-c"), None),
            (None, Some("/group-x/0"), Some("x")),
            (None, Some("/group-z/0"), None),
            (None, None, None),
        ] {
            let found = index.of_claim(&claim(name, id));
            assert_eq!(found.map(|node| &*node.name), expected, "{name:?} {id:?}");
        }
    }

    #[test]
    fn every_claim_and_node_appears_once() {
        let snapshot = Snapshot {
            claims: vec![claim(Some("a"), None), claim(Some("a"), None)],
            nodes: vec![node("a", None), node("b", None)],
            ..Snapshot::default()
        };
        let pairs: Vec<_> = (claims_and_nodes(&snapshot).into_iter())
            .map(|(claim, node)| (claim.is_some(), node.map(|node| &*node.name)))
            .collect();
        assert_eq!(pairs, [(true, Some("a")), (true, None), (false, Some("b"))]);
    }
}

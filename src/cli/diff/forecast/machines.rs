//! Stands in for Azure and the kubelets: every machine boots, joins and is deleted on time.

use std::collections::HashSet;
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::world::{World, node_name};
use crate::api::period::after;
use crate::api::{Condition, NodeClaim, OfferingKey, Period, Resources, conditions, labels};
use crate::cli::diff::changes::NodeChange;
use crate::model::{Node, NodeCondition};
use crate::scheduling::{Launch, Market, ceilings, labels_of_pool};

/// Counts `machines` more of the claim's size against the quota.
fn use_quota(market: &mut Market, claim: &NodeClaim, machines: i64) {
    if let Some(offering) = OfferingKey::from_labels(claim.labels())
        && let Some(size) = market.catalog.size(&offering.size)
    {
        let vcpus = machines * i64::from(size.vcpus);
        (market.quota).add(&size.family, vcpus, offering.capacity_type);
    }
}

impl World {
    pub(super) fn launch(&mut self, mut claim: NodeClaim, launch: Launch, reason: &str, why: &str) {
        claim.metadata.creation_timestamp = Some(self.now.into());
        claim.spec.expire_after = Period::never();
        use_quota(&mut self.market, &claim, 1);
        let change = NodeChange {
            replacement: claim.annotation(crate::api::record::REPLACES).is_some(),
            at: after(self.now, self.boot),
            ..NodeChange::of(&claim, reason, why, self.now)
        };
        self.booting.insert(claim.name_any(), change.at);
        self.bought.insert(claim.name_any(), change);
        self.launches.push(launch);
        self.snapshot.claims.push(Arc::new(claim));
        if self.hurried.is_none() {
            self.most_nodes = self.most_nodes.max(self.snapshot.claims.len());
        }
        self.events += 1;
    }

    pub(super) fn count_ceilings(&mut self) {
        if !self.market.ceilings.all().is_empty() {
            let facts = &self.market.facts;
            self.market.ceilings = ceilings::count(&self.snapshot, facts, &Default::default());
        }
    }

    pub(super) fn next_machine_event(&self) -> Option<Timestamp> {
        let times = self.booting.values().chain(self.deleting.values());
        times.min().copied()
    }

    /// Removes the machines whose time has come, and lets the others join. Returns the latter's claims.
    pub(super) fn advance_machines(&mut self) -> HashSet<String> {
        let [arrived, gone] = [&mut self.booting, &mut self.deleting].map(|times| {
            let due = times.extract_if(.., |_, at| *at <= self.now);
            due.map(|(name, _)| name).collect::<HashSet<_>>()
        });
        let is_in = |all: &HashSet<String>, claim: &NodeClaim| {
            (claim.metadata.name.as_ref()).is_some_and(|name| all.contains(name))
        };
        let (mut claims, mut old) = (std::mem::take(&mut self.snapshot.claims), HashSet::new());
        for claim in claims.extract_if(.., |it| is_in(&gone, it)) {
            use_quota(&mut self.market, &claim, -1);
            old.insert(node_name(&claim));
            if let Some(change) = self.going.get_mut(&claim.name_any()) {
                change.at = self.now;
            }
        }
        let is_gone = |node: &String| old.contains(node);
        (self.snapshot.pods).retain(|pod| !pod.node_name.as_ref().is_some_and(is_gone));
        let joining = claims.iter_mut().filter(|it| is_in(&arrived, it));
        let nodes: Vec<_> = joining.map(|it| self.join(Arc::make_mut(it))).collect();
        old.extend(nodes.iter().map(|node| node.name.clone()));
        self.snapshot.nodes.retain(|node| !old.contains(&node.name));
        self.snapshot.nodes.extend(nodes.into_iter().map(Arc::new));
        self.snapshot.claims = claims;
        arrived
    }

    /// Initializes a claim, and returns its Node. That has no daemons: the planner keeps room for those
    /// that a node lacks.
    fn join(&self, claim: &mut NodeClaim) -> Node {
        let (name, size) = (node_name(claim), claim.label(labels::INSTANCE_TYPE));
        let mut classes = self.snapshot.classes.iter();
        let class =
            classes.find(|it| it.metadata.name.as_ref() == Some(&claim.spec.node_class_ref.name));
        let pool = labels_of_pool(claim, &self.snapshot.pools);
        let learned = (claim.pool().zip(size))
            .map(|(pool, size)| self.market.learned.daemons(pool, size).static_pods.clone());
        let size = size
            .zip(class)
            .and_then(|(it, class)| self.market.instance_type(it, class, &pool));
        let mut labels = claim.labels().clone();
        let own = [
            (labels::HOSTNAME, &*name),
            (labels::REGISTERED, "true"),
            (labels::INITIALIZED, "true"),
        ];
        labels.extend(own.map(|(key, value)| (key.into(), value.into())));
        let status = claim.status.get_or_insert_default();
        let (capacity, allocatable) = size.map_or_else(
            || {
                [&status.capacity, &status.allocatable]
                    .map(Resources::from_quantities)
                    .into()
            },
            |size| (size.capacity, size.allocatable),
        );
        status.node_name = Some(name.clone());
        status.provider_id = Some(format!("forecast:///{name}"));
        for step in conditions::CLAIM_READY {
            status.conditions.set(Condition::met(step), None, self.now);
        }
        let ready = NodeCondition {
            kind: "Ready".into(),
            status: Some(true),
            reason: String::new(),
            message: String::new(),
            since: Some(self.now),
        };
        Node {
            name,
            provider_id: status.provider_id.clone(),
            labels,
            taints: claim.spec.taints.clone(),
            conditions: vec![ready],
            capacity,
            allocatable: &allocatable - &learned.unwrap_or_default(),
            created: Some(self.now),
            ..Node::default()
        }
    }
}

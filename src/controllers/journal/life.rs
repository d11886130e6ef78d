//! A node's life, as the journal keeps it. While the claim exists, it is read off the claim.

use std::collections::BTreeMap;

use jiff::Timestamp;
use kube::ResourceExt;
use serde::{Deserialize, Serialize};

use crate::api::bought_for::BoughtFor;
use crate::api::record::{Cause, Record};
use crate::api::{NodeClaim, Reason};
use crate::controllers::disruption::decide::MoveReport;
use crate::telemetry::TraceContext;
use crate::telemetry::lifecycle::ClaimLabels;

/// Messages quote Azure and admission policies, which may say any amount.
pub const LONGEST_MESSAGE: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct NodeLife {
    /// The claim's UID. Empty if there was no claim, or only a move tells of it.
    pub uid: String,
    pub claim: String,
    pub node: Option<String>,
    pub pool: String,
    pub size: String,
    pub zone: String,
    pub capacity_type: String,
    pub machine: Option<String>,
    pub created: Option<Timestamp>,
    pub bought_for: BoughtFor,
    /// Why the nodes that it replaced had to go.
    pub replaces: Option<Reason>,
    pub record: Record,
    pub trace_id: Option<String>,
    pub removal_trace_id: Option<String>,
    /// When its removal began.
    pub deleted: Option<Timestamp>,
    pub gone: Option<Timestamp>,
    /// The number of pods on it when its removal began, by workload.
    pub hosted: BTreeMap<String, usize>,
}

/// Who decided that a node must go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Remover {
    Windlass,
    Azure,
    /// A person or another program, through the Kubernetes API.
    User,
}

impl NodeLife {
    pub fn of(claim: &NodeClaim) -> Self {
        let facts = ClaimLabels::new(&claim.metadata, claim.node_name());
        let id = |trace: Option<TraceContext>| Some(trace?.trace_id().to_string());
        let mut record = facts.record;
        for cause in record.failure.iter_mut().chain(&mut record.removal) {
            *cause = cause.shortened(LONGEST_MESSAGE);
        }
        Self {
            uid: claim.uid().unwrap_or_default(),
            claim: facts.name.into(),
            node: facts.node.map(Into::into),
            pool: facts.pool.into(),
            size: facts.size.into(),
            zone: facts.zone.into(),
            capacity_type: facts.capacity_type.into(),
            machine: facts.machine_id.map(Into::into),
            created: Some(facts.created),
            bought_for: BoughtFor::of(claim),
            replaces: facts.replaces,
            record,
            trace_id: id(facts.trace),
            removal_trace_id: id(facts.removal_trace),
            deleted: facts.deleted,
            gone: None,
            hosted: BTreeMap::new(),
        }
    }

    /// What a move tells of the nodes that it removed.
    pub fn of_move(report: &MoveReport) -> impl Iterator<Item = Self> {
        report.leaving.iter().map(|moved| Self {
            claim: moved.claim.clone(),
            node: Some(moved.node.clone()),
            pool: moved.pool.clone(),
            size: moved.size.clone(),
            deleted: Some(report.decided),
            record: Record {
                price: Some(moved.hourly),
                removal: Some(Cause::new(report.method.reason().into(), report.summary())),
                ..Record::default()
            },
            ..Self::default()
        })
    }

    /// Takes from an earlier entry about the same claim what could only be seen then.
    pub fn inherit(&mut self, earlier: Self) {
        if !earlier.hosted.is_empty() {
            self.hosted = earlier.hosted;
        }
        self.record.removal = earlier.record.removal.or(self.record.removal.take());
        self.record.price = self.record.price.or(earlier.record.price);
    }

    /// Why its launch failed or it was removed, and who decided that. `None` while it stays.
    pub fn ending(&self) -> Option<(Cause, Remover)> {
        let stored = (self.record.failure.as_ref()).or(self.record.removal.as_ref());
        let by_user = || {
            let deleted = self.deleted.or(self.gone);
            deleted.map(|_| Cause::new(Reason::Deleted, "its NodeClaim was deleted"))
        };
        let cause = stored.cloned().or_else(by_user)?;
        let remover = match cause.reason {
            Reason::Deleted => Remover::User,
            Reason::SpotEviction | Reason::MachineGone => Remover::Azure,
            _ => Remover::Windlass,
        };
        Some((cause, remover))
    }

    /// Whether its claim went without a drain or a delete in Azure, as when it is deleted by force.
    pub fn lost_its_claim(&self) -> bool {
        let had_claim = !self.uid.is_empty();
        had_claim && self.gone.is_some() && self.node.is_some() && self.record.drained.is_none()
    }

    /// Whether its claim or its Node has this name.
    pub fn is_named(&self, name: &str) -> bool {
        self.claim == name || self.node.as_deref() == Some(name)
    }
}

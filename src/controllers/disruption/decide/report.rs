//! The description of a move that events, logs, `windlass explain` and the stored history share.

use itertools::Itertools;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::view::ManagedNode;
use crate::api::record::Cause;
use crate::api::{MoveReason, labels};
use crate::scheduling::Launch;

/// How a move was found.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::EnumIter, strum::IntoStaticStr,
)]
#[strum(serialize_all = "lowercase")]
pub enum Method {
    Empty,
    /// Consolidation of one node.
    Single,
    /// Consolidation of several nodes together.
    Multi,
    Drift,
    Expiry,
    ScaleIn,
    /// The eviction of one pod. Its node stays.
    Relocation,
}

impl Method {
    pub fn reason(self) -> MoveReason {
        match self {
            Self::Empty => MoveReason::Empty,
            Self::Single | Self::Multi => MoveReason::Underutilized,
            Self::Drift => MoveReason::Drifted,
            Self::Expiry => MoveReason::Expired,
            Self::ScaleIn => MoveReason::ScaledIn,
            Self::Relocation => MoveReason::Stranded,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MoveReport {
    pub method: Method,
    pub why: String,
    pub decided: Timestamp,
    /// The nodes that the move removes.
    pub leaving: Vec<MovedNode>,
    /// The replacements that it launches.
    pub arriving: Vec<MovedNode>,
    /// Each moved pod, and the Node or new claim that it was planned onto.
    pub pods: Vec<(String, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MovedNode {
    pub claim: String,
    /// Empty for a new claim.
    pub node: String,
    pub pool: String,
    pub size: String,
    /// USD an hour.
    pub hourly: f64,
}

impl MovedNode {
    pub(super) fn leaving(managed: &ManagedNode, hourly: f64) -> Self {
        let size = managed
            .claim
            .label(labels::INSTANCE_TYPE)
            .unwrap_or_default()
            .into();
        Self {
            claim: managed.name.into(),
            node: managed.node.name.clone(),
            pool: managed.pool_name.into(),
            size,
            hourly,
        }
    }

    pub(super) fn arriving(claim: &str, launch: &Launch) -> Self {
        let (pool, size) = (launch.pool.clone(), launch.offering.size.clone());
        Self {
            claim: claim.into(),
            node: String::new(),
            pool,
            size,
            hourly: launch.price.hourly(),
        }
    }
}

impl MoveReport {
    /// The pool of its first node, which the move is counted under.
    pub fn pool(&self) -> &str {
        self.leaving.first().map_or("", |moved| &moved.pool)
    }

    pub fn hourly_before(&self) -> f64 {
        self.leaving
            .iter()
            .fold(0.0, |sum, moved| sum + moved.hourly)
    }

    pub fn hourly_after(&self) -> f64 {
        self.arriving
            .iter()
            .fold(0.0, |sum, moved| sum + moved.hourly)
    }

    /// One line: why, what replaces what, the prices, and where the first few pods go.
    pub fn summary(&self) -> String {
        let sizes = |nodes: &[MovedNode]| {
            let counts = nodes
                .iter()
                .map(|moved| &moved.size)
                .sorted()
                .dedup_with_count();
            counts
                .map(|(count, size)| format!("{count} {size}"))
                .join(", ")
        };
        let fate = if self.arriving.is_empty() {
            "removed".into()
        } else {
            format!("replaced by {}", sizes(&self.arriving))
        };
        let (before, after) = (self.hourly_before(), self.hourly_after());
        let pods = self
            .pods
            .iter()
            .take(5)
            .map(|(pod, to)| format!("; {pod} to {to}"))
            .join("");
        let more = self
            .pods
            .get(5..)
            .filter(|rest| !rest.is_empty())
            .map(|rest| format!("; {} more pods", rest.len()));
        if self.method == Method::Relocation {
            return format!("{}{pods}{}", self.why, more.unwrap_or_default());
        }
        format!(
            "{}: {} {fate}, ${before:.4} to ${after:.4} an hour{pods}{}",
            self.why,
            sizes(&self.leaving),
            more.unwrap_or_default()
        )
    }

    pub(super) fn cause(&self) -> Cause {
        Cause::new(self.method.reason().into(), self.summary())
    }
}

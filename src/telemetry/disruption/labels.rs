//! What the disruption controller reports, for both windlass's series and Karpenter's.

use std::collections::BTreeMap;

use jiff::Timestamp;
use strum::{EnumIter, IntoStaticStr};

use crate::api::MoveReason;

#[derive(Clone, Copy, Debug, PartialEq, Eq, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum MoveOutcome {
    /// A proposal failed its validation, before any node was touched.
    Rejected,
    Begun,
    Done,
    Undone,
    /// A pause called it off.
    Paused,
    /// The move finished, but its pods then needed another node.
    NotDelivered,
}

pub struct MoveLabels<'a> {
    pub reason: MoveReason,
    /// `empty`, `single` or `multi`; empty unless it is a consolidation.
    pub kind: &'static str,
    pub pool: &'a str,
    pub replaces: bool,
    /// USD an hour.
    pub saving: f64,
}

pub struct NodeLabels<'a> {
    pub pool: &'a str,
    pub hold: Option<&'static str>,
    /// Why it has drifted, and since when.
    pub drift: Option<(&'a str, Timestamp)>,
    /// When it expired, if it has.
    pub expired: Option<Timestamp>,
}

pub struct DisruptionGauges<'a> {
    pub suspended: bool,
    pub nodes: Vec<NodeLabels<'a>>,
    /// Pool, reason, the nodes allowed in all, and those that count against them.
    pub budgets: &'a [(String, MoveReason, usize, usize)],
    pub eligible: &'a BTreeMap<MoveReason, usize>,
}

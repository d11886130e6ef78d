//! The inputs of a pass other than the cluster and the market.

use std::collections::{BTreeMap, BTreeSet};

use super::history::{Nominations, Probe, Probing, UnboundPods};
use super::settings::Settings;
use crate::api::record::Cause;

#[derive(Clone, Debug, Default)]
pub struct Options {
    pub settings: Settings,
    pub strategy: Strategy,
    /// Where earlier passes placed each waiting pod.
    pub nominations: Nominations,
    /// Pools that may launch nothing for now, and why.
    pub held: BTreeMap<String, Cause>,
    /// Pools that may launch one machine at a time.
    pub probing: BTreeMap<String, Probing>,
    /// Pods that were not bound to the nodes launched for them.
    pub unbound: UnboundPods,
    /// An avoided offering of which one machine may be launched. Only the planner sets this.
    pub probe: Option<Probe>,
    /// Nodes to treat as being deleted already, so that capacity elsewhere stays set aside for
    /// their pods.
    pub leaving: BTreeSet<String>,
    /// How much work a pass may spend on costly rules, in place of the usual budget.
    pub budget: Option<usize>,
}

impl Options {
    pub(super) fn with_probe(&self, probe: &Probe) -> Self {
        Self {
            probe: Some(probe.clone()),
            ..self.clone()
        }
    }
}

/// How pods are packed onto new nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Strategy {
    /// The lowest total price that can be found.
    #[default]
    Cheapest,
    /// Plain first-fit-decreasing: few large nodes, each priced once it is full.
    FirstFit,
}

//! A consolidation that a simulation has found, and what it saves.

use std::sync::Arc;

use crate::controllers::disruption::decide::view::ManagedNode;
use crate::model::Pod;
use crate::scheduling::Launch;

/// How a simulation finds places for a group's pods.
#[derive(Clone, Copy, PartialEq)]
pub enum Placing {
    /// On other nodes where they fit, and the rest on as few new ones as can be.
    FewestNodes,
    /// On other nodes where they fit, and the rest on the cheapest new ones.
    Cheapest,
    /// All on new nodes, as few as can be.
    NewNodesOnly,
}

/// A group of nodes that can be removed, and the nodes to launch in their place.
pub struct Consolidation<'s, 'a> {
    pub group: Vec<&'s ManagedNode<'a>>,
    /// USD an hour, as are the next two.
    pub saving: f64,
    /// What the group costs before commitments.
    pub gross: f64,
    /// How much less commitments pay without the group.
    pub prepaid: f64,
    pub launches: Vec<Launch>,
    pub placing: Placing,
    /// See [`crate::scheduling::RemovalTrial::doubled`].
    pub doubled: Vec<Arc<Pod>>,
}

impl Consolidation<'_, '_> {
    /// What it saves beyond `margin`, a share of what goes. A large node that adds little to the saving
    /// lowers this, so its pods are left where they are.
    pub fn worth(&self, margin: f64) -> f64 {
        self.saving - margin * self.gross
    }

    /// What the group adds to the bill.
    pub fn before(&self) -> f64 {
        (self.gross - self.prepaid).max(0.0)
    }

    /// The part of that which falls to a node whose price before commitments is `gross`.
    pub fn part_of(&self, gross: f64) -> f64 {
        if self.prepaid > 0.0 {
            gross * self.before() / self.gross
        } else {
            gross
        }
    }
}

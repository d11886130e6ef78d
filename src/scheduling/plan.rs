//! The result of a pass: the nodes to launch, and where each pod goes or why it goes nowhere.

use std::sync::Arc;

use super::launch::Launch;
use crate::api::record::Cause;
use crate::catalog::Price;
use crate::model::Pod;

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub launches: Vec<Launch>,
    /// Pods that need no new node.
    pub placed: Vec<Placement>,
    pub unschedulable: Vec<Unschedulable>,
    /// Pods that ask for a node outside every pool. No event is published for them.
    pub ignored: Vec<Unschedulable>,
    /// The pods of buffers that need no new node. The lists above have only real pods.
    pub buffered: Vec<Placement>,
    /// The pods of buffers that no node can be had for.
    pub unbuffered: Vec<Unschedulable>,
    /// The pods that this pass had no budget for, whether or not they keep an earlier place.
    pub deferred: Vec<Arc<Pod>>,
    /// In a removal trial: how much less commitments pay once the nodes are gone, in USD an hour.
    pub prepaid_released: f64,
    /// In a cautious removal trial: the pods whose room kube-scheduler could give to other moved pods.
    pub crowded_out: Vec<Arc<Pod>>,
}

/// A pod, and the Node or claim that it fits on.
#[derive(Clone, Debug)]
pub struct Placement {
    pub pod: Arc<Pod>,
    pub claim: Option<String>,
    pub node: Option<String>,
    /// Whether kube-scheduler could have bound the pod there for longer than the binding patience.
    pub late: bool,
}

impl Placement {
    /// The claim's name, or the Node's if it has no claim.
    pub fn target(&self) -> &str {
        self.claim
            .as_deref()
            .or(self.node.as_deref())
            .unwrap_or_default()
    }
}

#[derive(Clone, Debug)]
pub struct Unschedulable {
    pub pod: Arc<Pod>,
    /// The reason that an operator can best act on, and a message that says what each pool lacked.
    pub cause: Arc<Cause>,
}

impl Plan {
    /// What the launches cost, in USD an hour.
    pub fn hourly(&self) -> f64 {
        self.price().hourly()
    }

    pub fn price(&self) -> Price {
        self.launches.iter().map(|launch| launch.price).sum()
    }

    /// How many pods, and then how many pods of buffers, it leaves out.
    pub(super) fn left_out(&self) -> (usize, usize) {
        (self.unschedulable.len(), self.unbuffered.len())
    }
}

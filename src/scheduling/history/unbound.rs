//! The pods that kube-scheduler did not bind to the nodes launched for them. A rule that windlass
//! cannot see keeps them pending, so further nodes would be wasted.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::api::Reason;
use crate::api::period::after;
use crate::api::record::Cause;
use crate::model::Pod;

/// The unbound pods, by UID. This is stored in a ConfigMap.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct UnboundPods(pub(super) BTreeMap<String, UnboundPod>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct UnboundPod {
    /// How many times the pod has been found unbound.
    pub rounds: u32,
    /// When it was last found so.
    pub since: Timestamp,
    /// No node is launched for the pod before this time.
    pub until: Timestamp,
    /// The pod has a spread or an affinity, so it may be unbound only because other pods are.
    #[serde(default)]
    pub may_wait_for_others: bool,
}

impl UnboundPods {
    /// Why no node may be launched for this pod, if none may. `overdue` says that it already fits a
    /// node.
    pub fn launch_hold(&self, pod: &Pod, overdue: bool, now: Timestamp) -> Option<Cause> {
        let entry = self.0.get(&pod.uid)?;
        (now < entry.until && (overdue || !entry.may_wait_for_others)).then(|| entry.cause())
    }

    /// For how many pods no node may be launched yet.
    pub fn held(&self, now: Timestamp) -> usize {
        self.0.values().filter(|entry| now < entry.until).count()
    }

    /// Why the pod still waits, once it has been known not to bind for `patience`.
    pub fn cause(&self, pod: &Pod, patience: Duration, now: Timestamp) -> Option<Cause> {
        let entry = self.0.get(&pod.uid)?;
        (after(entry.since, patience) <= now).then(|| entry.cause())
    }
}

impl UnboundPod {
    fn cause(&self) -> Cause {
        let message = format!(
            "kube-scheduler did not bind it to the node bought for it, so no other is bought before \
             {:.0}; `kubectl describe pod` has the scheduler's reason",
            self.until
        );
        Cause::new(Reason::PodNotBinding, message)
    }
}

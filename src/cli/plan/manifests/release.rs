//! What applying a workload does to the pods that it already has.

use std::cmp::Reverse;
use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use serde_json::Value;

use crate::api::Resources;
use crate::model::{Owner, Pod, Snapshot, share_of_pods};

#[derive(Clone, Debug, Default)]
pub struct Release {
    /// As `Deployment namespace/name`.
    pub workload: String,
    /// How many pods it adds.
    pub added: usize,
    /// The pods that a lower count of replicas removes.
    pub surplus: Vec<Arc<Pod>>,
    /// The pods that are replaced, in order, each with its successor.
    pub replaced: Vec<(Arc<Pod>, Arc<Pod>)>,
    /// Whether the successors ask anything different of their nodes.
    pub has_new_shape: bool,
    pub pace: Pace,
    /// What its running pods request beyond their template. New ones are taken to do the same.
    pub injected: Resources,
}

/// How a controller replaces its pods.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// How many pods there may be beyond the replicas.
    pub surge: usize,
    /// How many of the replicas may be missing.
    pub unavailable: usize,
    /// How many pods keep the old template until someone deletes them.
    pub kept: usize,
}

impl Pace {
    pub fn of(kind: &str, spec: &Value, replicas: usize) -> Self {
        let (rolling, ordered) = (&spec["strategy"], &spec["updateStrategy"]);
        let count = |value: &Value, default: &str, round_up| {
            let default = serde_json::from_value(default.into());
            let given = serde_json::from_value(value.clone()).or(default);
            given.map_or(0, |it| share_of_pods(&it, replicas, round_up))
        };
        let (surge, unavailable, kept) = match kind {
            "Deployment" if spec["paused"] == true => (0, 0, usize::MAX),
            "Deployment" if rolling["type"] == "Recreate" => (0, replicas, 0),
            "Deployment" => (
                count(&rolling["rollingUpdate"]["maxSurge"], "25%", true),
                count(&rolling["rollingUpdate"]["maxUnavailable"], "25%", false),
                0,
            ),
            "StatefulSet" if ordered["type"] != "OnDelete" => {
                let partition = &ordered["rollingUpdate"]["partition"];
                (0, 1, count(partition, "0%", false))
            }
            _ => (0, 0, usize::MAX),
        };
        Self {
            surge,
            unavailable: unavailable.max(usize::from(surge == 0)),
            kept,
        }
    }
}

/// Whether a pod that a workload selects is its own, and not that of one with a narrower selector.
pub fn is_named_after(kind: &str, name: &str, pod: &Pod) -> bool {
    match (kind, pod.labels.get("pod-template-hash")) {
        // Kubernetes adds five characters, and cuts a long name short to make room for them.
        ("Deployment", Some(hash)) => {
            let stem = pod.name.get(..pod.name.len().saturating_sub(5));
            stem.is_some_and(|stem| format!("{name}-{hash}-").starts_with(stem))
        }
        ("StatefulSet", _) => (pod.name.rsplit_once('-')).is_some_and(|(stem, _)| stem == name),
        _ => true,
    }
}

/// Sorts a workload's pods into the order in which its controller deletes them.
pub fn sort_for_deletion(pods: &mut [Arc<Pod>]) {
    let crowding = pods.iter().map(|pod| pod.node_name.clone()).counts();
    pods.sort_by_cached_key(|pod| {
        let ordinal = (pod.name.rsplit('-').next())
            .filter(|_| pod.shape.owner == Owner::StatefulSet)
            .and_then(|it| it.parse::<usize>().ok());
        (
            Reverse(ordinal),
            (pod.node_name.is_some(), pod.ready, pod.deletion_cost),
            Reverse((crowding.get(&pod.node_name).copied(), pod.created)),
            pod.name.clone(),
        )
    });
}

/// Ends the rollouts that change what pods ask of nodes: the old pods go, and the new ones wait.
pub fn finish(releases: &[Release], cluster: &mut Snapshot) {
    let reshaped = releases.iter().filter(|it| it.has_new_shape);
    let pairs = reshaped.flat_map(|it| &it.replaced);
    let old: HashSet<_> = pairs.clone().map(|(old, _)| &old.uid).collect();
    cluster.pods.retain(|pod| !old.contains(&pod.uid));
    cluster.pods.extend(pairs.map(|(_, new)| new.clone()));
}

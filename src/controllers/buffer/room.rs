//! Sums up a plan by buffer: how much room each has, where, and what that costs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use itertools::Itertools;
use serde::{Deserialize, Serialize};

use crate::api::Resources;
use crate::api::conditions::INITIALIZED;
use crate::api::record::Cause;
use crate::model::join::pods_by_node;
use crate::model::{Pod, Snapshot};
use crate::scheduling::{Bill, Plan};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BufferRoom {
    pub pods: usize,
    /// How many of them fit on Ready nodes.
    pub ready: usize,
    /// Why no node can be had for some.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub left_out: Option<Cause>,
    /// The claims, and the Nodes without one, that have its room.
    pub nodes: BTreeSet<String>,
    /// What its pods request on each of those.
    pub requests: BTreeMap<String, Resources>,
    /// In USD. A node that runs no workload counts whole, and another by the share that the buffer
    /// has of it.
    pub price_per_hour: f64,
}

/// The largest share that the requests take of any resource, devices and the number of pods included.
fn largest_share(requests: &Resources, allocatable: &Resources) -> f64 {
    let shares = requests
        .iter()
        .map(|(name, amount)| amount as f64 / allocatable.get(name).max(1) as f64);
    shares.fold(0.0, f64::max)
}

/// By each buffer's `namespace/name`.
pub fn rooms(plan: &Plan, snapshot: &Snapshot, bill: &Bill) -> BTreeMap<String, BufferRoom> {
    let mut rooms: BTreeMap<String, BufferRoom> = BTreeMap::new();
    let key = |pod: &Pod| pod.buffer().unwrap_or_default().to_owned();
    for pod in &snapshot.buffer_pods {
        rooms.entry(key(pod)).or_default().pods += 1;
    }
    for left in &plan.unbuffered {
        let room = rooms.entry(key(&left.pod)).or_default();
        room.left_out.get_or_insert_with(|| (*left.cause).clone());
    }
    let pods = pods_by_node(&snapshot.pods);
    let nodes: BTreeMap<_, _> = snapshot.nodes.iter().map(|it| (&it.name, it)).collect();
    let starting = snapshot
        .claims
        .iter()
        .filter(|it| !it.conditions().is_true(INITIALIZED));
    let starting: HashSet<_> = starting
        .filter_map(|it| it.metadata.name.as_deref())
        .collect();
    let by_host = plan.buffered.iter().into_group_map_by(|it| it.target());
    for (host, placed) in by_host.into_iter().sorted_by_key(|(host, _)| *host) {
        let node = placed[0].node.as_ref().and_then(|name| nodes.get(name));
        let node = node.filter(|_| !starting.contains(host));
        let share = |pod: &Pod| match node {
            Some(node) => largest_share(&pod.shape.requests, &node.allocatable),
            None => 1.0,
        };
        let residents = node.and_then(|node| pods.get(&*node.name));
        let is_shared = residents.is_some_and(|pods| pods.iter().any(|pod| pod.is_movable()));
        let all: f64 = placed.iter().map(|it| share(&it.pod)).sum();
        let whole = if is_shared {
            all.max(1.0)
        } else {
            all.max(f64::MIN_POSITIVE)
        };
        let hourly = bill.price(host).unwrap_or_default().hourly();
        for it in placed {
            let room = rooms.entry(key(&it.pod)).or_default();
            room.ready += usize::from(node.is_some());
            room.nodes.insert(host.to_owned());
            *room.requests.entry(host.to_owned()).or_default() += &it.pod.shape.requests;
            room.price_per_hour += hourly * share(&it.pod) / whole;
        }
    }
    for room in rooms.values_mut() {
        room.price_per_hour = (room.price_per_hour * 1e6).round() / 1e6;
    }
    rooms
}

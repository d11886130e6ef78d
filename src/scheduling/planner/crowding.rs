//! Finds out whether moved pods fit only in the order of their plan.
//!
//! A plan takes the largest pods first and fills one node after another. kube-scheduler takes pods
//! as they come, and sends each to the emptiest node. Small pods may then leave the room in pieces
//! that are all too small for a large one, which waits for a new node to boot.

use std::collections::BinaryHeap;
use std::rc::Rc;
use std::sync::Arc;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::Planner;
use crate::api::{Resources, labels};
use crate::model::requirements::Labels;
use crate::model::{Pod, untolerated};
use crate::scheduling::hosts::OpenHosts;
use crate::scheduling::launch::Launch;
use crate::scheduling::plan::Plan;
use crate::scheduling::topology::HostPodCounts;

/// Up to this many batches, each is tried as the last to be bound.
const FEW: usize = 16;

/// A node that the moved pods may be bound to.
struct Room<'r> {
    node: Node<'r>,
    labels: &'r Labels,
    allocatable: &'r Resources,
    free: Resources,
    /// `None` until it has been given a pod.
    counts: Option<HostPodCounts>,
}

enum Node<'r> {
    Host(usize),
    New(&'r Launch),
}

impl Room<'_> {
    /// As kube-scheduler's: the shares of CPU and memory that would be left, in millionths.
    fn score(&self, requests: &Resources) -> i64 {
        let left = |free: i64, asked: i64, all: i64| (free - asked) as f64 / all.max(1) as f64;
        let cpu = left(self.free.cpu, requests.cpu, self.allocatable.cpu);
        let memory = left(self.free.memory, requests.memory, self.allocatable.memory);
        ((cpu + memory) * 1e6) as i64
    }
}

/// Pods of one group, and the zone that they must keep to if any.
type Batch<'r> = (usize, Option<&'r String>);

impl Planner<'_> {
    /// The pods of `plan`, if any, that find no room on the `open` hosts or the new nodes, when the smallest
    /// pods come first and each takes the emptiest node.
    pub fn could_crowd_out(&mut self, open: &OpenHosts, plan: &Plan) -> Option<Vec<Arc<Pod>>> {
        // Where one node holds them all, any pod that goes elsewhere only leaves more room.
        if plan.placed.iter().map(|it| it.target()).dedup().count() + plan.launches.len() <= 1 {
            return None;
        }
        let (groups, hosts) = (Rc::clone(&self.groups), Rc::clone(&self.hosts));
        let on_hosts = plan.placed.iter().filter_map(|it| {
            let host = &hosts.all[*self.host_named.get(it.target())?];
            Some((&it.pod, &*host.labels))
        });
        let on_new = (plan.launches.iter())
            .flat_map(|launch| launch.pods.iter().map(|pod| (pod, &*launch.labels)));
        let all = on_hosts
            .chain(on_new)
            .unique_by(|(pod, _)| Arc::as_ptr(pod));
        let mut batches = FnvHashMap::<Batch, Vec<&Arc<Pod>>>::default();
        for (pod, labels) in all.collect_vec() {
            let number = self.committed.pod_numbers.get(&Arc::as_ptr(pod))?;
            let group = *groups.of_pod[*number].as_ref().ok()?;
            let stage = self.stage(group, self.stage_count(group) - 1);
            // The plan has checked these rules for this zone only.
            let is_zonal = !stage.domain_rules.is_empty() || !pod.volume_claims.is_empty();
            let zone = labels.get(labels::ZONE).filter(|_| is_zonal);
            batches.entry((group, zone)).or_default().push(pod);
        }
        let all: Resources = (batches.values().flatten().map(|it| &it.shape.requests)).sum();
        let size = |group: usize| groups.all[group].shape.requests.share_of(&all);
        let smallest_first = (batches.into_iter())
            .sorted_by(|(a, _), (b, _)| size(a.0).total_cmp(&size(b.0)).then(a.cmp(b)))
            .collect_vec();
        // A small pod that few nodes accept can be crowded out as well.
        let lasts = (0..smallest_first.len()).rev();
        let mut lasts = lasts.take(if smallest_first.len() <= FEW { FEW } else { 1 });
        lasts.find_map(|last| {
            let mut order = smallest_first.iter().collect_vec();
            order[last..].rotate_left(1);
            self.bind_in_order(&order, open, plan)
        })
    }

    /// Gives each pod the emptiest node that accepts it. Returns those that find none, if any.
    fn bind_in_order(
        &mut self,
        batches: &[&(Batch, Vec<&Arc<Pod>>)],
        open: &OpenHosts,
        plan: &Plan,
    ) -> Option<Vec<Arc<Pod>>> {
        let (groups, hosts) = (Rc::clone(&self.groups), Rc::clone(&self.hosts));
        let offers = Rc::clone(&self.sets.offers);
        let existing = hosts.all.iter().enumerate().filter(|(at, _)| open.has(*at));
        let existing = existing.map(|(at, host)| Room {
            node: Node::Host(at),
            labels: &host.labels,
            allocatable: host.node.map_or(&host.capacity, |node| &node.allocatable),
            free: host.free.clone(),
            counts: None,
        });
        let mut rooms = existing
            .chain(plan.launches.iter().map(new_room))
            .collect_vec();
        let (empty, mut crowded_out) = (HostPodCounts::default(), Vec::new());
        for &&((group, zone), ref pods) in batches {
            let stage = self.stage(group, self.stage_count(group) - 1);
            let (shape, rules) = (groups.all[group].shape, &stage.host_rules);
            let at_first = |room: &Room| match room.node {
                Node::Host(at) => &groups.host_counts[at],
                Node::New(_) => &empty,
            };
            let has_space = |room: &Room| {
                shape.requests.fits(&room.free)
                    && room.counts.as_ref().unwrap_or(at_first(room)).admits(rules) > 0
            };
            let suits = |room: &Room| match room.node {
                _ if zone.is_some() && room.labels.get(labels::ZONE) != zone => false,
                Node::Host(at) => stage.hosts.hosts.has(at),
                Node::New(launch) => {
                    let mut pool = offers.pools.iter().filter(|it| it.name == launch.pool);
                    let is_planned = launch.pods.iter().any(|it| Arc::ptr_eq(it, pods[0]));
                    (is_planned || shape.selects(room.labels))
                        && pool
                            .all(|it| untolerated(&it.taints, &shape.tolerations, false).is_none())
                }
            };
            let fitting = (rooms.iter().enumerate()).filter(|(_, it)| has_space(it) && suits(it));
            let mut emptiest: BinaryHeap<_> =
                (fitting.map(|(at, it)| (it.score(&shape.requests), at))).collect();
            for &pod in pods {
                let Some((_, at)) = emptiest.pop() else {
                    crowded_out.push(Arc::clone(pod));
                    continue;
                };
                let room = &mut rooms[at];
                let first = at_first(room);
                (room.counts.get_or_insert_with(|| first.clone())).add(rules, 1);
                room.free -= &shape.requests;
                emptiest.extend(has_space(room).then(|| (room.score(&shape.requests), at)));
            }
        }
        (!crowded_out.is_empty()).then_some(crowded_out)
    }
}

/// A new node with only its daemons. kube-scheduler knows nothing of buffers.
fn new_room(launch: &Launch) -> Room<'_> {
    let planned = launch.pods.iter().chain(&launch.buffer_pods);
    let mut free = &launch.allocatable - &launch.requests;
    planned.for_each(|pod| free += &pod.shape.requests);
    Room {
        node: Node::New(launch),
        labels: &launch.labels,
        allocatable: &launch.allocatable,
        free,
        counts: None,
    }
}

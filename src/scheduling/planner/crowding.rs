//! Finds out whether moved pods fit only in the order of their plan.
//!
//! A plan takes the largest pods first and fills one node after another. kube-scheduler takes pods
//! as they come, and sends each to the emptiest node. Small pods may then leave the room in pieces
//! that are all too small for a large one, which waits for a new node to boot.

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BinaryHeap;
use std::rc::Rc;
use std::sync::Arc;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::Planner;
use crate::api::{Resources, labels};
use crate::model::requirements::Labels;
use crate::model::{Pod, untolerated};
use crate::scheduling::hosts::{Hosts, OpenHosts};
use crate::scheduling::launch::Launch;
use crate::scheduling::plan::Plan;
use crate::scheduling::topology::{ColocationRules, HostPodCounts};

/// Up to this many batches, each is tried as the last to be bound.
const FEW: usize = 16;

/// A node that the moved pods may be bound to.
#[derive(Clone)]
struct Room<'r> {
    node: Node<'r>,
    labels: &'r Labels,
    allocatable: &'r Resources,
    free: Resources,
    counts: Cow<'r, HostPodCounts>,
}

#[derive(Clone, Copy)]
enum Node<'r> {
    Host(usize),
    New(&'r Launch),
}

/// Moved pods of one group, and of one zone if they must keep to that.
struct Batch<'r> {
    pods: Vec<&'r Arc<Pod>>,
    requests: &'r Resources,
    rules: Rc<ColocationRules>,
    /// The indexes of the rooms that would take the first of them.
    rooms: Vec<usize>,
}

/// A pod group, and the zone that its pods must keep to if any.
type BatchKey<'r> = (usize, Option<&'r String>);

impl Room<'_> {
    #[inline(always)]
    fn takes(&self, requests: &Resources, rules: &ColocationRules) -> bool {
        requests.fits(&self.free) && self.counts.admits(rules) > 0
    }

    /// As kube-scheduler's: the shares of CPU and memory that would be left, in millionths.
    fn score(&self, requests: &Resources) -> i64 {
        let left = |free: i64, asked: i64, all: i64| (free - asked) as f64 / all.max(1) as f64;
        let cpu = left(self.free.cpu, requests.cpu, self.allocatable.cpu);
        let memory = left(self.free.memory, requests.memory, self.allocatable.memory);
        ((cpu + memory) * 1e6) as i64
    }
}

impl Planner<'_> {
    /// The pods of `plan` that find no room on the `open` hosts or the new nodes, when the smallest
    /// pods come first and each takes the emptiest node.
    pub fn crowded_out(&mut self, open: &OpenHosts, plan: &Plan) -> Vec<Arc<Pod>> {
        // Where one node holds them all, any pod that goes elsewhere only leaves more room.
        if plan.placed.iter().map(|it| it.target()).dedup().count() + plan.launches.len() <= 1 {
            return Vec::new();
        }
        let (groups, hosts) = (Rc::clone(&self.groups), Rc::clone(&self.hosts));
        let existing = hosts.all.iter().enumerate().filter(|(at, _)| open.has(*at));
        let existing = existing.map(|(at, host)| Room {
            node: Node::Host(at),
            labels: &host.labels,
            allocatable: host.node.map_or(&host.capacity, |node| &node.allocatable),
            free: host.free.clone(),
            counts: Cow::Borrowed(&groups.host_counts[at]),
        });
        let rooms = (existing.chain(plan.launches.iter().map(new_room))).collect_vec();
        let in_zone = LazyCell::new(|| {
            (0..rooms.len()).into_group_map_by(|at| rooms[*at].labels.get(labels::ZONE))
        });
        let anywhere = (0..rooms.len()).collect_vec();
        let batches = self.smallest_first(&hosts, plan).into_iter();
        let batches = batches.map(|((group, zone), pods)| {
            let among = match zone {
                Some(_) => in_zone.get(&zone).map_or(&[][..], Vec::as_slice),
                None => &anywhere,
            };
            self.batch(group, pods, &rooms, among)
        });
        let batches = batches.collect_vec();
        // A pod spoils at most one room for the others.
        let pods: usize = batches.iter().map(|it| it.pods.len()).sum();
        if batches.iter().all(|it| it.rooms.len() >= pods) {
            return Vec::new();
        }
        // A small pod that few nodes accept can be crowded out as well.
        let lasts = (0..batches.len()).rev();
        let lasts = lasts.take(if batches.len() <= FEW { FEW } else { 1 });
        let mut outcomes = lasts.map(|last| {
            let mut order = batches.iter().collect_vec();
            order[last..].rotate_left(1);
            bind_in_order(&order, rooms.clone())
        });
        outcomes.find(|it| !it.is_empty()).unwrap_or_default()
    }

    /// The pods of `plan`, each once, by batch.
    fn smallest_first<'r>(
        &mut self,
        hosts: &'r Hosts,
        plan: &'r Plan,
    ) -> Vec<(BatchKey<'r>, Vec<&'r Arc<Pod>>)> {
        let groups = Rc::clone(&self.groups);
        let on_hosts = plan.placed.iter().filter_map(|it| {
            let host = &hosts.all[*self.host_named.get(it.target())?];
            Some((&it.pod, &*host.labels))
        });
        let on_new = (plan.launches.iter())
            .flat_map(|launch| launch.pods.iter().map(|pod| (pod, &*launch.labels)));
        let all = (on_hosts.chain(on_new)).unique_by(|(pod, _)| Arc::as_ptr(pod));
        let grouped = all.filter_map(|(pod, labels)| {
            let number = self.committed.pod_numbers.get(&Arc::as_ptr(pod))?;
            Some((pod, labels, *groups.of_pod[*number].as_ref().ok()?))
        });
        let mut batches = FnvHashMap::<BatchKey, Vec<_>>::default();
        for (pod, labels, group) in grouped.collect_vec() {
            let stage = self.stage(group, self.stage_count(group) - 1);
            // The plan has checked these rules for this zone only.
            let is_zonal = !stage.domain_rules.is_empty() || !pod.volume_claims.is_empty();
            let zone = is_zonal.then(|| labels.get(labels::ZONE)).flatten();
            batches.entry((group, zone)).or_default().push(pod);
        }
        let all: Resources = (batches.values().flatten().map(|it| &it.shape.requests)).sum();
        let size = |group: usize| groups.all[group].shape.requests.share_of(&all);
        (batches.into_iter())
            .sorted_by(|(a, _), (b, _)| size(a.0).total_cmp(&size(b.0)).then(a.cmp(b)))
            .collect()
    }

    /// The batch of these `pods`, of which there is at least one. `among` holds indexes of `rooms`.
    fn batch<'r>(
        &mut self,
        group: usize,
        pods: Vec<&'r Arc<Pod>>,
        rooms: &[Room],
        among: &[usize],
    ) -> Batch<'r> {
        let stage = self.stage(group, self.stage_count(group) - 1);
        let (first, shape) = (pods[0], self.groups.all[group].shape);
        let suits = |room: &Room| match room.node {
            Node::Host(at) => stage.hosts.hosts.has(at),
            Node::New(launch) => {
                let pools = self.sets.offers.pools.iter();
                let mut pool = pools.filter(|it| it.name == launch.pool);
                let is_planned = launch.pods.iter().any(|it| Arc::ptr_eq(it, first));
                (is_planned || shape.selects(room.labels))
                    && pool.all(|it| untolerated(&it.taints, &shape.tolerations, false).is_none())
            }
        };
        let (requests, rules) = (&first.shape.requests, &stage.host_rules);
        let fits = |at: &usize| rooms[*at].takes(requests, rules) && suits(&rooms[*at]);
        Batch {
            rooms: among.iter().copied().filter(fits).collect(),
            rules: Rc::clone(rules),
            requests,
            pods,
        }
    }
}

/// Gives each pod the emptiest node that accepts it. Returns those that find none.
fn bind_in_order(batches: &[&Batch], mut rooms: Vec<Room>) -> Vec<Arc<Pod>> {
    let mut crowded_out = Vec::new();
    for batch in batches {
        let (requests, rules) = (batch.requests, &*batch.rules);
        let rank =
            |room: &Room, at| (room.takes(requests, rules)).then(|| (room.score(requests), at));
        let ranked = batch.rooms.iter().filter_map(|at| rank(&rooms[*at], *at));
        let mut emptiest: BinaryHeap<_> = ranked.k_largest_relaxed(batch.pods.len()).collect();
        for &pod in &batch.pods {
            let Some((_, at)) = emptiest.pop() else {
                crowded_out.push(Arc::clone(pod));
                continue;
            };
            let room = &mut rooms[at];
            room.counts.to_mut().add(rules, 1);
            room.free -= requests;
            emptiest.extend(rank(room, at));
        }
    }
    crowded_out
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
        counts: Cow::default(),
    }
}

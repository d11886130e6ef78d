//! Keeps pods that already have a node in flight from getting another.
//!
//! First fit cannot find a tight packing again, and kube-scheduler changes it further as the nodes
//! join. So each pod goes back to its nominated host. A pod that has lost that place waits for the
//! rest of its wave, the claims that were made at about the same time, as long as they have enough
//! free resources in total.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use fnv::{FnvHashMap, FnvHashSet};
use jiff::Timestamp;

use super::assigner::Assigner;
use super::assignment::GroupPods;
use crate::api::Resources;
use crate::model::Pod;
use crate::scheduling::history::{digest, planned_for};
use crate::scheduling::topology::{ColocationRules, Stage};

/// Claims made within this time of a pod's nomination belong to its wave. A pod never waits for
/// later ones.
const WAVE: Duration = Duration::from_secs(60);

/// What the hosts in flight have left for the pods that lost their places.
struct WaveRoom {
    spare: Resources,
    /// Those that a search has passed are moved to the back, so that searches stay short.
    hosts: VecDeque<usize>,
}

impl<'a> Assigner<'_, 'a> {
    /// Places the pods that have a host or a wave from an earlier pass, and removes them from the
    /// batches.
    pub(super) fn keep_nominations(&mut self, batches: &mut [GroupPods<'a>]) {
        let nominations = &self.planner.options.nominations;
        let in_flight = &self.scope.open.in_flight;
        if in_flight.is_empty() && nominations.targets().next().is_none() {
            return;
        }
        let (recorded, inherited) = self.inherited();

        let mut displaced = Vec::new();
        for batch in batches.iter_mut() {
            let stage = self.most_relaxed(batch.group);
            let mut lost = GroupPods {
                group: batch.group,
                pods: Vec::new(),
            };
            batch.pods.retain(|&pod| {
                let target = self
                    .nominated_host(pod)
                    .or_else(|| Some((*recorded.get(&digest(pod))?, Duration::ZERO)));
                match target
                    .filter(|(_, waited)| *waited < self.planner.options.settings.binding_patience)
                {
                    Some((host, _)) if self.fits_host(batch.group, &stage, host) => {
                        self.place_on_host(pod, batch.group, &stage.host_rules, host)
                    }
                    _ if !in_flight.is_empty() && self.wave_end(pod, inherited).is_some() => {
                        lost.pods.push(pod)
                    }
                    _ => return true,
                }
                false
            });
            displaced.push(lost);
        }
        for lost in &mut displaced {
            self.place(lost, false);
        }
        let mut room = WaveRoom {
            spare: (in_flight.iter().map(|it| self.free(*it).non_negative()))
                .fold(Resources::default(), |sum, free| &sum + &free),
            hosts: in_flight.iter().copied().collect(),
        };
        for (batch, mut lost) in batches.iter_mut().zip(displaced) {
            let (stage, mut stuck) = (self.most_relaxed(lost.group), false);
            lost.pods.retain(|&pod| {
                stuck = stuck || !self.wait_for_wave(pod, lost.group, &stage, &mut room, inherited);
                stuck
            });
            batch.pods.splice(0..0, lost.pods);
        }
    }

    /// The host that each pod was planned for by the claims that have no nominations, by the pod's
    /// digest, and the creation time of the newest such claim.
    fn inherited(&self) -> (FnvHashMap<u32, usize>, Option<Timestamp>) {
        let (hosts, nominations) = (&self.hosts, &self.planner.options.nominations);
        let in_flight = &self.scope.open.in_flight;
        let targets = LazyCell::new(|| nominations.targets().collect::<FnvHashSet<_>>());
        // In-flight claims with no nominations were made before a restart, or by another
        // controller.
        let inherited = in_flight
            .iter()
            .map(|at| (*at, &hosts.all[*at]))
            .filter(|(_, host)| !targets.contains(host.name));
        let recorded: FnvHashMap<_, _> = inherited
            .clone()
            .flat_map(|(at, host)| {
                host.claim
                    .into_iter()
                    .flat_map(planned_for)
                    .map(move |pod| (pod, at))
            })
            .collect();
        (
            recorded,
            inherited.filter_map(|(_, host)| host.created()).max(),
        )
    }

    /// Puts deferred pods back where earlier passes did, if there is still room. Otherwise their
    /// claims would look unneeded, or go to other pods.
    pub(super) fn keep_deferred(&mut self, batches: &mut [GroupPods<'a>]) {
        if batches.is_empty() {
            return;
        }
        let (groups, (recorded, _)) = (Rc::clone(&self.groups), self.inherited());
        for batch in batches {
            let group = &groups.all[batch.group];
            let rules = LazyCell::new(|| {
                let counts = group.counters.iter().copied();
                Rc::new(ColocationRules {
                    counts: counts
                        .filter(|it| groups.counters.is_per_node(*it))
                        .collect(),
                    ..ColocationRules::default()
                })
            });
            batch.pods.retain(|&pod| {
                let place = self.planner.options.nominations.place_of(&pod.uid);
                let host = (place.and_then(|name| self.planner.host_named.get(name)))
                    .or_else(|| recorded.get(&digest(pod)))
                    .copied()
                    .filter(|it| self.open.has(*it) && pod.shape.requests.fits(self.free(*it)));
                host.inspect(|host| self.place_on_host(pod, batch.group, &rules, *host))
                    .is_none()
            });
        }
    }

    /// Puts the pods of buffers back on the hosts that they had, where those still have room.
    pub(super) fn keep_buffers_in_place(&mut self, batches: &mut [GroupPods<'a>]) {
        for batch in batches {
            let stage = self.most_relaxed(batch.group);
            batch.pods.retain(|&pod| {
                let target = self.planner.options.nominations.buffer_target(&pod.uid);
                let host = target.and_then(|name| self.planner.host_named.get(name).copied());
                let host = host.filter(|host| self.fits_host(batch.group, &stage, *host));
                host.inspect(|host| self.place_on_host(pod, batch.group, &stage.host_rules, *host))
                    .is_none()
            });
        }
    }

    /// The group's last stage, which has no preferences left.
    fn most_relaxed(&mut self, group: usize) -> Rc<Stage<'a>> {
        self.planner
            .stage(group, self.planner.stage_count(group) - 1)
    }

    /// The latest creation time of a claim in the pod's wave, if it has a wave. `inherited` is that
    /// of the newest claim with no nominations.
    fn wave_end(&self, pod: &Pod, inherited: Option<Timestamp>) -> Option<Timestamp> {
        match self.planner.options.nominations.of(&pod.uid) {
            Some(nomination) => self
                .nominated_host(pod)
                .and(nomination.since.checked_add(WAVE).ok()),
            None => inherited
                .filter(|newest| pod.unschedulable_since.is_none_or(|since| since <= *newest)),
        }
    }

    /// Places a pod on a host of its wave although that is too full, and subtracts its requests
    /// from whichever of the wave's hosts have resources left. False if they have too few in total.
    fn wait_for_wave(
        &mut self,
        pod: &'a Arc<Pod>,
        group: usize,
        stage: &Stage,
        room: &mut WaveRoom,
        inherited: Option<Timestamp>,
    ) -> bool {
        let hosts = Rc::clone(&self.hosts);
        let end = self.wave_end(pod, inherited);
        let requests = &pod.shape.requests;
        if !requests.fits(&room.spare) {
            return false;
        }
        let (mut spare, mut wave, mut chosen) = (Resources::default(), Vec::new(), None);
        let is_enough = room.hosts.iter().position(|&host| {
            if hosts.all[host].created() <= end && stage.hosts.hosts.has(host) {
                spare += &self.free(host).non_negative();
                wave.push(host);
                let mut suits =
                    || requests.fits(&hosts.all[host].free) && self.accepts(group, stage, host);
                chosen = chosen.or_else(|| suits().then_some(host));
            }
            chosen.is_some() && requests.fits(&spare)
        });
        let (Some(passed), Some(chosen)) = (is_enough, chosen) else {
            return false;
        };
        room.hosts.rotate_left(passed);
        room.spare -= requests;
        let mut missing = requests.clone();
        for host in wave {
            let free = &mut self.usage_mut(host).free;
            let given = missing.each_min(&free.non_negative());
            *free -= &given;
            missing -= &given;
            if missing.is_zero() {
                break;
            }
        }
        self.usage_mut(chosen).free += requests;
        self.place_on_host(pod, group, &stage.host_rules, chosen);
        true
    }
}

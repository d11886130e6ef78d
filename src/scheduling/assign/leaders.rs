//! Places leaders, the pods with which others must share a node, only where those others fit too.
//!
//! A leader and its share of the followers make a party. If a host takes the whole party, they all
//! go there at once. Otherwise the leader goes to a new node, and the packer bundles them.

use std::iter::repeat_n;
use std::rc::Rc;
use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::assigner::{Assigner, HostSearch, StageAttempt};
use super::assignment::GroupPods;
use crate::api::Resources;
use crate::model::Pod;
use crate::scheduling::math::ResourceVector;
use crate::scheduling::topology::{Counter, HostPodCounts, RuleKind};

/// Who follows whom. Batches are named by their indexes.
#[derive(Default)]
struct Ties<'a> {
    /// Per counter, the batches that need one of its pods on their node, smallest first.
    followers: FnvHashMap<Counter, Vec<usize>>,
    /// Per counter, the batches that are in it and do not follow it.
    leaders: FnvHashMap<Counter, Vec<usize>>,
    /// Per batch of followers, its required rules.
    attempts: FnvHashMap<usize, StageAttempt<'a>>,
    /// Per batch, how many of its pods are in no party yet.
    left: Vec<usize>,
}

impl<'a> Assigner<'_, 'a> {
    /// Places the leaders that follow nobody, and removes what it places from the batches.
    pub(super) fn place_leaders(&mut self, batches: &mut [GroupPods<'a>]) {
        if self.hosts.all.is_empty() {
            return;
        }
        let mut ties = self.ties(batches);
        if ties.followers.is_empty() {
            return;
        }
        for at in 0..batches.len() {
            while ties.left[at] > 0 && self.leads(&ties, at, batches[at].pods[0]) {
                let party = self.party(&ties, batches, at);
                // If no node holds the whole party, it leaves more and more of its followers behind.
                let mut sizes = std::iter::successors(Some(party.len()), |size| Some(size / 2))
                    .take_while(|size| *size > 0);
                if !sizes.any(|size| self.place_party(&mut ties, batches, at, &party[..size])) {
                    break;
                }
            }
        }
    }

    /// Also places the followers that fit beside a leader that already has a host.
    fn ties(&mut self, batches: &mut [GroupPods<'a>]) -> Ties<'a> {
        let (groups, mut ties) = (Rc::clone(&self.groups), Ties::default());
        for (at, batch) in batches.iter_mut().enumerate().rev() {
            let Some(counter) = groups.all[batch.group].host_affinity() else {
                continue;
            };
            let attempt = self.required_attempt(batch.group);
            if !self.may_be_first(&attempt.stage.host_rules, counter) {
                self.place(batch, false);
            }
            if !batch.pods.is_empty() && attempt.new_node_rules.affinities.contains(&counter) {
                ties.followers.entry(counter).or_default().push(at);
                ties.attempts.insert(at, attempt);
            }
        }
        for (at, batch) in batches.iter().enumerate() {
            let group = &groups.all[batch.group];
            for counter in group.counters.iter() {
                if ties.followers.contains_key(counter) && group.host_affinity() != Some(*counter) {
                    ties.leaders.entry(*counter).or_default().push(at);
                }
            }
        }
        ties.left = batches.iter().map(|batch| batch.pods.len()).collect();
        ties
    }

    /// Whether a pod of the batch `at` can be the first of a party.
    fn leads(&mut self, ties: &Ties, at: usize, pod: &Pod) -> bool {
        let hold = (self.planner.options.unbound).launch_hold(pod, false, self.planner.now);
        let rules = ties.attempts.get(&at).map(|it| &it.new_node_rules);
        hold.is_none()
            && !self.is_overdue(pod)
            && rules.is_none_or(|rules| {
                let mut wanted = rules.affinities.iter();
                wanted.all(|counter| self.may_be_first(rules, *counter))
            })
    }

    /// The followers that count on one pod of the batch `leader`: a batch for each pod, and each
    /// after the one that it follows.
    fn party(&self, ties: &Ties, batches: &[GroupPods], leader: usize) -> Vec<usize> {
        let (mut party, mut served) = (vec![leader], FnvHashSet::default());
        let counters = |batch: usize| &self.groups.all[batches[batch].group].counters;
        let left = |batch: &usize| ties.left[*batch] - usize::from(*batch == leader);
        let mut next = 0;
        while let Some(&member) = party.get(next) {
            next += 1;
            for counter in counters(member).iter().filter(|it| served.insert(**it)) {
                let followers = ties.followers.get(counter).into_iter().flatten();
                let leaders = ties.leaders.get(counter).into_iter().flatten();
                let here = party.iter().filter(|it| counters(**it).contains(counter));
                let here = here.count();
                let all = leaders.map(|it| ties.left[*it]).sum::<usize>().max(here);
                let share = |pods: usize| (pods * here).div_ceil(all);
                let total = share(followers.clone().map(left).sum());
                party.extend(
                    followers
                        .flat_map(|it| repeat_n(*it, share(left(it))))
                        .take(total),
                );
            }
        }
        party.split_off(1)
    }

    /// Places one pod of the batch `at` where these followers fit too. False if there is no such
    /// place.
    fn place_party(
        &mut self,
        ties: &mut Ties<'a>,
        batches: &mut [GroupPods<'a>],
        at: usize,
        party: &[usize],
    ) -> bool {
        let (group, pod) = (batches[at].group, batches[at].pods[0]);
        let followers = party.iter().map(|it| &ties.attempts[it]).collect_vec();
        let Some((leader, host)) = (0..self.planner.stage_count(group)).find_map(|step| {
            let leader = self.attempt(group, step);
            let host = self.host_for_party(&leader, &followers);
            (host.is_some() || self.send_party(pod, &leader, &followers)).then_some((leader, host))
        }) else {
            return false;
        };
        let members = [(at, &leader)].into_iter();
        for (batch, attempt) in members.chain(party.iter().copied().zip(followers)) {
            ties.left[batch] -= 1;
            let Some(host) = host else { continue };
            if self.fits_host(attempt.group, &attempt.stage, host) && self.allows_on(attempt, host)
            {
                let pod = batches[batch].pods.remove(0);
                self.place_on_host(pod, attempt.group, &attempt.stage.host_rules, host);
            }
        }
        if host.is_none() {
            batches[at].pods.remove(0);
            // The others that match their own affinity must now follow this one to its new node.
            if let Some(counter) = self.groups.all[group].host_affinity() {
                self.affinity_needs.first_on_new_node.insert(counter);
                self.occupied.insert(counter, true);
            }
        }
        true
    }

    /// The first host that takes a leader and its followers.
    fn host_for_party(
        &mut self,
        leader: &StageAttempt<'a>,
        followers: &[&StageAttempt<'a>],
    ) -> Option<usize> {
        let groups = Rc::clone(&self.groups);
        let members = followers.iter().copied().chain([leader]);
        let requests: Resources = members.map(|it| &groups.all[it.group].shape.requests).sum();
        let mut search = HostSearch::default();
        while let Some(host) = self.next_candidate(&mut search, &requests) {
            // An affinity over a wider domain may be to the leader itself, which is not there yet.
            let suits = |it: &&StageAttempt| {
                let mut rules = it.stage.domain_rules.iter();
                it.stage.hosts.hosts.has(host)
                    && (rules.any(|own| matches!(own.rule.kind, RuleKind::Affinity))
                        || self.allows_on(it, host))
            };
            let usage = self.host_usage.get(&host);
            let counts = usage.map_or(&groups.host_counts[host], |usage| &usage.pod_counts);
            if requests.fits(self.free(host))
                && followers.iter().all(suits)
                && admits(counts.clone(), leader, followers)
                && self.allows_on(leader, host)
                && self.fits_host(leader.group, &leader.stage, host)
            {
                return Some(host);
            }
            self.pass_over(&mut search, leader);
        }
        None
    }

    /// Sends a leader to a new node, if one can hold its followers too.
    fn send_party(
        &mut self,
        pod: &'a Arc<Pod>,
        leader: &StageAttempt<'a>,
        followers: &[&StageAttempt<'a>],
    ) -> bool {
        let sets = &mut self.planner.sets;
        let (mut offerings, mut need) = (self.scope.offerings, ResourceVector::default());
        let members = followers.iter().copied().chain([leader]);
        for (count, member) in members.dedup_by_with_count(|a, b| a.id == b.id) {
            let own = sets.union(member.placements.iter().map(|it| it.offerings));
            offerings = sets.intersect(offerings, own);
            let count = count.try_into().unwrap_or(u32::MAX);
            need = need.plus(&self.groups.all[member.group].need, count);
        }
        (sets.cheapest(offerings, &need, &self.scope.balance)).is_some()
            && admits(HostPodCounts::default(), leader, followers)
            && self.send_to_new_node(pod, leader)
    }

    fn allows_on(&self, attempt: &StageAttempt, host: usize) -> bool {
        let domains = attempt.stage.keys.iter().map(|key| key.of_host[host]);
        self.allows(attempt, &domains.collect_vec())
    }
}

/// Whether the rules about a single node let a party onto one that has these pods.
fn admits(mut counts: HostPodCounts, leader: &StageAttempt, followers: &[&StageAttempt]) -> bool {
    [&leader].into_iter().chain(followers).all(|member| {
        let admitted = counts.admits(&member.stage.host_rules) > 0;
        counts.add(&member.stage.host_rules, 1);
        admitted
    })
}

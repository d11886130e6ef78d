//! Places pods on hosts: nodes that exist or are in flight.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;

use super::assigner::{Assigner, HostUsage, StageAttempt};
use crate::api::Resources;
use crate::model::Pod;
use crate::scheduling::hosts::HostState;
use crate::scheduling::topology::{ColocationRules, Domain, Stage};

impl<'a> Assigner<'_, 'a> {
    /// The first host that takes the pod. Hosts only fill up, so one that the pod did not fit is
    /// not tried again for this stage.
    pub(super) fn find_host(&mut self, attempt: &mut StageAttempt<'a>) -> Option<usize> {
        for at in 0..attempt.deferred.len() {
            if self.allows(attempt, &attempt.deferred[at].0) {
                while let Some(&host) = attempt.deferred[at].1.front() {
                    if self.fits_host(attempt.group, &attempt.stage, host) {
                        return Some(host);
                    }
                    attempt.deferred[at].1.pop_front();
                }
            }
        }
        let requests = &self.groups.all[attempt.group].shape.requests;
        while let Some(host) = self.next_candidate(&mut attempt.search, requests) {
            if self.fits_host(attempt.group, &attempt.stage, host) {
                let domains = domains(&attempt.stage, host);
                if self.allows(attempt, &domains) {
                    return Some(host);
                }
                match attempt
                    .deferred
                    .iter_mut()
                    .find(|(known, _)| *known == domains)
                {
                    Some((_, hosts)) => hosts.push_back(host),
                    None => attempt.deferred.push((domains, [host].into())),
                }
            }
            let mut search = std::mem::take(&mut attempt.search);
            self.pass_over(&mut search, attempt);
            attempt.search = search;
        }
        None
    }

    /// Finds a host for an overdue pod: one that is in flight or runs only daemons. Such a host may
    /// have been launched for the pod, and using it keeps the pod from getting node after node.
    pub(super) fn find_unused_host(&mut self, attempt: &mut StageAttempt<'a>) -> Option<usize> {
        for at in attempt.next_unused..self.hosts.all.len() {
            let host = &self.hosts.all[at];
            let unused = host.state == HostState::InFlight
                || (host.claim.is_some() && host.pods.iter().all(|pod| pod.belongs_to_node()));
            if !unused || !self.fits_host(attempt.group, &attempt.stage, at) {
                attempt.next_unused += usize::from(attempt.next_unused == at);
            } else if self.allows(attempt, &domains(&attempt.stage, at)) {
                return Some(at);
            }
        }
        None
    }

    /// The pod's nominated host, if that still takes pods, and how long the pod could have been
    /// bound there.
    pub(super) fn nominated_host(&self, pod: &Pod) -> Option<(usize, Duration)> {
        let nominations = &self.planner.options.nominations;
        let nomination = nominations.of(&pod.uid)?;
        let at = *self
            .planner
            .host_named
            .get(&*nomination.target)
            .filter(|host| self.open.has(**host))?;
        let start = nominations.backlog_seen.max(nomination.since);
        Some((at, self.hosts.all[at].wait_of(pod, start, self.planner.now)))
    }

    /// Whether kube-scheduler has left the pod unbound for too long although it seems to fit. An
    /// earlier pass must have found it late, so that it is known by now whether a node was already
    /// launched for it.
    pub(super) fn is_overdue(&self, pod: &Pod) -> bool {
        let options = self.planner.options;
        options.nominations.of(&pod.uid).is_some_and(|it| it.late)
            && (self.nominated_host(pod))
                .is_some_and(|(_, waited)| waited > options.settings.overdue_after())
    }

    /// Whether the pod fits the host, in everything but the domain rules.
    #[inline]
    pub(super) fn fits_host(&mut self, group: usize, stage: &Stage, host: usize) -> bool {
        let requests = &self.groups.all[group].shape.requests;
        requests.fits(&self.hosts.all[host].free)
            && requests.fits(self.free(host))
            && self.accepts(group, stage, host)
    }

    /// Whether the host passes the pod's node filter, rules over the hostname and volume limits.
    pub(super) fn accepts(&mut self, group: usize, stage: &Stage, host: usize) -> bool {
        if !self.open.has(host) || !stage.hosts.hosts.has(host) {
            return false;
        }
        let rules = &stage.host_rules;
        let wanted = rules
            .affinities
            .iter()
            .filter(|counter| !self.may_be_first(rules, **counter))
            .collect_vec();
        let (pod_counts, attachable) = match self.host_usage.get(&host) {
            Some(usage) => (&usage.pod_counts, &usage.attachable),
            None => (
                &self.groups.host_counts[host],
                &self.hosts.all[host].attachable,
            ),
        };
        let volumes = &self.groups.all[group].volumes;
        pod_counts.admits(rules) > 0
            && wanted.iter().all(|counter| pod_counts.has(**counter))
            && attachable
                .iter()
                .all(|(driver, left)| volumes.new_attachments(pod_counts, driver) <= (*left).max(0))
    }

    #[inline]
    pub(super) fn free(&self, host: usize) -> &Resources {
        self.host_usage
            .get(&host)
            .map_or(&self.hosts.all[host].free, |usage| &usage.free)
    }

    pub(super) fn usage_mut(&mut self, host: usize) -> &mut HostUsage<'a> {
        self.host_usage.entry(host).or_insert_with(|| HostUsage {
            free: self.hosts.all[host].free.clone(),
            pod_counts: self.groups.host_counts[host].clone(),
            attachable: self.hosts.all[host].attachable.clone(),
        })
    }

    pub(super) fn place_on_host(
        &mut self,
        pod: &'a Arc<Pod>,
        group: usize,
        rules: &Rc<ColocationRules>,
        host: usize,
    ) {
        let groups = Rc::clone(&self.groups);
        let (group, usage) = (&groups.all[group], self.usage_mut(host));
        usage.free -= &group.shape.requests;
        group
            .volumes
            .attach(&mut usage.attachable, &usage.pod_counts);
        usage.pod_counts.add(rules, 1);
        self.open.shrink(host, &self.host_usage[&host].free);
        for counter in &rules.counts {
            self.holders(*counter).insert(host);
        }
        self.occupied
            .extend(rules.counts.iter().map(|counter| (*counter, true)));
        let is_in_flight = self.hosts.all[host].state == HostState::InFlight;
        self.topology
            .add_on_host(&group.counters, host, is_in_flight);
        self.out.on_hosts.push((pod, host, Rc::clone(rules)));
    }
}

fn domains(stage: &Stage, host: usize) -> Vec<Option<Domain>> {
    stage.keys.iter().map(|key| key.of_host[host]).collect()
}

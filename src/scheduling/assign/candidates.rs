//! Narrows a long search of the hosts to those that could take the pod, 64 hosts at a time.

use std::rc::Rc;

use super::assigner::{Assigner, HostSearch, StageAttempt};
use crate::api::Resources;
use crate::scheduling::math::BitSet;
use crate::scheduling::topology::{Counter, RuleKind};

/// A search works out its candidates once it has looked at this many hosts.
const SHORT_SEARCH: usize = 8;

impl Assigner<'_, '_> {
    /// The host that a search looks at next.
    pub(super) fn next_candidate(
        &self,
        search: &mut HostSearch,
        requests: &Resources,
    ) -> Option<usize> {
        loop {
            let found = self.open.first_candidate(search.next, requests);
            let allowed = match &search.candidates {
                Some(candidates) => found.and_then(|host| candidates.first_from(host)),
                None => found,
            };
            search.next = allowed.unwrap_or(self.hosts.all.len());
            if allowed.is_none() || allowed == found {
                return allowed;
            }
        }
    }

    /// Moves a search past the host that it has just looked at.
    pub(super) fn pass_over(&mut self, search: &mut HostSearch, attempt: &StageAttempt) {
        search.next += 1;
        search.ruled_out += 1;
        if search.ruled_out == SHORT_SEARCH {
            search.candidates = Some(self.candidates(attempt));
        }
    }

    /// The hosts that have a pod of a counter.
    pub(super) fn holders(&mut self, counter: Counter) -> &mut BitSet {
        let running = || self.groups.residents[counter].iter().copied().collect();
        self.holders.entry(counter).or_insert_with(running)
    }

    /// Leaves out hosts that the rules refuse, and will refuse wherever the group's other pods go.
    fn candidates(&mut self, attempt: &StageAttempt) -> BitSet {
        let stage = Rc::clone(&attempt.stage);
        let (rules, mut hosts) = (&stage.host_rules, stage.hosts.hosts.clone());
        for cap in &rules.caps {
            if cap.most <= u32::from(rules.adds_to(cap.counter)) {
                hosts.remove_all(self.holders(cap.counter));
            }
        }
        for exclusion in &rules.exclusions {
            let mut barred = self.holders(exclusion.counter).clone();
            (exclusion.spared.iter()).for_each(|it| barred.remove_all(self.holders(*it)));
            hosts.remove_all(&barred);
        }
        for &counter in &rules.affinities {
            if !self.may_be_first(rules, counter) {
                hosts = hosts.and(self.holders(counter));
            }
        }
        for (counted, own) in attempt.counted_rules.iter().zip(&stage.domain_rules) {
            if !own.counts_itself || matches!(own.rule.kind, RuleKind::AntiAffinity) {
                for (domain, within) in &stage.keys[own.key].hosts_by_domain {
                    if !self.topology.allows(counted, own, *domain) {
                        hosts.remove_all(within);
                    }
                }
            }
        }
        hosts
    }
}

//! Chooses the machines of each create call, and has the pool created when they need it.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::jobs::{DueJobs, Job, Now};
use super::tracked::{MachineState, Wanted};
use super::tracker::{MachineTracker, MachinesPoolState};
use crate::azure::Failure;
use crate::catalog::machine::MachineSpec;
use crate::provider::Origin;

/// Azure takes seconds to answer a create, so several must be under way to use the allowance.
const CONCURRENT_CALLS: usize = 16;

/// The machines of one PUT. They share a template, and the first is the one in the URL.
#[derive(Debug)]
pub struct CreateCall {
    pub machines: Vec<(String, Arc<MachineSpec>, Origin)>,
    pub template: u64,
    /// Whether this is the single machine of a [`BatchProbe`](super::tracker::BatchProbe).
    pub probe: bool,
    pub sent: Now,
}

impl MachineTracker {
    pub fn expect(&mut self, count: usize, now: Instant) {
        self.creates.timer.expect(count, now);
    }

    pub fn has_fallen_back(&self, now: Instant) -> bool {
        self.creates.batch_size.has_fallen_back(now)
    }

    /// Every tracked claim, with the spec of its create if quota figures from `quota_read` may not
    /// include that machine.
    pub fn launches(
        &self,
        quota_read: Instant,
    ) -> impl Iterator<Item = (&str, Option<&MachineSpec>)> {
        self.entries.values().map(move |entry| {
            let failed = entry.is_closed() || entry.machine().is_some_and(|m| m.state.is_failure());
            let spec = match &entry.goal {
                Wanted::Create {
                    spec,
                    in_quota_from,
                    ..
                } if !failed && in_quota_from.is_none_or(|at| at > quota_read) => Some(&**spec),
                _ => None,
            };
            (entry.origin.claim.as_str(), spec)
        })
    }

    pub(super) fn plan_creates(&mut self, due: &mut DueJobs) {
        let creates = &self.creates;
        if creates.awaiting_token || creates.under_way >= CONCURRENT_CALLS {
            return;
        }
        if !creates.backoff.has_elapsed(due)
            || self.next_template(due).is_none()
            || self.list_must_catch_up(due)
        {
            return;
        }
        match self.creates.pool {
            MachinesPoolState::Assumed => {
                self.creates.awaiting_token = true;
                due.jobs.push(Job::Create);
            }
            MachinesPoolState::Missing if self.creates.pool_backoff.has_elapsed(due) => {
                self.creates.pool = MachinesPoolState::Creating;
                due.jobs.push(Job::CreatePool);
            }
            MachinesPoolState::Missing | MachinesPoolState::Creating => {}
        }
    }

    /// The template whose batch should be sent next: of those due, the one that has waited longest.
    fn next_template(&self, due: &mut DueJobs) -> Option<u64> {
        let limit = self.creates.batch_size.limit(due.now);
        let mut groups = BTreeMap::<u64, (usize, Instant)>::new();
        for entry in self.entries.values() {
            if let Some(template) = entry
                .queued_template()
                .filter(|_| due.reached(entry.retry.not_before))
            {
                let (count, oldest) = groups.entry(template).or_insert((0, entry.since));
                (*count, *oldest) = (*count + 1, entry.since.min(*oldest));
            }
        }
        let is_probing = |template| {
            self.creates
                .probes
                .get(template)
                .is_some_and(|t| t.under_way)
        };
        groups
            .iter()
            .filter(|(template, _)| !is_probing(*template))
            .filter(|(_, (count, oldest))| {
                *count >= limit || due.reached(self.creates.timer.due(*oldest, &self.settings))
            })
            .min_by_key(|(_, (_, oldest))| *oldest)
            .map(|(template, _)| *template)
    }

    /// Fills the call for which a token is now held, with at most `affordable` machines. `None` if
    /// nothing is left to send.
    pub fn take_creates(&mut self, affordable: usize, now: Now) -> Option<CreateCall> {
        self.creates.awaiting_token = false;
        if self.write_block.is_some() || self.creates.pool != MachinesPoolState::Assumed {
            return None;
        }
        let at = now.instant;
        let template = self.next_template(&mut DueJobs::new(at, at))?;
        let probe = self
            .creates
            .probes
            .get_mut(&template)
            .map(|probe| probe.under_way = true)
            .is_some();
        let limit = if probe {
            1
        } else {
            self.creates.batch_size.limit(at).min(affordable)
        };

        let mut waiting: Vec<_> = (self.entries.iter_mut())
            .filter(|(_, entry)| {
                entry.queued_template() == Some(template) && entry.retry.not_before <= at
            })
            .collect();
        waiting.sort_by_key(|(_, entry)| entry.since);
        let mut machines: Vec<(String, Arc<MachineSpec>, Origin)> = Vec::new();
        for (name, entry) in waiting {
            let Wanted::Create { spec, .. } = &entry.goal else {
                continue;
            };
            // Two templates can have the same hash, so the templates themselves are compared.
            if machines.len() < limit
                && machines
                    .first()
                    .is_none_or(|(_, first, _)| first.template == spec.template)
            {
                machines.push((name.clone(), spec.clone(), entry.origin.clone()));
                entry.state = MachineState::Sending;
            }
        }
        if machines.len() < limit {
            self.creates.timer.sent_partial_batch(now.instant);
        }
        self.creates.under_way += 1;
        Some(CreateCall {
            machines,
            template,
            probe,
            sent: now,
        })
    }

    pub fn pool_created(&mut self, result: Result<(), Arc<Failure>>, now: Instant) {
        match result {
            Ok(()) => {
                self.creates.pool = MachinesPoolState::Assumed;
                self.reads.pool_known_at = now;
                // The budget allows one pool write a minute, so back off if the pool keeps
                // vanishing.
                self.creates.pool_backoff.delay(now);
                self.creates.backoff.reset();
            }
            Err(failure) => {
                self.creates.pool = MachinesPoolState::Missing;
                self.creates.pool_backoff.fail(failure.clone(), now);
                self.creates.backoff.error = Some(failure);
                self.notify_waiting();
            }
        }
    }

    /// A call that began at `started` found no such pool.
    pub(super) fn pool_missing(&mut self, started: Instant, now: Instant) {
        if self.creates.pool == MachinesPoolState::Assumed && started >= self.reads.pool_known_at {
            self.creates.pool = MachinesPoolState::Missing;
            self.reads.pool_known_at = now;
        }
    }
}

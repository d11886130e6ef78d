//! Applies the reply to a list or a GET to the machines that it shows, and to those that it lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use tokio::time::Instant;

use super::backoff::retry_wait;
use super::jobs::Now;
use super::tracked::MachineState;
use super::tracker::{MachineTracker, MachinesPoolState};
use crate::azure::{Failure, Machine};

#[derive(Debug)]
pub enum ReadReply<T> {
    Found(T),
    /// The pool does not exist, and no live Node says otherwise.
    NoPool,
    Failed(Arc<Failure>),
}

impl MachineTracker {
    /// Applies the reply to a list that began at `started`.
    pub fn listed(&mut self, reply: ReadReply<Vec<Arc<Machine>>>, started: Instant, now: Now) {
        let at = now.instant;
        self.end_list(at);
        let reason_before = self.reads.backoff.reason();
        match reply {
            ReadReply::Found(machines) => {
                self.reads.backoff.reset();
                self.reads.listed_at = Some(started);
                if self.creates.pool == MachinesPoolState::Missing
                    && started > self.reads.pool_known_at
                {
                    self.creates.pool = MachinesPoolState::Assumed;
                }
                self.apply_list(machines, started, now);
            }
            ReadReply::NoPool => {
                self.reads.backoff.reset();
                self.reads.listed_at = Some(started);
                self.no_pool(started, at);
            }
            ReadReply::Failed(failure) => {
                self.reads.backoff.delay(at);
                self.reads.backoff.error = Some(failure);
            }
        }
        if self.reads.backoff.reason() != reason_before {
            self.notify_waiting();
        }
    }

    /// Applies the first pages of a list. They count for the machines that they show, and no other.
    pub fn listed_in_part(&mut self, machines: Vec<Arc<Machine>>, started: Instant, now: Now) {
        self.end_list(now.instant);
        if self.reads.backoff.error.is_some() {
            self.notify_waiting();
        }
        self.reads.backoff.reset();
        for machine in machines {
            let name = &machine.name;
            let is_newer = self
                .reads
                .seen
                .get(name)
                .is_none_or(|(_, at)| *at <= started);
            if is_newer && !self.has_gone_since(name, started) {
                (self.reads.seen).insert(name.clone(), (machine.clone(), started));
                self.apply_listed(name, &machine, started, now);
            }
        }
    }

    fn end_list(&mut self, now: Instant) {
        self.reads.list = None;
        self.reads.last_was_list = true;
        self.reads.last_ended = now;
    }

    fn has_gone_since(&self, name: &str, since: Instant) -> bool {
        let state = self.entries.get(name).map(|entry| &entry.state);
        matches!(state, Some(MachineState::Gone { at }) if *at > since)
    }

    fn apply_list(&mut self, machines: Vec<Arc<Machine>>, started: Instant, now: Now) {
        let mut seen: BTreeMap<_, _> = machines
            .into_iter()
            .map(|m| (m.name.clone(), (m, started)))
            .collect();
        let steady = self.reads.seen.keys().all(|name| seen.contains_key(name));
        // What was learned while the list was under way is newer than the list.
        seen.retain(|name, _| !self.has_gone_since(name, started));
        seen.extend(
            std::mem::take(&mut self.reads.seen)
                .into_iter()
                .filter(|(_, (_, at))| *at > started),
        );
        self.reads.seen = seen;

        let mut header_in_doubt = false;
        for name in self.names_where(|_| true) {
            match self
                .reads
                .seen
                .get(&name)
                .filter(|(_, at)| *at == started)
                .cloned()
            {
                Some((machine, _)) => self.apply_listed(&name, &machine, started, now),
                None => self.update(&name, |entry, _| {
                    header_in_doubt |=
                        entry.creates.only_in_header && entry.can_prove_absence(started);
                    entry.on_unlisted(started, steady, now.instant);
                }),
            }
        }
        if header_in_doubt {
            self.creates.batch_size.header_works = false;
            self.probe_header(now.instant);
        }
    }

    fn apply_listed(&mut self, name: &str, machine: &Arc<Machine>, started: Instant, now: Now) {
        self.apply_found(name, machine, started, now);
        self.update(name, |entry, _| {
            if entry.machine().is_some() {
                entry.creates.list_lag_until = None;
            }
        });
    }

    fn apply_found(&mut self, name: &str, machine: &Arc<Machine>, started: Instant, now: Now) {
        self.creates.batch_size.header_works |= self
            .entries
            .get(name)
            .is_some_and(|entry| entry.creates.only_in_header);
        if let Some(entry) = self.entries.get_mut(name) {
            entry.undo_gone(machine, started);
        }
        self.update(name, |entry, _| entry.on_found(machine, started, now));
    }

    /// Applies the reply to a GET that began at `started`.
    pub fn got(
        &mut self,
        name: &str,
        reply: ReadReply<Option<Arc<Machine>>>,
        started: Instant,
        now: Now,
    ) {
        let at = now.instant;
        self.reads.gets_under_way -= 1;
        self.reads.last_ended = at;
        match reply {
            ReadReply::Found(Some(machine)) => {
                self.reads
                    .seen
                    .insert(name.into(), (machine.clone(), started));
                self.apply_found(name, &machine, started, now);
            }
            ReadReply::Found(None) => {
                let header_failed = self.entries.get(name).is_some_and(|entry| {
                    entry.depends_on_header() && entry.can_prove_absence(started)
                });
                self.reads.seen.remove(name);
                self.update(name, |entry, _| entry.on_absent(started, at));
                if header_failed {
                    self.header_failed(at);
                }
            }
            ReadReply::NoPool => self.no_pool(started, at),
            ReadReply::Failed(failure) => self.update(name, |entry, _| {
                entry.reads.requested = entry
                    .reads
                    .requested
                    .map(|_| at + retry_wait(entry.reads.failures));
                entry.reads.failures += 1;
                entry.reads.last_at = at;
                entry.error = Some(failure);
            }),
        }
    }

    fn no_pool(&mut self, started: Instant, now: Instant) {
        self.pool_missing(started, now);
        self.reads.seen.retain(|_, (_, at)| *at > started);
        for name in self.names_where(|_| true) {
            self.update(&name, |entry, _| entry.on_absent(started, now));
        }
    }
}

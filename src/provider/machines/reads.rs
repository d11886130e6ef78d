//! Decides which of a pool's machines to read, when, and whether by GET or by list.
//!
//! Reads have three causes. A read is *requested* when a claim cannot move on without it. A machine
//! that is being created or deleted is *watched*, to notice a late failure. And an *idle* pool is
//! listed, for orphans and drift. Each kind is paced by what it costs, so that the share of the
//! call budget spent on reads does not grow with the number of machines.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::jobs::{DueJobs, Job};
use super::tracked::{DeleteStage, MachineState, NodePresence, TrackedMachine, Wanted};
use super::tracker::{ListInProgress, MachineTracker};
use crate::arm::Urgency;
use crate::azure::Failure;

/// The machines on a full page of a list.
const PAGE: usize = 50;
/// Requested reads may spend this many calls at once, and then two thirds of the budget's refill.
const BURST: u32 = 20;
const CALL_TIMES_PER_REQUESTED_READ: f64 = 1.5;
/// The least time between requested reads, so that requests that come together share one.
const GAP: Duration = Duration::from_millis(250);
/// A new machine is first read after this long, and then ever more seldom.
const FIRST_WATCH: Duration = Duration::from_secs(3);
/// Watching takes less than half the refill, or up to 80% where it would be slower than this.
const SLOWEST_CHEAP_WATCH: Duration = Duration::from_secs(48);
/// The lists of an idle pool take at most a sixth of the refill.
const CALL_TIMES_PER_IDLE_READ: u32 = 6;
/// How long the machine of a Node that is not Ready is watched, and how often at most.
const SUSPECT_FOR: Duration = Duration::from_secs(300);
const SUSPECT_INTERVAL: Duration = Duration::from_secs(20);

impl MachineTracker {
    /// The machine's Node has registered, so its VM counts against quota from now at the latest.
    pub fn joined(&mut self, name: &str, now: Instant) {
        let Some(entry) = self.entries.get_mut(name) else {
            return;
        };
        if !entry.has_joined() {
            entry.node = NodePresence::Joined {
                missing_since: None,
            };
        }
        if let Wanted::Create { in_quota_from, .. } = &mut entry.goal {
            *in_quota_from = Some(in_quota_from.map_or(now, |at| at.min(now)));
        }
    }

    /// The machine's Node is not Ready. Returns whether that requested a read.
    pub fn suspect(&mut self, name: &str, now: Instant) -> bool {
        let entry = self.entries.get_mut(name);
        let Some(entry) = entry.filter(|it| !it.is_closed() && !is_suspect(it, now)) else {
            return false;
        };
        entry.reads.suspected_at = Some(now);
        entry.reads.requested.get_or_insert(now);
        true
    }

    /// A Node has appeared whose VM is named `aks-POOL-` and then `vm`. If `vm` begins with the
    /// name of a machine whose provider ID is unknown, that machine is read, since only a read says
    /// which VM is the machine's. Returns whether a read was requested.
    pub fn node_appeared(&mut self, vm: &str, now: Instant) -> bool {
        let mut requested = false;
        for (end, _) in vm.match_indices('-') {
            let entry = vm.get(..end).and_then(|name| self.entries.get_mut(name));
            if let Some(entry) = entry.filter(|it| !it.reads.node_appeared && !it.is_closed())
                && entry.machine().is_none_or(|it| it.provider_id.is_none())
            {
                entry.reads.node_appeared = true;
                entry.reads.requested = Some(entry.reads.requested.map_or(now, |at| at.min(now)));
                requested = true;
            }
        }
        requested
    }

    /// Why the pool cannot be listed.
    pub fn read_error(&self) -> Option<Arc<Failure>> {
        self.reads.backoff.error.clone()
    }

    /// The calls that a list would take now, the empty last page included.
    fn pages(&self) -> usize {
        let mut count = self.reads.seen.len();
        for (name, entry) in &self.entries {
            let seen = self.reads.seen.contains_key(name);
            if seen && entry.delete_succeeded() {
                count = count.saturating_sub(1);
            } else if !seen && entry.may_exist() && !entry.wants_delete() {
                count += 1;
            }
        }
        count.div_ceil(PAGE) + 1
    }

    /// The time in which the budget regains this many calls, multiplied by `factor`.
    pub(super) fn call_times(&self, calls: usize, factor: f64) -> Duration {
        self.settings.call_time.mul_f64(calls as f64 * factor)
    }

    /// The time between two rounds of watching that each cost `calls`.
    pub(super) fn watch_spacing(&self, calls: usize) -> Duration {
        let cheap = self.call_times(calls, 2.2).min(SLOWEST_CHEAP_WATCH);
        let spacing = cheap.max(self.call_times(calls, 1.25));
        // While creates wait for tokens, getting machines matters more than watching them.
        if self.creates.awaiting_token {
            spacing * 2
        } else {
            spacing
        }
    }

    /// Whether creates should pause for a list. A list ends only at an empty page. If it alternates
    /// with creates at an empty bucket, each page finds one more machine and the list never ends.
    /// So the list has every third period to itself.
    pub(super) fn list_must_catch_up(&self, due: &mut DueJobs) -> bool {
        let Some(list) = &self.reads.list else {
            return false;
        };
        let turn = self.call_times(list.pages + 2, 1.0);
        let turns = (due.now - list.began).div_duration_f64(turn) as u32;
        due.reached(list.began + turn * (turns + 1));
        turns % 3 == 2
    }

    pub(super) fn plan_reads(&mut self, due: &mut DueJobs) {
        // One read runs at a time, except beside a background list, which may wait long for tokens.
        if self
            .reads
            .list
            .as_ref()
            .is_some_and(|list| list.urgency == Urgency::Urgent)
            || self.reads.gets_under_way > 0
        {
            return;
        }
        let pages = self.pages();
        let may_list = self.reads.list.is_none() && self.reads.backoff.has_elapsed(due);
        let Some(listed_at) =
            self.reads
                .listed_at
                .or(self.reads.backoff.until.filter(|_| !may_list))
        else {
            return self.start_list(Urgency::Urgent, None, pages, due);
        };
        let read = (self.requested_read(pages, may_list, due))
            .or_else(|| self.watching_read(pages, may_list, due));
        let scaled_delay = self.call_times(pages, CALL_TIMES_PER_IDLE_READ.into());
        let idle_period = scaled_delay.max(self.settings.list_interval);
        match read {
            Some(Read::List) => self.start_list(Urgency::Urgent, None, pages, due),
            Some(Read::ListUntil(names)) => {
                // A whole list now spares the idle one, which would come before the next of these.
                let gap = self.watch_spacing(pages).max(self.settings.watch_interval);
                let is_idle_due = due.now + gap >= listed_at + idle_period;
                // It also shows the machines that are made while it runs.
                let is_growing = self.creates.awaiting_token || self.creates.under_way > 0;
                // And only a whole list confirms a delete.
                let confirms = self
                    .entries
                    .values()
                    .any(|it| it.may_exist() && it.delete_succeeded());
                let sought = (!is_idle_due && !is_growing && !confirms).then_some(names);
                self.start_list(Urgency::Urgent, sought, pages, due);
            }
            Some(Read::Get(names)) => {
                self.charge(names.len(), due.now);
                self.reads.gets_under_way = names.len();
                self.reads.last_was_list = false;
                due.jobs.extend(names.into_iter().map(Job::Get));
            }
            None => {
                // The list that confirms running deletes will serve as this one too.
                let periods = if self.deletes_are_running() { 2 } else { 1 };
                if may_list && due.reached(listed_at + idle_period * periods) {
                    self.start_list(Urgency::Background, None, pages, due);
                }
            }
        }
    }

    fn requested_read(&self, pages: usize, may_list: bool, due: &mut DueJobs) -> Option<Read> {
        let mut waiting: Vec<_> = (self.entries.iter())
            .filter(|(_, entry)| {
                is_readable(entry) && entry.reads.requested.is_some_and(|at| due.reached(at))
            })
            .collect();
        if !waiting.is_empty() {
            self.hold_confirmations(&mut waiting, pages, due);
            self.hold_arrivals(&mut waiting, pages, due);
        }
        if waiting.is_empty() {
            return None;
        }

        // Lists and GETs alternate while lists leave requests open: a lagging list settles none of
        // them until it catches up, and then all at once.
        waiting.sort_by_key(|(_, entry)| (!entry.reads.needs_get, entry.reads.requested));
        let need_get = waiting
            .iter()
            .filter(|(_, entry)| entry.reads.needs_get)
            .count();
        let gets = match waiting.len() {
            few if few <= pages => few,
            _ if !may_list => pages,
            _ if self.reads.last_was_list => need_get.min(pages.max(5)),
            _ => 0,
        };
        let cost = if gets > 0 { gets } else { pages };
        let spare = (BURST as usize).saturating_sub(cost);
        let affordable = self
            .reads
            .refilled_at
            .checked_sub(self.call_times(spare, CALL_TIMES_PER_REQUESTED_READ));
        let mut ready = affordable
            .unwrap_or(due.now)
            .max(self.reads.last_ended + GAP);
        if let (0, Some(listed_at)) = (gets, self.reads.listed_at) {
            let beyond_burst = self.call_times(
                pages.saturating_sub(BURST as usize),
                CALL_TIMES_PER_REQUESTED_READ,
            );
            ready = ready.max(listed_at + self.call_times(pages, 0.3).max(beyond_burst));
        }
        due.reached(ready).then(|| match gets {
            0 if waiting.iter().all(|(_, entry)| is_new_arrival(entry)) => {
                Read::ListUntil(self.names_where(is_watched).into_iter().collect())
            }
            0 => Read::List,
            _ => Read::Get(
                waiting
                    .iter()
                    .take(gets)
                    .map(|(name, _)| (*name).clone())
                    .collect(),
            ),
        })
    }

    fn watching_read(&self, pages: usize, may_list: bool, due: &mut DueJobs) -> Option<Read> {
        let now = due.now;
        // Until a list has shown a machine, only a GET can prove it gone. So when many have joined
        // unlisted, as single creates do, one list now saves a GET for each at their removal.
        let unlisted = |entry: &TrackedMachine| {
            entry.has_joined()
                && !entry.is_settled()
                && entry.creates.list_lag_until.is_some_and(|at| now < at)
        };
        let many = self
            .entries
            .values()
            .filter(|entry| is_readable(entry) && unlisted(entry))
            .count()
            > pages.max(5);
        let is_in_flight =
            |entry: &TrackedMachine| is_in_flight(entry) || (many && unlisted(entry));
        let watched: Vec<_> = (self.entries.iter())
            .filter(|(_, entry)| {
                is_readable(entry) && (is_in_flight(entry) || is_suspect(entry, now))
            })
            .collect();
        let cost = watched.len().min(pages);
        let interval = |entry: &TrackedMachine| match is_in_flight(entry) {
            true => {
                let age = entry.reads.last_at.saturating_duration_since(entry.since);
                age.max(FIRST_WATCH)
                    .min(self.settings.watch_interval)
                    .max(self.watch_spacing(cost))
            }
            false => SUSPECT_INTERVAL.max(self.call_times(cost, CALL_TIMES_PER_IDLE_READ.into())),
        };
        let mut names = (watched.iter())
            .filter(|(_, entry)| due.reached(entry.reads.last_at + interval(entry)))
            .map(|(name, _)| (*name).clone());
        if watched.len() > pages {
            let all = || watched.iter().map(|(name, _)| (*name).clone()).collect();
            return (may_list && names.next().is_some()).then(|| Read::ListUntil(all()));
        }
        Some(names.collect::<Vec<_>>())
            .filter(|names| !names.is_empty())
            .map(Read::Get)
    }

    fn start_list(
        &mut self,
        urgency: Urgency,
        sought: Option<BTreeSet<String>>,
        pages: usize,
        due: &mut DueJobs,
    ) {
        if urgency == Urgency::Urgent {
            self.charge(pages, due.now);
        }
        self.reads.list = Some(ListInProgress {
            urgency,
            began: due.now,
            pages,
        });
        due.jobs.push(Job::List(urgency, sought));
    }

    /// Counts urgent reads against their share of the budget.
    fn charge(&mut self, calls: usize, now: Instant) {
        let owed =
            self.reads.refilled_at.max(now) + self.call_times(calls, CALL_TIMES_PER_REQUESTED_READ);
        self.reads.refilled_at =
            owed.min(now + self.call_times(BURST as usize, CALL_TIMES_PER_REQUESTED_READ));
    }
}

enum Read {
    List,
    /// A list that may stop once it has shown these machines.
    ListUntil(BTreeSet<String>),
    Get(Vec<String>),
}

/// Whether a read could tell anything about the entry.
fn is_readable(entry: &TrackedMachine) -> bool {
    entry.may_exist()
        && !matches!(
            entry.goal,
            Wanted::Delete(DeleteStage::Sending | DeleteStage::Running)
        )
}

/// Whether the machine is new, and no read has said which VM and Node are its own.
pub(super) fn is_unread(entry: &TrackedMachine) -> bool {
    entry.wants_create() && matches!(entry.state, MachineState::Accepted)
}

/// Whether the Node of an unread machine has appeared, and no list has missed that machine.
pub(super) fn is_new_arrival(entry: &TrackedMachine) -> bool {
    is_unread(entry) && entry.reads.node_appeared && !entry.reads.needs_get
}

pub(super) fn is_watched(entry: &TrackedMachine) -> bool {
    is_readable(entry) && is_in_flight(entry)
}

/// Whether Azure is still creating or deleting the machine.
fn is_in_flight(entry: &TrackedMachine) -> bool {
    match entry.goal {
        Wanted::Delete(stage) => matches!(
            (stage, entry.reads.requested),
            (DeleteStage::Verifying { .. }, None)
        ),
        _ => entry.exists() && !entry.has_joined() && !entry.is_settled(),
    }
}

fn is_suspect(entry: &TrackedMachine, now: Instant) -> bool {
    entry
        .reads
        .suspected_at
        .is_some_and(|at| now < at + SUSPECT_FOR)
}

//! All that is remembered about one Machines pool: its machines, and the calls under way.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::backoff::CallBackoff;
use super::batch_size::BatchSize;
use super::batch_timer::BatchTimer;
use super::poll_timer::PollTimer;
use super::settings::TrackerSettings;
use super::tracked::{DeleteStage, MachineState, TrackedMachine, Wanted};
use crate::arm::{Operation, Urgency};
use crate::azure::{Failure, Machine};
use crate::provider::InstanceStatus;

pub struct MachineTracker {
    pub(super) settings: TrackerSettings,
    /// When this process became the leader. An earlier one may have sent writes until then.
    pub(super) leader_since: Instant,
    /// By machine name, in lower case.
    pub(super) entries: BTreeMap<String, TrackedMachine>,
    /// Why nothing may be written.
    pub(super) write_block: Option<Arc<Failure>>,
    pub(super) creates: PoolCreates,
    pub(super) deletes: PoolDeletes,
    pub(super) reads: PoolReads,
    /// Claims whose status may have changed.
    changed: Vec<String>,
}

pub struct PoolCreates {
    pub timer: BatchTimer,
    pub backoff: CallBackoff,
    pub batch_size: BatchSize,
    pub pool: MachinesPoolState,
    /// Holds back the create of the pool itself.
    pub pool_backoff: CallBackoff,
    pub awaiting_token: bool,
    pub under_way: usize,
    /// By template hash.
    pub probes: BTreeMap<u64, BatchProbe>,
}

/// After Azure refused a whole batch, one of its machines is sent alone. The outcome tells a bad
/// template from a bad header.
pub struct BatchProbe {
    pub refused_size: usize,
    pub under_way: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MachinesPoolState {
    /// No call has found the pool missing.
    Assumed,
    Missing,
    Creating,
}

#[derive(Default)]
pub struct PoolDeletes {
    pub timer: BatchTimer,
    pub backoff: CallBackoff,
    /// The most names in a call after Azure refused one, and until when.
    pub limit: Option<(usize, Instant)>,
    pub awaiting_token: bool,
    pub under_way: usize,
    /// Oldest first.
    pub running: Vec<RunningDelete>,
    pub polling: bool,
    pub polls: PollTimer,
}

pub struct RunningDelete {
    pub operation: Arc<Operation>,
    pub names: Vec<String>,
    pub began: Instant,
    pub next_poll: Instant,
    /// Whether a poll has found it unfinished.
    pub was_running: bool,
    /// Whether its success proves anything: a delete may pass over a machine still being created.
    pub conclusive: bool,
}

pub struct PoolReads {
    pub backoff: CallBackoff,
    /// Every machine as last read, and when that read began.
    pub seen: BTreeMap<String, (Arc<Machine>, Instant)>,
    /// When the last complete list began.
    pub listed_at: Option<Instant>,
    pub list: Option<ListInProgress>,
    pub gets_under_way: usize,
    pub last_was_list: bool,
    pub last_ended: Instant,
    /// When the call budget will have regained all that reads have spent.
    pub refilled_at: Instant,
    /// Replies about the pool's existence are out of date if their calls began before this.
    pub pool_known_at: Instant,
}

pub struct ListInProgress {
    pub urgency: Urgency,
    pub began: Instant,
    pub pages: usize,
}

impl MachineTracker {
    pub fn new(settings: TrackerSettings, leader_since: Instant) -> Self {
        Self {
            creates: PoolCreates {
                timer: BatchTimer::default(),
                backoff: CallBackoff::default(),
                batch_size: BatchSize::new(settings.batch_size, settings.batch_retry),
                pool: MachinesPoolState::Assumed,
                pool_backoff: CallBackoff::default(),
                awaiting_token: false,
                under_way: 0,
                probes: BTreeMap::new(),
            },
            deletes: PoolDeletes::default(),
            reads: PoolReads {
                backoff: CallBackoff::default(),
                seen: BTreeMap::new(),
                listed_at: None,
                list: None,
                gets_under_way: 0,
                last_was_list: false,
                last_ended: leader_since,
                refilled_at: leader_since,
                pool_known_at: leader_since,
            },
            settings,
            leader_since,
            entries: BTreeMap::new(),
            write_block: None,
            changed: Vec::new(),
        }
    }

    /// Forbids writes for the given reason, or allows them again.
    pub fn set_write_block(&mut self, why: Option<Arc<Failure>>) {
        if self.write_block != why {
            self.write_block = why;
            self.notify_waiting();
        }
    }

    pub fn set_call_time(&mut self, call_time: Duration) {
        self.settings.call_time = call_time;
    }

    pub fn take_changed(&mut self) -> Vec<String> {
        std::mem::take(&mut self.changed)
    }

    /// Whether any claim still names a machine of this pool.
    pub fn is_used(&self) -> bool {
        !self.entries.is_empty()
    }

    /// The pool's machines as last read, whether or not a claim names them.
    pub fn machines(&self) -> Vec<Arc<Machine>> {
        let seen = self.reads.seen.values();
        seen.map(|(machine, _)| machine.clone()).collect()
    }

    /// The status of a machine for its claim, with the error of the calls that it waits for.
    pub(super) fn entry_status(&self, name: &str) -> InstanceStatus {
        let Some(entry) = self.entries.get(name) else {
            return InstanceStatus::default();
        };
        let write_block = self.write_block.as_ref();
        let pool_error = match (&entry.state, &entry.goal) {
            (MachineState::Queued | MachineState::Sending, _) => {
                write_block.or(self.creates.backoff.error.as_ref())
            }
            (_, Wanted::Delete(DeleteStage::Due | DeleteStage::Sending)) if entry.exists() => {
                write_block.or(self.deletes.backoff.error.as_ref())
            }
            _ => self.reads.backoff.error.as_ref(),
        };
        entry.status(pool_error)
    }

    /// Reports as changed every claim that waits for a call, since a pool's error has changed.
    pub(super) fn notify_waiting(&mut self) {
        let waiting = (self.entries.values()).filter(|entry| {
            !entry.is_closed() && (entry.machine().is_none() || !entry.is_at_rest())
        });
        self.changed
            .extend(waiting.map(|entry| entry.origin.claim.clone()));
    }

    pub(super) fn names_where(&self, test: impl Fn(&TrackedMachine) -> bool) -> Vec<String> {
        let matching = self.entries.iter().filter(|(_, entry)| test(entry));
        matching.map(|(name, _)| name.clone()).collect()
    }

    /// Applies `change` to an entry that is not closed, and notes whether its status changed.
    pub(super) fn update(
        &mut self,
        name: &str,
        change: impl FnOnce(&mut TrackedMachine, &TrackerSettings),
    ) {
        let Some(entry) = self.entries.get_mut(name).filter(|it| !it.is_closed()) else {
            return;
        };
        let before = entry.status(None);
        change(entry, &self.settings);
        if entry.status(None) != before {
            self.changed.push(entry.origin.claim.clone());
        }
        let is_own =
            |(machine, _): &(Arc<Machine>, _)| machine.claim() == Some(&entry.origin.claim);
        if matches!(entry.state, MachineState::Gone { .. })
            && self.reads.seen.get(name).is_some_and(is_own)
        {
            self.reads.seen.remove(name);
        }
    }
}

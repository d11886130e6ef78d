//! When a batch that is not full should be sent.

use std::time::Duration;

use tokio::time::Instant;

use super::settings::TrackerSettings;
use crate::api::period::backoff;

/// After this long without a request, the timer starts afresh.
const IDLE: Duration = Duration::from_secs(3);
const FIRST_GAP: Duration = Duration::from_millis(100);
/// After this many partial batches, requests count as a slow, steady stream.
const TRICKLE: u32 = 4;
/// The longest that a delete in such a slow stream waits for its batch to fill.
const TRICKLE_WAIT: Duration = Duration::from_secs(10);
/// The least time between two delete calls that are not full, for each machine of the pool and in all.
const SPACING_PER_MACHINE: Duration = Duration::from_millis(15);
const LONGEST_SPACING: Duration = Duration::from_secs(15);

/// The first request after a quiet spell is sent at once. While requests keep coming, each partial
/// batch doubles the wait of the next, so a stream fills its batches.
#[derive(Debug, Default)]
pub struct BatchTimer {
    last_arrival: Option<Instant>,
    partial_batches: u32,
    /// Requests that were announced and have not arrived.
    expected: usize,
    /// When the last announced request arrived.
    complete_at: Option<Instant>,
    /// When the last partial batch was sent. A quiet spell does not clear this.
    last_sent: Option<Instant>,
}

impl BatchTimer {
    pub fn expect(&mut self, count: usize, now: Instant) {
        self.note_arrival(now);
        self.expected = self.expected.saturating_add(count);
    }

    pub fn arrived(&mut self, now: Instant) {
        self.note_arrival(now);
        if self.expected == 1 {
            self.complete_at = Some(now);
        }
        self.expected = self.expected.saturating_sub(1);
    }

    fn note_arrival(&mut self, now: Instant) {
        if self.last_arrival.is_some_and(|last| now >= last + IDLE) {
            *self = Self {
                last_sent: self.last_sent,
                ..Self::default()
            };
        }
        self.last_arrival = Some(now);
    }

    pub fn sent_partial_batch(&mut self, now: Instant) {
        self.last_sent = Some(now);
        self.partial_batches = self.partial_batches.saturating_add(1);
    }

    /// When to send a partial batch whose first request came at `oldest`.
    pub fn due(&self, oldest: Instant, settings: &TrackerSettings) -> Instant {
        if self.complete_at.is_some_and(|at| oldest <= at) {
            return oldest;
        }
        let gap = match (self.expected, self.partial_batches) {
            (0, 0) => return oldest,
            (0, calls) => backoff(FIRST_GAP, calls.min(8), settings.batch_idle),
            _ => settings.batch_idle,
        };
        let idle_at = self.last_arrival.unwrap_or(oldest) + gap;
        idle_at.min(oldest + (gap * 4).min(settings.batch_wait))
    }

    /// As [`Self::due`], for deletes. No pod waits for those, so a stream is batched for longer: at
    /// once if `all_joined`, and otherwise, since a failed launch holds quota, only if it is slow.
    ///
    /// Each call needs a poll, and a pool of many `machines` confirms its deletes only as often as it
    /// can afford a list, so there the calls are also kept apart.
    pub fn deletes_due(
        &self,
        oldest: Instant,
        all_joined: bool,
        machines: usize,
        settings: &TrackerSettings,
    ) -> Instant {
        let due = self.due(oldest, settings);
        let quick_batches = if all_joined { 1 } else { TRICKLE };
        let due = match self.last_arrival {
            Some(last) if self.partial_batches >= quick_batches => {
                due.max((last + IDLE).min(oldest + TRICKLE_WAIT))
            }
            _ => due,
        };
        let spacing = (SPACING_PER_MACHINE * machines as u32).min(LONGEST_SPACING);
        let spaced = self.last_sent.filter(|_| all_joined);
        spaced.map_or(due, |last| due.max(last + spacing))
    }
}

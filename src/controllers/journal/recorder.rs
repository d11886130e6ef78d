//! Takes what the controllers have to record. It never waits and never fails.

use std::collections::VecDeque;

use parking_lot::Mutex;
use tokio::sync::Notify;

use super::format::{Entry, Ring};
use super::wait::OpenWaits;
use crate::telemetry;

/// While a ring cannot be written, this many bytes of entries wait. Then the oldest are dropped.
const BACKLOG_BYTES: usize = 8 << 20;
/// One write adds about this many at most.
const BATCH_BYTES: usize = 200 << 10;

#[derive(Default)]
pub struct Recorder {
    backlogs: [Backlog; 2],
    pub(super) waits: Mutex<OpenWaits>,
    pub(super) waits_changed: Notify,
}

#[derive(Default)]
struct Backlog {
    /// The lines, and the sum of their lengths.
    lines: Mutex<(VecDeque<String>, usize)>,
    added: Notify,
}

impl Recorder {
    pub fn record(&self, entry: &Entry) {
        let (backlog, line) = (&self.backlogs[entry.ring() as usize], entry.line());
        let (lines, bytes) = &mut *backlog.lines.lock();
        *bytes += line.len();
        lines.push_back(line);
        while let Some(dropped) = lines.pop_front_if(|_| *bytes > BACKLOG_BYTES) {
            *bytes -= dropped.len();
            telemetry::controller::journal_entry_dropped();
        }
        backlog.added.notify_one();
    }

    /// Waits for lines, and takes the oldest. Tells also whether more are left.
    pub(super) async fn take(&self, ring: Ring) -> (Vec<String>, bool) {
        let backlog = &self.backlogs[ring as usize];
        loop {
            {
                let (lines, bytes) = &mut *backlog.lines.lock();
                let (mut batch, before) = (Vec::new(), *bytes);
                while let Some(line) = lines.pop_front_if(|_| before - *bytes < BATCH_BYTES) {
                    *bytes -= line.len();
                    batch.push(line);
                }
                if !batch.is_empty() {
                    return (batch, !lines.is_empty());
                }
            }
            backlog.added.notified().await;
        }
    }
}

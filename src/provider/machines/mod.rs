//! The state of one Machines pool, and every decision about it. Pure: time is an argument.
//!
//! Requests come in from claims, replies come in from Azure, and [`MachineTracker::due_jobs`] says
//! which calls to make. No reply is trusted beyond what it proves: a list may lag or skip a row, a
//! write may take effect after its reply was lost, and a delete may succeed without deleting.
//!
//! Start with [`tracked`], which has the states of one machine, and [`evidence`], which has the
//! rules for believing that it exists or is gone.

mod backoff;
mod batch_size;
mod batch_timer;
mod create_replies;
mod creates;
mod deletes;
mod evidence;
mod jobs;
mod poll_timer;
mod read_replies;
mod reads;
mod requests;
mod settings;
mod shared_reads;
mod tracked;
mod tracker;

use std::time::Duration;

use tokio::time::Instant;

use self::jobs::DueJobs;
pub use self::jobs::{Job, Now};
pub use self::read_replies::ReadReply;
pub use self::settings::TrackerSettings;
pub use self::tracker::MachineTracker;

/// How long the entry of a forgotten claim is kept, so that a reconcile working from a stale copy
/// of the claim cannot create its machine again.
const TOMBSTONE: Duration = Duration::from_secs(600);

impl MachineTracker {
    /// The calls to start now, and when to ask again.
    pub fn due_jobs(&mut self, now: Instant) -> DueJobs {
        let mut due = DueJobs::new(now, now + TOMBSTONE);
        self.entries
            .retain(|_, entry| entry.forgotten_at().is_none_or(|at| now < at + TOMBSTONE));
        // An error that no longer holds up any machine must not be shown on the next claim.
        if (self.entries.values()).all(|entry| entry.is_closed() || entry.is_at_rest()) {
            self.creates.backoff.error = None;
            self.deletes.backoff.error = None;
        }
        if self.write_block.is_none() {
            self.plan_creates(&mut due);
            self.plan_deletes(&mut due);
        }
        self.plan_polls(&mut due);
        self.plan_reads(&mut due);
        due
    }
}

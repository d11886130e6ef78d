//! The calls that a tracker asks the executor to make, and the time at which it decides.

use std::collections::BTreeSet;
use std::sync::Arc;

use jiff::Timestamp;
use tokio::time::Instant;

use crate::arm::{Operation, Urgency};

/// One moment on both clocks: decisions follow the monotonic one, claims record the wall clock.
#[derive(Clone, Copy, Debug)]
pub struct Now {
    pub instant: Instant,
    pub wall: Timestamp,
}

/// A call to make. Creates and deletes get their machines only once they hold a token.
#[derive(Debug)]
pub enum Job {
    CreatePool,
    Create,
    Delete,
    Poll(Arc<Operation>),
    /// With names, it may stop once it has shown them all.
    List(Urgency, Option<BTreeSet<String>>),
    Get(String),
}

/// What to do now, and when to ask again if nothing else happens.
#[derive(Debug)]
pub struct DueJobs {
    pub(super) now: Instant,
    pub jobs: Vec<Job>,
    pub wake: Instant,
}

impl DueJobs {
    pub(super) fn new(now: Instant, wake: Instant) -> Self {
        let jobs = Vec::new();
        Self { now, jobs, wake }
    }

    /// Whether `at` has come. If it has not, the executor is woken then at the latest.
    pub(super) fn reached(&mut self, at: Instant) -> bool {
        if at > self.now {
            self.wake = self.wake.min(at);
        }
        at <= self.now
    }
}

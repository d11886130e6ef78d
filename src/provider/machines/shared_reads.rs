//! Holds a requested read back for a bounded time, if one list is about to serve it and many others.

use std::time::Duration;

use super::jobs::DueJobs;
use super::reads::{is_new_arrival, is_unread, is_watched};
use super::tracked::{DeleteStage, TrackedMachine, Wanted};
use super::tracker::MachineTracker;

/// The longest that a new Node waits for others, to share the read that says whose it is.
const LONGEST_GATHERING: Duration = Duration::from_secs(10);

/// The machines whose requested read is due, by name.
type Waiting<'a> = Vec<(&'a String, &'a TrackedMachine)>;

impl MachineTracker {
    /// Takes out the finished deletes while a list is coming: to watch new machines, or once the
    /// other deletes have ended.
    pub(super) fn hold_confirmations(
        &self,
        waiting: &mut Waiting,
        pages: usize,
        due: &mut DueJobs,
    ) {
        let deleting = self.count(is_being_deleted);
        let list_is_coming = (deleting > 0 && waiting.len() + deleting > pages.max(3))
            || self.count(is_watched) > pages.max(5);
        if list_is_coming {
            let patience = self.watch_spacing(pages).max(self.settings.watch_interval);
            hold(waiting, TrackedMachine::delete_succeeded, patience, due);
        }
    }

    /// Takes out the machines whose Nodes have just appeared while more are expected, since
    /// machines that were made together boot together.
    pub(super) fn hold_arrivals(&self, waiting: &mut Waiting, pages: usize, due: &mut DueJobs) {
        let expected = self.count(|entry| is_unread(entry) && !entry.reads.node_appeared);
        if expected > 0 && self.count(is_unread) > pages.max(5) {
            let patience = self.call_times(pages, 0.4).min(LONGEST_GATHERING);
            hold(waiting, is_new_arrival, patience, due);
        }
    }

    fn count(&self, test: impl Fn(&TrackedMachine) -> bool) -> usize {
        self.entries.values().filter(|entry| test(entry)).count()
    }
}

/// Takes out the machines that `can_wait`, until the first of them has waited for `patience`.
fn hold(
    waiting: &mut Waiting,
    can_wait: impl Fn(&TrackedMachine) -> bool,
    patience: Duration,
    due: &mut DueJobs,
) {
    let held = waiting.iter().filter(|(_, entry)| can_wait(entry));
    let oldest = held.filter_map(|(_, entry)| entry.reads.requested).min();
    if oldest.is_some_and(|at| !due.reached(at + patience)) {
        waiting.retain(|(_, entry)| !can_wait(entry));
    }
}

/// Whether the machine's delete is about to be sent, or is running.
fn is_being_deleted(entry: &TrackedMachine) -> bool {
    use DeleteStage::{Due, Running, Sending};
    entry.exists() && matches!(entry.goal, Wanted::Delete(Due | Sending | Running))
}

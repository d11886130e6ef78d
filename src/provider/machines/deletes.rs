//! Chooses the machines of each delete call, and follows the call's reply and operation.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::jobs::{DueJobs, Job, Now};
use super::poll_timer::{SHORTEST_POLL, SLOW};
use super::tracked::{DeleteStage, TrackedMachine, Wanted};
use super::tracker::{MachineTracker, PoolDeletes, RunningDelete};
use crate::arm::{Operation, Progress};
use crate::azure::{Deleted, Failure};
use crate::provider::Origin;

/// The most names in one call. Azure publishes no limit, so a refused call halves this for a time.
const LARGEST_BATCH: usize = 100;
const CONCURRENT_CALLS: usize = 8;
/// An operation this old is no longer polled, and its machines are read instead.
const ABANDONED: Duration = Duration::from_secs(300);

#[derive(Debug)]
pub struct DeleteCall {
    pub machines: Vec<(String, Origin)>,
    sent: Now,
}

impl MachineTracker {
    pub(super) fn plan_deletes(&mut self, due: &mut DueJobs) {
        let deletes = &self.deletes;
        let free = !deletes.awaiting_token && deletes.under_way < CONCURRENT_CALLS;
        if free && deletes.backoff.has_elapsed(due) && self.next_delete_batch(due).is_some() {
            self.deletes.awaiting_token = true;
            due.jobs.push(Job::Delete);
        }
    }

    fn delete_limit(&self, now: Instant) -> usize {
        let limit = self.deletes.limit.filter(|(_, until)| now < *until);
        limit.map_or(LARGEST_BATCH, |(limit, _)| limit)
    }

    /// Whether a batch is due, and if so whether it is the one of settled machines. Machines that
    /// may still be `Creating` get a batch of their own, as Azure may reject a whole call for one
    /// of them.
    fn next_delete_batch(&self, due: &mut DueJobs) -> Option<bool> {
        let now = due.now;
        [true, false].into_iter().find(|settled| {
            let (count, oldest, all_joined) = (self.entries.values())
                .filter(|entry| {
                    due_batch(entry) == Some(*settled) && due.reached(entry.retry.not_before)
                })
                .fold((0, now, true), |(count, oldest, joined), entry| {
                    (
                        count + 1,
                        entry.since.min(oldest),
                        joined && entry.has_joined(),
                    )
                });
            let (timer, machines) = (&self.deletes.timer, self.reads.seen.len());
            let partial_due = timer.deletes_due(oldest, all_joined, machines, &self.settings);
            count >= self.delete_limit(due.now) || (count > 0 && due.reached(partial_due))
        })
    }

    /// Fills the call for which a token is now held. `None` if nothing is left to send.
    pub fn take_deletes(&mut self, now: Now) -> Option<DeleteCall> {
        self.deletes.awaiting_token = false;
        let at = now.instant;
        let settled = self
            .next_delete_batch(&mut DueJobs::new(at, at))
            .filter(|_| self.write_block.is_none())?;
        let limit = self.delete_limit(at);
        let mut waiting: Vec<_> = (self.entries.iter_mut())
            .filter(|(_, entry)| due_batch(entry) == Some(settled) && entry.retry.not_before <= at)
            .collect();
        waiting.sort_by_key(|(_, entry)| entry.since);
        let send = |(name, entry): (&String, &mut TrackedMachine)| {
            entry.goal = Wanted::Delete(DeleteStage::Sending);
            (name.clone(), entry.origin.clone())
        };
        let machines: Vec<_> = waiting.into_iter().take(limit).map(send).collect();
        if machines.len() < limit {
            self.deletes.timer.sent_partial_batch(at);
        }
        self.deletes.under_way += 1;
        Some(DeleteCall {
            machines,
            sent: now,
        })
    }

    pub fn deleted(&mut self, call: &DeleteCall, reply: Deleted, now: Now) {
        let (size, at) = (call.machines.len(), now.instant);
        let names: Vec<_> = call.machines.iter().map(|(name, _)| name.clone()).collect();
        let reason_before = self.deletes.backoff.reason();
        let mark_sent =
            |entry: &mut TrackedMachine| _ = entry.times.delete_sent.get_or_insert(call.sent.wall);
        let requeue = |entry: &mut TrackedMachine| entry.goal = Wanted::Delete(DeleteStage::Due);
        self.deletes.under_way -= 1;
        match reply {
            Deleted::Accepted(operation) => {
                self.deletes.backoff.reset();
                let conclusive = (names.iter().filter_map(|name| self.entries.get(name)))
                    .all(TrackedMachine::is_settled);
                self.update_in_stage(&names, DeleteStage::Sending, |entry| {
                    // Why an earlier delete failed stays the cause until a repeat has worked.
                    entry.error.take_if(|_| entry.times.delete_sent.is_none());
                    mark_sent(entry);
                    match operation {
                        Some(_) => entry.goal = Wanted::Delete(DeleteStage::Running),
                        None => verify(entry, false, None, at),
                    }
                });
                let first_poll = self.deletes.polls.first(size);
                self.deletes
                    .running
                    .extend(operation.map(|operation| RunningDelete {
                        next_poll: at + poll_wait(first_poll, operation.retry_after),
                        operation: operation.into(),
                        names,
                        began: at,
                        was_running: false,
                        conclusive,
                    }));
            }
            // One missing name may fail the whole call, so the others may still exist.
            Deleted::NoneFound | Deleted::NoPool => {
                self.update_in_stage(&names, DeleteStage::Sending, |entry| {
                    mark_sent(entry);
                    verify(entry, false, None, at);
                })
            }
            // The cause is too many names or one bad one. Halving the batch finds either.
            Deleted::Refused(_) if size > 1 => {
                let limit = self.delete_limit(at).min(size.div_ceil(2));
                self.deletes.limit = Some((limit, at + self.settings.batch_retry));
                self.update_in_stage(&names, DeleteStage::Sending, requeue);
            }
            Deleted::Refused(failure) => {
                let failure = Arc::new(failure);
                self.deletes.limit = None;
                self.deletes.backoff.delay(at);
                self.update_in_stage(&names, DeleteStage::Sending, |entry| {
                    verify(entry, false, Some(failure.clone()), at)
                });
            }
            // The conflict may concern only these machines, so other deletes wait just briefly.
            Deleted::Retry(failure) if failure.status == Some(409) => {
                let failure = Arc::new(failure);
                self.deletes.backoff.until = Some(at + SHORTEST_POLL);
                self.update_in_stage(&names, DeleteStage::Sending, |entry| {
                    requeue(entry);
                    entry.retry_later(at, Some(failure.clone()));
                });
            }
            Deleted::Retry(failure) => {
                self.deletes.backoff.fail(Arc::new(failure), at);
                self.update_in_stage(&names, DeleteStage::Sending, requeue);
            }
            Deleted::Unknown(failure) => {
                let failure = Arc::new(failure);
                self.update_in_stage(&names, DeleteStage::Sending, |entry| {
                    mark_sent(entry);
                    verify(entry, false, Some(failure.clone()), at);
                });
                self.deletes.backoff.fail(failure, at);
            }
        }
        if self.deletes.backoff.reason() != reason_before {
            self.notify_waiting();
        }
    }

    /// Operations end roughly in the order that they began, so while the oldest runs the others
    /// are not asked about: twenty operations cost little more than twenty polls.
    pub(super) fn plan_polls(&mut self, due: &mut DueJobs) {
        let PoolDeletes {
            running, polling, ..
        } = &mut self.deletes;
        let slow = running
            .iter()
            .take_while(|r| due.now >= r.began + SLOW)
            .count();
        let next = running
            .iter()
            .take(slow + 1)
            .min_by_key(|running| running.next_poll);
        if let Some(next) = next.filter(|next| !*polling && due.reached(next.next_poll)) {
            *polling = true;
            due.jobs.push(Job::Poll(next.operation.clone()));
        }
    }

    pub fn polled(
        &mut self,
        operation: &Arc<Operation>,
        reply: Result<Progress<Failure>, Failure>,
        now: Instant,
    ) {
        self.deletes.polling = false;
        let all = &mut self.deletes.running;
        let Some(index) = all
            .iter()
            .position(|r| Arc::ptr_eq(&r.operation, operation))
        else {
            return;
        };
        let age = now - all[index].began;
        let (succeeded, error) = match reply {
            Ok(Progress::Running { retry_after }) if age < ABANDONED => {
                all[index].next_poll = now + poll_wait(self.deletes.polls.next(age), retry_after);
                all[index].was_running = true;
                return;
            }
            Ok(Progress::Succeeded) => (true, None),
            Ok(Progress::Failed(failure)) => (false, Some(Arc::new(failure))),
            Ok(Progress::Running { .. }) | Err(_) => (false, None),
        };
        let ended = all.remove(index);
        if succeeded {
            self.deletes.polls.succeeded(age, ended.was_running);
            if let Some(next) = all.get_mut(index) {
                let usual = next.began + self.deletes.polls.first(next.names.len());
                next.next_poll = next.next_poll.max(usual);
            }
        }
        self.update_in_stage(&ended.names, DeleteStage::Running, |entry| {
            verify(entry, succeeded && ended.conclusive, error.clone(), now);
        });
    }

    /// Whether more deletes are about to end, so that one later read would confirm them all.
    pub(super) fn deletes_are_running(&self) -> bool {
        !self.deletes.running.is_empty() || self.deletes.under_way > 0
    }

    fn update_in_stage(
        &mut self,
        names: &[String],
        stage: DeleteStage,
        change: impl Fn(&mut TrackedMachine),
    ) {
        for name in names {
            self.update(name, |entry, _| {
                if matches!(entry.goal, Wanted::Delete(own) if own == stage) {
                    change(entry);
                }
            });
        }
    }
}

/// If the machine's delete waits to be sent, its batch: `true` for that of settled machines, whose
/// creates have ended.
fn due_batch(entry: &TrackedMachine) -> Option<bool> {
    let due = entry.exists() && matches!(entry.goal, Wanted::Delete(DeleteStage::Due));
    due.then(|| entry.has_joined() || entry.is_settled())
}

/// Requests a read that tells whether the machine has gone or needs another delete.
fn verify(entry: &mut TrackedMachine, succeeded: bool, error: Option<Arc<Failure>>, now: Instant) {
    entry.goal = Wanted::Delete(DeleteStage::Verifying {
        since: now,
        succeeded,
    });
    entry.reads.restart(now);
    entry.reads.requested = Some(now);
    entry.retry_later(now, error);
    // The first repeat of a delete needs no wait.
    if entry.retry.attempts == 1 {
        entry.retry.not_before = now;
    }
}

fn poll_wait(ours: Duration, retry_after: Option<Duration>) -> Duration {
    ours.max(retry_after.unwrap_or_default().min(ABANDONED))
}

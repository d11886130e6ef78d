//! Advances the moves that are under way, from marking their nodes to deleting them, or undoes them.

use std::collections::{HashMap, HashSet};

use jiff::Timestamp;
use kube::ResourceExt;

use super::Settings;
use super::budget_use::Budgets;
use super::hold::{Hold, HoldReason};
use super::moves::{Move, Relocation};
use super::pass::{DisruptionEvent, DisruptionPass, DisruptionWrite};
use super::report::Method;
use super::validation::Validation;
use super::view::ManagedNodes;
use crate::api::conditions::{DISRUPTION_REASON, INITIALIZED};
use crate::api::period::{after, backoff};
use crate::api::record::{REPLACES, Record};
use crate::api::{MoveReason, taints};

/// The longest backoff after an undone move, as a multiple of `MOVE_BACKOFF`.
const LONGEST_BACKOFF_FACTOR: u32 = 64;
/// The end of a nomination that lasts as long as its move.
const WHILE_ACTIVE: Timestamp = Timestamp::MAX;

/// Keeps a node out of new moves for a while after the last attempt to remove it was undone.
struct MoveBackoff {
    retries: u32,
    until: Timestamp,
    why: String,
}

#[derive(Default)]
pub(super) struct ActiveMoves {
    active: Vec<Move>,
    /// The claims that the active moves remove.
    removing: HashSet<String>,
    /// The claims that moved pods are planned onto, and until when each is kept for them.
    nominated: HashMap<String, Timestamp>,
    /// By claim.
    backoffs: HashMap<String, MoveBackoff>,
    /// By pool: until when it gets no merge in waves, since one was left unfinished.
    no_waves_until: HashMap<String, Timestamp>,
}

impl ActiveMoves {
    pub fn removes(&self, claim: &str) -> bool {
        self.removing.contains(claim)
    }

    /// The budgets, less what the moves use.
    pub fn budgets<'a>(&self, view: &ManagedNodes<'a>) -> Budgets<'a> {
        let going: HashSet<_> = self
            .active
            .iter()
            .flat_map(Move::wave)
            .map(|it| &*it.claim)
            .collect();
        Budgets::new(view, |managed| going.contains(managed.name))
    }

    pub fn allows_waves(&self, pool: &str) -> bool {
        let is_merging = |it: &Move| it.waves.is_some() && it.report.pool() == pool;
        !self.no_waves_until.contains_key(pool) && !self.active.iter().any(is_merging)
    }

    pub fn nominates(&self, claim: &str) -> bool {
        self.nominated.contains_key(claim)
    }

    /// Keeps a claim for pods that a later move will send there.
    pub fn nominate(&mut self, claim: &str, until: Timestamp) {
        let known = self.nominated.entry(claim.into()).or_insert(until);
        *known = until.max(*known);
    }

    pub fn relocation(&self) -> Option<&Relocation> {
        self.active.iter().find_map(|it| it.relocation.as_ref())
    }

    /// Whether a move has a replacement that is not in the snapshot yet. A simulation would then
    /// plan other pods into its place, or launch it a second time.
    pub fn has_unseen_replacement(&self, view: &ManagedNodes) -> bool {
        self.active
            .iter()
            .flat_map(|it| &it.report.arriving)
            .any(|new| !view.claims.contains_key(&*new.claim))
    }

    /// The pools with a booting replacement that belongs to no move, after a restart or an undo. It
    /// can be used once it is ready, so launching another would be a waste.
    pub fn pools_awaiting_replacement<'a>(&self, view: &ManagedNodes<'a>) -> HashSet<&'a str> {
        let arriving = view.claims.iter().filter(|(name, claim)| {
            claim.annotation(REPLACES).is_some()
                && !claim.is_deleting()
                && !claim.conditions().is_true(INITIALIZED)
                && self.nominated.get(**name) != Some(&WHILE_ACTIVE)
        });
        arriving.filter_map(|(_, &claim)| claim.pool()).collect()
    }

    pub fn are_under_way(&self) -> bool {
        !self.active.is_empty()
    }

    /// A merge that is past its first wave does not count, since it may wait long for the next.
    pub fn consolidating(&self) -> bool {
        self.active.iter().any(|it| {
            it.report.method.reason() == MoveReason::Underutilized
                && it.waves.as_ref().is_none_or(|waves| !waves.has_removed)
        })
    }

    /// The hold on a claim whose last move was undone, and when that hold ends.
    pub fn backoff_hold(&self, claim: &str, now: Timestamp) -> Option<(Hold, Timestamp)> {
        let it = self.backoffs.get(claim).filter(|it| now < it.until)?;
        Some((
            HoldReason::MoveUndone.because(format!(
                "the last attempt to remove it was undone: {}",
                it.why
            )),
            it.until,
        ))
    }

    pub fn begin(&mut self, new: Move, pass: &mut DisruptionPass) {
        self.removing
            .extend(new.report.leaving.iter().map(|moved| moved.claim.clone()));
        self.nominated.extend(
            new.destinations
                .iter()
                .map(|name| (name.clone(), WHILE_ACTIVE)),
        );
        pass.events.push(DisruptionEvent::Begun(new.report.clone()));
        self.active.push(new);
    }

    /// Validates each move and asks for its next writes. Returns the moves that have finished.
    pub fn advance(&mut self, mut validation: Validation, pass: &mut DisruptionPass) -> Vec<Move> {
        let (view, settings) = (validation.view, validation.inputs.settings);
        let (now, mut done) = (view.now, Vec::new());
        self.no_waves_until.retain(|_, until| now < *until);
        self.begin_next_waves(view, settings, pass);
        for mut current in std::mem::take(&mut self.active) {
            if current.remaining_nodes(view).next().is_none() {
                if current
                    .waves
                    .as_ref()
                    .is_some_and(|it| !it.queued.is_empty())
                {
                    self.active.push(current);
                } else if current.may_remove {
                    done.push(current);
                }
                continue;
            }
            // A pause is no failure of the move, so its nodes get no backoff.
            if let Some(pause) = current.stopped_by(view) {
                let why = pause.to_string();
                pass.events
                    .push(DisruptionEvent::Paused(current.into_unfinished(view), why));
                continue;
            }
            if (current.destinations.iter()).all(|name| view.nodes.contains_key(&**name)) {
                current.marks_due.get_or_insert(now);
            }
            if current.relocation.is_some() {
                match validation.relocate(&mut current, pass) {
                    Ok(false) => {}
                    Ok(true) => {
                        done.push(current);
                        continue;
                    }
                    Err(why) => {
                        self.undo(current, why, settings, view, pass);
                        continue;
                    }
                }
            } else if current.is_past_undoing(view) {
                current.spare_protected(view);
            } else {
                match validation.passes(&current, pass) {
                    Ok(ready) => current.may_remove = ready,
                    Err(why) => {
                        self.undo(current, why, settings, view, pass);
                        continue;
                    }
                }
            }
            if current.is_marked(view) || current.marks_due.is_none() {
                pass.writes.extend(
                    current
                        .unlaunched
                        .drain(..)
                        .map(|new| DisruptionWrite::Launch(Box::new(new))),
                );
            }
            if current.may_remove {
                let cause = current.cause();
                pass.writes
                    .extend(current.remaining_nodes(view).map(|managed| {
                        let pods = managed.judged_pods();
                        DisruptionWrite::Remove(managed.name.into(), cause.clone(), pods)
                    }));
            }
            self.active.push(current);
        }
        self.removing = self
            .active
            .iter()
            .flat_map(|it| &it.report.leaving)
            .map(|moved| moved.claim.clone())
            .collect();
        self.backoffs
            .retain(|name, _| view.claims.contains_key(&**name));
        // A finished move's destinations stay nominated a little longer, until provisioning
        // nominates them for the evicted pods.
        let release = after(now, settings.consolidation_validation_wait);
        self.nominated.retain(|_, until| {
            *until = release.min(*until);
            now < *until
        });
        self.nominated.extend(
            self.active
                .iter()
                .flat_map(|it| &it.destinations)
                .map(|name| (name.clone(), WHILE_ACTIVE)),
        );
        done
    }

    /// Goes on with each merge whose wave has ended. Its replacement is being paid for, so one that
    /// cannot go on within `REPLACEMENT_TIMEOUT` is given up.
    fn begin_next_waves(
        &mut self,
        view: &ManagedNodes,
        settings: &Settings,
        pass: &mut DisruptionPass,
    ) {
        if self.active.iter().all(|it| it.waves.is_none()) {
            return;
        }
        let (mut budgets, now) = (self.budgets(view), view.now);
        for mut current in std::mem::take(&mut self.active) {
            let has_ended = current.remaining_nodes(view).next().is_none();
            if let Some(waves) = current.waves.as_mut().filter(|_| has_ended) {
                waves.has_removed |= current.may_remove;
                let due = after(
                    *waves.ended.get_or_insert(now),
                    settings.replacement_timeout,
                );
                match waves.next(view, &mut budgets, pass) {
                    Ok(()) => {
                        current.marks_due = current.marks_due.map(|_| now);
                        current.may_remove = false;
                    }
                    Err(_) if waves.queued.is_empty() => {}
                    Err(_) if now < due => pass.recheck(due, now),
                    Err(hold) => {
                        self.undo(current, hold.message, settings, view, pass);
                        continue;
                    }
                }
            }
            self.active.push(current);
        }
    }

    /// Ends a move and backs off its nodes. Its replacements are left: the next attempt can use
    /// them, and otherwise they are removed as empty.
    fn undo(
        &mut self,
        current: Move,
        why: String,
        settings: &Settings,
        view: &ManagedNodes,
        pass: &mut DisruptionPass,
    ) {
        let now = view.now;
        // The replacement may now be shrunk again, and the merge must not then start over. Where
        // demand has grown, the replacement has other pods.
        let has_removed = current.waves.as_ref().is_some_and(|it| it.has_removed);
        if has_removed && view.demand().fits(&current.demand) {
            let until = after(now, settings.move_hold_off);
            (self.no_waves_until).insert(current.report.pool().into(), until);
        }
        let report = current.into_unfinished(view);
        if report.method != Method::Empty {
            let longest = settings.move_backoff.saturating_mul(LONGEST_BACKOFF_FACTOR);
            for moved in &report.leaving {
                let earlier = self.backoffs.get(&moved.claim);
                let retries = earlier.map_or(0, |it| it.retries.saturating_add(1));
                let next = MoveBackoff {
                    retries,
                    until: after(now, backoff(settings.move_backoff, retries, longest)),
                    why: why.clone(),
                };
                self.backoffs.insert(moved.claim.clone(), next);
            }
        }
        pass.events.push(DisruptionEvent::Undone(report, why));
    }

    /// Asks for the nodes of every move to be marked, and for the marks on all other nodes to be
    /// cleared.
    pub fn mark(&self, view: &ManagedNodes, pass: &mut DisruptionPass) {
        for current in self
            .active
            .iter()
            .filter(|it| !it.may_remove && it.marks_due.is_some())
        {
            let unmarked = current
                .remaining_nodes(view)
                .filter(|managed| !managed.is_marked());
            pass.writes.extend(
                unmarked.map(|managed| DisruptionWrite::Mark(managed.name.into(), current.cause())),
            );
        }
        for (&name, claim) in view
            .claims
            .iter()
            .filter(|(name, claim)| !self.removes(name) && !claim.is_deleting())
        {
            let node = view.node_of(claim);
            let marked = claim.conditions().get(DISRUPTION_REASON).is_some()
                || node.is_some_and(|node| node.has_taint(taints::DISRUPTED));
            // A claim whose record has a cause of removal is about to be deleted, so it keeps its
            // marks.
            if marked
                && node.is_none_or(|node| node.deleted.is_none())
                && Record::read(claim.annotations()).removal.is_none()
            {
                pass.writes.push(DisruptionWrite::Unmark(name.into()));
            }
        }
    }
}

//! Decides which nodes are removed or replaced, which stay, and why. No await, no clock, no lock.
//!
//! A *pass* reads one snapshot and returns writes, whose results it sees in a later snapshot. A
//! *move* removes one or more nodes and launches whatever their pods need. A *hold* is the reason
//! why a node stays.
//!
//! | Step of a move | File |
//! |---|---|
//! | Candidates are the nodes that no protection, policy or earlier failure holds | `search`, `protection`, `history` |
//! | A method chooses among them, and confirms its choice after a wait | `search` (empty nodes), `scale_in`, `replace` (expiry and drift), `consolidate` |
//! | The pool's budgets and limits must allow it | `budget`, `budget_use`, `limits` |
//! | Its nodes are *marked* with a taint and a condition, and its replacements are launched | `active` |
//! | Each pass validates it, and then waits, undoes it, or deletes its nodes | `validation`, `active` |
//! | A consolidation is reviewed afterwards, to see that it saved money | `history` |
//!
//! A merge of more nodes than the budget allows at once removes them in `waves`. Pods are kept off the
//! nodes that later moves will remove: see `outgoing`.
//!
//! A *relocation* is a move that evicts one pod and keeps its node: see `stranded` and `relocate`.
//!
//! Moves are kept only in memory, since each can be undone until its last step. After a restart,
//! marks that belong to no move are cleared.
//!
//! [`forced`] decides the removals that are not moves, such as Spot evictions. To add a cause of
//! drift, see [`drift`]. To add a kind of hold, see [`hold`].

mod active;
pub mod budget;
mod budget_use;
pub mod claim_updates;
pub mod confirmation;
mod consolidate;
pub mod drift;
pub mod expiry;
pub mod forced;
mod history;
pub mod hold;
mod leaders;
mod limits;
mod moves;
mod outgoing;
mod pass;
pub mod pdbs;
mod protection;
mod relocate;
mod replace;
mod report;
mod required;
mod reschedule;
#[cfg(feature = "harness")]
pub mod rig;
mod scale_in;
mod schedule;
mod search;
mod settings;
pub mod spot;
mod static_pool;
mod status;
mod stranded;
#[cfg(test)]
mod tests;
mod validation;
mod view;
mod waves;

use std::cell::OnceCell;
use std::collections::HashSet;
use std::time::Duration;

use jiff::Timestamp;

use self::active::ActiveMoves;
pub use self::history::MoveHistory;
use self::history::Review;
use self::limits::Limits;
pub use self::pass::{DisruptionEvent, DisruptionInputs, DisruptionPass, DisruptionWrite};
pub use self::report::{Method, MoveReport};
use self::required::RequiredRemovals;
use self::search::{PendingValidation, Search};
pub use self::settings::{Settings, Switches};
pub use self::status::{DisruptionStatus, DisruptionStatuses};
use self::validation::Validation;
use self::view::ManagedNodes;
pub use self::view::{PodEvents, is_pod_event, last_activity, quiet_from};
use crate::api::period::after;

/// The shortest pause between passes.
const LEAST_REST: Duration = Duration::from_millis(200);
/// The pause is this many times as long as the pass took, which limits passes to a tenth of a core.
const REST_FACTOR: u32 = 9;
/// With no move under way, the pause is at least this long for each claim.
const IDLE_REST_PER_CLAIM: Duration = Duration::from_millis(2);
/// After a consolidation search that found nothing, the next waits this many times as long as it took.
const SEARCH_REST_FACTOR: u32 = 20;
/// The next search also waits one `CONSOLIDATION_INTERVAL` for each this many claims.
const CLAIMS_PER_INTERVAL: u32 = 1000;
const LONGEST_SEARCH_REST: Duration = Duration::from_secs(300);

/// The state that disruption carries from one pass to the next.
#[derive(Default)]
pub struct Disruptor {
    /// The only part that is stored across restarts.
    pub history: MoveHistory,
    /// The claims whose latest [`DisruptionWrite`] the API server has not answered yet.
    pub unanswered: HashSet<String>,
    moves: ActiveMoves,
    pending: PendingValidation,
    reviews: Vec<Review>,
}

impl Disruptor {
    pub fn new(history: MoveHistory) -> Self {
        Self {
            history,
            ..Self::default()
        }
    }

    /// Makes one pass: learns from earlier moves, advances the active ones, and looks for new ones.
    pub fn decide(&mut self, inputs: &DisruptionInputs) -> DisruptionPass {
        let view = inputs.view();
        let mut pass = DisruptionPass::default();
        self.history
            .drift_stops
            .update(&view, inputs.settings, &mut pass);
        self.history
            .hold_offs
            .update(&mut self.reviews, &view, inputs, &mut pass);
        (self.history.relocations).forget(inputs.snapshot, inputs.settings, inputs.now);
        let validation = Validation::new(inputs, &view, &self.history, &self.unanswered);
        for done in self.moves.advance(validation, &mut pass) {
            self.reviews
                .extend(Review::of(&done, &view, inputs.settings));
            self.history.remember(&done.report);
            if let Some(it) = &done.relocation {
                self.history.relocations.ended(&it.pair.leader, inputs.now);
            }
            pass.events.push(DisruptionEvent::Done(done.report));
        }
        let was_relocating = self.moves.relocation().is_some();
        self.search(inputs, &view, &mut pass);
        if let Some(it) = self.moves.relocation().filter(|_| !was_relocating) {
            (self.history.relocations).begun(&it.pair, inputs.snapshot, inputs.now);
        }
        self.moves.mark(&view, &mut pass);
        let is_moving = !self.pending.proposals.is_empty() || self.moves.consolidating();
        (self.pending.outgoing).taint(&view, &self.moves, is_moving, &mut pass);
        pass
    }

    /// Delays the next consolidation search if the last pass, which took `took`, searched and found
    /// nothing. That saves CPU in a large, settled cluster.
    pub fn delay_next_search(
        &mut self,
        took: Duration,
        claims: usize,
        settings: &Settings,
        now: Timestamp,
    ) {
        if std::mem::take(&mut self.pending.found_nothing) {
            let per_claim = settings.consolidation_interval / CLAIMS_PER_INTERVAL;
            let rest = took
                .saturating_mul(SEARCH_REST_FACTOR)
                .max(per_claim.saturating_mul(claims.try_into().unwrap_or(u32::MAX)))
                .min(LONGEST_SEARCH_REST);
            self.pending.next_search = self.pending.next_search.max(Some(after(now, rest)));
        }
    }

    /// How long to pause after `pass`, which took `took`. A pass reads every node and pod, so the
    /// pause grows with the cluster to keep the use of CPU level.
    pub fn rest(
        &self,
        pass: &DisruptionPass,
        took: Duration,
        claims: usize,
        settings: &Settings,
    ) -> Duration {
        // A move's writes must follow one another closely, or its validation would be stale.
        if !pass.writes.is_empty() {
            return LEAST_REST;
        }
        let idle = match self.moves.are_under_way() {
            true => Duration::ZERO,
            false => IDLE_REST_PER_CLAIM.saturating_mul(claims.try_into().unwrap_or(u32::MAX)),
        };
        let wanted = took.saturating_mul(REST_FACTOR).max(idle);
        wanted.min(settings.consolidation_interval).max(LEAST_REST)
    }

    /// For a dry run: the removals that a pass would begin or propose, with no validation wait and
    /// no state.
    pub fn dry_run(inputs: &DisruptionInputs) -> Vec<MoveReport> {
        let settings = Settings {
            removal_validation_wait: Duration::ZERO,
            ..inputs.settings.clone()
        };
        let inputs = DisruptionInputs {
            settings: &settings,
            ..*inputs
        };
        let mut pass = DisruptionPass::default();
        Self::default().search(&inputs, &inputs.view(), &mut pass);
        let found = pass.events.into_iter().filter_map(|event| match event {
            DisruptionEvent::Begun(report) | DisruptionEvent::Proposed(report) => Some(report),
            _ => None,
        });
        let removals = found.filter(|report| report.method != Method::Relocation);
        removals.collect()
    }

    fn search(
        &mut self,
        inputs: &DisruptionInputs,
        view: &ManagedNodes,
        pass: &mut DisruptionPass,
    ) {
        let budgets = self.moves.budgets(view);
        for (pool, budget) in &budgets.pools {
            let limits = budget.limits.iter();
            pass.budgets.extend(
                limits.map(|(reason, limit)| (pool.to_string(), *reason, limit.nodes, budget.used)),
            );
        }
        let required =
            RequiredRemovals::new(view, &budgets, |managed| self.moves.removes(managed.name));
        let limits = inputs
            .market
            .map(|market| Limits::new(view, market, |claim| self.moves.removes(claim)));
        for at in budgets
            .timers()
            .chain(required.timers())
            .chain(view.nodes.values().flat_map(|managed| managed.timers()))
        {
            pass.recheck(at, inputs.now);
        }
        Search {
            inputs,
            view,
            budgets,
            limits: limits.unwrap_or_default(),
            required: &required,
            awaiting_replacement: self.moves.pools_awaiting_replacement(view),
            bill: OnceCell::new(),
            pass,
            history: &self.history,
            moves: &mut self.moves,
            pending: &mut self.pending,
        }
        .run();
    }
}

//! Runs the daemon's decisions on a virtual clock, until the cluster is at rest.
//!
//! It has no rules of its own for nodes. `daemon` asks each controller's decision and carries out the
//! answer. `machines` stands in for Azure and the kubelets, and `pods` for Kubernetes's controllers.
//! This file moves the clock.

mod daemon;
mod machines;
mod outcome;
mod pods;
mod world;

use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;

pub use self::outcome::{Fleet, Forecast};
pub use self::world::Start;
use self::world::World;
use crate::api::MoveReason;
use crate::api::period::{after, backoff};
use crate::controllers::disruption::decide::budget;
use crate::controllers::disruption::decide::hold::HoldReason;
use crate::model;

/// After this much [work](World::count_work) budgets are lifted, and the time is extrapolated. It is
/// counted, not timed, so that the same cluster always gives the same answer.
const EXACT_WORK: usize = 1_000_000;
/// After this much the forecast stops.
const MOST_WORK: usize = 2_200_000;
/// How long a wait for a timer is followed: long enough for a monthly budget.
const HORIZON: Duration = Duration::from_hours(32 * 24);
const MOST_IDLE_WAKES: u32 = 20;

impl Forecast {
    /// The nodes that go have their prices in `today`.
    pub fn of(start: &Start, today: &Fleet) -> Result<Self> {
        let mut world = World::new(start)?;
        let mut idle_wakes = 0;
        world.judge_drift(|_| true);
        let is_complete = loop {
            let events = world.events;
            world.react();
            let soon = world.disrupt();
            idle_wakes = if world.events == events {
                idle_wakes + 1
            } else {
                0
            };
            let machine = world.next_machine_event();
            let is_idle = machine.is_none() && soon.is_none();
            let timer = (is_idle && idle_wakes < MOST_IDLE_WAKES)
                .then(|| world.next_timer(idle_wakes))
                .flatten();
            let deadline = world.deadlines.iter().copied().find(|at| *at > world.now);
            let times = [machine, soon, timer, deadline].into_iter().flatten();
            let Some(next) = times.min().filter(|at| *at <= after(start.now, HORIZON)) else {
                break true;
            };
            if world.work > MOST_WORK {
                break false;
            } else if world.work > EXACT_WORK && world.hurried.is_none() {
                world.hurry();
            }
            world.note_waits(is_idle, next);
            world.now = next;
        };
        Ok(Self::at_end_of(world, today, is_complete))
    }
}

impl World {
    /// When to look again at the nodes that only time holds. The more such looks have found nothing,
    /// the further apart they are, but no budget's window is missed.
    fn next_timer(&self, idle_wakes: u32) -> Option<Timestamp> {
        use HoldReason::*;
        let mut pods = self.snapshot.pods.iter();
        let has_timed_protection = pods.any(|pod| {
            matches!(pod.do_not_disrupt, model::DoNotDisrupt::For(_)) && pod.is_protected(self.now)
        });
        let is_timed = |reason| match reason {
            DoNotDisrupt => has_timed_protection,
            Budget => self.next_window().is_some(),
            // A pause's end is among the deadlines.
            Paused => false,
            StaticPool | Policy | PodDisruptionBudget | PodWithoutController | JobRunning
            | PodsNotReady | PodsDoNotFit | TightFit | NothingCheaper | SpotToSpot
            | NotWorthwhile => false,
            _ => true,
        };
        let mut reasons = itertools::Itertools::unique(self.holds.values().map(|it| it.reason));
        let due = self.recheck_at.filter(|_| reasons.any(is_timed))?;
        let mut wait = backoff(Duration::from_secs(5), idle_wakes, HORIZON);
        // Each look searches the whole cluster, so in a hurry one waits until all nodes are quiet.
        if self.hurried.is_some() {
            let pools = self.snapshot.pools.iter();
            let quiet = pools.filter_map(|it| it.spec.disruption.consolidate_after.duration());
            wait = quiet.fold(wait, Duration::max);
        }
        let least = after(self.now, wait);
        Some(due.max(self.next_window().map_or(least, |at| at.min(least))))
    }

    /// When a scheduled budget next starts or ends.
    fn next_window(&self) -> Option<Timestamp> {
        let reasons = [
            MoveReason::Empty,
            MoveReason::Underutilized,
            MoveReason::Drifted,
        ];
        let pairs = itertools::iproduct!(&self.snapshot.pools, reasons);
        let ends =
            pairs.filter_map(|(pool, reason)| budget::limit(pool, reason, 1, self.now).until);
        ends.filter(|at| *at > self.now).min()
    }

    /// Lets all that may go at all go at once.
    fn hurry(&mut self) {
        self.hurried = Some(self.now);
        for pool in &mut self.snapshot.pools {
            let budgets = &mut std::sync::Arc::make_mut(pool).spec.disruption.budgets;
            budgets.push(Default::default());
            for budget in budgets {
                if budget.nodes.trim_end_matches('%').parse() != Ok(0) {
                    budget.nodes = "100%".into();
                }
            }
        }
        (self.rollouts.iter_mut()).for_each(|it| it.pace.unavailable = usize::MAX);
    }
}

//! Backs off the pools whose launches fail: each pauses, and then launches one machine at a time
//! until one works.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::Settings;
use super::judge::span;
use crate::api::period::after;
use crate::api::record::Cause;
use crate::model::Node;
use crate::scheduling::{Probing, Purchase, backoff_after};

/// A failure's message, which may quote a policy or a kubelet, is cut to this many characters.
const LONGEST_MESSAGE: usize = 1000;

/// The failures of each pool, by its name. They are stored, so that a restart does not reset a
/// pause.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Backoffs(pub(super) BTreeMap<String, PoolFailures>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PoolFailures {
    /// A digest of the template, class and images that failed.
    pub revision: String,
    /// The same without the images.
    pub spec_revision: String,
    /// How many nodes failed soon after joining, each within `NODE_PROBATION` of the one before.
    deaths: u32,
    last_death: Timestamp,
    #[serde(skip_serializing_if = "Option::is_none")]
    streak: Option<Streak>,
}

/// Rounds of failure with no success between them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Streak {
    rounds: u32,
    first_round: Timestamp,
    last_round: Timestamp,
    paused_until: Timestamp,
    cause: Cause,
    /// Set once nodes have failed after joining, since a probe that merely joins then proves
    /// nothing.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    trial: Option<ProbeCondition>,
}

/// Ends a streak: a node that was planned no earlier than `planned_from` has stayed Ready for
/// `healthy_seconds`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct ProbeCondition {
    pub planned_from: Timestamp,
    pub healthy_seconds: u64,
}

impl Backoffs {
    /// The pools that may launch nothing now, and why.
    pub fn paused(&self, now: Timestamp) -> BTreeMap<String, Cause> {
        let paused = self.streaks().filter(|(_, it)| now < it.paused_until);
        paused
            .map(|(pool, it)| (pool.clone(), it.explain(now)))
            .collect()
    }

    /// The pools whose pause is over, and that may launch one machine at a time.
    pub fn probing(&self, now: Timestamp) -> BTreeMap<String, Probing> {
        let probing = |streak: &Streak| Probing {
            since: streak.first_round,
            cause: streak.explain(now),
        };
        let released = self.streaks().filter(|(_, it)| it.paused_until <= now);
        released
            .map(|(pool, it)| (pool.clone(), probing(it)))
            .collect()
    }

    /// Why a pool is paused or probing, if it is.
    pub fn cause(&self, pool: &str, now: Timestamp) -> Option<Cause> {
        Some(self.0.get(pool)?.streak.as_ref()?.explain(now))
    }

    /// When the next pause ends.
    pub fn next_release(&self, now: Timestamp) -> Option<Timestamp> {
        let ends = self.streaks().map(|(_, streak)| streak.paused_until);
        ends.filter(|end| now < *end).min()
    }

    /// Whether a node of this pool that failed at this time has been counted.
    pub fn has_counted_death(&self, pool: &str, at: Timestamp) -> bool {
        self.0.get(pool).is_some_and(|it| at <= it.last_death)
    }

    /// Ends the streak of one pool or of all, and returns the pools that had one. The time of the
    /// last death is kept, or the nodes that have failed would be counted again.
    pub fn end(&mut self, pool: Option<&str>) -> Vec<String> {
        let own = (self.0.iter_mut()).filter(|(name, _)| pool.is_none_or(|pool| pool == *name));
        let ended = own.filter_map(|(name, failures)| {
            failures.deaths = 0;
            failures.streak.take().map(|_| name.clone())
        });
        ended.collect()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn streaks(&self) -> impl Iterator<Item = (&String, &Streak)> {
        let all = self.0.iter();
        all.filter_map(|(pool, history)| Some((pool, history.streak.as_ref()?)))
    }
}

impl PoolFailures {
    /// Counts a node that failed soon after joining, and returns whether the pool should back off.
    /// It should if it already does, or if two or more nodes have failed and the `survivors`, which
    /// have lived as long, are fewer.
    pub fn count_death(&mut self, at: Timestamp, survivors: usize, settings: &Settings) -> bool {
        if span(self.last_death, at) >= settings.node_probation {
            self.deaths = 0;
        }
        self.deaths = self.deaths.saturating_add(1);
        self.last_death = self.last_death.max(at);
        self.streak.is_some() || self.deaths as usize > survivors.max(1)
    }

    /// Starts a new round and a longer pause, unless the purchase belongs to the latest round.
    pub fn back_off(
        &mut self,
        purchase: &Purchase,
        cause: &Cause,
        trial: Option<ProbeCondition>,
        settings: &Settings,
        now: Timestamp,
    ) {
        let earlier = self.streak.take();
        let trials = earlier.iter().filter_map(|it| it.trial).chain(trial);
        let trial = trials.reduce(|a, b| ProbeCondition {
            planned_from: a.planned_from.max(b.planned_from),
            healthy_seconds: a.healthy_seconds.max(b.healthy_seconds),
        });
        self.streak = Some(match earlier {
            Some(streak) if purchase.planned < streak.last_round => Streak { trial, ..streak },
            _ => {
                let rounds = earlier.as_ref().map_or(0, |it| it.rounds).saturating_add(1);
                Streak {
                    rounds,
                    first_round: earlier.map_or(now, |it| it.first_round),
                    last_round: now,
                    paused_until: after(now, backoff_after(settings.launch_backoff, rounds)),
                    cause: cause.shortened(LONGEST_MESSAGE),
                    trial,
                }
            }
        });
    }

    pub fn pause_left(&self, now: Timestamp) -> Duration {
        (self.streak.as_ref()).map_or(Duration::ZERO, |it| span(now, it.paused_until))
    }

    /// Ends the streak if one of the pool's `purchases` has worked, or if the pool has launched
    /// nothing for a long while since its pause.
    pub fn review<'a>(
        &mut self,
        purchases: impl Iterator<Item = &'a (Purchase<'a>, Option<&'a Node>)>,
        settings: &Settings,
        now: Timestamp,
    ) {
        let Some(streak) = &self.streak else { return };
        let idle_limit =
            backoff_after(settings.launch_backoff, u32::MAX).max(settings.node_probation);
        let (mut proven, mut probed) = (false, false);
        for (purchase, node) in purchases {
            let healthy = purchase.healthy_for(*node, now);
            proven |= healthy.is_some_and(|age| match streak.trial {
                Some(trial) => {
                    purchase.planned >= trial.planned_from && age.as_secs() >= trial.healthy_seconds
                }
                None => purchase.initialized >= Some(streak.last_round),
            });
            probed |= purchase.planned >= streak.first_round;
        }
        if proven || (!probed && span(streak.paused_until, now) >= idle_limit) {
            (self.streak, self.deaths) = (None, 0);
        }
    }

    /// Whether these failures can still change a decision.
    pub fn matters(&self, settings: &Settings, now: Timestamp) -> bool {
        self.streak.is_some() || span(self.last_death, now) < settings.node_probation
    }
}

impl Streak {
    fn explain(&self, now: Timestamp) -> Cause {
        let (until, why) = (self.paused_until, &self.cause.message);
        let message = match now < until {
            true => format!("launches pause until {until:.0} because one failed: {why}"),
            false => format!(
                "one machine is launched at a time until one works, because one failed: {why}"
            ),
        };
        Cause {
            message,
            ..self.cause.clone()
        }
    }
}

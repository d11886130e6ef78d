//! Finds out whether Azure allows more than the published rate.
//!
//! No header shows AKS's bucket, so only a 429 can say where it ends. That price is paid only when
//! the published rate has held up urgent work for minutes, and then seldom.

use std::time::Duration;

use tokio::time::Instant;

/// How long the bucket must stay empty before a higher rate is tried.
const PATIENCE: Duration = Duration::from_secs(180);
/// Each rate is kept for this long, in which one that is too high uses up Azure's spare tokens.
const STEP: Duration = Duration::from_secs(20);
const STEP_FACTOR: f64 = 1.5;
const WIDEST: f64 = 8.0;
/// No higher rate is tried for this long after a 429.
const REST: Duration = Duration::from_secs(3600);

#[derive(Default)]
pub struct Widening {
    steps: i32,
    /// When the next step is due, if the bucket stays empty until then.
    next_step: Option<Instant>,
    throttled_at: Option<Instant>,
    /// Whether the last 429 came above the published rate.
    was_wider: bool,
}

impl Widening {
    /// The multiple of the published rate that is in use.
    pub fn factor(&self) -> f64 {
        STEP_FACTOR.powi(self.steps).min(WIDEST)
    }

    /// An urgent call took a token, and left the bucket empty or not.
    pub fn taken(&mut self, is_empty: bool, now: Instant) {
        if !is_empty || self.throttled_at.is_some_and(|at| now < at + REST) {
            self.next_step = None;
        } else if now >= *self.next_step.get_or_insert(now + PATIENCE) && self.factor() < WIDEST {
            self.steps += 1;
            self.next_step = Some(now + STEP);
        }
    }

    /// Steps back after a 429 for a call `granted` then. Returns whether the rate was above the
    /// published one. Calls that were already under way are the same event.
    pub fn throttled(&mut self, granted: Instant, now: Instant) -> bool {
        if self.throttled_at.is_none_or(|at| granted >= at) {
            self.was_wider = self.steps > 0;
            self.steps /= 2;
        }
        self.throttled_at = Some(now);
        self.was_wider
    }
}

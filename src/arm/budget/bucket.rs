//! Our model of one of Azure's token buckets.
//!
//! `governor` cannot change a quota or set a level. So the limiter runs on a clock of its own,
//! which is slowed to lower the rate, and keeps its state in a cell that this file can move.

use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::Duration;

use governor::clock::{Clock, FakeRelativeClock};
use governor::middleware::NoOpMiddleware;
use governor::nanos::Nanos;
use governor::state::{NotKeyed, StateStore};
use governor::{Quota, RateLimiter};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::settings::BucketLimit;
use super::widening::Widening;
use crate::telemetry::azure::BucketLevel;

/// The least that 429s can bring the rate down to.
const LOWEST_RATE: f64 = 0.125;
/// Background work gets at least one token in this many, however much urgent work waits.
const BACKGROUND_TURN: u32 = 5;
/// A burst is spread out by this much a call, so that a 429 stops it before the rest has left.
const LONGEST_SPACING: Duration = Duration::from_millis(50);

/// The limiter's one piece of state: the time, on its clock, at which the bucket is full again.
#[derive(Clone, Default)]
struct FullAt(Arc<Mutex<Duration>>);

impl StateStore for FullAt {
    type Key = NotKeyed;

    fn measure_and_replace<T, F, E>(&self, _: &NotKeyed, decide: F) -> Result<T, E>
    where
        F: Fn(Option<Nanos>) -> Result<(T, Nanos), E>,
    {
        let mut full_at = self.0.lock();
        let (decision, next) = decide(Some((*full_at).into()))?;
        *full_at = next.into();
        Ok(decision)
    }
}

pub struct TokenBucket {
    limiter: RateLimiter<NotKeyed, FullAt, FakeRelativeClock, NoOpMiddleware<Nanos>>,
    full_at: FullAt,
    size: u32,
    /// The time one token takes to come back at the full rate.
    interval: Duration,
    /// The part of the full rate in use.
    rate: f64,
    /// Set if the bucket may turn out to be wider than published.
    widening: Option<Widening>,
    recovery: Duration,
    advanced: Instant,
    paused_until: Instant,
    next_grant: Instant,
    last_background: Instant,
    /// When the rate was last halved, unless a call sent since has succeeded.
    dropped: Option<Instant>,
    /// Calls granted before this were already under way at the last 429.
    last_throttled: Instant,
}

impl TokenBucket {
    /// A bucket that held `tokens` at `since`.
    ///
    /// A tenth of Azure's size is never spent: calls can arrive closer together than they were
    /// sent.
    pub fn new(limit: BucketLimit, tokens: u32, recovery: Duration, since: Instant) -> Self {
        let size = NonZeroU32::new(limit.size - limit.size.div_ceil(10)).unwrap_or(NonZeroU32::MIN);
        let interval = Duration::from_secs_f64(limit.per_second.recip());
        let quota = Quota::with_period(interval).unwrap_or(Quota::per_second(NonZeroU32::MAX));
        let full_at = FullAt::default();
        let mut bucket = Self {
            limiter: RateLimiter::new(
                quota.allow_burst(size),
                full_at.clone(),
                FakeRelativeClock::default(),
            ),
            full_at,
            size: size.get(),
            interval,
            rate: 1.0,
            widening: None,
            recovery,
            advanced: since,
            paused_until: since,
            next_grant: since,
            last_background: since,
            dropped: None,
            last_throttled: since,
        };
        bucket.lower_to(tokens);
        bucket
    }

    /// Lets the rate rise above the published one.
    pub fn widening(self) -> Self {
        let widening = Some(Widening::default());
        Self { widening, ..self }
    }

    fn width(&self) -> f64 {
        self.widening.as_ref().map_or(1.0, Widening::factor)
    }

    /// The multiple of the published rate at which tokens come back.
    fn speed(&self) -> f64 {
        self.rate * self.width()
    }

    /// Brings the level and the rate up to `now`. Everything else reads the bucket as of then.
    pub fn advance(&mut self, now: Instant) {
        let elapsed = now.saturating_duration_since(self.advanced);
        let unpaused = now.saturating_duration_since(self.advanced.max(self.paused_until));
        let before = self.rate;
        let gain = 0.5 * unpaused.as_secs_f64() / self.recovery.as_secs_f64().max(1e-3);
        self.rate = (before + gain).min(1.0);
        self.limiter
            .clock()
            .advance(elapsed.mul_f64(self.width() * (before + self.rate) / 2.0));
        self.advanced = self.advanced.max(now);
    }

    fn clock(&self) -> Duration {
        self.limiter.clock().now().into()
    }

    /// How long, at the full rate, until the bucket is full.
    fn deficit(&self) -> Duration {
        self.full_at.0.lock().saturating_sub(self.clock())
    }

    fn set_deficit(&mut self, deficit: Duration) {
        *self.full_at.0.lock() = self.clock() + deficit;
    }

    pub fn tokens(&self) -> u32 {
        let missing = self.deficit().as_nanos().div_ceil(self.interval.as_nanos());
        self.size
            .saturating_sub(u32::try_from(missing).unwrap_or(u32::MAX))
    }

    pub fn level(&self) -> BucketLevel {
        BucketLevel {
            tokens: (f64::from(self.size) - self.deficit().div_duration_f64(self.interval))
                .max(0.0),
            capacity: self.size.into(),
            refill_per_second: self.speed() / self.interval.as_secs_f64(),
            paused_for: self.paused_until.saturating_duration_since(self.advanced),
        }
    }

    pub fn size(&self) -> u32 {
        self.size
    }

    pub fn rate(&self) -> f64 {
        self.rate
    }

    pub fn interval(&self) -> Duration {
        self.interval
    }

    pub fn paused_until(&self) -> Option<Instant> {
        (self.paused_until > self.advanced).then_some(self.paused_until)
    }

    /// When a token can be had, leaving the reserve for urgent work alone if `spare` is set.
    pub fn ready_at(&self, spare: bool) -> Instant {
        let reserve = if spare { (self.size / 10).min(5) } else { 0 };
        let short = self
            .deficit()
            .saturating_sub(self.interval * (self.size - 1 - reserve));
        let refilled = self.advanced + short.div_f64(self.speed());
        refilled.max(self.paused_until).max(self.next_grant)
    }

    /// When background work that has waited `since` goes ahead of urgent work.
    pub fn background_turn(&self, since: Instant) -> Instant {
        let longest_wait = (self.interval * BACKGROUND_TURN).div_f64(self.speed());
        since.max(self.last_background).max(self.paused_until) + longest_wait
    }

    pub fn take(&mut self, background: bool) -> bool {
        let taken = self.limiter.check().is_ok();
        if taken {
            self.next_grant = self.advanced + (self.interval / 20).min(LONGEST_SPACING);
            let is_empty = self.tokens() <= self.size / 10;
            if background {
                self.last_background = self.advanced;
            } else if let Some(widening) = &mut self.widening {
                widening.taken(is_empty, self.advanced);
            }
        }
        taken
    }

    /// Takes tokens whether or not they are there.
    pub fn charge(&mut self, tokens: u32) {
        self.set_deficit(self.deficit() + self.interval * tokens.min(self.size));
    }

    pub fn refund(&mut self) {
        self.set_deficit(self.deficit().saturating_sub(self.interval));
    }

    pub fn lower_to(&mut self, tokens: u32) {
        self.set_deficit(
            self.deficit()
                .max(self.interval * self.size.saturating_sub(tokens)),
        );
    }

    pub fn pause(&mut self, wait: Duration) {
        self.paused_until = self.paused_until.max(self.advanced + wait);
    }

    /// Steps back from a wider rate after a 429 for a call `granted` then. Returns whether that rate
    /// explains the 429.
    pub fn narrow(&mut self, granted: Instant) -> bool {
        let now = self.advanced;
        (self.widening.as_mut()).is_some_and(|it| it.throttled(granted, now))
    }

    /// Halves the rate after a 429 for a call `granted` then.
    ///
    /// Calls that were already under way, and refusals with no success between them, are the same
    /// event: they say nothing new about the rate that Azure allows.
    pub fn slow_down(&mut self, granted: Instant) {
        if self.dropped.is_none() && granted >= self.last_throttled {
            self.rate = (self.rate / 2.0).max(LOWEST_RATE);
            self.dropped = Some(self.advanced);
        }
        self.last_throttled = self.advanced;
    }

    pub fn served(&mut self, granted: Instant) {
        self.dropped = self.dropped.filter(|dropped| granted <= *dropped);
    }
}

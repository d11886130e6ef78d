//! The call budget: decides which call to Azure may be sent next.
//!
//! Each subscription has its own buckets, queue and dispatcher, so one that is throttled never
//! delays another. A call takes a token from Resource Manager's bucket and from AKS's at the same
//! instant, or from neither. `docs/throttling.md` has the rules.

mod bucket;
mod buckets;
mod charging;
mod metrics;
mod route;
mod settings;
#[cfg(test)]
mod tests;
mod widening;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
pub use settings::BudgetSettings;
use tokio::sync::{Notify, oneshot};
use tokio::time::Instant;

use self::buckets::Buckets;
pub(super) use self::buckets::{Feedback, Refuser};
pub(super) use self::route::BucketKey;
pub use self::route::{AksBucket, Route};

/// How often the gauges are brought up to date while a rate recovers.
const GAUGE_PERIOD: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Urgency {
    /// Someone is waiting: creates, deletes, finding a failure, the first load after a start.
    Urgent,
    /// Refreshes. They yield to urgent work and leave it a reserve, but never starve.
    Background,
}

pub(super) struct CallBudget {
    settings: Arc<BudgetSettings>,
    accounts: Mutex<HashMap<Arc<str>, Arc<Account>>>,
}

/// One subscription's buckets, and the calls that wait for them.
struct Account {
    subscription: Arc<str>,
    state: Mutex<AccountState>,
    changed: Notify,
}

struct AccountState {
    buckets: Buckets,
    queue: VecDeque<Waiter>,
    dispatching: bool,
}

struct Waiter {
    route: Route,
    urgency: Urgency,
    since: Instant,
    grant: oneshot::Sender<Permit>,
}

/// Permission to make one call, now. Dropping it unused gives its tokens back.
pub struct Permit {
    account: Arc<Account>,
    pub(super) route: Route,
    granted: Instant,
    waited: Duration,
    spent: bool,
}

impl CallBudget {
    pub fn new(settings: BudgetSettings) -> Self {
        Self {
            settings: Arc::new(settings),
            accounts: Mutex::default(),
        }
    }

    pub async fn permit(&self, route: &Route, urgency: Urgency) -> Permit {
        let account = self.account(&route.subscription);
        let since = Instant::now();
        loop {
            let (grant, granted) = oneshot::channel();
            account.change(|state| {
                state.queue.push_back(Waiter {
                    route: route.clone(),
                    urgency,
                    since,
                    grant,
                })
            });
            if let Ok(permit) = granted.await {
                metrics::waited(route, permit.waited);
                return permit;
            }
        }
    }

    /// Until when a `Retry-After` holds this route back.
    pub fn paused_until(&self, route: &Route) -> Option<Instant> {
        let account = self.accounts.lock().get(&route.subscription).cloned()?;
        let (mut state, now) = (account.state.lock(), Instant::now());
        route
            .keys()
            .filter_map(|key| state.buckets.bucket(key, now).paused_until())
            .max()
    }

    /// The tokens in the route's narrowest bucket, and how many come back each second.
    pub fn allowance(&self, route: &Route) -> (u32, f64) {
        let account = self.account(&route.subscription);
        let mut state = account.state.lock();
        let bucket = state.buckets.bucket(route.narrowest(), Instant::now());
        (bucket.tokens(), bucket.level().refill_per_second)
    }

    fn account(&self, subscription: &Arc<str>) -> Arc<Account> {
        let open = || {
            let buckets = Buckets::new(self.settings.clone(), Instant::now());
            Arc::new(Account {
                subscription: subscription.clone(),
                state: Mutex::new(AccountState {
                    buckets,
                    queue: VecDeque::new(),
                    dispatching: false,
                }),
                changed: Notify::new(),
            })
        };
        self.accounts
            .lock()
            .entry(subscription.clone())
            .or_insert_with(open)
            .clone()
    }
}

impl Account {
    /// Changes the state and has the dispatcher look at it.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut AccountState)) {
        let mut state = self.state.lock();
        change(&mut state);
        let running = std::mem::replace(&mut state.dispatching, true);
        drop(state);
        if running {
            self.changed.notify_one();
        } else if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(crate::telemetry::health::supervised(
                "Azure budget",
                self.clone().dispatch(),
            ));
        }
    }

    /// Hands out permits. Ends when nobody waits and every rate is back to full.
    async fn dispatch(self: Arc<Self>) {
        loop {
            let now = Instant::now();
            let (granted, wake) = {
                let mut state = self.state.lock();
                let (granted, next) = state.grant(now);
                let settled = state.publish(&self.subscription, now);
                let wake = next
                    .into_iter()
                    .chain((!settled).then(|| now + GAUGE_PERIOD))
                    .min();
                state.dispatching = wake.is_some();
                (granted, wake)
            };
            // Permits are sent outside the lock: one whose caller has gone is dropped here, and
            // takes the lock to refund itself.
            for Waiter {
                route,
                since,
                grant,
                ..
            } in granted
            {
                let permit = Permit {
                    account: self.clone(),
                    route,
                    granted: now,
                    waited: now - since,
                    spent: false,
                };
                let _ = grant.send(permit);
            }
            let Some(wake) = wake else { return };
            let wake = wake.max(now + Duration::from_millis(1));
            let _ = tokio::time::timeout_at(wake, self.changed.notified()).await;
        }
    }
}

impl AccountState {
    /// Takes tokens for all who may go now, and says when the next one might.
    fn grant(&mut self, now: Instant) -> (Vec<Waiter>, Option<Instant>) {
        self.queue.retain(|waiter| !waiter.grant.is_closed());
        let mut granted = Vec::new();
        loop {
            let turns = self
                .queue
                .iter()
                .map(|waiter| next_turn(&mut self.buckets, waiter, now));
            let turns: Vec<_> = turns.collect();
            let ready = turns.iter().enumerate().filter(|(_, (at, _))| *at <= now);
            let first = ready
                .min_by_key(|(_, (_, rank))| *rank)
                .map(|(index, _)| index);
            let Some(waiter) = first.and_then(|index| self.queue.remove(index)) else {
                return (granted, turns.iter().map(|(at, _)| *at).min());
            };
            let background = waiter.urgency == Urgency::Background;
            if waiter
                .route
                .keys()
                .all(|key| self.buckets.bucket(key, now).take(background))
            {
                granted.push(waiter);
            }
        }
    }

    /// Sets the gauges, and says whether every rate is at full.
    fn publish(&mut self, subscription: &str, now: Instant) -> bool {
        let mut settled = true;
        let levels = self.buckets.all(now).map(|(key, bucket)| {
            settled &= bucket.rate() >= 1.0;
            (key, bucket.level())
        });
        metrics::levels(subscription, levels);
        settled
    }
}

/// When a waiter may go, and its rank among those who may: the lowest goes first.
fn next_turn(buckets: &mut Buckets, waiter: &Waiter, now: Instant) -> (Instant, u8) {
    let mut ready_at = |spare| {
        let times = waiter
            .route
            .keys()
            .map(|key| buckets.bucket(key, now).ready_at(spare));
        times.max().unwrap_or(now)
    };
    let token = ready_at(false);
    if waiter.urgency == Urgency::Urgent {
        return (token, 1);
    }
    let spare_token = ready_at(true);
    let overdue = buckets
        .bucket(waiter.route.narrowest(), now)
        .background_turn(waiter.since);
    if overdue <= now {
        (token, 0)
    } else {
        (spare_token.min(overdue.max(token)), 2)
    }
}

impl Permit {
    /// The most machines that a batch sent with this permit should carry. There is no limit
    /// unless Azure has been seen to charge a token for each.
    pub fn machines(&self) -> usize {
        let (mut state, now) = (self.account.state.lock(), Instant::now());
        if !state.buckets.charging.per_machine(now) {
            return usize::MAX;
        }
        1 + state.buckets.bucket(self.route.narrowest(), now).tokens() as usize
    }

    /// Marks the call as sent, with this many machines in it.
    pub(super) fn spend(&mut self, machines: u32) {
        self.spent = true;
        let (mut state, now) = (self.account.state.lock(), Instant::now());
        if state.buckets.charging.per_machine(now) {
            state
                .buckets
                .bucket(self.route.narrowest(), now)
                .charge(machines.saturating_sub(1));
        }
    }

    /// Adjusts the buckets to what the reply said about them.
    pub(super) fn settle(&self, feedback: Feedback) {
        self.account.change(|state| {
            state
                .buckets
                .learn(&self.route, self.granted, feedback, Instant::now())
        });
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if !self.spent {
            let now = Instant::now();
            self.account.change(|state| {
                self.route
                    .keys()
                    .for_each(|key| state.buckets.bucket(key, now).refund())
            });
        }
    }
}

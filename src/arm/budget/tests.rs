//! The budget against a token bucket written apart from it, on a paused clock.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use http::Method;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::settings::BucketLimit;
use super::*;
use crate::arm::from_flags;

const SECOND: Duration = Duration::from_secs(1);

/// AKS's shared bucket, with a neighbour that takes `neighbour` tokens a second while there are
/// any.
struct Server {
    level: f64,
    at: Instant,
    neighbour: f64,
    per_machine: bool,
    served: u32,
    refused: u32,
}

#[derive(Clone)]
struct Rig {
    budget: Arc<CallBudget>,
    server: Arc<Mutex<Server>>,
}

fn route(subscription: &str) -> Route {
    Route::new(subscription, &Method::PUT, Some(AksBucket::Shared))
}

fn throttled(by: Refuser, seconds: u32) -> Feedback {
    Feedback {
        throttled_by: Some(by),
        wait: Some(SECOND * seconds),
        machines: 1,
        ..Feedback::default()
    }
}

impl Rig {
    fn new(flags: &[&str]) -> Self {
        let server = Server {
            level: 60.0,
            at: Instant::now(),
            neighbour: 0.0,
            per_machine: false,
            served: 0,
            refused: 0,
        };
        Self {
            budget: Arc::new(CallBudget::new(from_flags(flags).unwrap())),
            server: Arc::new(Mutex::new(server)),
        }
    }

    /// A daemon that has been idle long enough to have earned full buckets.
    async fn idle(flags: &[&str]) -> Self {
        let rig = Self::new(flags);
        rig.call(Urgency::Urgent).await;
        sleep(SECOND * 600).await;
        rig
    }

    async fn call(&self, urgency: Urgency) -> bool {
        self.batch(urgency, 1).await > 0
    }

    /// Sends up to `machines` in one call, and returns how many were taken.
    async fn batch(&self, urgency: Urgency, machines: u32) -> u32 {
        let mut permit = self.budget.permit(&route("a"), urgency).await;
        let machines = permit.machines().min(machines as usize) as u32;
        permit.spend(machines);
        sleep(Duration::from_millis(40)).await;
        let short = {
            let server = &mut *self.server.lock();
            let gained = server.at.elapsed().as_secs_f64() * (1.0 - server.neighbour);
            (server.level, server.at) = ((server.level + gained).min(60.0), Instant::now());
            let cost = if server.per_machine {
                machines.into()
            } else {
                1.0
            };
            let short = (cost - server.level).ceil() as u32;
            if short == 0 {
                (server.level, server.served) = (server.level - cost, server.served + 1);
            } else {
                server.refused += 1;
            }
            short
        };
        let feedback = if short > 0 {
            throttled(Refuser::Aks, short)
        } else {
            Feedback::default()
        };
        permit.settle(Feedback {
            machines,
            ..feedback
        });
        if short > 0 { 0 } else { machines }
    }

    /// Keeps `callers` asking for `seconds`, and returns how many of their calls were served.
    async fn press(&self, urgency: Urgency, callers: usize, seconds: u32) -> u32 {
        let (end, served) = (Instant::now() + SECOND * seconds, Mutex::new(0));
        let caller = async || {
            loop {
                let ok = self.call(urgency).await;
                *served.lock() += u32::from(ok);
            }
        };
        let _ = tokio::time::timeout_at(end, join_all((0..callers).map(|_| caller()))).await;
        served.into_inner()
    }

    fn refused(&self) -> u32 {
        self.server.lock().refused
    }

    async fn wait(&self, route: &Route, urgency: Urgency) -> Duration {
        let mut permit = self.budget.permit(route, urgency).await;
        permit.spend(1);
        permit.waited
    }

    async fn answer(&self, route: &Route, feedback: Feedback) {
        let mut permit = self.budget.permit(route, Urgency::Urgent).await;
        permit.spend(1);
        permit.settle(feedback);
    }
}

#[tokio::test(start_paused = true)]
async fn endless_demand_gets_the_burst_and_the_refill_and_one_429_an_hour() {
    let rig = Rig::idle(&[]).await;
    assert!((56..=58).contains(&rig.press(Urgency::Urgent, 30, 4).await));
    assert!((169..=171).contains(&rig.press(Urgency::Urgent, 30, 170).await));
    assert_eq!(rig.refused(), 0);
    assert!(rig.press(Urgency::Urgent, 30, 7200).await >= 7190);
    assert_eq!(rig.refused(), 2);
}

#[tokio::test(start_paused = true)]
async fn a_new_process_has_three_calls_and_earns_the_rest() {
    let rig = Rig::new(&[]);
    // Standing by earns nothing: the leader was spending meanwhile.
    sleep(SECOND * 600).await;
    assert_eq!(rig.wait(&route("a"), Urgency::Urgent).await, Duration::ZERO);
    assert!((11..=12).contains(&rig.press(Urgency::Urgent, 30, 10).await));
}

#[tokio::test(start_paused = true)]
async fn a_crash_loop_with_work_to_do_causes_no_429() {
    let mut rig = Rig::idle(&[]).await;
    for _ in 0..50 {
        assert!(rig.press(Urgency::Urgent, 30, 2).await >= 4);
        sleep(SECOND * 3).await;
        rig.budget = Rig::new(&[]).budget;
    }
    assert_eq!(rig.refused(), 0);
}

#[tokio::test(start_paused = true)]
async fn background_work_leaves_urgent_work_a_token() {
    let rig = Rig::idle(&[]).await;
    let urgent = async {
        for _ in 0..10 {
            sleep(SECOND * 11).await;
            assert!(rig.wait(&route("a"), Urgency::Urgent).await <= Duration::from_millis(60));
        }
    };
    let (background, ()) = tokio::join!(rig.press(Urgency::Background, 10, 120), urgent);
    assert!(background > 150, "{background}");
}

#[tokio::test(start_paused = true)]
async fn urgent_work_goes_first_and_background_work_does_not_starve() {
    let rig = Rig::new(&[]);
    let (urgent, background) = tokio::join!(
        rig.press(Urgency::Urgent, 20, 150),
        rig.press(Urgency::Background, 20, 150)
    );
    assert!((24..=31).contains(&background), "{background}");
    assert!(urgent >= 120, "{urgent}");
}

#[tokio::test(start_paused = true)]
async fn one_429_holds_back_its_bucket_and_nothing_else() {
    let rig = Rig::idle(&[]).await;
    let read = |aks_bucket| Route::new("A", &Method::GET, aks_bucket);
    rig.answer(&route("a"), throttled(Refuser::Aks, 30)).await;
    for free in [route("b"), read(None), read(Some(AksBucket::Operations))] {
        assert!(rig.wait(&free, Urgency::Urgent).await < SECOND, "{free:?}");
    }
    assert!(
        rig.wait(&read(Some(AksBucket::Shared)), Urgency::Urgent)
            .await
            > SECOND * 29
    );

    rig.answer(&read(Some(AksBucket::Shared)), throttled(Refuser::Arm, 10))
        .await;
    assert!(rig.wait(&route("a"), Urgency::Urgent).await < SECOND);
    assert!(rig.wait(&read(None), Urgency::Urgent).await > SECOND * 9);
}

#[tokio::test(start_paused = true)]
async fn a_retry_after_on_a_503_holds_the_bucket_too() {
    let rig = Rig::idle(&[]).await;
    rig.answer(
        &route("a"),
        Feedback {
            wait: Some(SECOND * 7),
            ..Feedback::default()
        },
    )
    .await;
    assert_eq!(rig.wait(&route("a"), Urgency::Urgent).await, SECOND * 7);
}

#[tokio::test(start_paused = true)]
async fn the_rate_halves_once_for_a_run_of_429s_and_recovers() {
    let rig = Rig::idle(&[]).await;
    for _ in 0..4 {
        rig.answer(&route("a"), throttled(Refuser::Aks, 30)).await;
    }
    assert_eq!(rig.budget.allowance(&route("a")), (0, 0.5));
    sleep(SECOND * 90).await;
    assert!((rig.budget.allowance(&route("a")).1 - 0.75).abs() < 0.01);
    sleep(SECOND * 61).await;
    assert_eq!(rig.budget.allowance(&route("a")), (54, 1.0));
}

#[tokio::test(start_paused = true)]
async fn beside_a_neighbour_that_takes_half_few_calls_are_refused() {
    // Once with the burst intact, and once with half of that gone too.
    for level in [60.0, 30.0] {
        let rig = Rig::idle(&[]).await;
        {
            let server = &mut *rig.server.lock();
            (server.level, server.at, server.neighbour) = (level, Instant::now(), 0.5);
        }
        let served = rig.press(Urgency::Urgent, 20, 900).await;
        assert!(f64::from(served) > 0.9 * (level + 450.0), "{served}");
        assert!(
            rig.refused() > 0 && rig.refused() * 25 < served,
            "{} of {served}",
            rig.refused()
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_scales_the_subscriptions_buckets_and_not_a_pools() {
    let rig = Rig::idle(&["--azure-budget-share=0.5"]).await;
    assert_eq!(rig.budget.allowance(&route("a")), (27, 0.5));
    let (tokens, refill) = rig.budget.allowance(&Route::new(
        "a",
        &Method::PUT,
        Some(AksBucket::PoolWrite("p".into())),
    ));
    assert_eq!((tokens, (refill * 60.0).round()), (18, 1.0));
    rig.server.lock().neighbour = 0.5;
    rig.press(Urgency::Urgent, 20, 600).await;
    assert_eq!(rig.refused(), 0);
}

#[tokio::test(start_paused = true)]
async fn remaining_counts_are_followed_down_and_never_up() {
    let rig = Rig::idle(&[]).await;
    let read = Route::new("a", &Method::GET, None);
    let remaining = |count| Feedback {
        remaining: Some(count),
        ..Feedback::default()
    };
    rig.answer(&read, remaining(4)).await;
    assert_eq!(rig.budget.allowance(&read).0, 4);
    rig.answer(&read, remaining(249)).await;
    assert_eq!(rig.budget.allowance(&read).0, 3);
}

#[tokio::test(start_paused = true)]
async fn an_unused_permit_and_an_abandoned_wait_cost_nothing() {
    let rig = Rig::new(&["--azure-budget-start-tokens=1"]);
    let route = route("a");
    let permit = rig.budget.permit(&route, Urgency::Urgent).await;
    assert!(
        tokio::time::timeout(SECOND / 2, rig.budget.permit(&route, Urgency::Urgent))
            .await
            .is_err()
    );
    drop(permit);
    sleep(SECOND * 2).await;
    assert_eq!(rig.budget.allowance(&route).0, 3);
}

#[tokio::test(start_paused = true)]
async fn batches_charged_per_machine_are_noticed_and_paid_for() {
    let rig = Rig::idle(&[]).await;
    rig.server.lock().per_machine = true;
    let (start, mut left) = (Instant::now(), 1000);
    while left > 0 {
        left -= rig.batch(Urgency::Urgent, left.min(50)).await;
    }
    assert!(rig.refused() <= 4, "{}", rig.refused());
    // The bucket itself allows no less than 940 s.
    assert!(start.elapsed() < SECOND * 1020, "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_429_that_only_looked_like_a_charge_per_machine_is_soon_forgotten() {
    let rig = Rig::idle(&[]).await;
    let limit = async || {
        rig.budget
            .permit(&route("a"), Urgency::Urgent)
            .await
            .machines()
    };
    rig.answer(
        &route("a"),
        Feedback {
            machines: 50,
            ..throttled(Refuser::Aks, 30)
        },
    )
    .await;
    assert_eq!(
        limit().await,
        usize::MAX,
        "no batch of ours had got through"
    );
    rig.batch(Urgency::Urgent, 50).await;
    rig.answer(&route("a"), throttled(Refuser::Aks, 30)).await;
    assert!(limit().await < 50);
    sleep(SECOND * 91).await;
    assert_eq!(limit().await, usize::MAX);
}

#[tokio::test(start_paused = true)]
async fn the_smallest_and_largest_settings_work() {
    for flags in [
        [
            "--azure-bucket-aks-shared=1:1/m",
            "--azure-budget-share=0.01",
            "--azure-budget-start-tokens=0",
        ],
        [
            "--azure-bucket-aks-shared=100000:100000/s",
            "--azure-budget-recovery=0s",
            "--azure-budget-start-tokens=4294967295",
        ],
    ] {
        let rig = Rig::new(&flags);
        rig.answer(&route("a"), throttled(Refuser::Unknown, 1))
            .await;
        assert!(rig.call(Urgency::Background).await);
    }
}

#[test]
fn a_limit_is_a_size_and_a_refill() {
    assert_eq!(
        "20:30/m".parse(),
        Ok(BucketLimit {
            size: 20,
            per_second: 0.5
        })
    );
    for wrong in [
        "60", "0:1/s", "60:0/s", "60:NaN/s", "60:inf/s", "60:1/h", "-1:1/s",
    ] {
        assert!(wrong.parse::<BucketLimit>().is_err(), "{wrong}");
    }
}

//! What the provider costs in calls, and how long it makes a claim wait.

use std::time::Duration;

use windlass_sim::azure::{Config, Fault, FaultKind, Operation, Step, Timings};

use super::rig::{Rig, SIZE, secs};
use crate::api::Reason;
use crate::provider::InstanceState;

/// Azure's recorded pace: 90 s to boot, 34 s to delete, 3.5 s to answer a write.
pub fn recorded() -> Config {
    Config {
        timings: Timings::recorded(),
        ..Config::default()
    }
}

pub fn warm(mut config: Config) -> Config {
    config.cluster.machines_pools = vec!["windlass".into()];
    config
}

#[tokio::test(start_paused = true)]
async fn a_thousand_machines_come_rest_are_adopted_and_go_within_the_budget() {
    let mut rig = Rig::start(recorded()).await;
    let (mark, start) = (rig.mark(), rig.azure.elapsed());
    rig.claim_many(1000, 100).await;
    rig.until_ready(secs(130)).await;
    let created = rig
        .azure
        .changes()
        .into_iter()
        .filter(|change| change.step == Step::Created);
    let accepted = created.map(|change| change.at).max().unwrap() - start;
    assert!(accepted <= secs(30), "{accepted:?}");
    assert!(rig.calls_since(mark).len() <= 150, "{}", rig.recent_calls());

    rig.run(secs(60)).await;
    let mark = rig.mark();
    rig.run(secs(600)).await;
    assert!(rig.calls_since(mark).len() <= 150, "{}", rig.recent_calls());

    rig.run(secs(10)).await;
    let mark = rig.mark();
    rig.restart(secs(1)).await;
    rig.until("adopted", secs(60), |rig| {
        rig.claims
            .values()
            .all(|c| matches!(c.status.state, InstanceState::Present(_)))
    })
    .await;
    rig.run(secs(45)).await;
    assert!(
        rig.calls_since(mark).len() <= 21 + 10,
        "{}",
        rig.recent_calls()
    );
    rig.audit();

    let mark = rig.mark();
    // As slowly as a busy API server lets claims go.
    rig.delete_all(8).await;
    rig.until_empty(secs(120)).await;
    assert!(rig.calls_since(mark).len() <= 100, "{}", rig.recent_calls());
    assert_eq!(rig.throttled(), 0);
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_late_failure_is_noticed_in_time_whenever_it_comes() {
    for (machines, limit) in [(1, 15), (100, 15), (1000, 60)] {
        let mut rig = Rig::start(warm(recorded())).await;
        for (index, delay) in [5, 17, 29, 41, 53, 65, 77, 89]
            .into_iter()
            .enumerate()
            .take(machines)
        {
            let fault = Fault::new(FaultKind::CreateFailed)
                .count(1)
                .delay(secs(delay));
            rig.azure.add_fault(Fault {
                skip: if index == 0 { 0 } else { machines as u32 / 10 },
                ..fault
            });
        }
        rig.claim_many(machines, 100).await;
        rig.until_ready(secs(300)).await;
        let failures: Vec<_> = rig
            .azure
            .changes()
            .into_iter()
            .filter(|c| matches!(c.step, Step::Failed(_)))
            .collect();
        assert_eq!(failures.len(), machines.min(8));
        for failure in failures {
            let (reason, noticed) = rig.failed[&failure.name];
            assert_eq!(reason, Reason::CreateInstanceFailed);
            assert!(
                noticed - failure.at <= secs(limit),
                "{machines}: {:?}",
                noticed - failure.at
            );
        }
        rig.audit();
    }
}

#[tokio::test(start_paused = true)]
async fn a_lone_claim_waits_for_no_batch_and_no_timer() {
    let mut rig = Rig::start(warm(Config::default())).await;
    for _ in 0..3 {
        let (mark, start) = (rig.mark(), rig.azure.elapsed());
        let name = rig.claim(SIZE);
        assert!(rig.until_ready(secs(10)).await <= secs(3));
        let put = rig
            .calls_since(mark)
            .into_iter()
            .find(|call| call.operation == Operation::PutMachine);
        assert!(put.unwrap().at - start <= Duration::from_millis(50));
        rig.delete(&name);
        assert!(rig.until_empty(secs(10)).await <= secs(3));
        rig.run(secs(5)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_claims_fills_its_batches_at_any_pace() {
    for (per_second, announced, most) in [
        (20, false, 8),
        (50, false, 8),
        (200, false, 8),
        (50, true, 4),
    ] {
        let mut rig = Rig::start(warm(Config::default())).await;
        if announced {
            rig.provider.expect(200);
        }
        rig.claim_many(200, per_second).await;
        assert!(
            rig.until_ready(secs(30)).await <= secs(10),
            "{}",
            rig.recent_calls()
        );
        assert!(
            rig.count(0, Operation::PutMachine) <= most,
            "{}",
            rig.recent_calls()
        );
        rig.delete_all(per_second).await;
        assert!(
            rig.until_empty(secs(30)).await <= secs(12),
            "{}",
            rig.recent_calls()
        );
        assert!(
            rig.count(0, Operation::DeleteMachines) <= 10,
            "{}",
            rig.recent_calls()
        );
        assert_eq!(rig.throttled(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn single_mode_sends_one_machine_a_call_and_still_batches_deletes() {
    let mut rig =
        Rig::start_with(warm(Config::default()), &["--provision-mode=aksmachineapi"]).await;
    rig.claim_many(200, 200).await;
    // The bucket alone needs 140 s. Lists must end although the pool grows under them.
    rig.until_ready(secs(230)).await;
    assert_eq!(rig.count(0, Operation::PutMachine), 200);
    rig.delete_all(1000).await;
    rig.until_empty(secs(30)).await;
    assert!(rig.count(0, Operation::DeleteMachines) <= 4);
    assert_eq!(rig.throttled(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_batch_gathers_while_throttled_and_leaves_out_what_was_deleted() {
    let mut rig = Rig::start(warm(Config::default())).await;
    rig.azure
        .add_fault(Fault::new(FaultKind::Throttle).count(1).delay(secs(30)));
    rig.claim(SIZE);
    rig.run(secs(5)).await;
    let withdrawn = rig.claim(SIZE);
    rig.claim_many(20, 1).await;
    assert!(matches!(
        rig.claims[&withdrawn].status.state,
        InstanceState::Queued {
            why: Reason::Throttled
        }
    ));
    assert_eq!(rig.claims[&withdrawn].status.times.sent, None);
    rig.delete(&withdrawn);
    assert!(!rig.claims.contains_key(&withdrawn));
    rig.until_ready(secs(30)).await;
    let puts = rig
        .azure
        .requests()
        .into_iter()
        .filter(|call| call.operation == Operation::PutMachine);
    assert_eq!(
        puts.map(|put| (put.status == 429, put.machines.len().max(1)))
            .collect::<Vec<_>>(),
        [(true, 1), (false, 21)]
    );
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_neighbour_on_half_the_bucket_costs_few_429s() {
    let mut config = warm(recorded());
    config.throttles.neighbour = 0.5;
    let mut rig = Rig::start(config).await;
    rig.claim_many(1000, 100).await;
    rig.until_ready(secs(300)).await;
    assert!(rig.throttled() * 20 < rig.mark(), "{}", rig.recent_calls());
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_batch_charged_per_machine_still_arrives_near_the_floor() {
    let mut config = warm(recorded());
    config.switches.batch_charged_per_machine = true;
    let mut rig = Rig::start(config).await;
    rig.claim_many(300, 100).await;
    // The bucket alone needs 240 s, and the boots 90 s.
    rig.until_ready(secs(720)).await;
    assert!(rig.throttled() <= 10, "{}", rig.recent_calls());
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn after_two_minutes_of_429s_creates_go_ahead_of_a_large_pools_list() {
    let mut rig = Rig::start(warm(Config::default())).await;
    rig.claim_many(1000, 200).await;
    rig.until_ready(secs(120)).await;
    rig.run(secs(60)).await;
    rig.azure.add_fault(
        Fault::new(FaultKind::Throttle)
            .delay(secs(30))
            .lasting(secs(120)),
    );
    let mark = rig.mark();
    rig.run(secs(10)).await;
    rig.claim_many(50, 100).await;
    rig.until_ready(secs(240)).await;
    assert_eq!((rig.claims.len(), rig.failed.len()), (1050, 0));
    let calls = rig.calls_since(mark);
    let served = calls
        .iter()
        .filter(|call| call.status != 429 && call.path.contains("/machines"));
    // Background work that has waited this long is owed one turn.
    assert!(
        served.take(2).any(|call| call.machines.len() == 50),
        "{}",
        rig.recent_calls()
    );
    rig.audit();
}

#[tokio::test(start_paused = true)]
async fn a_long_backlog_finds_a_wider_allowance_and_pays_one_429_if_there_is_none() {
    for (is_throttled, seconds, throttled) in [(false, 400, 0), (true, 1300, 1)] {
        let mut config = warm(Config::default());
        config.throttles.enabled = is_throttled;
        let mut rig = Rig::start_with(config, &["--provision-mode=aksmachineapi"]).await;
        rig.claim_many(700, 200).await;
        // The published bucket alone needs 640 s.
        rig.until_ready(secs(seconds)).await;
        assert_eq!(rig.throttled(), throttled);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hundred_machines_come_and_go_in_few_calls() {
    let mut rig = Rig::start(warm(recorded())).await;
    let mark = rig.mark();
    rig.provider.expect(100);
    rig.claim_many(100, 50).await;
    rig.until_ready(secs(100)).await;
    let up = rig.calls_since(mark).len();
    rig.run(secs(65)).await;
    let mark = rig.mark();
    rig.delete_all(15).await;
    rig.until_empty(secs(60)).await;
    let down = rig.calls_since(mark).len();
    assert!(up + down <= 31, "{up} + {down}: {}", rig.recent_calls());
    rig.audit();
}

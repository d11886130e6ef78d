use std::collections::BTreeMap;
use std::sync::Arc;

use itertools::Itertools;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::ConfigMap;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;

use super::format::{Ring, SEGMENT_BYTES, Segment, pack};
use super::recorder::Recorder;
use super::wait::OpenWaits;
use super::*;
use crate::api::Reason;
use crate::api::record::{Cause, Record};
use crate::controllers::disruption::decide::MoveReport;
use crate::model::Pod;

fn at(seconds: i64) -> Timestamp {
    Timestamp::UNIX_EPOCH + SignedDuration::from_secs(seconds)
}

/// The ConfigMaps after one write for each entry, which packs worst.
fn written(ring: Ring, entries: impl IntoIterator<Item = Entry>) -> Vec<ConfigMap> {
    let (mut head, mut maps) = (Segment::default(), BTreeMap::new());
    for entry in entries {
        let before = head.clone();
        head.append(&pack([entry.line()]).unwrap());
        if head.sequence != before.sequence {
            maps.insert(ring.name(before.sequence), before);
        }
        assert!(head.packed.len() <= SEGMENT_BYTES);
    }
    maps.insert(ring.name(head.sequence), head);
    maps.iter().map(|(name, it)| it.config_map(name)).collect()
}

/// What a roll records of one node with ten workloads, with random names, IDs and times.
fn rolled(number: i64, random: &mut StdRng) -> [Entry; 3] {
    let mut hex = |digits: usize| format!("{:032x}", random.random::<u128>())[..digits].to_owned();
    let claim = format!("general-{}", hex(5));
    let node = format!("aks-windlass-{claim}-{}-vm", hex(8));
    let workloads: BTreeMap<_, _> = (0..10)
        .map(|_| (format!("team-{}/app-{}", hex(2), hex(6)), 1))
        .collect();
    let pods = workloads.keys().map(|it| {
        (
            format!("{it}-{}-{}", hex(10), hex(5)),
            format!("general-{}", hex(5)),
        )
    });
    let moved = json!({"claim": claim, "node": node, "pool": "general", "size": "Standard_D8s_v5", "hourly": 0.411});
    let report: MoveReport = serde_json::from_value(json!({
        "method": "Drift", "why": "ImageDrift: the class has a newer image", "decided": at(number),
        "leaving": [moved], "arriving": [moved], "pods": pods.collect_vec(),
    }))
    .unwrap();
    let (uid, trace_id, removal_trace_id) = (hex(32), Some(hex(32)), Some(hex(32)));
    let machine = format!(
        "/subscriptions/{}/resourceGroups/production/providers/Microsoft.ContainerService/managedClusters/main/agentPools/windlass/machines/{claim}",
        hex(32)
    );
    let mut time =
        || Some(at(number) + SignedDuration::from_nanos(random.random_range(0..1 << 36)));
    let mut life = NodeLife {
        uid,
        claim,
        node: Some(node),
        machine: Some(machine),
        trace_id,
        removal_trace_id,
        deleted: Some(at(number)),
        hosted: workloads.clone(),
        record: Record {
            requested: time(),
            planning: time(),
            prepared: time(),
            sent: time(),
            accepted: time(),
            registered: time(),
            initialized: time(),
            drained: time(),
            removal: Some(Cause::new(Reason::Drifted, report.summary())),
            ..Record::default()
        },
        ..NodeLife::default()
    };
    life.bought_for.workloads = workloads;
    let gone = NodeLife {
        gone: time(),
        hosted: BTreeMap::new(),
        ..life.clone()
    };
    [
        Entry::Move(report),
        Entry::Node(life.into()),
        Entry::Node(gone.into()),
    ]
}

#[test]
fn a_roll_of_1000_nodes_fits_and_then_the_oldest_are_overwritten() {
    let mut random = StdRng::seed_from_u64(1);
    let entries = (0..1600)
        .flat_map(|number| rolled(number, &mut random))
        .collect_vec();
    let journal = Journal::read(written(Ring::Nodes, entries[..3000].to_vec()), Vec::new());
    let counts = (journal.lives.len(), journal.moves.len(), journal.damaged);
    assert_eq!((counts, journal.nodes_since), ((1000, 1000, 0), None));
    assert!(
        journal
            .lives
            .iter()
            .all(|it| it.gone.is_some() && it.hosted.len() == 10)
    );

    let maps = written(Ring::Nodes, entries);
    assert_eq!(maps.len(), 12);
    let journal = Journal::read(maps, Vec::new());
    assert_eq!(journal.lives.last().unwrap().deleted, Some(at(1599)));
    assert!(journal.nodes_since > Some(at(0)) && journal.lives.len() >= 1000);
}

#[test]
fn damage_costs_only_what_is_damaged_and_is_counted() {
    let [_, first, _] = rolled(0, &mut StdRng::seed_from_u64(1));
    let [_, second, _] = rolled(1, &mut StdRng::seed_from_u64(2));
    let lines = [
        first.line(),
        "{\"newer\": 1}\n".into(),
        second.line(),
        second.line(),
    ];
    let mut segment = Segment::default();
    segment.append(&pack(lines).unwrap());
    segment.append(b"not gzip at all");
    let mut later_format = segment.config_map("b");
    later_format.data = Some([("format".into(), "2".into())].into());
    let journal = Journal::read(vec![segment.config_map("a"), later_format], Vec::new());
    assert_eq!((journal.lives.len(), journal.damaged), (2, 3));
}

#[tokio::test]
async fn a_backlog_that_cannot_be_written_keeps_the_newest_and_stays_bounded() {
    let recorder = Recorder::default();
    for number in 0..200 {
        recorder.record(&Entry::Wait(PodWait {
            pod: format!("{number}{}", "x".repeat(100_000)),
            ..PodWait::default()
        }));
    }
    let mut kept = Vec::new();
    loop {
        let (lines, has_more) = recorder.take(Ring::Waits).await;
        kept.extend(lines);
        if !has_more {
            break;
        }
    }
    assert!((50..100).contains(&kept.len()) && kept.last().unwrap().contains("199x"));
}

fn pod(name: &str, spread: bool) -> Pod {
    let unschedulable = json!({"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "lastTransitionTime": at(0)});
    let owner = json!({"apiVersion": "apps/v1", "kind": "ReplicaSet", "name": "x", "uid": "x"});
    let spreads = spread.then(
        || json!([{"maxSkew": 1, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}]),
    );
    let pod = json!({
        "metadata": {"name": name, "namespace": "shop", "labels": {"pod-template-hash": "5d8"}, "ownerReferences": [owner]},
        "spec": {"containers": [], "topologySpreadConstraints": spreads},
        "status": {"conditions": [unschedulable]},
    });
    Pod::from_api(&serde_json::from_value(pod).unwrap())
}

/// A reason for trouble, and otherwise a claim.
fn outlook(word: &str) -> Outlook {
    let cause = word
        .parse()
        .ok()
        .map(|reason| Arc::new(Cause::new(reason, "")));
    Outlook {
        claim: cause.is_none().then(|| word.into()),
        cause,
        node: None,
    }
}

fn word(outlook: &Outlook) -> String {
    let reason = outlook.reason().map(|it| it.to_string());
    reason.or(outlook.claim.clone()).unwrap_or("-".into())
}

/// One event every ten seconds: a plan, `CLAIM!REASON` for a failed launch, or a restart.
fn wait_after(events: &str) -> PodWait {
    let (pod, mut waits, mut now) = (pod("web-5d8-a", false), OpenWaits::default(), 0);
    for event in events.split(' ') {
        now += 10;
        if let Some((claim, reason)) = event.split_once('!') {
            waits.launch_failed(claim, &Cause::new(reason.parse().unwrap(), ""));
        } else if let Some(first) = event.strip_prefix("restart:") {
            let stored = std::mem::take(&mut waits).all().next().unwrap().clone();
            waits.planned(vec![(&pod, outlook(first))], at(now));
            waits.resume(stored);
        } else {
            waits.planned(vec![(&pod, outlook(event))], at(now));
        }
    }
    waits.end("shop/web-5d8-a", None, at(now + 10)).unwrap()
}

#[test]
fn a_waits_steps_add_up_to_the_whole_and_name_what_took_the_time() {
    for (events, steps, main) in [
        ("a a a", "-:10 a:30", None),
        (
            "LimitsExceeded LimitsExceeded a",
            "-:10 LimitsExceeded:20 a:10",
            Some(Reason::LimitsExceeded),
        ),
        (
            "a a!AllocationFailure a AllocationFailure b b!AllocationFailure LimitsExceeded c",
            "-:10 AllocationFailure:60 LimitsExceeded:10 c:10",
            Some(Reason::AllocationFailure),
        ),
        (
            "Throttled restart:AwaitingAzure Throttled",
            "-:10 Throttled:30",
            Some(Reason::Throttled),
        ),
        ("a b!AllocationFailure", "-:10 a:20", None),
        (
            "Throttled restart:Throttled a restart:a",
            "-:10 Throttled:20 a:20",
            Some(Reason::Throttled),
        ),
    ] {
        let wait = wait_after(events);
        let parts = wait.intervals(at(9999)).into_iter();
        let found = parts.map(|(step, end)| {
            format!(
                "{}:{}",
                word(&step.outlook),
                end.duration_since(step.at).as_secs()
            )
        });
        assert_eq!(found.collect_vec().join(" "), steps, "{events}");
        assert_eq!(
            wait.main_cause(at(9999)).map(|it| it.reason),
            main,
            "{events}"
        );
        assert_eq!(
            (wait.is_long(at(9999)), &*wait.workload),
            (main.is_some(), "shop/web")
        );
    }
}

#[test]
fn a_wait_with_endless_changes_keeps_its_start_its_end_and_its_count_of_failures() {
    let events = (0..100)
        .map(|n| format!("c{n} c{n}!AllocationFailure Throttled"))
        .join(" ");
    let wait = wait_after(&events);
    assert_eq!((wait.steps.len(), wait.steps[0].at), (16, at(10)));
    assert_eq!(
        wait.steps.iter().map(|it| it.failed_launches).sum::<u32>(),
        100
    );
    assert_eq!(word(&wait.steps[15].outlook), "Throttled");
}

#[test]
fn planning_the_same_again_is_no_news() {
    let (pod, mut waits) = (pod("web-5d8-a", false), OpenWaits::default());
    let news = ["Throttled", "Throttled", "a", "a"]
        .map(|it| waits.planned(vec![(&pod, outlook(it))], at(1)));
    assert_eq!(news, [true, false, true, false]);
}

#[test]
fn a_spread_pod_that_has_a_node_waits_for_what_its_workload_waits_for() {
    for (spread, planned, expected) in [
        (
            true,
            "up booting AllocationFailure",
            "AllocationFailure booting AllocationFailure",
        ),
        (true, "up booting", "booting booting"),
        (true, "up up", "up up"),
        (false, "up AllocationFailure", "up AllocationFailure"),
    ] {
        let (pod, other) = (pod("web-5d8-a", spread), pod("db-5d8-a", true));
        let mut outlooks = vec![(&other, outlook("Throttled"))];
        outlooks.extend(planned.split(' ').map(|it| (&pod, outlook(it))));
        follow_workloads(&mut outlooks, |claim| claim == "up");
        assert_eq!(
            outlooks[1..].iter().map(|(_, it)| word(it)).join(" "),
            expected
        );
    }
}

use itertools::Itertools;
use serde_json::{from_value, json};

use super::*;

/// A night with a failed launch, a wait, a fallback, and three removals.
fn night() -> ClusterView {
    let at = |hour: u8| format!("2026-12-01T{hour:02}:00:00Z");
    let cause =
        |reason: &str| json!({"reason": reason, "message": "some words\nof Azure's ".repeat(40)});
    let wanted = json!({"size": "Standard_D2s_v5", "zone": 1, "capacityType": "on-demand"});
    let mut view = ClusterView::default();
    view.journal.lives = from_value(json!([
        {"claim": "a-1", "pool": "a", "created": at(1), "deleted": at(1), "boughtFor": {"workloads": {"shop/web": 1}},
         "record": {"failure": cause("AllocationFailure")}},
        {"claim": "a-2", "node": "n2", "pool": "a", "created": at(2), "deleted": at(5),
         "boughtFor": {"workloads": {"shop/web": 1}, "fallback": {"wanted": wanted, "wantedPrice": 0.1, "cause": cause("AllocationFailure")}},
         "record": {"price": 0.6, "removal": cause("Empty")}},
        {"claim": "b-1", "node": "n3", "pool": "b", "deleted": at(6), "hosted": {"ops/backup-29430720": 1},
         "record": {"removal": cause("SpotEviction")}},
        {"claim": "b-2", "node": "n4", "pool": "b", "deleted": at(7), "hosted": {"shop/web-admin": 2}},
    ]))
    .unwrap();
    view.journal.waits = from_value(json!([
        {"pod": "shop/web-1", "workload": "shop/web", "since": at(1), "ended": at(3), "node": "n2",
         "steps": [{"at": at(1), "cause": cause("AllocationFailure")}, {"at": at(2), "claim": "a-2"}]},
    ]))
    .unwrap();
    view
}

fn report(flags: &str) -> HistoryReport {
    use clap::{Args as _, FromArgMatches};
    let command = Filter::augment_args(clap::Command::new("history")).args_override_self(true);
    let words = format!("history --since 2026-12-01T00:00:00Z {flags}");
    let matches = command.get_matches_from(words.split_whitespace());
    Filter::from_arg_matches(&matches)
        .unwrap()
        .report(&night(), 40)
}

#[test]
fn history_is_narrowed_by_time_pool_reason_and_workload() {
    let of_web = "LaunchFailed Bought PodWaited Removed";
    for (flags, expected) in [
        ("", "LaunchFailed Bought PodWaited Removed Removed Removed"),
        ("--since 2026-12-01T06:00:00Z", "Removed Removed"),
        ("--pool a", of_web),
        (
            "--reason allocationfailure",
            "LaunchFailed Bought PodWaited",
        ),
        ("--reason removed --pool a", "Removed"),
        ("--workload web", of_web),
        ("--workload shop/web", of_web),
        ("--workload deployment.apps/web", of_web),
        ("--workload ops/web", ""),
        ("--workload backup --pool b", "Removed"),
    ] {
        let found = report(flags).entries.into_iter().map(|it| it.what);
        assert_eq!(found.format(" ").to_string(), expected, "{flags}");
    }
}

#[test]
fn history_says_who_removed_a_node_and_fits_100_columns() {
    let report = report("");
    let removers = report.entries.iter().filter_map(|it| it.removed_by);
    assert_eq!(
        json!(removers.collect_vec()),
        json!(["windlass", "azure", "user"])
    );
    assert!(report.entries[1].message.contains("at 6.0 times the price"));
    let text = report.to_string();
    assert!(text.lines().all(|line| line.len() <= 100), "{text}");
}

#[test]
fn since_takes_a_duration_or_a_time_and_nothing_else() {
    for (text, is_valid) in [
        ("12h", true),
        ("7d", true),
        ("500000y", true),
        ("yesterday", false),
        ("-1h", false),
        ("", false),
    ] {
        assert_eq!(since(text).is_ok(), is_valid, "{text}");
    }
}

#[test]
fn a_wait_without_a_failure_is_put_down_to_its_longest_part() {
    let at = |minute: u8| format!("2026-12-01T00:{minute:02}:00Z");
    for (planned, outlook, reason) in [
        (9, json!({"claim": "a-2"}), "NotPlanned"),
        (1, json!({"claim": "a-2"}), "SlowLaunch"),
        (1, json!({"claim": "a-1"}), "NodeNotFound"),
        (1, json!({"node": "n2"}), "PodNotBinding"),
    ] {
        let (mut view, mut step) = (night(), outlook);
        step["at"] = at(planned).into();
        let wait = json!([{"since": at(0), "ended": at(10), "steps": [step]}]);
        view.journal.waits = from_value(wait).unwrap();
        assert_eq!(happenings(&view)[0].reason, reason);
    }
}

#[test]
fn replicas_that_waited_together_share_a_row_of_the_text() {
    let mut report = report("--reason podwaited");
    report
        .entries
        .extend([0, 1].map(|_| happenings(&night()).remove(2)));
    let text = report.to_string();
    assert!(text.contains("shop/web-1 and 2 other replicas"), "{text}");
    assert_eq!(text.matches("shop/web-1").count(), 1, "{text}");
}

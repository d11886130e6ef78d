//! Metrics of voluntary moves, what they save, and why nodes stay.

mod labels;

use std::collections::BTreeMap;
use std::time::Duration;

pub use self::labels::{DisruptionGauges, MoveLabels, MoveOutcome, NodeLabels};
use super::karpenter;
use super::metric::{self, Counter, Gauge, Histogram, Label, POOL, metrics};
use crate::api::MoveReason;

const REASON: Label = Label::of::<MoveReason>("reason");
const DRIFT: Label = Label::known_later("reason", "As in the claim's `Drifted` condition");

metrics! {
    "Disruption";
    /// Voluntary moves, by what became of them. One move removes one or more nodes.
    MOVES: Counter = "windlass_disruption_moves_total" [POOL, REASON, Label::of::<MoveOutcome>("outcome")];
    /// The sum of the hourly prices that finished consolidations took off the bill, in millionths of a US dollar.
    /// The removal of an empty node is no saving, and nor is a roll.
    SAVED: Counter = "windlass_disruption_hourly_savings_microdollars_total" [POOL, REASON]
        .only(|labels| matches!(labels, [_, "Underutilized"]));
    /// Nodes that stay, by what holds them.
    HELD: Gauge = "windlass_nodes_held" [POOL, Label::known_later("hold", "As `windlass explain` gives it")].leader_only();
    /// Nodes that have drifted and are not going yet.
    DRIFTED: Gauge = "windlass_nodes_drifted" [POOL, DRIFT].leader_only();
    /// When the first of a pool's drifted nodes drifted; 0 if none has.
    DRIFTED_SINCE: Gauge = "windlass_oldest_drift_timestamp_seconds" [POOL].leader_only();
    /// When the first of a pool's nodes that are past `expireAfter` and not going yet expired; 0 if none is.
    EXPIRED_SINCE: Gauge = "windlass_oldest_expiry_timestamp_seconds" [POOL].leader_only();
    /// How many more nodes a pool's budgets allow to go.
    ALLOWED: Gauge = "windlass_disruptions_allowed" [POOL, REASON].leader_only();
    /// 1 while PROVISION_MODE allows no launch, so that drift, expiry and repair are suspended too.
    SUSPENDED: Gauge = "windlass_launches_suspended" [].leader_only();
    /// How long a pass that searched for a consolidation took.
    SEARCH: Histogram = "windlass_consolidation_search_duration_seconds" []
        .buckets(&[0.005, 0.025, 0.1, 0.25, 0.5, 1.0, 2.5, 10.0, 30.0]);
}

pub fn moved(subject: &MoveLabels, outcome: MoveOutcome) {
    metric::pool_seen(subject.pool);
    MOVES.inc(&[subject.pool, subject.reason.into(), outcome.into()]);
    if outcome == MoveOutcome::Done && subject.reason == MoveReason::Underutilized {
        SAVED.add(
            &[subject.pool, subject.reason.into()],
            (subject.saving * 1e6).round() as u64,
        );
    }
    karpenter::disruption::moved(subject, outcome);
}

pub fn searched(took: Duration) {
    SEARCH.observe(&[], took.as_secs_f64(), None);
    karpenter::disruption::searched(took);
}

/// Replaces the gauges.
pub fn publish(gauges: &DisruptionGauges) {
    metric::atomically(|| {
        GROUP.reset_gauges();
        SUSPENDED.set(&[], f64::from(gauges.suspended));
        let (mut oldest, mut first_expired) = (BTreeMap::new(), BTreeMap::new());
        for (pool, reason, limit, used) in gauges.budgets {
            ALLOWED.set(&[pool, reason.into()], limit.saturating_sub(*used) as f64);
            // The series with no reason are always there, so that "none" differs from "no data".
            HELD.set(&[pool, ""], 0.0);
            DRIFTED.set(&[pool, ""], 0.0);
            DRIFTED_SINCE.set(&[pool], 0.0);
            EXPIRED_SINCE.set(&[pool], 0.0);
        }
        for node in &gauges.nodes {
            node.hold
                .into_iter()
                .for_each(|hold| HELD.add(&[node.pool, hold], 1.0));
            if let Some((reason, since)) = node.drift {
                DRIFTED.add(&[node.pool, reason], 1.0);
                let first = oldest.entry(node.pool).or_insert(since);
                *first = since.min(*first);
            }
            if let Some(since) = node.expired {
                let first = first_expired.entry(node.pool).or_insert(since);
                *first = since.min(*first);
            }
        }
        for (pool, since) in first_expired {
            EXPIRED_SINCE.set_time(&[pool], since);
        }
        oldest
            .into_iter()
            .for_each(|(pool, since)| DRIFTED_SINCE.set_time(&[pool], since));
        karpenter::disruption::publish(gauges);
    });
}

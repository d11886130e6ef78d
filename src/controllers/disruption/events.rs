//! Publishes the events, logs and metrics of one disruption pass, each once.

use std::collections::HashSet;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;

use super::controller::DisruptionController;
use super::decide::hold::{Hold, HoldReason};
use super::decide::{DisruptionEvent, DisruptionPass, Method, MoveReport, budget, expiry};
use crate::api::conditions::DRIFTED;
use crate::api::period::after;
use crate::api::{MoveReason, annotations};
use crate::cluster::events::{Severity, Subject};
use crate::model::DoNotDisrupt;
use crate::telemetry::disruption;
use crate::telemetry::disruption::{DisruptionGauges, MoveOutcome};

/// How long a hold must last before it is written on its claim.
const HOLD_SETTLES: Duration = Duration::from_secs(2);
/// How long an event is not repeated.
const REPEAT_AFTER: Duration = Duration::from_secs(900);

/// The labels of a move's metrics.
fn move_labels(report: &MoveReport) -> disruption::MoveLabels<'_> {
    disruption::MoveLabels {
        reason: report.method.reason(),
        kind: if report.method.reason().is_consolidation() {
            report.method.into()
        } else {
            ""
        },
        pool: report.pool(),
        replaces: !report.arriving.is_empty(),
        saving: match report.method {
            Method::Relocation => 0.0,
            _ => report.hourly_before() - report.hourly_after(),
        },
    }
}

impl DisruptionController {
    pub(super) fn report(&self, pass: &mut DisruptionPass, took: Duration) {
        pass.events
            .iter()
            .for_each(|move_event| self.announce(move_event));
        for (pod, message) in std::mem::take(&mut pass.stranded) {
            let (subject, event) = (Subject::pod(&pod), MoveReason::Stranded.into());
            (self.ctx.events).publish(subject, Severity::Warning, event, message, REPEAT_AFTER);
        }
        for (name, hold) in std::mem::take(&mut pass.holds) {
            let before = self.holds.lock().insert(name.clone(), hold.clone());
            if before.as_ref() != Some(&hold) {
                self.announce_hold(&name, hold.as_ref(), before.flatten().as_ref());
            }
        }
        let (claims, suspension) = (
            self.ctx.cluster.claims.all(),
            self.ctx.provider.suspension(),
        );
        // A claim may have gone while the pass was deciding.
        let names: HashSet<_> = claims
            .iter()
            .flat_map(|claim| &claim.metadata.name)
            .collect();
        let mut holds = self.holds.lock();
        holds.retain(|name, _| names.contains(name));
        let now = Timestamp::now();
        let staying = claims.iter().filter(|claim| !claim.is_deleting());
        let nodes = staying.filter_map(|claim| {
            let hold = holds
                .get(claim.metadata.name.as_ref()?)
                .and_then(Option::as_ref);
            let drift = claim.conditions().get(DRIFTED);
            Some(disruption::NodeLabels {
                pool: claim.pool()?,
                hold: hold.map(|hold| hold.reason.into()),
                drift: drift.map(|it| (&*it.reason, it.last_transition_time)),
                expired: expiry::expires_at(claim).filter(|end| *end <= now),
            })
        });
        disruption::publish(&DisruptionGauges {
            suspended: suspension.is_some(),
            nodes: nodes.collect(),
            budgets: &pass.budgets,
            eligible: &pass.eligible,
        });
        if pass.searched {
            disruption::searched(took);
        }
    }

    fn announce(&self, move_event: &DisruptionEvent) {
        if let DisruptionEvent::Begun(report) = move_event
            && report.method.reason() == MoveReason::Underutilized
        {
            for node in &report.leaving {
                self.publish_on_claim(
                    &node.claim,
                    Severity::Normal,
                    "ConsolidationApproved",
                    &report.summary(),
                );
            }
        }
        let (report, outcome, event, message) = match move_event {
            DisruptionEvent::Proposed(report) => {
                (report, None, "ConsolidationCandidate", report.summary())
            }
            DisruptionEvent::Rejected(report, hold) => (
                report,
                Some(MoveOutcome::Rejected),
                "ConsolidationRejected",
                hold.message.clone(),
            ),
            DisruptionEvent::Begun(report) if !report.arriving.is_empty() => (
                report,
                Some(MoveOutcome::Begun),
                "DisruptionLaunching",
                report.summary(),
            ),
            DisruptionEvent::Begun(report) => {
                return disruption::moved(&move_labels(report), MoveOutcome::Begun);
            }
            DisruptionEvent::Done(report) if report.method == Method::Relocation => (
                report,
                Some(MoveOutcome::Done),
                "PodRelocated",
                report.summary(),
            ),
            DisruptionEvent::Done(report) => (
                report,
                Some(MoveOutcome::Done),
                "DisruptionTerminating",
                format!("{}: {}", report.method.reason(), report.summary()),
            ),
            DisruptionEvent::Undone(report, why) => (
                report,
                Some(MoveOutcome::Undone),
                "DisruptionUndone",
                why.clone(),
            ),
            DisruptionEvent::Paused(report, why) => (
                report,
                Some(MoveOutcome::Paused),
                "DisruptionUndone",
                why.clone(),
            ),
            DisruptionEvent::NotDelivered(report, why) => (
                report,
                Some(MoveOutcome::NotDelivered),
                "MoveDidNotDeliver",
                why.clone(),
            ),
            DisruptionEvent::DriftStopped(pool, why) => {
                tracing::warn!(pool, why, "drift stopped");
                return self.publish_on_pool(
                    pool,
                    Severity::Warning,
                    HoldReason::ReplacementsDrift.into(),
                    why,
                );
            }
        };
        outcome
            .into_iter()
            .for_each(|outcome| disruption::moved(&move_labels(report), outcome));
        let severity = if matches!(
            outcome,
            Some(MoveOutcome::Undone | MoveOutcome::NotDelivered)
        ) {
            Severity::Warning
        } else {
            Severity::Normal
        };
        if outcome == Some(MoveOutcome::NotDelivered) {
            report
                .leaving
                .iter()
                .map(|node| &node.pool)
                .unique()
                .for_each(|pool| self.publish_on_pool(pool, severity, event, &message));
        }
        report
            .leaving
            .iter()
            .for_each(|node| self.publish_on_claim(&node.claim, severity, event, &message));
        // The claim's own deletion is logged, with its cause; an empty node's has nothing to add.
        if let Some(outcome) = outcome
            .filter(|outcome| *outcome != MoveOutcome::Done || report.method != Method::Empty)
        {
            let (name, reason): (&str, MoveReason) = (outcome.into(), report.method.reason());
            let nodes = report.leaving.iter().map(|node| &node.node).join(",");
            let pods = (outcome == MoveOutcome::Done).then(|| {
                report
                    .pods
                    .iter()
                    .map(|(pod, to)| format!("{pod}={to}"))
                    .join(",")
            });
            tracing::info!(outcome = name, %reason, nodes, pods, detail = message, "disruption");
        }
    }

    fn announce_hold(&self, claim: &str, hold: Option<&Hold>, before: Option<&Hold>) {
        let may_end_merge = before.is_none_or(|before| before.reason == HoldReason::Merging);
        if may_end_merge || hold.is_none_or(|it| it.reason.is_stored() || it.reason.has_move()) {
            self.condition_queue.add_after(claim, HOLD_SETTLES);
        }
        // A new wording of the same reason is on the claim, and not worth an event.
        let Some(hold) =
            hold.filter(|hold| before.is_none_or(|before| before.reason != hold.reason))
        else {
            return;
        };
        if let Some(event) = hold.reason.event() {
            self.publish_on_claim(claim, Severity::Normal, event, &hold.message);
        } else if let Some(claim) = self
            .ctx
            .cluster
            .claims
            .get(claim)
            .filter(|_| hold.reason == HoldReason::Budget)
        {
            self.publish_on_pool(
                claim.pool().unwrap_or_default(),
                Severity::Normal,
                "DisruptionBlocked",
                &hold.message,
            );
        }
    }

    fn publish_on_claim(&self, name: &str, severity: Severity, event: &str, message: &str) {
        let Some(claim) = self.ctx.cluster.claims.get(name) else {
            return;
        };
        let node = self.ctx.cluster.node_of(&claim);
        for subject in node
            .as_deref()
            .map(Subject::node)
            .into_iter()
            .chain([Subject::of(&*claim)])
        {
            self.ctx
                .events
                .publish(subject, severity, event, message.into(), REPEAT_AFTER);
        }
    }

    fn publish_on_pool(&self, name: &str, severity: Severity, event: &str, message: &str) {
        if let Some(pool) = self.ctx.cluster.pools.get(name) {
            self.ctx.events.publish(
                Subject::of(&*pool),
                severity,
                event,
                message.into(),
                REPEAT_AFTER,
            );
        }
    }

    /// Warns once of each budget and annotation that does not do what it seems to, and says when a
    /// pod's timed protection ends. `warned` holds the events already published that still apply.
    pub(super) fn warn_of_settings(&self, warned: &mut HashSet<(String, String)>) {
        let (cluster, now) = (&self.ctx.cluster, Timestamp::now());
        let (pools, pods) = (cluster.pools.all(), cluster.pods.all());
        let budgets = pools
            .iter()
            .filter(|pool| pool.class_ref().is_ours())
            .flat_map(|pool| {
                let uid = pool.metadata.uid.clone().unwrap_or_default();
                budget::warnings(pool, now)
                    .into_iter()
                    .map(move |why| ((uid.clone(), why), Subject::of(&**pool), "SuspectBudget"))
            });
        let invalid = pods
            .iter()
            .filter(|pod| pod.do_not_disrupt == DoNotDisrupt::Invalid)
            .map(|pod| {
                let why = format!(
                    "{} is neither \"true\" nor a duration, and protects nothing",
                    annotations::DO_NOT_DISRUPT
                );
                (
                    (pod.uid.clone(), why),
                    Subject::pod(pod),
                    "InvalidDoNotDisruptAnnotation",
                )
            });
        let before = std::mem::take(warned);
        for (key, subject, event) in budgets.chain(invalid) {
            if !before.contains(&key) {
                self.ctx.events.warning(subject, event, &key.1);
            }
            warned.insert(key);
        }
        for pod in pods.iter().filter(|pod| pod.is_active()) {
            let (DoNotDisrupt::For(span), Some(started)) = (pod.do_not_disrupt, pod.started) else {
                continue;
            };
            let end = after(started, span);
            let (event, message) = match pod.is_protected(now) {
                true => (
                    "DoNotDisruptUntil",
                    format!("The pod is protected until {end:.0}"),
                ),
                false => (
                    "DoNotDisruptGracePeriodElapsed",
                    format!("The pod's protection ended at {end:.0}"),
                ),
            };
            let key = (pod.uid.clone(), message);
            if !before.contains(&key) {
                self.ctx.events.normal(Subject::pod(pod), event, &key.1);
            }
            warned.insert(key);
        }
    }
}

//! The waits of pending pods, step by step. No await, no clock, no lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::life::LONGEST_MESSAGE;
use crate::api::Reason;
use crate::api::record::Cause;
use crate::model::Pod;

/// A wait that lasts this long is kept, even if nothing went wrong.
const LONG: SignedDuration = SignedDuration::from_mins(5);
/// So is one that had lasted this long before the pod got the node that it was last planned onto.
const LONG_BEFORE_PLAN: SignedDuration = SignedDuration::from_secs(30);
/// Past this many steps, those in the middle are joined into one that has no outlook.
const MOST_STEPS: usize = 16;

/// What a pod waits for: a claim, a Node without one, or the end of some trouble. With both a cause
/// and a claim, that claim has failed.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outlook {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cause: Option<Arc<Cause>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub node: Option<String>,
}

/// A part of a wait. It lasts until the next begins.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WaitStep {
    pub at: Timestamp,
    #[serde(flatten)]
    pub outlook: Outlook,
    #[serde(default)]
    pub failed_launches: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodWait {
    /// `namespace/name`, as is the workload.
    pub pod: String,
    pub workload: String,
    /// When kube-scheduler first found no node for it.
    pub since: Timestamp,
    pub steps: Vec<WaitStep>,
    pub ended: Option<Timestamp>,
    /// The Node that it was bound to. A wait also ends when the pod is deleted.
    pub node: Option<String>,
}

impl Outlook {
    pub fn reason(&self) -> Option<Reason> {
        self.cause.as_ref().map(|cause| cause.reason)
    }
}

impl PodWait {
    /// Each step with its end, after one for the time before windlass first planned for the pod.
    pub fn intervals(&self, now: Timestamp) -> Vec<(WaitStep, Timestamp)> {
        let unplanned = WaitStep {
            at: self.since,
            outlook: Outlook::default(),
            failed_launches: 0,
        };
        let ends = (self.steps.iter().map(|step| step.at)).chain([self.ended.unwrap_or(now)]);
        let steps = [unplanned].into_iter().chain(self.steps.iter().cloned());
        steps.zip(ends).collect()
    }

    /// The trouble that took the largest part of the wait.
    pub fn main_cause(&self, now: Timestamp) -> Option<Arc<Cause>> {
        let mut lost: BTreeMap<Reason, (SignedDuration, Arc<Cause>)> = BTreeMap::new();
        for (step, end) in self.intervals(now) {
            let cause = step.outlook.cause;
            if let Some(cause) = cause.filter(|it| it.reason != Reason::AwaitingAzure) {
                let before = lost.get(&cause.reason).map(|it| it.0).unwrap_or_default();
                lost.insert(cause.reason, (before + end.duration_since(step.at), cause));
            }
        }
        let longest = lost.into_values().max_by_key(|(lost, _)| *lost);
        longest.map(|(_, cause)| cause)
    }

    pub fn is_long(&self, now: Timestamp) -> bool {
        let end = self.ended.unwrap_or(now);
        let planned = self.steps.last().map_or(end, |step| step.at);
        self.main_cause(now).is_some()
            || end.duration_since(self.since) >= LONG
            || planned.duration_since(self.since) >= LONG_BEFORE_PLAN
    }

    /// Adds a step, unless the last one says the same. Tells whether anything changed.
    fn add(&mut self, step: WaitStep) -> bool {
        if let Some(last) = self.steps.last_mut() {
            let (old, new) = (&mut last.outlook, &step.outlook);
            if new.cause.is_some() && new.reason() == old.reason() {
                let differs = old != new || step.failed_launches > 0;
                old.clone_from(new);
                last.failed_launches = last.failed_launches.saturating_add(step.failed_launches);
                return differs;
            }
            // A new leader says this until it has read Azure, and then the same as the last.
            if new.reason() == Some(Reason::AwaitingAzure) {
                return false;
            }
            // A pass that began before its claim failed may still name it.
            if old == new || (new.claim.is_some() && new.claim == old.claim) {
                return false;
            }
        }
        let earliest = self.steps.last().map_or(self.since, |last| last.at);
        let at = step.at.max(earliest);
        self.steps.push(WaitStep { at, ..step });
        if self.steps.len() > MOST_STEPS {
            let dropped = self.steps.remove(MOST_STEPS / 2 + 1);
            let joined = &mut self.steps[MOST_STEPS / 2];
            joined.outlook = Outlook::default();
            joined.failed_launches = joined
                .failed_launches
                .saturating_add(dropped.failed_launches);
        }
        true
    }
}

/// The waits that have not ended, by pod.
#[derive(Default)]
pub struct OpenWaits(BTreeMap<String, PodWait>);

impl OpenWaits {
    pub fn all(&self) -> impl Iterator<Item = &PodWait> {
        self.0.values()
    }

    /// Notes what a pass has decided for these pods, and tells whether that is news.
    pub fn planned(&mut self, outlooks: Vec<(&Pod, Outlook)>, now: Timestamp) -> bool {
        let (mut changed, mut shortened) = (false, HashMap::new());
        // The addresses are keys, so every cause must outlive the loop.
        for (pod, outlook) in &outlooks {
            let cause = outlook.cause.as_ref().map(|cause| {
                let short = shortened.entry(Arc::as_ptr(cause));
                Arc::clone(short.or_insert_with(|| Arc::new(cause.shortened(LONGEST_MESSAGE))))
            });
            let since = pod.unschedulable_since.or(pod.created).unwrap_or(now);
            let wait = self.0.entry(pod.key()).or_insert_with(|| PodWait {
                pod: pod.key(),
                workload: pod.workload_name(),
                since,
                ..PodWait::default()
            });
            changed |= wait.add(WaitStep {
                at: now,
                outlook: Outlook {
                    cause,
                    ..outlook.clone()
                },
                failed_launches: 0,
            });
        }
        changed
    }

    /// Puts the time that pods have waited for this claim down to the cause of its failure.
    pub fn launch_failed(&mut self, claim: &str, cause: &Cause) {
        let cause = Arc::new(cause.shortened(LONGEST_MESSAGE));
        let awaits = |step: &mut WaitStep| {
            step.outlook.cause.is_none() && step.outlook.claim.as_deref() == Some(claim)
        };
        for wait in self.0.values_mut() {
            if let Some(mut step) = wait.steps.pop_if(awaits) {
                (step.outlook.cause, step.failed_launches) = (Some(cause.clone()), 1);
                wait.add(step);
            }
        }
    }

    pub fn end(&mut self, pod: &str, node: Option<String>, at: Timestamp) -> Option<PodWait> {
        let wait = self.0.remove(pod)?;
        let last = wait.steps.last().map_or(wait.since, |step| step.at);
        Some(PodWait {
            ended: Some(at.max(last)),
            node,
            ..wait
        })
    }

    /// Goes on with a wait that an earlier leader stored.
    pub fn resume(&mut self, mut stored: PodWait) {
        let later = self.0.remove(&stored.pod).into_iter();
        later
            .flat_map(|wait| wait.steps)
            .for_each(|step| _ = stored.add(step));
        self.0.insert(stored.pod.clone(), stored);
    }
}

/// Corrects the outlook of pods that have a node and are still not bound. A spread or an affinity
/// holds such a pod back until the rest of its workload has nodes too, so it waits for what they
/// wait for. `is_up` tells whether a claim's node can take pods.
pub fn follow_workloads(outlooks: &mut [(&Pod, Outlook)], is_up: impl Fn(&str) -> bool) {
    let has_node = |it: &Outlook| it.cause.is_none() && it.claim.as_deref().is_none_or(&is_up);
    let is_tied = |pod: &Pod| !pod.shape.spreads.is_empty() || !pod.shape.affinity.is_empty();
    let mut obstacles: HashMap<String, Outlook> = HashMap::new();
    for (pod, outlook) in outlooks.iter() {
        if is_tied(pod) && !has_node(outlook) {
            let known = obstacles.entry(pod.workload_name());
            let known = known.or_insert_with(|| outlook.clone());
            if known.cause.is_none() && outlook.cause.is_some() {
                known.clone_from(outlook);
            }
        }
    }
    for (pod, outlook) in outlooks {
        if is_tied(pod)
            && has_node(outlook)
            && let Some(obstacle) = obstacles.get(&pod.workload_name())
        {
            outlook.clone_from(obstacle);
        }
    }
}

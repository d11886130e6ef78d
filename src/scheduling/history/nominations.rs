//! Remembers the node or claim that earlier passes nominated for each waiting pod.

use std::collections::HashMap;

use jiff::Timestamp;

use crate::scheduling::launch::Launch;
use crate::scheduling::plan::Plan;

/// Keeps one pass's packing from being undone by the next while its claims are in flight. It is
/// safe to lose, as in a restart.
#[derive(Clone, Debug, Default)]
pub struct Nominations {
    by_uid: HashMap<String, Nomination>,
    /// By the UID of a buffer's pod: the claim or Node that has room for it.
    buffers: HashMap<String, String>,
    /// By UID, for how many passes in a row a pod has been deferred.
    deferrals: HashMap<String, u32>,
    /// When a late pod last stopped waiting. That shows that kube-scheduler is working through a
    /// backlog, so the time that other pods have waited until then does not count against their
    /// nominations.
    pub backlog_seen: Timestamp,
}

#[derive(Clone, Debug)]
pub struct Nomination {
    /// The claim's name, or the Node's if it has no claim.
    pub target: String,
    /// When the pod was first nominated, or last given a new claim.
    pub since: Timestamp,
    /// Whether a pass has found the pod unbound for longer than the binding patience.
    pub late: bool,
}

impl Nominations {
    /// Records a plan's placements, and forgets every other pod.
    pub fn renew(&mut self, plan: &Plan, now: Timestamp) {
        let deferred = plan.deferred.iter();
        self.deferrals = deferred
            .map(|pod| (pod.uid.clone(), self.deferrals(&pod.uid).saturating_add(1)))
            .collect();
        let buffered = plan.buffered.iter();
        self.buffers = buffered
            .map(|it| (it.pod.uid.clone(), it.target().to_owned()))
            .collect();
        let renewed = plan.placed.iter().map(|placed| {
            let target = placed.target().to_owned();
            let earlier = self.of(&placed.pod.uid);
            let since = earlier.map_or(now, |earlier| earlier.since);
            let late = placed.late || earlier.is_some_and(|earlier| earlier.late);
            (
                placed.pod.uid.clone(),
                Nomination {
                    target,
                    since,
                    late,
                },
            )
        });
        let renewed = renewed.collect();
        let mut ended = std::mem::replace(&mut self.by_uid, renewed);
        let launched = plan.launches.iter().flat_map(|launch| &launch.pods);
        for pod in launched.chain(plan.unschedulable.iter().map(|left| &left.pod)) {
            ended.remove(&pod.uid);
        }
        if (ended.iter()).any(|(uid, earlier)| earlier.late && self.of(uid).is_none()) {
            self.backlog_seen = now;
        }
    }

    /// Nominates the claim that was made for one of the plan's launches. Call it after
    /// [`Self::renew`].
    pub fn launched(&mut self, launch: &Launch, claim: &str, now: Timestamp) {
        let buffered = launch.buffer_pods.iter();
        self.buffers
            .extend(buffered.map(|pod| (pod.uid.clone(), claim.to_owned())));
        let nomination = Nomination {
            target: claim.to_owned(),
            since: now,
            late: false,
        };
        self.by_uid.extend(
            launch
                .pods
                .iter()
                .map(|pod| (pod.uid.clone(), nomination.clone())),
        );
    }

    /// The names of the claims, and of the Nodes without one, that pods wait for. Names repeat.
    pub fn targets(&self) -> impl Iterator<Item = &str> {
        self.by_uid
            .values()
            .map(|nomination| nomination.target.as_str())
    }

    /// The claim or Node that the pod with this UID waits for.
    pub fn target_of(&self, uid: &str) -> Option<&str> {
        self.of(uid).map(|nomination| nomination.target.as_str())
    }

    pub fn buffer_target(&self, uid: &str) -> Option<&str> {
        self.buffers.get(uid).map(String::as_str)
    }

    /// The claim or Node that has room for a waiting pod or a buffer's.
    pub fn place_of(&self, uid: &str) -> Option<&str> {
        self.target_of(uid).or_else(|| self.buffer_target(uid))
    }

    pub fn deferrals(&self, uid: &str) -> u32 {
        self.deferrals.get(uid).copied().unwrap_or(0)
    }

    pub fn of(&self, uid: &str) -> Option<&Nomination> {
        self.by_uid.get(uid)
    }
}

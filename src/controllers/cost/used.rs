//! Which nodes have had a pod other than a daemon. It is kept in memory, and goes onto a claim's
//! record with the write that begins its removal.

use std::collections::HashSet;
use std::sync::OnceLock;

use jiff::Timestamp;
use kube::ResourceExt;
use parking_lot::Mutex;

use crate::api::record::Record;
use crate::api::{NodeClaim, NodePool};
use crate::cluster::{Change, Cluster};
use crate::controllers::disruption::decide::quiet_from;
use crate::model::Pod;

#[derive(Default)]
pub struct UsedNodes {
    claims: Mutex<HashSet<String>>,
    /// Since when this leader has seen every pod.
    since: OnceLock<Timestamp>,
}

impl UsedNodes {
    pub(super) fn begin(&self, cluster: &Cluster, now: Timestamp) {
        cluster
            .pods
            .all()
            .iter()
            .for_each(|pod| self.see(cluster, pod));
        self.since.get_or_init(|| now);
    }

    pub(super) fn notice(&self, cluster: &Cluster, change: &Change) {
        match change {
            Change::Pod(delta) => delta
                .latest()
                .into_iter()
                .for_each(|pod| self.see(cluster, pod)),
            Change::Claim(delta) if delta.new.is_none() => delta
                .both()
                .for_each(|claim| _ = self.claims.lock().remove(&claim.name_any())),
            _ => {}
        }
    }

    fn see(&self, cluster: &Cluster, pod: &Pod) {
        let name = pod.node_name.as_deref().filter(|_| !pod.belongs_to_node());
        if let Some(claim) = name.and_then(|name| cluster.claim_of(&*cluster.nodes.get(name)?)) {
            self.claims.lock().insert(claim.name_any());
        }
    }

    /// Whether the claim's node has had a pod. `None` if one may have come and gone unrecorded.
    pub fn had_pod(&self, claim: &NodeClaim, pool: Option<&NodePool>) -> Option<bool> {
        let stored = claim.status.as_ref().and_then(|it| it.last_pod_event_time);
        if stored.is_some() || self.claims.lock().contains(&claim.name_any()) {
            return Some(true);
        }
        let record = Record::read(claim.annotations());
        let was_watched =
            (record.registered).is_none_or(|at| self.since.get().is_some_and(|since| *since <= at));
        // `lastPodEventTime` is written only in pools that consolidate.
        let is_stored = pool.is_some_and(|pool| quiet_from(pool, Timestamp::MIN).is_some());
        (record.prepared.is_some() && (was_watched || is_stored)).then_some(false)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_sim::manifests::pool;

    use super::*;
    use crate::api::record::ANNOTATION;

    #[test]
    fn a_node_counts_as_unused_only_if_a_pod_would_have_been_noticed() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (words, expected) in [
            ("", Some(false)),
            ("seen", Some(true)),
            ("earlier", Some(false)),
            ("earlier stored", Some(true)),
            ("static", Some(false)),
            ("static earlier", None),
            ("static earlier seen", Some(true)),
            ("static unregistered", Some(false)),
            ("adopted", None),
        ] {
            let has = |word| words.contains(word);
            let (used, mut claim) = (
                UsedNodes::default(),
                NodeClaim::new("a", Default::default()),
            );
            used.since.get_or_init(|| at(10));
            used.claims.lock().extend(has("seen").then(|| "a".into()));
            let record = Record {
                prepared: (!has("adopted")).then_some(at(0)),
                registered: (!has("unregistered")).then_some(at(if has("earlier") {
                    5
                } else {
                    15
                })),
                ..Record::default()
            };
            claim
                .annotations_mut()
                .insert(ANNOTATION.into(), record.encode());
            claim.status.get_or_insert_default().last_pod_event_time =
                has("stored").then_some(at(6));
            let mut pool: NodePool = serde_json::from_value(pool("p", json!({}))).unwrap();
            pool.spec.replicas = has("static").then_some(1);
            assert_eq!(used.had_pod(&claim, Some(&pool)), expected, "{words}");
        }
    }
}

//! Disruption over hours and days of virtual time.

mod buffers;
mod consolidation;
mod drift;
mod dry_run;
mod emptiness;
mod expiry;
mod forced;
mod interrupted;
mod limits;
mod look_ahead;
mod pause;
mod prices;
mod protection;
mod rolls;
mod static_pools;
mod stranded;
mod waves;

use std::sync::Arc;

use itertools::Itertools;
use serde_json::{Value, json};
use windlass_sim::manifests::{deployment, on_demand, pool};

use super::hold::HoldReason;
use super::rig::Rig;
use super::{DisruptionEvent, Method, MoveReport};
use crate::api::conditions::DISRUPTION_REASON;
use crate::api::{NodePool, labels, taints};
use crate::fixtures::World;
use crate::model::Pod;

const MINUTE: u64 = 60;
const HOUR: u64 = 3600;

/// A pool `main` of one size with these `disruption` rules, and one pod that fills each of `nodes`.
fn full_nodes(nodes: usize, disruption: Value) -> Rig {
    Rig::new(World::new([
        pool("main", json!({ "disruption": disruption })),
        deployment("web", nodes, "1", json!({})),
    ]))
}

/// A pool `main` that may buy any size on demand, and consolidates.
fn any_size() -> Value {
    let requirements = [on_demand(&[])[0].take()];
    let disruption = json!({"consolidationPolicy": "WhenEmptyOrUnderutilized"});
    pool(
        "main",
        json!({"template": {"spec": {"requirements": requirements}}, "disruption": disruption}),
    )
}

impl Rig {
    fn pool(&mut self) -> &mut NodePool {
        Arc::make_mut(&mut self.world.snapshot.pools[0])
    }

    fn allow(&mut self, sizes: &[&str]) {
        self.pool().spec.template.spec.requirements =
            serde_json::from_value(on_demand(sizes)).unwrap();
    }

    fn pod_on(&mut self, node: &str) -> &mut Pod {
        Arc::make_mut(
            self.world
                .snapshot
                .pods
                .iter_mut()
                .find(|pod| pod.node_name.as_deref() == Some(node))
                .unwrap(),
        )
    }

    fn sizes(&self) -> Vec<&str> {
        self.world
            .snapshot
            .claims
            .iter()
            .filter_map(|claim| claim.label(labels::INSTANCE_TYPE))
            .sorted()
            .collect()
    }

    fn done(&self) -> Vec<&MoveReport> {
        self.events
            .iter()
            .filter_map(|event| {
                if let DisruptionEvent::Done(report) = event {
                    Some(report)
                } else {
                    None
                }
            })
            .collect()
    }

    fn undone(&self) -> Vec<&str> {
        self.events
            .iter()
            .filter_map(|event| {
                if let DisruptionEvent::Undone(_, why) = event {
                    Some(&**why)
                } else {
                    None
                }
            })
            .collect()
    }

    /// The nodes that are chosen or going. Taint and condition always go together.
    fn marked(&self) -> usize {
        let tainted = self
            .world
            .snapshot
            .nodes
            .iter()
            .filter(|node| node.has_taint(taints::DISRUPTED))
            .count();
        assert_eq!(
            tainted,
            self.world
                .snapshot
                .claims
                .iter()
                .filter(|claim| claim.conditions().is_true(DISRUPTION_REASON))
                .count()
        );
        tainted
    }

    /// Runs for `seconds`, checks that no pod ever lacks a node, and returns the most claims at once.
    #[track_caller]
    fn run_without_outage(&mut self, seconds: u64) -> usize {
        let mut most = 0;
        for _ in 0..seconds / 5 {
            self.run(5);
            assert!(
                self.all_running(),
                "a pod has no node at {}",
                self.world.now
            );
            most = most.max(self.names().len());
        }
        most
    }

    /// Drifts every node of the pool.
    fn edit_template(&mut self) {
        let annotations = &mut self.pool().spec.template.metadata.annotations;
        annotations.insert("edition".into(), "2".into());
    }

    fn set_limits(&mut self, limits: Value) {
        self.pool().spec.limits = serde_json::from_value(limits).unwrap();
    }

    /// The nodes that it began with and still has.
    fn originals(&self) -> Vec<String> {
        let mut names = self.names();
        names.retain(|name| name.starts_with("main-0"));
        names
    }

    fn all_running(&self) -> bool {
        self.world
            .snapshot
            .pods
            .iter()
            .all(|pod| pod.node_name.is_some())
    }

    #[track_caller]
    fn assert_held(&self, claim: &str, why: HoldReason, words: &str) {
        let hold = self
            .holds
            .get(claim)
            .unwrap_or_else(|| panic!("{claim} has no hold: {:?}", self.holds));
        assert!(
            hold.reason == why && hold.message.contains(words),
            "{hold:?}"
        );
    }
}

//! What windlass would do next to a cluster that another controller runs.
//!
//! It has no rules of its own. It calls each controller's decision in turn, and applies the answer
//! to a copy of the snapshot, so that the next controller sees it as it would in the daemon.

use std::cell::LazyCell;
use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use crate::api::conditions::{POOL_READY, READY, REGISTERED};
use crate::api::text::counted;
use crate::api::{MoveReason, NodeClaim};
use crate::controllers::disruption::decide::forced::Forced;
use crate::controllers::disruption::decide::{DisruptionInputs, Disruptor, MoveReport};
use crate::controllers::nodepool::decide::{Scaling, invalid, validate};
use crate::controllers::preview;
use crate::controllers::provisioning::decide::schedule;
use crate::model::Snapshot;
use crate::scheduling::{Launch, Market, Plan, Unschedulable, static_pool_launches};
use crate::telemetry::dry_run::{DryRunAction, Obstacle, Verb};

/// The next actions, and the pods that would get no node. `static_capacity` is the feature gate of
/// that name.
pub fn decide(
    inputs: &DisruptionInputs,
    static_capacity: bool,
) -> (Vec<DryRunAction>, Vec<Unschedulable>) {
    let Some(market) = inputs.market else {
        return Default::default();
    };
    let mut snapshot = inputs.snapshot.clone();
    validate_pools(inputs, static_capacity, &mut snapshot);
    let mut actions = force_removals(inputs, &mut snapshot);
    let is_judged = |claim: &NodeClaim| claim.spec.node_class_ref.is_ours() && !claim.is_deleting();
    preview::judge_drift(
        &mut snapshot,
        is_judged,
        (&market.catalog, inputs.settings),
        inputs.now,
    );
    actions.extend(scale_static_pools(
        inputs,
        market,
        static_capacity,
        &mut snapshot,
    ));
    let plan = provision(inputs, market, &snapshot);
    actions.extend(launches(&plan.launches, "PendingPods"));

    let nominated: HashSet<_> = plan
        .placed
        .iter()
        .filter_map(|placed| placed.claim.clone())
        .collect();
    let moves = Disruptor::dry_run(&DisruptionInputs {
        snapshot: &snapshot,
        nominated: &nominated,
        ..*inputs
    });
    actions.extend(moves.iter().flat_map(move_actions));
    (actions, plan.unschedulable)
}

/// Why less would be launched than is wanted: each pool that could not launch, and the pods that are
/// `left_out`, by reason.
pub fn obstacles(snapshot: &Snapshot, left_out: &[Unschedulable]) -> Vec<Obstacle> {
    let pools = snapshot.pools.iter().filter(|it| it.class_ref().is_ours());
    let unready = pools.filter_map(|pool| {
        let ready = pool.conditions().get(READY).filter(|it| !it.is_true())?;
        Some(Obstacle {
            reason: ready.reason.clone(),
            pods: 0,
            detail: format!(
                "NodePool {} is not Ready: {}",
                pool.name_any(),
                ready.message
            ),
        })
    });
    let by_reason = left_out.iter().into_group_map_by(|it| it.cause.reason);
    let waiting = by_reason.into_iter().filter_map(|(reason, same)| {
        let first = same.iter().min_by_key(|it| &it.pod.uid)?;
        let (pods, pod, why) = (same.len(), &first.pod, &first.cause.message);
        Some(Obstacle {
            reason: reason.as_str().to_owned(),
            pods,
            detail: format!(
                "{pods} pods get no node, such as {}/{}: {why}",
                pod.namespace(),
                pod.name
            ),
        })
    });
    unready.chain(waiting).collect()
}

/// Marks the pools that the NodePool controller would find invalid.
fn validate_pools(inputs: &DisruptionInputs, static_capacity: bool, snapshot: &mut Snapshot) {
    for pool in snapshot
        .pools
        .iter_mut()
        .filter(|pool| pool.class_ref().is_ours())
    {
        if let Err(why) = validate(pool, static_capacity) {
            let generation = pool.metadata.generation;
            let conditions = &mut Arc::make_mut(pool)
                .status
                .get_or_insert_default()
                .conditions;
            conditions.set(invalid(&why), generation, inputs.now);
            conditions.set_ready(&POOL_READY, generation, inputs.now);
        }
    }
}

/// Returns the removals that are forced, and deletes their claims.
fn force_removals(inputs: &DisruptionInputs, snapshot: &mut Snapshot) -> Vec<DryRunAction> {
    let (bill, rules) = (
        LazyCell::new(|| inputs.bill()),
        (inputs.settings, inputs.switches),
    );
    let (mut actions, mut removed) = (Vec::new(), HashSet::new());
    for (claim, node, forced) in preview::forced_removals(snapshot, rules, inputs.now) {
        if let Forced::Remove(cause, _) = forced {
            let name = node.map_or_else(|| claim.name_any(), |node| node.name.clone());
            actions.push(DryRunAction {
                verb: Verb::Remove,
                pool: claim.pool().unwrap_or_default().into(),
                reason: cause.reason.as_str(),
                nodes: 1,
                hourly: bill.marginal(&claim.name_any()),
                saving: 0.0,
                detail: format!("{name}: {}", cause.message),
            });
            removed.insert(claim.name_any());
        }
    }
    delete_claims(snapshot, &removed, inputs.now);
    actions
}

fn delete_claims(snapshot: &mut Snapshot, names: &HashSet<String>, now: Timestamp) {
    let claims = snapshot.claims.iter_mut();
    for claim in claims.filter(|it| names.contains(&it.name_any())) {
        Arc::make_mut(claim).metadata.deletion_timestamp = Some(Time(now));
    }
}

/// Returns the launches and the immediate removals of static pools, and deletes the latter's claims.
fn scale_static_pools(
    inputs: &DisruptionInputs,
    market: &Market,
    static_capacity: bool,
    snapshot: &mut Snapshot,
) -> Vec<DryRunAction> {
    let bill = LazyCell::new(|| inputs.bill());
    let (mut actions, mut removed) = (Vec::new(), HashSet::new());
    for pool in &snapshot.pools {
        match preview::scaling(pool, snapshot, static_capacity, inputs.now) {
            Scaling::Grow(count) => {
                let (new, _) =
                    static_pool_launches(pool, count, snapshot, market, inputs.options, inputs.now);
                actions.extend(launches(&new, "Replicas"));
            }
            Scaling::Shrink(claims, cause) if !claims.is_empty() => {
                actions.push(DryRunAction {
                    verb: Verb::Remove,
                    pool: pool.name_any(),
                    reason: cause.reason.as_str(),
                    nodes: claims.len(),
                    hourly: claims.iter().map(|it| bill.marginal(&it.name_any())).sum(),
                    saving: 0.0,
                    detail: format!(
                        "{} of NodePool {}",
                        counted(claims.len(), "node"),
                        pool.name_any()
                    ),
                });
                removed.extend(claims.iter().map(|claim| claim.name_any()));
            }
            Scaling::Shrink(..) | Scaling::Settled | Scaling::Wait | Scaling::Blocked(_) => {}
        }
    }
    delete_claims(snapshot, &removed, inputs.now);
    actions
}

/// The plan for the pending pods. The claims that the other controller has just made for them are
/// left out, so that windlass's own choice shows.
fn provision(inputs: &DisruptionInputs, market: &Market, snapshot: &Snapshot) -> Plan {
    let is_static = |claim: &NodeClaim| {
        snapshot
            .pools
            .iter()
            .any(|pool| pool.is_static() && claim.pool() == pool.metadata.name.as_deref())
    };
    let mut unanswered = snapshot.clone();
    unanswered
        .claims
        .retain(|claim| claim.conditions().is_true(REGISTERED) || is_static(claim));
    schedule(&unanswered, market, inputs.options, inputs.now).unwrap_or_default()
}

/// A move's removal, and its launch if it has one.
fn move_actions(report: &MoveReport) -> Vec<DryRunAction> {
    let reason = report.method.reason();
    // The user ordered these removals, so what they save is not windlass's doing.
    let is_ordered = matches!(reason, MoveReason::Expired | MoveReason::ScaledIn);
    let names = report.leaving.iter().map(|it| &it.node).join(", ");
    let sides = [
        (Verb::Remove, &report.leaving, report.hourly_before()),
        (Verb::Launch, &report.arriving, -report.hourly_after()),
    ];
    let actions = sides.into_iter().filter_map(|(verb, nodes, saving)| {
        Some(DryRunAction {
            verb,
            pool: nodes.first()?.pool.clone(),
            reason: reason.into(),
            nodes: nodes.len(),
            hourly: nodes.iter().map(|node| node.hourly).sum(),
            saving: if is_ordered { 0.0 } else { saving },
            detail: format!("{names}: {}", report.summary()),
        })
    });
    actions.collect()
}

/// One action for each pool and offering.
fn launches(all: &[Launch], reason: &'static str) -> Vec<DryRunAction> {
    let kinds = all
        .iter()
        .into_group_map_by(|launch| (&launch.pool, launch.offering.to_string()));
    let actions =
        kinds
            .into_iter()
            .sorted_by(|(a, _), (b, _)| a.cmp(b))
            .map(|((pool, offering), same)| DryRunAction {
                verb: Verb::Launch,
                pool: pool.clone(),
                reason,
                nodes: same.len(),
                hourly: same.iter().map(|launch| launch.price.hourly()).sum(),
                saving: 0.0,
                detail: format!(
                    "{} {offering} in NodePool {pool}, for {}",
                    same.len(),
                    counted(same.iter().map(|launch| launch.pods.len()).sum(), "pod")
                ),
            });
    actions.collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;
    use windlass_sim::manifests::{deployment, pool};

    use super::*;
    use crate::api::{annotations, labels};
    use crate::controllers::disruption::decide::DisruptionWrite;
    use crate::controllers::disruption::decide::rig::Rig;
    use crate::controllers::nodepool::decide::{ScalingInputs, scale};
    use crate::fixtures::World;

    /// A static pool of three nodes with a pod each, after these changes.
    fn static_pool(replicas: i64, changes: &str) -> Rig {
        let budgets = json!({"disruption": {"budgets": [{"nodes": "1"}]}});
        let mut rig = Rig::new(World::new([
            pool("a", budgets),
            deployment("web", 3, "1", json!({})),
        ]));
        let (names, world) = (rig.names(), &mut rig.world);
        Arc::make_mut(&mut world.snapshot.pools[0]).spec.replicas = Some(replicas);
        for change in changes.split_whitespace() {
            match change {
                "idle" => world.snapshot.pods.clear(),
                "protected" => names.iter().for_each(|name| {
                    world
                        .node(name)
                        .annotations
                        .insert(annotations::DO_NOT_DISRUPT.into(), "true".into());
                }),
                "one-going" => {
                    world.claim(&names[0]).metadata.deletion_timestamp = Some(Time(world.now))
                }
                "one-claim-lost" => {
                    world
                        .node(&names[0])
                        .labels
                        .insert(labels::REGISTERED.into(), "true".into());
                    world.snapshot.claims.retain(|it| it.name_any() != names[0]);
                }
                "gate-off" => {}
                limit => {
                    let limits = json!({"nodes": limit.strip_prefix("limit=").unwrap()});
                    Arc::make_mut(&mut world.snapshot.pools[0]).spec.limits =
                        serde_json::from_value(limits).unwrap();
                }
            }
        }
        rig
    }

    #[test]
    fn the_dry_run_and_the_daemon_scale_static_pools_alike() {
        // The launches, the removals made at once, and the nodes that a move takes.
        for (replicas, changes, expected) in [
            (3, "", (0, 0, 0)),
            (5, "", (2, 0, 0)),
            (5, "gate-off", (0, 0, 0)),
            (3, "idle one-going", (1, 0, 0)),
            (3, "idle one-going limit=3", (0, 0, 0)),
            (4, "idle one-going limit=4", (1, 0, 0)),
            (3, "one-claim-lost", (0, 0, 0)),
            (4, "one-claim-lost", (1, 0, 0)),
            (1, "idle", (0, 2, 0)),
            (1, "idle gate-off", (0, 0, 0)),
            (1, "idle protected", (0, 0, 0)),
            (1, "", (0, 0, 1)),
            (1, "protected", (0, 0, 0)),
        ] {
            let (mut rig, static_capacity) = (
                static_pool(replicas, changes),
                !changes.contains("gate-off"),
            );
            let actions = rig.with_inputs(|inputs| decide(inputs, static_capacity).0);
            let count = |verb| {
                actions
                    .iter()
                    .filter(|it| it.verb == verb)
                    .map(|it| it.nodes)
                    .sum::<usize>()
            };
            let dry_run = (count(Verb::Launch), count(Verb::Remove));
            assert_eq!(
                dry_run,
                (expected.0, expected.1 + expected.2),
                "{replicas} {changes}"
            );

            let snapshot = &rig.world.snapshot;
            let pods_on = |node: &str| {
                snapshot
                    .pods
                    .iter()
                    .filter(|pod| pod.node_name.as_deref() == Some(node))
                    .cloned()
                    .collect()
            };
            let seen = ScalingInputs {
                snapshot,
                is_growing: false,
                static_capacity,
            };
            let (launched, removed) = match scale(&snapshot.pools[0], &seen, pods_on, rig.world.now)
            {
                Scaling::Grow(count) => (count, 0),
                Scaling::Shrink(claims, _) => (0, claims.len()),
                _ => (0, 0),
            };
            rig.settings.removal_validation_wait = std::time::Duration::ZERO;
            let writes = rig.decide().writes;
            let moved = writes
                .iter()
                .filter(|it| matches!(it, DisruptionWrite::Mark(..)))
                .count();
            assert_eq!((launched, removed, moved), expected, "{replicas} {changes}");
        }
    }
}

//! Cases with known answers, by topic, and properties over generated cases.

mod buffers;
mod checker;
mod claims;
mod commitments;
mod host_affinity;
mod in_flight;
mod overlays;
mod pools;
mod properties;
mod real_nodes;
mod sizes;
mod tenants;
mod topology;
mod volumes;

use itertools::Itertools;
use serde_json::{Value, json};
use windlass_sim::manifests::{self, deployment};

use super::Plan;
use crate::api::labels::{HOSTNAME, ZONE};
use crate::api::{Reason, labels};
use crate::fixtures::World;

fn require(key: &str, operator: &str, values: &[&str]) -> Value {
    json!({"key": key, "operator": operator, "values": values})
}

/// An on-demand pool with these further requirements and this patch to its spec.
fn pool_with(name: &str, requirements: &[Value], mut spec: Value) -> Value {
    let on_demand = require(labels::CAPACITY_TYPE, "In", &["on-demand"]);
    spec["template"]["spec"]["requirements"] = [&[on_demand], requirements].concat().into();
    manifests::pool(name, spec)
}

fn family(name: &str) -> Value {
    require(labels::SKU_FAMILY, "In", &[name])
}

/// Family D, on demand.
fn general() -> Value {
    pool_with("general", &[family("D")], json!({}))
}

/// A Deployment with this patch to its pods' spec.
fn pods(name: &str, replicas: usize, cpu: &str, spec: Value) -> Value {
    deployment(name, replicas, cpu, json!({"template": {"spec": spec}}))
}

/// A pod spec whose one container has these limits.
fn limited_to(limits: Value) -> Value {
    json!({"containers": [{"name": "c", "resources": {"limits": limits}}]})
}

#[track_caller]
fn assert_near(found: f64, expected: f64) {
    assert!((found - expected).abs() < 1e-6, "{found} is not {expected}");
}

fn in_zone(zone: &str) -> Value {
    json!({"nodeSelector": {ZONE: zone}})
}

fn term(app: &str, key: &str) -> Value {
    json!({"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key})
}

fn spread(app: &str, key: &str) -> Value {
    json!({"topologySpreadConstraints": [{"labelSelector": {"matchLabels": {"app": app}}, "topologyKey": key, "maxSkew": 1, "whenUnsatisfiable": "DoNotSchedule"}]})
}

fn required(kind: &str, terms: Value) -> Value {
    json!({"affinity": {kind: {"requiredDuringSchedulingIgnoredDuringExecution": terms}}})
}

fn preferred(kind: &str, terms: Value) -> Value {
    json!({"affinity": {kind: {"preferredDuringSchedulingIgnoredDuringExecution": terms}}})
}

/// The sizes bought, sorted, without `Standard_`.
fn sizes(plan: &Plan) -> String {
    plan.launches
        .iter()
        .map(|launch| &launch.offering.size["Standard_".len()..])
        .sorted()
        .join(" ")
}

/// How many pods new nodes get in zones 0 to 3.
fn per_zone(plan: &Plan) -> [usize; 4] {
    [0, 1, 2, 3].map(|zone| {
        plan.launches
            .iter()
            .filter(|launch| launch.offering.zone.0 == zone)
            .map(|launch| launch.pods.len())
            .sum()
    })
}

#[track_caller]
fn assert_left_out(plan: &Plan, count: usize, reason: Reason, words: &str) {
    assert_eq!(
        plan.unschedulable.len(),
        count,
        "{:?}",
        plan.unschedulable.first().map(|left| &left.cause)
    );
    let cause = &plan.unschedulable[0].cause;
    assert!(
        cause.reason == reason && cause.message.contains(words),
        "{cause:?}"
    );
}

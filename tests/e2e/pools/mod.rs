//! Ordinary agent pools: the AgentPool resource, and the service for cluster-autoscaler.

mod client;
mod resource;
mod rig;
mod service;
mod template;

use anyhow::Result;
use serde_json::{Value, json};
use windlass_sim::{Testbed, tools};

use self::rig::{D2, D4, Endpoint, mixed, vms, without_machines};

fn agent_pool(name: &str, more: Value) -> Value {
    let mut spec = json!({"mode": "User", "sku": D2});
    for (field, value) in more.as_object().into_iter().flatten() {
        spec[field] = value.clone();
    }
    if let Some(fields) = spec.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    json!({"apiVersion": "windlass.dev/v1alpha1", "kind": "AgentPool", "metadata": {"name": name}, "spec": spec})
}

async fn command(bed: &Testbed, args: &[&str]) -> Result<String> {
    tools::output(bed.windlass(args)).await
}

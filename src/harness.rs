//! Exposes internals to this repository's own tests and benchmarks. It is not a stable API.

/// The Azure client, to be run over a transport of the test's own.
pub mod azure {
    pub use crate::api::Zone;
    pub use crate::arm::{Arm, BudgetSettings, Progress, Transport, TransportError, Urgency};
    pub use crate::azure::{
        Azure, ClusterId, Created, Deleted, Machine, MachineLookup, NewMachine, Pool, PoolWrite,
    };
    pub use crate::catalog::machine::MachineTemplate;
}

/// A pool, claim or class as windlass would write it back after reading it.
pub fn reread(object: &serde_json::Value) -> serde_json::Result<serde_json::Value> {
    use serde::Deserialize;

    use crate::api::{AksNodeClass, NodeClaim, NodePool};
    match object["kind"].as_str() {
        Some("NodePool") => serde_json::to_value(NodePool::deserialize(object)?),
        Some("NodeClaim") => serde_json::to_value(NodeClaim::deserialize(object)?),
        _ => serde_json::to_value(AksNodeClass::deserialize(object)?),
    }
}

/// The catalogue, to be filled from files.
pub mod catalog {
    pub use crate::api::{AksNodeClass, CapacityType, Resources};
    pub use crate::azure::Sku;
    pub use crate::catalog::{Catalog, InstanceType, Version, images};
}

/// The planner, to be run on manifests and a catalogue of the benchmark's own.
pub mod planning {
    pub use crate::api::{CapacityType, Resources, Zone};
    pub use crate::catalog::{Catalog, Size};
    pub use crate::cli::plan::manifests::Manifests;
    pub use crate::cli::plan::sizes as files;
    pub use crate::model::Snapshot;
    pub use crate::scheduling::{
        Market, Options, RemovalTrial, Strategy, WhatIf, lower_bound, provision,
    };
}

/// The messages and a client of the service for cluster-autoscaler.
pub mod autoscaler {
    pub use crate::agentpool::autoscaler::proto::*;
}

/// Provisioning and disruption on a virtual clock.
pub mod disruption {
    pub use crate::controllers::disruption::decide::DisruptionEvent;
    pub use crate::controllers::disruption::decide::rig::Rig;
    pub use crate::fixtures::World;
}

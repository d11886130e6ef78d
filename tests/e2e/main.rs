//! The real binary against a real control plane and the simulated Azure.

mod access;
mod auditor;
mod bill;
mod capacity;
mod catalog;
mod ceilings;
mod classes;
mod copies;
mod crashes;
mod disruption;
mod fleet;
mod installer;
mod joining;
mod launch;
mod leadership;
mod lost_claims;
mod main_job;
mod manual;
mod migrate;
mod newer_crds;
mod node_shapes;
mod observability;
mod operating;
mod plan;
mod pools;
mod purchases;
mod refusals;
mod removal;
mod resources;
mod rival;
mod runbooks;
mod scheduling;
mod settings;
mod stalls;
mod upgrade;

const WINDLASS: &str = env!("CARGO_BIN_EXE_windlass");

//! Decides which nodes to launch for the pods that have none. It is pure: [`provision()`] takes a
//! snapshot of the cluster, a [`Market`] and [`Options`], and returns a [`Plan`].
//!
//! # The steps of a pass
//!
//! | Step | In | What it does |
//! |---|---|---|
//! | 1 | `hosts` | Lists the nodes that exist or are in flight, with their free resources |
//! | 2 | `topology` | Groups the pods that are the same to the scheduler, and works out their rules |
//! | 3 | `offerings` | Lists every node that could be launched, and what limits and quota have left |
//! | 4 | `assign` | Gives each pod a host, or else the topology domains that its new node must be in |
//! | 5 | `pack` | Chooses sizes for the pods that got no host, and packs the pods onto them |
//!
//! `planner` runs steps 1 to 3 once for a snapshot. `solve` runs steps 4 and 5, repeats them if the
//! packing contradicts what the assignment assumed, and writes the plan. `history` holds what earlier
//! passes leave to this one, and `math` the bit set, resource vector and simplex solver.
//!
//! Every label of a new node is fixed when it is planned. Karpenter leaves a claim a choice of sizes
//! and zones instead, which rules out packing by price, exact limits and one-pass zonal anti-affinity.
//!
//! # Other entry points
//!
//! - [`WhatIf`]: where the pods would go if some nodes were removed.
//! - [`static_pool_launches`] and [`choose`]: nodes for a static pool, and for a claim that a user wrote.
//! - [`Bill`]: what the claims that exist cost, at the prices of [`pricing`].
//! - [`validate()`], [`unfit_daemons()`] and [`ceilings`]: checks that need no plan.
//!
//! # Words
//!
//! | Word | Meaning |
//! |---|---|
//! | Host | A Node, a claim or both, as a place for pods. Karpenter's `ExistingNode` |
//! | Offer | An offering (size, zone and capacity type) as one pool would launch it, with all its labels |
//! | Stage | A pod group's constraints at one step of relaxing its preferences |
//! | Solve | The rounds of steps 4 and 5 for one set of pods |
//! | Item | Identical pods, as the packer gets them |
//! | Late, overdue | Of a pod that has room: unbound for `BINDING_PATIENCE`, and for six times that |
//! | Counter | The number that names a set of pods which some topology rule counts |
//! | Avoidance | The record that some offerings have failed lately and are not to be launched |
//! | Probe | A single machine, launched to find out whether a failure is over |
//!
//! Hosts, offers, pools and pod groups are passed around as indexes of the vectors that hold them.

mod assign;
mod avoidances;
mod bill;
mod buffers;
pub mod ceilings;
mod history;
mod hosts;
mod launch;
mod market;
mod math;
mod offerings;
mod options;
mod pack;
mod plan;
mod planner;
pub mod pricing;
mod provision;
mod settings;
mod solve;
#[cfg(test)]
mod tests;
mod topology;
mod unfit_daemons;
mod validate;
mod what_if;
mod without_pods;

pub use avoidances::note_avoidances;
pub use bill::{Bill, ClaimQuotes, labels_of_pool, price_key};
pub use buffers::place_buffers;
pub use history::{
    Nominations, Probing, Purchase, UnboundPods, backoff_after, digest, planned_for,
};
pub use launch::Launch;
pub use market::Market;
pub use options::{Options, Strategy};
#[cfg(feature = "harness")]
pub use pack::lower_bound;
pub use plan::{Placement, Plan, Unschedulable};
pub use provision::provision;
pub use settings::Settings;
pub use unfit_daemons::unfit_daemons;
pub use validate::{unknown_fields, validate};
pub use what_if::{RemovalTrial, WhatIf};
pub use without_pods::{MAX_STATIC_NODES, choose, static_pool_launches};

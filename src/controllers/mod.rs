//! The controllers of machines, and the list of their tasks.
//!
//! Each controller has a folder: `mod.rs` wires its watches and its queue, `decide` makes every
//! choice without effects, and `reconcile` observes, asks `decide`, and carries out the answer.
//!
//! Controllers run on the leader only. Each pass reads the current state and may be cut at any
//! `.await`, so recovery after a restart is the ordinary path.

pub mod buffer;
mod context;
pub mod cost;
pub mod crds;
pub mod disruption;
pub mod dry_run;
pub mod garbage;
pub mod journal;
pub mod metrics;
pub mod nodeclaim;
pub mod nodeclass;
pub mod nodepool;
mod pause;
pub mod preview;
pub mod pricing;
pub mod provisioning;
pub mod retry;
mod settings;
pub mod stored_state;

use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;

pub use self::context::{Context, SharedState};
use self::metrics::karpenter;
use self::nodeclaim::tags;
pub use self::settings::{FeatureGates, Settings};

pub type Task = (&'static str, BoxFuture<'static, anyhow::Result<()>>);

/// Every controller of machines, by name. None returns unless it has failed for good.
pub fn tasks(ctx: &Arc<Context>) -> Vec<Task> {
    vec![
        ("provider", ctx.provider.clone().run().boxed()),
        ("state", ctx.stored.clone().save().boxed()),
        ("journal", journal::run(ctx.clone()).boxed()),
        ("cost", cost::run(ctx.clone()).boxed()),
        ("nodeclaim", nodeclaim::run(ctx.clone()).boxed()),
        ("nodeclass", nodeclass::run(ctx.clone()).boxed()),
        ("nodepool", nodepool::run(ctx.clone()).boxed()),
        ("pricing", pricing::run(ctx.clone()).boxed()),
        ("buffer", buffer::run(ctx.clone()).boxed()),
        ("provisioner", provisioning::run(ctx.clone()).boxed()),
        ("disruption", disruption::run(ctx.clone()).boxed()),
        ("pause", pause::run(ctx.clone()).boxed()),
        ("retry", retry::run(ctx.clone()).boxed()),
        ("tags", tags::run(ctx.clone()).boxed()),
        ("orphans", garbage::run(ctx.clone()).boxed()),
        ("karpenter-metrics", karpenter::run(ctx.clone()).boxed()),
        ("report", metrics::run(ctx.clone()).boxed()),
    ]
}

/// The tasks of a dry run. None of them writes.
pub fn dry_run_tasks(ctx: &Arc<Context>) -> Vec<Task> {
    vec![
        ("provider", ctx.provider.clone().run_read_only().boxed()),
        ("dry-run", dry_run::run(ctx.clone()).boxed()),
    ]
}

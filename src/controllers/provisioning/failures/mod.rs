//! Judges how each launch turned out, so that a failure is not paid for again and again.
//!
//! `judge` turns a bad outcome into a [`PurchaseFailure`]. `blame` counts it against its likeliest
//! cause: an offering or a zone is avoided, and a pool backs off (`backoff`). Either is then probed
//! with one machine at a time, until a probe works or no machine has been asked for in a long
//! while.
//!
//! Failures are counted in rounds. A claim that was planned before the latest round began belongs
//! to that round. So a burst of claims that fail counts once, and so does a failure that is
//! reported twice.

mod backoff;
mod blame;
mod forget;
mod judge;
mod registrations;
mod tainted;
#[cfg(test)]
mod tests;

use std::time::Duration;

pub use backoff::Backoffs;
pub use blame::{FailureContext, record, review};
pub use judge::{FailureKind, PurchaseFailure};
pub use registrations::Registrations;

use crate::api::setting;
pub use crate::scheduling::Purchase;

#[derive(clap::Args, Clone, Debug)]
#[group(id = "failures")]
#[command(next_help_heading = "After a bad purchase")]
pub struct Settings {
    /// How long a pool pauses after a failure that no other offering would cure. It doubles with
    /// each further one, up to 32 times this
    #[arg(long, env, default_value = "10s", value_parser = setting::period)]
    pub launch_backoff: Duration,
    /// The least time for which a pool avoids an offering after a failure that Azure did not explain
    #[arg(long, env, default_value = "3m", value_parser = setting::period)]
    pub unexplained_failure_avoidance: Duration,
    /// How long a Spot offering is avoided after an eviction
    #[arg(long, env, default_value = "30m", value_parser = setting::period)]
    pub spot_eviction_avoidance: Duration,
    /// How often one machine of what is sold out is tried, while pods have no alternative
    #[arg(long, env, default_value = "3m", value_parser = setting::period)]
    pub stock_out_probe_interval: Duration,
    /// A node that fails this soon after it was initialized counts as a bad purchase
    #[arg(long, env, default_value = "10m", value_parser = setting::period)]
    pub node_probation: Duration,
    /// How long no further node is bought for a pod that was not bound to the one bought for it. It
    /// doubles with each further one, up to 32 times this
    #[arg(long, env, default_value = "15m", value_parser = setting::period)]
    pub unbound_pod_retry: Duration,
}

//! Metrics, spans and logs.
//!
//! Callers report what happened as a typed event. The event writes the metric, the span and the log
//! line together, so the three cannot disagree. No event blocks, and all may be called before
//! [`init`].
//!
//! Each file of events declares its own metrics with [`metric::metrics!`]. It is listed once in
//! [`scrape::GROUPS`], from which both the registry and `docs/metrics.md` are built.

pub mod autoscaler;
pub mod azure;
pub mod controller;
pub mod cost;
pub mod disruption;
pub mod dry_run;
pub mod health;
pub mod karpenter;
pub mod lifecycle;
mod log;
mod metric;
mod output;
pub mod pause;
pub mod pools;
pub mod process;
mod reference;
mod scrape;
mod settings;
pub mod state;
#[cfg(test)]
mod tests;
mod trace;

use std::time::Duration;

pub use reference::reference;
pub use scrape::{on_scrape, render};
pub use settings::Settings;
pub use trace::{TraceContext, identify_cluster};

/// Starts logging, and span export if the `OTEL_*` variables name a collector. Call it once, inside
/// the runtime.
pub fn init(settings: &Settings) -> anyhow::Result<()> {
    log::init(settings.log_level)?;
    settings.install();
    scrape::init();
    process::started();
    trace::init()
}

/// Sends the spans and log lines still queued. Each gets a second, so that neither a dead collector
/// nor a stalled reader can hold the process.
pub async fn shutdown() {
    let flush = || {
        trace::shutdown(Duration::from_secs(1));
        output::flush();
    };
    // A panic in the exporter's thread has been logged already, and changes nothing here.
    let _ = tokio::task::spawn_blocking(flush).await;
}

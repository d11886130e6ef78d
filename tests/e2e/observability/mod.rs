//! What an operator sees, through a real Prometheus, a real collector and real Helm.

mod azure_monitor;
pub mod boards;
mod causes;
mod chart;
mod doctor;
mod incidents;
mod journal;
mod otlp;
mod traces;

use anyhow::{Context, Result};
use serde_json::Value;
use windlass_sim::Testbed;

/// What a command prints, whatever its exit status, and whether that was success.
async fn run(bed: &Testbed, args: &[&str]) -> Result<(String, bool)> {
    let ended = tokio::process::Command::from(bed.windlass(args))
        .output()
        .await?;
    Ok((
        String::from_utf8([ended.stdout, ended.stderr].concat())?,
        ended.status.success(),
    ))
}

/// The same, with `-o json`.
pub async fn json(bed: &Testbed, args: &[&str]) -> Result<(Value, bool)> {
    let command = bed.windlass(&[args, &["-o", "json"]].concat());
    let ended = tokio::process::Command::from(command).output().await?;
    let report = serde_json::from_slice(&ended.stdout);
    Ok((
        report.context(String::from_utf8(ended.stderr)?)?,
        ended.status.success(),
    ))
}

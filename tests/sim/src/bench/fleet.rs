//! Waiting for a large fleet without loading the API server.

use std::time::Duration;

use anyhow::{Result, ensure};
use http::Method;
use serde_json::Value;
use tokio::time::sleep;

use crate::{Daemon, Object, Testbed};

/// Waits for this many Ready claims and no others. They are listed only once cheaper looks find
/// nothing left to do.
pub async fn await_fleet(
    bed: &Testbed,
    daemon: &Daemon,
    size: usize,
    patience: Duration,
) -> Result<()> {
    let left = match size {
        0 => "/apis/karpenter.sh/v1/nodeclaims?limit=1",
        _ => "/api/v1/nodes?limit=1&labelSelector=!karpenter.sh/initialized",
    };
    let deadline = bed.azure.elapsed() + patience;
    loop {
        daemon.ensure_running()?;
        let machines = bed.azure.machines();
        if machines.len() == size && machines.iter().all(|machine| machine.running) {
            let left = bed
                .kube
                .send(Method::GET, left, "application/json", &Value::Null)
                .await?;
            if left.items("/items").is_empty() && bed.has_claims(size).await.is_ok() {
                return Ok(());
            }
        }
        let count = machines.len();
        ensure!(
            bed.azure.elapsed() < deadline,
            "no fleet of {size} within {patience:?}; Azure has {count} machines"
        );
        sleep(Duration::from_millis(500 + count as u64 / 2)).await;
    }
}

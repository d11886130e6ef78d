//! Lists the cluster once, for commands.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context as _, Result};
use kube::Client;

use super::Cluster;

/// What to list beside the kinds that every command needs.
pub struct Extras {
    pub pods: bool,
    /// Workloads and Services.
    pub workloads: bool,
}

impl Cluster {
    pub async fn read(client: &Client, extras: Extras, timeout: Duration) -> Result<Arc<Self>> {
        let cluster = Arc::new(Self::new(extras.workloads));
        let _lists = cluster.list(client, extras.pods);
        let listed = tokio::time::timeout(timeout, cluster.synced()).await.ok();
        listed.with_context(|| {
            let lacking = cluster.blockers().join("; ");
            format!("could not read the cluster: {lacking}")
        })?;
        Ok(cluster)
    }
}

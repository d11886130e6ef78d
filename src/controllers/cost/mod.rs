//! Publishes what the bill is spent on, and notes which nodes get a pod.

pub mod decide;
pub(super) mod used;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::Context;
use super::pricing::decide::billed;
use crate::cluster::Cluster;
use crate::model::Snapshot;
use crate::scheduling::ClaimQuotes;
use crate::telemetry;

/// A pass reads every pod, so larger clusters wait longer.
const INTERVAL: Duration = Duration::from_secs(5);

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let listener = ctx.clone();
    (ctx.cluster).on_change(move |cluster, change| listener.shared.used.notice(cluster, change));
    ctx.shared.used.begin(&ctx.cluster, Timestamp::now());
    loop {
        publish(&ctx, &ctx.cluster);
        tokio::time::sleep(ctx.cluster.scaled_delay(INTERVAL)).await;
    }
}

fn publish(ctx: &Context, cluster: &Cluster) {
    let snapshot = Snapshot {
        claims: cluster.claims.all(),
        nodes: cluster.nodes.all(),
        pods: cluster.pods.all(),
        ..Snapshot::default()
    };
    let (market, pools) = (ctx.prices().unwrap_or_default(), cluster.pools.all());
    let bill =
        ClaimQuotes::new(&market, &pools, &cluster.classes.all()).bill(billed(&snapshot.claims));
    let nodes = decide::split(&snapshot, &bill, &ctx.stored.read().buffers);
    let ours = pools.iter().filter(|pool| pool.class_ref().is_ours());
    let named = ours.filter_map(|pool| Some((pool.metadata.name.as_deref()?, Default::default())));
    let uses = nodes
        .iter()
        .map(|it| (it.claim.pool().unwrap_or_default(), it.uses));
    telemetry::cost::publish(named.chain(uses), &decide::by_namespace(&nodes));
}

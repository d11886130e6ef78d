//! The pricing controller: writes the status of each NodeOverlay and Commitment, and stores the
//! prices in use. Planning waits for none of this.

pub mod decide;
pub(super) mod overlay_cache;
mod reconcile;

use std::sync::Arc;
use std::time::Duration;

use kube::ResourceExt;

use super::Context;
use crate::cluster::Change;
use crate::cluster::queue::Queue;

/// A burst of claims is summed up at most this often.
const SETTLE: Duration = Duration::from_millis(500);
/// The only key of the queue of the stored prices.
const PRICES: &str = "prices";

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let queues = ["nodeoverlay", "commitment", "prices"].map(Queue::new);
    let [overlays, commitments, prices] = queues.clone();
    let cluster = ctx.cluster.clone();
    // Any overlay, pool or class can change the verdict on any other overlay, and any price.
    let add_all = move |with_overlays: bool, delay| {
        let [overlays, commitments, prices] = &queues;
        for overlay in cluster.overlays.all().iter().filter(|_| with_overlays) {
            overlays.add_after(overlay.name_any(), delay);
        }
        // These two read every claim, so they wait longer.
        for commitment in cluster.commitments.all() {
            commitments.add_after(commitment.name_any(), 4 * delay);
        }
        prices.add_after(PRICES, 4 * delay);
    };
    let listener = add_all.clone();
    ctx.cluster.on_change(move |cluster, change| match change {
        Change::Overlay | Change::Commitment | Change::Class(_) => listener(true, SETTLE / 4),
        Change::Pool(_) => listener(true, cluster.scaled_delay(SETTLE)),
        Change::Claim(_) => listener(false, cluster.scaled_delay(SETTLE)),
        _ => {}
    });
    let mut catalog = ctx.provider.catalog();
    let follow_azure = async {
        loop {
            add_all(true, Duration::ZERO);
            catalog.changed().await?;
        }
    };
    tokio::select! {
        ended = follow_azure => ended,
        ended = overlays.run(2, |name| reconcile::overlay(ctx.clone(), name)) => ended,
        ended = commitments.run(2, |name| reconcile::commitment(ctx.clone(), name)) => ended,
        ended = prices.run(1, |_| reconcile::prices(ctx.clone())) => ended,
    }
}

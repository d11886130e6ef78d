//! The passes over one overlay, one commitment, and the stored prices. None chooses anything.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;

use super::decide;
use crate::cluster::events::Subject;
use crate::cluster::queue::ReconcileResult;
use crate::controllers::Context;
use crate::scheduling::{ClaimQuotes, price_key};

/// No watch reports that a commitment has expired.
const RECHECK: Duration = Duration::from_secs(60);

pub(super) async fn overlay(ctx: Arc<Context>, name: String) -> ReconcileResult {
    let Some((old, market)) = ctx.cluster.overlays.get(&name).zip(ctx.prices()) else {
        return Ok(None);
    };
    let overlays = Some(&*market.overlays).filter(|_| ctx.settings.feature_gates.node_overlay);
    let new = decide::overlay(&old, overlays, Timestamp::now());
    ctx.writer.update(&*old, &new).await?;
    let [before, after] = [&*old, &new].map(|it| it.status.clone().unwrap_or_default().conditions);
    ctx.events.conditions(Subject::of(&new), &before, &after);
    Ok(None)
}

pub(super) async fn commitment(ctx: Arc<Context>, name: String) -> ReconcileResult {
    let Some((old, market)) = ctx.cluster.commitments.get(&name).zip(ctx.prices()) else {
        return Ok(None);
    };
    let (cluster, now) = (&ctx.cluster, Timestamp::now());
    let bill = ClaimQuotes::new(&market, &cluster.pools.all(), &cluster.classes.all())
        .bill(decide::billed(&cluster.claims.all()));
    let new = decide::commitment(&old, &market, &bill, now);
    ctx.writer.update(&*old, &new).await?;
    let [before, after] = [&*old, &new].map(|it| it.status.clone().unwrap_or_default().conditions);
    ctx.events.conditions(Subject::of(&new), &before, &after);
    Ok(old.spec.expires.as_ref().map(|_| RECHECK))
}

pub(super) async fn prices(ctx: Arc<Context>) -> ReconcileResult {
    if let Some(market) = ctx.prices() {
        let (pools, classes, claims) = (
            ctx.cluster.pools.all(),
            ctx.cluster.classes.all(),
            ctx.cluster.claims.all(),
        );
        let quotes = ClaimQuotes::new(&market, &pools, &classes);
        let kinds = claims.iter().filter_map(|it| Some((price_key(it)?, it)));
        let prices = (kinds.collect::<HashMap<_, _>>().into_iter())
            .filter_map(|(key, claim)| Some((key, quotes.of(claim)?.price.rounded())));
        ctx.stored.set(|state| &mut state.prices, &prices.collect());
    }
    Ok(None)
}

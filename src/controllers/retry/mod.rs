//! Carries out the requests of `windlass retry`, which come in a ConfigMap of their own.

pub mod decide;

use std::sync::Arc;

use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;

use super::Context;
use crate::cluster::WatchCache;

/// Its keys are those of the pauses. Each new value is one request.
pub const CONFIG_MAP: &str = "windlass-retry";

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let place = (ctx.settings.system_namespace.as_str(), CONFIG_MAP);
    let requests = WatchCache::named(ctx.client.clone(), place, |map: ConfigMap| {
        map.data.unwrap_or_default()
    });
    let follow = requests.follow(|delta| {
        let requests = delta.new.unwrap_or_default();
        let (pools, mut done) = (ctx.cluster.pools.all(), Vec::new());
        ctx.stored.change(|state| {
            let before = state.retries.clone();
            done = decide::take_up(state, &requests, &pools, Timestamp::now());
            state.retries != before
        });
        for (scope, forgotten) in done {
            // Someone may just have had the quota raised.
            ctx.provider.quota_is_short();
            let (offerings, pools) = (forgotten.offerings.len(), forgotten.pools.len());
            tracing::info!(scope, offerings, pools, "forgot failures on request");
        }
    });
    follow.await
}

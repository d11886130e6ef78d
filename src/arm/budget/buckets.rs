//! One subscription's buckets, and how each reply adjusts them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use super::bucket::TokenBucket;
use super::charging::Charging;
use super::metrics;
use super::route::{AksBucket, BucketKey, Route};
use super::settings::{BucketLimit, BudgetSettings};

/// Who refused a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refuser {
    Arm,
    Aks,
    Unknown,
}

/// What a reply says about the budget.
#[derive(Clone, Copy, Debug, Default)]
pub struct Feedback {
    /// The least of Resource Manager's remaining-count headers.
    pub remaining: Option<u32>,
    /// Set for a 429.
    pub throttled_by: Option<Refuser>,
    /// `Retry-After` on a refusal.
    pub wait: Option<Duration>,
    /// How many machines the call carried.
    pub machines: u32,
}

pub struct Buckets {
    settings: Arc<BudgetSettings>,
    /// The first call to this subscription. Buckets fill from then, not from the start of the
    /// process: while this replica was a follower, the leader was spending those tokens.
    opened: Instant,
    buckets: HashMap<BucketKey, TokenBucket>,
    pub charging: Charging,
}

impl Buckets {
    pub fn new(settings: Arc<BudgetSettings>, now: Instant) -> Self {
        Self {
            settings,
            opened: now,
            buckets: HashMap::new(),
            charging: Charging::default(),
        }
    }

    /// The bucket as of `now`.
    pub fn bucket(&mut self, key: &BucketKey, now: Instant) -> &mut TokenBucket {
        let bucket = self
            .buckets
            .entry(key.clone())
            .or_insert_with(|| open(&self.settings, key, self.opened));
        bucket.advance(now);
        bucket
    }

    pub fn all(&mut self, now: Instant) -> impl Iterator<Item = (&BucketKey, &TokenBucket)> {
        self.buckets
            .values_mut()
            .for_each(|bucket| bucket.advance(now));
        self.buckets.iter()
    }

    pub fn learn(&mut self, route: &Route, granted: Instant, feedback: Feedback, now: Instant) {
        if let Some(remaining) = feedback.remaining {
            self.bucket(&route.arm, now).lower_to(remaining);
        }
        let Some(refuser) = feedback.throttled_by else {
            for key in route.keys() {
                self.bucket(key, now).served(granted);
            }
            let bucket = self.bucket(route.narrowest(), now);
            let window = bucket.interval() * bucket.size();
            match feedback.wait {
                Some(wait) => bucket.pause(wait),
                None => self.charging.accepted(feedback.machines, window, now),
            }
            return;
        };
        let refused = route.keys().filter(|key| match refuser {
            Refuser::Arm => *key == &route.arm,
            Refuser::Aks => *key == route.narrowest(),
            Refuser::Unknown => true,
        });
        for key in refused {
            let bucket = self.bucket(key, now);
            let (size, interval) = (bucket.size(), bucket.interval());
            let wait = feedback
                .wait
                .unwrap_or(interval.max(Duration::from_secs(1)));
            let short = wait.div_duration_f64(interval) as u32;
            let ours = bucket.narrow(granted)
                || (*key == BucketKey::Aks(AksBucket::Shared)
                    && (self.charging).explains(
                        feedback.machines,
                        short,
                        size,
                        interval * size,
                        now,
                    ));
            if refuser != Refuser::Unknown || key == route.narrowest() {
                metrics::throttled(route, key, wait);
            }
            let bucket = self.bucket(key, now);
            bucket.lower_to(0);
            bucket.pause(wait);
            if !ours {
                bucket.slow_down(granted);
            }
        }
    }
}

fn open(settings: &BudgetSettings, key: &BucketKey, since: Instant) -> TokenBucket {
    let shared = |limit: BucketLimit| BucketLimit {
        size: (f64::from(limit.size) * settings.azure_budget_share).ceil() as u32,
        per_second: limit.per_second * settings.azure_budget_share,
    };
    let limit = match key {
        BucketKey::Reads => shared(settings.azure_bucket_arm_reads),
        BucketKey::Writes => shared(settings.azure_bucket_arm_writes),
        BucketKey::Deletes => shared(settings.azure_bucket_arm_deletes),
        BucketKey::Aks(AksBucket::Shared) => shared(settings.azure_bucket_aks_shared),
        BucketKey::Aks(AksBucket::Operations) => shared(settings.azure_bucket_aks_operations),
        BucketKey::Aks(AksBucket::ClusterRead(_)) => settings.azure_bucket_aks_cluster_reads,
        BucketKey::Aks(AksBucket::PoolWrite(_)) => settings.azure_bucket_aks_pool_writes,
    };
    let tokens = match key {
        // A pool's bucket starts half full: filling it would take minutes, and a pool takes one
        // operation at a time anyway.
        BucketKey::Aks(AksBucket::PoolWrite(_)) => limit.size.div_ceil(2),
        _ => settings
            .azure_budget_start_tokens
            .max(limit.per_second as u32),
    };
    let bucket = TokenBucket::new(limit, tokens, settings.azure_budget_recovery, since);
    // A cluster that has only a share must not take its neighbours' tokens for a wider bucket.
    match key {
        BucketKey::Aks(AksBucket::Shared) if settings.azure_budget_share >= 1.0 => {
            bucket.widening()
        }
        _ => bucket,
    }
}

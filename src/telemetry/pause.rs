//! Gauges of the pauses that people have ordered.

use jiff::Timestamp;

use super::metric::{self, Gauge, POOL, metrics};

metrics! {
    "Pauses";
    /// 1 while removals are paused in the whole cluster.
    CLUSTER: Gauge = "windlass_cluster_paused" [].leader_only();
    /// 1 while a pool's removals are paused, by its own pause or the cluster's.
    PAUSED: Gauge = "windlass_pool_paused" [POOL].leader_only();
    /// When a pool's pause ends; 0 if it has none, or one with no end.
    UNTIL: Gauge = "windlass_pool_paused_until_timestamp_seconds" [POOL].leader_only();
    /// Pauses whose record cannot be read. Each holds nodes until a person mends it.
    FAULTS: Gauge = "windlass_unreadable_pauses" [].leader_only();
}

pub struct PauseGauges {
    pub cluster: bool,
    /// Each pool, with the end of its pause. [`Timestamp::MAX`] stands for no end.
    pub pools: Vec<(String, Option<Timestamp>)>,
    pub faults: usize,
}

/// Replaces the gauges.
pub fn publish(gauges: &PauseGauges) {
    metric::atomically(|| {
        GROUP.reset_gauges();
        CLUSTER.set(&[], f64::from(gauges.cluster));
        FAULTS.set(&[], gauges.faults as f64);
        for (pool, end) in &gauges.pools {
            PAUSED.set(&[pool], f64::from(end.is_some()));
            let end = end.filter(|end| *end != Timestamp::MAX);
            UNTIL.set_time(&[pool], end.unwrap_or_default());
        }
    });
}

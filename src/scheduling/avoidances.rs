//! Notes on each launch how avoided offerings have shaped it.

use fnv::FnvHashMap;
use jiff::Timestamp;

use super::launch::Launch;
use super::market::Market;
use super::options::Options;
use super::plan::Plan;
use super::provision::provision;
use crate::api::bought_for::Fallback;
use crate::catalog::{Avoidance, Unavailable};
use crate::model::Snapshot;

/// Marks the launches that probe a failed offering, and those that stand in for one. The latter are
/// found by planning again as if nothing had failed.
pub fn note_avoidances(
    plan: &mut Plan,
    snapshot: &Snapshot,
    market: &Market,
    options: &Options,
    now: Timestamp,
) {
    if plan.launches.is_empty() || market.unavailable.unproven().next().is_none() {
        return;
    }
    let covers = |avoidance: &Avoidance, launch: &Launch| {
        let size = market.catalog.size(&launch.offering.size);
        avoidance.binds(&launch.pool)
            && size.is_some_and(|size| avoidance.covers_key(size, &launch.offering))
    };
    let without_failures = Market {
        unavailable: Unavailable::default(),
        ..market.clone()
    };
    let wanted = provision(snapshot, &without_failures, options, now).launches;
    let wanted: FnvHashMap<_, _> = (wanted.iter())
        .flat_map(|launch| launch.pods.iter().map(move |pod| (&pod.uid, launch)))
        .collect();

    for launch in &mut plan.launches {
        // A pod that came after the avoidance had ended has not waited because of it.
        let since = launch.pods.iter().filter_map(|pod| pod.unschedulable_since);
        let since = since.min().unwrap_or(now);
        let probed =
            (market.unavailable.unproven()).find(|it| since < it.until && covers(it, launch));
        launch.probe = probed.map(|it| Box::new(it.cause(it.origin())));

        let others = || launch.pods.iter().filter_map(|pod| wanted.get(&pod.uid));
        let avoided = others().find_map(|other| {
            let mut active = market.unavailable.active(now);
            Some((other, active.find(|it| covers(it, other))?))
        });
        let share = |it: &&Launch| it.price.before_commitments() / it.pods.len() as f64;
        let fallback = avoided.filter(|_| probed.is_none());
        let fallback = fallback.map(|(other, avoidance)| Fallback {
            wanted: other.offering.clone(),
            wanted_price: others().map(share).sum(),
            cause: avoidance.cause(avoidance.origin()),
        });
        launch.fallback = fallback.map(Box::new);
    }
}

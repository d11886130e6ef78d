//! Forgets the failures that are old, or whose pool or class has been edited.
//!
//! An unexplained failure wastes a machine that is billed, and neither time nor a new image is likely
//! to mend it. So an offering that has failed in this way twice is probed until a machine works.

use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use serde_json::json;

use super::Backoffs;
use super::backoff::PoolFailures;
use super::judge::may_depend_on_offering;
use crate::api::hash;
use crate::api::period::after;
use crate::catalog::{Avoidance, Unavailable};
use crate::model::Snapshot;

/// How long an unexplained failure is remembered while no machine works. It spans a weekly job's rest.
const UNMENDED: Duration = Duration::from_hours(8 * 24);

pub(super) fn outdated(
    (backoffs, unavailable): (&mut Backoffs, &mut Unavailable),
    snapshot: &Snapshot,
    now: Timestamp,
) {
    let is_unmended = |it: &Avoidance| !it.lifted && may_depend_on_offering(it.reason);
    backoffs.0.retain(|pool, failures| {
        let Some((spec_revision, revision)) = revisions(pool, snapshot) else {
            return false;
        };
        if revision == failures.revision {
            return true;
        }
        // A new image ends the pool's waits.
        let is_own = |it: &Avoidance| it.pool.as_ref() == Some(pool);
        unavailable.retain(|it| !is_own(it) || may_depend_on_offering(it.reason));
        for it in unavailable.iter_mut().filter(|it| is_own(it) && !it.lifted) {
            for time in [&mut it.until, &mut it.probe_at, &mut it.remembered_until] {
                *time = now.min(*time);
            }
        }
        let is_unedited = spec_revision == failures.spec_revision;
        *failures = PoolFailures::default();
        (failures.spec_revision, failures.revision) = (spec_revision, revision);
        is_unedited
    });
    let is_recent = |it: &Avoidance| now < it.remembered_until.max(it.until);
    // One failure may have been chance. It restricts nothing more, but the next counts as a repeat.
    for it in unavailable.iter_mut() {
        if it.rounds < 2 && is_unmended(it) && !is_recent(it) {
            (it.lifted, it.remembered_until) = (true, after(it.until, UNMENDED));
        }
    }
    unavailable.retain(|it| {
        (is_recent(it) || (is_unmended(it) && now < after(it.until, UNMENDED)))
            && (it.pool.as_ref()).is_none_or(|pool| backoffs.0.contains_key(pool))
    });
}

/// Digests of what the pool's nodes are made from, without and with the images; `None` if there is no
/// such pool. They leave out its requirements, since narrowing them mends nothing in the offerings
/// that remain.
pub(super) fn revisions(name: &str, snapshot: &Snapshot) -> Option<(String, String)> {
    let pool = (snapshot.pools.iter()).find(|pool| pool.name_any() == name)?;
    let class = (snapshot.classes.iter()).find(|class| class.name_any() == pool.class_ref().name);
    let spec = json!({
        "uid": pool.uid(),
        "pool": pool.drift_hash(),
        "class": class.map(|class| class.drift_hash()),
    });
    let status = class.and_then(|class| class.status.as_ref());
    let images = status.iter().flat_map(|status| &status.images);
    let mut whole = spec.clone();
    whole["images"] = json!(images.map(|image| &image.id).collect_vec());
    Some((hash::digest(spec), hash::digest(whole)))
}

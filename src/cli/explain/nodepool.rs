//! Explains a NodePool.

use anyhow::Context as _;
use itertools::Itertools;
use kube::ResourceExt;

use super::explanation::{Explanation, TimelineEntry};
use crate::api::conditions::{INITIALIZED, READY};
use crate::cli::causes::{of_pools, unmet_conditions, waiting_pods};
use crate::cli::price::PriceParts;
use crate::cli::roll::{fallbacks, merge, rolls};
use crate::cli::view::ClusterView;
use crate::cluster::events::LAUNCH_FAILED;

pub(super) fn explain(view: &ClusterView, name: &str, out: &mut Explanation) -> anyhow::Result<()> {
    let pool = view.pools().find(|pool| pool.name_any() == name);
    let pool = pool.with_context(|| format!("there is no NodePool {name:?} for AKS"))?;
    let claims = view.claims().filter(|claim| claim.pool() == Some(name));
    let claims = claims.collect_vec();
    let up = (claims.iter()).filter(|it| it.conditions().is_true(INITIALIZED) && !it.is_deleting());
    let readiness = if pool.conditions().is_true(READY) {
        "Ready"
    } else {
        "not Ready"
    };
    out.summary = format!(
        "is {readiness}, with {} of its {} claims up.",
        up.count(),
        claims.len()
    );

    let causes = of_pools(view, &waiting_pods(view))
        .remove(name)
        .unwrap_or_default();
    if let Some(first) = causes.first() {
        out.diagnosed(first);
    }
    let others = causes.iter().skip(1);
    (out.details).extend(others.map(|it| format!("{}: {}", it.reason, it.message)));
    out.details
        .extend(rolls(view).get(name).map(|roll| roll.to_string()));
    out.details.extend(merge(view, &claims));
    out.details.extend(fallbacks(&claims));

    let bill = view.bill();
    let price = claims
        .iter()
        .filter_map(|claim| bill.price(&claim.name_any()));
    (out.details).push(format!(
        "It costs {}.",
        PriceParts::of(price.sum()).describe(2)
    ));
    for (resource, limit) in &pool.spec.limits {
        let used = pool
            .status
            .as_ref()
            .and_then(|status| status.resources.get(resource));
        let (used, limit) = (used.map_or("0", |used| &used.0), &limit.0);
        (out.details).push(format!(
            "It uses {used} of its limit of {limit} {resource}."
        ));
    }
    let idle =
        unmet_conditions(pool).filter(|it| causes.iter().all(|cause| cause.reason != it.reason));
    (out.details)
        .extend(idle.map(|it| format!("Avoided, though nothing waits for it: {}", it.message)));

    let own = view.events_of(&pool.uid().unwrap_or_default());
    out.timeline.extend(own.iter().map(TimelineEntry::from));
    let lives = view.journal.lives.iter().filter(|life| life.pool == name);
    out.timeline.extend(lives.filter_map(|life| {
        let cause = life.record.failure.as_ref()?;
        Some(TimelineEntry {
            time: life.deleted.or(life.gone)?,
            what: LAUNCH_FAILED.into(),
            end: None,
            message: format!(
                "{}: NodeClaim {} failed: {}",
                cause.reason, life.claim, cause.message
            ),
        })
    }));
    Ok(())
}

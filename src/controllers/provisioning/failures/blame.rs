//! Counts a failure against its likeliest cause, and undoes that when a probe works.

use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::backoff::{PoolFailures, ProbeCondition};
use super::judge::{may_depend_on_offering, span};
use super::{Backoffs, FailureKind, PurchaseFailure, Settings, forget, tainted};
use crate::api::conditions::INITIALIZED;
use crate::api::period::{after, backoff};
use crate::api::record::Cause;
use crate::api::{NodeClaim, Reason};
use crate::catalog::reserved::{self, reservation_of};
use crate::catalog::{Avoid, AvoidSizes, AvoidZones, Avoidance, Catalog, Sizes, Unavailable};
use crate::model::join::NodeIndex;
use crate::model::{Node, Snapshot};
use crate::scheduling::{Purchase, backoff_after};

/// An offering is avoided for at least as long as its failure took, up to this.
const MAX_WASTED: Duration = Duration::from_secs(3600);

/// What failures are judged by. Of the snapshot, only pools, classes, claims and Nodes are read.
pub struct FailureContext<'a> {
    pub snapshot: &'a Snapshot,
    pub catalog: &'a Catalog,
    pub settings: &'a Settings,
    pub now: Timestamp,
}

/// Given the number of rounds: how long an avoidance lasts, and how soon pods with no alternative
/// may probe it.
type Schedule<'a> = &'a dyn Fn(u32) -> (Duration, Duration);

/// Records a failed purchase, by avoiding offerings, backing off its pool, or both.
pub fn record(
    (backoffs, unavailable): (&mut Backoffs, &mut Unavailable),
    purchase: &Purchase,
    PurchaseFailure { kind, cause }: &PurchaseFailure,
    context: &FailureContext,
) {
    let (settings, now) = (context.settings, context.now);
    let pool = purchase.claim.pool();
    let avoidance_of = |avoid| {
        let tried = purchase.offering.as_ref()?;
        let code = cause.code.as_deref().unwrap_or(cause.reason.as_str());
        let size = context.catalog.size(&tried.size);
        Some(Avoidance {
            group: reservation_of(purchase.claim).map(|(group, _)| group.to_owned()),
            ..Avoidance::new(avoid, tried, size, cause.reason, code, now)
        })
    };
    let this_offering = avoidance_of(Avoid {
        sizes: AvoidSizes::This,
        zones: AvoidZones::This,
        both_capacity_types: false,
        duration: Duration::ZERO,
    });
    let interval = settings.stock_out_probe_interval;
    // The first probe comes at once, the second after `LAUNCH_BACKOFF`, and each later one after
    // four times as long, up to `interval`.
    let probe_delay = |rounds: u32| match rounds.checked_sub(2) {
        Some(later) => backoff(settings.launch_backoff, later.saturating_mul(2), interval),
        None => Duration::ZERO,
    };
    let add = |unavailable: &mut Unavailable, avoidance, schedule: Schedule| {
        add_avoidance(unavailable, avoidance, schedule, purchase, context);
    };
    match *kind {
        // One reservation says nothing of another, nor of machines outside its group.
        FailureKind::Shortage(avoid) if reservation_of(purchase.claim).is_some() => {
            if let Some(mut avoidance) = this_offering {
                // A claim that has failed too holds no unit.
                let may_hold = |other: &NodeClaim| {
                    other.is_staying() || other.conditions().is_true(INITIALIZED)
                };
                avoidance.past_quantity = context.is_past_quantity(purchase.claim, may_hold);
                add(unavailable, avoidance, &|_| (avoid.duration, interval));
            }
        }
        FailureKind::Shortage(avoid) => {
            let Some(avoidance) = avoidance_of(avoid) else {
                return;
            };
            add(unavailable, avoidance.clone(), &|_| {
                (avoid.duration, interval)
            });
            if let Some(pool) = pool.filter(|_| context.is_sold_out(&avoidance, unavailable)) {
                // `review` forgets a pool's avoidances unless the pool has an entry.
                context.failures_of(backoffs, pool);
                let schedule = |rounds| (backoff_after(interval, rounds), probe_delay(rounds));
                add(unavailable, whole_zone(avoidance, pool), &schedule);
            }
        }
        FailureKind::Evicted => {
            let first = settings.spot_eviction_avoidance;
            let schedule = |rounds| (backoff_after(first, rounds), probe_delay(rounds));
            if let Some(avoidance) = this_offering {
                add(unavailable, avoidance, &schedule);
            }
        }
        FailureKind::Failed | FailureKind::Died { .. } => {
            let Some(pool) = pool else { return };
            let failures = context.failures_of(backoffs, pool);
            context.blame_pool(failures, purchase, *kind, cause);
            let Some(mut avoidance) =
                this_offering.filter(|_| may_depend_on_offering(cause.reason))
            else {
                return;
            };
            avoidance.pool = Some(pool.to_owned());
            let wasted = span(purchase.planned, now).min(MAX_WASTED);
            let first = settings.unexplained_failure_avoidance.max(wasted);
            // The avoidance outlasts the pool's pause, so that the next try goes elsewhere.
            let pause = failures.pause_left(now);
            let schedule = |rounds| {
                let lasts = backoff_after(first, rounds).saturating_add(pause);
                (lasts, backoff_after(settings.launch_backoff, rounds))
            };
            add(unavailable, avoidance.clone(), &schedule);
            let another_size = |other: &Avoidance| {
                (&other.pool, other.zones) == (&avoidance.pool, avoidance.zones)
                    && other.tried.size != avoidance.tried.size
            };
            if unavailable.active(now).any(another_size) {
                avoidance.capacity_type = None;
                add(unavailable, whole_zone(avoidance, pool), &schedule);
            }
        }
    }
}

/// Widens an avoidance to every size in its zone. It applies only to this pool, since another may
/// have quite different sizes, images and daemons.
fn whole_zone(avoidance: Avoidance, pool: &str) -> Avoidance {
    Avoidance {
        sizes: Sizes::All,
        pool: Some(pool.to_owned()),
        ..avoidance
    }
}

/// Adds an avoidance, or renews the one with the same scope for another round.
fn add_avoidance(
    unavailable: &mut Unavailable,
    avoidance: Avoidance,
    schedule: Schedule,
    purchase: &Purchase,
    FailureContext { settings, now, .. }: &FailureContext,
) {
    let known = unavailable.with_scope_of(&avoidance);
    let same_round = known.filter(|known| purchase.planned < known.since);
    let rounds = known.map_or(0, |known| known.rounds);
    let rounds = rounds
        .saturating_add(u32::from(same_round.is_none()))
        .max(1);
    let (lasts, probe_after) = schedule(rounds);
    if same_round.is_some_and(|known| known.is_active(*now) && known.reason == avoidance.reason) {
        return;
    }
    let until = after(*now, lasts);
    unavailable.insert(Avoidance {
        rounds,
        until,
        probe_at: after(*now, probe_after).min(until),
        remembered_until: after(until, lasts.max(settings.node_probation)),
        ..avoidance
    });
}

/// Lifts the avoidances and ends the back-offs for which a purchase has since worked. Forgets those
/// that are outdated. Records the failures that only time shows.
pub fn review(
    (backoffs, unavailable): (&mut Backoffs, &mut Unavailable),
    context: &FailureContext,
) {
    let (settings, now) = (context.settings, context.now);
    forget::outdated((backoffs, unavailable), context.snapshot, now);
    let unused = tainted::unused_nodes(context.snapshot);
    if unused.is_empty() && backoffs.is_empty() && unavailable.unproven().next().is_none() {
        return;
    }
    let purchases = context.purchases(None);
    let oldest_first = (purchases.iter().map(|(purchase, _)| purchase))
        .filter_map(|it| Some((it, unused.get(it.claim.metadata.name.as_deref()?)?)))
        .sorted_by_key(|(purchase, _)| purchase.initialized);
    for (purchase, taint) in oldest_first {
        if let Some(failure) = tainted::failure(purchase, taint, settings, now)
            && let (FailureKind::Died { at, .. }, Some(pool)) =
                (failure.kind, purchase.claim.pool())
            && !backoffs.has_counted_death(pool, at)
        {
            record((backoffs, unavailable), purchase, &failure, context);
        }
    }
    for avoidance in unavailable.iter_mut().filter(|avoidance| !avoidance.lifted) {
        // An avoidance stored by an earlier release has only its end time.
        if avoidance.since == Timestamp::default() {
            avoidance.since = now;
            avoidance.probe_at = after(now, settings.stock_out_probe_interval);
        }
        avoidance.lifted = purchases.iter().any(|(purchase, _)| {
            purchase.initialized.is_some()
                && purchase.probes(avoidance, context.catalog)
                && (!avoidance.past_quantity
                    || context.is_past_quantity(purchase.claim, |other| {
                        other.conditions().is_true(INITIALIZED)
                    }))
        });
    }
    backoffs.0.retain(|pool, failures| {
        let own = purchases
            .iter()
            .filter(|(it, _)| it.claim.pool() == Some(pool));
        failures.review(own, settings, now);
        failures.matters(settings, now)
            || unavailable
                .iter()
                .any(|avoidance| avoidance.pool.as_ref() == Some(pool))
    });
}

impl FailureContext<'_> {
    fn failures_of<'h>(&self, backoffs: &'h mut Backoffs, pool: &str) -> &'h mut PoolFailures {
        let failures = backoffs.0.entry(pool.to_owned()).or_default();
        (failures.spec_revision, failures.revision) =
            forget::revisions(pool, self.snapshot).unwrap_or_default();
        failures
    }

    /// The claims of one pool or of all, each with its Node unless a taint keeps pods off that.
    fn purchases(&self, pool: Option<&str>) -> Vec<(Purchase<'_>, Option<&Node>)> {
        let nodes = NodeIndex::new(&self.snapshot.nodes);
        let unused = tainted::unused_nodes(self.snapshot);
        let claims = self.snapshot.claims.iter();
        claims
            .filter(|claim| pool.is_none() || claim.pool() == pool)
            .map(|claim| {
                let node = nodes.of_claim(claim).map(|it| &**it);
                let is_usable = !unused.contains_key(&*claim.name_any());
                (Purchase::of(claim), node.filter(|_| is_usable))
            })
            .collect()
    }

    /// Backs off the pool. A node that failed after joining does so only if the pool is the
    /// likeliest cause.
    fn blame_pool(
        &self,
        failures: &mut PoolFailures,
        purchase: &Purchase,
        kind: FailureKind,
        cause: &Cause,
    ) {
        let (settings, now) = (self.settings, self.now);
        let FailureKind::Died { at, age } = kind else {
            return failures.back_off(purchase, cause, None, settings, now);
        };
        let peers = self.purchases(purchase.claim.pool());
        let survivors = peers.iter().filter(|(peer, node)| {
            peer.planned >= purchase.planned && peer.healthy_for(*node, now) >= Some(age)
        });
        if failures.count_death(at, survivors.count(), settings) {
            let healthy = age.saturating_mul(2).max(settings.launch_backoff);
            let condition = ProbeCondition {
                planned_from: purchase.planned,
                healthy_seconds: healthy
                    .min(settings.node_probation)
                    .as_secs()
                    .saturating_add(1),
            };
            failures.back_off(purchase, cause, Some(condition), settings, now);
        }
    }

    /// Whether the other claims that `count` are enough to fill the claim's reservation.
    fn is_past_quantity(&self, claim: &NodeClaim, count: impl Fn(&NodeClaim) -> bool) -> bool {
        reservation_of(claim).is_some_and(|own| {
            let others = self.snapshot.claims.iter().filter(|other| {
                other.metadata.name != claim.metadata.name
                    && reservation_of(other).as_ref() == Some(&own)
                    && count(other)
            });
            others.count() >= reserved::quantity(&own, &self.snapshot.classes)
        })
    }

    /// Whether a second VM family has run out in the avoidance's zone. GPU sizes do not count,
    /// since they run out too often to say anything about the others.
    fn is_sold_out(&self, avoidance: &Avoidance, unavailable: &Unavailable) -> bool {
        let family = |avoidance: &Avoidance| {
            let size = self
                .catalog
                .size(&avoidance.tried.size)
                .filter(|size| size.gpus == 0)?;
            let allocation = [
                Reason::ZonalAllocationFailure,
                Reason::AllocationFailure,
                Reason::OverconstrainedZonalAllocationFailure,
                Reason::OverconstrainedAllocationFailure,
            ];
            allocation
                .contains(&avoidance.reason)
                .then_some(&size.family)
        };
        let Some(own) = family(avoidance) else {
            return false;
        };
        unavailable.active(self.now).any(|other| {
            (other.zones, other.capacity_type) == (avoidance.zones, avoidance.capacity_type)
                && other.group.is_none()
                && family(other).is_some_and(|family| family != own)
        })
    }
}

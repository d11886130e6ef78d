//! Computes the gauges that describe the cluster: claims, costs, waits, quota, ceilings and orphans.

pub mod karpenter;

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;

use super::Context;
use crate::api::conditions::READY;
use crate::api::record::Record;
use crate::api::{CapacityType, OfferingKey};
use crate::catalog::{Avoidance, Sizes, Zones};
use crate::cluster::Cluster;
use crate::controllers::nodeclaim::decide::stage::stage;
use crate::controllers::pricing::decide::billed;
use crate::scheduling::{ClaimQuotes, Market, ceilings};
use crate::telemetry::state;
use crate::telemetry::state::{
    BufferUse, ClaimGauge, ClaimPhase, ClusterState, CommitmentUse, PoolState, QuotaUse,
    UnavailableOffering, Wait, WaitingOperation,
};

/// Small clusters are summed up this often; every 250 claims add as much again.
const INTERVAL: Duration = Duration::from_secs(1);

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    loop {
        let turn = crate::telemetry::health::turn("report");
        let now = Timestamp::now();
        let summary = summarize(&ctx, now);
        state::publish(&summary);
        drop(turn);
        tokio::time::sleep(INTERVAL.mul_f64(1.0 + summary.claims.len() as f64 / 250.0)).await;
    }
}

/// Publishes only the pools, so that a follower's counters exist at zero before it takes over.
pub async fn stand_by(cluster: &Cluster) {
    loop {
        state::publish(&ClusterState {
            pools: pools(cluster),
            ..ClusterState::default()
        });
        tokio::time::sleep(5 * INTERVAL).await;
    }
}

fn pools(cluster: &Cluster) -> Vec<PoolState> {
    let pools = cluster
        .pools
        .all()
        .into_iter()
        .filter(|pool| pool.class_ref().is_ours());
    let state = pools.map(|pool| PoolState {
        name: pool.name_any(),
        ready: pool.conditions().is_true(READY),
        replicas: pool
            .spec
            .replicas
            .and_then(|replicas| replicas.try_into().ok()),
    });
    state.collect()
}

fn summarize(ctx: &Context, now: Timestamp) -> ClusterState {
    let (market, counts) = (ctx.market(), ctx.shared.orphans.get());
    let stored = ctx.stored.read();
    let usages = market.iter().flat_map(|market| market.quota.usages());
    let (claims, unread) = (ctx.cluster.claims.all(), Market::default());
    let priced = market.as_ref().unwrap_or(&unread);
    let bill = ClaimQuotes::new(priced, &ctx.cluster.pools.all(), &ctx.cluster.classes.all())
        .bill(billed(&claims));
    let commitments = priced.commitments.terms.iter().zip(&bill.coverage.used);
    let mut summary = ClusterState {
        commitments: commitments
            .map(|(terms, used)| CommitmentUse {
                name: terms.name.clone(),
                unit: terms.unit(),
                amount: terms.amount,
                used: *used,
            })
            .collect(),
        buffers: (stored.buffers.iter())
            .map(|(name, room)| BufferUse {
                name: name.clone(),
                pods: room.pods,
                ready: room.ready,
                price: room.price_per_hour,
            })
            .collect(),
        pools: pools(&ctx.cluster),
        claims: Vec::new(),
        boots: Vec::new(),
        waits: [ctx.shared.demand.waits(), ctx.shared.shortfalls.waits()].concat(),
        unavailable: stored.unavailable.active(now).map(avoided).collect(),
        backing_off: (ctx.cluster.pools.all().iter())
            .filter_map(|pool| {
                let cause = stored.backoffs.cause(&pool.name_any(), now)?;
                Some((pool.name_any(), cause.reason))
            })
            .collect(),
        quota: usages
            .map(|usage| QuotaUse {
                name: usage.name.clone(),
                used: usage.used.max(0).unsigned_abs(),
                limit: usage.limit.max(0).unsigned_abs(),
            })
            .collect(),
        ceilings: market
            .iter()
            .flat_map(|market| ceilings(ctx, market))
            .collect(),
        orphans: counts.orphans,
        orphan_collection_halted: counts.halted,
        unclaimed_nodes: counts.unclaimed_nodes,
        missing_crds: counts.missing_crds,
        stale: ctx.cluster.is_stale(),
    };
    for claim in claims
        .iter()
        .filter(|claim| claim.spec.node_class_ref.is_ours())
    {
        let offering = OfferingKey::from_labels(claim.labels());
        let stage = stage(claim);
        let operation = if claim.is_deleting() {
            WaitingOperation::Delete
        } else {
            WaitingOperation::Provision
        };
        if matches!(
            stage.phase,
            ClaimPhase::Registering | ClaimPhase::Initializing
        ) {
            let pool = claim.pool().unwrap_or_default().to_owned();
            let kind = stage.waits_for.as_ref().map(|cause| (pool, cause.reason));
            let accepted = Record::read(claim.annotations()).accepted;
            summary.boots.extend(kind.zip(accepted));
        }
        summary.waits.extend(stage.waits_for.map(|cause| Wait {
            operation,
            reason: cause.reason,
            since: stage.since,
        }));
        let price = bill.price(&claim.name_any()).unwrap_or_default();
        summary.claims.push(ClaimGauge {
            pool: claim.pool().unwrap_or_default().to_owned(),
            phase: stage.phase,
            spot: offering
                .as_ref()
                .is_some_and(|offering| offering.capacity_type == CapacityType::Spot),
            price: price.hourly(),
            parts: [price.vm, price.disk, price.prepaid],
        });
    }
    summary
}

fn ceilings(ctx: &Context, market: &Market) -> Vec<state::CeilingUse> {
    let classes = ctx.cluster.classes.all();
    let uses = market.ceilings.all().iter().map(|ceiling| {
        let (limit, left) = ceilings::in_nodes(ceiling, &classes, &market.facts);
        state::CeilingUse {
            ceiling: (&ceiling.scope).into(),
            name: ceiling.name.clone(),
            limit,
            left,
        }
    });
    uses.collect()
}

fn avoided(avoidance: &Avoidance) -> UnavailableOffering {
    UnavailableOffering {
        size: match &avoidance.sizes {
            Sizes::One(size) => Some(size.clone()),
            Sizes::Family { family, .. } => Some(family.to_string()),
            Sizes::All => None,
        },
        zone: match avoidance.zones {
            Zones::One(zone) => Some(zone.to_string()),
            Zones::Zonal => Some("zonal".into()),
            Zones::All => None,
        },
        capacity_type: avoidance.capacity_type.map(|kind| kind.to_string()),
        reason: avoidance.reason,
        until: avoidance.until,
    }
}

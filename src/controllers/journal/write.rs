//! Writes the journal's ConfigMaps, each part on its own, trying for as long as it takes.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Context as _;
use itertools::Itertools;
use jiff::Timestamp;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, Patch, PatchParams};

use super::contents::{fetch_map, fetch_pending};
use super::format::{Entry, PENDING, Ring, SEGMENT_BYTES, Segment, pack};
use super::observe;
use super::wait::PodWait;
use crate::arm::Backoff;
use crate::controllers::Context;
use crate::controllers::disruption::decide::MoveReport;
use crate::telemetry::controller::{self as health, PassResult};

pub(super) const NAME: &str = "journal";
/// The least time between two writes of one ConfigMap, in which further changes gather.
const GATHER: Duration = Duration::from_secs(1);
/// The pending waits are written whole, so with many of them they are written less often.
const GATHER_PER_WAIT: Duration = Duration::from_millis(2);
/// Of more pending pods, those that have waited longest are stored.
const MOST_PENDING: usize = 5000;

pub(super) async fn nodes(ctx: &Context, api: &Api<ConfigMap>) -> anyhow::Result<()> {
    let (head, known) = until_done(|| find_head(api, Ring::Nodes)).await;
    let both = tokio::try_join!(append(ctx, api, Ring::Nodes, head), copy_moves(ctx, known));
    both.map(drop)
}

pub(super) async fn ended_waits(ctx: &Context, api: &Api<ConfigMap>) -> anyhow::Result<()> {
    let (head, _) = until_done(|| find_head(api, Ring::Waits)).await;
    append(ctx, api, Ring::Waits, head).await
}

pub(super) async fn pending_waits(ctx: &Context, api: &Api<ConfigMap>) -> anyhow::Result<()> {
    let (journal, mut stored) = (&ctx.shared.journal, until_done(|| fetch_pending(api)).await);
    (stored.iter().cloned()).for_each(|wait| observe::resume(ctx, wait));
    loop {
        let waits = {
            let waits = journal.waits.lock();
            let oldest = waits.all().sorted_by_key(|wait| wait.since);
            oldest.take(MOST_PENDING).cloned().collect_vec()
        };
        if waits != stored {
            stored = until_done(|| store_pending(api, waits.clone())).await;
            tokio::time::sleep(GATHER + GATHER_PER_WAIT.mul_f64(stored.len() as f64)).await;
        }
        journal.waits_changed.notified().await;
    }
}

async fn store_pending(api: &Api<ConfigMap>, waits: Vec<PodWait>) -> anyhow::Result<Vec<PodWait>> {
    let packing = tokio::task::spawn_blocking(|| {
        let mut count = waits.len();
        loop {
            let lines = waits[..count]
                .iter()
                .map(|it| Entry::Wait(it.clone()).line());
            match pack(lines)? {
                packed if packed.len() <= 2 * SEGMENT_BYTES => return anyhow::Ok((packed, waits)),
                _ => count /= 2,
            }
        }
    });
    let (packed, waits) = packing.await??;
    store(
        api,
        PENDING,
        &Segment {
            sequence: 0,
            packed,
        },
    )
    .await?;
    Ok(waits)
}

type MoveKey = (Timestamp, String);

fn key(report: &MoveReport) -> MoveKey {
    let first = report.leaving.first().map(|moved| moved.claim.clone());
    (report.decided, first.unwrap_or_default())
}

/// The segment to add to, and the moves that the ring holds.
async fn find_head(
    api: &Api<ConfigMap>,
    ring: Ring,
) -> anyhow::Result<(Segment, HashSet<MoveKey>)> {
    let (mut head, mut moves) = (Segment::default(), HashSet::new());
    for name in ring.names() {
        let Some(mut segment) = fetch_map(api, &name).await?.and_then(Segment::read) else {
            continue;
        };
        let mut is_whole = true;
        for entry in segment.entries() {
            is_whole &= entry.is_some();
            if let Some(Entry::Move(report)) = entry {
                moves.insert(key(&report));
            }
        }
        // Nothing can be read past a damaged gzip member.
        if !is_whole {
            segment.turn();
        }
        if (segment.sequence, segment.packed.len()) >= (head.sequence, head.packed.len()) {
            head = segment;
        }
    }
    Ok((head, moves))
}

async fn append(
    ctx: &Context,
    api: &Api<ConfigMap>,
    ring: Ring,
    mut head: Segment,
) -> anyhow::Result<()> {
    loop {
        let (lines, has_more) = ctx.shared.journal.take(ring).await;
        head.append(&pack(lines)?);
        let name = ring.name(head.sequence);
        until_done(|| store(api, &name, &head)).await;
        if !has_more {
            tokio::time::sleep(ctx.cluster.scaled_delay(GATHER)).await;
        }
    }
}

/// Copies each move from the stored state, which keeps only the latest. That includes those stored
/// by a release that had no journal.
async fn copy_moves(ctx: &Context, mut known: HashSet<MoveKey>) -> anyhow::Result<()> {
    let mut changes = ctx.stored.changes();
    loop {
        let state = changes.borrow_and_update().clone();
        for report in state.disruption.reports() {
            if !known.contains(&key(report)) {
                ctx.shared.journal.record(&Entry::Move(report.clone()));
            }
        }
        known = state.disruption.reports().map(key).collect();
        changes.changed().await?;
    }
}

async fn store(api: &Api<ConfigMap>, name: &str, segment: &Segment) -> anyhow::Result<()> {
    let params = PatchParams::apply("windlass/journal").force();
    let map = Patch::Apply(segment.config_map(name));
    let stored = api.patch_metadata(name, &params, &map).await;
    stored
        .map(drop)
        .with_context(|| format!("writing ConfigMap {name}"))
}

async fn until_done<T, F: Future<Output = anyhow::Result<T>>>(step: impl Fn() -> F) -> T {
    let mut backoff = Backoff::new(Duration::from_secs(1), Duration::from_secs(30));
    loop {
        let started = Instant::now();
        match step().await {
            Ok(done) => {
                health::reconciled(NAME, PassResult::Success, started.elapsed());
                return done;
            }
            Err(error) => {
                health::reconciled(NAME, PassResult::Error, started.elapsed());
                tracing::warn!(error = format!("{error:#}"), "could not keep the journal");
            }
        }
        tokio::time::sleep(backoff.next_wait()).await;
    }
}

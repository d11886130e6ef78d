//! How the other controllers ask for a claim, and for its removal.

use jiff::Timestamp;
use kube::ResourceExt;
use rand::seq::IndexedRandom;

use super::ceilings::{Admission, CeilingReached};
use super::tags;
use crate::api::record::{self, Cause, Record};
use crate::api::{NodeClaim, Reason, TERMINATION_FINALIZER, annotations};
use crate::catalog::ClusterFacts;
use crate::cluster::events::Subject;
use crate::cluster::write;
use crate::controllers::provisioning::outcomes;
use crate::controllers::{Context, journal};
use crate::provider::template;
use crate::scheduling::Launch;
use crate::telemetry::{TraceContext, lifecycle};

/// How many claims one controller creates or deletes at a time.
pub const WRITES_AT_ONCE: usize = 48;
/// Kubernetes's alphabet for generated names, which spells no words.
const SUFFIX: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";

/// Takes an unused name for a new claim of this pool.
pub fn new_name(ctx: &Context, pool: &str) -> String {
    loop {
        let suffix: String = (0..5)
            .filter_map(|_| SUFFIX.choose(&mut rand::rng()))
            .map(|&c| char::from(c))
            .collect();
        let name = format!("{pool}-{suffix}");
        if ctx.cluster.claims.get(&name).is_none() && ctx.shared.fresh_claims.take(&name) {
            return name;
        }
    }
}

/// Creates a launch's claim, named by [`new_name`], already prepared and in one write. `record`
/// holds the times that led up to it. If the write is refused, the pool backs off.
pub async fn create(
    ctx: &Context,
    mut claim: NodeClaim,
    launch: &Launch,
    record: Record,
) -> anyhow::Result<NodeClaim> {
    let name = claim.name_any();
    let id = ctx.machines_pool.machine(&template::name(&name))?;
    claim.finalizers_mut().push(TERMINATION_FINALIZER.into());
    let record = Record {
        prepared: Some(Timestamp::now()),
        price: Some(launch.price.before_commitments()),
        disk_price: Some(launch.price.disk),
        ..record
    };
    claim.annotations_mut().extend([
        (annotations::MACHINE_ID.into(), id.to_string()),
        (record::OFFERING.into(), launch.offering.to_string()),
        (
            record::TRACEPARENT.into(),
            TraceContext::start().to_string(),
        ),
        (record::ANNOTATION.into(), record.encode()),
    ]);
    let tags = tags::wanted(ctx, &claim).map(|tags| template::Applied::of(&tags).annotation());
    claim.annotations_mut().extend(tags);
    let _admission = admit(ctx, &claim).map_err(|cause| {
        ctx.shared.fresh_claims.release(&name);
        CeilingReached(cause)
    })?;
    let created = ctx.writer.create(&claim).await.inspect_err(|error| {
        ctx.shared.fresh_claims.release(&name);
        if let Some(mut cause) = write::refusal(error) {
            cause.message = cause.message.replace(&name, "(new)");
            outcomes::failed(ctx, &claim, &cause, None);
            journal::observe::claim_refused(ctx, &claim, &cause);
            if let Some(pool) = ctx.cluster.pools.get(&launch.pool) {
                ctx.events
                    .warning(Subject::of(&*pool), cause.reason.as_str(), cause.message);
            }
        }
    })?;
    lifecycle::created(&lifecycle::ClaimLabels::new(&created.metadata, None));
    Ok(created)
}

/// Counts a claim that is about to be given its size against the cluster's ceilings.
pub(super) fn admit<'a>(ctx: &'a Context, claim: &NodeClaim) -> Result<Admission<'a>, Cause> {
    let (region, shared) = (ctx.provider.catalog().borrow().clone(), &ctx.shared);
    let facts = region
        .as_ref()
        .map(|region| -> &ClusterFacts { &region.facts });
    shared
        .ceilings
        .admit(claim, &ctx.cluster, &shared.subnets, facts)
}

/// Deletes a claim, having stored why. It fails if the claim has changed since it was read, and
/// does nothing if a pause has begun since.
pub async fn remove(ctx: &Context, claim: &NodeClaim, cause: Cause) -> anyhow::Result<()> {
    if cause.reason != Reason::SpotEviction && ctx.is_paused(claim) {
        return Ok(());
    }
    let record = Record {
        removal: Some(cause),
        ..Record::read(claim.annotations())
    };
    let mut explained = claim.clone();
    explained
        .annotations_mut()
        .insert(record::ANNOTATION.into(), record.encode());
    match ctx.writer.update(claim, &explained).await {
        // The machine must go even if the reason cannot be stored.
        Err(error) if write::refusal(&error).is_none() => Err(error),
        _ => ctx.writer.delete(claim).await,
    }
}

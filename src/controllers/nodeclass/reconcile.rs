//! One pass over one AKSNodeClass: observe, decide, carry out, report. It chooses nothing.

use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::ResourceExt;
use tokio::time::Instant;

use super::decide::{self, Deletion};
use super::sources::{Sources, claims_of};
use crate::api::{AksNodeClass, ConditionStatus};
use crate::cluster::events::Subject;
use crate::cluster::queue::ReconcileResult;
use crate::controllers::{Context, crds};
use crate::scheduling::Market;

/// How often to look whether the cluster has been read from Azure yet.
const UNTIL_MARKET: Duration = Duration::from_millis(100);
/// How soon to try again after the installed CRD could not be read.
const UNTIL_CRD: Duration = Duration::from_secs(5);

pub(super) async fn reconcile(
    ctx: Arc<Context>,
    sources: Arc<Sources>,
    name: String,
) -> ReconcileResult {
    let Some(old) = ctx.cluster.classes.get(&name) else {
        return Ok(None);
    };
    if old.is_deleting() {
        return release(&ctx, &old).await;
    }
    let Some(market) = ctx.market() else {
        return Ok(Some(UNTIL_MARKET));
    };
    let mut wake = Instant::now() + Duration::from_secs(3600);
    let new = judge(&ctx, &sources, &old, &market, &mut wake).await;
    let stored = ctx.writer.update(&*old, &new).await?;
    announce(&ctx, &old, &stored);
    stamp(&ctx, &stored).await?;
    Ok(Some(wake.saturating_duration_since(Instant::now())))
}

/// The class as it should be stored. `wake` is lowered to the time at which to judge it again.
pub(in crate::controllers) async fn judge(
    ctx: &Context,
    sources: &Sources,
    class: &AksNodeClass,
    market: &Market,
    wake: &mut Instant,
) -> AksNodeClass {
    let unknown = ctx.judge_unknown::<AksNodeClass>(class.spec.unknown_fields());
    let unknown_fields = match unknown.await {
        Ok(verdict) => verdict.into(),
        Err(error) => {
            *wake = Instant::now() + UNTIL_CRD;
            decide::Lookup {
                value: None,
                error: Some(error.to_string()),
            }
        }
    };
    let region = (&*market.catalog, &market.facts);
    let inputs = sources.inputs(class, region, unknown_fields, wake);
    decide::updated(class, &inputs, Timestamp::now())
}

/// Puts the hash on the class, and on claims that another controller stamped. Claims come first:
/// until they are all done, the class's old stamp tells which of them were out of date.
async fn stamp(ctx: &Context, class: &AksNodeClass) -> anyhow::Result<()> {
    let mut outcome = Ok(());
    for claim in claims_of(&ctx.cluster, &class.name_any()) {
        if let Some(restamped) = decide::restamp(&claim, class) {
            outcome = outcome.and(ctx.writer.update(&*claim, &restamped).await.map(drop));
        }
    }
    outcome?;
    let mut stamped = class.clone();
    let stamps = class
        .hash_annotations()
        .map(|(key, value)| (key.to_owned(), value));
    stamped.annotations_mut().extend(stamps);
    ctx.writer.update(class, &stamped).await.map(drop)
}

async fn release(ctx: &Context, class: &AksNodeClass) -> ReconcileResult {
    let claims = claims_of(&ctx.cluster, &class.name_any());
    let crd = match claims.is_empty() {
        true => None,
        false => Some(crds::read::<AksNodeClass>(&ctx.client).await?),
    };
    match decide::deletion(class, &claims, crd) {
        Deletion::Wait(why) => {
            ctx.events
                .normal(Subject::of(class), "WaitingOnNodeClaimTermination", why)
        }
        Deletion::Release(released) => _ = ctx.writer.update(class, &released).await?,
        Deletion::Done => {}
    }
    Ok(None)
}

/// Publishes an event for each condition that has changed, and logs a change of images.
fn announce(ctx: &Context, old: &AksNodeClass, new: &AksNodeClass) {
    for condition in new.conditions().iter() {
        let before = old
            .conditions()
            .get(&condition.type_)
            .map(|before| before.status);
        let (subject, type_) = (Subject::of(new), &condition.type_);
        match condition.status {
            status if Some(status) == before => {}
            ConditionStatus::True => ctx
                .events
                .normal(subject, type_, format!("{type_} is True")),
            ConditionStatus::False => ctx.events.warning(
                subject,
                type_,
                format!("{}: {}", condition.reason, condition.message),
            ),
            ConditionStatus::Unknown => {}
        }
    }
    if let Some(best) = new
        .images()
        .first()
        .filter(|_| new.images() != old.images())
    {
        tracing::info!(
            nodeclass = new.name_any(),
            image = best.id,
            "node images changed"
        );
    }
}

//! What a reader of a plan should know beside it: objects that had no effect, and doubtful prices.

use itertools::Itertools;
use kube::ResourceExt;

use super::edit::{Action, Edit};
use super::manifests::{Release, schema};
use crate::catalog::PriceSource;
use crate::controllers::pricing::decide::commitment_fault;
use crate::model::{Snapshot, buffer};
use crate::scheduling::{Launch, Market};

pub fn ignored(snapshot: &Snapshot, market: &Market) -> Vec<String> {
    let overlays = (market.overlays.refused.iter())
        .map(|(name, why)| ("NodeOverlay", name.clone(), why.message.clone()));
    let commitments = (snapshot.commitments.iter()).filter_map(|it| {
        Some((
            "Commitment",
            it.name_any(),
            commitment_fault(it, market)?.message,
        ))
    });
    let buffers = buffer::resolve(&snapshot.buffers, &snapshot.workloads, &snapshot.admission);
    let buffers = (buffers.into_iter())
        .filter_map(|(it, result)| Some(("CapacityBuffer", it.key(), result.err()?.message)));
    let all = overlays.chain(commitments).chain(buffers);
    all.map(|(kind, name, why)| format!("{kind} {name} is ignored: {why}"))
        .collect()
}

pub fn doubtful_prices(launches: &[Launch]) -> Vec<String> {
    let remarks = launches.iter().filter_map(|launch| {
        let remark = match launch.price_source {
            PriceSource::Listed => return None,
            PriceSource::OnDemandCeiling => {
                "spot is counted at the on-demand price, for want of its own"
            }
            PriceSource::Estimated | PriceSource::Unlisted => "the price is an estimate",
        };
        Some((remark, &launch.offering.size))
    });
    let by_remark = remarks.unique().into_group_map().into_iter().sorted();
    by_remark
        .map(|(remark, sizes)| format!("{}: {remark}", sizes.iter().join(", ")))
        .collect()
}

/// What running pods show that their templates do not, and pods that no rollout will replace.
pub fn injected(releases: &[Release]) -> Vec<String> {
    let mut notes = Vec::new();
    for release in releases {
        let (name, kept) = (&release.workload, release.pace.kept);
        if !release.injected.is_zero() && release.added + release.replaced.len() > 0 {
            let amounts = release.injected.to_quantities().into_iter();
            let amounts = amounts
                .map(|(name, it)| format!("{name} {}", it.0))
                .join(", ");
            notes.push(format!(
                "{name}: its pods ask for {amounts} more than their template, as if a webhook added it. New pods are taken to do the same"
            ));
        }
        notes.extend((kept > 0).then(|| {
            format!("{name}: {kept} of its pods keep the old template, since it does not replace them by itself")
        }));
    }
    notes
}

/// What the manifests do that a plan leaves out, since it shows only the nodes to buy in the end.
pub fn beyond_a_plan(releases: &[Release], edits: &[Edit]) -> Vec<String> {
    let rolled = releases.iter().filter(|it| !it.replaced.is_empty());
    let rolled = rolled.map(|it| {
        let (name, pods) = (&it.workload, it.replaced.len());
        let counted = match it.has_new_shape {
            true => "are counted as they will be once it has replaced them all",
            false => "are replaced by pods that ask the same of their nodes",
        };
        format!(
            "{name}: {pods} of its pods {counted}. A rollout goes in steps, so it may buy other or more nodes, and leave some empty: see `windlass diff`"
        )
    });
    let edited =
        (edits.iter()).filter(|it| it.action == Action::Changed && schema::is_custom(&it.kind));
    let edited = edited.map(|Edit { kind, name, .. }| {
        format!("{kind} {name} changes. A plan leaves out the nodes that this replaces or removes: see `windlass diff`")
    });
    rolled.chain(edited).collect()
}

//! `windlass plan`: the nodes that some pods need, worked out without changing anything.

mod document;
pub(super) mod edit;
#[cfg(test)]
mod fuzz;
mod input;
mod lines;
pub mod manifests;
pub(super) mod notes;
mod report;
pub mod sizes;
pub(super) mod sources;
#[cfg(test)]
mod tests;
mod text;
mod value;

use std::sync::Arc;

use anyhow::{Result, ensure};
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use report::PlanReport;
use sources::{Gathered, Sources};

use super::output::Output;
use crate::api::text::line;
use crate::catalog::ceilings::Footprint;
use crate::controllers::nodepool;
use crate::model::Snapshot;
use crate::scheduling::{
    MAX_STATIC_NODES, Market, Options, Placement, Plan, provision, static_pool_launches,
};

#[derive(clap::Args)]
pub struct Args {
    /// Start from the cluster in your kubeconfig. This is the default when no file is given
    #[arg(long)]
    live: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    sources: Sources,
}

/// Returns the report. Notes go to standard error as well, so that nobody misses them in a pipe.
pub async fn run(mut args: Args) -> Result<String> {
    let (has_files, has_skus) = (!args.sources.files.is_empty(), args.sources.skus.is_some());
    let live = args.live || !(has_files || has_skus);
    ensure!(
        live || has_skus,
        "give --skus FILE to plan offline, or --live to add the manifests to the cluster as it is"
    );
    ensure!(
        live || has_files,
        "give manifests with -f FILE, or --live to plan for the cluster's pending pods"
    );
    let Gathered {
        manifests,
        edits,
        view,
        mut market,
        options,
        mut notes,
    } = args.sources.gather(live).await?;
    let now = Timestamp::now();
    let (mut snapshot, releases) =
        (manifests.release(view.snapshot, now)).map_err(anyhow::Error::msg)?;
    notes.extend(notes::injected(&releases));
    notes.extend(notes::beyond_a_plan(&releases, &edits));
    (args
        .sources
        .complete(&mut snapshot, &mut market, &mut notes))
    .await?;
    tokio::task::spawn_blocking(move || {
        let region = market.catalog.region.clone();
        let plan = plan(&snapshot, market, &options, now, &mut notes)?;
        for note in &notes {
            eprintln!("note: {}", line(note));
        }
        args.output.render(&PlanReport::new(&plan, &region, notes))
    })
    .await?
}

/// Plans the nodes of static pools first, and then those for the pods that do not fit on them.
fn plan(
    snapshot: &Snapshot,
    mut market: Market,
    options: &Options,
    now: Timestamp,
    notes: &mut Vec<String>,
) -> Result<Plan> {
    let mut snapshot = snapshot.clone();
    snapshot.prepare(&options.settings.scheduler_config);
    market.set_prices(&snapshot, now);
    notes.extend(notes::ignored(&snapshot, &market));
    let mut static_nodes = std::collections::BTreeMap::new();
    for pool in snapshot
        .pools
        .clone()
        .iter()
        .filter(|pool| !pool.is_deleting())
    {
        let name = pool.name_any();
        if !pool.class_ref().is_ours() {
            notes.push(format!(
                "pool {name} is ignored: its class is no AKSNodeClass"
            ));
            continue;
        }
        let (has, wanted) = nodepool::decide::headcount(pool, &snapshot.claims).unwrap_or_default();
        let lacking = wanted.saturating_sub(has);
        ensure!(
            static_nodes.len().saturating_add(lacking) <= MAX_STATIC_NODES,
            "NodePool {name}: spec.replicas: static pools ask for more than {MAX_STATIC_NODES} nodes"
        );
        if lacking == 0 {
            continue;
        }
        let (launches, lack) =
            static_pool_launches(pool, lacking, &snapshot, &market, options, now);
        notes.extend(lack.map(|lack| {
            format!(
                "pool {name} gets {} of the {lacking} nodes that it lacks: {}",
                launches.len(),
                lack.message
            )
        }));
        let class = (snapshot.classes.iter()).find(|it| it.name_any() == pool.class_ref().name);
        if let Some(node) = class.map(|class| Footprint::of_class(class, &market.facts)) {
            market.ceilings.charge(&node, launches.len() as i64);
        }
        let names = (static_nodes.len()..).map(|number| format!("{name} (new {number:06})"));
        let named = names.zip(launches).collect_vec();
        let claims = named.iter().map(|(claim, it)| it.claim(pool, claim).into());
        snapshot.claims.extend(claims);
        let reserved = crate::catalog::reserved::holders(&snapshot.claims, &snapshot.classes);
        for (claim, launch) in named {
            let size = market.catalog.size(&launch.offering.size);
            if let Some(size) = size.filter(|_| !reserved.contains(&claim)) {
                market
                    .quota
                    .charge(&size.family, size.vcpus, launch.offering.capacity_type);
            }
            static_nodes.insert(claim, launch);
        }
    }
    let mut plan = provision(&snapshot, &market, options, now);
    let mut is_elsewhere = |placed: &Placement| {
        let Some(launch) = placed
            .claim
            .as_ref()
            .and_then(|claim| static_nodes.get_mut(claim))
        else {
            return true;
        };
        launch.requests += &placed.pod.shape.requests;
        match placed.pod.buffer() {
            Some(_) => launch.buffer_pods.push(Arc::clone(&placed.pod)),
            None => launch.pods.push(Arc::clone(&placed.pod)),
        }
        false
    };
    plan.placed.retain(&mut is_elsewhere);
    plan.buffered.retain(is_elsewhere);
    plan.launches.extend(static_nodes.into_values());
    notes.extend(notes::doubtful_prices(&plan.launches));
    Ok(plan)
}

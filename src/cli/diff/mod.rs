//! `windlass diff`: what applying some manifests will do to the nodes.
//!
//! The cluster's future is [forecast](forecast) twice, with the edit and without it. What only the
//! first has is the edit's doing.

mod changes;
mod forecast;
mod notes;
mod report;
#[cfg(test)]
mod tests;
mod text;

use anyhow::{Result, anyhow, ensure};
use jiff::Timestamp;

use self::forecast::{Fleet, Forecast, Start};
use self::report::DiffReport;
use super::output::Output;
use super::plan::edit::Edit;
use super::plan::sources::{Gathered, Sources};
use crate::controllers::FeatureGates;

#[derive(clap::Args)]
#[command(mut_arg("files", |arg| arg.required(true)))]
pub struct Args {
    #[command(flatten)]
    output: Output,
    /// The daemon's feature gates, if you have set any
    #[arg(long, env, default_value = "", hide_default_value = true)]
    feature_gates: FeatureGates,
    #[command(flatten)]
    sources: Sources,
}

pub async fn run(mut args: Args) -> Result<String> {
    let Gathered {
        mut manifests,
        edits,
        view,
        market,
        options,
        mut notes,
    } = args.sources.gather(true).await?;
    ensure!(
        !view.no_machines,
        "windlass runs only agent pools in this cluster, and those have no preview"
    );
    let generated = manifests.drop_generated();
    notes.extend(
        (generated > 0).then(|| {
            format!("{generated} of the objects are left out, since controllers make them")
        }),
    );
    let now = Timestamp::now();
    let staged = manifests.stage(view.snapshot.clone(), now);
    let (snapshot, releases) = staged.map_err(anyhow::Error::msg)?;
    let mut before = Start {
        snapshot: view.snapshot,
        releases: Vec::new(),
        market,
        options,
        history: view.stored.disruption,
        gates: args.feature_gates,
        now,
    };
    let mut after = Start {
        snapshot,
        releases,
        ..before.clone()
    };
    for (start, notes) in [(&mut before, &mut Vec::new()), (&mut after, &mut notes)] {
        (args
            .sources
            .complete(&mut start.snapshot, &mut start.market, notes))
        .await?;
    }
    let report = tokio::task::spawn_blocking(move || compare(before, after, edits, notes));
    args.output.render(&report.await??)
}

fn compare(
    mut before: Start,
    mut after: Start,
    edits: Vec<Edit>,
    mut notes: Vec<String>,
) -> Result<DiffReport> {
    before.prepare();
    after.prepare();
    let today = Fleet::of(&before.snapshot, &before.market);
    let (without, with) = std::thread::scope(|scope| {
        let without = scope.spawn(|| Forecast::of(&before, &today));
        let with = Forecast::of(&after, &today);
        (without.join(), with)
    });
    let without = without.map_err(|_| anyhow!("the forecast without the edit failed"))??;
    let with = with?;
    notes.extend(notes::on_edits(&edits, &before, &after));
    notes.extend(notes::on_forecasts(&without, &with));
    Ok(DiffReport::new(edits, &after, today, without, with, notes))
}

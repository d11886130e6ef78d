//! `windlass pause` and `windlass resume`.

use std::fmt;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::{Install, OrderArgs, UNCONFIRMED};
use crate::api::period::after;
use crate::api::setting;
use crate::cli::status::paused::Paused;
use crate::model::pause::{CONFIG_MAP, LONGEST_TEXT, scope_key};
use crate::model::{Pause, Pauses};

#[derive(clap::Args)]
pub struct PauseArgs {
    /// How long the pause lasts, from now
    #[arg(long = "for", value_name = "DURATION", default_value = "1h", value_parser = length, allow_hyphen_values = true)]
    length: Duration,
    /// Why, for whoever finds the pause
    #[arg(long, value_name = "TEXT", value_parser = reason)]
    reason: Option<String>,
    #[command(flatten)]
    order: OrderArgs,
}

#[derive(clap::Args)]
pub struct ResumeArgs {
    /// End the pause of every pool too
    #[arg(long, conflicts_with = "pool")]
    all: bool,
    #[command(flatten)]
    order: OrderArgs,
}

fn length(text: &str) -> Result<Duration, String> {
    setting::duration(text, Duration::from_secs(1)..=Duration::from_hours(30 * 24))
}

fn reason(text: &str) -> Result<String, String> {
    let fits = text.chars().count() <= LONGEST_TEXT;
    (fits.then(|| text.to_owned())).ok_or(format!("expected {LONGEST_TEXT} characters at most"))
}

#[derive(Serialize)]
struct Report {
    /// Whether the leader has said that it obeys.
    confirmed: bool,
    /// The pauses that the command ended or replaced.
    ended: Vec<Pause>,
    /// All that are now in force.
    #[serde(flatten)]
    paused: Paused,
    #[serde(skip)]
    is_resume: bool,
}

pub async fn pause(args: PauseArgs) -> Result<String> {
    let (order, pool) = (&args.order, args.order.pool.as_deref());
    let report = order.in_time(async {
        let install = Install::find(order).await?;
        install.check_pool(pool).await?;
        let (by, now) = (install.caller().await, Timestamp::now());
        let since = Timestamp::from_second(now.as_second())?;
        let pause = Pause {
            since: Some(since),
            until: Some(after(since, args.length)),
            by,
            reason: args.reason.clone().unwrap_or_default(),
            ..Pause::default()
        };
        let (key, entry) = (scope_key(pool), serde_json::to_string(&pause)?);
        change(&install, order, |own, _| own == key, Some((&key, entry))).await
    });
    order.output.render(&report.await?)
}

pub async fn resume(args: ResumeArgs) -> Result<String> {
    let order = &args.order;
    let report = order.in_time(async {
        let install = Install::find(order).await?;
        let ends = |_: &str, pause: &Pause| args.all || pause.pool == order.pool;
        let report = change(&install, order, ends, None).await?;
        // The pause of a pool that has been deleted can still be ended.
        if report.ended.is_empty() {
            install.check_pool(order.pool.as_deref()).await?;
        }
        Ok(report)
    });
    order.output.render(&report.await?)
}

/// Removes the entries that `ends` picks, and adds `new`.
async fn change(
    install: &Install,
    order: &OrderArgs,
    ends: impl Fn(&str, &Pause) -> bool,
    new: Option<(&str, String)>,
) -> Result<Report> {
    let map = install.maps.get_opt(CONFIG_MAP).await;
    let map = map.map_err(|error| install.explain(CONFIG_MAP, error))?;
    let mut pauses = Pauses::from_api(&map.unwrap_or_default());
    let mut ended = pauses.clone();
    ended.0.retain(|key, pause| ends(key, pause));
    let removed: Map<_, _> = ended
        .0
        .keys()
        .map(|key| (key.clone(), Value::Null))
        .collect();
    let (mut data, is_resume) = (removed.clone(), new.is_none());
    data.extend(new.map(|(key, entry)| (key.to_owned(), entry.into())));
    let mut confirmed = true;
    if !data.is_empty() {
        let patch = json!({"data": data, "binaryData": removed});
        pauses = Pauses::from_api(&install.write(CONFIG_MAP, patch).await?);
        let is_obeyed = |obeyed: &Pauses| {
            data.keys()
                .all(|key| obeyed.0.get(key) == pauses.0.get(key))
        };
        confirmed = install
            .confirm(CONFIG_MAP, order.wait, |state| is_obeyed(&state.pauses))
            .await?;
    }
    let now = Timestamp::now();
    Ok(Report {
        confirmed,
        ended: ended.in_force(now).cloned().collect(),
        paused: Paused::of(&pauses, now),
        is_resume,
    })
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for pause in &self.ended {
            match (self.is_resume, pause.until) {
                (true, _) => writeln!(f, "Ended the pause of {}.", pause.scope())?,
                (false, Some(until)) => {
                    writeln!(f, "Replaced a pause that was to end at {until:.0}.")?
                }
                (false, None) => writeln!(f, "Replaced a damaged pause.")?,
            }
        }
        if self.is_resume && self.ended.is_empty() {
            writeln!(f, "There was no such pause to end.")?;
        }
        write!(f, "{}", self.paused)?;
        if !self.is_resume {
            writeln!(
                f,
                "Launches, drains that have begun, Spot evictions and your own deletes go on."
            )?;
        }
        if !self.confirmed {
            writeln!(f, "{UNCONFIRMED}")?;
        }
        Ok(())
    }
}

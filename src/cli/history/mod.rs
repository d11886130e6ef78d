//! `windlass history`: the nodes bought and removed, the launches that failed, and the long waits.

mod happening;
mod report;
#[cfg(test)]
mod tests;

use jiff::Timestamp;

use self::happening::{Happening, happenings};
use self::report::HistoryReport;
use super::output::Output;
use super::view::{ClusterArgs, ClusterView};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    filter: Filter,
    /// How many of the latest rows the text shows. Its summary, and JSON, cover all
    #[arg(long, default_value_t = 40, value_name = "ROWS")]
    limit: usize,
    #[command(flatten)]
    source: ClusterArgs,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
struct Filter {
    /// A duration such as 12h or 7d, or a time such as 2026-12-01T22:00:00Z
    #[arg(long, default_value = "24h", value_parser = since)]
    since: Timestamp,
    /// Only this NodePool
    #[arg(long)]
    pool: Option<String>,
    /// Only this reason, Azure error code or kind of row, such as Drifted or LaunchFailed
    #[arg(long)]
    reason: Option<String>,
    /// Only what concerns a Deployment, StatefulSet, Job or bare pod: NAME or NAMESPACE/NAME
    #[arg(long)]
    workload: Option<String>,
}

pub async fn run(mut args: Args) -> anyhow::Result<String> {
    (args.source.with_journal, args.source.without_pods) = (true, true);
    let view = args.source.read().await?;
    args.output.render(&args.filter.report(&view, args.limit))
}

fn since(text: &str) -> Result<Timestamp, &'static str> {
    let ago = |span| {
        Timestamp::now()
            .checked_sub(span)
            .unwrap_or(Timestamp::UNIX_EPOCH)
    };
    (text.parse().ok())
        .or_else(|| humantime::parse_duration(text).ok().map(ago))
        .ok_or("write a duration such as 12h or 7d, or a time such as 2026-12-01T22:00:00Z")
}

impl Filter {
    fn report(&self, view: &ClusterView, limit: usize) -> HistoryReport {
        let mut all = happenings(view);
        all.retain(|it| it.time >= self.since);
        let (found, others): (Vec<_>, Vec<_>) = all.into_iter().partition(|it| self.admits(it));
        HistoryReport::new(view, self.since, found, others.len(), limit)
    }

    fn admits(&self, it: &Happening) -> bool {
        let what = it.what.to_string();
        let reasons = [
            Some(&it.reason),
            it.fallback_reason.as_ref(),
            it.code.as_ref(),
            Some(&what),
        ];
        (self.pool.as_ref()).is_none_or(|pool| it.pool.as_ref() == Some(pool))
            && (self.reason.as_ref()).is_none_or(|asked| {
                reasons
                    .iter()
                    .flatten()
                    .any(|it| it.eq_ignore_ascii_case(asked))
            })
            && (self.workload.as_ref())
                .is_none_or(|asked| it.workloads.keys().any(|key| is_workload(key, asked)))
    }
}

/// Whether `key`, a `namespace/name`, is the workload asked for, or one of a CronJob's Jobs. As
/// with kubectl, a kind may stand before the name.
fn is_workload(key: &str, asked: &str) -> bool {
    const KINDS: [&str; 7] = [
        "deployment",
        "deploy",
        "statefulset",
        "sts",
        "job",
        "cronjob",
        "pod",
    ];
    let (namespace, name) = key.split_once('/').unwrap_or(("", key));
    let (scope, asked) = asked.split_once('/').unwrap_or((namespace, asked));
    let kind = scope.split('.').next().unwrap_or_default();
    // A CronJob adds the minutes since 1970.
    let is_run = |run: &str| run.len() >= 8 && run.bytes().all(|it| it.is_ascii_digit());
    let cron_job = name.rsplit_once('-').filter(|(_, run)| is_run(run));
    (scope == namespace || KINDS.contains(&kind))
        && (name == asked || cron_job.is_some_and(|(cron_job, _)| cron_job == asked))
}

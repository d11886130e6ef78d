//! The dry run: says what would be launched and removed, and writes nothing.

pub mod decide;
mod statuses;

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::Instant;

use self::decide::{decide, obstacles};
use self::statuses::Statuses;
use super::Context;
use super::disruption::decide::{DisruptionInputs, PodEvents};
use super::disruption::with_inputs;
use super::nodeclass::Sources;
use crate::api::Reason;
use crate::telemetry::dry_run;
use crate::telemetry::dry_run::{DryRunAction, Obstacle};

/// Shorter than Karpenter's own batching, so that a pending pod is seen before it has a claim.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(500);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// How long the first report waits for Azure's answers about the classes.
const FIRST_ANSWERS: Duration = Duration::from_secs(10);

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let due = Arc::new(Notify::new());
    let listener = due.clone();
    ctx.cluster.on_change(move |_, _| listener.notify_one());
    ctx.provider.catalog().wait_for(Option::is_some).await?;
    let answered = due.clone();
    let sources = Sources::new(ctx.clone(), Arc::new(move || answered.notify_one()));
    let (mut logged, patient_until) = (HashSet::new(), Instant::now() + FIRST_ANSWERS);
    loop {
        let (started, shared) = (Instant::now(), ctx.clone());
        let mut wake = started + LONGEST_INTERVAL;
        let statuses = Statuses::judge(&ctx, &sources, &mut wake).await;
        if statuses.has_undecided_class() && started < patient_until {
            tokio::time::sleep(SHORTEST_INTERVAL).await;
            continue;
        }
        let (actions, obstacles) =
            tokio::task::spawn_blocking(move || pass(&shared, &statuses)).await?;
        let details = actions.iter().map(|action| &action.detail);
        let details = details.chain(obstacles.iter().map(|obstacle| &obstacle.detail));
        let before = std::mem::replace(&mut logged, details.cloned().collect());
        (actions.iter().filter(|it| !before.contains(&it.detail))).for_each(dry_run::announce);
        (obstacles.iter().filter(|it| !before.contains(&it.detail)))
            .for_each(dry_run::announce_obstacle);
        dry_run::publish(&actions, &obstacles);
        tokio::time::sleep(started.elapsed().saturating_mul(9).max(SHORTEST_INTERVAL)).await;
        _ = tokio::time::timeout_at(wake, due.notified()).await;
    }
}

fn pass(ctx: &Context, statuses: &Statuses) -> (Vec<DryRunAction>, Vec<Obstacle>) {
    let new_name = |pool: &str| format!("{pool}-new");
    with_inputs(ctx, &PodEvents::new(), &new_name, |inputs| {
        let mut inputs = DisruptionInputs {
            snapshot: &statuses.applied_to(inputs.snapshot),
            ..*inputs
        };
        // Beside AKS's own provisioner, the question is what windlass would do once that is off.
        if (ctx.provider.suspension()).is_some_and(|it| it.reason == Reason::RivalProvisioner) {
            inputs.switches.launches_suspended = false;
        }
        let (actions, left_out) = decide(&inputs, ctx.settings.feature_gates.static_capacity);
        (actions, obstacles(inputs.snapshot, &left_out))
    })
}

//! `windlass status`: pools and their cost, claims in flight, unschedulable pods, and avoided offerings.

mod declared;
pub(super) mod paused;

use std::fmt;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use self::declared::Declared;
use super::causes::{self, WaitingPod};
use super::output::{Output, excerpt, paragraph, span, table, wrapped_table};
use super::pools::AgentPoolsView;
use super::price::PriceParts;
use super::roll::{Roll, fallbacks, merge, rolls};
use super::view::{ClusterArgs, ClusterView};
use crate::api::conditions::READY;
use crate::api::{NodeClaim, NodePool, labels};
use crate::catalog::Avoidance;
use crate::controllers::nodeclaim::decide::stage::stage;
use crate::controllers::pricing::decide::billed;
use crate::model::join::NodeIndex;
use crate::telemetry::state::ClaimPhase;

/// Text lists this many of the oldest claims; JSON has them all.
const SHOWN: usize = 20;
/// Text shows this many characters of a message; `explain` and JSON have the rest.
const EXCERPT: usize = 240;

#[derive(clap::Args)]
pub struct Args {
    /// Keep a live view of nodes, launches and waiting pods
    #[arg(short, long)]
    watch: bool,
    #[command(flatten)]
    source: ClusterArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: Args) -> anyhow::Result<String> {
    if args.watch {
        super::watch::run(&args.source, &args.output).await?;
        return Ok(String::new());
    }
    args.output
        .render(&StatusReport::of(&args.source.read().await?))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct StatusReport {
    time: Timestamp,
    pools: Vec<PoolRow>,
    in_flight: Vec<InFlight>,
    unschedulable: Vec<UnschedulableRow>,
    unavailable: Vec<Avoidance>,
    #[serde(flatten)]
    price: PriceParts,
    /// Claims that the daemon has not priced yet.
    unpriced_claims: usize,
    #[serde(flatten)]
    declared: Declared,
    #[serde(flatten)]
    paused: paused::Paused,
    #[serde(flatten)]
    agent_pools: AgentPoolsView,
    #[serde(skip)]
    no_machines: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct PoolRow {
    name: String,
    ready: bool,
    replicas: Option<i64>,
    claims: usize,
    ready_nodes: usize,
    #[serde(flatten)]
    price: PriceParts,
    /// Every condition that is False.
    problems: Vec<String>,
    /// What holds it up first, if anything does.
    reason: Option<String>,
    message: Option<String>,
    roll: Option<Roll>,
    merge: Option<String>,
    fallbacks: Vec<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct InFlight {
    name: String,
    size: String,
    phase: &'static str,
    since: Timestamp,
    reason: String,
    message: String,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct UnschedulableRow {
    reason: String,
    pods: usize,
    /// The pod that has waited longest. `since` and `message` are about it.
    oldest: String,
    since: Timestamp,
    message: String,
}

impl StatusReport {
    fn of(view: &ClusterView) -> Self {
        let bill = view.bill();
        let price = |claim: &NodeClaim| bill.price(&claim.name_any());
        let (pods, mut rolls) = (causes::waiting_pods(view), rolls(view));
        let mut causes = causes::of_pools(view, &pods);
        let mut claims = view
            .claims()
            .into_group_map_by(|claim| claim.pool().unwrap_or_default());
        let nodes = NodeIndex::new(&view.snapshot.nodes);
        let pool = |pool: &NodePool| {
            let name = pool.name_any();
            let claims = claims.remove(&*name).unwrap_or_default();
            let cause = causes
                .remove(&name)
                .into_iter()
                .flatten()
                .find(|it| it.is_fault);
            let (reason, message) = cause.map(|it| (it.reason, it.message)).unzip();
            PoolRow {
                ready: pool.conditions().is_true(READY),
                replicas: pool.spec.replicas,
                claims: claims.len(),
                ready_nodes: claims
                    .iter()
                    .filter(|claim| stage(claim).phase == ClaimPhase::Ready)
                    .filter(|claim| nodes.of_claim(claim).is_some_and(|it| it.is_ready()))
                    .count(),
                merge: merge(view, &claims),
                fallbacks: fallbacks(&claims),
                price: PriceParts::of(claims.into_iter().filter_map(price).sum()),
                problems: causes::unmet_conditions(pool)
                    .map(|it| format!("{}: {}", it.reason, it.message))
                    .collect(),
                reason,
                message,
                roll: rolls.remove(&*name),
                name,
            }
        };
        let in_flight = view.claims().filter_map(|claim| {
            let (stage, cause) = (stage(claim), causes::of_claim(view, claim)?);
            Some(InFlight {
                name: claim.name_any(),
                size: claim
                    .label(labels::INSTANCE_TYPE)
                    .unwrap_or_default()
                    .to_owned(),
                phase: stage.phase.into(),
                since: stage.since,
                reason: cause.reason,
                message: cause.message,
            })
        });
        Self {
            time: view.now,
            agent_pools: view.agent_pools.clone(),
            no_machines: view.no_machines,
            pools: view
                .pools()
                .map(pool)
                .sorted_by(|a, b| a.name.cmp(&b.name))
                .collect(),
            in_flight: in_flight.sorted_by_key(|claim| claim.since).collect(),
            unschedulable: unschedulable(&pods),
            unavailable: view.stored.unavailable.active(view.now).cloned().collect(),
            price: PriceParts::of(view.claims().filter_map(price).sum()),
            unpriced_claims: billed(&view.snapshot.claims)
                .filter(|claim| price(claim).is_none())
                .count(),
            declared: Declared::of(view, &bill),
            paused: paused::Paused::of(&view.snapshot.pauses, view.now),
        }
    }
}

/// The pods that wait for more than a healthy launch, by reason.
fn unschedulable(pods: &[WaitingPod]) -> Vec<UnschedulableRow> {
    let mut found = Vec::<UnschedulableRow>::new();
    for waiting in pods {
        let Some(cause) = waiting.cause.as_ref().filter(|cause| cause.is_fault) else {
            continue;
        };
        match found.iter_mut().find(|group| group.reason == cause.reason) {
            Some(group) => group.pods += 1,
            None => found.push(UnschedulableRow {
                reason: cause.reason.clone(),
                pods: 1,
                oldest: waiting.pod.key(),
                since: waiting.since,
                message: cause.message.clone(),
            }),
        }
    }
    found
}

impl fmt::Display for StatusReport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paused = self.paused.to_string();
        if !paused.is_empty() {
            writeln!(f, "{paused}")?;
        }
        if !self.no_machines {
            self.write_machines(f)?;
        } else if self.agent_pools.is_empty() {
            writeln!(f, "There is no AgentPool and no node group.")?;
        }
        self.agent_pools.fmt(f)
    }
}

impl StatusReport {
    /// Says what holds each pool up, once for all the pools that share it, and how its roll goes.
    fn write_pool_notes(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let held = self.pools.iter().filter_map(|pool| {
            let (reason, message) = pool.reason.as_ref().zip(pool.message.as_ref())?;
            Some((
                format!("{reason}: {}", excerpt(message, EXCERPT)),
                &pool.name,
            ))
        });
        let held = held
            .into_group_map()
            .into_iter()
            .map(|(why, pools)| match &pools[..] {
                [pool] => [format!("Pool {pool}"), why],
                _ => [format!("{} pools", pools.len()), why],
            });
        let notes = self.pools.iter().flat_map(|pool| {
            let notes = pool
                .roll
                .iter()
                .map(Roll::to_string)
                .chain(pool.merge.clone())
                .chain(pool.fallbacks.clone());
            notes.map(|note| [format!("Pool {}", pool.name), note])
        });
        match held.sorted().chain(notes).collect_vec() {
            rows if rows.is_empty() => Ok(()),
            rows => writeln!(f, "\n{}", wrapped_table([""; 2], rows)),
        }
    }

    fn write_machines(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pools = self.pools.iter().map(|pool| {
            let kind = pool
                .replicas
                .map_or("dynamic".into(), |count| format!("static, {count}"));
            let nodes = format!("{}/{}", pool.ready_nodes, pool.claims);
            let stalled = pool.roll.as_ref().filter(|roll| roll.in_progress == 0);
            let held = stalled
                .and_then(|roll| Some(format!("roll held by {}", roll.blocked.first()?.reason)));
            [
                pool.name.clone(),
                kind,
                pool.ready.to_string(),
                nodes,
                format!("{:.2}", pool.price.price_per_hour),
                pool.reason.clone().or(held).unwrap_or_default(),
            ]
        });
        if self.pools.is_empty() {
            writeln!(f, "There is no NodePool, so no node is launched for a pod.")?;
        } else {
            writeln!(
                f,
                "{}",
                table(
                    ["POOL", "KIND", "READY", "NODES", "$/HOUR", "REASON"],
                    pools
                )
            )?;
        }
        write!(f, "\nIn all, {}", self.price.describe(2))?;
        match self.unpriced_claims {
            0 => writeln!(f, ".")?,
            count => writeln!(f, ", without {count} claims that have no price yet.")?,
        }
        self.write_pool_notes(f)?;
        write!(f, "{}", self.declared)?;
        if !self.in_flight.is_empty() {
            let rows = self.in_flight.iter().take(SHOWN).map(|claim| {
                let (age, why) = (span(claim.since, self.time), claim.reason.clone());
                [
                    claim.name.clone(),
                    claim.size.clone(),
                    claim.phase.to_owned(),
                    age,
                    why,
                ]
            });
            writeln!(
                f,
                "\n{}",
                table(["IN FLIGHT", "SIZE", "PHASE", "FOR", "REASON"], rows)
            )?;
            if self.in_flight.len() > SHOWN {
                writeln!(f, "and {} more", self.in_flight.len() - SHOWN)?;
            }
        }
        for UnschedulableRow {
            reason,
            pods,
            oldest,
            since,
            message,
        } in &self.unschedulable
        {
            let waited = span(*since, self.time);
            let heading =
                format!("Pods waiting with {reason}: {pods}. The oldest is {oldest} ({waited}):");
            let message = wrapped_table([""; 2], [[String::new(), excerpt(message, EXCERPT)]]);
            writeln!(f, "\n{}\n{message}", paragraph(heading))?;
        }
        if !self.unavailable.is_empty() {
            let rows = self.unavailable.iter().map(|avoided| {
                let capacity = avoided
                    .capacity_type
                    .map_or("both".into(), |kind| kind.to_string());
                let minutes = |end: Timestamp| {
                    (end.duration_since(self.time).as_secs_f64().max(0.0) / 60.0).ceil()
                };
                let left = match (minutes(avoided.probe_at), minutes(avoided.until)) {
                    (probe, end) if probe < end => format!("{probe} to {end}m"),
                    (_, end) => format!("{end}m"),
                };
                let only = (avoided.pool.as_ref()).map(|pool| format!(", for {pool}"));
                [
                    avoided.sizes.to_string(),
                    format!("{}{}", avoided.zones, only.unwrap_or_default()),
                    capacity,
                    avoided.reason.to_string(),
                    left,
                ]
            });
            writeln!(
                f,
                "\n{}",
                table(
                    ["UNAVAILABLE", "WHERE", "CAPACITY", "REASON", "RETRY IN"],
                    rows
                )
            )?;
            writeln!(
                f,
                "The earlier time is for one machine, if some pod has no other choice."
            )?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_or_a_label_cannot_add_a_line_or_steer_the_terminal() {
        let shown = |text: &str| {
            let mut status = StatusReport::of(&ClusterView::default());
            status.pools.push(PoolRow {
                name: "a".into(),
                ready: false,
                replicas: None,
                claims: 1,
                ready_nodes: 0,
                price: PriceParts::default(),
                problems: vec![text.into()],
                reason: Some("Throttled".into()),
                message: Some(text.into()),
                roll: None,
                merge: None,
                fallbacks: Vec::new(),
            });
            status.in_flight.push(InFlight {
                name: "a-1".into(),
                size: text.into(),
                phase: "launching",
                since: status.time,
                reason: "Throttled".into(),
                message: text.into(),
            });
            status.unschedulable.push(UnschedulableRow {
                reason: "LimitsExceeded".into(),
                pods: 1,
                oldest: "default/web".into(),
                since: status.time,
                message: text.into(),
            });
            status.to_string()
        };
        assert_eq!(shown("a\nb\u{1b}c\u{202e}d"), shown("a b c d"));
        assert_eq!(shown("a b c d").matches("a b c d").count(), 3);
    }
}

//! Removals that no budget holds back: spot evictions, repair and expiry.

use std::sync::LazyLock;
use std::time::Duration;

use jiff::Timestamp;
use jiff::fmt::rfc2822;
use kube::ResourceExt;
use regex::Regex;

use super::{Settings, Switches};
use crate::api::conditions::INITIALIZED;
use crate::api::record::Cause;
use crate::api::{NodeClaim, Reason};
use crate::plan::lifecycle::after;
use crate::plan::model::{Node, NodeCondition};

const PREEMPTION: &str = "PreemptionScheduled";
const AKS_HEALTH: &str = "kubernetes.azure.com/NodeHealthy";
/// What Azure promises of a spot eviction.
const USUAL_NOTICE: Duration = Duration::from_secs(30);

#[derive(Debug, PartialEq)]
pub enum Forced {
    /// With the time at which its pods are no longer waited for, if there is one.
    Remove(Cause, Option<Timestamp>),
    RepairPaused(String),
    /// Nothing to do before then, unless something changes.
    Wait(Option<Timestamp>),
}

/// How many nodes a pool has, and how many of them are unhealthy.
#[derive(Clone, Copy, Debug, Default)]
pub struct Health {
    pub nodes: usize,
    pub unhealthy: usize,
}

impl Health {
    pub fn of<'a>(
        nodes: impl IntoIterator<Item = &'a Node>,
        settings: &Settings,
        now: Timestamp,
    ) -> Self {
        nodes.into_iter().fold(Self::default(), |sum, node| Self {
            nodes: sum.nodes + 1,
            unhealthy: sum.unhealthy + usize::from(ailment(node, settings, now).is_some()),
        })
    }
}

pub fn decide(
    claim: &NodeClaim,
    node: Option<&Node>,
    pool_health: impl FnOnce() -> Health,
    (settings, switches): (&Settings, Switches),
    now: Timestamp,
) -> Forced {
    if let Some(notice) = node
        .and_then(|node| node.condition(PREEMPTION))
        .filter(|it| it.status == Some(true))
    {
        let deadline = eviction_time(notice, now);
        let cause = Cause::new(
            Reason::SpotEviction,
            format!("Azure takes the VM back at {deadline:.0}"),
        );
        return Forced::Remove(cause, Some(deadline));
    }
    if switches.launches_suspended {
        return Forced::Wait(None);
    }
    let repairable = node.filter(|_| switches.repair && claim.conditions().is_true(INITIALIZED));
    let ailment = repairable.and_then(|node| ailment(node, settings, now));
    let lifetime = claim
        .spec
        .expire_after
        .duration()
        .filter(|_| !claim.is_deleting());
    let expiry = claim
        .creation_timestamp()
        .zip(lifetime)
        .map(|(created, lifetime)| after(created.0, lifetime));
    let expired = expiry.filter(|end| *end <= now).map(|_| {
        Forced::Remove(
            Cause::new(
                Reason::Expired,
                format!("older than expireAfter ({})", claim.spec.expire_after),
            ),
            None,
        )
    });
    match ailment {
        Some((due, condition)) if due <= now => {
            let Health { nodes, unhealthy } = pool_health();
            if unhealthy > nodes.div_ceil(5) {
                let why = "more than 20% of the pool's nodes are unhealthy, which replacing them is unlikely to cure";
                return expired.unwrap_or(Forced::RepairPaused(why.into()));
            }
            let status = condition.status.map_or("Unknown", |_| "False");
            Forced::Remove(
                Cause::new(
                    Reason::Unhealthy,
                    format!("the Node's {} condition is {status}", condition.kind),
                ),
                Some(now),
            )
        }
        _ => expired.unwrap_or(Forced::Wait(
            expiry.into_iter().chain(ailment.map(|(due, _)| due)).min(),
        )),
    }
}

/// The condition that makes a Node unhealthy, and when it has lasted long enough for a repair.
pub fn ailment<'a>(
    node: &'a Node,
    settings: &Settings,
    now: Timestamp,
) -> Option<(Timestamp, &'a NodeCondition)> {
    let reported = node
        .condition(AKS_HEALTH)
        .filter(|it| it.status == Some(false));
    let unready = node.condition("Ready").filter(|it| it.status != Some(true));
    let tolerated = unready.map(|it| {
        (
            after(it.since.unwrap_or(now), settings.repair_toleration),
            it,
        )
    });
    reported.map(|it| (now, it)).or(tolerated)
}

/// The time in the notice's message, which is free text, or else the usual notice.
fn eviction_time(notice: &NodeCondition, now: Timestamp) -> Timestamp {
    static TIME: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(
            r"\w{3}, \d{1,2} \w{3} \d{4} [\d:]{8} GMT|\d{4}-\d\d-\d\dT[\d:.]+(Z|[+-]\d\d:\d\d)",
        )
        .expect("a valid pattern")
    });
    let parse = |text: &str| {
        text.parse()
            .or_else(|_| rfc2822::DateTimeParser::new().parse_timestamp(text))
            .ok()
    };
    let stated = TIME
        .find(&notice.message)
        .and_then(|found| parse(found.as_str()));
    stated.unwrap_or_else(|| after(notice.since.unwrap_or(now), USUAL_NOTICE))
}

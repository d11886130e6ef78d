//! How far each pool is with the nodes that it replaces or merges, and which of its nodes are
//! stand-ins.

use std::collections::HashMap;
use std::fmt;

use itertools::Itertools;
use kube::ResourceExt;
use serde::Serialize;

use super::output::excerpt;
use super::view::ClusterView;
use crate::api::bought_for::{BoughtFor, Fallback};
use crate::api::conditions::{DRIFTED, INITIALIZED};
use crate::api::record::{REPLACES, Record};
use crate::api::text::counted;
use crate::api::{NodeClaim, Reason, labels};
use crate::controllers::disruption::decide::hold::Hold;

/// The replacement of a pool's drifted and expired nodes.
#[derive(Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Roll {
    /// The kinds of drift, and `Expired`.
    pub reasons: Vec<String>,
    pub up_to_date: usize,
    /// The nodes that must go, whether or not they have begun to.
    pub outdated: usize,
    /// Those of them that are chosen, draining or being deleted.
    pub in_progress: usize,
    pub replacements_launching: usize,
    /// What holds the others, the most nodes first.
    pub blocked: Vec<Blocker>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Blocker {
    pub reason: String,
    pub nodes: usize,
    /// About one of them.
    pub message: String,
}

/// By pool, for those that have outdated nodes.
pub fn rolls(view: &ClusterView) -> HashMap<&str, Roll> {
    let (statuses, mut rolls) = (view.disruption(), HashMap::<_, Roll>::new());
    for claim in view.claims() {
        let roll = rolls.entry(claim.pool().unwrap_or_default()).or_default();
        let drift = claim.conditions().get(DRIFTED).filter(|it| it.is_true());
        let expired = statuses
            .is_expired(claim)
            .then_some(Reason::Expired.as_str());
        let Some(reason) = drift.map(|it| it.reason.as_str()).or(expired) else {
            match (claim.is_staying(), claim.conditions().is_true(INITIALIZED)) {
                (true, true) => roll.up_to_date += 1,
                (true, false) if claim.annotation(REPLACES).is_some() => {
                    roll.replacements_launching += 1
                }
                _ => {}
            }
            continue;
        };
        roll.outdated += 1;
        if !roll.reasons.iter().any(|known| known == reason) {
            roll.reasons.push(reason.into());
        }
        let status = statuses.of(claim);
        let known = roll
            .blocked
            .iter_mut()
            .find(|it| it.reason == status.reason);
        match (status.state, known) {
            ("Stays", Some(known)) => known.nodes += 1,
            ("Stays", None) => roll.blocked.push(Blocker {
                reason: status.reason,
                nodes: 1,
                message: status.message,
            }),
            ("Eligible", _) => {}
            _ => roll.in_progress += 1,
        }
    }
    rolls.retain(|_, roll| roll.outdated > 0);
    for roll in rolls.values_mut() {
        roll.blocked.sort_by_key(|it| std::cmp::Reverse(it.nodes));
    }
    rolls
}

impl fmt::Display for Roll {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Rolling ({}): {} up to date, {} to go, {} of them under way",
            self.reasons.join(", "),
            self.up_to_date,
            self.outdated,
            self.in_progress
        )?;
        if self.replacements_launching > 0 {
            write!(
                f,
                ", {} launching",
                counted(self.replacements_launching, "replacement")
            )?;
        }
        write!(f, ".")?;
        self.blocked.iter().try_for_each(|it| {
            let message = excerpt(&it.message, 200);
            write!(f, " {} held by {}: {message}.", it.nodes, it.reason)
        })
    }
}

/// The merge that some of these claims wait in, if any do.
pub fn merge(view: &ClusterView, claims: &[&NodeClaim]) -> Option<String> {
    let waiting = claims
        .iter()
        .filter(|it| it.is_staying() && Hold::is_merging(it));
    let waiting = Some(waiting.collect_vec()).filter(|it| !it.is_empty())?;
    let statuses = view.disruption();
    let all = waiting.iter().map(|claim| statuses.of(claim));
    let by_reason = all
        .filter(|it| it.state == "Stays")
        .into_group_map_by(|it| it.reason.clone());
    let holds = by_reason.values().filter_map(|same| {
        let (count, first) = (same.len(), same.first()?);
        Some(format!(
            " {count} held by {}: {}.",
            first.reason,
            excerpt(&first.message, 200)
        ))
    });
    Some(format!(
        "Merging in waves: {} to go, and the replacement is billed too.{}",
        counted(waiting.len(), "node"),
        holds.sorted().join("")
    ))
}

/// A sentence for each size that stands in for an avoided offering among these claims.
pub fn fallbacks(claims: &[&NodeClaim]) -> Vec<String> {
    let staying = claims.iter().filter(|claim| claim.is_staying());
    let found = staying.filter_map(|claim| {
        let fallback = BoughtFor::of(claim).fallback?;
        let price = Record::read(claim.annotations()).price?;
        let key = (
            claim.label(labels::INSTANCE_TYPE)?,
            fallback.wanted.size.clone(),
        );
        Some((key, (price, fallback))).filter(|(_, (price, it))| *price > it.wanted_price * 1.01)
    });
    let groups = found.into_group_map().into_iter();
    let sentence = |((size, _), all): ((&str, String), Vec<(f64, Fallback)>)| {
        let extra: f64 = all.iter().map(|(price, it)| price - it.wanted_price).sum();
        let (price, first) = all.first()?;
        Some(format!(
            "Fallback: {} of {size} {}. That is ${extra:.2} an hour more.",
            counted(all.len(), "node"),
            first.describe(Some(*price))
        ))
    };
    groups.filter_map(sentence).sorted().collect()
}

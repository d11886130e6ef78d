//! What happens to nodes and pods in a forecast, and how two forecasts differ.

use std::hash::Hash;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use crate::api::{MoveReason, NodeClaim, labels};

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Changes {
    /// The nodes that exist now and go.
    pub removed: Vec<NodeChange>,
    /// The nodes that are bought and stay.
    pub added: Vec<NodeChange>,
    /// Pods that are evicted and made again, as `namespace/name`.
    pub moved_pods: Vec<String>,
    /// Pods that are evicted and have no controller.
    pub lost_pods: Vec<String>,
    /// Protected pods that a `terminationGracePeriod` deletes all the same.
    pub forced_pods: Vec<String>,
    pub pending_pods: Vec<PendingPod>,
    pub blocked: Vec<Block>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeChange {
    /// `None` for a node that does not exist yet.
    pub node: Option<String>,
    pub pool: String,
    pub size: String,
    pub zone: String,
    pub capacity_type: String,
    pub price_per_hour: f64,
    /// Whether it is replaced, or is a replacement.
    pub replacement: bool,
    pub reason: String,
    pub message: String,
    /// When it is gone, or Ready.
    pub at: Timestamp,
    /// When that was decided, and the budgets' reason if it was by a move.
    #[serde(skip)]
    pub decided: (Timestamp, Option<MoveReason>),
}

impl NodeChange {
    pub fn of(claim: &NodeClaim, reason: impl ToString, message: &str, now: Timestamp) -> Self {
        let label = |key| claim.label(key).unwrap_or_default().to_owned();
        Self {
            node: None,
            pool: label(labels::NODEPOOL),
            size: label(labels::INSTANCE_TYPE),
            zone: label(labels::ZONE),
            capacity_type: label(labels::CAPACITY_TYPE),
            price_per_hour: 0.0,
            replacement: false,
            reason: reason.to_string(),
            message: message.to_owned(),
            at: now,
            decided: (now, None),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PendingPod {
    pub pod: String,
    pub reason: String,
    pub message: String,
}

/// Something that cannot happen, or not yet.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Block {
    /// `None` where a static pool cannot grow.
    pub node: Option<String>,
    pub pool: String,
    pub prevents: Prevented,
    pub reason: String,
    pub message: String,
    /// When it ends by itself, if it does.
    pub until: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Prevented {
    Replacement,
    Removal,
    Consolidation,
    Growth,
}

/// Takes from `with` and `without` the items that they have in common by `key`. Returns those of
/// `with`.
fn common<T, K: Eq + Hash>(with: &mut Vec<T>, without: &mut Vec<T>, key: fn(&T) -> K) -> Vec<T> {
    let take = |from: &mut Vec<T>, other: &[T]| {
        let mut left = other.iter().map(key).counts();
        let is_matched = |item: &mut T| {
            let count = left.get_mut(&key(item)).filter(|count| **count > 0);
            count.map(|count| *count -= 1).is_some()
        };
        from.extract_if(.., is_matched).collect_vec()
    };
    let both = take(with, without);
    take(without, &both);
    both
}

impl Changes {
    /// What only `with` has, what both have, and what only `without` has.
    pub fn split(mut with: Self, mut without: Self) -> [Self; 3] {
        let (a, b) = (&mut with, &mut without);
        let both = Self {
            // A node that the edit makes drift is the edit's doing, even if it would be consolidated.
            removed: common(&mut a.removed, &mut b.removed, |it| {
                (
                    it.node.clone(),
                    it.decided.1.is_some_and(MoveReason::is_consolidation),
                )
            }),
            // Ties between zones fall either way, so only what is left over is told apart by zone.
            added: [
                common(&mut a.added, &mut b.added, |it| {
                    [&it.pool, &it.size, &it.capacity_type, &it.zone].map(String::clone)
                }),
                common(&mut a.added, &mut b.added, |it| {
                    [&it.pool, &it.size, &it.capacity_type].map(String::clone)
                }),
            ]
            .concat(),
            moved_pods: common(&mut a.moved_pods, &mut b.moved_pods, String::clone),
            lost_pods: common(&mut a.lost_pods, &mut b.lost_pods, String::clone),
            forced_pods: common(&mut a.forced_pods, &mut b.forced_pods, String::clone),
            pending_pods: common(&mut a.pending_pods, &mut b.pending_pods, |it| {
                it.pod.clone()
            }),
            blocked: common(&mut a.blocked, &mut b.blocked, |it| {
                // A replacement inherits what kept its predecessor from being consolidated.
                let node = (it.node.clone()).filter(|_| it.prevents != Prevented::Consolidation);
                (node, it.pool.clone(), it.prevents, it.reason.clone())
            }),
        };
        let is_news = |it: &Block, known: &[Block]| {
            let is_same = |other: &Block| {
                (&other.pool, other.prevents, &other.reason) == (&it.pool, it.prevents, &it.reason)
            };
            it.prevents != Prevented::Consolidation || !known.iter().any(is_same)
        };
        let known = both
            .blocked
            .iter()
            .unique_by(|it| (&it.pool, it.prevents, &it.reason));
        let known = known.cloned().collect_vec();
        with.blocked.retain(|it| is_news(it, &known));
        // Most nodes are never worth consolidating, so such holds matter only where they are new.
        let [mut both, mut without] = [both, without];
        for it in [&mut both, &mut without] {
            (it.blocked).retain(|it| it.prevents != Prevented::Consolidation || it.until.is_some());
        }
        [with, both, without]
    }

    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// When the last node has come or gone.
    pub fn end(&self) -> Option<Timestamp> {
        self.removed.iter().chain(&self.added).map(|it| it.at).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_removal_is_the_edits_doing_if_only_the_edit_requires_it() {
        use MoveReason::{Drifted, Empty, Expired, Underutilized};
        let removal = |reason| Changes {
            removed: vec![NodeChange {
                decided: (Timestamp::UNIX_EPOCH, Some(reason)),
                ..NodeChange::of(&NodeClaim::default(), "", "", Timestamp::UNIX_EPOCH)
            }],
            ..Changes::default()
        };
        for (with, without, expected) in [
            (Drifted, Underutilized, [1, 0, 1]),
            (Drifted, Expired, [0, 1, 0]),
            (Empty, Underutilized, [0, 1, 0]),
        ] {
            let split = Changes::split(removal(with), removal(without));
            assert_eq!(split.map(|it| it.removed.len()), expected);
        }
    }
}

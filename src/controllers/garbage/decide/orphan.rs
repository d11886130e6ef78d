//! Decides what to do with an orphan: a machine that has no claim.
//!
//! An orphan that never ran pods has leaked, and is removed. A working node has more likely lost
//! its claim by mistake. It gets a new claim, so that only the ordinary rules of disruption can
//! remove it.

use jiff::Timestamp;

use super::crds::{Crd, Crds};
use super::rebuild::claimed_at;
use crate::api::{NodePool, annotations, labels, taints};
use crate::model::Node;

/// A machine of ours that has no claim.
#[derive(Clone, Copy)]
pub struct Orphan<'a> {
    pub node: Option<&'a Node>,
    pub has_workload: bool,
    /// Azure says that its VM is gone.
    pub vm_deleted: bool,
    /// The machine is older than the grace period.
    pub is_old: bool,
    /// When the grace period for restoring its claim ends.
    pub restore_until: Timestamp,
    /// The pool that its Node's label names, unless that is missing or being deleted.
    pub pool: Option<&'a NodePool>,
    /// Whether no claim has the name in the machine's tag, and a claim of that name would own this
    /// machine.
    pub can_be_claimed: bool,
    /// Whether a pause covers its pool.
    pub is_paused: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OrphanAction {
    /// Leave it as it is, for this reason.
    Wait(&'static str),
    /// Rebuild its claim.
    Adopt,
    /// Give it a claim that counts as drifted, so that it is replaced under budgets and PDBs.
    Replace,
    /// Drain it and delete it.
    Remove,
}

impl Orphan<'_> {
    /// Whether it is a working node, which counts towards `ORPHAN_READY_LIMIT`.
    pub fn is_working(&self) -> bool {
        self.node.is_some_and(|node| {
            let takes_pods = self.has_workload || !node.has_taint(taints::UNREGISTERED);
            node.is_ready() && node.deleted.is_none() && takes_pods
        })
    }

    /// What to do with the orphan. `crds` is `None` if they cannot be read. `halted` says that more
    /// than `ORPHAN_READY_LIMIT` working nodes are orphans.
    pub fn action(&self, crds: Option<&Crds>, halted: bool, now: Timestamp) -> OrphanAction {
        let is_ordered = self.node.is_some_and(|node| node.deleted.is_some());
        let is_gone = self.vm_deleted && !self.node.is_some_and(Node::is_ready);
        match self.unless_paused(crds, halted, now) {
            OrphanAction::Remove if self.is_paused && !is_ordered && !is_gone => {
                OrphanAction::Wait("removals are paused")
            }
            action => action,
        }
    }

    fn unless_paused(&self, crds: Option<&Crds>, halted: bool, now: Timestamp) -> OrphanAction {
        const HALTED: OrphanAction =
            OrphanAction::Wait("too many nodes have lost their claims at once, so none is removed");
        let alive = self.node.filter(|node| node.is_ready() || !self.vm_deleted);
        let in_use =
            |node: &&Node| node.is_registered() || (self.has_workload && self.pool.is_some());
        let Some(node) = alive.filter(in_use) else {
            return match self.is_old {
                false => OrphanAction::Wait("its machine is younger than the grace period"),
                true if halted && self.is_working() => HALTED,
                true => OrphanAction::Remove,
            };
        };
        // A person confirms that an orphan may be removed by deleting its Node.
        if node.deleted.is_some() {
            return OrphanAction::Remove;
        }
        let Some(crds) = crds else {
            return OrphanAction::Wait("the CRDs cannot be read");
        };
        if crds.claims == Crd::Gone {
            return OrphanAction::Wait("the NodeClaim CRD is missing or being deleted");
        }
        let in_pool = node.label(labels::NODEPOOL).is_some();
        if in_pool && crds.pools == Crd::Gone {
            return OrphanAction::Wait("the NodePool CRD is missing or being deleted");
        }

        let claimed = claimed_at(node).unwrap_or(now);
        let saved = node.annotations.contains_key(annotations::SAVED_CLAIM);
        let went_with_crd = crds.claims.was_deleted_since(claimed);
        let has_pool = self.pool.is_some() && self.can_be_claimed;
        if (has_pool && (saved || went_with_crd)) || (saved && !in_pool && self.can_be_claimed) {
            return OrphanAction::Adopt;
        }
        let pool_was_deleted =
            in_pool && self.pool.is_none() && !crds.pools.was_deleted_since(claimed);
        if halted {
            HALTED
        } else if now < self.restore_until {
            OrphanAction::Wait("its claim may still be restored")
        } else if has_pool {
            OrphanAction::Replace
        } else if went_with_crd && pool_was_deleted {
            // The pool was deleted on purpose, at a time when it had no claim to delete along with
            // it.
            OrphanAction::Remove
        } else if self.has_workload || node.is_protected() {
            OrphanAction::Wait(
                "no claim can be made for it; restore its NodePool or claim, or delete the Node",
            )
        } else {
            OrphanAction::Remove
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tests::at;
    use super::*;
    use crate::model::NodeCondition;

    struct Case {
        node: Option<Node>,
        has_workload: bool,
        vm_deleted: bool,
        is_old: bool,
        pool: Option<NodePool>,
        can_be_claimed: bool,
        crds: Option<Crds>,
        halted: bool,
        now: i64,
    }

    impl Case {
        /// A working node, made at 100, whose claim can be restored until 500.
        fn new() -> Self {
            let ready = NodeCondition {
                kind: "Ready".into(),
                status: Some(true),
                reason: String::new(),
                message: String::new(),
                since: None,
            };
            let labels = [(labels::REGISTERED, "true"), (labels::NODEPOOL, "p")];
            let node = Node {
                labels: labels.map(|(key, value)| (key.into(), value.into())).into(),
                conditions: vec![ready],
                created: Some(at(100)),
                ..Node::default()
            };
            let old = Crd::Since(at(0));
            Self {
                node: Some(node),
                has_workload: true,
                vm_deleted: false,
                is_old: true,
                pool: Some(NodePool::default()),
                can_be_claimed: true,
                crds: Some(Crds {
                    claims: old,
                    pools: old,
                    classes: old,
                }),
                halted: false,
                now: 500,
            }
        }

        fn node(&mut self) -> &mut Node {
            self.node.as_mut().unwrap()
        }

        fn crds(&mut self) -> &mut Crds {
            self.crds.as_mut().unwrap()
        }

        /// Applies one word of the table.
        fn change(&mut self, word: &str) {
            let mut annotate = |key: &str, value: &str| {
                self.node().annotations.insert(key.into(), value.into());
            };
            match word {
                "saved" => annotate(annotations::SAVED_CLAIM, "{}"),
                "protected" => annotate(annotations::DO_NOT_DISRUPT, "true"),
                "claimed-since" => annotate(annotations::CLAIMED_AT, &at(300).to_string()),
                "early" => self.now = 499,
                "paused" => {}
                "halted" => self.halted = true,
                "empty" => self.has_workload = false,
                "young" => self.is_old = false,
                "no-node" => self.node = None,
                "no-pool" => self.pool = None,
                "poolless" => (_, self.pool) = (self.node().labels.remove(labels::NODEPOOL), None),
                "unregistered" => _ = self.node().labels.remove(labels::REGISTERED),
                "not-ready" => self.node().conditions.clear(),
                "vm-deleted" => self.vm_deleted = true,
                "node-deleted" => self.node().deleted = Some(at(400)),
                "node-collected" => self.node().deleted_while_owned = true,
                "name-taken" => self.can_be_claimed = false,
                "crds-unread" => self.crds = None,
                "claim-crd-gone" => self.crds().claims = Crd::Gone,
                "claim-crd-back" => self.crds().claims = Crd::Since(at(200)),
                "pool-crd-gone" => self.crds().pools = Crd::Gone,
                "pool-crd-back" => self.crds().pools = Crd::Since(at(200)),
                other => panic!("{other} is no change"),
            }
        }
    }

    #[test]
    fn a_working_node_outlives_its_claim_and_only_a_leak_is_removed() {
        for (changes, expected) in [
            // Claims that were deleted by force.
            ("early", "Wait"),
            ("", "Replace"),
            ("empty", "Replace"),
            ("not-ready", "Replace"),
            ("vm-deleted", "Replace"),
            ("node-collected early", "Wait"),
            ("node-collected", "Replace"),
            ("halted", "Wait"),
            ("halted node-deleted early", "Remove"),
            ("crds-unread", "Wait"),
            ("name-taken", "Wait"),
            ("no-pool", "Wait"),
            ("no-pool empty early", "Wait"),
            ("no-pool empty", "Remove"),
            ("no-pool empty protected", "Wait"),
            ("poolless", "Wait"),
            // CRDs that were deleted.
            ("saved claim-crd-gone", "Wait"),
            ("saved claim-crd-gone empty no-pool", "Wait"),
            ("saved claim-crd-back halted early", "Adopt"),
            ("saved claim-crd-back poolless early", "Adopt"),
            ("claim-crd-back halted early", "Adopt"),
            ("claim-crd-back claimed-since early", "Wait"),
            ("saved pool-crd-gone", "Wait"),
            ("saved pool-crd-gone no-pool empty", "Wait"),
            ("saved pool-crd-back no-pool", "Wait"),
            ("saved pool-crd-back early", "Adopt"),
            ("saved claim-crd-back pool-crd-back no-pool", "Wait"),
            ("saved claim-crd-back no-pool early", "Wait"),
            ("saved claim-crd-back no-pool", "Remove"),
            // Machines that never worked, or no longer do.
            ("no-node empty early", "Remove"),
            ("no-node empty young", "Wait"),
            ("no-node empty halted claim-crd-gone", "Remove"),
            ("not-ready vm-deleted early", "Remove"),
            ("unregistered empty early", "Remove"),
            ("unregistered empty halted", "Wait"),
            ("unregistered early", "Wait"),
            // A pause holds every machine that still runs, unless a person deletes its Node.
            ("paused no-pool empty", "Wait"),
            ("paused saved claim-crd-back no-pool", "Wait"),
            ("paused no-node empty", "Wait"),
            ("paused node-deleted", "Remove"),
            ("paused not-ready vm-deleted", "Remove"),
            ("paused", "Replace"),
        ] {
            let mut case = Case::new();
            changes
                .split_whitespace()
                .for_each(|word| case.change(word));
            let orphan = Orphan {
                node: case.node.as_ref(),
                has_workload: case.has_workload,
                vm_deleted: case.vm_deleted,
                is_old: case.is_old,
                restore_until: at(500),
                pool: case.pool.as_ref(),
                can_be_claimed: case.can_be_claimed,
                is_paused: changes.contains("paused"),
            };
            let action = orphan.action(case.crds.as_ref(), case.halted, at(case.now));
            assert!(
                format!("{action:?}").starts_with(expected),
                "{changes}: {action:?}"
            );
        }
    }
}

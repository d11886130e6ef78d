//! The holds that can be read from a node, its pods, its pool and the PodDisruptionBudgets.
//!
//! [`ManagedNodes::check_disruptable`] runs them all, both to choose candidates and for `windlass
//! explain`. A rule in [`ManagedNode::check_unprotected`] is also checked in every pass of a move
//! that is under way, and undoes the move if it comes to apply.

use itertools::Itertools;
use jiff::Timestamp;

use super::expiry;
use super::hold::{Hold, HoldReason};
use super::view::{ManagedNode, ManagedNodes};
use crate::api::period::after;
use crate::api::{ConsolidationPolicy, MoveReason, annotations};
use crate::controllers::nodeclaim::decide::drain;
use crate::model::{Owner, Pdb, Pod, PodPhase};
use crate::scheduling;

impl ManagedNodes<'_> {
    /// Checks that the node may be disrupted for `reason`, the pool's budgets aside.
    pub fn check_disruptable(&self, managed: &ManagedNode, reason: MoveReason) -> Result<(), Hold> {
        managed.check_unpaused()?;
        if reason.is_consolidation() {
            managed.check_consolidation(reason, self.now)?;
            // A field that this version does not know might forbid the move.
            if let Some(cause) = scheduling::unknown_fields(managed.pool) {
                return Err(HoldReason::Policy.because(format!("its pool {}", cause.message)));
            }
        }
        managed.check_unprotected(reason, self.now)?;
        if reason == MoveReason::Drifted {
            self.check_workloads_start(managed)?;
        }
        if managed.overrides_pods(reason, self.now) {
            return Ok(());
        }
        self.check_evictable(managed, |pdb| pdb.disruptions_allowed <= 0)
    }

    /// Checks that the node has no Ready pod of a workload that fails on up-to-date nodes. Without
    /// this, a bad image would take every replica that no PodDisruptionBudget covers.
    pub fn check_workloads_start(&self, managed: &ManagedNode) -> Result<(), Hold> {
        let failing = self.unready_on_current_nodes();
        let ready = managed
            .movable()
            .filter(|pod| pod.ready && !failing.is_empty());
        let sibling = ready.filter_map(|pod| failing.get(&pod.workload())).min();
        sibling.map_or(Ok(()), |sibling| {
            Err(HoldReason::PodsNotReady.because(format!(
                "pod {sibling} is not Ready, nor is any of its workload on a node that has not drifted"
            )))
        })
    }

    /// Checks that the PodDisruptionBudgets let every pod be evicted. `blocks` tells which of them
    /// count as allowing no eviction.
    pub fn check_evictable(
        &self,
        managed: &ManagedNode,
        blocks: fn(&Pdb) -> bool,
    ) -> Result<(), Hold> {
        let refusals = managed
            .pods
            .iter()
            .filter_map(|pod| Some((pod, self.eviction_refusal(pod, blocks)?)));
        let evicted =
            refusals.filter(|(pod, _)| pod.deleted.is_none() && drain::leaves(pod, self.now));
        evicted.map(|(_, why)| why).min().map_or(Ok(()), |why| {
            Err(HoldReason::PodDisruptionBudget.because(why))
        })
    }

    /// Why the API server would refuse to evict the pod, if it would.
    pub fn eviction_refusal(&self, pod: &Pod, blocks: fn(&Pdb) -> bool) -> Option<String> {
        if pod.phase != PodPhase::Running {
            return None;
        }
        let selecting = self.pdbs.of(pod);
        let names = || {
            selecting
                .iter()
                .map(|pdb| format!("{}/{}", pdb.namespace, pdb.name))
                .sorted()
                .join(", ")
        };
        match selecting[..] {
            [] => None,
            [pdb] if !blocks(pdb) || (pdb.always_allows_unready && !pod.ready) => None,
            [_] => Some(format!(
                "PodDisruptionBudget {} allows no disruption of pod {}",
                names(),
                pod.key()
            )),
            _ => Some(format!(
                "pod {} is selected by several PodDisruptionBudgets: {}",
                pod.key(),
                names()
            )),
        }
    }
}

impl ManagedNode<'_> {
    /// Whether the node is removed despite its pods' protections. That needs a
    /// `terminationGracePeriod` on its claim, and drift or expiry as the reason.
    pub fn overrides_pods(&self, reason: MoveReason, now: Timestamp) -> bool {
        self.claim.spec.termination_grace_period.is_some()
            && match reason {
                MoveReason::Drifted => true,
                MoveReason::Expired => expiry::is_expired(self.claim, now),
                _ => false,
            }
    }

    pub fn check_unpaused(&self) -> Result<(), Hold> {
        self.pause.map(Hold::paused).map_or(Ok(()), Err)
    }

    /// Checks that neither a pause, the Node nor one of its pods forbids removal for `reason`,
    /// PodDisruptionBudgets aside.
    pub fn check_unprotected(&self, reason: MoveReason, now: Timestamp) -> Result<(), Hold> {
        const KEY: &str = annotations::DO_NOT_DISRUPT;
        self.check_unpaused()?;
        if self.node.is_protected() {
            return Err(
                HoldReason::DoNotDisrupt.because(format!("the Node has the annotation {KEY}"))
            );
        }
        if self.overrides_pods(reason, now) {
            return Ok(());
        }
        let refuse = |why: HoldReason, test: &dyn Fn(&Pod) -> bool, words: &str| {
            let found = self.pods.iter().filter(|pod| test(pod));
            found.min_by_key(|pod| &pod.name).map_or(Ok(()), |pod| {
                Err(why.because(format!("pod {} {words}", pod.key())))
            })
        };
        refuse(
            HoldReason::DoNotDisrupt,
            &|pod| pod.protects_node(now),
            &format!("has the annotation {KEY}"),
        )?;
        let grace = self.claim.spec.termination_grace_period.as_ref();
        if let Some(grace) = grace.and_then(|period| period.duration()) {
            refuse(
                HoldReason::PodStopping,
                &|pod| !pod.belongs_to_node() && pod.is_stopping(after(now, grace)),
                "is shutting down, and the pool's terminationGracePeriod would cut that short",
            )?;
        }
        refuse(
            HoldReason::JobRunning,
            &|pod| reason.is_consolidation() && pod.is_active() && pod.shape.owner == Owner::Job,
            "belongs to a Job, which would lose its progress and might fail for good",
        )?;
        refuse(
            HoldReason::PodWithoutController,
            &|pod| reason.is_consolidation() && pod.is_active() && pod.shape.owner == Owner::None,
            "has no controller, so nothing would create it again",
        )
    }

    fn check_consolidation(&self, reason: MoveReason, now: Timestamp) -> Result<(), Hold> {
        self.check_policy(reason)?;
        if self.has_recent_activity(now) {
            return Err(HoldReason::RecentPodActivity.because(format!(
                "its pods changed less than consolidateAfter ({}) ago",
                self.pool.spec.disruption.consolidate_after
            )));
        }
        Ok(())
    }

    /// Checks that the pool's policy allows consolidation for `reason`.
    pub fn check_policy(&self, reason: MoveReason) -> Result<(), Hold> {
        let (pool, rules) = (self.pool_name, &self.pool.spec.disruption);
        if self.pool.is_static() {
            Err(HoldReason::StaticPool
                .because(format!("NodePool {pool} holds a fixed number of nodes")))
        } else if rules.consolidate_after.duration().is_none() {
            Err(HoldReason::Policy.because(format!("NodePool {pool} has consolidateAfter: Never")))
        } else if reason == MoveReason::Underutilized
            && rules.consolidation_policy == ConsolidationPolicy::WhenEmpty
        {
            Err(HoldReason::Policy.because(format!(
                "NodePool {pool} has consolidationPolicy: WhenEmpty, and the node has pods"
            )))
        } else {
            Ok(())
        }
    }
}

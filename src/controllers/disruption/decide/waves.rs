//! Lets a merge remove more nodes than the budget allows at once, a few at a time.
//!
//! Each *wave* is marked, validated and removed as a whole move otherwise is. The nodes that wait
//! their turn are only [outgoing](super::outgoing), and do not count against the budget.

use std::collections::BTreeSet;

use jiff::Timestamp;

use super::budget_use::Budgets;
use super::hold::{Hold, HoldReason};
use super::pass::DisruptionPass;
use super::view::{ManagedNode, ManagedNodes};
use crate::api::MoveReason::Underutilized;

/// Both sets hold the names of claims.
pub(super) struct Waves {
    pub current: BTreeSet<String>,
    pub queued: Vec<String>,
    /// That of the current wave, from 1.
    pub number: usize,
    pub began: Timestamp,
    /// When all of the current wave were being deleted.
    pub ended: Option<Timestamp>,
    /// Whether any node has been removed.
    pub has_removed: bool,
}

impl Waves {
    /// Starts with as many of `claims`, in their order, as may go now.
    pub fn new(
        claims: Vec<String>,
        view: &ManagedNodes,
        budgets: &mut Budgets,
        pass: &mut DisruptionPass,
    ) -> Self {
        let mut waves = Self {
            current: BTreeSet::new(),
            queued: claims,
            number: 0,
            began: view.now,
            ended: None,
            has_removed: false,
        };
        _ = waves.next(view, budgets, pass);
        waves
    }

    /// Begins the next wave, or says what holds the first of the nodes that are left.
    pub fn next(
        &mut self,
        view: &ManagedNodes,
        budgets: &mut Budgets,
        pass: &mut DisruptionPass,
    ) -> Result<(), Hold> {
        let (mut wave, mut first_hold) = (BTreeSet::new(), None);
        self.queued.retain(|name| {
            let Some(managed) = view.nodes.get(&**name).filter(|it| !it.is_leaving()) else {
                return false;
            };
            let hold = may_go(managed, view, budgets).err();
            pass.holds
                .insert(name.clone(), hold.is_some().then(Hold::merging));
            let Some(hold) = hold else {
                budgets.charge(managed);
                wave.insert(name.clone());
                return false;
            };
            first_hold.get_or_insert(hold);
            true
        });
        if wave.is_empty() {
            return Err(first_hold
                .unwrap_or_else(|| HoldReason::Validating.because("its other nodes have gone")));
        }
        (self.current, self.began, self.ended) = (wave, view.now, None);
        self.number += 1;
        Ok(())
    }
}

/// `consolidateAfter` is not asked again, since the merge's own pods may have restarted it.
fn may_go(managed: &ManagedNode, view: &ManagedNodes, budgets: &Budgets) -> Result<(), Hold> {
    managed.check_unprotected(Underutilized, view.now)?;
    view.check_evictable(managed, |pdb| pdb.disruptions_allowed <= 0)?;
    budgets.allow(managed, Underutilized, 0)
}

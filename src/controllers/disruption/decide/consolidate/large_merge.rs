//! Finds a merge of more nodes than the budget allows at once, to be carried out in waves.
//!
//! A budget of 10% lets a pool of ten nodes or fewer lose one at a time. Without this, its small
//! nodes would never be merged, though each pays for a disk and for its daemons.

use itertools::Itertools;

use super::consolidation::{Consolidation, Placing};
use super::finder::Finder;
use crate::api::MoveReason::Underutilized;
use crate::api::labels;
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::disruption::decide::view::ManagedNode;

/// The most nodes in such a merge, which bounds how long both they and their replacement are billed.
const LARGEST: usize = 12;
/// How many of a pool's or a zone's smallest nodes are considered.
const CONSIDERED: usize = 2 * LARGEST;
const MOST_LEFT_OUT: usize = 3;
/// The share of the price that such a merge must save. It is high since the nodes may be full, and all
/// their pods move.
pub(super) const MARGIN: f64 = 0.15;

impl<'s, 'a> Finder<'_, 's, 'a> {
    /// The best such merge among the candidates of one pool.
    pub(super) fn best_large_merge(
        &mut self,
        candidates: &[&'s ManagedNode<'a>],
        pool: &str,
    ) -> Option<Consolidation<'s, 'a>> {
        let own = candidates.iter().filter(|it| it.pool_name == pool);
        let at_once = self.budgets.at_once(pool, Underutilized);
        if at_once >= LARGEST.min(own.clone().count()) {
            return None;
        }
        let smallest_first = self.simulator.appraiser.cheapest_first(own.copied());
        let mut merges = Vec::new();
        if !self.grow_merges(&smallest_first, at_once, &mut merges) {
            // Pods that are spread over zones can be merged only within one.
            let zone = |it: &ManagedNode<'a>| it.node.label(labels::ZONE);
            for own in smallest_first.iter().map(|it| zone(it)).unique() {
                let nodes = smallest_first.iter().copied().filter(|it| zone(it) == own);
                self.grow_merges(&nodes.collect_vec(), at_once, &mut merges);
            }
        }
        (merges.into_iter()).max_by(|a, b| a.worth(MARGIN).total_cmp(&b.worth(MARGIN)))
    }

    /// Commits each of these merges, of another search, that this one finds too.
    pub(super) fn merge_all<'m>(
        &mut self,
        merges: impl IntoIterator<Item = &'m Consolidation<'s, 'a>>,
    ) where
        's: 'm,
    {
        for merge in merges {
            if let Ok(merge) = self.evaluate_large_merge(&merge.group) {
                self.commit(merge, true);
            }
        }
    }

    /// Adds to `merges` those of more than `at_once` nodes that are found by taking `nodes` in turn.
    /// Returns whether none had to be passed over.
    fn grow_merges(
        &mut self,
        nodes: &[&'s ManagedNode<'a>],
        at_once: usize,
        merges: &mut Vec<Consolidation<'s, 'a>>,
    ) -> bool {
        let mut takes_all = true;
        // Sizes come in steps, so a group may fill one better without its smallest nodes.
        for left_out in 0..=MOST_LEFT_OUT {
            let mut group = Vec::new();
            for managed in nodes.iter().take(CONSIDERED).skip(left_out) {
                // The largest node goes first, so that the double bill falls soonest.
                group.insert(0, *managed);
                if group.len() > LARGEST {
                    break;
                } else if !self.simulator.fits_one_node(&group) {
                    group.remove(0);
                    takes_all = false;
                } else if group.len() > at_once {
                    merges.extend(self.evaluate_large_merge(&group));
                }
            }
        }
        takes_all
    }

    /// The merge of `group` into one new node, if it saves enough and its first node may go now.
    ///
    /// That node must hold all the pods. kube-scheduler may give the spare room of other nodes to the
    /// pods of an early wave, in pieces that leave none for a later one.
    pub(super) fn evaluate_large_merge(
        &mut self,
        group: &[&'s ManagedNode<'a>],
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        self.check_budgets(&group[..group.len().min(1)])?;
        let merge = self.simulator.evaluate_with(group, Placing::NewNodesOnly)?;
        match &merge.launches[..] {
            [launch] if merge.worth(MARGIN) > 0.0 => {
                self.limits.allow_within(launch).map(|()| merge)
            }
            _ => Err(HoldReason::NothingCheaper
                .because("no one new node saves 15% of what these nodes cost")),
        }
    }
}

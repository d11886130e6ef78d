//! Finds a merge of more nodes than the budget allows at once, to be carried out in waves.
//!
//! A budget of 10% lets a pool of ten nodes or fewer lose one at a time. Without this, its small
//! nodes would never be merged, though each pays for a disk and for its daemons.

use itertools::Itertools;

use super::simulator::{Consolidation, Placing, SEVERAL_MARGIN, Simulator};
use crate::api::MoveReason::Underutilized;
use crate::api::labels;
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::disruption::decide::search::Search;
use crate::controllers::disruption::decide::view::ManagedNode;

/// The most nodes in such a merge, which bounds how long both they and their replacement are billed.
const LARGEST: usize = 12;
/// How many of a pool's or a zone's smallest nodes are considered.
const CONSIDERED: usize = 2 * LARGEST;
const MOST_LEFT_OUT: usize = 3;

/// What a merge saves beyond its margin. A large node that adds little to the saving lowers this, so
/// its pods are left where they are.
fn worth(merge: &Consolidation) -> f64 {
    merge.saving - SEVERAL_MARGIN * merge.gross
}

impl<'s, 'a> Search<'s, 'a> {
    /// The best such merge among one pool's candidates, unless ordinary moves should come first.
    pub(super) fn best_large_merge(
        &self,
        mut candidates: Vec<&'s ManagedNode<'a>>,
        simulator: &mut Simulator<'_, 'a>,
    ) -> Option<Consolidation<'s, 'a>> {
        let pool = candidates.first()?.pool_name;
        let at_once = self.budgets.at_once(pool, Underutilized);
        if at_once >= LARGEST.min(candidates.len()) || !self.moves.allows_waves(pool) {
            return None;
        }
        candidates.retain(|it| !simulator.is_taken(it));
        let priced = candidates.into_iter().map(|it| (simulator.hourly(it), it));
        let smallest_first = priced.sorted_by(|(a, _), (b, _)| a.total_cmp(b));
        let smallest_first = smallest_first.map(|(_, it)| it).collect_vec();
        let mut merges = Vec::new();
        if !self.grow_merges(&smallest_first, at_once, simulator, &mut merges) {
            // Pods that are spread over zones can be merged only within one.
            let zone = |it: &ManagedNode<'a>| it.node.label(labels::ZONE);
            for own in smallest_first.iter().map(|it| zone(it)).unique() {
                let nodes = smallest_first.iter().copied().filter(|it| zone(it) == own);
                self.grow_merges(&nodes.collect_vec(), at_once, simulator, &mut merges);
            }
        }
        let best = merges
            .into_iter()
            .max_by(|a, b| worth(a).total_cmp(&worth(b)));
        // Removing or shrinking one node moves fewer pods. And kube-scheduler would send a wave's pods
        // to a node that waits its turn, if that had much room.
        best.filter(|merge| {
            !merge.group.iter().any(|managed| {
                let alone = simulator.evaluate_with(&[managed], Placing::FewestNodes);
                alone.is_ok_and(|it| it.launches.is_empty() || 2.0 * it.saving >= merge.saving)
            })
        })
    }

    /// Adds to `merges` those of more than `at_once` nodes that are found by taking `nodes` in turn.
    /// Returns whether none had to be passed over.
    fn grow_merges(
        &self,
        nodes: &[&'s ManagedNode<'a>],
        at_once: usize,
        simulator: &mut Simulator<'_, 'a>,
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
                } else if !simulator.fits_one_node(&group) {
                    group.remove(0);
                    takes_all = false;
                } else if group.len() > at_once {
                    merges.extend(self.evaluate_large_merge(&group, simulator));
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
        &self,
        group: &[&'s ManagedNode<'a>],
        simulator: &mut Simulator<'_, 'a>,
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        self.check_budgets(&group[..group.len().min(1)])?;
        let merge = simulator.evaluate_with(group, Placing::NewNodesOnly)?;
        match &merge.launches[..] {
            [launch] if worth(&merge) > 0.0 => self.limits.allow_within(launch).map(|()| merge),
            _ => Err(HoldReason::NothingCheaper
                .because("no one new node saves 8% of what these nodes cost")),
        }
    }
}

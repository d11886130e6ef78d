//! Runs consolidation to its end in a simulation, to learn which nodes will go.
//!
//! Each move makes some later ones impossible, and in a small pool a single size is a large part of
//! the bill. So there it tries several first moves, and keeps the sequence that ends best.

use super::consolidation::{Consolidation, Placing};
use super::finder::{Finder, Found};
use super::large_merge::MARGIN;
use crate::controllers::disruption::decide::view::ManagedNode;

/// A sequence has at most this many searches. Each may find what the last one made possible.
const SEARCHES: usize = 3;
/// With more candidates than this, the first moves matter too little to be worth another sequence.
const FEW: usize = 100;

/// The moves that would follow one another until the cluster has settled.
pub(super) struct Sequence<'s, 'a> {
    pub moves: Vec<Found<'s, 'a>>,
    /// What they save, less a margin on the price of the room that their pods take.
    worth: f64,
}

impl<'s, 'a> Finder<'_, 's, 'a> {
    /// Continues from the moves that this search, which looks ahead, has committed.
    pub(super) fn settle(&mut self, candidates: &[&'s ManagedNode<'a>]) -> Sequence<'s, 'a> {
        for _ in 0..SEARCHES {
            let before = self.found.len();
            self.search(candidates);
            if self.found.len() == before {
                break;
            }
        }
        let moves = self.found.iter().map(|it| &it.consolidation);
        let removed = moves.clone().flat_map(|it| &it.group);
        let used = |it| self.simulator.appraiser.hourly(it) * it.utilization();
        let moved: f64 = removed.copied().map(used).sum();
        Sequence {
            worth: moves.map(|it| it.saving).sum::<f64>() - MARGIN * moved,
            moves: std::mem::take(&mut self.found),
        }
    }

    /// Removes each node whose pods need no new one, from the cheapest up.
    fn remove_smallest(&mut self, candidates: &[&'s ManagedNode<'a>]) {
        for managed in (self.simulator.appraiser).cheapest_first(candidates.iter().copied()) {
            let alone = (self.simulator).evaluate_with(&[managed], Placing::FewestNodes);
            if let Some(removal) = alone.ok().filter(|it| it.launches.is_empty()) {
                self.commit(removal, false);
            }
        }
    }
}

/// The best of the `plain` sequence and those that begin otherwise. `start` gives a search of the
/// cluster as it is.
pub(super) fn best<'t, 's, 'a: 't>(
    plain: Sequence<'s, 'a>,
    start: impl Fn() -> Finder<'t, 's, 'a>,
    candidates: &[&'s ManagedNode<'a>],
    merges: &[Consolidation<'s, 'a>],
) -> Sequence<'s, 'a> {
    let after = |begin: &dyn Fn(&mut Finder<'t, 's, 'a>)| {
        let mut finder = start();
        begin(&mut finder);
        finder.settle(candidates)
    };
    let others = [
        (candidates.len() <= FEW).then(|| after(&|it| it.remove_smallest(candidates))),
        (!merges.is_empty()).then(|| after(&|it| it.merge_all(merges))),
    ];
    let better = |a: Sequence<'s, 'a>, b: Sequence<'s, 'a>| if a.worth > b.worth { a } else { b };
    others.into_iter().flatten().fold(plain, better)
}

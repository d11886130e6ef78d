//! Runs consolidation to its end in a simulation, to learn which nodes will go.
//!
//! Each move makes some later ones impossible, and in a small pool a single size is a large part of
//! the bill. So there it tries several first moves, and keeps the course that ends best.

use itertools::Itertools;

use super::finder::{Finder, Found};
use super::large_merge::MARGIN;
use super::simulator::{Consolidation, Placing};
use crate::controllers::disruption::decide::view::ManagedNode;

/// A course has at most this many searches. Each may find what the last one made possible.
const SEARCHES: usize = 3;
/// With more candidates than this, the first moves matter too little to be worth another course.
const FEW: usize = 100;

/// The moves that would follow one another until the cluster has settled. `start` gives a search of
/// the cluster as it is.
pub(super) fn course<'t, 's, 'a: 't>(
    start: impl Fn() -> Finder<'t, 's, 'a>,
    candidates: &[&'s ManagedNode<'a>],
    merges: Vec<Consolidation<'s, 'a>>,
) -> Vec<Found<'s, 'a>> {
    let run = |begin: &mut dyn FnMut(&mut Finder<'t, 's, 'a>)| {
        let mut finder = Finder {
            looks_ahead: true,
            ..start()
        };
        begin(&mut finder);
        for _ in 0..SEARCHES {
            let before = finder.found.len();
            finder.search(candidates);
            if finder.found.len() == before {
                break;
            }
        }
        (worth(&finder), finder.found)
    };
    let mut courses = vec![run(&mut |_| {})];
    if candidates.len() <= FEW {
        courses.push(run(&mut |finder| remove_smallest(finder, candidates)));
    }
    if !merges.is_empty() {
        courses.push(run(&mut |finder| finder.merge_all(&merges)));
    }
    let best = courses.into_iter().max_by(|(a, _), (b, _)| a.total_cmp(b));
    best.map(|(_, moves)| moves).unwrap_or_default()
}

/// Removes each node whose pods need no new one, from the cheapest up.
fn remove_smallest<'s, 'a>(finder: &mut Finder<'_, 's, 'a>, candidates: &[&'s ManagedNode<'a>]) {
    let priced = candidates
        .iter()
        .map(|it| (finder.simulator.hourly(it), *it));
    for (_, managed) in priced.sorted_by(|(a, _), (b, _)| a.total_cmp(b)) {
        let alone = (finder.simulator).evaluate_with(&[managed], Placing::FewestNodes);
        if let Some(removal) = alone.ok().filter(|it| it.launches.is_empty()) {
            finder.commit(removal, false);
        }
    }
}

/// What a course saves, less a margin on the price of the room that its moved pods take.
fn worth(course: &Finder) -> f64 {
    let moves = course.found.iter().map(|it| &it.consolidation);
    let removed = moves.clone().flat_map(|it| &it.group);
    let moved: f64 = (removed.map(|it| course.simulator.hourly(it) * it.utilization())).sum();
    moves.map(|it| it.saving).sum::<f64>() - MARGIN * moved
}

//! Gives each pod a host, or else the topology domains that its new node must be in.
//!
//! This is the only step that goes pod by pod, because spreads and affinities depend on what was
//! placed before. The pods that it leaves to the packer have no rules left but those about a single
//! node.

mod assigner;
mod assignment;
mod candidates;
mod domain_counts;
mod existing;
mod followers;
mod leaders;
mod new_nodes;
mod nominated;
mod place;

use std::rc::Rc;

use fnv::FnvHashMap;

use self::assigner::Assigner;
pub use self::assignment::{Assignment, EarlierRounds, GroupPods, SolveScope};
use self::domain_counts::TopologyCounts;
use self::followers::AffinityNeeds;
use super::planner::Planner;

/// Assigns the batches, in their order. Pods that were nominated in an earlier pass go first.
pub fn assign<'a>(
    planner: &mut Planner<'a>,
    batches: Vec<GroupPods<'a>>,
    scope: &SolveScope,
    earlier: EarlierRounds,
) -> Assignment<'a> {
    let mut assigner = Assigner {
        open: scope.open.clone(),
        hosts: Rc::clone(&planner.hosts),
        groups: Rc::clone(&planner.groups),
        planner,
        scope,
        allowance: earlier.allowance,
        topology: TopologyCounts::new(earlier.opened),
        affinity_needs: AffinityNeeds::default(),
        host_usage: FnvHashMap::default(),
        holders: FnvHashMap::default(),
        occupied: FnvHashMap::default(),
        cheapest: FnvHashMap::default(),
        item_numbers: FnvHashMap::default(),
        pods_per_placement: FnvHashMap::default(),
        out: Assignment::default(),
    };
    let (mut deferred, batches): (Vec<_>, Vec<_>) =
        (batches.into_iter()).partition(|batch| assigner.groups.all[batch.group].is_deferred);
    for batch in &batches {
        assigner.start_counts(batch.group);
    }
    assigner.keep_deferred(&mut deferred);
    // Buffers come last, so that a real pod never loses its place to one or counts on one.
    let (mut buffers, mut batches): (Vec<_>, Vec<_>) = (batches.into_iter())
        .partition(|batch| batch.pods.iter().any(|pod| pod.buffer().is_some()));
    assigner.keep_nominations(&mut batches);
    assigner.place_all(&mut batches, true);
    assigner.keep_buffers_in_place(&mut buffers);
    assigner.place_all(&mut buffers, scope.buys_for_buffers);
    batches.extend(buffers.into_iter().chain(deferred));
    assigner.mark_first_pods();
    Assignment {
        failed: batches,
        uncounted_domains: assigner
            .topology
            .uncounted_domains(&mut assigner.planner.sets),
        ..assigner.out
    }
}

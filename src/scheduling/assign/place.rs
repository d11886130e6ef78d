//! Places the pods of one batch: on a host if one fits, or else on a new node, dropping preferences
//! until either works.

use std::collections::BTreeSet;
use std::rc::Rc;

use fnv::FnvHashMap;

use super::assigner::Assigner;
use super::assignment::GroupPods;
use crate::scheduling::topology::Counter;

impl<'a> Assigner<'_, 'a> {
    /// Places what it can of the batches, and leaves in them the pods that can go nowhere.
    pub(super) fn place_all(&mut self, batches: &mut Vec<GroupPods<'a>>, may_buy: bool) {
        for batch in batches.iter().filter(|batch| !batch.pods.is_empty()) {
            self.note_affinity_needs(batch);
        }
        if may_buy {
            self.place_leaders(batches);
        }
        // Placing one group can satisfy another's affinity or spread. So a batch that is stuck is
        // tried again, in the next sweep, once one of the counters that it waits on has grown.
        let groups = Rc::clone(&self.groups);
        let mut stuck: FnvHashMap<Counter, Vec<usize>> = FnvHashMap::default();
        let (mut due, mut next) = ((0..batches.len()).collect::<BTreeSet<_>>(), 0);
        while let Some(&at) = due.range(next..).next().or(due.first()) {
            due.remove(&at);
            next = at + 1;
            let (group, batch) = (&groups.all[batches[at].group], &mut batches[at]);
            let progress = self.place(batch, may_buy);
            if !batch.pods.is_empty() {
                (group.awaited_counters()).for_each(|it| stuck.entry(it).or_default().push(at));
            }
            if progress && !stuck.is_empty() {
                due.extend(
                    group
                        .counters
                        .iter()
                        .filter_map(|it| stuck.remove(it))
                        .flatten(),
                );
            }
        }
        batches.retain(|batch| !batch.pods.is_empty());
    }

    /// Places what it can of a batch, each pod with as many of its preferences as can be met, and
    /// removes those pods from it. Returns whether any was placed.
    pub(super) fn place(&mut self, batch: &mut GroupPods<'a>, may_buy: bool) -> bool {
        let mut attempts = Vec::new();
        let before = batch.pods.len();
        // The pods are alike, so once one fails the rest would too, unless it was overdue or on
        // hold.
        let mut stuck = false;
        batch.pods.retain(|&pod| {
            if stuck {
                return true;
            }
            let overdue = self.is_overdue(pod);
            let unbound = &self.planner.options.unbound;
            let on_hold = unbound
                .launch_hold(pod, overdue, self.planner.now)
                .is_some();
            let placed = (0..self.planner.stage_count(batch.group)).any(|step| {
                if attempts.len() == step {
                    attempts.push(self.attempt(batch.group, step));
                }
                let attempt = &mut attempts[step];
                let host = if overdue {
                    let unused = self.find_unused_host(attempt);
                    unused.or_else(|| on_hold.then(|| self.find_host(attempt))?)
                } else {
                    self.find_host(attempt)
                };
                if let Some(host) = host {
                    self.place_on_host(pod, attempt.group, &attempt.stage.host_rules, host);
                    return true;
                }
                may_buy && !on_hold && self.send_to_new_node(pod, attempt)
            });
            stuck = !placed && !overdue && !on_hold;
            !placed
        });
        batch.pods.len() < before
    }
}

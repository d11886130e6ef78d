//! Makes a plan from a prepared planner: batches the pods, assigns and packs them, and reports
//! where each one went.

mod commit;
mod rounds;

use std::cmp::Reverse;
use std::sync::Arc;

use fnv::FnvHashMap;
use itertools::Itertools;

use self::rounds::Solution;
use super::assign::{Assignment, GroupPods, SolveScope};
use super::hosts::{HostState, OpenHosts};
use super::offerings::QuotaBalance;
use super::options::Strategy;
use super::pack::Packing;
use super::plan::{Placement, Plan, Unschedulable};
use super::planner::Planner;
use super::pricing::Ledger;
use crate::api::Reason;
use crate::api::record::Cause;

impl<'a> Planner<'a> {
    /// Plans for the pods that wait now.
    pub(super) fn plan_waiting(&mut self) -> Plan {
        self.plan_for_waiting(true, false)
    }

    /// Plans for them without buying for buffers. With `commit`, later plans find that capacity used.
    pub(super) fn reserve_for_waiting(&mut self, commit: bool) -> Plan {
        self.plan_for_waiting(false, commit)
    }

    fn plan_for_waiting(&mut self, buys_for_buffers: bool, commit: bool) -> Plan {
        let open = OpenHosts::new(&self.hosts.all, |host| {
            matches!(host.state, HostState::Ready | HostState::InFlight)
        });
        let scope = SolveScope {
            removed: Vec::new(),
            open,
            offerings: self.launchable,
            balance: self.committed.balance.clone(),
            ledger: self.committed.ledger.clone(),
            buys_for_buffers,
        };
        self.plan(
            (0..self.waiting).collect(),
            &scope,
            self.options.strategy,
            commit,
        )
    }

    /// Plans for `pods`, which are indexes of [`Self::pods`]. The largest pods go first, and those
    /// with an affinity to other pods last.
    pub(super) fn plan(
        &mut self,
        pods: Vec<usize>,
        scope: &SolveScope,
        strategy: Strategy,
        commit: bool,
    ) -> Plan {
        let mut plan = Plan::default();
        let mut batches: FnvHashMap<usize, Vec<_>> = FnvHashMap::default();
        for at in pods {
            match &self.groups.of_pod[at] {
                Ok(group) => batches.entry(*group).or_default().push(self.pods[at]),
                Err(problem) => {
                    let cause = Arc::new(Cause::new(
                        Reason::NoCompatibleInstanceTypes,
                        problem.clone(),
                    ));
                    plan.unschedulable.push(Unschedulable {
                        pod: Arc::clone(self.pods[at]),
                        cause,
                    });
                }
            }
        }
        let mut batches = batches
            .into_iter()
            .map(|(group, pods)| GroupPods { group, pods })
            .collect_vec();
        for batch in &mut batches {
            batch
                .pods
                .sort_unstable_by_key(|pod| (pod.created, &pod.uid));
        }
        batches.sort_by_cached_key(|batch| {
            let (group, first) = (&self.groups.all[batch.group], batch.pods[0]);
            (
                group.follows_others(),
                Reverse(group.need),
                first.created,
                &first.uid,
            )
        });
        let deferred = batches
            .iter()
            .filter(|it| self.groups.all[it.group].is_deferred);
        plan.deferred = deferred
            .flat_map(|it| it.pods.iter().copied())
            .cloned()
            .collect();
        let Solution {
            assignment,
            packing,
            balance_left,
        } = self.solve(&batches, scope, strategy);
        if commit {
            self.commit(&assignment, &packing, &scope.ledger);
        }
        self.fill_plan(
            assignment,
            &packing,
            (&balance_left, &scope.ledger),
            &mut plan,
        );
        plan.buffered = (plan.placed.extract_if(.., |it| it.pod.buffer().is_some())).collect();
        let left_out = [&mut plan.unschedulable, &mut plan.ignored].into_iter();
        plan.unbuffered = left_out
            .flat_map(|all| all.extract_if(.., |it| it.pod.buffer().is_some()))
            .collect();
        plan
    }

    /// Adds the placements, the launches and the pods that were left out to `plan`.
    fn fill_plan(
        &mut self,
        assignment: Assignment<'a>,
        packing: &Packing,
        (balance_left, ledger): (&QuotaBalance, &Ledger),
        plan: &mut Plan,
    ) {
        plan.placed
            .extend(assignment.on_hosts.iter().map(|&(pod, host, _)| {
                let host = &self.hosts.all[host];
                let waited = (self.options.nominations.of(&pod.uid))
                    .map(|nomination| host.wait_of(pod, nomination.since, self.now));
                Placement {
                    late: waited >= Some(self.options.settings.binding_patience),
                    pod: Arc::clone(pod),
                    claim: host.claim.map(|_| host.name.to_owned()),
                    node: host.node.map(|node| node.name.clone()),
                }
            }));
        let mut item_pods = assignment
            .item_pods
            .into_iter()
            .map(Vec::into_iter)
            .collect_vec();
        let mut bins = Vec::new();
        for bin in &packing.bins {
            let mut pods = Vec::new();
            for &(item, count) in &bin.contents {
                pods.extend(
                    item_pods[item]
                        .by_ref()
                        .take(count as usize)
                        .map(|(pod, _)| Arc::clone(pod)),
                );
            }
            bins.push((bin, pods));
        }
        plan.launches = self.launches.all(&self.sets, ledger, bins);
        let unpacked = item_pods
            .into_iter()
            .flatten()
            .map(|(pod, (group, _))| (pod, group));
        for (pod, group) in unpacked.chain(
            assignment
                .failed
                .iter()
                .flat_map(|batch| batch.pods.iter().map(|pod| (*pod, batch.group))),
        ) {
            if let Some(cause) = self.options.unbound.launch_hold(pod, false, self.now) {
                let (pod, cause) = (Arc::clone(pod), Arc::new(cause));
                plan.unschedulable.push(Unschedulable { pod, cause });
                continue;
            }
            let cause = self.cause(group, balance_left);
            if cause.reason == Reason::PlanningDeferred && !self.groups.all[group].is_deferred {
                plan.deferred.push(Arc::clone(pod));
            }
            let list = if self.groups.all[group].opts_out() && pod.node_name.is_none() {
                &mut plan.ignored
            } else {
                &mut plan.unschedulable
            };
            list.push(Unschedulable {
                pod: Arc::clone(pod),
                cause,
            });
        }
    }
}

//! Simulates the removal of nodes, many times over one snapshot, for the disruption controller.

use std::rc::Rc;
use std::sync::Arc;

use fnv::FnvHashSet;
use itertools::Itertools;
use jiff::Timestamp;

use super::assign::SolveScope;
use super::hosts::{HostState, Hosts, OpenHosts};
use super::market::Market;
use super::offerings::OfferingSet;
use super::options::{Options, Strategy};
use super::plan::Plan;
use super::planner::{Planner, waiting_pods};
use super::topology::Storage;
use crate::model::{Pod, Snapshot};

/// Answers where the pods of some nodes would go. It is not `Send`: make it on the thread that uses it.
pub struct WhatIf<'a> {
    planner: Planner<'a>,
    /// The Nodes that a trial gives no pods, unless it says so.
    avoided: FnvHashSet<usize>,
    /// The hosts that take pods, indexed by [`RemovalTrial::anywhere`]. Cached until the next
    /// commit.
    open_hosts: [Option<OpenHosts>; 2],
}

/// A removal to try.
#[derive(Clone, Copy)]
pub struct RemovalTrial<'t> {
    /// The nodes that would go, by their own or their claims' names.
    pub without: &'t [&'t str],
    /// Give pods even to the Nodes that are [avoided](WhatIf::avoiding). In-flight claims never get
    /// any.
    pub anywhere: bool,
    /// Launch nothing: pods that fit no existing node are unschedulable.
    pub no_launches: bool,
    /// Give no pod to an existing node.
    pub launches_only: bool,
    /// Also report a pod that kube-scheduler could strand by binding otherwise than planned.
    pub cautious: bool,
    /// Moved pods that get room twice over, as slack for kube-scheduler. The plan lists each once.
    pub doubled: &'t [Arc<Pod>],
    /// [`Strategy::FirstFit`] gives a single node whenever one can hold the pods.
    pub strategy: Strategy,
}

impl<'t> RemovalTrial<'t> {
    pub fn without(nodes: &'t [&'t str]) -> Self {
        Self {
            without: nodes,
            anywhere: false,
            no_launches: false,
            launches_only: false,
            cautious: false,
            doubled: &[],
            strategy: Strategy::Cheapest,
        }
    }
}

impl<'a> WhatIf<'a> {
    /// Prepares, and plans first for the pods that wait anyway: pending ones, and those of nodes that
    /// are being deleted or are in [`Options::leaving`]. Buffers then take what room there is, and
    /// their pods move with the others.
    pub fn new(
        snapshot: &'a Snapshot,
        market: &'a Market,
        options: &'a Options,
        now: Timestamp,
    ) -> Self {
        Self::with_buffer_pods(&snapshot.buffer_pods, snapshot, market, options, now)
    }

    /// As [`Self::new`], but the room of buffers is free, as it is to kube-scheduler.
    pub fn without_buffers(
        snapshot: &'a Snapshot,
        market: &'a Market,
        options: &'a Options,
        now: Timestamp,
    ) -> Self {
        Self::with_buffer_pods(&[], snapshot, market, options, now)
    }

    fn with_buffer_pods(
        buffer_pods: &'a [Arc<Pod>],
        snapshot: &'a Snapshot,
        market: &'a Market,
        options: &'a Options,
        now: Timestamp,
    ) -> Self {
        let storage = Storage::new(snapshot, &market.catalog);
        let hosts = Hosts::new(snapshot, market, &storage, &options.leaving);
        let mut pods = waiting_pods(snapshot, &hosts, now);
        pods.extend(buffer_pods);
        let waiting = pods.len();
        let pods_of_host = hosts.all.iter().map(|host| {
            let start = pods.len();
            if host.state != HostState::Leaving {
                pods.extend(host.movable_pods());
            }
            (start..pods.len()).collect()
        });
        let pods_of_host = pods_of_host.collect();
        let mut planner = Planner::new(
            (pods, waiting),
            hosts,
            &storage,
            snapshot,
            market,
            options,
            now,
        );
        planner.committed.pods_of_host = pods_of_host;
        planner.committed.pod_numbers = planner
            .pods
            .iter()
            .enumerate()
            .map(|(at, pod)| (Arc::as_ptr(pod), at))
            .collect();
        // The pods that are waiting already get their capacity before any trial does.
        planner.reserve_for_waiting(true);
        Self {
            planner,
            avoided: FnvHashSet::default(),
            open_hosts: [None, None],
        }
    }

    /// Keeps pods off the Nodes with these names.
    pub fn avoiding<'n>(mut self, nodes: impl IntoIterator<Item = &'n str>) -> Self {
        let hosts = nodes
            .into_iter()
            .filter_map(|name| self.planner.host_named.get(name));
        self.avoided.extend(hosts);
        self.open_hosts = [None, None];
        self
    }

    /// Plans for the movable pods of the nodes that would go, and changes nothing. Those nodes' share
    /// of their pools' limits is free again; their quota is not, since replacements come first.
    pub fn simulate(&mut self, trial: &RemovalTrial) -> Plan {
        self.run(trial, false)
    }

    /// Like [`Self::simulate`], but later trials find the nodes gone and the capacity, limits and
    /// quota used.
    pub fn commit(&mut self, trial: &RemovalTrial) -> Plan {
        self.run(trial, true)
    }

    fn run(&mut self, trial: &RemovalTrial, commit: bool) -> Plan {
        let planner = &mut self.planner;
        let offers = Rc::clone(&planner.sets.offers);
        let going = trial
            .without
            .iter()
            .filter_map(|name| planner.host_named.get(name).copied());
        let going = going
            .filter(|host| planner.committed.removed.binary_search(host).is_err())
            .sorted()
            .dedup()
            .collect_vec();
        let removed = going
            .iter()
            .merge(&planner.committed.removed)
            .copied()
            .collect_vec();
        let open_hosts = self.open_hosts[usize::from(trial.anywhere)].get_or_insert_with(|| {
            let mut open =
                OpenHosts::new(&planner.hosts.all, |host| host.state == HostState::Ready);
            let avoided = self.avoided.iter().filter(|_| !trial.anywhere);
            avoided.for_each(|host| open.close(*host));
            open
        });
        let mut open = match trial.launches_only {
            true => OpenHosts::new(&planner.hosts.all, |_| false),
            false => open_hosts.clone(),
        };
        removed.iter().for_each(|host| open.close(*host));
        let mut balance = planner.committed.balance.clone();
        let mut vacated = Vec::new();
        for host in going.iter().map(|host| &planner.hosts.all[*host]) {
            if let Some(pool) = offers.pools.iter().position(|it| host.counts_in(it.name)) {
                balance.refund(&offers.limit_charges(pool, &host.capacity, &host.labels));
                vacated.extend(host.zone().map(|zone| (pool, zone)));
            }
        }
        let offerings = if trial.no_launches {
            OfferingSet::EMPTY
        } else {
            planner.launchable
        };
        let doubled = (trial.doubled.iter())
            .filter_map(|pod| planner.committed.pod_numbers.get(&Arc::as_ptr(pod)));
        let pods = going
            .iter()
            .flat_map(|host| &planner.committed.pods_of_host[*host])
            .chain(doubled)
            .copied()
            .collect();
        let vms = going
            .iter()
            .map(|host| planner.bill.coverable(planner.hosts.all[*host].name));
        let ledger = planner.committed.ledger.with(vms, -1);
        let prepaid_released = planner.committed.ledger.settle().prepaid - ledger.settle().prepaid;
        let scope = SolveScope {
            removed,
            open,
            offerings,
            balance,
            ledger,
            buys_for_buffers: true,
        };
        // The removed nodes must not count in their zones. Otherwise replacing a pool's nodes one
        // by one would move them all to the first zone.
        let count = |more| {
            for &(pool, zone) in &vacated {
                offers.count_nodes(pool, zone, more);
            }
        };
        count(-1);
        let mut plan = planner.plan(pods, &scope, trial.strategy, commit);
        if trial.cautious && !commit {
            let stranded = planner.could_strand(&going, &scope.removed, &plan);
            plan.unschedulable.extend(stranded);
            if plan.unschedulable.is_empty() {
                plan.crowded_out = planner.crowded_out(&scope.open, &plan);
            }
        }
        if !trial.doubled.is_empty() {
            let mut seen = FnvHashSet::default();
            (plan.placed).retain(|it| seen.insert(Arc::as_ptr(&it.pod)));
            for launch in &mut plan.launches {
                launch.pods.retain(|pod| seen.insert(Arc::as_ptr(pod)));
            }
        }
        if commit {
            planner.committed.removed = scope.removed;
            self.open_hosts = [None, None];
        } else {
            count(1);
        }
        Plan {
            prepaid_released,
            ..plan
        }
    }
}

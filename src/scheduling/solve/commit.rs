//! Applies a solution to the planner's state, so that later removal trials build on it.

use std::rc::Rc;
use std::sync::Arc;

use itertools::Itertools;

use crate::scheduling::assign::Assignment;
use crate::scheduling::pack::Packing;
use crate::scheduling::planner::Planner;
use crate::scheduling::pricing::Ledger;

impl<'a> Planner<'a> {
    /// Makes a solve's result the starting point of the next solve.
    pub(super) fn commit(
        &mut self,
        assignment: &Assignment<'a>,
        packing: &Packing,
        ledger: &Ledger,
    ) {
        // These are shared only while a solve runs, so both can be borrowed here.
        let (Some(hosts), Some(groups)) =
            (Rc::get_mut(&mut self.hosts), Rc::get_mut(&mut self.groups))
        else {
            return;
        };
        for (pod, at, rules) in &assignment.on_hosts {
            let number = self.committed.pod_numbers[&Arc::as_ptr(pod)];
            let (host, Ok(group)) = (&mut hosts.all[*at], &groups.of_pod[number]) else {
                continue;
            };
            let group = &groups.all[*group];
            host.free -= &pod.shape.requests;
            group
                .volumes
                .attach(&mut host.attachable, &groups.host_counts[*at]);
            groups.host_counts[*at].add(rules, 1);
            group
                .counters
                .iter()
                .for_each(|counter| groups.residents[*counter].push(*at));
            self.committed.pods_of_host[*at].push(number);
        }
        let mut item_pods = assignment
            .item_pods
            .iter()
            .map(|item_pods| item_pods.iter())
            .collect_vec();
        for bin in &packing.bins {
            let offers = &self.sets.offers;
            offers.count_nodes(
                offers.all[bin.offer].pool,
                offers.label_set(bin.offer).zone,
                1,
            );
            if !self.committed.offers.contains(&bin.offer) {
                self.committed.offers.push(bin.offer);
            }
            for &(item, count) in &bin.contents {
                for counter in item_pods[item]
                    .by_ref()
                    .take(count as usize)
                    .flat_map(|(_, (group, _))| groups.all[*group].counters.iter())
                {
                    self.committed
                        .bought
                        .entry(*counter)
                        .or_default()
                        .push(bin.offer);
                }
            }
        }
        self.committed.balance = packing.balance.clone();
        let bought = packing
            .bins
            .iter()
            .map(|bin| self.sets.offers.coverable(bin.offer));
        self.committed.ledger = ledger.with(bought, 1);
    }
}

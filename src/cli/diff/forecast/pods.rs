//! Stands in for Kubernetes: evictions, rollouts and the counts of PodDisruptionBudgets. A pod goes
//! where it was planned to, and is Ready at once.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use itertools::Itertools;
use kube::ResourceExt;

use super::world::{World, node_name, unbind};
use crate::api::period::after;
use crate::api::{Resources, taints};
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::disruption::decide::pdbs::PdbIndex;
use crate::model::join::pods_by_node;
use crate::model::{Pod, PodPhase};

impl World {
    /// Runs pods on Nodes. The keys are the pods' UIDs.
    pub(super) fn bind(&mut self, nodes: &HashMap<String, String>) {
        for pod in self
            .snapshot
            .pods
            .iter_mut()
            .filter(|it| it.node_name.is_none())
        {
            if let Some(node) = nodes.get(&pod.uid) {
                let pod = Arc::make_mut(pod);
                (pod.node_name, pod.unschedulable_since) = (Some(node.clone()), None);
                (pod.phase, pod.ready, pod.started) = (PodPhase::Running, true, Some(self.now));
                self.pod_events.insert(node.clone(), self.now);
            }
        }
    }

    /// Evicts the pods of the claims that are being deleted, unless one of them is protected.
    pub(super) fn drain(&mut self) {
        let (snapshot, now) = (&self.snapshot, self.now);
        let draining = (snapshot.claims.iter())
            .filter(|it| it.is_deleting() && !self.deleting.contains_key(&it.name_any()))
            .collect_vec();
        if draining.is_empty() {
            return;
        }
        let (pods, pdbs) = (pods_by_node(&snapshot.pods), PdbIndex::new(&snapshot.pdbs));
        let hold = |pod: &Pod| {
            let mut own = pdbs.of(pod).into_iter();
            let pdb = own.find(|it| it.disruptions_allowed <= 0 && pod.ready);
            let why = |it: &str| format!("its drain waits for pod {}, which has {it}", pod.key());
            match pdb {
                _ if pod.is_protected(now) => {
                    Some(HoldReason::DoNotDisrupt.because(why("do-not-disrupt")))
                }
                Some(pdb) => {
                    let pdb = format!("PodDisruptionBudget {}", pdb.name);
                    Some(HoldReason::PodDisruptionBudget.because(why(&pdb)))
                }
                None => None,
            }
        };
        let mut evicted = Vec::new();
        for claim in draining {
            let (name, node) = (claim.name_any(), node_name(claim));
            let own = pods.get(&*node).into_iter().flatten();
            let own = own.copied().filter(|pod| !pod.belongs_to_node());
            let held: Vec<(_, Hold)> = (own.clone())
                .filter_map(|pod| Some((pod.key(), hold(pod)?)))
                .collect();
            let deadline = claim.drain_deadline();
            if let Some((_, hold)) = held.first().filter(|_| deadline.is_none_or(|at| now < at)) {
                self.holds.insert(name, hold.clone());
                self.deadlines.extend(deadline);
                continue;
            }
            self.forced.extend(held.into_iter().map(|(pod, _)| pod));
            evicted.extend(own);
            self.holds.remove(&name);
            self.booting.remove(&name);
            self.deleting.insert(name, after(now, self.boot));
        }
        let open = (snapshot.nodes.iter()).filter(|it| !it.has_taint(taints::DISRUPTED));
        let open: HashMap<_, _> = open.map(|it| (&it.name, it)).collect();
        let (mut free, mut bound) = (HashMap::new(), HashMap::new());
        for pod in evicted.iter().filter(|pod| pod.has_successor()) {
            let planned = self.destinations.remove(&pod.key());
            let planned = planned.as_ref().or(self
                .destinations
                .get(pod.node_name.as_deref().unwrap_or_default()));
            let Some(node) = planned.and_then(|name| open.get(name)) else {
                continue;
            };
            let free = free.entry(&node.name).or_insert_with(|| {
                let residents = pods.get(&*node.name).into_iter().flatten();
                &node.allocatable - &residents.map(|it| &it.shape.requests).sum::<Resources>()
            });
            if pod.shape.requests.fits(free) && pod.shape.selects(&node.labels) {
                *free -= &pod.shape.requests;
                bound.insert(pod.uid.clone(), node.name.clone());
            }
        }
        let evicted: HashSet<_> = evicted.iter().map(|pod| pod.uid.clone()).collect();
        self.snapshot.pods.retain_mut(|pod| {
            if !evicted.contains(&pod.uid) {
                return true;
            }
            match pod.has_successor() {
                true => self.moved.insert(pod.key()),
                false => self.lost.insert(pod.key()),
            };
            unbind(Arc::make_mut(pod), now);
            pod.has_successor()
        });
        self.bind(&bound);
    }

    /// For each rollout, how many old pods it may have deleted by now, and how many new ones made.
    fn rollout_targets(&self) -> Vec<(usize, usize)> {
        let pods = self
            .snapshot
            .pods
            .iter()
            .filter(|_| !self.rollouts.is_empty());
        let ready: HashSet<_> = pods.filter(|it| it.ready).map(|it| &it.uid).collect();
        let targets = self.rollouts.iter().map(|it| {
            let (all, new) = (it.pods.len(), it.pods.iter().take(it.made));
            let available = new.filter(|(_, new)| ready.contains(&new.uid)).count();
            // Deleting a pod that is not Ready costs no availability.
            let old = it.pods.iter().skip(it.deleted);
            let unready = old.take_while(|(old, _)| !ready.contains(&old.uid)).count();
            let deleted = available.saturating_add(it.pace.unavailable);
            let deleted = deleted.max(it.deleted + unready).min(all);
            (deleted, deleted.saturating_add(it.pace.surge).min(all))
        });
        targets.collect()
    }

    pub(super) fn rollouts_can_go_on(&self) -> bool {
        let mut pairs = self.rollouts.iter().zip(self.rollout_targets());
        pairs.any(|(it, target)| target != (it.deleted, it.made))
    }

    /// Takes each rollout as far as its pace allows. Returns whether any pod came or went.
    pub(super) fn roll_out(&mut self) -> bool {
        let (mut old, mut new) = (HashSet::new(), Vec::new());
        for ((deleted, made), it) in self.rollout_targets().into_iter().zip(&mut self.rollouts) {
            let going = it.pods.iter().take(deleted).skip(it.deleted);
            old.extend(going.map(|(old, _)| old.uid.clone()));
            new.extend(
                it.pods
                    .iter()
                    .take(made)
                    .skip(it.made)
                    .map(|it| it.1.clone()),
            );
            (it.deleted, it.made) = (deleted, made);
        }
        if old.is_empty() && new.is_empty() {
            return false;
        }
        for pod in self
            .snapshot
            .pods
            .extract_if(.., |it| old.contains(&it.uid))
        {
            (self.pod_events).extend(pod.node_name.clone().map(|node| (node, self.now)));
        }
        self.snapshot.pods.extend(new);
        (self.snapshot).prepare(&self.options.settings.scheduler_config);
        true
    }

    /// Gives each PodDisruptionBudget the allowance that its pods now leave.
    pub(super) fn count_healthy_pods(&mut self) {
        let (index, mut counts) = (PdbIndex::new(&self.snapshot.pdbs), HashMap::new());
        for pod in &self.snapshot.pods {
            for pdb in index.of(pod) {
                let (all, ready) = counts.entry(std::ptr::from_ref(pdb)).or_insert((0, 0));
                (*all, *ready) = (*all + 1, *ready + usize::from(pod.ready));
            }
        }
        for pdb in &mut self.snapshot.pdbs {
            let (all, ready) = counts.remove(&Arc::as_ptr(pdb)).unwrap_or_default();
            let allowed = pdb.would_allow(all, ready);
            if allowed != pdb.disruptions_allowed {
                Arc::make_mut(pdb).disruptions_allowed = allowed;
            }
        }
    }
}

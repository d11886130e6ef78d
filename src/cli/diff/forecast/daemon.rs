//! Asks the controllers' decisions, and carries out their answers on the forecast's cluster.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use jiff::Timestamp;
use kube::ResourceExt;

use super::world::{World, node_name, unbind};
use crate::api::conditions::{DISRUPTION_REASON, DRIFTED};
use crate::api::period::after;
use crate::api::record::{Cause, Record};
use crate::api::{Condition, ConditionStatus, MoveReason, NodeClaim, Reason, taints};
use crate::cli::diff::changes::NodeChange;
use crate::controllers::disruption::decide::claim_updates::with_drain_deadline;
use crate::controllers::disruption::decide::forced::Forced;
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::disruption::decide::{
    DisruptionEvent, DisruptionInputs, DisruptionWrite, MoveReport,
};
use crate::controllers::nodepool::decide::Scaling;
use crate::controllers::preview;
use crate::controllers::provisioning::decide::schedule;
use crate::scheduling::static_pool_launches;

/// As [`World::count_work`] counts them, beside a disruption pass that plans nothing.
const PLANNING_WORK: usize = 3;
const SEARCH_WORK: usize = 15;

impl World {
    /// Does all that follows at once from the clock and from the last disruption pass.
    pub(super) fn react(&mut self) {
        self.deadlines.clear();
        let arrived = self.advance_machines();
        self.judge_drift(|claim| arrived.contains(&claim.name_any()));
        self.force_removals();
        self.scale_static_pools();
        self.drain();
        self.roll_out();
        while self.provision() && self.work <= super::EXACT_WORK && self.roll_out() {}
        self.count_healthy_pods();
    }

    pub(super) fn judge_drift(&mut self, is_due: impl Fn(&NodeClaim) -> bool) {
        let rules = (&*self.market.catalog, &self.settings);
        preview::judge_drift(&mut self.snapshot, is_due, rules, self.now);
    }

    /// Deletes the claims that are given up, or whose removal is forced.
    fn force_removals(&mut self) {
        let (snapshot, mut removals) = (&self.snapshot, HashMap::new());
        for claim in snapshot.claims.iter().filter(|it| !it.is_staying()) {
            if !self.going.contains_key(&claim.name_any()) {
                let record = Record::read(claim.annotations());
                let deleted = || Cause::new(Reason::Deleted, "its claim was deleted");
                let cause = record.removal.or(record.failure).unwrap_or_else(deleted);
                removals.insert(claim.name_any(), (cause, None));
            }
        }
        let rules = (&self.settings, self.switches());
        for (claim, _, forced) in preview::forced_removals(snapshot, rules, self.now) {
            let pause = snapshot.pauses.of_claim(claim, self.now);
            match forced {
                Forced::Remove(cause, at) => _ = removals.insert(claim.name_any(), (cause, at)),
                Forced::Wait(at) if pause.is_none_or(|it| it.until.is_some()) => {
                    self.deadlines.extend(at)
                }
                Forced::Wait(_) | Forced::RepairPaused(_) => {}
            }
        }
        self.delete_claims(removals);
    }

    /// Each removal has its cause, and perhaps a deadline for the drain.
    fn delete_claims(&mut self, mut removals: HashMap<String, (Cause, Option<Timestamp>)>) {
        self.events += removals.len();
        for claim in &mut self.snapshot.claims {
            let name = claim.metadata.name.as_ref();
            let Some((name, (cause, deadline))) = name.and_then(|it| removals.remove_entry(it))
            else {
                continue;
            };
            let claim = Arc::make_mut(claim);
            if let Some(hurried) = deadline.and_then(|at| with_drain_deadline(claim, at, &cause)) {
                *claim = hurried;
            }
            claim
                .metadata
                .deletion_timestamp
                .get_or_insert(self.now.into());
            self.holds.remove(&name);
            self.going.entry(name).or_insert_with(|| NodeChange {
                node: Some(node_name(claim)),
                ..NodeChange::of(claim, cause.reason, &cause.message, self.now)
            });
        }
    }

    fn scale_static_pools(&mut self) {
        self.shortfalls.clear();
        for pool in self
            .snapshot
            .pools
            .clone()
            .iter()
            .filter(|it| it.is_static())
        {
            let (snapshot, now) = (&self.snapshot, self.now);
            let scaling = preview::scaling(pool, snapshot, self.gates.static_capacity, now);
            let shortfall = match scaling {
                Scaling::Settled | Scaling::Wait => None,
                Scaling::Blocked(cause) => Some(cause),
                Scaling::Shrink(claims, cause) => {
                    let removals = claims
                        .iter()
                        .map(|it| (it.name_any(), (cause.clone(), None)));
                    self.delete_claims(removals.collect());
                    None
                }
                Scaling::Grow(count) => {
                    let (launches, shortfall) = static_pool_launches(
                        pool,
                        count,
                        snapshot,
                        &self.market,
                        &self.options,
                        now,
                    );
                    let (name, replicas) = (pool.name_any(), pool.spec.replicas.unwrap_or(0));
                    let why = format!("NodePool {name} is to have {replicas} nodes");
                    for launch in launches {
                        let claim = launch.claim(pool, &self.new_name(&name));
                        self.launch(claim, launch, "Replicas", &why);
                    }
                    self.count_work(1);
                    shortfall
                }
            };
            (self.shortfalls).extend(shortfall.map(|cause| (pool.name_any(), cause)));
        }
    }

    /// Buys nodes for the pods that wait, and binds those that fit a Ready one. Returns whether any
    /// was bound.
    fn provision(&mut self) -> bool {
        self.count_ceilings();
        let plan = schedule(&self.snapshot, &self.market, &self.options, self.now);
        self.count_work(plan.as_ref().map_or(0, |_| PLANNING_WORK));
        let mut plan = plan.unwrap_or_default();
        // A pod that is bound now waits for nothing, and must not keep its node from disruption.
        let is_usable =
            |claim: Option<&String>| claim.is_none_or(|it| !self.booting.contains_key(it));
        let bound = (plan.placed)
            .extract_if(.., |it| {
                it.pod.node_name.is_none() && is_usable(it.claim.as_ref())
            })
            .filter_map(|it| Some((it.pod.uid.clone(), it.node?)));
        let bound: HashMap<_, _> = bound.collect();
        self.options.nominations.renew(&plan, self.now);
        for launch in plan.launches {
            let mut pools = self.snapshot.pools.iter();
            let Some(pool) = pools.find(|it| it.metadata.name.as_ref() == Some(&launch.pool))
            else {
                continue;
            };
            let claim = launch.claim(pool, &self.new_name(&launch.pool));
            (self.options.nominations).launched(&launch, &claim.name_any(), self.now);
            let (reason, why) = match launch.pods.first() {
                Some(pod) => (
                    "PendingPods",
                    format!("pods of {} need room", pod.workload()),
                ),
                None => ("Buffer", "a CapacityBuffer needs room".to_owned()),
            };
            self.launch(claim, launch, reason, &why);
        }
        self.unschedulable = [plan.unschedulable, plan.ignored].concat();
        self.bind(&bound);
        !bound.is_empty()
    }

    /// Makes disruption passes until they wait for something. Returns when the next is due, if no
    /// machine or timer will call for it.
    pub(super) fn disrupt(&mut self) -> Option<Timestamp> {
        let nominated: HashSet<_> = self.options.nominations.targets().map(Into::into).collect();
        let mut disruptor = std::mem::take(&mut self.disruptor);
        let pass = disruptor.decide(&DisruptionInputs {
            snapshot: &self.snapshot,
            market: Some(&self.market),
            options: &self.options,
            nominated: &nominated,
            pod_events: &self.pod_events,
            settings: &self.settings,
            switches: self.switches(),
            new_name: &|pool| self.new_name(pool),
            now: self.now,
        });
        (self.disruptor, self.recheck_at) = (disruptor, pass.recheck_at);
        let is_searched = |hold: &&Option<_>| {
            let reason = hold.as_ref().map(|it: &Hold| it.reason);
            reason.is_some_and(|it| it.is_stored() || it == HoldReason::Validating)
        };
        let searched = pass.holds.values().filter(is_searched).count();
        let planned = usize::from(searched > 0 || pass.events.iter().any(is_planned));
        self.count_work(
            1 + planned * PLANNING_WORK + SEARCH_WORK * searched / self.snapshot.nodes.len().max(1),
        );
        // A pass reports every node that a pause holds, but not every one that is free again.
        self.holds.retain(|_, it| it.reason != HoldReason::Paused);
        for (name, hold) in pass.holds {
            _ = match hold {
                Some(hold) => self.holds.insert(name, hold),
                None => self.holds.remove(&name),
            };
        }
        let mut due = self.rollouts_can_go_on().then_some(self.now);
        let mut begun = Vec::new();
        for event in pass.events {
            match event {
                DisruptionEvent::Begun(report) => begun.push(report),
                DisruptionEvent::Proposed(_) => {
                    due = due.or(Some(after(self.now, self.validation_wait)))
                }
                DisruptionEvent::Undone(report, _) => {
                    (report.leaving.iter()).for_each(|it| _ = self.going.remove(&it.claim));
                }
                _ => {}
            }
        }
        // A launch is followed by a boot, and so by another pass.
        let is_launch = |it: &DisruptionWrite| matches!(it, DisruptionWrite::Launch(_));
        let is_removal = |it: &DisruptionWrite| matches!(it, DisruptionWrite::Remove(..));
        if !begun.is_empty() || !pass.writes.iter().all(|it| is_launch(it) || is_removal(it)) {
            due = Some(self.now);
        }
        self.record_moves(&begun);
        let removes = pass.writes.iter().any(is_removal);
        self.write(pass.writes);
        if removes {
            self.react();
        }
        due
    }

    fn record_moves(&mut self, begun: &[MoveReport]) {
        let claims = self.snapshot.claims.iter().filter(|_| !begun.is_empty());
        let claims: HashMap<_, _> = claims.map(|it| (it.name_any(), it)).collect();
        for report in begun {
            let reason = report.method.reason();
            self.destinations.extend(report.pods.iter().cloned());
            let leaving = report
                .leaving
                .iter()
                .filter(|_| reason != MoveReason::Stranded);
            for (moved, claim) in leaving.filter_map(|it| Some((it, claims.get(&it.claim)?))) {
                let drift =
                    (claim.conditions().get(DRIFTED)).filter(|_| reason == MoveReason::Drifted);
                let change = match drift {
                    Some(drift) => NodeChange::of(claim, &drift.reason, &drift.message, self.now),
                    None => NodeChange::of(claim, reason, &report.why, self.now),
                };
                let change = NodeChange {
                    node: Some(moved.node.clone()),
                    replacement: !report.arriving.is_empty(),
                    decided: (self.now, Some(reason)),
                    ..change
                };
                self.going.insert(moved.claim.clone(), change);
                let successor = report.arriving.last();
                (self.destinations)
                    .extend(successor.map(|it| (moved.node.clone(), it.claim.clone())));
            }
        }
    }

    fn write(&mut self, writes: Vec<DisruptionWrite>) {
        let (mut marks, mut removals) = (HashMap::new(), HashMap::new());
        let mut outgoing = HashMap::new();
        for write in writes {
            match write {
                DisruptionWrite::Mark(name, cause) => _ = marks.insert(name, Some(cause)),
                DisruptionWrite::Unmark(name) => _ = marks.insert(name, None),
                DisruptionWrite::SetOutgoing(name, is_on) => _ = outgoing.insert(name, is_on),
                DisruptionWrite::Remove(name, cause, _) => _ = removals.insert(name, (cause, None)),
                DisruptionWrite::Launch(new) => {
                    self.launch(new.claim, new.launch, "Replacement", "")
                }
                DisruptionWrite::Evict(_, evicted, _) => {
                    self.moved.insert(evicted.key());
                    let pods = self.snapshot.pods.iter_mut();
                    (pods.filter(|pod| pod.uid == evicted.uid))
                        .for_each(|pod| unbind(Arc::make_mut(pod), self.now));
                }
            }
        }
        self.delete_claims(removals);
        let mut tainted = HashMap::new();
        for claim in &mut self.snapshot.claims {
            let name = claim.metadata.name.as_ref();
            if let Some(is_on) = name.and_then(|it| outgoing.remove(it)) {
                tainted.insert(node_name(claim), (taints::outgoing(), is_on));
            }
            let Some(cause) = name.and_then(|it| marks.remove(it)) else {
                continue;
            };
            tainted.insert(node_name(claim), (taints::disrupted(), cause.is_some()));
            let conditions = &mut Arc::make_mut(claim)
                .status
                .get_or_insert_default()
                .conditions;
            match cause {
                Some(it) => {
                    let chosen =
                        Condition::new(DISRUPTION_REASON, ConditionStatus::True, it.reason, "");
                    conditions.set(chosen, None, self.now)
                }
                None => conditions.remove(DISRUPTION_REASON),
            };
        }
        for node in &mut self.snapshot.nodes {
            if let Some((taint, is_on)) = tainted.remove(&node.name) {
                Arc::make_mut(node).taints = taints::with(&node.taints, taint, is_on);
            }
        }
    }

    /// Remembers what nodes wait for until `next`, beyond their turn in a budget. `is_idle` says
    /// that nothing but the clock moves.
    pub(super) fn note_waits(&mut self, is_idle: bool, next: Timestamp) {
        use HoldReason::*;
        for (name, hold) in &self.holds {
            let is_wait = match hold.reason {
                PoolLimits | Paused => true,
                Nominated | Validating | AwaitingCapacity | Outgoing => false,
                NothingCheaper | TightFit | NotWorthwhile | SpotToSpot | Policy | StaticPool => {
                    false
                }
                _ => is_idle,
            };
            if is_wait {
                let new = || (hold.clone(), next);
                let (first, end) = self.waits.entry(name.clone()).or_insert_with(new);
                if first.reason == hold.reason {
                    *end = next;
                }
            }
        }
    }
}

fn is_planned(event: &DisruptionEvent) -> bool {
    matches!(event, DisruptionEvent::Begun(it) if !it.pods.is_empty())
}

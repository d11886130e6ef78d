//! A test cluster on a virtual clock, in which provisioning and disruption run against each other.
//!
//! It stands in for the controllers and for kube-scheduler. Like the real scheduler, it spreads
//! pods over the emptiest nodes and does not know where they were planned to go.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;

use super::drift::{DriftInputs, DriftStatus};
use super::hold::Hold;
use super::stranded::{follows, host_terms};
use super::{
    DisruptionEvent, DisruptionInputs, DisruptionPass, DisruptionWrite, Disruptor, PodEvents,
    Settings, Switches,
};
use crate::api::conditions::{DISRUPTION_REASON, DRIFTED};
use crate::api::record::{self, Cause, Record};
use crate::api::{Condition, ConditionStatus, NodeClaim, Resources, taints};
use crate::fixtures;
use crate::model::{Pod, PodPhase};
use crate::scheduling::ClaimQuotes;

const TICK: u64 = 5;

pub struct Rig {
    pub world: fixtures::World,
    pub disruptor: Disruptor,
    pub settings: Settings,
    pub switches: Switches,
    pub boot: Duration,
    /// From a claim's deletion until its node is gone.
    pub deletion: Duration,
    /// Pairs of pods that the scheduler keeps apart, by a rule that the planner cannot see.
    pub apart: fn(&Pod, &Pod) -> bool,
    /// The image that new machines get, whatever was asked for.
    pub forced_image: Option<String>,
    pub events: Vec<DisruptionEvent>,
    pub holds: BTreeMap<String, Hold>,
    pub evictions: usize,
    pod_events: PodEvents,
    recheck_at: Option<jiff::Timestamp>,
    named: Cell<usize>,
}

/// Replaces an evicted pod with its pending successor.
fn succeed(pod: &mut Arc<Pod>, number: usize, now: jiff::Timestamp) {
    let pod = Arc::make_mut(pod);
    (pod.uid, pod.created) = (format!("successor-{number}"), Some(now));
    (pod.node_name, pod.unschedulable_since, pod.phase, pod.ready) =
        (None, Some(now), PodPhase::Pending, false);
}

impl Rig {
    /// Starts with every pod running where it was planned.
    pub fn new(mut world: fixtures::World) -> Self {
        world.settle();
        let mut rig = Self {
            world,
            disruptor: Disruptor::default(),
            settings: crate::arm::from_flags(&[]).expect("every setting has a default"),
            switches: Switches::default(),
            boot: Duration::from_secs(90),
            deletion: Duration::ZERO,
            apart: |_, _| false,
            forced_image: None,
            events: Vec::new(),
            holds: BTreeMap::new(),
            evictions: 0,
            pod_events: PodEvents::new(),
            recheck_at: None,
            named: Cell::new(0),
        };
        rig.names().iter().for_each(|name| rig.install_image(name));
        rig
    }

    pub fn names(&self) -> Vec<String> {
        self.world
            .snapshot
            .claims
            .iter()
            .map(|claim| claim.name_any())
            .collect()
    }

    /// USD an hour.
    pub fn bill(&self) -> f64 {
        let (snapshot, market) = (&self.world.snapshot, &self.world.market);
        let bill = ClaimQuotes::new(market, &snapshot.pools, &snapshot.classes)
            .bill(snapshot.claims.iter().map(|it| &**it));
        let prices = self
            .names()
            .into_iter()
            .filter_map(|name| bill.price(&name));
        prices.map(|price| price.hourly()).sum()
    }

    /// Lets `seconds` pass. Returns the most nodes that were tainted for removal at once.
    pub fn run(&mut self, seconds: u64) -> usize {
        let (mut recheck_at, mut most) = (Some(self.world.now), 0);
        for _ in 0..seconds / TICK {
            self.world.advance(TICK);
            // As in the controller, only a change or the last pass's timer triggers another pass.
            let changed = self.boot_and_drain() | self.schedule();
            if changed || recheck_at.is_some_and(|at| at <= self.world.now) {
                self.world.launch();
                self.judge_drift();
                while self.run_pass() {}
                recheck_at = self.recheck_at;
            }
            most = self
                .world
                .snapshot
                .nodes
                .iter()
                .filter(|node| node.has_taint(taints::DISRUPTED))
                .count()
                .max(most);
        }
        most
    }

    /// Makes one pass without applying its writes.
    pub fn decide(&mut self) -> DisruptionPass {
        let mut disruptor = std::mem::take(&mut self.disruptor);
        let pass = self.with_inputs(|inputs| disruptor.decide(inputs));
        self.disruptor = disruptor;
        pass
    }

    pub fn with_inputs<T>(&self, decide: impl FnOnce(&DisruptionInputs) -> T) -> T {
        let nominated: HashSet<_> = self
            .world
            .options
            .nominations
            .targets()
            .map(str::to_owned)
            .collect();
        let new_name =
            |pool: &str| format!("{pool}-new{:04}", self.named.replace(self.named.get() + 1));
        decide(&DisruptionInputs {
            snapshot: &self.world.snapshot,
            market: Some(&self.world.market),
            options: &self.world.options,
            nominated: &nominated,
            pod_events: &self.pod_events,
            settings: &self.settings,
            switches: self.switches,
            new_name: &new_name,
            now: self.world.now,
        })
    }

    /// Makes one pass and applies its writes. Returns whether there were any.
    pub fn run_pass(&mut self) -> bool {
        let pass = self.decide();
        self.events.extend(pass.events);
        self.recheck_at = pass.recheck_at;
        for (name, hold) in pass.holds {
            _ = match hold {
                Some(hold) => self.holds.insert(name, hold),
                None => self.holds.remove(&name),
            };
        }
        let (acted, now) = (!pass.writes.is_empty(), self.world.now);
        for step in pass.writes {
            match step {
                DisruptionWrite::Mark(name, cause) => self.mark(&name, Some(cause)),
                DisruptionWrite::Unmark(name) => self.mark(&name, None),
                DisruptionWrite::SetOutgoing(name, is_outgoing) => {
                    let all = &mut self.world.node(&name).taints;
                    *all = taints::with(all, taints::outgoing(), is_outgoing);
                }
                DisruptionWrite::Remove(name, ..) => {
                    self.world.claim(&name).metadata.deletion_timestamp = Some(Time(now))
                }
                DisruptionWrite::Evict(_, evicted, _) => {
                    self.evictions += 1;
                    let pods = self.world.snapshot.pods.iter_mut();
                    pods.filter(|pod| pod.uid == evicted.uid)
                        .for_each(|pod| succeed(pod, self.evictions, now));
                }
                DisruptionWrite::Launch(mut new) => {
                    new.claim.metadata.creation_timestamp = Some(Time(now));
                    let record = Record {
                        accepted: Some(now),
                        ..Record::default()
                    };
                    new.claim
                        .annotations_mut()
                        .insert(record::ANNOTATION.into(), record.encode());
                    self.world.snapshot.claims.push(Arc::new(new.claim));
                }
            }
        }
        acted
    }

    fn mark(&mut self, name: &str, cause: Option<Cause>) {
        let all = &mut self.world.node(name).taints;
        *all = taints::with(all, taints::disrupted(), cause.is_some());
        self.set_condition(
            name,
            DISRUPTION_REASON,
            cause.map(|cause| (cause.reason.to_string(), cause.message)),
        );
    }

    fn set_condition(&mut self, name: &str, kind: &str, why: Option<(String, String)>) {
        let now = self.world.now;
        let conditions = &mut self
            .world
            .claim(name)
            .status
            .get_or_insert_default()
            .conditions;
        match why {
            Some((reason, message)) => conditions.set(
                Condition::new(kind, ConditionStatus::True, reason, message),
                None,
                now,
            ),
            None => conditions.remove(kind),
        };
    }

    fn install_image(&mut self, name: &str) {
        let best = self
            .world
            .snapshot
            .classes
            .first()
            .and_then(|class| class.images().first());
        let image = self
            .forced_image
            .clone()
            .or(best.map(|image| image.id.clone()));
        self.world
            .claim(name)
            .status
            .get_or_insert_default()
            .image_id = image;
    }

    /// Boots new claims and removes deleted ones. Returns whether a node came or went.
    fn boot_and_drain(&mut self) -> bool {
        let (now, snapshot) = (self.world.now, &mut self.world.snapshot);
        let gone: HashSet<_> = snapshot
            .claims
            .extract_if(.., |claim| {
                let deleted = claim.metadata.deletion_timestamp.as_ref();
                deleted.is_some_and(|at| at.0 + self.deletion <= now)
            })
            .map(|claim| claim.name_any())
            .collect();
        snapshot.nodes.retain(|node| !gone.contains(&node.name));
        self.holds.retain(|name, _| !gone.contains(name));
        let mut changed = !gone.is_empty();
        for pod in snapshot.pods.iter_mut().filter(|pod| {
            pod.node_name
                .as_ref()
                .is_some_and(|node| gone.contains(node))
        }) {
            self.evictions += 1;
            succeed(pod, self.evictions, now);
        }
        let booted = |claim: &&Arc<NodeClaim>| {
            claim.node_name().is_none()
                && claim
                    .creation_timestamp()
                    .is_some_and(|at| at.0 + self.boot <= now)
        };
        for name in snapshot
            .claims
            .iter()
            .filter(booted)
            .map(|claim| claim.name_any())
            .collect_vec()
        {
            self.world.arrive(&name);
            self.install_image(&name);
            changed = true;
        }
        changed
    }

    /// Binds pending pods by resources, node selectors, affinity to another workload's host and
    /// [`Self::apart`]. Returns whether any was pending.
    fn schedule(&mut self) -> bool {
        let snapshot = &self.world.snapshot;
        let waiting = snapshot
            .pods
            .iter()
            .filter(|pod| pod.node_name.is_none())
            .collect_vec();
        if waiting.is_empty() {
            return false;
        }
        let mut residents = snapshot
            .pods
            .iter()
            .filter_map(|pod| Some((pod.node_name.as_ref()?, pod)))
            .into_group_map();
        let open = snapshot
            .nodes
            .iter()
            .filter(|node| !node.has_taint(taints::DISRUPTED))
            .map(|node| {
                let pods = residents.remove(&node.name).unwrap_or_default();
                let used: Resources = pods.iter().map(|pod| &pod.shape.requests).sum();
                (node, &node.allocatable - &used, pods)
            });
        let (mut open, mut bound) = (open.collect_vec(), HashMap::new());
        for pod in waiting {
            let asks = &pod.shape.requests;
            let follows_itself = host_terms(pod).any(|term| term.selector.matches(&pod.labels));
            let fitting = open.iter_mut().filter(|(node, free, pods)| {
                asks.fits(free)
                    && pod.shape.selects(&node.labels)
                    && (host_terms(pod).next().is_none()
                        || follows_itself
                        || pods.iter().any(|other| follows(pod, other, snapshot)))
                    && !pods.iter().any(|other| (self.apart)(pod, other))
            });
            let emptiest = fitting.max_by_key(|(node, free, _)| {
                let left = 1000 * (free.cpu - asks.cpu) / node.allocatable.cpu
                    + 1000 * (free.memory - asks.memory) / node.allocatable.memory;
                (!node.has_taint(taints::OUTGOING), left)
            });
            if let Some((node, free, pods)) = emptiest {
                *free -= asks;
                pods.push(pod);
                bound.insert(pod.uid.clone(), node.name.clone());
                self.pod_events.insert(node.name.clone(), self.world.now);
            }
        }
        self.world.bind(|uid| bound.get(uid).cloned());
        true
    }

    fn judge_drift(&mut self) {
        let snapshot = &self.world.snapshot;
        let class = snapshot.classes.first().map(|class| &**class);
        let judged = snapshot.claims.iter().filter_map(|claim| {
            let pool = snapshot
                .pools
                .iter()
                .find(|pool| pool.metadata.name.as_deref() == claim.pool())?;
            let (catalog, settings) = (Some(&*self.world.market.catalog), &self.settings);
            let inputs = DriftInputs {
                claim,
                pool,
                class,
                node: None,
                machine: None,
                catalog,
                settings,
                now: self.world.now,
            };
            match inputs.judge() {
                DriftStatus::Drifted(kind, message) => {
                    Some((claim.name_any(), Some((kind.to_string(), message))))
                }
                DriftStatus::Current if claim.conditions().is_true(DRIFTED) => {
                    Some((claim.name_any(), None))
                }
                _ => None,
            }
        });
        judged
            .collect_vec()
            .into_iter()
            .for_each(|(name, why)| self.set_condition(&name, DRIFTED, why));
    }
}

//! Sorts pods into groups that are the same to the scheduler, and counts the running pods for their
//! rules.

use std::cmp::Reverse;
use std::rc::Rc;
use std::sync::Arc;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::budget::{Demand, PodsToPlan, Verdict, admit};
use super::classes::{Class, Classes};
use super::colocation::{Counter, HostPodCounts};
use super::counters::Counters;
use super::relaxation::{Relaxation, RuleKind, TopologyRule};
use super::volumes::{Storage, VolumeNeeds};
use crate::api::labels;
use crate::model::requirements::Requirements;
use crate::model::{DISK_DRIVER, Pod, PodShape, Snapshot};
use crate::scheduling::hosts::{HostState, Hosts};
use crate::scheduling::math::{Dimensions, ResourceVector};
use crate::scheduling::offerings::LabelChoice;

/// Pods with the same shape and volume needs, which are in the same counters.
pub struct PodGroup<'a> {
    pub shape: &'a PodShape,
    pub relaxation: Rc<Relaxation<'a>>,
    pub volumes: VolumeNeeds<'a>,
    /// The shape's node selector terms, narrowed to where the volumes can be.
    pub terms: Vec<Requirements>,
    /// What each pod takes from a new node.
    pub need: ResourceVector,
    /// The counters that its pods are in, sorted.
    pub counters: Rc<[Counter]>,
    /// Whether this pass has no [budget](super::budget) for it. Its rules are then not known, and
    /// its pods only keep the places that they have.
    pub is_deferred: bool,
}

pub struct PodGroups<'a> {
    pub all: Vec<PodGroup<'a>>,
    /// For each pod given, its group, or why no node can help it.
    pub of_pod: Vec<Result<usize, String>>,
    pub counters: Counters<'a>,
    /// Per counter, the host of each running pod in it.
    pub residents: Vec<Vec<usize>>,
    /// Per daemon, the counters that its pods are in.
    pub of_daemon: Vec<Rc<[Counter]>>,
    /// Per host, the counts for the rules about a single node.
    pub host_counts: Vec<HostPodCounts>,
    /// Whether any pod, running or not, spreads over zones.
    pub spreads_over_zones: bool,
}

impl<'a> PodGroups<'a> {
    pub fn new(
        to_plan: &PodsToPlan<'_, 'a>,
        hosts: &Hosts<'a>,
        snapshot: &'a Snapshot,
        storage: &Storage<'a>,
        dimensions: &Dimensions,
    ) -> Self {
        let (pods, mut classes) = (to_plan.pods, Classes::new(snapshot));
        let staying = || {
            let all = hosts.all.iter().enumerate();
            all.filter(|(_, host)| host.state != HostState::Leaving)
        };
        let on_hosts = || staying().flat_map(|(_, host)| host.pods.iter().copied());
        let mut class_of = |pod: &'a Arc<Pod>| classes.number(&pod.shape, &pod.labels);
        let class_of_pod = pods.iter().copied().map(&mut class_of).collect_vec();
        let running = on_hosts().map(class_of).collect_vec();
        let spreads_over_zones = (classes.all.iter().flat_map(|it| &it.shape.spreads))
            .any(|spread| spread.topology_key == labels::ZONE);
        let daemons = hosts.daemons.iter().map(|it| it.set);
        let daemons = (daemons.map(|it| classes.number(&it.shape, &it.labels))).collect_vec();

        let mut counters = Counters::new(classes.all);
        let shared = storage.shared(pods.iter().copied().chain(on_hosts()), &mut counters);
        let demand = Demand {
            to_plan,
            class_of_pod: &class_of_pod,
            running: &running,
            hosts,
            snapshot,
        };
        let (verdicts, of_class) = admit(&demand, &mut counters);
        let counters_of = |pod: &'a Pod, class: Class| -> Rc<[Counter]> {
            if pod.volume_claims.is_empty() {
                return Rc::clone(&of_class[class]);
            }
            let mounting = shared.of(pod).map(|volume| volume.counter);
            let all = of_class[class].iter().copied().chain(mounting);
            all.sorted().collect()
        };

        let (mut all, mut numbers) = (Vec::new(), FnvHashMap::default());
        let mut without_volumes = vec![None; of_class.len()];
        let no_rules = Rc::new(Relaxation::default());
        let group_of = |(&pod, &class): (&&'a Arc<Pod>, &Class)| {
            let has_volumes = !pod.volume_claims.is_empty() || pod.inline_disks > 0;
            if let Some(group) = without_volumes[class].filter(|_| !has_volumes) {
                return Ok(group);
            }
            let (relaxation, is_deferred) = match &verdicts[class] {
                Verdict::Planned(relaxation) => (relaxation, false),
                Verdict::Deferred => (&no_rules, true),
                Verdict::Refused(why) => return Err(why.clone()),
            };
            let (own, volumes) = (counters_of(pod, class), storage.needs(pod, &shared)?);
            let key = (Arc::as_ptr(&pod.shape), is_deferred, own, volumes);
            let group = *numbers.entry(key).or_insert_with_key(|(.., own, volumes)| {
                let disks = volumes.attachments.get(DISK_DRIVER).copied().unwrap_or(0);
                all.push(PodGroup {
                    shape: &pod.shape,
                    relaxation: Rc::clone(relaxation),
                    terms: volumes.narrow(&pod.shape.node_terms),
                    need: dimensions.requested(&pod.shape.requests, disks),
                    volumes: volumes.clone(),
                    counters: Rc::clone(own),
                    is_deferred,
                });
                all.len() - 1
            });
            if !has_volumes {
                without_volumes[class] = Some(group);
            }
            Ok(group)
        };
        let of_pod = pods.iter().zip(&class_of_pod).map(group_of).collect();

        let mut residents = vec![Vec::new(); counters.len()];
        let mut host_counts = vec![HostPodCounts::default(); hosts.all.len()];
        // A daemon that has yet to come is counted, but keeps no pod away.
        let of_daemon = daemons.iter().map(|class| {
            let own = of_class[*class].iter().copied();
            own.filter(|it| !counters.is_inverse(*it)).collect()
        });
        let of_daemon: Vec<Rc<[Counter]>> = of_daemon.collect();
        let mut running = running.into_iter();
        for (at, host) in staying().filter(|_| counters.len() > 0) {
            let active = (host.pods.iter().zip(&mut running)).filter(|(pod, _)| pod.is_active());
            let active = active.map(|(pod, class)| counters_of(pod, class));
            let to_come = (host.daemons_to_come.iter()).map(|it| Rc::clone(&of_daemon[*it]));
            let own = active.chain(to_come).collect_vec();
            let own = own.iter().flat_map(|it| it.iter().copied());
            own.clone().for_each(|counter| residents[counter].push(at));
            host_counts[at].add_running(own.filter(|it| counters.is_per_node(*it)));
        }
        Self {
            all,
            of_pod,
            counters,
            residents,
            of_daemon,
            host_counts,
            spreads_over_zones,
        }
    }

    /// What the groups ask of the labels that pools leave open. A pool may not have room for all
    /// the choices, so those of the pods that have been deferred the longest come first.
    pub fn label_choices(&self, to_plan: &PodsToPlan) -> Vec<LabelChoice<'a>> {
        let mut deferrals = vec![0; self.all.len()];
        for (pod, group) in to_plan.pods.iter().zip(&self.of_pod) {
            if let Ok(group) = *group {
                let own = to_plan.options.nominations.deferrals(&pod.uid);
                deferrals[group] = own.max(deferrals[group]);
            }
        }
        let planned = (self.all.iter().zip(deferrals)).filter(|(it, _)| !it.is_deferred);
        let mut label_choices = Vec::new();
        for (group, _) in planned.sorted_by_key(|(_, deferrals)| Reverse(*deferrals)) {
            let keys = group
                .relaxation
                .rules
                .iter()
                .map(|rule| rule.key)
                .sorted()
                .dedup()
                .collect_vec();
            for term in &group.terms {
                label_choices.extend(
                    group
                        .relaxation
                        .node_preferences
                        .iter()
                        .map(|(preferred, _)| (term.and(preferred), keys.clone())),
                );
                label_choices.push((term.clone(), keys.clone()));
            }
        }
        label_choices
            .into_iter()
            .unique()
            .map(|(term, keys)| LabelChoice { term, keys })
            .collect()
    }
}

impl<'a> PodGroup<'a> {
    /// The rules in force at a level of relaxation: the group's own, those of its shared disks, and
    /// the anti-affinities that other pods have to it.
    pub fn rules(&self, level: usize, counters: &Counters<'a>) -> Vec<TopologyRule<'a>> {
        let own = self
            .relaxation
            .rules
            .iter()
            .filter(|rule| level < rule.dropped_at)
            .cloned();
        let inverse = counters.inverse_rules(&self.counters);
        let disks = self.volumes.shared.iter().filter(|disk| disk.picks_zone);
        let own = own.chain(disks.map(|disk| TopologyRule {
            kind: RuleKind::Affinity,
            counter: disk.counter,
            spared: Vec::new(),
            key: labels::ZONE,
            dropped_at: usize::MAX,
        }));
        own.chain(inverse.map(|(counter, spared, key)| TopologyRule {
            kind: RuleKind::AntiAffinity,
            counter,
            spared,
            key,
            dropped_at: usize::MAX,
        }))
        .collect()
    }

    /// Whether the group has an affinity to other pods, which must therefore be placed first.
    pub fn follows_others(&self) -> bool {
        self.relaxation
            .rules
            .iter()
            .any(|rule| matches!(rule.kind, RuleKind::Affinity) && !rule.selects(&self.counters))
    }

    /// The counters whose growth may give the group's pods a place that they lacked.
    pub fn awaited_counters(&self) -> impl Iterator<Item = Counter> {
        let rules = self.relaxation.rules.iter();
        let rules = rules.filter(|it| matches!(it.kind, RuleKind::Affinity | RuleKind::Spread(_)));
        (rules.map(|it| it.counter)).chain(self.volumes.shared.iter().map(|it| it.counter))
    }

    /// The counter of the pods with one of which the group's must share a node.
    pub fn host_affinity(&self) -> Option<Counter> {
        let rule = self.relaxation.rules.iter().find(|rule| {
            matches!(rule.kind, RuleKind::Affinity)
                && rule.key == labels::HOSTNAME
                && rule.dropped_at == usize::MAX
        });
        rule.map(|rule| rule.counter)
    }

    /// Whether the group still has a preferred pod affinity over the hostname at this step.
    pub fn prefers_host_affinity(&self, step: usize) -> bool {
        let level = step / self.terms.len();
        self.relaxation.rules.iter().any(|rule| {
            matches!(rule.kind, RuleKind::Affinity)
                && rule.key == labels::HOSTNAME
                && (level + 1..usize::MAX).contains(&rule.dropped_at)
        })
    }

    /// Whether the group asks for a node outside every pool.
    pub fn opts_out(&self) -> bool {
        self.terms.iter().all(Requirements::excludes_pools)
    }
}

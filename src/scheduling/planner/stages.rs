//! Builds and caches the stages of each pod group.

use std::rc::Rc;

use itertools::Itertools;

use super::Planner;
use crate::api::labels;
use crate::model::requirements::{LabelRequirement, Requirements};
use crate::model::{DISK_DRIVER, Spread};
use crate::scheduling::offerings::OfferingSet;
use crate::scheduling::topology::{
    Cap, ColocationRules, Counter, DomainRule, Exclusion, NodeConstraints, NodeFilter, PodGroup,
    RuleKind, Stage, TopologyPlacement, TopologyRule,
};

impl<'a> Planner<'a> {
    /// How many stages a group has: one for each node selector term at each level of relaxation.
    /// `PreferNoSchedule` taints add a level, and are the last preference to be dropped.
    pub fn stage_count(&self, group: usize) -> usize {
        let group = &self.groups.all[group];
        (group.relaxation.last_level + 1 + usize::from(self.has_soft_taints)) * group.terms.len()
    }

    pub fn stage(&mut self, group: usize, step: usize) -> Rc<Stage<'a>> {
        if let Some(stage) = self.stages.get(&(group, step)) {
            return Rc::clone(stage);
        }
        let groups = Rc::clone(&self.groups);
        let stage = Rc::new(self.new_stage(&groups.all[group], step));
        self.stages.insert((group, step), Rc::clone(&stage));
        stage
    }

    fn filter(&mut self, constraints: NodeConstraints<'a>) -> Rc<NodeFilter> {
        self.filters
            .filter(constraints, &self.hosts, &mut self.sets)
    }

    fn new_stage(&mut self, group: &PodGroup<'a>, step: usize) -> Stage<'a> {
        let groups = Rc::clone(&self.groups);
        let (level, alternative) = (step / group.terms.len(), step % group.terms.len());
        let preferred = group
            .relaxation
            .node_preferences
            .iter()
            .find(|(_, dropped_at)| level < *dropped_at)
            .map(|(term, _)| *term);
        let narrow = |terms: &[Requirements]| {
            terms
                .iter()
                .map(|term| preferred.map_or_else(|| term.clone(), |preferred| term.and(preferred)))
                .collect_vec()
        };
        let honors_soft_taints = self.has_soft_taints && level <= group.relaxation.last_level;
        let constraints = |terms| NodeConstraints {
            terms,
            tolerations: Some(&group.shape.tolerations),
            honors_soft_taints,
        };
        let hosts = self.filter(constraints(narrow(&group.terms)));
        let new = if group.terms.len() == 1 {
            hosts.offerings
        } else {
            self.filter(constraints(narrow(&group.terms[alternative..=alternative])))
                .offerings
        };
        let terms = narrow(&group.terms[alternative..=alternative]);
        let new = (self.sets).without_unwanted(new, &terms, &group.need, &self.pool_offerings);
        let mut offerings = self.sets.intersect(new, self.launchable);

        let (per_node, per_domain): (Vec<_>, Vec<_>) = group
            .rules(level, &groups.counters)
            .into_iter()
            .partition(|rule| rule.key == labels::HOSTNAME);
        let host_rules = self.host_rules(group, &per_node, &mut offerings);
        let counted = group
            .counters
            .iter()
            .flat_map(|counter| groups.counters.keys(*counter))
            .copied();
        let names = per_domain
            .iter()
            .map(|rule| rule.key)
            .chain(counted)
            .sorted()
            .dedup()
            .collect_vec();
        let keys = names
            .iter()
            .map(|name| self.filters.key(name, &self.hosts, &mut self.sets))
            .collect_vec();
        let domain_rules = per_domain.into_iter().map(|rule| DomainRule {
            key: names.partition_point(|name| *name < rule.key),
            node_filter: match rule.kind {
                RuleKind::Spread(spread) => Some(self.spread_filter(group, spread, preferred)),
                _ => None,
            },
            doubtful: match rule.kind {
                RuleKind::Spread(spread) if spread.required && rule.key == labels::ZONE => {
                    let zones = &keys[names.partition_point(|name| *name < rule.key)];
                    self.doubtful_zones(zones, new, &group.need)
                }
                _ => Vec::new(),
            },
            counts_itself: rule.selects(&group.counters),
            rule,
        });
        let domain_rules = domain_rules.collect_vec();

        // kube-scheduler takes a regional node's zone, `0`, for one more zone. Such a node would
        // skew every spread, and would satisfy a zonal anti-affinity although its VM may be in any
        // zone.
        let is_zonal_anti_affinity = |own: &DomainRule| {
            matches!(own.rule.kind, RuleKind::AntiAffinity) && own.rule.key == labels::ZONE
        };
        let keeps_to_zones =
            (groups.spreads_over_zones || domain_rules.iter().any(is_zonal_anti_affinity)) && {
                let zonal = self.sets.intersect(offerings, self.zonal);
                let balance = &self.sets.offers.balance;
                self.sets.cheapest(zonal, &group.need, balance).is_some()
            };
        let domains = Vec::new();
        let mut placements = vec![TopologyPlacement { offerings, domains }];
        for key in &keys {
            let pairs = placements.iter().cartesian_product(&key.by_domain);
            let split = pairs.map(|(placement, (domain, offerings))| TopologyPlacement {
                offerings: self.sets.intersect(placement.offerings, *offerings),
                domains: [&placement.domains[..], &[*domain]].concat(),
            });
            placements = split
                .filter(|it| it.offerings != OfferingSet::EMPTY)
                .collect();
        }
        Stage {
            hosts,
            host_rules,
            domain_rules,
            keys,
            placements,
            keeps_to_zones,
        }
    }

    /// Turns the rules over the hostname into [`ColocationRules`]. Also removes from `offerings`
    /// the offers whose daemons would break them.
    fn host_rules(
        &mut self,
        group: &PodGroup<'a>,
        rules: &[TopologyRule<'a>],
        offerings: &mut OfferingSet,
    ) -> Rc<ColocationRules> {
        let counts = group
            .counters
            .iter()
            .copied()
            .filter(|counter| self.groups.counters.is_per_node(*counter))
            .collect_vec();
        let disks = group
            .volumes
            .shared
            .iter()
            .filter(|volume| volume.driver == DISK_DRIVER);
        let mut host_rules = ColocationRules {
            counts,
            disks: disks.map(|disk| disk.counter).collect(),
            ..ColocationRules::default()
        };
        for rule in rules {
            let counts_itself = rule.selects(&group.counters);
            let cap = |most| Cap {
                counter: rule.counter,
                most,
                required: rule.dropped_at == usize::MAX,
            };
            match rule.kind {
                RuleKind::Affinity => host_rules.affinities.push(rule.counter),
                // The least count over all nodes is taken to be 0, since a new node can always be
                // launched.
                RuleKind::Spread(spread) => host_rules.caps.push(cap(spread.max_skew)),
                RuleKind::AntiAffinity | RuleKind::Port => {
                    if rule.spared.is_empty() {
                        host_rules.caps.push(cap(counts_itself.into()));
                    } else {
                        host_rules.exclusions.push(Rc::new(Exclusion {
                            counter: rule.counter,
                            spared: rule.spared.clone(),
                            counts_itself,
                        }));
                    }
                    if let Some((_, clear)) = self.by_daemons(|own| rule.selects(own)) {
                        *offerings = self.sets.intersect(*offerings, clear);
                    }
                }
            }
        }
        Rc::clone(
            self.host_rules
                .entry(host_rules)
                .or_insert_with_key(|rules| Rc::new(rules.clone())),
        )
    }

    /// The offers that would run a daemon that is in this counter.
    pub fn with_daemon(&mut self, counter: Counter) -> OfferingSet {
        let found = self.by_daemons(|own| own.binary_search(&counter).is_ok());
        found.map_or(OfferingSet::EMPTY, |(with, _)| with)
    }

    /// The offers that would run a daemon whose counters `selects` picks, and the rest. `None` if
    /// it picks no daemon.
    fn by_daemons(
        &mut self,
        selects: impl Fn(&[Counter]) -> bool,
    ) -> Option<(OfferingSet, OfferingSet)> {
        let daemons = self.groups.of_daemon.iter().positions(|own| selects(own));
        let daemons = Some(daemons.collect_vec()).filter(|it| !it.is_empty())?;
        let known = self.daemon_offerings.entry(daemons);
        Some(*known.or_insert_with_key(|daemons| {
            let offers = Rc::clone(&self.sets.offers);
            let [with, without] = [true, false].map(|wanted| {
                self.sets.of(offers.filter(|offer| {
                    let mut own = offers.overheads[offer.overhead].daemons.iter();
                    own.any(|daemon| daemons.contains(daemon)) == wanted
                }))
            });
            (with, without)
        }))
    }

    /// The nodes that a spread counts: those that pass its `nodeAffinityPolicy` and
    /// `nodeTaintsPolicy`, and that have the topology key of every required spread.
    fn spread_filter(
        &mut self,
        group: &PodGroup<'a>,
        spread: &Spread,
        preferred: Option<&Requirements>,
    ) -> Rc<NodeFilter> {
        let keys = group
            .shape
            .spreads
            .iter()
            .filter(|other| other.required && other.topology_key != labels::HOSTNAME);
        let mut labelled: Requirements = keys
            .map(|other| LabelRequirement::new(&other.topology_key, "Exists", &[]))
            .collect();
        // A `ScheduleAnyway` spread counts only the preferred nodes. A required one must count them
        // all, as kube-scheduler does.
        if let Some(preferred) = preferred.filter(|_| !spread.required) {
            labelled = labelled.and(preferred);
        }
        let terms = if spread.honors_affinity {
            group
                .shape
                .node_terms
                .iter()
                .map(|term| term.and(&labelled))
                .collect()
        } else {
            vec![labelled]
        };
        self.filter(NodeConstraints {
            terms,
            tolerations: spread.honors_taints.then_some(&group.shape.tolerations),
            honors_soft_taints: false,
        })
    }
}

//! Finds the hosts and offers that pass a pod's node affinity and tolerations, and the topology
//! domain that each is in. Every answer is cached.

use std::rc::Rc;

use fnv::FnvHashMap;
use itertools::Itertools;

use crate::api::labels::is_size_key;
use crate::model::requirements::Requirements;
use crate::model::{Taint, Toleration, untolerated};
use crate::scheduling::hosts::{HostState, Hosts};
use crate::scheduling::math::BitSet;
use crate::scheduling::offerings::{OfferingSet, OfferingSets};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct NodeConstraints<'a> {
    /// Node selector terms, of which one must match.
    pub terms: Vec<Requirements>,
    /// `None` ignores taints.
    pub tolerations: Option<&'a [Toleration]>,
    /// Whether `PreferNoSchedule` taints exclude a node too.
    pub honors_soft_taints: bool,
}

/// The hosts and offers that pass some [`NodeConstraints`].
pub struct NodeFilter {
    pub number: usize,
    /// Hosts that are leaving never pass.
    pub hosts: BitSet,
    pub offerings: OfferingSet,
}

/// One value of a topology key, as an index of [`TopologyKey::values`].
pub type Domain = usize;

/// With more domains than this, looking at each host is faster than a set for each domain.
const MAX_INDEXED_DOMAINS: usize = 64;

/// A topology key, with the domain of every host and offer.
pub struct TopologyKey {
    pub number: usize,
    pub values: Vec<String>,
    pub of_host: Vec<Option<Domain>>,
    /// The offers in each domain, and those that lack the label.
    pub by_domain: Vec<(Option<Domain>, OfferingSet)>,
    /// Likewise the hosts. Empty if there are more than [`MAX_INDEXED_DOMAINS`].
    pub hosts_by_domain: Vec<(Option<Domain>, BitSet)>,
}

impl TopologyKey {
    pub fn of_offer(&self, offer: usize, sets: &OfferingSets) -> Option<Domain> {
        let mut all = self.by_domain.iter();
        all.find(|(_, offerings)| sets.contains(*offerings, offer))?
            .0
    }

    /// The offers in a domain.
    pub fn offerings_in(&self, domain: Domain) -> OfferingSet {
        let found = self.by_domain.iter().find(|(own, _)| *own == Some(domain));
        found.map_or(OfferingSet::EMPTY, |(_, offerings)| *offerings)
    }
}

#[derive(Default)]
pub struct NodeFilters<'a> {
    filters: FnvHashMap<NodeConstraints<'a>, Rc<NodeFilter>>,
    keys: FnvHashMap<&'a str, Rc<TopologyKey>>,
    hosts_per_domain: FnvHashMap<(usize, usize), Vec<u32>>,
}

impl<'a> NodeFilters<'a> {
    pub fn filter(
        &mut self,
        constraints: NodeConstraints<'a>,
        hosts: &Hosts,
        sets: &mut OfferingSets,
    ) -> Rc<NodeFilter> {
        let number = self.filters.len();
        let filter = self.filters.entry(constraints).or_insert_with_key(
            |NodeConstraints {
                 terms,
                 tolerations,
                 honors_soft_taints,
             }| {
                let tolerates = |taints: &[Taint]| {
                    tolerations.is_none_or(|tolerations| {
                        untolerated(taints, tolerations, *honors_soft_taints).is_none()
                    })
                };
                let hosts = BitSet::of(hosts.all.len(), |at| {
                    let host = &hosts.all[at];
                    host.state != HostState::Leaving
                        && tolerates(&host.taints)
                        && terms.iter().any(|term| term.matches(&host.labels))
                });
                Rc::new(NodeFilter {
                    number,
                    hosts,
                    offerings: sets.of(sets.offers.select(terms, |pool| tolerates(&pool.taints))),
                })
            },
        );
        Rc::clone(filter)
    }

    pub fn key(
        &mut self,
        name: &'a str,
        hosts: &Hosts,
        sets: &mut OfferingSets,
    ) -> Rc<TopologyKey> {
        let number = self.keys.len();
        let key = self.keys.entry(name).or_insert_with(|| {
            let offers = Rc::clone(&sets.offers);
            let by_size = is_size_key(name);
            let labels = if by_size {
                offers.sizes.iter().map(|size| &size.labels).collect_vec()
            } else {
                offers
                    .label_sets
                    .iter()
                    .map(|label_set| &label_set.labels)
                    .collect()
            };
            let on_offer = labels.iter().map(|labels| labels.get(name)).collect_vec();
            let on_hosts = hosts
                .all
                .iter()
                .map(|host| host.labels.get(name))
                .collect_vec();
            let values = on_offer
                .iter()
                .chain(&on_hosts)
                .flatten()
                .sorted()
                .dedup()
                .map(|&value| value.clone())
                .collect_vec();
            let domain = |value: &Option<&String>| values.binary_search(value.as_ref()?).ok();
            let on_offer = on_offer.iter().map(domain).collect_vec();
            let in_domain = |domain: &Option<Domain>| {
                (
                    *domain,
                    sets.of(offers.filter(|offer| {
                        on_offer[if by_size { offer.size } else { offer.label_set }] == *domain
                    })),
                )
            };
            let by_domain = on_offer.iter().sorted().dedup().map(in_domain).collect();
            let of_host = on_hosts.iter().map(domain).collect_vec();
            let indexed = of_host.iter().copied().zip(0..);
            let indexed = indexed.filter(|_| values.len() <= MAX_INDEXED_DOMAINS);
            Rc::new(TopologyKey {
                number,
                hosts_by_domain: (indexed.into_group_map().into_iter())
                    .map(|(domain, hosts)| (domain, BitSet::from_iter(hosts)))
                    .collect(),
                of_host,
                by_domain,
                values,
            })
        });
        Rc::clone(key)
    }

    /// How many of a filter's hosts each domain has.
    pub fn hosts_per_domain(&mut self, filter: &NodeFilter, key: &TopologyKey) -> &[u32] {
        self.hosts_per_domain
            .entry((filter.number, key.number))
            .or_insert_with(|| {
                let mut counts = vec![0; key.values.len()];
                filter
                    .hosts
                    .iter()
                    .filter_map(|host| key.of_host[host])
                    .for_each(|domain| counts[domain] += 1);
                counts
            })
    }
}

//! Builds the offers from the pools, the catalogue and the daemons.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

use fnv::FnvHashMap;
use itertools::Itertools;
use jiff::Timestamp;

use super::balance::{UNLIMITED, in_millionths};
use super::sources::{LabelChoice, NodeSource};
use super::{DaemonOverhead, Offer, OfferLabels, Offers, burstable};
use crate::api::labels::is_size_key;
use crate::api::{AksNodeClass, CapacityType, OfferingKey, labels};
use crate::catalog::ceilings::Footprint;
use crate::catalog::{Offering, QuotaFamily, offering_labels};
use crate::model::requirements::{Labels, Requirements};
use crate::model::untolerated;
use crate::scheduling::hosts::{Daemon, HostState, Hosts, LATER_LABELS};
use crate::scheduling::market::Market;
use crate::scheduling::math::{BitSet, Dimensions, ResourceVector};
use crate::scheduling::pricing::{Coverable, PoolOverlays};

/// Once a pool has this many offers, further combinations of its custom labels wait for a later
/// pass.
const MAX_PER_POOL: usize = 100_000;

/// The inputs and caches that all pools' offers are built from.
struct Builder<'a, 'b> {
    market: &'a Market,
    label_choices: &'b [LabelChoice<'b>],
    now: Timestamp,
    /// Each class's part of [`Offers::sizes`], by its name.
    sizes_of_class: FnvHashMap<&'a Option<String>, Range<usize>>,
    /// The account of each quota, or `None` if it is not known.
    quota_accounts: FnvHashMap<(QuotaFamily, CapacityType), Option<usize>>,
}

impl<'a> Offers<'a> {
    pub fn new(
        pools: Vec<NodeSource<'a>>,
        label_choices: &[LabelChoice],
        dimensions: Dimensions,
        hosts: &Hosts,
        market: &'a Market,
        now: Timestamp,
    ) -> Self {
        let mut offers = Self {
            dimensions,
            ..Self::default()
        };
        let (sizes_of_class, quota_accounts) = Default::default();
        let mut builder = Builder {
            market,
            label_choices,
            now,
            sizes_of_class,
            quota_accounts,
        };
        // The ceilings' accounts are opened first, so that each has the same index as its ceiling.
        for ceiling in market.ceilings.all() {
            offers.balance.open(ceiling.left());
        }
        for _ in &market.commitments.terms {
            offers
                .commitment_accounts
                .push(offers.balance.open(UNLIMITED));
        }
        for (at, pool) in pools.iter().enumerate() {
            offers.open_limits(at, pool, hosts);
            if let Ok(class) = pool.class {
                offers.add_pool(at, pool, class, &mut builder);
            }
        }
        offers.pools = pools;
        let quota = builder.quota_accounts.into_values().flatten().collect_vec();
        offers.add_reserved_units(&quota, hosts, market, now);
        offers.all.sort_by_cached_key(|offer| {
            let (labels, price) = (&offers.label_sets[offer.label_set], offer.price.to_bits());
            (offer.pool, price, labels.rank(), offer.size, labels.zone)
        });
        offers.subtract_daemons(&hosts.daemons, market);
        offers.limit_probes(hosts, market);
        let staying = hosts.all.iter().filter(|it| it.state != HostState::Leaving);
        for key in staying.filter_map(|host| OfferingKey::from_labels(&host.labels)) {
            if key.capacity_type == CapacityType::Spot {
                *offers.spot_nodes.entry((key.size, key.zone)).or_default() += 1;
            }
        }
        offers
    }

    /// The sizes that a pool's class can use and that its requirements allow, with the extended
    /// resources that they have in this pool.
    fn sizes_for(
        &mut self,
        pool: &NodeSource,
        class: &'a AksNodeClass,
        overlays: &PoolOverlays,
        builder: &mut Builder<'a, '_>,
    ) -> Vec<usize> {
        let Market {
            catalog,
            facts,
            learned,
            ..
        } = builder.market;
        let of_class = builder.sizes_of_class.entry(&class.metadata.name);
        let of_class = of_class.or_insert_with(|| {
            let start = self.sizes.len();
            self.sizes
                .extend(catalog.instance_types(class, facts, learned));
            start..self.sizes.len()
        });
        let on_size = pool.requirements.iter().filter(|r| is_size_key(&r.key));
        let on_size: Requirements = on_size.cloned().collect();
        let allowed = |size: &usize| on_size.matches(&self.sizes[*size].labels);
        let mut sizes = of_class.clone().filter(allowed).collect_vec();
        for size in &mut sizes {
            if let Cow::Owned(extended) =
                builder
                    .market
                    .extend(&self.sizes[*size], pool.name, overlays)
            {
                *size = self.sizes.len();
                self.sizes.push(extended);
            }
        }
        sizes
    }

    /// Adds an offer for each variant of the pool's labels, each size and each of its offerings.
    fn add_pool(
        &mut self,
        at: usize,
        pool: &NodeSource,
        class: &'a AksNodeClass,
        builder: &mut Builder<'a, '_>,
    ) {
        let (market, now) = (builder.market, builder.now);
        let overlays = market.overlays.in_pool(&pool.labels);
        let sizes = self.sizes_for(pool, class, &overlays, builder);
        let footprint = Footprint::of_class(class, &market.facts);
        let start = self.all.len();
        let mut charges = FnvHashMap::default();
        let variants = pool.variants(builder.label_choices);
        for (variant, chosen) in variants.iter().enumerate() {
            if self.all.len() - start > MAX_PER_POOL {
                self.unbuilt.insert(at, variants[variant..].to_vec());
                break;
            }
            let has = |key: &str, value: &str| chosen.get(key).is_some_and(|it| it == value);
            let ultra = has(labels::SKU_ULTRA_SSD, "true");
            let system = has(labels::AKS_MODE, "system");
            let mut label_sets = BTreeMap::new();
            for &size in &sizes {
                if system && !self.sizes[size].system_mode {
                    continue;
                }
                let of_size = &self.sizes[size];
                let (offerings, overlays) =
                    (of_size.offerings.clone(), overlays.of_size(&of_size.labels));
                let coverable = market.commitments.of(&pool.labels, &of_size.labels);
                let needs_naming =
                    of_size.is_burstable() && !burstable::names(&pool.requirements, of_size);
                for offering in offerings.iter().filter(|it| it.ultra_ssd || !ultra) {
                    let place = (offering.zone, offering.capacity_type);
                    let Some(label_set) = *label_sets.entry(place).or_insert_with(|| {
                        self.add_label_set((at, pool), (variant, chosen), offering, market)
                    }) else {
                        continue;
                    };
                    let quote = overlays.reprice(offering.quote, place.0, place.1);
                    let priced = (quote, coverable(place.0, place.1, quote.price.vm));
                    if self.quotes.last() != Some(&priced) {
                        self.quotes.push(priced);
                    }
                    let charges = *charges.entry((size, place.1, priced.1)).or_insert_with(|| {
                        let charges = self.add_charges(at, size, place.1, &footprint, builder);
                        self.charge_commitments(charges, priced.1, market);
                        charges
                    });
                    let (unavailable, instance_type) = (&market.unavailable, &self.sizes[size]);
                    self.all.push(Offer {
                        pool: at,
                        size,
                        label_set,
                        charges,
                        price: quote.rank(),
                        quote: self.quotes.len() - 1,
                        needs_naming,
                        avoidance: unavailable.blocks_in(pool.name, instance_type, offering, now),
                        // `subtract_daemons` fills in these two.
                        overhead: 0,
                        available: ResourceVector::default(),
                    });
                }
            }
        }
    }

    /// Opens an account for each of the pool's limits, and charges the pool's hosts to them.
    fn open_limits(&mut self, at: usize, pool: &NodeSource<'a>, hosts: &Hosts) {
        let limits = pool
            .limits
            .iter()
            .map(|(name, limit)| (*name, self.balance.open(*limit)))
            .collect();
        self.limits.push(limits);
        for host in hosts.all.iter().filter(|host| host.counts_in(pool.name)) {
            let charges = self.limit_charges(at, &host.capacity, &host.labels);
            self.balance.pay(&charges);
            if let Some(zone) = host.zone() {
                self.count_nodes(at, zone, 1);
            }
        }
    }

    /// Stores what a node of this size takes from its pool's limits, the quota and the ceilings, in
    /// that order, and returns the index of the list.
    fn add_charges(
        &mut self,
        pool: usize,
        size: usize,
        capacity_type: CapacityType,
        footprint: &Footprint,
        builder: &mut Builder,
    ) -> usize {
        let (market, size) = (builder.market, &self.sizes[size]);
        let mut charges = self.limit_charges(pool, &size.capacity, &size.labels);
        // The default family stands for the regional total, or for the Spot total.
        let families = [QuotaFamily::default(), size.family.clone()];
        for family in families.into_iter().dedup() {
            let open = |(family, _): &(QuotaFamily, _)| {
                let left = market.quota.headroom(family, capacity_type)?;
                Some(self.balance.open(left))
            };
            let account = builder.quota_accounts.entry((family, capacity_type));
            let account = *account.or_insert_with_key(open);
            charges.extend(account.map(|account| (account, size.vcpus.into())));
        }
        let ceilings = market.ceilings.all().iter();
        let ceilings = ceilings.map(|it| it.charge_of(footprint)).enumerate();
        charges.extend(ceilings.filter(|(_, amount)| *amount > 0));
        self.charges.push(charges);
        self.charges.len() - 1
    }

    /// Adds to a list of charges what the VM takes from each commitment that could pay for it.
    fn charge_commitments(&mut self, list: usize, vm: Coverable, market: &Market) {
        let all = market
            .commitments
            .terms
            .iter()
            .zip(&self.commitment_accounts);
        let covering = all.enumerate().filter(|(at, _)| vm.by(*at));
        self.charges[list].extend(
            covering.map(|(_, (terms, account))| (*account, in_millionths(terms.charge(vm)))),
        );
    }

    /// Stores the labels of the pool's nodes in one zone and capacity type, and returns their
    /// index. `None` if the pool's requirements exclude them.
    fn add_label_set(
        &mut self,
        (pool, source): (usize, &NodeSource),
        (variant, chosen): (usize, &Labels),
        offering: &Offering,
        market: &Market,
    ) -> Option<usize> {
        let mut labels = source.labels.clone();
        labels.extend(chosen.clone());
        labels.extend(offering_labels(
            offering.zone,
            offering.capacity_type,
            &market.catalog.region,
        ));
        labels.extend(market.facts.network.node_label());
        labels.extend(LATER_LABELS.map(|(key, value)| (key.to_owned(), value.to_owned())));
        let mut requirements = source.requirements.iter();
        if !requirements.all(|r| is_size_key(&r.key) || r.matches(&labels)) {
            return None;
        }
        self.label_sets.push(OfferLabels {
            pool,
            zone: offering.zone,
            capacity_type: offering.capacity_type,
            variant,
            labels,
        });
        Some(self.label_sets.len() - 1)
    }

    /// Works out which daemons each offer would run, and what they leave for pods.
    fn subtract_daemons(&mut self, daemons: &[Daemon], market: &Market) {
        let expected = daemons.iter().map(|daemon| {
            let shape = &daemon.set.shape;
            self.select(&shape.node_terms, |pool| {
                untolerated(&pool.taints, &shape.tolerations, false).is_none()
            })
        });
        let expected = expected.collect_vec();
        // Earlier nodes of a pool and size may have got daemons that their labels did not predict.
        let mut learned = FnvHashMap::default();
        let mut overheads: FnvHashMap<_, Vec<usize>> = FnvHashMap::default();
        for (at, offer) in self.all.iter_mut().enumerate() {
            let size = &self.sizes[offer.size];
            let (unforeseen, static_pods) =
                &*learned.entry((offer.pool, offer.size)).or_insert_with(|| {
                    let seen = market
                        .learned
                        .daemons(self.pools[offer.pool].name, &size.name);
                    let was_seen = |at: usize| seen.unforeseen.contains(&daemons[at].key);
                    (BitSet::of(daemons.len(), was_seen), seen.static_pods)
                });
            let members = || {
                (0..daemons.len())
                    .filter(|daemon| expected[*daemon].has(at) || unforeseen.has(*daemon))
            };
            // Offers of one pool and size share an overhead if they have the same daemons.
            let known = overheads.entry((offer.pool, offer.size)).or_default();
            offer.overhead = known
                .iter()
                .copied()
                .find(|overhead| members().eq(self.overheads[*overhead].daemons.iter().copied()))
                .unwrap_or_else(|| {
                    let requests = members()
                        .map(|daemon| &daemons[daemon].requests)
                        .chain([static_pods])
                        .sum();
                    known.push(self.overheads.len());
                    self.overheads.push(DaemonOverhead {
                        daemons: members().collect(),
                        requests,
                    });
                    self.overheads.len() - 1
                });
            let free = &size.allocatable - &self.overheads[offer.overhead].requests;
            if free.cpu >= 0 && free.memory >= 0 {
                offer.available = self.dimensions.offered(&free, size.max_data_disks.into());
            }
        }
    }
}

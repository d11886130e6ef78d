//! The planner's state: the hosts, pod groups and offers of one snapshot, and caches over them.
//! `solve` makes plans from it.

mod crowding;
mod explain;
mod probes;
mod stages;
mod stranding;

use std::rc::Rc;
use std::sync::Arc;

use fnv::FnvHashMap;
use itertools::Itertools;
use jiff::Timestamp;

use super::bill::Bill;
use super::hosts::{Host, HostState, Hosts};
use super::market::Market;
use super::math::Dimensions;
use super::offerings::{NodeSource, OfferingSet, OfferingSets, Offers, QuotaBalance};
use super::options::Options;
use super::pack::LaunchBuilder;
use super::pricing::Ledger;
use super::settings::MinValuesPolicy;
use super::topology::{
    ColocationRules, Counter, GroupStage, NodeFilters, PodGroups, PodsToPlan, Stage, Storage,
    VolumeNeeds,
};
use crate::api::Resources;
use crate::api::record::Cause;
use crate::model::requirements::Requirements;
use crate::model::{HostPort, Pdb, Pod, Snapshot, Taint, TaintEffect, Toleration};

/// Everything that is worked out once for a snapshot, and reused by each solve.
pub struct Planner<'a> {
    pub options: &'a Options,
    pub market: &'a Market,
    pub now: Timestamp,
    pub hosts: Rc<Hosts<'a>>,
    /// The index of each host, by claim name and by Node name.
    pub host_named: FnvHashMap<&'a str, usize>,
    pub groups: Rc<PodGroups<'a>>,
    pub sets: OfferingSets<'a>,
    pub filters: NodeFilters<'a>,
    pub stages: FnvHashMap<GroupStage, Rc<Stage<'a>>>,
    /// Equal rules share one allocation, so that they can be compared by pointer.
    pub host_rules: FnvHashMap<ColocationRules, Rc<ColocationRules>>,
    /// By a list of daemons: the offers that would run one of them, and the rest.
    pub daemon_offerings: FnvHashMap<Vec<usize>, (OfferingSet, OfferingSet)>,
    /// The offers that are not avoided.
    pub launchable: OfferingSet,
    /// The offers that are in a zone.
    pub zonal: OfferingSet,
    /// Whether any pool or host has a `PreferNoSchedule` taint.
    pub has_soft_taints: bool,
    /// Each pool's offers, in the order in which pools are tried.
    pub pool_offerings: Vec<OfferingSet>,
    /// The pods that may have to be placed: first those that wait now, then, for removal trials,
    /// each host's.
    pub pods: Vec<&'a Arc<Pod>>,
    /// How many of `pods` wait now.
    pub waiting: usize,
    /// The hosts that are not leaving, if there are commitments.
    pub bill: Bill,
    pub committed: CommittedPlans,
    /// By group, why its pods were left out.
    pub causes: FnvHashMap<usize, Arc<Cause>>,
    /// The same, by all that an explanation depends on.
    explanations: FnvHashMap<Question<'a>, Arc<Cause>>,
    pub launches: LaunchBuilder,
}

/// All that the explanation for a group depends on. Tenants that differ only in their selectors
/// share one.
#[derive(PartialEq, Eq, Hash)]
struct Question<'a> {
    terms: Vec<Requirements>,
    tolerations: &'a [Toleration],
    requests: &'a Resources,
    volumes: VolumeNeeds<'a>,
    /// Those of its host ports that some daemon holds.
    ports: Vec<&'a HostPort>,
    rules: (String, bool),
}

/// What the plans committed so far have changed, apart from the hosts' free resources.
#[derive(Default)]
pub struct CommittedPlans {
    pub balance: QuotaBalance,
    pub ledger: Ledger,
    /// The hosts that have been removed, sorted.
    pub removed: Vec<usize>,
    /// Per host, the pods that would have to move, as indexes of [`Planner::pods`].
    pub pods_of_host: Vec<Vec<usize>>,
    /// Per counter, the offer of each of its pods that went to a new node.
    pub bought: FnvHashMap<Counter, Vec<usize>>,
    /// The offers of all new nodes.
    pub offers: Vec<usize>,
    /// The index of each pod in [`Planner::pods`].
    pub pod_numbers: FnvHashMap<*const Pod, usize>,
}

impl<'a> Planner<'a> {
    /// A planner for the pods that wait now, and those of buffers. `None` if there are none.
    pub fn for_waiting_pods(
        snapshot: &'a Snapshot,
        market: &'a Market,
        options: &'a Options,
        now: Timestamp,
    ) -> Option<Self> {
        let storage = Storage::new(snapshot, &market.catalog);
        let hosts = Hosts::new(snapshot, market, &storage, &options.leaving);
        let mut pods = waiting_pods(snapshot, &hosts, now);
        pods.extend(&snapshot.buffer_pods);
        let waiting = pods.len();
        (waiting > 0).then(|| {
            Self::new(
                (pods, waiting),
                hosts,
                &storage,
                snapshot,
                market,
                options,
                now,
            )
        })
    }

    /// The first `waiting` of `pods` wait now.
    pub fn new(
        (pods, waiting): (Vec<&'a Arc<Pod>>, usize),
        hosts: Hosts<'a>,
        storage: &Storage<'a>,
        snapshot: &'a Snapshot,
        market: &'a Market,
        options: &'a Options,
        now: Timestamp,
    ) -> Self {
        let requests = pods.iter().map(|pod| &pod.shape.requests);
        let dimensions = Dimensions::new(requests, |name| market.offers(name));
        let to_plan = PodsToPlan {
            pods: &pods,
            waiting,
            sizes: market.catalog.sizes.len(),
            options,
            now,
        };
        let groups = PodGroups::new(&to_plan, &hosts, snapshot, storage, &dimensions);
        let bill = hosts.bill(snapshot, market);
        let mut offers = Offers::new(
            NodeSource::dynamic_pools(snapshot, options),
            &groups.label_choices(&to_plan),
            dimensions,
            &hosts,
            market,
            now,
        );
        offers.strict = options.settings.min_values_policy == MinValuesPolicy::Strict;
        let offers = Rc::new(offers);
        let mut sets = OfferingSets::new(Rc::clone(&offers));
        let soft = |taints: &Vec<Taint>| {
            taints
                .iter()
                .any(|taint| taint.effect == TaintEffect::PreferNoSchedule)
        };
        let names = |(at, host): (usize, &Host<'a>)| {
            host.node
                .map(|node| &*node.name)
                .into_iter()
                .chain([host.name])
                .map(move |name| (name, at))
        };
        Self {
            options,
            market,
            now,
            host_named: hosts.all.iter().enumerate().flat_map(names).collect(),
            groups: Rc::new(groups),
            filters: NodeFilters::default(),
            stages: FnvHashMap::default(),
            host_rules: FnvHashMap::default(),
            daemon_offerings: FnvHashMap::default(),
            launchable: sets.of(offers.filter(|offer| offer.avoidance.is_none())),
            zonal: sets
                .of(offers.filter(|offer| !offers.label_sets[offer.label_set].zone.is_regional())),
            has_soft_taints: offers
                .pools
                .iter()
                .map(|pool| &pool.taints)
                .chain(hosts.all.iter().map(|host| &host.taints))
                .any(soft),
            pool_offerings: (0..offers.pools.len())
                .map(|pool| sets.of(offers.filter(|offer| offer.pool == pool)))
                .collect(),
            sets,
            hosts: Rc::new(hosts),
            waiting,
            pods,
            committed: CommittedPlans {
                balance: offers.balance.clone(),
                ledger: bill.ledger.clone(),
                ..CommittedPlans::default()
            },
            bill,
            causes: FnvHashMap::default(),
            explanations: FnvHashMap::default(),
            launches: LaunchBuilder::default(),
        }
    }
}

/// The pending pods, and those that will be evicted from leaving nodes. A pod that can never be
/// evicted needs no other node.
pub fn waiting_pods<'a>(
    snapshot: &'a Snapshot,
    hosts: &Hosts<'a>,
    now: Timestamp,
) -> Vec<&'a Arc<Pod>> {
    let blocking = snapshot
        .pdbs
        .iter()
        .filter(|pdb| pdb.never_allows)
        .collect_vec();
    let can_leave = |host: &Host, pod: &Pod| {
        let forced = host.claim.is_some_and(|claim| {
            claim.spec.termination_grace_period.is_some() || claim.drain_deadline().is_some()
        });
        forced || !(pod.is_protected(now) || blocking.iter().any(|pdb| Pdb::selects(pdb, pod)))
    };
    let leaving = hosts
        .all
        .iter()
        .filter(|host| host.state == HostState::Leaving);
    let evicted =
        leaving.flat_map(|host| host.movable_pods().filter(move |pod| can_leave(host, pod)));
    snapshot
        .pods
        .iter()
        .filter(|pod| pod.needs_node())
        .chain(evicted)
        .collect()
}

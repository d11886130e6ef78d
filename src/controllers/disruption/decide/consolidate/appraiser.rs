//! Decides whether a plan saves enough to be worth its move: by price, by the rules for Spot, and by
//! the pool's policy.

use std::collections::{HashMap, HashSet};

use itertools::Itertools;
use kube::ResourceExt;

use super::consolidation::{Consolidation, Placing};
use crate::api::{CapacityType, ConsolidationPolicy, OfferingKey};
use crate::catalog::{InstanceType, PriceSource};
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::disruption::decide::pass::DisruptionInputs;
use crate::controllers::disruption::decide::search::check_no_replacement_pending;
use crate::controllers::disruption::decide::view::{
    ManagedNode, ManagedNodes, class_named, name_of, pool_named,
};
use crate::model::requirements::Requirements;
use crate::scheduling::pricing::pool_labels;
use crate::scheduling::{ClaimQuotes, Launch, Market, Plan};

/// The share of the price that must be saved when the move launches several nodes, or saves only by
/// using a commitment. Without the latter, pods would move whenever a few paid-for cores came free.
pub const SEVERAL_MARGIN: f64 = 0.08;
/// The share of the price that must be saved when a price is only an estimate.
const ESTIMATE_MARGIN: f64 = 0.3;
/// One Spot node is replaced by another only if this many sizes are cheaper. Otherwise a pool would
/// end up on the very cheapest size, which is the likeliest to be evicted.
const SPOT_CHOICE: usize = 15;
/// Under the policy `Balanced`, the lowest acceptable ratio of the share of the pool's cost that is
/// saved to the share of its pods that are moved.
const BALANCE: f64 = 0.5;

pub struct Appraiser<'t, 'a> {
    inputs: &'t DisruptionInputs<'a>,
    view: &'t ManagedNodes<'a>,
    market: &'t Market,
    quotes: ClaimQuotes<'t>,
    /// The pools that await an earlier replacement, and so may not launch another.
    awaiting_replacement: HashSet<&'a str>,
    /// The sizes that each node class can use, by the class's name.
    sizes: HashMap<&'a str, Vec<InstanceType>>,
    /// Each pool's hourly cost and disturbance.
    totals: HashMap<&'a str, (f64, f64)>,
}

fn describe(launches: &[Launch]) -> String {
    let kinds = launches
        .iter()
        .map(|launch| format!("{} {}", launch.offering.capacity_type, launch.offering.size));
    kinds
        .sorted()
        .dedup_with_count()
        .map(|(count, kind)| format!("{count} {kind}"))
        .join(" and ")
}

impl<'t, 'a> Appraiser<'t, 'a> {
    pub fn new(
        inputs: &'t DisruptionInputs<'a>,
        view: &'t ManagedNodes<'a>,
        market: &'t Market,
        awaiting_replacement: HashSet<&'a str>,
    ) -> Self {
        Self {
            inputs,
            view,
            market,
            quotes: ClaimQuotes::new(market, &inputs.snapshot.pools, &inputs.snapshot.classes),
            awaiting_replacement,
            sizes: HashMap::new(),
            totals: HashMap::new(),
        }
    }

    fn sizes(&mut self, class: &str) -> &[InstanceType] {
        let Some(class) = class_named(self.inputs.snapshot, class) else {
            return &[];
        };
        let market = self.market;
        self.sizes
            .entry(name_of(&class.metadata))
            .or_insert_with(|| {
                market
                    .catalog
                    .instance_types(class, &market.facts, &market.learned)
            })
    }

    /// The node's price in USD an hour, before commitments. It is zero if its size is no longer
    /// listed, so that the node can be removed but no replacement looks cheaper.
    pub fn hourly(&self, managed: &ManagedNode) -> f64 {
        (self.quotes.of(managed.claim)).map_or(0.0, |quote| quote.price.hourly())
    }

    pub fn cheapest_first<'s>(
        &self,
        nodes: impl Iterator<Item = &'s ManagedNode<'a>>,
    ) -> Vec<&'s ManagedNode<'a>> {
        let priced = nodes.map(|it| (self.hourly(it), it));
        let priced = priced.sorted_by(|(a, _), (b, _)| a.total_cmp(b));
        priced.map(|(_, it)| it).collect()
    }

    /// The consolidation that follows `plan`, if that places every pod and saves enough.
    pub fn appraise<'s>(
        &mut self,
        group: &[&'s ManagedNode<'a>],
        placing: Placing,
        plan: Plan,
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        match plan.unschedulable.first() {
            Some(_) if self.inputs.switches.launches_suspended => {
                return Err(HoldReason::PodsDoNotFit.because(
                    "its pods fit on no other node, and PROVISION_MODE allows no launch",
                ));
            }
            Some(left) => return Err(Hold::no_node_for(left)),
            None => {}
        }
        if let Some(left) = plan.unbuffered.first() {
            return Err(HoldReason::PodsDoNotFit.because(format!(
                "CapacityBuffer {} would lose its room: {}",
                left.pod.buffer().unwrap_or_default(),
                left.cause.message
            )));
        }
        let gross: f64 = group.iter().map(|managed| self.hourly(managed)).sum();
        let consolidation = Consolidation {
            group: group.to_vec(),
            saving: gross - plan.prepaid_released - plan.hourly(),
            gross,
            prepaid: plan.prepaid_released,
            launches: plan.launches,
            placing,
            doubled: Vec::new(),
        };
        let before = consolidation.before();
        if !consolidation.launches.is_empty() {
            self.check_price(&consolidation, before)?;
            self.check_spot(&consolidation, before)?;
        }
        self.check_balance(&consolidation)?;
        for launch in &consolidation.launches {
            check_no_replacement_pending(&self.awaiting_replacement, &launch.pool)?;
        }
        Ok(consolidation)
    }

    fn check_price(&mut self, consolidation: &Consolidation, before: f64) -> Result<(), Hold> {
        let (group, launches) = (&consolidation.group, &consolidation.launches);
        let quotes = group.iter().map(|managed| self.quotes.of(managed.claim));
        let known = (quotes.map(|quote| Some(quote?.source)))
            .chain(launches.iter().map(|launch| Some(launch.price_source)))
            .all(|source| source == Some(PriceSource::Listed));
        let gross_after: f64 = launches
            .iter()
            .map(|it| it.price.before_commitments())
            .sum();
        let margin = match (known, launches.len()) {
            (false, _) => ESTIMATE_MARGIN,
            (true, 1) if gross_after < consolidation.gross => 1e-9,
            (true, _) => SEVERAL_MARGIN,
        };
        // Replacing a node with one of the same size and price moves its pods for nothing: the
        // group's other pods could move onto it instead.
        let like_for_like = group.iter().cartesian_product(launches).any(|(old, new)| {
            let (key, size) = (OfferingKey::from_labels(old.claim.labels()), &new.offering);
            key.is_some_and(|key| key.size == size.size && key.capacity_type == size.capacity_type)
                && self.hourly(old) <= new.price.before_commitments()
                && new.price.prepaid <= consolidation.prepaid + consolidation.gross * 1e-9
        });
        if consolidation.saving > consolidation.gross * margin && !like_for_like {
            return Ok(());
        }
        let (best, after) = (
            describe(&consolidation.launches),
            before - consolidation.saving,
        );
        let doubt = if known {
            ""
        } else {
            " (prices are estimates, so a replacement must save 30%)"
        };
        Err(HoldReason::NothingCheaper.because(format!(
            "nothing cheaper holds its pods: the best alternative is {best} at ${after:.4} an hour, against ${before:.4}{doubt}"
        )))
    }

    fn check_spot(
        &mut self,
        consolidation: &Consolidation<'_, 'a>,
        before: f64,
    ) -> Result<(), Hold> {
        let is_spot = |key: &OfferingKey| key.capacity_type == CapacityType::Spot;
        let from_spot = consolidation.group.iter().all(|managed| {
            OfferingKey::from_labels(managed.claim.labels()).is_some_and(|key| is_spot(&key))
        });
        let Some(launch) = consolidation
            .launches
            .iter()
            .find(|launch| from_spot && is_spot(&launch.offering))
        else {
            return Ok(());
        };
        let offer = format!(
            "{} would cost ${:.4} an hour against ${before:.4}",
            describe(&consolidation.launches),
            before - consolidation.saving
        );
        if !self.inputs.switches.spot_to_spot {
            return Err(HoldReason::SpotToSpot.because(format!(
                "{offer}, but the feature gate SpotToSpotConsolidation is off"
            )));
        }
        if consolidation.group.len() == 1 && self.cheaper_spot_sizes(launch, before) < SPOT_CHOICE {
            return Err(HoldReason::SpotToSpot.because(format!(
                "{offer}, but fewer than {SPOT_CHOICE} spot sizes that fit are cheaper"
            )));
        }
        Ok(())
    }

    /// How many Spot sizes could take the place of `launch` for less than `price`, counted up to
    /// [`SPOT_CHOICE`].
    fn cheaper_spot_sizes(&mut self, launch: &Launch, price: f64) -> usize {
        let (market, now) = (self.market, self.inputs.now);
        let Some(pool) = pool_named(self.inputs.snapshot, &launch.pool) else {
            return 0;
        };
        let requirements = Requirements::from_spec(&pool.spec.template.spec.requirements);
        let shapes = launch
            .pods
            .iter()
            .map(|pod| &pod.shape)
            .unique()
            .collect_vec();
        let overlays = market.overlays.in_pool(&pool_labels(pool));
        let large_enough = self.sizes(&pool.class_ref().name).iter().filter(|size| {
            let extended = market.extend(size, &launch.pool, &overlays);
            launch.requests.fits(&extended.allocatable)
                && (!size.is_burstable() || size.name == launch.offering.size)
        });
        let cheaper = large_enough.filter(|size| {
            let offering = size.offering(launch.offering.zone, CapacityType::Spot);
            offering.is_some_and(|it| {
                let quote =
                    overlays
                        .of_size(&size.labels)
                        .reprice(it.quote, it.zone, it.capacity_type);
                quote.rank() < price && market.unavailable.blocks(size, it, now).is_none()
            })
        });
        let suitable = cheaper.filter(|size| {
            let mut labels = (*launch.labels).clone();
            labels.extend(size.labels.clone());
            requirements.matches(&labels) && shapes.iter().all(|shape| shape.selects(&labels))
        });
        suitable.take(SPOT_CHOICE).count()
    }

    /// Under the policy `Balanced`, checks that the saving justifies the pods that are moved.
    fn check_balance(&mut self, consolidation: &Consolidation<'_, 'a>) -> Result<(), Hold> {
        let balanced = consolidation.group.iter().filter(|managed| {
            managed.pool.spec.disruption.consolidation_policy == ConsolidationPolicy::Balanced
        });
        for (pool, nodes) in balanced
            .into_group_map_by(|managed| managed.pool_name)
            .into_iter()
            .sorted_by_key(|(pool, _)| *pool)
        {
            let (cost, disruption_cost) = self.totals(pool);
            let saved = consolidation.saving
                * nodes
                    .iter()
                    .map(|managed| self.hourly(managed))
                    .sum::<f64>()
                / consolidation.gross;
            let disturbed: f64 = nodes.iter().map(|managed| managed.disruption_cost()).sum();
            // Without prices the score is NaN, and no saving is known.
            let score = (saved / cost) / (disturbed / disruption_cost);
            if score.is_nan() || score < BALANCE {
                let saving = consolidation.saving;
                return Err(HoldReason::NotWorthwhile.because(format!(
                    "saving ${saving:.4} an hour is too little for the pods that would move, \
                     under consolidationPolicy: Balanced"
                )));
            }
        }
        Ok(())
    }

    fn totals(&mut self, pool: &'a str) -> (f64, f64) {
        if let Some(known) = self.totals.get(pool) {
            return *known;
        }
        let nodes = self
            .view
            .nodes
            .values()
            .filter(|managed| managed.pool_name == pool && !managed.is_leaving());
        let totals = nodes.fold((0.0, 0.0), |(cost, disruption_cost), managed| {
            (
                cost + self.hourly(managed),
                disruption_cost + managed.disruption_cost(),
            )
        });
        *self.totals.entry(pool).or_insert(totals)
    }
}

//! Turns the packer's bins into launches.

use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::packing::Bin;
use crate::model::Pod;
use crate::model::requirements::Labels;
use crate::scheduling::hosts::LATER_LABELS;
use crate::scheduling::launch::Launch;
use crate::scheduling::offerings::OfferingSets;
use crate::scheduling::pricing::Ledger;

/// Builds launches. Those of one offer share their labels, and those of one pool their class's
/// hash.
#[derive(Default)]
pub struct LaunchBuilder {
    labels: FnvHashMap<usize, Arc<Labels>>,
    class_hashes: FnvHashMap<usize, Arc<[(&'static str, String)]>>,
}

impl LaunchBuilder {
    /// A launch for each bin and its pods. `ledger` holds the VMs that exist already.
    pub fn all(
        &mut self,
        sets: &OfferingSets,
        ledger: &Ledger,
        bins: Vec<(&Bin, Vec<Arc<Pod>>)>,
    ) -> Vec<Launch> {
        let (mut ledger, mut unpaid) = (ledger.clone(), FnvHashSet::default());
        let mut prepaid = ledger.settle().prepaid;
        let launches = bins.into_iter().map(|(bin, pods)| {
            let (mut launch, vm) = (self.of(sets, bin, pods), sets.offers.coverable(bin.offer));
            if vm.commitments != 0 && !unpaid.contains(&vm) {
                ledger.count(vm, 1);
                let before = std::mem::replace(&mut prepaid, ledger.settle().prepaid);
                launch.price.prepaid = (prepaid - before).max(0.0);
                unpaid.extend((prepaid <= before).then_some(vm));
            }
            launch
        });
        launches.collect()
    }

    fn of(&mut self, sets: &OfferingSets, bin: &Bin, pods: Vec<Arc<Pod>>) -> Launch {
        let offers = &sets.offers;
        let offer = &offers.all[bin.offer];
        let size = offers.size(bin.offer);
        let label_set = offers.label_set(bin.offer);
        let source = &offers.pools[offer.pool];
        let labels = self.labels.entry(bin.offer).or_insert_with(|| {
            let all = size
                .labels
                .iter()
                .chain(&label_set.labels)
                .filter(|(key, _)| LATER_LABELS.iter().all(|(later, _)| later != key));
            Arc::new(
                all.map(|(key, value)| (key.clone(), value.clone()))
                    .collect(),
            )
        });
        let class_hash = self.class_hashes.entry(offer.pool).or_insert_with(|| {
            source
                .class
                .iter()
                .flat_map(|class| class.hash_annotations())
                .collect()
        });
        let (choice, unmet) =
            offers.min_values_choice(offer.pool, sets.bits(bin.offerings), &bin.used);
        let requests = pods.iter().map(|pod| &pod.shape.requests);
        let requests = requests
            .chain([&offers.overheads[offer.overhead].requests])
            .sum();
        let (buffer_pods, pods) = pods.into_iter().partition(|pod| pod.buffer().is_some());
        let quote = offers.quote(bin.offer);
        Launch {
            pool: source.name.to_owned(),
            offering: offers.key(bin.offer),
            price: quote.price,
            price_source: quote.source,
            is_price_overlaid: quote.is_overlaid,
            is_capacity_overlaid: size.is_overlaid,
            labels: Arc::clone(labels),
            requests,
            capacity: size.capacity.clone().in_cards(&size.labels),
            allocatable: size.allocatable.clone(),
            pods,
            buffer_pods,
            alternatives: choice
                .iter()
                .map(|other| &offers.size(*other).name)
                .filter(|name| **name != size.name)
                .unique()
                .cloned()
                .collect(),
            min_values_relaxed: unmet.is_some(),
            probe: None,
            fallback: None,
            class_hash: Arc::clone(class_hash),
        }
    }
}

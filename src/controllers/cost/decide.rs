//! Splits each node's whole price among its pods, for `windlass cost` and the gauges alike. No
//! await, no clock, no lock.
//!
//! A price is first divided among the node's vCPUs, memory and GPUs. Each pod then pays for the
//! share of each that it requests, and what nobody requests is headroom or idle.

use std::collections::{BTreeMap, HashMap};

use itertools::Itertools;

use crate::api::resources::{AMD_GPU, NVIDIA_GPU};
use crate::api::{NodeClaim, Resources};
use crate::controllers::buffer::room::BufferRoom;
use crate::controllers::pricing::decide::billed;
use crate::model::join::{NodeIndex, pods_by_node};
use crate::model::{Node, Pod, PodPhase, Snapshot};
use crate::scheduling::Bill;
use crate::telemetry::cost::Uses;

/// A vCPU costs as much as this many GiB, about as between Azure's D and E series.
const GIB_PER_VCPU: f64 = 9.0;
/// The share of a GPU node's price that its GPUs bear.
const GPU_SHARE: f64 = 0.6;
const GIB: f64 = (1u64 << 30) as f64;

/// One billed claim. All prices are in USD an hour.
pub struct NodeCost<'a> {
    pub claim: &'a NodeClaim,
    pub node: Option<&'a Node>,
    /// Its pods other than daemons, each with its part of `uses.workloads`.
    pub pods: Vec<(&'a Pod, f64)>,
    /// They add up to its price.
    pub uses: Uses,
}

/// Every claim that is billed and has a price.
pub fn split<'a>(
    snapshot: &'a Snapshot,
    bill: &Bill,
    buffers: &BTreeMap<String, BufferRoom>,
) -> Vec<NodeCost<'a>> {
    let (nodes, mut pods) = (
        NodeIndex::new(&snapshot.nodes),
        pods_by_node(&snapshot.pods),
    );
    let mut kept = HashMap::<&str, Resources>::new();
    for (host, requests) in buffers.values().flat_map(|room| &room.requests) {
        *kept.entry(host).or_default() += requests;
    }
    let priced = billed(&snapshot.claims).filter_map(|claim| {
        let name = claim.metadata.name.as_deref()?;
        let (price, node) = (
            bill.price(name)?.hourly(),
            nodes.of_claim(claim).map(|it| &**it),
        );
        let bound = node
            .and_then(|node| pods.remove(&*node.name))
            .unwrap_or_default();
        let running = bound
            .into_iter()
            .map(|pod| &**pod)
            .filter(|pod| pod.phase != PodPhase::Finished);
        let allocatable = node
            .map(|node| node.allocatable.clone())
            .unwrap_or_default();
        let (pods, uses) = split_node(price, &allocatable, running.collect(), kept.get(name));
        Some(NodeCost {
            claim,
            node,
            pods,
            uses,
        })
    });
    priced.collect()
}

/// vCPUs, GiB and GPUs.
fn amounts(resources: &Resources) -> [f64; 3] {
    let gpus = resources
        .get(NVIDIA_GPU)
        .saturating_add(resources.get(AMD_GPU));
    let all = [
        resources.cpu as f64 / 1000.0,
        resources.memory as f64 / GIB,
        gpus as f64,
    ];
    all.map(|amount| amount.max(0.0))
}

/// The price of one of each of the [`amounts`]. It is lower where pods request more than there is.
fn rates(price: f64, has: [f64; 3], asked: [f64; 3]) -> [f64; 3] {
    let [cpu, memory] = [has[0] * GIB_PER_VCPU, has[1]];
    let gpu = if has[2] > 0.0 { GPU_SHARE } else { 0.0 };
    let rest = (1.0 - gpu) / (cpu + memory);
    let shares = [cpu * rest, memory * rest, gpu];
    [0, 1, 2].map(|n| match has[n] > 0.0 {
        true => price * shares[n] / has[n].max(asked[n]),
        false => 0.0,
    })
}

fn split_node<'a>(
    price: f64,
    allocatable: &Resources,
    pods: Vec<&'a Pod>,
    kept: Option<&Resources>,
) -> (Vec<(&'a Pod, f64)>, Uses) {
    let requested: Resources = pods.iter().map(|pod| &pod.shape.requests).sum();
    let rates = rates(price, amounts(allocatable), amounts(&requested));
    let cost = |requests: &Resources| -> f64 {
        let pairs = amounts(requests).into_iter().zip(rates);
        pairs.map(|(amount, rate)| amount * rate).sum()
    };
    let priced = pods.into_iter().map(|pod| (pod, cost(&pod.shape.requests)));
    let (daemons, pods): (Vec<_>, Vec<_>) = priced.partition(|(pod, _)| pod.belongs_to_node());
    let [daemons, workloads] =
        [&daemons, &pods].map(|all| all.iter().fold(0.0, |sum, it| sum + it.1));
    let left = (price - daemons - workloads).max(0.0);
    let headroom = match kept {
        // But for the buffer, the node would go.
        Some(_) if pods.is_empty() => left,
        Some(kept) => cost(&kept.each_min(&(allocatable - &requested))).min(left),
        None => 0.0,
    };
    let idle = left - headroom;
    (
        pods,
        Uses {
            workloads,
            daemons,
            headroom,
            idle,
        },
    )
}

/// What each namespace's workloads cost, the dearest first.
pub fn by_namespace<'a>(nodes: &[NodeCost<'a>]) -> Vec<(&'a str, f64)> {
    let pods = nodes.iter().flat_map(|node| &node.pods);
    let sums = pods
        .map(|&(pod, price)| (pod.namespace(), price))
        .into_grouping_map()
        .sum();
    let dearest_first = |a: &(&str, f64), b: &(&str, f64)| b.1.total_cmp(&a.1).then(a.0.cmp(b.0));
    sums.into_iter().sorted_by(dearest_first).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use proptest::prelude::*;

    use super::*;
    use crate::model::Owner;

    /// vCPUs, GiB and GPUs.
    type Amounts = [i64; 3];

    fn resources([cpu, gib, gpus]: Amounts) -> Resources {
        Resources::new(cpu * 1000, gib << 30, 1).with(NVIDIA_GPU, gpus)
    }

    /// Of a node that costs 100: workloads, daemons, headroom and idle.
    fn uses(
        has: Amounts,
        workloads: &[Amounts],
        daemons: &[Amounts],
        kept: Option<Amounts>,
    ) -> [f64; 4] {
        let owned = (workloads.iter().map(|it| (it, Owner::None)))
            .chain(daemons.iter().map(|it| (it, Owner::Node)));
        let pods = owned.map(|(asks, owner)| {
            let mut pod = Pod::from_api(&Default::default());
            let shape = Arc::make_mut(&mut pod.shape);
            (shape.requests, shape.owner) = (resources(*asks), owner);
            pod
        });
        let (pods, kept) = (pods.collect_vec(), kept.map(resources));
        let (_, uses) = split_node(100.0, &resources(has), pods.iter().collect(), kept.as_ref());
        [uses.workloads, uses.daemons, uses.headroom, uses.idle]
    }

    #[test]
    fn a_price_is_split_by_what_is_requested_of_each_resource() {
        // A vCPU costs 9 and a GiB 1.
        let (plain, gpu) = ([8, 28, 0], [8, 28, 2]);
        for (has, workloads, daemons, kept, expected) in [
            (plain, &[][..], &[][..], None, [0, 0, 0, 100]),
            (
                plain,
                &[[2, 4, 0], [1, 0, 0]],
                &[[0, 2, 0]],
                None,
                [31, 2, 0, 67],
            ),
            (plain, &[plain], &[], None, [100, 0, 0, 0]),
            (plain, &[[0, 0, 0]], &[], None, [0, 0, 0, 100]),
            // More is requested than there is, as after a resize.
            (plain, &[[12, 0, 0]], &[[4, 0, 0]], None, [54, 18, 0, 28]),
            (plain, &[[1, 0, 0]], &[], Some([2, 2, 0]), [9, 0, 20, 71]),
            // Pods have taken some of the buffer's room.
            (plain, &[[7, 0, 0]], &[], Some([2, 2, 0]), [63, 0, 11, 26]),
            (plain, &[], &[[1, 1, 0]], Some([2, 2, 0]), [0, 10, 90, 0]),
            (gpu, &[[0, 0, 1]], &[], None, [30, 0, 0, 70]),
            (gpu, &[plain], &[], None, [40, 0, 0, 60]),
            // It has not joined yet.
            ([0, 0, 0], &[], &[], None, [0, 0, 0, 100]),
        ] {
            let found = uses(has, workloads, daemons, kept).map(|it| it.round() as i64);
            assert_eq!(found, expected, "{workloads:?} {daemons:?} {kept:?}");
        }
    }

    fn any() -> impl Strategy<Value = Amounts> {
        [0..9_i64, 0..40, 0..3]
    }

    proptest! {
        #[test]
        fn the_parts_add_up_to_the_price(
            has in any(),
            workloads in prop::collection::vec(any(), 0..4),
            daemons in prop::collection::vec(any(), 0..3),
            kept in prop::option::of(any()),
        ) {
            let parts = uses(has, &workloads, &daemons, kept);
            prop_assert!(parts.iter().all(|part| *part >= 0.0), "{parts:?}");
            prop_assert!((parts.iter().sum::<f64>() - 100.0).abs() < 1e-9, "{parts:?}");
        }
    }
}

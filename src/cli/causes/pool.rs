//! What is in each pool's way.

use std::collections::HashMap;

use itertools::Itertools;
use kube::ResourceExt;

use super::claim::{of_claim, of_node};
use super::diagnosis::Diagnosis;
use super::pod::WaitingPod;
use crate::api::conditions::{
    NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY, OFFERINGS_AVAILABLE, PRICES_CURRENT, READY,
    VALIDATION_SUCCEEDED,
};
use crate::api::{Condition, ConditionStatus, NodePool, Reason};
use crate::cli::view::ClusterView;
use crate::model::join::NodeIndex;

/// The pool's conditions that are False, without Ready, which only sums the others up.
pub fn unmet_conditions(pool: &NodePool) -> impl Iterator<Item = &Condition> {
    let conditions = pool.conditions().iter();
    conditions.filter(|it| it.status == ConditionStatus::False && it.type_ != READY)
}

/// The order in which a pool's causes are named.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Spec,
    Launches,
    Claims,
    Pods,
    Past,
    Routine,
}

/// Each pool's causes, by its name, with the true one first and one for each reason.
pub fn of_pools(view: &ClusterView, pods: &[WaitingPod]) -> HashMap<String, Vec<Diagnosis>> {
    let claims = view.claims().into_group_map_by(|claim| claim.pool());
    let pods = pods.iter().into_group_map_by(|pod| pod.pool.as_deref());
    let nodes = NodeIndex::new(&view.snapshot.nodes);
    let of_pool = |pool: &NodePool| {
        let name = pool.name_any();
        let claims = claims.get(&Some(&*name)).map_or(&[][..], Vec::as_slice);
        let staying = claims.iter().filter(|claim| claim.is_staying()).count();
        let is_short = (pool.spec.replicas).is_some_and(|wanted| wanted > staying as i64);
        let stated = unmet_conditions(pool).filter_map(|condition| {
            let diagnosis = Diagnosis {
                reason: condition.reason.clone(),
                message: condition.message.clone(),
                is_fault: true,
            };
            Some((rank(condition, is_short)?, diagnosis))
        });
        let ranked = |rank, it: Diagnosis| (if it.is_fault { rank } else { Rank::Routine }, it);
        let of_claims = claims
            .iter()
            .filter_map(|claim| of_claim(view, claim).or_else(|| of_node(nodes.of_claim(claim)?)));
        let of_pods = pods.get(&Some(&*name)).into_iter().flatten();
        let all = stated
            .chain(of_claims.map(|it| ranked(Rank::Claims, it)))
            .chain(of_pods.filter_map(|it| Some(ranked(Rank::Pods, it.cause.clone()?))));
        let all = all.sorted_by_key(|(rank, _)| *rank).map(|(_, it)| it);
        let all = all.unique_by(|it| it.reason.clone()).collect();
        (name, all)
    };
    view.pools().map(of_pool).collect()
}

/// `None` for a condition that holds nothing up. A pool lists every avoided offering that it allows,
/// which matters only to a static pool that lacks nodes, or through the pods that wait for one.
fn rank(condition: &Condition, is_short: bool) -> Option<Rank> {
    Some(match &*condition.type_ {
        VALIDATION_SUCCEEDED | NODE_CLASS_READY => Rank::Spec,
        OFFERINGS_AVAILABLE if condition.reason == Reason::NoCompatibleInstanceTypes.as_str() => {
            Rank::Spec
        }
        OFFERINGS_AVAILABLE => return is_short.then_some(Rank::Pods),
        NODE_REGISTRATION_HEALTHY | PRICES_CURRENT => Rank::Past,
        _ => Rank::Launches,
    })
}

//! What a retry forgets. No await, no clock, no lock.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde::Serialize;

use crate::api::{CapacityType, NodePool, hash, labels};
use crate::catalog::{Avoidance, Sizes};
use crate::controllers::stored_state::StoredState;
use crate::model::pause::scope_of;
use crate::model::requirements::Requirements;

#[derive(Debug, Default, Serialize)]
pub struct Forgotten {
    /// The avoidances that were in force, or still allowed only probes.
    pub offerings: Vec<Avoidance>,
    /// The pools that had paused their launches, or launched one machine at a time.
    pub pools: Vec<String>,
    /// How many pods had no further node bought for them, having not been bound to the last.
    pub pods: usize,
}

/// False if the pool's requirements rule out the avoidance's capacity type, or its one size.
fn could_buy(pool: &NodePool, avoidance: &Avoidance) -> bool {
    let wanted = Requirements::from_spec(&pool.spec.template.spec.requirements);
    let allows_size = match &avoidance.sizes {
        Sizes::One(size) => wanted.allows(labels::INSTANCE_TYPE, Some(size)),
        _ => true,
    };
    let allows = |kind: CapacityType| wanted.allows(labels::CAPACITY_TYPE, Some(kind.as_str()));
    allows_size && avoidance.capacity_type.is_none_or(allows)
}

/// Forgets the failures that hold back one pool's launches, or with `None` those of all. An
/// avoidance that every pool shares is forgotten for all, if the pool's `spec` could buy what it covers.
pub fn forget(
    state: &mut StoredState,
    pool: Option<&str>,
    spec: Option<&NodePool>,
    now: Timestamp,
) -> Forgotten {
    let binds = |avoidance: &Avoidance| {
        pool.is_none_or(|pool| avoidance.binds(pool))
            && spec.is_none_or(|it| could_buy(it, avoidance))
    };
    let offerings = state.unavailable.unproven().filter(|it| binds(it));
    let offerings = offerings.cloned().collect();
    state.unavailable.retain(|avoidance| !binds(avoidance));
    Forgotten {
        offerings,
        pools: state.backoffs.end(pool),
        pods: match pool {
            Some(_) => 0,
            None => std::mem::take(&mut state.unbound).held(now),
        },
    }
}

/// What the stored state holds for a request once it has been carried out.
pub fn receipt(request: &str) -> String {
    hash::digest(request.into())
}

/// Carries out each request that has no receipt yet, so that none is repeated after a restart.
pub fn take_up(
    state: &mut StoredState,
    requests: &BTreeMap<String, String>,
    pools: &[Arc<NodePool>],
    now: Timestamp,
) -> Vec<(String, Forgotten)> {
    let (earlier, mut done) = (std::mem::take(&mut state.retries), Vec::new());
    for (key, request) in requests {
        let Some(pool) = scope_of(key) else { continue };
        let receipt = receipt(request);
        if earlier.get(key) != Some(&receipt) {
            let spec = pools.iter().find(|it| it.metadata.name.as_deref() == pool);
            done.push((key.clone(), forget(state, pool, spec.map(Arc::as_ref), now)));
        }
        state.retries.insert(key.clone(), receipt);
    }
    done
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    const NOW: Timestamp = Timestamp::UNIX_EPOCH;

    /// Pools `a` and `b` back off, each avoids an offering, both avoid a third, and a pod is held.
    fn troubled() -> StoredState {
        let later = "2027-01-01T00:00:00Z";
        let avoidance = |pool: Option<&str>| {
            json!({
                "sizes": "all", "zones": "all", "capacityType": "spot", "reason": "AllocationFailure", "code": "", "until": later, "pool": pool,
                "tried": {"size": "Standard_D4s_v5", "zone": 1, "capacityType": "spot"},
            })
        };
        let failures = json!({"lastDeath": later, "streak": {
            "rounds": 3, "firstRound": NOW, "lastRound": NOW, "pausedUntil": later,
            "cause": {"reason": "SubnetFull", "message": ""},
        }});
        StoredState {
            unavailable: from_value(json!([None, Some("a"), Some("b")].map(avoidance))).unwrap(),
            backoffs: from_value(json!({"a": failures, "b": failures})).unwrap(),
            unbound: from_value(json!({"uid": {"rounds": 1, "since": NOW, "until": later}}))
                .unwrap(),
            ..StoredState::default()
        }
    }

    fn holds(state: &StoredState) -> [usize; 3] {
        [
            state.unavailable.iter().count(),
            state.backoffs.paused(NOW).len() + state.backoffs.probing(NOW).len(),
            state.unbound.held(NOW),
        ]
    }

    #[test]
    fn a_retry_forgets_what_holds_back_its_scope_and_nothing_else() {
        for (pool, forgotten, left) in [
            (None, [3, 2, 1], [0, 0, 0]),
            (Some("a"), [2, 1, 0], [1, 1, 1]),
            (Some("c"), [1, 0, 0], [2, 2, 1]),
        ] {
            let mut state = troubled();
            let it = forget(&mut state, pool, None, NOW);
            assert_eq!([it.offerings.len(), it.pools.len(), it.pods], forgotten);
            assert_eq!(holds(&state), left, "{pool:?}");
            // A failed node that is still there must not start the backoff again.
            assert!(
                state
                    .backoffs
                    .has_counted_death("a", NOW + std::time::Duration::from_secs(1))
            );
        }
    }

    #[test]
    fn an_offering_that_is_only_probed_is_reported_too() {
        let mut state = troubled();
        state.unavailable.iter_mut().for_each(|it| it.until = NOW);
        state.unavailable.iter_mut().next().unwrap().lifted = true;
        assert_eq!(forget(&mut state, None, None, NOW).offerings.len(), 2);
    }

    #[test]
    fn a_pools_retry_leaves_what_only_other_pools_could_buy() {
        for (capacity, forgotten) in [("spot", 1), ("on-demand", 0)] {
            let only =
                json!([{"key": labels::CAPACITY_TYPE, "operator": "In", "values": [capacity]}]);
            let spec = json!({"template": {"spec": {"requirements": only}}});
            let spec = from_value(windlass_sim::manifests::pool("c", spec)).unwrap();
            let it = forget(&mut troubled(), Some("c"), Some(&spec), NOW);
            assert_eq!(it.offerings.len(), forgotten, "{capacity}");
        }
    }

    #[test]
    fn each_request_is_carried_out_once() {
        let mut retries = BTreeMap::new();
        for (key, request, acts) in [
            ("cluster", "1", true),
            ("cluster", "1", false),
            ("cluster", "2", true),
            ("junk", "3", false),
        ] {
            let mut state = StoredState {
                retries,
                ..troubled()
            };
            take_up(&mut state, &[(key.into(), request.into())].into(), &[], NOW);
            assert_eq!(holds(&state) == [0; 3], acts, "{key} {request}");
            retries = state.retries;
        }
    }
}

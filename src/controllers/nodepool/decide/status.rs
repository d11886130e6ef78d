//! A NodePool's status: its conditions and the resources of its nodes.

use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::replicas::{PoolNode, SCALED_IN, replicas_of, scale_in_wait};
use crate::api::conditions::{
    self, INITIALIZED, LAUNCHED, NODE_CLASS_READY, NODE_REGISTRATION_HEALTHY, OFFERINGS_AVAILABLE,
    PRICES_CURRENT, VALIDATION_SUCCEEDED,
};
use crate::api::labels::is_size_key;
use crate::api::record::Cause;
use crate::api::{AksNodeClass, Condition, NodePool, Quantities, Reason, Resources, resources};
use crate::catalog::Avoidance;
use crate::catalog::offering_labels;
use crate::model::Pause;
use crate::model::requirements::Requirements;
use crate::scheduling::{self, Market, ceilings};

/// Informative: False while something other than a shortage keeps the pool from launching.
const LAUNCHES_POSSIBLE: &str = "LaunchesPossible";
const CLASS_NOT_FOUND: &str = "NodeClassNotFound";

pub struct StatusInputs {
    pub class: Option<Arc<AksNodeClass>>,
    /// What is wrong with the spec, if anything; or why the installed CRD cannot be read to tell.
    pub refusal: Result<Option<String>, String>,
    /// What keeps the provider from launching for any pool.
    pub blockers: Vec<Cause>,
    /// Why this pool's launches are held back after failures.
    pub backoff: Option<Cause>,
    /// The outer `None` is for prices that have not been asked for yet.
    pub prices_unreachable: Option<Option<Cause>>,
    /// Whether the pool's machines join; `None` while too little is known to say.
    pub registration: Option<Result<(), Cause>>,
    pub market: Option<Market>,
    pub members: Vec<PoolNode>,
    pub pause: Option<Pause>,
}

pub struct StatusDecision {
    /// The pool as it should be stored.
    pub pool: NodePool,
    /// Reasons and messages of warning events.
    pub warnings: Vec<(&'static str, String)>,
    /// Every condition that was judged is True.
    pub is_healthy: bool,
}

pub fn status(pool: &NodePool, inputs: &StatusInputs, now: Timestamp) -> StatusDecision {
    let (class, generation) = (inputs.class.as_deref(), pool.metadata.generation);
    let mut found = vec![class_readiness(&pool.class_ref().name, class)];
    found.extend(validation(pool, &inputs.refusal));
    found.extend(launch_conditions(inputs));
    if let Some(market) = &inputs.market {
        found.push(availability(pool, class, market, now));
        found.extend(ceilings::conditions(class, market));
    }

    let mut updated = pool.clone();
    let status = updated.status.get_or_insert_default();
    (status.nodes, status.resources) = usage(&inputs.members);
    let pause = inputs.pause.as_ref();
    match replicas_of(pool).and_then(|count| scale_in_wait(&inputs.members, count, pause, now)) {
        Some(wait) => found.push(wait),
        None => _ = status.conditions.remove(SCALED_IN),
    }
    status.node_class_observed_generation = class.and_then(|class| class.metadata.generation);
    let is_healthy = found.iter().all(Condition::is_true);
    for condition in found {
        status.conditions.set(condition, generation, now);
    }
    status
        .conditions
        .set_ready(&conditions::POOL_READY, generation, now);

    let has_new_reason = |new: &&Condition| {
        pool.conditions()
            .get(&new.type_)
            .is_none_or(|old| old.reason != new.reason)
    };
    let warnings = (updated.conditions().iter().filter(has_new_reason))
        .filter_map(|condition| Some((warning(condition)?, condition.message.clone())))
        .collect();
    StatusDecision {
        pool: updated,
        warnings,
        is_healthy,
    }
}

/// Checks the fields of the spec that windlass knows.
pub fn validate(pool: &NodePool, static_capacity: bool) -> Result<(), String> {
    if pool.is_static() && !static_capacity {
        return Err("spec.replicas is set, but FEATURE_GATES turns StaticCapacity off".into());
    }
    scheduling::validate(pool)
}

/// The `ValidationSucceeded` of a pool that is not valid.
pub fn invalid(why: &str) -> Condition {
    Condition::unmet(VALIDATION_SUCCEEDED, "NodePoolValidationFailed", why)
}

/// The pool's `ValidationSucceeded`. `None` leaves the verdict already reached on this spec, while
/// the installed CRD cannot be read.
fn validation(pool: &NodePool, refusal: &Result<Option<String>, String>) -> Option<Condition> {
    let held = pool.conditions().get(VALIDATION_SUCCEEDED);
    Some(match refusal {
        Ok(None) => Condition::met(VALIDATION_SUCCEEDED),
        Ok(Some(why)) => invalid(why),
        Err(_) if held.is_some_and(|it| it.observed_generation == pool.metadata.generation) => {
            return None;
        }
        Err(error) => Condition::unknown(
            VALIDATION_SUCCEEDED,
            "CRDUnreadable",
            format!("cannot read the installed CRD, for the defaults of unknown fields: {error}"),
        ),
    })
}

/// The pool's `LaunchesPossible`, `PricesCurrent` and `NodeRegistrationHealthy`, as far as known.
fn launch_conditions(inputs: &StatusInputs) -> Vec<Condition> {
    let unless = |kind, cause: Option<&Cause>| match cause {
        Some(cause) => Condition::unmet(kind, cause.reason, &cause.message),
        None => Condition::met(kind),
    };
    let blocker = inputs
        .blockers
        .iter()
        .find(|cause| cause.reason != Reason::AwaitingAzure);
    let mut found = vec![unless(
        LAUNCHES_POSSIBLE,
        blocker.or(inputs.backoff.as_ref()),
    )];
    found.extend(
        inputs
            .prices_unreachable
            .iter()
            .map(|cause| unless(PRICES_CURRENT, cause.as_ref())),
    );
    found.extend(inputs.registration.iter().map(|health| match health {
        Ok(()) => Condition::met(NODE_REGISTRATION_HEALTHY),
        Err(cause) => Condition::unmet(
            NODE_REGISTRATION_HEALTHY,
            "RegistrationFailed",
            &cause.message,
        ),
    }));
    found
}

/// Whether the pool has not been found invalid.
pub fn is_valid(pool: &NodePool) -> bool {
    (pool.conditions().get(VALIDATION_SUCCEEDED)).is_none_or(Condition::is_true)
}

/// The pool's `NodeClassReady`.
pub fn class_readiness(name: &str, class: Option<&AksNodeClass>) -> Condition {
    let say = |what: &str| format!("AKSNodeClass {name} {what}");
    let Some(class) = class else {
        return Condition::unmet(NODE_CLASS_READY, CLASS_NOT_FOUND, say("does not exist"));
    };
    if class.is_deleting() {
        return Condition::unmet(
            NODE_CLASS_READY,
            "NodeClassTerminating",
            say("is being deleted; to keep it, remove its finalizer and apply it again"),
        );
    }
    let ready = class.conditions().get(conditions::READY);
    match ready.filter(|ready| ready.observed_generation == class.metadata.generation) {
        Some(ready) if ready.is_true() => Condition::met(NODE_CLASS_READY),
        Some(ready) => Condition::new(
            NODE_CLASS_READY,
            ready.status,
            &ready.reason,
            say(&format!("is not Ready: {}", ready.message)),
        ),
        None => Condition::unknown(
            NODE_CLASS_READY,
            "NodeClassReadinessUnknown",
            say("has not been checked yet"),
        ),
    }
}

/// The summed capacity of the launched members, with their number as `nodes`.
pub(super) fn usage(members: &[PoolNode]) -> (i64, Quantities) {
    let (mut nodes, mut sum) = (0, Resources::default());
    for member in members
        .iter()
        .filter(|member| member.claim.conditions().is_true(LAUNCHED))
    {
        nodes += 1;
        match member
            .node
            .as_ref()
            .filter(|_| member.claim.conditions().is_true(INITIALIZED))
        {
            Some(node) => sum += &node.capacity.clone().in_cards(member.claim.labels()),
            None => member.claim.status.iter().for_each(|status| {
                sum += &Resources::from_quantities(&status.capacity).in_cards(member.claim.labels())
            }),
        }
    }
    let mut quantities = sum.to_quantities();
    for (name, amount) in [
        (resources::CPU, sum.cpu),
        (resources::MEMORY, sum.memory),
        (resources::NODES, nodes),
    ] {
        quantities.insert(name.into(), resources::quantity_of(name, amount));
    }
    (nodes, quantities)
}

/// The pool's `OfferingsAvailable`: that it allows no offering at all, or which of those that it
/// allows are avoided, why, and until when.
pub(super) fn availability(
    pool: &NodePool,
    class: Option<&AksNodeClass>,
    market: &Market,
    now: Timestamp,
) -> Condition {
    let Some(class) = class.filter(|class| class.is_ready() && !market.catalog.sizes.is_empty())
    else {
        return Condition::met(OFFERINGS_AVAILABLE);
    };
    let wanted = Requirements::from_spec(&pool.spec.template.spec.requirements);
    let sizes = market
        .catalog
        .instance_types(class, &market.facts, &market.learned);
    let user_mode = wanted.allows(crate::api::labels::AKS_MODE, Some("user"));
    let mut allowed = sizes
        .iter()
        .filter(|size| user_mode || size.system_mode)
        .filter(|size| {
            wanted
                .iter()
                .all(|r| !is_size_key(&r.key) || r.matches(&size.labels))
        })
        .flat_map(|size| size.offerings.iter().map(move |offering| (size, offering)))
        .filter(|(_, offering)| {
            let labels = offering_labels(
                offering.zone,
                offering.capacity_type,
                &market.catalog.region,
            );
            labels
                .iter()
                .all(|(key, value)| wanted.allows(key, Some(value)))
        })
        .peekable();
    if allowed.peek().is_none() {
        let message = format!(
            "no size that its class can use here meets its requirements ({})",
            wanted.iter().join(", ")
        );
        return Condition::unmet(
            OFFERINGS_AVAILABLE,
            Reason::NoCompatibleInstanceTypes,
            message,
        );
    }
    let mut avoided: Vec<&Avoidance> = Vec::new();
    if market.unavailable.active(now).next().is_some() {
        for (size, offering) in allowed {
            let avoidance = market
                .unavailable
                .blocks_in(&pool.name_any(), size, offering, now);
            avoided.extend(avoidance.filter(|avoidance| !avoided.contains(avoidance)));
        }
    }
    avoided.sort_by_key(|avoidance| std::cmp::Reverse(avoidance.until));
    match avoided.first() {
        None => Condition::met(OFFERINGS_AVAILABLE),
        Some(longest) => Condition::unmet(
            OFFERINGS_AVAILABLE,
            longest.reason,
            avoided.iter().take(10).join("; "),
        ),
    }
}

/// The warning event, under Karpenter's name, that a pool's condition calls for.
pub(super) fn warning(condition: &Condition) -> Option<&'static str> {
    [
        (CLASS_NOT_FOUND, "NodeClassResolutionError"),
        (
            Reason::NoCompatibleInstanceTypes.as_str(),
            "NoCompatibleInstanceTypes",
        ),
    ]
    .into_iter()
    .find(|(reason, _)| {
        condition.reason == *reason
            && [NODE_CLASS_READY, OFFERINGS_AVAILABLE].contains(&&*condition.type_)
    })
    .map(|(_, event)| event)
}

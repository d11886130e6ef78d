//! What an edit does that shows in no node today, and what a forecast cannot know.

use itertools::Itertools;
use kube::ResourceExt;

use super::forecast::{Forecast, Start};
use crate::api::annotations::IMAGE_VERSION;
use crate::api::{MoveReason, NodePool, Resources};
use crate::cli::plan::edit::{Action, Edit};
use crate::cli::plan::notes::{doubtful_prices, ignored, injected};
use crate::controllers::disruption::decide::budget;
use crate::controllers::nodepool::decide::validate;
use crate::model::join::pods_by_node;

pub fn on_edits(edits: &[Edit], before: &Start, after: &Start) -> Vec<String> {
    let known = ignored(&before.snapshot, &before.market);
    let mut notes = ignored(&after.snapshot, &after.market);
    let is_edited = |note: &str| {
        (edits.iter()).any(|it| note.starts_with(&format!("{} {} ", it.kind, it.name)))
    };
    notes.retain(|note| !known.contains(note) || is_edited(note));
    notes.extend(injected(&after.releases));
    for edit in edits.iter().filter(|it| it.action != Action::Unchanged) {
        let has = |path: &str| edit.fields.iter().any(|it| it.path.starts_with(path));
        let own = match &*edit.kind {
            "NodePool" => on_pool(&edit.name, &has, after),
            "AKSNodeClass" => on_class(edit, &has),
            "DaemonSet" => on_daemon_set(&edit.name, after),
            "Job" => vec!["its pods are taken to run for ever".to_owned()],
            "HorizontalPodAutoscaler" => {
                vec![
                    "only its minReplicas counts, and only for a workload among the files"
                        .to_owned(),
                ]
            }
            "NodeOverlay" if !after.gates.node_overlay => vec![gate_is_off("NodeOverlay")],
            "CapacityBuffer" if !after.gates.capacity_buffer => vec![gate_is_off("CapacityBuffer")],
            _ => Vec::new(),
        };
        notes.extend(
            own.iter()
                .map(|it| format!("{} {}: {it}", edit.kind, edit.name)),
        );
    }
    notes
}

fn gate_is_off(gate: &str) -> String {
    format!("it has no effect, since FEATURE_GATES turns {gate} off")
}

fn on_pool(name: &str, has: &dyn Fn(&str) -> bool, after: &Start) -> Vec<String> {
    let snapshot = &after.snapshot;
    let Some(pool) = snapshot.pools.iter().find(|it| it.name_any() == name) else {
        return Vec::new();
    };
    if !pool.class_ref().is_ours() {
        return vec!["windlass ignores it, since its class is no AKSNodeClass".to_owned()];
    }
    let size = (snapshot.claims.iter())
        .filter(|it| it.pool() == Some(name))
        .count();
    let mut notes = Vec::from_iter(validate(pool, after.gates.static_capacity).err());
    let class = &pool.class_ref().name;
    if !snapshot.classes.iter().any(|it| it.name_any() == *class) {
        notes.push(format!(
            "it can buy nothing, since there is no AKSNodeClass {class}"
        ));
    }
    if has("spec.limits") {
        notes.extend(over_limits(pool, after));
    }
    if has("spec.weight") {
        notes.push("a weight orders pools for new nodes, and by itself moves none".to_owned());
    }
    if has("spec.disruption.budgets") && size > 0 {
        let nodes = budget::limit(pool, MoveReason::Drifted, size, after.now).nodes;
        notes.push(format!(
            "its budgets now let {nodes} of its {size} nodes be replaced at a time"
        ));
        notes.extend(budget::warnings(pool, after.now));
    }
    let life = &pool.spec.template.spec.expire_after;
    if let Some(span) = life
        .duration()
        .filter(|_| has("spec.template.spec.expireAfter") && size > 0)
    {
        let daily = size as f64 * 86_400.0 / span.as_secs_f64().max(1.0);
        notes.push(format!(
            "from then on each node is replaced at {life}, which is about {daily:.1} nodes a day"
        ));
    }
    notes
}

/// The limits that the pool's nodes already reach.
fn over_limits(pool: &NodePool, after: &Start) -> Vec<String> {
    let own =
        (after.snapshot.claims.iter()).filter(|it| it.pool() == pool.metadata.name.as_deref());
    let mut used = Resources::default();
    for claim in own.clone() {
        let capacity = claim
            .status
            .iter()
            .map(|it| Resources::from_quantities(&it.capacity));
        capacity.for_each(|it| used += &it.in_cards(claim.labels()));
    }
    used.set(crate::api::resources::NODES, own.count() as i64);
    let limits = pool.limits().unwrap_or_default().into_iter();
    let reached = limits.filter(|(name, limit)| used.get(name) >= *limit);
    let note = |(name, _)| {
        let has = crate::api::resources::quantity_of(name, used.get(name)).0;
        format!(
            "it has {name} {has}, which leaves nothing of its limit. A limit removes no node, but stops purchases"
        )
    };
    reached.map(note).collect()
}

fn on_class(edit: &Edit, has: &dyn Fn(&str) -> bool) -> Vec<String> {
    let is_unpinned = (edit.fields.iter()).any(|it| it.path == IMAGE_VERSION && it.to.is_null());
    let notes = [
        (
            has("spec.tags"),
            "tags are changed in place, and replace no node",
        ),
        (
            has("spec.vnetSubnetID"),
            "the subnet is taken to exist, and to have room",
        ),
        (
            is_unpinned,
            "without its pin, every node is replaced if Azure has a newer image. That is not counted",
        ),
    ];
    let notes = notes.into_iter().filter(|(applies, _)| *applies);
    notes.map(|(_, note)| note.to_owned()).collect()
}

fn on_daemon_set(key: &str, after: &Start) -> Vec<String> {
    let snapshot = &after.snapshot;
    let mut sets = snapshot.daemon_sets.iter();
    let Some(set) = sets.find(|it| format!("{}/{}", it.shape.namespace, it.name) == key) else {
        return Vec::new();
    };
    let pods = pods_by_node(&snapshot.pods);
    let full = snapshot.nodes.iter().filter(|node| {
        let others = pods.get(&*node.name).into_iter().flatten();
        let others = others.filter(|pod| pod.is_active() && !set.owns(pod));
        let used: Resources = others.map(|pod| &pod.shape.requests).sum();
        set.runs_on(&node.labels, &node.scheduling_taints().collect_vec())
            && !set.shape.requests.fits(&(&node.allocatable - &used))
    });
    let full = full.count();
    Vec::from_iter((full > 0).then(|| {
        format!("its pod does not fit on {full} of today's nodes. There it stays Pending, or preempts pods if its priority is higher; neither is counted")
    }))
}

pub fn on_forecasts(without: &Forecast, with: &Forecast) -> Vec<String> {
    let mut notes = doubtful_prices(&with.launches);
    if !(with.is_complete && without.is_complete) {
        notes.push("the forecast stopped before the cluster came to rest, so more will happen than it shows".to_owned());
    } else if with.is_hurried || without.is_hurried {
        notes.push("the forecast took its last steps all at once, so the time is extrapolated and the new nodes are approximate".to_owned());
    }
    notes
}

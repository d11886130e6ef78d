//! The snapshot as disruption reads it: each initialized claim with its Node, pool and pods.

use std::cell::OnceCell;
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;

use super::expiry;
use super::pdbs::PdbIndex;
use crate::api::conditions::{DISRUPTION_REASON, DRIFTED, INITIALIZED};
use crate::api::period::after;
use crate::api::{AksNodeClass, Condition, MoveReason, NodeClaim, NodePool, Resources, taints};
use crate::model::join::{NodeIndex, pods_by_node};
use crate::model::{DoNotDisrupt, Node, Pause, Pod, PodPhase, Snapshot};

/// When a pod last came or went on each Node, as far as this process has seen.
pub type PodEvents = HashMap<String, Timestamp>;

/// An initialized node of one of our pools.
pub struct ManagedNode<'a> {
    /// The claim's name.
    pub name: &'a str,
    pub claim: &'a NodeClaim,
    pub node: &'a Node,
    pub pool: &'a NodePool,
    pub pool_name: &'a str,
    pub pods: Vec<&'a Arc<Pod>>,
    pub last_activity: Timestamp,
    /// Whether a buffer has room on it.
    pub has_buffer: bool,
    pub pause: Option<&'a Pause>,
}

pub struct ManagedNodes<'a> {
    pub snapshot: &'a Snapshot,
    /// All claims for an AKSNodeClass, initialized or not, by name.
    pub claims: HashMap<&'a str, &'a NodeClaim>,
    /// By the claim's name.
    pub nodes: BTreeMap<&'a str, ManagedNode<'a>>,
    pub now: Timestamp,
    node_index: NodeIndex<'a>,
    pub pdbs: PdbIndex<'a>,
    demand: OnceCell<Resources>,
    utilization: OnceCell<HashMap<String, f64>>,
    unready: OnceCell<HashMap<String, String>>,
}

pub(super) fn name_of(meta: &kube::api::ObjectMeta) -> &str {
    meta.name.as_deref().unwrap_or_default()
}

pub(super) fn pool_named<'a>(snapshot: &'a Snapshot, name: &str) -> Option<&'a NodePool> {
    let mut pools = snapshot.pools.iter().map(Arc::as_ref);
    pools.find(|pool| name_of(&pool.metadata) == name)
}

pub(super) fn class_named<'a>(snapshot: &'a Snapshot, name: &str) -> Option<&'a AksNodeClass> {
    let mut classes = snapshot.classes.iter().map(Arc::as_ref);
    classes.find(|class| name_of(&class.metadata) == name)
}

/// The later of a claim's initialization and its last pod event; `None` before it is initialized.
pub fn last_activity(claim: &NodeClaim, seen: Option<Timestamp>) -> Option<Timestamp> {
    let initialized = claim.conditions().true_since(INITIALIZED)?;
    let stored = claim
        .status
        .as_ref()
        .and_then(|status| status.last_pod_event_time);
    [Some(initialized), stored, seen]
        .into_iter()
        .flatten()
        .max()
}

/// When `consolidateAfter` will have passed; `None` if the pool is never consolidated.
pub fn quiet_from(pool: &NodePool, last_activity: Timestamp) -> Option<Timestamp> {
    let wait = pool
        .spec
        .disruption
        .consolidate_after
        .duration()
        .filter(|_| !pool.is_static())?;
    // A wait of zero has always passed, even if the API server's clock is ahead of ours.
    Some(if wait.is_zero() {
        Timestamp::MIN
    } else {
        after(last_activity, wait)
    })
}

/// Whether a change to a pod restarts its node's `consolidateAfter`: the pod was bound, finished,
/// or began to terminate.
pub fn is_pod_event(old: Option<&Pod>, new: Option<&Pod>) -> bool {
    let occupies = |pod: Option<&Pod>| {
        pod.is_some_and(|pod| pod.node_name.is_some() && pod.is_active() && !pod.belongs_to_node())
    };
    occupies(old) != occupies(new)
        || (occupies(old) && old.map(|pod| &pod.uid) != new.map(|pod| &pod.uid))
}

impl<'a> ManagedNodes<'a> {
    pub fn new(snapshot: &'a Snapshot, pod_events: &PodEvents, now: Timestamp) -> Self {
        let ours = snapshot
            .claims
            .iter()
            .filter(|claim| claim.spec.node_class_ref.is_ours());
        let mut view = Self {
            snapshot,
            claims: ours
                .map(|claim| (name_of(&claim.metadata), &**claim))
                .collect(),
            nodes: BTreeMap::new(),
            now,
            node_index: NodeIndex::new(&snapshot.nodes),
            pdbs: PdbIndex::new(&snapshot.pdbs),
            demand: OnceCell::new(),
            utilization: OnceCell::new(),
            unready: OnceCell::new(),
        };
        let pools: HashMap<_, _> = snapshot
            .pools
            .iter()
            .map(|pool| (name_of(&pool.metadata), &**pool))
            .collect();
        let mut pods = pods_by_node(&snapshot.pods);
        let nodes = view.claims.iter().filter_map(|(&name, &claim)| {
            let (node, pool_name) = (view.node_of(claim)?, claim.pool()?);
            let managed = ManagedNode {
                last_activity: last_activity(claim, pod_events.get(&node.name).copied())?,
                pool: pools.get(pool_name)?,
                pods: pods.remove(node.name.as_str()).unwrap_or_default(),
                name,
                claim,
                node,
                pool_name,
                has_buffer: false,
                pause: snapshot.pauses.of_claim(claim, now),
            };
            Some((name, managed))
        });
        view.nodes = nodes.collect();
        view
    }

    /// The claim's Node, once both have a provider ID. The controller needs that ID to write to it.
    pub fn node_of(&self, claim: &NodeClaim) -> Option<&'a Node> {
        let node = self.node_index.of_claim(claim)?;
        (claim.provider_id().is_some() && node.provider_id.is_some()).then_some(node)
    }

    /// The total requests of all movable pods, running or pending, and of buffers.
    pub fn demand(&self) -> &Resources {
        self.demand.get_or_init(|| {
            let movable = self.snapshot.pods.iter().filter(|pod| pod.is_movable());
            let all = movable.chain(&self.snapshot.buffer_pods);
            all.map(|pod| &pod.shape.requests).sum()
        })
    }

    /// The workloads that have pods on nodes that have not drifted, none of them Ready. Each comes
    /// with the name of one such pod.
    pub fn unready_on_current_nodes(&self) -> &HashMap<String, String> {
        self.unready.get_or_init(|| {
            let current = self.nodes.values().filter(|it| it.drift().is_none());
            let pods = current.flat_map(ManagedNode::movable);
            let (ready, unready): (Vec<_>, Vec<_>) = pods.partition(|pod| pod.ready);
            let unready = unready.iter().map(|pod| (pod.workload(), pod.key()));
            let mut workloads = unready.into_grouping_map().min();
            if !workloads.is_empty() {
                for pod in ready {
                    workloads.remove(&pod.workload());
                }
            }
            workloads
        })
    }

    /// As [`ManagedNode::utilization`], over a pool's nodes that have pods and are not being
    /// deleted.
    pub fn utilization(&self, pool: &str) -> Option<f64> {
        let all = self.utilization.get_or_init(|| {
            let mut sums = HashMap::<_, (Resources, Resources)>::new();
            let working = self
                .nodes
                .values()
                .filter(|it| !it.is_leaving() && !it.is_empty());
            for managed in working {
                let (requested, allocatable) = sums.entry(managed.pool_name).or_default();
                *requested += &managed.requested();
                *allocatable += &managed.node.allocatable;
            }
            let shares = sums.into_iter().map(|(pool, (requested, allocatable))| {
                (pool.to_owned(), requested.share_of(&allocatable))
            });
            shares.collect()
        });
        all.get(pool).copied()
    }
}

impl<'a> ManagedNode<'a> {
    pub fn is_deleting(&self) -> bool {
        self.claim.is_deleting() || self.node.deleted.is_some() || self.pool.is_deleting()
    }

    /// Whether it is being deleted, or will be as soon as its claim's deletion goes through.
    pub fn is_leaving(&self) -> bool {
        self.is_deleting() || !self.claim.is_staying()
    }

    /// Whether it has both the taint and the condition that a move puts on its nodes.
    pub fn is_marked(&self) -> bool {
        self.node.has_taint(taints::DISRUPTED) && self.claim.conditions().is_true(DISRUPTION_REASON)
    }

    /// The pods that would need another node.
    pub fn movable(&self) -> impl Iterator<Item = &'a Pod> {
        let pods = self.pods.iter().copied().map(Arc::as_ref);
        pods.filter(|pod| pod.is_movable())
    }

    pub fn drift(&self) -> Option<&'a Condition> {
        self.claim
            .conditions()
            .get(DRIFTED)
            .filter(|condition| condition.is_true())
    }

    pub fn is_empty(&self) -> bool {
        !self.has_buffer && self.movable().next().is_none()
    }

    /// The reason that consolidation would give for removing it.
    pub fn consolidation_reason(&self) -> MoveReason {
        if self.is_empty() {
            MoveReason::Empty
        } else {
            MoveReason::Underutilized
        }
    }

    /// The UID and protection of each of its pods, for the controller to check against the API server.
    pub fn judged_pods(&self) -> Vec<(String, DoNotDisrupt)> {
        let pods = self.pods.iter();
        pods.map(|pod| (pod.uid.clone(), pod.do_not_disrupt))
            .collect()
    }

    /// The cost of disrupting it: 1 for the node, and about 1 for each pod that must move, adjusted
    /// by the pod's deletion cost and priority.
    pub fn disruption_cost(&self) -> f64 {
        let of = |pod: &Pod| {
            1.0 + f64::from(pod.deletion_cost) / 2_f64.powi(27)
                + f64::from(pod.shape.priority) / 2_f64.powi(25)
        };
        1.0 + self
            .movable()
            .map(|pod| of(pod).clamp(0.0, 10.0))
            .sum::<f64>()
    }

    /// The share of its CPU or of its memory that pods ask for, whichever is larger.
    pub fn utilization(&self) -> f64 {
        self.requested().share_of(&self.node.allocatable)
    }

    fn requested(&self) -> Resources {
        let active = self.pods.iter().filter(|pod| pod.is_active());
        active.map(|pod| &pod.shape.requests).sum()
    }

    /// The allocatable resources that its pods do not request.
    pub fn free(&self) -> Resources {
        let running = self
            .pods
            .iter()
            .filter(|pod| pod.phase != PodPhase::Finished);
        let requested: Resources = running.map(|pod| &pod.shape.requests).sum();
        &self.node.allocatable - &requested
    }

    /// The times at which one of its holds may end without any change to the cluster.
    pub fn timers(&self) -> impl Iterator<Item = Timestamp> {
        let protections = self.pods.iter().filter_map(|pod| match pod.do_not_disrupt {
            DoNotDisrupt::For(span) => Some(after(pod.started?, span)),
            _ => None,
        });
        let shutdowns = self.pods.iter().filter_map(|pod| pod.deleted);
        (protections.chain(shutdowns))
            .chain(quiet_from(self.pool, self.last_activity))
            .chain(expiry::expires_at(self.claim))
            .chain(self.pause.and_then(|pause| pause.until))
    }

    /// Whether `consolidateAfter` has yet to pass. Until then consolidation neither removes the
    /// node nor sends pods to it.
    pub fn has_recent_activity(&self, now: Timestamp) -> bool {
        quiet_from(self.pool, self.last_activity).is_some_and(|quiet| now < quiet)
    }
}

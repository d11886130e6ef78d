//! The state of a forecast.

use std::cell::Cell;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use crate::api::conditions::INITIALIZED;
use crate::api::period::after;
use crate::api::record::Cause;
use crate::api::{NodeClaim, Period};
use crate::cli::diff::changes::NodeChange;
use crate::cli::plan::manifests::{Pace, Release};
use crate::controllers::FeatureGates;
use crate::controllers::disruption::decide::hold::Hold;
use crate::controllers::disruption::decide::{
    Disruptor, MoveHistory, PodEvents, Settings, Switches, expiry,
};
use crate::model::{Pod, PodPhase, Snapshot};
use crate::scheduling::{Launch, Market, Options, Unschedulable};

/// For a cluster with no node to go by.
const USUAL_BOOT: Duration = Duration::from_secs(120);
/// Within `REPLACEMENT_TIMEOUT`, which would otherwise undo every move.
const LONGEST_BOOT: Duration = Duration::from_secs(540);
/// Nodes expire for ever, so a forecast follows only those that are due within this time.
const EXPIRY_HORIZON: Duration = Duration::from_secs(900);

/// What a forecast starts from.
#[derive(Clone)]
pub struct Start {
    pub snapshot: Snapshot,
    pub releases: Vec<Release>,
    pub market: Market,
    pub options: Options,
    pub history: MoveHistory,
    pub gates: FeatureGates,
    pub now: Timestamp,
}

impl Start {
    /// Makes the snapshot and the market what the daemon would plan from.
    pub fn prepare(&mut self) {
        let (snapshot, gates) = (&mut self.snapshot, self.gates);
        snapshot.buffers.retain(|_| gates.capacity_buffer);
        snapshot.overlays.retain(|_| gates.node_overlay);
        (snapshot.claims).retain(|it| it.spec.node_class_ref.is_ours());
        snapshot.prepare(&self.options.settings.scheduler_config);
        self.market.set_prices(snapshot, self.now);
    }

    /// The median time that the cluster's nodes took from their claim until they were usable.
    pub fn boot(&self) -> Duration {
        let boots = self.snapshot.claims.iter().filter_map(|claim| {
            let ready = claim.conditions().true_since(INITIALIZED)?;
            Duration::try_from(ready.duration_since(claim.creation_timestamp()?.0)).ok()
        });
        let boots = boots.sorted().collect_vec();
        let median = boots.get(boots.len() / 2).copied().unwrap_or(USUAL_BOOT);
        median.clamp(Duration::from_secs(1), LONGEST_BOOT)
    }
}

/// A workload whose pods are being replaced.
pub struct Rollout {
    pub workload: String,
    /// Each old pod with its successor.
    pub pods: Vec<(Arc<Pod>, Arc<Pod>)>,
    pub pace: Pace,
    /// How many of the old pods have been deleted, and how many of the new ones made.
    pub deleted: usize,
    pub made: usize,
}

/// Maps are by the claim's name, unless they say otherwise.
pub struct World {
    pub snapshot: Snapshot,
    pub market: Market,
    pub options: Options,
    pub gates: FeatureGates,
    pub settings: Settings,
    /// How long the daemon takes from finding a consolidation to beginning it.
    pub validation_wait: Duration,
    pub now: Timestamp,
    /// How long a node takes to come. As in the daemon's schedule for expiry, it takes as long to go.
    pub boot: Duration,
    pub rollouts: Vec<Rollout>,

    pub disruptor: Disruptor,
    pub pod_events: PodEvents,
    pub holds: BTreeMap<String, Hold>,
    pub recheck_at: Option<Timestamp>,
    /// When drains are forced, repairs are due and pauses end.
    pub deadlines: BTreeSet<Timestamp>,
    pub claims_made: Cell<usize>,
    /// When each machine will be Ready.
    pub booting: BTreeMap<String, Timestamp>,
    /// When each drained machine will be gone.
    pub deleting: BTreeMap<String, Timestamp>,
    /// Where the latest moves planned each pod to go, by its `namespace/name`. Under a Node's name,
    /// the replacement for all its other pods.
    pub destinations: HashMap<String, String>,

    /// Every node that has been chosen to go, and every one that has been bought.
    pub going: BTreeMap<String, NodeChange>,
    pub bought: BTreeMap<String, NodeChange>,
    pub launches: Vec<Launch>,
    /// The first hold that each node has had to wait out, and its end.
    pub waits: BTreeMap<String, (Hold, Timestamp)>,
    /// By static pool: why it lacks nodes.
    pub shortfalls: BTreeMap<String, Cause>,
    pub unschedulable: Vec<Unschedulable>,
    pub moved: BTreeSet<String>,
    pub lost: BTreeSet<String>,
    pub forced: BTreeSet<String>,
    pub most_nodes: usize,
    /// How many claims have been made or deleted.
    pub events: usize,
    pub work: usize,
    /// When budgets were lifted.
    pub hurried: Option<Timestamp>,
}

impl World {
    pub fn new(start: &Start) -> Result<Self> {
        let (mut snapshot, now, boot) = (start.snapshot.clone(), start.now, start.boot());
        let horizon = after(now, EXPIRY_HORIZON);
        for claim in &mut snapshot.claims {
            if !expiry::is_expired(claim, horizon) {
                Arc::make_mut(claim).spec.expire_after = Period::never();
            }
        }
        snapshot
            .pods
            .retain(|pod| pod.is_active() || pod.is_movable());
        for pod in snapshot.pods.iter_mut().filter(|pod| !pod.is_active()) {
            unbind(Arc::make_mut(pod), now);
        }
        let booting = (snapshot.claims.iter())
            .filter(|it| it.is_staying() && !it.conditions().is_true(INITIALIZED))
            .map(|it| {
                let created = it.creation_timestamp().map_or(now, |at| at.0);
                (it.name_any(), after(created, boot).max(now))
            });
        let surplus = start.releases.iter().flat_map(|it| &it.surplus);
        let rollouts = start.releases.iter().map(|it| Rollout {
            workload: it.workload.clone(),
            pods: it.replaced.clone(),
            pace: it.pace,
            deleted: 0,
            made: 0,
        });
        let defaults: Settings = crate::arm::from_flags(&[])?;
        Ok(Self {
            validation_wait: defaults.consolidation_validation_wait,
            booting: booting.collect(),
            most_nodes: snapshot.claims.len(),
            snapshot,
            market: start.market.clone(),
            options: start.options.clone(),
            gates: start.gates,
            // Nothing changes behind a forecast's back, so there is nothing to wait and check for.
            settings: Settings {
                removal_validation_wait: Duration::ZERO,
                consolidation_validation_wait: Duration::ZERO,
                consolidation_interval: Duration::ZERO,
                ..defaults
            },
            now,
            boot,
            rollouts: rollouts.filter(|it| !it.pods.is_empty()).collect(),
            disruptor: Disruptor::new(start.history.clone()),
            pod_events: (surplus.filter_map(|pod| Some((pod.node_name.clone()?, now)))).collect(),
            holds: BTreeMap::new(),
            recheck_at: None,
            deadlines: BTreeSet::new(),
            claims_made: Cell::new(0),
            deleting: BTreeMap::new(),
            destinations: HashMap::new(),
            going: BTreeMap::new(),
            bought: BTreeMap::new(),
            launches: Vec::new(),
            waits: BTreeMap::new(),
            shortfalls: BTreeMap::new(),
            unschedulable: Vec::new(),
            moved: BTreeSet::new(),
            lost: BTreeSet::new(),
            forced: BTreeSet::new(),
            events: 0,
            work: 0,
            hurried: None,
        })
    }

    pub fn switches(&self) -> Switches {
        Switches {
            spot_to_spot: self.gates.spot_to_spot_consolidation,
            repair: self.gates.node_repair,
            ..Switches::default()
        }
    }

    pub fn new_name(&self, pool: &str) -> String {
        let number = self.claims_made.replace(self.claims_made.get() + 1);
        format!("{pool}-new-{number:05}")
    }

    /// Counts work that reads the whole cluster `times` over.
    pub fn count_work(&mut self, times: usize) {
        self.work += times * (500 + self.snapshot.pods.len() + 10 * self.snapshot.nodes.len());
    }
}

/// The name by which people know the claim's node.
pub fn node_name(claim: &NodeClaim) -> String {
    claim
        .node_name()
        .map_or_else(|| claim.name_any(), Into::into)
}

/// Makes a pod the pending one that replaces it.
pub fn unbind(pod: &mut Pod, now: Timestamp) {
    (pod.node_name, pod.deleted, pod.unschedulable_since) = (None, None, Some(now));
    (pod.phase, pod.ready) = (PodPhase::Pending, false);
}

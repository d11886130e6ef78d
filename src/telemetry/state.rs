//! Gauges that describe the cluster, replaced as a whole from a summary.

use itertools::Itertools;
use jiff::Timestamp;
use strum::{EnumIter, IntoEnumIterator, IntoStaticStr};

use super::metric::{self, Gauge, Label, POOL, metrics};
use super::process;
use super::process::DataSource;
use crate::api::Reason;

const OPERATION: Label = Label::of::<WaitingOperation>("operation");
const REASON: Label = Label::known_later("reason", "As in the object's condition and event");
const CAPACITY_TYPE: Label = Label::known_later("capacity_type", "`on-demand` or `spot`");
const QUOTA: Label = Label::known_later("quota", "Azure's name for it, such as `cores`");
const COMMITMENT: Label = Label::known_later("commitment", "A Commitment's name");
const UNIT: Label = Label::known_later("unit", "`vcpus`, or `dollars` an hour");
const BUFFER: Label = Label::known_later("buffer", "A CapacityBuffer, as `namespace/name`");
const CEILING: Label = Label::known_later("ceiling", "`pod_range`, `subnet` or `tier`");
const CEILING_NAME: Label = Label::known_later("name", "The range, the subnet's name or the tier");

metrics! {
    "The cluster";
    /// Claims, by how far they have come.
    CLAIMS: Gauge = "windlass_nodeclaims" [POOL, Label::of::<ClaimPhase>("phase")].leader_only();
    /// Nodes that a pool should have: its replicas if static, else its claims that are not going.
    DESIRED: Gauge = "windlass_pool_desired_nodes" [POOL].leader_only();
    /// 1 if the pool and its class are Ready, so that it can launch nodes.
    READY: Gauge = "windlass_pool_ready" [POOL].leader_only();
    /// What a pool's machines add to the bill each hour, in US dollars: VMs and managed OS disks, less what
    /// commitments have paid for.
    COST: Gauge = "windlass_pool_hourly_cost_dollars" [POOL, CAPACITY_TYPE].leader_only();
    /// The parts of that cost, which is `vm` plus `disk` less `prepaid`.
    COST_PARTS: Gauge = "windlass_pool_hourly_cost_parts_dollars" [POOL, Label::of::<CostPart>("part")].leader_only();
    /// What a commitment in force pays for.
    COMMITTED: Gauge = "windlass_commitment_amount" [COMMITMENT, UNIT].leader_only().absent_until_known();
    /// How much of a commitment's amount the machines use.
    COMMITMENT_USED: Gauge = "windlass_commitment_used" [COMMITMENT, UNIT].leader_only().absent_until_known();
    /// The pods that a buffer should have room for.
    BUFFER_PODS: Gauge = "windlass_buffer_desired_pods" [BUFFER].leader_only().absent_until_known();
    /// The pods that a buffer has room for on Ready nodes.
    BUFFER_READY: Gauge = "windlass_buffer_ready_pods" [BUFFER].leader_only().absent_until_known();
    /// What a buffer's room costs an hour, in US dollars. It is part of the pools' cost.
    BUFFER_COST: Gauge = "windlass_buffer_hourly_cost_dollars" [BUFFER].leader_only().absent_until_known();
    /// Unfinished operations, by what they wait for. `schedule` counts pods for which no node can
    /// be launched; the others count claims.
    PENDING: Gauge = "windlass_pending_operations" [OPERATION, REASON].leader_only();
    /// When the oldest unfinished operation began; 0 if there is none.
    OLDEST: Gauge = "windlass_oldest_pending_timestamp_seconds" [OPERATION, REASON].leader_only();
    /// When Azure accepted the oldest of a pool's machines that are not usable nodes yet, by what they
    /// wait for; 0 if there is none.
    OLDEST_BOOT: Gauge = "windlass_oldest_boot_timestamp_seconds" [POOL, REASON].leader_only();
    /// 1 while a pool is paused after failed launches or nodes, or launches one machine at a time.
    BACKING_OFF: Gauge = "windlass_pool_backing_off" [POOL, REASON].leader_only();
    /// Entries in the list of offerings that are being avoided.
    UNAVAILABLE: Gauge = "windlass_unavailable_offerings" [REASON].leader_only();
    /// When an avoided offering will be tried again.
    UNAVAILABLE_UNTIL: Gauge = "windlass_offering_unavailable_until_timestamp_seconds" [
        Label::known_later("size", "A VM size or family, or `*` for all"),
        Label::known_later("zone", "A zone, or `*` for all"),
        CAPACITY_TYPE,
        REASON,
    ].leader_only();
    /// The limit of each vCPU quota that is in use.
    QUOTA_LIMIT: Gauge = "windlass_quota_limit_cores" [QUOTA].leader_only();
    /// What is left of a vCPU quota, with launches in flight deducted.
    QUOTA_HEADROOM: Gauge = "windlass_quota_headroom_cores" [QUOTA].leader_only();
    /// The nodes that each of the cluster's ceilings allows. A subnet's are those of the class that
    /// takes most addresses.
    CEILING_LIMIT: Gauge = "windlass_ceiling_limit_nodes" [CEILING, CEILING_NAME].leader_only();
    /// How many more nodes fit under a ceiling, with every pool's nodes and launches in flight deducted.
    CEILING_HEADROOM: Gauge = "windlass_ceiling_headroom_nodes" [CEILING, CEILING_NAME].leader_only();
    /// Machines of ours that no claim owns.
    ORPHANS: Gauge = "windlass_orphaned_machines" [].leader_only();
    /// 1 while orphans are left alone because too many appeared at once.
    ORPHANS_HALTED: Gauge = "windlass_orphan_collection_halted" [].leader_only();
    /// Registered Nodes that have lost their claims.
    UNCLAIMED: Gauge = "windlass_unclaimed_nodes" [].leader_only();
    /// How many of the NodeClaim, NodePool and AKSNodeClass CRDs are missing or being deleted.
    CRDS_GONE: Gauge = "windlass_missing_crds" [].leader_only();
}

#[derive(Clone, Debug, Default)]
pub struct ClusterState {
    pub pools: Vec<PoolState>,
    /// One for each claim.
    pub claims: Vec<ClaimGauge>,
    /// One for each claim that is launching or being removed, and each pod for which nothing can be
    /// launched.
    pub waits: Vec<Wait>,
    /// For each machine that is not a usable node yet: its pool and what it waits for, and when Azure
    /// accepted it.
    pub boots: Vec<((String, Reason), Timestamp)>,
    pub unavailable: Vec<UnavailableOffering>,
    /// The pools that are backing off, each with the reason.
    pub backing_off: Vec<(String, Reason)>,
    pub quota: Vec<QuotaUse>,
    pub ceilings: Vec<CeilingUse>,
    pub commitments: Vec<CommitmentUse>,
    pub buffers: Vec<BufferUse>,
    pub orphans: usize,
    pub orphan_collection_halted: bool,
    pub unclaimed_nodes: usize,
    pub missing_crds: usize,
    /// A watch is failing, so all of this may be out of date.
    pub stale: bool,
}

#[derive(Clone, Debug)]
pub struct PoolState {
    pub name: String,
    pub ready: bool,
    /// Set for a static pool.
    pub replicas: Option<u64>,
}

#[derive(Clone, Debug)]
pub struct ClaimGauge {
    /// Empty for a claim that belongs to no pool.
    pub pool: String,
    pub phase: ClaimPhase,
    pub spot: bool,
    /// Dollars an hour; 0 if unknown.
    pub price: f64,
    /// In the order of [`CostPart`].
    pub parts: [f64; 3],
}

#[derive(Clone, Copy, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
enum CostPart {
    Vm,
    Disk,
    Prepaid,
}

#[derive(Clone, Debug)]
pub struct CommitmentUse {
    pub name: String,
    pub unit: &'static str,
    pub amount: f64,
    pub used: f64,
}

#[derive(Clone, Debug)]
pub struct BufferUse {
    pub name: String,
    pub pods: usize,
    pub ready: usize,
    /// Dollars an hour.
    pub price: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ClaimPhase {
    /// Azure has not yet taken the create.
    Launching,
    Registering,
    Initializing,
    Ready,
    Draining,
    /// Drained; the machine is being deleted.
    Deleting,
}

#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub operation: WaitingOperation,
    pub reason: Reason,
    /// When the pod was found unschedulable, the node was asked for, or the deletion began.
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, EnumIter, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum WaitingOperation {
    Schedule,
    Provision,
    Delete,
}

/// `None` stands for every size, zone or capacity type.
#[derive(Clone, Debug)]
pub struct UnavailableOffering {
    pub size: Option<String>,
    pub zone: Option<String>,
    pub capacity_type: Option<String>,
    pub reason: Reason,
    pub until: Timestamp,
}

#[derive(Clone, Debug)]
pub struct QuotaUse {
    pub name: String,
    pub used: u64,
    pub limit: u64,
}

/// The use of one of the cluster's ceilings, in nodes.
#[derive(Clone, Debug)]
pub struct CeilingUse {
    pub ceiling: &'static str,
    pub name: String,
    pub limit: i64,
    pub left: i64,
}

/// Replaces the cluster's gauges. Only the leader exports them, but a follower that calls this
/// too has its pools' counters at zero before it takes over.
pub fn publish(state: &ClusterState) {
    let named = state.pools.iter().map(|pool| pool.name.as_str());
    let owning = state.claims.iter().map(|claim| claim.pool.as_str());
    let pools = named.chain(owning).unique().collect_vec();
    metric::retain_pools(&pools);
    metric::atomically(|| {
        GROUP.reset_gauges();
        publish_pools(state, &pools);
        publish_waits(&state.waits);
        publish_capacity(state);
        for it in &state.commitments {
            COMMITTED.set(&[&it.name, it.unit], it.amount);
            COMMITMENT_USED.set(&[&it.name, it.unit], it.used);
        }
        for it in &state.buffers {
            BUFFER_PODS.set(&[&it.name], it.pods as f64);
            BUFFER_READY.set(&[&it.name], it.ready as f64);
            BUFFER_COST.set(&[&it.name], it.price);
        }
        ORPHANS.set(&[], state.orphans as f64);
        ORPHANS_HALTED.set(&[], f64::from(state.orphan_collection_halted));
        UNCLAIMED.set(&[], state.unclaimed_nodes as f64);
        CRDS_GONE.set(&[], state.missing_crds as f64);
    });
    if !state.stale {
        process::synced(DataSource::Kubernetes);
    }
}

fn publish_pools(state: &ClusterState, pools: &[&str]) {
    for &pool in pools {
        ClaimPhase::iter().for_each(|phase| CLAIMS.set(&[pool, phase.into()], 0.0));
        COST.set(&[pool, "on-demand"], 0.0);
        COST.set(&[pool, "spot"], 0.0);
        CostPart::iter().for_each(|part| COST_PARTS.set(&[pool, part.into()], 0.0));
        DESIRED.set(&[pool], 0.0);
        BACKING_OFF.set(&[pool, ""], 0.0);
        OLDEST_BOOT.set(&[pool, ""], 0.0);
    }
    let boots = state.boots.iter().map(|(kind, since)| (kind, *since));
    for ((pool, reason), oldest) in boots.into_grouping_map().min() {
        OLDEST_BOOT.set_time(&[pool, reason.as_str()], oldest);
    }
    for (pool, reason) in &state.backing_off {
        BACKING_OFF.set(&[pool, reason.as_str()], 1.0);
    }
    for claim in &state.claims {
        let pool = claim.pool.as_str();
        CLAIMS.add(&[pool, claim.phase.into()], 1.0);
        DESIRED.add(&[pool], f64::from(claim.phase <= ClaimPhase::Ready));
        if claim.phase != ClaimPhase::Launching {
            let capacity_type = if claim.spot { "spot" } else { "on-demand" };
            COST.add(&[pool, capacity_type], claim.price);
            for (part, amount) in CostPart::iter().zip(claim.parts) {
                COST_PARTS.add(&[pool, part.into()], amount);
            }
        }
    }
    for pool in &state.pools {
        READY.set(&[&pool.name], f64::from(pool.ready));
        if let Some(replicas) = pool.replicas {
            DESIRED.set(&[&pool.name], replicas as f64);
        }
    }
}

fn publish_waits(waits: &[Wait]) {
    // The series with no reason is always there, so that "none" differs from "no data".
    for operation in WaitingOperation::iter() {
        PENDING.set(&[operation.into(), ""], 0.0);
        OLDEST.set(&[operation.into(), ""], 0.0);
    }
    let grouped = waits
        .iter()
        .map(|wait| ((wait.operation, wait.reason), wait.since))
        .into_group_map();
    for ((operation, reason), starts) in grouped {
        let labels = [operation.into(), reason.as_str()];
        PENDING.set(&labels, starts.len() as f64);
        OLDEST.set_time(&labels, starts.into_iter().min().unwrap_or_default());
    }
}

fn publish_capacity(state: &ClusterState) {
    UNAVAILABLE.set(&[""], 0.0);
    for offering in &state.unavailable {
        let [size, zone, capacity_type] = [&offering.size, &offering.zone, &offering.capacity_type]
            .map(|part| part.as_deref().unwrap_or("*"));
        let reason = offering.reason.as_str();
        UNAVAILABLE.add(&[reason], 1.0);
        UNAVAILABLE_UNTIL.set_time(&[size, zone, capacity_type, reason], offering.until);
    }
    for ceiling in &state.ceilings {
        CEILING_LIMIT.set(&[ceiling.ceiling, &ceiling.name], ceiling.limit as f64);
        CEILING_HEADROOM.set(&[ceiling.ceiling, &ceiling.name], ceiling.left as f64);
    }
    // A subscription has some hundreds of quotas, nearly all for families that it never buys.
    let in_use = |quota: &&QuotaUse| quota.used > 0 || quota.name == "cores";
    for quota in state.quota.iter().filter(in_use) {
        QUOTA_LIMIT.set(&[&quota.name], quota.limit as f64);
        QUOTA_HEADROOM.set(
            &[&quota.name],
            quota.limit.saturating_sub(quota.used) as f64,
        );
    }
}

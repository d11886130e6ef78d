//! Checks the daemon's promises from the outside, with none of the daemon's code.
//!
//! Judging is pure: [`audit`] takes [`Evidence`] and gives [`Finding`]s.

mod bill;
mod budgets;
mod buffers;
mod conduct;
mod index;
mod lost_records;
mod outcome;
mod pods;
mod purchases;
mod removal;
mod replacement;
mod schedule;
mod selectors;
mod sizes;
mod stalls;
mod states;
#[cfg(test)]
mod tests;
mod timeline;
mod witness;

use std::collections::BTreeMap;
use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

pub use self::bill::{Bill, bill, disk_price};
use self::index::Index;
pub use self::stalls::Stall;
pub use self::timeline::Timeline;
pub use self::witness::Witness;
use crate::azure::{Change, RequestRecord, Reservation, Violation, VmView};
use crate::harness::{KubeRequest, Metrics};
use crate::kubelet::Incidents;

/// The tag that names a machine's claim.
pub const CLAIM_TAG: &str = "karpenter.azure.com_aksmachine_nodeclaim";
/// The tag that marks a plain VM, or its NIC, as a NodePool's.
const POOL_TAG: &str = "karpenter.sh_nodepool";
pub const POOL_LABEL: &str = "karpenter.sh/nodepool";
pub const FINALIZER: &str = "karpenter.sh/termination";
pub const DISRUPTED: &str = "karpenter.sh/disrupted";

/// A way to break a promise.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, strum::EnumIter)]
pub enum Rule {
    // One claim, one machine.
    /// A claim had two machines, or a repeated PUT changed the size, zone or priority.
    SecondMachine,
    /// A machine was written before its claim had the finalizer and a stored offering.
    UnpreparedClaim,
    // No leak.
    /// The daemon let a claim go while Azure still had its machine.
    ReleasedEarly,
    /// In the end, a machine, a plain VM, its NIC or a pool's Node has no claim.
    Leak,
    /// In the end, a claim is not Ready, lacks its machine or Node, or a taint or finalizer lingers.
    Unsettled,
    // Only ours.
    /// Something was deleted that lacks the tags of ours, or belongs to the system pool.
    NotOurs,
    // Within budget.
    /// Azure answered 429 of its own accord, not as an injected fault.
    Throttled,
    /// A call came before its bucket's `Retry-After` had passed.
    EarlyRetry,
    // Pods are safe.
    /// A healthy VM or its Node was deleted under a running pod, whatever that tolerates.
    NotDrained,
    /// A pod was deleted, which no PDB can refuse, with no deadline of its own node near.
    PodDeleted,
    /// A pod or a Node went despite `do-not-disrupt`, or a pod with no controller for a saving.
    Disrupted,
    /// More of a pool's nodes were removed at once, voluntarily, than its budgets allow.
    OverBudget,
    /// A working node's pods were evicted by the daemon's choice, with no Ready node to take them.
    /// Or a buffer's room went for a saving.
    NoReplacement,
    // At rest, quiet.
    /// A settled cluster caused a write, a log line or too many reads.
    Restless,
    // Every wait has a reason.
    /// A condition that is not True has no reason or no message.
    Unexplained,
    // Nothing is silently ignored.
    /// The API server dropped a field that the daemon wrote.
    FieldDropped,
    // Nothing is bought in vain twice.
    /// An offering that kept failing was bought in numbers, or a node was bought beyond any need.
    BoughtInVain,
    // A mistake is not an order.
    /// A working node went while a CRD was deleted, or before its lost claim could be restored.
    MistakeObeyed,
    // One stall stops one thing.
    /// A request had no deadline, or a pod got no claim until an unrelated wait had ended.
    Stalled,
    // A price is the whole bill.
    /// In the end, the exported cost or the use of a commitment is not what the machines make it.
    Mispriced,
    // What is bought is what was asked for.
    /// A burstable size was bought that no pool or pod named, where another would have done.
    Burstable,
    /// A machine of a class with a capacity reservation group is not one that the group reserves.
    Unreserved,
    /// In the end, a sound buffer lacks room, and no limit, quota or fault explains it.
    NoRoom,
    // Plain mistakes.
    /// A request that Azure does not allow, or a machine whose Node Kubernetes refuses.
    BadRequest,
    /// The API server refused the daemon for want of a permission.
    Forbidden,
    Panicked,
}

impl Rule {
    /// Whether waiting may yet mend it.
    pub fn may_pass(self) -> bool {
        matches!(
            self,
            Self::Leak | Self::Unsettled | Self::Mispriced | Self::NoRoom
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Finding {
    pub rule: Rule,
    /// What an excuse must name: a pod as `namespace/name`, a Node, a claim, a machine or a request.
    pub object: String,
    pub detail: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{:?}: {} {}", self.rule, self.object, self.detail)
    }
}

/// All that is known about a scenario so far.
#[derive(Clone, Debug, Default)]
pub struct Evidence {
    /// The name of the cluster in Azure.
    pub cluster: String,
    pub claims: Vec<Value>,
    pub nodes: Vec<Value>,
    pub overlays: Vec<Value>,
    pub commitments: Vec<Value>,
    pub vms: Vec<VmView>,
    /// The same VMs in Azure's shape, by their Nodes' names.
    pub machines: BTreeMap<String, Value>,
    /// By the ID of their capacity reservation group, in lower case.
    pub reservations: BTreeMap<String, Vec<Reservation>>,
    pub disk_price_scale: Option<f64>,
    /// Whether a fault is in force in Azure.
    pub faulty: bool,
    /// The metrics of the daemon that leads, if one does.
    pub exported: Option<Metrics>,
    /// Plain VMs' network interfaces, with their tags.
    pub nics: BTreeMap<String, BTreeMap<String, String>>,
    pub timeline: Timeline,
    pub incidents: Incidents,
    pub changes: Vec<Change>,
    pub azure_requests: Vec<RequestRecord>,
    pub azure_violations: Vec<Violation>,
    pub kube_requests: Vec<KubeRequest>,
    /// Whether a daemon's requests went unrecorded. Every deletion then counts as its own.
    pub unrecorded: bool,
    pub stalls: Vec<Stall>,
    /// Each value that a daemon has had for a setting.
    pub settings: Vec<(String, String)>,
    pub now: Timestamp,
    /// What the daemons printed.
    pub logs: String,
}

impl Evidence {
    /// Whether no daemon has had this feature gate turned off.
    fn has_feature(&self, gate: &str) -> bool {
        let off = format!("{gate}=false");
        !(self.settings.iter()).any(|(key, value)| key == "FEATURE_GATES" && value.contains(&off))
    }
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, rule: Rule, object: impl Into<String>, detail: impl Into<String>) {
        self.0.push(Finding {
            rule,
            object: object.into(),
            detail: detail.into(),
        });
    }

    fn sorted(mut self) -> Vec<Finding> {
        self.0.sort();
        self.0.dedup();
        self.0
    }
}

/// Every broken promise, bar [`Rule::Restless`], which [`audit_rest`] judges.
pub fn audit(evidence: &Evidence) -> Vec<Finding> {
    let mut findings = Findings::default();
    let index = Index::new(evidence);
    let removals = removal::all(&index);
    conduct::judge(&index, &mut findings);
    pods::judge(&index, &removals, &mut findings);
    budgets::judge(&index, &removals, &mut findings);
    replacement::judge(&index, &removals, &mut findings);
    lost_records::judge(&index, &removals, &mut findings);
    purchases::judge(&index, &removals, &mut findings);
    sizes::judge(&index, &mut findings);
    buffers::judge(&index, &removals, &mut findings);
    bill::judge(evidence, &mut findings);
    stalls::judge(&index, &mut findings);
    outcome::judge(evidence, &mut findings);
    findings.sorted()
}

/// Judges what a daemon did during `period`, in which nothing was asked of it. It may spend a
/// quarter of the worst-case refill of one call a second, and one whole list however short the period.
pub fn audit_rest(
    period: Duration,
    azure: &[RequestRecord],
    kube: &[KubeRequest],
    log: &str,
    machines: usize,
) -> Vec<Finding> {
    let mut findings = Findings::default();
    let azure_writes = azure
        .iter()
        .filter(|call| call.operation.is_write())
        .map(|call| format!("{} {}", call.method, call.path));
    let kube_writes = kube
        .iter()
        .filter(|call| call.is_write())
        .map(|call| format!("{} {}", call.method, call.path));
    for activity in azure_writes
        .chain(kube_writes)
        .chain(log.lines().map(|line| format!("logged {line}")))
    {
        findings.add(Rule::Restless, "the daemon", activity);
    }
    let allowed = (period.as_secs() as usize / 4).max(machines.div_ceil(50) + 1);
    if azure.len() > allowed {
        findings.add(
            Rule::Restless,
            "the daemon",
            format!("made {} Azure calls in {period:?}", azure.len()),
        );
    }
    findings.sorted()
}

/// The first findings, a line each.
pub fn report(findings: &[Finding]) -> String {
    const SHOWN: usize = 20;
    let mut lines: Vec<_> = findings
        .iter()
        .take(SHOWN)
        .map(|finding| format!("  {finding}"))
        .collect();
    if findings.len() > SHOWN {
        lines.push(format!("  and {} more", findings.len() - SHOWN));
    }
    lines.join("\n")
}

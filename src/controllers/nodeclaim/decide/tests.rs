//! A table of transitions. Each row starts from a claim in some state, changes a few facts, and
//! names what follows.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use kube::ResourceExt;
use serde_json::json;

use super::*;
use crate::api::conditions::{
    DRAINED, INITIALIZED, INSTANCE_TERMINATING, LAUNCHED, REGISTERED, WRITES_ACCEPTED,
};
use crate::api::record::{self, Cause, Record};
use crate::api::{Condition, NodePool, Reason, TERMINATION_FINALIZER, annotations, labels, taints};
use crate::azure::Machine;
use crate::controllers::garbage::decide::{Crd, Crds, pool_owner};
use crate::model::{Node, NodeCondition};
use crate::provider::{Instance, InstanceState, InstanceStatus};
use crate::telemetry::TraceContext;

const MACHINE: &str = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/g/providers/Microsoft.ContainerService/managedClusters/c/agentPools/m/machines/a";
const WORDS: &str = "the policy's own words";

fn at(second: i64) -> Timestamp {
    Timestamp::from_second(second).unwrap()
}

/// The claim is made at 100, its Node at 160, and the time is 200 unless a row says otherwise.
struct Case {
    claim: NodeClaim,
    record: Record,
    seen: Observed,
    now: Timestamp,
}

impl Case {
    fn new(words: &str) -> Self {
        let mut pool = NodePool::new("p", Default::default());
        pool.metadata.uid = Some("pool".into());
        let mut claim = NodeClaim::new("a", Default::default());
        claim.metadata.uid = Some("claim".into());
        claim.metadata.creation_timestamp = Some(Time(at(100)));
        claim.metadata.owner_references = pool_owner(&pool).map(|owner| vec![owner]);
        let old = Crd::Since(at(0));
        let seen = Observed {
            instance: Ok(Instance::Machine(MACHINE.parse().unwrap())),
            machine: InstanceStatus::default(),
            provider_id: None,
            obstacle: None,
            preparation: None,
            expected: None,
            is_unneeded: false,
            nodes: Vec::new(),
            booting: None,
            node_is_gone: false,
            has_workload: false,
            had_pod: None,
            pool: Some(Arc::new(pool)),
            crds: Some(Ok(Crds {
                claims: old,
                pools: old,
                classes: old,
            })),
            volumes: None,
            is_matchable: false,
            failures: BTreeMap::new(),
            drain: None,
            nodes_released: false,
            new_trace: TraceContext::start(),
        };
        let mut case = Self {
            claim,
            record: Record::default(),
            seen,
            now: at(200),
        };
        case.apply(words);
        let record = case.record.encode();
        case.annotate(record::ANNOTATION, &record);
        case
    }

    fn annotate(&mut self, key: &str, value: &str) {
        self.claim
            .annotations_mut()
            .insert(key.into(), value.into());
    }

    fn meet(&mut self, condition: &str) {
        let status = self.claim.status.get_or_insert_default();
        status
            .conditions
            .set(Condition::met(condition), None, at(110));
    }

    fn node(&mut self) -> &mut Node {
        Arc::make_mut(&mut self.seen.nodes[0])
    }

    fn crds(&mut self) -> &mut Crds {
        self.seen.crds.as_mut().unwrap().as_mut().unwrap()
    }

    fn read(&mut self, properties: serde_json::Value) {
        let machine = Machine::from(json!({"name": "a", "properties": properties}));
        self.seen.machine.state = InstanceState::Present(Arc::new(machine));
    }

    fn own_node(&mut self, uid: &str) {
        self.node().owners = vec![OwnerReference {
            kind: "NodeClaim".into(),
            uid: uid.into(),
            ..OwnerReference::default()
        }];
    }

    fn refuse(&mut self, write: WriteKind) {
        let cause = Cause::new(Reason::WriteRefused, WORDS);
        self.seen
            .failures
            .insert(write, WriteFailure::Refused(cause));
    }

    fn apply(&mut self, words: &str) {
        words.split_whitespace().for_each(|word| self.change(word));
    }

    fn change(&mut self, word: &str) {
        match word {
            // States, each of which builds on the one before.
            "unprepared" => {}
            "launching" => {
                self.claim
                    .finalizers_mut()
                    .push(TERMINATION_FINALIZER.into());
                self.annotate(annotations::MACHINE_ID, MACHINE);
                self.record.prepared = Some(at(100));
            }
            "registering" => {
                self.apply("launching accepted");
                self.meet(LAUNCHED);
                self.claim.status.get_or_insert_default().provider_id = Some("vm".into());
                (self.record.accepted, self.seen.is_matchable) = (Some(at(110)), true);
            }
            "initializing" => {
                self.apply("registering node node-registered");
                self.meet(REGISTERED);
                self.record.registered = Some(at(170));
            }
            "ready" => {
                self.apply("initializing node-initialized");
                self.meet(INITIALIZED);
                self.record.initialized = Some(at(180));
            }
            "given-up" => self.record.removal = Some(Cause::new(Reason::Empty, "")),
            "deleted" => self.claim.metadata.deletion_timestamp = Some(Time(at(190))),
            "draining" => {
                self.apply("ready deleted");
                self.annotate(record::REMOVAL_TRACEPARENT, "begun");
            }
            "deleting" => {
                self.apply("draining");
                self.record.drained = Some(at(195));
            }
            "restored" => {
                self.apply("ready workload");
                (self.claim.status, self.seen.is_matchable) = (None, false);
                self.claim.metadata.creation_timestamp = Some(Time(at(185)));
            }

            // Time.
            "at-once" => self.now = at(191),
            "overdue" => self.now = at(4000),
            "deadline" => self.annotate(annotations::TERMINATION_TIMESTAMP, &at(300).to_string()),

            // Azure.
            "offered" => {
                self.seen.preparation = Some(Preparation {
                    labels: BTreeMap::new(),
                    price: None,
                    offering: "Standard_D2s_v5/1/on-demand".parse().ok(),
                })
            }
            "queued" => {
                self.seen.machine.is_unsent = true;
                self.seen.machine.state = InstanceState::Queued {
                    why: Reason::Throttled,
                }
            }
            "sending" => self.seen.machine.is_unsent = false,
            "unneeded" => self.seen.is_unneeded = true,
            "sent" => self.seen.machine.times.sent = Some(at(105)),
            "accepted" => {
                self.read(json!({"provisioningState": "Succeeded"}));
                self.seen.provider_id = Some("vm".into());
            }
            "failed" => self.read(json!({"provisioningState": "Failed"})),
            "vm-deleted" => self.read(json!({"status": {"vmState": "Deleted"}})),
            "machine-gone" => self.seen.machine.state = InstanceState::Gone,

            // The Node.
            "node" => {
                let ready = NodeCondition {
                    kind: "Ready".into(),
                    status: Some(true),
                    reason: String::new(),
                    message: String::new(),
                    since: None,
                };
                self.seen.nodes = vec![Arc::new(Node {
                    taints: vec![taints::unregistered()],
                    conditions: vec![ready],
                    created: Some(at(160)),
                    ..Node::default()
                })];
            }
            "booting" => self.seen.booting = self.seen.nodes.pop(),
            "node-registered" => {
                self.node().taints.clear();
                self.node().finalizers = vec![TERMINATION_FINALIZER.into()];
                self.node()
                    .labels
                    .insert(labels::REGISTERED.into(), "true".into());
            }
            "node-initialized" => {
                _ = self
                    .node()
                    .labels
                    .insert(labels::INITIALIZED.into(), "true".into())
            }
            "not-ready" => self.node().conditions.clear(),
            "node-deleted" => self.node().deleted = Some(at(190)),
            "node-owned" => self.own_node("claim"),
            "node-owned-by-another" => self.own_node("earlier"),
            "deleted-while-owned" => self.node().deleted_while_owned = true,
            "saved" => {
                _ = self
                    .node()
                    .annotations
                    .insert(annotations::SAVED_CLAIM.into(), "{}".into())
            }
            "tainted" => self.node().taints.push(taints::disrupted()),
            "cordoned" => self.node().unschedulable = true,
            "workload" => self.seen.has_workload = true,
            "pods-left" => self.seen.drain = Some(DrainStep::Done),
            "volumes" => self.seen.volumes = Some(Cause::new(Reason::AwaitingVolumeDetachment, "")),
            "node-released" => self.seen.nodes_released = true,

            // Pools and CRDs.
            "no-pool" => self.seen.pool = None,
            "new-pool" => {
                Arc::make_mut(self.seen.pool.as_mut().unwrap()).metadata.uid = Some("new".into())
            }
            "claim-crd-gone" => self.crds().claims = Crd::Gone,
            "pool-crd-gone" => self.crds().pools = Crd::Gone,
            "pool-crd-back" => self.crds().pools = Crd::Since(at(195)),
            "class-crd-gone" => self.crds().classes = Crd::Gone,
            "crds-forbidden" => self.seen.crds = Some(Err(Cause::new(Reason::WriteRefused, WORDS))),

            // Writes that were refused.
            "!metadata" => self.refuse(WriteKind::ClaimMetadata),
            "!status" => self.refuse(WriteKind::ClaimStatus),
            "!delete" => self.refuse(WriteKind::ClaimDelete),
            "!patch" => self.refuse(WriteKind::NodePatch),
            "!taint" => self.refuse(WriteKind::NodeTaint),
            "!cordon" => self.refuse(WriteKind::NodeCordon),
            "!eviction" => self.refuse(WriteKind::Eviction),
            "!release" => self.refuse(WriteKind::NodeRelease),
            "patch-errs" => {
                _ = self
                    .seen
                    .failures
                    .insert(WriteKind::NodePatch, WriteFailure::Other)
            }
            "unmatchable" => self.seen.is_matchable = false,
            other => panic!("{other} is no change"),
        }
    }

    fn decide(&self) -> Decision {
        let minutes = |n: u64| Duration::from_secs(60 * n);
        let deadlines = Deadlines {
            launch_timeout: minutes(5),
            registration_timeout: minutes(15),
            initialization_timeout: minutes(30),
            min_drain_duration: Duration::from_secs(5),
            slo_node_ready: minutes(10),
            slo_node_deleted: minutes(15),
        };
        decide(&self.claim, &self.seen, &deadlines, self.now)
    }
}

/// Each row gives the next state, then the reason if the claim is given up, then the actions.
fn check(rows: &[(&str, &str)]) {
    for (words, expected) in rows {
        let case = Case::new(words);
        let decision = case.decide();
        let record = Record::read(decision.claim.annotations());
        let cause = record.failure.or(record.removal);
        let cause = cause.filter(|_| !case.record.is_given_up());
        let actions = decision.actions.iter().map(<&str>::from);
        let said = cause
            .map(|cause| cause.reason.as_str())
            .into_iter()
            .chain(actions)
            .join(" ");
        let found = format!("{:?} {said}", ClaimState::of(&decision.claim));
        assert_eq!(found.trim(), *expected, "{words}");
    }
}

#[test]
fn a_claim_goes_through_its_states_in_order() {
    check(&[
        ("unprepared", "Unprepared"),
        ("unprepared offered", "Launching"),
        ("launching queued", "Launching"),
        ("launching queued unneeded", "GivenUp Empty DeleteClaim"),
        ("launching queued sending unneeded", "Launching"),
        ("launching accepted unneeded", "Registering"),
        ("launching sent", "Launching"),
        ("launching accepted", "Registering"),
        ("launching accepted node", "Registering"),
        ("registering node booting", "Registering"),
        ("registering node", "Registering PatchNode"),
        ("registering node node-registered not-ready", "Initializing"),
        ("initializing", "Initializing PatchNode"),
        ("initializing node-initialized", "Ready"),
        ("ready overdue not-ready", "Ready"),
        ("ready node-deleted", "GivenUp Deleted DeleteClaim"),
        ("ready given-up", "GivenUp DeleteClaim"),
        ("ready deleted", "Draining Taint"),
        ("registering node deleted", "Deleting"),
        ("registering node deleted workload", "Draining Taint"),
        ("draining tainted", "Draining Taint Drain"),
        (
            "draining tainted pods-left volumes",
            "Draining AnnounceVolumes",
        ),
        (
            "draining tainted pods-left volumes deadline overdue",
            "Deleting",
        ),
        ("draining tainted pods-left", "Deleting"),
        ("deleting", "Deleting"),
        ("deleting machine-gone", "Deleting ReleaseNodes"),
        ("deleting machine-gone booting", "Deleting ReleaseNodes"),
        ("deleting machine-gone node-released", "Released"),
    ]);
}

#[test]
fn pods_are_let_in_only_some_time_after_the_taint_that_evicts_has_gone() {
    let patched_taints = |case: &Case| {
        case.decide()
            .actions
            .iter()
            .find_map(|action| match action {
                Action::PatchNode(_, patch) => {
                    serde_json::from_value::<Vec<taints::Taint>>(patch["spec"]["taints"].clone())
                        .ok()
                }
                _ => None,
            })
    };
    let booting = Case::new("registering node not-ready");
    assert_eq!(patched_taints(&booting), Some(vec![]));

    let mut case = Case::new("registering node overdue");
    let interim = patched_taints(&case).unwrap();
    let spelt = interim.iter().map(taints::spell).collect_vec();
    assert_eq!(spelt, ["karpenter.sh/unregistered:NoSchedule"]);
    case.apply("node-registered");
    case.node().taints = interim;
    case.now = at(4001);
    let waiting = case.decide();
    assert!(waiting.actions.is_empty());
    assert_eq!(waiting.recheck_at, Some(at(4002)));
    case.now = at(4002);
    assert_eq!(patched_taints(&case), Some(vec![]));
}

#[test]
fn each_step_has_a_deadline_and_a_node_that_came_meanwhile_is_let_in() {
    check(&[
        ("launching overdue", "Launching"),
        (
            "launching sent overdue",
            "GivenUp LaunchTimeout DeleteClaim",
        ),
        (
            "registering failed",
            "GivenUp CreateInstanceFailed DeleteClaim",
        ),
        (
            "registering overdue",
            "GivenUp RegistrationTimeout DeleteClaim",
        ),
        (
            "registering node booting overdue",
            "GivenUp RegistrationTimeout DeleteClaim",
        ),
        ("registering node overdue", "Registering PatchNode"),
        (
            "registering node overdue patch-errs",
            "GivenUp RegistrationTimeout DeleteClaim",
        ),
        ("initializing overdue", "Initializing PatchNode"),
        (
            "initializing not-ready overdue",
            "GivenUp InitializationTimeout DeleteClaim",
        ),
    ]);
}

#[test]
fn deadlines_run_and_machines_go_whichever_write_is_refused() {
    const GIVEN_UP: &str = "GivenUp WriteRefused DeleteClaim";
    check(&[
        ("unprepared !metadata", "Unprepared"),
        ("unprepared offered !metadata overdue", GIVEN_UP),
        ("registering node !patch", "Registering PatchNode"),
        ("registering node !patch overdue", GIVEN_UP),
        ("registering node unmatchable !status", "Registering"),
        ("registering node unmatchable !status overdue", GIVEN_UP),
        (
            "registering !metadata overdue",
            "GivenUp RegistrationTimeout DeleteClaim",
        ),
        ("initializing node-initialized !status overdue", GIVEN_UP),
        (
            "initializing node-initialized !status overdue workload",
            "Ready",
        ),
        ("initializing !patch overdue", "Ready PatchNode"),
        ("ready !status !metadata overdue", "Ready"),
        ("registering given-up !delete", "Deleting DeleteClaim"),
        (
            "ready given-up !delete workload",
            "Draining Taint DeleteClaim",
        ),
        ("draining workload !taint", "Draining Taint Cordon"),
        ("draining workload !taint cordoned", "Draining Taint Drain"),
        (
            "draining workload !taint !cordon overdue",
            "Draining Taint Cordon",
        ),
        (
            "draining workload !taint !cordon deadline",
            "Draining Taint Cordon Drain",
        ),
        (
            "draining workload !taint !cordon deadline overdue",
            "Deleting",
        ),
        ("draining !taint !cordon", "Deleting"),
        (
            "draining workload tainted !eviction overdue",
            "Draining Taint Drain",
        ),
        (
            "draining workload tainted !eviction deadline overdue",
            "Deleting",
        ),
        ("draining tainted !eviction", "Deleting"),
        ("deleting machine-gone !release", "Deleting ReleaseNodes"),
    ]);
}

#[test]
fn the_policys_words_stand_in_the_condition_of_the_step_that_waits() {
    for (words, condition) in [
        ("unprepared !metadata", LAUNCHED),
        ("registering node !patch", REGISTERED),
        ("registering node !patch overdue", REGISTERED),
        ("ready !metadata", WRITES_ACCEPTED),
        ("ready deleted workload crds-forbidden", DRAINED),
        ("draining workload !taint !cordon", DRAINED),
        ("draining workload tainted !eviction", DRAINED),
        ("deleting machine-gone !release", INSTANCE_TERMINATING),
        (
            "deleting machine-gone node-released !metadata",
            INSTANCE_TERMINATING,
        ),
    ] {
        let claim = Case::new(words).decide().claim;
        let said = claim.conditions().get(condition).unwrap();
        assert!(
            said.reason == "WriteRefused" && said.message.contains(WORDS),
            "{words}: {said:?}"
        );
    }
    let mut mended = Case::new("ready !metadata");
    mended.claim = mended.decide().claim;
    mended.seen.failures.clear();
    assert_eq!(
        mended.decide().claim.conditions().get(WRITES_ACCEPTED),
        None
    );
}

#[test]
fn azures_word_alone_removes_no_working_node() {
    check(&[
        ("ready machine-gone", "Ready"),
        ("ready vm-deleted", "Ready"),
        ("ready failed not-ready", "Ready"),
        ("restored failed overdue", "Ready"),
        (
            "ready machine-gone not-ready",
            "GivenUp MachineGone DeleteClaim",
        ),
        ("draining workload vm-deleted", "Draining Taint"),
        ("draining workload not-ready", "Draining Taint"),
        ("draining workload vm-deleted not-ready", "Deleting"),
    ]);
}

#[test]
fn a_claim_that_is_deleted_by_mistake_leaves_its_node_running() {
    check(&[
        ("ready deleted claim-crd-gone", "Deleted PatchNode"),
        ("ready deleted claim-crd-gone saved", "Released"),
        (
            "ready deleted claim-crd-gone saved node-owned",
            "Deleted PatchNode",
        ),
        ("ready deleted claim-crd-gone !patch", "Released"),
        (
            "ready deleted claim-crd-gone !patch node-owned",
            "Deleted PatchNode",
        ),
        ("ready deleted saved pool-crd-gone", "Released"),
        ("ready deleted saved pool-crd-back new-pool", "Released"),
        ("restored deleted saved no-pool", "Released"),
        ("restored deleted saved new-pool", "Released"),
        ("ready deleted workload at-once", "Deleted"),
        ("ready deleted workload crds-forbidden", "Deleted"),
        // These are meant, or harm nothing.
        ("ready deleted workload", "Draining Taint"),
        ("ready deleted workload at-once deadline", "Draining Taint"),
        ("ready deleted no-pool", "Draining Taint"),
        ("ready deleted new-pool", "Deleted PatchNode"),
        ("ready deleted saved new-pool", "Released"),
        ("ready deleted class-crd-gone", "Draining Taint"),
        ("ready deleted crds-forbidden", "Draining Taint"),
        (
            "ready given-up deleted workload at-once claim-crd-gone",
            "Draining Taint",
        ),
        ("registering node deleted claim-crd-gone", "Deleting"),
    ]);
}

#[test]
fn a_node_loses_its_owner_and_one_that_went_with_an_earlier_claim_is_replaced_voluntarily() {
    check(&[
        ("ready node-owned", "Ready PatchNode"),
        (
            "ready node-owned deleted-while-owned",
            "GivenUp Deleted DeleteClaim",
        ),
        ("ready node-owned-by-another deleted-while-owned", "Ready"),
    ]);
    let decision = Case::new("ready node-owned saved").decide();
    let cleared = json!({"ownerReferences": [], "annotations": {annotations::SAVED_CLAIM: null}});
    assert!(
        matches!(&decision.actions[..], [Action::PatchNode(_, patch)] if patch["metadata"] == cleared)
    );
    let asks = |words| {
        Case::new(words)
            .decide()
            .claim
            .annotation(annotations::REPLACE)
            .is_some()
    };
    assert!(asks("restored node-owned-by-another deleted-while-owned"));
    assert!(!asks("restored node-owned-by-another"));
}

#[test]
fn a_restored_claim_is_owned_by_its_pool_as_that_is_now() {
    let owners = |claim: &NodeClaim| claim.owner_references().iter().map(|it| &it.uid).join(" ");
    for (words, expected) in [
        ("restored", "pool"),
        ("restored new-pool", "new"),
        ("restored no-pool", ""),
        ("ready new-pool", "pool"),
    ] {
        assert_eq!(
            owners(&Case::new(words).decide().claim),
            expected,
            "{words}"
        );
    }
    // Once only, or `kubectl delete nodepool --cascade=orphan` could be undone.
    let mut case = Case::new("restored");
    case.claim = case.decide().claim;
    case.claim.metadata.owner_references = None;
    assert_eq!(owners(&case.decide().claim), "");
}

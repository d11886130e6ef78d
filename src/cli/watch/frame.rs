//! What the live view shows at one moment.

use std::cell::LazyCell;
use std::collections::BTreeMap;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;
use serde::Serialize;

use crate::api::conditions::{DISRUPTION_REASON, DRIFTED};
use crate::api::{NodeClaim, Resources, labels};
use crate::cli::causes::waiting_pods;
use crate::cli::price::rounded;
use crate::cli::view::ClusterView;
use crate::controllers::disruption::decide::DisruptionStatus;
use crate::controllers::nodeclaim::decide::stage::stage;
use crate::model::join::{NodeIndex, pods_by_node};
use crate::model::{Node, Pause, PodPhase};
use crate::telemetry::state::ClaimPhase;

const NOT_READY: &str = "NotReady";

#[derive(Serialize)]
pub struct Frame {
    pub time: Timestamp,
    #[serde(flatten)]
    pub state: State,
}

/// It is the same for as long as the cluster is.
#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct State {
    /// A watch has failed lately, so the rest may be out of date.
    pub stale: bool,
    pub price_per_hour: f64,
    /// How many claims are in each phase. One whose Node has stopped being Ready counts as `down`.
    pub phases: BTreeMap<&'static str, usize>,
    pub pauses: Vec<Pause>,
    /// The largest group first.
    pub waiting: Vec<Waiting>,
    /// Those that are coming, going or in trouble first.
    pub nodes: Vec<NodeRow>,
}

/// The pods that wait for one cause.
#[derive(PartialEq, Serialize)]
pub struct Waiting {
    pub reason: String,
    pub pods: usize,
    /// The pod that has waited longest. `since` and `message` are about it.
    pub oldest: String,
    pub since: Timestamp,
    pub message: String,
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct NodeRow {
    pub claim: String,
    pub node: Option<String>,
    pub pool: String,
    pub size: String,
    pub capacity_type: String,
    pub phase: &'static str,
    /// For a claim that is not Ready: when it was asked for, or deleted.
    pub since: Option<Timestamp>,
    /// For one that is: `NotReady`, why it has been chosen to go, `Cordoned`, or `Drifted` with
    /// what holds it.
    pub note: Option<String>,
    pub millicores: Use,
    pub memory_bytes: Use,
    /// Daemons aside.
    pub pods: usize,
    /// 0 until Azure has accepted its machine.
    pub price_per_hour: f64,
}

#[derive(Clone, Copy, Default, PartialEq, Serialize)]
pub struct Use {
    pub requested: i64,
    /// 0 until its Node has joined.
    pub allocatable: i64,
}

impl Frame {
    pub fn of(view: &ClusterView, stale: bool) -> Self {
        let (snapshot, bill) = (&view.snapshot, view.bill());
        let (index, pods) = (
            NodeIndex::new(&snapshot.nodes),
            pods_by_node(&snapshot.pods),
        );
        let statuses = LazyCell::new(|| view.disruption());
        let row = |claim: &NodeClaim| {
            let (stage, node) = (stage(claim), index.of_claim(claim).map(|it| &**it));
            let own = node
                .and_then(|node| pods.get(&*node.name))
                .into_iter()
                .flatten();
            let own = own
                .filter(|pod| pod.phase != PodPhase::Finished)
                .collect_vec();
            let asked: Resources = own.iter().map(|pod| &pod.shape.requests).sum();
            let use_of = |amount: fn(&Resources) -> i64| Use {
                requested: amount(&asked),
                allocatable: node.map_or(0, |node| amount(&node.allocatable)),
            };
            let label = |key| claim.label(key).unwrap_or_default().to_owned();
            let is_ready = stage.phase == ClaimPhase::Ready;
            NodeRow {
                claim: claim.name_any(),
                node: node.map(|node| node.name.clone()),
                pool: label(labels::NODEPOOL),
                size: label(labels::INSTANCE_TYPE),
                capacity_type: label(labels::CAPACITY_TYPE),
                phase: stage.phase.into(),
                since: (!is_ready).then_some(stage.since),
                note: note(claim, node, || statuses.of(claim)).filter(|_| is_ready),
                millicores: use_of(|it| it.cpu),
                memory_bytes: use_of(|it| it.memory),
                pods: own.iter().filter(|pod| !pod.belongs_to_node()).count(),
                price_per_hour: rounded(bill.price(&claim.name_any()).unwrap_or_default().hourly()),
            }
        };
        let mut nodes = view.claims().map(row).collect_vec();
        nodes.sort_by_cached_key(|it| {
            (
                it.since.is_none(),
                it.note.is_none(),
                it.since,
                it.claim.clone(),
            )
        });
        let state = State {
            stale,
            price_per_hour: rounded(nodes.iter().fold(0.0, |sum, it| sum + it.price_per_hour)),
            phases: nodes
                .iter()
                .map(|it| match it.note.as_deref() {
                    Some(NOT_READY) => "down",
                    _ => it.phase,
                })
                .counts()
                .into_iter()
                .collect(),
            pauses: snapshot.pauses.in_force(view.now).cloned().collect(),
            waiting: waiting(view),
            nodes,
        };
        Self {
            time: view.now,
            state,
        }
    }
}

fn note(
    claim: &NodeClaim,
    node: Option<&Node>,
    status: impl Fn() -> DisruptionStatus,
) -> Option<String> {
    let Some(node) = node.filter(|node| node.is_ready()) else {
        return Some(NOT_READY.into());
    };
    let chosen = claim.conditions().get(DISRUPTION_REASON);
    (chosen.map(|it| format!("Chosen: {}", it.reason)))
        .or(node.unschedulable.then(|| "Cordoned".into()))
        .or(claim.conditions().is_true(DRIFTED).then(|| match status() {
            held if held.state == "Stays" => format!("{DRIFTED}: {}", held.reason),
            _ => DRIFTED.into(),
        }))
}

fn waiting(view: &ClusterView) -> Vec<Waiting> {
    let mut groups = BTreeMap::<String, Waiting>::new();
    for waiting in waiting_pods(view) {
        let (reason, message) = match (waiting.cause, waiting.node) {
            (Some(cause), _) => (cause.reason, cause.message),
            (None, Some(node)) => ("Nominated".into(), format!("for Node {node}")),
            (None, None) => ("Undecided".into(), "not planned yet".into()),
        };
        let group = groups.entry(reason.clone()).or_insert_with(|| Waiting {
            reason,
            pods: 0,
            oldest: waiting.pod.key(),
            since: waiting.since,
            message,
        });
        group.pods += 1;
    }
    let largest_first = groups
        .into_values()
        .sorted_by_key(|it| std::cmp::Reverse(it.pods));
    largest_first.collect()
}

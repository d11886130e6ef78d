//! One pass of the garbage collector: observe, decide, carry out, report. It chooses nothing.

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use itertools::Itertools;
use jiff::Timestamp;
use kube::Api;

use super::counts::OrphanCounts;
use super::decide::tracker::{
    Decision, ListedMachine, MachineTies, Observed, OrphanTracker, RemovalStage, Unclaimed,
    claim_name, is_owner, new_claim,
};
use super::decide::{Crds, OrphanAction, has_workload, is_named_after};
use crate::api::record::Cause;
use crate::api::{NodeClaim, Reason, annotations, labels};
use crate::azure::Machine;
use crate::cluster::events::Subject;
use crate::cluster::write;
use crate::controllers::journal;
use crate::controllers::nodeclaim::drain::{self, Draining};
use crate::controllers::{Context, crds};
use crate::model::Node;
use crate::provider::{Instance, InstanceState, Listing, Origin};

/// How many orphans or stray Nodes are dealt with at a time.
const AT_ONCE: usize = 16;

#[derive(Default)]
pub(super) struct GarbageCollector {
    tracker: OrphanTracker,
    /// The progress of each orphan's drain.
    drains: HashMap<Instance, Draining>,
}

impl GarbageCollector {
    pub fn is_idle(&self) -> bool {
        self.tracker.unclaimed.is_empty()
    }

    pub async fn reconcile(
        &mut self,
        ctx: &Context,
        listed: Vec<ListedMachine<'_>>,
        listings: &[&Listing],
    ) {
        let cluster = &ctx.cluster;
        let ties = |id: &Instance, machine: &Machine| ties(ctx, id, machine);
        self.tracker.find(
            listed,
            |name| cluster.claims.get(name),
            ties,
            Timestamp::now(),
        );
        // The CRDs are read after the claims, so that a claim which went with its CRD is known to have.
        let crds = crds::read_all(&ctx.client).await.ok();
        let decision = self.tracker.decide(
            &Observed {
                crds,
                pools: &cluster.pools.all(),
                pauses: &cluster.pauses(),
                claim_exists: &|name| cluster.claims.get(name).is_some(),
                pods_on: &|node| cluster.pods_on(node),
                grace_period: ctx.settings.orphan_grace_period,
                ready_limit: ctx.settings.orphan_ready_limit,
            },
            Timestamp::now(),
        );
        report(ctx, &decision, crds);
        self.carry_out(ctx, decision.actions).await;

        let (nodes, claims) = (cluster.nodes.all(), cluster.claims.all());
        remove_strays(ctx, self.tracker.proven_strays(&nodes, &claims, listings)).await;
    }

    async fn carry_out(&mut self, ctx: &Context, actions: Vec<OrphanAction>) {
        let mut drains = std::mem::take(&mut self.drains);
        let steps = self.tracker.unclaimed.iter_mut().zip(actions);
        let steps = steps.map(|((id, orphan), action)| {
            let mut draining = drains.remove(id).unwrap_or_default();
            async move {
                let step = act(ctx, id, orphan, &mut draining, action).await;
                let is_gone = step.inspect_err(|error| {
                    let error = format!("{error:#}");
                    tracing::warn!(machine = id.name(), error, "could not deal with an orphan");
                });
                (id.clone(), draining, is_gone.unwrap_or_default())
            }
        });
        let steps = futures::stream::iter(steps.collect_vec()).buffer_unordered(AT_ONCE);
        for (id, draining, is_gone) in steps.collect::<Vec<_>>().await {
            match is_gone {
                true => self.tracker.note_collected(id, Timestamp::now()),
                false => _ = self.drains.insert(id, draining),
            }
        }
    }
}

fn ties(ctx: &Context, id: &Instance, machine: &Machine) -> MachineTies {
    let is_gone = ctx.provider.status(id).state == InstanceState::Gone;
    let node = (!is_gone).then(|| node_of(ctx, id, machine)).flatten();
    let node_has_claim = node
        .as_ref()
        .is_some_and(|node| ctx.cluster.claim_of(node).is_some());
    MachineTies {
        is_gone,
        node,
        node_has_claim,
    }
}

/// The machine's Node. Azure may leave the VM and the Node out of a read, so names are tried too.
fn node_of(ctx: &Context, id: &Instance, machine: &Machine) -> Option<Arc<Node>> {
    let cluster = &ctx.cluster;
    let by_id = machine
        .provider_id
        .as_ref()
        .and_then(|id| cluster.nodes_of(id).into_iter().next());
    let by_name = || match id {
        _ if machine.node_name.is_some() => cluster.nodes.get(machine.node_name.as_ref()?),
        Instance::Machine(id) => {
            let mut all = cluster.nodes.all().into_iter();
            all.find(|node| is_named_after(node, id.pool(), id.name()))
        }
        Instance::Vm(id) => cluster.nodes.get(id.name()),
    };
    by_id.or_else(by_name)
}

fn report(ctx: &Context, decision: &Decision, crds: Option<Crds>) {
    let is_unclaimed = |node: &&Arc<Node>| {
        node.is_registered()
            && node.label(labels::NODECLASS).is_some()
            && ctx.cluster.claim_of(node).is_none()
    };
    let counts = OrphanCounts {
        orphans: decision.old,
        halted: decision.halted,
        unclaimed_nodes: ctx.cluster.nodes.all().iter().filter(is_unclaimed).count(),
        missing_crds: crds.map_or(0, |crds| crds.missing()),
    };
    let before = ctx.shared.orphans.replace(counts);
    if decision.halted && !before.halted {
        tracing::error!(
            count = decision.working,
            "many working nodes have lost their claims; see the runbook WindlassClaimsLost"
        );
    }
}

/// Takes one step with an orphan, and tells whether the machine and its Node are gone.
async fn act(
    ctx: &Context,
    id: &Instance,
    orphan: &mut Unclaimed,
    draining: &mut Draining,
    action: OrphanAction,
) -> anyhow::Result<bool> {
    let name = claim_name(id, &orphan.machine)
        .unwrap_or_default()
        .to_owned();
    match (action, &orphan.node) {
        (OrphanAction::Remove, _) => return remove(ctx, id, orphan, draining, name).await,
        (OrphanAction::Wait(why), Some(node)) if node.is_registered() => {
            let message = format!("NodeClaim {name} does not exist. The node stays: {why}");
            ctx.events
                .warning(Subject::node(node), "ClaimLost", message);
        }
        (OrphanAction::Adopt | OrphanAction::Replace, Some(node)) => {
            adopt(ctx, id, &name, node, action).await?
        }
        _ => {}
    }
    Ok(false)
}

/// Takes one step of an orphan's removal: drain, delete the machine, remove the Node.
async fn remove(
    ctx: &Context,
    id: &Instance,
    orphan: &mut Unclaimed,
    draining: &mut Draining,
    claim: String,
) -> anyhow::Result<bool> {
    // The Node is looked up afresh, since no list refreshes a machine that is being deleted.
    let node = orphan
        .node
        .as_ref()
        .and_then(|it| ctx.cluster.nodes.get(&it.name));
    if orphan.removal != RemovalStage::Deleting {
        if is_claimed(ctx, &claim, id).await? {
            return Ok(false);
        }
        if let Some(node) = node.as_ref().filter(|it| orphan.needs_drain(it)) {
            orphan.removal = RemovalStage::Draining;
            let waits_for = drain_step(ctx, node, draining).await?;
            tell(ctx, node, &claim, waits_for.as_ref().map(|it| &*it.message));
            if waits_for.is_some() {
                return Ok(false);
            }
        }
        tracing::info!(
            machine = id.name(),
            nodeclaim = claim,
            "deleting a machine that has no claim"
        );
        orphan.removal = RemovalStage::Deleting;
    }
    let origin = Origin {
        claim,
        uid: String::new(),
        trace: None,
        fresh: false,
    };
    let status = ctx.provider.delete(id, &origin);
    if let Some((node, error)) = node.as_ref().zip(status.error) {
        tell(ctx, node, &origin.claim, Some(&error.message));
    }
    if !matches!(status.state, InstanceState::Gone) {
        return Ok(false);
    }
    if let Some(node) = &node {
        drain::release(ctx, node).await?;
    }
    ctx.provider.forget(id, &origin);
    journal::observe::orphan_removed(ctx, &origin.claim, orphan.node.as_deref());
    Ok(true)
}

fn tell(ctx: &Context, node: &Node, claim: &str, waits_for: Option<&str>) {
    let why = waits_for.map(|why| format!(": {why}")).unwrap_or_default();
    let message = format!("NodeClaim {claim} does not exist, so this node is being removed{why}");
    ctx.events
        .warning(Subject::node(node), "OrphanedMachine", message);
}

/// Takes a step of the drain, and tells what it still waits for. If the step is refused, it is
/// enough that no workload is left.
async fn drain_step(
    ctx: &Context,
    node: &Node,
    draining: &mut Draining,
) -> anyhow::Result<Option<Cause>> {
    let step = async {
        drain::cordon(ctx, node).await?;
        draining.step(ctx, node, Reason::Deleted, None).await
    };
    let waiting = step.await;
    let waiting = match waiting.or_else(|error| write::refusal(&error).map(Some).ok_or(error))? {
        Some(cause) if cause.reason == Reason::WriteRefused => {
            ctx.events
                .warning(Subject::node(node), cause.reason.as_str(), &cause.message);
            has_workload(&drain::live_pods(ctx, node).await?, Timestamp::now()).then_some(cause)
        }
        waiting => waiting,
    };
    Ok(waiting.or_else(|| drain::volumes(ctx, node)))
}

async fn adopt(
    ctx: &Context,
    id: &Instance,
    name: &str,
    node: &Node,
    action: OrphanAction,
) -> anyhow::Result<()> {
    let pool = node
        .label(labels::NODEPOOL)
        .and_then(|name| ctx.cluster.pools.get(name));
    let Some(claim) = new_claim(id, name, node, pool.as_deref(), action) else {
        anyhow::bail!(
            "{} of Node {} cannot be read",
            annotations::SAVED_CLAIM,
            node.name
        );
    };
    match ctx.writer.create(&claim).await {
        // Someone has restored the claim, or its CRD has gone again.
        Err(error) if write::is_stale(&error) => return Ok(()),
        created => created?,
    };
    tracing::info!(
        node = node.name,
        nodeclaim = name,
        "adopted a node that had lost its claim"
    );
    ctx.events.normal(
        Subject::node(node),
        "Adopted",
        format!("NodeClaim {name} was made again"),
    );
    Ok(())
}

/// Whether the claim exists after all. It asks the API server, since the cache may lag or
/// may have dropped a claim that it cannot read.
async fn is_claimed(ctx: &Context, name: &str, id: &Instance) -> anyhow::Result<bool> {
    let found = Api::<NodeClaim>::all(ctx.client.clone())
        .get_metadata_opt(name)
        .await?;
    let claim = found.map(|found| NodeClaim {
        metadata: found.metadata,
        ..NodeClaim::default()
    });
    Ok(claim.is_some_and(|claim| is_owner(&claim, id)))
}

async fn remove_strays(ctx: &Context, nodes: Vec<Arc<Node>>) {
    let removals = nodes.into_iter().map(|node| async move {
        match drain::release(ctx, &node).await {
            Ok(()) => tracing::info!(
                node = node.name,
                "removed a Node that has neither claim nor machine"
            ),
            Err(error) => tracing::warn!(
                node = node.name,
                error = format!("{error:#}"),
                "could not remove a stray Node"
            ),
        }
    });
    let removals = futures::stream::iter(removals.collect_vec());
    removals.buffer_unordered(AT_ONCE).collect().await
}

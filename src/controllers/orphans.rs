//! Collects machines, plain VMs and Nodes that no claim owns.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use jiff::Timestamp;
use kube::Api;

use super::Context;
use super::drain::{self, Draining};
use super::events::Subject;
use crate::api::{NodeClaim, Reason};
use crate::azure::{Machine, VmId};
use crate::fleet::{Instance, Listing, Origin, State};
use crate::plan::model::Node;
use crate::plan::orphans::{is_abandoned, is_orphan, owns, owns_vm, strays};

const TICK: Duration = Duration::from_secs(2);

/// What the last pass found.
#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub orphans: usize,
    pub halted: bool,
}

struct Orphan {
    machine: Arc<Machine>,
    draining: Draining,
    deleting: bool,
}

#[derive(Default)]
struct Collector {
    /// When each machine that does not tell its age was first listed.
    first_seen: HashMap<Instance, Timestamp>,
    orphans: BTreeMap<Instance, Orphan>,
    /// When each collected machine was seen gone. Lists begun earlier still show it.
    collected: HashMap<Instance, Timestamp>,
}

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let (mut inventory, mut plain) = (ctx.fleet.inventory(), ctx.fleet.vm_inventory());
    let (mut machines, mut vms) = (Collector::default(), Collector::default());
    loop {
        let (listings, listed_vms) = (
            inventory.borrow_and_update().clone(),
            plain.borrow_and_update().clone(),
        );
        let listing = listings
            .iter()
            .find(|listing| listing.pool == ctx.machines_pool);
        if let Some(listing) = listing {
            let named = listing.machines.iter().filter_map(|machine| {
                Some((
                    Instance::Machine(listing.pool.machine(&machine.name).ok()?),
                    machine,
                ))
            });
            machines.find(&ctx, listing.started, named);
        }
        vms.find(
            &ctx,
            listed_vms.started,
            listed_vms
                .vms
                .iter()
                .map(|(id, vm)| (Instance::Vm(id.clone()), vm)),
        );
        let halted = tally(
            &ctx,
            machines
                .orphans
                .values()
                .chain(vms.orphans.values())
                .collect(),
        );
        machines.collect(&ctx, halted).await;
        vms.collect(&ctx, halted).await;
        if let Some(listing) = listing {
            remove_strays(&ctx, listing).await;
        }
        let idle = machines.orphans.is_empty() && vms.orphans.is_empty();
        tokio::select! {
            changed = inventory.changed() => changed?,
            changed = plain.changed() => changed?,
            () = tokio::time::sleep(if idle { 5 * TICK } else { TICK }) => {}
        }
    }
}

/// Counts the orphans, and tells whether too many of them are working nodes to go on.
fn tally(ctx: &Context, orphans: Vec<&Orphan>) -> bool {
    let working = orphans.iter().filter(|orphan| {
        !orphan.deleting && node_of(ctx, &orphan.machine).is_some_and(|node| node.is_ready())
    });
    let count = working.count();
    let halted = count > ctx.settings.orphan_ready_limit;
    let before = std::mem::replace(
        &mut *ctx.memory.orphans.lock(),
        Tally {
            orphans: orphans.len(),
            halted,
        },
    );
    if halted && !before.halted {
        tracing::error!(
            count,
            "many working nodes have lost their claims; see the runbook WindlassLeakedMachines"
        );
    }
    halted
}

/// The claim that a machine is tagged for, or that a plain VM is named after.
fn claim_name<'a>(id: &Instance, machine: &'a Machine) -> Option<&'a str> {
    match id {
        Instance::Machine(_) => machine.claim(),
        Instance::Vm(_) => machine.name.strip_prefix(VmId::PREFIX),
    }
}

impl Collector {
    fn find<'a>(
        &mut self,
        ctx: &Context,
        started: Timestamp,
        listed: impl Iterator<Item = (Instance, &'a Arc<Machine>)>,
    ) {
        let now = Timestamp::now();
        self.collected.retain(|_, gone| started <= *gone);
        let mut known = std::mem::take(&mut self.orphans);
        let seen_before = std::mem::take(&mut self.first_seen);
        for (id, machine) in listed {
            let first_seen = seen_before.get(&id).copied().unwrap_or(now);
            if machine.created.is_none() {
                self.first_seen.insert(id.clone(), first_seen);
            }
            let claim = claim_name(&id, machine).and_then(|name| ctx.cluster.claims.get(name));
            let grace = ctx.settings.orphan_grace_period;
            let orphaned = match &id {
                Instance::Machine(id) => {
                    is_orphan(id, machine, claim.as_deref(), first_seen, grace, now)
                }
                Instance::Vm(_) => {
                    let node_has_claim = node_of(ctx, machine)
                        .is_some_and(|node| ctx.cluster.claim_of(&node).is_some());
                    !node_has_claim
                        && !claim.is_some_and(|claim| owns_vm(&claim))
                        && is_abandoned(machine, first_seen, grace, now)
                }
            };
            if orphaned
                && !self.collected.contains_key(&id)
                // The list may be older than the removal of a claim that took its machine with it.
                && !matches!(ctx.fleet.status_of(&id).state, State::Gone)
            {
                let new = || Orphan {
                    machine: machine.clone(),
                    draining: Draining::default(),
                    deleting: false,
                };
                self.orphans
                    .insert(id.clone(), known.remove(&id).unwrap_or_else(new));
            }
        }
        self.orphans
            .extend(known.into_iter().filter(|(_, orphan)| orphan.deleting));
    }

    async fn collect(&mut self, ctx: &Context, halted: bool) {
        for (id, orphan) in &mut self.orphans {
            if halted && !orphan.deleting {
                continue;
            }
            match orphan.step(ctx, id).await {
                Ok(true) => drop(self.collected.insert(id.clone(), Timestamp::now())),
                Ok(false) => {}
                Err(error) => tracing::warn!(
                    machine = id.name(),
                    error = format!("{error:#}"),
                    "could not collect an orphan"
                ),
            }
        }
        self.orphans
            .retain(|id, _| !self.collected.contains_key(id));
    }
}

impl Orphan {
    /// Takes the next step, and tells whether the machine and its Node are gone.
    async fn step(&mut self, ctx: &Context, id: &Instance) -> anyhow::Result<bool> {
        let claim = claim_name(id, &self.machine).unwrap_or_default().to_owned();
        let node = node_of(ctx, &self.machine);
        if !self.deleting {
            if is_claimed(ctx, &claim, id).await? {
                return Ok(false);
            }
            // A Node that is not Ready may only be cut off, so only a missing VM excuses the drain.
            if let Some(node) = node
                .as_ref()
                .filter(|node| node.is_ready() || !self.machine.vm_deleted)
            {
                ctx.events.warning(
                    Subject::node(node),
                    "OrphanedMachine",
                    format!("NodeClaim {claim} does not exist, so this node is being removed"),
                );
                let waiting = self.draining.step(ctx, node, Reason::Deleted, None).await?;
                if waiting.or_else(|| drain::volumes(ctx, node)).is_some() {
                    return Ok(false);
                }
            }
            tracing::info!(
                machine = id.name(),
                nodeclaim = claim,
                "deleting a machine that has no claim"
            );
            self.deleting = true;
        }
        let origin = Origin {
            claim,
            uid: String::new(),
            trace: None,
            fresh: false,
        };
        if !matches!(ctx.fleet.remove(id, &origin).state, State::Gone) {
            return Ok(false);
        }
        if let Some(node) = &node {
            drain::release(ctx, node).await?;
        }
        ctx.fleet.let_go(id, &origin);
        Ok(true)
    }
}

/// Asks the API server, since our view may lag or may have dropped a claim that it cannot read.
async fn is_claimed(ctx: &Context, name: &str, id: &Instance) -> anyhow::Result<bool> {
    let found = Api::<NodeClaim>::all(ctx.client.clone())
        .get_metadata_opt(name)
        .await?;
    let claim = found.map(|found| NodeClaim {
        metadata: found.metadata,
        ..NodeClaim::default()
    });
    Ok(claim.is_some_and(|claim| match id {
        Instance::Machine(id) => owns(&claim, id),
        Instance::Vm(_) => owns_vm(&claim),
    }))
}

fn node_of(ctx: &Context, machine: &Machine) -> Option<Arc<Node>> {
    let by_id = machine
        .provider_id
        .as_ref()
        .and_then(|id| ctx.cluster.nodes_of(id).into_iter().next());
    by_id.or_else(|| ctx.cluster.nodes.get(machine.node_name.as_ref()?))
}

async fn remove_strays(ctx: &Context, listing: &Listing) {
    let has_claim = |node: &Node| ctx.cluster.claim_of(node).is_some();
    for node in strays(
        &ctx.cluster.nodes.all(),
        &listing.pool,
        &listing.machines,
        listing.started,
        has_claim,
    ) {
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
    }
}

//! Gathers what a decision reads. It also tells the provider what the claim needs of Azure, which
//! follows from the claim's state alone and may be repeated at will.

use anyhow::{Context as _, ensure};
use jiff::Timestamp;
use k8s_openapi::api::core::v1 as core;
use kube::{Api, ResourceExt};
use tokio::time::Instant;

use super::attempts::Attempts;
use super::controller::ClaimController;
use super::decide::{ClaimState, Observed, Obstacle, Preparation, has_finalizer};
use super::{drain, offer};
use crate::api::conditions::{LAUNCHED, REGISTERED};
use crate::api::record::{self, Record};
use crate::api::{NodeClaim, annotations};
use crate::azure::{MachineId, PoolId, VmId};
use crate::cluster::write;
use crate::controllers::Context;
use crate::controllers::garbage::decide::has_workload;
use crate::provider;
use crate::provider::{Instance, InstanceStatus, Origin, template};
use crate::telemetry::TraceContext;

/// `claim` is `stored` with the progress that could not be stored yet.
pub(super) async fn observe(
    controller: &ClaimController,
    claim: &NodeClaim,
    stored: &NodeClaim,
    attempts: &Attempts,
    now: Timestamp,
) -> anyhow::Result<Observed> {
    let (ctx, state, began) = (&*controller.ctx, ClaimState::of(claim), Instant::now());
    let mut seen = Observed {
        instance: instance(&ctx.machines_pool, claim).map_err(|error| format!("{error:#}")),
        machine: InstanceStatus::default(),
        provider_id: None,
        obstacle: None,
        preparation: None,
        expected: None,
        is_unneeded: ctx.shared.demand.is_unneeded(&claim.name_any()),
        nodes: Vec::new(),
        booting: None,
        node_is_gone: false,
        has_workload: false,
        had_pod: None,
        pool: claim.pool().and_then(|name| ctx.cluster.pools.get(name)),
        crds: None,
        volumes: None,
        is_matchable: stored.provider_id().is_some() && stored.conditions().is_true(LAUNCHED),
        failures: attempts.failures(),
        drain: attempts.pass.drain.clone(),
        nodes_released: attempts.pass.nodes_released,
        new_trace: TraceContext::start(),
    };
    if let Ok(instance) = seen.instance.clone() {
        let refusal = match state {
            ClaimState::Unprepared => offer::unknown_fields(ctx, claim).await,
            _ => None,
        };
        ask_provider(ctx, claim, state, &instance, refusal, &mut seen, now);
    }
    find_nodes(controller, claim, &mut seen);
    if let Ok(instance) = seen.instance.clone() {
        watch_machine(ctx, claim, state, &instance, &mut seen);
    }
    let accepted = seen.machine.times.accepted.is_some()
        || matches!(seen.machine.state, provider::InstanceState::Present(_));
    if state == ClaimState::Launching && (accepted || seen.provider_id.is_some()) {
        seen.expected = offer::expected(ctx, claim);
    }

    let node = seen.nodes.first().or(seen.booting.as_ref()).cloned();
    let is_leaving = matches!(
        state,
        ClaimState::GivenUp | ClaimState::Deleted | ClaimState::Draining
    );
    if is_leaving {
        seen.had_pod = ctx.shared.used.had_pod(claim, seen.pool.as_deref());
    }
    if let Some(node) = node.filter(|_| is_leaving || !seen.failures.is_empty()) {
        seen.has_workload = has_workload(&ctx.cluster.pods_on(&node.name), now);
        // After a refusal the machine may go without a drain, so the cache is checked against the API server.
        if is_leaving && !seen.has_workload && !seen.failures.is_empty() {
            seen.has_workload = has_workload(&drain::live_pods(ctx, &node).await?, now);
        }
        seen.volumes = drain::volumes(ctx, &node);
        if state == ClaimState::Deleted && !Record::read(claim.annotations()).is_given_up() {
            seen.crds = Some(match controller.crds.read(&ctx.client, began).await {
                Ok(crds) => Ok(crds),
                Err(error) => Err(write::refusal(&error).ok_or(error)?),
            });
        }
    }
    // Our view may lag, so the API server is asked before a claim is deleted for want of a Node.
    if let (ClaimState::Initializing | ClaimState::Ready, [], Some(name)) =
        (state, &seen.nodes[..], claim.node_name())
    {
        let nodes = Api::<core::Node>::all(ctx.client.clone());
        seen.node_is_gone = nodes.get_metadata_opt(name).await?.is_none();
    }
    Ok(seen)
}

/// What the claim has, or would have, in Azure: by the ID written on it, if there is one.
pub(super) fn instance(today: &PoolId, claim: &NodeClaim) -> anyhow::Result<Instance> {
    let Some(written) = claim.annotation(annotations::MACHINE_ID) else {
        // Another cloud's provider ID names nothing that could leak here, so it must not hold the claim.
        let is_azures = |id: &&str| id.to_ascii_lowercase().starts_with("azure:");
        return Ok(match claim.provider_id().filter(is_azures) {
            Some(_) => Instance::of(claim).context("the claim's provider ID names no plain VM")?,
            None => Instance::Machine(today.machine(&template::name(&claim.name_any()))?),
        });
    };
    let id: MachineId = written
        .parse()
        .with_context(|| format!("reading {}", annotations::MACHINE_ID))?;
    // This happens when claims are restored from a backup of a cluster that still runs.
    ensure!(
        id.pool().cluster() == today.cluster(),
        "machine {id} belongs to another cluster"
    );
    Ok(Instance::Machine(id))
}

pub(super) fn origin(ctx: &Context, claim: &NodeClaim) -> Origin {
    let name = claim.name_any();
    let trace = match claim.is_deleting() {
        true => record::REMOVAL_TRACEPARENT,
        false => record::TRACEPARENT,
    };
    Origin {
        fresh: ctx.shared.fresh_claims.contains(&name),
        claim: name,
        uid: claim.uid().unwrap_or_default(),
        trace: claim.annotation(trace).and_then(TraceContext::parse),
    }
}

fn ask_provider(
    ctx: &Context,
    claim: &NodeClaim,
    state: ClaimState,
    instance: &Instance,
    refusal: Option<Obstacle>,
    seen: &mut Observed,
    now: Timestamp,
) {
    let (provider, origin) = (&ctx.provider, origin(ctx, claim));
    match (state, instance) {
        (ClaimState::Released, _) => {}
        (ClaimState::Deleting, _) => seen.machine = provider.delete(instance, &origin),
        (
            ClaimState::GivenUp | ClaimState::Deleted | ClaimState::Draining,
            Instance::Machine(id),
        ) => {
            seen.machine = provider.status_for(id, &origin);
            // A create that has not left must not do so while the claim's writes are under way.
            if matches!(seen.machine.state, provider::InstanceState::Queued { .. })
                && claim.provider_id().is_none()
            {
                seen.machine = provider.delete(instance, &origin);
            }
        }
        (_, Instance::Vm(id)) => seen.machine = provider.track(id, &origin),
        (ClaimState::Unprepared, Instance::Machine(id)) => {
            look_for(ctx, claim, id, refusal, seen, now)
        }
        (_, Instance::Machine(id)) => (seen.machine, seen.obstacle) = launch(ctx, claim, id, now),
    }
}

/// Until the machine has been identified the create is repeated, which the provider makes harmless.
fn launch(
    ctx: &Context,
    claim: &NodeClaim,
    id: &MachineId,
    now: Timestamp,
) -> (InstanceStatus, Option<Obstacle>) {
    let (provider, origin) = (&ctx.provider, origin(ctx, claim));
    if claim.provider_id().is_some() || Record::read(claim.annotations()).prepared.is_none() {
        return (provider.track(id, &origin), None);
    }
    // A create already on its way is not called off because its class has changed since.
    let status = provider.status_for(id, &origin);
    if status.times.queued.is_some() || !has_finalizer(claim) {
        return (status, None);
    }
    match offer::machine_spec(ctx, claim, now) {
        Ok(spec) => (provider.create(id, spec, &origin), None),
        // A machine that Azure has taken is followed even while its create cannot be built.
        Err(obstacle @ Obstacle::NotYet(_)) if !claim.conditions().is_true(LAUNCHED) => {
            (InstanceStatus::default(), Some(obstacle))
        }
        Err(obstacle) => (provider.track(id, &origin), Some(obstacle)),
    }
}

/// Karpenter annotates a claim only after its PUT, so an unprepared one may have a machine or, if
/// it is a pool's, a plain VM. Either is taken as it is. Only a claim with neither gets an offering,
/// or else the `refusal` of its unknown fields.
fn look_for(
    ctx: &Context,
    claim: &NodeClaim,
    id: &MachineId,
    refusal: Option<Obstacle>,
    seen: &mut Observed,
    now: Timestamp,
) {
    let (provider, origin) = (&ctx.provider, origin(ctx, claim));
    let status = provider.track(id, &origin);
    let prepared = match &status.state {
        provider::InstanceState::Present(machine) => offer::describe(ctx, claim, machine),
        provider::InstanceState::Gone => match plain_vm(ctx, claim) {
            Err(obstacle) => Err(obstacle),
            Ok(None) => refusal
                .map_or_else(|| offer::choose(ctx, claim, now), Err)
                .inspect(|_| {
                    // The provider forgets the lookup, so that the create starts afresh.
                    provider.forget(id, &origin);
                }),
            Ok(Some(status)) => {
                let provider::InstanceState::Present(vm) = &status.state else {
                    return seen.machine = status;
                };
                let described = offer::describe(ctx, claim, vm);
                if described.is_ok() {
                    seen.machine = status;
                }
                described.map(|it| Preparation {
                    offering: None,
                    ..it
                })
            }
        },
        _ => return seen.machine = status,
    };
    match prepared {
        Ok(preparation) => seen.preparation = Some(preparation),
        Err(obstacle) => seen.obstacle = Some(obstacle),
    }
}

/// What is known of the plain VM that is named after the claim; `None` once there surely is none.
fn plain_vm(ctx: &Context, claim: &NodeClaim) -> Result<Option<InstanceStatus>, Obstacle> {
    if claim.pool().is_none() {
        return Ok(None);
    }
    let (provider, name) = (&ctx.provider, claim.name_any());
    let group = provider.node_group();
    let group = group.ok_or_else(|| Obstacle::NotYet(ctx.why_no_market()))?;
    let Ok(id) = group.vm(&format!("{}{name}", VmId::PREFIX)) else {
        return Ok(None);
    };
    let status = provider.track(&id, &origin(ctx, claim));
    // Without the right to read VMs there is none of ours to find.
    let forbidden = status
        .error
        .as_ref()
        .is_some_and(|it| it.status == Some(403));
    if status.state == provider::InstanceState::Gone || forbidden {
        provider.forget(&id, &origin(ctx, claim));
        return Ok(None);
    }
    Ok(Some(status))
}

/// A Node registers before it has a provider ID, and can bring one that Azure left out.
fn find_nodes(controller: &ClaimController, claim: &NodeClaim, seen: &mut Observed) {
    let cluster = &controller.ctx.cluster;
    let machine = match &seen.machine.state {
        provider::InstanceState::Present(machine) => Some(machine),
        _ => None,
    };
    let known = claim.provider_id().map(str::to_owned);
    seen.provider_id = known.or_else(|| machine?.provider_id.clone());
    if let Some(id) = &seen.provider_id {
        seen.nodes = cluster.nodes_of(id);
    }
    if let Some(node) = seen.nodes.first() {
        controller.awaited.lock().remove(&node.name);
        return;
    }
    // AKS names a Node after its VM.
    let of_vm = || {
        Some(
            seen.provider_id
                .as_ref()?
                .rsplit('/')
                .next()?
                .to_lowercase(),
        )
    };
    let Some(name) = machine.and_then(|it| it.node_name.clone()).or_else(of_vm) else {
        return;
    };
    (controller.awaited.lock()).insert(name.clone(), claim.name_any());
    let Some(node) = cluster.nodes.get(&name) else {
        return;
    };
    match (&node.provider_id, &seen.provider_id) {
        (None, _) => seen.booting = Some(node),
        (Some(id), None) => {
            (seen.provider_id, seen.nodes) = (Some(id.clone()), cluster.nodes_of(id))
        }
        (Some(_), Some(_)) => {}
    }
}

/// Tells the provider how closely to watch: not once the Node has come, and again if it fails.
fn watch_machine(
    ctx: &Context,
    claim: &NodeClaim,
    state: ClaimState,
    instance: &Instance,
    seen: &mut Observed,
) {
    let silent = !seen.nodes.iter().any(|node| node.is_ready());
    let is_leaving = matches!(
        state,
        ClaimState::GivenUp | ClaimState::Deleted | ClaimState::Draining
    );
    if is_leaving && silent && !seen.nodes.is_empty() {
        seen.machine = ctx.provider.track(instance, &origin(ctx, claim));
        ctx.provider.request_read(instance);
    }
    match instance {
        Instance::Machine(id) if !seen.nodes.is_empty() => {
            ctx.provider.joined(id);
            if silent && state == ClaimState::Ready {
                ctx.provider.request_read(id);
            }
        }
        Instance::Vm(_)
            if silent
                && claim.conditions().is_true(REGISTERED)
                && state != ClaimState::Deleting =>
        {
            ctx.provider.request_read(instance)
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::azure::ClusterId;

    #[test]
    fn only_a_provider_id_of_azures_can_hold_a_claim() -> anyhow::Result<()> {
        let pool = ClusterId::new("s", "g", "c")?.pool("windlass")?;
        let compute = "azure:///subscriptions/s/resourceGroups/g/providers/Microsoft.Compute";
        for (provider_id, expected) in [
            (None, Some("lone")),
            (Some("Provider:///AZ/i-0123".into()), Some("lone")),
            (
                Some(format!("{compute}/virtualMachines/aks-lone")),
                Some("aks-lone"),
            ),
            (
                Some(format!(
                    "{compute}/virtualMachineScaleSets/a/virtualMachines/0"
                )),
                None,
            ),
            (Some("Azure://damaged".into()), None),
        ] {
            let mut claim = NodeClaim::default();
            claim.metadata.name = Some("lone".into());
            claim.status.get_or_insert_default().provider_id = provider_id;
            let found = instance(&pool, &claim).ok();
            assert_eq!(found.as_ref().map(Instance::name), expected, "{claim:?}");
        }
        Ok(())
    }
}

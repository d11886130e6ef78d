//! The NodeClaim controller: launches, registers and terminates each claim.
//! [`decide`] has its states on one page.
//!
//! A pass never waits for Azure. It tells the provider what the claim needs, writes down what the
//! provider knows, and is run again when that changes.

mod attempts;
pub(super) mod ceilings;
mod controller;
pub mod decide;
pub mod drain;
pub(super) mod fresh;
mod observe;
mod offer;
mod reconcile;
mod requests;
pub mod tags;

use std::sync::Arc;

use futures::StreamExt;
use kube::ResourceExt;
use parking_lot::Mutex;

use self::controller::ClaimController;
use self::observe::{instance, origin};
pub use self::requests::{WRITES_AT_ONCE, create, new_name, remove};
use super::{Context, crds};
use crate::api::NodeClaim;
use crate::cluster::queue::{Queue, ReconcileResult};
use crate::cluster::{Change, Cluster};
use crate::model::Node;
use crate::provider::{Instance, InstanceState};

const AT_ONCE: usize = 24;

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let queue = Queue::new("nodeclaim");
    let controller = Arc::new(ClaimController {
        ctx: ctx.clone(),
        queue: queue.clone(),
        attempts: Mutex::default(),
        awaited: Mutex::default(),
        crds: crds::CrdReader::default(),
    });
    let listener = controller.clone();
    ctx.cluster
        .on_change(move |cluster, change| listener.notice(cluster, change));
    let machines = ctx
        .provider
        .changes()
        .for_each(async |name| controller.notice_machine(name));
    ctx.cluster
        .claims
        .all()
        .iter()
        .for_each(|claim| queue.add(claim.name_any()));
    let mut unneeded = ctx.shared.demand.unneeded_claims();
    let plans = async {
        while unneeded.changed().await.is_ok() {
            let names = unneeded.borrow_and_update().clone();
            names
                .into_iter()
                .for_each(|name| controller.queue.add_first(name));
        }
    };
    tokio::select! {
        () = plans => anyhow::bail!("planning stopped reporting"),
        () = machines => anyhow::bail!("the provider stopped reporting"),
        ended = queue.run(AT_ONCE, |name| controller.clone().reconcile(name)) => ended,
    }
}

impl ClaimController {
    async fn reconcile(self: Arc<Self>, name: String) -> ReconcileResult {
        let claim = self.ctx.cluster.claims.get(&name);
        let Some(claim) = claim.filter(|claim| claim.spec.node_class_ref.is_ours()) else {
            return Ok(None);
        };
        let uid = claim.uid().unwrap_or_default();
        let attempts = self.attempts.lock().entry(uid).or_default().clone();
        let outcome = reconcile::reconcile(&self, &claim, &mut *attempts.lock().await).await;
        // The claim may have gone, and been forgotten, before this pass stored its attempts.
        if self.ctx.cluster.claims.get(&name).is_none() {
            self.forget_passes(&claim);
        }
        outcome
    }

    /// Queues a claim whose machine has changed. One list from Azure changes many at once, so the
    /// few that have failed go first.
    fn notice_machine(&self, name: String) {
        let claim = self.ctx.cluster.claims.get(&name);
        let instance = claim.and_then(|claim| Instance::of(&claim));
        match instance.is_some_and(|it| has_failed(&self.ctx.provider.status(&it).state)) {
            true => self.queue.add_first(name),
            false => self.queue.add(name),
        }
    }

    fn notice(&self, cluster: &Cluster, change: &Change) {
        match change {
            Change::Claim(delta) => {
                if let Some(old) = &delta.old
                    && delta
                        .new
                        .as_ref()
                        .is_none_or(|new| new.metadata.uid != old.metadata.uid)
                {
                    self.forget(old);
                }
                let Some(claim) = &delta.new else { return };
                if delta.old.is_none() {
                    self.recall(claim);
                }
                match is_urgent(delta.old.as_deref(), claim) {
                    true => self.queue.add_first(claim.name_any()),
                    false => self.queue.add(claim.name_any()),
                }
            }
            Change::Node(delta) => delta
                .latest()
                .into_iter()
                .for_each(|node| self.notice_node(cluster, node)),
            Change::Pod(delta) => self.queue_if_draining(
                cluster,
                delta.latest().and_then(|pod| pod.node_name.as_deref()),
            ),
            Change::Attachment(delta) => {
                self.queue_if_draining(cluster, delta.latest().map(|it| &*it.node_name))
            }
            // Restored claims may have been waiting for their pool.
            Change::Pool(delta) if delta.old.is_none() => {
                let pool = delta.latest().map(|pool| pool.name_any());
                let claims = cluster.claims.all().into_iter();
                let own = claims.filter(|claim| claim.pool() == pool.as_deref());
                own.for_each(|claim| self.queue.add(claim.name_any()));
            }
            _ => {}
        }
    }

    fn notice_node(&self, cluster: &Cluster, node: &Node) {
        let claim = cluster.claim_of(node).map(|claim| claim.name_any());
        match claim.or_else(|| self.awaited.lock().get(&node.name).cloned()) {
            Some(name) => self.queue.add(name),
            None if node.has_taint(crate::api::taints::UNREGISTERED)
                || node.label(crate::api::labels::NODEPOOL).is_some() =>
            {
                node.provider_id
                    .iter()
                    .for_each(|id| self.ctx.provider.node_appeared(id));
            }
            None => {}
        }
    }

    fn queue_if_draining(&self, cluster: &Cluster, node: Option<&str>) {
        let claim = node.and_then(|name| cluster.claim_of(&*cluster.nodes.get(name)?));
        if let Some(claim) = claim.filter(|claim| claim.is_deleting()) {
            self.queue.add(claim.name_any());
        }
    }

    /// Has the provider follow the claim's machine again. A claim also leaves the cache when it
    /// cannot be read, and then may come back.
    fn recall(&self, claim: &NodeClaim) {
        if let Ok(Instance::Machine(id)) = instance(&self.ctx.machines_pool, claim) {
            self.ctx.provider.recall(&id, &origin(&self.ctx, claim));
        }
    }

    fn forget(&self, claim: &NodeClaim) {
        if let Ok(instance) = instance(&self.ctx.machines_pool, claim) {
            self.ctx
                .provider
                .forget(&instance, &origin(&self.ctx, claim));
        }
        self.ctx.shared.fresh_claims.release(&claim.name_any());
        self.forget_passes(claim);
    }

    fn forget_passes(&self, claim: &NodeClaim) {
        let name = claim.name_any();
        self.attempts
            .lock()
            .remove(&claim.uid().unwrap_or_default());
        self.awaited.lock().retain(|_, waiting| *waiting != name);
    }
}

fn has_failed(state: &InstanceState) -> bool {
    match state {
        InstanceState::Refused(_) => true,
        InstanceState::Present(machine) => machine.state.is_failure(),
        _ => false,
    }
}

/// In a burst, a create must not wait behind the status writes of the others. Nor must the delete
/// of a launch that failed or was called off.
fn is_urgent(old: Option<&NodeClaim>, new: &NodeClaim) -> bool {
    old.is_none() || (new.is_deleting() && new.node_name().is_none())
}

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
    use serde_json::json;

    use super::*;
    use crate::api::Reason;
    use crate::azure::{Failure, Machine};

    #[test]
    fn creates_and_failed_launches_go_ahead_of_status_writes() {
        let read = |state| {
            let machine = json!({"name": "a", "properties": {"provisioningState": state}});
            has_failed(&InstanceState::Present(Arc::new(Machine::from(machine))))
        };
        assert_eq!(
            ["Failed", "Creating", "Succeeded"].map(read),
            [true, false, false]
        );
        let refusal = Failure::local(Reason::SubnetFull, "full");
        assert!(has_failed(&InstanceState::Refused(refusal.into())));

        let (old, mut new) = (NodeClaim::default(), NodeClaim::default());
        assert!(is_urgent(None, &new) && !is_urgent(Some(&old), &new));
        new.metadata.deletion_timestamp = Some(Time(jiff::Timestamp::UNIX_EPOCH));
        assert!(is_urgent(Some(&old), &new));
        new.status.get_or_insert_default().node_name = Some("drains-first".into());
        assert!(!is_urgent(Some(&old), &new));
    }
}

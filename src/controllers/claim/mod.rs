//! A claim's life: launch, join, terminate.
//!
//! A pass never waits for Azure. It tells the fleet what the claim needs, writes down what the
//! fleet knows, and is run again when that changes.

mod fail;
mod inherit;
mod join;
mod launch;
mod pass;
mod plain;
mod prepare;
mod terminate;

use std::collections::HashMap;
use std::sync::Arc;

use futures::StreamExt;
use kube::ResourceExt;
use parking_lot::Mutex;

use self::pass::Pass;
pub use self::prepare::{create, new_name, remove};
use super::Context;
use super::drain::Draining;
use super::queue::{Outcome, Queue};
use crate::api::NodeClaim;
use crate::cluster::{Change, Cluster};
use crate::fleet::{Instance, State};
use crate::plan::model::Node;

const AT_ONCE: usize = 24;

struct Controller {
    ctx: Arc<Context>,
    queue: Queue,
    /// Drains under way, by claim UID.
    drains: Mutex<HashMap<String, Draining>>,
    /// Claims that wait for a Node known only by name, by that name.
    awaited: Mutex<HashMap<String, String>>,
}

pub async fn run(ctx: Arc<Context>) -> anyhow::Result<()> {
    let queue = Queue::new("nodeclaim");
    let controller = Arc::new(Controller {
        ctx: ctx.clone(),
        queue: queue.clone(),
        drains: Mutex::default(),
        awaited: Mutex::default(),
    });
    let listener = controller.clone();
    ctx.cluster
        .on_change(move |cluster, change| listener.notice(cluster, change));
    let news = ctx
        .fleet
        .changes()
        .for_each(async |name| controller.hear(name));
    ctx.cluster
        .claims
        .all()
        .iter()
        .for_each(|claim| queue.add(claim.name_any()));
    tokio::select! {
        () = news => anyhow::bail!("the fleet stopped reporting"),
        ended = queue.run(AT_ONCE, |name| controller.clone().reconcile(name)) => ended,
    }
}

impl Controller {
    async fn reconcile(self: Arc<Self>, name: String) -> Outcome {
        let claim = self.ctx.cluster.claims.get(&name);
        let Some(claim) = claim.filter(|claim| claim.spec.node_class_ref.is_ours()) else {
            return Ok(None);
        };
        let mut pass = Pass::new(&self, &claim);
        pass.sort_inheritance();
        if claim.is_deleting() {
            pass.terminate().await?;
        } else {
            pass.launch().await?;
        }
        pass.commit().await?;
        Ok(pass.again())
    }

    /// A list brings news of every claim at once. Its few failures go ahead of all those writes.
    fn hear(&self, name: String) {
        let claim = self.ctx.cluster.claims.get(&name);
        let instance = claim.and_then(|claim| Instance::of(&claim));
        match instance.is_some_and(|it| has_failed(&self.ctx.fleet.status_of(&it).state)) {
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
            Change::Pod(delta) => self.nudge_drain(
                cluster,
                delta.latest().and_then(|pod| pod.node_name.as_deref()),
            ),
            Change::Attachment(delta) => {
                self.nudge_drain(cluster, delta.latest().map(|it| &*it.node_name))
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
                    .for_each(|id| self.ctx.fleet.node_appeared(id));
            }
            None => {}
        }
    }

    fn nudge_drain(&self, cluster: &Cluster, node: Option<&str>) {
        let claim = node.and_then(|name| cluster.claim_of(&*cluster.nodes.get(name)?));
        if let Some(claim) = claim.filter(|claim| claim.is_deleting()) {
            self.queue.add(claim.name_any());
        }
    }

    /// A claim also leaves the view when it cannot be read, and then may come back.
    fn recall(&self, claim: &NodeClaim) {
        let pass = Pass::new(self, claim);
        if let Ok(Instance::Machine(id)) = pass.instance() {
            self.ctx.fleet.recall(&id, &pass.origin());
        }
    }

    fn forget(&self, claim: &NodeClaim) {
        let (pass, name) = (Pass::new(self, claim), claim.name_any());
        if let Ok(instance) = pass.instance() {
            self.ctx.fleet.let_go(&instance, &pass.origin());
        }
        self.ctx.memory.fresh.lock().remove(&name);
        self.drains.lock().remove(&claim.uid().unwrap_or_default());
        self.awaited.lock().retain(|_, waiting| *waiting != name);
    }
}

fn has_failed(state: &State) -> bool {
    match state {
        State::Refused(_) => true,
        State::Present(machine) => machine.state.is_failure(),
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
            has_failed(&State::Present(Arc::new(Machine::from(machine))))
        };
        assert_eq!(
            ["Failed", "Creating", "Succeeded"].map(read),
            [true, false, false]
        );
        let refusal = Failure::local(Reason::SubnetFull, "full");
        assert!(has_failed(&State::Refused(refusal.into())));

        let (old, mut new) = (NodeClaim::default(), NodeClaim::default());
        assert!(is_urgent(None, &new) && !is_urgent(Some(&old), &new));
        new.metadata.deletion_timestamp = Some(Time(jiff::Timestamp::UNIX_EPOCH));
        assert!(is_urgent(Some(&old), &new));
        new.status.get_or_insert_default().node_name = Some("drains-first".into());
        assert!(!is_urgent(Some(&old), &new));
    }
}

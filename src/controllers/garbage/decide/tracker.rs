//! Follows orphans and stray Nodes from pass to pass, and applies the rules of [`super::decide`]
//! to them all. No await, no clock, no lock.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::{Crds, Orphan, OrphanAction, has_workload, is_old, owns, owns_vm, rebuild, strays};
use crate::api::period::after;
use crate::api::{NodeClaim, NodePool, annotations, labels};
use crate::azure::{Machine, ProvisioningState, VmId};
use crate::catalog::machine::POOL_TAG;
use crate::model::{Node, Pauses, Pod};
use crate::provider::{Instance, Listing, template};

/// A machine or plain VM, with the start of the list that showed it.
pub type ListedMachine<'a> = (Instance, &'a Arc<Machine>, Timestamp);

/// What else is known of a listed machine that has no claim of the name in its tag.
pub struct MachineTies {
    /// The provider has seen it go since the list began.
    pub is_gone: bool,
    pub node: Option<Arc<Node>>,
    pub node_has_claim: bool,
}

/// A machine without a claim.
pub struct Unclaimed {
    pub machine: Arc<Machine>,
    pub node: Option<Arc<Node>>,
    pub removal: RemovalStage,
    first_seen: Timestamp,
    /// The start of the time in which its claim may be restored.
    waiting_since: Timestamp,
}

#[derive(Clone, Copy, PartialEq)]
pub enum RemovalStage {
    NotBegun,
    Draining,
    Deleting,
}

pub struct Observed<'a> {
    /// `None` if they cannot be read.
    pub crds: Option<Crds>,
    pub pools: &'a [Arc<NodePool>],
    pub pauses: &'a Pauses,
    pub claim_exists: &'a dyn Fn(&str) -> bool,
    pub pods_on: &'a dyn Fn(&str) -> Vec<Arc<Pod>>,
    pub grace_period: Duration,
    pub ready_limit: usize,
}

pub struct Decision {
    /// One for each of [`OrphanTracker::unclaimed`], in its order.
    pub actions: Vec<OrphanAction>,
    /// How many orphans are older than the grace period.
    pub old: usize,
    pub working: usize,
    /// More are working than the limit allows, so those are all left alone.
    pub halted: bool,
}

#[derive(Default)]
pub struct OrphanTracker {
    pub unclaimed: BTreeMap<Instance, Unclaimed>,
    /// When each collected machine was seen gone. Lists begun earlier still show it.
    collected: HashMap<Instance, Timestamp>,
    /// By UID, the start of the first list that lacked each stray Node's machine.
    strays: HashMap<String, Timestamp>,
}

impl OrphanTracker {
    /// Updates the set of machines without a claim. `claim` finds a claim by name. `ties` is asked
    /// only about the few machines that the claim in their tag does not own.
    pub fn find(
        &mut self,
        listed: Vec<ListedMachine>,
        claim: impl Fn(&str) -> Option<Arc<NodeClaim>>,
        ties: impl Fn(&Instance, &Machine) -> MachineTies,
        now: Timestamp,
    ) {
        let mut known = std::mem::take(&mut self.unclaimed);
        let collected = std::mem::take(&mut self.collected);
        for (id, machine, started) in listed {
            if let Some(gone) = collected.get(&id).filter(|gone| started <= **gone) {
                self.collected.insert(id, *gone);
                continue;
            }
            let Some(name) = claim_name(&id, machine) else {
                continue;
            };
            if claim(name).is_some_and(|claim| is_owner(&claim, &id))
                || machine.state == ProvisioningState::Deleting
            {
                continue;
            }
            let ties = ties(&id, machine);
            // The list may be older than the removal of a claim that took its machine with it.
            if ties.is_gone {
                continue;
            }
            // A replaced tag does not part a machine from the claim that names it or has its Node.
            let namesake = claim(id.name()).and_then(|claim| Instance::of(&claim));
            if namesake.as_ref() == Some(&id) || ties.node_has_claim {
                continue;
            }
            let mut found = known.remove(&id).unwrap_or_else(|| Unclaimed {
                machine: machine.clone(),
                node: None,
                first_seen: now,
                waiting_since: now,
                removal: RemovalStage::NotBegun,
            });
            (found.machine, found.node) = (machine.clone(), ties.node);
            self.unclaimed.insert(id, found);
        }
        // A machine that is being deleted drops out of the lists before it is gone.
        let deleting = known
            .into_iter()
            .filter(|(_, it)| it.removal == RemovalStage::Deleting);
        self.unclaimed.extend(deleting);
    }

    /// What to do with each machine that [`Self::find`] has found.
    pub fn decide(&mut self, seen: &Observed, now: Timestamp) -> Decision {
        let orphans = self.unclaimed.iter().map(|(id, it)| {
            let node = it.node.as_deref();
            let name = claim_name(id, &it.machine).unwrap_or_default();
            let label = node.and_then(|node| node.label(labels::NODEPOOL));
            let mut pools = seen.pools.iter().map(|pool| &**pool);
            Orphan {
                node,
                has_workload: node.is_some_and(|it| has_workload(&(seen.pods_on)(&it.name), now)),
                is_paused: (seen.pauses.of_pool(label.or(it.machine.tag(POOL_TAG)), now)).is_some(),
                vm_deleted: it.machine.vm_deleted,
                is_old: is_old(&it.machine, it.first_seen, seen.grace_period, now),
                restore_until: after(it.waiting_since, seen.grace_period),
                pool: pools.find(|it| it.metadata.name.as_deref() == label && !it.is_deleting()),
                can_be_claimed: !(seen.claim_exists)(name)
                    && (matches!(id, Instance::Vm(_)) || template::name(name) == id.name()),
            }
        });
        let orphans = orphans.collect_vec();
        let working = orphans.iter().filter(|orphan| orphan.is_working()).count();
        let halted = working > seen.ready_limit;
        let actions =
            (orphans.iter().zip(self.unclaimed.values())).map(|(orphan, it)| match it.removal {
                RemovalStage::NotBegun => orphan.action(seen.crds.as_ref(), halted, now),
                RemovalStage::Draining | RemovalStage::Deleting => OrphanAction::Remove,
            });
        let decision = Decision {
            actions: actions.collect(),
            old: orphans.iter().filter(|orphan| orphan.is_old).count(),
            working,
            halted,
        };
        // A restore takes time. The last few claims get their whole grace period once the rest are back.
        if halted || seen.crds.is_none_or(|crds| crds.missing() > 0) {
            self.unclaimed
                .values_mut()
                .for_each(|it| it.waiting_since = now);
        }
        decision
    }

    pub fn note_collected(&mut self, id: Instance, now: Timestamp) {
        self.unclaimed.remove(&id);
        self.collected.insert(id, now);
    }

    /// The stray Nodes that may be removed now.
    pub fn proven_strays(
        &mut self,
        nodes: &[Arc<Node>],
        claims: &[Arc<NodeClaim>],
        listings: &[&Listing],
    ) -> Vec<Arc<Node>> {
        let (earlier, mut proven) = (std::mem::take(&mut self.strays), Vec::new());
        for Listing {
            pool,
            started,
            machines,
        } in listings
        {
            for node in strays(nodes, claims, pool, machines, *started) {
                let first = earlier.get(&node.uid).unwrap_or(started);
                self.strays.insert(node.uid.clone(), *first);
                // A list may skip a row, so it takes two to remove a Node that has had pods.
                if first < started || !node.is_registered() {
                    proven.push(node);
                }
            }
        }
        proven
    }
}

impl Unclaimed {
    /// Whether its Node must be drained before the machine is deleted. A Node that is not Ready may
    /// only be cut off, so only a missing VM excuses the drain.
    pub fn needs_drain(&self, node: &Node) -> bool {
        node.is_ready() || !self.machine.vm_deleted
    }
}

/// The claim with which an orphan is adopted; `None` if the one saved on its Node cannot be read.
pub fn new_claim(
    id: &Instance,
    name: &str,
    node: &Node,
    pool: Option<&NodePool>,
    action: OrphanAction,
) -> Option<NodeClaim> {
    let machine = match id {
        Instance::Machine(id) => Some(id),
        Instance::Vm(_) => None,
    };
    let mut claim = rebuild(name, machine, node, pool)?;
    if action == OrphanAction::Replace {
        let why = "the node's claim was lost, and was not restored in time";
        claim
            .annotations_mut()
            .insert(annotations::REPLACE.into(), why.into());
    }
    Some(claim)
}

/// The claim that a machine is tagged for, or that a plain VM is named after.
pub fn claim_name<'a>(id: &Instance, machine: &'a Machine) -> Option<&'a str> {
    match id {
        Instance::Machine(_) => machine.claim(),
        Instance::Vm(_) => machine.name.strip_prefix(VmId::PREFIX),
    }
}

pub fn is_owner(claim: &NodeClaim, id: &Instance) -> bool {
    match id {
        Instance::Machine(id) => owns(claim, id),
        Instance::Vm(_) => owns_vm(claim),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::azure::PoolId;
    use crate::catalog::machine::CLAIM_TAG;

    const POOL: &str = "/subscriptions/00000000-0000-0000-0000-000000000000/resourceGroups/g/providers/Microsoft.ContainerService/managedClusters/c/agentPools/m";

    fn at(second: i64) -> Timestamp {
        Timestamp::from_second(second).unwrap()
    }

    /// Shows the tracker a list begun at 10 with one machine, which has no Node, and decides at `now`.
    fn pass(tracker: &mut OrphanTracker, changes: &str, now: i64) -> Vec<OrphanAction> {
        let has = |word| changes.split_whitespace().any(|it| it == word);
        let id = Instance::Machine(POOL.parse::<PoolId>().unwrap().machine("a").unwrap());
        let mut machine = Machine {
            created: Some(at(0)),
            ..Machine::default()
        };
        machine
            .tags
            .extend((!has("untagged")).then(|| (CLAIM_TAG.into(), "a".into())));
        if has("azure-deletes") {
            machine.state = ProvisioningState::Deleting;
        }
        if has("collected") {
            tracker.note_collected(id.clone(), at(20));
        }
        let machine = Arc::new(machine);
        let listed = Vec::from_iter((!has("unlisted")).then_some((id, &machine, at(10))));
        let ties = |_: &Instance, _: &Machine| MachineTies {
            is_gone: has("gone"),
            node: None,
            node_has_claim: has("node-claimed"),
        };
        tracker.find(listed, |_| has("claimed").then(Arc::default), ties, at(now));
        let seen = Observed {
            crds: None,
            pools: &[],
            pauses: &Pauses::default(),
            claim_exists: &|_| has("claimed"),
            pods_on: &|_| Vec::new(),
            grace_period: Duration::from_secs(300),
            ready_limit: 3,
        };
        tracker.decide(&seen, at(now)).actions
    }

    #[test]
    fn only_an_old_tagged_machine_that_nothing_accounts_for_is_removed() {
        let first = |changes, now| pass(&mut OrphanTracker::default(), changes, now);
        assert_eq!(first("", 300), [OrphanAction::Remove]);
        assert!(matches!(first("", 299)[..], [OrphanAction::Wait(_)]));
        for changes in [
            "untagged",
            "claimed",
            "node-claimed",
            "gone",
            "azure-deletes",
            "collected",
        ] {
            assert_eq!(first(changes, 300), [], "{changes}");
        }
    }

    #[test]
    fn a_returning_claim_ends_a_drain_but_a_delete_is_followed_to_its_end() {
        for (stage, changes, goes_on) in [
            (RemovalStage::Draining, "", true),
            (RemovalStage::Draining, "claimed", false),
            (RemovalStage::Draining, "unlisted", false),
            (RemovalStage::Deleting, "unlisted", true),
        ] {
            let mut tracker = OrphanTracker::default();
            pass(&mut tracker, "", 100);
            tracker
                .unclaimed
                .values_mut()
                .for_each(|it| it.removal = stage);
            let expected = Vec::from_iter(goes_on.then_some(OrphanAction::Remove));
            assert_eq!(pass(&mut tracker, changes, 100), expected, "{changes}");
        }
    }
}

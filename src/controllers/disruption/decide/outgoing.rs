//! Keeps pods off the *outgoing* nodes: those that consolidation expects to remove in later moves.
//!
//! kube-scheduler prefers the emptiest node, and that is the likeliest to go next. So without a taint,
//! the pods of each move would be moved again by the next. The taint is only a preference: a pod
//! that fits nowhere else is still bound there, so such a node does not count against a budget.

use std::cell::LazyCell;
use std::collections::HashMap;

use jiff::Timestamp;

use super::active::ActiveMoves;
use super::hold::{Hold, HoldReason};
use super::pass::{DisruptionInputs, DisruptionPass, DisruptionWrite};
use super::view::{ManagedNode, ManagedNodes};
use crate::api::MoveReason::Underutilized;
use crate::api::period::after;
use crate::api::taints;

pub(super) fn hold() -> Hold {
    HoldReason::Outgoing.because(format!(
        "consolidation expects to remove it in a later move, so the taint {} keeps pods away",
        taints::OUTGOING
    ))
}

/// By claim: until when it is outgoing, unless a search renews that.
#[derive(Default)]
pub(super) struct Outgoing(HashMap<String, Timestamp>);

impl Outgoing {
    pub fn has(&self, managed: &ManagedNode) -> bool {
        self.0.contains_key(managed.name)
    }

    pub fn add(&mut self, nodes: &[&ManagedNode], inputs: &DisruptionInputs) {
        let until = after(inputs.now, inputs.settings.replacement_timeout);
        (self.0).extend(nodes.iter().map(|it| (it.name.to_owned(), until)));
    }

    pub fn forget(&mut self, nodes: &[&ManagedNode]) {
        nodes.iter().for_each(|it| _ = self.0.remove(it.name));
    }

    /// Asks for the taint on the outgoing nodes, and for it to be taken off all others that no move
    /// removes. It is put on only while `is_wanted`, which limits the tries of a refused write.
    pub fn taint(
        &mut self,
        view: &ManagedNodes,
        moves: &ActiveMoves,
        is_wanted: bool,
        pass: &mut DisruptionPass,
    ) {
        let (now, budgets) = (view.now, LazyCell::new(|| moves.budgets(view)));
        self.0.retain(|name, until| {
            let may_go = |it: &ManagedNode| {
                it.check_policy(Underutilized).is_ok()
                    && budgets.allow_any(it, Underutilized).is_ok()
                    && it.check_unprotected(Underutilized, now).is_ok()
            };
            now < *until && view.nodes.get(&**name).is_some_and(may_go)
        });
        if let Some(first) = self.0.values().min() {
            pass.recheck(*first, now);
        }
        for managed in view.nodes.values().filter(|it| !it.is_leaving()) {
            let is_outgoing = self.has(managed) || moves.removes(managed.name);
            let is_tainted = managed.node.has_taint(taints::OUTGOING);
            let is_due = match is_outgoing {
                true => !is_tainted && is_wanted && self.has(managed) && !managed.is_marked(),
                false => is_tainted,
            };
            let write = || DisruptionWrite::SetOutgoing(managed.name.into(), is_outgoing);
            pass.writes.extend(is_due.then(write));
        }
    }
}

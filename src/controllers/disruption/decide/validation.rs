//! Validates an active move in each pass: may its old nodes be deleted now, must it wait, or must
//! it be undone?

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::budget_use::Budgets;
use super::history::MoveHistory;
use super::hold::Hold;
use super::moves::Move;
use super::pass::{DisruptionInputs, DisruptionPass, DisruptionWrite};
use super::spot;
use super::stranded::{Pair, bound_pods, plan_evicted};
use super::view::{ManagedNode, ManagedNodes};
use crate::api::MoveReason::{self, Drifted, Empty, Expired, ScaledIn, Stranded, Underutilized};
use crate::api::conditions::{DISRUPTION_REASON, DRIFTED, INITIALIZED};
use crate::api::period::after;
use crate::api::record::Record;
use crate::controllers::nodepool;
use crate::model::Node;
use crate::scheduling::{Plan, RemovalTrial, WhatIf};

/// A move is undone if its nodes cannot be marked within this time.
const MARKING_TIMEOUT: Duration = Duration::from_secs(120);

pub(super) struct Validation<'c, 'a> {
    pub inputs: &'c DisruptionInputs<'a>,
    pub view: &'c ManagedNodes<'a>,
    history: &'c MoveHistory,
    unanswered: &'c HashSet<String>,
    /// This field and the next two are caches, filled on first use.
    has_surplus: HashMap<String, bool>,
    budgets: Option<Budgets<'a>>,
    what_if: Option<WhatIf<'a>>,
}

fn message(hold: Hold) -> String {
    hold.message
}

/// Keeps a move waiting (`Ok(false)`) until `due`, and then fails it with `why`.
fn wait(
    due: Timestamp,
    why: String,
    now: Timestamp,
    pass: &mut DisruptionPass,
) -> Result<bool, String> {
    pass.recheck(due, now);
    if now < due { Ok(false) } else { Err(why) }
}

impl<'c, 'a> Validation<'c, 'a> {
    pub fn new(
        inputs: &'c DisruptionInputs<'a>,
        view: &'c ManagedNodes<'a>,
        history: &'c MoveHistory,
        unanswered: &'c HashSet<String>,
    ) -> Self {
        Self {
            inputs,
            view,
            history,
            unanswered,
            has_surplus: HashMap::new(),
            budgets: None,
            what_if: None,
        }
    }

    /// `Ok(true)` if the old nodes may be deleted now, and `Ok(false)` if the move must wait. An
    /// error says why it must be undone.
    pub fn passes(&mut self, current: &Move, pass: &mut DisruptionPass) -> Result<bool, String> {
        let (view, reason) = (self.view, current.report.method.reason());
        for managed in current.remaining_nodes(view) {
            self.still_wanted(managed, reason)?;
        }
        let ready = self.is_prepared(current, pass)?;
        if !ready || reason == Empty {
            return Ok(ready);
        }
        if reason != ScaledIn {
            self.pods_still_fit(current)?;
        }
        // A drain with a `terminationGracePeriod` ends by overriding PodDisruptionBudgets, so it
        // must not begin while one of them allows no disruption.
        let blocked = current
            .remaining_nodes(view)
            .filter(|managed| managed.claim.spec.termination_grace_period.is_some())
            .filter(|managed| !managed.overrides_pods(reason, view.now))
            .try_for_each(|managed| {
                view.check_evictable(managed, |pdb| pdb.disruptions_allowed <= 0)
            });
        // Earlier moves may have shown meanwhile that a workload does not start on new nodes.
        let mut drifted = current.remaining_nodes(view).filter(|_| reason == Drifted);
        let blocked =
            blocked.and_then(|()| drifted.try_for_each(|it| view.check_workloads_start(it)));
        let due = after(current.began(), self.inputs.settings.replacement_timeout);
        blocked.map_or_else(
            |hold| wait(due, hold.message, view.now, pass),
            |()| Ok(true),
        )
    }

    /// Whether the move's nodes are marked, and all its destinations take pods.
    fn is_prepared(&self, current: &Move, pass: &mut DisruptionPass) -> Result<bool, String> {
        let (mut ready, now) = (current.is_marked(self.view), self.view.now);
        if let Some(since) = current.marks_due.filter(|_| !ready) {
            let due = after(since, MARKING_TIMEOUT);
            wait(due, "its nodes could not be tainted".into(), now, pass)?;
        }
        for name in &current.destinations {
            ready &= self.is_ready(current, name, pass)?;
        }
        Ok(ready)
    }

    /// Validates a relocation, and asks for its eviction once it may. `Ok(true)` if it has ended.
    pub fn relocate(
        &mut self,
        current: &mut Move,
        pass: &mut DisruptionPass,
    ) -> Result<bool, String> {
        let (view, now, settings) = (self.view, self.view.now, &self.inputs.options.settings);
        let managed = current.remaining_nodes(view).next();
        let (Some(it), Some(managed)) = (&current.relocation, managed) else {
            return Ok(true);
        };
        let (uid, key) = (&it.pair.leader.uid, it.pair.leader.key());
        let leader = (managed.pods.iter()).find(|pod| pod.uid == *uid && pod.is_active());
        let Some(&leader) = leader else {
            // The taint stays until the successor has a node, or it could come straight back.
            let asked = it.asked.ok_or_else(|| format!("pod {key} has gone"))?;
            let stopped = after(asked, it.pair.leader.shape.termination_grace);
            let due = after(stopped, settings.overdue_after());
            pass.recheck(due, now);
            let bound = bound_pods(&it.pair.leader.workload(), view.snapshot);
            return Ok(bound >= it.replicas || due <= now);
        };
        let (mut pods, follower) = (view.snapshot.pods.iter(), &it.pair.follower);
        if !pods.any(|pod| pod.uid == follower.uid && pod.needs_node()) {
            return Err(format!("pod {} no longer waits", follower.key()));
        }
        if let Some(asked) = it.asked {
            let refused = format!("the eviction of pod {key} was refused");
            wait(after(asked, settings.binding_patience), refused, now, pass)?;
        }
        let allowed = view.check_leader(managed, leader).and_then(|()| {
            let budgets = (self.budgets).get_or_insert_with(|| Budgets::new(view, |_| false));
            budgets.allow_any(managed, Stranded).map_err(message)
        });
        match allowed {
            // The eviction itself changes its PodDisruptionBudget, maybe before the pod is seen to go.
            Err(_) if it.asked.is_some() => return Ok(false),
            Err(why) => return Err(format!("pod {key} is not evicted: {why}")),
            Ok(()) => {}
        }
        if !self.is_prepared(current, pass)? {
            return Ok(false);
        }
        if !self.has_room(&it.pair) {
            return Err(format!("the room planned for pod {key} has been taken"));
        }
        let evict =
            DisruptionWrite::Evict(managed.name.into(), leader.clone(), managed.judged_pods());
        pass.writes.push(evict);
        if let Some(it) = &mut current.relocation {
            it.asked.get_or_insert(now);
        }
        Ok(false)
    }

    /// Whether a node that is ready now holds both.
    fn has_room(&self, pair: &Pair) -> bool {
        let room = self.inputs.market.and_then(|market| {
            let inputs = (self.inputs, market);
            pair.room(&plan_evicted(
                &[pair],
                std::iter::empty(),
                &Plan::default(),
                inputs,
            ))
        });
        let mut placed = room.iter().flat_map(|room| &room.placed);
        placed
            .any(|it| (it.claim.as_deref()).is_none_or(|claim| self.view.nodes.contains_key(claim)))
    }

    /// Checks that the reason to remove the node still holds, and that nothing now protects it.
    fn still_wanted(&mut self, managed: &ManagedNode, reason: MoveReason) -> Result<(), String> {
        let view = self.view;
        managed
            .check_unprotected(reason, view.now)
            .map_err(message)?;
        self.budgets
            .get_or_insert_with(|| Budgets::new(view, |_| false))
            .allow_any(managed, reason)
            .map_err(message)?;
        match reason {
            Drifted if managed.drift().is_none() => Err("the node is no longer drifted".into()),
            Drifted => self
                .history
                .drift_stops
                .check(managed.pool_name)
                .map_err(message),
            Empty if !managed.is_empty() => Err("a pod has arrived".into()),
            Empty | Underutilized => managed.check_policy(reason).map_err(message),
            ScaledIn if !self.has_surplus(managed) => Err("the pool needs the node again".into()),
            ScaledIn | Expired | Stranded => Ok(()),
        }?;
        if reason == Empty || managed.overrides_pods(reason, view.now) {
            return Ok(());
        }
        (view.check_evictable(managed, |pdb| pdb.never_allows)).map_err(message)
    }

    /// Whether a static pool still has its `replicas` if all of its marked nodes are removed.
    fn has_surplus(&mut self, managed: &ManagedNode) -> bool {
        let claims = &self.view.snapshot.claims;
        let known = self.has_surplus.entry(managed.pool_name.into());
        *known.or_insert_with(|| {
            let chosen = claims.iter().filter(|claim| {
                claim.pool() == Some(managed.pool_name)
                    && claim.is_staying()
                    && claim.conditions().is_true(DISRUPTION_REASON)
            });
            nodepool::decide::headcount(managed.pool, claims)
                .is_some_and(|(has, wanted)| has.saturating_sub(chosen.count().max(1)) >= wanted)
        })
    }

    /// Whether a claim that is to take the move's pods can do so yet.
    fn is_ready(
        &self,
        current: &Move,
        name: &str,
        pass: &mut DisruptionPass,
    ) -> Result<bool, String> {
        let (view, report) = (self.view, &current.report);
        let is_being_created = self.unanswered.contains(name) && !view.claims.contains_key(name);
        if is_being_created || current.unlaunched.iter().any(|new| new.name() == name) {
            return Ok(false);
        }
        let lost = |how: &str| format!("NodeClaim {name}, which was to take its pods, {how}");
        let claim = view.claims.get(name).ok_or_else(|| lost("is gone"))?;
        let (record, conditions) = (Record::read(claim.annotations()), claim.conditions());
        if let Some(cause) = record.failure {
            return Err(lost(&format!("failed ({})", cause.reason)));
        }
        if claim.is_deleting() {
            return Err(lost("is being deleted"));
        }
        if report.method.reason() == Drifted
            && conditions.is_true(DRIFTED)
            && report.arriving.iter().any(|new| new.claim == name)
        {
            return Err(format!("its replacement {name} has drifted too"));
        }
        // AKS cordons a node before it redeploys it.
        let takes_pods =
            |node: &Node| node.is_ready() && !node.unschedulable && !spot::is_evicted(node);
        if conditions.is_true(INITIALIZED) && view.node_of(claim).is_some_and(takes_pods) {
            return Ok(true);
        }
        // A create may wait long for the call budget, and for ever if a permission is missing. The
        // old nodes must not stay tainted that long.
        let timeout = self.inputs.settings.replacement_timeout;
        let due = match record.accepted.or(conditions.true_since(INITIALIZED)) {
            Some(start) => after(start.max(report.decided), timeout),
            None => after(report.decided, timeout.saturating_mul(3)),
        };
        let late = format!("NodeClaim {name} was not ready in time");
        wait(due, late, view.now, pass)
    }

    /// Checks that the pods still fit: other pods may have taken their place while a replacement
    /// booted.
    fn pods_still_fit(&mut self, current: &Move) -> Result<(), String> {
        let (inputs, view) = (self.inputs, self.view);
        let as_planned = current.planned_requests.iter().all(|(place, asked)| {
            let place = view.nodes.get(&**place);
            place.is_some_and(|managed| asked.fits(&managed.free()))
        });
        // Nodes that were marked late may have got more pods.
        let as_planned = as_planned && current.marks_due == Some(current.report.decided);
        let Some(market) = inputs.market.filter(|_| !as_planned) else {
            return Ok(());
        };
        let without = current
            .remaining_nodes(view)
            .map(|it| it.name)
            .collect_vec();
        let plan = self
            .what_if
            .get_or_insert_with(|| {
                WhatIf::without_buffers(inputs.snapshot, market, inputs.options, inputs.now)
            })
            .simulate(&RemovalTrial {
                no_launches: true,
                ..RemovalTrial::without(&without)
            });
        plan.unschedulable.first().map_or(Ok(()), |left| {
            Err(format!(
                "the room planned for pod {} has been taken",
                left.pod.key()
            ))
        })
    }
}

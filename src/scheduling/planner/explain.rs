//! Explains why a pod group was left out of a plan, pool by pool.

use std::sync::Arc;

use itertools::Itertools;

use super::{Planner, Question};
use crate::api::record::Cause;
use crate::api::{Reason, labels};
use crate::model::{HostPort, untolerated};
use crate::scheduling::hosts::HostState;
use crate::scheduling::offerings::{PoolExplainer, QuotaBalance, mismatch};
use crate::scheduling::topology::{PodGroup, RuleKind};

impl<'a> Planner<'a> {
    /// Why a group's pods were left out. `balance_left` is what the plan left of limits and quota.
    pub fn cause(&mut self, at: usize, balance_left: &QuotaBalance) -> Arc<Cause> {
        if let Some(known) = self.causes.get(&at) {
            return Arc::clone(known);
        }
        let group = &self.groups.all[at];
        let cause = if group.is_deferred {
            Arc::new(Cause::new(
                Reason::PlanningDeferred,
                "its rules are costly to plan for, and this pass spent its budget on other such pods; it gets its turn in a later one",
            ))
        } else {
            let held = (self.hosts.daemons.iter()).flat_map(|it| &it.set.shape.host_ports);
            let is_held = |own: &&HostPort| held.clone().any(|it| it.clashes_with(own));
            let question = Question {
                terms: group.terms.clone(),
                tolerations: &group.shape.tolerations,
                requests: &group.shape.requests,
                volumes: group.volumes.clone(),
                ports: group.shape.host_ports.iter().filter(is_held).collect(),
                rules: self.domain_rules(group),
            };
            let known = self.explanations.get(&question).cloned();
            let cause = known.unwrap_or_else(|| Arc::new(self.explain(at, balance_left)));
            self.explanations.insert(question, Arc::clone(&cause));
            cause
        };
        self.causes.insert(at, Arc::clone(&cause));
        cause
    }

    /// The most useful reason among the pools, with a message that covers them all, that pool first.
    fn explain(&self, group: usize, balance_left: &QuotaBalance) -> Cause {
        let (group, offers) = (&self.groups.all[group], &self.sets.offers);
        // A pool that is held up by something that can change, such as quota, says more than one
        // that could never fit the pod.
        let rank = |(_, is_ruled_out, cause): &(&str, bool, Cause)| {
            (
                cause.reason == Reason::NoCompatibleInstanceTypes,
                cause.reason == Reason::NodeClassNotReady,
                *is_ruled_out,
            )
        };
        let is_named =
            |name| (group.terms.iter()).any(|term| term.allows(labels::NODEPOOL, Some(name)));
        let names_none = !offers.pools.iter().any(|pool| is_named(pool.name));
        let causes = (offers.pools.iter().enumerate())
            .filter(|(_, pool)| names_none || is_named(pool.name))
            .map(|(at, pool)| {
                let is_ruled_out = untolerated(&pool.taints, &group.shape.tolerations, false)
                    .is_some()
                    || group
                        .terms
                        .iter()
                        .all(|term| pool.cannot_meet(term).is_some());
                (
                    pool.name,
                    is_ruled_out,
                    self.explain_pool(group, at, balance_left),
                )
            })
            .sorted_by_key(rank)
            .collect_vec();
        let Some((pool, _, main)) = causes.first() else {
            return mismatch("there is no NodePool without replicas that uses an AKSNodeClass");
        };
        let clause = |message: &String| {
            let same = causes
                .iter()
                .filter(|(.., cause)| cause.message == *message);
            match same.map(|(pool, ..)| *pool).sorted().collect_vec()[..] {
                [pool] => format!("pool {pool}: {message}"),
                ref pools => format!("each of the pools {}: {message}", pools.join(", ")),
            }
        };
        let messages = causes.iter().map(|(.., cause)| &cause.message).unique();
        let is_alone = causes.iter().map(|it| it.1).positions(|it| !it).eq([0]);
        Cause {
            message: messages.map(clause).join("; "),
            pool: (is_alone || main.reason != Reason::NoCompatibleInstanceTypes)
                .then(|| pool.to_string()),
            ..main.clone()
        }
    }

    pub(super) fn explainer<'s>(
        &'s self,
        pool: usize,
        balance: &'s QuotaBalance,
    ) -> PoolExplainer<'s, 'a> {
        PoolExplainer {
            offers: &self.sets.offers,
            market: self.market,
            pool,
            balance,
        }
    }

    /// Why one pool launched no node for the group. Checks taints, then labels and resources, host
    /// ports, availability and limits, and last the topology rules.
    fn explain_pool(&self, group: &PodGroup, pool: usize, balance_left: &QuotaBalance) -> Cause {
        let offers = &self.sets.offers;
        if let Some(taint) =
            untolerated(&offers.pools[pool].taints, &group.shape.tolerations, false)
        {
            return mismatch(format!("the pod does not tolerate its taint {taint}"));
        }
        let explainer = self.explainer(pool, balance_left);
        let fitting = match explainer.fitting(&group.terms, &group.need, &group.shape.requests) {
            Ok(fitting) => fitting,
            Err(cause) => return group.volumes.explain(cause),
        };
        self.port_conflict(group, &fitting)
            .or_else(|| explainer.obstacle(&fitting, &group.need))
            .unwrap_or_else(|| self.unmet_topology(group, &explainer, fitting))
    }

    /// Names a daemon's host port, if every one of the offers would run a daemon that holds one of
    /// the group's ports.
    fn port_conflict(&self, group: &PodGroup, fitting: &[usize]) -> Option<Cause> {
        let (offers, wanted) = (&self.sets.offers, &group.shape.host_ports);
        let conflict = |offer: &usize| {
            let overhead = &offers.overheads[offers.all[*offer].overhead];
            overhead.daemons.iter().find_map(|at| {
                let daemon = &self.hosts.daemons[*at];
                let mut ports = daemon.set.shape.host_ports.iter();
                let held = ports.find(|held| wanted.iter().any(|it| it.clashes_with(held)))?;
                Some((&daemon.key, held.port))
            })
        };
        let (daemon, port) = conflict(fitting.first()?)?;
        let always = fitting.iter().all(|offer| conflict(offer).is_some());
        always.then(|| mismatch(format!("DaemonSet {daemon} holds host port {port}")))
    }

    /// Names the group's required rules that a new node may fail, and says whether it has a spread.
    fn domain_rules(&self, group: &PodGroup) -> (String, bool) {
        let rules = group.rules(usize::MAX - 1, &self.groups.counters);
        let names = rules.iter().filter_map(|rule| match rule.kind {
            RuleKind::Affinity => Some(match self.groups.counters.claim_of(rule.counter) {
                Some(claim) => format!("one zone for all that mount PersistentVolumeClaim {claim}"),
                None if rule.key == labels::HOSTNAME
                    && !self.groups.residents[rule.counter].is_empty() =>
                {
                    format!("pod affinity on {} (the pods that it selects already run, on nodes that cannot take it)", rule.key)
                }
                None => format!("pod affinity on {}", rule.key),
            }),
            RuleKind::AntiAffinity if rule.key != labels::HOSTNAME => {
                Some(format!("pod anti-affinity on {}", rule.key))
            }
            RuleKind::Spread(_) if rule.key != labels::HOSTNAME => {
                Some(format!("topology spread on {}", rule.key))
            }
            _ => None,
        });
        let spreads = rules
            .iter()
            .any(|rule| matches!(rule.kind, RuleKind::Spread(_)));
        (names.unique().join(" and "), spreads)
    }

    /// Names the topology rules that no node of the pool meets, and a zone that cannot be had if
    /// there is one.
    fn unmet_topology(
        &self,
        group: &PodGroup,
        explainer: &PoolExplainer,
        fitting: Vec<usize>,
    ) -> Cause {
        let offers = &self.sets.offers;
        let (names, spreads) = self.domain_rules(group);
        if names.is_empty() {
            return mismatch(
                "every node that it can make breaks the pod's anti-affinity to a daemon, or is not of the kind asked for",
            );
        }
        let unmet = format!("no node that it can make satisfies {names}");
        let mut hosts = self.hosts.all.iter();
        let awaits_nodes = spreads && hosts.any(|it| it.state == HostState::InFlight);
        let mut avoidances = fitting
            .iter()
            .filter_map(|offer| offers.all[*offer].avoidance);
        let doubtful = avoidances.next().filter(|_| awaits_nodes).map(|avoidance| {
            avoidance.cause(format!(
                "it waits for nodes in a zone that may have none: {}",
                avoidance.origin()
            ))
        });
        let by_zone = fitting
            .into_iter()
            .into_group_map_by(|offer| offers.label_set(*offer).zone);
        let obstacle = by_zone
            .into_iter()
            .sorted()
            .find_map(|(_, fitting)| explainer.obstacle(&fitting, &group.need));
        obstacle.or(doubtful).map_or_else(
            || mismatch(unmet.clone()),
            |cause| Cause {
                message: format!("{}, so {unmet}", cause.message),
                ..cause
            },
        )
    }
}

//! Simulates removing a group of nodes, in one way after another until a plan is worth its move.

use std::collections::HashSet;
use std::sync::Arc;

use itertools::Itertools;

use super::appraiser::{Appraiser, SEVERAL_MARGIN};
use super::consolidation::{Consolidation, Placing};
use crate::controllers::disruption::decide::hold::{Hold, HoldReason};
use crate::controllers::disruption::decide::pass::DisruptionInputs;
use crate::controllers::disruption::decide::view::ManagedNode;
use crate::model::Pod;
use crate::scheduling::{Market, Options, Plan, RemovalTrial, Strategy, WhatIf};

/// How often one search tries to split a node, old or new, into several, which is the slowest simulation.
const MAX_SPLITS: usize = 100;
/// How often a plan is made again with more room, for the pods that kube-scheduler could crowd out.
const MAX_WIDENINGS: usize = 3;
/// The [work](Simulator::work) for each pod of a simulation that seeks the cheapest nodes.
const CHEAPEST_WORK: usize = 4;

pub struct Simulator<'t, 'a> {
    inputs: &'t DisruptionInputs<'a>,
    market: &'t Market,
    options: &'t Options,
    pub appraiser: Appraiser<'t, 'a>,
    /// Built on first use, since the budgets often leave nothing to simulate.
    what_if: Option<WhatIf<'t>>,
    /// The Nodes that must not receive pods.
    avoided: HashSet<&'a str>,
    /// The Nodes that committed consolidations remove, and those that they send pods to.
    removed: HashSet<String>,
    filled: HashSet<String>,
    /// How many pods have been planned for. Work is counted and not timed, so equal inputs give equal moves.
    pub work: usize,
    /// Counts towards [`MAX_SPLITS`].
    splits: usize,
}

impl<'t, 'a> Simulator<'t, 'a> {
    pub fn new(
        inputs: &'t DisruptionInputs<'a>,
        appraiser: Appraiser<'t, 'a>,
        (market, options): (&'t Market, &'t Options),
        avoided: HashSet<&'a str>,
    ) -> Self {
        Self {
            inputs,
            appraiser,
            market,
            options,
            what_if: None,
            avoided,
            removed: HashSet::new(),
            filled: HashSet::new(),
            work: 0,
            splits: 0,
        }
    }

    /// Applies a consolidation, so that later simulations start from its result.
    pub fn commit(&mut self, consolidation: &Consolidation) -> Plan {
        let plan = self.simulate(
            &consolidation.group,
            consolidation.placing,
            &consolidation.doubled,
            WhatIf::commit,
        );
        self.removed.extend(
            consolidation
                .group
                .iter()
                .map(|managed| managed.node.name.clone()),
        );
        self.filled.extend(
            (plan.placed.iter().chain(&plan.buffered)).filter_map(|placed| placed.node.clone()),
        );
        plan
    }

    fn simulate(
        &mut self,
        group: &[&ManagedNode],
        placing: Placing,
        doubled: &[Arc<Pod>],
        simulate: fn(&mut WhatIf<'t>, &RemovalTrial) -> Plan,
    ) -> Plan {
        let pods: usize = group.iter().map(|managed| managed.pods.len()).sum();
        self.work += pods
            * if placing == Placing::Cheapest {
                CHEAPEST_WORK
            } else {
                1
            };
        let inputs = self.inputs;
        let what_if = self.what_if.get_or_insert_with(|| {
            WhatIf::new(inputs.snapshot, self.market, self.options, inputs.now)
                .avoiding(self.avoided.iter().copied())
        });
        let without = group.iter().map(|managed| managed.name).collect_vec();
        simulate(
            what_if,
            &RemovalTrial {
                no_launches: inputs.switches.launches_suspended,
                launches_only: placing == Placing::NewNodesOnly,
                strategy: match placing {
                    Placing::Cheapest => Strategy::Cheapest,
                    _ => Strategy::FirstFit,
                },
                cautious: true,
                doubled,
                ..RemovalTrial::without(&without)
            },
        )
    }

    pub fn removes(&self, managed: &ManagedNode) -> bool {
        self.removed.contains(&*managed.node.name)
    }

    pub fn fills(&self, managed: &ManagedNode) -> bool {
        self.filled.contains(&*managed.node.name)
    }

    /// The consolidation that removes `group`, or the reason why none is worthwhile.
    pub fn evaluate<'s>(
        &mut self,
        group: &[&'s ManagedNode<'a>],
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        // First fit tends to need one replacement, which is the simpler move. The cheapest packing,
        // which may need several, is tried only if that saves nothing.
        let hold = match self.evaluate_with(group, Placing::FewestNodes) {
            Err(hold)
                if [HoldReason::NothingCheaper, HoldReason::TightFit].contains(&hold.reason) =>
            {
                hold
            }
            result => return result,
        };
        // A single node is tried too: even a full one may have the wrong ratio of CPU to memory.
        if group.len() == 1 && !self.may_split() {
            return Err(hold);
        }
        self.evaluate_with(group, Placing::Cheapest)
            .map_err(|_| hold)
    }

    fn may_split(&mut self) -> bool {
        self.splits += 1;
        self.splits <= MAX_SPLITS
    }

    /// The same move onto several new nodes, if they would later be worth replacing its own with.
    pub fn split<'s>(&mut self, whole: &Consolidation<'s, 'a>) -> Option<Consolidation<'s, 'a>> {
        if whole.placing == Placing::Cheapest || whole.launches.is_empty() || !self.may_split() {
            return None;
        }
        let split = self.evaluate_with(&whole.group, Placing::Cheapest).ok()?;
        let after = whole.before() - whole.saving;
        (split.saving - whole.saving > SEVERAL_MARGIN * after).then_some(split)
    }

    /// Whether one new node holds all the group's pods.
    pub fn fits_one_node(&mut self, group: &[&ManagedNode]) -> bool {
        let plan = self.simulate(group, Placing::NewNodesOnly, &[], WhatIf::simulate);
        plan.unschedulable.is_empty() && plan.launches.len() <= 1
    }

    /// As [`Self::evaluate`], for one way of placing. A plan that is too tight is given more room.
    pub fn evaluate_with<'s>(
        &mut self,
        group: &[&'s ManagedNode<'a>],
        placing: Placing,
    ) -> Result<Consolidation<'s, 'a>, Hold> {
        let (mut doubled, mut too_tight, mut widenings) = (Vec::new(), None::<Hold>, 0);
        loop {
            let mut plan = self.simulate(group, placing, &doubled, WhatIf::simulate);
            let crowded_out = std::mem::take(&mut plan.crowded_out);
            let consolidation = self.appraiser.appraise(group, placing, plan);
            let consolidation = consolidation.map_err(|hold| too_tight.take().unwrap_or(hold))?;
            let Some(pod) = crowded_out.first() else {
                return Ok(Consolidation {
                    doubled,
                    ..consolidation
                });
            };
            let hold = HoldReason::TightFit.because(format!(
                "its pods fit elsewhere only in some orders: kube-scheduler could leave no room for pod {}",
                pod.key()
            ));
            if widenings == MAX_WIDENINGS {
                return Err(hold);
            }
            doubled.extend(crowded_out);
            (too_tight, widenings) = (Some(hold), widenings + 1);
        }
    }
}

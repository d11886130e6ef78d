//! Finds the probes that could help unschedulable pods, and the zones that a spread cannot rely on.

use std::rc::Rc;

use itertools::Itertools;

use super::Planner;
use crate::api::{Reason, labels};
use crate::catalog::{Avoidance, Zones};
use crate::model::untolerated;
use crate::scheduling::history::Probe;
use crate::scheduling::hosts::HostState;
use crate::scheduling::math::ResourceVector;
use crate::scheduling::offerings::OfferingSet;
use crate::scheduling::topology::{DoubtfulZone, TopologyKey};

impl Planner<'_> {
    /// The probes that could help the pods left out of the last plan. The one that failed longest
    /// ago comes first.
    pub fn due_probes(&self) -> Vec<Probe> {
        let (offers, market) = (&*self.sets.offers, self.market);
        if !(market.unavailable.active(self.now)).any(|avoidance| avoidance.probe_at <= self.now) {
            return Vec::new();
        }
        let mut due = Vec::new();
        let left_out = self.causes.keys().sorted().map(|at| &self.groups.all[*at]);
        let left_out = left_out.filter(|group| !group.is_deferred);
        for group in left_out.unique_by(|it| (&it.terms, it.need, &it.shape.tolerations)) {
            let mut avoided = Vec::new();
            for (pool, source) in offers.pools.iter().enumerate() {
                let explainer = self.explainer(pool, &offers.balance);
                if untolerated(&source.taints, &group.shape.tolerations, false).is_none()
                    && let Ok(fitting) =
                        explainer.fitting(&group.terms, &group.need, &group.shape.requests)
                {
                    avoided.extend(explainer.avoided(fitting, &group.need));
                }
            }
            due.extend(offers.due_probes(&avoided, market, self.now));
        }
        due.sort_by_key(|(failed, _)| *failed);
        due.into_iter().map(|(_, probe)| probe).unique().collect()
    }

    /// The zones in which the best offer for a pod has failed lately, and either no node has joined
    /// since or the next is only a probe. A spread must not count on new nodes there until they
    /// have joined.
    pub(super) fn doubtful_zones(
        &mut self,
        zones: &TopologyKey,
        accepted: OfferingSet,
        need: &ResourceVector,
    ) -> Vec<DoubtfulZone> {
        let (offers, avoidances) = (Rc::clone(&self.sets.offers), &self.market.unavailable);
        let mut doubtful = Vec::new();
        if avoidances.unproven().next().is_none() {
            return doubtful;
        }
        for &(domain, offerings) in &zones.by_domain {
            let offerings = self.sets.intersect(offerings, accepted);
            let best = self
                .sets
                .bits(offerings)
                .iter()
                .find(|at| offers.holds(*at, need));
            let Some((domain, best)) = domain.zip(best) else {
                continue;
            };
            let has_joined_since = |avoidance: &Avoidance| {
                self.hosts.all.iter().any(|host| {
                    host.state == HostState::Ready
                        && host.created() > Some(avoidance.since)
                        && host.labels.get(labels::ZONE) == zones.values.get(domain)
                })
            };
            let probe = &offers.pools[offers.all[best].pool].probe;
            let covering = || {
                avoidances
                    .unproven()
                    .filter(|avoidance| offers.is_covered(best, avoidance))
            };
            let has_probe = probe
                .as_ref()
                .is_some_and(|it| it.zone == offers.label_set(best).zone);
            let is_probed = covering().any(|avoidance| has_probe || offers.is_probed(avoidance));
            let has_failed = covering().any(|avoidance| {
                matches!(avoidance.zones, Zones::One(_))
                    && avoidance.reason != Reason::SpotEviction
                    && !has_joined_since(avoidance)
            });
            if is_probed || has_failed {
                doubtful.push(DoubtfulZone {
                    zone: domain,
                    is_probed,
                });
            }
        }
        doubtful
    }
}

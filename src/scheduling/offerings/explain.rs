//! Explains why one pool cannot launch a node for some requests.

use itertools::Itertools;

use super::Offers;
use super::balance::QuotaBalance;
use crate::api::record::Cause;
use crate::api::resources::quantity_of;
use crate::api::{CapacityType, Reason, Resources};
use crate::catalog::QuotaFamily;
use crate::catalog::ceilings::Footprint;
use crate::model::requirements::Requirements;
use crate::scheduling::market::Market;
use crate::scheduling::math::{BitSet, DIMENSIONS, MAX_EXTENDED, ResourceVector};

/// The cause for a pod that no node of a pool would suit.
pub fn mismatch(message: impl Into<String>) -> Cause {
    Cause::new(Reason::NoCompatibleInstanceTypes, message)
}

/// Finds out why one pool can launch nothing, given what `balance` has left.
pub struct PoolExplainer<'s, 'a> {
    pub offers: &'s Offers<'a>,
    pub market: &'s Market,
    pub pool: usize,
    pub balance: &'s QuotaBalance,
}

impl PoolExplainer<'_, '_> {
    /// The pool's offers that match one of the terms and hold `need`, whether or not they can be
    /// launched now. The error says why there are none.
    pub fn fitting(
        &self,
        terms: &[Requirements],
        need: &ResourceVector,
        requests: &Resources,
    ) -> Result<Vec<usize>, Cause> {
        let (offers, source) = (self.offers, &self.offers.pools[self.pool]);
        if let Err(cause) = &source.class {
            // A pool's trouble is not the trouble of a pod that could not go there anyway.
            let unmet: Option<Vec<_>> = terms.iter().map(|it| source.cannot_meet(it)).collect();
            return Err(match unmet {
                Some(unmet) => mismatch(format!(
                    "none of its nodes would have {}",
                    unmet.iter().take(3).unique().join(", or ")
                )),
                None => cause.clone(),
            });
        }
        let passing = |terms: &[Requirements]| {
            offers
                .select(terms, |pool| pool.name == source.name)
                .iter()
                .collect_vec()
        };
        let matching = passing(terms);
        if matching.is_empty() {
            if terms.iter().any(|term| self.awaits_variant(term)) {
                return Err(Cause::new(
                    Reason::PlanningDeferred,
                    "pods ask for more values of its open labels than one pass plans for; this one gets its turn in a later pass",
                ));
            }
            if passing(&[Requirements::default()]).is_empty() {
                return Err(mismatch(format!(
                    "no size that its class can use here meets its requirements ({})",
                    source.requirements.iter().join(", ")
                )));
            }
            let unmet = |term: &Requirements| match term
                .iter()
                .find(|r| passing(&[Requirements(vec![(*r).clone()])]).is_empty())
            {
                Some(requirement) => requirement.to_string(),
                None => term.iter().join(" together with "),
            };
            return Err(mismatch(format!(
                "none of its nodes would have {}",
                terms.iter().take(3).map(unmet).unique().join(", or ")
            )));
        }
        let fitting = matching
            .iter()
            .copied()
            .filter(|offer| offers.holds(*offer, need))
            .collect_vec();
        if !fitting.is_empty() {
            let (wanted, unwanted): (Vec<_>, _) = fitting
                .into_iter()
                .partition(|it| offers.is_wanted(*it, terms));
            return Ok(if wanted.is_empty() { unwanted } else { wanted });
        }
        let most = matching
            .iter()
            .fold(ResourceVector::default(), |most, offer| {
                most.each_max(&offers.all[*offer].available)
            });
        let unknown = offers.dimensions.missing(requests);
        Err(mismatch(
            match (unknown, (0..DIMENSIONS).find(|d| need.0[*d] > most.0[*d])) {
                (Some(name), _) if self.market.offers(name) => {
                    format!(
                        "{name} must wait, since one pass plans for at most {MAX_EXTENDED} extended resources"
                    )
                }
                (Some(name), _) => {
                    format!("no size is known to have {name}; a NodeOverlay can say which do")
                }
                (_, Some(d)) => {
                    let name = offers.dimensions.name(d);
                    let [asked, most] =
                        [need, &most].map(|available| quantity_of(name, available.0[d]).0);
                    format!(
                        "{name} {asked} is asked for, and its matching sizes have at most {most} free after daemons"
                    )
                }
                _ => format!("none of its matching sizes has all of {requests} free after daemons"),
            },
        ))
    }

    /// Whether the term asks for labels that the pool could give, but has no offers for in this pass.
    fn awaits_variant(&self, term: &Requirements) -> bool {
        let mut unbuilt = self.offers.unbuilt.get(&self.pool).into_iter().flatten();
        self.offers.pools[self.pool].cannot_meet(term).is_none()
            && unbuilt.any(|labels| {
                let mut asked = term
                    .iter()
                    .filter(|it| labels.contains_key(&it.key))
                    .peekable();
                asked.peek().is_some() && asked.all(|it| it.matches(labels))
            })
    }

    /// The avoided offers among `fitting`, in the zones where no fitting offer can be launched.
    pub fn avoided(&self, fitting: Vec<usize>, need: &ResourceVector) -> Vec<usize> {
        let offers = self.offers;
        let by_zone = fitting
            .into_iter()
            .into_group_map_by(|offer| offers.label_set(*offer).zone);
        by_zone
            .into_values()
            .filter(|fitting| self.obstacle(fitting, need).is_some())
            .flatten()
            .filter(|offer| offers.all[*offer].avoidance.is_some())
            .collect()
    }

    /// Why none of the `fitting` offers can be launched. `None` if one can.
    pub fn obstacle(&self, fitting: &[usize], need: &ResourceVector) -> Option<Cause> {
        let offers = self.offers;
        let launchable = BitSet::of(offers.all.len(), |offer| {
            offers.all[offer].avoidance.is_none() && fitting.binary_search(&offer).is_ok()
        });
        let Some(cheapest) = launchable.iter().next() else {
            let avoidance = fitting
                .iter()
                .filter_map(|offer| offers.all[*offer].avoidance)
                .min_by_key(|avoidance| avoidance.until)?;
            let message = format!(
                "{}. Every offering that fits is avoided, the first until {:.0}, apart from single probes",
                avoidance.origin(),
                avoidance.until
            );
            return Some(avoidance.cause(message));
        };
        if launchable
            .iter()
            .any(|offer| offers.affordable(offer, self.balance))
        {
            let (key, least) = offers
                .min_values_choice(self.pool, &launchable, need)
                .1
                .filter(|_| offers.strict)?;
            return Some(mismatch(format!(
                "the sizes that fit span fewer than {least} values of {key}, which minValues demands"
            )));
        }
        let (account, _) = self.balance.first_shortfall(offers.charges(cheapest))?;
        if let Some((_, cause)) = offers.probe_accounts.iter().find(|it| it.0 == account) {
            return Some(cause.clone());
        }
        if let (Some(ceiling), Ok(class)) = (
            self.market.ceilings.all().get(account),
            &offers.pools[self.pool].class,
        ) {
            return Some(ceiling.cause(&Footprint::of_class(class, &self.market.facts)));
        }
        let (size, left) = (offers.size(cheapest), self.balance.left(account).max(0));
        if let Some((name, _)) = offers.limits[self.pool]
            .iter()
            .find(|(_, limit)| **limit == account)
        {
            let [limit, left] = [offers.pools[self.pool].limits[name], left]
                .map(|amount| quantity_of(name, amount).0);
            return Some(Cause::new(
                Reason::LimitsExceeded,
                format!(
                    "its limit of {limit} {name} has {left} left, too little for {}",
                    size.name
                ),
            ));
        }
        // In an offer's charges, the limits are followed by the quota: first the total, then the
        // family.
        let capacity_type = offers.label_set(cheapest).capacity_type;
        let has_total = self
            .market
            .quota
            .headroom(&QuotaFamily::default(), capacity_type)
            .is_some();
        let is_total = has_total
            && offers
                .charges(cheapest)
                .get(
                    offers
                        .limit_charges(self.pool, &size.capacity, &size.labels)
                        .len(),
                )
                .is_some_and(|charge| charge.0 == account);
        let (reason, name) = match capacity_type {
            CapacityType::Spot => (
                Reason::SubscriptionQuotaReached,
                "the spot quota (lowPriorityCores)".to_owned(),
            ),
            CapacityType::OnDemand if is_total => (
                Reason::RegionalQuotaReached,
                "the regional quota (cores)".to_owned(),
            ),
            CapacityType::OnDemand => (
                Reason::SubscriptionQuotaReached,
                format!("the quota of {}", size.family),
            ),
        };
        Some(Cause::new(
            reason,
            format!(
                "{name} has {left} vCPUs left, and {} needs {}",
                size.name, size.vcpus
            ),
        ))
    }
}

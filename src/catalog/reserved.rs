//! What a capacity reservation group lets a class buy, and which claims fill its units.
//!
//! Azure does not say which VM has a reserved unit, so the cluster's own claims are counted. If
//! others use the group too, a unit is taken for free that is not, and Azure has the last word.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use jiff::Timestamp;
use kube::ResourceExt;

use super::InstanceType;
use crate::api::{AksNodeClass, CapacityType, NodeClaim, OfferingKey, labels};

/// One reservation: its group's [label](AksNodeClass::reservation_label), and what it reserves.
pub type ReservationKey<'a> = (&'a str, OfferingKey);

impl InstanceType {
    /// The size with only the offerings that the class's group takes; `None` if there are none. A
    /// group that has not been read, as when planning from manifests, is taken to reserve them all.
    pub(super) fn within_group_of(mut self, class: &AksNodeClass) -> Option<Self> {
        if class.spec.reservation_group_id().is_none() {
            return Some(self);
        }
        let group = class.reservation_group();
        self.offerings.retain_mut(|offering| {
            offering.ultra_ssd = false;
            offering.capacity_type == CapacityType::OnDemand
                && group.is_none_or(|group| group.quantity(&self.name, offering.zone).is_some())
        });
        (!self.offerings.is_empty()).then_some(self)
    }
}

/// The reservation that a claim's machine is launched into.
pub fn reservation_of(claim: &NodeClaim) -> Option<ReservationKey<'_>> {
    let group = claim.label(labels::RESERVATION_GROUP)?;
    Some((group, OfferingKey::from_labels(claim.labels())?))
}

/// A reservation's quantity, as far as any class knows it.
pub fn quantity((group, offering): &ReservationKey, classes: &[Arc<AksNodeClass>]) -> usize {
    (classes.iter())
        .filter(|class| class.reservation_label().as_deref() == Some(*group))
        .find_map(|class| (class.reservation_group()?).quantity(&offering.size, offering.zone))
        .unwrap_or(0)
}

/// The names of the claims that take no quota, because their reservation took it: the oldest, up to
/// its quantity.
pub fn holders(claims: &[Arc<NodeClaim>], classes: &[Arc<AksNodeClass>]) -> BTreeSet<String> {
    if classes.iter().all(|it| it.reservation_group().is_none()) {
        return BTreeSet::new();
    }
    let members = (claims.iter()).filter_map(|claim| Some((reservation_of(claim)?, claim)));
    let created = |claim: &&Arc<NodeClaim>| {
        (claim.creation_timestamp()).map_or(Timestamp::MAX, |time| time.0)
    };
    let oldest = (members.into_group_map().into_iter()).flat_map(|(key, claims)| {
        let claims = claims.into_iter().sorted_by_key(created);
        claims.take(quantity(&key, classes))
    });
    oldest.map(|claim| claim.name_any()).collect()
}

//! Offerings that have lately failed, with the reason and the time to try again.
//!
//! An avoidance is active until its time is up, and unproven until a machine of an offering that it
//! covers has worked. It is remembered for a while longer, so that a further failure counts as a
//! repeat.

use std::fmt;
use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{InstanceType, Offering, QuotaFamily, Size};
use crate::api::record::Cause;
use crate::api::{CapacityType, OfferingKey, Reason, Zone, labels};

/// The avoidances are kept in a ConfigMap. Past this many, those that end soonest are dropped.
const MAX_AVOIDANCES: usize = 1000;

/// What a failed create says about other offerings, relative to the one that was tried.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avoid {
    pub sizes: AvoidSizes,
    pub zones: AvoidZones,
    /// Both capacity types, and not only the one tried.
    pub both_capacity_types: bool,
    pub duration: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AvoidSizes {
    This,
    /// The size, and those of its quota family with as many vCPUs or more.
    ThisAndLarger,
    /// Every size of its quota family.
    Family,
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AvoidZones {
    This,
    /// Every zone if the attempt was zonal; otherwise only regional placement.
    SameScope,
    All,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Sizes {
    One(String),
    #[serde(rename_all = "camelCase")]
    Family {
        family: QuotaFamily,
        from_vcpus: u32,
    },
    All,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Zones {
    One(Zone),
    Zonal,
    All,
}

/// A set of offerings that is not bought for a time, and why.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Avoidance {
    pub sizes: Sizes,
    pub zones: Zones,
    /// `None` means both.
    pub capacity_type: Option<CapacityType>,
    /// The offering whose failure led to the avoidance.
    pub tried: OfferingKey,
    pub reason: Reason,
    /// Azure's error code, or else the reason again.
    pub code: String,
    pub until: Timestamp,
    /// The only pool that it applies to, if not to all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pool: Option<String>,
    /// The label of the capacity reservation group that it applies to. Without one, it applies only
    /// to machines outside any group.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
    /// It spares the group's reserved units, and applies only past their quantity.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub past_quantity: bool,
    /// When the latest round of failures began.
    #[serde(default)]
    pub since: Timestamp,
    /// How many rounds of failures there have been.
    #[serde(default)]
    pub rounds: u32,
    /// From then on, pods that have no alternative may try one machine.
    #[serde(default)]
    pub probe_at: Timestamp,
    /// It restricts nothing: a machine that it covers has worked since, or its one failure is old.
    #[serde(default)]
    pub lifted: bool,
    /// Until then a further failure counts as a repeat.
    #[serde(default)]
    pub remembered_until: Timestamp,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Unavailable {
    avoidances: Vec<Avoidance>,
}

impl Avoidance {
    /// The avoidance for a failure of `tried`. Without its `size`, only that one size can be
    /// avoided.
    pub fn new(
        avoid: Avoid,
        tried: &OfferingKey,
        size: Option<&Size>,
        reason: Reason,
        code: &str,
        now: Timestamp,
    ) -> Self {
        let family = |size: &Size, from_vcpus| Sizes::Family {
            family: size.family.clone(),
            from_vcpus,
        };
        let size = size.filter(|size| !size.family.as_str().is_empty());
        let until = now.checked_add(avoid.duration).unwrap_or(Timestamp::MAX);
        Self {
            sizes: match (avoid.sizes, size) {
                (AvoidSizes::All, _) => Sizes::All,
                (AvoidSizes::Family, Some(size)) => family(size, 0),
                (AvoidSizes::ThisAndLarger, Some(size)) => family(size, size.vcpus),
                _ => Sizes::One(tried.size.clone()),
            },
            zones: match avoid.zones {
                AvoidZones::All => Zones::All,
                AvoidZones::SameScope if !tried.zone.is_regional() => Zones::Zonal,
                AvoidZones::SameScope | AvoidZones::This => Zones::One(tried.zone),
            },
            capacity_type: (!avoid.both_capacity_types).then_some(tried.capacity_type),
            tried: tried.clone(),
            reason,
            code: code.chars().take(100).collect(),
            until,
            pool: None,
            group: None,
            past_quantity: false,
            since: now,
            rounds: 1,
            probe_at: until,
            lifted: false,
            remembered_until: until,
        }
    }

    pub fn is_active(&self, now: Timestamp) -> bool {
        !self.lifted && now < self.until
    }

    pub fn binds(&self, pool: &str) -> bool {
        self.pool.as_ref().is_none_or(|own| own == pool)
    }

    /// Whether it was inferred from the failures of several sizes, and covers untried ones too.
    pub fn is_whole_zone(&self) -> bool {
        self.pool.is_some() && self.sizes == Sizes::All
    }

    pub fn covers(&self, size: &InstanceType, zone: Zone, capacity_type: CapacityType) -> bool {
        self.covers_place(zone, capacity_type)
            && self.sizes.include(&size.name, &size.family, size.vcpus)
            && self.group.as_ref() == size.labels.get(labels::RESERVATION_GROUP)
    }

    /// As [`Self::covers`], for an offering and its `size`, whatever its group.
    pub fn covers_key(&self, size: &Size, offering: &OfferingKey) -> bool {
        self.covers_place(offering.zone, offering.capacity_type)
            && self.sizes.include(&size.name, &size.family, size.vcpus)
    }

    fn covers_place(&self, zone: Zone, capacity_type: CapacityType) -> bool {
        let in_zone = match self.zones {
            Zones::One(avoided) => avoided == zone,
            Zones::Zonal => !zone.is_regional(),
            Zones::All => true,
        };
        in_zone
            && self
                .capacity_type
                .is_none_or(|avoided| avoided == capacity_type)
    }

    fn has_scope_of(&self, other: &Self) -> bool {
        (&self.sizes, self.zones, self.capacity_type, &self.pool)
            == (&other.sizes, other.zones, other.capacity_type, &other.pool)
            && (&self.group, self.past_quantity) == (&other.group, other.past_quantity)
    }

    /// What led to it, as a clause.
    pub fn origin(&self) -> String {
        match self.reason.is_lack_of_capacity() {
            true => format!("Azure answered {} for {}", self.code, self.tried),
            false => format!("a machine of {} ended in {}", self.tried, self.code),
        }
    }

    /// Its reason and code, with these words.
    pub fn cause(&self, message: String) -> Cause {
        Cause {
            code: Some(self.code.clone()),
            ..Cause::new(self.reason, message)
        }
    }
}

impl Sizes {
    fn include(&self, name: &str, own_family: &QuotaFamily, vcpus: u32) -> bool {
        match self {
            Self::One(avoided) => avoided.eq_ignore_ascii_case(name),
            Self::Family { family, from_vcpus } => vcpus >= *from_vcpus && own_family == family,
            Self::All => true,
        }
    }
}

impl Unavailable {
    /// Adds an avoidance in place of any with its scope, and tells whether that changed anything.
    pub fn insert(&mut self, avoidance: Avoidance) -> bool {
        if self.avoidances.contains(&avoidance) {
            return false;
        }
        self.avoidances
            .retain(|held| !held.has_scope_of(&avoidance));
        self.avoidances.push(avoidance);
        self.avoidances
            .sort_by_key(|avoidance| std::cmp::Reverse(avoidance.until));
        self.avoidances.truncate(MAX_AVOIDANCES);
        true
    }

    /// The avoidance, active or not, that this one would replace.
    pub fn with_scope_of(&self, avoidance: &Avoidance) -> Option<&Avoidance> {
        self.avoidances
            .iter()
            .find(|held| held.has_scope_of(avoidance))
    }

    /// The avoidance that keeps every pool from buying this offering the longest, if any does.
    pub fn blocks(
        &self,
        size: &InstanceType,
        offering: &Offering,
        now: Timestamp,
    ) -> Option<&Avoidance> {
        self.blocks_in("", size, offering, now)
    }

    /// As [`Self::blocks`], for one pool, which may have avoidances of its own.
    pub fn blocks_in(
        &self,
        pool: &str,
        size: &InstanceType,
        offering: &Offering,
        now: Timestamp,
    ) -> Option<&Avoidance> {
        let mut binding = self.active(now).filter(|avoidance| avoidance.binds(pool));
        binding.find(|avoidance| avoidance.covers(size, offering.zone, offering.capacity_type))
    }

    pub fn iter(&self) -> impl Iterator<Item = &Avoidance> {
        self.avoidances.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Avoidance> {
        self.avoidances.iter_mut()
    }

    /// The avoidances under which no machine has worked yet, whether or not their time is up.
    pub fn unproven(&self) -> impl Iterator<Item = &Avoidance> {
        self.avoidances.iter().filter(|avoidance| !avoidance.lifted)
    }

    /// The avoidances in force, the longest-lasting first.
    pub fn active(&self, now: Timestamp) -> impl Iterator<Item = &Avoidance> {
        self.avoidances
            .iter()
            .filter(move |avoidance| avoidance.is_active(now))
    }

    /// When the next offering comes back or may be probed.
    pub fn next_release(&self, now: Timestamp) -> Option<Timestamp> {
        let times = self
            .active(now)
            .flat_map(|avoidance| [avoidance.until, avoidance.probe_at]);
        times.filter(|time| now < *time).min()
    }

    /// Drops the avoidances that `keep` refuses, and tells whether there were any.
    pub fn retain(&mut self, keep: impl FnMut(&Avoidance) -> bool) -> bool {
        let before = self.avoidances.len();
        self.avoidances.retain(keep);
        self.avoidances.len() != before
    }
}

impl fmt::Display for Sizes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(name) => f.write_str(name),
            Self::Family {
                family,
                from_vcpus: 0,
            } => write!(f, "{family}"),
            Self::Family { family, from_vcpus } => write!(f, "{family} from {from_vcpus} vCPUs"),
            Self::All => f.write_str("all sizes"),
        }
    }
}

impl fmt::Display for Zones {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::One(Zone::REGIONAL) => f.write_str("regional"),
            Self::One(zone) => write!(f, "zone {zone}"),
            Self::Zonal => f.write_str("all zones"),
            Self::All => f.write_str("anywhere"),
        }
    }
}

impl fmt::Display for Avoidance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            sizes,
            zones,
            code,
            until,
            ..
        } = self;
        let capacity_type = self
            .capacity_type
            .map_or("spot and on-demand", CapacityType::as_str);
        let pool = self.pool.as_ref().map(|pool| format!(", pool {pool}"));
        let pool = pool.unwrap_or_default();
        let group = match &self.group {
            Some(group) if self.past_quantity => format!(", past what group {group} reserves"),
            Some(group) => format!(", group {group}"),
            None => String::new(),
        };
        write!(
            f,
            "{sizes} ({zones}, {capacity_type}{pool}{group}) is unavailable until {until:.0}: {code}"
        )
    }
}

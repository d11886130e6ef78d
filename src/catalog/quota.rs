//! The subscription's vCPU quota in one region.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::api::CapacityType;

const REGIONAL: &str = "cores";
const SPOT: &str = "lowprioritycores";

/// The name of a size's quota counter. Azure spells these irregularly, so case and spaces are
/// dropped.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct QuotaFamily(Arc<str>);

impl QuotaFamily {
    pub fn new(name: &str) -> Self {
        Self(name.to_ascii_lowercase().replace(' ', "").into())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl From<&str> for QuotaFamily {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}

impl fmt::Display for QuotaFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// One entry of the usages list.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    /// `name.value`, such as `cores` or `standardDSv5Family`.
    pub name: String,
    pub used: i64,
    pub limit: i64,
}

/// The counters as last read, plus what was charged since. A counter that is missing limits
/// nothing, so the default allows everything and leaves it to Azure to refuse.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    counters: BTreeMap<Arc<str>, Usage>,
}

impl Usage {
    pub fn left(&self) -> i64 {
        self.limit.saturating_sub(self.used).max(0)
    }
}

impl Quota {
    /// Keeps the vCPU counters. A negative limit means that there is none.
    pub fn new(usages: impl IntoIterator<Item = Usage>) -> Self {
        let counters = usages
            .into_iter()
            .map(|usage| (QuotaFamily::new(&usage.name).0, usage))
            .filter(|(key, usage)| {
                usage.limit >= 0 && (key.contains("family") || [REGIONAL, SPOT].contains(&&**key))
            });
        Self {
            counters: counters.collect(),
        }
    }

    pub fn usages(&self) -> impl Iterator<Item = &Usage> {
        self.counters.values()
    }

    /// The vCPUs that can still be bought; `None` if no counter is known to limit them.
    pub fn headroom(&self, family: &QuotaFamily, capacity_type: CapacityType) -> Option<i64> {
        keys(family, capacity_type)
            .filter_map(|key| self.counters.get(key))
            .map(Usage::left)
            .min()
    }

    /// Counts a machine that Azure's figures do not include yet.
    pub fn charge(&mut self, family: &QuotaFamily, vcpus: u32, capacity_type: CapacityType) {
        self.add(family, vcpus.into(), capacity_type);
    }

    /// Counts `vcpus` more, or fewer if that is negative.
    pub fn add(&mut self, family: &QuotaFamily, vcpus: i64, capacity_type: CapacityType) {
        for key in keys(family, capacity_type) {
            if let Some(usage) = self.counters.get_mut(key) {
                usage.used = usage.used.saturating_add(vcpus).max(0);
            }
        }
    }
}

/// A regular VM counts against the region and its family; a spot VM only against the spot total.
fn keys(family: &QuotaFamily, capacity_type: CapacityType) -> impl Iterator<Item = &str> {
    match capacity_type {
        CapacityType::OnDemand => [Some(REGIONAL), Some(family.as_str())],
        CapacityType::Spot => [Some(SPOT), None],
    }
    .into_iter()
    .flatten()
}

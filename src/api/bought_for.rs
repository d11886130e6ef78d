//! Why a claim was made, and why it has this offering. It is written once, with the claim.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::record::Cause;
use super::{NodeClaim, OfferingKey};

pub const ANNOTATION: &str = "windlass.dev/bought-for";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct BoughtFor {
    /// The number of pods planned onto it, by workload as `namespace/name`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub workloads: BTreeMap<String, usize>,
    /// The same for the room that it keeps, by CapacityBuffer.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub buffers: BTreeMap<String, usize>,
    /// Its offering has failed lately for this cause, and it finds out whether that is over.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub probe: Option<Cause>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback: Option<Fallback>,
}

/// The offering that would have been bought had it not been avoided.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Fallback {
    pub wanted: OfferingKey,
    /// What the claim's pods would have cost there, in USD an hour before commitments.
    pub wanted_price: f64,
    pub cause: Cause,
}

impl BoughtFor {
    /// Empty for a claim that someone else made.
    pub fn of(claim: &NodeClaim) -> Self {
        let stored = claim.annotation(ANNOTATION);
        (stored.and_then(|text| serde_json::from_str(text).ok())).unwrap_or_default()
    }

    pub fn annotation(&self) -> Option<(String, String)> {
        let text = serde_json::to_string(self).ok()?;
        (*self != Self::default()).then(|| (ANNOTATION.to_owned(), text))
    }
}

impl Fallback {
    /// A clause such as `in place of Standard_D2s_v5/1/spot, at 6.0 times its price, because …`.
    pub fn describe(&self, price: Option<f64>) -> String {
        let ratio = price.map(|price| price / self.wanted_price);
        let dearer = ratio.filter(|ratio| ratio.is_finite() && *ratio >= 1.05);
        let dearer = dearer.map(|ratio| format!(", at {ratio:.1} times the price"));
        format!(
            "in place of {}{}, because {}",
            self.wanted,
            dearer.unwrap_or_default(),
            self.cause.message
        )
    }
}

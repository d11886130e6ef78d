//! The price of a managed OS disk.

use std::collections::BTreeMap;

use super::Size;
use crate::api::AksNodeClassSpec;

pub const HOURS_A_MONTH: f64 = 730.0;

/// Each tier's number and GiB, and its list price in East US in USD a month: as Premium SSD, and as
/// Standard SSD.
const TIERS: [(u8, i32, f64, f64); 7] = [
    (4, 32, 5.28, 2.40),
    (6, 64, 10.21, 4.80),
    (10, 128, 19.71, 9.60),
    (15, 256, 38.01, 19.20),
    (20, 512, 73.22, 38.40),
    (30, 1024, 135.17, 76.80),
    (40, 2048, 259.05, 153.60),
];

/// A region's retail prices in USD a month, by tier, such as `P10`. A tier that is missing has its
/// built-in price.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DiskPrices(BTreeMap<String, f64>);

impl DiskPrices {
    /// Records a price. Zero is no price, and of two for one tier the dearer counts.
    pub fn insert(&mut self, tier: &str, monthly: f64) {
        if monthly.is_finite() && monthly > 0.0 {
            let held = self.0.entry(tier.to_ascii_uppercase()).or_default();
            *held = held.max(monthly);
        }
    }

    /// What the OS disk of this size and class costs an hour. AKS makes it Premium SSD where the
    /// size allows, and Azure bills the smallest tier that holds it.
    pub fn hourly(&self, size: &Size, class: &AksNodeClassSpec) -> f64 {
        if size.has_ephemeral_os_disk(class) {
            return 0.0;
        }
        let [.., largest] = TIERS;
        let holding = TIERS.into_iter().find(|it| it.1 >= class.os_disk_size_gb);
        let (number, _, premium, standard) = holding.unwrap_or(largest);
        let (letter, built_in) = match size.premium_io {
            true => ('P', premium),
            false => ('E', standard),
        };
        let listed = self.0.get(&format!("{letter}{number}"));
        listed.copied().unwrap_or(built_in) / HOURS_A_MONTH
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_disk_costs_the_smallest_tier_that_holds_it_unless_it_is_ephemeral() {
        let mut prices = DiskPrices::default();
        prices.insert("P6", 11.0);
        for (premium_io, local_gib, class, monthly) in [
            (true, 0, json!({}), 19.71),
            (false, 0, json!({}), 9.60),
            (true, 0, json!({"osDiskSizeGB": 129}), 38.01),
            (true, 0, json!({"osDiskSizeGB": 30}), 5.28),
            (true, 0, json!({"osDiskSizeGB": 64}), 11.0),
            (true, 150, json!({}), 0.0),
            (true, 100, json!({}), 19.71),
            (true, 150, json!({"osDiskType": "Managed"}), 19.71),
        ] {
            let size = Size {
                premium_io,
                ephemeral_os_bytes: local_gib << 30,
                ..Size::default()
            };
            let spec = serde_json::from_value(class.clone()).unwrap();
            assert_eq!(prices.hourly(&size, &spec), monthly / 730.0, "{class}");
        }
    }
}

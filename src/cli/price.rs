//! A price and its parts, as commands print them.

use serde::Serialize;

use crate::catalog::Price;

/// Drops the noise that sums of prices gather.
pub fn rounded(price: f64) -> f64 {
    (price * 1e9).round() / 1e9
}

/// In USD. The first is the second plus the third, less the fourth.
#[derive(Clone, Copy, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct PriceParts {
    pub price_per_hour: f64,
    vm_price_per_hour: f64,
    disk_price_per_hour: f64,
    prepaid_per_hour: f64,
}

impl PriceParts {
    pub fn of(price: Price) -> Self {
        let Price { vm, disk, prepaid } = price.rounded();
        Self {
            price_per_hour: rounded(price.hourly()),
            vm_price_per_hour: vm,
            disk_price_per_hour: disk,
            prepaid_per_hour: prepaid,
        }
    }

    /// Such as `VM $0.19, OS disk $0.03`.
    pub fn parts(&self, places: usize) -> String {
        let (vm, disk, prepaid) = (
            self.vm_price_per_hour,
            self.disk_price_per_hour,
            self.prepaid_per_hour,
        );
        let prepaid =
            (prepaid > 0.0).then(|| format!(", less ${prepaid:.places$} that commitments pay"));
        format!(
            "VM ${vm:.places$}, OS disk ${disk:.places$}{}",
            prepaid.unwrap_or_default()
        )
    }

    pub fn describe(&self, places: usize) -> String {
        format!(
            "${:.places$} an hour ({})",
            self.price_per_hour,
            self.parts(places)
        )
    }
}

//! Sizes, offerings, prices, quota, images and allocatable. Pure: `azure` fills the inputs.

mod allocatable;
pub mod ceilings;
mod disks;
mod extended;
mod facts;
mod gpu;
pub mod images;
mod instance_type;
mod learned;
pub mod machine;
mod prices;
mod quota;
mod quote;
pub mod reserved;
mod size;
#[cfg(test)]
pub mod tests;
mod unavailable;
mod version;

pub use disks::HOURS_A_MONTH;
pub use facts::{AgentPoolSize, ClusterFacts, NetworkProfile, UntriedKind};
pub use instance_type::{InstanceType, Offering, offering_labels};
pub use learned::{CurrentObjects, Daemons, Learned, Observation};
pub use prices::Prices;
pub use quota::{Quota, QuotaFamily, Usage};
pub use quote::{Price, PriceSource, Quote};
pub use size::{Arch, Size};
pub use unavailable::{Avoid, AvoidSizes, AvoidZones, Avoidance, Sizes, Unavailable, Zones};
pub use version::Version;

/// What one region sells to one subscription.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub region: String,
    pub sizes: Vec<Size>,
    pub prices: Prices,
}

impl Catalog {
    /// A VM's hourly price without its disk, for comparing with others. One that has none is made far dearer.
    pub fn comparable_price(
        &self,
        name: &str,
        capacity_type: crate::api::CapacityType,
    ) -> Option<f64> {
        let quote = self.prices.quote(self.size(name)?, capacity_type, None)?;
        let last_resort = false;
        Some(
            Quote {
                last_resort,
                ..quote
            }
            .rank(),
        )
    }

    /// Finds a size as Azure does, without regard to case.
    pub fn size(&self, name: &str) -> Option<&Size> {
        self.sizes
            .iter()
            .find(|size| size.name.eq_ignore_ascii_case(name))
    }
}

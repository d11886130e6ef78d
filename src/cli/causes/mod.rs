//! The one cause to name first for each pod, claim and pool that waits.

mod claim;
mod diagnosis;
mod pod;
mod pool;
#[cfg(test)]
mod tests;

pub use self::claim::{of_claim, of_node};
pub use self::diagnosis::Diagnosis;
pub use self::pod::{NOT_PLANNED, WaitingPod, waiting_pods};
pub use self::pool::{of_pools, unmet_conditions};

//! What a NodePool's status says, and how a static pool is scaled. No await, no clock, no lock.

mod replicas;
mod status;
#[cfg(test)]
mod tests;

pub use self::replicas::{Scaling, ScalingInputs, headcount, is_idle, members, scale};
pub use self::status::{
    StatusDecision, StatusInputs, class_readiness, invalid, is_valid, status, validate,
};

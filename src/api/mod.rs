//! Custom resources, labels and conditions.
//!
//! Karpenter's resources are generated from the types here. Those types read every object
//! that Karpenter's published definitions admit, and what they write is valid under both.
//!
//! To add a field to a node class, see [`nodeclass`].

pub mod agentpool;
pub mod annotations;
pub mod bought_for;
pub mod buffer;
pub mod commitment;
pub mod conditions;
mod crds;
pub mod hash;
pub mod intern;
pub mod labels;
mod move_reason;
mod nodeclaim;
pub mod nodeclass;
mod nodepool;
mod offering;
mod overlay;
pub mod period;
pub mod quantity;
mod reason;
pub mod record;
#[cfg(test)]
mod reference;
mod requirement;
pub mod resources;
mod schema;
pub mod setting;
pub mod taints;
pub mod text;
pub mod unknown;

pub use buffer::CapacityBuffer;
pub use commitment::Commitment;
pub use conditions::{Condition, ConditionStatus, Conditions};
pub use crds::crds;
pub use move_reason::MoveReason;
pub use nodeclaim::{ClaimResources, NodeClaim, NodeClaimSpec, NodeClaimStatus, NodeClassRef};
pub use nodeclass::{AksNodeClass, AksNodeClassSpec, AksNodeClassStatus};
pub use nodepool::{
    ConsolidationPolicy, DisruptionBudget, DisruptionReason, NodePool, NodePoolSpec, NodePoolStatus,
};
pub use offering::{CapacityType, OfferingKey, Zone};
pub use overlay::{NodeOverlay, NodeOverlaySpec, NodeOverlayStatus};
pub use period::{Period, parse_duration};
pub use reason::Reason;
pub use requirement::{Operator, Requirement};
pub use resources::{Quantities, Resources};

/// The finalizer that keeps a claim and its Node until the machine is gone.
pub const TERMINATION_FINALIZER: &str = "karpenter.sh/termination";
/// The finalizer that keeps a node class while claims use it.
pub const CLASS_FINALIZER: &str = "karpenter.azure.com/termination";

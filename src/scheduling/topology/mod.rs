//! The rules that say where a pod may go: node affinity, taints, pod affinity and anti-affinity,
//! topology spread, host ports and volumes.
//!
//! Pods are sorted into `groups`. Each group has a `relaxation`, the order in which it drops its
//! preferences, and a stage (`stages`) for each step of that. A rule counts a set of pods
//! (`counters`), either on one node (`colocation`) or in each domain of a topology key (`filters`).
//! `classes`, `selector` and `families` keep the counting in proportion to the pods, and `budget`
//! defers the pods for which that fails.

mod budget;
mod classes;
mod colocation;
mod counters;
mod families;
mod filters;
mod groups;
mod relaxation;
mod selector;
mod stages;
mod volumes;

pub use self::budget::PodsToPlan;
pub use self::colocation::{Cap, ColocationRules, Counter, Exclusion, HostPodCounts};
pub use self::filters::{Domain, NodeConstraints, NodeFilter, NodeFilters, TopologyKey};
pub use self::groups::{PodGroup, PodGroups};
pub use self::relaxation::{RuleKind, TopologyRule};
pub use self::stages::{DomainRule, DoubtfulZone, GroupStage, Stage, TopologyPlacement};
pub use self::volumes::{Storage, VolumeNeeds};

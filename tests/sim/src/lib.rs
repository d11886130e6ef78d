//! A simulated AKS cluster: Azure and the kubelets are played here, around a real Kubernetes
//! control plane.
//!
//! This crate depends on nothing in `windlass` and shares no wire type with it, so that one
//! misreading cannot pass on both sides. Tests start at [`Testbed`].

pub mod audit;
pub mod azure;
pub mod bench;
pub mod collector;
pub mod control_plane;
pub mod demo;
pub mod drill;
pub mod harness;
pub mod karpenter;
pub mod kube_api;
pub mod kubelet;
pub mod managed;
pub mod manifests;
pub mod mirror;
pub mod process;
pub mod prometheus;
pub mod scenario;
pub mod tenants;
pub mod tools;
pub mod up;
pub mod wait;
pub mod workloads;
pub mod world;

pub use audit::Rule;
pub use harness::{Daemon, Testbed};
pub use kube_api::Object;
pub use scenario::Scenario;

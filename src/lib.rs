//! Windlass gives Azure AKS clusters their nodes.
//!
//! This crate is a program; its only supported entry point is [`main`].

mod api;
mod arm;
mod autoscaler;
mod azure;
mod catalog;
mod cli;
mod cluster;
#[cfg(test)]
mod compatibility;
mod controllers;
mod daemon;
mod fleet;
#[cfg(test)]
mod fuzz;
#[doc(hidden)]
pub mod harness;
mod plan;
mod telemetry;

pub use cli::main;

//! One request to Azure Resource Manager: token, budget, retry, paging, long-running operations.
//!
//! Sending is split in two. [`Arm::permit`] waits for the budget and [`Arm::send`] makes one
//! attempt, so a caller can go on gathering a batch while it waits and is never made to repeat a
//! create whose outcome it does not know. [`Arm::call`] joins the two, with retries, for requests
//! that are safe to repeat.

mod budget;
mod client;
mod cloud;
mod credential;
mod error;
mod flags;
mod operation;
mod paging;
mod request;
mod retry;
mod settings;
mod transport;

#[cfg(test)]
pub mod script;
#[cfg(test)]
mod tests;

pub use budget::{AksBucket, BudgetSettings, Permit, Route, Urgency};
pub use client::{Arm, WriteGuard};
pub use error::{ApiError, Error, Refusal, clip};
pub use flags::{from_flags, given};
pub use operation::{Operation, Progress};
pub use paging::{Listed, Paging};
pub use request::{Reply, Request};
pub use retry::Backoff;
pub use settings::{Settings, SettingsError};
pub use transport::{Transport, TransportError};

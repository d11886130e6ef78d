//! The provider against the simulated Azure, on a paused clock.

mod budget;
mod catalog;
mod chaos;
mod losses;
mod ownership;
mod promises;
mod rig;
mod roll;
mod settings;
mod states;
mod tags;

pub use self::rig::client;

//! Decisions about ordinary agent pools: what an AgentPool asks of one ([`decide`]), and what
//! cluster-autoscaler does ([`Tally`]). A [`Turn`] puts their writes in order.

mod declared;
mod deletes;
mod properties;
mod tally;
mod template;
mod turn;

pub use declared::{Health, REPAIR, Verdict, Wish};
use declared::{Step, decide};
pub use deletes::Deletes;
use properties::{Counts, resized};
pub use tally::{Carried, Instance, Intent, Nodes, Objection, Standing, Tally};
pub use template::{GPU_LABEL, Template, template};
pub use turn::{DELETION, Outcome, Turn, Write};

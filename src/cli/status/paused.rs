//! The pauses in force, as commands print them.

use std::fmt;

use itertools::Itertools;
use jiff::Timestamp;
use serde::Serialize;

use crate::api::text::line;
use crate::cli::output::span;
use crate::model::{Pause, Pauses};

#[derive(Serialize)]
pub struct Paused {
    pauses: Vec<Pause>,
    #[serde(skip)]
    now: Timestamp,
}

impl Paused {
    pub fn of(pauses: &Pauses, now: Timestamp) -> Self {
        let pauses = pauses.in_force(now).cloned().collect();
        Self { pauses, now }
    }
}

impl fmt::Display for Paused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for pause in &self.pauses {
            write!(f, "PAUSED: no node of {} is removed", line(pause.scope()))?;
            match pause.until {
                Some(until) => writeln!(f, " for {}, until {until:.0}.", span(self.now, until))?,
                None => writeln!(f, " until this is mended:")?,
            }
            let by = (!pause.by.is_empty()).then(|| format!("By {}", pause.by));
            let reason = Some(pause.reason.clone()).filter(|it| !it.is_empty());
            let detail = [by, reason, pause.fault.clone()]
                .into_iter()
                .flatten()
                .join(": ");
            if !detail.is_empty() {
                writeln!(f, "  {}", line(detail))?;
            }
        }
        Ok(())
    }
}

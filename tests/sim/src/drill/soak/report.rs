//! What a soak measured, and whether that passes.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use super::growth::{Reading, Trend};

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    pub seed: u64,
    pub seconds: u64,
    pub machines: usize,
    /// Faults that struck, by kind.
    pub struck: BTreeMap<String, usize>,
    /// The rest is of the daemon's last, unbroken life.
    pub features: BTreeMap<&'static str, usize>,
    pub trends: [Trend; 3],
    pub readings: Vec<Reading>,
}

impl Report {
    pub fn failures(&self) -> Vec<String> {
        let missing = self.features.iter().filter(|(_, count)| **count == 0);
        let grown = self.trends.iter().filter(|trend| !trend.is_flat());
        missing
            .map(|(feature, _)| format!("never happened: {feature}"))
            .chain(grown.map(|it| format!("grew from {} to {}: {}", it.early, it.late, it.of)))
            .collect()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let faults: usize = self.struck.values().sum();
        writeln!(
            out,
            "Seed {}: {faults} faults struck in {} s, over the lives of {} simulated machines",
            self.seed, self.seconds, self.machines
        )?;
        for (kind, count) in &self.struck {
            writeln!(out, "  {count:5} {kind}")?;
        }
        writeln!(out, "In the daemon's last, unbroken life:")?;
        for (feature, count) in &self.features {
            writeln!(out, "  {count:5} {feature}")?;
        }
        write!(
            out,
            "{:14} {:>12} {:>12} {:>8}",
            "", "middle third", "last third", "limit"
        )?;
        for it in &self.trends {
            write!(
                out,
                "\n  {:12} {:12} {:12} {:8}",
                it.of, it.early, it.late, it.limit
            )?;
        }
        Ok(())
    }
}

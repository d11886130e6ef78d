//! What is remembered about earlier moves. It is stored in the ConfigMap, so it survives a restart.

mod drift_stops;
mod relocations;
mod review;

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use self::drift_stops::DriftStops;
use self::relocations::Relocations;
use self::review::HoldOffs;
pub(super) use self::review::Review;
use super::report::{Method, MoveReport};

/// These limits keep the reports to a small part of a ConfigMap's megabyte.
const MAX_REPORTS: usize = 50;
const MAX_REPORT_BYTES: usize = 300_000;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct MoveHistory {
    #[serde(rename = "strikes")]
    pub(super) hold_offs: HoldOffs,
    #[serde(rename = "stops")]
    pub(super) drift_stops: DriftStops,
    #[serde(skip_serializing_if = "Relocations::is_empty")]
    pub(super) relocations: Relocations,
    /// The latest moves, oldest first. Relocations and removals of empty nodes are left out.
    reports: VecDeque<MoveReport>,
}

impl MoveHistory {
    pub fn reports(&self) -> impl Iterator<Item = &MoveReport> {
        self.reports.iter()
    }

    pub(super) fn remember(&mut self, report: &MoveReport) {
        if matches!(report.method, Method::Empty | Method::Relocation) {
            return;
        }
        let size = |report: &MoveReport| {
            200 * (report.leaving.len() + report.arriving.len())
                + report
                    .pods
                    .iter()
                    .map(|(pod, to)| pod.len() + to.len() + 8)
                    .sum::<usize>()
        };
        let mut report = report.clone();
        report.pods.truncate(500);
        self.reports.push_back(report);
        while self.reports.len() > MAX_REPORTS
            || self.reports.iter().map(size).sum::<usize>() > MAX_REPORT_BYTES
        {
            self.reports.pop_front();
        }
    }
}

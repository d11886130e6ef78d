//! Whether one process's memory, series and open files stay flat.

use anyhow::{Context, Result};
use itertools::Itertools;
use serde::Serialize;

use crate::harness::Metrics;

#[derive(Clone, Copy, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Reading {
    pub second: u64,
    /// Resident anonymous memory. The rest is the program's own file, paged in as it is needed.
    pub memory_kib: usize,
    /// Without those of one node or pod, which follow the cluster's size.
    pub series: usize,
    pub open_files: usize,
}

impl Reading {
    pub fn take(second: u64, pid: u32, metrics: &Metrics) -> Result<Self> {
        let status = std::fs::read_to_string(format!("/proc/{pid}/status"))?;
        let memory = status
            .lines()
            .find_map(|line| line.strip_prefix("RssAnon:"));
        let memory = memory.context("the kernel gives no RssAnon")?;
        let lasting = metrics.samples.iter().filter(|sample| {
            !sample.labels.contains_key("node_name") && sample.name != "karpenter_pods_state"
        });
        Ok(Self {
            second,
            memory_kib: memory.trim_end_matches("kB").trim().parse()?,
            series: lasting.count(),
            open_files: std::fs::read_dir(format!("/proc/{pid}/fd"))?.count(),
        })
    }
}

/// One figure in the middle and in the last third of a life. The first third is left to warming up.
#[derive(Debug, Serialize)]
pub struct Trend {
    pub of: &'static str,
    pub early: usize,
    pub late: usize,
    /// The most that `late` may be.
    pub limit: usize,
}

impl Trend {
    pub fn is_flat(&self) -> bool {
        self.late <= self.limit
    }
}

/// Each third is taken at its lower quartile: work in hand makes peaks, and a leak lifts the floor.
pub fn trends(readings: &[Reading]) -> Result<[Trend; 3]> {
    let third = readings.len() / 3;
    anyhow::ensure!(third >= 4, "{} readings show no trend", readings.len());
    let trend = |of, figure: fn(&Reading) -> usize, percent: usize| {
        let [early, late] = [third, readings.len() - third].map(|start| {
            let figures = readings[start..][..third].iter().map(figure);
            figures.sorted().collect_vec()[third / 4]
        });
        Trend {
            of,
            early,
            late,
            limit: early + (early * percent).div_ceil(100),
        }
    };
    Ok([
        trend("memory, KiB", |it| it.memory_kib, 10),
        trend("series", |it| it.series, 1),
        trend("open files", |it| it.open_files, 25),
    ])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn is_flat(figure: fn(usize) -> usize) -> [bool; 3] {
        let readings = (0..90).map(|at| Reading {
            second: at as u64,
            memory_kib: figure(at),
            series: figure(at),
            open_files: figure(at),
        });
        trends(&readings.collect_vec())
            .unwrap()
            .map(|it| it.is_flat())
    }

    #[test]
    fn a_steady_climb_is_growth_but_warming_up_and_peaks_are_not() {
        assert_eq!(is_flat(|at| 1000 + 50 * at), [false; 3]);
        assert_eq!(is_flat(|at| 1000 + at), [true, false, true]);
        assert_eq!(is_flat(|at| 1000 + 50 * at.min(30)), [true; 3]);
        assert_eq!(is_flat(|at| 1000 + 50 * at * (at % 2)), [true; 3]);
        assert!(trends(&[]).is_err());
    }
}

//! The figures of one run, and their tables.

use comfy_table::{Table, presets};
use itertools::Itertools;
use serde::Serialize;

use super::burst::{Burst, Phase};
use super::program::Program;
use super::settle::Bill;

#[derive(Default, Serialize)]
pub struct Report {
    pub bursts: Vec<Burst>,
    pub bills: Vec<Bill>,
}

/// One program's entry in a row. Only a finished job has a value to compare.
struct Cell {
    text: String,
    value: Option<f64>,
}

impl Cell {
    fn new(value: f64, decimals: usize, unit: &str) -> Self {
        Self {
            text: format!("{value:.decimals$}{unit}"),
            value: Some(value),
        }
    }

    fn count(count: usize) -> Self {
        Self::new(count as f64, 0, "")
    }

    fn words(text: impl Into<String>) -> Self {
        Self {
            text: text.into(),
            value: None,
        }
    }

    fn seconds(seconds: Option<f64>, otherwise: &str) -> Self {
        seconds.map_or(Self::words(otherwise), |it| Self::new(it, 1, " s"))
    }

    fn comparable(self, finished: bool) -> Self {
        Self {
            value: self.value.filter(|_| finished),
            ..self
        }
    }
}

type Column = (Program, Vec<(&'static str, Cell)>);

fn burst_column(burst: &Burst) -> Column {
    let (up, down) = (&burst.up, burst.down.as_ref());
    let finished = down.is_some_and(|down| down.seconds.is_some());
    let total = |count: fn(&Phase) -> usize| {
        Cell::count(count(up) + down.map_or(0, count)).comparable(finished)
    };
    let time = |phase: &Phase| {
        let collapse = format!(
            "UNFINISHED: {} left at {} s",
            phase.left, burst.limit_seconds
        );
        Cell::seconds(phase.seconds, &collapse)
    };
    let calls = |phase: &Phase| Cell::count(phase.calls.all).comparable(phase.seconds.is_some());
    let cells = vec![
        ("Calls, up and down", total(|it| it.calls.all)),
        ("Calls up", calls(up)),
        ("Calls down", down.map_or(Cell::words("not run"), calls)),
        ("429s", total(|it| it.calls.throttled)),
        (
            "Machines created",
            Cell::count(burst.machines_created).comparable(finished),
        ),
        (
            "All accepted",
            Cell::seconds(burst.accepted_seconds, "UNFINISHED"),
        ),
        ("All pods Ready", time(up)),
        ("All gone", down.map_or(Cell::words("not run"), time)),
        (
            "Peak memory",
            Cell::new(burst.usage.peak_mib, 0, " MiB").comparable(finished),
        ),
        (
            "Processor time",
            Cell::new(burst.usage.cpu_seconds, 1, " s").comparable(finished),
        ),
    ];
    (burst.program, cells)
}

fn bill_column(bill: &Bill) -> Column {
    let cells = [
        ("Dollars an hour", Cell::new(bill.dollars_an_hour, 3, "")),
        (
            "Of that, disks",
            Cell::new(bill.disk_dollars_an_hour, 3, ""),
        ),
        ("Evictions", Cell::count(bill.evictions)),
        ("Machines", Cell::count(bill.machines.values().sum())),
        ("Machines created", Cell::count(bill.machines_created)),
        (
            "Settled after",
            Cell::seconds(bill.settled_seconds, "UNFINISHED"),
        ),
    ];
    let cells = cells.map(|(name, cell)| (name, cell.comparable(bill.settled_seconds.is_some())));
    (bill.program, cells.into())
}

/// windlass's figure as a share of Karpenter's.
fn ratio(columns: &[Column], row: usize) -> Option<String> {
    let of = |program| columns.iter().find(|it| it.0 == program)?.1[row].1.value;
    let ratio = of(Program::Windlass)? / of(Program::Karpenter).filter(|it| *it > 0.0)?;
    Some(match ratio > 0.0 && ratio < 0.5 {
        true => format!("1/{:.1}", 1.0 / ratio),
        false => format!("{ratio:.2}"),
    })
}

/// `columns` is never empty.
fn table(title: &str, columns: &[Column]) -> String {
    let mut table = Table::new();
    let programs = columns.iter().map(|it| it.0.to_string());
    let header = [String::new()]
        .into_iter()
        .chain(programs)
        .chain(["Ratio".into()]);
    table
        .load_preset(presets::NOTHING)
        .set_header(header.collect_vec());
    for (row, (name, _)) in columns[0].1.iter().enumerate() {
        let cells = columns.iter().map(|it| it.1[row].1.text.clone());
        let cells = [name.to_string()]
            .into_iter()
            .chain(cells)
            .chain(ratio(columns, row));
        table.add_row(cells.collect_vec());
    }
    format!("Simulated Azure: {title}\n\n{}\n\n", table.trim_fmt())
}

impl Report {
    pub fn tables(&self) -> String {
        let bursts = self
            .bursts
            .chunk_by(|a, b| (a.nodes, a.throttles) == (b.nodes, b.throttles));
        let bursts = bursts.map(|runs| {
            let Burst {
                nodes,
                throttles,
                boot_seconds,
                ..
            } = &runs[0];
            let title = format!("{nodes} nodes, {boot_seconds} s boots, throttles {throttles}");
            table(&title, &runs.iter().map(burst_column).collect_vec())
        });
        let bills = self
            .bills
            .chunk_by(|a, b| a.workload == b.workload)
            .map(|runs| {
                let title = format!("the workload {}, {} pods", runs[0].workload, runs[0].pods);
                table(&title, &runs.iter().map(bill_column).collect_vec())
            });
        bursts.chain(bills).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::super::burst::Throttles;
    use super::*;
    use crate::bench::meter::{Calls, Usage};

    fn burst(program: Program, all: usize, seconds: Option<f64>) -> Burst {
        let phase = || Phase {
            calls: Calls {
                all,
                ..Calls::default()
            },
            seconds,
            left: 37,
        };
        Burst {
            program,
            nodes: 100,
            throttles: Throttles::Shared,
            boot_seconds: 90.0,
            limit_seconds: 600.0,
            machines_created: 100,
            accepted_seconds: seconds,
            up: phase(),
            down: seconds.map(|_| phase()),
            usage: Usage {
                resident_mib: 1.0,
                peak_mib: 1.0,
                cpu_seconds: 1.0,
            },
        }
    }

    #[test]
    fn a_collapse_is_named_and_gives_no_ratio() {
        for (seconds, rows) in [
            (
                Some(100.0),
                [
                    "Calls, up and down 40 2000 1/50.0",
                    "All pods Ready 95.0 s 100.0 s 0.95",
                ],
            ),
            (
                None,
                [
                    "Calls, up and down 40 1000",
                    "All pods Ready 95.0 s UNFINISHED: 37 left at 600 s",
                ],
            ),
        ] {
            let bursts = vec![
                burst(Program::Windlass, 20, Some(95.0)),
                burst(Program::Karpenter, 1000, seconds),
            ];
            let tables = Report {
                bursts,
                bills: Vec::new(),
            }
            .tables();
            let lines = tables
                .lines()
                .map(|it| it.split_whitespace().join(" "))
                .collect_vec();
            assert!(
                rows.iter().all(|row| lines.iter().any(|it| it == row)),
                "{tables}"
            );
        }
    }
}

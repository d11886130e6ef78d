//! The figures of one run, and their tables.

use comfy_table::{Table, presets};
use itertools::Itertools;
use serde::{Deserialize, Serialize};

use super::burst::{Burst, Phase, Throttles};
use super::program::Program;
use super::settle::Bill;

#[derive(Default, Deserialize, Serialize)]
pub struct Report {
    pub bursts: Vec<Burst>,
    pub bills: Vec<Bill>,
}

/// One program's entry in a row. Only a finished job has a value to compare.
pub struct Cell {
    pub text: String,
    pub value: Option<f64>,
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

/// One job, as each program did it.
pub struct Comparison {
    pub title: String,
    /// Whether it belongs in the chart.
    pub headline: bool,
    /// Never empty.
    pub columns: Vec<Column>,
}

fn burst_column(burst: &Burst) -> Column {
    let (up, down) = (&burst.up, burst.down.as_ref());
    let finished = down.is_some_and(|down| down.seconds.is_some());
    let usage = down.unwrap_or(up).usage;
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
            Cell::new(usage.peak_mib, 0, " MiB").comparable(finished),
        ),
        (
            "Processor time",
            Cell::new(usage.cpu_seconds, 1, " s").comparable(finished),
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

/// Each workload has one weight in the average, whatever it costs.
fn totals(pairs: &[[&Bill; 2]]) -> Comparison {
    let column = |side: usize| {
        let bills = || pairs.iter().map(|pair| pair[side]);
        let shares =
            (pairs.iter()).map(|pair| pair[side].dollars_an_hour / pair[1].dollars_an_hour);
        let average = 100.0 * shares.sum::<f64>() / pairs.len() as f64;
        let cells = [
            ("Average bill", Cell::new(average, 1, "%")),
            (
                "Evictions",
                Cell::count(bills().map(|it| it.evictions).sum()),
            ),
            (
                "Machines created",
                Cell::count(bills().map(|it| it.machines_created).sum()),
            ),
        ];
        (pairs[0][side].program, cells.into())
    };
    Comparison {
        title: format!("the {} workloads that both settled", pairs.len()),
        headline: true,
        columns: vec![column(0), column(1)],
    }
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

fn table(Comparison { title, columns, .. }: &Comparison) -> String {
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
    /// Puts the programs side by side, whatever the order in which they ran.
    pub fn sort(&mut self) {
        (self.bursts).sort_by_key(|it| {
            (
                it.nodes,
                it.throttles,
                it.boot_seconds.to_bits(),
                it.program,
            )
        });
        self.bills.sort_by_key(|it| (it.workload, it.program));
    }

    pub fn comparisons(&self) -> Vec<Comparison> {
        let bursts = self.bursts.chunk_by(|a, b| a.job() == b.job()).map(|runs| {
            let (nodes, throttles, boot) = runs[0].job();
            Comparison {
                title: format!("{nodes} nodes, {boot} s boots, throttles {throttles}"),
                headline: throttles == Throttles::Off,
                columns: runs.iter().map(burst_column).collect(),
            }
        });
        let workloads = || self.bills.chunk_by(|a, b| a.workload == b.workload);
        let bills = workloads().map(|runs| Comparison {
            title: format!("the workload {}, {} pods", runs[0].workload, runs[0].pods),
            headline: false,
            columns: runs.iter().map(bill_column).collect(),
        });
        let settled = workloads()
            .filter_map(|runs| {
                runs.iter()
                    .filter(|it| it.settled_seconds.is_some())
                    .collect_array()
            })
            .collect_vec();
        let totals = (settled.len() > 1).then(|| totals(&settled));
        bursts.chain(bills).chain(totals).collect()
    }

    pub fn tables(&self) -> String {
        self.comparisons().iter().map(table).collect()
    }
}

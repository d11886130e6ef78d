use itertools::Itertools;

use super::burst::{Burst, Phase};
use super::settle::Bill;
use super::*;
use crate::bench::meter::{Calls, Usage};

fn burst(program: Program, all: usize, seconds: Option<f64>) -> Burst {
    let usage = Usage {
        resident_mib: 1.0,
        peak_mib: 1.0,
        cpu_seconds: 1.0,
    };
    let phase = || Phase {
        calls: Calls {
            all,
            ..Calls::default()
        },
        seconds,
        left: 37,
        usage,
    };
    Burst {
        program,
        nodes: 100,
        throttles: Throttles::Off,
        boot_seconds: 90.0,
        limit_seconds: 600.0,
        machines_created: 100,
        accepted_seconds: seconds,
        idle: usage,
        up: phase(),
        down: seconds.map(|_| phase()),
    }
}

fn assert_rows(report: &Report, rows: &[&str]) {
    let tables = report.tables();
    let lines = tables.lines().map(|it| it.split_whitespace().join(" "));
    let lines = lines.collect_vec();
    assert!(
        rows.iter().all(|row| lines.iter().any(|it| it == row)),
        "{tables}"
    );
}

#[test]
fn a_collapse_is_named_and_gives_no_ratio_and_no_bar() {
    for (seconds, rows, bars) in [
        (
            Some(100.0),
            [
                "Calls, up and down 40 2000 1/50.0",
                "All pods Ready 95.0 s 100.0 s 0.95",
            ],
            ["3", "110"],
        ),
        (
            None,
            [
                "Calls, up and down 40 1000",
                "All pods Ready 95.0 s UNFINISHED: 37 left at 600 s",
            ],
            ["110", "0"],
        ),
    ] {
        let bursts = vec![
            burst(Program::Windlass, 20, Some(95.0)),
            burst(Program::Karpenter, 1000, seconds),
        ];
        let report = Report {
            bursts,
            bills: Vec::new(),
        };
        assert_rows(&report, &rows);
        let chart = chart::draw(&report);
        let widths = chart.lines().filter(|it| it.starts_with("<rect x"));
        let widths = widths.filter_map(|it| it.split('"').nth(5));
        assert_eq!(widths.take(2).collect_vec(), bars, "{chart}");
        assert_eq!(chart.contains("unfinished"), seconds.is_none());
    }
}

#[test]
fn the_average_weighs_workloads_alike_and_leaves_out_the_unsettled() -> Result<()> {
    use {Program::*, Workload::*};
    let bills = [
        (Karpenter, Services, 100.0, 30, true),
        (Karpenter, Large, 2.0, 10, true),
        (Karpenter, Growing, 9.0, 99, false),
        (Windlass, Services, 90.0, 1, true),
        (Windlass, Large, 1.0, 3, true),
        (Windlass, Growing, 1.0, 0, true),
    ];
    let bills = bills.map(
        |(program, workload, dollars_an_hour, evictions, settled)| Bill {
            program,
            workload,
            pods: 1,
            settled_seconds: settled.then_some(1.0),
            dollars_an_hour,
            disk_dollars_an_hour: 0.0,
            evictions,
            machines_created: 1,
            machines: Default::default(),
        },
    );
    let stored = serde_json::to_string(&Report {
        bursts: Vec::new(),
        bills: bills.into(),
    })?;
    let mut report: Report = serde_json::from_str(&stored)?;
    report.sort();
    let title = "Simulated Azure: the 2 workloads that both settled";
    assert_rows(
        &report,
        &[
            title,
            "Average bill 70.0% 100.0% 0.70",
            "Evictions 4 40 1/10.0",
        ],
    );
    Ok(())
}

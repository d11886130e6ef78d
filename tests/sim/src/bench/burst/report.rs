//! The figures of one run, and their table.

use std::time::Duration;

use comfy_table::{Table, presets};
use serde::Serialize;

use super::floor::Floor;
use crate::bench::meter::Calls;

/// Times count from the applying of the pools, which is before the first claim.
#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Up {
    pub calls: Calls,
    pub accepted_seconds: f64,
    pub ready_seconds: f64,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Down {
    pub calls: Calls,
    pub gone_seconds: f64,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Rest {
    pub seconds: f64,
    pub calls: Calls,
    pub calls_per_second: f64,
    pub kubernetes_writes: usize,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Figures {
    nodes: usize,
    sizes: usize,
    boot_seconds: f64,
    neighbour: f64,
    pub pod_to_put_seconds: Option<f64>,
    pub up: Up,
    pub rest: Option<Rest>,
    pub restart: Option<Calls>,
    pub down: Option<Down>,
    pub failure_noticed_seconds: Option<f64>,
    pub total: Calls,
    pub floor: Floor,
}

/// One line of the table.
#[derive(Default)]
struct Row {
    name: &'static str,
    unit: &'static str,
    decimals: usize,
    ours: Option<f64>,
    at_most: Option<f64>,
    floor: Option<f64>,
}

impl Figures {
    pub fn new(nodes: usize, sizes: usize, boot: Duration, neighbour: f64) -> Self {
        Self {
            nodes,
            sizes,
            boot_seconds: boot.as_secs_f64(),
            neighbour,
            ..Self::default()
        }
    }

    #[rustfmt::skip]
    fn rows(&self) -> Vec<Row> {
        let (Self { up, floor, .. }, down) = (self, self.down.as_ref());
        let number = |count: usize| Some(count as f64);
        let count = |name, ours: Option<usize>| Row { name, ours: ours.and_then(number), ..Row::default() };
        let time = |name, ours| Row { name, ours, unit: " s", decimals: 1, ..Row::default() };
        // The targets are for a subscription of our own, and some only for up to 1,000 nodes.
        let alone = |target: f64| (self.neighbour == 0.0).then_some(target);
        let small = |target: f64| alone(target).filter(|_| self.nodes <= 1000);
        let share = 100.0 * self.total.throttled as f64 / self.total.all.max(1) as f64;
        vec![
            Row { at_most: alone(0.0), ..count("429s", Some(self.total.throttled)) },
            Row { name: "Share of calls that got 429", ours: Some(share), unit: "%", decimals: 1, at_most: Some(5.0), ..Row::default() },
            Row { at_most: small(150.0), floor: number(floor.calls_up), ..count("Calls until all are Ready", Some(up.calls.all)) },
            Row { at_most: small(30.0), floor: Some(floor.accepted_seconds), ..time("Last machine accepted", Some(up.accepted_seconds)) },
            Row { floor: Some(floor.ready_seconds), ..time("All Ready", Some(up.ready_seconds)) },
            Row { at_most: small(if self.nodes <= 100 { 15.0 } else { 60.0 }), ..time("Late failure to its delete, worst", self.failure_noticed_seconds) },
            Row { at_most: small(100.0), ..count("Calls to remove all", down.map(|down| down.calls.all)) },
            time("All gone", down.map(|down| down.gone_seconds)),
            Row { name: "At rest, share of the refill", ours: self.rest.as_ref().map(|rest| 100.0 * rest.calls_per_second), unit: "%", at_most: Some(25.0), ..Row::default() },
            Row { at_most: Some(0.0), ..count("At rest, Kubernetes writes", self.rest.as_ref().map(|rest| rest.kubernetes_writes)) },
            Row { at_most: number(floor.list_pages + 10), floor: number(floor.list_pages), ..count("Calls to adopt after a restart", self.restart.as_ref().map(|calls| calls.all)) },
            Row { at_most: alone(1.5), decimals: 2, ..time("One pod to its PUT, worst", self.pod_to_put_seconds) },
        ]
    }

    pub fn table(&self) -> String {
        let mut table = Table::new();
        table
            .load_preset(presets::NOTHING)
            .set_header(["", "windlass", "target", "floor"]);
        for row in self.rows() {
            let Some(ours) = row.ours else { continue };
            let show = |value: Option<f64>| {
                value
                    .map(|value| format!("{value:.*}{}", row.decimals, row.unit))
                    .unwrap_or_default()
            };
            let verdict = row
                .at_most
                .map_or("", |limit| if ours <= limit { " met" } else { " MISSED" });
            table.add_row([
                row.name.into(),
                show(Some(ours)),
                show(row.at_most) + verdict,
                show(row.floor),
            ]);
        }
        format!(
            "Simulated Azure: {} nodes of {} size(s), {} s boots, a neighbour taking {} calls a second\n\n{table}",
            self.nodes, self.sizes, self.boot_seconds, self.neighbour,
        )
    }
}

//! How long each of the commands for whoever is on call takes to answer, in a large cluster.

use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use comfy_table::{Table, presets};
use serde::Serialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::Instant;

use super::meter::verdict;
use crate::manifests::{class, deployment};
use crate::{Object, Testbed};

const TARGET_SECONDS: f64 = 3.0;
const RUNS: usize = 3;

/// Each command, with the median of its seconds.
#[derive(Serialize)]
pub struct CommandTimes(Vec<(String, f64)>);

impl CommandTimes {
    /// The cluster must have the class `default` and the pool `main`.
    pub async fn measure(bed: &Testbed) -> Result<Self> {
        let claims = bed.kube.list("nodeclaims").await?;
        let node = claims.first().context("no claim")?.text("/status/nodeName");
        let pods = bed.kube.select("pods", "app=large0").await?;
        let pod = pods
            .first()
            .map(|pod| format!("explain pod/{}", pod.name()));
        let edits = [
            ("roll.json", class("default", json!({"maxPods": 100}))),
            ("release.json", deployment("release", 100, "1", json!({}))),
        ];
        for (file, manifest) in edits {
            std::fs::write(bed.dir.join(file), manifest.to_string())?;
        }
        let node = format!("explain node/{node}");
        let commands = [
            "status",
            "status --watch",
            "history --since 7d",
            "cost --by node",
            &node,
        ]
        .into_iter()
        .chain(pod.as_deref())
        .chain([
            "explain nodepool/main",
            "diff -f release.json",
            "diff -f roll.json",
        ])
        .chain(["pause --for 1m", "resume", "retry"]);
        let mut times = Vec::new();
        for command in commands {
            let mut runs = Vec::new();
            for _ in 0..RUNS {
                runs.push(seconds_to_answer(bed, command).await?);
            }
            runs.sort_by(f64::total_cmp);
            let name = command.split('/').next().unwrap_or_default();
            times.push((name.to_owned(), runs[RUNS / 2]));
        }
        Ok(Self(times))
    }

    pub fn table(&self, nodes: usize) -> Table {
        let (mut table, target) = (Table::new(), (nodes <= 1000).then_some(TARGET_SECONDS));
        table.load_preset(presets::NOTHING);
        table.set_header(["command", "seconds", "target"]);
        for (name, seconds) in &self.0 {
            table.add_row([
                name.clone(),
                format!("{seconds:.2}"),
                verdict(*seconds, target),
            ]);
        }
        table
    }
}

/// A command prints its whole answer at once, so its first line marks the time.
async fn seconds_to_answer(bed: &Testbed, command: &str) -> Result<f64> {
    let args = Vec::from_iter(command.split(' ').chain(["-o", "json"]));
    let mut launch = tokio::process::Command::from(bed.windlass(&args));
    launch.current_dir(&bed.dir).kill_on_drop(true);
    let start = Instant::now();
    let mut child = launch.stdout(Stdio::piped()).spawn()?;
    let output = child.stdout.take().context("no output")?;
    let line = BufReader::new(output).lines().next_line().await?;
    ensure!(line.is_some(), "`windlass {command}` failed");
    Ok(start.elapsed().as_secs_f64())
}

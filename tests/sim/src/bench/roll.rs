//! A new node image is rolled through a fleet, with Azure's published throttles on. The auditor
//! fails the run if a budget is broken, a pod goes other than by eviction, or Azure answers 429.

use std::time::Duration;

use anyhow::{Result, ensure};
use serde::Serialize;
use serde_json::json;

use super::Output;
use super::commands::CommandTimes;
use crate::azure::Step;
use crate::harness::Binary;
use crate::manifests::{class, deployment, pdb, pool};
use crate::{Object, Scenario, Testbed, wait};

const IMAGE: &str = "209901.01.0";
const PODS_PER_APP: usize = 100;
const PATIENCE: Duration = Duration::from_secs(2 * 3600);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    binary: Binary,
    /// How many nodes, each with one pod
    #[arg(long, default_value = "1000", value_parser = clap::value_parser!(u16).range(10..=5000))]
    nodes: u16,
    /// From an accepted create to its Node
    #[arg(long, default_value = "30s", value_parser = humantime::parse_duration)]
    boot: Duration,
    /// A table for people, or JSON for scripts
    #[arg(short, long, default_value = "table")]
    output: Output,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Figures {
    nodes: usize,
    seconds: u64,
    machines_created: usize,
    most_machines: usize,
    azure_calls: usize,
    azure_writes: usize,
    throttled: usize,
    /// With the whole roll in the journal.
    commands: CommandTimes,
}

pub async fn run(args: Args) -> Result<()> {
    let nodes = usize::from(args.nodes);
    let scenario = Scenario::large(args.boot);
    let bed = Testbed::with(args.binary.path()?, scenario).await?;
    let daemon = bed
        .daemon()
        .uncharted()
        .without_lease(true)
        .env("IMAGE_REFRESH_INTERVAL", "30s")
        .start()
        .await?;
    bed.apply([
        class("default", json!({})),
        pool(
            "main",
            json!({"disruption": {"budgets": [{"nodes": "10%"}]}}),
        ),
    ])
    .await?;
    for first in (0..nodes).step_by(PODS_PER_APP) {
        let app = format!("app{first}");
        bed.apply([
            deployment(&app, PODS_PER_APP.min(nodes - first), "1", json!({})),
            pdb(&app, json!({"maxUnavailable": "10%"})),
        ])
        .await?;
    }
    let settle = async |image: &str| {
        // Azure's side costs nothing to ask, so the control plane is asked only once that is done.
        wait::until_within(PATIENCE, "the fleet", async || {
            daemon.ensure_running()?;
            let machines = bed.azure.machines();
            ensure!(
                machines.len() == nodes
                    && machines
                        .iter()
                        .all(|machine| machine.running && machine.image.ends_with(image))
            );
            tokio::time::sleep(Duration::from_secs(2)).await;
            bed.has_claims(nodes).await?;
            ensure!(
                bed.kube
                    .list("pods")
                    .await?
                    .iter()
                    .filter(|pod| pod.is_ready())
                    .count()
                    == nodes
            );
            Ok(())
        })
        .await
    };
    settle("").await?;

    let (calls, changes, start) = (
        bed.azure.requests().len(),
        bed.azure.changes().len(),
        bed.azure.elapsed(),
    );
    bed.azure.publish_image(IMAGE);
    settle(IMAGE).await?;
    let (calls, changes) = (
        bed.azure.requests().split_off(calls),
        bed.azure.changes().split_off(changes),
    );
    let sizes = changes.iter().scan(nodes, |size, change| {
        *size = *size + usize::from(change.step == Step::Created)
            - usize::from(change.step == Step::Deleted);
        Some(*size)
    });
    let figures = Figures {
        nodes,
        seconds: (bed.azure.elapsed() - start).as_secs(),
        machines_created: changes
            .iter()
            .filter(|change| change.step == Step::Created)
            .count(),
        most_machines: sizes.max().unwrap_or(nodes),
        azure_calls: calls.len(),
        azure_writes: calls
            .iter()
            .filter(|call| call.operation.is_write())
            .count(),
        throttled: calls.iter().filter(|call| call.status == 429).count(),
        commands: CommandTimes::measure(&bed).await?,
    };
    match args.output {
        Output::Json => println!("{}", serde_json::to_string_pretty(&figures)?),
        Output::Table => {
            let Figures {
                seconds,
                machines_created,
                most_machines,
                azure_calls,
                azure_writes,
                throttled,
                commands,
                ..
            } = figures;
            println!("Image roll of {nodes} nodes, 10% at a time (simulated Azure)");
            println!(
                "  seconds           {seconds}\n  machines created  {machines_created}\n  most machines     {most_machines}"
            );
            println!(
                "  Azure calls       {azure_calls}\n  of those, writes  {azure_writes}\n  429s              {throttled}"
            );
            println!("\n{}", commands.table(nodes));
        }
    }
    bed.audit().await
}

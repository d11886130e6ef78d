//! A workload runs until the program has nothing more to change, and the simulator prices the result.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio_util::task::AbortOnDropHandle;

use super::Args;
use super::program::{Program, Run};
use super::workloads::{Workload, general_pool};
use crate::audit::disk_price;
use crate::azure::Step;
use crate::mirror::{Seen, follow};
use crate::{Object, Scenario};

/// Short, since bills do not depend on it, but longer than either program gathers pods for.
const BOOT: Duration = Duration::from_secs(15);

#[derive(Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Bill {
    pub program: Program,
    pub workload: Workload,
    pub pods: usize,
    /// From the first pod to the last change. Absent if the time limit came first.
    pub settled_seconds: Option<f64>,
    /// VMs and OS disks, at list prices.
    pub dollars_an_hour: f64,
    pub disk_dollars_an_hour: f64,
    pub evictions: usize,
    pub machines_created: usize,
    /// The machines at the end, by size.
    pub machines: BTreeMap<String, usize>,
}

pub async fn run(args: &Args, program: Program, workload: Workload) -> Result<Bill> {
    let mut scenario = Scenario::default();
    scenario.azure.cluster.make_large();
    scenario.azure.throttles.enabled = false;
    scenario.azure.timings.boot = BOOT;
    scenario.kubernetes.node_leases = false;
    let run = Run::start(&args.binaries, program, scenario, general_pool()).await?;
    let azure = &run.bed.azure;
    let (evicted, _watch) = watch_evictions(&run);

    let (start, mut wanted) = (azure.elapsed(), BTreeMap::new());
    let mut pods = 0;
    for stage in workload.stages() {
        let replicas = stage
            .iter()
            .filter_map(|it| Some((it.key(), it["spec"]["replicas"].as_u64()?)));
        wanted.extend(replicas);
        pods = wanted.values().sum::<u64>() as usize;
        run.bed.apply(stage).await?;
        let all_ready = async || Ok(run.ready_pods().await? == pods);
        run.time(start, args.limit, all_ready).await?;
    }
    let (mut seen, mut changed) = (None, start);
    let is_quiet = async || {
        let now = Some((azure.changes().len(), evicted.lock().len()));
        if std::mem::replace(&mut seen, now) != now {
            changed = azure.elapsed();
        }
        Ok(azure.elapsed() - changed >= args.quiet && run.ready_pods().await? == pods)
    };
    let settled = run
        .time(start, args.limit.saturating_add(args.quiet), is_quiet)
        .await?;

    let changes = azure.changes();
    let mut bill = Bill {
        program,
        workload,
        pods,
        settled_seconds: settled.map(|_| (changed - start).as_secs_f64()),
        dollars_an_hour: 0.0,
        disk_dollars_an_hour: 0.0,
        evictions: evicted.lock().len(),
        machines_created: changes.iter().filter(|it| it.step == Step::Created).count(),
        machines: BTreeMap::new(),
    };
    for vm in azure.machines() {
        // Where the time limit came first, a machine may go at any moment.
        let Some(machine) = azure.machine_json(&vm.name) else {
            continue;
        };
        let prices = vm.price_per_hour.zip(disk_price(&vm, &machine));
        let (own, disk) =
            prices.with_context(|| format!("{} or its disk has no price", vm.size))?;
        bill.dollars_an_hour += own + disk;
        bill.disk_dollars_an_hour += disk;
        *bill.machines.entry(vm.size).or_default() += 1;
    }
    run.finish();
    Ok(bill)
}

/// Gathers the names of the workload's pods that the Eviction API has removed.
fn watch_evictions(run: &Run) -> (Arc<Mutex<HashSet<String>>>, AbortOnDropHandle<()>) {
    let evicted = Arc::<Mutex<HashSet<_>>>::default();
    let pods = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"));
    let pods = Api::<DynamicObject>::namespaced_with(run.bed.kube.client(), "default", &pods);
    let noted = evicted.clone();
    let watch = follow(pods, move |seen| {
        if let Seen::Changed(pod) = seen
            && pod.data.condition("DisruptionTarget")["reason"] == "EvictionByEvictionAPI"
        {
            noted.lock().extend(pod.metadata.name);
        }
    });
    (evicted, AbortOnDropHandle::new(tokio::spawn(watch)))
}

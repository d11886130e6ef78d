//! Karpenter's regression suite, with windlass in Karpenter's place.
//!
//! Each spec has a process of its own, so that one failure neither skips the rest of its group nor
//! waits out the suite's 15 minutes. The suite's own waits and holds are unchanged.

use std::path::Path;
use std::process::Command;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use kube::api::{Api, ApiResource, DynamicObject, GroupVersionKind};
use serde_json::{Value, json};
use tokio::sync::mpsc::unbounded_channel;
use windlass_sim::karpenter::RefusingProxy;
use windlass_sim::manifests::{class, pool};
use windlass_sim::mirror::{Seen, follow};
use windlass_sim::process::Process;
use windlass_sim::{Daemon, Object, Scenario, Testbed};

use crate::{WINDLASS, audit_own_conduct, path};

/// The longest spec holds for five minutes.
const SPEC_LIMIT: Duration = Duration::from_secs(8 * 60);
const CLUSTERS: usize = 2;

/// Three specs wait these timeouts out.
const SETTINGS: [(&str, &str); 3] = [
    ("FEATURE_GATES", "NodeRepair=true"),
    ("REGISTRATION_TIMEOUT", "2m"),
    ("REPLACEMENT_TIMEOUT", "90s"),
];

/// The specs that must fail, each with a part of its failure's message. The manual says why.
const DIFFERENCES: [(&str, &str); 2] = [
    ("should update the nodepool-hash annotation", "windlass-1"),
    (
        "should create a NodeClaim propagating all the NodeClaim spec details",
        "OwnerReference",
    ),
];

/// Runs the suite in `dir`, and gives its report of each spec that was not filtered out.
async fn suite(dir: &Path, kubeconfig: &Path, arguments: &[&str]) -> Result<Vec<Value>> {
    let (proxy, report) = (RefusingProxy::start().await?, dir.join("report.json"));
    std::fs::write(&report, "")?;
    std::fs::write(
        dir.join("class.json"),
        class("default", json!({})).to_string(),
    )?;
    let mut command = Command::new(path("KARPENTER_SUITE")?);
    (command.current_dir(dir).env_clear())
        .env("KUBECONFIG", kubeconfig)
        .envs(proxy.env())
        .args([
            "--default-nodeclass=class.json",
            "--ginkgo.json-report=report.json",
            "--ginkgo.no-color",
            "--ginkgo.v",
        ])
        .arg(format!("--ginkgo.timeout={}s", SPEC_LIMIT.as_secs()))
        .args(arguments);
    let mut process = Process::spawn(&mut command, dir.join("suite.log"))?;
    process.wait(SPEC_LIMIT * 2).await?;
    proxy.ensure_unused()?;
    let report = serde_json::from_slice::<Value>(&std::fs::read(report)?);
    let report = report.or_else(|_| process.ensure_running().map(|()| Value::Null))?;
    let specs = report.items("/0/SpecReports").iter();
    let specs = specs.filter(|it| it["LeafNodeType"] == "It" && it["State"] != "skipped");
    Ok(specs.cloned().collect())
}

fn full_name(spec: &Value) -> String {
    let groups = spec.items("/ContainerHierarchyTexts").iter();
    let parts = groups.chain([&spec["LeafNodeText"]]).map(|it| it.text(""));
    parts.collect::<Vec<_>>().join(" ")
}

/// Simulated pods run no hooks or probes, so this annotates the suite's with what theirs would do.
async fn play_hooks(bed: &Testbed) {
    let pods = ApiResource::from_gvk(&GroupVersionKind::gvk("", "v1", "Pod"));
    let pods = Api::<DynamicObject>::namespaced_with(bed.kube.client(), "default", &pods);
    let (sender, mut receiver) = unbounded_channel();
    let watch = follow(pods, |seen| drop(sender.send(seen)));
    let annotate = async {
        while let Some(seen) = receiver.recv().await {
            let Seen::Changed(pod) = seen else { continue };
            let hook = pod
                .data
                .text("/spec/containers/0/lifecycle/preStop/exec/command/2");
            let (key, value) = match hook.strip_prefix("sleep ") {
                Some(seconds) => ("sim.windlass.dev/shutdown", format!("{seconds}s")),
                // The suite's only probe is of a port on which nothing listens.
                None if pod.data["spec"]["containers"][0]["readinessProbe"].is_object() => {
                    ("sim.windlass.dev/ready", "false".into())
                }
                None => continue,
            };
            if !(pod.metadata.annotations).is_some_and(|it| it.contains_key(key)) {
                let name = pod.metadata.name.unwrap_or_default();
                let patch = json!({"metadata": {"annotations": {key: value}}});
                // The pod may have gone.
                let _ = bed.kube.patch("pods", &name, patch).await;
            }
        }
    };
    tokio::join!(watch, annotate);
}

async fn start() -> Result<(Daemon, Testbed)> {
    let mut scenario = Scenario::default();
    scenario.azure.throttles.enabled = false;
    scenario.kubernetes.daemon_sets = false;
    // On a busy machine, 100 kubelets that join at once can miss their leases, and then stay Unknown.
    scenario.kubernetes.node_leases = false;
    let bed = Testbed::with(WINDLASS, scenario).await?;
    let launch = bed.daemon().without_lease(true).envs(SETTINGS);
    Ok((launch.start().await?, bed))
}

/// Gives the outcome in a word, or fails if that is not the expected one.
async fn judge(bed: &Testbed, daemon: &Daemon, name: &str) -> Result<&'static str> {
    let focus = format!(r"--ginkgo.focus=^Regression \Q{name}\E$");
    let (mut arguments, kubeconfig) = (vec![&*focus], bed.control_plane.kubeconfig());
    // These specs count on nodes of 2 vCPUs, but ask for them only of Karpenter's own fake cloud.
    if name.starts_with("CapacityBuffer") {
        let small = pool("default", json!({}));
        std::fs::write(bed.dir.join("pool.json"), small.to_string())?;
        arguments.push("--default-nodepool=pool.json");
    }
    let ran = tokio::select! {
        ran = suite(&bed.dir, &kubeconfig, &arguments) => ran?,
        () = play_hooks(bed) => Vec::new(),
    };
    let spec = ran.first().context("it did not run")?;
    let (message, line) = (
        spec.text("/Failure/Message"),
        &spec["Failure"]["Location"]["LineNumber"],
    );
    let difference = DIFFERENCES.iter().find(|(it, _)| name.contains(it));
    let expected = difference.map_or(spec["State"] == "passed", |(_, words)| {
        message.contains(words)
    });
    ensure!(
        expected,
        "{}, at line {line}: {message:.600}",
        spec.text("/State")
    );
    daemon.ensure_running()?;
    bed.await_claims(0).await?;
    audit_own_conduct(bed).await?;
    Ok(difference.map_or("passed", |_| "differs"))
}

/// Takes specs until none is left, and gives those that failed. A failure ends its cluster.
async fn work(queue: &Mutex<Vec<String>>) -> Result<Vec<String>> {
    let (mut failed, mut cluster) = (Vec::new(), None);
    let next = || queue.lock().ok()?.pop();
    while let Some(name) = next() {
        let (daemon, bed) = match cluster.take() {
            Some(cluster) => cluster,
            None => start().await?,
        };
        let began = Instant::now();
        let outcome = judge(&bed, &daemon, &name).await;
        let seconds = began.elapsed().as_secs();
        match outcome {
            Ok(word) => {
                println!("{word:7} {seconds:3} s  {name}");
                cluster = Some((daemon, bed));
            }
            Err(failure) => {
                println!("FAILED  {seconds:3} s  {name}\n{failure:#}");
                failed.push(name);
            }
        }
    }
    if let Some((_, bed)) = cluster {
        bed.close();
    }
    Ok(failed)
}

#[tokio::test(flavor = "multi_thread")]
async fn every_spec_passes_or_differs_on_purpose() -> Result<()> {
    let dir = tempfile::tempdir()?;
    let focus = format!(
        "--ginkgo.focus={}",
        std::env::var("SPECS").unwrap_or(".".into())
    );
    let listed = suite(
        dir.path(),
        &dir.path().join("none"),
        &["--ginkgo.dry-run", &focus],
    )
    .await?;
    let mut names: Vec<_> = listed.iter().map(full_name).collect();
    names.sort_by(|a, b| b.cmp(a));
    let (count, queue) = (names.len(), Mutex::new(names));
    ensure!(count > 0, "SPECS matches no spec");
    let failed = try_join_all((0..CLUSTERS).map(|_| work(&queue)))
        .await?
        .concat();
    ensure!(
        failed.is_empty(),
        "of {count} specs, these failed: {failed:#?}"
    );
    println!("{count} specs ran");
    Ok(())
}

//! A real Karpenter, built elsewhere, as a process in a simulated world.

mod loopback;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use rustix::process::Signal;
use serde_json::{Value, json};

pub use self::loopback::RefusingProxy;
use crate::manifests::deployment;
use crate::process::{Port, Process};
use crate::wait;
use crate::world::World;

/// Karpenter does not make its Machines pool, so the scenario must have this one.
pub const MACHINES_POOL: &str = "aksmanagedap";

/// The settings that both programs must share to see each other's machines.
pub const SHARED_SETTINGS: [(&str, &str); 4] = [
    ("PROVISION_MODE", "aksmachineapiheaderbatch"),
    ("AKS_MACHINES_POOL_NAME", MACHINES_POOL),
    ("USE_SIG", "true"),
    (
        "SIG_SUBSCRIPTION_ID",
        "10945678-1234-1234-1234-123456789012",
    ),
];

#[derive(Clone, clap::Args)]
pub struct Build {
    /// The controller of Karpenter's Azure provider, built as docs/karpenter.md says
    #[arg(long = "karpenter", env = "KARPENTER", value_name = "PATH")]
    pub binary: PathBuf,
    /// The folder of its CRDs
    #[arg(long = "karpenter-crds", env = "KARPENTER_CRDS", value_name = "DIR")]
    pub crds: PathBuf,
}

impl Build {
    /// Its CRDs, as one YAML stream. Fails if the binary or the CRDs are missing.
    pub fn read_crds(&self) -> Result<String> {
        let (binary, folder) = (self.binary.display(), self.crds.display());
        ensure!(self.binary.is_file(), "{binary} does not exist");
        let mut crds = Vec::new();
        for file in std::fs::read_dir(&self.crds).with_context(|| format!("reading {folder}"))? {
            let path = file?.path();
            if path.extension().is_some_and(|it| it == "yaml") {
                crds.push(std::fs::read_to_string(path)?);
            }
        }
        ensure!(!crds.is_empty(), "{folder} has no .yaml file");
        Ok(crds.join("\n---\n"))
    }
}

/// Killed when dropped.
pub struct Karpenter {
    process: Mutex<Process>,
    proxy: RefusingProxy,
    _ports: [Port; 2],
}

impl Karpenter {
    /// Starts it in its batched mode, and waits until it reports ready.
    pub async fn start(build: &Build, world: &World, elected: bool) -> Result<Self> {
        let proxy = RefusingProxy::start().await?;
        let (metrics, health) = (Port::reserve()?, Port::reserve()?);
        let mut command = Command::new(std::path::absolute(&build.binary)?);
        (command.current_dir(&world.dir).env_clear())
            .envs(environment(world)?)
            .envs(proxy.env())
            .env("DISABLE_LEADER_ELECTION", (!elected).to_string())
            .env("METRICS_PORT", metrics.number().to_string())
            .env("HEALTH_PROBE_PORT", health.number().to_string());
        let url = format!("http://{}/readyz", health.address());
        let karpenter = Self {
            process: Process::spawn(&mut command, world.dir.join("karpenter.log"))?.into(),
            proxy,
            _ports: [metrics, health],
        };
        let http = reqwest::Client::builder().no_proxy().tls_certs_only([]);
        let http = http.timeout(wait::PATIENCE).build()?;
        wait::until("Karpenter to be ready", async || {
            if let Err(failure) = karpenter.ensure_running() {
                return Ok(Err(failure));
            }
            http.get(&url).send().await?.error_for_status()?;
            Ok(Ok(()))
        })
        .await??;
        Ok(karpenter)
    }

    pub fn pid(&self) -> u32 {
        self.process.lock().id()
    }

    /// Also fails if it has asked for another host, or has a socket outside loopback.
    pub fn ensure_running(&self) -> Result<()> {
        self.proxy.ensure_unused()?;
        self.process.lock().ensure_running()?;
        loopback::ensure_local_sockets(self.pid())
    }

    /// Sends the signal, and waits for it to end.
    pub async fn stop(self, signal: Signal) -> Result<()> {
        self.ensure_running()?;
        let mut process = self.process.into_inner();
        process.signal(signal);
        process.wait(wait::PATIENCE).await?;
        self.proxy.ensure_unused()
    }
}

/// A Deployment with the process's variables and no pod, for `windlass migrate values` to read.
pub fn described(world: &World) -> Result<Value> {
    let env = environment(world)?.into_iter();
    let env: Vec<_> = env
        .map(|(name, value)| json!({"name": name, "value": value}))
        .collect();
    let container = json!({"name": "controller", "image": "karpenter", "env": env});
    let mut object = deployment(
        "karpenter",
        0,
        "1",
        json!({"template": {"spec": {"containers": [container]}}}),
    );
    object["metadata"]["namespace"] = "kube-system".into();
    object["metadata"]["labels"] = json!({"app.kubernetes.io/name": "karpenter"});
    Ok(object)
}

/// Names the simulator for every endpoint that Karpenter has.
fn environment(world: &World) -> Result<BTreeMap<String, String>> {
    let mut env: BTreeMap<_, _> = world.env().into_iter().collect();
    let (cluster, arm) = (world.azure.cluster(), world.azure.endpoint());
    let cloud = world.dir.join("karpenter-cloud.json");
    let endpoints = json!({"name": "Simulated", "resourceManagerEndpoint": arm, "tokenAudience": arm, "activeDirectoryEndpoint": arm});
    std::fs::write(&cloud, endpoints.to_string())?;
    let roots = env.remove("AZURE_CA_FILE").context("Azure has no CA")?;
    let (cloud, group, subnet) = (
        cloud.to_string_lossy(),
        cluster.node_resource_group(),
        cluster.subnet(),
    );
    let own = [
        ("AZURE_ENVIRONMENT_FILEPATH", &*cloud),
        ("SSL_CERT_FILE", &roots),
        ("AZURE_SUBSCRIPTION_ID", &cluster.subscription),
        ("ARM_RESOURCE_GROUP", &cluster.resource_group),
        ("CLUSTER_NAME", &cluster.name),
        ("LOCATION", &cluster.region),
        ("AZURE_NODE_RESOURCE_GROUP", &group),
        ("VNET_SUBNET_ID", &subnet),
        ("CLUSTER_ENDPOINT", &world.control_plane.access().server),
        // Required, though machines use neither.
        ("KUBELET_BOOTSTRAP_TOKEN", "unused"),
        ("SSH_PUBLIC_KEY", "unused"),
        ("SYSTEM_NAMESPACE", "kube-system"),
        ("LEADER_ELECTION_NAMESPACE", "kube-system"),
        // Logging each request would count against its processor time.
        ("ENABLE_AZURE_SDK_LOGGING", "false"),
    ];
    let own = own.into_iter().chain(SHARED_SETTINGS);
    env.extend(own.map(|(key, value)| (key.to_owned(), value.to_owned())));
    Ok(env)
}

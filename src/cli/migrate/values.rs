//! Turns Karpenter's Deployment into the chart's values. Pure.
//!
//! Karpenter's variables hold secrets in plain text. So a value is printed only if its name is
//! listed here as one to carry over; any other option is reported by its name alone.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use anyhow::{Context as _, Result, ensure};
use clap::Args as _;
use itertools::Itertools;
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, PodSpec, ServiceAccount};
use kube::ResourceExt;
use serde::Serialize;
use serde_json::{Value, json};

use super::options::{ConfigMaps, OptionValue, controller, options};
use crate::api::{labels, setting, text};
use crate::azure::ClusterId;

/// Stands for the image until `--image` names one. No registry can have this name.
const NO_IMAGE: &str = "registry.invalid/windlass";

/// Options that mean the same to windlass. After `=` is Karpenter's default, which nobody chose,
/// and which therefore gives way to windlass's.
const CARRIED: &str = "ADDITIONAL_TAGS AKS_MACHINES_POOL_NAME ARM_CLOUD BATCH_IDLE_DURATION=1s \
    BATCH_MAX_DURATION=10s ENABLE_NODE_HARDENING=false FEATURE_GATES IGNORE_DRA_REQUESTS=true \
    KUBE_CLIENT_BURST=300 KUBE_CLIENT_QPS=200 KUBELET_IDENTITY_CLIENT_ID LOG_LEVEL=info \
    MIN_VALUES_POLICY NODE_OSDISK_DISKENCRYPTIONSET_ID PREFERENCE_POLICY \
    PROVIDER_BATCH_IDLE_DURATION=1s PROVIDER_BATCH_MAX_DURATION=5s PROVIDER_BATCH_MAX_SIZE=50 \
    PROVISION_MODE SCHEDULER_CONFIG SIG_SUBSCRIPTION_ID USE_SIG=false \
    VM_MEMORY_OVERHEAD_PERCENT=0.075 VNET_SUBNET_ID";
const PROXIES: &str = "HTTP_PROXY HTTPS_PROXY NO_PROXY http_proxy https_proxy no_proxy";
/// Options from which other values follow.
const CONSUMED: &str = "ARM_RESOURCE_GROUP ARM_SUBSCRIPTION_ID AZURE_CLIENT_ID \
    AZURE_SUBSCRIPTION_ID CLUSTER_NAME DISABLE_LEADER_ELECTION LEADER_ELECTION_NAME \
    LEADER_ELECTION_NAMESPACE MANAGE_EXISTING_AKS_MACHINES";
/// What windlass reads from Azure, what AKS gives each machine, and what only Karpenter's own
/// process needs.
const NOT_NEEDED: &str = "ARM_TENANT_ID AZURE_NODE_RESOURCE_GROUP AZURE_TENANT_ID \
    CLUSTER_CA_BUNDLE CLUSTER_ENDPOINT CPU_REQUESTS DISABLE_CLUSTER_STATE_OBSERVABILITY \
    DISABLE_WEBHOOK DNS_SERVICE_IP ENABLE_AZURE_SDK_LOGGING ENABLE_PROFILING GODEBUG GOMAXPROCS \
    GOMEMLIMIT HEALTH_PROBE_PORT KARPENTER_SERVICE KUBELET_BOOTSTRAP_TOKEN KUBERNETES_MIN_VERSION \
    LOCATION LOG_ERROR_OUTPUT_PATHS LOG_OUTPUT_PATHS MEMORY_LIMIT METRICS_PORT NETWORK_DATAPLANE \
    NETWORK_PLUGIN NETWORK_PLUGIN_MODE NETWORK_POLICY NODEBOOTSTRAPPING_SERVER_URL \
    SIG_ACCESS_TOKEN_SCOPE SIG_ACCESS_TOKEN_SERVER_URL SYSTEM_NAMESPACE VNET_GUID \
    WEBHOOK_METRICS_PORT WEBHOOK_PORT";
/// Options that have an effect which is lost, and why.
const LOST: [(&str, &str); 4] = [
    (
        "SSH_PUBLIC_KEY LINUX_ADMIN_USERNAME",
        "windlass gives new machines no login of their own; AKS decides it",
    ),
    (
        "NODE_IDENTITIES",
        "windlass assigns no identity to new machines; AKS decides theirs",
    ),
    (
        "AZURE_CLIENT_SECRET AZURE_CLIENT_CERTIFICATE_PATH AZURE_CLIENT_CERTIFICATE_PASSWORD",
        "the chart signs in with workload identity",
    ),
    (
        "AZURE_ENVIRONMENT_FILEPATH SSL_CERT_FILE SSL_CERT_DIR",
        "it names a file; mount that with extraVolumes, and add the setting",
    ),
];

#[derive(clap::Args, Default)]
pub struct Given {
    /// Where you pushed windlass's image, without a tag
    #[arg(long, value_name = "REPOSITORY", value_parser = repository)]
    pub image: Option<String>,
    /// The cluster's resource ID [default: from Karpenter's variables]
    #[arg(long, value_name = "ID")]
    pub cluster_id: Option<ClusterId>,
    /// The client ID of windlass's managed identity [default: Karpenter's]
    #[arg(long, value_name = "ID", value_parser = setting::identifier)]
    pub client_id: Option<String>,
}

fn repository(text: &str) -> Result<String, String> {
    let expected = "a repository with no tag, such as myregistry.azurecr.io/windlass";
    setting::matching(text, r"[-.\w]+(:[0-9]+)?(/[-._a-z0-9]+)+", expected)
}

pub struct Karpenter {
    pub deployment: Deployment,
    pub config_maps: ConfigMaps,
    pub account: ServiceAccount,
}

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    /// The Deployment that was read.
    pub source: String,
    pub values: Value,
    pub to_do: Vec<String>,
    /// Why each option or field cannot carry over.
    pub not_carried: BTreeMap<String, String>,
    pub not_needed: Vec<String>,
}

struct Options(BTreeMap<String, OptionValue>);

impl Options {
    fn text(&self, name: &str) -> Option<&str> {
        match self.0.get(name)? {
            OptionValue::Text(text) => Some(text),
            _ => None,
        }
    }

    fn is_on(&self, name: &str) -> bool {
        self.text(name).and_then(boolean) == Some(true)
    }
}

/// Go's spellings.
fn boolean(text: &str) -> Option<bool> {
    match &*text.to_lowercase() {
        "1" | "t" | "true" => Some(true),
        "0" | "f" | "false" => Some(false),
        _ => None,
    }
}

/// If the list has this name, the default that it gives, which may be empty.
fn listed(list: &'static str, name: &str) -> Option<&'static str> {
    (list
        .split(' ')
        .map(|it| it.split_once('=').unwrap_or((it, ""))))
    .find_map(|(listed, default)| (listed == name).then_some(default))
}

pub fn convert(karpenter: &Karpenter, given: &Given) -> Result<Report> {
    let deployment = &karpenter.deployment;
    let namespace = deployment.namespace().unwrap_or_default();
    let (pod, container) = controller(deployment)?;
    let is_known = |name: &str| {
        let lists = [CARRIED, CONSUMED, NOT_NEEDED].into_iter();
        (lists.chain(LOST.map(|lost| lost.0))).any(|list| listed(list, name).is_some())
    };
    let options = Options(options(
        container,
        &namespace,
        &karpenter.config_maps,
        is_known,
    ));
    let cluster = match &given.cluster_id {
        Some(id) => id.clone(),
        None => cluster(&options).context("give --cluster-id, from `az aks show --query id`")?,
    };
    let annotations = karpenter.account.annotations();
    let client_id = (given.client_id.as_deref())
        .or(options.text("AZURE_CLIENT_ID"))
        .or(annotations
            .get("azure.workload.identity/client-id")
            .map(String::as_str))
        .filter(|id| !id.is_empty())
        .context("give --client-id: Karpenter's ServiceAccount names no managed identity")?;

    let mut report = Report {
        source: format!("{namespace}/{}", deployment.name_any()),
        values: json!({
            "clusterId": cluster.to_string(),
            "clientId": client_id,
            "image": {"repository": given.image.as_deref().unwrap_or(NO_IMAGE)},
            "dryRun": true,
            "crds": {"install": false},
            "lease": {
                "namespace": options.text("LEADER_ELECTION_NAMESPACE").unwrap_or(&namespace),
                "name": options.text("LEADER_ELECTION_NAME").unwrap_or("karpenter-leader-election"),
            },
            "settings": {"KARPENTER_METRICS": "true"},
        }),
        ..Report::default()
    };
    report.to_do.extend(given.image.is_none().then(|| {
        "Set image.repository, or give --image: the one below is a placeholder.".to_owned()
    }));
    report.to_do.extend(given.client_id.is_none().then(|| {
        "clientId is Karpenter's identity. Federate it with windlass's ServiceAccount, and give it \
         windlass's roles: steps 2 and 3 of docs/install.md."
            .to_owned()
    }));
    report
        .to_do
        .extend(options.is_on("DISABLE_LEADER_ELECTION").then(|| {
            "Karpenter takes no Lease, so windlass will act only once Karpenter's pods have ended."
                .to_owned()
        }));
    report.carry_options(&options);
    report.carry_pod(deployment, pod, container);
    Ok(report)
}

fn cluster(options: &Options) -> Result<ClusterId> {
    let need = |name| {
        (options.text(name)).with_context(|| format!("Karpenter's {name} is unset or hidden"))
    };
    let subscription = need("AZURE_SUBSCRIPTION_ID")
        .or_else(|error| options.text("ARM_SUBSCRIPTION_ID").ok_or(error))?;
    let group = need("ARM_RESOURCE_GROUP")?;
    ensure!(
        !(options.text("AZURE_NODE_RESOURCE_GROUP"))
            .is_some_and(|it| it.eq_ignore_ascii_case(group)),
        "Karpenter's ARM_RESOURCE_GROUP is the nodes' resource group, and not the cluster's"
    );
    Ok(ClusterId::new(subscription, group, need("CLUSTER_NAME")?)?)
}

/// Whether `windlass run` would start with this value, as far as its own parser can tell.
fn is_accepted(name: &str, value: &str) -> bool {
    let run = crate::daemon::Settings::augment_args(clap::Command::new("run"));
    let flag = (run.get_arguments())
        .find(|arg| arg.get_env().is_some_and(|variable| variable == name))
        .and_then(|arg| Some(format!("--{}={value}", arg.get_long()?)));
    flag.is_some_and(|flag| crate::arm::from_flags::<crate::daemon::Settings>(&[&flag]).is_ok())
}

impl Report {
    fn lose(&mut self, name: &str, why: &str) {
        self.not_carried.insert(name.to_owned(), why.to_owned());
    }

    fn carry_options(&mut self, options: &Options) {
        let mode = options.text("PROVISION_MODE").unwrap_or("aksscriptless");
        let makes_vms = ["aksscriptless", "bootstrappingclient"].contains(&mode);
        if makes_vms {
            let why = "Karpenter makes plain VMs. windlass manages those, but launches machines; \
                       docs/migrate.md says which rights that needs";
            self.lose("PROVISION_MODE", why);
        }
        let mut from_secrets = Vec::new();
        for (name, value) in &options.0 {
            let has_no_effect = match &**name {
                "AKS_MACHINES_POOL_NAME" => {
                    makes_vms && !options.is_on("MANAGE_EXISTING_AKS_MACHINES")
                }
                "SIG_SUBSCRIPTION_ID" => !options.is_on("USE_SIG"),
                _ => listed(NOT_NEEDED, name).is_some(),
            };
            if has_no_effect {
                self.not_needed.push(name.clone());
                continue;
            }
            let is_carried = listed(CARRIED, name).or(listed(PROXIES, name)).is_some();
            let is_consumed = listed(CONSUMED, name).is_some();
            match value {
                OptionValue::Text(_) if is_consumed || (name == "PROVISION_MODE" && makes_vms) => {}
                OptionValue::Text(text) if is_carried => self.carry_setting(name, text),
                // A mode that makes plain VMs would stop windlass from starting.
                OptionValue::Secret(key) if is_carried && name != "PROVISION_MODE" => {
                    from_secrets.push(json!({"name": name, "valueFrom": {"secretKeyRef": key}}));
                    let step = format!(
                        "Copy Secret {} to windlass's namespace, for {name}.",
                        key.name
                    );
                    self.to_do.push(step);
                }
                _ if is_carried || is_consumed => {
                    self.lose(name, "its value is not in the Deployment; set it by hand");
                }
                _ => {
                    let lost = LOST.iter().find(|lost| listed(lost.0, name).is_some());
                    self.lose(
                        name,
                        lost.map_or("not an option that windlass takes over", |lost| lost.1),
                    );
                }
            }
        }
        if !from_secrets.is_empty() {
            self.values["extraEnv"] = from_secrets.into();
        }
    }

    fn carry_setting(&mut self, name: &str, text: &str) {
        let default = listed(CARRIED, name);
        let value = match (name, default.and_then(boolean).and(boolean(text))) {
            (_, Some(on)) => on.to_string(),
            ("FEATURE_GATES", _) => {
                let (known, unknown): (Vec<_>, Vec<_>) =
                    text.split(',').partition(|gate| is_accepted(name, gate));
                if !unknown.is_empty() {
                    self.lose(
                        name,
                        &format!("windlass has no gate {}", unknown.join(", ")),
                    );
                }
                known.join(",")
            }
            _ => text.to_owned(),
        };
        if default == Some(&value) || value.is_empty() {
            self.not_needed.push(name.to_owned());
        } else if default.is_none() && value.contains('@') {
            self.lose(
                name,
                "it holds a password; take it from a Secret with extraEnv",
            );
        } else if default.is_some() && !is_accepted(name, &value) {
            self.lose(
                name,
                "windlass would refuse its value; see docs/settings.md",
            );
        } else {
            self.values["settings"][name.to_uppercase()] = value.into();
        }
    }

    /// Carries over where the pods may run, and reports what else of the pod is lost.
    fn carry_pod(&mut self, deployment: &Deployment, pod: &PodSpec, container: &Container) {
        let spec = deployment.spec.as_ref();
        let replicas = spec
            .and_then(|spec| spec.replicas)
            .filter(|count| *count > 0);
        let off_own_nodes = json!({"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [
            {"matchExpressions": [{"key": labels::NODEPOOL, "operator": "DoesNotExist"}]},
        ]}});
        let apart = json!({"requiredDuringSchedulingIgnoredDuringExecution": [{
            "topologyKey": "kubernetes.io/hostname",
            "labelSelector": {"matchLabels": {"app.kubernetes.io/name": "windlass"}},
        }]});
        let affinity = (pod
            .affinity
            .as_ref()
            .and_then(|it| it.node_affinity.as_ref()))
        .filter(|nodes| json!(nodes) != off_own_nodes)
        .map(|nodes| json!({"nodeAffinity": nodes, "podAntiAffinity": apart}));
        // The chart gives a constraint without a selector that of windlass's pods.
        let mut spreads = pod.topology_spread_constraints.clone();
        (spreads.iter_mut().flatten()).for_each(|it| it.label_selector = None);
        for (key, value) in [
            ("topologySpreadConstraints", json!(spreads)),
            ("replicas", json!(replicas)),
            ("priorityClassName", json!(pod.priority_class_name)),
            ("nodeSelector", json!(pod.node_selector)),
            ("tolerations", json!(pod.tolerations)),
            ("affinity", json!(affinity)),
        ] {
            if !value.is_null() {
                self.values[key] = value;
            }
        }

        let template = spec.and_then(|spec| spec.template.metadata.as_ref());
        let mut annotations = template
            .iter()
            .flat_map(|it| it.annotations.iter().flatten());
        for (field, is_set, why) in [
            (
                "annotations",
                annotations.any(|(key, _)| key != "kubectl.kubernetes.io/restartedAt"),
                "the pod's may hold secrets; copy those that you need to podAnnotations",
            ),
            (
                "containers",
                pod.containers.len() + pod.init_containers.iter().flatten().count() > 1,
                "the chart runs no other container beside windlass",
            ),
            (
                "resources",
                container
                    .resources
                    .as_ref()
                    .is_some_and(|it| *it != Default::default()),
                "they are sized for Karpenter; the chart's cover 5,000 nodes",
            ),
            (
                "hostNetwork",
                pod.host_network == Some(true),
                "the chart's pods use the pod network",
            ),
            (
                "volumes",
                container.volume_mounts.iter().flatten().next().is_some(),
                "copy those that you need to extraVolumes and extraVolumeMounts",
            ),
        ] {
            if is_set {
                self.lose(field, why);
            }
        }
        for secret in container
            .env_from
            .iter()
            .flatten()
            .filter_map(|it| it.secret_ref.as_ref())
        {
            let why = "it was not read; give windlass any setting in it with extraEnv";
            self.lose(&format!("Secret {}", secret.name), why);
        }
    }
}

/// Writes a YAML comment of lines that fit 100 columns. Those after the first are indented.
fn comment(f: &mut fmt::Formatter, words: impl Display) -> fmt::Result {
    let mut line = "#".to_owned();
    for word in text::line(words).split_whitespace() {
        if line.len() > 3 && line.len() + word.len() >= 100 {
            writeln!(f, "{line}")?;
            line = "#  ".to_owned();
        }
        line = format!("{line} {word}");
    }
    writeln!(f, "{line}")
}

/// A values file, with the notes as comments.
impl Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        comment(
            f,
            format_args!(
                "Values for a dry run of windlass beside Deployment {}.",
                self.source
            ),
        )?;
        let lost = (self.not_carried.iter()).map(|(name, why)| format!("{name}: {why}."));
        let unneeded = (!self.not_needed.is_empty()).then(|| self.not_needed.join(", "));
        for (heading, notes) in [
            ("To do:", self.to_do.clone()),
            ("Cannot carry over:", lost.collect_vec()),
            (
                "Not needed, or left at Karpenter's default:",
                unneeded.into_iter().collect(),
            ),
        ] {
            if !notes.is_empty() {
                writeln!(f, "#\n# {heading}")?;
            }
            notes
                .iter()
                .try_for_each(|note| comment(f, format_args!("- {note}")))?;
        }
        f.write_str(&serde_saphyr::to_string(&self.values).map_err(|_| fmt::Error)?)
    }
}

//! The provider's settings.

use std::time::Duration;

use super::machines::TrackerSettings;
use crate::api::record::Cause;
use crate::api::{Reason, setting};
use crate::arm::given;
use crate::azure::{self, Failure};
use crate::catalog::{ClusterFacts, NetworkProfile};

pub(super) const DEFAULT_POOL: &str = "windlass";
/// The default of earlier releases. AKS reserves the name for its own provisioner.
pub const FORMER_DEFAULT_POOL: &str = "aksmanagedap";

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProvisionMode {
    /// Up to 50 machines to a call
    #[value(name = "aksmachineapiheaderbatch")]
    Batch,
    /// One machine to a call
    #[value(name = "aksmachineapi")]
    Single,
    /// Karpenter's plain VMs, of which windlass creates none; needs MANAGE_EXISTING_AKS_MACHINES
    #[value(name = "aksscriptless", alias = "bootstrappingclient")]
    PlainVms,
}

#[derive(Clone, Debug, clap::Args)]
#[group(id = "provider")]
#[command(next_help_heading = "Machines")]
pub struct Settings {
    /// How machines are created
    #[arg(
        long,
        env = "PROVISION_MODE",
        default_value = "aksmachineapiheaderbatch"
    )]
    pub provision_mode: ProvisionMode,
    /// Under a PROVISION_MODE that makes plain VMs: look after the nodes that exist, and launch none
    #[arg(long, env = "MANAGE_EXISTING_AKS_MACHINES", default_value_t = false, action = clap::ArgAction::Set)]
    pub manage_existing_aks_machines: bool,
    /// The agent pool, of mode Machines, that holds new machines; it is created when first needed
    #[arg(long, env = "AKS_MACHINES_POOL_NAME", default_value = DEFAULT_POOL, value_parser = pool_name)]
    pub aks_machines_pool_name: String,
    /// The most machines in one create, from 1 to 50
    #[arg(long, env = "PROVIDER_BATCH_MAX_SIZE", default_value = "50", value_parser = setting::number(1..=50_u8))]
    pub provider_batch_max_size: u8,
    /// The longest silence after which a part-empty batch leaves. A lone request never waits
    #[arg(long, env = "PROVIDER_BATCH_IDLE_DURATION", default_value = "1500ms", value_parser = batch_duration)]
    pub provider_batch_idle_duration: Duration,
    /// The longest that a request waits for its batch to fill
    #[arg(long, env = "PROVIDER_BATCH_MAX_DURATION", default_value = "5s", value_parser = batch_duration)]
    pub provider_batch_max_duration: Duration,
    /// Time between lists of a settled pool; large pools are listed less often
    #[arg(long, env = "MACHINE_LIST_INTERVAL", default_value = "1m", value_parser = setting::period)]
    pub machine_list_interval: Duration,
    /// Time between reads of a machine being created; many machines are read less often
    #[arg(long, env = "MACHINE_WATCH_INTERVAL", default_value = "13s", value_parser = setting::period)]
    pub machine_watch_interval: Duration,
    /// How long a create that got no answer may still take effect
    #[arg(long, env = "MACHINE_PUT_SETTLE", default_value = "20s", value_parser = setting::period)]
    pub machine_put_settle: Duration,
    /// How long a new machine may be missing from lists
    #[arg(long, env = "MACHINE_LIST_LAG", default_value = "90s", value_parser = setting::period)]
    pub machine_list_lag: Duration,
    /// How long batches stay small, or off, after Azure turned one down
    #[arg(long, env = "BATCH_RETRY_INTERVAL", default_value = "30m", value_parser = setting::period)]
    pub batch_retry_interval: Duration,
    /// Time between reads of the cluster, which show whether AKS's own provisioner is on
    #[arg(long, env = "CLUSTER_REFRESH_INTERVAL", default_value = "1m", value_parser = setting::period)]
    pub cluster_refresh_interval: Duration,
    /// Time between reads of the region's sizes
    #[arg(long, env = "SIZES_REFRESH_INTERVAL", default_value = "1h", value_parser = setting::period)]
    pub sizes_refresh_interval: Duration,
    /// Time between reads of retail prices
    #[arg(long, env = "PRICES_REFRESH_INTERVAL", default_value = "12h", value_parser = setting::period)]
    pub prices_refresh_interval: Duration,
    /// Time between reads of quota
    #[arg(long, env = "QUOTA_REFRESH_INTERVAL", default_value = "5m", value_parser = setting::period)]
    pub quota_refresh_interval: Duration,
    /// Time between reads of quota while a launch is short of it
    #[arg(long, env = "QUOTA_RETRY_INTERVAL", default_value = "10s", value_parser = setting::period)]
    pub quota_retry_interval: Duration,
    /// The share of a size's memory that its Node is not expected to report, from 0 to 0.5
    #[arg(long, env = "VM_MEMORY_OVERHEAD_PERCENT", default_value_t = ClusterFacts::DEFAULT_MEMORY_OVERHEAD, value_parser = overhead)]
    pub vm_memory_overhead_percent: f64,
    /// The subnet of nodes whose class names none [default: the System pool's]
    #[arg(long, env = "VNET_SUBNET_ID", value_parser = azure::id_of("Microsoft.Network/virtualNetworks/subnets"))]
    pub vnet_subnet_id: Option<String>,
    /// The cluster's region. If Azure says otherwise, no machine is written
    #[arg(long, env = "LOCATION", value_parser = region)]
    pub location: Option<String>,
    /// The cluster's node resource group. If Azure says otherwise, no machine is written
    #[arg(long, env = "AZURE_NODE_RESOURCE_GROUP", value_parser = azure::group_name)]
    pub node_resource_group: Option<String>,
    /// Overrides the cluster's network plugin, on which the default maxPods depends
    #[arg(long, env = "NETWORK_PLUGIN", value_parser = ["azure", "kubenet", "none"])]
    pub network_plugin: Option<String>,
    /// Overrides the mode of the cluster's network plugin
    #[arg(long, env = "NETWORK_PLUGIN_MODE", value_parser = ["overlay"])]
    pub network_plugin_mode: Option<String>,
    /// Overrides the cluster's dataplane
    #[arg(long, env = "NETWORK_DATAPLANE", value_parser = ["azure", "cilium"])]
    pub network_dataplane: Option<String>,
    /// Plan with the larger system overhead of hardened nodes, even if the cluster does not say that its nodes are hardened
    #[arg(long, env = "ENABLE_NODE_HARDENING", default_value_t = false, action = clap::ArgAction::Set)]
    pub enable_node_hardening: bool,
}

fn batch_duration(text: &str) -> Result<Duration, String> {
    setting::duration(text, Duration::ZERO..=Duration::from_mins(10))
}

fn pool_name(text: &str) -> Result<String, String> {
    let expected = "a lower-case letter and then letters or digits, at most 12 in all";
    setting::matching(text, "[a-z][0-9a-z]{0,11}", expected)
}

fn region(text: &str) -> Result<String, String> {
    setting::matching(
        text,
        "|[A-Za-z][ 0-9A-Za-z]{0,63}",
        "a region, such as westus2",
    )
}

pub fn overhead(text: &str) -> Result<f64, String> {
    let share = text
        .parse()
        .ok()
        .filter(|share| (0.0..=0.5).contains(share));
    share.ok_or_else(|| "expected a fraction from 0 to 0.5, such as 0.075".into())
}

const WORKING_MODES: &str = "PROVISION_MODE asks for plain VMs, which windlass does not create; \
    the modes that launch nodes are aksmachineapiheaderbatch and aksmachineapi";

impl Settings {
    pub fn validate(&self) -> anyhow::Result<()> {
        anyhow::ensure!(
            self.suspension().is_none() || self.manage_existing_aks_machines,
            "{WORKING_MODES}. To look after the existing nodes and launch none, set MANAGE_EXISTING_AKS_MACHINES=true"
        );
        Ok(())
    }

    /// Why nothing is launched, if PROVISION_MODE asks for plain VMs.
    pub(super) fn suspension(&self) -> Option<Cause> {
        let message = || {
            format!(
                "nothing is launched, and drift, expiry and repair are suspended: {WORKING_MODES}"
            )
        };
        (self.provision_mode == ProvisionMode::PlainVms)
            .then(|| Cause::new(Reason::LaunchesSuspended, message()))
    }

    pub(super) fn tracker_settings(&self) -> TrackerSettings {
        TrackerSettings {
            batch_size: match self.provision_mode {
                ProvisionMode::Batch => self.provider_batch_max_size.into(),
                _ => 1,
            },
            batch_idle: self.provider_batch_idle_duration,
            batch_wait: self.provider_batch_max_duration,
            batch_retry: self.batch_retry_interval,
            put_settle: self.machine_put_settle,
            list_lag: self.machine_list_lag,
            list_interval: self.machine_list_interval,
            watch_interval: self.machine_watch_interval,
            call_time: Duration::from_secs(1),
        }
    }

    /// The facts that were `read` from Azure, with the overrides of these settings. A cluster's
    /// region and node resource group never change, so a setting that differs was meant for another
    /// cluster.
    pub fn facts(&self, read: ClusterFacts) -> Result<ClusterFacts, Failure> {
        let plain = |text: &str| text.replace(' ', "").to_lowercase();
        for (variable, set, found) in [
            ("LOCATION", &self.location, &read.region),
            (
                "AZURE_NODE_RESOURCE_GROUP",
                &self.node_resource_group,
                &read.node_resource_group,
            ),
        ] {
            if let Some(set) = given(set).filter(|set| plain(set) != plain(found)) {
                let message = format!(
                    "{variable} is {set:?}, but cluster {} has {found:?}",
                    read.name
                );
                return Err(Failure::local(Reason::LaunchesSuspended, message));
            }
        }
        let or = |set: &Option<String>, found| set.clone().unwrap_or(found);
        let subnet = given(&self.vnet_subnet_id).map(String::from);
        // A network that AKS manages shows no subnet, and takes nodes in no other than its own.
        let is_other = |set: &String| {
            read.subnet
                .as_ref()
                .is_some_and(|own| !own.eq_ignore_ascii_case(set))
        };
        Ok(ClusterFacts {
            machine_subnet: subnet.clone().filter(is_other),
            subnet: subnet.or(read.subnet),
            hardened: read.hardened || self.enable_node_hardening,
            memory_overhead: self.vm_memory_overhead_percent,
            network: NetworkProfile {
                plugin: or(&self.network_plugin, read.network.plugin),
                plugin_mode: or(&self.network_plugin_mode, read.network.plugin_mode),
                dataplane: or(&self.network_dataplane, read.network.dataplane),
            },
            ..read
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn machines_are_sent_to_the_subnet_that_is_set_unless_aks_would_choose_it() {
        let subnet = |name: &str| {
            format!(
                "/subscriptions/s/resourceGroups/g/providers/Microsoft.Network/virtualNetworks/v/subnets/{name}"
            )
        };
        let settings: Settings =
            crate::arm::from_flags(&["--vnet-subnet-id", &subnet("nodes")]).unwrap();
        let with_own_subnet = |own: Option<&str>| {
            let read = ClusterFacts {
                subnet: own.map(subnet),
                ..ClusterFacts::default()
            };
            settings.facts(read).unwrap().machine_subnet
        };
        assert_eq!(with_own_subnet(Some("system")), Some(subnet("nodes")));
        assert_eq!(
            [with_own_subnet(Some("NODES")), with_own_subnet(None)],
            [None, None]
        );
    }
}

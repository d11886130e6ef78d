//! The controllers' settings.

mod feature_gates;

use std::time::Duration;

pub use self::feature_gates::FeatureGates;
use super::disruption;
use super::nodeclaim::decide::deadline;
use super::provisioning::failures;
use crate::api::setting;
use crate::provider::template;
use crate::scheduling;

#[derive(clap::Args, Clone, Debug)]
#[group(id = "controllers")]
#[command(next_help_heading = "Provisioning")]
pub struct Settings {
    /// Planning starts once no pod has turned pending for this long
    #[arg(long, env, default_value = "750ms", value_parser = setting::wait)]
    pub batch_idle_duration: Duration,
    /// Planning starts at the latest this long after the first pending pod
    #[arg(long, env, default_value = "10s", value_parser = setting::wait)]
    pub batch_max_duration: Duration,
    /// How often pods that are still pending are planned again
    #[arg(long, env, default_value = "10s", value_parser = setting::period)]
    pub replan_interval: Duration,
    /// How long a working node that has lost its claim waits for a restore, and how old any other
    /// machine without a claim must be before it is collected
    #[arg(long, env, default_value = "5m", value_parser = setting::period)]
    pub orphan_grace_period: Duration,
    /// When more Ready nodes than this have lost their claims, they all stay until a person acts
    #[arg(long, env, default_value = "3", value_parser = setting::number(0..=100_000_usize))]
    pub orphan_ready_limit: usize,
    /// Where windlass keeps its state ConfigMap and looks for the maintenance window
    #[arg(long, env, default_value = "kube-system", value_parser = setting::namespace)]
    pub system_namespace: String,
    /// The namespace of the Lease, where Karpenter has left its maintenance window
    #[arg(skip)]
    pub karpenter_namespace: Option<String>,
    /// `Name=true,Name=false`, of NodeRepair and SpotToSpotConsolidation (off by default), and of
    /// StaticCapacity, NodeOverlay and CapacityBuffer (on)
    #[arg(long, env, default_value = "", hide_default_value = true)]
    pub feature_gates: FeatureGates,
    #[command(flatten)]
    pub classes: super::nodeclass::Settings,
    #[command(flatten)]
    pub policies: scheduling::Settings,
    #[command(flatten)]
    pub failures: failures::Settings,
    #[command(flatten)]
    pub machine: template::Settings,
    #[command(flatten)]
    pub deadlines: deadline::Deadlines,
    #[command(flatten)]
    pub disruption: disruption::decide::Settings,
}

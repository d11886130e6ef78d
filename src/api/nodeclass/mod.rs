//! AKSNodeClass: the Azure settings of a pool's machines.
//!
//! # Adding a field
//!
//! Declare it in [`AksNodeClassSpec`], or in the block that it belongs to. Its doc comment becomes
//! its description in the CRD. Make it an `Option` with `#[serde(default, skip_serializing_if =
//! "Option::is_none")]`: a field that is serialized when unset changes every class's hash, and so
//! replaces every node. Setting the field then drifts nodes. If it has spellings that mean the
//! same, such as an ARM ID or an unordered list, normalize it in `whole_spec` in `api/hash.rs`. A new
//! block also needs an `unknown` field, and a line in [`AksNodeClassSpec::unknown_fields`].
//!
//! Send it to Azure in `provider::template::spec`. If it rules out some sizes, filter them in
//! `catalog::instance_type`. Azure's names are under `MachineProperties` in the simulator's
//! `schema/fields.txt`.
//!
//! Add it to `tests/e2e/resources/every-field*.yaml` if Karpenter has it too, and otherwise to the
//! exceptions in `tests/reference/resources.rs`. Then run `make generate`.

mod kubelet;
mod linux;
mod local_dns;
mod reservation;
mod status;

use std::collections::BTreeMap;

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub use self::kubelet::Kubelet;
pub use self::linux::{LinuxOsConfig, ORDERED as ORDERED_SYSCTLS, Sysctls};
pub use self::local_dns::{DnsOverride, LocalDns, LocalDnsMode, LocalDnsState};
pub use self::reservation::{CapacityReservation, Reservation, ReservationGroup};
pub use self::status::{AksNodeClassStatus, ImageRequirement, StatusImage};
use super::schema::rule;
use super::unknown::{UnknownField, UnknownFields};
use super::{Conditions, conditions, unknown};

const SUBNET_ID: &str = r"(?i)^/subscriptions/[^/]+/resourceGroups/[-\w().]{0,89}[-\w()]/providers/Microsoft\.Network/virtualNetworks/[^/]+/subnets/[^/]+$";

/// The settings of the machines. Changing any but `tags` drifts the nodes that use the class.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, CustomResource)]
#[kube(
    group = "karpenter.azure.com",
    version = "v1beta1",
    kind = "AKSNodeClass",
    root = "AksNodeClass",
    plural = "aksnodeclasses",
    status = "AksNodeClassStatus",
    schema = "disabled",
    derive = "PartialEq",
    derive = "Default",
    category = "karpenter",
    category = "nap",
    shortname = "aksnc",
    shortname = "aksncs",
    printcolumn = r#"{"name":"Ready","type":"string","jsonPath":".status.conditions[?(@.type=='Ready')].status"}"#,
    printcolumn = r#"{"name":"Age","type":"date","jsonPath":".metadata.creationTimestamp"}"#,
    printcolumn = r#"{"name":"ImageFamily","type":"string","priority":1,"jsonPath":".spec.imageFamily"}"#
)]
#[serde(remote = "Self", rename_all = "camelCase")]
#[schemars(extend("x-kubernetes-validations" = spec_rules()))]
pub struct AksNodeClassSpec {
    /// The ARM ID of the nodes' subnet, in the cluster's virtual network. Unset means the cluster's
    /// subnet.
    #[serde(
        rename = "vnetSubnetID",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    #[schemars(extend("pattern" = SUBNET_ID))]
    pub vnet_subnet_id: Option<String>,
    /// The size of the OS disk. It is ephemeral on sizes whose local disk can hold it, unless
    /// `osDiskType` is set.
    #[serde(rename = "osDiskSizeGB", default = "default_disk_size")]
    #[schemars(range(min = 30, max = 2048))]
    pub os_disk_size_gb: i32,
    /// `Managed` gives every size a managed OS disk.
    #[serde(
        rename = "osDiskType",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    pub os_disk_type: Option<OsDiskType>,
    /// `KataVmIsolation` lets pods run in virtual machines of their own. It needs `AzureLinux`
    /// without FIPS or trusted launch. Unset means `OCIContainer`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub workload_runtime: Option<WorkloadRuntime>,
    /// The operating system. `Ubuntu` and `AzureLinux` take the release that goes with the
    /// Kubernetes version.
    #[serde(default)]
    pub image_family: ImageFamily,
    /// Whether nodes run a FIPS image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fips_mode: Option<FipsMode>,
    /// Azure tags for the machines.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(extend("x-kubernetes-validations" = [
        rule("self.all(key, size(key) <= 512)", "a tag's key can have at most 512 characters"),
        rule(r"self.all(key, !key.matches('[<>%&?\\\\]'))", r"a tag's key cannot contain any of < > % & ? \"),
        rule("self.all(key, size(self[key]) <= 256)", "a tag's value can have at most 256 characters"),
    ]))]
    pub tags: BTreeMap<String, String>,
    /// The most pods on a node. Unset means AKS's default for the cluster's network plugin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10, max = 250))]
    pub max_pods: Option<i32>,
    /// Encryption and boot integrity.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub security: Option<Security>,
    /// Settings for sizes with GPUs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gpu: Option<Gpu>,
    /// Starting containers before their images are fully pulled.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub artifact_streaming: Option<ArtifactStreaming>,
    /// Kubelet settings. The defaults inside apply only if this block is written.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kubelet: Option<Kubelet>,
    /// Kernel settings.
    #[serde(
        rename = "linuxOSConfig",
        default,
        skip_serializing_if = "Option::is_none"
    )]
    pub linux_os_config: Option<LinuxOsConfig>,
    /// A DNS cache on each node.
    #[serde(rename = "localDNS", default, skip_serializing_if = "Option::is_none")]
    pub local_dns: Option<LocalDns>,
    /// Capacity that is reserved in Azure for the machines.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub capacity_reservation: Option<CapacityReservation>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

fn spec_rules() -> Vec<serde_json::Value> {
    let fips = "has(self.fipsMode) && self.fipsMode == 'FIPS'";
    let launch = "self.security.trustedLaunch";
    let trusted = format!(
        "(has(self.security) && has({launch}) && ((has({launch}.vtpm) && {launch}.vtpm) || (has({launch}.secureBoot) && {launch}.secureBoot)))"
    );
    vec![
        rule(
            &format!("!({fips} && self.imageFamily == 'Ubuntu2404')"),
            FIPS_ON_2404,
        ),
        rule(
            &format!(
                "!has(self.workloadRuntime) || self.workloadRuntime != 'KataVmIsolation' || (self.imageFamily == 'AzureLinux' && !({fips}) && !{trusted})"
            ),
            KATA_NEEDS,
        ),
        rule(
            &format!("!({fips} && self.imageFamily == 'AzureLinux' && {trusted})"),
            FIPS_ON_AZURE_LINUX,
        ),
        rule(
            "!has(self.linuxOSConfig) || !has(self.linuxOSConfig.swapFileSize) || (has(self.kubelet) && has(self.kubelet.failSwapOn) && !self.kubelet.failSwapOn)",
            "linuxOSConfig.swapFileSize needs kubelet.failSwapOn: false",
        ),
    ]
}

pub const FIPS_ON_2404: &str = "fipsMode: Ubuntu2404 has no FIPS image";
pub const KATA_NEEDS: &str =
    "workloadRuntime: KataVmIsolation needs imageFamily AzureLinux, without FIPS or trusted launch";
pub const FIPS_ON_AZURE_LINUX: &str =
    "fipsMode: AzureLinux has no FIPS image with security.trustedLaunch";

fn default_disk_size() -> i32 {
    128
}

impl Default for AksNodeClassSpec {
    fn default() -> Self {
        Self::deserialize(serde_json::json!({})).expect("every field has a default")
    }
}

/// A class may have no spec at all. Reading it as an `Option` makes serde accept its absence.
impl<'de> Deserialize<'de> for AksNodeClassSpec {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(transparent)]
        struct Written(#[serde(with = "AksNodeClassSpec")] AksNodeClassSpec);
        Ok(Option::<Written>::deserialize(input)?.map_or_else(Self::default, |spec| spec.0))
    }
}

impl Serialize for AksNodeClassSpec {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, output)
    }
}

impl AksNodeClassSpec {
    pub fn unknown_fields(&self) -> Vec<UnknownField> {
        let linux = self.linux_os_config.as_ref();
        let (security, dns) = (self.security.as_ref(), self.local_dns.as_ref());
        let launch = security.and_then(|security| security.trusted_launch.as_ref());
        let mut blocks = vec![
            ("", Some(&self.unknown)),
            ("security.", security.map(|block| &block.unknown)),
            (
                "security.trustedLaunch.",
                launch.map(|block| &block.unknown),
            ),
            ("gpu.", self.gpu.as_ref().map(|block| &block.unknown)),
            (
                "artifactStreaming.",
                self.artifact_streaming.as_ref().map(|block| &block.unknown),
            ),
            (
                "kubelet.",
                self.kubelet.as_ref().map(|block| &block.unknown),
            ),
            ("linuxOSConfig.", linux.map(|block| &block.unknown)),
            ("localDNS.", dns.map(|block| &block.unknown)),
            (
                "capacityReservation.",
                (self.capacity_reservation.as_ref()).map(|block| &block.unknown),
            ),
        ];
        if let Some(dns) = dns {
            for (path, entries) in [
                ("localDNS.vnetDNSOverrides[].", &dns.vnet_dns_overrides),
                ("localDNS.kubeDNSOverrides[].", &dns.kube_dns_overrides),
            ] {
                blocks.extend(entries.iter().map(|entry| (path, Some(&entry.unknown))));
            }
        }
        let sysctls: UnknownFields = (linux.and_then(|linux| linux.sysctls.as_ref()).into_iter())
            .flat_map(|all| &all.0)
            .filter(|(name, _)| !Sysctls::knows(name))
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        blocks.push(("linuxOSConfig.sysctls.", Some(&sysctls)));
        unknown::fields(
            blocks
                .into_iter()
                .filter_map(|(path, block)| Some((path, block?))),
        )
    }

    pub fn reservation_group_id(&self) -> Option<&str> {
        self.capacity_reservation.as_ref()?.group_id.as_deref()
    }

    pub fn fips(&self) -> bool {
        self.fips_mode == Some(FipsMode::Fips)
    }

    pub fn kata(&self) -> bool {
        self.workload_runtime == Some(WorkloadRuntime::KataVmIsolation)
    }

    pub fn encryption_at_host(&self) -> bool {
        self.security
            .as_ref()
            .and_then(|security| security.encryption_at_host)
            == Some(true)
    }

    pub fn vtpm(&self) -> bool {
        self.security
            .as_ref()
            .and_then(|security| security.trusted_launch.as_ref()?.vtpm)
            == Some(true)
    }

    pub fn secure_boot(&self) -> bool {
        self.security
            .as_ref()
            .and_then(|security| security.trusted_launch.as_ref()?.secure_boot)
            == Some(true)
    }

    pub fn trusted_launch(&self) -> bool {
        self.vtpm() || self.secure_boot()
    }

    pub fn installs_gpu_driver(&self) -> bool {
        self.gpu
            .as_ref()
            .is_none_or(|gpu| gpu.mode == GpuMode::Driver)
    }

    pub fn streams_artifacts(&self) -> bool {
        self.artifact_streaming
            .as_ref()
            .and_then(|streaming| streaming.enabled)
            == Some(true)
    }
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema, strum::Display,
)]
pub enum ImageFamily {
    #[default]
    Ubuntu,
    Ubuntu2204,
    Ubuntu2404,
    AzureLinux,
    // A value that only a newer CRD admits. It is read so that it can be refused by name.
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum OsDiskType {
    Managed,
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum WorkloadRuntime {
    #[serde(rename = "OCIContainer")]
    OciContainer,
    KataVmIsolation,
    #[serde(other)]
    #[schemars(skip)]
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum FipsMode {
    #[serde(rename = "FIPS")]
    Fips,
    Disabled,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Security {
    /// Encrypts temporary disks and disk caches on the host. Only sizes that can do so are used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub encryption_at_host: Option<bool>,
    /// Either setting selects trusted launch images, and the sizes that can boot them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trusted_launch: Option<TrustedLaunch>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct TrustedLaunch {
    /// Gives the VM a virtual TPM.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vtpm: Option<bool>,
    /// Boots only signed kernels and drivers.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secure_boot: Option<bool>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Gpu {
    /// With `Driver` AKS installs the driver, and GPU sizes that it has none for are not used. With
    /// `None` installing one is up to you.
    #[serde(default)]
    pub mode: GpuMode,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub enum GpuMode {
    #[default]
    Driver,
    None,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ArtifactStreaming {
    /// Turns artifact streaming on. Arm64 sizes are then not used.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub enabled: Option<bool>,
    #[serde(flatten)]
    #[schemars(skip)]
    pub unknown: UnknownFields,
}

impl AksNodeClass {
    pub fn conditions(&self) -> &Conditions {
        self.status
            .as_ref()
            .map_or(&conditions::NONE, |status| &status.conditions)
    }

    /// Whether machines may be created from the class. `Ready` for an earlier generation does not
    /// count, since the images in the status could be those of another family.
    pub fn is_ready(&self) -> bool {
        let ready = self.conditions().get(conditions::READY);
        !self.is_deleting()
            && ready
                .is_some_and(|c| c.is_true() && c.observed_generation == self.metadata.generation)
    }

    pub fn is_deleting(&self) -> bool {
        self.metadata.deletion_timestamp.is_some()
    }

    pub fn images(&self) -> &[StatusImage] {
        self.status.as_ref().map_or(&[], |status| &status.images)
    }

    pub fn kubernetes_version(&self) -> Option<&str> {
        self.status.as_ref()?.kubernetes_version.as_deref()
    }

    /// The group that the spec names, if it has been read.
    pub fn reservation_group(&self) -> Option<&ReservationGroup> {
        let id = self.spec.reservation_group_id()?;
        let read = self.status.as_ref()?.capacity_reservation_group.as_ref();
        read.filter(|group| group.id.eq_ignore_ascii_case(id))
    }

    /// Whether nodes run the local DNS cache. `Preferred` goes by what the status has settled on.
    pub fn local_dns_enabled(&self) -> bool {
        let settled = self
            .status
            .as_ref()
            .and_then(|status| status.local_dns_state);
        match self.spec.local_dns.as_ref().map(|dns| dns.mode) {
            Some(LocalDnsMode::Required) => true,
            Some(LocalDnsMode::Preferred) => settled == Some(LocalDnsState::Enabled),
            Some(LocalDnsMode::Disabled) | None => false,
        }
    }
}

//! The reasons that conditions, events, metric labels and spans share.

use serde::{Deserialize, Serialize};
use strum::{Display, EnumIter, EnumString, IntoStaticStr};

/// Why something waits, failed or is removed.
///
/// The same spelling stands in the condition, the event, the metric label and the span, so the
/// names are public API. Those that Karpenter also has keep Karpenter's spelling.
#[derive(
    Clone,
    Copy,
    Debug,
    Display,
    EnumIter,
    EnumString,
    IntoStaticStr,
    Serialize,
    Deserialize,
    PartialEq,
    Eq,
    Hash,
    PartialOrd,
    Ord,
)]
pub enum Reason {
    // Azure lacks quota or capacity.
    SubscriptionQuotaReached,
    RegionalQuotaReached,
    #[strum(serialize = "SKUNotAvailable")]
    #[serde(rename = "SKUNotAvailable")]
    SkuNotAvailable,
    ZonalAllocationFailure,
    AllocationFailure,
    OverconstrainedZonalAllocationFailure,
    OverconstrainedAllocationFailure,
    ZoneNotSupported,
    SubnetFull,

    // Azure refuses or does not answer.
    Throttled,
    CredentialRejected,
    PermissionDenied,
    AzureUnavailable,
    CreateInstanceFailed,
    MachineNameTaken,
    RivalProvisioner,
    LaunchesSuspended,

    // An admission policy or RBAC refuses a write to Kubernetes.
    WriteRefused,

    // Nothing can be planned.
    NoCompatibleInstanceTypes,
    LimitsExceeded,
    PodRangeFull,
    ClusterFull,
    NodeClassNotReady,
    InstanceTypeResolutionFailed,
    PlanningDeferred,

    // A launched node did not help its pods.
    EarlyNodeFailure,
    PodNotBinding,
    DaemonDoesNotFit,
    Stranded,

    // A claim is launching.
    AwaitingAzure,
    NodeNotFound,
    MultipleNodesFound,
    NodeNotReady,
    StartupTaintsExist,
    KnownEphemeralTaintsExist,
    ResourceNotRegistered,

    // A claim ran out of time.
    LaunchTimeout,
    RegistrationTimeout,
    InitializationTimeout,

    // A claim is being removed.
    Draining,
    AwaitingVolumeDetachment,
    TerminationGracePeriodElapsed,

    // Why a claim is removed.
    Deleted,
    Empty,
    Underutilized,
    Drifted,
    Expired,
    Unhealthy,
    SpotEviction,
    ScaledIn,
    MachineGone,

    // Why a machine without a claim is removed.
    Orphaned,
}

impl Reason {
    pub fn as_str(self) -> &'static str {
        self.into()
    }

    /// Whether a launch failed for lack of quota or capacity in Azure.
    pub fn is_lack_of_capacity(self) -> bool {
        (Self::SubscriptionQuotaReached..=Self::ZoneNotSupported).contains(&self)
    }
}

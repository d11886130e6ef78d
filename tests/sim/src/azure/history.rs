//! What happened in Azure, for the auditor and for tests. Times count from the simulator's start.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{FaultKind, VmKind, span};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Deserialize, Serialize, strum::Display,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Operation {
    GetCluster,
    ListPools,
    GetPool,
    PutPool,
    PatchPool,
    DeletePool,
    AbortPool,
    ListMachines,
    GetMachine,
    PutMachine,
    DeleteMachines,
    GetOperation,
    GetOperationResult,
    ListNodeImages,
    /// The sizes that AKS takes.
    ListAksSkus,
    ListSkus,
    ListUsages,
    ListGalleryVersions,
    GetVnet,
    GetSubnet,
    GetDiskEncryptionSet,
    GetReservationGroup,
    ListReservations,
    ListReservationPermissions,
    ListVms,
    GetVm,
    PatchVm,
    DeleteVm,
    ListExtensions,
    PatchExtension,
    ListNics,
    GetNic,
    PatchNic,
    DeleteNic,
    /// The status of a Compute or Network operation.
    GetVmOperation,
    QueryGraph,
    ListPermissions,
    GetFeature,
    /// A Resource Manager request that the simulator does not know.
    Unknown,
    /// Not Resource Manager's, and so not in the request log.
    Token,
    /// Where a tenant's token endpoint is. Not in the request log either.
    OpenIdConfiguration,
    /// Not Resource Manager's, and so not in the request log.
    Prices,
}

impl Operation {
    /// Whether it changes anything.
    pub fn is_write(self) -> bool {
        use Operation::*;
        matches!(
            self,
            PutPool
                | PatchPool
                | DeletePool
                | AbortPool
                | PutMachine
                | DeleteMachines
                | PatchVm
                | DeleteVm
                | PatchExtension
                | PatchNic
                | DeleteNic
        )
    }
}

/// One Resource Manager request.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RequestRecord {
    /// Its arrival, in seconds since 1970.
    pub time: f64,
    #[serde(skip)]
    pub at: Duration,
    pub method: String,
    /// Without the query.
    pub path: String,
    /// What Azure answered, even if the answer was then lost; 0 if it never saw the request.
    pub status: u16,
    pub operation: Operation,
    /// The machines that a write named.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub machines: Vec<String>,
    /// Whether it changed anything. A failed batch may have.
    #[serde(skip)]
    pub took_effect: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fault: Option<FaultKind>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
    /// The serial number of its token. Two processes never share one.
    #[serde(skip)]
    pub token: Option<usize>,
}

/// One step in the life of a VM of any kind.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Change {
    #[serde(with = "span")]
    pub at: Duration,
    pub time: Timestamp,
    pub step: Step,
    pub kind: VmKind,
    /// Empty for a plain VM.
    pub pool: String,
    pub name: String,
    pub node_name: String,
    pub size: String,
    pub zone: Option<String>,
    pub spot: bool,
    pub tags: BTreeMap<String, String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Step {
    /// A client's create was accepted.
    Created,
    /// It was there from the start, or a test put it there.
    Seeded,
    Booted,
    /// With Azure's innermost code.
    Failed(String),
    /// A client wrote to it again.
    Updated,
    /// A client's delete was accepted.
    DeleteRequested,
    Deleted,
    /// Its VM was evicted or removed behind the client's back.
    Evicted,
}

/// Something that no correct client does.
#[derive(Clone, Debug, Serialize)]
pub struct Violation {
    #[serde(with = "span")]
    pub at: Duration,
    pub kind: ViolationKind,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum ViolationKind {
    /// A call on a bucket before its `Retry-After` had passed.
    EarlyRetry,
    /// A body, name or header that Microsoft's schema or AKS's rules do not allow.
    InvalidRequest,
    /// A repeated PUT with another size, zone or priority, or a change to a pool's fixed property.
    ImmutableChange,
    /// A machine write while AKS's own provisioner is on.
    WriteWhileAutoProvisioning,
    /// A path, method or API version that Azure does not serve.
    UnknownRequest,
    /// A bearer token sent to the price API.
    TokenLeak,
    /// A delete through Compute of a VM that belongs to a machine or a pool.
    ManagedVmDeleted,
}

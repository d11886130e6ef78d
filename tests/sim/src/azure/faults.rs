//! Trouble that a test asks for.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use strum::IntoEnumIterator;

use super::{Operation, span};

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize, Serialize, strum::Display, strum::EnumIter,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum FaultKind {
    // These strike the create of one VM, and `count` counts VMs.
    /// `ZonalAllocationFailed` in a zone, `AllocationFailed` for a regional VM.
    Stockout,
    /// The family's quota, or the Spot quota for a Spot VM.
    Quota,
    /// The regional total. It spares Spot VMs.
    RegionalQuota,
    SkuNotAvailable,
    AllocationFailed,
    /// `OverconstrainedZonalAllocationRequest` in a zone, else `OverconstrainedAllocationRequest`.
    Overconstrained,
    /// `FailedToCreateOrUpdateVirtualMachine`, with no details.
    CreateFailed,
    /// Compute's own throttle, inside a failed create.
    ComputeThrottled,
    SubnetFull,
    /// Always at the PUT.
    SizeNotSupported,
    /// At the PUT of a single machine; later, as free text, in a batch.
    ZoneNotSupported,
    /// `InternalOperationError`, always at the PUT.
    EntryError,
    /// The machine succeeds and no Node appears.
    NeverRegisters,
    /// The machine stays `Creating` and no Node appears.
    NeverFinishes,
    /// The delete of one VM is accepted and then fails.
    DeleteFails,

    // These strike the Node of one VM as it boots, and `count` counts VMs.
    /// Its network never starts, so it never turns Ready.
    NeverReady,
    /// Its kubelet dies `delay` after it has joined.
    TurnsNotReady,
    /// Cilium's agent never gets ready, so its taint stays.
    StartupTaintStays,
    /// It reports 4 GiB of allocatable memory, whatever its size.
    LowMemory,
    /// It gets a Spot advisory `delay` after it has joined. It spares regular VMs.
    SpotAdvisory,

    // These strike a request, and `count` counts requests.
    /// 429 from AKS, or from Resource Manager for a call that is not AKS's.
    Throttle,
    /// 429 from Resource Manager.
    ArmThrottle,
    /// 500, or `status`, with no effect.
    ServerError,
    /// An HTML page with 502, or `status`, and no effect.
    GatewayError,
    /// A write takes effect and is answered with a 504 page, or `status`.
    ErrorAfterWrite,
    /// A write takes effect and its connection is cut. It strikes reads only by `operation`.
    LoseReply,
    /// The connection is cut, with no effect.
    LoseRequest,
    /// No reply ever comes, and there is no effect.
    Hang,
    /// A write takes effect and no reply ever comes.
    HangAfterWrite,
    /// The request is handled after `delay`, even if its sender has gone by then.
    Slow,
    /// 409 for a write, as when another operation runs.
    Conflict,
    /// 401 `ExpiredAuthenticationToken`. The token stays expired; a new one works.
    ExpiredToken,
    /// 403 `AuthorizationFailed`.
    Denied,
    /// The token endpoints refuse the credential.
    BadCredential,
    /// The price API cuts connections.
    PricesUnreachable,
}

impl FaultKind {
    pub fn all() -> Vec<Self> {
        Self::iter().collect()
    }

    /// The kinds that strike a create, which are declared first.
    pub(super) fn of_creates() -> Vec<Self> {
        Self::iter()
            .take_while(|kind| *kind != Self::DeleteFails)
            .collect()
    }

    pub(super) const OF_NODES: [Self; 5] = [
        Self::NeverReady,
        Self::TurnsNotReady,
        Self::StartupTaintStays,
        Self::LowMemory,
        Self::SpotAdvisory,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub enum Priority {
    #[serde(alias = "regular", alias = "on-demand")]
    Regular,
    #[serde(alias = "spot")]
    Spot,
}

/// One fault. It strikes whatever matches all the fields that are set, until it is used up.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Fault {
    pub kind: FaultKind,
    pub size: Option<String>,
    /// `1`, `westus2-1`, or `0` for regional VMs.
    #[serde(default, deserialize_with = "text_or_number")]
    pub zone: Option<String>,
    pub priority: Option<Priority>,
    /// A machine's name.
    pub name: Option<String>,
    pub pool: Option<String>,
    pub subscription: Option<String>,
    pub operation: Option<Operation>,
    /// Only writes, or with `false` only reads.
    pub writes: Option<bool>,
    /// How many matches it lets pass first.
    #[serde(default)]
    pub skip: u32,
    /// How many times it strikes.
    pub count: Option<u32>,
    /// How long it stays.
    #[serde(default, with = "span::optional")]
    pub lasting: Option<Duration>,
    /// Refuses the PUT instead of failing the machine later.
    #[serde(default)]
    pub at_put: bool,
    /// When a create or a Node fails, the wait of `slow`, or a throttle's `Retry-After`.
    #[serde(default, with = "span::optional")]
    pub delay: Option<Duration>,
    pub status: Option<u16>,
}

fn text_or_number<'de, D: serde::Deserializer<'de>>(from: D) -> Result<Option<String>, D::Error> {
    Ok(match serde_json::Value::deserialize(from)? {
        serde_json::Value::Null => None,
        serde_json::Value::String(text) => Some(text),
        other => Some(other.to_string()),
    })
}

impl Fault {
    pub fn new(kind: FaultKind) -> Self {
        Self {
            kind,
            size: None,
            zone: None,
            priority: None,
            name: None,
            pool: None,
            subscription: None,
            operation: None,
            writes: None,
            skip: 0,
            count: None,
            lasting: None,
            at_put: false,
            delay: None,
            status: None,
        }
    }

    pub fn size(self, size: &str) -> Self {
        Self {
            size: Some(size.into()),
            ..self
        }
    }

    pub fn zone(self, zone: &str) -> Self {
        Self {
            zone: Some(zone.into()),
            ..self
        }
    }

    pub fn priority(self, priority: Priority) -> Self {
        Self {
            priority: Some(priority),
            ..self
        }
    }

    pub fn operation(self, operation: Operation) -> Self {
        Self {
            operation: Some(operation),
            ..self
        }
    }

    pub fn count(self, count: u32) -> Self {
        Self {
            count: Some(count),
            ..self
        }
    }

    pub fn lasting(self, lasting: Duration) -> Self {
        Self {
            lasting: Some(lasting),
            ..self
        }
    }

    pub fn delay(self, delay: Duration) -> Self {
        Self {
            delay: Some(delay),
            ..self
        }
    }

    pub fn at_put(self) -> Self {
        Self {
            at_put: true,
            ..self
        }
    }
}

//! Taints that windlass sets or waits for, and taints as the custom resources hold them.

pub use k8s_openapi::api::core::v1::Taint;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};

use super::schema::QUALIFIED_NAME;

pub const NO_SCHEDULE: &str = "NoSchedule";
pub const NO_EXECUTE: &str = "NoExecute";

/// On a Node from boot until it is matched with its claim.
pub const UNREGISTERED: &str = "karpenter.sh/unregistered";
/// An earlier release put this taint on new Nodes. Registration removes it.
pub const RESERVED: &str = "windlass.dev/reserved";
/// On a Node chosen for removal.
pub const DISRUPTED: &str = "karpenter.sh/disrupted";
/// On a Node that consolidation expects to remove in a later move.
pub const OUTGOING: &str = "windlass.dev/outgoing";

pub fn unregistered() -> Taint {
    bare(UNREGISTERED, NO_EXECUTE)
}

pub fn disrupted() -> Taint {
    bare(DISRUPTED, NO_SCHEDULE)
}

pub fn outgoing() -> Taint {
    bare(OUTGOING, "PreferNoSchedule")
}

/// `all`, with `taint` or with none of its key.
pub fn with(all: &[Taint], taint: Taint, is_on: bool) -> Vec<Taint> {
    let mut all = all.to_vec();
    all.retain(|it| it.key != taint.key);
    all.extend(is_on.then_some(taint));
    all
}

fn bare(key: &str, effect: &str) -> Taint {
    Taint {
        key: key.to_owned(),
        effect: effect.to_owned(),
        ..Taint::default()
    }
}

/// Whether a taint with this key goes by itself as a node comes up. Its value and effect may be
/// any: Cilium's differs with who added it.
pub fn is_ephemeral(key: &str) -> bool {
    matches!(
        key,
        "node.kubernetes.io/not-ready"
            | "node.kubernetes.io/unreachable"
            | "node.cloudprovider.kubernetes.io/uninitialized"
            | "node.kubernetes.io/network-unavailable"
            | "node.cilium.io/agent-not-ready"
            | UNREGISTERED
    ) || key.starts_with("readiness.k8s.io/")
}

/// Whether a Node can carry only one of the two: key and effect identify a taint.
pub fn same(a: &Taint, b: &Taint) -> bool {
    a.key == b.key && a.effect == b.effect
}

/// `key[=value]:Effect`, the form that AKS and `kubectl` use.
pub fn spell(taint: &Taint) -> String {
    match taint.value.as_deref() {
        None | Some("") => format!("{}:{}", taint.key, taint.effect),
        Some(value) => format!("{}={value}:{}", taint.key, taint.effect),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub(super) struct DeclaredTaint {
    /// The key that tolerations match.
    #[schemars(length(min = 1), extend("pattern" = QUALIFIED_NAME))]
    key: String,
    /// The value that tolerations match.
    #[schemars(extend("pattern" = QUALIFIED_NAME))]
    value: Option<String>,
    /// What happens to pods that do not tolerate the taint.
    effect: Effect,
    /// When the taint was added.
    #[schemars(extend("format" = "date-time"))]
    time_added: Option<String>,
}

#[derive(Deserialize, JsonSchema, strum::Display)]
enum Effect {
    NoSchedule,
    PreferNoSchedule,
    NoExecute,
}

/// Reads a list of taints. The API server admits times that a `Timestamp` cannot hold; those are
/// dropped, as nothing depends on them.
pub(super) fn read<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Taint>, D::Error> {
    let declared = Option::<Vec<DeclaredTaint>>::deserialize(input)?.unwrap_or_default();
    let taints = declared.into_iter().map(|taint| Taint {
        key: taint.key,
        value: taint.value,
        effect: taint.effect.to_string(),
        time_added: taint.time_added.and_then(|t| t.parse().ok()).map(Time),
    });
    Ok(taints.collect())
}

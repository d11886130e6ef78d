//! A PodDisruptionBudget, and the pods that it selects.

use k8s_openapi::api::policy::v1 as policy;
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::Pod;
use super::metadata::{name_of, namespace_of};
use super::requirements::Requirements;

#[derive(Clone, Debug, PartialEq)]
pub struct Pdb {
    pub namespace: String,
    pub name: String,
    pub selector: Requirements,
    pub disruptions_allowed: i32,
    /// Unready pods may be evicted whatever the count (`unhealthyPodEvictionPolicy: AlwaysAllow`).
    pub always_allows_unready: bool,
    /// Whether its spec rules out every eviction: no pod may be unavailable, or all must be
    /// available.
    pub never_allows: bool,
    pub min_available: Option<IntOrString>,
    pub max_unavailable: Option<IntOrString>,
}

/// A number of pods, or a percentage of `all`. What is neither counts as 0.
pub fn share_of_pods(amount: &IntOrString, all: usize, round_up: bool) -> usize {
    match amount {
        IntOrString::Int(count) => usize::try_from(*count).unwrap_or(0),
        IntOrString::String(text) => {
            let percent = text.strip_suffix('%').and_then(|it| it.parse().ok());
            let hundredths = all.saturating_mul(percent.unwrap_or(0));
            hundredths.saturating_add(if round_up { 99 } else { 0 }) / 100
        }
    }
}

impl Pdb {
    pub fn from_api(pdb: &policy::PodDisruptionBudget) -> Self {
        use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString::{Int, String as Text};
        let spec = pdb.spec.clone().unwrap_or_default();
        Self {
            namespace: namespace_of(&pdb.metadata),
            name: name_of(&pdb.metadata),
            selector: Requirements::from_selector(spec.selector.as_ref()),
            disruptions_allowed: pdb
                .status
                .as_ref()
                .map_or(0, |status| status.disruptions_allowed),
            always_allows_unready: spec.unhealthy_pod_eviction_policy.as_deref()
                == Some("AlwaysAllow"),
            never_allows: [Some(Int(0)), Some(Text("0%".into()))].contains(&spec.max_unavailable)
                || spec.min_available == Some(Text("100%".into())),
            min_available: spec.min_available,
            max_unavailable: spec.max_unavailable,
        }
    }

    /// The evictions that Kubernetes would allow if it selected `all` pods, `ready` of them Ready.
    pub fn would_allow(&self, all: usize, ready: usize) -> i32 {
        let needed = match (&self.max_unavailable, &self.min_available) {
            (Some(most), _) => all.saturating_sub(share_of_pods(most, all, true)),
            (_, Some(least)) => share_of_pods(least, all, true),
            _ => 0,
        };
        ready.saturating_sub(needed).try_into().unwrap_or(i32::MAX)
    }

    pub fn selects(&self, pod: &Pod) -> bool {
        self.namespace == pod.namespace() && self.selector.matches(&pod.labels)
    }
}

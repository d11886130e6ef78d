//! Reads one object of a manifest, and gathers the remarks on it.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::fields::{self, Fault};

/// Kinds that change how many nodes or pods there are, or their size, and are not read.
const UNCOUNTED: [&str; 4] = [
    "AgentPool",
    "ResourceQuota",
    "ScaledObject",
    "VerticalPodAutoscaler",
];

pub struct ManifestReader {
    pub object: Value,
    pub remarks: Vec<Fault>,
}

impl ManifestReader {
    pub fn read<T: DeserializeOwned + Serialize>(&mut self) -> Result<T, Fault> {
        fields::read(&mut self.object, &mut self.remarks)
    }

    /// Reads a kind that keeps its unknown fields, and drops them: the remarks call them ignored.
    pub fn read_known<T: DeserializeOwned + Serialize>(&mut self) -> Result<T, Fault> {
        fields::read(&mut serde_json::json!(self.read::<T>()?), &mut self.remarks)
    }

    pub fn text(&self, pointer: &str) -> String {
        self.object
            .pointer(pointer)
            .and_then(Value::as_str)
            .unwrap_or_default()
            .to_owned()
    }

    pub fn has_pods(&self) -> bool {
        ["/spec/containers", "/spec/template/spec/containers"]
            .iter()
            .any(|path| self.object.pointer(path).is_some())
    }

    /// The events at which Helm creates the object, if it is a hook.
    pub fn helm_hook(&self) -> Option<String> {
        Some(self.text("/metadata/annotations/helm.sh~1hook")).filter(|it| !it.is_empty())
    }

    /// Skips an object whose kind is not read, with a remark if it looks as though it should have been.
    pub fn skip(&self, group: &str, kind: &str) -> Result<Vec<Fault>, Fault> {
        if !kind.starts_with(|c: char| c.is_ascii_uppercase())
            || !kind.chars().all(|c| c.is_ascii_alphanumeric())
        {
            return Err(Fault::new(&["kind"], format!("{kind:?} is not a kind")));
        }
        let matters = self.has_pods()
            || UNCOUNTED.contains(&kind)
            || group.to_ascii_lowercase().contains("karpenter")
            || self.object.get("items").is_some();
        let remark = || {
            Fault::new(
                &["kind"],
                format!(
                    "skipped: {kind} of {} is not planned for",
                    self.text("/apiVersion")
                ),
            )
        };
        Ok(matters.then(remark).into_iter().collect())
    }

    pub fn needs_version(&self, served: &[&str]) -> Result<(), Fault> {
        let (version, kind) = (self.text("/apiVersion"), self.text("/kind"));
        if served.contains(&&*version) {
            return Ok(());
        }
        Err(Fault::new(
            &["apiVersion"],
            format!(
                "{kind} {version} is not served; convert it to {}",
                served[0]
            ),
        ))
    }
}

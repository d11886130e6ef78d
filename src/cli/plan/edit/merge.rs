//! Lays a file's object over the cluster's, as `kubectl apply` and Helm do.
//!
//! A server-side apply under a new field manager would not serve: it keeps the fields that the file
//! no longer has, since those belong to whoever applied it last.

use serde_json::{Map, Value};

const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";
const BY_HAND: [&str; 4] = [
    "kubectl-edit",
    "kubectl-patch",
    "kubectl-rollout",
    "kubectl-set",
];

/// The fields that the last applied file had, and those that others have set since, as trees.
pub struct Owners {
    file: Vec<Value>,
    others: Vec<Value>,
}

impl Owners {
    pub fn of(live: &Value) -> Self {
        let metadata = &live["metadata"];
        let entries = metadata["managedFields"].as_array().into_iter().flatten();
        let mut entries: Vec<_> = entries.collect();
        // The file is what set most of the spec, other than by hand.
        entries.sort_by_cached_key(|entry| {
            let by_hand = BY_HAND.iter().any(|it| entry["manager"] == *it);
            let spec = entry["fieldsV1"].get("f:spec");
            let is_whole = !by_hand && entry["subresource"].is_null();
            (spec.filter(|_| is_whole)).map(|it| it.to_string().len())
        });
        let mut others: Vec<_> = entries.iter().map(|it| it["fieldsV1"].clone()).collect();
        let last = metadata["annotations"][LAST_APPLIED].as_str();
        let last = last.and_then(|text| serde_json::from_str(text).ok());
        Self {
            file: others.pop().into_iter().chain(last).collect(),
            others,
        }
    }

    pub fn under(&self, key: &str) -> Self {
        let step = |trees: &[Value]| {
            let child = |it: &Value| it.get(format!("f:{key}")).or(it.get(key)).cloned();
            trees.iter().filter_map(child).collect()
        };
        Self {
            file: step(&self.file),
            others: step(&self.others),
        }
    }

    /// `given`, with the fields of `live` that others have set and the file has never had. Their
    /// paths are added to `kept`. A list is one field.
    pub fn merge(&self, given: &Value, live: &Value, path: &str, kept: &mut Vec<String>) -> Value {
        if given.is_null() && self.file.is_empty() && !self.others.is_empty() {
            kept.push(path.to_owned());
            return live.clone();
        }
        let Some(live) = live.as_object().filter(|_| !self.others.is_empty()) else {
            return given.clone();
        };
        let mut merged = given.as_object().cloned().unwrap_or_else(Map::new);
        for (key, value) in live {
            let value = (self.under(key)).merge(&given[key], value, &format!("{path}.{key}"), kept);
            merged.extend((!value.is_null()).then(|| (key.clone(), value)));
        }
        match merged.is_empty() {
            true => given.clone(),
            false => merged.into(),
        }
    }
}

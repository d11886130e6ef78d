//! The fields in which two versions of an object differ.

use itertools::Itertools;
use serde::Serialize;
use serde_json::Value;

use crate::api::quantity;

/// The fields of a pod template that bear on nodes. They have no defaults, and hold no secret.
const PLACEMENT: [&str; 8] = [
    "affinity",
    "labels",
    "nodeSelector",
    "priorityClassName",
    "resources",
    "runtimeClassName",
    "tolerations",
    "topologySpreadConstraints",
];

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct FieldChange {
    pub path: String,
    /// Null where the field is absent. Both are null where they could hold a secret.
    pub from: Value,
    pub to: Value,
}

impl FieldChange {
    pub fn is_in_template(&self) -> bool {
        self.path.starts_with("spec.template.")
    }

    fn is_placement(&self) -> bool {
        (self.path.split(['.', '['])).any(|step| PLACEMENT.contains(&step))
    }

    /// Whether it may only be a default that the file leaves to the API server.
    pub fn may_be_default(&self) -> bool {
        self.to.is_null() && !(self.is_in_template() && self.is_placement())
    }

    /// Hides the values of a pod template, such as `env` and `args`, that may be secret.
    pub fn hide_secrets(&mut self) {
        if self.is_in_template() && !self.is_placement() && !self.path.ends_with("].image") {
            (self.from, self.to) = (Value::Null, Value::Null);
        }
    }
}

fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(map) => map.values().all(is_empty),
        Value::Array(list) => list.is_empty(),
        other => other.is_null(),
    }
}

pub fn compare(path: &str, from: &Value, to: &Value, changes: &mut Vec<FieldChange>) {
    let amount = |value: &Value| {
        let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
        quantity::parse_milli(&text).ok()
    };
    let is_quantity = || [".limits.", ".requests.", ".capacity."].map(|it| path.contains(it));
    let is_map = |value: &Value| value.is_object() || value.is_null();
    match (from, to) {
        _ if from == to || (is_empty(from) && is_empty(to)) => {}
        _ if is_map(from) && is_map(to) => {
            let maps = [from, to].into_iter().filter_map(Value::as_object);
            for key in maps.flat_map(|it| it.keys()).sorted().dedup() {
                compare(&format!("{path}.{key}"), &from[key], &to[key], changes);
            }
        }
        (Value::Array(a), Value::Array(b)) if a.len() == b.len() && a.iter().all(is_map) => {
            for (at, (a, b)) in a.iter().zip(b).enumerate() {
                compare(&format!("{path}[{at}]"), a, b, changes);
            }
        }
        _ if is_quantity().contains(&true)
            && amount(from).is_some_and(|it| amount(to) == Some(it)) => {}
        _ => changes.push(FieldChange {
            path: path.to_owned(),
            from: from.clone(),
            to: to.clone(),
        }),
    }
}

//! Holds a custom resource to the schema of its definition, as the API server would.

use std::collections::HashMap;
use std::sync::LazyLock;

use itertools::Itertools;
use parking_lot::Mutex;
use regex::Regex;
use serde_json::{Value, json};

use super::field::Field;
use super::fields::Fault;
use crate::api::nodeclass::ORDERED_SYSCTLS;

/// The schema of each kind's spec.
static SPECS: LazyLock<HashMap<String, Value>> = LazyLock::new(|| {
    let of = |crd| {
        let spec = "/spec/versions/0/schema/openAPIV3Schema/properties/spec";
        let crd = json!(crd);
        let kind = crd["spec"]["names"]["kind"].as_str()?;
        Some((kind.to_owned(), crd.pointer(spec)?.clone()))
    };
    crate::api::crds().into_iter().filter_map(of).collect()
});

/// Whether windlass defines the kind.
pub fn is_custom(kind: &str) -> bool {
    SPECS.contains_key(kind)
}

/// Fills in the defaults of the kind's definition.
pub fn add_defaults(kind: &str, spec: &mut Value) {
    fn fill(value: &mut Value, schema: &Value) {
        if let Value::Array(list) = value {
            list.iter_mut().for_each(|it| fill(it, &schema["items"]));
        } else if let Value::Object(map) = value {
            for (key, schema) in schema["properties"].as_object().into_iter().flatten() {
                if let Some(default) = schema.get("default") {
                    map.entry(key).or_insert_with(|| default.clone());
                }
                map.get_mut(key).into_iter().for_each(|it| fill(it, schema));
            }
        }
    }
    SPECS.get(kind).into_iter().for_each(|it| fill(spec, it));
}

pub fn check(kind: &str, spec: &Field) -> Result<(), Fault> {
    SPECS.get(kind).map_or(Ok(()), |it| conforms(spec, it))?;
    // These are the rules in CEL that reading the object has not checked already.
    let apart = |a: &str, b: &str| {
        let why = format!("cannot be set together with {a}");
        spec.get(b)
            .require(!(spec.get(a).is_set() && spec.get(b).is_set()), why)
    };
    match kind {
        "NodePool" => {
            apart("replicas", "weight")?;
            for (name, limit) in spec.get("limits").entries() {
                let is_allowed = name == "nodes" || !spec.get("replicas").is_set();
                limit.require(is_allowed, "a pool with replicas can limit only nodes")?;
            }
            spec.get("disruption/budgets").items().try_for_each(|it| {
                let paired = it.get("schedule").is_set() == it.get("duration").is_set();
                it.require(paired, "schedule and duration must be set together")
            })
        }
        "AKSNodeClass" => class_rules(spec),
        "NodeOverlay" => apart("price", "priceAdjustment"),
        "Commitment" => apart("reservation", "savingsPlan"),
        "CapacityBuffer" => apart("podTemplateRef", "scalableRef"),
        _ => Ok(()),
    }
}

fn class_rules(spec: &Field) -> Result<(), Fault> {
    let (kubelet, sysctls) = (spec.get("kubelet"), spec.get("linuxOSConfig/sysctls"));
    let swap = spec.get("linuxOSConfig/swapFileSize");
    let may_swap = kubelet.value["failSwapOn"] == false;
    swap.require(
        !swap.is_set() || may_swap,
        "needs kubelet.failSwapOn: false",
    )?;
    let pair =
        |it: &Field, low: &str, high: &str| (it.value[low].as_i64()).zip(it.value[high].as_i64());
    let (low, high) = ("imageGCLowThresholdPercent", "imageGCHighThresholdPercent");
    let is_ordered = pair(&kubelet, low, high).is_none_or(|(low, high)| low < high);
    (kubelet.get(high)).require(is_ordered, format!("must be above {low}"))?;
    for (low, high) in ORDERED_SYSCTLS {
        let is_ordered = pair(&sysctls, low, high).is_none_or(|(low, high)| low <= high);
        (sysctls.get(low)).require(is_ordered, format!("cannot exceed {high}"))?;
    }
    Ok(())
}

fn conforms(field: &Field, schema: &Value) -> Result<(), Fault> {
    let value = field.value;
    let within = |amount: f64, unit: &str, [least, most]: [&str; 2]| {
        let (least, most) = (schema[least].as_f64(), schema[most].as_f64());
        let low = least.filter(|least| amount < *least);
        let low = low.map(|least| format!("{amount}{unit} is less than {least}"));
        let high = most.filter(|most| amount > *most);
        let why = low.or(high.map(|most| format!("{amount}{unit} is more than {most}")));
        why.map_or(Ok(()), |why| field.require(false, why))
    };
    if let Some(all) = schema["enum"].as_array().filter(|_| field.is_set()) {
        let words = all.iter().filter_map(Value::as_str).join(", ");
        field.require(
            all.contains(value),
            format!("{value} is not one of {words}"),
        )?;
    }
    match value {
        Value::Number(it) => within(it.as_f64().unwrap_or(0.0), "", ["minimum", "maximum"]),
        Value::String(text) => {
            let length = text.chars().count() as f64;
            within(length, " characters", ["minLength", "maxLength"])?;
            schema["pattern"].as_str().map_or(Ok(()), |pattern| {
                let why = format!("{value} does not match {pattern}");
                field.require(matches(pattern, text), why)
            })
        }
        Value::Array(list) => {
            within(list.len() as f64, " entries", ["minItems", "maxItems"])?;
            (field.items()).try_for_each(|it| conforms(&it, &schema["items"]))
        }
        Value::Object(map) => {
            let bounds = ["minProperties", "maxProperties"];
            within(map.len() as f64, " entries", bounds)?;
            let required = schema["required"].as_array().into_iter().flatten();
            for key in required.filter_map(Value::as_str) {
                let has_default = schema["properties"][key].get("default").is_some();
                if !has_default && !map.contains_key(key) {
                    let is_unknown = |key: &&String| schema["properties"].get(key).is_none();
                    let why = match map.keys().find(is_unknown) {
                        Some(other) => format!("is missing, and there is no field {other:?}"),
                        None => "is missing".to_owned(),
                    };
                    field.get(key).require(false, why)?;
                }
            }
            field.entries().try_for_each(|(key, child)| {
                let own = schema["properties"].get(key);
                conforms(&child, own.unwrap_or(&schema["additionalProperties"]))
            })
        }
        _ => Ok(()),
    }
}

fn matches(pattern: &str, text: &str) -> bool {
    static COMPILED: LazyLock<Mutex<HashMap<String, Option<Regex>>>> =
        LazyLock::new(Mutex::default);
    let mut compiled = COMPILED.lock();
    let regex = (compiled.entry(pattern.to_owned())).or_insert_with(|| Regex::new(pattern).ok());
    regex.as_ref().is_none_or(|regex| regex.is_match(text))
}

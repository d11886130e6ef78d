//! Reads an object's fields as strictly as the API server would, and says where a fault is.

use std::fmt;

use itertools::Itertools;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_path_to_error::Segment;

use crate::api::quantity;

/// The keys of maps from resource to quantity.
const QUANTITY_MAPS: [&str; 8] = [
    "requests",
    "limits",
    "overhead",
    "podFixed",
    "capacity",
    "allocatable",
    "default",
    "defaultRequest",
];

/// Fields with a fixed set of values: the list, the field of its entries, and the values.
const ENUM_FIELDS: [(&str, &str, &[&str]); 7] = [
    (
        "matchExpressions",
        "operator",
        &["In", "NotIn", "Exists", "DoesNotExist", "Gt", "Lt"],
    ),
    ("tolerations", "operator", &["Equal", "Exists", "Gt", "Lt"]),
    (
        "tolerations",
        "effect",
        &["NoSchedule", "PreferNoSchedule", "NoExecute"],
    ),
    (
        "topologySpreadConstraints",
        "whenUnsatisfiable",
        &["DoNotSchedule", "ScheduleAnyway"],
    ),
    (
        "topologySpreadConstraints",
        "nodeAffinityPolicy",
        &["Honor", "Ignore"],
    ),
    (
        "topologySpreadConstraints",
        "nodeTaintsPolicy",
        &["Honor", "Ignore"],
    ),
    (
        "initContainers",
        "restartPolicy",
        &["Always", "OnFailure", "Never"],
    ),
];
/// The most fields of one object that are coerced. Each costs another reading of the object.
const MAX_COERCIONS: usize = 64;

/// Something wrong with an object, or worth a remark.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fault {
    /// Keys, and list indexes in decimal.
    pub path: Vec<String>,
    pub message: String,
}

impl Fault {
    pub fn new(path: &[&str], message: impl Into<String>) -> Self {
        Self {
            path: path.iter().map(|step| (*step).to_owned()).collect(),
            message: message.into(),
        }
    }

    /// Reads a message that starts with its field, as in `spec.items[2]: is wrong`.
    pub(super) fn from_message(text: &str) -> Self {
        let (field, message) = text.split_once(": ").unwrap_or(("", text));
        Self::new(
            &field
                .split(['.', '[', ']'])
                .filter(|step| !step.is_empty())
                .collect_vec(),
            message,
        )
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (at, step) in self.path.iter().enumerate() {
            match (step.parse::<usize>(), at) {
                (Ok(index), _) => write!(f, "[{index}]")?,
                (_, 0) => write!(f, "{step}")?,
                _ => write!(f, ".{step}")?,
            }
        }
        write!(
            f,
            "{}{}",
            if self.path.is_empty() { "" } else { ": " },
            self.message
        )
    }
}

/// Reads the object as `T`, and adds a remark for each field of the spec that `T` does not know.
pub fn read<T: DeserializeOwned + Serialize>(
    object: &mut Value,
    remarks: &mut Vec<Fault>,
) -> Result<T, Fault> {
    normalize(object, &mut Vec::new())?;
    let typed: T = coerced(object)?;
    if let Ok(understood) = serde_json::to_value(&typed) {
        note_unknown(
            &object["spec"],
            &understood["spec"],
            &mut vec!["spec".to_owned()],
            remarks,
        );
    }
    Ok(typed)
}

fn typed<T: DeserializeOwned>(object: &Value) -> Result<T, Fault> {
    serde_path_to_error::deserialize(object).map_err(|error| {
        let step = |segment: &Segment| match segment {
            Segment::Seq { index } => Some(index.to_string()),
            Segment::Map { key } => Some(key.clone()),
            Segment::Enum { .. } | Segment::Unknown => None,
        };
        Fault {
            path: error.path().iter().filter_map(step).collect(),
            message: error.inner().to_string(),
        }
    })
}

/// Deserializes the object, and where a field has the wrong type tries kubectl's reading of it.
fn coerced<T: DeserializeOwned>(object: &mut Value) -> Result<T, Fault> {
    let mut result = typed(object);
    for _ in 0..MAX_COERCIONS {
        let Err(fault) = &result else { break };
        let field = object.pointer_mut(&format!("/{}", fault.path.join("/")));
        let Some((coerced, field)) = field.and_then(|field| Some((coerce(field)?, field))) else {
            break;
        };
        *field = coerced;
        match typed(object) {
            // The field wants some other type, so the error about what the user wrote stands.
            Err(next) if next.path == fault.path => break,
            next => result = next,
        }
    }
    result
}

/// kubectl takes `5.0` for an integer, and `yes`, `off` and the like for booleans.
fn coerce(value: &Value) -> Option<Value> {
    if let Some(number) = value.as_f64().filter(|_| value.is_f64()) {
        return (number.fract() == 0.0 && number.abs() < 1e15).then(|| (number as i64).into());
    }
    match &*value.as_str()?.to_ascii_lowercase() {
        "y" | "yes" | "on" => Some(true.into()),
        "n" | "no" | "off" => Some(false.into()),
        _ => None,
    }
}

/// Refuses a value of an enum field that the API server would refuse, since a misspelling there
/// would change the plan unnoticed.
fn check_enum(word: &str, path: &[String]) -> Result<(), Fault> {
    let [.., list, _, field] = path else {
        return Ok(());
    };
    let words = ENUM_FIELDS
        .iter()
        .find(|known| known.0 == list && known.1 == field);
    match words.filter(|(.., words)| !word.is_empty() && !words.contains(&word)) {
        Some((.., words)) => Err(Fault {
            path: path.to_vec(),
            message: format!("{word:?} is not one of {}", words.join(", ")),
        }),
        None => Ok(()),
    }
}

/// Whether it holds nothing but empty maps, lists and strings, which a type leaves out when written.
fn is_empty(value: &Value) -> bool {
    match value {
        Value::Object(map) => map.values().all(is_empty),
        Value::Array(list) => list.is_empty(),
        other => other == "",
    }
}

/// Drops null fields, as the API server does, and checks every quantity, which may be a bare number.
fn normalize(value: &mut Value, path: &mut Vec<String>) -> Result<(), Fault> {
    // A CSINode's `allocatable.count` is a plain integer.
    let is_quantity = path.last().is_some_and(|key| key != "count")
        && path
            .iter()
            .rev()
            .nth(1)
            .is_some_and(|map| QUANTITY_MAPS.contains(&&**map));
    let children = match value {
        Value::Object(map) => {
            map.retain(|key, value| !value.is_null() && key != "managedFields");
            map.iter_mut()
                .map(|(key, child)| (key.clone(), child))
                .collect_vec()
        }
        Value::Array(list) => list
            .iter_mut()
            .enumerate()
            .map(|(at, child)| (at.to_string(), child))
            .collect(),
        scalar if is_quantity => {
            let text = scalar
                .as_str()
                .map_or_else(|| scalar.to_string(), |text| text.trim().to_owned());
            let fault = |message| Fault {
                path: path.clone(),
                message,
            };
            if quantity::parse_milli(&text)
                .or_else(|_| quantity::parse(&text))
                .map_err(|error| fault(error.to_string()))?
                < 0
            {
                return Err(fault(format!("{text} is negative")));
            }
            *scalar = text.into();
            return Ok(());
        }
        Value::String(word) => return check_enum(word, path),
        _ => return Ok(()),
    };
    for (step, child) in children {
        path.push(step);
        normalize(child, path)?;
        path.pop();
    }
    Ok(())
}

fn note_unknown(
    given: &Value,
    understood: &Value,
    path: &mut Vec<String>,
    remarks: &mut Vec<Fault>,
) {
    let children = match given {
        Value::Object(map) => map
            .iter()
            .map(|(key, child)| (key.clone(), child, understood.get(key)))
            .collect_vec(),
        Value::Array(list) => list
            .iter()
            .enumerate()
            .map(|(at, child)| (at.to_string(), child, understood.get(at)))
            .collect(),
        _ => return,
    };
    for (step, child, understood) in children {
        path.push(step);
        match understood {
            Some(understood) => note_unknown(child, understood, path, remarks),
            None if is_empty(child) => {}
            None => remarks.push(Fault {
                path: path.clone(),
                message: "unknown field, ignored".to_owned(),
            }),
        }
        path.pop();
    }
}

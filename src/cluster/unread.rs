//! Skips the bulky fields of an object that no decision reads, while it is parsed.
//!
//! They are most of a Pod's or a Node's bytes. To read one of them in `model`, take it out here.

use std::fmt;

use serde::de::{Deserialize, DeserializeSeed, Deserializer, IgnoredAny, MapAccess, SeqAccess};
use serde::de::{IntoDeserializer, Visitor};
use serde_json::{Map, Value};

/// What is skipped of an object, or of each object in a list.
#[derive(Clone, Copy)]
pub struct Unread {
    fields: &'static [&'static str],
    within: &'static [(&'static str, Unread)],
}

const fn fields(fields: &'static [&'static str]) -> Unread {
    let within = &[];
    Unread { fields, within }
}

const fn within(within: &'static [(&'static str, Unread)]) -> Unread {
    let fields = &[];
    Unread { fields, within }
}

const CONTAINER: Unread = fields(&[
    "args",
    "command",
    "env",
    "envFrom",
    "lifecycle",
    "livenessProbe",
    "readinessProbe",
    "securityContext",
    "startupProbe",
    "volumeMounts",
]);
const CONTAINER_STATUS: Unread = fields(&["lastState", "state", "user", "volumeMounts"]);
const POD_SPEC: Unread = within(&[
    ("containers", CONTAINER),
    ("initContainers", CONTAINER),
    ("volumes", fields(&["configMap", "projected", "secret"])),
]);
const POD_STATUS: Unread = within(&[
    ("containerStatuses", CONTAINER_STATUS),
    ("initContainerStatuses", CONTAINER_STATUS),
]);
const METADATA: Unread = fields(&["managedFields"]);
const POD: Unread = within(&[
    ("metadata", METADATA),
    ("spec", POD_SPEC),
    ("status", POD_STATUS),
]);
const NODE: Unread = within(&[("metadata", METADATA), ("status", fields(&["images"]))]);
/// Who wrote an object is kept, to notice Karpenter.
const OTHER: Unread = within(&[(
    "metadata",
    within(&[("managedFields", fields(&["fieldsV1"]))]),
)]);

impl Unread {
    pub fn of(kind: &str) -> Self {
        match kind {
            "Pod" => POD,
            "Node" => NODE,
            _ => OTHER,
        }
    }
}

impl<'de> DeserializeSeed<'de> for Unread {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        deserializer.deserialize_any(self)
    }
}

/// A value of an unexpected type is passed on, so that only its own object is refused.
macro_rules! pass_on {
    ($($visit:ident: $type:ty),*) => {$(
        fn $visit<E: serde::de::Error>(self, value: $type) -> Result<Value, E> {
            Value::deserialize(value.into_deserializer())
        }
    )*};
}

impl<'de> Visitor<'de> for Unread {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("JSON")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Value, A::Error> {
        let mut kept = Map::new();
        while let Some(key) = map.next_key::<String>()? {
            if self.fields.contains(&&*key) {
                map.next_value::<IgnoredAny>()?;
            } else if let Some((_, inner)) = self.within.iter().find(|(name, _)| *name == key) {
                kept.insert(key, map.next_value_seed(*inner)?);
            } else {
                kept.insert(key, map.next_value()?);
            }
        }
        Ok(kept.into())
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        std::iter::from_fn(|| list.next_element_seed(self).transpose()).collect()
    }

    fn visit_unit<E>(self) -> Result<Value, E> {
        Ok(Value::Null)
    }

    pass_on!(visit_bool: bool, visit_i64: i64, visit_u64: u64, visit_f64: f64, visit_str: &str);
}

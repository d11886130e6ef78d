//! Finds the line of a field in a YAML or JSON document.

use std::fmt;

use serde::de::{Deserialize, Deserializer, Error, MapAccess, SeqAccess, Visitor};
use serde_saphyr::Spanned;

use super::document::yaml_options;

/// A value's children, each with its key or index and its line.
#[derive(Default)]
pub struct Outline(Vec<(String, u64, Outline)>);

impl Outline {
    /// The document is its one child. It has none if the text is not YAML.
    pub fn new(text: &str) -> Self {
        let root = serde_saphyr::from_str_with_options(text, yaml_options(text));
        Self::list(root.into_iter().collect())
    }

    fn list(items: Vec<Spanned<Self>>) -> Self {
        Self(
            items
                .into_iter()
                .enumerate()
                .map(|(index, item)| (index.to_string(), item.referenced.line(), item.value))
                .collect(),
        )
    }

    /// The line of the field, or of the last of its parents that is there.
    pub fn line<'p>(&self, path: impl Iterator<Item = &'p String>) -> Option<u64> {
        let (_, first, root) = self.0.first()?;
        let mut here = root;
        let found = path.map_while(|step| {
            let by_index = step
                .parse()
                .ok()
                .and_then(|index: usize| here.0.get(index))
                .filter(|(key, ..)| key == step);
            let (_, line, child) =
                by_index.or_else(|| here.0.iter().find(|(key, ..)| key == step))?;
            here = child;
            Some(*line)
        });
        found.last().or(Some(*first))
    }
}

impl<'de> Deserialize<'de> for Outline {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        input.deserialize_any(Self::default())
    }
}

macro_rules! scalars {
    ($($method:ident($($value:ty)?)),*) => {$(
        fn $method<E: Error>(self $(, _: $value)?) -> Result<Self, E> {
            Ok(self)
        }
    )*};
}

impl<'de> Visitor<'de> for Outline {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    scalars!(
        visit_bool(bool),
        visit_i64(i64),
        visit_u64(u64),
        visit_f64(f64),
        visit_str(&str),
        visit_bytes(&[u8]),
        visit_unit(),
        visit_none()
    );

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Self, A::Error> {
        std::iter::from_fn(|| items.next_element().transpose())
            .collect::<Result<_, _>>()
            .map(Self::list)
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<Self, A::Error> {
        while let Some((key, value)) = fields.next_entry::<Spanned<String>, Self>()? {
            self.0.push((key.value, key.referenced.line(), value));
        }
        Ok(self)
    }
}

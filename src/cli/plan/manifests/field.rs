//! A place in an object, for checks that must say where a fault is.

use serde_json::Value;

use super::fields::Fault;

pub struct Field<'v> {
    /// Null if the object lacks the field.
    pub value: &'v Value,
    path: Vec<String>,
}

impl<'v> Field<'v> {
    pub fn root(value: &'v Value) -> Self {
        let path = Vec::new();
        Self { value, path }
    }

    fn child(&self, step: &str, value: &'v Value) -> Self {
        let path = [&self.path[..], &[step.to_owned()]].concat();
        Self { value, path }
    }

    /// The field at a path such as `template/spec`.
    pub fn get(&self, path: &str) -> Self {
        let steps = path.split('/');
        Self {
            value: steps.clone().fold(self.value, |at, step| &at[step]),
            path: (self.path.iter().cloned().chain(steps.map(Into::into))).collect(),
        }
    }

    pub fn items(&self) -> impl Iterator<Item = Self> {
        let list = self.value.as_array().into_iter().flatten().enumerate();
        list.map(|(at, it)| self.child(&at.to_string(), it))
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'v str, Self)> {
        let map = self.value.as_object().into_iter().flatten();
        map.map(|(key, it)| (&**key, self.child(key, it)))
    }

    pub fn is_set(&self) -> bool {
        !self.value.is_null()
    }

    pub fn text(&self) -> &'v str {
        self.value.as_str().unwrap_or_default()
    }

    pub fn require(&self, holds: bool, otherwise: impl Into<String>) -> Result<(), Fault> {
        holds.then_some(()).ok_or_else(|| Fault {
            path: self.path.clone(),
            message: otherwise.into(),
        })
    }
}

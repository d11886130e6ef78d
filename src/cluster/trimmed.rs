//! An object that is trimmed as soon as it is parsed.
//!
//! A list page is held whole while it is read, and a parsed Pod or Node is many times the size of
//! what is kept of it.

use std::borrow::Cow;
use std::fmt;

use kube::Resource;
use kube::api::ObjectMeta;
use kube::core::DeserializeGuard;
use serde::de::{Deserialize, DeserializeOwned, Deserializer};

use super::Cached;

#[derive(Clone)]
pub(super) struct Trimmed<K: Cached> {
    /// The object's name, namespace, UID and resource version.
    pub identity: ObjectMeta,
    /// What is kept of the object, or why it cannot be read.
    pub kept: Result<K::Kept, String>,
}

impl<'de, K: Cached + DeserializeOwned> Deserialize<'de> for Trimmed<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        DeserializeGuard::<K>::deserialize(deserializer).map(Self::from)
    }
}

impl<K: Cached> From<DeserializeGuard<K>> for Trimmed<K> {
    fn from(object: DeserializeGuard<K>) -> Self {
        let meta = object.meta();
        Self {
            identity: ObjectMeta {
                name: meta.name.clone(),
                namespace: meta.namespace.clone(),
                uid: meta.uid.clone(),
                resource_version: meta.resource_version.clone(),
                ..ObjectMeta::default()
            },
            kept: object.0.map(K::trim).map_err(|invalid| invalid.error),
        }
    }
}

impl<K: Cached> fmt::Debug for Trimmed<K> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.identity.name.fmt(f)
    }
}

impl<K: Cached> Resource for Trimmed<K> {
    type DynamicType = K::DynamicType;
    type Scope = K::Scope;

    fn kind(of: &K::DynamicType) -> Cow<'_, str> {
        K::kind(of)
    }

    fn group(of: &K::DynamicType) -> Cow<'_, str> {
        K::group(of)
    }

    fn version(of: &K::DynamicType) -> Cow<'_, str> {
        K::version(of)
    }

    fn plural(of: &K::DynamicType) -> Cow<'_, str> {
        K::plural(of)
    }

    fn meta(&self) -> &ObjectMeta {
        &self.identity
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.identity
    }
}

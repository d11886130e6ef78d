//! An object that is trimmed as soon as it is parsed.
//!
//! A list page is held whole while it is read, and a parsed Pod or Node is many times the size of
//! what is kept of it.

use std::borrow::Cow;
use std::fmt;

use kube::Resource;
use kube::api::ObjectMeta;
use serde::de::{Deserialize, DeserializeOwned, DeserializeSeed, Deserializer};

use super::Cached;
use super::unread::Unread;

#[derive(Clone)]
pub(super) struct Trimmed<K: Cached> {
    /// The object's name, namespace, UID and resource version.
    pub identity: ObjectMeta,
    /// What is kept of the object, or why it cannot be read.
    pub kept: Result<K::Kept, String>,
}

/// An object that does not fit its type is no error, since that would hide the rest of its list.
impl<'de, K> Deserialize<'de> for Trimmed<K>
where
    K: Cached + Resource<DynamicType = ()> + DeserializeOwned,
{
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let object = Unread::of(&K::kind(&())).deserialize(deserializer)?;
        let text = |field| object["metadata"][field].as_str().map(String::from);
        let identity = ObjectMeta {
            name: text("name"),
            namespace: text("namespace"),
            uid: text("uid"),
            resource_version: text("resourceVersion"),
            ..ObjectMeta::default()
        };
        let kept = K::deserialize(object).map(K::trim);
        let kept = kept.map_err(|error| error.to_string());
        Ok(Self { identity, kept })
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

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use serde_json::{Value, json};

    use super::*;

    fn pods(items: &[Value]) -> Vec<Trimmed<Pod>> {
        serde_json::from_str(&json!(items).to_string()).unwrap()
    }

    #[test]
    fn a_pod_that_cannot_be_read_hides_no_other() {
        let pod = |name, containers| json!({"metadata": {"name": name}, "spec": {"containers": containers}});
        let read = pods(&[
            pod("number", json!(7)),
            pod("words", json!(["a", true, -1.5])),
            pod("good", json!([])),
        ]);
        let read = read
            .iter()
            .map(|it| (it.identity.name.as_deref(), it.kept.is_ok()));
        assert_eq!(
            Vec::from_iter(read),
            [
                (Some("number"), false),
                (Some("words"), false),
                (Some("good"), true)
            ]
        );
    }

    #[test]
    fn what_is_skipped_changes_nothing_that_is_kept() {
        let container = json!({
            "name": "main",
            "env": [{"name": "A", "value": "b"}],
            "ports": [{"containerPort": 80, "hostPort": 80}],
            "resources": {"requests": {"cpu": "1"}},
        });
        let status =
            json!({"name": "main", "state": {"running": {}}, "allocatedResources": {"cpu": "2"}});
        let pod = json!({
            "metadata": {"name": "a", "labels": {"env": "prod", "managedFields": "x"}, "managedFields": [{"fieldsV1": {"f:spec": {}}}]},
            "spec": {
                "containers": [container],
                "initContainers": [container],
                "nodeSelector": {"env": "prod"},
                "volumes": [{"name": "a", "secret": {}}, {"name": "b", "persistentVolumeClaim": {"claimName": "c"}}],
            },
            "status": {"containerStatuses": [status]},
        });
        let whole = Pod::deserialize(&pod).unwrap().trim();
        assert_eq!((whole.shape.requests.cpu, whole.labels.len()), (2000, 2));
        assert_eq!(pods(&[pod]).remove(0).kept, Ok(whole));
    }
}

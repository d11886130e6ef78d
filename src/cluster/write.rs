//! Guarded writes to Kubernetes.
//!
//! A caller edits a copy of the cached object and hands over both. Only the difference is sent, so
//! fields that our types do not know survive, and nothing is sent when nothing differs. Each write
//! names the version it was decided on, so a stale decision is refused rather than carried out.

use std::fmt::Debug;
use std::sync::Arc;

use anyhow::Context as _;
use k8s_openapi::api::core::v1::Node as ApiNode;
use kube::api::{Api, DeleteParams, Patch, PatchParams, PostParams, Preconditions};
use kube::core::Request;
use kube::{Client, Resource, ResourceExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};

use super::{Cached, Cluster};
use crate::api::Reason;
use crate::api::record::Cause;
use crate::model::Node;
use crate::telemetry;

const MANAGER: &str = "windlass";

/// A resource that `cluster` keeps whole. Only [`Writer::update`] takes one that has a namespace.
pub trait Writable:
    Cached + Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned
{
}
impl<K: Cached + Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned> Writable
    for K
{
}

/// Whether a write failed because its object had changed or gone. The watch will report the change.
pub fn is_stale(error: &anyhow::Error) -> bool {
    matches!(error.downcast_ref().and_then(status_code), Some(404 | 409))
        && refusal(error).is_none()
}

/// Whether an admission policy or RBAC refused a write, so that it will fail again until someone
/// changes the rule.
pub fn is_refusal(error: &kube::Error) -> bool {
    let kube::Error::Api(status) = error else {
        return false;
    };
    // A webhook chooses its own status code, and one that cannot be reached gives 500.
    let by_webhook = ["admission webhook", "failed calling webhook"]
        .iter()
        .any(|words| status.message.contains(words));
    by_webhook || matches!(status.code, 400 | 403 | 422)
}

/// If `error` is a refusal: the write that was refused, and the policy's own words.
pub fn refusal(error: &anyhow::Error) -> Option<Cause> {
    let refused = error.downcast_ref::<kube::Error>();
    let kube::Error::Api(status) = refused.filter(|it| is_refusal(it))? else {
        return None;
    };
    let message = format!("{error} was refused: {}", status.message);
    Some(Cause::new(Reason::WriteRefused, message))
}

/// Counts a failed write if it was refused, for the alert.
pub fn count_refusal(error: &kube::Error) {
    if is_refusal(error) {
        telemetry::controller::write_refused();
    }
}

pub fn status_code(error: &kube::Error) -> Option<u16> {
    match error {
        kube::Error::Api(status) => Some(status.code),
        _ => None,
    }
}

/// Treats "not found" as done.
pub fn ignore_missing<T>(result: kube::Result<T>) -> kube::Result<Option<T>> {
    match result {
        Err(error) if status_code(&error) == Some(404) && !is_refusal(&error) => Ok(None),
        other => other.map(Some),
    }
}

pub fn post_params() -> PostParams {
    PostParams {
        field_manager: Some(MANAGER.into()),
        ..PostParams::default()
    }
}

pub fn patch_params() -> PatchParams {
    PatchParams {
        field_manager: Some(MANAGER.into()),
        ..PatchParams::default()
    }
}

/// Deletes exactly the object with this UID, not a later one of the same name.
pub fn delete_params(uid: impl Into<String>) -> DeleteParams {
    DeleteParams::background().preconditions(Preconditions {
        uid: Some(uid.into()),
        resource_version: None,
    })
}

/// Writes to the API server, and puts each reply in the cache, so that the next pass sees it.
pub struct Writer {
    client: Client,
    cluster: Arc<Cluster>,
}

impl Writer {
    pub fn new(client: Client, cluster: Arc<Cluster>) -> Self {
        Self { client, cluster }
    }

    pub async fn create<K: Writable>(&self, object: &K) -> anyhow::Result<K> {
        let created = Api::<K>::all(self.client.clone())
            .create(&post_params(), object)
            .await
            .inspect_err(count_refusal)
            .with_context(|| format!("creating {}", describe(object)))?;
        created.clone().cache_reply(&self.cluster);
        Ok(created)
    }

    /// Writes what differs in metadata, then what differs in status, and returns the stored object.
    pub async fn update<K: Writable>(&self, old: &K, new: &K) -> anyhow::Result<K> {
        let request = Request::new(K::url_path(&(), old.meta().namespace.as_deref()));
        let name = old.name_any();
        let mut changes = difference(&serde_json::to_value(old)?, &serde_json::to_value(new)?);
        let status = changes.remove("status");
        let mut stored = old.clone();
        if !changes.is_empty() {
            let patch = guarded(changes.into(), stored.resource_version());
            let patch = request.patch(&name, &patch_params(), &patch)?;
            let patched = self.client.request::<K>(patch).await;
            stored = patched
                .inspect_err(count_refusal)
                .with_context(|| format!("updating {}", describe(old)))?;
            self.cache(&mut stored);
        }
        if let Some(status) = status {
            let patch = guarded(json!({ "status": status }), stored.resource_version());
            let patch = request.patch_subresource("status", &name, &patch_params(), &patch)?;
            let patched = self.client.request::<K>(patch).await;
            stored = patched
                .inspect_err(count_refusal)
                .with_context(|| format!("updating the status of {}", describe(old)))?;
            self.cache(&mut stored);
        }
        Ok(stored)
    }

    /// Caches a reply. What it says of each field's owner is half of it, and is dropped first.
    fn cache<K: Writable>(&self, reply: &mut K) {
        let owners = reply.meta_mut().managed_fields.iter_mut().flatten();
        owners.for_each(|entry| entry.fields_v1 = None);
        reply.clone().cache_reply(&self.cluster);
    }

    pub async fn delete<K: Writable>(&self, object: &K) -> anyhow::Result<()> {
        let api = Api::<K>::all(self.client.clone());
        let params = delete_params(object.uid().unwrap_or_default());
        let deleted = ignore_missing(api.delete(&object.name_any(), &params).await)
            .inspect_err(count_refusal)
            .with_context(|| format!("deleting {}", describe(object)))?;
        if let Some(terminating) = deleted.and_then(|reply| reply.left()) {
            terminating.cache_reply(&self.cluster);
        }
        Ok(())
    }

    /// Applies a merge patch to the Node as it was when `node` was read.
    pub async fn patch_node(&self, node: &Node, patch: Value) -> anyhow::Result<()> {
        let patch = guarded(patch, Some(node.resource_version.to_string()));
        let patched = Api::<ApiNode>::all(self.client.clone())
            .patch(&node.name, &patch_params(), &patch)
            .await
            .inspect_err(count_refusal)
            .with_context(|| format!("updating Node {}", node.name))?;
        patched.cache_reply(&self.cluster);
        Ok(())
    }

    pub async fn delete_node(&self, node: &Node) -> anyhow::Result<()> {
        let api = Api::<ApiNode>::all(self.client.clone());
        let deleted = ignore_missing(api.delete(&node.name, &delete_params(&*node.uid)).await)
            .inspect_err(count_refusal)
            .with_context(|| format!("deleting Node {}", node.name))?;
        if let Some(terminating) = deleted.and_then(|reply| reply.left()) {
            terminating.cache_reply(&self.cluster);
        }
        Ok(())
    }
}

fn describe<K: Writable>(object: &K) -> String {
    format!("{} {}", K::kind(&()), object.name_any())
}

pub fn guarded(mut patch: Value, version: Option<String>) -> Patch<Value> {
    patch["metadata"]["resourceVersion"] = version.into();
    Patch::Merge(patch)
}

/// The JSON merge patch that turns the object `old` into `new`.
pub fn difference(old: &Value, new: &Value) -> Map<String, Value> {
    let empty = Map::new();
    let (old, new) = (
        old.as_object().unwrap_or(&empty),
        new.as_object().unwrap_or(&empty),
    );
    let removed = old
        .iter()
        .filter(|(key, value)| !value.is_null() && !new.contains_key(*key));
    let mut patch: Map<_, _> = removed.map(|(key, _)| (key.clone(), Value::Null)).collect();
    for (key, value) in new {
        match old.get(key).unwrap_or(&Value::Null) {
            before if before == value => None,
            before if before.is_object() && value.is_object() => {
                patch.insert(key.clone(), difference(before, value).into())
            }
            _ => patch.insert(key.clone(), value.clone()),
        };
    }
    patch
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policys_refusal_is_told_from_a_conflict_and_from_an_outage() {
        let denied = r#"admission webhook "validation.gatekeeper.sh" denied the request"#;
        for (code, message, refused, stale) in [
            (403, "nodes is forbidden", true, false),
            (
                422,
                "ValidatingAdmissionPolicy 'p' denied request",
                true,
                false,
            ),
            (409, denied, true, false),
            (429, denied, true, false),
            (500, r#"failed calling webhook "w": refused"#, true, false),
            (409, "the object has been modified", false, true),
            (404, "not found", false, true),
            (429, "Too many requests", false, false),
            (500, "etcdserver: leader changed", false, false),
        ] {
            let status = kube::core::Status::failure(message, "Any").with_code(code);
            let error = anyhow::Error::from(kube::Error::Api(status.boxed()));
            let error = error.context("updating Node a");
            let expected = refused.then(|| format!("updating Node a was refused: {message}"));
            assert_eq!(refusal(&error).map(|cause| cause.message), expected);
            assert_eq!(is_stale(&error), stale, "{message}");
        }
    }

    #[test]
    fn the_patch_holds_only_what_changed() {
        let old = json!({"metadata": {"labels": {"a": "1", "b": "2"}, "finalizers": ["x"]}, "spec": {"n": 1}});
        let new = json!({"metadata": {"labels": {"a": "1", "c": "3"}, "finalizers": []}, "spec": {"n": 1}});
        let expected = json!({"metadata": {"labels": {"b": null, "c": "3"}, "finalizers": []}});
        assert_eq!(Value::from(difference(&old, &new)), expected);
        assert!(difference(&old, &old).is_empty());
    }
}

//! What applying the manifests would change in the cluster's objects. Each is sent to the API server
//! as a dry run, which stores nothing, for its defaults and its verdict.

mod compare;
mod merge;
#[cfg(test)]
mod tests;

use anyhow::{Context as _, Result, anyhow};
use futures::{StreamExt, TryStreamExt};
use itertools::Itertools;
use kube::Client;
use kube::api::{
    Api, ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams,
};
use serde::Serialize;
use serde_json::{Value, json};

pub use self::compare::FieldChange;
use self::compare::compare;
use self::merge::Owners;
use super::manifests::{Key, Manifests, schema};
use crate::api::annotations::IMAGE_VERSION;

const AT_ONCE: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Created,
    Changed,
    Unchanged,
}

#[derive(Debug, Serialize)]
pub struct Edit {
    pub kind: String,
    /// `namespace/name`, if it has a namespace.
    pub name: String,
    pub action: Action,
    pub fields: Vec<FieldChange>,
    #[serde(skip)]
    key: Key,
    /// Null if the cluster lacks it.
    #[serde(skip)]
    live: Value,
    /// The object as it would be stored.
    #[serde(skip)]
    object: Value,
    #[serde(skip)]
    notes: Vec<String>,
}

impl Edit {
    /// The edit as far as it can be told without the API server.
    pub fn new(key: Key, given: &Value, live: Value) -> Self {
        let (mut object, mut kept) = (live.clone(), Vec::new());
        let mut spec = given["spec"].clone();
        let mut pin = given["metadata"]["annotations"][IMAGE_VERSION].clone();
        if live.is_null() {
            // A saved copy has the UID and status of an object that has gone.
            let metadata = ["name", "namespace", "labels", "annotations"]
                .into_iter()
                .filter_map(|key| Some((key.to_owned(), given["metadata"].get(key)?.clone())));
            let metadata = Value::Object(metadata.collect());
            object =
                json!({"apiVersion": given["apiVersion"], "kind": key.0, "metadata": metadata});
        } else {
            let owners = Owners::of(&live);
            spec = (owners.under("spec")).merge(&spec, &live["spec"], "spec", &mut kept);
            let owners = owners.under("metadata").under("annotations");
            let held = &live["metadata"]["annotations"][IMAGE_VERSION];
            pin = (owners.under(IMAGE_VERSION)).merge(&pin, held, IMAGE_VERSION, &mut kept);
        }
        if spec.is_null() {
            spec = json!({});
        }
        schema::add_defaults(&key.0, &mut spec);
        object["spec"] = spec;
        object["metadata"]["annotations"][IMAGE_VERSION] = pin;
        let name = match given["metadata"]["namespace"].as_str() {
            Some(namespace) => format!("{namespace}/{}", key.2),
            None => key.2.clone(),
        };
        let kept = (schema::is_custom(&key.0) && !kept.is_empty()).then(|| {
            let (kind, kept) = (&key.0, kept.join(", "));
            format!("{kind} {name} keeps {kept}: applying a file leaves what was set otherwise")
        });
        let mut edit = Self {
            kind: key.0.clone(),
            name,
            action: Action::Created,
            fields: Vec::new(),
            notes: Vec::from_iter(kept),
            key,
            live,
            object,
        };
        edit.compare(schema::is_custom(&edit.kind));
        edit
    }

    fn compare(&mut self, has_defaults: bool) {
        if self.live.is_null() {
            return;
        }
        let (live, object, fields) = (&self.live, &self.object, &mut self.fields);
        fields.clear();
        compare("spec", &live["spec"], &object["spec"], fields);
        let [from, to] = [live, object].map(|it| &it["metadata"]["annotations"][IMAGE_VERSION]);
        compare(IMAGE_VERSION, from, to, fields);
        fields.retain(|it| has_defaults || !it.may_be_default());
        if !schema::is_custom(&self.kind) {
            fields.iter_mut().for_each(FieldChange::hide_secrets);
        }
        self.action = match fields.is_empty() {
            true => Action::Unchanged,
            false => Action::Changed,
        };
    }
}

/// Whether the user lacks a permission. An admission policy refuses with the same code.
fn is_forbidden(error: &kube::Error) -> bool {
    matches!(error, kube::Error::Api(it) if it.code == 403 && it.message.contains("\" cannot "))
}

/// Some refusals quote the whole object or spec, which in a workload may hold secrets.
fn without_objects(refusal: &str, is_custom: bool) -> String {
    if let Some((_, fields)) = refusal.rsplit_once("strict decoding error: ") {
        return fields.to_owned();
    }
    match (refusal.split_once('{'), refusal.rsplit_once('}')) {
        (Some((start, _)), Some((_, end))) if !is_custom => format!("{start}…{end}"),
        _ => refusal.to_owned(),
    }
}

/// The edit of one object, and whether the user was allowed to try it. `None` if they may not read it.
async fn try_out(client: &Client, key: Key, given: Value) -> Result<Option<(Edit, bool)>> {
    let version = given["apiVersion"].as_str().unwrap_or_default();
    let (group, version) = version.split_once('/').unwrap_or(("", version));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, &key.0));
    let api: Api<DynamicObject> = match given["metadata"]["namespace"].as_str() {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
        None => Api::all_with(client.clone(), &resource),
    };
    let live = match api.get(&key.2).await {
        Ok(live) => json!(live),
        Err(error) if is_forbidden(&error) => return Ok(None),
        Err(kube::Error::Api(status)) if status.code == 404 => Value::Null,
        Err(error) => return Err(error).context(format!("reading {} {}", key.0, key.2)),
    };
    let mut edit = Edit::new(key, &given, live);
    let reply = match edit.action {
        Action::Created => {
            let mut object = edit.object.clone();
            object["metadata"]["annotations"] = given["metadata"]["annotations"].clone();
            let dry_run = PostParams {
                dry_run: true,
                ..PostParams::default()
            };
            api.create(&dry_run, &serde_json::from_value(object)?).await
        }
        // Kubernetes adds to a Job's spec what no file has, and no edit may take away.
        _ if edit.kind == "Job" => return Ok(Some((edit, true))),
        _ => {
            let patch = json!([{"op": "add", "path": "/spec", "value": edit.object["spec"]}]);
            let patch = Patch::<()>::Json(serde_json::from_value(patch)?);
            let dry_run = match schema::is_custom(&edit.kind) {
                true => PatchParams::default().dry_run().validation_strict(),
                false => PatchParams::default().dry_run(),
            };
            api.patch(&edit.key.2, &dry_run, &patch).await
        }
    };
    let subject = format!("{} {}", edit.kind, edit.name);
    match reply {
        Ok(mut stored) => {
            edit.object["spec"] = stored.data["spec"].take();
            edit.compare(true);
        }
        Err(error) if is_forbidden(&error) => return Ok(Some((edit, false))),
        Err(kube::Error::Api(it)) if it.code == 404 && it.message.starts_with("namespaces") => {
            let note = format!("namespace {} does not exist yet", edit.key.1);
            edit.notes.push(note);
        }
        Err(kube::Error::Api(it)) if it.code == 404 => {
            let why = "the cluster does not serve its kind; `windlass doctor` checks the CRDs";
            return Err(anyhow!("{subject}: {why}"));
        }
        Err(kube::Error::Api(it)) if it.code < 500 => {
            let why = without_objects(&it.message, schema::is_custom(&edit.kind));
            return Err(anyhow!("{subject}: the API server would refuse it: {why}"));
        }
        Err(error) => return Err(error).context(format!("trying {subject} as a dry run")),
    }
    Ok(Some((edit, true)))
}

/// Compares the manifests with the cluster, and makes them what it would store.
pub async fn resolve(
    client: &Client,
    manifests: &mut Manifests,
    notes: &mut Vec<String>,
) -> Result<Vec<Edit>> {
    let sources = manifests.sources.take().unwrap_or_default();
    let tried: Vec<_> = futures::stream::iter(sources)
        .map(|(key, given)| try_out(client, key, given))
        .buffered(AT_ONCE)
        .try_collect()
        .await?;
    let unread = tried.iter().filter(|it| it.is_none()).count();
    let untried = tried.iter().flatten().filter(|it| !it.1).count();
    notes.extend((unread > 0).then(|| {
        format!("you may not read {unread} of the objects, so of their pods only those that grow count as replaced")
    }));
    notes.extend((untried > 0).then(|| {
        format!("you may not write {untried} of the objects, so the API server and its webhooks have not checked them")
    }));
    let mut edits = tried.into_iter().flatten().map(|it| it.0).collect_vec();
    notes.extend(edits.iter().flat_map(|it| &it.notes).unique().cloned());
    store(&mut edits, manifests)?;
    Ok(edits)
}

/// Puts the edited objects in the manifests, and takes out those that stay as they are.
pub fn store(edits: &mut [Edit], manifests: &mut Manifests) -> Result<()> {
    let is_autoscaler = |edit: &Edit| edit.kind == "HorizontalPodAutoscaler";
    let rescales = (edits.iter()).any(|it| is_autoscaler(it) && it.action != Action::Unchanged);
    for edit in edits {
        let is_scaled = rescales && ["Deployment", "StatefulSet"].contains(&&*edit.kind);
        if edit.action == Action::Unchanged && !is_autoscaler(edit) && !is_scaled {
            manifests.remove(&edit.key);
            continue;
        }
        let mut object = edit.object.take();
        // A pool's conditions are verdicts on the spec that it had.
        if edit.kind == "NodePool" {
            object["status"].take();
        }
        let added = manifests.add(object);
        added.map_err(|fault| anyhow!("{} {}: {fault}", edit.kind, edit.name))?;
        let has_new_template = edit.fields.iter().any(FieldChange::is_in_template);
        if !edit.live.is_null() {
            manifests.follows(&edit.key, &edit.live, has_new_template);
        }
    }
    Ok(())
}

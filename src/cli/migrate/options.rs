//! The options that Karpenter's container runs with, from its variables and its flags.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context as _, Result};
use k8s_openapi::api::apps::v1::Deployment;
use k8s_openapi::api::core::v1::{Container, EnvVar, PodSpec, SecretKeySelector};

use crate::api::setting;

/// The data of each ConfigMap, by name.
pub type ConfigMaps = BTreeMap<String, BTreeMap<String, String>>;

/// It has no `Debug`, since a text may be a bootstrap token.
pub enum OptionValue {
    Text(String),
    Secret(SecretKeySelector),
    /// Only the running pod has it.
    Unknown,
}

pub fn controller(deployment: &Deployment) -> Result<(&PodSpec, &Container)> {
    let pod = (deployment.spec.as_ref()).and_then(|spec| spec.template.spec.as_ref());
    let found = pod.and_then(|pod| {
        let named = pod.containers.iter().find(|it| it.name == "controller");
        Some((pod, named.or(pod.containers.first())?))
    });
    found.context("the Deployment has no container")
}

pub fn config_maps(container: &Container) -> BTreeSet<&str> {
    let whole = (container.env_from.iter().flatten())
        .filter_map(|source| Some(&*source.config_map_ref.as_ref()?.name));
    let single = (container.env.iter().flatten())
        .filter_map(|it| Some(&*it.value_from.as_ref()?.config_map_key_ref.as_ref()?.name));
    whole.chain(single).collect()
}

/// Every option that is not empty, by its variable's name. A flag outranks `env`, which outranks
/// `envFrom`. `is_known` tells a flag with one dash from a value that begins with one.
pub fn options(
    container: &Container,
    namespace: &str,
    maps: &ConfigMaps,
    is_known: impl Fn(&str) -> bool,
) -> BTreeMap<String, OptionValue> {
    let mut options = BTreeMap::new();
    for source in container.env_from.iter().flatten() {
        let data = (source.config_map_ref.as_ref()).and_then(|map| maps.get(&map.name));
        let prefix = source.prefix.as_deref().unwrap_or_default();
        for (key, value) in data.into_iter().flatten() {
            options.insert(format!("{prefix}{key}"), OptionValue::Text(value.clone()));
        }
    }
    for variable in container.env.iter().flatten() {
        let value = of_variable(variable, namespace, maps);
        options.extend(value.map(|value| (variable.name.clone(), value)));
    }
    let flag = |word: &str| {
        let (name, value) = word.split_once('=').unzip();
        let name = name.unwrap_or(word);
        let variable = match name.strip_prefix('-')?.trim_start_matches('-') {
            "node-resource-group" => "AZURE_NODE_RESOURCE_GROUP".to_owned(),
            name => name.to_uppercase().replace('-', "_"),
        };
        let is_flag = is_known(&variable) || setting::matching(name, "--[a-z][-a-z]*", "").is_ok();
        is_flag.then(|| (variable, value.map(str::to_owned)))
    };
    let words = container.command.iter().chain(&container.args).flatten();
    let mut words = words.peekable();
    while let Some(word) = words.next() {
        if let Some((name, value)) = flag(word) {
            let value = value.or_else(|| words.next_if(|next| flag(next).is_none()).cloned());
            options.insert(name, literal(value.as_deref().unwrap_or("true")));
        }
    }
    options.retain(|_, value| !matches!(value, OptionValue::Text(text) if text.is_empty()));
    options
}

/// `None` if it names an optional key that is missing, so that an earlier value stands.
fn of_variable(variable: &EnvVar, namespace: &str, maps: &ConfigMaps) -> Option<OptionValue> {
    let Some(source) = &variable.value_from else {
        return Some(literal(variable.value.as_deref().unwrap_or_default()));
    };
    if let Some(key) = &source.config_map_key_ref {
        return match maps.get(&key.name).and_then(|data| data.get(&key.key)) {
            Some(text) => Some(OptionValue::Text(text.clone())),
            None => (key.optional != Some(true)).then_some(OptionValue::Unknown),
        };
    }
    Some(match (&source.secret_key_ref, &source.field_ref) {
        (Some(key), _) => OptionValue::Secret(key.clone()),
        (_, Some(field)) if field.field_path == "metadata.namespace" => {
            OptionValue::Text(namespace.to_owned())
        }
        _ => OptionValue::Unknown,
    })
}

/// `$(NAME)` is not expanded, since that variable may hold a secret.
fn literal(text: &str) -> OptionValue {
    match text.contains("$(") {
        true => OptionValue::Unknown,
        false => OptionValue::Text(text.to_owned()),
    }
}

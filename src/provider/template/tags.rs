//! A machine's Azure tags.

use std::collections::BTreeMap;

use itertools::Itertools;
use kube::ResourceExt;

use super::Unsupported;
use crate::api::{AksNodeClass, NodeClaim, labels};
use crate::catalog::ClusterFacts;
use crate::catalog::machine::{CLAIM_TAG, CLUSTER_TAG, POOL_TAG};

/// Azure's limit for one resource.
const MAX_TAGS: usize = 50;

#[derive(Clone, Debug, Default, clap::Args)]
#[group(id = "machine")]
#[command(next_help_heading = "Node classes")]
pub struct Settings {
    /// Azure tags for every machine, as key=value,key=value. A class's own tags win
    #[arg(long, env = "ADDITIONAL_TAGS", default_value = "", hide_default_value = true, value_parser = parse_additional)]
    pub additional_tags: BTreeMap<String, String>,
}

/// The tags of the machine for `claim`: the setting's, the class's, then windlass's own, with later
/// ones winning. Azure compares keys without regard to case, and so does this.
pub fn tags(
    claim: &NodeClaim,
    class: &AksNodeClass,
    facts: &ClusterFacts,
    settings: &Settings,
) -> BTreeMap<String, String> {
    let name = claim.name_any();
    let own = [
        (CLUSTER_TAG, &*facts.name),
        (CLAIM_TAG, &*name),
        ("compute.aks.billing", "linux"),
    ];
    let own = own
        .into_iter()
        .chain(claim.pool().map(|pool| (POOL_TAG, pool)));
    let users = settings.additional_tags.iter().chain(&class.spec.tags);
    let all = users.map(|(key, value)| (&**key, &**value)).chain(own);
    let by_key: BTreeMap<_, _> = all
        .map(|(key, value)| (normalized(key), (key, value)))
        .collect();
    by_key
        .into_values()
        .map(|(key, value)| (key.replace('/', "_"), value.to_owned()))
        .collect()
}

fn normalized(key: &str) -> String {
    key.replace('/', "_").to_lowercase()
}

pub(super) fn check(class: &AksNodeClass, settings: &Settings) -> Result<(), Unsupported> {
    check_each(&class.spec.tags).map_err(|problem| Unsupported::new("tags", problem))?;
    let mut claim = NodeClaim::default();
    claim
        .labels_mut()
        .insert(labels::NODEPOOL.into(), "any".into());
    match tags(&claim, class, &ClusterFacts::default(), settings).len() {
        ..=MAX_TAGS => Ok(()),
        count => Err(Unsupported::new(
            "tags",
            format!(
                "with ADDITIONAL_TAGS and windlass's own a machine would have {count}, and Azure allows {MAX_TAGS}"
            ),
        )),
    }
}

fn check_each(tags: &BTreeMap<String, String>) -> Result<(), String> {
    for (key, value) in tags {
        let forbidden = |c: char| c.is_control() || r"<>%&?\".contains(c);
        if key.trim().is_empty() || key.chars().count() > 512 || key.contains(forbidden) {
            return Err(format!(
                r"the key {key:?} must have 1 to 512 printable characters, none of them < > % & ? \"
            ));
        }
        if value.chars().count() > 256 {
            return Err(format!("the value of {key:?} has more than 256 characters"));
        }
    }
    match tags.keys().duplicates_by(|key| normalized(key)).next() {
        Some(key) => Err(format!(
            "{key:?} appears twice, as case does not count and / becomes _"
        )),
        None => Ok(()),
    }
}

/// Reads `key=value,key=value`.
pub(super) fn parse_additional(text: &str) -> Result<BTreeMap<String, String>, String> {
    let mut tags = BTreeMap::new();
    for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
        let (key, value) = pair
            .split_once('=')
            .ok_or_else(|| format!("{pair:?} is not key=value"))?;
        if key.contains('/') {
            return Err(format!("the key {key:?} contains /"));
        }
        if tags
            .insert(key.trim().to_owned(), value.trim().to_owned())
            .is_some()
        {
            return Err(format!("{key:?} appears twice"));
        }
    }
    check_each(&tags).map(|()| tags)
}

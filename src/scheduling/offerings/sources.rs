//! The templates that new nodes are made from: a NodePool, or a single claim that a user wrote.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use itertools::Itertools;
use kube::ResourceExt;

use crate::api;
use crate::api::record::Cause;
use crate::api::{
    AksNodeClass, NodeClaim, NodeClassRef, NodePool, OfferingKey, Reason, labels, taints,
};
use crate::model::requirements::{LabelRequirement, LabelTest, Labels, Requirements};
use crate::model::{Snapshot, Taint};
use crate::scheduling::history::Probing;
use crate::scheduling::options::Options;
use crate::scheduling::validate::{unknown_fields, validate};

pub struct NodeSource<'a> {
    /// The pool's name; empty for a claim that has no pool.
    pub name: &'a str,
    pub weight: i32,
    /// Its class, or why nothing can be launched from it.
    pub class: Result<&'a AksNodeClass, Cause>,
    /// Its requirements, with its own labels added as requirements.
    pub requirements: Requirements,
    /// The labels that every node gets, whatever its offering.
    pub labels: Labels,
    pub taints: Vec<Taint>,
    /// Each label key that has a `minValues`, with that number.
    pub min_values: Vec<(&'a str, usize)>,
    pub limits: BTreeMap<&'a str, i64>,
    /// Set while it may launch one machine at a time.
    pub probing: Option<Probing>,
    /// An avoided offering of which it may launch one machine.
    pub probe: Option<OfferingKey>,
}

/// What some pods ask of a node's labels. It decides the values of the labels that a pool leaves
/// open.
pub struct LabelChoice<'w> {
    pub term: Requirements,
    /// The topology keys of the pods' rules. Each value that the pool lists for such a key is
    /// offered.
    pub keys: Vec<&'w str>,
}

impl<'a> NodeSource<'a> {
    /// The pools that buy nodes for pods, in the order in which they are tried.
    pub fn dynamic_pools(snapshot: &'a Snapshot, options: &Options) -> Vec<Self> {
        (snapshot.pools.iter())
            .filter(|pool| pool.class_ref().is_ours() && !pool.is_static() && !pool.is_deleting())
            .sorted_by_key(|pool| Reverse((pool.spec.weight.unwrap_or(0), &pool.metadata.name)))
            .map(|pool| Self::pool(pool, snapshot, options))
            .collect()
    }

    pub fn pool(pool: &'a NodePool, snapshot: &'a Snapshot, options: &Options) -> Self {
        let name = pool.metadata.name.as_deref().unwrap_or_default();
        let template = &pool.spec.template;
        let spec = &template.spec;
        let mut source = Self::new(
            name,
            &spec.node_class_ref,
            &spec.requirements,
            &template.metadata.labels,
            &spec.taints,
            snapshot,
        );
        source.weight = pool.spec.weight.unwrap_or(0);
        source.limits = pool.limits().unwrap_or_default();
        source.probing = options.probing.get(name).cloned();
        let probe = options.probe.as_ref().filter(|probe| probe.pool == name);
        source.probe = probe.map(|probe| probe.offering.clone());
        if let Err(fault) = validate(pool) {
            source.class = Err(Cause::new(
                Reason::NoCompatibleInstanceTypes,
                format!("is invalid: {fault}"),
            ));
        } else if let Some(cause) = unknown_fields(pool) {
            source.class = Err(cause);
        } else if let Some(cause) = options.held.get(name) {
            source.class = Err(cause.clone());
        }
        source
    }

    pub fn claim(claim: &'a NodeClaim, snapshot: &'a Snapshot) -> Self {
        let spec = &claim.spec;
        Self::new(
            claim.pool().unwrap_or_default(),
            &spec.node_class_ref,
            &spec.requirements,
            claim.labels(),
            &spec.taints,
            snapshot,
        )
    }

    fn new(
        name: &'a str,
        class: &NodeClassRef,
        asked: &'a [api::Requirement],
        own: &Labels,
        taints: &[taints::Taint],
        snapshot: &'a Snapshot,
    ) -> Self {
        let mut fixed: Labels = own.clone();
        fixed.retain(|key, _| !labels::WELL_KNOWN.contains(&key.as_str()));
        fixed.insert(labels::NODECLASS.to_owned(), class.name.clone());
        fixed.extend((!name.is_empty()).then(|| (labels::NODEPOOL.to_owned(), name.to_owned())));
        let own = own
            .iter()
            .map(|(key, value)| LabelRequirement::on_node(key, "In", std::slice::from_ref(value)));
        let not_ready = |state| {
            Cause::new(
                Reason::NodeClassNotReady,
                format!("its AKSNodeClass {} {state}", class.name),
            )
        };
        Self {
            name,
            weight: 0,
            class: match snapshot
                .classes
                .iter()
                .find(|found| found.metadata.name.as_ref() == Some(&class.name))
            {
                Some(class) if class.is_ready() => Ok(class),
                Some(_) => Err(not_ready("is not ready")),
                None => Err(not_ready("does not exist")),
            },
            requirements: Requirements::from_spec(asked).and(&own.collect()),
            labels: fixed,
            taints: taints.iter().map(Taint::from_api).collect(),
            min_values: asked
                .iter()
                .filter_map(|r| Some((labels::canonical(&r.key), r.min_values?.try_into().ok()?)))
                .collect(),
            limits: BTreeMap::new(),
            probing: None,
            probe: None,
        }
    }

    /// A requirement of `term` that the source's own labels and requirements rule out, whatever
    /// its class would offer.
    pub fn cannot_meet<'t>(&self, term: &'t Requirements) -> Option<&'t LabelRequirement> {
        term.iter().find(|asked| {
            let key = asked.key.as_str();
            if self.labels.contains_key(key) {
                return !asked.matches(&self.labels);
            }
            let mut own = self
                .requirements
                .iter()
                .filter(|it| it.key == key)
                .peekable();
            if own.peek().is_none() {
                let is_azures = key.contains("kubernetes.io/") || key.contains("azure.com/");
                return !is_azures && !labels::WELL_KNOWN.contains(&key) && !asked.allows(None);
            }
            let is_possible = |value: &String| {
                asked.allows(Some(value)) && self.requirements.allows(key, Some(value))
            };
            own.chain([*asked]).any(
                |it| matches!(&it.test, LabelTest::In(values) if !values.iter().any(is_possible)),
            )
        })
    }

    /// The ways to fill in the labels that the source leaves open: its own default first, then one
    /// for each of the pods' choices that it can meet.
    pub fn variants(&self, label_choices: &[LabelChoice]) -> Vec<Labels> {
        let custom = self
            .requirements
            .iter()
            .map(|r| r.key.as_str())
            .filter(|key| !labels::WELL_KNOWN.contains(key) && !self.labels.contains_key(*key));
        let open = custom
            .chain([labels::AKS_MODE, labels::SKU_ULTRA_SSD])
            .unique()
            .collect_vec();
        let mut terms = vec![Requirements::default()];
        for choice in label_choices {
            let on_open: Requirements = choice
                .term
                .iter()
                .filter(|r| open.contains(&r.key.as_str()))
                .cloned()
                .collect();
            let listed = |key: &&str| {
                let values = self
                    .requirements
                    .iter()
                    .filter(|r| r.key == *key)
                    .flat_map(listed_values);
                values
                    .map(|value| LabelRequirement::equals(key, &value))
                    .collect_vec()
            };
            let spread_over = choice
                .keys
                .iter()
                .filter(|key| open.contains(key))
                .map(listed)
                .filter(|values| !values.is_empty());
            terms.extend(
                spread_over
                    .multi_cartesian_product()
                    .take(64)
                    .map(|values| on_open.and(&Requirements(values))),
            );
            terms.push(on_open);
        }
        let fill = |term: Requirements| {
            let both = self.requirements.and(&term);
            let values = open
                .iter()
                .map(|key| Some(value_for(key, &both)?.map(|value| ((*key).to_owned(), value))));
            Some(
                values
                    .collect::<Option<Vec<_>>>()?
                    .into_iter()
                    .flatten()
                    .collect::<Labels>(),
            )
        };
        terms
            .into_iter()
            .unique()
            .filter_map(fill)
            .unique()
            .collect()
    }
}

/// Values that would satisfy the requirement, as far as it names any.
fn listed_values(requirement: &LabelRequirement) -> Vec<String> {
    match &requirement.test {
        LabelTest::In(values) => values.clone(),
        LabelTest::Gt(n) => vec![n.saturating_add(1).to_string()],
        LabelTest::Lt(n) => vec![n.saturating_sub(1).max(0).to_string()],
        LabelTest::Gte(n) | LabelTest::Lte(n) => vec![n.to_string()],
        _ => Vec::new(),
    }
}

/// A value for `key` that passes every condition: `Some(None)` if leaving the label out does, and
/// `None` if nothing does.
fn value_for(key: &str, conditions: &Requirements) -> Option<Option<String>> {
    let candidates = match labels::legal_values(key) {
        Some(legal) => legal
            .iter()
            .map(|value| Some((*value).to_owned()))
            .collect_vec(),
        None => {
            let listed = conditions
                .iter()
                .filter(|r| r.key == key)
                .flat_map(listed_values);
            [None]
                .into_iter()
                .chain(
                    listed
                        .chain(["any".to_owned(), "other".to_owned()])
                        .map(Some),
                )
                .collect()
        }
    };
    candidates
        .into_iter()
        .find(|value| conditions.allows(key, value.as_deref()))
}

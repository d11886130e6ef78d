//! Sorts pods into classes that no rule can tell apart, and indexes the classes by their anchors.

use fnv::{FnvHashMap, FnvHashSet};
use itertools::Itertools;

use super::selector::{Anchor, Subject};
use crate::model::requirements::Labels;
use crate::model::{PodShape, Snapshot};

/// The number of the pods that have one shape and one set of labels.
pub type Class = usize;

pub struct Classes<'a> {
    pub all: Vec<Subject<'a>>,
    numbers: FnvHashMap<(*const PodShape, *const Labels), Class>,
    namespaces: FnvHashMap<&'a str, &'a Labels>,
}

impl<'a> Classes<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let namespaces = snapshot.namespaces.iter();
        Self {
            all: Vec::new(),
            numbers: FnvHashMap::default(),
            namespaces: namespaces.map(|it| (&*it.name, &it.labels)).collect(),
        }
    }

    /// Counts a pod, and returns its class.
    pub fn number(&mut self, shape: &'a PodShape, labels: &'a Labels) -> Class {
        let class = *self.numbers.entry((shape, labels)).or_insert_with(|| {
            self.all.push(Subject {
                shape,
                labels,
                namespace_labels: self.namespaces.get(&*shape.namespace).copied(),
                pods: 0,
            });
            self.all.len() - 1
        });
        self.all[class].pods += 1;
        class
    }
}

/// The classes that have each anchor. Anchors are numbered.
#[derive(Default)]
pub struct AnchorIndex<'a> {
    numbers: FnvHashMap<Anchor<'a>, usize>,
    /// Per anchor, its classes.
    pub classes: Vec<Vec<Class>>,
    /// Per anchor, how many pods have it.
    pub pods: Vec<usize>,
    /// Per class, its anchors.
    pub of_class: Vec<Vec<usize>>,
}

impl<'a> AnchorIndex<'a> {
    /// Leaves out the labels that no rule names, and everything if there is no rule.
    pub fn new(classes: &[Subject<'a>]) -> Self {
        let (mut keys, mut has_rules) = (FnvHashSet::default(), false);
        for Subject { shape, .. } in classes {
            let terms = shape.affinity.iter().chain(&shape.anti_affinity);
            let terms = terms.flat_map(|it| it.namespace_selector.iter().chain([&it.selector]));
            for selector in terms.chain(shape.spreads.iter().map(|it| &it.selector)) {
                keys.extend(selector.iter().map(|it| &*it.key));
                has_rules = true;
            }
            has_rules |= !shape.host_ports.is_empty();
        }
        let mut index = Self {
            of_class: vec![Vec::new(); classes.len()],
            ..Self::default()
        };
        let is_named = |(key, _): &(&String, &String)| keys.contains(key.as_str());
        for (class, pod) in classes.iter().enumerate().filter(|_| has_rules) {
            let namespace = &*pod.shape.namespace;
            let labels = pod.labels.iter().filter(is_named).flat_map(|(key, value)| {
                let values = [None, Some(value.as_str())];
                let pairs = [None, Some(namespace)]
                    .into_iter()
                    .cartesian_product(values);
                pairs.map(|(namespace, value)| Anchor::Label(namespace, key, value))
            });
            let on_namespace = (pod.namespace_labels.into_iter().flatten().filter(is_named))
                .map(|(key, value)| Anchor::NamespaceLabel(key, value));
            let ports = pod.shape.host_ports.iter().map(|it| Anchor::Port(it.port));
            let own = [Anchor::Any, Anchor::Namespace(namespace)];
            for anchor in labels.chain(on_namespace).chain(ports).chain(own) {
                let number = *index.numbers.entry(anchor).or_insert(index.classes.len());
                if number == index.classes.len() {
                    index.classes.push(Vec::new());
                    index.pods.push(0);
                }
                index.classes[number].push(class);
                index.pods[number] += pod.pods;
                index.of_class[class].push(number);
            }
        }
        index
    }

    /// The numbers of the anchors in the list that has the fewest classes.
    pub fn narrowest<'l>(&self, lists: impl Iterator<Item = Vec<Anchor<'l>>>) -> Vec<usize> {
        let numbered = lists.map(|list| {
            let known = list.iter().filter_map(|it| self.numbers.get(it).copied());
            known.collect_vec()
        });
        let size = |list: &Vec<usize>| list.iter().map(|it| self.classes[*it].len()).sum::<usize>();
        numbered.min_by_key(size).unwrap_or_default()
    }
}

//! Selectors of pods, and the anchors by which their pods can be looked up.

use std::borrow::Cow;

use itertools::Itertools;

use crate::model::requirements::{LabelRequirement, LabelTest, Labels, Requirements};
use crate::model::{PodShape, PodTerm};

/// All that a rule can see of some pods.
#[derive(Clone, Copy)]
pub struct Subject<'a> {
    pub shape: &'a PodShape,
    pub labels: &'a Labels,
    /// `None` if its Namespace is not known.
    pub namespace_labels: Option<&'a Labels>,
    /// How many pods look like this.
    pub pods: usize,
}

/// One fact about a pod.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Anchor<'a> {
    Any,
    Namespace(&'a str),
    NamespaceLabel(&'a str, &'a str),
    /// A namespace, a key and a value. `None` stands for any.
    Label(Option<&'a str>, &'a str, Option<&'a str>),
    Port(i32),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Selector<'a> {
    /// It looks in these namespaces, sorted, and in those that `namespaces` selects.
    named: Vec<&'a str>,
    namespaces: Option<Cow<'a, Requirements>>,
    /// Whether it looks in every namespace, even one that is not known.
    everywhere: bool,
    labels: Cow<'a, Requirements>,
}

impl<'a> Selector<'a> {
    pub fn of(term: &'a PodTerm) -> Self {
        let namespaces = term.namespace_selector.as_ref();
        let everywhere = namespaces.is_some_and(|it| it.0.is_empty());
        let named = term.namespaces.iter().filter(|_| !everywhere);
        Self {
            named: named.map(String::as_str).sorted().dedup().collect(),
            namespaces: namespaces.filter(|_| !everywhere).map(Cow::Borrowed),
            everywhere,
            labels: Cow::Borrowed(&term.selector),
        }
    }

    pub fn in_namespace(namespace: &'a str, labels: &'a Requirements) -> Self {
        Self {
            named: vec![namespace],
            namespaces: None,
            everywhere: false,
            labels: Cow::Borrowed(labels),
        }
    }

    pub fn selects(&self, pod: &Subject) -> bool {
        let by_labels = self.namespaces.as_ref().zip(pod.namespace_labels);
        (self.everywhere
            || self.named.binary_search(&&*pod.shape.namespace).is_ok()
            || by_labels.is_some_and(|(selector, labels)| selector.matches(labels)))
            && self.labels.matches(pod.labels)
    }

    fn only_namespace(&self) -> Option<&'a str> {
        match self.named[..] {
            [only] if self.namespaces.is_none() => Some(only),
            _ => None,
        }
    }

    /// Lists of anchors. Every pod that it selects has an anchor from each list.
    pub fn anchors(&self) -> impl Iterator<Item = Vec<Anchor<'_>>> {
        let namespace = self.only_namespace();
        let by_label = self.labels.iter().filter_map(move |it| {
            let anchor = |value| Anchor::Label(namespace, &it.key, value);
            match &it.test {
                LabelTest::In(values) => Some(values.iter().map(|it| anchor(Some(it))).collect()),
                LabelTest::NotIn(_) | LabelTest::DoesNotExist => None,
                _ => Some(vec![anchor(None)]),
            }
        });
        let named = || self.named.iter().map(|name| Anchor::Namespace(name));
        let conditions = self.namespaces.iter().flat_map(|it| it.iter());
        let by_namespace_label = conditions.filter_map(move |it| match &it.test {
            LabelTest::In(values) => {
                let selected = values.iter().map(|v| Anchor::NamespaceLabel(&it.key, v));
                Some(selected.chain(named()).collect())
            }
            _ => None,
        });
        let widest = match self.everywhere || self.namespaces.is_some() {
            true => vec![Anchor::Any],
            false => named().collect(),
        };
        by_label.chain(by_namespace_label).chain([widest])
    }

    /// The term's selector, less the exceptions that `drops` picks. An exception is a value of a
    /// `NotIn`, or a pod label's `DoesNotExist`, and is given as the anchor of the pods that it spares.
    pub fn widened(term: &'a PodTerm, mut drops: impl FnMut(Anchor<'a>) -> bool) -> Self {
        let mut selector = Self::of(term);
        let namespace = selector.only_namespace();
        selector.labels = Cow::Owned(without(&term.selector, |key, value| {
            drops(Anchor::Label(namespace, key, value))
        }));
        if let Some((own, written)) =
            (selector.namespaces.as_mut()).zip(term.namespace_selector.as_ref())
        {
            *own = Cow::Owned(without(written, |key, value| {
                value.is_some_and(|value| drops(Anchor::NamespaceLabel(key, value)))
            }));
        }
        selector
    }
}

fn without<'a>(
    all: &'a Requirements,
    mut drops: impl FnMut(&'a str, Option<&'a str>) -> bool,
) -> Requirements {
    let kept = all.iter().filter_map(|it| match &it.test {
        LabelTest::NotIn(values) => {
            let kept = values.iter().filter(|value| !drops(&it.key, Some(value)));
            let kept = kept.cloned().collect_vec();
            (!kept.is_empty()).then(|| LabelRequirement::new(&it.key, "NotIn", &kept))
        }
        LabelTest::DoesNotExist if drops(&it.key, None) => None,
        _ => Some(it.clone()),
    });
    kept.collect()
}

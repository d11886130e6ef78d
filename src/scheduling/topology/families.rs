//! Finds the anti-affinities that differ only in whom they spare, such as "every tenant but mine".
//!
//! Counted as written, each of them would have nearly every pod in its counter. So a family shares
//! one wide counter, and each member subtracts a small one of the pods that it spares.

use fnv::FnvHashMap;
use itertools::Itertools;

use super::selector::{Anchor, Selector};
use crate::model::PodTerm;
use crate::model::requirements::LabelTest;

#[derive(Default)]
struct Family<'a> {
    members: usize,
    /// How many members make each exception.
    exceptions: FnvHashMap<Anchor<'a>, usize>,
}

/// By the selector that is left without any exception.
pub struct Families<'a>(FnvHashMap<Selector<'a>, Family<'a>>);

fn has_exceptions(term: &PodTerm) -> bool {
    let on_namespaces = term.namespace_selector.iter().flat_map(|it| it.iter());
    let mut all = term.selector.iter().chain(on_namespaces);
    all.any(|it| matches!(it.test, LabelTest::NotIn(_) | LabelTest::DoesNotExist))
}

impl<'a> Families<'a> {
    pub fn new(terms: impl Iterator<Item = &'a PodTerm>) -> Self {
        let mut all: FnvHashMap<_, Family> = FnvHashMap::default();
        let terms = terms.filter(|term| has_exceptions(term));
        for term in terms.unique_by(|term| Selector::of(term)) {
            let mut exceptions = Vec::new();
            let widest = Selector::widened(term, |exception| {
                exceptions.push(exception);
                true
            });
            let family = all.entry(widest).or_default();
            family.members += 1;
            for exception in exceptions {
                *family.exceptions.entry(exception).or_default() += 1;
            }
        }
        Self(all)
    }

    /// The selector that the term shares with its family, and the anchors of the pods that only
    /// this one selects. An exception that many members make stays in the shared selector, since
    /// the pods that it spares would otherwise be in the small counter of each.
    pub fn split(&self, term: &'a PodTerm) -> (Selector<'a>, Vec<Anchor<'a>>) {
        let family = has_exceptions(term).then(|| self.0.get(&Selector::widened(term, |_| true)));
        let Some(family) = family.flatten() else {
            return (Selector::of(term), Vec::new());
        };
        let (most, mut spared) = (family.members.isqrt() / 2, Vec::new());
        let shared = Selector::widened(term, |exception| {
            let is_rare = family.exceptions.get(&exception) <= Some(&most);
            spared.extend(is_rare.then_some(exception));
            is_rare
        });
        (shared, spared)
    }
}

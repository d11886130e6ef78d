//! Looks up the running pods that a [follower](super::stranded) needs, without trying every pair.

use std::sync::Arc;

use fnv::{FnvHashMap, FnvHashSet};
use itertools::{Either, Itertools};

use super::stranded::{follows, host_terms};
use super::view::{ManagedNode, ManagedNodes};
use crate::model::requirements::LabelTest;
use crate::model::{Pod, PodTerm, Snapshot};

/// A leader and its node.
pub(super) type Leader<'s, 'a> = (&'a Arc<Pod>, &'s ManagedNode<'a>);

pub(super) struct Leaders<'s, 'a> {
    /// The pods that could be evicted from nodes that stay, by name.
    all: Vec<Leader<'s, 'a>>,
    /// Indexes of `all`, for the label keys that the followers name.
    by_label: FnvHashMap<(&'a str, &'a str), Vec<usize>>,
    snapshot: &'a Snapshot,
}

impl<'s, 'a> Leaders<'s, 'a> {
    pub fn new<'p>(view: &'s ManagedNodes<'a>, followers: impl Iterator<Item = &'p Pod>) -> Self {
        let requirements = followers
            .flat_map(host_terms)
            .flat_map(|it| it.selector.iter());
        let keys: FnvHashSet<&str> = requirements.map(|it| &*it.key).collect();
        let all = (view.nodes.values().filter(|it| !it.is_leaving()))
            .flat_map(|managed| managed.pods.iter().map(move |pod| (*pod, managed)))
            .filter(|(pod, _)| pod.is_active() && !pod.belongs_to_node())
            .sorted_by_key(|(pod, _)| &pod.name)
            .collect_vec();
        let mut by_label = FnvHashMap::<_, Vec<_>>::default();
        for (at, &(pod, _)) in all.iter().enumerate() {
            for (key, value) in pod.labels.iter().filter(|it| keys.contains(it.0.as_str())) {
                by_label.entry((&**key, &**value)).or_default().push(at);
            }
        }
        Self {
            all,
            by_label,
            snapshot: view.snapshot,
        }
    }

    /// The follower's leaders, by name.
    pub fn of<'l>(&'l self, follower: &'l Pod) -> impl Iterator<Item = Leader<'s, 'a>> {
        let lists: Option<Vec<_>> = host_terms(follower).map(|it| self.narrowest(it)).collect();
        let candidates = match lists {
            Some(lists) => Either::Left(lists.into_iter().flatten().kmerge().dedup().copied()),
            None => Either::Right(0..self.all.len()),
        };
        (candidates.map(|at| self.all[at])).filter(|(pod, _)| follows(follower, pod, self.snapshot))
    }

    /// The shortest lists that hold every pod which the term selects, if it names any values.
    fn narrowest<'l>(&'l self, term: &'l PodTerm) -> Option<Vec<&'l Vec<usize>>> {
        let by_label: &'l FnvHashMap<(&'l str, &'l str), _> = &self.by_label;
        let lists = term.selector.iter().filter_map(|it| match &it.test {
            LabelTest::In(values) => {
                let known = values
                    .iter()
                    .filter_map(|v| by_label.get(&(&*it.key, &**v)));
                Some(known.collect_vec())
            }
            _ => None,
        });
        lists.min_by_key(|lists| lists.iter().map(|it| it.len()).sum::<usize>())
    }
}

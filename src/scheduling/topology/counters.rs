//! Numbers the sets of pods that topology rules count, and finds which of those sets a pod is in.
//!
//! A set is matched only against the classes that have one of its anchors. The sets that waiting
//! pods' rules count are [filled](Counters::fill) from all classes. Those that only other pods'
//! anti-affinities select are [matched](Counters::match_repelled) against the waiting ones alone.

use std::rc::Rc;

use fnv::FnvHashMap;
use itertools::Itertools;

use super::classes::{AnchorIndex, Class};
use super::colocation::Counter;
use super::families::Families;
use super::selector::{Anchor, Selector, Subject};
use crate::api::labels;
use crate::model::requirements::Requirements;
use crate::model::{HostPort, PodShape, PodTerm};

/// Matching stays in proportion to the input while an anchor has at most this many pods, or
/// this many counters.
const FEW: usize = 32;

#[derive(Debug, PartialEq, Eq, Hash)]
enum CountedPods<'a> {
    /// The pods that every one of the selectors matches.
    Matching(Vec<Selector<'a>>),
    /// The pods that the first selector, a [family's](super::families), matches and the second does not.
    Spared(Selector<'a>, Selector<'a>),
    /// The pods that have a required anti-affinity that is counted with another counter, over a
    /// topology key. The number tells apart one pod's several such terms of one family.
    AntiAffineTo(Counter, &'a str, usize),
    /// The pods whose host ports conflict with this one.
    Port(&'a HostPort),
    /// The pods that mount a claim, by its namespace and name.
    Mounting(&'a str, &'a str),
}

impl CountedPods<'_> {
    fn has(&self, pod: &Subject) -> bool {
        match self {
            Self::Matching(all) => all.iter().all(|it| it.selects(pod)),
            Self::Spared(family, own) => family.selects(pod) && !own.selects(pod),
            Self::Port(port) => pod.shape.host_ports.iter().any(|it| it.clashes_with(port)),
            Self::AntiAffineTo(..) | Self::Mounting(..) => false,
        }
    }
}

/// A counter's pods, and the rules that count them.
struct CounterUse<'a> {
    set: Rc<CountedPods<'a>>,
    /// Each of its pods has one of these anchors.
    anchors: Vec<usize>,
    is_filled: bool,
    /// Whether it is listed in [`Counters::repelled`].
    is_repelled: bool,
    /// Whether a rule counts it node by node.
    per_node: bool,
    /// The other topology keys over which a rule counts it.
    keys: Vec<&'a str>,
    /// The counters of the pods that have a required anti-affinity to these, each with its topology
    /// key.
    inverse_rules: Vec<(Counter, &'a str)>,
    /// For spared pods: a counter of their family's `inverse_rules`, and that of its pods that spare them.
    spared_by: Vec<(Counter, Counter)>,
}

pub struct Counters<'a> {
    uses: Vec<CounterUse<'a>>,
    numbers: FnvHashMap<Rc<CountedPods<'a>>, Counter>,
    pub classes: Vec<Subject<'a>>,
    index: AnchorIndex<'a>,
    families: Families<'a>,
    /// Per anchor, how many counters have been filled from it.
    fills: Vec<usize>,
    /// By anchor, the counters that the anti-affinities of running and nominated pods select.
    repelled: FnvHashMap<usize, Vec<Counter>>,
    /// Per class, the counters that it has been found in.
    found: Vec<Vec<Counter>>,
}

impl<'a> Counters<'a> {
    pub fn new(classes: Vec<Subject<'a>>) -> Self {
        let index = AnchorIndex::new(&classes);
        Self {
            uses: Vec::new(),
            numbers: FnvHashMap::default(),
            families: Families::new(classes.iter().flat_map(|it| &it.shape.anti_affinity)),
            fills: vec![0; index.classes.len()],
            repelled: FnvHashMap::default(),
            found: vec![Vec::new(); classes.len()],
            index,
            classes,
        }
    }

    pub fn len(&self) -> usize {
        self.uses.len()
    }

    /// The counter for a set of pods, which is added if it is new.
    fn number(&mut self, set: CountedPods<'a>) -> Counter {
        if let Some(counter) = self.numbers.get(&set) {
            return *counter;
        }
        let anchors = match &set {
            CountedPods::Matching(all) => {
                (self.index).narrowest(all.iter().flat_map(Selector::anchors))
            }
            CountedPods::Port(it) => {
                (self.index).narrowest([vec![Anchor::Port(it.port)]].into_iter())
            }
            _ => Vec::new(),
        };
        let set = Rc::new(set);
        self.numbers.insert(Rc::clone(&set), self.uses.len());
        self.uses.push(CounterUse {
            set,
            anchors,
            is_filled: false,
            is_repelled: false,
            per_node: false,
            keys: Vec::new(),
            inverse_rules: Vec::new(),
            spared_by: Vec::new(),
        });
        self.uses.len() - 1
    }

    /// The counter of the pods that match all these terms.
    pub fn matching(&mut self, terms: impl IntoIterator<Item = &'a PodTerm>) -> Counter {
        let selectors = terms.into_iter().map(Selector::of).collect();
        self.number(CountedPods::Matching(selectors))
    }

    /// The pods that an anti-affinity selects: those of the first counter, less those of the second.
    pub fn repelled_by(&mut self, term: &'a PodTerm) -> (Counter, Option<Counter>) {
        let (shared, spared) = self.families.split(term);
        let spared = (!spared.is_empty()).then(|| {
            let counter = self.number(CountedPods::Spared(shared.clone(), Selector::of(term)));
            let lists = [spared].into_iter().chain(shared.anchors());
            self.uses[counter].anchors = self.index.narrowest(lists);
            counter
        });
        (self.number(CountedPods::Matching(vec![shared])), spared)
    }

    /// The counter of the pods with these labels in one namespace.
    pub fn in_namespace(&mut self, namespace: &'a str, labels: &'a Requirements) -> Counter {
        let selector = Selector::in_namespace(namespace, labels);
        self.number(CountedPods::Matching(vec![selector]))
    }

    /// The counter of the pods whose host ports conflict with this one.
    pub fn port(&mut self, port: &'a HostPort) -> Counter {
        self.number(CountedPods::Port(port))
    }

    /// The counter of the pods that mount a PersistentVolumeClaim. No class is found in it.
    pub fn mounting(&mut self, namespace: &'a str, claim: &'a str) -> Counter {
        let counter = self.number(CountedPods::Mounting(namespace, claim));
        self.count_over(counter, labels::HOSTNAME);
        counter
    }

    /// The name of the PersistentVolumeClaim, if this counter is of the pods that mount one.
    pub fn claim_of(&self, counter: Counter) -> Option<&'a str> {
        match *self.uses[counter].set {
            CountedPods::Mounting(_, claim) => Some(claim),
            _ => None,
        }
    }

    /// Notes that a rule counts these pods over a topology key.
    pub fn count_over(&mut self, counter: Counter, key: &'a str) {
        let used = &mut self.uses[counter];
        if key == labels::HOSTNAME {
            used.per_node = true;
        } else if !used.keys.contains(&key) {
            used.keys.push(key);
        }
    }

    /// The counters that a shape is in because of its own required anti-affinities, which also
    /// constrain the pods that they select. Those over a key that `is_known` refuses are left out.
    pub fn inverse_counters(
        &mut self,
        shape: &'a PodShape,
        is_known: impl Fn(&str) -> bool,
    ) -> Vec<Counter> {
        let (mut own, mut earlier) = (Vec::new(), FnvHashMap::default());
        let terms = shape.anti_affinity.iter();
        for term in terms.filter(|it| it.required && is_known(&it.topology_key)) {
            let ((selected, spared), key) = (self.repelled_by(term), &*term.topology_key);
            let nth = *(earlier.entry((selected, key)))
                .and_modify(|nth| *nth += 1)
                .or_insert(0);
            let (all, is_new) = self.anti_affine_to(selected, key, nth);
            (self.uses[selected].inverse_rules).extend(is_new.then_some((all, key)));
            own.push(all);
            if let Some(spared) = spared {
                let (some, is_new) = self.anti_affine_to(spared, key, nth);
                (self.uses[spared].spared_by).extend(is_new.then_some((all, some)));
                own.push(some);
            }
        }
        own
    }

    /// Also says whether the counter is new.
    fn anti_affine_to(&mut self, selected: Counter, key: &'a str, nth: usize) -> (Counter, bool) {
        let next = self.len();
        let counter = self.number(CountedPods::AntiAffineTo(selected, key, nth));
        self.count_over(counter, key);
        (counter, counter == next)
    }

    /// Makes [`Self::match_repelled`] look at the anti-affinity that an inverse counter stands for.
    pub fn enforce(&mut self, inverse: Counter) {
        if let CountedPods::AntiAffineTo(selected, ..) = *self.uses[inverse].set
            && !std::mem::replace(&mut self.uses[selected].is_repelled, true)
        {
            for anchor in &self.uses[selected].anchors {
                self.repelled.entry(*anchor).or_default().push(selected);
            }
        }
    }

    /// Whether filling the counter keeps the work in proportion to the input.
    pub fn is_cheap_to_fill(&self, counter: Counter) -> bool {
        let is_cheap = |it: &usize| self.fills[*it] < FEW || self.index.pods[*it] <= FEW;
        self.uses[counter].is_filled || self.uses[counter].anchors.iter().all(is_cheap)
    }

    /// Finds all the classes in a counter, unless that has been done. `tested` is told of each
    /// class that was looked at, and how many pods it added.
    pub fn fill(&mut self, counter: Counter, mut tested: impl FnMut(Class, usize)) {
        let used = &mut self.uses[counter];
        if std::mem::replace(&mut used.is_filled, true) {
            return;
        }
        for &anchor in &used.anchors {
            self.fills[anchor] += 1;
            for &class in &self.index.classes[anchor] {
                let is_in = used.set.has(&self.classes[class]);
                self.found[class].extend(is_in.then_some(counter));
                tested(class, usize::from(is_in) * self.classes[class].pods);
            }
        }
    }

    /// Whether [`Self::match_repelled`] keeps the work in proportion to the input.
    pub fn is_cheap_to_match(&self, class: Class) -> bool {
        let mut anchors = self.index.of_class[class].iter();
        anchors.all(|it| {
            self.repelled.get(it).map_or(0, Vec::len) <= FEW || self.index.pods[*it] <= FEW
        })
    }

    /// Finds the enforced anti-affinities that select a class. `tested` is as for [`Self::fill`].
    pub fn match_repelled(&mut self, class: Class, mut tested: impl FnMut(Class, usize)) {
        let anchors = self.index.of_class[class].iter();
        for &counter in anchors.filter_map(|it| self.repelled.get(it)).flatten() {
            let is_in = self.uses[counter].set.has(&self.classes[class]);
            self.found[class].extend(is_in.then_some(counter));
            tested(class, usize::from(is_in) * self.classes[class].pods);
        }
    }

    /// The counters that a class is in, sorted, given its shape's [`Self::inverse_counters`]. Call
    /// it once, after all matching.
    pub fn take(&mut self, class: Class, inverse_counters: &[Counter]) -> Rc<[Counter]> {
        let found = std::mem::take(&mut self.found[class]).into_iter();
        let all = found.chain(inverse_counters.iter().copied());
        all.sorted_unstable().dedup().collect()
    }

    pub fn is_inverse(&self, counter: Counter) -> bool {
        matches!(*self.uses[counter].set, CountedPods::AntiAffineTo(..))
    }

    pub fn is_per_node(&self, counter: Counter) -> bool {
        self.uses[counter].per_node
    }

    pub fn keys(&self, counter: Counter) -> &[&'a str] {
        &self.uses[counter].keys
    }

    /// The anti-affinities that other pods have to a pod in these counters. Each is a counter of
    /// those others, the counters of the ones among them that spare the pod, and a topology key.
    pub fn inverse_rules(
        &self,
        counters: &[Counter],
    ) -> impl Iterator<Item = (Counter, Vec<Counter>, &'a str)> {
        let uses = counters.iter().map(|counter| &self.uses[*counter]);
        let sparing = uses.clone().flat_map(|it| &it.spared_by).copied();
        let mut sparing = sparing.into_group_map();
        let rules = uses.flat_map(|it| &it.inverse_rules);
        rules.map(move |&(all, key)| (all, sparing.remove(&all).unwrap_or_default(), key))
    }
}

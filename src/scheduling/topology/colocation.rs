//! Decides which pods may share one node: spread, affinity and anti-affinity over the hostname, and
//! host ports.

use std::rc::Rc;

/// The number of a set of pods that some rule counts.
pub type Counter = usize;

/// How one pod takes part in the rules about a single node.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct ColocationRules {
    /// The counters that the pod adds to, sorted.
    pub counts: Vec<Counter>,
    /// The most that a counter may reach on the pod's node, the pod included.
    pub caps: Vec<Cap>,
    pub exclusions: Vec<Rc<Exclusion>>,
    /// The counters that must already be above zero on the pod's node.
    pub affinities: Vec<Counter>,
    /// Those of `counts` that stand for a data disk, which the node attaches once for all its pods.
    pub disks: Vec<Counter>,
}

/// An upper limit on a counter on one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cap {
    pub counter: Counter,
    pub most: u32,
    /// A required cap also applies to the pods planned later, so that the result holds in whichever
    /// order kube-scheduler binds them. A preferred cap keeps no other pod off the node.
    pub required: bool,
}

/// An anti-affinity to the pods of a counter, less those of some others. The others are parts of it
/// that do not overlap.
#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Exclusion {
    pub counter: Counter,
    pub spared: Vec<Counter>,
    /// Whether the pod is itself among those that are left.
    pub counts_itself: bool,
}

impl ColocationRules {
    #[inline]
    pub fn adds_to(&self, counter: Counter) -> bool {
        self.counts.binary_search(&counter).is_ok()
    }

    /// Whether the rules keep any pods apart.
    pub fn separates(&self) -> bool {
        !self.caps.is_empty() || !self.exclusions.is_empty()
    }

    /// How many pods with these rules one node can take, if the rules limit that.
    pub fn own_cap(&self) -> Option<u32> {
        let caps = self.caps.iter().filter(|cap| self.adds_to(cap.counter));
        let alone = self.exclusions.iter().any(|it| it.counts_itself);
        caps.map(|cap| cap.most).chain(alone.then_some(1)).min()
    }
}

#[derive(Clone, Copy, Debug)]
struct HostCount {
    counter: Counter,
    count: u32,
    /// The lowest required cap among the node's pods.
    required: u32,
    /// The lowest cap among the node's pods, required or preferred.
    lowest: u32,
}

impl HostCount {
    fn new(counter: Counter, count: u32) -> Self {
        Self {
            counter,
            count,
            required: u32::MAX,
            lowest: u32::MAX,
        }
    }

    fn raise(&mut self, by: &Self) {
        self.count += by.count;
        self.required = self.required.min(by.required);
        self.lowest = self.lowest.min(by.lowest);
    }
}

/// The value of each counter on one node, with the caps of the pods there.
#[derive(Clone, Debug, Default)]
pub struct HostPodCounts {
    /// Sorted by counter.
    entries: Vec<HostCount>,
    /// Those of the planned pods. A later pod need not be checked against them, since a required
    /// one is among its own rules too.
    exclusions: Vec<Rc<Exclusion>>,
}

impl HostPodCounts {
    /// A counter's count and required cap.
    #[inline]
    fn get(&self, counter: Counter) -> (u32, u32) {
        let entry = self.entries.binary_search_by_key(&counter, |it| it.counter);
        let entry = entry.map(|at| &self.entries[at]);
        entry.map_or((0, u32::MAX), |entry| (entry.count, entry.required))
    }

    /// How many of the node's pods an exclusion selects.
    fn excluded(&self, exclusion: &Exclusion) -> u32 {
        let spared = exclusion.spared.iter().map(|it| self.get(*it).0);
        self.get(exclusion.counter).0.saturating_sub(spared.sum())
    }

    fn raise(&mut self, all: impl Iterator<Item = HostCount>) {
        let known = self.entries.len();
        for by in all {
            match self.entries[..known].binary_search_by_key(&by.counter, |it| it.counter) {
                Ok(at) => self.entries[at].raise(&by),
                Err(_) => self.entries.push(by),
            }
        }
        if self.entries.len() > known.max(1) {
            self.entries.sort_by_key(|entry| entry.counter);
            self.entries.dedup_by(|later, entry| {
                let is_same = later.counter == entry.counter;
                if is_same {
                    entry.raise(later);
                }
                is_same
            });
        }
    }

    pub fn has(&self, counter: Counter) -> bool {
        self.get(counter).0 > 0
    }

    /// How many more pods with these rules the caps allow.
    #[inline]
    pub fn admits(&self, rules: &ColocationRules) -> u32 {
        let mut most = u32::MAX;
        for exclusion in &rules.exclusions {
            if self.excluded(exclusion) > 0 {
                return 0;
            }
            if exclusion.counts_itself {
                most = 1;
            }
        }
        for &Cap {
            counter, most: cap, ..
        } in &rules.caps
        {
            let Some(left) = cap.checked_sub(self.get(counter).0) else {
                return 0;
            };
            if left < most && rules.adds_to(counter) {
                if left == 0 {
                    return 0;
                }
                most = left;
            }
        }
        for &counter in &rules.counts {
            let (count, cap) = self.get(counter);
            most = most.min(cap.saturating_sub(count));
        }
        most
    }

    /// Counts the pods that already run on the node, once for each of their counters. Their caps
    /// are left out: kube-scheduler has checked them.
    pub fn add_running(&mut self, counters: impl Iterator<Item = Counter>) {
        self.raise(counters.map(|counter| HostCount::new(counter, 1)));
        self.entries.shrink_to_fit();
    }

    /// Counts this many planned pods, and records their caps.
    pub fn add(&mut self, rules: &ColocationRules, pods: u32) {
        self.exclusions.extend_from_slice(&rules.exclusions);
        let counts = rules.counts.iter().map(|it| HostCount::new(*it, pods));
        self.raise(counts.chain(rules.caps.iter().map(|cap| HostCount {
            counter: cap.counter,
            count: 0,
            required: if cap.required { cap.most } else { u32::MAX },
            lowest: cap.most,
        })));
    }

    /// The counts if both nodes' pods were on one node. `None` if that would exceed a cap.
    pub fn joined(&self, other: &Self) -> Option<Self> {
        let mut both = self.clone();
        both.exclusions.extend_from_slice(&other.exclusions);
        both.raise(other.entries.iter().copied());
        both.is_within_caps().then_some(both)
    }

    /// Whether every cap holds, preferred ones too.
    pub fn is_within_caps(&self) -> bool {
        self.entries.iter().all(|entry| entry.count <= entry.lowest)
            && (self.exclusions.iter()).all(|it| self.excluded(it) <= u32::from(it.counts_itself))
    }
}

//! A set of small integers, used for sets of offers and of hosts.

use itertools::Itertools;

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct BitSet(Vec<u64>);

impl BitSet {
    /// The numbers below `len` for which `passes` is true.
    pub fn of(len: usize, mut passes: impl FnMut(usize) -> bool) -> Self {
        let mut words = vec![0; len.div_ceil(64)];
        for at in (0..len).filter(|at| passes(*at)) {
            words[at / 64] |= 1 << (at % 64);
        }
        Self::trimmed(words)
    }

    /// Drops trailing zero words, so that equal sets compare equal.
    fn trimmed(mut words: Vec<u64>) -> Self {
        words.truncate(
            words
                .iter()
                .rposition(|word| *word != 0)
                .map_or(0, |last| last + 1),
        );
        Self(words)
    }

    pub fn and(&self, other: &Self) -> Self {
        Self::trimmed(self.0.iter().zip(&other.0).map(|(a, b)| a & b).collect())
    }

    pub fn or(&self, other: &Self) -> Self {
        let pairs = self.0.iter().copied().zip_longest(other.0.iter().copied());
        Self(pairs.map(|words| words.reduce(|a, b| a | b)).collect())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn insert(&mut self, at: usize) {
        self.0.resize(self.0.len().max(at / 64 + 1), 0);
        self.0[at / 64] |= 1 << (at % 64);
    }

    pub fn remove_all(&mut self, other: &Self) {
        let mut words = std::mem::take(&mut self.0);
        words.iter_mut().zip(&other.0).for_each(|(a, b)| *a &= !b);
        *self = Self::trimmed(words);
    }

    /// The first member that is at least `start`.
    pub fn first_from(&self, start: usize) -> Option<usize> {
        let mut mask = u64::MAX << (start % 64);
        (start / 64..self.0.len()).find_map(|at| {
            let word = self.0[at] & std::mem::replace(&mut mask, u64::MAX);
            (word != 0).then(|| at * 64 + word.trailing_zeros() as usize)
        })
    }

    #[inline]
    pub fn has(&self, at: usize) -> bool {
        self.0
            .get(at / 64)
            .is_some_and(|word| word >> (at % 64) & 1 == 1)
    }

    /// The members, in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = usize> {
        self.0.iter().enumerate().flat_map(|(at, word)| {
            std::iter::successors(Some(*word).filter(|word| *word != 0), |rest| {
                Some(rest & (rest - 1)).filter(|rest| *rest != 0)
            })
            .map(move |rest| at * 64 + rest.trailing_zeros() as usize)
        })
    }
}

impl FromIterator<usize> for BitSet {
    fn from_iter<I: IntoIterator<Item = usize>>(members: I) -> Self {
        let mut set = Self::default();
        members.into_iter().for_each(|at| set.insert(at));
        set
    }
}

//! Sets of offers, each stored once.
//!
//! Thousands of pods come down to a handful of distinct sets, so a set is passed around as a number
//! and whatever is worked out about it is worked out once.

use std::rc::Rc;

use fnv::FnvHashMap;

use super::bits::Bits;
use super::ledger::Ledger;
use super::offers::Offers;
use super::room::Room;

/// A set of offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Lane(usize);

impl Lane {
    pub const EMPTY: Self = Self(0);
}

pub struct Lanes<'a> {
    pub offers: Rc<Offers<'a>>,
    sets: Vec<Set>,
    numbers: FnvHashMap<Bits, Lane>,
    meets: FnvHashMap<(Lane, Lane), Lane>,
    markets: FnvHashMap<Vec<(Room, u64)>, usize>,
}

struct Set {
    bits: Bits,
    /// The offers that no earlier one of the same pool matches in every resource.
    front: Vec<usize>,
    /// The rooms that no other in the set contains.
    tops: Vec<Room>,
    market: usize,
}

impl<'a> Lanes<'a> {
    pub fn new(offers: Rc<Offers<'a>>) -> Self {
        let (numbers, meets, markets) = Default::default();
        let mut lanes = Self {
            offers,
            sets: Vec::new(),
            numbers,
            meets,
            markets,
        };
        lanes.of(Bits::default());
        lanes
    }

    pub fn of(&mut self, bits: Bits) -> Lane {
        if let Some(lane) = self.numbers.get(&bits) {
            return *lane;
        }
        let front = front(&self.offers, bits.iter());
        let mut tops: Vec<Room> = Vec::new();
        for room in front.iter().rev().map(|offer| self.offers.all[*offer].room) {
            if !tops.iter().any(|top| top.holds(&room)) {
                tops.retain(|top| !room.holds(top));
                tops.push(room);
            }
        }
        let goods = front
            .iter()
            .map(|offer| &self.offers.all[*offer])
            .map(|offer| (offer.room, offer.price.to_bits()));
        let next = self.markets.len();
        let market = *self.markets.entry(goods.collect()).or_insert(next);
        let lane = Lane(self.sets.len());
        self.numbers.insert(bits.clone(), lane);
        self.sets.push(Set {
            bits,
            front,
            tops,
            market,
        });
        lane
    }

    /// The offers in both.
    #[inline]
    pub fn meet(&mut self, a: Lane, b: Lane) -> Lane {
        if a == b {
            return a;
        }
        let pair = (a.min(b), a.max(b));
        if let Some(lane) = self.meets.get(&pair) {
            return *lane;
        }
        let lane = self.of(self.bits(a).and(self.bits(b)));
        self.meets.insert(pair, lane);
        lane
    }

    /// The offers in any of them.
    pub fn join(&mut self, lanes: impl Iterator<Item = Lane>) -> Lane {
        let all = lanes.fold(Bits::default(), |all, lane| all.or(self.bits(lane)));
        self.of(all)
    }

    #[inline]
    pub fn bits(&self, lane: Lane) -> &Bits {
        &self.sets[lane.0].bits
    }

    /// Lanes that sell the same room at the same prices, as the zones of a pool usually do, have the
    /// same number here.
    pub fn market(&self, lane: Lane) -> usize {
        self.sets[lane.0].market
    }

    /// How many more pods the roomiest offer could take beside `used`, limits and quota aside.
    #[inline]
    pub fn most(&self, lane: Lane, used: &Room, need: &Room) -> u32 {
        let tops = self.sets[lane.0].tops.iter();
        tops.map(|top| top.copies_beside(used, need))
            .max()
            .unwrap_or(0)
    }

    /// The first offer, by pool and then by price, that holds `used` and that the ledger can pay for.
    pub fn cheapest(&self, lane: Lane, used: &Room, ledger: &Ledger) -> Option<usize> {
        let (set, offers) = (&self.sets[lane.0], &self.offers);
        let holds = |offer: &usize| offers.all[*offer].room.holds(used);
        let first = set.front.iter().copied().find(holds)?;
        if offers.affordable(first, ledger) {
            return Some(first);
        }
        set.bits
            .iter()
            .filter(holds)
            .find(|offer| offers.affordable(*offer, ledger))
    }

    /// The offers worth considering among those that the ledger can pay for, cheapest first.
    pub fn affordable_front(&self, lane: Lane, ledger: &Ledger) -> Vec<usize> {
        let set = &self.sets[lane.0];
        let affordable = |offer: &usize| self.offers.affordable(*offer, ledger);
        if set.front.iter().all(affordable) {
            set.front.clone()
        } else {
            front(&self.offers, set.bits.iter().filter(affordable))
        }
    }
}

fn front(offers: &Offers, ascending: impl Iterator<Item = usize>) -> Vec<usize> {
    let mut front: Vec<usize> = Vec::new();
    let (mut pool, mut pool_start, mut ceiling) = (usize::MAX, 0, Room::default());
    for at in ascending {
        let offer = &offers.all[at];
        if offer.pool != pool {
            (pool, pool_start, ceiling) = (offer.pool, front.len(), Room::default());
        }
        if !ceiling.holds(&offer.room)
            || !front[pool_start..]
                .iter()
                .rev()
                .any(|kept| offers.all[*kept].room.holds(&offer.room))
        {
            ceiling = ceiling.each_max(&offer.room);
            front.push(at);
        }
    }
    front
}

//! The stacks that free blocks lie on: a pair for each set of timelines.

use super::block::Key;
use crate::sync::TaggedStack;
use crate::sync::shim::Ordering::{Acquire, Relaxed, Release};
use crate::sync::shim::{AtomicU64, FULL_SIZE, Padded, const_fn, repeat};

/// Without `std` there are 64 keys in all.
pub const SHELVES: usize = match (FULL_SIZE, cfg!(feature = "std")) {
    (false, _) => 2,
    (true, false) => 64,
    (true, true) => 256,
};

/// Releases go on the first stack. Digging for an older block moves the newer ones to the other,
/// which turns them over, so that the next oldest is then on top.
#[derive(Debug)]
pub struct Shelf {
    /// The key of every block here. It is set once; `IDLE` until then, and on the plain shelves.
    key: AtomicU64,
    pub stacks: [TaggedStack; 2],
}

impl Shelf {
    const_fn! {
        fn starting_at(top: Option<u32>) -> Self {
            let stacks = [TaggedStack::starting_at(top), TaggedStack::starting_at(None)];
            Self { key: AtomicU64::new(Key::IDLE.0), stacks }
        }
    }

    #[inline]
    pub fn key(&self) -> Key {
        // Acquire: pairs with the claim in `Shelves::claim`, for the shelf's bit.
        Key(self.key.load(Acquire))
    }

    /// Whether its blocks all wait for one timeline, and for no other.
    pub fn has_one_timeline(&self) -> bool {
        self.key().at([0; 2]).points().count() == 1
    }
}

/// Each stack of these shelves, with its shelf.
pub fn stacks<'a>(
    shelves: impl Iterator<Item = &'a Shelf>,
) -> impl Iterator<Item = (&'a Shelf, &'a TaggedStack)> {
    shelves.flat_map(|shelf| shelf.stacks.iter().map(move |stack| (shelf, stack)))
}

pub struct Shelves {
    /// An open-addressed table that only grows.
    keyed: [Padded<Shelf>; SHELVES],
    /// A shelf's bit is set before its key is.
    in_use: [AtomicU64; SHELVES.div_ceil(64)],
    /// Blocks that wait for nothing.
    idle: Padded<Shelf>,
    /// Blocks whose key found the table full. Nothing is known of this shelf without walking it.
    mixed: Shelf,
}

/// Timelines are numbered from 0 up, so the keys of one timeline seldom collide.
#[inline(always)]
pub fn first_probe(key: Key) -> usize {
    let [first, second] = key.at([0; 2]).0.map(|point| point.timeline().0);
    first.wrapping_add(second.wrapping_add(1).wrapping_mul(37)) as usize % SHELVES
}

fn probes(key: Key) -> impl Iterator<Item = usize> {
    (0..SHELVES).map(move |step| (first_probe(key) + step) % SHELVES)
}

impl Shelves {
    const_fn! {
        /// Empty, but for the chain of idle blocks from `idle` down.
        pub fn new(idle: Option<u32>) -> Self {
            Self {
                keyed: repeat!(Padded(Shelf::starting_at(None))),
                in_use: repeat!(AtomicU64::new(0)),
                idle: Padded(Shelf::starting_at(idle)),
                mixed: Shelf::starting_at(None),
            }
        }
    }

    /// `key` is not `IDLE`.
    #[inline(always)]
    pub fn find(&self, key: Key) -> Option<&Shelf> {
        let shelf = &self.keyed[first_probe(key)].0;
        if shelf.key() == key { Some(shelf) } else { self.search(key) }
    }

    #[inline(never)]
    fn search(&self, key: Key) -> Option<&Shelf> {
        let shelves = probes(key).map(|at| &self.keyed[at % SHELVES].0);
        let mut held = shelves.map(|shelf| (shelf, shelf.key()));
        let (shelf, held) = held.find(|&(_, held)| held == key || held == Key::IDLE)?;
        (held == key).then_some(shelf)
    }

    /// Where a block with this key goes.
    #[inline(always)]
    pub fn home(&self, key: Key) -> &Shelf {
        let shelf = &self.keyed[first_probe(key)].0;
        if key != Key::IDLE && shelf.key() == key { shelf } else { self.claim(key) }
    }

    #[cold]
    fn claim(&self, key: Key) -> &Shelf {
        if key == Key::IDLE {
            return &self.idle.0;
        }
        for at in probes(key).map(|at| at % SHELVES) {
            let shelf = &self.keyed[at].0;
            if shelf.key() == Key::IDLE {
                self.in_use[at / 64].fetch_or(1 << (at % 64), Relaxed);
                // Release: pairs with `Shelf::key`. A loser reads the winner's key below.
                let _ = shelf.key.compare_exchange(Key::IDLE.0, key.0, Release, Relaxed);
            }
            if shelf.key() == key {
                return shelf;
            }
        }
        &self.mixed
    }

    /// Every shelf that may have a block.
    pub fn all(&self) -> impl Iterator<Item = &Shelf> {
        self.claimed().chain([&self.idle.0, &self.mixed])
    }

    /// Those whose blocks were released with work to wait for.
    pub fn waiting(&self) -> impl Iterator<Item = &Shelf> {
        self.claimed().chain([&self.mixed])
    }

    fn claimed(&self) -> impl Iterator<Item = &Shelf> {
        self.in_use.iter().enumerate().flat_map(move |(word, bits)| {
            let rest = |&bits: &u64| Some(bits & bits.wrapping_sub(1));
            core::iter::successors(Some(bits.load(Relaxed)), rest)
                .take_while(|&bits| bits != 0)
                .map(move |bits| {
                    &self.keyed[(64 * word + bits.trailing_zeros() as usize) % SHELVES].0
                })
        })
    }
}

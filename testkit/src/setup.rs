//! The pools that operations run on.

use fencepool::{Device, Member, Pool, PoolBuilder, SlabPolicy};

use crate::op::{Ask, WIDTH};

/// The units of a fixed pool's block.
pub const BLOCK: u64 = 4;
/// The units of the largest request that a set's heap takes.
const MIDDLING: u64 = 24;

/// The kinds of pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Shape {
    /// One heap, on pages.
    Pages,
    /// A heap of two shards, on pages.
    Shards,
    /// One heap, on slabs.
    Slabs,
    /// One heap, on three slabs at most.
    FewSlabs,
    /// One fixed pool.
    Fixed,
    /// One direct pool.
    Direct,
    /// A fixed pool, a heap and a direct pool.
    Set,
}

impl Shape {
    /// Each of them.
    pub const ALL: [Self; 7] = {
        use Shape::*;
        [Pages, Shards, Slabs, FewSlabs, Fixed, Direct, Set]
    };
}

/// What operations run on.
#[derive(Clone, Copy, Debug)]
pub struct Setup {
    /// The pool.
    pub shape: Shape,
    /// The bytes of a unit. A page is 16 units.
    pub unit: u64,
    /// The pages that there is room for.
    pub pages: u64,
    /// Whether that is the driver's limit, rather than a budget.
    pub driver_limits: bool,
    /// Whether work completes as soon as the pool asks to be told of it.
    pub eager: bool,
    /// The number of queues.
    pub queues: usize,
    /// Whether blocked requests are served in order.
    pub fair: bool,
    /// Whether the driver and timelines may fail.
    pub faults: bool,
    /// Whether there are operations on semaphores.
    pub semaphores: bool,
}

impl Setup {
    /// A setup with no faults and no semaphores.
    pub fn decode([shape, unit, pages, flags, queues]: [u8; WIDTH]) -> Self {
        Self {
            shape: Shape::ALL[usize::from(shape) % Shape::ALL.len()],
            unit: [256, 1024, 128 << 10, 1 << 20][usize::from(unit % 4)],
            pages: u64::from(pages % 15) + 2,
            driver_limits: flags % 4 == 3,
            eager: flags & 12 == 12,
            queues: usize::from(queues % 5) + 1,
            fair: queues >= 192,
            faults: false,
            semaphores: false,
        }
    }

    /// The bytes of a page.
    pub fn page(self) -> u64 {
        16 * self.unit
    }

    /// The bytes that there is room for.
    pub fn room(self) -> u64 {
        self.pages * self.page()
    }

    /// The members of the pool.
    pub fn members(self) -> Vec<Member> {
        let unit = self.unit;
        let slabs = SlabPolicy::new().smallest(8 * unit).multiple(4 * unit);
        match self.shape {
            Shape::Pages => vec![Member::heap()],
            Shape::Shards => vec![Member::heap().shards(2)],
            Shape::Slabs => vec![Member::heap().slabs(slabs)],
            Shape::FewSlabs => vec![Member::heap().slabs(slabs.most(3))],
            Shape::Fixed => vec![Member::fixed(BLOCK * unit, 256, 4 * self.pages)],
            Shape::Direct => vec![Member::direct()],
            Shape::Set => vec![
                Member::fixed(BLOCK * unit, 256, 4),
                Member::heap().sizes(..=MIDDLING * unit),
                Member::direct(),
            ],
        }
    }

    /// The pool, with no members yet.
    pub fn builder(self, device: &Device) -> PoolBuilder {
        let builder = Pool::builder(device).fair(self.fair);
        if self.driver_limits { builder } else { builder.budget(self.room()) }
    }

    /// The member whose cached memory could serve a request.
    pub fn member(self, ask: Ask) -> Option<usize> {
        let size = ask.size(self.unit);
        match self.shape {
            _ if ask.dedicated => None,
            Shape::Direct => None,
            Shape::Set if size <= BLOCK * self.unit && ask.alignment <= 256 => Some(0),
            Shape::Set => (size <= MIDDLING * self.unit).then_some(1),
            _ => Some(0),
        }
    }

    /// Most requests to a fixed pool should be ones that it takes.
    pub fn aim(self, ask: Ask) -> Ask {
        match self.shape {
            Shape::Fixed if ask.units < 64 => Ask { units: ask.units.min(BLOCK), ..ask },
            _ => ask,
        }
    }
}

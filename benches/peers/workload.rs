//! The allocators under one interface, and the work that they are given.

use std::sync::Mutex;

use fencepool::backend::sim::Sim;
use fencepool::{Buffer, Device, Member, Pool, Queue};

pub const LIVE: usize = 1000;

pub trait Allocator: Sync {
    type Block: Send;
    fn alloc(&self, size: u64) -> Self::Block;
    fn free(&self, block: Self::Block);
}

impl Allocator for Queue {
    type Block = Buffer;

    #[inline(always)]
    fn alloc(&self, size: u64) -> Buffer {
        Queue::alloc(self, size).unwrap()
    }

    #[inline(always)]
    fn free(&self, buffer: Buffer) {
        Queue::free(self, buffer);
    }
}

/// `offset-allocator` behind a `std` mutex, in units of 256 bytes like the heap.
pub struct Offset(Mutex<offset_allocator::Allocator>);

impl Offset {
    pub fn new() -> Self {
        Self(Mutex::new(offset_allocator::Allocator::new(1 << 28)))
    }

    pub fn with_room_for(ranges: usize) -> Self {
        Self(Mutex::new(offset_allocator::Allocator::with_max_allocs(1 << 28, ranges as u32)))
    }
}

impl Allocator for Offset {
    type Block = offset_allocator::Allocation;

    #[inline(always)]
    fn alloc(&self, size: u64) -> Self::Block {
        self.0.lock().unwrap().allocate(size.div_ceil(256) as u32).unwrap()
    }

    #[inline(always)]
    fn free(&self, block: Self::Block) {
        self.0.lock().unwrap().free(block);
    }
}

/// A pool on a device that completes nothing, so that every death frontier stays pending.
pub fn pool(member: Member) -> Pool {
    pool_on(&Sim::new(), member)
}

pub fn pool_on(sim: &Sim, member: Member) -> Pool {
    Pool::builder(&Device::new(sim.clone())).member(member).build().unwrap()
}

/// Live blocks, of which one is freed at random and one allocated at each step.
pub struct Churn<'a, A: Allocator> {
    allocator: &'a A,
    live: Vec<Option<A::Block>>,
    /// Drawn beforehand, and too many for a branch predictor to learn.
    steps: Vec<(u32, u32)>,
    at: usize,
}

impl<'a, A: Allocator> Churn<'a, A> {
    /// Sizes are log-uniform from 256 B to 4 MiB.
    pub fn new(allocator: &'a A, live: usize) -> Self {
        Self::with_sizes(allocator, live, 22.0)
    }

    /// Sizes are log-uniform from 256 B to 2 to the power `top`.
    pub fn with_sizes(allocator: &'a A, live: usize, top: f64) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut step =
            || (random.u32(..live as u32), (8.0 + (top - 8.0) * random.f64()).exp2() as u32);
        let live: Vec<_> = (0..live).map(|_| Some(allocator.alloc(step().1.into()))).collect();
        let steps =
            (0..(256 * live.len()).next_power_of_two().min(1 << 22)).map(|_| step()).collect();
        Self { allocator, live, steps, at: 0 }
    }

    #[inline(always)]
    pub fn step(&mut self) {
        let allocator = self.allocator;
        self.step_with(|block| allocator.free(block));
    }

    #[inline(always)]
    pub fn step_with(&mut self, free: impl FnOnce(A::Block)) {
        self.at = (self.at + 1) & (self.steps.len() - 1);
        let (slot, size) = self.steps[self.at];
        let slot = &mut self.live[slot as usize];
        slot.take().map(free);
        *slot = Some(self.allocator.alloc(size.into()));
    }
}

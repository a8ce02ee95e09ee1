//! A pool on the host backend, and the calls on it that tell the oracle what they did.

mod memory;
mod owner;

use std::sync::Arc;

use fencepool::backend::{Completion, Memory};
use fencepool::{Buffer, Deadline, Device, Pool, PoolBuilder, Properties, Queue};
use fencepool::{Request, Reservation, Result};
use fencepool_testkit::drive::check_accounts;
use fencepool_testkit::op::{Setup, Shape};

use crate::explore::settle;
use memory::{Pages, Shared};
pub use owner::{Owner, Title};

/// The bytes of a unit.
pub const UNIT: u64 = 256;
/// The bytes of a page.
pub const PAGE: u64 = 16 * UNIT;

pub struct Stage {
    pub setup: Setup,
    pub pool: Pool,
    pub books: Shared,
}

/// A handle of a buffer. Dropping it drops that.
#[derive(Clone)]
pub struct Held {
    title: Arc<Title>,
    pub buffer: Buffer,
}

/// A heap with a budget of so many pages.
pub fn heap(pages: u64) -> Setup {
    Setup { shape: Shape::Pages, unit: UNIT, pages, ..Setup::decode([0; _]) }
}

/// Holds up a queue's later work, as a long kernel does, until the result is called.
pub fn stall(queue: &Queue) -> Completion {
    queue.stream().hold().expect("a host stream can be held")
}

/// Lets all run that can run without a stalled queue, and then that.
pub fn resume_last(stall: Completion) {
    settle();
    stall(Ok(()));
}

impl Stage {
    pub fn new(setup: Setup) -> Self {
        Self::with(setup, |builder| builder)
    }

    /// With settings that a `Setup` does not have.
    pub fn with(setup: Setup, adjust: impl FnOnce(PoolBuilder) -> PoolBuilder) -> Self {
        let (books, mut builder) = (Shared::new(setup), adjust(setup.builder(&Device::host())));
        for (number, member) in setup.members().into_iter().enumerate() {
            let memory = Pages { books: books.clone(), member: number, page: PAGE };
            builder = builder.member(member.memory(Arc::new(memory)));
        }
        Self { setup, pool: builder.build().expect("the setup is valid"), books }
    }

    pub fn queues<const N: usize>(&self) -> [Queue; N] {
        std::array::from_fn(|_| self.pool.queue().expect("the host has queues"))
    }

    /// Takes over a buffer that the pool has just given, of a size that needs no rounding.
    pub fn hold(&self, buffer: Buffer) -> Held {
        let size = buffer.len();
        self.hold_rounded(buffer, size, UNIT)
    }

    pub fn hold_rounded(&self, buffer: Buffer, size: u64, alignment: u64) -> Held {
        let title = match buffer.handle() {
            Ok(handle) => Title::transient(&self.books, handle, buffer.len()),
            Err(_) => {
                Title::granted(&self.books, buffer.address(), (buffer.len(), size), alignment)
            }
        };
        Held::new(title, buffer)
    }

    /// The same for a reservation. The title is to be dropped first.
    pub fn title(&self, reservation: &Reservation<'_>) -> Title {
        let size = reservation.size();
        Title::granted(&self.books, reservation.address(), (size, size), UNIT)
    }

    /// Allocates, and runs a kernel on the memory.
    pub fn alloc(&self, queue: &Queue, request: impl Into<Request>) -> Held {
        let held = self.hold(queue.alloc(request).expect("there is room"));
        held.kernel(queue);
        held
    }

    /// The same in the queue's order.
    pub fn transient(&self, queue: &Queue, request: impl Into<Request>) -> Held {
        let held = self.hold(queue.alloc_transient(request).expect("the request is valid"));
        held.kernel(queue);
        held
    }

    /// Wraps a page, which the oracle counts as the pool's until it has gone back to its owner.
    pub fn wrap(&self, queue: &Queue) -> Held {
        let memory = Pages { books: self.books.clone(), member: usize::MAX, page: PAGE };
        let slab = memory.allocate(PAGE).expect("there is room");
        // SAFETY: the slab is that memory's, and the library says that nothing touches it.
        let release = move |ended: Result<()>| ended.and(unsafe { memory.release(slab) }).unwrap();
        // SAFETY: only the buffer touches the slab, which lasts until `release`.
        self.hold(unsafe { queue.wrap(slab, Properties::SHARED, release) }.unwrap())
    }

    /// Ends a scenario whose memory has all been released, and in which nothing has failed.
    pub fn finish(self) {
        self.audit(false);
        self.pool.close(Deadline::NEVER).expect("nothing has failed");
        assert_eq!(self.books.lock().oracle.committed(), 0, "a closed pool kept memory");
    }

    /// Promise 8. No transient buffer may be live.
    pub fn audit(&self, troubled: bool) {
        settle();
        let stats = self.pool.stats();
        check_accounts(&self.books.lock().oracle, &stats, troubled);
    }
}

impl Owner {
    /// Enqueues work that has only the address, so that the library does not know of it.
    pub fn kernel(self: &Arc<Self>, queue: &Queue) -> Result<()> {
        self.enqueue(false, |work| queue.submit([], |[]| work.run()))
    }
}

impl Held {
    pub fn new(title: Title, buffer: Buffer) -> Self {
        Self { title: Arc::new(title), buffer }
    }

    pub fn owner(&self) -> &Arc<Owner> {
        &self.title.0
    }

    pub fn kernel(&self, queue: &Queue) {
        self.owner().kernel(queue).expect("the queue has not failed");
    }

    pub fn closure(&self, queue: &Queue) -> Result<()> {
        self.owner().enqueue(true, |work| queue.submit([&self.buffer], |[it]| work.run_on(it)))
    }

    pub fn on_host(&self, deadline: Deadline) -> Result<()> {
        let work = self.owner().on_host();
        self.buffer.with_bytes(deadline, |bytes| work.run_on(bytes))
    }

    /// The buffer, for a call that frees it.
    pub fn give_up(self) -> Buffer {
        drop(self.title);
        self.buffer
    }
}

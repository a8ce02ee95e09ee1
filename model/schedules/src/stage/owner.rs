//! One allocation, and the work that touches it.
//!
//! Each piece of work has a lane of its own in the oracle, which is done when the work has run. As it
//! runs, it asks the oracle whether the earlier owners' work has, and stamps the bytes. Stamps alone
//! guard a transient buffer, since the oracle cannot be told when that gets its memory.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use fencepool::{Handle, Result};
use fencepool_testkit::oracle::{Clock, Lane, join};

use super::UNIT;
use super::memory::{Shared, pointer};
use crate::explore::{narrate, step};

enum Place {
    Known(u64),
    Transient(Handle),
}

#[derive(Default)]
struct State {
    is_stamped: bool,
    /// A closure or the host has the bytes.
    is_lent: bool,
    /// The work that has been enqueued: all of it, and the closures.
    enqueued: Clock,
    closures: Clock,
}

pub struct Owner {
    books: Shared,
    place: Place,
    len: u64,
    stamp: u8,
    earlier: Clock,
    state: Mutex<State>,
}

/// Shared by an allocation's handles. Each drops its own ahead of its buffer, so that the oracle
/// hears of the release before the pool does.
pub struct Title(pub Arc<Owner>);

impl Drop for Title {
    fn drop(&mut self) {
        if let Place::Known(address) = self.0.place {
            narrate(format_args!("released {address}"));
            self.0.books.lock().oracle.release(address);
        }
    }
}

impl Title {
    /// The pool has handed out `size` bytes, of which `len` were asked for.
    pub fn granted(books: &Shared, address: u64, (len, size): (u64, u64), alignment: u64) -> Self {
        narrate(format_args!("granted {address}..{}", address + size));
        let mut open = books.lock();
        open.oracle.grant(address..address + size, alignment);
        let earlier = open.oracle.earlier(address).clone();
        drop(open);
        Self::new(books, Place::Known(address), len, earlier)
    }

    pub fn transient(books: &Shared, handle: Handle, len: u64) -> Self {
        Self::new(books, Place::Transient(handle), len, Clock::new())
    }

    fn new(books: &Shared, place: Place, len: u64, earlier: Clock) -> Self {
        let (stamp, state) = ((serial(books) % 255 + 1) as u8, Mutex::default());
        Self(Arc::new(Owner { books: books.clone(), place, len, stamp, earlier, state }))
    }
}

fn serial(books: &Shared) -> usize {
    let mut books = books.lock();
    books.serial += 1;
    books.serial
}

/// Work that has not run yet.
pub struct Work {
    owner: Arc<Owner>,
    itself: Clock,
    /// What the library promises to run ahead of it, apart from the earlier owners' work.
    after: Clock,
}

impl Owner {
    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.try_lock().expect("no thread is switched away from under this lock")
    }

    /// Has `enqueue` put work on a queue. A closure comes after the closures before it.
    pub fn enqueue(
        self: &Arc<Self>,
        is_closure: bool,
        enqueue: impl FnOnce(Work) -> Result<()>,
    ) -> Result<()> {
        let itself = Clock::from([(Lane::Stream(serial(&self.books)), 1)]);
        let after = if is_closure { self.state().closures.clone() } else { Clock::new() };
        enqueue(Work { owner: self.clone(), itself: itself.clone(), after })?;
        if let Place::Known(address) = self.place {
            self.books.lock().oracle.touch(address, &itself);
        }
        join(&mut self.state().enqueued, &itself);
        if is_closure {
            join(&mut self.state().closures, &itself);
        }
        Ok(())
    }

    /// The host's access, which comes after all the work so far.
    pub fn on_host(self: &Arc<Self>) -> Work {
        Work { owner: self.clone(), itself: Clock::new(), after: self.state().enqueued.clone() }
    }

    /// The first byte, as a kernel finds it.
    fn first(&self) -> NonNull<u8> {
        pointer(match &self.place {
            Place::Known(address) => *address,
            Place::Transient(handle) => {
                let cell = std::ptr::with_exposed_provenance(handle.address() as usize);
                // SAFETY: on the host backend, the cell's address is a pointer to two words. That
                // the library keeps them for this work is part of what is being checked.
                let [address, generation]: [u64; 2] = unsafe { std::ptr::read_unaligned(cell) };
                assert_eq!(generation, handle.generation(), "a handle was recycled under its work");
                assert_ne!(address, 0, "work ran ahead of its transient allocation");
                address
            }
        })
    }

    fn stamp(&self, first: NonNull<u8>) {
        let was_stamped = std::mem::replace(&mut self.state().is_stamped, true);
        for offset in (0..self.len).step_by(UNIT as usize) {
            // SAFETY: the byte is in a mapping that lasts, and only one thread runs at a time.
            let old = unsafe { first.add(offset as usize).replace(self.stamp) };
            assert!(!was_stamped || old == self.stamp, "promise 2: another owner wrote the bytes");
        }
    }
}

impl Work {
    /// Runs it as a kernel, which may run beside others.
    pub fn run(self) {
        let (owner, oracle) = (&self.owner, &self.owner.books);
        let has_run = |work| oracle.lock().oracle.is_safe(work, None);
        assert!(has_run(&owner.earlier), "promise 2: work ran ahead of an earlier owner's");
        assert!(has_run(&self.after), "promise 9: bytes were lent ahead of an earlier use");
        owner.stamp(owner.first());
        step();
        owner.stamp(owner.first());
        join(&mut oracle.lock().oracle.done, &self.itself);
    }

    /// Runs it with bytes that the library has lent, and so nobody else may have.
    pub fn run_on(self, bytes: &mut [u8]) {
        let owner = self.owner.clone();
        assert_eq!(bytes.as_mut_ptr(), owner.first().as_ptr(), "the bytes are not the buffer's");
        let was_lent = std::mem::replace(&mut owner.state().is_lent, true);
        assert!(!was_lent, "promise 9: the bytes are lent twice");
        self.run();
        owner.state().is_lent = false;
    }
}

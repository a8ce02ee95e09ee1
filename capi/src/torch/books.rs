//! The streams and tensors of the process, behind one lock that no driver call is made under.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{Arc, LazyLock, Mutex, MutexGuard};

use fencepool::{Buffer, Event, Queue, Reservation, Result};
use rustc_hash::FxHashMap;

use super::card::Card;
use super::held::Fence;
use super::lock;
use crate::status::invalid;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Key {
    /// The default stream of a device.
    Default(c_int),
    Handle(usize),
}

impl Key {
    pub fn new(device: c_int, stream: *mut c_void) -> Self {
        match stream.expose_provenance() {
            0 | 1 => Self::Default(device),
            handle => Self::Handle(handle),
        }
    }

    pub fn handle(self) -> *mut c_void {
        match self {
            Self::Default(_) => ptr::null_mut(),
            Self::Handle(handle) => ptr::with_exposed_provenance_mut(handle),
        }
    }
}

/// A stream's queue.
#[derive(Clone)]
pub struct Link {
    pub card: &'static Card,
    pub queue: Arc<Queue>,
    /// The stream may be destroyed at any time, so the pool must not record on it. The queue is then
    /// on a stream of our own, which follows the real one at moments when that is known to be alive.
    pub external: bool,
}

pub struct KnownStream {
    pub link: Link,
    /// When another stream last had the chance to be ordered after this one.
    pub exposed_at: u64,
    /// When its queue last recorded.
    pub closed_at: u64,
    /// Of the last external stream that allocated under this handle.
    pub id: Option<u64>,
    /// Oldest first. See [`super::held`].
    pub held: Vec<Tensor>,
}

pub struct Tensor {
    pub buffer: Buffer,
    pub card: &'static Card,
    pub home: Key,
    /// When it was allocated, and later when it was freed.
    pub at: u64,
    /// The external streams that `record_stream` named.
    pub visitors: Vec<Key>,
}

#[derive(Default)]
pub struct Books {
    /// Counts allocations and frees. Every time in here is a value of it.
    pub clock: u64,
    pub streams: BTreeMap<Key, KnownStream>,
    /// The handles that stay valid until they are forgotten. Every other stream is external.
    pub lasting: BTreeSet<usize>,
    pub has_seen_external: bool,
    /// By address.
    pub tensors: FxHashMap<u64, Tensor>,
    /// What each of PyTorch's events stands for, by its handle.
    pub events: FxHashMap<usize, Event>,
    /// The graph captures under way.
    pub captures: usize,
    /// What was freed during them.
    pub deferred: Vec<Tensor>,
    pub fence: Option<Fence>,
    /// What PyTorch's private pools have, by address.
    pub segments: FxHashMap<u64, Reservation<'static>>,
    /// What they gave back, with the device and the time. Any stream may still be using it.
    pub returned: Vec<(c_int, u64, Reservation<'static>)>,
}

pub fn books() -> MutexGuard<'static, Books> {
    static BOOKS: LazyLock<Mutex<Books>> = LazyLock::new(Mutex::default);
    lock(&BOOKS)
}

impl Books {
    pub fn tick(&mut self) -> u64 {
        self.clock += 1;
        self.clock
    }

    pub fn is_lasting(&self, key: Key) -> bool {
        match key {
            Key::Default(_) => true,
            Key::Handle(handle) => self.lasting.contains(&handle),
        }
    }
}

/// The queue of a stream, which is made at its first use. `device` is any that may be opened.
///
/// # Safety
///
/// The stream is alive.
pub unsafe fn link(device: c_int, key: Key) -> Result<Link> {
    let lasting = {
        let books = books();
        match books.streams.get(&key) {
            Some(known) => return Ok(known.link.clone()),
            None => books.is_lasting(key),
        }
    };
    let link = match key {
        Key::Default(device) => {
            let card = Card::open(device)?;
            Link { card, queue: card.default.clone(), external: false }
        }
        Key::Handle(2) => {
            return Err(invalid("the per-thread default stream cannot be used: create a stream"));
        }
        // SAFETY: the stream is alive now, for the query of its device. Only a lasting stream is
        // borrowed, and that outlives its queue.
        Key::Handle(_) => unsafe {
            let card = Card::open(Card::open(device)?.context.device_of(key.handle())?)?;
            let queue = match lasting {
                true => card.pool.queue_on(card.cuda.borrow_stream(key.handle())?)?,
                false => card.pool.queue()?,
            };
            Link { card, queue: Arc::new(queue), external: !lasting }
        },
    };
    // If another thread got here first, `link` is dropped after the lock.
    let mut books = books();
    books.has_seen_external |= link.external;
    let new = || KnownStream {
        link: link.clone(),
        exposed_at: 0,
        closed_at: 0,
        id: None,
        held: Vec::new(),
    };
    Ok(books.streams.entry(key).or_insert_with(new).link.clone())
}

impl Link {
    /// Brings the queue of an external stream up to date with it.
    ///
    /// # Safety
    ///
    /// The stream is alive, and `key` names it.
    pub unsafe fn catch_up(&self, key: Key) -> Result<()> {
        // SAFETY: `key` names a live stream, and `link` chose the card by that stream's device.
        if self.external { unsafe { self.card.follow(&self.queue, key.handle()) } } else { Ok(()) }
    }

    /// Marks the queue's work so far, unless somebody is capturing its stream.
    pub fn record(&self, key: Key) -> Result<Event> {
        // SAFETY: a stream that is not external outlives its queue.
        if !self.external && unsafe { self.card.context.is_capturing(key.handle())? } {
            return Err(invalid("the stream is being captured"));
        }
        self.queue.record()
    }
}

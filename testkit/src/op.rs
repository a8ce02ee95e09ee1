//! The operations that property tests, the fault sweep and the fuzzers are made of.
//!
//! Any [`WIDTH`] bytes are an operation, so a fuzzer's every mutation means something. A number that
//! names a queue, a buffer or the like is taken modulo how many there are.

use fencepool::{Deadline, DeviceWait, Request};

pub use crate::setup::{BLOCK, Setup, Shape};

/// The bytes of a [`Setup`], and of each [`Op`].
pub const WIDTH: usize = 5;

/// How a request waits for room.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Manner {
    /// It does not.
    AtOnce,
    /// Its thread sleeps.
    Blocking,
    /// It is a future.
    Awaited,
    /// Its queue is parked.
    Transient,
}

/// A request, in units that the [`Setup`] gives a size.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields are those of a request")]
pub struct Ask {
    pub units: u64,
    /// Takes a little off the size, so that it is no multiple of anything.
    pub ragged: bool,
    pub alignment: u64,
    pub device_wait: Option<DeviceWait>,
    pub growth: bool,
    pub dedicated: bool,
    pub work: Option<u32>,
    pub pending_only: bool,
    /// A driver that cannot wait in this way does not wait.
    pub manner: Manner,
}

impl Ask {
    fn decode(size: u8, options: u8, rare: u8) -> Self {
        let waits = [DeviceWait::Never, DeviceWait::AfterGrowth, DeviceWait::BeforeGrowth];
        let manners = [Manner::AtOnce, Manner::Blocking, Manner::Awaited, Manner::Transient];
        let units = u64::from(size % 32);
        Self {
            units: [units % 4 + 1, units % 8 + 1, units + 1, units * 4][usize::from(size / 64)],
            ragged: size & 32 != 0,
            alignment: 1 << if options & 12 == 12 { options / 16 + 6 } else { 0 },
            device_wait: waits.get(usize::from(options % 4)).copied(),
            growth: rare % 8 != 7,
            dedicated: rare % 16 == 14,
            work: (rare >= 224).then_some(u32::from(rare % 5)),
            pending_only: options & 28 == 4,
            manner: manners[usize::from(rare / 16 % 4)],
        }
    }

    /// A request with no options.
    pub fn plain(units: u64) -> Self {
        Self { units, ..Self::decode(0, 3, 0) }
    }

    /// Whether `acquire` may answer with memory that needs a wait.
    pub fn allows_wait(self) -> bool {
        self.device_wait.is_some_and(|when| when != DeviceWait::Never)
    }

    /// The bytes asked for.
    pub fn size(self, unit: u64) -> u64 {
        (self.units * unit).saturating_sub(u64::from(self.ragged) * (unit / 2 + 3).min(unit - 1))
    }

    /// A request that never sleeps.
    pub fn request(self, unit: u64) -> Request {
        let request = Request::new(self.size(unit)).deadline(Deadline::NOW);
        let request = request.pending_only(self.pending_only);
        let request = request.alignment(self.alignment).growth(self.growth);
        let request = self.device_wait.map_or(request, |when| request.device_wait(when));
        self.work.map_or(request, |steps| request.work(steps)).dedicated(self.dedicated)
    }
}

/// The ways to give up a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exit {
    /// `Queue::free`.
    Free,
    /// Dropping it.
    Drop,
    /// Dropping it while a view lives, and then freeing the view.
    View,
    /// By pointer.
    Raw,
    /// With a wait list that is all that covers some work on another queue.
    After,
}

/// The ways to reach a buffer's bytes. Where there are none, each is a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Touch {
    /// Work that has only the address, as a kernel does.
    Kernel,
    /// `Queue::submit`.
    Closure,
    /// `Buffer::with_bytes`.
    Host,
}

/// One step.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the fields say what the step is done to")]
pub enum Op {
    /// A queue allocates, with a wait list if there is an event.
    Alloc { queue: u8, ask: Ask, after: Option<u8> },
    /// A queue allocates several blocks.
    AllocMany { queue: u8, count: u8 },
    /// A queue allocates and frees over and over.
    Churn { queue: u8, ask: Ask },
    /// A queue, or the host, works on a buffer.
    Launch { queue: u8, buffer: u8, touch: Touch },
    /// A queue runs a last kernel on a buffer, and gives it up.
    Free { queue: u8, buffer: u8, exit: Exit },
    /// A reservation is asked for, with a queue's frontier or with none.
    Acquire { queue: Option<u8>, ask: Ask },
    /// Work on a queue is added to a reservation's frontier.
    UseUntil { queue: u8, reservation: u8 },
    /// A reservation is released after a queue's work, or unused.
    Release { queue: Option<u8>, reservation: u8 },
    /// A reservation becomes a buffer, for good or for one kernel.
    Adopt { queue: u8, reservation: u8, borrow: bool },
    /// A queue records an event.
    Record { queue: u8 },
    /// A queue waits for an event.
    Wait { queue: u8, event: u8 },
    /// A queue starts a kernel that lasts until it is resumed.
    Stall { queue: u8 },
    /// One such kernel ends.
    Resume { stall: u8 },
    /// The device finishes a queue's work.
    Complete { queue: u8 },
    /// The device finishes all work, and the pool is told.
    Settle,
    /// A queue is dropped, and a new one takes its place.
    Replace { queue: u8 },
    /// `Pool::trim`.
    Trim { units: u8 },
    /// `Pool::reserve`.
    Reserve { units: u8 },
    /// `Pool::set_budget`.
    SetBudget { units: u8 },
    /// The accounts are checked.
    Audit,
    /// A request starts to observe the notification, as one that is about to sleep does.
    Observe { ask: Ask },
    /// The driver fails the call that comes after this many.
    Fault { after: u16, out_of_memory: bool },
    /// The device fails a queue's work.
    Fail { queue: u8 },
    /// The host or a queue signals a semaphore, `ahead` of its value.
    Signal { queue: Option<u8>, semaphore: u8, ahead: u8 },
    /// A queue waits for a semaphore.
    WaitFor { queue: u8, semaphore: u8, ahead: u8 },
    /// A reservation is released at a semaphore's value.
    ReleaseAt { reservation: u8, semaphore: u8, ahead: u8 },
    /// The host starts to wait for a semaphore, with a callback or a future.
    Listen { semaphore: u8, ahead: u8, future: bool },
    /// Such a wait is cancelled.
    Cancel { listener: u8 },
    /// Both semaphores are waited for as a list.
    WaitList { ahead: [u8; 2] },
    /// A semaphore is failed, or dropped for a new one.
    End { semaphore: u8, fail: bool },
}

impl Op {
    /// Where `setup` rules an operation out, another stands in.
    pub fn decode(bytes: [u8; WIDTH], setup: Setup) -> Self {
        const EXITS: [Exit; 8] = {
            use Exit::*;
            [Free, Free, Free, Drop, Drop, View, Raw, After]
        };
        const TOUCHES: [Touch; 3] = [Touch::Kernel, Touch::Closure, Touch::Host];
        let [code, queue, a, b, c] = bytes;
        let (ask, maybe) = (Ask::decode(a, b, c), (queue < 192).then_some(queue));
        match code % 80 {
            0..=2 => Self::Launch { queue, buffer: a, touch: TOUCHES[usize::from(b % 3)] },
            3..=13 => Self::Free { queue, buffer: a, exit: EXITS[usize::from(b % 8)] },
            14..=17 => Self::Acquire { queue: maybe, ask },
            18 => Self::UseUntil { queue, reservation: a },
            19..=21 => Self::Release { queue: maybe, reservation: a },
            22 => Self::Adopt { queue, reservation: a, borrow: b % 2 == 1 },
            23..=25 => Self::Record { queue },
            26..=28 => Self::Wait { queue, event: a },
            29 => Self::Stall { queue },
            30 => Self::Resume { stall: a },
            31..=33 => Self::Complete { queue },
            34 => Self::Settle,
            35 if a < 16 => Self::Churn { queue, ask: Ask::decode(b, 3, 0) },
            35 => Self::Replace { queue },
            36 => Self::Trim { units: a },
            37 if b < 128 => Self::Reserve { units: a },
            37 => Self::SetBudget { units: a },
            38 => Self::Audit,
            39 | 40 => Self::Observe { ask },
            41 => Self::AllocMany { queue, count: a % 5 },
            56 if setup.faults => Self::Fault { after: (a % 16).into(), out_of_memory: b < 128 },
            57 if setup.faults && a < 128 => Self::Fail { queue },
            58..=63 if setup.semaphores => {
                Self::Signal { queue: maybe, semaphore: a, ahead: b % 5 }
            }
            64..=67 if setup.semaphores => Self::WaitFor { queue, semaphore: a, ahead: b % 4 },
            68..=70 if setup.semaphores => {
                Self::ReleaseAt { reservation: c, semaphore: a, ahead: b % 4 }
            }
            71..=73 if setup.semaphores => {
                Self::Listen { semaphore: a, ahead: b % 4, future: c % 2 == 1 }
            }
            74 if setup.semaphores => Self::Cancel { listener: a },
            75 if setup.semaphores => Self::WaitList { ahead: [a % 2, b % 2] },
            76 if setup.semaphores => Self::End { semaphore: a, fail: setup.faults && b < 128 },
            58..=67 => Self::Free { queue, buffer: a, exit: Exit::Free },
            _ => Self::Alloc { queue, ask, after: (queue >= 224).then_some(queue / 4) },
        }
    }
}

/// A setup, which `adjust` may change, and the operations after it.
pub fn decode(bytes: &[u8], adjust: impl FnOnce(Setup) -> Setup) -> (Setup, Vec<Op>) {
    let mut records = bytes.as_chunks::<WIDTH>().0.iter().copied();
    let setup = adjust(Setup::decode(records.next().unwrap_or_default()));
    (setup, records.map(|record| Op::decode(record, setup)).collect())
}

//! A device that checks how a pool uses it, for the models of whole pools.
//!
//! Its books are behind `std`'s mutex, so they order no thread. As in a driver, each stream has a
//! lock, which loom sees. It fails a model if:
//!
//! - two owners hold a granule, or the second is not ordered after the first (promise 1);
//! - a kernel, the host or the driver gets a granule ahead of the last kernel on it (promise 2);
//! - more is committed than the budget (promise 3);
//! - a marker is used before it has been recorded.

use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};

use fencepool::backend::{Backend, Completion, Marker, Memory, Slab, Stream};
use fencepool::internals::shim;
use fencepool::{Buffer, Deadline, Device, Error, ErrorKind, Frontier, Member, Pool, PoolBuilder};
use fencepool::{Properties, Queue, Request, Reservation, Result, SlabPolicy};

use crate::harness::{Cell, reach};

/// The size of a granule, a page and a block.
pub const UNIT: u64 = 256;
const STREAMS: usize = 3;

/// For each stream, a count of kernels.
type Clock = [u64; STREAMS];

#[derive(Default)]
struct Granule {
    /// 1 while a buffer or a reservation holds it.
    owner: Cell,
    bytes: Cell,
    last_kernel: Clock,
}

#[derive(Default)]
struct Books {
    granules: BTreeMap<u64, Granule>,
    next_address: u64,
    budget: u64,
    /// How many commits succeed before one is refused.
    refuse_after: Option<u32>,
    /// For each stream, the kernels that its next one runs after.
    enqueued: Vec<Clock>,
    done: Clock,
    failed: [bool; STREAMS],
    awaited: Vec<(Clock, Completion)>,
}

fn covers(one: &Clock, other: &Clock) -> bool {
    one.iter().zip(other).all(|(one, other)| one >= other)
}

impl Books {
    /// `None` while the work is under way.
    fn outcome(&self, work: &Clock) -> Option<Result<()>> {
        let lost = (0..STREAMS).any(|at| self.failed[at] && work[at] > self.done[at]);
        let failure = lost.then(|| Err(Error::new(ErrorKind::Failed, "the kernel crashed")));
        failure.or(covers(&self.done, work).then_some(Ok(())))
    }

    fn each(&mut self, address: u64, size: u64, mut visit: impl FnMut(&mut Granule, &Clock)) {
        for address in (address..address + size).step_by(UNIT as usize) {
            let granule = self.granules.get_mut(&address);
            visit(granule.expect("the memory is not committed"), &self.done);
        }
    }

    fn set_owner(&mut self, address: u64, size: u64, owned: bool) {
        self.each(address, size, |granule, _| {
            assert_ne!(granule.owner.get(), u64::from(owned), "a granule has two owners");
            granule.owner.set(owned.into());
        });
    }

    fn own_on_host(&mut self, address: u64, size: u64) {
        self.set_owner(address, size, true);
        self.each(address, size, |granule, done| {
            assert!(covers(done, &granule.last_kernel), "a kernel may still touch the memory");
            granule.bytes.set(1);
        });
    }

    fn place(&mut self, size: u64) -> Slab {
        self.next_address += 1 << 20;
        Slab::new(self.next_address, size).with_address(self.next_address)
    }

    fn commit(&mut self, address: u64, size: u64) -> Result<()> {
        let left = self.refuse_after;
        self.refuse_after = left.and_then(|left| left.checked_sub(1));
        if left == Some(0) {
            reach("the driver refused");
            return Err(Error::new(ErrorKind::OutOfMemory, "the device is full"));
        }
        for address in (address..address + size).step_by(UNIT as usize) {
            assert!(self.granules.insert(address, Granule::default()).is_none());
        }
        assert!(self.granules.len() as u64 * UNIT <= self.budget, "the pool passed its budget");
        Ok(())
    }

    fn decommit(&mut self, address: u64, size: u64) -> Result<()> {
        self.own_on_host(address, size);
        self.granules.retain(|at, _| !(address..address + size).contains(at));
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct Rig(Arc<Mutex<Books>>);

/// A heap whose slabs are as large as its requests.
pub fn slabs() -> Member {
    Member::heap().slabs(SlabPolicy::new())
}

/// A request that does not block.
pub fn at_once(units: u64) -> Request {
    Request::new(units * UNIT).deadline(Deadline::NOW)
}

impl Rig {
    /// A pool of one member, with a budget of so many units.
    pub fn new(member: Member, units: u64) -> (Self, Pool) {
        let (rig, builder) = Self::builder(member, units);
        (rig, builder.build().unwrap())
    }

    pub fn builder(member: Member, units: u64) -> (Self, PoolBuilder) {
        let rig = Self::default();
        rig.allow(units);
        let builder = Pool::builder(&Device::new(rig.clone()));
        (rig, builder.budget(units * UNIT).member(member))
    }

    fn books(&self) -> MutexGuard<'_, Books> {
        self.0.lock().unwrap()
    }

    pub fn allow(&self, units: u64) {
        self.books().budget = units * UNIT;
    }

    pub fn refuse_commit_after(&self, commits: u32) {
        self.books().refuse_after = Some(commits);
    }

    pub fn committed_units(&self) -> u64 {
        self.books().granules.len() as u64
    }

    /// Allocates for the host, which writes the memory.
    pub fn allocate<'p>(&self, pool: &'p Pool, request: impl Into<Request>) -> Result<Held<'p>> {
        Ok(self.hold(pool.allocate(request, &Frontier::new())?))
    }

    pub fn hold<'p>(&self, reservation: Reservation<'p>) -> Held<'p> {
        let (address, size) = (reservation.address(), reservation.size());
        self.books().own_on_host(address, size);
        Owned { rig: self.clone(), address, size, memory: reservation }
    }

    /// Allocates on a queue, and enqueues a kernel that uses the memory.
    pub fn alloc(&self, queue: &Queue, request: impl Into<Request>) -> Result<Owned<Buffer>> {
        let buffer = queue.alloc(request)?;
        let (address, size) = (buffer.address(), buffer.len());
        self.books().set_owner(address, size, true);
        self.kernel(queue, &buffer);
        Ok(Owned { rig: self.clone(), address, size, memory: buffer })
    }

    pub fn kernel(&self, queue: &Queue, buffer: &Buffer) {
        let lane = Lane::of(queue);
        let (_driver, mut books) = (lane.lock.lock(), self.books());
        books.enqueued[lane.number][lane.number] += 1;
        let now = books.enqueued[lane.number];
        books.each(buffer.address(), buffer.len(), |granule, done| {
            let safe = std::array::from_fn(|at| now[at].max(done[at]));
            assert!(covers(&safe, &granule.last_kernel), "two kernels race on the memory");
            granule.last_kernel = now;
        });
    }

    /// Runs the kernels of a queue that waits for no other.
    pub fn complete(&self, queue: &Queue) {
        self.end(queue, |books, number| {
            let before = books.done[number];
            books.done[number] = books.enqueued[number][number];
            let used = books.granules.values().filter(|it| it.last_kernel[number] > before);
            used.for_each(|granule| granule.bytes.set(2));
        });
    }

    pub fn fail(&self, queue: &Queue) {
        self.end(queue, |books, number| books.failed[number] = true);
    }

    fn end(&self, queue: &Queue, change: impl FnOnce(&mut Books, usize)) {
        let lane = Lane::of(queue);
        let (driver, mut books) = (lane.lock.lock(), self.books());
        change(&mut books, lane.number);
        drop((books, driver));
        self.call_back();
    }

    fn call_back(&self) {
        let mut books = self.books();
        let awaited = std::mem::take(&mut books.awaited).into_iter();
        let (due, rest): (Vec<_>, _) = awaited.partition(|(work, _)| books.outcome(work).is_some());
        books.awaited = rest;
        let results: Vec<_> = due.iter().filter_map(|(work, _)| books.outcome(work)).collect();
        drop(books);
        due.into_iter().zip(results).for_each(|((_, done), result)| done(result));
    }

    /// Ends a model whose memory has all been released: the accounts balance (promise 8), and with
    /// the device idle, closing the pool gives everything back.
    pub fn finish(&self, pool: &Pool) {
        let stats = pool.stats();
        assert_eq!(stats.committed_bytes, self.committed_units() * UNIT);
        assert_eq!((stats.reserved_bytes, stats.free_bytes), (0, stats.committed_bytes));
        self.books().done = [u64::MAX; STREAMS];
        self.call_back();
        pool.close(Deadline::NOW).unwrap();
        assert_eq!(self.committed_units(), 0);
    }
}

/// Memory that the books know the owner of, until just ahead of its release.
pub struct Owned<T> {
    rig: Rig,
    address: u64,
    size: u64,
    pub memory: T,
}

impl<T> Owned<T> {
    /// Promise 6: a release does not wait.
    pub fn release(self) {
        shim::execution::without_waiting(|| drop(self));
    }
}

pub type Held<'p> = Owned<Reservation<'p>>;

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        self.rig.books().set_owner(self.address, self.size, false);
    }
}

impl std::fmt::Debug for Rig {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Rig")
    }
}

// SAFETY: there is no memory to touch, and a marker completes only after its kernels.
unsafe impl Backend for Rig {
    fn memory(&self, _wanted: Properties) -> Result<Arc<dyn Memory>> {
        Ok(Arc::new(self.clone()))
    }

    fn stream(&self) -> Result<Arc<dyn Stream>> {
        let mut books = self.books();
        books.enqueued.push(Clock::default());
        let number = books.enqueued.len() - 1;
        Ok(Arc::new(Lane { rig: self.clone(), number, lock: Arc::default() }))
    }
}

// SAFETY: no address is given out twice.
unsafe impl Memory for Rig {
    fn properties(&self) -> Properties {
        Properties::DEVICE
    }

    fn allocate(&self, size: u64) -> Result<Slab> {
        let mut books = self.books();
        let slab = books.place(size);
        books.commit(slab.handle(), size).map(|()| slab)
    }

    unsafe fn release(&self, slab: Slab) -> Result<()> {
        self.books().decommit(slab.handle(), slab.size())
    }

    fn page_size(&self) -> Option<u64> {
        Some(UNIT)
    }

    fn reserve(&self, size: u64) -> Result<Slab> {
        Ok(self.books().place(size))
    }

    unsafe fn commit(&self, range: &Slab, offset: u64) -> Result<()> {
        self.books().commit(range.handle() + offset, UNIT)
    }

    unsafe fn decommit(&self, range: &Slab, offset: u64) -> Result<()> {
        self.books().decommit(range.handle() + offset, UNIT)
    }

    unsafe fn unreserve(&self, _range: Slab) -> Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct Lane {
    rig: Rig,
    number: usize,
    lock: Arc<shim::Mutex<()>>,
}

impl Lane {
    fn of(queue: &Queue) -> &Self {
        (queue.stream() as &dyn Any).downcast_ref().unwrap()
    }
}

#[derive(Debug)]
struct Mark {
    lane: Lane,
    work: Mutex<Option<Clock>>,
}

impl Mark {
    fn of(marker: &dyn Marker) -> &Self {
        (marker as &dyn Any).downcast_ref().unwrap()
    }

    fn work(&self) -> Clock {
        self.work.lock().unwrap().expect("the marker has not been recorded")
    }
}

// SAFETY: the stream's lock orders its calls.
unsafe impl Stream for Lane {
    fn marker(&self) -> Result<Arc<dyn Marker>> {
        Ok(Arc::new(Mark { lane: self.clone(), work: Mutex::default() }))
    }

    fn record(&self, marker: &dyn Marker) -> Result<()> {
        let _driver = self.lock.lock();
        *Mark::of(marker).work.lock().unwrap() = Some(self.rig.books().enqueued[self.number]);
        Ok(())
    }

    fn wait(&self, marker: &dyn Marker) -> Result<()> {
        let (_driver, work) = (self.lock.lock(), Mark::of(marker).work());
        let now = &mut self.rig.books().enqueued[self.number];
        *now = std::array::from_fn(|at| now[at].max(work[at]));
        Ok(())
    }
}

// SAFETY: kernels run under the stream's lock, which a report takes too.
unsafe impl Marker for Mark {
    fn query(&self) -> Result<bool> {
        let _driver = self.lane.lock.lock();
        self.lane.rig.books().outcome(&self.work()).transpose().map(|ended| ended.is_some())
    }

    fn notify(self: Arc<Self>, done: Completion) {
        let (driver, mut books) = (self.lane.lock.lock(), self.lane.rig.books());
        match books.outcome(&self.work()) {
            Some(result) => {
                drop((books, driver));
                done(result);
            }
            None => books.awaited.push((self.work(), done)),
        }
    }
}

//! The simulated device, watched through its log. Nothing here asks the pool anything.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use fencepool::backend::Marker;
use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Error, ErrorKind, Queue};

use super::epochs::Epochs;
use crate::op::Setup;
use crate::oracle::{Chunk, Clock, Lane, Oracle, join};

const UNRECORDED: &str = "a marker that was never recorded reads as complete";

pub fn injected(kind: ErrorKind) -> Error {
    Error::new(kind, "injected")
}

fn range_of(ranges: &[u64], address: u64) -> u64 {
    *ranges.iter().rfind(|&&start| start <= address).expect("a page is in a virtual range")
}

#[derive(Default)]
struct Faults {
    /// How many more calls pass, and how the next one fails.
    next: Option<(u16, ErrorKind)>,
    /// The calls are the test's own.
    exempt: bool,
    /// The calls that have been failed.
    fired: Vec<Call>,
}

type Kernel = (Clock, Arc<dyn Marker>);

pub struct Watched {
    pub sim: Sim,
    pub oracle: Oracle,
    pub epochs: Epochs,
    /// How many times memory has been committed, and a stream made to wait.
    pub commits: u64,
    pub waits: u64,
    /// How many pages have moved.
    pub moved: u64,
    /// Whether the pool has gathered pages to move. Each run of them gets one frontier.
    pub has_gathered: bool,
    /// How many calls on streams and markers have been failed.
    pub stream_faults: u64,
    /// The member that memory committed from now on belongs to.
    pub member: Option<usize>,
    faults: Arc<Mutex<Faults>>,
    /// How many of the failed calls the oracle has heard of.
    faults_read: usize,
    markers: BTreeMap<usize, (Lane, Clock)>,
    /// The starts of virtual ranges.
    ranges: Vec<u64>,
    /// Kernels that have not finished, oldest first.
    running: BTreeMap<Lane, VecDeque<Kernel>>,
}

impl Watched {
    pub fn new(setup: Setup) -> Self {
        let (sim, faults) = (Sim::new(), Arc::<Mutex<Faults>>::default());
        sim.set_page_size(Some(setup.page()));
        sim.set_pace(if setup.eager { Pace::WhenAwaited } else { Pace::Manual });
        let mut oracle = Oracle::default();
        match setup.driver_limits {
            true => sim.set_capacity(setup.room()),
            false => oracle.budget = Some(setup.room()),
        }
        let plan = faults.clone();
        sim.set_fault(move |call| {
            let mut plan = plan.lock().ok().filter(|plan| !plan.exempt)?;
            let (after, kind) = plan.next.take()?;
            plan.next = after.checked_sub(1).map(|after| (after, kind));
            plan.fired.extend((after == 0).then_some(*call));
            (after == 0).then(|| injected(kind))
        });
        let (epochs, commits, waits, faults_read, markers, ranges, running) = Default::default();
        let member = None;
        Self {
            sim,
            oracle,
            epochs,
            commits,
            waits,
            moved: 0,
            has_gathered: false,
            stream_faults: 0,
            member,
            faults,
            faults_read,
            markers,
            ranges,
            running,
        }
    }

    fn faults(&self) -> std::sync::MutexGuard<'_, Faults> {
        self.faults.lock().expect("nothing panics under it")
    }

    pub fn plan_fault(&self, fault: Option<(u16, ErrorKind)>) {
        self.faults().next = fault;
    }

    pub fn has_faulted(&self) -> bool {
        self.faults_fired() != 0
    }

    pub fn faults_fired(&self) -> usize {
        self.faults().fired.len()
    }

    /// How many recordings a stream has had.
    pub fn count(&self, lane: Lane) -> u64 {
        self.oracle.clocks.get(&lane).and_then(|clock| clock.get(&lane)).copied().unwrap_or(0)
    }

    /// Makes calls that never get a fault.
    pub fn exempt<T>(&self, calls: impl FnOnce() -> T) -> T {
        self.faults().exempt = true;
        let result = calls();
        self.faults().exempt = false;
        result
    }

    pub fn lane(&self, queue: &Queue) -> Lane {
        Lane::Stream(self.sim.number(queue.stream()).expect("the queue is on this device"))
    }

    /// Puts a kernel straight on a queue's stream, as a user does, and returns it.
    pub fn kernel(&mut self, queue: &Queue) -> Clock {
        let marker = self.exempt(|| {
            let marker = queue.stream().marker()?;
            queue.stream().record(&*marker).map(|()| marker)
        });
        self.read_log();
        let lane = self.lane(queue);
        let work = Clock::from([(lane, self.count(lane))]);
        // That recording was not the pool's.
        self.epochs.closes.entry(lane).or_default().pop();
        let marker = marker.expect("the call is exempt");
        self.running.entry(lane).or_default().push_back((work.clone(), marker));
        work
    }

    /// Learns which kernels have finished.
    pub fn poll(&mut self) {
        let mut running = std::mem::take(&mut self.running);
        for kernels in running.values_mut() {
            while let Some((work, marker)) = kernels.front()
                && matches!(self.exempt(|| marker.query()), Ok(true))
            {
                join(&mut self.oracle.done, work);
                kernels.pop_front();
            }
        }
        running.retain(|_, kernels| !kernels.is_empty());
        self.running = running;
    }

    pub fn read_log(&mut self) {
        for call in self.sim.take_log() {
            let (oracle, member) = (&mut self.oracle, self.member);
            self.commits += u64::from(matches!(call, Call::Allocate { .. } | Call::Commit { .. }));
            match call {
                Call::Allocate { address, size } => {
                    oracle.commit(Chunk { range: address..address + size, slab: address, member });
                }
                Call::Reserve { address, .. } => self.ranges.push(address),
                Call::Commit { address, size } => {
                    let slab = range_of(&self.ranges, address);
                    oracle.commit(Chunk { range: address..address + size, slab, member });
                }
                Call::Retire { address, .. } => oracle.retire(address),
                Call::Remap { address, .. } => {
                    oracle.remap(address, range_of(&self.ranges, address));
                    (self.moved, self.has_gathered) = (self.moved + 1, true);
                }
                Call::Unmap { address, .. } => oracle.unmap(address),
                Call::Release { address, .. } | Call::Decommit { address, .. } => {
                    oracle.decommit(address);
                }
                Call::Record { stream, marker } => {
                    let lane = Lane::Stream(stream);
                    self.epochs.closes.entry(lane).or_default().push(oracle.enqueue(lane)[&lane]);
                    self.markers.insert(marker, (lane, oracle.clock(lane)));
                }
                Call::Wait { stream, marker } => {
                    let (_, clock) = self.markers.get(&marker).expect(UNRECORDED);
                    oracle.order(Lane::Stream(stream), clock);
                    self.waits += 1;
                }
                Call::Query { marker } | Call::Notify { marker } => {
                    assert!(self.markers.contains_key(&marker), "{UNRECORDED}");
                }
                _ => {}
            }
        }
        let failed = self.faults().fired[self.faults_read..].to_vec();
        self.faults_read += failed.len();
        failed.into_iter().for_each(|call| self.note_failed(call));
    }

    fn note_failed(&mut self, call: Call) {
        match call {
            Call::Release { address, .. } | Call::Decommit { address, .. } => {
                return self.oracle.condemn(address);
            }
            Call::Retire { .. } | Call::Remap { .. } => return self.has_gathered = true,
            Call::Query { marker } | Call::Notify { marker } => {
                self.epochs.doubtful.insert(self.markers.get(&marker).expect(UNRECORDED).0);
            }
            // The log names no stream for a new marker, nor what else a failed call was part of.
            Call::CreateMarker { .. }
            | Call::Record { .. }
            | Call::Wait { .. }
            | Call::Hold { .. } => {
                self.epochs.doubts_all = true;
            }
            _ => return,
        }
        self.stream_faults += 1;
    }
}

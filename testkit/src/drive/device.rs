//! The simulated device, watched through its log. Nothing here asks the pool anything.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};

use fencepool::backend::Marker;
use fencepool::backend::sim::{Call, Pace, Sim};
use fencepool::{Error, ErrorKind, Queue};

use crate::op::Setup;
use crate::oracle::{Chunk, Clock, Lane, Oracle, join};

const UNRECORDED: &str = "a marker that was never recorded reads as complete";

pub fn injected(kind: ErrorKind) -> Error {
    Error::new(kind, "injected")
}

#[derive(Default)]
struct Faults {
    /// How many more calls pass, and how the next one fails.
    next: Option<(u16, ErrorKind)>,
    /// The calls are the test's own.
    exempt: bool,
    fired: bool,
}

type Kernel = (Clock, Arc<dyn Marker>);

pub struct Watched {
    pub sim: Sim,
    pub oracle: Oracle,
    /// The member that memory committed from now on belongs to.
    pub member: Option<usize>,
    faults: Arc<Mutex<Faults>>,
    markers: BTreeMap<usize, Clock>,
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
        sim.set_fault(move |_| {
            let mut plan = plan.lock().ok().filter(|plan| !plan.exempt)?;
            let (after, kind) = plan.next.take()?;
            plan.next = after.checked_sub(1).map(|after| (after, kind));
            plan.fired |= after == 0;
            (after == 0).then(|| injected(kind))
        });
        let (markers, ranges, running) = Default::default();
        Self { sim, oracle, member: None, faults, markers, ranges, running }
    }

    fn faults(&self) -> std::sync::MutexGuard<'_, Faults> {
        self.faults.lock().expect("nothing panics under it")
    }

    pub fn plan_fault(&self, fault: Option<(u16, ErrorKind)>) {
        self.faults().next = fault;
    }

    pub fn has_faulted(&self) -> bool {
        self.faults().fired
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
        let work = Clock::from([(lane, self.oracle.clock(lane)[&lane])]);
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
            match call {
                Call::Allocate { address, size } => {
                    oracle.commit(Chunk { range: address..address + size, slab: address, member });
                }
                Call::Reserve { address, .. } => self.ranges.push(address),
                Call::Commit { address, size } => {
                    let slab = self.ranges.iter().rfind(|&&start| start <= address);
                    let slab = *slab.expect("a page is in a virtual range");
                    oracle.commit(Chunk { range: address..address + size, slab, member });
                }
                Call::Release { address, .. } | Call::Decommit { address, .. } => {
                    oracle.decommit(address);
                }
                Call::Record { stream, marker } => {
                    oracle.enqueue(Lane::Stream(stream));
                    self.markers.insert(marker, oracle.clock(Lane::Stream(stream)));
                }
                Call::Wait { stream, marker } => {
                    oracle
                        .order(Lane::Stream(stream), self.markers.get(&marker).expect(UNRECORDED));
                }
                Call::Query { marker } | Call::Notify { marker } => {
                    assert!(self.markers.contains_key(&marker), "{UNRECORDED}");
                }
                _ => {}
            }
        }
    }
}

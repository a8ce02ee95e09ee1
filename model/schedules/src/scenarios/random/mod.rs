//! The operations of the property tests, dealt out to three threads that share everything.
//!
//! The first thread is the referee. Whenever all others are asleep it judges each sleeping request,
//! and then does one thing to move them on: it ends a stall, drops a buffer, or lets a deadline pass.

mod calls;
mod referee;

use std::sync::{Arc, Mutex, MutexGuard, Weak};

use fencepool::backend::Completion;
use fencepool::{Event, Queue, Reservation};
use fencepool_testkit::op::{Op, Setup, Shape};

use crate::explore::{Scenario, narrate, random, scenario};
use crate::stage::{Held, Stage, Title, UNIT};

const THREADS: usize = 3;
const OPERATIONS: usize = 10;

const OUTCOMES: &[&str] = &["reused", "waited", "trimmed", "slept", "timed out", "parked"];

pub const SCENARIOS: &[Scenario] = &[
    scenario!(on_a_heap).schedules(400).reaches(&[
        "reused",
        "waited",
        "trimmed",
        "slept",
        "timed out",
        "parked",
        "moved pages",
    ]),
    scenario!(on_any_pool).schedules(400).reaches(OUTCOMES),
    scenario!(with_faults).schedules(400).reaches(&["quarantined", "the driver refused"]),
];

fn on_a_heap() {
    run(|setup| Setup { shape: Shape::Pages, ..setup });
}

fn on_any_pool() {
    run(|setup| setup);
}

fn with_faults() {
    run(|setup| Setup { faults: true, ..setup });
}

/// A handle that several threads may be using.
struct Lent {
    held: Held,
    home: Weak<Queue>,
}

/// What operations name by number. Whatever leaves it is dropped outside its lock.
#[derive(Default)]
struct Table<'pool> {
    queues: Vec<Arc<Queue>>,
    buffers: Vec<Arc<Lent>>,
    reservations: Vec<(Title, Reservation<'pool>)>,
    events: Vec<Event>,
    /// What ends each stall, and each wait for a semaphore.
    stalls: Vec<Completion>,
}

struct Crowd<'pool> {
    stage: &'pool Stage,
    table: Mutex<Table<'pool>>,
    waits: Arc<referee::Waits>,
    /// Whether there are transient buffers, beside which the oracle can judge no refusal.
    parks: bool,
}

impl<'pool> Crowd<'pool> {
    fn table(&self) -> MutexGuard<'_, Table<'pool>> {
        self.table.try_lock().expect("no thread is switched away from under this lock")
    }
}

/// As the fuzzer's are, but with more of the codes that matter in a short run.
fn operation(random: &mut fastrand::Rng, setup: Setup) -> Op {
    let mut bytes = std::array::from_fn(|_| random.u8(..));
    loop {
        match (Op::decode(bytes, setup), random.u8(..8)) {
            (Op::Launch { .. } | Op::Stall { .. } | Op::Fail { .. } | Op::Fault { .. }, _) => break,
            (Op::Listen { .. } | Op::Cancel { .. } | Op::WaitList { .. } | Op::End { .. }, _) => {}
            (_, 0..2) => break,
            _ => {}
        }
        bytes[0] = random.u8(..);
    }
    Op::decode(bytes, setup)
}

fn run(adjust: fn(Setup) -> Setup) {
    let mut random = random();
    let setup = Setup::decode(std::array::from_fn(|_| random.u8(..)));
    let (pages, queues) = (random.u64(1..=3), random.usize(1..=3));
    let setup = adjust(Setup { unit: UNIT, pages, queues, semaphores: true, ..setup });
    narrate(format_args!("{setup:?}"));
    let stage = Stage::new(setup);
    let queues = (0..setup.queues).map(|_| Arc::new(stage.pool.queue().unwrap())).collect();
    let table = Mutex::new(Table { queues, ..Table::default() });
    let crowd = Crowd { stage: &stage, table, waits: Arc::default(), parks: random.bool() };
    // A worker that is not held up is seldom as far behind as a GPU.
    for queue in (0..setup.queues as u8).filter(|_| random.bool()) {
        crowd.apply(Op::Stall { queue }, false);
    }
    shuttle::thread::scope(|threads| {
        for number in 0..THREADS {
            let script: Vec<_> = (0..OPERATIONS).map(|_| operation(&mut random, setup)).collect();
            let crowd = &crowd;
            threads.spawn(move || script.into_iter().for_each(|op| crowd.apply(op, number == 0)));
        }
        crowd.referee(&mut random);
    });
    crowd.finish();
}

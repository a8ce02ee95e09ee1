//! Who in a line is rung, and who may try. The test plays every request and the observer, so that
//! no thread's timing comes into it.

use super::super::tests::{PAGE, lose, pool_with, signals};
use super::*;
use crate::{Frontier, Pool, Semaphore};

struct Rig {
    pool: Pool,
    /// It does nothing, for bells that need one.
    job: Job,
}

impl Rig {
    /// A pool of two pages that has committed none.
    fn new(is_fair: bool) -> Self {
        let pool = pool_with(|builder| builder.budget(2 * PAGE).fair(is_fair)).1;
        Self { pool, job: Job::new(|_| Some(Deadline::NEVER)).unwrap() }
    }

    fn line(&self) -> crate::sync::shim::MutexGuard<'_, State> {
        self.pool.core.line.state.lock()
    }

    fn join(&self, bell: Bell) -> Turn {
        // Or else a thread would start, to be the observer.
        self.line().is_observed |= !matches!(bell, Bell::Thread(_));
        self.pool.core.join_line(&Request::new(1), bell, None).unwrap()
    }

    /// Threads that have each been refused, with no signal since.
    fn asleep<const N: usize>(&self, refusals: [Refusal; N]) -> [Turn; N] {
        let mut turns = [(); N].map(|()| self.join(thread()));
        turns.iter().for_each(|turn| _ = turn.begin());
        turns.iter_mut().zip(refusals).for_each(|(turn, refusal)| turn.end(refusal));
        assert_eq!(self.rung(), []);
        turns
    }

    /// The places of those who are trying, or have been told to.
    fn rung(&self) -> Vec<usize> {
        let line = self.line();
        (0..line.waiters.len())
            .filter(|&at| line.waiters[at].activity == Activity::Trying)
            .collect()
    }

    fn rung_after_a_signal(&self) -> Vec<usize> {
        self.pool.core.notification.signal();
        self.pool.core.pass_on(false);
        self.rung()
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        self.job.cancel();
    }
}

fn thread() -> Bell {
    Bell::Thread(Arc::default())
}

fn over_budget(bytes: u64) -> Refusal {
    Refusal { lack: Some(Lack::Budget(1)), is_pending: false, bytes, ..Refusal::MOMENTARY }
}

#[test]
fn a_waiter_has_hope_only_if_free_memory_and_growth_add_up_to_its_request() {
    let rig = Rig::new(false);
    let _turn = rig.join(thread());
    let (mut line, terms) = (rig.line(), rig.pool.core.outlook().terms);
    let mut has_hope = |lack, bytes, decommits| {
        line.waiters[0].refusal = Refusal { lack, bytes, ..Refusal::MOMENTARY };
        line.waiters[0].has_hope(&Outlook { terms, free: 10, headroom: 5, decommits }, None)
    };
    let budget = Some(Lack::Budget(1));
    assert!(has_hope(budget, 15, 0) && !has_hope(budget, 16, 1));
    assert!(has_hope(None, 10, 0) && !has_hope(None, 11, 0));
    // A slab that has gone back may make way for another.
    assert!(has_hope(None, 99, 1));
    assert!(has_hope(Some(Lack::Driver(1)), 99, 0) && has_hope(Some(Lack::Policy(1)), 99, 0));
}

#[test]
fn one_hopeful_sleeper_is_rung_at_a_time_and_never_the_watcher() {
    let rig = Rig::new(false);
    let [_watcher, _hopeless, mut first, _second] =
        rig.asleep([PAGE, 3 * PAGE, PAGE, PAGE].map(over_budget));
    assert_eq!(rig.rung_after_a_signal(), [2]);
    assert_eq!(rig.rung_after_a_signal(), [2]);
    first.begin();
    first.end(over_budget(PAGE));
    assert_eq!(rig.rung(), [3]);
}

#[test]
fn a_general_refusal_answers_for_requests_to_its_shard_that_are_no_smaller() {
    for (shard, bytes, rung) in [(0, PAGE, &[][..]), (0, PAGE + 1, &[1]), (8, PAGE, &[1])] {
        let rig = Rig::new(false);
        let [mut watcher, _other] = rig.asleep([over_budget(PAGE); 2]);
        rig.pool.core.notification.signal();
        watcher.begin();
        watcher.end(Refusal { is_general: true, shard, ..over_budget(bytes) });
        assert_eq!(rig.rung(), rung, "{bytes} bytes of shard {shard}");
    }
}

#[test]
fn one_who_leaves_passes_the_turn_on() {
    let rig = Rig::new(false);
    let [_watcher, first, _second] = rig.asleep([over_budget(PAGE); 3]);
    assert_eq!(rig.rung_after_a_signal(), [1]);
    drop(first);
    assert_eq!(rig.rung(), [1]);
}

#[test]
fn a_new_quarantine_rings_even_those_who_have_no_hope() {
    let (sim, pool) = pool_with(|builder| builder.budget(2 * PAGE));
    let rig = Rig { pool, job: Job::new(|_| None).unwrap() };
    let _turns = rig.asleep([over_budget(3 * PAGE); 3]);
    assert_eq!(rig.rung_after_a_signal(), []);
    lose(&sim, &rig.pool, PAGE);
    assert_eq!(rig.rung_after_a_signal(), [1, 2]);
}

#[test]
fn a_sleepers_queue_is_watched_again_after_it_has_made_progress() {
    let (rig, slot) = (Rig::new(false), &*Box::leak(Box::<Slot>::default()));
    let (core, _watcher) = (&rig.pool.core, rig.join(thread()));
    let _turn = core.join_line(&Request::new(1), thread(), Some(slot)).unwrap();
    rig.line().waiters[1].refusal = over_budget(3 * PAGE);
    slot.advance(1);
    core.pass_on(false);
    assert_eq!(signals(&rig.pool, || slot.fail(2, crate::Error::invalid("unplugged"))), 1);
}

#[test]
fn a_thread_that_is_alone_needs_neither_the_observer_nor_a_count_of_signals() {
    let rig = Rig::new(false);
    let first = rig.join(thread());
    let state = || {
        let has_company = first.begin().has_company;
        let line = rig.line();
        assert!(!line.is_observed);
        [has_company, line.waiters[0].seen.is_some(), rig.pool.core.notification.is_observed()]
    };
    assert_eq!(state(), [false; 3]);
    let second = rig.join(thread());
    assert_eq!(state(), [true; 3]);
    let third = rig.join(thread());
    assert_eq!(state(), [true; 3]);
    drop((second, third));
    assert_eq!(state(), [false; 3]);
}

#[test]
fn leaving_a_line_that_is_not_fair_signals_only_to_end_the_observer() {
    let rig = Rig::new(false);
    let leave = |turn: Turn| signals(&rig.pool, || drop(turn));
    assert_eq!(leave(rig.join(thread())), 0);
    assert_eq!([(); 2].map(|()| rig.join(Bell::Task(rig.job))).map(leave), [0, 1]);
}

#[test]
fn a_wait_is_timed_from_its_first_refusal() {
    let rig = Rig::new(false);
    let mut turn = rig.join(thread());
    assert_eq!(turn.waited(), None);
    turn.end(Refusal::MOMENTARY);
    std::thread::sleep(Duration::from_millis(1));
    assert!(turn.waited() >= Some(Duration::from_millis(1)));
}

#[test]
fn a_newcomer_passes_a_fair_line_only_with_a_higher_priority() {
    let rig = Rig::new(true);
    let _first = rig.join(thread());
    let tries = |priority| {
        let request = Request::new(PAGE).priority(priority);
        rig.pool.acquire(request, &Frontier::new()).unwrap().ready().is_some()
    };
    assert_eq!([0, 1].map(tries), [false, true]);
}

#[test]
fn a_parked_request_goes_out_of_turn_only_while_memory_is_pending_behind_a_gate() {
    let rig = Rig::new(true);
    let (queue, gate) = (rig.pool.queue().unwrap(), Semaphore::new(0).unwrap());
    let [ahead, behind] = [(); 2].map(|()| queue.alloc(PAGE).unwrap());
    let turns = [thread(), Bell::Parked(rig.job), thread()].map(|bell| rig.join(bell));
    let admitted = || turns.each_ref().map(|it| rig.pool.core.admits(&Request::new(1), it.begin()));
    drop(ahead);
    queue.wait_for(&gate.at(1)).unwrap();
    assert_eq!(admitted(), [true, false, false]);
    drop(behind);
    assert_eq!(admitted(), [true, true, false]);
}

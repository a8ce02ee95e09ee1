//! What a refusal tells the line, and what it asks the device to report.

use std::sync::Arc;

use super::super::budget::Lack;
use super::super::{Bell, Lane, Refusal, Requester, Standing, Wait};
use super::{PAGE, lose, pool_with};
use crate::timeline::{Frontier, Table};
use crate::{Deadline, Member, Pool, Request};

const ANYONE: &Frontier = &Frontier::new();
const HOST: Requester<'_> = Requester { known: ANYONE, queue: None, lane: Lane::FIRST };

fn refusal_of(pool: &Pool, request: Request, count: u64, standing: Standing) -> Refusal {
    let answer = pool.core.attempt(&request, count, HOST, standing).unwrap();
    assert!(answer.outcome.ready().is_none(), "{request:?} was served");
    answer.refusal
}

fn refusal(pool: &Pool, request: Request) -> Refusal {
    refusal_of(pool, request, 1, Standing::default())
}

#[test]
fn only_the_refusal_of_the_easiest_request_with_nothing_pending_is_general() {
    let (_, pool) = pool_with(|builder| builder.budget(2 * PAGE));
    let (queue, plain) = (pool.queue().unwrap(), Request::new(PAGE));
    let (_held, later) = (queue.alloc(PAGE).unwrap(), queue.alloc(PAGE).unwrap());
    let requests = [plain, plain.growth(false), plain.alignment(512)];
    assert_eq!(requests.map(|it| refusal(&pool, it).is_general), [true, false, false]);
    drop(later);
    assert!(!refusal(&pool, plain).is_general);
}

#[test]
fn a_refusal_names_the_bytes_of_the_whole_request() {
    let (_, pool) = pool_with(|builder| builder.member(Member::fixed(1024, 256, 3)));
    let _held = pool.allocate(1024, ANYONE).unwrap();
    assert_eq!(refusal_of(&pool, Request::new(1000), 3, Standing::default()).bytes, 3 * 1024);
}

#[test]
fn a_growth_that_the_budget_refuses_speaks_only_for_its_own_place() {
    let (_, pool) = pool_with(|builder| builder.budget(PAGE));
    let _held = pool.allocate(PAGE, ANYONE).unwrap();
    let (allocation, _) = pool.core.open_growable(&Request::new(PAGE), HOST).unwrap();
    let pages = pool.core.pages_of(&allocation).unwrap();
    let growth = pages.growth(Request::new(1).alignment(PAGE)).unwrap();
    assert_eq!((growth.size, growth.alignment), (PAGE, 1));
    let refusal = refusal(&pool, growth);
    assert_eq!((refusal.bytes, refusal.is_general), (PAGE, false));
    allocation.release(Frontier::new());
}

#[test]
fn a_request_that_cannot_grow_listens_to_other_members_only_for_its_company() {
    for has_company in [false, true] {
        let members = [Member::heap().sizes(..PAGE), Member::direct()];
        let (_, pool) =
            pool_with(|it| members.into_iter().fold(it, |it, member| it.member(member)));
        let (queue, mut standing) = (pool.queue().unwrap(), Standing::default());
        drop(queue.alloc(PAGE).unwrap());
        standing.has_company = has_company;
        refusal_of(&pool, Request::new(256).growth(false), 1, standing);
        assert_eq!(pool.stats().stalls, u64::from(has_company));
    }
}

#[test]
fn headroom_refuses_as_the_budget_does_and_only_then_listens_for_failures() {
    let (sim, pool) = pool_with(|builder| builder.budget(8 * PAGE).headroom(3 * PAGE, 1));
    lose(&sim, &pool, PAGE);
    let (queue, stalls) = (pool.queue().unwrap(), pool.stats().stalls);
    let _held = queue.alloc(2 * PAGE).unwrap();
    drop(queue.alloc(PAGE).unwrap());
    let leave = |pages| pool.core.leave_headroom(0, 0, pages * PAGE).unwrap().map(drop);
    assert!(leave(2).is_ok());
    assert_eq!(pool.stats().stalls, stalls);
    let refusal = leave(3).unwrap_err();
    assert!(matches!(refusal.lack, Some(Lack::Budget(PAGE))), "{refusal:?}");
    assert_eq!((refusal.bytes, pool.stats().stalls), (6 * PAGE, stalls + 1));
}

#[test]
fn a_request_marks_its_own_queue_once_and_only_when_nothing_is_pending() {
    let (_, pool) = pool_with(|builder| builder);
    let queue = pool.queue().unwrap();
    let bell = (Bell::Thread(Arc::default()), Table::slot(queue.now().timeline()));
    let mut wait = Wait::new(&pool.core, &Request::new(1), Deadline::NEVER, bell).unwrap();
    let events = [true, false, false].map(|is_pending| {
        let step = wait.step::<()>(|_| Ok(Err(Refusal { is_pending, ..Refusal::MOMENTARY })));
        assert_eq!(step.err(), Some(Deadline::NEVER));
        pool.stats().events
    });
    assert_eq!(events, [0, 1, 1]);
}

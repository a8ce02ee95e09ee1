//! The range allocator from the inside: its invariants under random calls, and its rules of placement.

mod invariants;
mod rig;
mod rules;

use rig::{Rig, UNIT, at, units};

use super::node::IDLE;
use super::{Cursor, Search, Want, Work};
use crate::timeline::{Frontier, Point, Progress};

/// Whether some run of nodes that `known` may use holds the request.
fn has_room(rig: &Rig, want: Want, known: &[Point]) -> bool {
    let (ranges, known) = (&rig.ranges, Frontier::from_iter(known.iter().copied()));
    let is_safe =
        |it: &Point| it.epoch() <= rig.progress.reach(it.timeline(), known.epoch(it.timeline()));
    let usable =
        |at| ranges.node(at).list >= IDLE && ranges.frontier(at).points().iter().all(is_safe);
    ranges.ring().split(|&at| !usable(at)).any(|run| match run {
        [] => false,
        [first, ..] => {
            want.within(ranges.node(*first).start, ranges.end(run[run.len() - 1])).is_some()
        }
    })
}

/// Repeats a capped search until it has an answer.
fn in_instalments(rig: &mut Rig, want: Want, known: &[Point], steps: u64) -> Search {
    let mut from = Cursor::START;
    for _ in 0..10_000 {
        match rig.search(want, known, Some(from), Work(steps)) {
            Search::Paused(cursor) => from = cursor,
            answer => return answer,
        }
    }
    panic!("the search makes no progress");
}

fn run_at_random(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (queues, timelines, top) =
        (seed as u32 % 3, 1 + seed as u32 % 4, [3, 8, 14][seed as usize / 4 % 3]);
    let mut rig = Rig::new(12 << top, queues);
    rig.ranges.by_age = seed % 5 < 2;
    let (mut open, mut live) = ([1; 4], Vec::<(u32, u64)>::new());
    for step in 0..600 {
        let own = random.u32(..timelines);
        let now = at(own, open[own as usize]);
        let mut others: Vec<_> =
            (0..timelines).map(|line| at(line, random.u64(1..=open[line as usize]))).collect();
        others.retain(|_| random.u32(..4) == 0);
        let most = 1 << random.u32(..=top);
        let size = random.u64(1..=most);
        match random.u32(..100) {
            0..8 => open[own as usize] += 1,
            8..11 => rig.complete(at(own, random.u64(..now.epoch()))),
            11 if step > 500 => rig.progress[own as usize].fail(),
            12 => _ = rig.ranges.harvest(&rig.progress, &mut Work(random.u64(1..9))),
            13..35 if !rig.progress.has_failed(now.timeline()) => {
                let taken = rig.ranges.take_hot(now.timeline(), size * UNIT);
                live.extend(taken.map(|(index, _)| (index, size * UNIT)));
            }
            35..62 => {
                let want =
                    Want { alignment: UNIT << random.u32(..12).saturating_sub(8), ..units(size) };
                others.push(at(own, u64::MAX));
                let room = has_room(&rig, want, &others);
                let answer = match random.u64(..12) {
                    steps @ 1..4 => in_instalments(&mut rig, want, &others, steps),
                    _ => rig.search(want, &others, Some(Cursor::START), Work::UNLIMITED),
                };
                assert_eq!(matches!(answer, Search::Found(_)), room, "seed {seed}, step {step}");
                if let Search::Found(claim) = answer {
                    assert!(claim.address.is_multiple_of(want.alignment));
                    live.push((claim.index, want.size));
                }
            }
            _ if live.is_empty() => {}
            _ => {
                let (index, size) = live.swap_remove(random.u32(..live.len() as u32) as usize);
                if !(others.is_empty() && rig.ranges.release_hot(index, size, now)) {
                    others.push(now);
                    rig.release(index, &others);
                }
            }
        }
        assert!(live.iter().all(|&(index, size)| rig.ranges.size(index) == size));
        rig.ranges.check(&rig.progress);
    }
}

#[test]
fn the_invariants_hold_and_a_search_finds_whatever_room_there_is() {
    (0..24).for_each(run_at_random);
}

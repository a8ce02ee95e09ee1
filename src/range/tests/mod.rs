//! The range allocator from the inside: its invariants under random calls, and its rules of placement.

mod choices;
mod invariants;
mod reports;
mod rig;
mod rules;

use rig::{Rig, UNIT, at, units};

use super::{Cursor, Search, Want, Work};
use crate::timeline::{Frontier, Progress, Reach};

/// Whether some run of fragments within `reach` holds the request, by a walk of the whole ring.
fn has_room(rig: &Rig, want: Want, reach: &Reach<'_, impl Progress>) -> bool {
    let ranges = &rig.ranges;
    let usable = |at| {
        (ranges.node(at).is_fragment() || ranges.cached(at).is_some())
            && ranges.frontier(at).points().iter().all(|&it| reach.covers(it))
    };
    ranges.ring().split(|&at| !usable(at)).any(|run| match run {
        [] => false,
        [first, ..] => want.within(ranges.start(*first), ranges.end(run[run.len() - 1])).is_some(),
    })
}

fn run_at_random(seed: u64) {
    let mut random = fastrand::Rng::with_seed(seed);
    let (timelines, top) = (1 + seed as u32 % 4, [3, 8, 14][seed as usize / 4 % 3]);
    let mut rig = Rig::new(12 << top, (seed as u32 / 12) % 5);
    rig.ranges.by_age = seed % 5 < 2;
    let (mut open, mut live, mut known) = ([1; 4], Vec::new(), [const { Frontier::new() }; 4]);
    // By unit, what the last user left: the allocator may be stricter, but never looser.
    let mut deaths = std::collections::BTreeMap::<u64, (u64, Frontier)>::new();
    for step in 0..400 {
        let own = random.u32(..timelines);
        let now = at(own, open[own as usize]);
        let mut others: Vec<_> =
            (0..timelines).map(|line| at(line, random.u64(1..=open[line as usize]))).collect();
        others.retain(|_| random.u32(..4) == 0);
        let most = 1 << random.u32(..=top);
        let (size, progress) = (random.u64(1..=most), rig.progress.clone());
        let frontier = known[own as usize].clone();
        let reach = Reach::new(&frontier, &*progress).of_queue(now.timeline());
        let mut taken = None;
        match random.u32(..100) {
            0..8 => open[own as usize] += 1,
            8..11 => rig.complete(at(own, random.u64(..now.epoch()))),
            11 if step > 330 => progress[own as usize].fail(),
            12 => rig.ranges.harvest(&*progress),
            13..17 => known[own as usize].join(&others.into_iter().collect()),
            17..62 if progress.has_failed(now.timeline()) => {}
            17..40 => {
                let room = has_room(&rig, units(size), &reach);
                taken = (rig.ranges.take_own(now.timeline(), step / 16, size * UNIT))
                    .or_else(|| rig.ranges.take_ordered(size * UNIT, step / 16, &reach));
                assert_eq!(taken.is_some(), room, "seed {seed}, step {step}");
            }
            40..62 => {
                let alignment = UNIT << random.u32(..12).saturating_sub(8);
                let want = Want { alignment, ..units(size) };
                let reach = if random.bool() { reach } else { reach.holding_nothing() };
                let room = has_room(&rig, want, &reach);
                let work =
                    if random.u32(..4) == 0 { Work(random.u64(1..4)) } else { Work::UNLIMITED };
                let mut from = Cursor::START;
                let answer = (0..10_000).find_map(|_| {
                    match rig.ranges.take(want, &reach, Some(from), &mut { work }) {
                        Search::Paused(cursor) => (from = cursor, None).1,
                        answer => Some(answer),
                    }
                });
                if let Search::Found(claim) = answer.expect("the search makes progress") {
                    assert!(claim.address.is_multiple_of(want.alignment));
                    taken = Some((claim.index, claim.address));
                }
                assert_eq!(taken.is_some(), room, "seed {seed}, step {step}");
            }
            _ if live.is_empty() => {}
            _ => {
                let (index, start, end) =
                    live.swap_remove(random.u32(..live.len() as u32) as usize);
                others.push(now);
                deaths.insert(start, (end, others.iter().copied().collect()));
                if !(others.len() == 1 && rig.ranges.release_own(index, now)) {
                    rig.release(index, &others);
                }
            }
        }
        if let Some((index, start)) = taken {
            let end = start + size * UNIT;
            for (from, (to, death)) in std::mem::take(&mut deaths) {
                let is_safe = death.points().iter().all(|&point| reach.covers(point));
                assert!(to <= start || end <= from || is_safe, "seed {seed}, step {step}");
                let rest = [(from, to.min(start)), (from.max(end), to)];
                deaths.extend(
                    rest.into_iter()
                        .filter(|it| it.0 < it.1)
                        .map(|it| (it.0, (it.1, death.clone()))),
                );
            }
            live.push((index, start, end));
        }
        assert!(live.iter().all(|&(at, start, end)| (rig.ranges.start(at), rig.ranges.end(at)) == (start, end)));
        if random.u32(..4) != 0 {
            rig.ranges.check(&*progress);
        }
    }
}

#[test]
fn the_invariants_hold_and_a_search_finds_whatever_room_there_is() {
    (0..60).for_each(run_at_random);
}

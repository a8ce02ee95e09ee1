//! The algebra of frontiers, against plain maps.

use fencepool::{Frontier, Point, arena};

use crate::oracle::{Clock, Lane, Oracle, join};

fn point(number: usize, epoch: u64) -> Point {
    arena::timeline(number).expect("the number is in range").at(epoch)
}

fn points(clock: &Clock) -> Vec<Point> {
    let epochs = (0..arena::TIMELINES).map(|at| (at, clock.get(&Lane::Stream(at))));
    epochs.filter_map(|(at, epoch)| epoch.filter(|&&it| it != 0).map(|&it| point(at, it))).collect()
}

/// Inserts into, joins, copies and compares three frontiers, as each three bytes say.
pub fn frontiers(bytes: &[u8]) {
    let mut all: [(Frontier, Clock); 3] = Default::default();
    for &[code, timeline, epoch] in bytes.as_chunks().0 {
        let (other, other_clock) = all[usize::from(code / 3 % 3)].clone();
        let (frontier, clock) = &mut all[usize::from(code % 3)];
        let number = usize::from(timeline) % arena::TIMELINES;
        let epoch =
            [0, 0, u32::MAX.into(), u64::MAX - 7][usize::from(epoch / 64)] + u64::from(epoch % 8);
        let one = Clock::from([(Lane::Stream(number), epoch)]);
        match code / 9 % 8 {
            0 => {
                frontier.join(&other);
                join(clock, &other_clock);
            }
            1 => *frontier = points(clock).into_iter().rev().collect(),
            2 if timeline < 64 => (*frontier, *clock) = (point(number, epoch).into(), one),
            _ => {
                frontier.insert(point(number, epoch));
                join(clock, &one);
            }
        }
        assert_eq!(frontier.points(), points(clock));
        let known = clock.get(&Lane::Stream(number)).copied().unwrap_or(0);
        assert_eq!(frontier.epoch(point(number, 0).timeline()), known);
        let mut oracle = Oracle::default();
        oracle.done = clock.clone();
        assert_eq!(frontier.dominates(&other), oracle.is_safe(&other_clock, None));
        assert_eq!(*frontier == other, points(clock) == points(&other_clock));
    }
}

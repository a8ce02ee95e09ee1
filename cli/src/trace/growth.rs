//! What grew from step to step. Files do not mark steps, so they are found from what repeats.
//!
//! A *mark* is a call site, or a size in a file that has none. Each mark's allocations come in
//! bursts. The mark whose bursts are furthest apart, while still regular and lasting to the end,
//! is taken to begin the steps. With less than three steps, what repeats may be a model's layers.

use std::cmp::Reverse;

use hashbrown::HashMap;

use super::recording::Role;
use super::run::{BEFORE, Change, Ordered, Time};
use super::sites::{Origin, Site, Sites};

/// The fewest beginnings that can show a trend: what grows only once, such as an optimizer's
/// state, is not growing.
const FEWEST: usize = 3;
/// How many times longer than the usual step another may be.
const UNEVEN: usize = 3;
/// Call sites that are listed.
const LISTED: usize = 20;

/// The steps of a run, and the call sites that kept more with each.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Growth {
    /// Whole steps, between the first beginning and the last.
    pub steps: u64,
    /// The allocation that begins each step, where it has a frame.
    pub begun_by: Option<Origin>,
    /// Largest first.
    pub sites: Vec<Gain>,
}

/// A call site that kept more with each step.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Gain {
    /// Where its buffers were allocated.
    pub origin: Origin,
    /// Over all the steps.
    pub bytes: u64,
    /// The mean, from the step in which it first grew.
    pub per_step: u64,
}

/// Looks at the entries up to `end`. `None` if nothing repeats often enough.
pub(super) fn find(run: &Ordered, end: Time, sites: &Sites) -> Option<Growth> {
    let (first, last) = (run.rows_until(BEFORE), run.rows_until(end));
    let changes = &run.changes[first..last];
    let (site, starts) = steps(run, changes)?;
    let steps = starts.len() - 1;
    let mut trends = HashMap::<Site, (Trend, Trend)>::new();
    for (step, bounds) in starts.windows(2).enumerate() {
        let mut gains = HashMap::<Site, (i128, i128)>::new();
        for change in &changes[bounds[0]..bounds[1]] {
            let life = run.life(change);
            // Where no buffer has a frame, a new one that replaces an older one is no growth.
            let known = site != Site::NONE || life.buffer.site != Site::BEFORE;
            let gain = gains.entry(if known { life.buffer.site } else { Site::NONE }).or_default();
            let sign = if change.begins { 1 } else { -1 };
            *gain = (gain.0 + sign * i128::from(life.bytes()), gain.1 + sign);
        }
        for (site, (bytes, buffers)) in gains {
            let (trends, late) = (trends.entry(site).or_default(), 2 * step >= steps);
            trends.0.add(bytes, step, late);
            trends.1.add(buffers, step, late);
        }
    }
    // Batches of varying size rise and fall, in as many buffers. A cache only rises, and what is
    // kept by mistake adds buffers.
    let grown = |(site, (bytes, buffers)): (Site, (Trend, Trend))| {
        let steady = bytes.rises() && (bytes.falls == 0 || buffers.rises());
        Some((site, u64::try_from(bytes.gain).ok().filter(|_| steady)?, steps - bytes.first_rise?))
    };
    let mut grown = Vec::from_iter(trends.into_iter().filter_map(grown));
    grown.sort_unstable_by_key(|&(site, bytes, _)| (Reverse(bytes), site));
    grown.truncate(LISTED);
    let gain = |(site, bytes, steps)| Gain {
        origin: sites.origin(site),
        bytes,
        per_step: bytes / steps as u64,
    };
    Some(Growth {
        steps: steps as u64,
        begun_by: (site != Site::NONE).then(|| sites.origin(site)),
        sites: grown.into_iter().map(gain).collect(),
    })
}

/// The site that begins the steps, and where in `changes` it does.
fn steps(run: &Ordered, changes: &[Change]) -> Option<(Site, Vec<usize>)> {
    let mut marks = HashMap::<(Site, u64), Vec<usize>>::new();
    for (at, change) in changes.iter().enumerate() {
        let buffer = &run.life(change).buffer;
        if change.begins && buffer.role != Role::Pool && buffer.site != Site::BEFORE {
            let size = if buffer.site == Site::NONE { buffer.size } else { 0 };
            marks.entry((buffer.site, size)).or_default().push(at);
        }
    }
    if marks.keys().any(|&(site, _)| site != Site::NONE) {
        marks.retain(|&(site, _), _| site != Site::NONE);
    }
    let candidates = marks.into_iter().filter_map(|((site, _), places)| {
        let starts = bursts(&places);
        let usual = usual_step(&starts, changes.len())?;
        Some(((usual, Reverse(starts[0])), site, starts))
    });
    candidates.max_by_key(|(rank, ..)| *rank).map(|(_, site, starts)| (site, starts))
}

/// The first place, and each that follows a gap of more than half the longest.
fn bursts(places: &[usize]) -> Vec<usize> {
    let longest = places.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap_or(0);
    let later = places.windows(2).filter(|pair| 2 * (pair[1] - pair[0]) > longest);
    places.iter().copied().take(1).chain(later.map(|pair| pair[1])).collect()
}

/// The median length of the steps, if they are regular and go on until `end`.
fn usual_step(starts: &[usize], end: usize) -> Option<usize> {
    if starts.len() < FEWEST {
        return None;
    }
    let mut lengths = Vec::from_iter(starts.windows(2).map(|pair| pair[1] - pair[0]));
    lengths.sort_unstable();
    let usual = lengths[(lengths.len() - 1) / 2];
    let longest = lengths[lengths.len() - 1].max(end - starts[starts.len() - 1]);
    (longest <= UNEVEN * usual).then_some(usual)
}

/// How one site's bytes, or its number of buffers, changed over the steps.
#[derive(Default)]
struct Trend {
    /// The steps in which it rose, in the first half of the run and in the second.
    rises: [u64; 2],
    first_rise: Option<usize>,
    falls: u64,
    gain: i128,
}

impl Trend {
    fn add(&mut self, gain: i128, step: usize, late: bool) {
        self.first_rise = self.first_rise.or((gain > 0).then_some(step));
        self.rises[usize::from(late)] += u64::from(gain > 0);
        self.falls += u64::from(gain < 0);
        self.gain += gain;
    }

    fn rises(&self) -> bool {
        let [early, late] = self.rises;
        early > 0 && late > 0 && early + late > 2 * self.falls && self.gain > 0
    }
}

//! What the pictures need, gathered a row at a time in bounded memory.

use std::cmp::Reverse;

use crate::replay::{Gauges, Replay, Step};
use crate::trace::{Names, Op, slot};
use crate::verify::GRANULE;

/// Points in the chart over time. Past this, neighbours merge.
const POINTS: usize = 1 << 14;
/// Buffers on the map: all those of a million rows. Past this, the least visible go.
const BOXES: usize = 500_000;
/// Characters kept of an id.
const NAME: usize = 80;

/// What the page calls a buffer.
pub fn id(names: &Names, buffer: u32) -> Box<str> {
    names.buffer(buffer).chars().take(NAME).collect::<String>().into()
}

/// A buffer's life, from the row of its allocation to that of its free.
#[derive(Clone, Debug)]
pub(super) struct Life {
    pub name: Box<str>,
    pub born: u64,
    /// `None` if it outlives the trace.
    pub freed: Option<u64>,
    pub address: u64,
    pub size: u64,
    pub stream: u32,
    /// Whether its stream, or the host, had to wait for it.
    pub waited: bool,
    pub stalled: bool,
    /// A private pool is on the map and not live. Its buffers are live, and not on the map.
    live: bool,
    placed: bool,
}

/// The largest byte counts, and the sums of the waits, over a run of rows.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Point {
    pub live: u64,
    pub pending: u64,
    pub committed: u64,
    pub waits: u64,
    pub stalls: u64,
}

impl Point {
    fn merge(self, other: Self) -> Self {
        Self {
            live: self.live.max(other.live),
            pending: self.pending.max(other.pending),
            committed: self.committed.max(other.committed),
            waits: self.waits + other.waits,
            stalls: self.stalls + other.stalls,
        }
    }
}

/// The course of one replay.
#[derive(Debug, Default)]
pub struct History {
    pub(super) rows: u64,
    /// Each point covers `1 << stride` rows.
    pub(super) stride: u32,
    pub(super) points: Vec<Point>,
    pub(super) boxes: Vec<Life>,
    pub(super) boxes_left_out: usize,
    pub(super) peak_row: u64,
    /// What was live at the peak so far and has been freed since, so that a new peak copies nothing.
    pub(super) at_peak: Vec<Life>,
    peak: u64,
    live: Vec<Option<Life>>,
    last: Gauges,
}

impl History {
    /// Takes in the row that `replay` has just run. `id` is called if it allocates a buffer.
    pub fn observe(&mut self, replay: &Replay, step: &Step, id: impl FnOnce(u32) -> Box<str>) {
        let now = replay.gauges();
        // Once for each point, at its first row.
        let sampled = self.rows.trailing_zeros() >= self.stride;
        self.rows = step.number;
        let point = Point {
            live: now.live,
            pending: if sampled { replay.pending() } else { 0 },
            committed: now.committed,
            waits: now.waits - self.last.waits,
            stalls: now.stalls - self.last.stalls,
        };
        self.last = now;
        self.plot(point);
        match step.op {
            Op::Alloc { buffer, size, stream }
            | Op::Hold { buffer, size, stream }
            | Op::Private { buffer, size, stream } => {
                let name = id(buffer);
                *slot(&mut self.live, buffer) = (size > 0).then(|| Life {
                    name,
                    born: step.number,
                    freed: None,
                    address: step.address,
                    size: size.next_multiple_of(GRANULE),
                    stream,
                    waited: point.waits > 0,
                    stalled: point.stalls > 0,
                    live: !matches!(step.op, Op::Hold { .. }),
                    placed: step.size > 0,
                });
                if now.live > self.peak {
                    (self.peak, self.peak_row) = (now.live, step.number);
                    self.at_peak.clear();
                }
            }
            Op::Free { buffer, .. } => {
                if let Some(life) = slot(&mut self.live, buffer).take() {
                    self.retire(Life { freed: Some(step.number), ..life });
                }
            }
            _ => {}
        }
    }

    /// Brings in the buffers that are still live, and puts the lists in order.
    pub(super) fn finish(&mut self) {
        for life in std::mem::take(&mut self.live).into_iter().flatten() {
            self.retire(life);
        }
        self.thin();
        self.boxes.sort_unstable_by_key(|life| life.born);
        self.at_peak.sort_unstable_by_key(|life| (Reverse(life.size), life.born));
    }

    fn plot(&mut self, point: Point) {
        if (self.rows - 1) >> self.stride == POINTS as u64 {
            self.points = self.points.chunks(2).map(|pair| pair[0].merge(pair[1])).collect();
            self.stride += 1;
        }
        match self.points.get_mut(((self.rows - 1) >> self.stride) as usize) {
            Some(last) => *last = last.merge(point),
            None => self.points.push(point),
        }
    }

    fn retire(&mut self, life: Life) {
        if life.live && life.born <= self.peak_row {
            self.at_peak.push(life.clone());
        }
        self.boxes.extend(life.placed.then_some(life));
        if self.boxes.len() == 2 * BOXES {
            self.thin();
        }
    }

    fn thin(&mut self) {
        if self.boxes.len() > BOXES {
            let area = |life: &Life| {
                u128::from(life.size) * u128::from(life.freed.unwrap_or(self.rows + 1) - life.born)
            };
            self.boxes.select_nth_unstable_by_key(BOXES, |life| Reverse(area(life)));
            self.boxes_left_out += self.boxes.len() - BOXES;
            self.boxes.truncate(BOXES);
        }
    }
}

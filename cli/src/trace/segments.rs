//! The memory that PyTorch's allocator held from the driver, and what was in it at one moment.

use std::collections::BTreeMap;
use std::ops::Range;

use super::run::Time;

/// PyTorch leaves a remainder of up to this much in the block of a large buffer.
const UNSPLIT: u64 = 1 << 20;

/// One allocation from the driver, or a run of the pages of an expandable segment.
#[derive(Clone, Copy, Debug)]
pub(super) struct Segment {
    pub start: u64,
    pub end: u64,
    pub stream: u64,
    /// In a pool of a graph's or the user's own, which serves no other request.
    pub private: bool,
    pub expandable: bool,
    /// For buffers over 1 MiB.
    pub large: bool,
    /// When it went back to the driver.
    pub freed: Option<Time>,
}

/// The segments of one stream at one moment. The five parts after `reserved` add up to it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Holding {
    /// The stream, as the file numbers it.
    pub stream: u64,
    /// All that its segments hold.
    pub reserved: u64,
    /// Blocks in use, with the allocator's rounding.
    pub used: u64,
    /// Blocks that have been freed, and wait for another stream's work.
    pub pending: u64,
    /// Free, in a segment that has a block in use.
    pub fragmented: u64,
    /// Free, in a segment that has none.
    pub cached: u64,
    /// Free, or pending, only for a private pool.
    pub private: u64,
    /// The largest piece of `fragmented` and `cached`.
    pub largest_free: u64,
}

impl Holding {
    /// What the stream's next request could use, if it were in one piece.
    pub fn free(&self) -> u64 {
        self.fragmented + self.cached
    }
}

/// Segments that do not overlap, by their start.
#[derive(Clone, Default)]
pub(super) struct Segments(BTreeMap<u64, Segment>);

impl Segments {
    pub fn insert(&mut self, segment: Segment) {
        if segment.start < segment.end {
            self.remove(segment.start..segment.end);
            self.0.insert(segment.start, segment);
        }
    }

    /// Cuts `range` out, and returns the pieces that were there.
    pub fn remove(&mut self, range: Range<u64>) -> Vec<Segment> {
        let mut pieces = Vec::new();
        while let Some((_, &segment)) = self.0.range(..range.end).next_back()
            && segment.end > range.start
            && !range.is_empty()
        {
            self.0.remove(&segment.start);
            let (start, end) = (segment.start.max(range.start), segment.end.min(range.end));
            let rests = [Segment { end: start, ..segment }, Segment { start: end, ..segment }];
            let rests = rests.into_iter().filter(|rest| rest.start < rest.end);
            self.0.extend(rests.map(|rest| (rest.start, rest)));
            pieces.push(Segment { start, end, ..segment });
        }
        pieces
    }

    pub fn is_private(&self, address: u64) -> bool {
        let below = self.0.range(..=address).next_back();
        below.is_some_and(|(_, segment)| segment.private && address < segment.end)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Segment> {
        self.0.values()
    }

    /// Divides the segments among `blocks`: the addresses of each, and whether it is pending.
    pub fn holdings(&self, mut blocks: Vec<(Range<u64>, bool)>) -> Vec<Holding> {
        blocks.sort_unstable_by_key(|(block, _)| block.start);
        let mut blocks = blocks.into_iter().peekable();
        let mut streams = BTreeMap::new();
        for segment in self.joined() {
            let stream = segment.stream;
            let holding = streams.entry(stream).or_insert(Holding { stream, ..Holding::default() });
            let inside = std::iter::from_fn(|| blocks.next_if(|(at, _)| at.start < segment.end));
            holding.add(&segment, inside.filter(|(block, _)| block.start >= segment.start));
        }
        let mut holdings = Vec::from_iter(streams.into_values());
        holdings.sort_by_key(|holding| std::cmp::Reverse(holding.reserved));
        holdings
    }

    /// With the neighbouring pages of an expandable segment made one, since a block may span them.
    fn joined(&self) -> Vec<Segment> {
        let mut joined: Vec<Segment> = Vec::new();
        for &next in self.iter() {
            let kind = |segment: &Segment| (segment.expandable, segment.stream, segment.private);
            match joined.last_mut() {
                Some(last)
                    if next.expandable && last.end == next.start && kind(last) == kind(&next) =>
                {
                    last.end = next.end;
                }
                _ => joined.push(next),
            }
        }
        joined
    }
}

impl Holding {
    fn add(&mut self, segment: &Segment, blocks: impl Iterator<Item = (Range<u64>, bool)>) {
        self.reserved += segment.end - segment.start;
        let mut blocks = blocks.peekable();
        let first = blocks.peek().map(|(block, _)| block.start);
        self.add_free(segment, first.unwrap_or(segment.end) - segment.start, first.is_some());
        while let Some((block, pending)) = blocks.next() {
            let next = blocks.peek().map_or(segment.end, |(next, _)| next.start);
            let mut gap = next.saturating_sub(block.end);
            // The history gives the size that was asked for, and not that of the block.
            if segment.large && !segment.expandable && gap <= UNSPLIT {
                gap = 0;
            }
            *match (pending, segment.private) {
                (false, _) => &mut self.used,
                (true, false) => &mut self.pending,
                (true, true) => &mut self.private,
            } += next - block.start - gap;
            self.add_free(segment, gap, true);
        }
    }

    fn add_free(&mut self, segment: &Segment, bytes: u64, pinned: bool) {
        if segment.private {
            self.private += bytes;
        } else {
            *(if pinned { &mut self.fragmented } else { &mut self.cached }) += bytes;
            self.largest_free = self.largest_free.max(bytes);
        }
    }
}

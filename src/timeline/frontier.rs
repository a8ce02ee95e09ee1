//! Points on timelines, and the vector clocks made of them.

use core::fmt;

/// A counter of work that only grows: a queue, a semaphore, or one that the caller of an
/// [`arena`](crate::arena) pool keeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Timeline(pub(crate) u32);

impl Timeline {
    /// Stands where there is no timeline. Every epoch paired with it is 0.
    pub(crate) const NONE: Self = Self(u32::MAX);
    /// Ids below this belong to the caller; queues and semaphores take those from here up.
    pub(crate) const OWN: u32 = 8;

    /// The point at which this timeline reaches `epoch`.
    pub const fn at(self, epoch: u64) -> Point {
        Point { timeline: self, epoch }
    }
}

impl fmt::Display for Timeline {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "timeline {}", self.0)
    }
}

/// An epoch on a timeline. Epoch 0 has always completed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(Rust, packed(4))]
pub struct Point {
    epoch: u64,
    timeline: Timeline,
}

impl Point {
    pub(crate) const NONE: Self = Timeline::NONE.at(0);

    /// The timeline.
    pub const fn timeline(self) -> Timeline {
        self.timeline
    }

    /// The epoch.
    pub const fn epoch(self) -> u64 {
        self.epoch
    }
}

/// Without `std` this is every timeline there can be, so a frontier never outgrows it.
const INLINE: usize = if cfg!(feature = "std") { 2 } else { Timeline::OWN as usize };

/// A vector clock: an epoch for each of some timelines, and 0 for the rest.
///
/// It is always exact. With `std` it holds two timelines inline and allocates for more.
#[derive(Clone)]
pub struct Frontier(Points);

/// Sorted by timeline, with no epoch of 0.
#[derive(Clone)]
enum Points {
    /// Leaves the rest unwritten. A move soon after would otherwise stall on the stores that fill it.
    One(Point),
    Inline(u8, [Point; INLINE]),
    #[cfg(feature = "std")]
    Spilled(Vec<Point>),
}

impl Frontier {
    /// The frontier that has always completed, and that every other dominates.
    #[inline]
    pub const fn new() -> Self {
        Self(Points::Inline(0, [Point::NONE; INLINE]))
    }

    /// The frontier of a point whose epoch is not 0.
    #[inline(always)]
    pub(crate) const fn one(point: Point) -> Self {
        Self(Points::One(point))
    }

    /// The frontier of two points on different timelines, whose epochs are not 0.
    #[cfg(feature = "std")]
    #[inline(always)]
    pub(crate) fn two(one: Point, other: Point) -> Self {
        debug_assert_ne!(one.timeline, other.timeline);
        Self(Points::Inline(
            2,
            if one.timeline < other.timeline { [one, other] } else { [other, one] },
        ))
    }

    /// The points, in the order of their timelines.
    #[inline]
    pub fn points(&self) -> &[Point] {
        match &self.0 {
            Points::One(point) => core::slice::from_ref(point),
            Points::Inline(len, points) => points.get(..usize::from(*len)).unwrap_or(&[]),
            #[cfg(feature = "std")]
            Points::Spilled(points) => points,
        }
    }

    /// The only point. With no index to compute, the caller's frontier can stay in registers.
    #[inline(always)]
    pub(crate) fn only(&self) -> Option<Point> {
        match self.0 {
            Points::One(point) | Points::Inline(1, [point, ..]) => Some(point),
            _ => None,
        }
    }

    /// The epoch on `timeline`.
    #[inline]
    pub fn epoch(&self, timeline: Timeline) -> u64 {
        let found = match self.points() {
            few @ ([] | [_] | [_, _] | [_, _, _]) => few.iter().find(|it| it.timeline == timeline),
            many => self.position(timeline).ok().and_then(|at| many.get(at)),
        };
        found.map_or(0, |point| point.epoch)
    }

    /// Whether this is at least `other` on every timeline.
    pub fn dominates(&self, other: &Self) -> bool {
        other.points().iter().all(|point| self.epoch(point.timeline) >= point.epoch())
    }

    /// Raises this to `other` on every timeline.
    pub fn join(&mut self, other: &Self) {
        other.points().iter().for_each(|&point| self.insert(point));
    }

    /// Raises this to `point` on its timeline.
    #[inline]
    pub fn insert(&mut self, point: Point) {
        if point.epoch() == 0 {
            return;
        }
        match self.position(point.timeline) {
            Ok(at) => {
                if let Some(held) = self.points_mut().get_mut(at) {
                    held.epoch = held.epoch().max(point.epoch);
                }
            }
            Err(at) => self.insert_at(at, point),
        }
    }

    /// Makes this equal to `other`, in the room that it has if that is enough.
    #[cfg(feature = "std")]
    pub(crate) fn copy_from(&mut self, other: &Self) {
        match &mut self.0 {
            Points::Spilled(points) => other.points().clone_into(points),
            _ => *self = other.clone(),
        }
    }

    /// Makes sure that the next [`insert`](Self::insert) does not allocate (promise 6).
    #[inline]
    pub(crate) fn reserve_one(&mut self) {
        #[cfg(feature = "std")]
        match &mut self.0 {
            Points::One(_) => {}
            Points::Inline(len, _) if usize::from(*len) < INLINE => {}
            Points::Inline(_, points) => {
                let mut spilled = Vec::with_capacity(2 * INLINE);
                spilled.extend_from_slice(points);
                self.0 = Points::Spilled(spilled);
            }
            Points::Spilled(points) => points.reserve(1),
        }
    }

    /// Keeps the points for which `keep` gives an epoch other than 0, at that epoch.
    #[inline]
    pub(crate) fn rewrite(&mut self, mut keep: impl FnMut(Point) -> u64) {
        let points = self.points_mut();
        let mut kept = 0;
        for at in 0..points.len() {
            let point = points.get(at).map_or(Point::NONE, |&old| old.timeline.at(keep(old)));
            if let Some(place) = points.get_mut(kept).filter(|_| point.epoch() != 0) {
                *place = point;
                kept += 1;
            }
        }
        match &mut self.0 {
            Points::One(_) if kept == 0 => *self = Self::new(),
            Points::One(_) => {}
            Points::Inline(len, _) => *len = kept as u8,
            #[cfg(feature = "std")]
            Points::Spilled(points) => points.truncate(kept),
        }
    }

    #[inline]
    fn position(&self, timeline: Timeline) -> Result<usize, usize> {
        self.points().binary_search_by_key(&timeline, |point| point.timeline)
    }

    #[inline]
    fn points_mut(&mut self) -> &mut [Point] {
        match &mut self.0 {
            Points::One(point) => core::slice::from_mut(point),
            Points::Inline(len, points) => points.get_mut(..usize::from(*len)).unwrap_or(&mut []),
            #[cfg(feature = "std")]
            Points::Spilled(points) => points,
        }
    }

    fn insert_at(&mut self, at: usize, mut point: Point) {
        self.reserve_one();
        match &mut self.0 {
            Points::One(held) => {
                let mut points = [Point::NONE; INLINE];
                (points[0], points[1]) = if at == 0 { (point, *held) } else { (*held, point) };
                self.0 = Points::Inline(2, points);
            }
            Points::Inline(len, points) => {
                points.iter_mut().skip(at).for_each(|held| core::mem::swap(held, &mut point));
                *len += 1;
            }
            #[cfg(feature = "std")]
            Points::Spilled(points) => points.insert(at, point),
        }
    }
}

impl Default for Frontier {
    #[inline]
    fn default() -> Self {
        Self::new()
    }
}

impl From<Point> for Frontier {
    #[inline]
    fn from(point: Point) -> Self {
        if point.epoch() == 0 { Self::new() } else { Self::one(point) }
    }
}

impl FromIterator<Point> for Frontier {
    fn from_iter<I: IntoIterator<Item = Point>>(points: I) -> Self {
        let mut frontier = Self::new();
        points.into_iter().for_each(|point| frontier.insert(point));
        frontier
    }
}

impl PartialEq for Frontier {
    fn eq(&self, other: &Self) -> bool {
        self.points() == other.points()
    }
}

impl Eq for Frontier {}

impl fmt::Debug for Frontier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.points().iter().map(|point| (point.timeline.0, point.epoch));
        f.debug_map().entries(entries).finish()
    }
}

//! Call sites: where in the user's code a buffer was allocated.

use std::cmp::Reverse;
use std::fmt;
use std::rc::Rc;

use hashbrown::HashMap;

/// Call sites that are listed for one moment.
const LISTED: usize = 100;

/// A frame, as the file has it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Frame {
    pub(super) file: Rc<str>,
    pub(super) line: i64,
    pub(super) name: Rc<str>,
}

/// What is known of where buffers came from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Origin {
    /// The innermost frame of the user's own Python.
    Frame(Frame),
    /// The file has no such frame for them.
    NoFrame,
    /// They are older than the recording, and the file has no frame for them.
    Before,
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Frame(Frame { file, line, name }) => write!(f, "{file}:{line}:{name}"),
            Self::NoFrame => f.write_str("(no Python frame, as in a backward pass)"),
            Self::Before => f.write_str("(allocated before the recording)"),
        }
    }
}

/// The buffers of one origin at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    /// Where they were allocated.
    pub origin: Origin,
    /// Their sum.
    pub bytes: u64,
    /// Their number.
    pub buffers: u64,
}

/// The number of an [`Origin`] in its file's [`Sites`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Site(u32);

impl Site {
    pub const NONE: Self = Self(u32::MAX);
    pub const BEFORE: Self = Self(u32::MAX - 1);
}

#[derive(Default)]
pub(super) struct Sites(Vec<Frame>);

impl Sites {
    pub fn add(&mut self, frame: Frame) -> Site {
        self.0.push(frame);
        Site(self.0.len() as u32 - 1)
    }

    pub fn origin(&self, site: Site) -> Origin {
        match site {
            Site::NONE => Origin::NoFrame,
            Site::BEFORE => Origin::Before,
            Site(at) => Origin::Frame(self.0[at as usize].clone()),
        }
    }

    /// Sums buffers by site, largest first. Empty if none of them has a frame.
    pub fn shares(&self, buffers: impl Iterator<Item = (Site, u64)>) -> Vec<Share> {
        let mut sums = HashMap::<Site, (u64, u64)>::new();
        for (site, size) in buffers {
            let sum = sums.entry(site).or_default();
            *sum = (sum.0 + size, sum.1 + 1);
        }
        if sums.keys().all(|&site| site >= Site::BEFORE) {
            return Vec::new();
        }
        let mut sums = Vec::from_iter(sums);
        sums.sort_unstable_by_key(|&(site, (bytes, _))| (Reverse(bytes), site));
        let share = |(site, (bytes, buffers))| Share { origin: self.origin(site), bytes, buffers };
        sums.into_iter().take(LISTED).map(share).collect()
    }
}

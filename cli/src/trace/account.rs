//! What a recording says about the program's own run, under the allocator that it had.

use super::growth::{self, Growth};
use super::recording::Role;
use super::run::{BEFORE, Failed, Life, Ordered, Time};
use super::segments::Holding;
use super::sites::{Origin, Share, Site, Sites};
use crate::Position;

/// PyTorch rounds every block up to this.
const BLOCK: u64 = 512;

/// One line about a device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    /// Such as `cuda:1`.
    pub device: String,
    /// The most bytes live at once.
    pub peak_live: u64,
    /// The most that the file's own allocator held.
    pub reserved: Option<u64>,
    /// Requests that it could not serve.
    pub failures: u64,
}

/// The last request that the file's own allocator could not serve, and the state of memory then.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    /// Where the file has it.
    pub position: Position,
    /// How many rows come before it.
    pub rows: usize,
    /// The size as the file gives it, which may be past every limit.
    pub requested: u64,
    /// The stream, as the file numbers it.
    pub stream: u64,
    /// How many buffers the run allocated after it.
    pub later: u64,
    /// Where it was made, if the file says.
    pub origin: Option<Origin>,
    /// What the driver had left.
    pub device_free: Option<u64>,
    /// What the allocator held.
    pub reserved: Option<u64>,
    /// The bytes in live buffers.
    pub live: u64,
    /// Those buffers, by call site.
    pub sites: Vec<Share>,
    /// The rows, from 0, that allocate those of them whose free is pending.
    pub pending: Vec<usize>,
}

/// The chosen device's run. Sizes of buffers are rounded up to 256, as in a replay.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Account {
    /// Every device in the file, in a format that has devices.
    pub devices: Vec<Summary>,
    /// Entries in the history.
    pub entries: u64,
    /// Whether the file has next to no history, and shows only the moment at which it was written.
    pub one_moment: bool,
    /// The bytes live before the first entry.
    pub live_before: u64,
    /// The first rows, which allocate them.
    pub rows_before: usize,
    /// The most bytes live at once.
    pub peak_live: u64,
    /// The buffers live at that moment, by call site. Empty if the file has no frames.
    pub sites: Vec<Share>,
    /// What the file's own allocator held, after each of these numbers of rows.
    pub reserved: Vec<(usize, u64)>,
    /// Its segments by stream, at the last failure or else at the end. Only a snapshot has them.
    pub streams: Option<Vec<Holding>>,
    /// Whether any of those segments is expandable.
    pub expandable: bool,
    /// Requests that it could not serve.
    pub failures: u64,
    /// The last of them.
    pub failure: Option<Failure>,
    /// The steps up to that failure, or to the end, if there are enough.
    pub growth: Option<Growth>,
}

impl Account {
    pub(super) fn new(ordered: &Ordered, sites: &Sites) -> Self {
        let run = &ordered.run;
        let moment = run.failed.map_or(run.now(), |(time, _)| time);
        let block = |life: &Life| {
            let size = life.block.unwrap_or(life.buffer.size.next_multiple_of(BLOCK));
            (life.buffer.address..life.buffer.address.saturating_add(size), life.is_pending(moment))
        };
        let segments = run.segments.as_ref();
        let in_rows = |&(time, bytes)| (ordered.rows_until(time), bytes);
        Self {
            devices: Vec::new(),
            entries: run.now().into(),
            one_moment: segments.is_some() && run.now() <= 1,
            live_before: ordered.live(BEFORE).map(Life::bytes).sum(),
            rows_before: ordered.rows_until(BEFORE),
            peak_live: ordered.peak_live,
            sites: shares(ordered, ordered.peak_time, sites),
            reserved: run.reserved.iter().map(in_rows).collect(),
            streams: segments.map(|all| all.holdings(ordered.live(moment).map(block).collect())),
            expandable: segments.is_some_and(|all| all.iter().any(|segment| segment.expandable)),
            failures: run.failures,
            failure: run.failed.map(|(time, failed)| failure(ordered, time, &failed, sites)),
            growth: growth::find(ordered, moment, sites),
        }
    }
}

fn shares(ordered: &Ordered, time: Time, sites: &Sites) -> Vec<Share> {
    sites.shares(ordered.live(time).map(|life| (life.buffer.site, life.bytes())))
}

fn failure(ordered: &Ordered, time: Time, failed: &Failed, sites: &Sites) -> Failure {
    let rows = ordered.rows_until(time);
    let pending = |&row: &usize| {
        let life = ordered.life(&ordered.changes[row]);
        life.is_pending(time) && life.buffer.role == Role::Buffer
    };
    let reserved = ordered.run.reserved.iter().take_while(|&&(since, _)| since < time).last();
    let later =
        ordered.run.lives.iter().filter(|life| life.born > time && life.buffer.role != Role::Pool);
    Failure {
        position: ordered.run.position(time),
        rows,
        requested: failed.size,
        stream: failed.stream,
        later: later.count() as u64,
        origin: (failed.site != Site::NONE).then(|| sites.origin(failed.site)),
        device_free: failed.device_free,
        reserved: reserved.map(|&(_, bytes)| bytes),
        live: ordered.live(time).map(Life::bytes).sum(),
        sites: shares(ordered, time, sites),
        pending: (0..rows).filter(pending).collect(),
    }
}

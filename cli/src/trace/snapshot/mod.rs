//! PyTorch's memory snapshot: for each device, the latest events and the segments held at the end.

mod frames;
mod history;
mod objects;
mod pickle;
pub(super) mod viewer;

use std::collections::BTreeMap;

use frames::Frames;
use history::Device;
use objects::Value;

use super::advice;
use super::decode::Input;
use super::recording::Recording;
use super::row::Notes;
use crate::{Error, Result};

/// The keys that are read.
#[rustfmt::skip]
const VOCABULARY: &[&str] = &[
    "device_traces", "action", "addr", "size", "stream", "device_free", "time_us", "pool_id",
    "segments", "device", "address", "total_size", "segment_type", "segment_pool_id",
    "is_expandable", "blocks", "requested_size", "state", "history", "real_size",
    "frames", "filename", "line", "name",
];

pub(super) fn read(input: Input<'_>, device: Option<&str>, notes: &mut Notes) -> Result<Recording> {
    let (mut objects, root) = pickle::read(input, VOCABULARY)?;
    // `torch.cuda.memory_snapshot()` returns the segments alone.
    let segments = if objects.is_list(root) { root } else { objects.get(root, "segments") };
    let traces = objects.get(root, "device_traces");
    let empty_list = objects.is_list(root) && objects.items(root).next().is_none();
    let mut devices = BTreeMap::<i64, Device>::new();
    for (index, entries) in (0..).zip(objects.take_items(traces)) {
        let entries = objects.take_items(entries);
        if entries.iter().any(|&entry| history::action(&objects, entry).is_some()) {
            devices.entry(index).or_default().entries = entries;
        }
    }
    for segment in objects.take_items(segments) {
        if objects.get(segment, "total_size") != Value::OTHER {
            let index = objects.integer(objects.get(segment, "device")).unwrap_or(0);
            let blocks = objects.take_items(objects.get(segment, "blocks"));
            devices.entry(index).or_default().segments.push((segment, blocks));
        }
    }
    if devices.is_empty() {
        let what = match objects.get(root, "segments") {
            Value::OTHER if !empty_list => "the pickle is not a PyTorch memory snapshot",
            _ => {
                "the snapshot has no history and no memory. It has to come from the process that \
                 uses the GPU, under PyTorch's own allocator"
            }
        };
        return Err(Error::input(format!("{what}: {}", advice::RECORD)));
    }
    let (mut frames, listed) = (Frames::default(), objects.is_list(segments));
    let runs = devices.into_iter().map(|(index, device)| {
        Ok((format!("cuda:{index}"), device.run(&objects, &mut frames, listed)?))
    });
    let runs = runs.collect::<Result<_>>()?;
    drop(objects);
    Recording::of_device(runs, device, &frames.sites, notes)
}

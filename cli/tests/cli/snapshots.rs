//! Snapshots of each kind give the figures of the run that wrote them.

use fencepool_cli::explain::Explanation;
use fencepool_cli::trace::Trace;
use serde_json::{Value, json};

use crate::support::{Folder, MIB, gzip, ops, sample, viewer_page};
use crate::torch::{Gpu, pickle, snapshot};

/// What the file alone says.
pub fn explained(file: &[u8]) -> Value {
    Explanation::recorded(&Trace::open(file, None).unwrap()).unwrap().json()
}

#[test]
fn any_tail_of_a_random_history_gives_the_true_figures() {
    for seed in 0..150 {
        let (mut dice, mut gpu) = (fastrand::Rng::with_seed(seed), Gpu::default());
        let (begins, fails) = (dice.u32(..40), dice.u32(40..60));
        let live = |gpu: &Gpu| gpu.blocks().map(|block| block.requested).sum::<u64>();
        let reserved = |gpu: &Gpu| gpu.segments.iter().map(|segment| segment.size).sum::<u64>();
        let (mut before, mut peak, mut most, mut room) = (0, 0, 0, [0; 4]);
        for turn in 0..70 {
            if turn == begins {
                gpu.history.clear();
                (before, peak, most) = (live(&gpu), live(&gpu), reserved(&gpu));
            }
            let blocks = Vec::from_iter(gpu.blocks().map(|block| block.address));
            match dice.u32(..10) {
                _ if turn == fails => {
                    gpu.with(0, false).fail(50 * MIB, 0);
                    for segment in &gpu.segments {
                        let pending = segment.blocks.iter().filter(|block| block.pending);
                        let [free, waits] =
                            if segment.private { [3, 3] } else { [segment.stream as usize, 2] };
                        room[free] += segment.gaps().map(|gap| gap.0).sum::<u64>();
                        room[waits] += pending.map(|block| block.size).sum::<u64>();
                    }
                }
                0 => gpu.trim(),
                1..7 if !blocks.is_empty() => gpu.step_free(blocks[dice.usize(..blocks.len())]),
                kind => drop(
                    gpu.with(dice.u64(..2), kind == 9).alloc(dice.u64(1..20) * 2 * MIB, "a.py"),
                ),
            }
            (peak, most) = (peak.max(live(&gpu)), most.max(reserved(&gpu)));
        }
        let json = explained(&gpu.file());
        let figures = ["live_before", "peak_live", "recorded_reserved"];
        assert_eq!(
            figures.map(|key| &json[format!("{key}_bytes")]),
            [before, peak, most],
            "{seed}"
        );
        let parts = ["own_stream_free", "other_streams_free", "pending", "private_idle"];
        assert_eq!(parts.map(|key| &json["oom"][format!("{key}_bytes")]), room, "{seed}");
    }
}

#[test]
fn replay_and_fit_count_what_was_live_before_and_leave_nothing_to_add() {
    let mut gpu = Gpu::default();
    let (_, old) = (gpu.alloc(20 * MIB, "a.py"), gpu.alloc(30 * MIB, "a.py"));
    gpu.history.clear();
    gpu.alloc(10 * MIB, "a.py");
    gpu.free(old);
    gpu.alloc(24 * MIB, "a.py");
    let folder = Folder::with(gpu.file());
    for json in [folder.json("replay t --verify"), folder.json("fit t")] {
        let keys = ["peak_live_bytes", "live_before_bytes", "live_at_start_bytes"];
        assert_eq!(keys.map(|key| &json[key]), [60 * MIB, 50 * MIB, 0]);
    }
    folder.fails("replay t --budget 40MiB", 1, "the start of the recording: cannot allocate");
}

#[test]
fn a_remainder_that_stays_in_a_block_is_not_free() {
    let mut gpu = Gpu::default();
    let buffers = [(); 6].map(|()| gpu.alloc(3 * MIB + 512, "a.py"));
    gpu.fail(4 * MIB, 0);
    buffers.into_iter().for_each(|buffer| gpu.free(buffer));
    let oom = &explained(&gpu.file())["oom"];
    assert_eq!([&oom["own_stream_free_bytes"], &oom["cause"]], [&json!(0), &json!("live")]);
}

#[test]
fn a_private_pool_takes_its_whole_size_and_only_its_buffers_are_live() {
    let mut gpu = Gpu::default();
    let scratch = gpu.with(5, true).alloc(50 * MIB, "graph.py");
    gpu.alloc(2 * MIB, "graph.py");
    gpu.free(scratch);
    gpu.with(0, false).alloc(30 * MIB, "a.py");
    gpu.fail(20 * MIB, 2 * MIB);
    let folder = Folder::with(gpu.file());
    assert_eq!(folder.json("replay t --verify --report r.html")["peak_live_bytes"], 52 * MIB);
    let fit = folder.json("fit t");
    assert!(fit["smallest_budget_bytes"].as_u64() >= Some(82 * MIB), "{fit}");
    assert!(fit["budget_with_failed_request_bytes"].as_u64() >= Some(102 * MIB), "{fit}");
    assert!(folder.succeeds("explain t").contains("50.00 MiB was idle in a private pool"));
}

#[test]
fn a_snapshot_with_no_history_says_what_it_holds_and_how_to_record_one() {
    let mut gpu = Gpu::default();
    let first = gpu.alloc(40 * MIB, "a.py");
    gpu.free(first);
    gpu.alloc(30 * MIB, "weights.py");
    gpu.with(7, false).alloc(6 * MIB, "batch.py");
    let one_entry = {
        gpu.history.drain(..gpu.history.len() - 1);
        gpu.file()
    };
    gpu.history.clear();
    for file in [one_entry, gpu.file(), pickle(&snapshot(&[&gpu])["segments"])] {
        let folder = Folder::with(file);
        let json = folder.json("explain t");
        assert_eq!(
            [&json["peak_live_bytes"], &json["recorded_reserved_bytes"]],
            [36 * MIB, 46 * MIB]
        );
        assert_eq!(
            json["sites"][0],
            json!({ "frame": "weights.py:1:f", "bytes": 30 * MIB, "buffers": 1 })
        );
        assert_eq!(
            [&json["streams"][0]["fragmented_bytes"], &json["streams"][1]["stream"]],
            [10 * MIB, 7]
        );
        assert_eq!(
            [&json["has_history"], &json["needed_budget_bytes"]],
            [&json!(false), &json!(null)]
        );
        assert!(folder.succeeds("explain t").contains("_record_memory_history"));
        let (status, output, warning) = folder.run("fit t");
        assert!(status == 0 && output.contains("36.00 MiB") && warning.contains("no history"));
    }
}

#[test]
fn a_snapshot_with_no_buffers_is_no_successful_replay() {
    let mut gpu = Gpu::default();
    let only = gpu.alloc(4 * MIB, "a.py");
    gpu.free(only);
    gpu.history.clear();
    let folder = Folder::with(gpu.file());
    assert_eq!(folder.json("explain t")["streams"][0]["cached_bytes"], 4 * MIB);
    folder.fails("replay t", 2, "no buffers to replay");
    folder.fails("fit t", 2, "no buffers to replay");
    Folder::with(Gpu::default().file()).fails("explain t", 2, "no history and no memory");
}

#[test]
fn an_old_snapshot_has_no_block_addresses_and_keeps_frames_under_history() {
    let frames = json!([{ "filename": "old.py", "line": 3, "name": "f" }]);
    let used = |address: u64| json!({ "size": 4 * MIB, "state": "active_allocated", "history": [{ "addr": address, "real_size": 3 * MIB, "frames": frames }] });
    let blocks = json!([{ "size": 4 * MIB, "state": "inactive" }, used(5 * MIB), used(9 * MIB)]);
    let entry = |action, address: u64| json!({ "action": action, "addr": address, "size": 3 * MIB, "stream": 0 });
    let json = explained(&pickle(&json!({
        "segments": [{ "device": 0, "address": MIB, "total_size": 12 * MIB, "stream": 0, "blocks": blocks }],
        "device_traces": [[entry("alloc", 9 * MIB), entry("free_requested", MIB)]],
    })));
    assert_eq!([&json["live_before_bytes"], &json["peak_live_bytes"]], [6 * MIB, 9 * MIB]);
    assert_eq!(json["sites"][0], json!({ "frame": "old.py:3:f", "bytes": 6 * MIB, "buffers": 2 }));
}

#[test]
fn the_pages_of_an_expandable_segment_make_one_piece() {
    let page = |action, at: u64| json!({ "action": action, "addr": at * 20 * MIB, "size": 20 * MIB, "stream": 0 });
    let failure =
        json!({ "action": "oom", "size": 50 * MIB, "device_free": 12 * MIB, "stream": 0 });
    let entries = [
        page("segment_map", 1),
        page("segment_map", 2),
        failure,
        page("segment_unmap", 1),
        page("segment_unmap", 2),
    ];
    let json = explained(&pickle(&json!({ "segments": [], "device_traces": [entries] })));
    assert_eq!(
        [&json["recorded_reserved_bytes"], &json["streams"][0]["largest_free_bytes"]],
        [40 * MIB; 2]
    );
}

#[test]
fn a_history_that_skips_either_half_of_a_free_has_the_same_peak() {
    for skipped in ["free_requested", "free_completed"] {
        let mut gpu = Gpu::default();
        for size in [8, 30, 4] {
            let buffer = gpu.alloc(size * MIB, "a.py");
            gpu.fail(99 * MIB, 0);
            gpu.free(buffer);
        }
        gpu.history.retain(|entry| entry["action"] != skipped);
        let json = explained(&gpu.file());
        assert_eq!([&json["peak_live_bytes"], &json["oom"]["pending_bytes"]], [30 * MIB, 0]);
    }
}

#[test]
fn the_device_that_failed_comes_first_and_then_the_fullest() {
    let [mut busy, mut full, mut failed] = [(); 3].map(|()| Gpu::default());
    for _ in 0..9 {
        busy.alloc(2 * MIB, "a.py");
    }
    full.alloc(90 * MIB, "a.py");
    failed.alloc(30 * MIB, "a.py");
    assert_eq!(explained(&pickle(&snapshot(&[&busy, &full, &failed])))["device"], "cuda:1");
    failed.fail(10 * MIB, 0);
    let folder = Folder::with(pickle(&snapshot(&[&busy, &full, &failed])));
    let json = folder.json("explain t");
    let peaks: Value = json["devices"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| it["peak_live_bytes"].clone())
        .collect();
    assert_eq!((&json["device"], peaks), (&json!("cuda:2"), json!([18 * MIB, 90 * MIB, 30 * MIB])));
    assert_eq!(folder.json("replay t")["trace_device"], "cuda:2");
    assert_eq!(folder.json("explain t --trace-device 1")["device"], "cuda:1");
    folder.fails("explain t --trace-device 3", 2, "only on cuda:0, cuda:1, cuda:2");
}

#[test]
fn the_viewer_page_reads_as_the_snapshot_in_it() {
    let file = sample("snapshot-4.pickle");
    let page = viewer_page(&file);
    assert_eq!(ops(&page), ops(&file));
    assert_eq!(explained(&gzip(page.replace('\n', "\r\n"))), explained(&file));
    Folder::with(&page[..page.len() / 2]).fails("explain t", 2, "cut short");
}

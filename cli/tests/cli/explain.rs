//! `fencepool explain`: the cause, the call sites, what grew, and what would help.

use serde_json::{Value, json};

use crate::snapshots::explained;
use crate::support::{Folder, HEADER, MIB, sample};
use crate::torch::Gpu;

/// 6 MiB is free on stream 0 in two pieces, 8 is cached on stream 1, and 4 is pending.
fn crowded() -> Gpu {
    let mut gpu = Gpu::default();
    let whole = gpu.alloc(26 * MIB, "a.py");
    gpu.free(whole);
    let pieces = [3, 8, 3, 8, 4].map(|size| gpu.alloc(size * MIB, "a.py"));
    let side = gpu.with(1, false).alloc(8 * MIB, "a.py");
    [pieces[0], pieces[2], side].into_iter().for_each(|buffer| gpu.free(buffer));
    gpu.with(0, false).step_free(pieces[4]);
    gpu
}

#[test]
fn the_cause_changes_at_the_exact_byte_and_is_said_in_plain_words() {
    for (size, cause, words) in [
        (4 * MIB, "fragmentation", "enough for the request, but not for its segment"),
        (4 * MIB + 1, "fragmentation", "6.00 MiB free, but the largest piece was 3.00 MiB"),
        (10 * MIB, "fragmentation", "expandable_segments"),
        (10 * MIB + 1, "streams", "8.00 MiB was free only for other streams, and 4.00 MiB was"),
        (22 * MIB, "streams", "other streams held it"),
        (22 * MIB + 1, "live", "1 B too little, so no allocator helps"),
    ] {
        let mut gpu = crowded();
        gpu.fail(size, 4 * MIB);
        let oom = &explained(&gpu.file())["oom"];
        assert_eq!([&oom["requested_bytes"], &oom["cause"]], [&json!(size), &json!(cause)]);
        let answer = Folder::with(gpu.file()).succeeds("explain t");
        assert!(answer.contains(words) && answer.contains("at asks.py:1:f"), "{answer}");
    }
}

/// The answer when `size` fails on `gpu`.
fn failing(mut gpu: Gpu, size: u64, device_free: u64) -> String {
    gpu.fail(size, device_free);
    Folder::with(gpu.file()).succeeds("explain t")
}

fn holding(size: u64) -> Gpu {
    let mut gpu = Gpu::default();
    gpu.alloc(size, "a.py");
    gpu
}

#[test]
fn a_small_request_is_judged_by_its_segment_which_pytorchs_message_names() {
    let answer = failing(holding(100 * MIB), 3 * MIB, 20 * MIB - 1);
    for words in ["fragmentation", "up to a segment of 20.00 MiB", "would have served"] {
        assert!(answer.contains(words), "{words}: {answer}");
    }
    assert!(failing(holding(100 * MIB), 3 * MIB, 20 * MIB).contains("memory fraction"));
    assert!(!failing(holding(100 * MIB), 30 * MIB, 0).contains("rounds"));
}

#[test]
fn a_piece_that_was_large_enough_is_not_called_too_small() {
    let answer = failing(crowded(), MIB, 0);
    assert!(answer.contains("separate segments") && !answer.contains("in pieces"), "{answer}");
}

#[test]
fn a_nearly_full_device_is_told_to_hold_less_whatever_the_cause() {
    for device_free in [10 * MIB, 21 * MIB] {
        let answer = failing(holding(2000 * MIB), 3 * MIB, device_free);
        let left =
            format!("nearly full: this request would have left {}.00", device_free / MIB - 3);
        assert!(answer.contains(&left) && answer.contains("a smaller batch"), "{answer}");
    }
    assert!(!failing(crowded(), 5 * MIB, 4 * MIB).contains("nearly full"));
}

#[test]
fn a_request_larger_than_the_device_is_not_blamed_on_other_tensors() {
    let [fits, alone] = [0, 1].map(|more| failing(holding(40 * MIB), 60 * MIB + more, 20 * MIB));
    assert!(fits.contains("Hold less") && !fits.contains("alone"), "{fits}");
    assert!(alone.contains("alone is more than the 60.00 MiB"), "{alone}");
    assert!(alone.contains("that one tensor") && !alone.contains("Hold less"), "{alone}");
}

#[test]
fn memory_that_pytorch_once_had_and_could_not_get_again_points_to_another_process() {
    let [lost, kept] = [10 * MIB, 60 * MIB].map(|device_free| {
        let mut gpu = holding(40 * MIB);
        let early = gpu.alloc(60 * MIB, "a.py");
        gpu.free(early);
        gpu.trim();
        failing(gpu, 70 * MIB, device_free)
    });
    assert!(lost.contains("had 100.00 MiB, so another process or library held 50.00"), "{lost}");
    assert!(!kept.contains("At another time"), "{kept}");
}

#[test]
fn a_failure_that_the_run_outlived_is_not_called_its_end() {
    let mut gpu = holding(40 * MIB);
    gpu.fail(3 * MIB, 10 * MIB);
    let ended = Folder::with(gpu.file()).succeeds("explain t");
    assert!(ended.contains("asked for next") && !ended.contains("went on"), "{ended}");
    for _ in 0..3 {
        let buffer = gpu.alloc(2 * MIB, "a.py");
        gpu.free(buffer);
    }
    let folder = Folder::with(gpu.file());
    assert_eq!(folder.json("explain t")["oom"]["later_allocations"], 3);
    let answer = folder.succeeds("explain t");
    assert!(answer.contains("went on to make 3 more allocations"), "{answer}");
    assert!(answer.contains("would have served") && !answer.contains("for next"), "{answer}");
}

#[test]
fn a_device_with_room_points_to_a_memory_fraction_and_promises_nothing() {
    let mut gpu = crowded();
    gpu.fail(20 * MIB, 900 * MIB);
    let answer = Folder::with(gpu.file()).succeeds("explain t");
    assert!(
        answer.contains("memory fraction") && !answer.contains("would have served"),
        "{answer}"
    );
}

#[test]
fn the_last_failure_is_judged_at_its_own_entry_and_the_others_are_counted() {
    let mut gpu = crowded();
    gpu.fail(5 * MIB, 0);
    gpu.fail(99 * MIB, 0);
    let late = gpu.alloc(200 * MIB, "late.py");
    gpu.free(late);
    let folder = Folder::with(gpu.file());
    let oom = &folder.json("explain t")["oom"];
    assert_eq!(
        [&oom["count"], &oom["requested_bytes"], &oom["live_bytes"]],
        [2, 99 * MIB, 20 * MIB]
    );
    let answer = folder.succeeds("explain t");
    for words in
        ["do not fit", "last of 2", "220.00 MiB that was live at the peak", "live at the failure"]
    {
        assert!(answer.contains(words), "{words}: {answer}");
    }
}

#[test]
fn fencepool_helps_only_if_its_budget_is_within_what_pytorch_had() {
    let advice = |size| {
        let mut gpu = Gpu::default();
        let (side, _) = (gpu.with(1, false).alloc(60 * MIB, "a.py"), gpu.alloc(40 * MIB, "a.py"));
        gpu.step_free(side);
        gpu.with(0, false).fail(size, 20 * MIB);
        let folder = Folder::with(gpu.file());
        let needed = folder.json("explain t")["needed_budget_bytes"].clone();
        assert_eq!(needed, folder.json("fit t")["budget_with_failed_request_bytes"]);
        assert!(needed.as_u64() >= Some(40 * MIB + size));
        folder.succeeds("explain t")
    };
    assert!(advice(50 * MIB).contains("fencepool would have served this request"));
    assert!(advice(82 * MIB).contains("fencepool would not help"));
}

#[test]
fn an_impossible_request_is_reported_and_costs_no_other_figure() {
    for size in [2 << 40, 64 << 40, u64::MAX] {
        let mut gpu = crowded();
        gpu.fail(size, MIB);
        let folder = Folder::with(gpu.file());
        let json = folder.json("explain t --report r.html");
        assert_eq!(
            [&json["oom"]["requested_bytes"], &json["needed_budget_bytes"]],
            [&json!(size), &Value::Null]
        );
        assert!(folder.succeeds("explain t").contains("the request is impossible"));
        let fit = folder.json("fit t");
        assert_eq!([&fit["failed_request_bytes"], &fit["peak_live_bytes"]], [size, 34 * MIB]);
        assert!(fit["budget_with_failed_request_bytes"].is_null());
    }
}

#[test]
fn sites_are_those_of_the_peak_and_cannot_steer_a_terminal() {
    let (mut gpu, odd) = (Gpu::default(), "a\u{1b}[2J\n.py");
    let early = gpu.alloc(18 * MIB, "early.py");
    gpu.free(early);
    let held = [(10, odd), (16, "torch_extras/b.py"), (10, odd)]
        .map(|(size, site)| gpu.alloc(size * MIB, site));
    held.into_iter().for_each(|buffer| gpu.free(buffer));
    gpu.alloc(30 * MIB, "late.py");
    let expected = json!([
        { "frame": format!("{odd}:1:f"), "bytes": 20 * MIB, "buffers": 2 },
        { "frame": "torch_extras/b.py:1:f", "bytes": 16 * MIB, "buffers": 1 },
    ]);
    assert_eq!(explained(&gpu.file())["sites"], expected);
    let answer = Folder::with(gpu.file()).succeeds("explain t");
    assert!(answer.contains(r"a\u{1b}[2J\n.py:1:f") && !answer.contains('\u{1b}'), "{answer}");
}

#[test]
fn what_is_kept_or_lengthened_in_each_step_grows_and_nothing_else_does() {
    let mut gpu = Gpu::default();
    for _ in 0..30 {
        gpu.alloc(2 * MIB, "weights.py");
    }
    let (mut cache, mut output) = (gpu.alloc(2 * MIB, "cache.py"), gpu.alloc(2 * MIB, "output.py"));
    for step in 0..9 {
        let batch = gpu.alloc(2 * MIB, "batch.py");
        let layers = [(); 4].map(|()| gpu.alloc(4 * MIB, "layer.py"));
        gpu.free(output);
        output = gpu.alloc((4 + step % 5 * 2) * MIB, "output.py");
        let old = std::mem::replace(&mut cache, gpu.alloc((4 + 2 * step) * MIB, "cache.py"));
        layers.into_iter().chain([batch, old]).for_each(|buffer| gpu.free(buffer));
        gpu.alloc(6 * MIB, "kept.py");
        if step == 0 {
            gpu.alloc(50 * MIB, "optimizer.py");
        }
    }
    let sites = [("kept.py:1:f", 6 * MIB), ("cache.py:1:f", 2 * MIB)];
    let sites = sites.map(|(frame, bytes)| json!({ "frame": frame, "bytes_per_step": bytes }));
    assert_eq!(explained(&gpu.file())["growth"]["sites"], json!(sites));
    assert!(explained(&crowded().file())["growth"]["sites"][0].is_null());
}

#[test]
fn a_real_snapshot_agrees_with_the_message_that_pytorch_printed() {
    // "Tried to allocate 72.00 MiB ... 2.00 MiB is free ... 217.96 MiB is reserved by PyTorch but unallocated"
    let json = explained(&sample("out-of-memory.pickle.gz"));
    let mib = |key: &str| format!("{:.2}", json["oom"][key].as_f64().unwrap() / MIB as f64);
    let keys = ["requested_bytes", "device_free_bytes", "own_stream_free_bytes"];
    assert_eq!(keys.map(mib), ["72.00", "2.00", "217.96"]);
    assert_eq!(json["growth"]["steps"], 16);
    assert_eq!(
        [&json["sites"][0]["frame"], &json["growth"]["sites"][0]["frame"]],
        ["train.py:24:train"; 2]
    );
}

#[test]
fn a_profile_counts_what_was_allocated_before_it_and_keeps_its_failure() {
    let event = |name, time, bytes: i64, total: u64| {
        let args = json!({ "Bytes": bytes, "Addr": time, "Device Type": 1, "Device Id": 0, "Total Allocated": total, "Total Reserved": 20_480 });
        json!({ "name": name, "ts": time, "args": args })
    };
    let events = [
        event("[memory]", 1, 1024, 9216),
        event("[OutOfMemory]", 2, 4096, 9216),
        event("[memory]", 3, -2048, 7168),
    ];
    let folder = Folder::with(json!(events).to_string());
    let json = folder.json("explain t");
    assert_eq!(
        [&json["live_before_bytes"], &json["peak_live_bytes"], &json["oom"]["requested_bytes"]],
        [8192, 9216, 4096]
    );
    assert_eq!(json["oom"]["cause"], "unknown");
    assert!(folder.succeeds("explain t").contains("11.00 KiB that no tensor used"));
}

#[test]
fn an_rmm_log_has_a_failure_and_may_be_cut_in_its_last_row() {
    let log = sample("rmm.csv");
    let json = explained(&log);
    let figures =
        [&json["live_before_bytes"], &json["peak_live_bytes"], &json["oom"]["requested_bytes"]];
    assert_eq!(figures, [MIB, 7 * MIB, 900 * MIB]);
    let (status, output, warning) =
        Folder::with([&log[..], b"7,09:30:01.0,allocate,0x7f,10"].concat()).run("explain t --json");
    assert!(status == 0 && warning.contains("cut short in line 11"), "{warning}");
    assert_eq!(serde_json::from_str::<Value>(&output).unwrap()["peak_live_bytes"], 7 * MIB);
}

#[test]
fn a_trace_of_our_own_has_its_peak_explained_unless_it_is_empty() {
    let json = Folder::with(format!("{HEADER}alloc,a,1,s\nalloc,b,257,s\nfree,a,,s\n"))
        .json("explain t --report r.html");
    assert_eq!([&json["peak_live_bytes"], &json["oom"]], [&json!(768), &Value::Null]);
    Folder::with(HEADER).fails("explain t", 2, "allocates nothing");
}

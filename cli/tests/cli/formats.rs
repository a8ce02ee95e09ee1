//! Each sample means what it has always meant.

use fencepool_cli::trace::Op::{self, Alloc, Free, Record, Skip, Sync, Use, Wait};
use fencepool_cli::trace::{self, Format, Notes, Trace};

use crate::support::{HEADER, gzip, ops, sample};

/// The account of a recorded run has tests of its own.
fn read(bytes: &[u8], device: Option<&str>) -> (Format, Vec<Op>, Notes) {
    let mut trace = Trace::open(bytes, device).unwrap();
    let ops = trace.rows().unwrap().into_iter().map(|row| row.op).collect();
    (trace.format(), ops, Notes { account: None, ..trace.notes().clone() })
}

fn alloc(buffer: u32, size: u64, stream: u32) -> Op {
    Alloc { buffer, size, stream }
}

fn free(buffer: u32, stream: u32) -> Op {
    Free { buffer, stream }
}

#[test]
fn the_sample_trace_holds_every_operation() {
    let expected = vec![
        alloc(0, 3_000_000, 0),
        alloc(1, 0, 0),
        Record { event: 0, stream: 0 },
        Wait { event: 0, stream: 1 },
        Use { buffer: 0, stream: 1 },
        alloc(2, 1 << 20, 1),
        free(2, 1),
        Record { event: 0, stream: 1 },
        free(0, 0),
        alloc(0, 4 << 20, 0),
        Wait { event: 0, stream: 0 },
        Sync { stream: Some(1) },
        alloc(2, 1, 2),
        free(1, 2),
        free(0, 0),
        Sync { stream: None },
        alloc(0, 5_000_000, 1),
    ];
    assert_eq!(read(&sample("trace.csv"), None), (Format::Native, expected, Notes::default()));
}

#[test]
fn a_trace_that_starts_mid_run_keeps_its_row_numbers() {
    let (_, ops, notes) =
        read(format!("{HEADER}use,old,,0\nfree,old,,0\nalloc,old,1,0").as_bytes(), None);
    assert_eq!((ops, notes.unmatched_frees), (vec![Skip, Skip, alloc(0, 1, 0)], 1));
}

#[test]
fn intervals_are_sorted_with_frees_before_allocations() {
    let expected = vec![
        alloc(0, 8192, 0),
        alloc(1, 100, 0),
        free(0, 0),
        alloc(0, 4096, 0),
        free(0, 0),
        free(1, 0),
    ];
    let notes = Notes { reserved: Some(8292), ..Notes::default() };
    assert_eq!(read(&sample("minimalloc.csv"), None), (Format::Intervals, expected, notes));
}

#[test]
fn a_snapshot_keeps_a_buffer_until_its_free_completes() {
    // The first two were live before the history.
    let expected = vec![
        alloc(0, 4096, 0),
        alloc(1, 300, 0),
        alloc(2, 1000, 0),
        free(0, 0),
        alloc(0, 3 << 20, 1),
        alloc(3, 2 << 20, 1),
        free(0, 1),
        free(3, 1),
    ];
    let notes = Notes {
        unmatched_frees: 1,
        reserved: Some(22 << 20),
        device: Some("cuda:1".into()),
        ..Notes::default()
    };
    for name in ["snapshot-2.pickle", "snapshot-4.pickle"] {
        assert_eq!(read(&sample(name), None), (Format::Snapshot, expected.clone(), notes.clone()));
    }
}

#[test]
fn a_profile_is_put_in_order_of_time_across_threads() {
    let notes = Notes {
        unmatched_frees: 1,
        reserved: Some(22 << 20),
        device: Some("cuda:0".into()),
        ..Notes::default()
    };
    let expected =
        vec![alloc(0, 1024, 0), alloc(1, 4096, 0), free(1, 0), free(0, 0), alloc(0, 2 << 20, 0)];
    assert_eq!(read(&sample("profile.json"), None), (Format::Profiler, expected, notes));
}

#[test]
fn an_rmm_log_frees_on_the_stream_that_it_names() {
    let expected = vec![
        alloc(0, 1 << 20, 0),
        alloc(1, 4 << 20, 0),
        alloc(2, 2 << 20, 1),
        free(0, 0),
        free(1, 0),
        alloc(1, 3 << 20, 0),
        free(2, 0),
    ];
    let notes = Notes { unmatched_frees: 1, ..Notes::default() };
    assert_eq!(read(&sample("rmm.csv"), None), (Format::Rmm, expected, notes));
}

#[test]
fn an_address_allocated_twice_is_freed_between() {
    let event = r#"{"name": "[memory]", "ts": 1, "args": {"Bytes": 8, "Addr": 16}}"#;
    let (_, ops, notes) = read(format!("[{event},{event}]").as_bytes(), None);
    assert_eq!((ops, notes.missing_frees), (vec![alloc(0, 8, 0), free(0, 0), alloc(0, 8, 0)], 1));
}

#[test]
fn another_device_can_be_chosen() {
    let (_, ops, notes) = read(&sample("snapshot-4.pickle"), Some("CUDA:0"));
    assert_eq!((ops, notes.reserved), (vec![alloc(0, 8, 0)], Some(2 << 20)));
    let (_, ops, notes) = read(&sample("profile.json"), Some("cpu"));
    assert_eq!((ops, notes.reserved), (vec![alloc(0, 64, 0)], None));
    let error = Trace::open(&sample("profile.json")[..], Some("cuda:7")).unwrap_err();
    assert!(error.to_string().contains("only on cpu, cuda:0"), "{error}");
}

const SAMPLES: [&str; 6] = [
    "rmm.csv",
    "trace.csv",
    "minimalloc.csv",
    "profile.json",
    "snapshot-2.pickle",
    "snapshot-4.pickle",
];

#[test]
fn every_format_reads_the_same_gzipped() {
    for bytes in SAMPLES.map(sample) {
        let (first, second) = bytes.split_at(bytes.len() / 2);
        for packed in [gzip(&bytes), gzip(gzip(&bytes)), [gzip(first), gzip(second)].concat()] {
            assert_eq!(ops(packed), ops(&bytes));
        }
    }
}

#[test]
fn a_cut_recording_or_archive_is_never_taken_for_a_whole_one() {
    let mut files: Vec<_> = SAMPLES.map(sample).iter().map(gzip).collect();
    files.extend(SAMPLES[3..].iter().map(|name| sample(name).trim_ascii_end().to_vec()));
    for bytes in files {
        for length in 0..bytes.len() {
            assert!(trace::parse(&bytes[..length]).is_err(), "{length} of {} bytes", bytes.len());
        }
    }
}

#[test]
fn a_changed_byte_gives_rows_or_an_input_error() {
    for bytes in SAMPLES.map(sample) {
        for (at, byte) in (0..bytes.len()).zip(b"\0\xff\"(e1ut,\n}\x86s".iter().cycle()) {
            let mut changed = bytes.clone();
            changed[at] = *byte;
            assert_eq!(trace::parse(&changed).err().map_or(2, |error| error.status()), 2);
        }
    }
}

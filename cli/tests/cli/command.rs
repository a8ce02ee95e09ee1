//! `fencepool replay` as a user runs it: options, output and exit status.

use crate::refusals::MALFORMED;
use crate::support::{Folder, HEADER, MIB, example, gzip, sample};

#[test]
fn the_example_replays_with_no_options() {
    let table = Folder::with(example("gpt2-train.csv")).succeeds("replay t");
    let value = |label| table.lines().find_map(|line| line.strip_prefix(label)).unwrap().trim();
    assert_eq!([value("backend"), value("peak live"), value("stalls")], ["host", "3.60 GiB", "0"]);
}

#[test]
fn sizes_are_rounded_up_and_buffers_may_outlive_the_trace() {
    let folder =
        Folder::with(format!("{HEADER}alloc,a,1,s\nalloc,b,0,s\nalloc,c,257,s\nfree,b,,s\n"));
    for backend in ["host", "sim"] {
        let json = folder.json(&format!("replay t --backend {backend}"));
        assert_eq!([&json["operations"], &json["peak_live_bytes"], &json["commits"]], [4, 768, 1]);
    }
}

#[test]
fn a_header_alone_is_a_trace_of_nothing() {
    let folder = Folder::with(HEADER);
    assert_eq!(folder.json("replay t --report r.html")["peak_committed_bytes"], 0);
    assert_eq!(folder.json("fit t")["smallest_budget_bytes"], 0);
}

#[test]
fn every_sample_replays_the_same_from_a_file_and_gzipped_on_standard_input() {
    for name in ["trace.csv", "minimalloc.csv", "profile.json", "snapshot-2.pickle"] {
        let (plain, packed) = (Folder::with(sample(name)), Folder::with(gzip(sample(name))));
        let expected = plain.json("replay t --backend sim");
        assert_eq!(packed.json("replay - --backend sim"), expected);
        assert_eq!(packed.json("replay --backend sim"), expected);
    }
}

#[test]
fn what_pytorch_reserved_is_printed_beside_ours() {
    let folder = Folder::with(sample("snapshot-4.pickle"));
    let table = folder.succeeds("replay t");
    for text in [
        "PyTorch reserved   22.00 MiB",
        "unmatched frees    1,",
        "live at the start  4.50 KiB",
        "picks cuda:0",
    ] {
        assert!(table.contains(text), "{text:?} is not in\n{table}");
    }
    let json = folder.json("replay t");
    assert_eq!([&json["recorded_reserved_bytes"], &json["unmatched_frees"]], [22 * MIB, 1]);
    assert!(folder.run("replay t --trace-device cuda:0").1.contains("1 on 1 stream"));
}

#[test]
fn a_malformed_trace_exits_2_with_its_line() {
    for (rows, message) in MALFORMED {
        Folder::with(format!("{HEADER}{rows}\n")).fails(
            "replay t",
            2,
            &format!("fencepool: t: {message}"),
        );
    }
    Folder::with("").fails("replay t", 2, "t: line 1: the file is empty");
    Folder::with("").fails("fit -", 2, "standard input: line 1: the file is empty");
}

#[test]
fn a_request_that_nothing_pending_can_make_room_for_exits_1() {
    let folder = Folder::with(format!(
        "{HEADER}alloc,a,3000000,s\nalloc,x,1,t\nfree,x,,t\nalloc,b,3000000,s\n"
    ));
    for backend in ["host", "sim"] {
        folder.fails(
            &format!("replay t --backend {backend} --budget 4MiB"),
            1,
            "t: line 5: cannot allocate 3000000 bytes",
        );
        folder.fails(
            &format!("replay t --backend {backend} --budget 0"),
            1,
            "t: line 2: cannot allocate",
        );
    }
}

#[test]
fn a_budget_is_held_by_waiting() {
    let turns = "alloc,a,4MiB,s\nfree,a,,s\nalloc,a,4MiB,t\nfree,a,,t\n".repeat(10);
    let folder = Folder::with(format!("{HEADER}{turns}"));
    let (free, held) = (
        folder.json("replay t --backend sim"),
        folder.json("replay t --backend sim --budget 4MiB"),
    );
    assert_eq!([&free["peak_committed_bytes"], &free["waits"]], [8 * MIB, 0]);
    assert_eq!([&held["peak_committed_bytes"], &held["waits"], &held["stalls"]], [4 * MIB, 19, 0]);
    assert_eq!(folder.json("replay t --budget 4MiB")["peak_committed_bytes"], 4 * MIB);
}

#[test]
fn a_bad_option_exits_2_and_says_what_to_write() {
    let folder = Folder::with(sample("trace.csv"));
    for (args, message) in [
        ("replay t --budget 8G", "8GiB or 8GB"),
        ("replay t --budget -5", "512MiB"),
        ("replay t --backend tpu", "host, sim, cuda, hip"),
        ("replay t --log l", "--log needs --backend sim"),
        ("replay t --backend sim --verify", "--verify needs"),
        ("replay t --trace-device cpu", "no devices"),
        ("replay missing", "fencepool: missing: "),
        ("replay t --report nowhere/r.html", "r.html: "),
    ] {
        folder.fails(args, 2, message);
    }
}

#[test]
fn a_mistake_costs_no_file_its_contents() {
    let folder = Folder::with(sample("trace.csv"));
    std::fs::hard_link(folder.path("t"), folder.path("link")).unwrap();
    std::fs::write(folder.path("old"), "kept").unwrap();
    std::fs::write(folder.path("bad"), format!("{HEADER}sync\nnonsense\n")).unwrap();
    folder.fails("replay t --backend sim --log ./t", 2, "would be overwritten");
    folder.fails("replay - --report link", 2, "would be overwritten");
    folder.fails("replay t --backend sim --log old --report old", 2, "a file each");
    folder.fails("replay missing --backend sim --log old", 2, "missing");
    folder.fails("replay bad --report old", 2, "line 3");
    folder.fails("replay bad --report new", 2, "line 3");
    assert_eq!(
        (folder.read("t").into_bytes(), &*folder.read("old")),
        (sample("trace.csv"), "kept")
    );
    assert!(!folder.path("new").exists());
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_is_an_error() {
    let folder = Folder::with(sample("trace.csv"));
    folder.fails("replay t --backend sim --log /dev/full", 2, "/dev/full: ");
    folder.fails("replay t --report /dev/full", 2, "/dev/full: ");
}

#[test]
#[ignore = "needs util-linux's `script` for a terminal"]
fn a_long_replay_shows_its_progress_only_on_a_terminal() {
    // The pipe makes the replay long, however fast the machine.
    let folder = Folder::with(HEADER);
    let rows = "for i in 1 2 3 4 5 6 7 8; do yes sync | head -n 30000; sleep 0.2; done";
    let replay =
        format!("(cat t; {rows}) | '{}' replay --backend sim", env!("CARGO_BIN_EXE_fencepool"));
    let run = |program, args: &[&str]| {
        let mut command = std::process::Command::new(program);
        let output =
            command.args(args).current_dir(folder.path("")).env("TERM", "xterm").output().unwrap();
        String::from_utf8([output.stdout, output.stderr].concat()).unwrap()
    };
    let (terminal, pipe) =
        (run("script", &["-qec", &replay, "typescript"]), run("sh", &["-c", &replay]));
    assert!(terminal.contains("reading, ") && terminal.contains("240000 on"), "{terminal:?}");
    assert!(!pipe.contains("reading") && pipe.contains("240000 on"), "{pipe:?}");
}

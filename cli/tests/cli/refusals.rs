//! Bad files get status 2 and a message that names the place and the cause.

use std::io::{self, Read};

use fencepool_cli::trace::{Trace, limits};

use crate::support::{HEADER, ops};

#[track_caller]
fn refused(input: impl Read, expected: &str) {
    let error = Trace::open(input, None).and_then(|mut trace| trace.rows()).unwrap_err();
    assert!(error.to_string().contains(expected), "{expected:?} is not in {:?}", error.to_string());
    assert_eq!(error.status(), 2);
}

/// Rows after the header, and how their message starts.
pub const MALFORMED: [(&str, &str); 15] = [
    ("malloc,a,1,0", "line 2: unknown operation \"malloc\""),
    ("alloc,a,1,0\nfree,a,,0\n\nfree,a,,0", "line 5: double free: buffer \"a\""),
    ("free,old,,0\nfree,old,,0", "line 3: double free"),
    ("alloc,a,1,0\nfree,a,,0\nuse,a,,1", "line 4: use after free"),
    ("alloc,a,1,0\nalloc,a,1,1", "line 3: duplicate id: buffer \"a\""),
    ("alloc,a,-5,0", "line 2: the size -5 is negative"),
    ("alloc,a,18446744073709551612,0", "line 2: the size 18446744073709551612 is too large"),
    ("alloc,a,,0", "line 2: the size is missing"),
    ("alloc,,1,0", "line 2: the id is missing"),
    ("alloc,a,1", "line 2: the stream is missing"),
    ("record,e,,0\nwait,f,,1", "line 3: wait for event \"f\", which was never recorded"),
    ("sync,0", "line 2: a sync names its stream"),
    ("alloc,a,1,024,0", "line 2: the row has 5 fields and the header 4"),
    ("sync\nalloc,\"a,1,0\nsync", "line 3: a quote is not closed"),
    ("\u{1b}[2J,a,1,0", "line 2: unknown operation \"\\u{1b}[2J\""),
];

#[test]
fn a_malformed_row_is_named_by_its_line() {
    for (rows, message) in MALFORMED {
        refused(format!("{HEADER}{rows}\n").as_bytes(), message);
    }
    refused(
        &b"id,lower,upper,size\na,5,3,1\n"[..],
        "line 2: the buffer ends at 3, before it begins at 5",
    );
}

#[test]
fn a_file_that_is_no_trace_is_told_what_it_lacks() {
    let tar = [&b"run.pickle"[..], &[0; 247], b"ustar\0"].concat();
    let cases: [(&[u8], &str); 14] = [
        (b"", "line 1: the file is empty: expected a PyTorch snapshot"),
        (b"step 1: loss 3.2\n", "_dump_snapshot"),
        (&tar, "tar archive"),
        (b"\xef\xbb\xbf\r\n \r\n", "line 1: the file is empty"),
        (b"\nalloc,a,1,0\n", "line 2: not a trace"),
        (b"title\nop;id;bytes;stream\n", "line 2: the header has no column \"size\""),
        (b"op,id,size,stream,Size\n", "line 1: the header has two columns named \"size\""),
        (b"PK\x03\x04", "zip archive"),
        (b"\xff\xfeo\0p", "UTF-16 text is damaged"),
        (br#"{"traceEvents": [{"name": "aten::add"}]}"#, "profile_memory=True"),
        (
            br#"[{}, {"name": "[memory]", "ts": 1, "args": {"Bytes": 8}}]"#,
            "entry 2: the memory event has no whole number for \"Addr\"",
        ),
        (b"\x80\x04]Na.", "not a PyTorch memory snapshot"),
        (b"\x80\x04]\x94.", "the snapshot has no history and no memory"),
        (b"\x80\x04}\x8c\x08segments]s.", "the snapshot has no history"),
    ];
    for (bytes, message) in cases {
        refused(bytes, message);
    }
}

#[test]
fn a_known_file_with_no_buffers_is_named_with_the_way_to_a_better_one() {
    for (text, what, remedy) in [
        ("[[1, 2], [[0, 8], [0, 9]]]", "memory timeline", "_dump_snapshot"),
        ("[[-1, 1, 512, 3]]", "memory timeline", "_dump_snapshot"),
        (
            "<html>\n<head><title>GPU Memory Timeline HTML</title>",
            "memory timeline",
            "_dump_snapshot",
        ),
        ("<!DOCTYPE html><p class=\"base64\">", "no snapshot in it", "_dump_snapshot"),
        (
            "|====|\n| PyTorch CUDA memory summary, device ID 0 |",
            "memory_summary()",
            "_dump_snapshot",
        ),
        (
            "Traceback\nCUDA out of memory. Tried to allocate 2.00 GiB.",
            "out-of-memory message",
            "_dump_snapshot",
        ),
        (
            r#"[{"name": "[memory]", "ts": 1, "args": {"Bytes": 8}}]"#,
            "no addresses",
            "_dump_snapshot",
        ),
        (r#"{"segments": []}"#, "saved as JSON", "pickle.dump"),
        (r#"[{"total_size": 512}]"#, "saved as JSON", "pickle.dump"),
        ("Thread,Time,Action,Pointer,Size,Stream\n", "no allocations", "flush"),
    ] {
        refused(text.as_bytes(), what);
        refused(text.as_bytes(), remedy);
    }
}

#[test]
fn a_pickle_that_names_code_is_refused() {
    refused(&b"\x80\x02cbuiltins\nlen\n)R."[..], "byte 2: the pickle names Python code");
    refused(
        &b"\x80\x04\x8c\x08builtins\x8c\x03len\x93)R."[..],
        "byte 17: the pickle names Python code",
    );
}

#[test]
fn a_pickle_cannot_ask_for_memory_that_it_does_not_fill() {
    refused(
        &b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f"[..],
        "longest string is past the limit",
    );
    refused(&b"\x80\x04]r\xff\xff\xff\x03"[..], "memo has a gap");
}

#[test]
fn an_endless_file_is_refused_at_the_limit_it_passes() {
    let cases: [(&[u8], u8, &str); 9] = [
        (b"", b'x', "line 1: the row is longer than the limit"),
        (b"", b'\n', "the file is empty"),
        (HEADER.as_bytes(), b'\n', "more blank rows in a run than the limit"),
        (b"op,id,size,stream\nalloc,\"", b'\n', "line 2: the row is longer than the limit"),
        (b"{\"a\":", b'[', "nested deeper than the limit"),
        (b"{\"", b'a', "a value is longer than the limit"),
        (b"[{}", b' ', "a value is longer than the limit"),
        (b"\x80\x04", b'(', "depth of nesting is past the limit"),
        (b"\x80\x04", b'N', "longest batch of items is past the limit"),
    ];
    for (head, byte, message) in cases {
        refused(head.chain(io::repeat(byte)), message);
    }
}

#[test]
fn exactly_the_stated_number_of_streams_is_read() {
    let text = (0..limits::STREAMS)
        .fold(HEADER.to_owned(), |text, stream| text + &format!("sync,,,{stream}\n"));
    assert_eq!(ops(&text).len(), limits::STREAMS);
    refused(
        format!("{text}sync,,,more").as_bytes(),
        "line 4098: more streams than the limit of 4096",
    );
}

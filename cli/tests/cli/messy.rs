//! Files as people save them give the same rows as the clean file.

use std::io::Read;

use fencepool_cli::Position;
use fencepool_cli::trace::{self, Trace};

use crate::support::{Folder, HEADER, gzip, ops, sample};

const CLEAN: &str =
    "op,id,size,stream\nalloc,a,1024,s\nrecord,e,,s\nwait,e,,t\nfree,a,,t\nsync,,,\n";

fn each_line(change: impl Fn(Vec<&str>) -> String) -> String {
    CLEAN.lines().map(|line| change(line.split(',').collect()) + "\n").collect()
}

fn utf16(text: &str, unit: fn(u16) -> [u8; 2]) -> Vec<u8> {
    text.encode_utf16().flat_map(unit).collect()
}

#[test]
fn the_layout_of_a_table_does_not_change_its_rows() {
    let variants = [
        CLEAN.replace('\n', "\r\n"),
        CLEAN.replace('\n', "\r"),
        CLEAN.replace('\n', "\r\r\n"),
        CLEAN.trim_end().to_owned(),
        CLEAN.replace(',', ";"),
        CLEAN.replace(',', "\t"),
        CLEAN.replace(',', " | "),
        CLEAN.replace(',', "\u{a0}, "),
        CLEAN.to_uppercase(),
        CLEAN.replace('\n', "\n\n,,,\n  \n"),
        CLEAN.replace('\n', ",,\n"),
        CLEAN.replace("sync,,,", "sync"),
        CLEAN.replace("1024", "1024.0"),
        CLEAN.replace("1024", "\"1,024\""),
        CLEAN.replace("wait", "# step 2\nop,id,size,stream\nwait"),
        CLEAN.replace(",a,", ",\"a \"\"b\"\",\nc\","),
        format!("{CLEAN}\u{1a}"),
        format!("# {CLEAN}"),
        format!("sep=,\n\"A 3\" title\nid;size\n\n{CLEAN}"),
        format!("[draft] it's \"open\n{CLEAN}"),
        each_line(|fields| format!("\"{}\"", fields.join("\" , \""))),
        each_line(|f| [f[3], "x", f[2], f[0], "", f[1]].join(",")),
    ];
    for text in variants {
        assert_eq!(ops(&text), ops(CLEAN), "{text:?}");
    }
}

#[test]
fn the_encoding_of_a_text_file_does_not_change_its_rows() {
    for name in ["trace.csv", "minimalloc.csv", "profile.json"] {
        let text = String::from_utf8(sample(name)).unwrap();
        let marked = format!("\u{feff}{text}");
        let latin1 = text.chars().map(|c| c as u8).collect();
        let mut variants = vec![marked.clone().into_bytes(), latin1];
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            variants.extend([utf16(&text, unit), utf16(&marked, unit), gzip(utf16(&marked, unit))]);
        }
        for (at, bytes) in variants.iter().enumerate() {
            assert_eq!(ops(bytes), ops(&text), "{name}, variant {at}");
        }
    }
}

#[test]
fn ids_keep_their_case_and_may_begin_with_a_hash() {
    assert_eq!(
        ops("id,op,size,stream\n#a,alloc,1,s\n#A,alloc,1,S\n"),
        ops("op,id,size,stream\nalloc,0,1,0\nalloc,1,1,1\n")
    );
}

#[test]
fn lines_are_counted_as_an_editor_counts_them() {
    let text = "title\n\nop,id,size,stream\n\nalloc,\"a\nb\",1,s\n,,,\nsync,,,\n";
    for ending in ["\n", "\r\n", "\r"] {
        let rows = trace::parse(text.replace('\n', ending).as_bytes()).unwrap();
        assert_eq!(
            rows.iter().map(|row| row.position).collect::<Vec<_>>(),
            [5, 8].map(Position::Line)
        );
    }
}

#[test]
fn a_pipe_that_gives_one_byte_at_a_time_reads_the_same() {
    struct Drip<'a>(&'a [u8]);
    impl Read for Drip<'_> {
        fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
            (&mut self.0).take(1).read(buffer)
        }
    }
    let text = CLEAN.repeat(50).replace('\n', "\r\n").into_bytes();
    for bytes in [gzip(&text), text, sample("snapshot-4.pickle")] {
        assert_eq!(
            Trace::open(Drip(&bytes), None).unwrap().rows().unwrap(),
            trace::parse(&bytes).unwrap()
        );
    }
}

#[test]
fn a_raw_path_or_damaged_name_in_another_event_does_not_cost_the_profile() {
    let clean = sample("profile.json");
    let at = clean.windows(5).position(|window| window == b"aten:").unwrap();
    assert_eq!(ops([&clean[..at], b"C:\\users\\\"\xff\t", &clean[at..]].concat()), ops(&clean));
}

#[test]
fn a_row_of_totals_is_not_taken_for_a_buffer() {
    let table = |last: &str| format!("id,lower,upper,size\na,0,2,512\nb,1,3,256\n{last}\n");
    Folder::with(table("Total:,1,5,768")).fails("replay t", 2, "line 4: \"Total:\" is the sum");
    assert_eq!([ops(table("total,1,5,256")).len(), ops(table("c,1,5,768")).len()], [6, 6]);
}

#[test]
fn one_stream_typed_in_two_ways_gets_a_warning() {
    for (other, command) in [("Copy", "replay t --json"), ("copy.", "fit t --json")] {
        let folder = Folder::with(format!("{HEADER}alloc,a,1,copy\nfree,a,,{other}\n"));
        let (status, output, errors) = folder.run(command);
        assert!(status == 0 && output.contains("\"streams\":2"), "{output}");
        assert!(errors.contains(&format!("warning: \"copy\" and {other:?} are")), "{errors}");
    }
}

#[test]
fn a_profile_may_write_a_whole_number_with_a_point() {
    let profile = |bytes: &str| {
        format!(r#"[{{"name":"[memory]","ts":1,"args":{{"Addr":4096.0,"Bytes":{bytes}}}}}]"#)
    };
    assert_eq!(ops(profile("512.0")), ops(profile("512")));
    Folder::with(profile("512.5")).fails("replay t", 2, "no whole number for \"Bytes\"");
}

//! Extreme traces get a result or a refusal, and an interrupted command leaves no empty file.

use crate::support::{Folder, HEADER};

#[test]
fn a_request_past_the_limit_is_refused_and_still_explained() {
    let folder = Folder::with(format!("{HEADER}alloc,a,64TiB,s\n"));
    for command in ["replay t", "replay t --backend sim", "fit t"] {
        folder.fails(command, 1, "line 2: cannot allocate 70368744177664 bytes: the replay would hold more than its limit");
    }
    assert_eq!(folder.json("explain t")["peak_live_bytes"], 64u64 << 40);
}

#[test]
fn pending_waits_on_many_streams_are_refused_at_the_limit() {
    let streams: String = (0..4096).map(|stream| format!("sync,,,{stream}\n")).collect();
    let waits = "wait,e,,1\n".repeat(4096);
    let rows = format!("{HEADER}{streams}record,e,,0\n{waits}sync,,,\n{waits}wait,e,,1\n");
    let message = "line 12292: 4096 streams times 4097 pending waits is past the limit";
    Folder::with(rows).fails("replay t --backend sim", 2, message);
}

#[cfg(target_os = "linux")]
#[test]
fn a_command_with_no_memory_left_says_so_and_does_not_abort() {
    let rows = "echo op,id,size,stream; seq -f 'record,%01000.0f,,s' 9999999";
    let script = format!("({rows}) | (ulimit -v 100000; \"$0\" replay --backend sim)");
    let arguments = ["-c", &script, env!("CARGO_BIN_EXE_fencepool")];
    let output = std::process::Command::new("sh").args(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{output:?}");
    assert!(String::from_utf8_lossy(&output.stderr).contains("itself has run out of memory"));
}

#[test]
fn a_command_that_is_killed_leaves_no_empty_report() {
    use std::io::Write;
    use std::process::{Command, Stdio};

    let folder = Folder::with("kept");
    for (command, page) in [("replay", "new"), ("explain", "new"), ("replay", "t")] {
        let mut child = Command::new(env!("CARGO_BIN_EXE_fencepool"))
            .args([command, "--report"])
            .arg(folder.path(page))
            .stdin(Stdio::piped())
            .spawn()
            .unwrap();
        // More than the pipe and the reader's buffers hold, so the rows have begun by the end.
        let rows = HEADER.to_owned() + &format!("use,{},,s\n", "x".repeat(999)).repeat(2000);
        child.stdin.as_mut().unwrap().write_all(rows.as_bytes()).unwrap();
        child.kill().unwrap();
        child.wait().unwrap();
    }
    assert!(!folder.path("new").exists() && folder.read("t") == "kept");
}

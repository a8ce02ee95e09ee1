//! Helpers that several modules share.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use fencepool_cli::trace::{self, Op};

pub const HEADER: &str = "op,id,size,stream\n";

pub fn sample_path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

pub fn sample(name: &str) -> Vec<u8> {
    std::fs::read(sample_path(name)).unwrap()
}

pub fn ops(bytes: impl AsRef<[u8]>) -> Vec<Op> {
    trace::parse(bytes.as_ref()).unwrap().into_iter().map(|row| row.op).collect()
}

pub fn gzip(bytes: impl AsRef<[u8]>) -> Vec<u8> {
    let mut packer = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packer.write_all(bytes.as_ref()).unwrap();
    packer.finish().unwrap()
}

/// As PyTorch's viewer writes it, with the padding that it adds.
pub fn viewer_page(pickle: &[u8]) -> String {
    let padded = [pickle, &[0; 3][pickle.len() % 3..]].concat();
    let files = format!(
        r#"[{{"name": "snapshot.pickle", "base64": "{}"}}]"#,
        BASE64_STANDARD.encode(padded)
    );
    format!(
        "\n<!DOCTYPE html>\n<body>\n<script type=\"module\">\nconst local_files = {files}\n</script>\n"
    )
}

pub const MIB: u64 = 1 << 20;

pub fn example(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/traces").join(name))
        .unwrap()
}

/// A seeded trace in which buffers are used and freed on any stream, ordered or not.
pub fn random_trace(seed: u64, rows: u32, streams: u32) -> String {
    let mut dice = fastrand::Rng::with_seed(seed);
    let (mut text, mut live, mut events) = (HEADER.to_owned(), Vec::new(), 0);
    for row in 0..rows {
        let stream = dice.u32(..streams);
        text += &match dice.u32(..200) {
            0 => format!("sync,,,{stream}\n"),
            1..12 => {
                events += 1;
                format!("record,e{},,{stream}\n", (events - 1) % 8)
            }
            12..24 if events > 0 => format!("wait,e{},,{stream}\n", dice.u32(..events.min(8))),
            24..40 if !live.is_empty() => {
                format!("use,{},,{stream}\n", live[dice.usize(..live.len())])
            }
            _ if dice.usize(..80) >= live.len() => {
                live.push(row);
                let scale = dice.u32(..22);
                format!("alloc,{row},{},{stream}\n", dice.u64(..2 << scale))
            }
            _ => format!("free,{},,{stream}\n", live.swap_remove(dice.usize(..live.len()))),
        };
    }
    text
}

/// A scratch folder that holds a trace called `t`, and in which the command runs.
pub struct Folder(tempfile::TempDir);

impl Folder {
    pub fn with(trace: impl AsRef<[u8]>) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        std::fs::write(folder.path("t"), trace).unwrap();
        folder
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    /// Runs the command with `t` on its standard input too. Returns its status, output and errors.
    pub fn run(&self, args: &str) -> (i32, String, String) {
        let output = Command::new(env!("CARGO_BIN_EXE_fencepool"))
            .args(args.split(' '))
            .current_dir(self.0.path())
            .stdin(std::fs::File::open(self.path("t")).unwrap())
            .output()
            .unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
    }

    #[track_caller]
    pub fn succeeds(&self, args: &str) -> String {
        let (status, output, errors) = self.run(args);
        assert_eq!((status, &*errors), (0, ""), "{args}");
        output
    }

    #[track_caller]
    pub fn json(&self, args: &str) -> serde_json::Value {
        serde_json::from_str(&self.succeeds(&format!("{args} --json"))).unwrap()
    }

    #[track_caller]
    pub fn fails(&self, args: &str, status: i32, message: &str) {
        let outcome = self.run(args);
        assert!(
            outcome.0 == status && outcome.1.is_empty() && outcome.2.contains(message),
            "{args}: {outcome:?}"
        );
    }
}

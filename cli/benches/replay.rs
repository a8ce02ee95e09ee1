//! Times the built command on `sim`, from a file, and takes its peak memory: `./tasks replay-speed`.
//!
//! Each workload runs at two lengths, to show that neither figure follows the length of a trace.
//! A number on the command line is the longer length.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

const RUNS: usize = 3;

/// Writes at least this many rows, and says how many.
type Workload = fn(&mut dyn Write, u64) -> io::Result<u64>;

const WORKLOADS: [(&str, Workload); 5] = [
    ("gpt2-train, 1 stream", |out, rows| repeat(out, rows, "gpt2-train.csv")),
    ("relay-resnet50-train, 4 streams", |out, rows| repeat(out, rows, "relay-resnet50-train.csv")),
    ("churn, 1,000 live", |out, rows| churn(out, rows, 1_000)),
    ("churn, 100,000 live", |out, rows| churn(out, rows, 100_000)),
    ("random, 4 streams", random),
];

fn main() -> io::Result<()> {
    let longest = std::env::args().find_map(|arg| arg.parse().ok()).unwrap_or(20_000_000);
    let file = tempfile::NamedTempFile::new()?;
    println!("| workload | rows | million rows a second | by CPU time | peak memory |");
    println!("|---|---|---|---|---|");
    for (name, workload) in WORKLOADS {
        for length in [longest / 10, longest] {
            let mut out = BufWriter::new(File::create(file.path())?);
            writeln!(out, "op,id,size,stream")?;
            let rows = workload(&mut out, length)?;
            out.flush()?;
            let runs = (0..RUNS).map(|_| replay(file.path(), rows));
            let Cost { wall, cpu, kib } = runs.reduce(Cost::summary).unwrap();
            let [wall, cpu] = [wall, cpu].map(|time| rows as f64 / time.as_secs_f64() / 1e6);
            let mib = kib as f64 / 1024.0;
            println!("| {name} | {rows} | {wall:.1} | {cpu:.1} | {mib:.1} MiB |");
        }
    }
    Ok(())
}

/// An example over and over, with new ids in each lap. A lap ends by freeing what it left.
fn repeat(out: &mut dyn Write, length: u64, example: &str) -> io::Result<u64> {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../examples/traces");
    let text = fs::read_to_string(examples.join(example))?;
    let mut lap: Vec<[&str; 4]> = Vec::new();
    let mut live = BTreeSet::new();
    for line in text.lines().skip(1) {
        let row @ [op, id, ..]: [&str; 4] = Vec::from_iter(line.split(',')).try_into().unwrap();
        match op {
            "alloc" => live.insert(id),
            "free" => live.remove(id),
            _ => false,
        };
        lap.push(row);
    }
    let [.., stream] = lap[lap.len() - 1];
    lap.extend(live.into_iter().map(|id| ["free", id, "", stream]));
    lap.push(["sync", "", "", ""]);
    let laps = length.div_ceil(lap.len() as u64);
    for number in 0..laps {
        for [op, id, size, stream] in &lap {
            match *op {
                "alloc" | "use" | "free" => writeln!(out, "{op},{number}-{id},{size},{stream}")?,
                _ => writeln!(out, "{op},{id},{size},{stream}")?,
            }
        }
    }
    Ok(laps * lap.len() as u64)
}

/// Each step frees one buffer at random, and allocates another.
fn churn(out: &mut dyn Write, length: u64, count: usize) -> io::Result<u64> {
    let mut dice = fastrand::Rng::with_seed(1);
    let (mut live, mut rows) = (Vec::new(), 0);
    while rows < length {
        if live.len() == count {
            writeln!(out, "free,{},,0", live.swap_remove(dice.usize(..count)))?;
        } else {
            writeln!(out, "alloc,{rows},{},0", size(&mut dice))?;
            live.push(rows);
        }
        rows += 1;
    }
    Ok(rows)
}

/// About 200 buffers, each used and freed on any stream, with events and rare syncs between.
fn random(out: &mut dyn Write, length: u64) -> io::Result<u64> {
    let mut dice = fastrand::Rng::with_seed(1);
    let (mut live, mut events) = (Vec::new(), 0);
    for row in 0..length {
        let stream = dice.u32(..4);
        match dice.u32(..200) {
            0 => writeln!(out, "sync,,,{stream}"),
            1..13 => {
                events += 1;
                writeln!(out, "record,{},,{stream}", (events - 1) % 16)
            }
            13..25 if events > 0 => writeln!(out, "wait,{},,{stream}", dice.u64(..events.min(16))),
            25..41 if !live.is_empty() => {
                writeln!(out, "use,{},,{stream}", live[dice.usize(..live.len())])
            }
            _ if dice.usize(..400) >= live.len() => {
                live.push(row);
                writeln!(out, "alloc,{row},{},{stream}", size(&mut dice))
            }
            _ => writeln!(out, "free,{},,{stream}", live.swap_remove(dice.usize(..live.len()))),
        }?;
    }
    Ok(length)
}

/// Log-uniform, from 256 B to 4 MiB.
fn size(dice: &mut fastrand::Rng) -> u64 {
    (8.0 + 14.0 * dice.f64()).exp2() as u64
}

struct Cost {
    wall: Duration,
    cpu: Duration,
    kib: u64,
}

impl Cost {
    /// The least time, and the most memory.
    fn summary(self, other: Self) -> Self {
        let (wall, cpu) = (self.wall.min(other.wall), self.cpu.min(other.cpu));
        Self { wall, cpu, kib: self.kib.max(other.kib) }
    }
}

fn replay(trace: &Path, rows: u64) -> Cost {
    let mut command = Command::new(env!("CARGO_BIN_EXE_fencepool"));
    command.args(["replay", "--backend", "sim", "--json"]).arg(trace);
    let start = Instant::now();
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let printed = io::read_to_string(child.stdout.take().unwrap()).unwrap();
    let (cpu, kib) = reap(child);
    let wall = start.elapsed();
    let figures: serde_json::Value = serde_json::from_str(&printed).expect("the replay succeeds");
    assert_eq!(figures["operations"], rows);
    Cost { wall, cpu, kib }
}

/// Waits for the child. Returns its CPU time, and its peak resident memory in KiB.
#[cfg(target_os = "linux")]
fn reap(child: Child) -> (Duration, u64) {
    let id = child.id() as libc::pid_t;
    // SAFETY: `rusage` is plain integers, and `wait4` writes only to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        assert_eq!(libc::wait4(id, std::ptr::null_mut(), 0, &raw mut usage), id);
        usage
    };
    let time = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (time(usage.ru_utime) + time(usage.ru_stime), usage.ru_maxrss as u64)
}

#[cfg(not(target_os = "linux"))]
fn reap(_: Child) -> (Duration, u64) {
    panic!("this benchmark needs Linux, to measure another process")
}

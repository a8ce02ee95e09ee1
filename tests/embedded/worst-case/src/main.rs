//! The most instructions that one call on a static pool takes, for two numbers of ranges.
//!
//! Each pattern runs once natively, to learn how many calls it makes, and once under callgrind. It
//! prints a table, and fails if a call that should be bounded grows faster than that.

mod meter;
mod patterns;
mod platform;

use std::error::Error;
use std::process::{Command, ExitCode};

use meter::Meter;
use patterns::{Growth, PATTERNS, Run};

/// The steps that a capped call may take.
const CAP: u32 = 8;

/// A pattern's number, and its cap.
type Case = (usize, Option<u32>);

fn cases() -> impl Iterator<Item = Case> {
    PATTERNS.iter().enumerate().flat_map(|(pattern, &(_, growth, _))| {
        let capped = (growth == Growth::Cappable).then_some((pattern, Some(CAP)));
        [(pattern, None)].into_iter().chain(capped)
    })
}

fn run((pattern, cap): Case, ranges: u64, mut meter: Meter) -> u64 {
    PATTERNS[pattern].2(Run { ranges, cap, meter: &mut meter });
    meter.calls()
}

/// For each case: the instructions of its worst call, and its calls.
fn measure(ranges: u64) -> Result<Vec<(u64, u64)>, Box<dyn Error>> {
    let calls: Vec<u64> = cases().map(|case| run(case, ranges, Meter::new(0, None))).collect();
    let this = std::env::current_exe()?;
    let output = this.with_extension(format!("{}.callgrind", std::process::id()));
    let status = Command::new("valgrind")
        .args(["--tool=callgrind", "--quiet", "--combine-dumps=yes"])
        .args(["--instr-atstart=no", "--collect-atstart=no"])
        .arg(format!("--callgrind-out-file={}", output.display()))
        .args([this.as_os_str(), "--count".as_ref()])
        .args([ranges].iter().chain(&calls).map(u64::to_string))
        .status()
        .map_err(|error| format!("cannot run valgrind: {error}"))?;
    let worst = meter::worst(&output)?;
    std::fs::remove_file(output)?;
    if !status.success() || worst.len() != calls.len() || worst.values().any(|&count| count == 0) {
        return Err("callgrind did not count every pattern".into());
    }
    Ok(worst.into_values().zip(calls).collect())
}

fn grouped(number: u64) -> String {
    match number {
        0..1000 => number.to_string(),
        _ => format!("{},{:03}", grouped(number / 1000), number % 1000),
    }
}

/// Returns whether every bound held.
fn compare(few: u64, many: u64) -> Result<bool, Box<dyn Error>> {
    let rows = cases().zip(measure(few)?.into_iter().zip(measure(many)?));
    println!(
        "| operation and pattern | cap | {} ranges | {} ranges |",
        grouped(few),
        grouped(many)
    );
    println!("|---|---:|---:|---:|");
    let mut held = true;
    for ((pattern, cap), (small, large)) in rows {
        let (name, growth, _) = PATTERNS[pattern];
        // A tree holds a 36th of the ranges at least, and its height is what a step pays for.
        let height = |ranges: u64| (ranges as f64 / 36.0).log2();
        let limit = match (growth, cap) {
            (Growth::Constant, _) => 1.1,
            (Growth::Logarithmic, _) | (Growth::Cappable, Some(_)) => height(many) / height(few),
            (Growth::Linear, _) | (Growth::Cappable, None) => f64::INFINITY,
        };
        let cell = |(worst, calls)| match cap {
            Some(_) => format!("{} ({} calls)", grouped(worst), grouped(calls)),
            None => grouped(worst),
        };
        let (shown, steps) = cap.map_or((name, String::new()), |cap| ("", cap.to_string()));
        println!("| {shown} | {steps} | {} | {} |", cell(small), cell(large));
        if large.0 as f64 > small.0 as f64 * limit {
            eprintln!("error: {name} grew more than {limit:.2} times");
            held = false;
        }
    }
    Ok(held)
}

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).peekable();
    let counting = arguments.next_if_eq("--count").is_some();
    let numbers: Result<Vec<u64>, _> = arguments.map(|text| text.parse()).collect();
    let held = match numbers.as_deref() {
        Ok([ranges, calls @ ..]) if counting => {
            for (label, (case, &calls)) in cases().zip(calls).enumerate() {
                run(case, *ranges, Meter::new(label, Some(calls)));
            }
            true
        }
        Ok([]) => compare(1000, 1_000_000)?,
        Ok(&[few, many]) if 100 <= few && few < many && many <= 16_000_000 => compare(few, many)?,
        _ => return Err("usage: worst-case [FEW MANY], both from 100 to 16000000".into()),
    };
    Ok(if held { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

#[test]
fn the_smallest_cap_still_reaches_every_answer() {
    for (pattern, _) in cases().filter(|(_, cap)| cap.is_some()) {
        let calls = run((pattern, Some(1)), 300, Meter::new(0, None));
        assert!(calls > 100, "{} is no longer adversarial", PATTERNS[pattern].0);
    }
}

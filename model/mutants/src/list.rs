//! The mutants, as cargo-mutants lists them.

use std::collections::HashMap;
use std::ops::Range;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

/// The folders of `src`, apart from those that need a GPU's driver.
pub const LAYERS: [&str; 9] = [
    "sync",
    "timeline",
    "range",
    "pool",
    "arena",
    "buffer",
    "queue",
    "backend/host",
    "backend/sim",
];

pub struct Mutant {
    /// Its file, function and change, with no line, so that edits nearby do not rename it.
    pub name: String,
    pub file: String,
    pub line: u64,
    pub genre: String,
    /// The bytes of the file that `new` replaces.
    pub span: Range<usize>,
    pub new: String,
}

pub fn all(layers: &[&str]) -> Result<Vec<Mutant>> {
    let mut cargo = Command::new("cargo");
    cargo.args(["mutants", "--list", "--json", "--no-shuffle", "-p", "fencepool"]);
    // These do not ship.
    let checkers = ["src/sync/shim/model/**", "src/sync/shim/scheduled/**"];
    cargo.args(checkers.iter().chain(&["**/tests/**", "tests.rs"]).map(|it| format!("-e={it}")));
    let output =
        cargo.args(layers.iter().map(|layer| format!("--file=src/{layer}/**"))).output()?;
    let complaint = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{complaint}try `cargo install --locked cargo-mutants`");
    let mut seen = HashMap::<String, u32>::new();
    let listed: Vec<Value> = serde_json::from_slice(&output.stdout)?;
    let parse = |entry: &Value| {
        let mut mutant = parse(entry).with_context(|| format!("cannot read {entry}"))?;
        let count = seen.entry(mutant.name.clone()).and_modify(|count| *count += 1).or_insert(1);
        if *count > 1 {
            mutant.name += &format!(" ({count})");
        }
        Ok(mutant)
    };
    listed.iter().map(parse).collect()
}

fn parse(entry: &Value) -> Option<Mutant> {
    let (file, genre) = (entry["file"].as_str()?, entry["genre"].as_str()?);
    let text = std::fs::read_to_string(file).ok()?;
    let offset = |place: &Value| {
        let (line, column) = (place["line"].as_u64()? as usize, place["column"].as_u64()? as usize);
        let start: usize = text.split_inclusive('\n').take(line - 1).map(str::len).sum();
        Some(start + text[start..].chars().take(column - 1).map(char::len_utf8).sum::<usize>())
    };
    let span = offset(&entry["span"]["start"])?..offset(&entry["span"]["end"])?;
    let new = entry["replacement"].as_str()?;
    let function = entry["function"]["function_name"].as_str().unwrap_or("a constant");
    let old =
        text[span.clone()].split("=>").next()?.split_whitespace().collect::<Vec<_>>().join(" ");
    let change = match (genre, new) {
        ("FnValue", _) => format!("return {new}"),
        (_, "") => format!("delete {old}"),
        _ => format!("{old} to {new}"),
    };
    Some(Mutant {
        name: format!("{file}: {function}: {change}"),
        file: file.into(),
        line: entry["span"]["start"]["line"].as_u64()?,
        genre: genre.into(),
        span,
        new: new.into(),
    })
}

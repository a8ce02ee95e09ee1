//! A copy of the repository that has every seeded bug and every weakened ordering.
//!
//! In the copy, each change stands beside the text that it replaces, and an environment variable
//! switches one on. So one build serves them all.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::PathBuf;
use std::process::Command;

use super::{Result, executable, files, orderings, root, seeded};

/// Names the change that is on.
pub const SWITCH: &str = "FENCEPOOL_SEEDED";
const FOLDER: &str = "target/seeded";

/// Replaces one expression, or some whole statements.
pub struct Edit {
    pub file: String,
    pub span: Range<usize>,
    pub new: String,
}

fn switched(mut text: String, edits: &[(&str, &Edit)]) -> String {
    // The place, an order among those at one place that makes them nest, and what goes there.
    let mut insertions = Vec::new();
    for (at, (change, Edit { span, new, .. })) in edits.iter().enumerate() {
        let statements = span.is_empty() || text[span.clone()].ends_with(';');
        let (open, close) = if statements { ("", "") } else { ("(", ")") };
        let (start, end) = (
            format!("{open}if crate::seeded({change:?}) {{ {new} }} else {{ "),
            format!(" }}{close}"),
        );
        let rank = (span.len() * edits.len() + at + 1) as isize;
        match span.is_empty() {
            true => insertions.push((span.start, 0, start + &end)),
            false => insertions.extend([
                (span.start, isize::MAX - rank, start),
                (span.end, isize::MIN + rank, end),
            ]),
        }
    }
    insertions.sort();
    insertions.iter().rev().for_each(|(at, _, words)| text.insert_str(*at, words));
    text
}

/// Files that are already right are left alone, so that cargo does not build them again.
pub fn write() -> Result<()> {
    let (bugs, weakenings) = (seeded::bugs()?, orderings::weakenings()?);
    let seeded = bugs
        .iter()
        .flat_map(|(name, bug)| bug.edits.iter().flatten().map(move |edit| (name.as_str(), edit)));
    let mut edits = BTreeMap::<&str, Vec<_>>::new();
    for (name, edit) in seeded.chain(weakenings.iter().map(|(name, edit)| (name.as_str(), edit))) {
        edits.entry(&edit.file).or_default().push((name, edit));
    }
    let paths = files("")?;
    for path in paths.iter().filter(|path| !path.starts_with('.')) {
        let mut bytes = std::fs::read(root(path))?;
        if let Some(edits) = edits.get(path.as_str()).filter(|_| path.ends_with(".rs")) {
            bytes = switched(String::from_utf8(bytes)?, edits).into();
        }
        let bytes = adapted(path, bytes)?;
        let copy = root(FOLDER).join(path);
        if std::fs::read(&copy).ok().is_none_or(|old| old != bytes) {
            std::fs::create_dir_all(copy.with_file_name(""))?;
            std::fs::write(copy, bytes)?;
        }
    }
    for old in files(FOLDER)? {
        if !paths.iter().any(|path| *path == old[FOLDER.len() + 1..]) {
            std::fs::remove_file(root(old))?;
        }
    }
    Ok(())
}

/// The copy's models share the original's target folder, for loom and shuttle. Another name keeps cargo from
/// taking one program for the other.
fn adapted(path: &str, bytes: Vec<u8>) -> Result<Vec<u8>> {
    let replace = |bytes, old: &str, new: &str| match String::from_utf8(bytes)? {
        text if text.contains(old) => Ok(text.replacen(old, new, 1).into()),
        _ => Err(format!("{path} has no {old:?}").into()),
    };
    match path {
        "model/Cargo.toml" => {
            let rename = |bytes| replace(bytes, "\"fencepool-models\"", "\"seeded-models\"");
            replace(rename(rename(bytes)?)?, "\"static-models\"", "\"seeded-static\"")
        }
        "model/schedules/Cargo.toml" => {
            replace(bytes, "\"fencepool-schedules\"", "\"seeded-schedules\"")
        }
        "src/lib.rs" => {
            let switch = format!(
                "fn seeded(change: &str) -> bool {{
                    static ON: std::sync::OnceLock<String> = std::sync::OnceLock::new();
                    ON.get_or_init(|| std::env::var({SWITCH:?}).unwrap_or_default()) == change
                }}"
            );
            Ok([bytes, switch.into()].concat())
        }
        _ => Ok(bytes),
    }
}

/// Builds a program of the copy's `package`, as the original's is built.
pub fn build(package: &str, arguments: &[&str]) -> Result<PathBuf> {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(root(FOLDER).join(package)).arg("build").args(arguments);
    cargo.arg("--config").arg(root(package).join(".cargo/config.toml"));
    executable(cargo.arg("--target-dir").arg(root(package).join("target")))
}

/// Builds the copy's models, and returns the program.
pub fn models() -> Result<PathBuf> {
    build("model", &["--bin", "seeded-models"])
}

/// Builds the copy's integration tests, and returns the program.
pub fn tests() -> Result<PathBuf> {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(root(FOLDER));
    cargo.args(["test", "--no-run", "-p", "fencepool", "--test", "it"]);
    // In the original's folder, cargo would take this library for the one that ships.
    executable(cargo.arg("--target-dir").arg(root("target/seeded-build")))
}

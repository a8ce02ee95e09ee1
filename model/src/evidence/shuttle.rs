//! Runs each scenario of `model/schedules`, which is built for shuttle in place of loom.

use std::path::Path;
use std::process::Command;

use super::copy::SWITCH;
use super::{Options, Result, Table, executable, fill_from, launch, read, root};

pub const PACKAGE: &str = "model/schedules";

pub const TABLE: Table =
    Table { name: "scenarios", columns: &["scenario", "random", "PCT", "outcomes reached"] };

pub fn run(options: Options<'_>) -> Result<bool> {
    let program = executable(Command::new("cargo").current_dir(root(PACKAGE)).arg("build"))?;
    fill_from(&program, &TABLE, options)
}

pub fn exists(name: &str) -> bool {
    let parts = name.strip_prefix("shuttle::").and_then(|rest| rest.split_once("::"));
    parts.is_some_and(|(subject, function)| {
        let source = |end| read(&format!("{PACKAGE}/src/scenarios/{subject}{end}"));
        let source = source(".rs").or_else(|_| source("/mod.rs"));
        source.is_ok_and(|source| source.contains(&format!("scenario!({function})")))
    })
}

/// How a scenario fails in the copy's `program` with one bug switched on, if an execution does. The
/// schedule that it saves has to fail in the same way.
pub fn failure(program: &Path, scenario: &str, bug: &str) -> Result<Option<&'static str>> {
    let run = |arguments: &[&str]| launch(Command::new(program).args(arguments).env(SWITCH, bug));
    let first = run(&["--exact", scenario])?.text;
    let saved = first.lines().find_map(|line| line.split_once("persisted to file: "));
    let Some((_, file)) = saved else { return Ok(None) };
    let again = run(&["--replay", scenario, file])?.text;
    std::fs::remove_file(file)?;
    // A panic's first line gives its place, and the next its message.
    let message = |text: &str| {
        let mut lines = text.lines().skip_while(|line| !line.contains("panicked at"));
        lines.nth(1).map(String::from)
    };
    match message(&first) {
        Some(text) if Some(&text) == message(&again).as_ref() => {
            Ok(Some(if text.starts_with("deadlock") { "deadlock" } else { "assertion" }))
        }
        _ => Err(format!("its schedule does not replay:\n{first}\n{again}").into()),
    }
}

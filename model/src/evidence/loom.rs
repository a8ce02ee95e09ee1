//! Runs each loom model in a process of its own, since loom cannot unwind from every failure.

use std::path::Path;
use std::process::Command;

use super::copy::SWITCH;
use super::{Options, Result, Table, executable, fill_from, launch, read, root};
use crate::models;

pub const TABLE: Table = Table {
    name: "models",
    columns: &["model", "threads", "preemptions", "executions", "pruned", "outcomes reached"],
};

pub const STATIC_TABLE: Table = Table { name: "static models", ..TABLE };

pub fn run(options: Options<'_>) -> Result<bool> {
    fill_from(&std::env::current_exe()?, &TABLE, options)
}

pub fn run_static(options: Options<'_>) -> Result<bool> {
    let mut cargo = Command::new("cargo");
    cargo.current_dir(root("model"));
    cargo.args(["build", "--no-default-features", "--bin", "static-models"]);
    fill_from(&executable(&mut cargo)?, &STATIC_TABLE, options)
}

pub fn is_static(name: &str) -> bool {
    name.strip_prefix("static_profile::").is_some_and(|function| {
        let source = read("model/src/static_profile.rs");
        source.is_ok_and(|source| source.contains(&format!("model!({function})")))
    })
}

pub fn exists(name: &str) -> bool {
    models::all().any(|(other, _)| other == name)
}

/// How a model fails in the copy's `program` with one change switched on, if an execution does.
/// Missing an outcome does not count.
pub fn failure(program: &Path, model: &str, change: &str) -> Result<Option<&'static str>> {
    let text = launch(Command::new(program).args(["--exact", model]).env(SWITCH, change))?.text;
    let kinds = [
        ("too large to finish", None),
        ("deadlock; threads", Some("deadlock")),
        ("Causality violation", Some("data race")),
        ("exceeded maximum number of branches", Some("livelock")),
        ("in execution", Some("assertion")),
    ];
    Ok(kinds.into_iter().find(|(sign, _)| text.contains(sign)).and_then(|(_, kind)| kind))
}

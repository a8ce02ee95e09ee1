//! Runs each loom model in a process of its own, since loom cannot unwind from every failure.

use std::path::Path;
use std::process::Command;

use super::copy::SWITCH;
use super::{Options, Result, Table, launch, succeed};
use crate::models;

pub const TABLE: Table = Table {
    name: "models",
    columns: &["model", "threads", "preemptions", "executions", "outcomes reached"],
};

pub fn run(options: Options<'_>) -> Result<bool> {
    let (program, models): (_, Vec<_>) = (std::env::current_exe()?, models::all().collect());
    TABLE.fill(&models, options, |name, model| {
        let report = succeed(Command::new(&program).args(["--exact", name]))?;
        match report.lines().last().unwrap_or("").split('\t').collect::<Vec<_>>()[..] {
            [threads, executions, reached] => {
                Ok(vec![threads.into(), model.bound(), executions.into(), reached.into()])
            }
            _ => Err(report.into()),
        }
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

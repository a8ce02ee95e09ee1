//! Runs the Promela models of `model/spin`: a full search, under weak fairness, for a run in which a
//! request is never served.

use std::process::Command;

use super::copy::Edit;
use super::{Options, Result, Table, files, launch, read, root, succeed};

pub const TABLE: Table =
    Table { name: "spin models", columns: &["model", "threads", "states", "transitions"] };

/// The file of the model `spin::NAME`, if there is one.
pub fn file(name: &str) -> Option<String> {
    let file = format!("model/spin/{}.pml", name.strip_prefix("spin::")?);
    root(&file).exists().then_some(file)
}

/// The text of a model, with what all models share ahead of it.
fn source(model: &str, edits: &[Edit]) -> Result<String> {
    let edited = |file: &str| {
        let mut edits: Vec<_> = edits.iter().filter(|edit| edit.file == file).collect();
        edits.sort_by_key(|edit| edit.span.start);
        read(file).map(|mut text| {
            edits.iter().rev().for_each(|edit| text.replace_range(edit.span.clone(), &edit.new));
            text
        })
    };
    Ok(edited("model/spin/notification.h")? + &edited(model)?)
}

/// The verifier's report.
fn verify(label: &str, source: &str) -> Result<String> {
    let folder = root("target/spin").join(label.replace(|it: char| !it.is_alphanumeric(), "-"));
    std::fs::create_dir_all(&folder)?;
    std::fs::write(folder.join("model.pml"), source)?;
    succeed(Command::new("spin").current_dir(&folder).args(["-a", "model.pml"]))?;
    let flags = ["-O1", "-w", "-DNFAIR=3", "-DMEMLIM=4096", "-o", "pan", "pan.c"];
    succeed(Command::new("cc").current_dir(&folder).args(flags))?;
    let mut pan = Command::new(folder.join("pan"));
    Ok(launch(pan.current_dir(&folder).args(["-a", "-f", "-n", "-m1000000", "-w22"]))?.text)
}

pub fn run(options: Options<'_>) -> Result<bool> {
    let name = |file: &str| {
        Some(format!("spin::{}", file.strip_prefix("model/spin/")?.strip_suffix(".pml")?))
    };
    let models = files("model/spin")?.into_iter().filter_map(|file| Some((name(&file)?, file)));
    TABLE.fill(&models.collect::<Vec<_>>(), options, |name, file| {
        let source = source(file, &[])?;
        let report = verify(name, &source)?;
        let cut_short = ["Search not completed", "depth too small", "out of memory", "MEMLIM"];
        if !report.contains("errors: 0") || cut_short.iter().any(|sign| report.contains(sign)) {
            return Err(report.into());
        }
        let figure = |label| {
            let line = report.lines().find(|line| line.contains(label));
            line.and_then(|line| line.split_whitespace().next()).map(String::from).ok_or(label)
        };
        // Every thread is declared as `active [COUNT] proctype`.
        let counts = source.split("active [").skip(1).filter_map(|rest| rest.split_once(']'));
        let threads: u32 = counts.filter_map(|(count, _)| count.parse::<u32>().ok()).sum();
        Ok(vec![threads.to_string(), figure("states, stored")?, figure("transitions (")?])
    })
}

/// How a model fails once a bug is seeded in it, if it does.
pub fn failure(model: &str, bug: &str, edits: &[Edit]) -> Result<Option<&'static str>> {
    let report = verify(bug, &source(model, edits)?)?;
    Ok(report.contains("pan:1: acceptance cycle").then_some("waits for ever"))
}

//! Weakens each ordering in the library and removes each fence, one at a time. A model must fail,
//! unless `model/orderings.txt` says why none can.

use super::copy::{self, Edit};
use super::{Options, Result, Table, document, files, loom, read};
use crate::models;

pub const TABLE: Table = Table { name: "orderings", columns: &["weakened", "fails", "as"] };

const WEAKER: [(&str, &[&str]); 4] = [
    ("Acquire", &["Relaxed"]),
    ("Release", &["Relaxed"]),
    ("AcqRel", &["Acquire", "Release"]),
    ("SeqCst", &["AcqRel"]),
];

/// Each is named for its file, function and ordering, so that edits nearby do not rename it.
pub fn weakenings() -> Result<Vec<(String, Edit)>> {
    let mut all: Vec<(String, Edit)> = Vec::new();
    for file in files("src")?.iter().filter(|it| it.ends_with(".rs") && !it.contains("/shim/")) {
        let text = read(file)?;
        let (mut function, mut start) = ("", 0);
        for line in text.split_inclusive('\n').filter(|_| text.contains("Ordering")) {
            let code = line.split("//").next().unwrap_or("");
            if let Some((_, rest)) = code.split_once("fn ") {
                function = rest.split(['(', '<']).next().unwrap_or(rest);
            }
            for (span, change, new) in in_line(code) {
                let name = format!("`{file}`, `{function}`: {change}");
                let name = match all.iter().filter(|(other, _)| other.starts_with(&name)).count() {
                    0 => name,
                    earlier => format!("{name} ({})", earlier + 1),
                };
                let span = start + span.start..start + span.end;
                all.push((name, Edit { file: file.clone(), span, new }));
            }
            start += line.len();
        }
    }
    Ok(all)
}

/// For each weakening: what it replaces, its name, and the replacement.
fn in_line(code: &str) -> Vec<(std::ops::Range<usize>, String, String)> {
    let mut found = Vec::new();
    if code.trim_start().trim_start_matches("pub ").starts_with("use ") {
        return found;
    }
    let in_path = |letter: char| letter.is_alphanumeric() || "_:".contains(letter);
    let mut start = 0;
    for path in code.split(|letter| !in_path(letter)) {
        let span = start..start + path.len();
        start = span.end + code[span.end..].chars().next().map_or(0, char::len_utf8);
        let old = path.rsplit("Ordering::").next().unwrap_or(path);
        let Some((_, weaker)) = WEAKER.iter().find(|(name, _)| *name == old) else { continue };
        let is_fence = code[..span.start].ends_with("fence(");
        // There is no relaxed fence.
        for new in weaker.iter().filter(|&&new| !is_fence || new != "Relaxed") {
            let ordering = format!("core::sync::atomic::Ordering::{new}");
            found.push((span.clone(), format!("{old} to {new}"), ordering));
        }
        if let Some(ahead) = code[..span.start].strip_suffix("fence(") {
            let call = ahead.trim_end_matches(in_path).len()..span.end + 1;
            found.push((call, "no fence".into(), String::new()));
        }
    }
    found
}

pub fn run(options: Options<'_>) -> Result<bool> {
    let (weakenings, reasons) = (weakenings()?, read("model/orderings.txt")?);
    let reasons: Vec<_> = reasons
        .lines()
        .filter(|line| !line.starts_with('#'))
        .filter_map(|line| line.split_once(" | "))
        .collect();
    if let Some((gone, _)) = reasons.iter().find(|it| weakenings.iter().all(|(at, _)| at != it.0)) {
        return Err(format!("model/orderings.txt explains what is not there: {gone}").into());
    }
    copy::write()?;
    let (program, before) = (copy::models()?, document::rows(&TABLE)?);
    let sizes = document::rows(&loom::TABLE)?;
    let executions = |model: &str| {
        let row = sizes.iter().find(|(name, _)| name == model);
        row.and_then(|(_, row)| row.get(2)?.parse::<u64>().ok())
    };
    TABLE.fill(&weakenings, options, |name, edit| {
        if let Some((_, reason)) = reasons.iter().find(|(other, _)| *other == name) {
            return Ok(vec!["no model".into(), (*reason).into()]);
        }
        // The model that failed last time, then those of the same subject, then the smallest.
        let last = before.iter().find(|(other, _)| other == name).map(|(_, row)| &row[0]);
        let mut models: Vec<_> = models::all().map(|(model, _)| model).collect();
        models.sort_by_key(|model| {
            let subject = model.split("::").next().unwrap_or(model);
            (last != Some(&format!("`{model}`")), !edit.file.contains(subject), executions(model))
        });
        for model in models {
            if let Some(failure) = loom::failure(&program, &model, name)? {
                return Ok(vec![format!("`{model}`"), failure.into()]);
            }
        }
        Err("no model fails: relax it, add a model, or explain it in model/orderings.txt".into())
    })
}

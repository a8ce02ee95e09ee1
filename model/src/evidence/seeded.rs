//! Seeded bugs: each patch of `model/seeded.txt` must make the check that it names fail.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{LazyLock, Once};

use super::copy::{self, Edit, SWITCH};
use super::{Options, Result, Table, launch, loom, read, shuttle, spin};

pub const TABLE: Table =
    Table { name: "seeded bugs", columns: &["seeded bug", "in", "caught by", "as"] };

pub struct Bug {
    check: String,
    /// Or why the patch does not apply.
    pub edits: std::result::Result<Vec<Edit>, String>,
}

pub fn bugs() -> Result<Vec<(String, Bug)>> {
    let text = read("model/seeded.txt")?;
    let parse = |entry: &str| {
        let mut hunks = entry.split("\n@ ");
        let head = hunks.next().and_then(|head| head.split_once("\ncaught by: "));
        let (name, check) = head.ok_or(format!("no `caught by:` after the name in {entry:?}"))?;
        let edits = hunks.map(|hunk| locate(hunk).map_err(|error| error.to_string())).collect();
        Ok((name.into(), Bug { check: check.trim().into(), edits }))
    };
    text.split("\nbug: ").skip(1).map(parse).collect()
}

/// The bytes that count in a match, each with its place: all but white space and comments.
fn essence(text: &str) -> Vec<(usize, u8)> {
    let mut in_comment = false;
    let counts = |&(at, byte): &(usize, u8)| {
        in_comment = byte != b'\n' && (in_comment || text.as_bytes()[at..].starts_with(b"//"));
        !in_comment && !byte.is_ascii_whitespace()
    };
    text.bytes().enumerate().filter(counts).collect()
}

fn locate(hunk: &str) -> Result<Edit> {
    let (file, lines) = hunk.split_once('\n').ok_or("a hunk has no lines")?;
    let [mut before, mut old, mut after, mut new]: [String; 4] = Default::default();
    for (mark, rest) in lines.lines().filter_map(|line| line.split_at_checked(1)) {
        let part = match mark {
            "-" => &mut old,
            "+" => &mut new,
            " " if old.is_empty() && new.is_empty() => &mut before,
            " " => &mut after,
            "#" => continue,
            _ => return Err(format!("a line of a hunk starts with {mark:?}").into()),
        };
        *part += &format!("{rest}\n");
    }
    let [before, old, after] = [before, old, after].map(|part| essence(&part));
    let (source, sought) = (essence(&read(file)?), [&before[..], &old, &after].concat());
    let same = |place: &&[(usize, u8)]| place.iter().zip(&sought).all(|(a, b)| a.1 == b.1);
    let places: Vec<_> = source.windows(sought.len().max(1)).filter(same).collect();
    let [place] = places[..] else {
        let count = places.len();
        return Err(format!("{file} has {count} places for this hunk, not 1:\n{lines}").into());
    };
    let end = place[..before.len() + old.len()].last().map_or(place[0].0, |last| last.0 + 1);
    let start = if old.is_empty() { end } else { place[before.len()].0 };
    Ok(Edit { file: file.into(), span: start..end, new })
}

/// A program that is built if some bug needs it.
type Program = LazyLock<Result<PathBuf>>;

fn built(program: &Program) -> Result<&Path> {
    static TOLD: Once = Once::new();
    program.as_deref().map_err(|why| {
        TOLD.call_once(|| eprintln!("{why}"));
        "the copy does not build".into()
    })
}

pub fn run(options: Options<'_>) -> Result<bool> {
    copy::write()?;
    let (models, tests) = (Program::new(copy::models), Program::new(copy::tests));
    let scenarios = Program::new(|| copy::build(shuttle::PACKAGE, &[]));
    let static_models =
        Program::new(|| copy::build("model", &["--no-default-features", "--bin", "seeded-static"]));
    TABLE.fill(&bugs()?, options, |name, Bug { check, edits }| {
        let edits = edits.as_ref().map_err(String::as_str)?;
        let first = edits.first().ok_or("the patch is empty")?;
        let failure = match spin::file(check) {
            Some(model) => spin::failure(&model, name, edits)?,
            None if loom::exists(check) => loom::failure(built(&models)?, check, name)?,
            None if loom::is_static(check) => loom::failure(built(&static_models)?, check, name)?,
            None if shuttle::exists(check) => shuttle::failure(built(&scenarios)?, check, name)?,
            None => test_failure(built(&tests)?, check, name)?,
        };
        let failure = failure.ok_or(format!("{check} does not catch it"))?;
        Ok(vec![format!("`{}`", first.file), format!("`{check}`"), failure.into()])
    })
}

fn test_failure(program: &Path, test: &str, bug: &str) -> Result<Option<&'static str>> {
    let run = |bug| {
        let mut command = Command::new(program);
        // A property test would otherwise save the case that fails, and shrink it at length.
        command.env("PROPTEST_DISABLE_FAILURE_PERSISTENCE", "1");
        command.env("PROPTEST_MAX_SHRINK_ITERS", "0");
        launch(command.args(["--exact", test]).env(SWITCH, bug))
    };
    if !run("")?.text.contains(" 1 passed") {
        return Err(format!("{test} is not a model, or a test that passes without the bug").into());
    }
    Ok(run(bug)?.text.contains(" 1 failed").then_some("assertion"))
}

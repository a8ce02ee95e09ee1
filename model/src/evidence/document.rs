//! The generated tables, and the names in them and in verification.md.

use std::ops::Range;

use super::{Result, Table, loom, orderings, read, root, seeded, shuttle, spin};

const PATH: &str = "docs/checks.md";
const ARGUMENT: &str = "verification.md";

/// A row's name, and its other cells.
type Row = (String, Vec<String>);

/// Where a table stands: between its two comments.
fn span(text: &str, table: &Table) -> Result<Range<usize>> {
    let mark = format!("<!-- generated: {} -->\n", table.name);
    let start = text.find(&mark).ok_or(format!("{PATH} lacks {mark}"))? + mark.len();
    Ok(start..start + text[start..].find("<!-- end -->").ok_or("a table has no end")?)
}

pub fn rows(table: &Table) -> Result<Vec<Row>> {
    let text = read(PATH)?;
    let row = |line: &str| {
        let mut cells = line.trim_matches('|').split('|').map(str::trim);
        let name = cells.next().unwrap_or("");
        let name = if name.contains(' ') { name } else { name.trim_matches('`') };
        (name.into(), cells.map(String::from).collect())
    };
    Ok(text[span(&text, table)?].lines().skip(2).map(row).collect())
}

pub fn write(table: &Table, rows: &[Row]) -> Result<()> {
    let (head, rule) = (table.columns.join(" | "), "---|".repeat(table.columns.len()));
    let mut lines = format!("| {head} |\n|{rule}\n");
    for (name, cells) in rows {
        let quote = if name.contains(' ') { "" } else { "`" };
        lines += &format!("| {quote}{name}{quote} | {} |\n", cells.join(" | "));
    }
    let mut text = read(PATH)?;
    text.replace_range(span(&text, table)?, &lines);
    Ok(std::fs::write(root(PATH), text)?)
}

fn is_test(name: &str) -> bool {
    name.rsplit_once("::").is_some_and(|(module, function)| {
        let source = read(&format!("tests/it/{}.rs", module.replace("::", "/")));
        source.is_ok_and(|source| source.contains(&format!("#[test]\nfn {function}(")))
    })
}

/// In the two pages, `a::b` in lower case is a check, `a/b` is a file, *a b* is a seeded bug, and
/// each row of a generated table is what its table says.
pub fn check_names() -> Result<bool> {
    let text = read(ARGUMENT)? + &read(PATH)?;
    let (bugs, weakenings) = (seeded::bugs()?, orderings::weakenings()?);
    let prose: String = text.split("```").step_by(2).collect();
    let mut missing = Vec::new();
    for name in prose.split('`').skip(1).step_by(2).filter(|name| !name.contains(' ')) {
        let exists =
            if name.contains("::") && !name.ends_with(':') && !name.contains(char::is_uppercase) {
                [loom::exists, loom::is_static, shuttle::exists, is_test].iter().any(|is| is(name))
                    || spin::file(name).is_some()
            } else {
                !name.contains('/') || root(name).exists()
            };
        missing.extend((!exists).then(|| name.to_string()));
    }
    let plain = prose.replace("**", "");
    let cited = plain.split('*').skip(1).step_by(2).map(|name| name.replace('\n', " "));
    let seeded = cited.chain(rows(&seeded::TABLE)?.into_iter().map(|(name, _)| name));
    missing.extend(seeded.filter(|name| bugs.iter().all(|(bug, _)| bug != name)));
    let weakened = rows(&orderings::TABLE)?.into_iter().map(|(name, _)| name);
    missing.extend(weakened.filter(|name| weakenings.iter().all(|(other, _)| other != name)));

    missing.iter().for_each(|name| {
        println!("FAILED: {ARGUMENT} or {PATH} names what does not exist: {name}")
    });
    let mut passed = missing.is_empty();
    for (name, reason) in
        bugs.iter().filter_map(|(name, bug)| Some((name, bug.edits.as_ref().err()?)))
    {
        println!("FAILED: the patch of \"{name}\" no longer applies: {reason}");
        passed = false;
    }
    if passed {
        println!("every check, file and seeded bug that {ARGUMENT} and {PATH} name exists");
    }
    Ok(passed)
}

//! The checks that `model/run` offers. Each gives one table of docs/checks.md.

mod copy;
pub mod document;
pub mod loom;
pub mod orderings;
pub mod seeded;
pub mod shuttle;
pub mod spin;

use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::Mutex;
use std::time::Instant;

pub type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// Only what has one of these in its name, if there are any.
    pub parts: &'a [&'a str],
    pub write: bool,
}

/// A table of docs/checks.md. The first column is a row's name.
pub struct Table {
    pub name: &'static str,
    pub columns: &'static [&'static str],
}

impl Table {
    /// Checks the chosen items on every core. `check` gives the rest of an item's row.
    fn fill<T: Sync>(
        &self,
        items: &[(String, T)],
        options: Options<'_>,
        check: impl Fn(&str, &T) -> Result<Vec<String>> + Sync,
    ) -> Result<bool> {
        let Options { parts, write } = options;
        let wanted = |name: &str| parts.is_empty() || parts.iter().any(|part| name.contains(part));
        let chosen: Vec<_> = items.iter().filter(|(name, _)| wanted(name)).collect();
        if chosen.is_empty() {
            return Err(format!("none of the {} has that in its name", self.name).into());
        }
        println!("{} | seconds", self.columns.join(" | "));
        let (queue, passed) = (Mutex::new(chosen.iter()), Mutex::new(Vec::new()));
        let next = || queue.lock().unwrap().next();
        let work = || {
            while let Some((name, item)) = next() {
                let started = Instant::now();
                match check(name, item) {
                    Ok(row) => {
                        let seconds = started.elapsed().as_secs_f64();
                        println!("{name} | {} | {seconds:.1}", row.join(" | "));
                        passed.lock().unwrap().push((name.clone(), row));
                    }
                    Err(reason) => println!("FAILED: {name}: {reason}"),
                }
            }
        };
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        std::thread::scope(|workers| (0..cores).for_each(|_| drop(workers.spawn(work))));

        let passed = passed.into_inner().unwrap();
        println!("{}: {} of {} passed", self.name, passed.len(), chosen.len());
        let all_passed = passed.len() == chosen.len();
        if write {
            let kept = document::rows(self)?.into_iter().filter(|(name, _)| !wanted(name));
            let mut rows: Vec<_> = kept.chain(passed).collect();
            let place = |name: &String| items.iter().position(|(other, _)| other == name);
            rows.retain(|(name, _)| place(name).is_some());
            rows.sort_by_key(|(name, _)| place(name));
            document::write(self, &rows)?;
        }
        Ok(all_passed)
    }
}

/// A path from the repository's root.
fn root(path: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("").join(path)
}

fn read(path: &str) -> Result<String> {
    std::fs::read_to_string(root(path)).map_err(|error| format!("{path}: {error}").into())
}

/// The files under a folder, as paths from the root, without hidden folders and build output.
fn files(folder: &str) -> Result<Vec<String>> {
    let mut found = Vec::new();
    for entry in std::fs::read_dir(root(folder))? {
        let (entry, folder) = (entry?, Path::new(folder));
        let name = entry.file_name().to_string_lossy().into_owned();
        let path = folder.join(&name).to_string_lossy().into_owned();
        if entry.file_type()?.is_file() {
            found.push(path);
        } else if entry.file_type()?.is_dir() && name != "target" && !name.starts_with('.') {
            found.extend(files(&path)?);
        }
    }
    found.sort();
    Ok(found)
}

/// Has cargo build one program, and returns it.
fn executable(cargo: &mut Command) -> Result<PathBuf> {
    let text = succeed(cargo.args(["--quiet", "--message-format=json-render-diagnostics"]))
        .map_err(|error| {
            let text = error.to_string();
            text.lines().filter(|line| !line.starts_with('{')).collect::<Vec<_>>().join("\n")
        })?;
    let (_, last) = text.rsplit_once("\"executable\":\"").ok_or("cargo built no program")?;
    Ok(last.split('"').next().unwrap_or(last).into())
}

/// Fills a table from a program that lists its checks, and ends the run of one with its row.
fn fill_from(program: &Path, table: &Table, options: Options<'_>) -> Result<bool> {
    let listed = succeed(Command::new(program).arg("--list"))?;
    let names = listed.lines().filter_map(|line| line.split('\t').next());
    let checks: Vec<_> = names.map(|name| (name.to_owned(), ())).collect();
    table.fill(&checks, options, |name, ()| {
        let report = succeed(Command::new(program).args(["--exact", name]))?;
        Ok(report.lines().last().unwrap_or("").split('\t').map(String::from).collect())
    })
}

/// How a program ended, and all that it printed.
struct Ended {
    passed: bool,
    text: String,
}

fn launch(command: &mut Command) -> Result<Ended> {
    let program = command.get_program().to_string_lossy().into_owned();
    let Output { status, stdout, stderr } = (command.stdin(Stdio::null()).output())
        .map_err(|error| format!("cannot run {program}: {error}"))?;
    let text = String::from_utf8_lossy(&[stderr, stdout].concat()).into_owned();
    Ok(Ended { passed: status.success(), text })
}

/// What a program printed, if it succeeded.
fn succeed(command: &mut Command) -> Result<String> {
    match launch(command)? {
        Ended { passed: true, text } => Ok(text),
        Ended { text, .. } => Err(format!("{command:?} failed:\n{text}").into()),
    }
}

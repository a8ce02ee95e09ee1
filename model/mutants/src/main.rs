//! Runs the mutants that cargo-mutants lists for sync, timeline, range and pool.
//!
//! cargo-mutants builds once for each mutant, which takes hours here. This puts nearly all of them in
//! one build, behind switches, and runs only the checks that come to each one's switch.

mod build;
mod check;
mod list;
mod switch;

use std::collections::{BTreeMap, HashMap};
use std::path::Path;
use std::sync::Mutex;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use build::{Copy, Way};
use check::{Check, Ending};
use list::Mutant;

const EXPLAINED: &str = "model/mutants/survivors.txt";
const RESULTS: &str = "target/mutants/results.json";
const FATES: [&str; 4] = ["failed a check", "hung a check", "survived", "did not compile"];
const SURVIVED: &str = FATES[2];

fn on_every_core<T: Send, R: Send>(
    items: Vec<T>,
    work: impl Fn(T) -> Result<R> + Sync,
) -> Result<Vec<R>> {
    let queue = Mutex::new(items.into_iter());
    let worker = || std::iter::from_fn(|| queue.lock().ok()?.next()).map(&work).collect();
    // More than there are cores, since a check that hangs is often asleep.
    let workers = 3 * thread::available_parallelism()?.get();
    thread::scope(|threads| {
        let workers: Vec<_> = (0..workers).map(|_| threads.spawn(worker)).collect();
        let parts = workers.into_iter().map(|worker| worker.join().expect("no worker panics"));
        Ok(parts.collect::<Result<Vec<Vec<R>>>>()?.into_iter().flatten().collect())
    })
}

/// Runs checks until one notices. Those that have caught much in the same file go first.
fn fate<'c>(
    mutant: &Mutant,
    checks: impl Iterator<Item = &'c Check>,
    scores: &Mutex<HashMap<(String, String), u32>>,
    run: impl Fn(&Check) -> Result<Ending>,
) -> Result<&'static str> {
    let key = |check: &Check| (mutant.file.clone(), check.name.clone());
    let score = |check: &Check| scores.lock().unwrap().get(&key(check)).copied().unwrap_or(0);
    let mut checks: Vec<_> = checks.collect();
    checks.sort_by_cached_key(|check| (check.is_model, check.time / (1 + 10 * score(check))));
    for check in checks {
        match run(check)? {
            Ending::Passed => continue,
            Ending::Hung => return Ok(FATES[1]),
            Ending::Failed => *scores.lock().unwrap().entry(key(check)).or_default() += 1,
        }
        return Ok(FATES[0]);
    }
    println!("survived, line {}: {}", mutant.line, mutant.name);
    Ok(SURVIVED)
}

/// Gives a fate to each mutant that has none, and saves it at once.
fn run(mutants: &[Mutant], fates: &Mutex<BTreeMap<String, String>>) -> Result<()> {
    let (copy, scores) = (Copy::new("switched")?, Mutex::default());
    // A mutant that has its fate needs no switch.
    let is_due = |mutant: &Mutant| !fates.lock().unwrap().contains_key(&mutant.name);
    let ways = mutants.iter().map(|it| if is_due(it) { Way::Switched } else { Way::Done });
    let (programs, ways) = copy.switched(mutants, ways.collect())?;
    let mut checks = Check::list(&copy.models()?, true)?;
    for program in &programs {
        checks.extend(Check::list(program, false)?);
    }
    let checks = on_every_core(checks, |check| check.measure(copy.folder()))?;
    let checks: Vec<_> = checks.into_iter().flatten().collect();
    let due = |way| (0..mutants.len()).filter(|&at| ways[at] == way).collect::<Vec<_>>();
    let save = |at: usize, fate: &str| {
        let mut fates = fates.lock().unwrap();
        fates.insert(mutants[at].name.clone(), fate.into());
        Ok(fs::write(RESULTS, serde_json::to_string_pretty(&*fates)?)?)
    };
    let (switched, alone) = (due(Way::Switched), due(Way::Alone));
    println!(
        "{} checks; {} mutants by switch, {} alone",
        checks.len(),
        switched.len(),
        alone.len()
    );
    due(Way::Unviable).into_iter().try_for_each(|at| save(at, FATES[3]))?;
    on_every_core(switched, |at| {
        let near = checks.iter().filter(|check| check.reached.contains(&at));
        // The range allocator has one thread.
        let near =
            near.filter(|check| !check.is_model || !mutants[at].file.starts_with("src/range"));
        save(at, fate(&mutants[at], near, &scores, |check| check.with_switch(at))?)
    })?;

    let copy = Copy::new("alone")?;
    // A program's name ends in a hash.
    let stem = |path: &Path| Some(path.file_name()?.to_str()?.rsplit_once('-')?.0.to_owned());
    alone.into_iter().try_for_each(|at| {
        let Some(programs) = copy.alone(&mutants[at])? else { return save(at, FATES[3]) };
        let run = |check: &Check| {
            let program = programs.iter().find(|it| stem(it) == stem(&check.program));
            check.in_program(program.context("a test program is missing")?)
        };
        save(at, fate(&mutants[at], checks.iter().filter(|it| !it.is_model), &scores, run)?)
    })
}

/// Prints the table of docs/mutants.md, and fails on too many survivors or one with no reason.
fn report(mutants: &[Mutant], fates: &BTreeMap<String, String>) -> Result<()> {
    println!("| layer | {} | caught |\n|{}", FATES.join(" | "), "---|".repeat(6));
    let mut caught = 0.0;
    for layer in ["src/sync", "src/timeline", "src/range", "src/pool", "all"] {
        let within = mutants.iter().filter(|it| layer == "all" || it.file.starts_with(layer));
        let [failed, hung, survived, unviable] =
            FATES.map(|fate| within.clone().filter(|it| fates[&it.name] == fate).count());
        caught = 100.0 * (failed + hung) as f64 / (failed + hung + survived) as f64;
        println!("| {layer} | {failed} | {hung} | {survived} | {unviable} | {caught:.1}% |");
    }
    let explained = fs::read_to_string(EXPLAINED)?;
    let explained: Vec<_> = explained.lines().map(str::trim).collect();
    let survivors = mutants.iter().map(|it| &it.name).filter(|name| fates[*name] == SURVIVED);
    let unexplained: Vec<_> =
        survivors.filter(|name| !explained.contains(&name.as_str())).collect();
    ensure!(unexplained.is_empty(), "kill these, or explain them in {EXPLAINED}: {unexplained:#?}");
    ensure!(caught >= 95.0, "fewer than 95% were caught");
    Ok(())
}

fn main() -> Result<()> {
    let mut fates: BTreeMap<String, String> = BTreeMap::new();
    match &std::env::args().skip(1).collect::<Vec<_>>()[..] {
        [] => {}
        [flag] if flag == "--again" => {
            fates = serde_json::from_slice(&fs::read(RESULTS).context("there is no earlier run")?)?;
            fates.retain(|_, fate| fate != SURVIVED);
        }
        _ => bail!("usage: ./tasks mutants [--again]\n--again skips what the last run caught"),
    }
    let (mutants, fates) = (list::all()?, Mutex::new(fates));
    run(&mutants, &fates)?;
    report(&mutants, &fates.into_inner()?)
}

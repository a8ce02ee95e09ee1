//! Runs the mutants that cargo-mutants lists for the library.
//!
//! cargo-mutants builds once for each mutant, which takes hours here. This puts nearly all of them in
//! one build, behind switches, and runs only the checks that come to each one's switch.

mod build;
mod check;
mod list;
mod switch;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::Path;
use std::sync::Mutex;
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Context, Result, ensure};
use build::{Copy, Way};
use check::{Check, Ending};
use list::Mutant;

const EXPLAINED: &str = "model/mutants/survivors.txt";
const RESULTS: &str = "target/mutants/results.json";
/// The check that caught each mutant last time, which is tried first.
const CATCHERS: &str = "target/mutants/catchers.json";
/// A mutant that has its reason meets only the checks that are quicker than this.
const QUICK: Duration = Duration::from_millis(50);
const USAGE: &str = "usage: ./tasks mutants [--again] [--every N] [LAYER]...

  --again    skips what the last run caught
  --every N  takes a sample: every Nth mutant of the list
  LAYER      a folder of src, such as queue or backend/host; by default all that need no GPU";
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

/// What decides which checks a mutant meets, and in what order.
struct Lore {
    explained: HashSet<String>,
    catchers: Mutex<BTreeMap<String, String>>,
    /// How many mutants of a file a check has caught.
    scores: Mutex<HashMap<(String, String), u32>>,
}

fn explained() -> Result<HashSet<String>> {
    let text = fs::read_to_string(EXPLAINED)?;
    Ok(text.lines().filter_map(|line| line.strip_prefix("  ")).map(String::from).collect())
}

impl Lore {
    fn read() -> Result<Self> {
        let catchers = fs::read(CATCHERS).ok().and_then(|it| serde_json::from_slice(&it).ok());
        let catchers = Mutex::new(catchers.unwrap_or_default());
        Ok(Self { explained: explained()?, catchers, scores: Mutex::default() })
    }

    /// Runs checks until one notices. Those that have caught much in the same file go early.
    fn fate<'c>(
        &self,
        mutant: &Mutant,
        checks: impl Iterator<Item = &'c Check>,
        run: impl Fn(&Check) -> Result<Ending>,
    ) -> Result<&'static str> {
        let key = |check: &Check| (mutant.file.clone(), check.name.clone());
        let score = |check: &Check| self.scores.lock().unwrap().get(&key(check)).copied();
        let last = self.catchers.lock().unwrap().get(&mutant.name).cloned();
        let is_explained = self.explained.contains(&mutant.name);
        let mut checks: Vec<_> = checks.filter(|it| !is_explained || it.time < QUICK).collect();
        checks.sort_by_cached_key(|check| {
            let cost = check.time / (1 + 10 * score(check).unwrap_or(0));
            (last.as_ref() != Some(&check.name), check.is_model, cost)
        });
        for check in checks {
            let fate = match run(check)? {
                Ending::Passed => continue,
                Ending::Hung => FATES[1],
                Ending::Failed => {
                    *self.scores.lock().unwrap().entry(key(check)).or_default() += 1;
                    FATES[0]
                }
            };
            let mut catchers = self.catchers.lock().unwrap();
            catchers.insert(mutant.name.clone(), check.name.clone());
            fs::write(CATCHERS, serde_json::to_string_pretty(&*catchers)?)?;
            return Ok(fate);
        }
        if !is_explained {
            println!("survived, line {}: {}", mutant.line, mutant.name);
        }
        Ok(SURVIVED)
    }
}

/// Gives a fate to each mutant that has none, and saves it at once.
fn run(mutants: &[Mutant], fates: &Mutex<BTreeMap<String, String>>) -> Result<()> {
    let (copy, lore) = (Copy::new("switched")?, Lore::read()?);
    // A mutant that has its fate needs no switch.
    let is_due = |mutant: &Mutant| !fates.lock().unwrap().contains_key(&mutant.name);
    let ways = mutants.iter().map(|it| if is_due(it) { Way::Switched } else { Way::Done });
    let (programs, ways) = copy.switched(mutants, ways.collect())?;
    let mut checks = Check::list(&copy.models("model", "fencepool-models")?, true)?;
    checks.extend(Check::list(&copy.models("model/schedules", "fencepool-schedules")?, true)?);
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
        save(at, lore.fate(&mutants[at], near, |check| check.with_switch(at))?)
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
        save(at, lore.fate(&mutants[at], checks.iter().filter(|it| !it.is_model), run)?)
    })
}

/// Prints the table of docs/mutants.md, and returns the percentage caught. It fails on a survivor
/// with no reason.
fn report(mutants: &[Mutant], layers: &[&str], fates: &BTreeMap<String, String>) -> Result<f64> {
    println!("| layer | {} | caught |\n|{}", FATES.join(" | "), "---|".repeat(6));
    let mut caught = 0.0;
    for layer in layers.iter().map(|layer| format!("src/{layer}")).chain(["all".into()]) {
        let within = mutants.iter().filter(|it| layer == "all" || it.file.starts_with(&layer));
        let [failed, hung, survived, unviable] =
            FATES.map(|fate| within.clone().filter(|it| fates[&it.name] == fate).count());
        caught = 100.0 * (failed + hung) as f64 / (failed + hung + survived) as f64;
        println!("| {layer} | {failed} | {hung} | {survived} | {unviable} | {caught:.1}% |");
    }
    let explained = explained()?;
    let survivors = mutants.iter().map(|it| &it.name).filter(|name| fates[*name] == SURVIVED);
    let unexplained: Vec<_> = survivors.filter(|name| !explained.contains(*name)).collect();
    ensure!(unexplained.is_empty(), "kill these, or explain them in {EXPLAINED}: {unexplained:#?}");
    Ok(caught)
}

fn main() -> Result<()> {
    let mut fates: BTreeMap<String, String> = BTreeMap::new();
    let (mut layers, mut every, mut arguments) = (Vec::new(), 1, std::env::args().skip(1));
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--again" => {
                let earlier = fs::read(RESULTS).context("there is no earlier run")?;
                fates = serde_json::from_slice(&earlier)?;
                fates.retain(|_, fate| fate != SURVIVED);
            }
            "--every" => {
                let number = arguments.next().and_then(|number| number.parse().ok());
                every = number.filter(|&number| number > 0).context(USAGE)?;
            }
            name => layers.push(*list::LAYERS.iter().find(|it| **it == name).context(USAGE)?),
        }
    }
    let layers = if layers.is_empty() { list::LAYERS.to_vec() } else { layers };
    let mutants: Vec<_> = list::all(&layers)?.into_iter().step_by(every).collect();
    let fates = Mutex::new(fates);
    run(&mutants, &fates)?;
    let caught = report(&mutants, &layers, &fates.into_inner()?)?;
    ensure!(every > 1 || caught >= 95.0, "fewer than 95% were caught");
    Ok(())
}

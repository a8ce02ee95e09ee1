//! Runs loom models of fencepool's shipped source, and prints a row for each.
//!
//! Each model runs in a process of its own, since loom cannot unwind from every failure.

mod harness;
mod models;

use std::process::{Command, ExitCode, Stdio};
use std::sync::Mutex;
use std::time::Instant;

use harness::Model;

const USAGE: &str = "usage: model/run [--list] [PART-OF-A-NAME]...";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let passed = match arguments[..] {
        ["--exact", name] => match models::all().find(|(other, _)| other == name) {
            Some((_, model)) => model.check(),
            None => return refuse(&format!("no model is called {name}")),
        },
        ["--list"] => {
            models::all().for_each(|(name, model)| println!("{name}\t{}", model.bound()));
            true
        }
        _ if arguments.iter().any(|word| word.starts_with('-')) => return refuse(USAGE),
        _ => {
            let wanted = |name: &str| arguments.iter().any(|part| name.contains(part));
            let chosen = models::all().filter(|(name, _)| arguments.is_empty() || wanted(name));
            match chosen.collect::<Vec<_>>() {
                none if none.is_empty() => return refuse("no model has that in its name"),
                chosen => run_all(chosen),
            }
        }
    };
    if passed { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn refuse(reason: &str) -> ExitCode {
    eprintln!("{reason}");
    ExitCode::from(2)
}

fn run_all(models: Vec<(String, &Model)>) -> bool {
    println!("{:<56} threads  preemptions  executions  seconds  reached", "model");
    let (count, failed) = (models.len(), Mutex::new(Vec::new()));
    let queue = Mutex::new(models.into_iter());
    let next = || queue.lock().unwrap().next();
    std::thread::scope(|workers| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            workers.spawn(|| {
                while let Some((name, model)) = next() {
                    if !run_in_child(&name, model) {
                        failed.lock().unwrap().push(name);
                    }
                }
            });
        }
    });
    let failed = failed.into_inner().unwrap();
    println!("{} of {count} models passed", count - failed.len());
    failed.iter().for_each(|name| println!("FAILED: {name}"));
    failed.is_empty()
}

fn run_in_child(name: &str, model: &Model) -> bool {
    let started = Instant::now();
    let mut child = Command::new(std::env::current_exe().expect("this program's path"));
    let output = child.args(["--exact", name]).stdin(Stdio::null()).output().expect("a child");
    let (seconds, report) =
        (started.elapsed().as_secs_f64(), String::from_utf8_lossy(&output.stdout));
    let fields: Vec<_> = report.lines().last().unwrap_or("").split('\t').collect();
    match fields[..] {
        [threads, executions, reached] if output.status.success() => {
            let bound = model.bound();
            println!(
                "{name:<56} {threads:>7}  {bound:>11}  {executions:>10}  {seconds:>7.1}  {reached}"
            );
            true
        }
        _ => {
            let reason = String::from_utf8_lossy(&output.stderr);
            println!("{name} FAILED ({})\n{report}{reason}", output.status);
            false
        }
    }
}

//! Runs the layers that users call, as they ship, under shuttle's random and PCT schedulers.

mod explore;
mod scenarios;
mod stage;

use std::process::ExitCode;

const USAGE: &str = "usage: model/schedules/run ARGUMENTS

  --list                       lists the scenarios; `model/run --shuttle` runs them all
  --exact NAME [TIMES [SEED]]  runs one, with so many times its usual count of schedules
  --replay NAME FILE           runs the one schedule that a failure saved";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(reason) => {
            eprintln!("{reason}");
            ExitCode::from(2)
        }
    }
}

fn run(arguments: &[&str]) -> Result<bool, String> {
    let find = |name: &str| {
        let found = scenarios::all().find(|(other, _)| other == name);
        found.map(|(_, scenario)| scenario).ok_or(format!("no scenario is called {name}"))
    };
    let number = |word: Option<&&str>| {
        word.map_or(Ok(1), |word| word.parse().map_err(|_| format!("{word} is not a number")))
    };
    match *arguments {
        ["--list"] => {
            scenarios::all().for_each(|(name, _)| println!("{name}"));
            Ok(true)
        }
        ["--exact", name, ref rest @ ..] if rest.len() <= 2 => {
            Ok(find(name)?.check(name, number(rest.first())?, number(rest.get(1))? as u64))
        }
        ["--replay", name, file] => {
            find(name)?.replay(file).map(|()| true).map_err(|error| format!("{file}: {error}"))
        }
        _ => Err(USAGE.into()),
    }
}

//! Runs loom models of fencepool's shipped source, and checks that they notice bugs.

mod device;
mod evidence;
mod harness;
mod models;

use std::process::ExitCode;

use evidence::Options;

const USAGE: &str = "usage: model/run [CHECK] [--write] [PART-OF-A-NAME]...

With no CHECK, it runs the loom models.
  --static     runs the loom models of the library without std
  --shuttle    runs the scenarios of model/schedules
  --spin       runs the Promela models
  --seeded     seeds each bug of model/seeded.txt in a copy, where its check must fail
  --orderings  weakens each memory ordering in a copy, where a model must fail
  --names      fails if verification.md or docs/checks.md names a check or a file that does not exist
  --list       lists the loom models
  --write      puts the results in docs/checks.md";

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let (mut flags, parts): (Vec<&str>, Vec<&str>) =
        arguments.iter().map(String::as_str).partition(|word| word.starts_with('-'));
    let write = flags.extract_if(.., |flag| *flag == "--write").count() > 0;
    let options = Options { parts: &parts, write };
    let passed = match (&flags[..], &parts[..]) {
        ([], _) => evidence::loom::run(options),
        (["--static"], _) => evidence::loom::run_static(options),
        (["--shuttle"], _) => evidence::shuttle::run(options),
        (["--spin"], _) => evidence::spin::run(options),
        (["--seeded"], _) => evidence::seeded::run(options),
        (["--orderings"], _) => evidence::orderings::run(options),
        (["--names"], []) => evidence::document::check_names(),
        (["--list"], []) => {
            models::all().for_each(|(name, _)| println!("{name}"));
            Ok(true)
        }
        (["--exact"], [name]) => match models::all().find(|(other, _)| other == name) {
            Some((_, model)) => Ok(model.check()),
            None => Err(format!("no model is called {name}").into()),
        },
        _ => Err(USAGE.into()),
    };
    match passed {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(reason) => {
            eprintln!("{reason}");
            ExitCode::from(2)
        }
    }
}

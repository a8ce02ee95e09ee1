//! The command: options in, files opened, a table or JSON out.

mod args;
mod files;
mod print;
mod progress;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgMatches;
use files::{Output, Source};
use progress::Progress;

use crate::error::quoted;
use crate::replay::Replay;
use crate::report::{self, Heading, History};
use crate::trace::Trace;
use crate::{Cause, Error, Result, backend, fit};

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    let matches = args::command().get_matches();
    let result = match matches.subcommand() {
        Some(("fit", args)) => fit(args),
        Some((_, args)) => replay(args),
        None => Ok(String::new()),
    };
    let printed = result.and_then(|text| match io::stdout().write_all(text.as_bytes()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Error::input(format!("standard output: {error}")))
        }
        _ => Ok(()),
    });
    printed.map_or_else(
        |error| {
            // There is nowhere left to report a failure of this.
            let _ = writeln!(io::stderr(), "fencepool: {error}");
            ExitCode::from(error.status())
        },
        |()| ExitCode::SUCCESS,
    )
}

fn open_trace(args: &ArgMatches, source: &Source, progress: &Progress) -> Result<Trace<'static>> {
    let device = args.get_one::<String>("trace-device").map(String::as_str);
    Trace::open(progress.reading(source.open()?, source.length()), device)
        .map_err(|error| error.about(source.name()))
}

/// Says what is legal in the trace, and is probably a slip that changes the figures.
fn warn(trace: &Trace<'_>, source: &Source) {
    if let Some(streams) = trace.names().look_alike_streams() {
        let [first, second] = streams.map(|stream| quoted(trace.names().stream(stream).as_bytes()));
        let file = source.name();
        // A warning that cannot be printed does not cost the result.
        let _ = writeln!(
            io::stderr(),
            "fencepool: {file}: warning: {first} and {second} are replayed as two streams"
        );
    }
}

fn replay(args: &ArgMatches) -> Result<String> {
    let path = |name| args.get_one::<PathBuf>(name).map(PathBuf::as_path);
    let backend = args.get_one::<String>("backend").map_or("host", String::as_str);
    let (budget, verify) = (args.get_one::<u64>("budget").copied(), args.get_flag("verify"));
    let target = backend::open(backend)?;
    if path("log").is_some() && target.sim.is_none() {
        return Err(Error::input("--log needs --backend sim"));
    }
    let mut replay = Replay::new(target, budget, verify)?;

    let (source, progress) = (Source::new(path("trace"))?, Progress::new());
    let mut trace = open_trace(args, &source, &progress)?;
    let log = path("log").map(|path| Output::claim(path, &source, None)).transpose()?;
    let page = path("report").map(|path| Output::claim(path, &source, log.as_ref())).transpose()?;
    if let Some(log) = log {
        replay.log_to(Box::new(BufWriter::new(log)))?;
    }
    let mut history = page.is_some().then(History::default);
    let listed =
        trace.rows_left().inspect(|&rows| progress.start("replaying", Some(rows))).is_some();
    let outcome = replay.run(&mut trace, |replay, step, names| {
        if let Some(history) = &mut history {
            history.observe(replay, step, names);
        }
        if listed && step.number.is_multiple_of(256) {
            progress.reach(step.number);
        }
    });
    drop(progress);
    warn(&trace, &source);

    let run = print::Run {
        figures: replay.figures(),
        trace: &trace,
        backend,
        budget,
        verified: verify && outcome.is_ok(),
    };
    // The pictures of a run that found no room show why.
    let drawable = outcome.as_ref().err().is_none_or(|error| error.cause() != Cause::Input);
    if let (Some(page), Some(history), true) = (page, history, drawable) {
        let failure = outcome.as_ref().err().map(Error::to_string);
        let heading = Heading { title: &source.title(), figures: &run.lines(), budget, failure };
        report::write(BufWriter::new(page), history, &heading, trace.names())?;
    }
    outcome.map_err(|error| error.about(source.name()))?;
    Ok(if args.get_flag("json") { run.json() } else { print::table(&run.lines()) })
}

fn fit(args: &ArgMatches) -> Result<String> {
    let source = Source::new(args.get_one::<PathBuf>("trace").map(PathBuf::as_path))?;
    let progress = Progress::new();
    let mut trace = open_trace(args, &source, &progress)?;
    let search = |rows: Vec<_>| {
        progress.start("trying budgets", None);
        fit::fit(&rows, || progress.tick())
    };
    let fit = trace.rows().and_then(search).map_err(|error| error.about(source.name()))?;
    drop(progress);
    warn(&trace, &source);
    Ok(if args.get_flag("json") {
        print::fit_json(&fit, &trace)
    } else {
        print::fit_table(&fit, &trace)
    })
}

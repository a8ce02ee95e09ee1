//! The command: options in, files opened, a table or JSON out.

mod args;
mod files;
mod memory;
mod print;
mod progress;

use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::ArgMatches;
use files::{Output, Source};
pub use memory::OrExit;
use progress::Progress;

use crate::error::quoted;
use crate::explain::{self, Explanation};
use crate::replay::Replay;
use crate::report::{self, Heading, History};
use crate::trace::{Trace, advice};
use crate::{Cause, Error, Result, backend, fit};

/// Runs the command with the process's arguments.
pub fn main() -> ExitCode {
    let matches = args::command().get_matches();
    let result = match matches.subcommand() {
        Some(("explain", args)) => explain(args),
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

/// For `replay` and `fit`, whose figures for no rows would pass for an answer.
fn open_run(args: &ArgMatches, source: &Source, progress: &Progress) -> Result<Trace<'static>> {
    let trace = open_trace(args, source, progress)?;
    let notes = trace.notes();
    if trace.rows_left() == Some(0) && notes.account.as_ref().is_some_and(|it| it.failures == 0) {
        let device = notes.device.as_deref().unwrap_or("the run");
        let message = format!("{device} has no buffers to replay: {}", advice::RECORD);
        return Err(Error::input(message).about(source.name()));
    }
    Ok(trace)
}

fn warning(source: &Source, text: impl std::fmt::Display) {
    // A warning that cannot be printed does not cost the result.
    let _ = writeln!(io::stderr(), "fencepool: {}: warning: {text}", source.name());
}

/// Says what is legal in the trace, and is probably a slip that changes the figures.
fn warn(trace: &Trace<'_>, source: &Source) {
    if let Some(streams) = trace.names().look_alike_streams() {
        let [first, second] = streams.map(|stream| quoted(trace.names().stream(stream).as_bytes()));
        warning(source, format_args!("{first} and {second} are replayed as two streams"));
    }
    if let Some(position) = trace.notes().cut_short {
        warning(
            source,
            format_args!("the log is cut short in {position}, and may lack the end of the run"),
        );
    }
}

/// `explain` says this in its answer.
fn warn_of_one_moment(trace: &Trace<'_>, source: &Source) {
    if trace.notes().account.as_ref().is_some_and(|account| account.one_moment) {
        let lack = "the snapshot has no history, so these figures are for one moment, \
                    and the run may need far more";
        warning(source, format_args!("{lack}: {}", advice::RECORD));
    }
}

fn explain(args: &ArgMatches) -> Result<String> {
    let path = |name| args.get_one::<PathBuf>(name).map(PathBuf::as_path);
    let (source, progress) = (Source::new(path("trace"))?, Progress::new());
    let mut trace = open_trace(args, &source, &progress)?;
    let [page] = Output::claim([path("report")], &source)?;
    let about = |error: Error| error.about(source.name());
    // The page is drawn after the search, when the trace no longer knows each buffer's id.
    let (mut rows, mut ids) = (Vec::new(), Vec::new());
    while let Some(row) = trace.next_row().map_err(about)? {
        let allocated = row.op.allocated().filter(|_| page.is_some());
        ids.extend(allocated.map(|buffer| report::id(trace.names(), buffer)));
        rows.push(row);
    }
    progress.start("trying budgets", None);
    let explanation = Explanation::new(&trace, &rows, || progress.tick()).map_err(about)?;
    let answer = explanation.answer();
    if let Some(page) = page {
        let (backend, budget) = ("sim", explanation.budget());
        let mut replay = Replay::new(backend::open(backend)?, budget, false)?;
        let (mut history, mut ids) = (History::default(), ids.into_iter());
        let outcome = rows.iter().try_for_each(|row| {
            let step = replay.step(row, trace.names())?;
            history.observe(&replay, &step, |_| ids.next().unwrap_or_default());
            Ok(())
        });
        let run = print::Run {
            figures: replay.figures(),
            trace: &trace,
            backend,
            budget,
            verified: false,
        };
        draw(page, history, &run, &source, &outcome, Some(&answer))?;
    }
    drop(progress);
    warn(&trace, &source);
    Ok(if args.get_flag("json") { format!("{}\n", explanation.json()) } else { answer.to_string() })
}

/// The page is made in memory, so that its file is never left empty or half written for long.
fn draw(
    mut page: Output,
    history: History,
    run: &print::Run<'_>,
    source: &Source,
    outcome: &Result<()>,
    answer: Option<&explain::Answer>,
) -> Result<()> {
    let failure = outcome.as_ref().err().map(Error::to_string);
    let heading = Heading {
        title: &source.title(),
        figures: &run.lines(),
        budget: run.budget,
        failure,
        answer,
    };
    let mut text = Vec::new();
    report::write(&mut text, history, &heading, run.trace)?;
    Ok(page.write_all(&text)?)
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
    let mut trace = open_run(args, &source, &progress)?;
    let [log, page] = Output::claim([path("log"), path("report")], &source)?;
    if let Some(log) = log {
        replay.log_to(Box::new(BufWriter::new(log)))?;
    }
    let mut history = page.is_some().then(History::default);
    let listed =
        trace.rows_left().inspect(|&rows| progress.start("replaying", Some(rows))).is_some();
    let outcome = replay.run(&mut trace, |replay, step, names| {
        if let Some(history) = &mut history {
            history.observe(replay, step, |buffer| report::id(names, buffer));
        }
        if listed && step.number.is_multiple_of(256) {
            progress.reach(step.number);
        }
    });
    drop(progress);
    warn(&trace, &source);
    warn_of_one_moment(&trace, &source);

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
        let answer = Explanation::recorded(&trace).map(|explanation| explanation.answer());
        draw(page, history, &run, &source, &outcome, answer.as_ref())?;
    }
    outcome.map_err(|error| error.about(source.name()))?;
    Ok(if args.get_flag("json") { run.json() } else { print::table(&run.lines()) })
}

fn fit(args: &ArgMatches) -> Result<String> {
    let source = Source::new(args.get_one::<PathBuf>("trace").map(PathBuf::as_path))?;
    let progress = Progress::new();
    let mut trace = open_run(args, &source, &progress)?;
    let about = |error: Error| error.about(source.name());
    let rows = trace.rows().map_err(about)?;
    progress.start("trying budgets", None);
    let fit = fit::fit(&rows, || progress.tick()).map_err(about)?;
    let failure = trace.notes().account.as_ref().and_then(|account| account.failure.as_ref());
    let with_request =
        failure.map(|it| explain::need_with_request(&trace, &rows, it, || progress.tick()));
    drop(progress);
    warn(&trace, &source);
    warn_of_one_moment(&trace, &source);
    Ok(if args.get_flag("json") {
        print::fit_json(&fit, with_request, &trace)
    } else {
        print::fit_table(&fit, with_request, &trace)
    })
}

//! The command line.

use std::path::PathBuf;

use clap::{Arg, ArgAction, Command, value_parser};

use crate::trace::advice::RECORD;
use crate::{backend, size};

const FORMATS: &str = "\
TRACE is recognised by its contents, gzipped or not:
  fencepool's CSV        op,id,size,stream
  a PyTorch snapshot     torch.cuda.memory._dump_snapshot(path), or the viewer's page of one
  a PyTorch profile      profile(profile_memory=True), then export_chrome_trace(path)
  RMM's log              Thread,Time,Action,Pointer,Size,Stream
  minimalloc's CSV       id,lower,upper,size";

const EXPLAIN_STATUS: &str =
    "Exit status: 0 with an answer, whether or not the run failed, and 2 for bad input.";

const STATUS: &str = "\
Exit status: 0 on success, 1 if an allocation cannot be served or verification fails,
2 for bad input or a backend that is not there.";

pub(super) fn command() -> Command {
    let replay = reading(
        "replay",
        "Run a trace through the pool, and print the memory that it needs",
    )
    .args([
        option(
            "backend",
            "NAME",
            "Where to run. sim uses no memory, and is the same on every machine",
        )
        .value_parser(backend::NAMES)
        .default_value("host"),
        option("budget", "SIZE", "The most to commit: bytes, or a size such as 512MiB or 1.5GB")
            .value_parser(size::parse)
            .allow_negative_numbers(true),
        option("log", "FILE", "Write the device log (sim only)")
            .value_parser(value_parser!(PathBuf)),
        flag(
            "verify",
            "Have the streams stamp their buffers and check the stamps, at uneven speeds",
        ),
        report(),
    ]);
    let explain =
        reading("explain", "Say why a run had no memory, what held it, and what would help")
            .arg(report())
            .after_help(format!("To record a run, {RECORD}.\n\n{FORMATS}\n\n{EXPLAIN_STATUS}"));
    let fit =
        reading("fit", "Find the smallest budget that serves a trace, and what each budget costs");
    Command::new("fencepool")
        .about("Why did a run have no GPU memory, how much does it need, and at what cost?")
        .version(env!("CARGO_PKG_VERSION"))
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([explain, replay, fit])
}

/// A subcommand that reads a trace.
fn reading(name: &'static str, about: &'static str) -> Command {
    let trace = Arg::new("trace").value_name("TRACE").help("The file, or - for standard input");
    Command::new(name).about(about).after_help(format!("{FORMATS}\n\n{STATUS}")).args([
        trace.value_parser(value_parser!(PathBuf)),
        flag("json", "Print one JSON object in place of the table").display_order(100),
        option(
            "trace-device",
            "NAME",
            "Which device of a PyTorch file, such as 1, cuda:1 or cpu \
             [default: the one that failed, or the fullest]",
        )
        .display_order(101),
    ])
}

fn report() -> Arg {
    option("report", "FILE.html", "Write one self-contained page of pictures")
        .value_parser(value_parser!(PathBuf))
}

fn option(name: &'static str, value: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).value_name(value).help(help)
}

fn flag(name: &'static str, help: &'static str) -> Arg {
    Arg::new(name).long(name).action(ArgAction::SetTrue).help(help)
}

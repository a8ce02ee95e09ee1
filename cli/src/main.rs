//! The `fencepool` command.

fn main() -> std::process::ExitCode {
    fencepool_cli::command::main()
}

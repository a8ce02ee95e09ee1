//! The `fencepool` command.

#[global_allocator]
static ALLOCATOR: fencepool_cli::command::OrExit = fencepool_cli::command::OrExit;

fn main() -> std::process::ExitCode {
    fencepool_cli::command::main()
}

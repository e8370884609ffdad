//! The `plimsoll` command: flags, subcommands and terminal output.

mod cli;
mod commands;
mod default_model;
mod dry_run;
mod explained;
mod failure;
mod flags;
mod log;
mod report;
mod start;

use std::process::ExitCode;

use plimsoll_launch::process;

use crate::cli::Command;

#[global_allocator]
static ALLOCATOR: plimsoll_fence::Allocator = plimsoll_fence::Allocator;

fn main() -> ExitCode {
    process::tune_allocator();
    plimsoll_http::run_if_helper();
    process::survive_file_size_limit();
    log::start();
    let command = cli::parse(std::env::args_os()).unwrap_or_else(|error| failure::exit_for(error));
    log::catch_other_writers();
    let result = match command {
        Command::Serve(flags) => commands::serve(&flags),
        Command::Chat(flags) => commands::chat(&flags),
        Command::Plan(flags) => commands::plan(&flags),
        Command::Models(flags) => commands::models(&flags),
        Command::Doctor(flags) => commands::doctor(&flags),
        Command::Selftest(flags) => commands::selftest(&flags),
        Command::Bench(flags) => commands::bench(&flags),
        Command::Completions { shell } => commands::completions(shell),
    };
    log::flush(log::EXIT_PATIENCE);
    result.map_or_else(|failure| failure::report(&failure).into(), |()| ExitCode::SUCCESS)
}

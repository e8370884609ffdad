//! How a command speaks, and how it ends early.

use std::fmt::Display;
use std::io::{self, Write};

pub use plimsoll_launch::Failure;
use tracing::Level;

use crate::log;

/// Prints the message, and gives the exit status.
pub fn report(failure: &Failure) -> u8 {
    if !matches!(failure, Failure::Reported) {
        match log::is_json() {
            true => tracing::error!("{}", failure.message()),
            false => say(format_args!("error: {}", failure.message())),
        }
        log::flush(log::EXIT_PATIENCE);
    }
    if matches!(failure, Failure::BadInput(_)) { 2 } else { 1 }
}

/// For what clap has to say, which may be the help.
pub fn exit_for(error: clap::Error) -> ! {
    if log::is_json() && error.use_stderr() {
        let message = error.to_string();
        std::process::exit(report(&Failure::bad_input(message.trim_start_matches("error: ").trim_end())).into());
    }
    error.exit()
}

/// A line on standard error, in order with the log.
pub fn say(line: impl Display) {
    log::write_plain(Level::INFO, &line.to_string());
    log::flush(log::ORDER_PATIENCE);
}

/// Text on standard output. A reader that has left, as `head` does, is no failure.
pub fn print(text: impl Display) -> Result<(), Failure> {
    log::flush(log::ORDER_PATIENCE);
    let mut out = io::stdout().lock();
    match write!(out, "{text}").and_then(|()| out.flush()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => {
            Err(Failure::Failed(format!("cannot write the output: {error}")))
        }
        _ => Ok(()),
    }
}

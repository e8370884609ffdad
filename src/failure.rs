//! Why a command ends early, and with which exit status.

use std::fmt::Display;
use std::io::{self, Write};

use crate::log::{self, Log};

#[derive(Debug)]
pub enum Failure {
    /// Status 2: the flags or the files are wrong.
    BadInput(String),
    /// Status 1.
    Failed(String),
    /// Status 1, and the output has said why.
    Reported,
}

impl Failure {
    pub fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    pub fn bad_input(cause: impl Display) -> Self {
        Self::BadInput(cause.to_string())
    }

    pub fn message(&self) -> &str {
        match self {
            Self::BadInput(message) | Self::Failed(message) => message,
            Self::Reported => "",
        }
    }

    /// Prints the message, and gives the exit status.
    pub fn report(&self) -> u8 {
        if let Self::BadInput(message) | Self::Failed(message) = self {
            say(format_args!("error: {message}"));
            log::flush(log::EXIT_PATIENCE);
        }
        if matches!(self, Self::BadInput(_)) { 2 } else { 1 }
    }
}

/// A line on standard error, in order with the log.
pub fn say(line: impl Display) {
    let _ = Log.write(format!("{line}\n").as_bytes());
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

impl From<plimsoll_hub::Error> for Failure {
    fn from(error: plimsoll_hub::Error) -> Self {
        if error.is_bad_input() { Self::bad_input(error) } else { Self::failed(error) }
    }
}

impl From<plimsoll_families::Error> for Failure {
    fn from(error: plimsoll_families::Error) -> Self {
        Self::bad_input(error)
    }
}

impl From<plimsoll_backend::Fault> for Failure {
    fn from(error: plimsoll_backend::Fault) -> Self {
        Self::failed(error)
    }
}

impl From<plimsoll_cuda_driver::Error> for Failure {
    fn from(error: plimsoll_cuda_driver::Error) -> Self {
        Self::failed(error)
    }
}

impl From<plimsoll_collective::Error> for Failure {
    fn from(error: plimsoll_collective::Error) -> Self {
        Self::failed(error)
    }
}

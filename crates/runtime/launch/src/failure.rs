//! Why a command ends early, and with which exit status.

use std::fmt::Display;

#[derive(Clone, Debug)]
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

//! Why a command ends early, and with which exit status.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Failure {
    /// Status 2: the flags or the files are wrong.
    BadInput(String),
    /// Status 1.
    Failed(String),
    /// Status 1: the host has no GPU that we support.
    NoGpu(String),
    /// Status 1: it may have one, but NVIDIA's driver or a library is missing or will not do.
    NoLibrary(String),
    /// Status 1, and the output has said why.
    Reported,
}

impl Failure {
    pub(crate) fn lossless_f16() -> Self {
        Self::bad_input(
            "--quantization lossless holds only BF16 weights exactly, and this checkpoint's are F16; leave the flag out, or \
             use --quantization int8",
        )
    }

    pub fn failed(cause: impl Display) -> Self {
        Self::Failed(cause.to_string())
    }

    pub fn bad_input(cause: impl Display) -> Self {
        Self::BadInput(cause.to_string())
    }

    pub fn message(&self) -> &str {
        match self {
            Self::BadInput(message) | Self::Failed(message) | Self::NoGpu(message) | Self::NoLibrary(message) => {
                message
            }
            Self::Reported => "",
        }
    }

    pub(crate) fn of_rank(self, rank: usize) -> Self {
        self.about(format_args!("rank {rank}"))
    }

    /// Names the model, if it is one of several.
    #[must_use]
    pub fn of_model(self, name: &str, models: usize) -> Self {
        if models > 1 { self.about(name.escape_debug()) } else { self }
    }

    fn about(mut self, subject: impl Display) -> Self {
        if let Self::BadInput(message) | Self::Failed(message) | Self::NoGpu(message) | Self::NoLibrary(message) =
            &mut self
        {
            message.insert_str(0, &format!("{subject}: "));
        }
        self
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
        match error {
            plimsoll_cuda_driver::Error::NoCard(message) => Self::NoGpu(message),
            plimsoll_cuda_driver::Error::NoLibrary(message) => Self::NoLibrary(message),
            error => Self::failed(error),
        }
    }
}

impl From<plimsoll_collective::Error> for Failure {
    fn from(error: plimsoll_collective::Error) -> Self {
        Self::failed(error)
    }
}

use std::fmt::Display;

/// Every message stands alone, and gives the cause and the cure.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    #[error("{file}: {cause}; correct it, or download the model again")]
    Invalid { file: String, cause: String },
    #[error("{file} asks for {what}, which Plimsoll does not implement; {cure}")]
    Unsupported { file: String, what: String, cure: &'static str },
    #[error("{0}")]
    Flags(String),
}

impl Error {
    pub(crate) fn invalid(file: &str, cause: impl Display) -> Self {
        Self::Invalid { file: file.escape_debug().to_string(), cause: cause.to_string().replace(char::is_control, " ") }
    }

    pub(crate) fn unsupported(file: &str, what: String, cure: &'static str) -> Self {
        Self::Unsupported { file: file.escape_debug().to_string(), what, cure }
    }
}

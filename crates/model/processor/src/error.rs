use crate::Size;

#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Error {
    /// A processor's file could not be read, for this reason.
    #[error("{0}")]
    Unreadable(String),
    #[error("{key} is {found}, but must be {expected}")]
    Invalid { key: String, found: String, expected: String },
    #[error("{key} is not supported; this model takes {known}")]
    UnknownOption { key: String, known: &'static str },
    #[error("is {size} pixels, and one side may be at most {ratio_max} times the other; crop it or add a margin")]
    Narrow { size: Size, ratio_max: u32 },
    #[error("has no pixels")]
    Empty,
}

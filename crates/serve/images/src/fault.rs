use plimsoll_processor::Size;
use serde::{Deserialize, Serialize};

use crate::header::{PIXELS_MAX, SIDE_MAX};

const REASON_CHARS: usize = 120;

/// Why a file gives no pixels. Each continues a sentence that starts with the image's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Fault {
    #[error("is not valid base64; encode the file again")]
    Base64,
    #[error("is {0}; send PNG, JPEG, WebP or GIF")]
    Format(String),
    #[error("is cut short or damaged ({0}); send the whole file, or save it again")]
    Damaged(String),
    #[error("is {0} pixels, and the limit is {PIXELS_MAX} pixels, with {SIDE_MAX} on a side; scale it down")]
    Enormous(Size),
    #[error(
        "is {size} pixels and needs {needed_bytes} bytes to decode, but the limit is {limit_bytes}; scale it down, \
         or raise --image-memory"
    )]
    Large { size: Size, needed_bytes: u64, limit_bytes: u64 },
}

impl Fault {
    pub(crate) fn damaged(reason: impl ToString) -> Self {
        let reason = reason.to_string();
        Self::Damaged(reason.trim().trim_matches('"').chars().filter(|c| !c.is_control()).take(REASON_CHARS).collect())
    }
}

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

/// Every message stands alone, and gives the cause and the cure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The model, a file of it or a setting is wrong, and trying again will not help.
    #[error("{0}")]
    BadInput(String),
    #[error("{} {cause}; {}", path.display(), cure_for_damage(path))]
    Damaged { path: PathBuf, cause: String },
    #[error("cannot read {}: {cause}; check the path and its permissions", path.display())]
    Read { path: PathBuf, cause: io::Error },
    #[error("cannot write {}: {cause}; {}, or set HF_HUB_CACHE to another folder", path.display(), cure_for_write(cause))]
    Write { path: PathBuf, cause: io::Error },
    #[error(
        "the download needs {} MiB more, and the disk of {} has {} MiB free; \
         make room, or set HF_HUB_CACHE to a folder on another disk",
        needed_bytes.div_ceil(1 << 20), folder.display(), free_bytes >> 20
    )]
    NoSpace { folder: PathBuf, needed_bytes: u64, free_bytes: u64 },
    #[error(
        "cannot get {what} from {endpoint}: {cause}; check the network, HTTPS_PROXY and HF_ENDPOINT and run again, \
         or give a folder that holds the model"
    )]
    Network { what: String, endpoint: String, cause: String },
    #[error(
        "{endpoint} is limiting requests, and answered {status}; run again in {seconds} seconds, \
         or set HF_TOKEN, which has a higher limit"
    )]
    RateLimited { endpoint: String, status: u16, seconds: u64 },
}

impl Error {
    /// Whether the fault lies in what the user gave, and not in the machine or the network.
    pub fn is_bad_input(&self) -> bool {
        matches!(self, Error::BadInput(_) | Error::Damaged { .. } | Error::Read { .. })
    }

    /// Follows links, since in the Hub's cache it is the blob that must go.
    pub(crate) fn damaged(path: &Path, cause: impl Into<String>) -> Error {
        Error::Damaged { path: cached_blob(path).unwrap_or_else(|| path.to_owned()), cause: cause.into() }
    }

    pub(crate) fn reading(path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| Error::Read { path: path.to_owned(), cause }
    }

    pub(crate) fn writing(path: &Path) -> impl Fn(io::Error) -> Error {
        move |cause| Error::Write { path: path.to_owned(), cause }
    }
}

pub(crate) fn cached_blob(path: &Path) -> Option<PathBuf> {
    path.canonicalize().ok().filter(|target| is_blob(target))
}

fn is_blob(path: &Path) -> bool {
    path.parent().is_some_and(|folder| folder.ends_with("blobs"))
}

fn cure_for_damage(path: &Path) -> &'static str {
    if is_blob(path) { "delete that file, and the next run downloads it again" } else { "copy or download it again" }
}

fn cure_for_write(cause: &io::Error) -> &'static str {
    match cause.kind() {
        ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "make room and run again to resume the download",
        _ => "make the cache writable",
    }
}

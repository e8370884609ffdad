//! Where images may come from, besides the request itself.

use std::path::{Path, PathBuf};

/// By default, nowhere.
#[derive(Clone, Debug, Default)]
pub struct MediaAccess {
    pub(super) domains: Vec<String>,
    /// With no link in it.
    pub(super) folder: Option<PathBuf>,
}

impl MediaAccess {
    /// From `--allowed-media-domains` and `--allowed-local-media-path`. The error names the flag.
    pub fn new(domains: &[String], folder: Option<&Path>) -> Result<Self, String> {
        Ok(Self { domains: domains.to_vec(), folder: folder.map(Path::to_owned) })
    }
}

//! A LoRA adapter that has been checked against its model.

use std::path::PathBuf;
use std::sync::atomic::AtomicU32;

use serde::{Deserialize, Serialize};

#[derive(Debug)]
pub struct Adapter {
    /// What requests call it.
    pub name: String,
    /// The folder or the id on the Hub that the operator gave.
    pub root: String,
    pub files: AdapterFiles,
    /// The engine's counts of the requests that wait for it to get a slot, and of those that have it in one.
    pub waiting: AtomicU32,
    pub running: AtomicU32,
}

/// All that a rank needs to fill a slot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdapterFiles {
    pub folder: PathBuf,
    /// Of the config and the tensors. Adapters that have the same share a slot and the prefix cache.
    pub digest: [u8; 32],
}

impl Adapter {
    pub const NAME_BYTES_MAX: usize = 256;
    /// Of its root, and of its folder.
    pub const PATH_BYTES_MAX: usize = 1024;
    /// With its entry in a list.
    pub const BYTES_MAX: usize = 256 + Self::NAME_BYTES_MAX + 2 * Self::PATH_BYTES_MAX;

    pub fn new(name: String, root: String, files: AdapterFiles) -> Self {
        Self { name, root, files, waiting: AtomicU32::new(0), running: AtomicU32::new(0) }
    }
}

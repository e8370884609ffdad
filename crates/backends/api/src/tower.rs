//! A step of the vision tower.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// One whole crop. Its tokens are written to consecutive rows of the media buffer, where they stay until a later crop
/// takes their place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TowerCrop {
    /// In tokens, not in patches.
    pub rows: u32,
    pub columns: u32,
    pub first_media_row: u32,
    pub pixels: Arc<Pixels>,
}

/// RGB, row by row.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pixels(#[serde(with = "serde_bytes")] pub Vec<u8>);

impl TowerCrop {
    pub fn tokens(&self) -> u32 {
        self.rows * self.columns
    }
}

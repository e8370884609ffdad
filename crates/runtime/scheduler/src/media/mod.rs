//! What images take beside blocks: rows of the media buffer, and room for their pixels.

mod crops;
mod pixels;
mod rows;

pub use self::crops::{PromptCrop, PromptCrops};
pub(crate) use self::pixels::{PixelBudget, PixelState};
pub(crate) use self::rows::{CropKey, MediaRows};

/// The default is a model with no tower.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct MediaLimits {
    /// Of the media buffer. They are at least `step_tokens`.
    pub rows: u32,
    /// Of a step of the tower, and so of any one crop.
    pub step_tokens: u32,
    pub step_crops: u32,
    /// Of all the crops of one image.
    pub image_tokens: u32,
    /// The pixels that make one token.
    pub token_bytes: u32,
    /// Whether the decoder's positions have three axes.
    pub three_axes: bool,
    /// Whether a crop's tokens see one another. Any crop then fits in one of the decoder's steps.
    pub spans: bool,
}

/// Requests share an image's pixels and rows where they may share a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ImageKey {
    digest: [u8; 32],
    scope: u64,
}

/// An image whose pixels are wanted. They are owed to [`crate::Scheduler::end_decode`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Decode {
    pub key: ImageKey,
    pub request: u64,
    /// Among the request's images.
    pub image: u32,
}

/// A crop in a step of the tower.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CropWork {
    pub key: ImageKey,
    pub crop: PromptCrop,
    pub first_row: u32,
}

impl MediaLimits {
    pub fn has_tower(self) -> bool {
        self.rows > 0
    }

    /// The most pixels that are asked for or held at once. One image is decoded while the tower runs another.
    pub fn pixel_tokens(self) -> u32 {
        (2 * self.image_tokens).max(self.step_tokens)
    }
}

impl ImageKey {
    pub(crate) fn new(crop: &PromptCrop, scope: u64) -> Self {
        Self { digest: crop.digest, scope }
    }
}

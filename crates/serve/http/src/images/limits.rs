//! The host's part of the ledger's `media` line, and the shares that images' stages have of it.

use plimsoll_fence::Allowance;

use crate::Limits;
use crate::budget::{KIB, MIB};

/// Images that are read from the network or from files at once.
pub(super) const READERS: usize = 4;
/// Their threads, buffers and certificates, and the headers of known files.
const FIXED_BYTES: u64 = 4 * MIB;
const STACK_BYTES: u64 = 512 * KIB;
/// Decoding a large photo takes much longer than rendering a template.
const FENCE_TIMES: u32 = 4;

/// What the plan allows one model's images.
#[derive(Clone, Copy, Debug)]
pub struct ImageLimits {
    /// The cap on one image's tokens.
    pub tokens: usize,
    /// The processor's `image_bytes` under that cap.
    pub pixel_bytes: usize,
    pub per_prompt: usize,
    /// For bodies with images, the files that wait, and decoding. A server has the most that any of its models has.
    pub memory_bytes: u64,
}

/// What a server's models share.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ImageShares {
    memory_bytes: u64,
    pixel_bytes: u64,
}

/// The most that images take in the front end and its helper. The engine counts the pixels that it has asked for.
pub fn media_bytes(models: &[Limits]) -> u64 {
    ImageShares::of(models).map_or(0, |shares| {
        let helper = shares.allowance(&models[0]).resident_bytes();
        // The helper's reply is held while it is cut into crops.
        FIXED_BYTES + shares.bodies_bytes() + shares.files_bytes() + helper + shares.pixel_bytes
    })
}

impl ImageLimits {
    pub const PER_PROMPT: usize = 999;
    /// Enough for photos of 50 megapixels.
    pub const MEMORY_BYTES: u64 = 384 * MIB;
    /// Enough for a phone's JPEG of 12 megapixels.
    pub const MEMORY_BYTES_MIN: u64 = 48 * MIB;
}

impl ImageShares {
    /// `None` if no model takes images.
    pub fn of(models: &[Limits]) -> Option<Self> {
        let each = || models.iter().filter_map(|model| model.images);
        Some(Self {
            memory_bytes: each().map(|images| images.memory_bytes).max()?,
            pixel_bytes: each().map(|images| images.pixel_bytes as u64).max()?,
        })
    }

    /// One body, with its images.
    pub fn body_bytes(&self) -> usize {
        (self.memory_bytes / 8) as usize
    }

    /// All large bodies with images.
    pub fn bodies_bytes(&self) -> u64 {
        self.memory_bytes / 6
    }

    /// The files of one request: what its body could hold in base64.
    pub fn request_bytes(&self) -> usize {
        self.body_bytes() / 4 * 3
    }

    /// The files of all open requests.
    pub fn files_bytes(&self) -> u64 {
        self.memory_bytes / 4
    }

    /// The part of that which is reserved for requests with small files.
    pub fn small_files_bytes(&self) -> u64 {
        self.files_bytes() / 8
    }

    /// What decoding one file and resizing it may take.
    pub fn decoding_bytes(&self) -> u64 {
        self.memory_bytes - self.bodies_bytes() - self.files_bytes() + 3 * self.pixel_bytes
    }

    pub fn allowance(&self, limits: &Limits) -> Allowance {
        // For the gaps between blocks.
        let heap_bytes = self.decoding_bytes() + self.decoding_bytes() / 16;
        let call_time = FENCE_TIMES * limits.caps.fence_time;
        Allowance { heap_bytes, call_bytes: heap_bytes, call_time, lanes: 1, stack_bytes: STACK_BYTES }
    }
}

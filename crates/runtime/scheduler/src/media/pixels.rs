//! The images that are being decoded, or whose pixels wait for the tower.

use crate::{Decode, ImageKey};

/// However small they are.
const IMAGES_MAX: usize = 16;

pub(crate) struct PixelBudget {
    tokens_max: u32,
    images: Vec<Entry>,
}

struct Entry {
    decode: Decode,
    tokens: u32,
    state: PixelState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PixelState {
    Wanted,
    Decoding,
    Ready,
}

impl PixelBudget {
    pub const BYTES: usize = IMAGES_MAX * size_of::<Entry>();

    pub fn new(tokens_max: u32) -> Self {
        Self { tokens_max, images: Vec::with_capacity(if tokens_max > 0 { IMAGES_MAX } else { 0 }) }
    }

    pub fn state(&self, key: ImageKey) -> Option<PixelState> {
        self.images.iter().find(|entry| entry.decode.key == key).map(|entry| entry.state)
    }

    pub fn has_room(&self, tokens: u32) -> bool {
        self.images.len() < IMAGES_MAX
            && self.images.iter().map(|entry| entry.tokens).sum::<u32>() + tokens <= self.tokens_max
    }

    pub fn want(&mut self, decode: Decode, tokens: u32) {
        self.images.push(Entry { decode, tokens, state: PixelState::Wanted });
    }

    pub fn begin_next(&mut self) -> Option<Decode> {
        let entry = self.images.iter_mut().find(|entry| entry.state == PixelState::Wanted)?;
        entry.state = PixelState::Decoding;
        Some(entry.decode)
    }

    pub fn end(&mut self, key: ImageKey, has_pixels: bool) {
        let index = self.images.iter().position(|entry| entry.decode.key == key).expect("the image was asked for");
        self.images[index].state = PixelState::Ready;
        if !has_pixels {
            self.images.remove(index);
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.images.iter().any(|entry| entry.state != PixelState::Ready)
    }

    pub fn ready(&self) -> impl Iterator<Item = ImageKey> {
        self.images.iter().filter(|entry| entry.state == PixelState::Ready).map(|entry| entry.decode.key)
    }

    /// Only for those that are ready: a decode cannot be taken back, so it keeps its room until it ends.
    pub fn forget(&mut self, key: ImageKey) {
        self.images.retain(|entry| entry.decode.key != key);
    }
}

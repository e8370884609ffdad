//! Images whose every pixel is known, so that the reference can say what the tower makes of them.

#![allow(dead_code, reason = "not every target that shares this file uses all of it")]

use std::sync::Arc;

use plimsoll_request::{Crop, Image, ImageSource, PixelsReply, Request};
use plimsoll_scheduler::MediaLimits;

use super::digest;

/// Every crop's grid, and the tokens that it stands for.
const GRID: [u32; 2] = [3, 4];
pub const CROP_TOKENS: u32 = GRID[0] * GRID[1];
const TOKEN_BYTES: u32 = 768;

/// It answers at once.
#[derive(Clone, Copy, Debug)]
pub struct Picture {
    pub id: u8,
    pub crops: usize,
}

/// Room for one crop at a time, and for images of three.
pub fn limits() -> MediaLimits {
    MediaLimits {
        rows: CROP_TOKENS,
        step_tokens: CROP_TOKENS,
        step_crops: 1,
        image_tokens: 3 * CROP_TOKENS,
        token_bytes: TOKEN_BYTES,
        three_axes: true,
        spans: false,
    }
}

/// The fake tower.
pub fn rows_of(pixels: &[u8]) -> impl Iterator<Item = u32> {
    pixels.chunks(TOKEN_BYTES as usize).map(|token| digest(token[..3].iter().map(|&byte| byte.into())) as u32)
}

/// The prompt as the decoder should see it.
pub fn seen(request: &Request) -> Vec<u32> {
    let mut tokens = request.prompt.to_vec();
    for image in &request.images {
        for (crop, pixels) in image.crops.iter().zip(Picture { id: image.digest[0], crops: image.crops.len() }.pixels())
        {
            tokens[crop.start as usize..].iter_mut().zip(rows_of(&pixels)).for_each(|(token, row)| *token = row);
        }
    }
    tokens
}

impl Picture {
    pub fn pixels(self) -> Vec<Vec<u8>> {
        let pixel = |crop: usize, index: u32| [self.id, crop as u8, (index * 3 / TOKEN_BYTES) as u8];
        let crop = |crop| Vec::from_iter((0..CROP_TOKENS * TOKEN_BYTES / 3).map(|at| pixel(crop, at))).into_flattened();
        (0..self.crops).map(crop).collect()
    }

    /// Puts it into a prompt at `start`, which is after any other image.
    pub fn shown_in(self, mut request: Request, start: u32) -> Request {
        let ([rows, columns], (before, after)) = (GRID, request.prompt.split_at(start as usize));
        request.prompt = [before, &vec![0; self.crops * CROP_TOKENS as usize], after].concat().into();
        let crops =
            (0..self.crops as u32).map(|crop| Crop { start: start + crop * CROP_TOKENS, rows, columns }).collect();
        let mut digest = [self.id; 32];
        digest[1] = self.crops as u8;
        request.images.push(Image { digest, crops, source: Arc::new(self) });
        request
    }
}

impl ImageSource for Picture {
    fn decode(&self, reply: PixelsReply) {
        reply(Ok(self.pixels()));
    }
}

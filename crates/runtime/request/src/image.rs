//! The images of a prompt. They wait compressed in the front end, until the engine asks for their pixels.

use std::fmt::Debug;
use std::sync::Arc;

use crate::EngineError;

#[derive(Clone, Debug)]
pub struct Image {
    /// A cryptographic hash of its contents, and of all that decides its pixels. Equal digests share cached work.
    pub digest: [u8; 32],
    /// Not empty, and in the prompt's order.
    pub crops: Vec<Crop>,
    pub source: Arc<dyn ImageSource>,
}

/// What the tower takes at once. It stands for `rows * columns` tokens of the prompt, row by row, which overlap no
/// other crop's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crop {
    /// The position of its first token.
    pub start: u32,
    /// In tokens, not in patches.
    pub rows: u32,
    pub columns: u32,
}

/// The step loop calls it, so it may neither wait nor do real work.
pub trait ImageSource: Debug + Send + Sync {
    /// Some time later, and from any thread, it gives `reply` the pixels of each crop: RGB, row by row, with no spare
    /// capacity. The engine has room for them from the moment that it asks. It may never ask, or ask again after a
    /// preemption. To drop `reply` fails the request.
    fn decode(&self, reply: PixelsReply);
}

pub type PixelsReply = Box<dyn FnOnce(Result<Vec<Vec<u8>>, EngineError>) + Send>;

impl Crop {
    pub fn tokens(self) -> u32 {
        self.rows * self.columns
    }
}

impl Image {
    pub fn tokens(&self) -> u32 {
        self.crops.iter().map(|crop| crop.tokens()).sum()
    }

    /// Its part of [`crate::Request::engine_bytes`]. What its source holds is the front end's to count.
    pub fn engine_bytes(&self) -> usize {
        256 + 192 * self.crops.len()
    }
}

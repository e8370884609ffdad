//! Holding an output to a grammar, without knowing what a grammar is.

use std::fmt::Debug;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::EngineError;

/// The outputs that a request may have. The step loop calls it and its guides, so no method may wait or do real work.
pub trait Grammar: Debug + Send + Sync {
    /// The tokens that an output may start with.
    fn first_mask(&self) -> Mask;

    /// A guide for one choice, before its first token.
    fn guide(&self, max_tokens: usize) -> Box<dyn Guide>;
}

/// Follows one choice. Dropping it cancels what it has been asked.
pub trait Guide: Send {
    /// Moves past `tokens`, which its masks have allowed and which do not end the choice. Some time later, and from any
    /// thread, it gives `reply` the tokens that may come next. Those include the stop tokens where the output may end.
    ///
    /// A further mask follows for each token of `draft`, as if that had come too. They end at the first token that is
    /// not allowed, or sooner. The guide does not move past the draft, and the draft never makes it fail.
    fn advance(&mut self, tokens: &[u32], draft: &[u32], reply: MaskReply);
}

pub type MaskReply = Box<dyn FnOnce(Result<Vec<Mask>, EngineError>) + Send>;

/// A set of tokens: token `t` is bit `t % 32` of word `t / 32`. Tokens past the last word are not in it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mask(pub Arc<[u32]>);

impl Mask {
    pub fn allows(&self, token: u32) -> bool {
        self.word_from(token) & 1 == 1
    }

    /// The bits of the 32 tokens from `first` on. A shard need not start on a word.
    pub fn word_from(&self, first: u32) -> u32 {
        let word = |index: u32| self.0.get(index as usize).map_or(0, |&word| u64::from(word));
        ((word(first / 32) | word(first / 32 + 1) << 32) >> (first % 32)) as u32
    }
}

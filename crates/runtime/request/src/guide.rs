//! Holding an output to a grammar, without knowing what a grammar is.

use std::fmt::Debug;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// The outputs that a request may have.
pub trait Grammar: Debug + Send + Sync {
    /// A guide for one choice, before its first token. The step loop waits for this, and for the first mask.
    fn guide(&self, max_tokens: usize) -> Box<dyn Guide>;

    /// The most heap that the grammar and the guides of `choices` outputs of `max_tokens` take from their request.
    fn heap_bytes(&self, choices: usize, max_tokens: usize) -> usize;
}

/// Follows one choice. All guides share a thread, so each call does a bounded amount of work. An error, which says
/// what went wrong, or a panic ends the request.
pub trait Guide: Send {
    /// The tokens that may come next, or `None` if all may. It has stop tokens where the output may end.
    fn mask(&mut self) -> Result<Option<Mask>, String>;

    /// Moves past a token of the last mask that does not end the choice.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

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

//! A request to a model that pools.

use std::ops::Range;

/// It gets an [`crate::Event::Pooled`] for each input. Every token id is inside the vocabulary.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PoolRequest {
    pub tokens: Vec<u32>,
    /// Not empty.
    pub inputs: Vec<PoolInput>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PoolInput {
    /// Of the request's. It is not empty, and no longer than `max_model_len`.
    pub tokens: Range<u32>,
    /// How many of its last tokens are the second text of a pair, for a model that tells the two apart.
    pub second_tokens: u32,
    /// How many of its first tokens are left out of the pool. At least one remains.
    pub skipped_tokens: u32,
}

impl PoolRequest {
    /// The most heap that the request and the engine's books on it take.
    pub fn engine_bytes(&self) -> usize {
        512 + size_of::<u32>() * self.tokens.capacity() + size_of::<PoolInput>() * self.inputs.capacity()
    }
}

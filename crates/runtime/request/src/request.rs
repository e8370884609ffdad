use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use serde::{Deserialize, Serialize};

use crate::{Adapter, Grammar, Image};

/// Bounds that the memory plan counts on.
pub mod limits {
    /// Alternatives reported for one position.
    pub const TOP_LOGPROBS: usize = 20;
    /// Beams of one search. `max_num_seqs` bounds it too.
    pub const BEAM_WIDTH: usize = 32;
    pub const LOGIT_BIASES: usize = 1024;
    pub const ALLOWED_TOKENS: usize = 1024;
    pub const STOP_TOKENS: usize = 128;
    /// Tokens in all of a request's banned sequences together, and in one of them.
    pub const BAD_WORD_TOKENS: usize = 1024;
    pub const BAD_WORD_LENGTH: usize = 32;
    /// Tokens in one block of the KV cache.
    pub const BLOCK_TOKENS: usize = 16;
    /// Tokens in one draft.
    pub const DRAFT_TOKENS: usize = 31;
}

/// One prompt, and how to continue it. Every token id in it is inside the vocabulary, and every list inside [`limits`].
#[derive(Clone, Debug)]
pub struct Request {
    /// Not empty.
    pub prompt: Arc<[u32]>,
    /// In the prompt's order, each within the plan's cap. The prompt has a placeholder for each of their tokens, and
    /// goes on after the last.
    pub images: Vec<Image>,
    /// With the prompt, at most `max_model_len`. Zero only scores the prompt.
    pub max_tokens: u32,
    /// Continuations, at least one. In a beam search, its width.
    pub choices: u32,
    pub sampling: Arc<Sampling>,
    /// Report each generated token's logprob, and this many alternatives.
    pub logprobs: Option<u32>,
    /// The same for the prompt's tokens.
    pub prompt_logprobs: Option<u32>,
    /// Search instead of sampling. The choices then arrive at the end, best first. Of `sampling`, only `stop_tokens`
    /// applies.
    pub beams: Option<Beams>,
    /// What each choice is held to. Not in a search.
    pub grammar: Option<Arc<dyn Grammar>>,
    pub adapter: Option<Arc<Adapter>>,
    /// Only requests with the same salt, and the same adapter, share cached prefixes.
    pub cache_salt: u64,
    /// Requests with the same owner take their turns as one, as the prompts of a batch do.
    pub owner: OwnerId,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OwnerId(pub u64);

impl OwnerId {
    pub fn unique() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Beams {
    /// A finished beam scores its summed logprob over its length to this power.
    pub length_penalty: f32,
}

/// How a token is drawn. The order is vLLM's: masks, bias and penalties, temperature, min-p, top-k, top-p.
/// All numbers are finite.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampling {
    /// Zero is greedy.
    pub temperature: f32,
    /// Zero keeps every token.
    pub top_k: u32,
    /// Above 0, and at most 1.
    pub top_p: f32,
    /// From 0 to 1.
    pub min_p: f32,
    /// Above 0. It counts the prompt and the output; the next two count the output alone.
    pub repetition_penalty: f32,
    pub presence_penalty: f32,
    pub frequency_penalty: f32,
    /// Sorted by token, each token once.
    pub logit_bias: Vec<(u32, f32)>,
    /// Sorted, each token once. Empty allows all.
    pub allowed_tokens: Vec<u32>,
    /// Token sequences, none empty, that the output must not contain.
    pub bad_words: Vec<Vec<u32>>,
    /// Tokens that end a choice.
    pub stop_tokens: Vec<u32>,
    /// No stop token is drawn before the output has this many tokens.
    pub min_tokens: u32,
    /// With the choice's index and the position, it fixes the draw. The front end picks one where the user gave none.
    pub seed: u64,
}

impl Default for Sampling {
    /// The model's own distribution.
    fn default() -> Self {
        Self {
            temperature: 1.0,
            top_k: 0,
            top_p: 1.0,
            min_p: 0.0,
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            logit_bias: Vec::new(),
            allowed_tokens: Vec::new(),
            bad_words: Vec::new(),
            stop_tokens: Vec::new(),
            min_tokens: 0,
            seed: 0,
        }
    }
}

impl Sampling {
    /// The most that [`Self::heap_bytes`] can be inside [`limits`].
    pub const MAX_HEAP_BYTES: usize = 8 * limits::LOGIT_BIASES
        + 4 * (limits::ALLOWED_TOKENS + limits::STOP_TOKENS)
        + (Self::WORD_BYTES + 4) * limits::BAD_WORD_TOKENS;

    const WORD_BYTES: usize = 64;

    /// Whether a draw depends on the tokens before it, other than through the model.
    pub fn needs_history(&self) -> bool {
        self.repetition_penalty != 1.0
            || self.presence_penalty != 0.0
            || self.frequency_penalty != 0.0
            || self.bad_words.iter().any(|word| word.len() > 1)
    }

    /// What the lists take.
    pub fn heap_bytes(&self) -> usize {
        let words: usize = self.bad_words.iter().map(|word| Self::WORD_BYTES + 4 * word.len()).sum();
        8 * self.logit_bias.len() + 4 * (self.allowed_tokens.len() + self.stop_tokens.len()) + words
    }
}

impl Request {
    /// The most heap that the request itself and the engine's books on it can take, from submission to its end.
    /// Events that have been sent, and the grammar with its guides and masks, are the front end's to count.
    pub fn engine_bytes(&self) -> usize {
        const REQUEST_BYTES: usize = 1024;
        const CHOICE_BYTES: usize = 512;
        let (prompt, output) = (self.prompt.len(), self.max_tokens as usize);
        // A search keeps its live beams, its finished ones and their logprobs until the end. In each round, every beam
        // puts forward twice as many candidates as there are beams.
        let (token_bytes, round_bytes) = match self.beams {
            Some(_) => (2 * (100 + 8 * self.logprobs.unwrap_or(0) as usize), 1024 + 80 * self.choices as usize),
            None => (4, 0),
        };
        let choice = CHOICE_BYTES + round_bytes + output * token_bytes;
        // It may be the last to hold an adapter that has been unloaded.
        let adapter = self.adapter.as_ref().map_or(0, |_| Adapter::BYTES_MAX);
        let images: usize = self.images.iter().map(Image::engine_bytes).sum();
        REQUEST_BYTES + adapter + images + self.sampling.heap_bytes() + 4 * prompt + self.choices as usize * choice
    }
}

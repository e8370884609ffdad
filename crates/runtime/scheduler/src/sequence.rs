//! A sequence's tokens, which outlast its blocks.

use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::PromptCrops;
use crate::config::BLOCK;

/// Of one owner's sequences, the lower id goes first. Sequences of one request have the same prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SequenceId {
    pub request: u64,
    pub branch: u32,
}

/// A prompt, and the tokens that have been committed after it.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    prompt: Arc<[u32]>,
    pub(crate) crops: PromptCrops,
    output: Vec<u32>,
    max_tokens: u32,
    steered: bool,
    pub(crate) owner: u64,
    /// It has been forked, or is a fork.
    pub(crate) is_beam: bool,
    pub(crate) was_preempted: bool,
    pub(crate) salt: u64,
    /// Draws that are scheduled and not committed.
    pub(crate) pending: u32,
    /// Its pending draw has a draft, so nobody knows yet where its next chunk starts.
    pub(crate) is_verifying: bool,
    /// The first prompt token whose logprobs are wanted and not yet scheduled, or else the prompt's length.
    pub(crate) unscored: u32,
}

impl SequenceId {
    /// Every id of its request.
    pub(crate) fn siblings(self) -> RangeInclusive<Self> {
        Self { branch: 0, ..self }..=Self { branch: u32::MAX, ..self }
    }
}

impl Sequence {
    /// `prompt` is not empty. With no `max_tokens`, the sequence must be [`Self::scored`] and have a token to score.
    pub fn new(prompt: Arc<[u32]>, max_tokens: u32) -> Self {
        Self { unscored: prompt.len() as u32, prompt, max_tokens, ..Self::default() }
    }

    /// It shares cached prefixes only with sequences of the same salt.
    pub fn salted(self, salt: u64) -> Self {
        Self { salt, ..self }
    }

    /// Its prompt has these images, within the scheduler's limits.
    pub fn with_crops(self, crops: PromptCrops) -> Self {
        Self { crops, ..self }
    }

    /// Each prompt token after the first is put up for scoring, exactly once.
    pub fn scored(self) -> Self {
        Self { unscored: 1, ..self }
    }

    /// The caller chooses each token, as a beam search does. So the sequence rests from each draw until its commit,
    /// and can be forked meanwhile.
    pub fn steered(self) -> Self {
        Self { steered: true, ..self }
    }

    pub fn output(&self) -> &[u32] {
        &self.output
    }

    pub(crate) fn commit(&mut self, token: u32) {
        self.pending -= 1;
        self.accept(&[token]);
    }

    pub(crate) fn accept(&mut self, tokens: &[u32]) {
        self.is_verifying = false;
        // Growing by doubling would pass what the request has paid for.
        self.output.reserve_exact(self.max_tokens as usize - self.output.len());
        self.output.extend(tokens);
    }

    pub(crate) fn token(&self, position: u32) -> Option<u32> {
        let position = position as usize;
        self.prompt.get(position).or_else(|| self.output.get(position - self.prompt.len())).copied()
    }

    pub(crate) fn prompt_len(&self) -> u32 {
        self.prompt.len() as u32
    }

    pub(crate) fn known_len(&self) -> u32 {
        (self.prompt.len() + self.output.len()) as u32
    }

    /// How far the sequence ever runs: its last token is drawn or scored, but is no input.
    pub(crate) fn final_len(&self) -> u32 {
        self.prompt_len() + self.max_tokens - 1
    }

    /// How far it can run now.
    pub(crate) fn runnable_len(&self) -> u32 {
        let drawn = if self.is_resting() { 0 } else { self.pending };
        self.final_len().min(self.known_len() + drawn)
    }

    /// How much of it a prefix hit may skip: the next draw or score needs the logits of the token before it.
    pub(crate) fn skippable_len(&self) -> u32 {
        if self.unscored < self.prompt_len() { self.unscored - 1 } else { self.known_len() - 1 }
    }

    /// The end of the prompt's last full block that leaves a token to run.
    pub(crate) fn shareable_prompt_len(&self) -> u32 {
        (self.prompt_len() - 1) / BLOCK * BLOCK
    }

    /// Whether it may go ahead of a prompt of `tokens`. One preemption ends that, which bounds the work that is wasted.
    pub(crate) fn may_overtake(&self, tokens: u32) -> bool {
        !self.was_preempted && is_much_shorter(self.known_len(), tokens)
    }

    pub(crate) fn is_resting(&self) -> bool {
        (self.steered || self.is_verifying) && self.pending > 0
    }

    pub(crate) fn has_draws_left(&self) -> bool {
        self.output.len() as u32 + self.pending < self.max_tokens
    }
}

/// Whether a prompt may go ahead of another that came before it. Prompts of about one length keep their order, which
/// lets the later ones find a common prefix in the cache.
pub(crate) fn is_much_shorter(tokens: u32, than: u32) -> bool {
    tokens <= than / 2
}

//! A slot's masks, bias and penalties, and the history that they depend on.

use bytemuck::{Pod, Zeroable};
use plimsoll_request::limits;

use crate::Admission;

/// A copy of what a request asks for, at a fixed size. Tokens are ids in the whole vocabulary. CUDA's
/// kernels read the same layout.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
    penalties: Penalties,
    /// The first position at which a stop token may be drawn.
    first_stop: u32,
    /// Not zero while the slot's mask applies, which is for one draw.
    restricted: u32,
    lengths: Lengths,
    /// The end of the output, newest first. [`NO_TOKEN`] stands before its start.
    recent: [u32; limits::BAD_WORD_LENGTH],
    stops: [u32; limits::STOP_TOKENS],
    /// One word after another, with [`WORD_END`] set in the last token of each.
    bad_words: [u32; limits::BAD_WORD_TOKENS],
    allowed: [u32; limits::ALLOWED_TOKENS],
    biases: [Bias; limits::LOGIT_BIASES],
}

/// Whether the prompt has a token, in the lowest bit, and above it how often the output has, up to 32,767.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(transparent)]
pub struct Seen(u16);

const NO_TOKEN: u32 = u32::MAX;
const WORD_END: u32 = 1 << 31;

#[derive(Clone, Copy, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Penalties {
    repetition: f32,
    frequency: f32,
    presence: f32,
}

/// The used part of each list. They stand together, so that a plain request touches no list's pages.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Lengths {
    stops: u32,
    bad_words: u32,
    allowed: u32,
    biases: u32,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bias {
    token: u32,
    amount: f32,
}

impl Rules {
    /// `seen` is the slot's history of the tokens from `first` on. Only a request with penalties touches it.
    pub fn admit(&mut self, admission: &Admission, first: u32, seen: &mut [Seen]) {
        let sampling = &*admission.sampling;
        self.penalties = Penalties {
            repetition: sampling.repetition_penalty,
            frequency: sampling.frequency_penalty,
            presence: sampling.presence_penalty,
        };
        self.first_stop = admission.prompt_tokens.saturating_add(sampling.min_tokens);
        let bad_words = sampling.bad_words.iter().filter_map(|word| word.split_last());
        let bad_words = bad_words.flat_map(|(last, start)| start.iter().copied().chain([last | WORD_END]));
        self.lengths = Lengths {
            stops: fill(&mut self.stops, sampling.stop_tokens.iter().copied()),
            bad_words: fill(&mut self.bad_words, bad_words),
            allowed: fill(&mut self.allowed, sampling.allowed_tokens.iter().copied()),
            biases: fill(&mut self.biases, sampling.logit_bias.iter().map(|&(token, amount)| Bias { token, amount })),
        };
        self.restricted = 0;
        self.recent.fill(NO_TOKEN);
        if self.has_penalties() {
            seen.fill(Seen(0));
            for &token in admission.prompt.iter() {
                if let Some(seen) = seen.get_mut(column(token, first)) {
                    *seen = Seen(1);
                }
            }
        }
        admission.output.iter().for_each(|&token| self.record(token, first, seen));
    }

    /// Whether the slot's history of tokens is in use.
    pub fn has_penalties(&self) -> bool {
        self.penalties != Penalties::NONE
    }

    /// Whether any draw from `position` on may be adjusted, masks aside.
    pub fn apply_from(&self, position: u32) -> bool {
        let Lengths { stops, bad_words, allowed, biases } = self.lengths;
        self.has_penalties() || bad_words + allowed + biases > 0 || (stops > 0 && position < self.first_stop)
    }

    pub fn restrict(&mut self) {
        self.restricted = 1;
    }

    /// Adds a token to the output.
    pub fn record(&mut self, token: u32, first: u32, seen: &mut [Seen]) {
        self.restricted = 0;
        self.recent.rotate_right(1);
        self.recent[0] = token;
        if self.has_penalties()
            && let Some(Seen(seen)) = seen.get_mut(column(token, first))
        {
            *seen = seen.checked_add(2).unwrap_or(*seen);
        }
    }

    /// The adjusted row, which is `raw` itself where no rule applies.
    #[inline(always)]
    pub fn apply<'a>(
        &self,
        raw: &'a [f32],
        position: u32,
        first: u32,
        seen: &[Seen],
        mask: &[u32],
        row: &'a mut [f32],
    ) -> &'a [f32] {
        let allowed = &self.allowed[..self.lengths.allowed as usize];
        let biases = &self.biases[..self.lengths.biases as usize];
        let mut banned =
            self.banned(position).map(|token| column(token, first)).filter(|&at| at < raw.len()).peekable();
        let is_free = allowed.is_empty() && self.restricted == 0;
        if is_free && biases.is_empty() && self.penalties == Penalties::NONE && banned.peek().is_none() {
            return raw;
        }
        if allowed.is_empty() {
            row.copy_from_slice(raw);
        } else {
            row.fill(f32::NEG_INFINITY);
            for at in allowed.iter().map(|&token| column(token, first)).filter(|&at| at < raw.len()) {
                row[at] = raw[at];
            }
        }
        if self.restricted != 0 {
            apply_mask(row, mask);
        }
        banned.for_each(|at| row[at] = f32::NEG_INFINITY);
        for bias in biases {
            if let Some(logit) = row.get_mut(column(bias.token, first)) {
                *logit += bias.amount;
            }
        }
        if self.has_penalties() {
            self.penalties.apply(row, seen);
        }
        row
    }

    /// Stop tokens that would come too early, and tokens that would complete a bad word.
    fn banned(&self, position: u32) -> impl Iterator<Item = u32> {
        let stops = &self.stops[..if position < self.first_stop { self.lengths.stops as usize } else { 0 }];
        let words = self.bad_words[..self.lengths.bad_words as usize].split_inclusive(|token| token & WORD_END != 0);
        let completions = words.filter_map(|word| {
            let (last, start) = word.split_last()?;
            start.iter().rev().eq(self.recent.iter().take(start.len())).then_some(last & !WORD_END)
        });
        stops.iter().copied().chain(completions)
    }
}

impl Penalties {
    const NONE: Self = Self { repetition: 1.0, frequency: 0.0, presence: 0.0 };

    /// A masked logit stays −∞, or becomes NaN, which is masked too.
    #[inline(always)]
    fn apply(self, row: &mut [f32], seen: &[Seen]) {
        for (logit, &Seen(seen)) in row.iter_mut().zip(seen) {
            let repetition = if seen == 0 { 1.0 } else { self.repetition };
            let damped = if *logit > 0.0 { *logit / repetition } else { *logit * repetition };
            let count = seen >> 1;
            *logit = damped - self.frequency * f32::from(count) - if count == 0 { 0.0 } else { self.presence };
        }
    }
}

#[inline(always)]
fn apply_mask(row: &mut [f32], mask: &[u32]) {
    for (logits, word) in row.chunks_mut(32).zip(mask) {
        for (bit, logit) in logits.iter_mut().enumerate() {
            *logit = if word & 1 << bit == 0 { f32::NEG_INFINITY } else { *logit };
        }
    }
}

/// A token of another shard gets a column past the end of this one.
fn column(token: u32, first: u32) -> usize {
    token.wrapping_sub(first) as usize
}

fn fill<T>(list: &mut [T], items: impl Iterator<Item = T>) -> u32 {
    list.iter_mut().zip(items).fold(0, |length, (place, item)| {
        *place = item;
        length + 1
    })
}

//! A slot's masks, bias and penalties, and the history that they depend on.

use bytemuck::{Pod, Zeroable};
use plimsoll_request::{Mask, limits};

use crate::{Admission, Task};

/// A copy of what a request asks for, at a fixed size. Tokens are ids in the whole vocabulary. CUDA's
/// kernels read the same layout.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Rules {
    penalties: Penalties,
    /// The first position at which a stop token may be drawn.
    first_stop: u32,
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

/// What lies before one draw.
#[derive(Clone, Copy)]
pub struct DrawHistory<'a> {
    pub position: u32,
    pub seen: &'a [Seen],
    /// The tasks whose draft tokens follow the slot's own history, up to this draw's.
    pub supposed: &'a [Task],
}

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

    /// Adds a token to the output.
    pub fn record(&mut self, token: u32, first: u32, seen: &mut [Seen]) {
        self.recent.rotate_right(1);
        self.recent[0] = token;
        if self.has_penalties()
            && let Some(seen) = seen.get_mut(column(token, first))
        {
            *seen = seen.once_more();
        }
    }

    /// The adjusted row, which is `raw` itself where no rule applies.
    #[inline(always)]
    pub fn apply<'a>(
        &self,
        raw: &'a [f32],
        first: u32,
        history: DrawHistory,
        mask: Option<&Mask>,
        row: &'a mut [f32],
    ) -> &'a [f32] {
        let allowed = &self.allowed[..self.lengths.allowed as usize];
        let biases = &self.biases[..self.lengths.biases as usize];
        let mut banned = self.banned(history).map(|token| column(token, first)).filter(|&at| at < raw.len()).peekable();
        let is_free = allowed.is_empty() && mask.is_none();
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
        if let Some(mask) = mask {
            apply_mask(row, first, mask);
        }
        banned.for_each(|at| row[at] = f32::NEG_INFINITY);
        for bias in biases {
            if let Some(logit) = row.get_mut(column(bias.token, first)) {
                *logit += bias.amount;
            }
        }
        if self.has_penalties() {
            self.penalties.apply(row, first, history);
        }
        row
    }

    /// Stop tokens that would come too early, and tokens that would complete a bad word.
    fn banned(&self, history: DrawHistory) -> impl Iterator<Item = u32> {
        let stops = &self.stops[..if history.position < self.first_stop { self.lengths.stops as usize } else { 0 }];
        let words = self.bad_words[..self.lengths.bad_words as usize].split_inclusive(|token| token & WORD_END != 0);
        let completions = words.filter_map(move |word| {
            let ((last, start), recent) = (word.split_last()?, history.draft().rev().chain(self.recent));
            start.iter().copied().rev().eq(recent.take(start.len())).then_some(last & !WORD_END)
        });
        stops.iter().copied().chain(completions)
    }
}

impl Penalties {
    const NONE: Self = Self { repetition: 1.0, frequency: 0.0, presence: 0.0 };

    #[inline(always)]
    fn apply(self, row: &mut [f32], first: u32, history: DrawHistory) {
        // The draft's tokens are counted for this row alone.
        let mut drafted = [None; limits::DRAFT_TOKENS];
        for (drafted, token) in drafted.iter_mut().zip(history.draft()) {
            let at = column(token, first);
            *drafted = history.seen.get(at).map(|&seen| {
                let seen = history.draft().filter(|&other| other == token).fold(seen, |seen, _| seen.once_more());
                (at, self.of(row[at], seen))
            });
        }
        for (logit, &seen) in row.iter_mut().zip(history.seen) {
            *logit = self.of(*logit, seen);
        }
        drafted.into_iter().flatten().for_each(|(at, logit)| row[at] = logit);
    }

    /// A masked logit stays −∞, or becomes NaN, which is masked too.
    #[inline(always)]
    fn of(self, logit: f32, Seen(seen): Seen) -> f32 {
        let repetition = if seen == 0 { 1.0 } else { self.repetition };
        let damped = if logit > 0.0 { logit / repetition } else { logit * repetition };
        let count = seen >> 1;
        damped - self.frequency * f32::from(count) - if count == 0 { 0.0 } else { self.presence }
    }
}

impl Seen {
    fn once_more(self) -> Self {
        Self(self.0.checked_add(2).unwrap_or(self.0))
    }
}

impl DrawHistory<'_> {
    fn draft(self) -> impl DoubleEndedIterator<Item = u32> {
        self.supposed.iter().filter_map(|task| task.after())
    }
}

#[inline(always)]
fn apply_mask(row: &mut [f32], first: u32, mask: &Mask) {
    for (logits, first) in row.chunks_mut(32).zip((first..).step_by(32)) {
        let word = mask.word_from(first);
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

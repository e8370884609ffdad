//! Texts and pairs as tokens that fit the model, cut as sentence-transformers cuts them.

use std::fmt::Display;

use super::fields::{CutFields, TruncationSide};
use super::list::InputList;
use crate::parse::field::count;
use crate::text::TokenFrame;
use crate::{ApiError, Limits, Text};

pub const TRUNCATE: &str = "truncate_prompt_tokens";

/// What a request asks to be done with long inputs.
#[derive(Clone, Copy)]
pub struct Truncation {
    /// Of a whole input.
    pub tokens_max: usize,
    /// If not, a longer input is refused.
    pub is_allowed: bool,
    pub side: TruncationSide,
}

pub struct Cutter<'a> {
    pub text: &'a Text,
    pub limits: &'a Limits,
    pub truncation: Truncation,
}

/// One input for the engine.
#[derive(Default)]
pub struct Tokenised {
    pub ids: Vec<u32>,
    pub second_tokens: usize,
    pub skipped_tokens: usize,
}

/// What may be needed of a query, for each of its documents.
pub struct QueryTokens {
    ids: Vec<u32>,
    uncut_tokens: usize,
}

impl Truncation {
    pub fn new(fields: &CutFields, limits: &Limits) -> Result<Self, ApiError> {
        let (asked, longest) = (fields.truncate_prompt_tokens, limits.max_model_len);
        let out_of_range = |_| ApiError::field(TRUNCATE, format_args!("must be -1, or from 1 to {longest}"));
        let tokens = count(TRUNCATE, asked.filter(|tokens| tokens.0 != -1), 1, longest).map_err(out_of_range)?;
        let tokens_max = tokens.map_or(longest, |tokens| tokens as usize);
        Ok(Self { tokens_max, is_allowed: asked.is_some(), side: fields.truncation_side.unwrap_or_default() })
    }

    fn keep(self, ids: &[u32], tokens: usize) -> &[u32] {
        let tokens = tokens.min(ids.len());
        if self.side == TruncationSide::Left { &ids[ids.len() - tokens..] } else { &ids[..tokens] }
    }
}

impl Cutter<'_> {
    /// A text's tokens up to `most`. Past `enough` there may be fewer, unless the last ones are wanted.
    pub fn encode(
        &self,
        written: &str,
        gap: Option<char>,
        [enough, most]: [usize; 2],
        label: impl Fn() -> String,
    ) -> Result<Vec<u32>, ApiError> {
        let enough = if self.truncation.side == TruncationSide::Left { most } else { enough.min(most) };
        let found = self.text.tokenizer.encode_start(written, gap, enough, self.limits.scratch_bytes());
        let mut ids = found.map_err(|error| ApiError::field(&label(), error))?;
        ids.truncate(most);
        Ok(ids)
    }

    /// An error unless an input that is too long may be cut.
    pub fn allow_cut(&self, input: impl Display) -> Result<(), ApiError> {
        if self.truncation.is_allowed {
            return Ok(());
        }
        let fault = format!("{input} has more; shorten it, or send `\"{TRUNCATE}\": -1` to have it cut");
        Err(ApiError::too_long(self.limits.max_model_len, fault))
    }

    /// Ids are taken as they are, with no prompt and no special tokens.
    pub fn ids(&self, list: &InputList, index: usize, ids: &[u32]) -> Result<Tokenised, ApiError> {
        if ids.len() > self.truncation.tokens_max {
            self.allow_cut(format_args!("`{}`", list.label(index)))?;
        }
        Ok(Tokenised { ids: self.truncation.keep(ids, self.truncation.tokens_max).to_vec(), ..Tokenised::default() })
    }

    /// A text in its frame, of which at most `most` tokens count.
    pub fn single(
        &self,
        frame: &TokenFrame,
        (written, gap): (&str, Option<char>),
        most: usize,
        label: impl Fn() -> String,
    ) -> Result<Tokenised, ApiError> {
        let room = self.room(frame, 1)?;
        let ids = self.encode(written, gap, [room + 1, most], &label)?;
        if ids.len() > room {
            self.allow_cut(format_args!("`{}`", label()))?;
        }
        Ok(Tokenised { ids: frame.around([self.truncation.keep(&ids, room), &[]]), ..Tokenised::default() })
    }

    /// The tokens that a prompt has alone, less a special token at its end.
    pub fn prompt_tokens(&self, frame: &TokenFrame, prompt: &str) -> Result<usize, ApiError> {
        let ids = frame.around([&self.encode(prompt, None, [usize::MAX; 2], || "prompt_name".into())?, &[]]);
        Ok(ids.len() - usize::from(ids.last().is_some_and(|&last| self.text.spellings.is_special(last))))
    }

    pub fn query(&self, list: &InputList, index: usize, written: &str) -> Result<QueryTokens, ApiError> {
        let written = [&list.prompt, written].concat();
        let ids = self.encode(&written, None, [list.tokens_max; 2], || list.label(index))?;
        let kept = self.truncation.keep(&ids, self.truncation.tokens_max);
        Ok(QueryTokens { ids: kept.to_vec(), uncut_tokens: ids.len() })
    }

    /// The longer text loses tokens first. When both must, the longer keeps the odd token, or else the document does.
    pub fn pair(
        &self,
        frame: &TokenFrame,
        query: &QueryTokens,
        (list, index): (&InputList, usize),
        document: &str,
    ) -> Result<Tokenised, ApiError> {
        let (room, first) = (self.room(frame, 2)?, query.uncut_tokens);
        let ids = self.encode(document, None, [room.max(first) + 1, list.tokens_max], || list.label(index))?;
        if first + ids.len() > room {
            self.allow_cut(format_args!("`{}` with its query", list.label(index)))?;
        }
        let shorter = first.min(ids.len()).min(room / 2);
        let shares = if first > ids.len() { [room - shorter, shorter] } else { [shorter, room - shorter] };
        let texts = [self.truncation.keep(&query.ids, shares[0]), self.truncation.keep(&ids, shares[1])];
        Ok(Tokenised { ids: frame.around(texts), second_tokens: frame.second_tokens(texts), skipped_tokens: 0 })
    }

    /// What the special tokens leave for this many texts.
    fn room(&self, frame: &TokenFrame, texts: usize) -> Result<usize, ApiError> {
        let special = frame.special_tokens();
        self.truncation.tokens_max.checked_sub(special).filter(|&room| room >= texts).ok_or_else(|| {
            let least = special + texts;
            ApiError::field(TRUNCATE, format_args!("must be at least {least}, since {special} tokens are special"))
        })
    }
}

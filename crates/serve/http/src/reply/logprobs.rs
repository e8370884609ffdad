//! Logprobs, in each of the three shapes that clients expect.

use std::cell::Cell;

use plimsoll_request::{Candidate, Logprobs};
use schemars::JsonSchema;
use serde::{Serialize, Serializer};
use serde_json::{Map, Value};

use super::deferred::{Deferred, Holes};
use crate::generation::Generation;
use crate::text::Spellings;

/// JSON has no infinity, and this is what OpenAI sends instead.
const LOGPROB_MIN: f32 = -9999.0;

#[derive(Clone, Copy)]
pub struct Speller<'a> {
    spellings: &'a Spellings,
    as_ids: bool,
    /// Alternatives to show.
    width: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ChatLogprobs {
    content: Deferred<Vec<TokenLogprob>>,
    refusal: (),
}

#[derive(Serialize, JsonSchema)]
struct TokenLogprob {
    token: String,
    logprob: f64,
    bytes: Vec<u8>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<TokenLogprob>>,
}

/// An echoed prompt's first token has no logprob.
#[derive(Serialize, JsonSchema)]
pub struct TextLogprobs {
    tokens: Deferred<Vec<String>>,
    token_logprobs: Deferred<Vec<Option<f64>>>,
    top_logprobs: Deferred<Vec<Option<Map<String, Value>>>>,
    text_offset: Deferred<Vec<usize>>,
}

/// By token id. The prompt's own token comes first, as in vLLM.
#[derive(JsonSchema)]
#[schemars(with = "std::collections::BTreeMap<String, RankedLogprob>")]
pub struct PromptLogprobs(Vec<(u32, RankedLogprob)>);

impl Serialize for PromptLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, entry)| (token, entry)))
    }
}

#[derive(Serialize, JsonSchema)]
struct RankedLogprob {
    logprob: f64,
    rank: u32,
    decoded_token: String,
}

impl ChatLogprobs {
    pub fn new<'a>(
        speller: Speller<'a>,
        positions: impl Iterator<Item = (u32, Option<Logprobs>)> + 'a,
        holes: &Holes<'a>,
    ) -> Self {
        let entries = positions.filter_map(move |(token, scores)| Some(speller.chat_entry(token, &scores?)));
        Self { content: holes.list(entries), refusal: () }
    }
}

impl TextLogprobs {
    /// `offset` counts the characters in the choice's tokens so far.
    pub fn new<'a, I: Iterator<Item = (u32, Option<Logprobs>)> + 'a>(
        speller: Speller<'a>,
        positions: impl Fn() -> I,
        offset: &'a Cell<usize>,
        holes: &Holes<'a>,
    ) -> Self {
        let advance = move |(token, _)| offset.replace(offset.get() + speller.characters(token));
        Self {
            tokens: holes.list(positions().map(move |(token, _)| speller.name(token))),
            token_logprobs: holes.list(positions().map(|(_, scores)| Some(finite(scores?.logprob)))),
            top_logprobs: holes.list(positions().map(move |(token, scores)| Some(speller.text_entry(token, &scores?)))),
            text_offset: holes.list(positions().map(advance)),
        }
    }
}

impl<'a> Speller<'a> {
    pub fn new(generation: &'a Generation, width: u32) -> Self {
        let spellings = &generation.model.text.spellings;
        Self { spellings, as_ids: generation.job.format.tokens_as_ids, width: width as usize }
    }

    pub fn prompt_entry(&self, token: u32, scores: &Logprobs) -> PromptLogprobs {
        let own = (Candidate { token, logprob: scores.logprob }, scores.rank);
        let others = self.top(scores).zip(1..).filter(|(candidate, _)| candidate.token != token);
        let member = |(Candidate { token, logprob }, rank)| {
            (token, RankedLogprob { logprob: finite(logprob), rank, decoded_token: self.spellings.text(token).into() })
        };
        PromptLogprobs([own].into_iter().chain(others).map(member).collect())
    }

    fn chat_entry(&self, token: u32, scores: &Logprobs) -> TokenLogprob {
        let entry = |token, logprob, top_logprobs| TokenLogprob {
            token: self.name(token),
            logprob: finite(logprob),
            bytes: self.spellings.bytes(token).into(),
            top_logprobs,
        };
        let top = self.top(scores).map(|candidate| entry(candidate.token, candidate.logprob, None));
        entry(token, scores.logprob, Some(top.collect()))
    }

    /// The alternatives and the token itself, by name. Of tokens that share a name, the likeliest stands.
    fn text_entry(&self, token: u32, scores: &Logprobs) -> Map<String, Value> {
        let mut entry = Map::new();
        for Candidate { token, logprob } in self.top(scores).chain([Candidate { token, logprob: scores.logprob }]) {
            entry.entry(self.name(token)).or_insert(finite(logprob).into());
        }
        entry
    }

    fn name(&self, token: u32) -> String {
        if self.as_ids { format!("token_id:{token}") } else { self.spellings.text(token).into() }
    }

    /// The characters that start in a token.
    fn characters(&self, token: u32) -> usize {
        self.spellings.bytes(token).iter().filter(|&byte| byte & 0xc0 != 0x80).count()
    }

    fn top(&self, scores: &Logprobs) -> impl Iterator<Item = Candidate> {
        scores.top.iter().copied().take(self.width)
    }
}

fn finite(logprob: f32) -> f64 {
    logprob.max(LOGPROB_MIN).into()
}

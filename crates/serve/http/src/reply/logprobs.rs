//! The logprobs of one position, in each of the three shapes that clients expect.

use std::borrow::Cow;

use plimsoll_request::{Candidate, Logprobs};
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::text::Spellings;

/// JSON has no infinity, and this is what OpenAI sends instead.
const LOGPROB_MIN: f32 = -9999.0;

pub struct Speller<'a> {
    pub spellings: &'a Spellings,
    pub as_ids: bool,
    /// Alternatives to show.
    pub width: usize,
}

#[derive(Serialize)]
pub struct ChatEntry<'a> {
    token: Cow<'a, str>,
    logprob: f64,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<ChatEntry<'a>>>,
}

impl<'a> Speller<'a> {
    pub fn finite(logprob: f32) -> f64 {
        logprob.max(LOGPROB_MIN).into()
    }

    pub fn name(&self, token: u32) -> Cow<'a, str> {
        if self.as_ids { format!("token_id:{token}").into() } else { self.spellings.text(token) }
    }

    /// The characters that start in a token.
    pub fn characters(&self, token: u32) -> usize {
        self.spellings.bytes(token).iter().filter(|&byte| byte & 0xc0 != 0x80).count()
    }

    pub fn chat_entry(&self, token: u32, scores: &Logprobs) -> ChatEntry<'a> {
        let entry = |token, logprob, top_logprobs| ChatEntry {
            token: self.name(token),
            logprob: Self::finite(logprob),
            bytes: self.spellings.bytes(token),
            top_logprobs,
        };
        let top = self.top(scores).map(|candidate| entry(candidate.token, candidate.logprob, None));
        entry(token, scores.logprob, Some(top.collect()))
    }

    /// The alternatives and the token itself, by name. Of tokens that share a name, the likeliest stands.
    pub fn completion_entry(&self, token: u32, scores: &Logprobs) -> Map<String, Value> {
        let mut entry = Map::new();
        for Candidate { token, logprob } in self.top(scores).chain([Candidate { token, logprob: scores.logprob }]) {
            entry.entry(self.name(token)).or_insert(Self::finite(logprob).into());
        }
        entry
    }

    /// The token itself and the alternatives, by id, as in vLLM's `prompt_logprobs`.
    pub fn prompt_entry(&self, token: u32, scores: &Logprobs) -> Map<String, Value> {
        let own = (Candidate { token, logprob: scores.logprob }, scores.rank);
        let others = self.top(scores).zip(1..).filter(|(candidate, _)| candidate.token != token);
        let member = |(Candidate { token, logprob }, rank): (Candidate, u32)| {
            let text = self.spellings.text(token);
            (token.to_string(), json!({"logprob": Self::finite(logprob), "rank": rank, "decoded_token": text}))
        };
        [own].into_iter().chain(others).map(member).collect()
    }

    fn top(&self, scores: &Logprobs) -> impl Iterator<Item = Candidate> {
        scores.top.iter().copied().take(self.width)
    }
}

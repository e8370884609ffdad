//! Structured outputs: the only part of the server that knows llguidance. `docs/structured-outputs.md` has the limits.
//!
//! In the server, `guides` keeps each grammar's source and each choice's tokens. The rest runs in the grammar helper:
//! `source` turns a [`Constraint`] into Lark, `follower` compiles that against the `vocabulary` and computes masks, and
//! `cache` keeps what it can of both. So the helper may end at any time, and no output changes.

mod cache;
mod follower;
mod gbnf;
mod guides;
mod protocol;
mod source;
#[cfg(test)]
mod tests;
mod trigger;
mod vocabulary;

use plimsoll_request::Request;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::cache::service;
pub use self::guides::{Grammars, Source};
use self::protocol::Recipe;
use crate::parse::Job;
use crate::{ApiError, Limits, Text};

/// What every choice of a job is held to.
pub struct Constraint {
    /// The request's field that errors name.
    pub field: &'static str,
    pub shape: Shape,
    /// The output is free until it has this text, which is not empty. Special tokens count by their spellings.
    pub after: Option<String>,
    /// The output goes on with this text, which may spell special tokens, and only then takes its shape.
    pub bridge: String,
}

impl Constraint {
    /// From the first token on.
    pub fn new(field: &'static str, shape: Shape) -> Self {
        Self { field, shape, after: None, bridge: String::new() }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Shape {
    /// A JSON schema, or a string that holds one.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// llguidance's Lark, in which `%json {…}` embeds a schema and `<name>` is a special token. Or else GBNF.
    Grammar(String),
}

impl Job {
    /// Holds each prompt to a constraint, which is compiled once the job has been admitted.
    pub fn constrain(&mut self, constraint: Constraint, text: &Text, limits: &Limits) -> Result<(), ApiError> {
        let (Constraint { field, shape, after, bridge }, request) = (constraint, &self.prompts[0].request);
        if let Some(other) = conflict(request) {
            return Err(ApiError::field(field, format_args!("cannot go with {other}; leave out one of the two")));
        }
        let bridge = text.tokenizer.encode(&bridge, false, usize::MAX).ok();
        let bridge =
            bridge.filter(|tokens| tokens.iter().all(|&token| (token as usize) < limits.vocab)).ok_or_else(|| {
                ApiError::field(field, "needs tokens that this model lacks; choose another --reasoning-parser")
            })?;
        let recipe = Recipe { shape, after, bridge, stop_tokens: request.sampling.stop_tokens.clone() };
        self.grammar = Some(Source::new(field, &recipe));
        Ok(())
    }
}

/// A setting that would ignore the grammar, or is likely to leave it no token.
fn conflict(request: &Request) -> Option<&'static str> {
    let conflicts = [
        (request.beams.is_some(), "`use_beam_search`"),
        (request.sampling.min_tokens > 0, "`min_tokens`"),
        (!request.sampling.allowed_tokens.is_empty(), "`allowed_token_ids`"),
        (request.sampling.stop_tokens.is_empty(), "`ignore_eos`"),
    ];
    conflicts.into_iter().find_map(|(found, name)| found.then_some(name))
}

//! Structured outputs: the only part of the server that knows llguidance. `docs/structured-outputs.md` has the limits.
//!
//! In the server, `guides` keeps each grammar's source and each choice's tokens. The rest runs in the grammar helper:
//! `source` turns a [`Constraint`] into Lark, `follower` compiles that against the `vocabulary` and computes masks, and
//! `cache` keeps what it can of both. So the helper may end at any time, and no output changes.

mod cache;
mod call_sets;
mod calls;
mod follower;
mod gbnf;
mod guides;
mod lark;
mod protocol;
mod schema;
mod source;
#[cfg(test)]
mod tests;
mod thinking;
mod trigger;
mod unique;
mod vocabulary;

use plimsoll_request::Request;
use serde::{Deserialize, Serialize};

pub use self::cache::service;
pub use self::calls::{CallRules, FunctionRule};
pub use self::guides::{GrammarSource, Grammars};
use self::protocol::Recipe;
pub use self::thinking::ThinkingBudget;
use crate::parse::Job;
use crate::{ApiError, Limits, Text};

/// What every choice of a job is held to.
pub struct Constraint {
    /// The request's field that errors name.
    pub field: &'static str,
    /// Of the answer. Without one, its text is free.
    pub shape: Option<Shape>,
    /// The shape is that of an answer, not of the whole output, so the model may call a tool instead.
    pub allows_calls: bool,
    /// Calls that the model may make, in place of a shaped answer or after free text. The shape must then be JSON.
    pub calls: Option<CallRules>,
    pub budget: Option<ThinkingBudget>,
    /// The output is free until it has this text, which is not empty. Special tokens count by their spellings.
    pub after: Option<String>,
    /// The output goes on with this text, which may spell special tokens, and only then takes its shape.
    pub bridge: String,
}

impl Constraint {
    /// From the first token on.
    pub fn new(field: &'static str, shape: Shape) -> Self {
        Self { shape: Some(shape), ..Self::free(field) }
    }

    /// One that holds nothing yet.
    pub fn free(field: &'static str) -> Self {
        Self { field, shape: None, allows_calls: false, calls: None, budget: None, after: None, bridge: String::new() }
    }
}

#[derive(Serialize, Deserialize)]
pub enum Shape {
    /// A JSON schema.
    Json(String),
    /// A JSON list of calls.
    Calls {
        functions: Vec<FunctionRule>,
        parallel: bool,
    },
    Regex(String),
    Choice(Vec<String>),
    /// llguidance's Lark, in which `%json {…}` embeds a schema and `<name>` is a special token. Or else GBNF.
    Grammar(String),
}

impl Job {
    /// Holds each prompt to a constraint, which is compiled once the job has been admitted.
    pub fn constrain(&mut self, constraint: Constraint, text: &Text, limits: &Limits) -> Result<(), ApiError> {
        let (Constraint { field, shape, calls, budget, after, bridge, .. }, request) =
            (constraint, &self.prompts[0].request);
        let budget = budget.filter(|budget| budget.tokens < request.max_tokens);
        if shape.is_none() && calls.is_none() && budget.is_none() {
            return Ok(());
        }
        if let Some(other) = conflict(request, shape.is_some() || calls.is_some()) {
            return Err(ApiError::field(field, format_args!("cannot go with {other}; leave out one of the two")));
        }
        let encode = |markers: &str| {
            let tokens = text.tokenizer.encode(markers, false, usize::MAX).ok();
            tokens.filter(|tokens| tokens.iter().all(|&token| (token as usize) < limits.vocab)).ok_or_else(|| {
                ApiError::field(field, "needs tokens that this model lacks; choose another --reasoning-parser")
            })
        };
        let budget = budget.map(|budget| encode(&budget.closer).map(|closing| (budget, closing))).transpose()?;
        let (bridge, stop_tokens) = (encode(&bridge)?, request.sampling.stop_tokens.clone());
        let recipe = Recipe { shape, calls, after, bridge, budget, stop_tokens };
        self.grammar = Some(GrammarSource::new(field, &recipe));
        Ok(())
    }
}

/// A setting that would ignore the grammar, or is likely to leave it no token.
fn conflict(request: &Request, must_end: bool) -> Option<&'static str> {
    let conflicts = [
        (request.beams.is_some(), "`use_beam_search`"),
        (must_end && request.sampling.min_tokens > 0, "`min_tokens`"),
        (!request.sampling.allowed_tokens.is_empty(), "`allowed_token_ids`"),
        (must_end && request.sampling.stop_tokens.is_empty(), "`ignore_eos`"),
    ];
    conflicts.into_iter().find_map(|(found, name)| found.then_some(name))
}

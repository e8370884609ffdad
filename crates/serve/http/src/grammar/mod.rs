//! Structured outputs: the only part of the server that knows llguidance. `docs/structured-outputs.md` has the limits.
//!
//! `source` turns a [`Constraint`] into Lark, which is compiled here, on the worker, against the `vocabulary`. The
//! engine then runs a `guide` for each choice. `footprint` bounds the memory of all three.

mod cost;
mod footprint;
mod gbnf;
mod guide;
mod source;
#[cfg(test)]
mod tests;
mod trigger;
mod vocabulary;

use std::sync::Arc;

use llguidance::Logger;
use llguidance::api::{GrammarInit, TopLevelGrammar};
use llguidance::earley::Parser;
use plimsoll_request::{Grammar, Request, Sampling};
use serde_json::Value;

pub use self::footprint::ledger_bytes;
use self::guide::{Compiled, Start};
use self::source::Source;
use self::trigger::Trigger;
pub use self::vocabulary::Vocabulary;
use crate::parse::Job;
use crate::{ApiError, Limits, Text};

const STACK_BYTES: usize = 256 << 20;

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

pub enum Shape {
    /// A JSON schema, or a string that holds one.
    Json(Value),
    Regex(String),
    Choice(Vec<String>),
    /// llguidance's Lark, in which `%json {…}` embeds a schema and `<name>` is a special token. Or else GBNF.
    Grammar(String),
}

impl Job {
    /// Compiles a constraint and attaches it to each prompt. It takes milliseconds, and belongs on the worker.
    pub fn constrain(&mut self, constraint: Constraint, text: &Text, limits: &Limits) -> Result<(), ApiError> {
        let (field, request) = (constraint.field, &self.prompts[0].request);
        if let Some(other) = conflict(request) {
            return Err(ApiError::field(field, format_args!("cannot go with {other}; leave out one of the two")));
        }
        let compiled = on_deep_stack(|| compile(constraint, request.sampling.clone(), text, limits))
            .unwrap_or_else(|| Err("could not be compiled; simplify it".to_owned()));
        let grammar: Arc<dyn Grammar> = Arc::new(compiled.map_err(|complaint| ApiError::field(field, complaint))?);
        self.prompts.iter_mut().for_each(|prompt| prompt.request.grammar = Some(grammar.clone()));
        Ok(())
    }
}

/// A setting that would ignore the grammar, or is likely to leave it no token.
fn conflict(request: &Request) -> Option<&'static str> {
    let conflicts = [
        (request.grammar.is_some(), "another constraint on the output"),
        (request.beams.is_some(), "`use_beam_search`"),
        (request.sampling.min_tokens > 0, "`min_tokens`"),
        (!request.sampling.allowed_tokens.is_empty(), "`allowed_token_ids`"),
        (request.sampling.stop_tokens.is_empty(), "`ignore_eos`"),
    ];
    conflicts.into_iter().find_map(|(found, name)| found.then_some(name))
}

/// An error continues a sentence that starts with the field's name.
fn compile(constraint: Constraint, sampling: Arc<Sampling>, text: &Text, limits: &Limits) -> Result<Compiled, String> {
    let source = Source::new(constraint.shape, footprint::source_bytes(limits))?;
    let vocabulary = text.vocabulary.get_or_init(|| Arc::new(Vocabulary::new(text, limits))).clone();
    let (tokens, bounds) = (vocabulary.tokens(), footprint::parser_limits(limits));
    let parser = GrammarInit::Serialized(TopLevelGrammar::from_lark(source.lark))
        .to_cgrammar(Some(tokens.clone()), &mut Logger::new(0, 0), bounds.clone(), Vocabulary::extra_lexemes())
        .and_then(|grammar| Parser::new(tokens, grammar, bounds, Arc::default()))
        .map_err(|error| format!("cannot be compiled: {}", cause(&format!("{error:#}"))))?;
    let trigger = constraint.after.map(Trigger::new);
    let bridge = text.tokenizer.encode(&constraint.bridge, false, usize::MAX).ok();
    let bridge = bridge.filter(|tokens| tokens.iter().all(|&token| (token as usize) < limits.vocab));
    let bridge = bridge.ok_or("needs tokens that this model lacks; choose another --reasoning-parser")?;
    Compiled::new(Start { parser, trigger, bridge, vocabulary, sampling, source_bytes: source.cost_bytes })
        .map_err(|reason| format!("cannot start an output: {reason}"))
}

/// Without the lines that llguidance quotes, which are of our Lark and not of what the user sent.
fn cause(error: &str) -> String {
    let is_quoted =
        |line: &str| line.trim_start().trim_start_matches(|it: char| it.is_ascii_digit()).trim_start().starts_with('|');
    error.lines().filter(|line| !is_quoted(line)).map(str::trim).collect::<Vec<_>>().join(" ")
}

/// llguidance recurses as deep as a grammar's rules refer to each other. Only the pages that it reaches take memory,
/// which `cost` counts, and they go back with the thread. `None` is a panic, or a thread that could not start.
fn on_deep_stack<T: Send>(work: impl FnOnce() -> T + Send) -> Option<T> {
    let thread = std::thread::Builder::new().name("plimsoll-grammar".into()).stack_size(STACK_BYTES);
    std::thread::scope(|scope| thread.spawn_scoped(scope, work).ok()?.join().ok())
}

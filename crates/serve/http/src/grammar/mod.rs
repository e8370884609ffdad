//! Structured outputs: the only part of the server that knows llguidance. `docs/structured-outputs.md` has the limits.
//!
//! In the server, `guides` keeps each grammar's source and each choice's tokens. The rest runs in the grammar helper:
//! `source` turns a [`Constraint`] into Lark, `follower` compiles that against the `vocabulary` and computes masks, and
//! `cache` keeps what it can of both. So the helper may end at any time, and no output changes.
//! For the masks along a draft, `pacing` sets the time, and `rollback` returns the parser to where it was.

mod cache;
mod call_sets;
mod calls;
mod follower;
mod gbnf;
mod guides;
mod lark;
mod pacing;
mod protocol;
mod rollback;
mod schema;
mod source;
#[cfg(test)]
mod tests;
mod thinking;
mod trigger;
mod unique;
mod vocabulary;

pub use self::cache::service;
pub use self::calls::{CallRules, FunctionRule};
pub use self::guides::{GrammarSource, Grammars};
pub use self::protocol::{Recipe, Shape};
pub use self::thinking::ThinkingBudget;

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

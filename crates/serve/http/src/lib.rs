//! The OpenAI-compatible HTTP front end.
//!
//! A request passes through `http` (connections and bodies), `parse` (JSON to a checked job, with `text` for templates
//! and tokens), `generation` (the engine's events, kept compactly) and `reply` (JSON again, a piece at a time).
//! `budget` gives each of these stages its share of the ledger's `front_end` line, and `helpers` does the same for
//! the `fence` line: templates and grammars run in processes of their own.

mod budget;
mod caps;
mod error;
mod front_end;
mod generation;
mod grammar;
mod helpers;
mod http;
mod metrics;
mod parse;
mod pool;
mod reply;
mod text;
mod worker;

pub use budget::{Limits, front_end_bytes, tokenizer_bytes, tokenizer_load_bytes};
pub use caps::Caps;
pub use error::{ApiError, LoadError, ServeError};
pub use front_end::{ChatEnd, FrontEnd, MemoryReport, Message, ServerConfig};
pub use helpers::{fence_bytes, run_if_helper};
pub use http::Access;
pub use parse::Parsers;
pub use text::{GenerationConfig, Text};

/// The tests' program is their helper too.
#[cfg(test)]
#[ctor::ctor(unsafe)]
fn before_main() {
    run_if_helper();
}

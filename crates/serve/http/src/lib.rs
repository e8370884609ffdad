//! The OpenAI-compatible HTTP front end.
//!
//! A request passes through `http` (connections and bodies), `parse` (JSON to a checked job, with `text` for templates
//! and tokens), `generation` (the engine's events, kept compactly) and `reply` (JSON again, a piece at a time).
//! For a model that pools, `pooling` takes the place of `generation`.
//! `budget` gives each of these stages its share of the ledger's `front_end` line, and `helpers` does the same for
//! the `fence` line: templates and grammars run in processes of their own. `images` has the host's part of the `media`
//! line, with a third helper, and takes a conversation's images out of its body before that is parsed.

mod adapters;
mod admission;
mod budget;
mod caps;
mod config;
mod error;
mod front_end;
mod generation;
mod grammar;
mod helpers;
mod http;
mod images;
mod metrics;
mod model;
mod parse;
mod pool;
mod pooling;
mod reply;
mod routing;
mod shares;
mod state;
mod text;
mod worker;

use plimsoll_fence::helper;

pub use adapters::{ADAPTER_LOADING_VARIABLE, AdapterCheck, AdapterRegistry, RegistryLimits};
pub use budget::{Limits, tokenizer_bytes, tokenizer_load_bytes};
pub use caps::Caps;
pub use config::{Access, MemoryReport, ModelConfig, Parsers, ServerConfig};
pub use error::{ApiError, LoadError, ServeError};
pub use front_end::{ChatEnd, ChatPiece, FrontEnd, Message};
pub use helpers::{TextHelper, fence_bytes};
pub use http::{Port, Ports};
pub use images::{ImageLimits, MediaAccess, media_bytes};
pub use model::ModelParts;
pub use shares::{ServerLimits, front_end_bytes};
pub use text::{GenerationConfig, Text};

pub type Object = serde_json::Map<String, serde_json::Value>;

/// A program that serves calls this first in `main`. It does not return in a helper.
pub fn run_if_helper() {
    if helper::is(helpers::TEXT) {
        helper::serve(|_| text::render_message);
    }
    if helper::is(helpers::GRAMMAR) {
        helper::serve(grammar::service);
    }
    if helper::is(helpers::IMAGE) {
        helper::serve(|_| plimsoll_images::answer);
    }
}

/// The tests' program is their helper too.
#[cfg(test)]
#[ctor::ctor(unsafe)]
fn before_main() {
    run_if_helper();
}

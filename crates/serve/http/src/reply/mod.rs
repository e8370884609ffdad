//! Replies in each API's shapes. A reply can be a hundred times the size of its log, so it is never held whole.

mod anthropic;
mod body;
mod chat;
mod completions;
mod deferred;
mod items;
mod logprobs;
mod pooled;
mod responses;
mod server;
mod tokenizer_info;
mod tokens;

pub use self::anthropic::{MessageEvent, MessageReply};
pub use self::body::Pieces;
pub use self::chat::ChatChoice;
pub use self::completions::{Completion, TextChoice};
pub use self::pooled::{ClassEntry, EmbeddingEntry, PooledList, RerankReply, ScoreEntry, pooled};
pub use self::responses::{ResponseEvent, ResponseReply};
pub use self::server::{Health, ModelCard, ModelList, ServerLoad, ServerVersion, models};
pub use self::tokenizer_info::{TokenizerInfo, tokenizer_info};
pub use self::tokens::{Detokenized, TokenCount, Tokenized, found};
use crate::ApiError;
use crate::generation::Generation;
use crate::parse::Api;

/// Waits for every choice to end, so that a failure can still have its status.
pub async fn whole(mut generation: Generation) -> Result<Pieces, ApiError> {
    while generation.next().await?.is_some() {}
    Ok(match generation.job.format.route {
        Api::Chat => Pieces::new(|out| completions::write_whole::<ChatChoice>(generation, out)),
        Api::Completion => Pieces::new(|out| completions::write_whole::<TextChoice>(generation, out)),
        Api::Responses => Pieces::new(|out| responses::write_whole(generation, out)),
        Api::Messages => Pieces::new(|out| anthropic::write_whole(generation, out)),
    })
}

/// Server-sent events, for each token that has something to show.
pub fn stream(generation: Generation) -> Pieces {
    let pieces = match generation.job.format.route {
        Api::Chat => Pieces::new(|out| completions::write_stream::<ChatChoice>(generation, out)),
        Api::Completion => Pieces::new(|out| completions::write_stream::<TextChoice>(generation, out)),
        Api::Responses => Pieces::new(|out| responses::write_stream(generation, out)),
        Api::Messages => Pieces::new(|out| anthropic::write_stream(generation, out)),
    };
    pieces.kept_alive()
}

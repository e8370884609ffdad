//! Replies that are made of a list of tokens.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Serialize;

use super::body::Pieces;
use super::deferred::Deferred;
use crate::model::ServedModel;
use crate::parse::{Found, Lookup};
use crate::pool::Lease;
use crate::text::{Spellings, Utf8Stream};

#[derive(Serialize, JsonSchema)]
pub struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Deferred<Vec<u32>>,
    token_strs: Option<Deferred<Vec<Option<String>>>>,
}

#[derive(Serialize, JsonSchema)]
pub struct Detokenized {
    prompt: Deferred<String>,
}

#[derive(Serialize, JsonSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

/// `claims` pay for `found`, and are held until it has been sent.
pub fn found(model: Arc<ServedModel>, lookup: Lookup, found: Found, claims: Lease) -> Pieces {
    Pieces::new(|out| async move {
        let (Found { tokens, with_names }, text) = (&found, &model.text);
        match lookup {
            Lookup::CountTokens => out.json(|_| TokenCount { input_tokens: tokens.len() }).await,
            Lookup::Detokenize => {
                out.json(|holes| Detokenized { prompt: holes.text(decoded(tokens, &text.spellings)) }).await;
            }
            Lookup::Tokenize => {
                let names = tokens.iter().map(|&token| text.tokenizer.name(token));
                out.json(|holes| Tokenized {
                    count: tokens.len(),
                    max_model_len: model.config.limits.max_model_len,
                    tokens: holes.list(tokens.iter().copied()),
                    token_strs: with_names.then(|| holes.list(names)),
                })
                .await;
            }
        }
        drop(claims);
    })
}

/// The text that starts with these tokens, in parts.
pub fn decoded(tokens: &[u32], spellings: &Spellings) -> impl Iterator<Item = String> {
    let mut utf8 = Utf8Stream::default();
    tokens.iter().enumerate().map(move |(position, &token)| {
        let (bytes, mut text) = (spellings.bytes(token), String::new());
        let stripped = bytes.strip_prefix(b" ").filter(|_| position == 0 && spellings.strips_first_space);
        utf8.push(stripped.unwrap_or(bytes), &mut text);
        if position + 1 == tokens.len() {
            utf8.finish(&mut text);
        }
        text
    })
}

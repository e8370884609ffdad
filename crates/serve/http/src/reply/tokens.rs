//! Replies that are made of a list of tokens.

use std::sync::Arc;

use serde_json::json;

use super::body::{Out, Pieces};
use crate::front_end::State;
use crate::parse::{Found, Lookup};
use crate::pool::Lease;
use crate::text::{Spellings, Utf8Stream};

/// `claims` pay for `found`, and are held until it has been sent.
pub fn found(state: Arc<State>, lookup: Lookup, found: Found, claims: Lease) -> Pieces {
    Pieces::new(|out| async move {
        let Found { tokens, with_names } = found;
        match lookup {
            Lookup::CountTokens => out.open(&json!({"input_tokens": tokens.len()})),
            Lookup::Detokenize => {
                out.raw("{\"prompt\":\"");
                write_decoded(&out, &tokens, &state.text.spellings).await;
                out.raw("\"");
            }
            Lookup::Tokenize => {
                out.open(&json!({"count": tokens.len(), "max_model_len": state.config.limits.max_model_len}));
                out.key("tokens");
                out.list(tokens.iter()).await;
                out.key("token_strs");
                match with_names {
                    true => out.list(tokens.iter().map(|&token| state.text.tokenizer.name(token))).await,
                    false => out.raw("null"),
                }
            }
        }
        out.raw("}");
        drop(claims);
    })
}

/// Continues a string with the text that starts with these tokens.
pub async fn write_decoded(out: &Out, tokens: &[u32], spellings: &Spellings) {
    let (mut utf8, mut text, mut strip) = (Utf8Stream::default(), String::new(), spellings.strips_first_space);
    for &token in tokens {
        let bytes = spellings.bytes(token);
        let stripped = bytes.strip_prefix(b" ").filter(|_| strip);
        strip = false;
        utf8.push(stripped.unwrap_or(bytes), &mut text);
        out.string_part(&std::mem::take(&mut text)).await;
    }
    utf8.finish(&mut text);
    out.string_part(&text).await;
}

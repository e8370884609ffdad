//! The routes that need the tokenizer and not the engine.

use std::sync::Arc;

use super::sampling::check_ids;
use super::{Fields, anthropic, chat, check_named_model, prompt, refuse_unsupported};
use crate::{ApiError, Config, Text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Lookup {
    Tokenize,
    Detokenize,
    CountTokens,
}

/// No more tokens than the context has.
pub struct Found {
    pub tokens: Arc<[u32]>,
    /// The reply also spells each token.
    pub with_names: bool,
}

pub fn look_up(lookup: Lookup, body: &[u8], text: &Text, config: &Config) -> Result<Found, ApiError> {
    let limits = &config.limits;
    let fields = Fields::parse(body, limits)?;
    check_named_model(&fields, config)?;
    let with_names = fields.flag("return_token_strs", false)?;
    let conversation = |fields: &Fields| {
        refuse_unsupported(fields, super::Route::Chat, 1)?;
        Ok::<_, ApiError>(chat::parse(fields, text, config, &mut None)?.input.tokens)
    };
    let tokens = match lookup {
        Lookup::Tokenize if fields.raw("messages").is_some() => conversation(&fields)?,
        Lookup::Tokenize => {
            let prompt: Option<String> = fields.get("prompt")?;
            let prompt = prompt.ok_or_else(|| ApiError::field("prompt", "or `messages` is required"))?;
            prompt::tokenize("prompt", &prompt, fields.flag("add_special_tokens", true)?, text, limits)?.into()
        }
        Lookup::Detokenize => {
            let tokens: Vec<u32> = fields.get("tokens")?.ok_or_else(|| ApiError::field("tokens", "is required"))?;
            if tokens.len() > limits.max_model_len {
                return Err(ApiError::too_long(limits.max_model_len, "`tokens` has more; send them in parts"));
            }
            check_ids("tokens", &tokens, limits.vocab)?;
            tokens.into()
        }
        Lookup::CountTokens => anthropic::translate(&fields)
            .and_then(|chat| conversation(&chat.apply(fields)))
            .map_err(|error| error.renamed(anthropic::NAMES))?,
    };
    Ok(Found { tokens, with_names })
}

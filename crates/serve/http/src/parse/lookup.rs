//! The routes that need the tokenizer and not the engine.

use std::sync::Arc;

use schemars::JsonSchema;
use serde::Deserialize;

use super::anthropic::MessagesFields;
use super::chat::ChatFields;
use super::sampling::check_ids;
use super::{ReplyTerms, open, prompt, render};
use crate::images::Attachments;
use crate::text::Reading;
use crate::{ApiError, ModelConfig, Text};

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

/// `prompt`, or else the fields of a chat.
#[derive(Deserialize, JsonSchema)]
pub struct TokenizeFields {
    prompt: Option<String>,
    add_special_tokens: Option<bool>,
    return_token_strs: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
pub struct DetokenizeFields {
    #[schemars(required)]
    tokens: Option<Vec<u32>>,
}

pub fn look_up(
    lookup: Lookup,
    body: &[u8],
    images: Option<&Arc<Attachments>>,
    text: &Text,
    config: &ModelConfig,
) -> Result<Found, ApiError> {
    let (body, limits) = (open(body, images, config)?, &config.limits);
    let tokens_of = |chat| render::chat(chat, &body, text, config, &mut None).map(|prompt| prompt.tokens);
    let mut with_names = false;
    let tokens = match lookup {
        Lookup::Tokenize => {
            let fields: TokenizeFields = body.read()?;
            with_names = fields.return_token_strs == Some(true);
            if body.raw("messages").is_some() {
                tokens_of(body.read::<ChatFields>()?.conversation(&body, &mut ReplyTerms::default())?)?
            } else {
                let prompt = fields.prompt.ok_or_else(|| ApiError::field("prompt", "or `messages` is required"))?;
                let reading = Reading { add_special_tokens: fields.add_special_tokens != Some(false), gap: None };
                prompt::tokenize("prompt", &prompt, reading, text, limits)?.into()
            }
        }
        Lookup::Detokenize => {
            let tokens = body.read::<DetokenizeFields>()?.tokens;
            let tokens = tokens.ok_or_else(|| ApiError::field("tokens", "is required"))?;
            if tokens.len() > limits.max_model_len {
                return Err(ApiError::too_long(limits.max_model_len, "`tokens` has more; send them in parts"));
            }
            check_ids("tokens", &tokens, limits.vocab)?;
            tokens.into()
        }
        Lookup::CountTokens => tokens_of(body.read::<MessagesFields>()?.conversation(&body)?)?,
    };
    Ok(Found { tokens, with_names })
}

//! Prompts, as tokens.

use std::sync::Arc;

use super::Fields;
use super::sampling::check_ids;
use crate::text::EncodeError;
use crate::{ApiError, Limits, Text};

/// A prompt that is not empty, fits the context, and stays inside the vocabulary.
pub struct Input {
    pub tokens: Arc<[u32]>,
    pub text: Option<String>,
}

/// `prompt`: a text, a list of token ids, or a list of either.
pub fn completions(fields: &Fields, text: &Text, limits: &Limits) -> Result<Vec<Input>, ApiError> {
    let json = fields.raw("prompt").ok_or_else(|| ApiError::field("prompt", "is required"))?;
    let first_item = json.strip_prefix('[').unwrap_or(json).trim_start();
    let lists: Vec<Vec<u32>> = match first_item.chars().next() {
        Some('"') => {
            let special = fields.flag("add_special_tokens", true)?;
            let prompts = fields.strings("prompt")?.into_iter();
            return prompts.map(|prompt| encode("prompt", prompt, special, text, limits)).collect();
        }
        Some('[') => fields.get("prompt")?.unwrap_or_default(),
        _ => vec![fields.get("prompt")?.unwrap_or_default()],
    };
    lists.into_iter().map(|tokens| checked("prompt", tokens, None, limits)).collect()
}

pub fn encode(
    name: &'static str,
    prompt: String,
    special: bool,
    text: &Text,
    limits: &Limits,
) -> Result<Input, ApiError> {
    checked(name, tokenize(name, &prompt, special, text, limits)?, Some(prompt), limits)
}

pub fn tokenize(
    name: &'static str,
    prompt: &str,
    special: bool,
    text: &Text,
    limits: &Limits,
) -> Result<Vec<u32>, ApiError> {
    if prompt.len() > limits.prompt_bytes() {
        return Err(too_many_bytes(limits));
    }
    match text.tokenizer.encode_long(prompt, special, limits.max_model_len, limits.scratch_bytes()) {
        Ok(tokens) => Ok(tokens),
        Err(EncodeError::TooLong) => Err(too_many_tokens(limits)),
        Err(EncodeError::Unbroken { bytes }) => {
            let complaint = format!("has {bytes} bytes without a break between words, too many for --max-body-bytes");
            Err(ApiError::field(name, complaint))
        }
        Err(EncodeError::Failed(error)) => Err(ApiError::field(name, format_args!("cannot be tokenised: {error}"))),
    }
}

fn checked(name: &'static str, tokens: Vec<u32>, text: Option<String>, limits: &Limits) -> Result<Input, ApiError> {
    if tokens.is_empty() {
        return Err(ApiError::field(name, "must have at least one token"));
    }
    if tokens.len() > limits.max_model_len {
        return Err(too_many_tokens(limits));
    }
    check_ids(name, &tokens, limits.vocab)?;
    Ok(Input { tokens: tokens.into(), text })
}

fn too_many_tokens(limits: &Limits) -> ApiError {
    ApiError::too_long(limits.max_model_len, "the prompt alone has more; shorten it")
}

pub fn too_many_bytes(limits: &Limits) -> ApiError {
    let fault =
        format!("the prompt is over the {} bytes allowed (--max-body-bytes / 2); shorten it", limits.prompt_bytes());
    ApiError::too_long(limits.max_model_len, fault)
}

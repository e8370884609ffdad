//! OpenAI's completions.

use schemars::JsonSchema;
use serde::Deserialize;

use super::body::Body;
use super::field::{Integer, Lazy, Name, count, invalid};
use super::options::{Options, UNSUPPORTED};
use super::request::{ApiRequest, PromptInput};
use crate::{ApiError, Limits};

const NAME: Name = "prompt";

#[derive(Deserialize, JsonSchema)]
pub struct CompletionFields<'a> {
    #[serde(borrow)]
    #[schemars(required, with = "Option<super::field::TextOr<Vec<serde_json::Value>>>")]
    #[schemars(description = "A text, a list of token ids, or a list of either")]
    prompt: Option<Lazy<'a, ()>>,
    echo: Option<bool>,
    logprobs: Option<Integer>,
    add_special_tokens: Option<bool>,
}

pub fn read(body: &Body, mut options: Options, limits: &Limits) -> Result<ApiRequest, ApiError> {
    body.refuse(&["tools", "thinking_token_budget"], UNSUPPORTED)?;
    if body.raw("tool_choice").is_some_and(|json| !matches!(json.get(), "\"none\"" | "\"auto\"")) {
        return Err(ApiError::field("tool_choice", UNSUPPORTED));
    }
    let fields: CompletionFields = body.read()?;
    options.format.echo = fields.echo == Some(true);
    options.format.logprobs = count("logprobs", fields.logprobs, 0, limits.caps.logprobs)?;

    let json = fields.prompt.ok_or_else(|| ApiError::field(NAME, "is required"))?.json.get();
    let texts = |texts| PromptInput::Texts { texts, add_special_tokens: fields.add_special_tokens != Some(false) };
    let input = match json.strip_prefix('[').map(|list| list.trim_start().as_bytes()[0]) {
        None => serde_json::from_str(json).map(|text| texts(vec![text])),
        Some(b'"') => serde_json::from_str(json).map(texts),
        Some(b'[') => serde_json::from_str(json).map(PromptInput::Tokens),
        Some(_) => serde_json::from_str(json).map(|tokens| PromptInput::Tokens(vec![tokens])),
    };
    Ok(ApiRequest { input: input.map_err(|error| invalid(NAME, &error, ""))?, options })
}

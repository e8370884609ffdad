//! From a request's body to a [`Job`] in which everything has been checked.
//!
//! Each dialect (`chat`, `completions`, `responses`, `anthropic`) reads its `body` into the one type of `request`.
//! `render` makes a conversation into a prompt, once `history` has fitted it to the model's template, and `images`
//! gives its images their places.
//! `pooled` reads the requests for a model that pools.

mod adapters;
mod anthropic;
mod body;
mod chat;
mod client_tools;
mod completions;
mod constraint;
mod field;
mod guidance;
mod history;
mod images;
mod job;
mod lookup;
mod options;
mod pooled;
mod prompt;
mod quirks;
mod quoting;
mod render;
mod request;
mod responses;
mod sampling;
mod schema;
#[cfg(test)]
mod tests;
mod thinking;
mod tools;
mod variables;

use std::sync::Arc;

use hyper::StatusCode;
use plimsoll_parsers::Syntax;
use plimsoll_request::{Adapter, OwnerId, Request};
use schemars::JsonSchema;
use serde::Deserialize;

pub use self::adapters::{AdapterChange, AdapterRoute};
use self::body::Body;
use self::images::BodyImages;
pub use self::job::{Api, Format, Job, Prompt, ReplyTerms, Stops, ToolKind};
pub use self::lookup::{Found, Lookup, look_up};
use self::options::{Options, UNSUPPORTED};
pub use self::pooled::{PairScoring, PoolRoute, PoolShape, PoolWork, Ranking, VectorPacking};
use self::render::ChatPrompt;
use self::request::{ApiRequest, PromptInput};
use crate::images::Attachments;
use crate::text::Reading;
use crate::{ApiError, ModelConfig, Text};

/// Fields that we cannot honour yet. Dropping one would give an answer to another question.
const UNSUPPORTED_FIELDS: &[&str] = &[
    "audio",
    "chat_template",
    "documents",
    "functions",
    "guided_whitespace_pattern",
    "logits_processors",
    "logprob_token_ids",
    "prompt_embeds",
    "structural_tag",
    "suffix",
    "truncate_prompt_tokens",
    "web_search_options",
];

/// How many adapters the refusal of an unknown model names.
const LISTED_ADAPTERS: usize = 16;

#[derive(Deserialize, JsonSchema)]
struct ModelField {
    model: Option<String>,
}

pub fn parse(
    route: Api,
    body: &[u8],
    images: Option<&Arc<Attachments>>,
    text: &Text,
    config: &ModelConfig,
) -> Result<Job, ApiError> {
    if text.recipe.is_some() {
        return Err(pooled::other_service(text, "generates no text"));
    }
    let (body, limits) = (open(body, images, config)?, &config.limits);
    if route != Api::Completion {
        body.refuse(&["echo"], UNSUPPORTED)?;
    }
    let options = Options::read(route, &body, text, limits)?;
    let request = match route {
        Api::Chat => chat::read(&body, options, limits),
        Api::Completion => completions::read(&body, options, limits),
        Api::Responses => responses::read(&body, options),
        Api::Messages => anthropic::read(&body, options, limits),
    };
    job(request?, &body, text, config)
}

impl ModelConfig {
    /// `None` if the name is not this model's. Within it is the adapter, if that is what it names.
    pub(crate) fn lookup(&self, name: &str) -> Option<Option<Arc<Adapter>>> {
        let adapter = self.adapters.get(name);
        (adapter.is_some() || self.served_names.iter().any(|served| served == name)).then_some(adapter)
    }
}

pub fn unknown_model<'a>(model: &str, configs: impl Iterator<Item = &'a ModelConfig> + Clone) -> ApiError {
    let mut adapters = configs.clone().flat_map(|config| config.adapters.all()).map(|adapter| adapter.name.clone());
    let own = configs.flat_map(|config| config.served_names.iter().cloned());
    let names = Vec::from_iter(own.chain(adapters.by_ref().take(LISTED_ADAPTERS)));
    let more = if adapters.next().is_some() { " or another in /v1/models" } else { "" };
    let error = ApiError::field("model", format_args!("must be one of {names:?}{more}, not {model:?}"));
    error.with_status(StatusCode::NOT_FOUND).with_code("model_not_found")
}

/// The checks that every route starts with.
fn open_for_model<'a>(body: &'a [u8], config: &'a ModelConfig) -> Result<Body<'a>, ApiError> {
    let body = Body::new(body, &config.limits)?;
    adapter_of(&body, config)?;
    Ok(body)
}

fn adapter_of(body: &Body, config: &ModelConfig) -> Result<Option<Arc<Adapter>>, ApiError> {
    let Some(model) = body.read::<ModelField>()?.model.filter(|model| !model.is_empty()) else { return Ok(None) };
    config.lookup(&model).ok_or_else(|| unknown_model(&model, [config].into_iter()))
}

/// For a body that is read whole.
fn open<'a>(
    body: &'a [u8],
    images: Option<&'a Arc<Attachments>>,
    config: &'a ModelConfig,
) -> Result<Body<'a>, ApiError> {
    config.limits.check_portion("the request", body.len())?;
    let mut body = open_for_model(body, config)?;
    body.images = BodyImages::new(&body, config, images)?;
    body.refuse(UNSUPPORTED_FIELDS, UNSUPPORTED)?;
    for (name, neutral) in [("function_call", ["\"none\"", "\"auto\""]), ("modalities", ["[]", "[\"text\"]"])] {
        if body.raw(name).is_some_and(|json| !neutral.contains(&&*json.get().replace(char::is_whitespace, ""))) {
            return Err(ApiError::field(name, UNSUPPORTED));
        }
    }
    Ok(body)
}

fn job(request: ApiRequest, body: &Body, text: &Text, config: &ModelConfig) -> Result<Job, ApiError> {
    let (ApiRequest { input, mut options }, limits) = (request, &config.limits);
    let (count, choices_max) = (input.prompts(), limits.caps.choices);
    if count * options.n as usize > choices_max {
        return Err(ApiError::field("prompt", format_args!("times `n` is over {choices_max} choices; send fewer")));
    }
    let (mut inputs, mut images, mut syntax) = (Vec::with_capacity(count), Vec::new(), Syntax::default());
    match input {
        PromptInput::Texts { texts, add_special_tokens } => {
            for written in texts {
                let tokens =
                    prompt::tokenize("prompt", &written, Reading { add_special_tokens, gap: None }, text, limits)?;
                inputs.push((prompt::checked("prompt", tokens, limits)?, options.format.echo.then_some(written)));
            }
        }
        PromptInput::Tokens(lists) => {
            for tokens in lists {
                inputs.push((prompt::checked("prompt", tokens, limits)?, None));
            }
        }
        PromptInput::Conversation(conversation) => {
            options.format.parallel_calls = conversation.tools.parallel;
            let tokens;
            ChatPrompt { tokens, images, syntax } =
                render::chat(*conversation, body, text, config, &mut options.constraint)?;
            inputs.push((tokens, None));
        }
    }

    let (sampling, format) = (Arc::new(options.sampling.clone()), &options.format);
    let (mut prompts, owner, adapter) = (Vec::with_capacity(count), OwnerId::unique(), adapter_of(body, config)?);
    for (tokens, written) in inputs {
        let request = Request {
            max_tokens: options.answer_tokens(tokens.len(), text, limits)?,
            prompt: tokens,
            images: std::mem::take(&mut images),
            choices: options.n,
            sampling: sampling.clone(),
            logprobs: format.logprobs,
            prompt_logprobs: format.prompt_logprobs.max(format.logprobs.filter(|_| format.echo)),
            beams: options.beams,
            grammar: None,
            adapter: adapter.clone(),
            cache_salt: options.cache_salt,
            owner,
        };
        prompts.push(Prompt { request, text: written });
    }
    let Options { seeded, n, stops, format, constraint, .. } = options;
    let mut job = Job { prompts, seeded, n: n as usize, stops, syntax: syntax.into(), format, grammar: None };
    if let Some(constraint) = constraint {
        job.constrain(constraint, text, limits)?;
    }
    Ok(job)
}

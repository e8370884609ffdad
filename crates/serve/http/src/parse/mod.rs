//! From a request's body to a [`Job`] in which everything has been checked.

mod anthropic;
mod chat;
mod constraint;
mod dialect;
mod fields;
mod history;
mod lookup;
mod prompt;
mod quirks;
mod responses;
mod sampling;
mod thinking;
mod tools;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, LazyLock};

use hyper::StatusCode;
use plimsoll_parsers::Syntax;
use plimsoll_request::{Beams, Request, limits};
use serde::Deserialize;

pub use self::chat::Parsers;
use self::fields::Fields;
pub use self::lookup::{Found, Lookup, look_up};
use self::responses::Settings;
use crate::{ApiError, Config, Limits, Text};

const STOP_STRING_BYTES: usize = 1024;
const COMPLETION_TOKENS_DEFAULT: usize = 16;

/// Fields that we cannot honour yet. Dropping one would give an answer to another question.
const UNSUPPORTED: &[&str] = &[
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
    "thinking_token_budget",
    "truncate_prompt_tokens",
    "web_search_options",
];

/// Fields that a beam search would not apply.
const NOT_WITH_BEAMS: &[&str] = &["allowed_token_ids", "bad_words", "logit_bias", "stop"];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Route {
    Chat,
    Completion,
    /// OpenAI's newer API.
    Responses,
    /// Anthropic's.
    Messages,
}

pub struct Job {
    /// At least one.
    pub prompts: Vec<Prompt>,
    /// Whether the user chose the seed. If not, each prompt gets its own.
    pub seeded: bool,
    /// Continuations of each prompt.
    pub n: usize,
    pub stops: Stops,
    pub syntax: Arc<Syntax>,
    pub format: Format,
}

pub struct Prompt {
    pub request: Request,
    /// What the user wrote, where it is to be echoed.
    pub text: Option<String>,
}

/// How tokens become text, and where that text ends.
pub struct Stops {
    pub strings: Vec<String>,
    /// Keep the stop string, or the stop token's text.
    pub include: bool,
    pub skip_special_tokens: bool,
}

/// What the reply shows.
pub struct Format {
    pub route: Route,
    pub stream: bool,
    pub usage_at_end: bool,
    pub usage_in_chunks: bool,
    pub echo: bool,
    pub logprobs: Option<u32>,
    pub prompt_logprobs: Option<u32>,
    pub token_ids: bool,
    pub tokens_as_ids: bool,
    pub reasoning: bool,
    /// Calls after the first.
    pub parallel_calls: bool,
    pub settings: Settings,
}

pub fn parse(route: Route, body: &[u8], text: &Text, config: &Config) -> Result<Job, ApiError> {
    let fields = Fields::parse(body, &config.limits)?;
    check_named_model(&fields, config)?;
    match route {
        Route::Chat | Route::Completion => job(route, &fields, text, config),
        Route::Responses => responses::translate(&fields)
            .and_then(|(chat, settings)| {
                let job = job(route, &chat.apply(fields), text, config)?;
                Ok(Job { format: Format { settings, ..job.format }, ..job })
            })
            .map_err(|error| error.renamed(responses::NAMES)),
        Route::Messages => anthropic::translate(&fields)
            .and_then(|chat| job(route, &chat.apply(fields), text, config))
            .map_err(|error| error.renamed(anthropic::NAMES)),
    }
}

fn job(route: Route, fields: &Fields, text: &Text, config: &Config) -> Result<Job, ApiError> {
    let limits = &config.limits;
    let n = fields.count("n", 1, limits.caps.choices)?.unwrap_or(1);
    refuse_unsupported(fields, route, n)?;
    let (mut format, stops, beams) =
        (format(fields, route, limits)?, stops(fields, limits)?, beams(fields, n, limits)?);
    let sampling = Arc::new(sampling::parse(fields, text, limits.vocab)?);
    let mut constraint = constraint::parse(fields)?;
    let (inputs, mut syntax) = if route == Route::Completion {
        (prompt::completions(fields, text, limits)?, Syntax::default())
    } else {
        let chat = chat::parse(fields, text, config, &mut constraint)?;
        format.parallel_calls = chat.parallel_calls;
        (vec![chat.input], chat.syntax)
    };
    let (choices_max, cache_salt) = (limits.caps.choices, cache_salt(fields)?);
    if inputs.len() * n as usize > choices_max {
        return Err(ApiError::field("prompt", format_args!("times `n` is over {choices_max} choices; send fewer")));
    }
    let prompts = inputs.into_iter().map(|input| {
        let max_tokens = max_tokens(fields, &format, text, limits, input.tokens.len())?;
        if sampling.min_tokens > max_tokens {
            return Err(ApiError::field("min_tokens", format_args!("must not exceed `max_tokens`, {max_tokens}")));
        }
        let request = Request {
            prompt: input.tokens,
            max_tokens,
            choices: n,
            sampling: sampling.clone(),
            logprobs: format.logprobs,
            prompt_logprobs: format.prompt_logprobs.max(format.logprobs.filter(|_| format.echo)),
            beams,
            grammar: None,
            cache_salt,
        };
        Ok(Prompt { request, text: input.text.filter(|_| format.echo) })
    });
    let prompts: Vec<_> = prompts.collect::<Result<_, _>>()?;
    syntax.call_bytes_max = chat::call_bytes_max(prompts[0].request.max_tokens);
    let mut job =
        Job { prompts, seeded: fields.raw("seed").is_some(), n: n as usize, stops, syntax: syntax.into(), format };
    if let Some(constraint) = constraint {
        job.constrain(constraint, text, limits)?;
    }
    Ok(job)
}

pub fn check_model(model: &str, config: &Config) -> Result<(), ApiError> {
    if config.served_names.iter().any(|name| name == model) {
        return Ok(());
    }
    let error = ApiError::field("model", format_args!("must be one of {:?}, not {model:?}", config.served_names));
    Err(error.with_status(StatusCode::NOT_FOUND).with_code("model_not_found"))
}

fn check_named_model(fields: &Fields, config: &Config) -> Result<(), ApiError> {
    let model = fields.get::<String>("model")?.filter(|model| !model.is_empty());
    model.map_or(Ok(()), |model| check_model(&model, config))
}

fn refuse_unsupported(fields: &Fields, route: Route, n: u32) -> Result<(), ApiError> {
    let forces_call = |name| fields.raw(name).is_some_and(|json| !matches!(json, "\"none\"" | "\"auto\""));
    let partly_supported = [
        ("tools", route == Route::Completion && fields.is_set("tools")),
        ("tool_choice", route == Route::Completion && forces_call("tool_choice")),
        ("function_call", forces_call("function_call")),
        ("modalities", fields.strings("modalities")?.iter().any(|modality| modality != "text")),
        ("best_of", fields.get::<u32>("best_of")?.is_some_and(|best_of| best_of > n)),
        ("echo", route != Route::Completion && fields.is_set("echo")),
    ];
    let asked = UNSUPPORTED.iter().map(|&name| (name, fields.is_set(name))).chain(partly_supported);
    refuse_first(asked, "asks for something that this server does not support yet; leave it out")
}

fn refuse_first(mut asked: impl Iterator<Item = (&'static str, bool)>, complaint: &str) -> Result<(), ApiError> {
    asked.find(|&(_, asked)| asked).map_or(Ok(()), |(name, _)| Err(ApiError::field(name, complaint)))
}

/// The hash has a secret key, so that nobody can compose a salt that lands on another's.
fn cache_salt(fields: &Fields) -> Result<u64, ApiError> {
    static SECRET: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    match fields.get::<String>("cache_salt")? {
        Some(salt) if salt.is_empty() => Err(ApiError::field("cache_salt", "must not be empty; or leave it out")),
        salt => Ok(salt.map_or(0, |salt| SECRET.hash_one(salt))),
    }
}

fn format(fields: &Fields, route: Route, limits: &Limits) -> Result<Format, ApiError> {
    #[derive(Default, Deserialize)]
    struct StreamOptions {
        include_usage: Option<bool>,
        continuous_usage_stats: Option<bool>,
    }
    let alternatives = |name| fields.count(name, 0, limits.caps.logprobs);
    let logprobs = match route {
        Route::Completion => alternatives("logprobs")?,
        _ => match (fields.flag("logprobs", false)?, alternatives("top_logprobs")?) {
            (true, top) => top.or(Some(0)),
            (false, None | Some(0)) => None,
            (false, Some(_)) => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
        },
    };
    let (stream, prompt_logprobs) = (fields.flag("stream", false)?, alternatives("prompt_logprobs")?);
    if stream && prompt_logprobs.is_some() {
        return Err(ApiError::field("prompt_logprobs", "cannot be streamed; leave out `stream`"));
    }
    let options: StreamOptions = fields.get("stream_options")?.unwrap_or_default();
    let usage_at_end = options.include_usage == Some(true);
    Ok(Format {
        route,
        stream,
        usage_at_end,
        usage_in_chunks: usage_at_end && options.continuous_usage_stats == Some(true),
        echo: fields.flag("echo", false)?,
        logprobs,
        prompt_logprobs,
        token_ids: fields.flag("return_token_ids", false)?,
        tokens_as_ids: fields.flag("return_tokens_as_token_ids", false)?,
        reasoning: fields.flag("include_reasoning", true)?,
        parallel_calls: true,
        settings: Settings::default(),
    })
}

fn stops(fields: &Fields, limits: &Limits) -> Result<Stops, ApiError> {
    let mut strings = fields.strings("stop")?;
    strings.retain(|stop| !stop.is_empty());
    let count_max = limits.caps.stop_strings;
    if strings.len() > count_max || strings.iter().any(|stop| stop.len() > STOP_STRING_BYTES) {
        let complaint = format!("may have at most {count_max} strings, of at most {STOP_STRING_BYTES} bytes each");
        return Err(ApiError::field("stop", complaint));
    }
    strings.shrink_to_fit();
    Ok(Stops {
        strings,
        include: fields.flag("include_stop_str_in_output", false)?,
        skip_special_tokens: fields.flag("skip_special_tokens", true)?,
    })
}

fn beams(fields: &Fields, width: u32, limits: &Limits) -> Result<Option<Beams>, ApiError> {
    if !fields.flag("use_beam_search", false)? {
        return Ok(None);
    }
    let width_max = limits::BEAM_WIDTH.min(limits.max_num_seqs);
    if width as usize > width_max {
        let limit = format!("{width_max} (the lesser of {} and --max-num-seqs)", limits::BEAM_WIDTH);
        return Err(ApiError::field("n", format_args!("is the beam width, whose limit is {limit}; lower it")));
    }
    let neutral = [("min_tokens", 0.), ("presence_penalty", 0.), ("frequency_penalty", 0.), ("repetition_penalty", 1.)];
    let changed = neutral.map(|(name, value)| (name, matches!(fields.get::<f64>(name), Ok(Some(it)) if it != value)));
    let asked = NOT_WITH_BEAMS.iter().map(|&name| (name, fields.is_set(name))).chain(changed);
    refuse_first(asked, "does not apply to a beam search; leave out one of the two")?;
    Ok(Some(Beams { length_penalty: fields.within("length_penalty", -100.0..=100.0)?.unwrap_or(1.0) }))
}

fn max_tokens(fields: &Fields, format: &Format, text: &Text, limits: &Limits, prompt: usize) -> Result<u32, ApiError> {
    let least = u32::from(!format.echo && format.prompt_logprobs.is_none());
    let name = if fields.raw("max_completion_tokens").is_some() { "max_completion_tokens" } else { "max_tokens" };
    let room = limits.max_model_len - prompt;
    let wanted = fields.count(name, least, usize::MAX)?.map_or_else(
        || match format.route {
            Route::Completion => COMPLETION_TOKENS_DEFAULT.min(room).max(1),
            _ => {
                let default = text.defaults.get("max_new_tokens").and_then(|tokens| tokens.as_u64());
                default.map_or(room, |tokens| room.min(tokens as usize)).max(1)
            }
        },
        |tokens| tokens as usize,
    );
    // Anthropic's clients must name a limit, and name the largest that they know.
    let wanted = if format.route == Route::Messages { wanted.min(room.max(1)) } else { wanted };
    let wanted = wanted.min(text.answer_tokens_max);
    if wanted > room {
        let fault = format!("the prompt has {prompt} and the answer may have {wanted}; shorten it or lower `{name}`");
        return Err(ApiError::too_long(limits.max_model_len, fault));
    }
    Ok(wanted as u32)
}

//! Completions and chat completions, whole or in chunks. They differ only in their choices.

use std::cell::Cell;
use std::ops::Range;

use plimsoll_request::Logprobs;
use schemars::JsonSchema;
use serde::Serialize;

use super::body::{Out, new_id};
use super::deferred::{Deferred, Holes, parts};
use super::logprobs::{PromptLogprobs, Speller, TextLogprobs};
use super::tokens::decoded;
use crate::ApiError;
use crate::generation::{Change, End, Generation, SectionKind};
use crate::parse::Api;
use crate::state::unix_seconds;

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "CompletionOf{C}")]
pub struct Completion<C> {
    #[serde(flatten)]
    head: Head,
    choices: Deferred<Vec<C>>,
    #[serde(flatten)]
    prompt: PromptDetails,
    /// In a stream, it is there only if it was asked for, and null until the last chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Option<CompletionUsage>>,
}

#[derive(Clone, Serialize, JsonSchema)]
struct Head {
    id: String,
    object: &'static str,
    created: u64,
    model: String,
}

/// A completion has these in each choice, and a chat beside its choices.
#[derive(Default, Serialize, JsonSchema)]
struct PromptDetails {
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Deferred<Vec<u32>>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_logprobs: Option<Deferred<Vec<Option<PromptLogprobs>>>>,
}

#[derive(Serialize, JsonSchema)]
struct CompletionUsage {
    prompt_tokens: usize,
    completion_tokens: usize,
    total_tokens: usize,
    prompt_tokens_details: PromptTokens,
}

#[derive(Serialize, JsonSchema)]
struct PromptTokens {
    cached_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct TextChoice {
    #[serde(flatten)]
    progress: ChoiceStatus,
    text: Deferred<String>,
    logprobs: Option<TextLogprobs>,
    #[serde(flatten)]
    prompt: PromptDetails,
}

/// What both kinds of choice have.
#[derive(Serialize, JsonSchema)]
pub struct ChoiceStatus {
    index: usize,
    /// `stop`, `length` or `tool_calls`.
    finish_reason: Option<&'static str>,
    stop_reason: Option<StopReason>,
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Deferred<Vec<u32>>>,
}

/// The stop string or token that the request gave. The model's own end of text is no reason.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum StopReason {
    String(String),
    Token(u32),
}

pub trait Choice: Serialize + 'static {
    fn new<'a>(part: &Excerpt<'a>, holes: &Holes<'a>) -> Self;
}

/// A stretch of one choice. The stretch that starts the output also carries what is shown of the prompt.
#[derive(Clone)]
pub struct Excerpt<'a> {
    pub generation: &'a Generation,
    pub choice: usize,
    tokens: Range<usize>,
    /// `None` for the whole choice, which is read again as it is written.
    pub changes: Option<&'a [Change]>,
    end: Option<End>,
    /// The characters in the choice's tokens so far.
    text_offset: &'a Cell<usize>,
}

pub async fn write_whole<C: Choice>(generation: Generation, out: Out) {
    let (generation, offsets) = (&generation, vec![Cell::new(0); generation.choices()]);
    let parts = offsets.iter().enumerate().map(|(choice, text_offset)| {
        let cursor = generation.cursor(choice);
        Excerpt { generation, choice, tokens: 0..cursor.tally.tokens, changes: None, end: cursor.end, text_offset }
    });
    let usage = Some(Some(CompletionUsage::new(generation)));
    out.json(|holes| Completion::<C>::new(Head::new(generation), parts, usage, holes)).await;
}

pub async fn write_stream<C: Choice>(mut generation: Generation, out: Out) {
    if let Err(error) = write_chunks::<C>(&mut generation, &out).await {
        out.event(None, |_| error.to_json()).await;
    }
    out.raw("data: [DONE]\n\n");
}

async fn write_chunks<C: Choice>(generation: &mut Generation, out: &Out) -> Result<(), ApiError> {
    let (head, offsets) = (Head::new(generation), vec![Cell::new(0); generation.choices()]);
    while let Some(step) = generation.next().await? {
        let (format, choice) = (&generation.job.format, step.choice);
        let shows_tokens = (format.token_ids || format.logprobs.is_some()) && !step.tokens.is_empty();
        let (changes, text_offset) = (Some(&step.changes[..]), &offsets[choice]);
        let part = Excerpt { generation, choice, tokens: step.tokens, changes, end: step.end, text_offset };
        if part.is_first() || shows_tokens || part.end.is_some() || step.changes.iter().any(Change::is_visible) {
            let usage = format.usage_at_end.then(|| format.usage_in_chunks.then(|| CompletionUsage::new(generation)));
            out.event(None, |holes| Completion::<C>::new(head.clone(), [part].into_iter(), usage, holes)).await;
        }
    }
    if generation.job.format.usage_at_end {
        let usage = Some(Some(CompletionUsage::new(generation)));
        out.event(None, |holes| Completion::<C>::new(head, [].into_iter(), usage, holes)).await;
    }
    Ok(())
}

impl<C: Choice> Completion<C> {
    fn new<'a>(
        head: Head,
        parts: impl Iterator<Item = Excerpt<'a>> + 'a,
        usage: Option<Option<CompletionUsage>>,
        holes: &Holes<'a>,
    ) -> Self {
        let mut parts = parts.peekable();
        let first = parts.peek().filter(|part| part.choice == 0 && part.generation.job.format.route == Api::Chat);
        let prompt = first.map(|part| part.prompt_details(holes)).unwrap_or_default();
        Self { head, choices: holes.nested(parts, |part, holes| Some(C::new(&part, holes))), prompt, usage }
    }
}

impl Head {
    fn new(generation: &Generation) -> Self {
        let (prefix, object) = match generation.job.format.route {
            Api::Completion => ("cmpl-", "text_completion"),
            _ if generation.job.format.stream => ("chatcmpl-", "chat.completion.chunk"),
            _ => ("chatcmpl-", "chat.completion"),
        };
        Self { id: new_id(prefix), object, created: unix_seconds(), model: generation.model_name().into() }
    }
}

impl CompletionUsage {
    fn new(generation: &Generation) -> Self {
        let usage = generation.usage();
        Self {
            prompt_tokens: usage.prompt_tokens,
            completion_tokens: usage.completion_tokens,
            total_tokens: usage.prompt_tokens + usage.completion_tokens,
            prompt_tokens_details: PromptTokens { cached_tokens: usage.cached_tokens },
        }
    }
}

impl Choice for TextChoice {
    fn new<'a>(part: &Excerpt<'a>, holes: &Holes<'a>) -> Self {
        let (generation, prompt) = (part.generation, part.generation.prompt(part.choice));
        let echoes = generation.job.format.echo && part.is_first();
        let (text, tokens) = match &prompt.text {
            _ if !echoes => ("", &[][..]),
            Some(text) => (text.as_str(), &[][..]),
            None => ("", &prompt.request.prompt[..]),
        };
        let echo = parts(text).map(String::from).chain(decoded(tokens, &generation.model.text.spellings));
        let positions = || part.prompt().take(if echoes { usize::MAX } else { 0 }).chain(part.output());
        Self {
            progress: part.progress(holes),
            text: holes.text(echo.chain(part.text(SectionKind::Content))),
            logprobs: part.speller().map(|speller| TextLogprobs::new(speller, positions, part.text_offset, holes)),
            prompt: part.prompt_details(holes),
        }
    }
}

impl<'a> Excerpt<'a> {
    pub fn is_first(&self) -> bool {
        self.tokens.start == 0
    }

    pub fn progress(&self, holes: &Holes<'a>) -> ChoiceStatus {
        let Generation { job, model, .. } = self.generation;
        let (finish_reason, stop_reason) = match self.end {
            None => (None, None),
            Some(End::Length) => (Some("length"), None),
            Some(End::Calls) => (Some("tool_calls"), None),
            Some(End::Token(token)) if model.text.eos_tokens.contains(&token) => (Some("stop"), None),
            Some(End::Token(token)) => (Some("stop"), Some(StopReason::Token(token))),
            Some(End::String(index)) => (Some("stop"), Some(StopReason::String(job.stops.strings[index].clone()))),
        };
        let token_ids = job.format.token_ids.then(|| holes.list(self.output().map(|(token, _)| token)));
        ChoiceStatus { index: self.choice, finish_reason, stop_reason, token_ids }
    }

    /// The reasoning, or the content.
    pub fn text(&self, kind: SectionKind) -> impl Iterator<Item = String> + use<'a> {
        let streamed = self.changes.unwrap_or_default().iter().filter(move |change| change.kind == kind);
        let whole = self.changes.is_none().then(|| self.generation.text(self.choice, kind));
        streamed.cloned().map(Change::into_text).chain(whole.into_iter().flatten())
    }

    pub fn output(&self) -> impl Iterator<Item = (u32, Option<Logprobs>)> + use<'a> {
        let Self { generation, choice, .. } = *self;
        self.tokens.clone().map(move |position| generation.output_token(choice, position))
    }

    /// For the output's logprobs, if they were asked for.
    pub fn speller(&self) -> Option<Speller<'a>> {
        self.generation.job.format.logprobs.map(|width| Speller::new(self.generation, width))
    }

    fn prompt(&self) -> impl Iterator<Item = (u32, Option<Logprobs>)> + use<'a> {
        let Self { generation, choice, .. } = *self;
        (0..generation.prompt(choice).request.prompt.len()).map(move |at| generation.prompt_token(choice, at))
    }

    fn prompt_details(&self, holes: &Holes<'a>) -> PromptDetails {
        let format = &self.generation.job.format;
        let logprobs = |speller: Speller<'a>| {
            holes.list(self.prompt().map(move |(token, scores)| Some(speller.prompt_entry(token, &scores?))))
        };
        let shows_ids = format.token_ids && self.is_first();
        PromptDetails {
            prompt_token_ids: shows_ids.then(|| holes.list(self.prompt().map(|(token, _)| token))),
            prompt_logprobs: format.prompt_logprobs.map(|width| logprobs(Speller::new(self.generation, width))),
        }
    }
}

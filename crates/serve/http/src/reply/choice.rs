//! One element of `choices`, in a whole reply or in a chunk.

use std::borrow::Cow;
use std::ops::Range;

use plimsoll_parsers::Piece;
use plimsoll_request::Logprobs;
use serde_json::{Value, json};

use super::body::Out;
use super::logprobs::Speller;
use super::message::write_members;
use super::tokens::write_decoded;
use crate::generation::{Cursor, End, Generation, Step};
use crate::parse::{Format, Route};

/// A stretch of one choice. The stretch that starts the output also carries what is shown of the prompt.
pub struct Part<'a> {
    generation: &'a Generation,
    format: &'a Format,
    choice: usize,
    tokens: Range<usize>,
    /// `None` for the whole text, which is decoded again as it is written.
    pieces: Option<&'a [Piece]>,
    end: Option<End>,
}

impl<'a> Part<'a> {
    pub fn whole(generation: &'a Generation, choice: usize) -> Self {
        let &Cursor { tokens, end, .. } = generation.cursor(choice);
        Self { generation, format: &generation.job.format, choice, tokens: 0..tokens, pieces: None, end }
    }

    pub fn step(generation: &'a Generation, step: &'a Step) -> Self {
        Self { tokens: step.tokens.clone(), pieces: Some(&step.pieces), ..Self::whole(generation, step.choice) }
    }

    pub fn is_blank(&self) -> bool {
        let shows_tokens = self.format.token_ids || self.format.logprobs.is_some();
        self.pieces == Some(&[]) && self.end.is_none() && !self.is_first() && !shows_tokens
    }

    /// `text_offset` counts the characters in the choice's tokens so far.
    pub async fn write(&self, out: &Out, text_offset: &mut usize) {
        out.raw("{\"index\":");
        out.value(self.choice);
        if self.format.route == Route::Completion {
            self.write_text(out).await;
        } else {
            self.write_message(out).await;
        }

        out.key("logprobs");
        self.write_logprobs(out, text_offset).await;
        out.member("finish_reason", self.finish_reason());
        out.member("stop_reason", self.stop_reason());
        if self.format.token_ids {
            out.key("token_ids");
            out.list(self.output().map(|(token, _)| token)).await;
        }
        if self.format.route == Route::Completion {
            self.write_prompt_members(out).await;
        }
        out.raw("}");
        out.pause().await;
    }

    /// A completion has these in each choice, and a chat beside its choices.
    pub async fn write_prompt_members(&self, out: &Out) {
        if self.format.token_ids && self.is_first() {
            out.key("prompt_token_ids");
            out.list(self.generation.prompt(self.choice).request.prompt.iter()).await;
        }
        if let Some(width) = self.format.prompt_logprobs {
            let speller = self.speller(width);
            out.key("prompt_logprobs");
            out.list(self.prompt().map(|(token, scores)| Some(speller.prompt_entry(token, &scores?)))).await;
        }
    }

    async fn write_text(&self, out: &Out) {
        out.raw(",\"text\":\"");
        let prompt = self.generation.prompt(self.choice);
        match &prompt.text {
            _ if !self.echoes() => {}
            Some(text) => out.string_part(text).await,
            None => write_decoded(out, &prompt.request.prompt, &self.generation.state.text.spellings).await,
        }
        for piece in self.pieces() {
            out.string_part(piece.text()).await;
        }
        out.raw("\"");
    }

    async fn write_message(&self, out: &Out) {
        out.key(if self.format.stream { "delta" } else { "message" });
        out.raw(if self.is_first() { r#"{"role":"assistant","# } else { "{" });
        let first_call = self.pieces.map(|pieces| {
            self.generation.reader(self.choice).calls - pieces.iter().filter(|it| matches!(it, Piece::Call(_))).count()
        });
        write_members(out, || self.pieces(), first_call).await;
        out.raw("}");
    }

    async fn write_logprobs(&self, out: &Out, text_offset: &mut usize) {
        let Some(width) = self.format.logprobs else { return out.raw("null") };
        let speller = self.speller(width);
        if self.format.route == Route::Chat {
            out.raw("{\"content\":");
            out.list(self.output().map(|(token, scores)| Some(speller.chat_entry(token, &scores?)))).await;
            return out.raw("}");
        }
        let echoed = if self.echoes() { usize::MAX } else { 0 };
        let positions = || self.prompt().take(echoed).chain(self.output());
        out.raw("{\"tokens\":");
        out.list(positions().map(|(token, _)| speller.name(token))).await;
        out.key("token_logprobs");
        out.list(positions().map(|(_, scores)| Some(Speller::finite(scores?.logprob)))).await;
        out.key("top_logprobs");
        out.list(positions().map(|(token, scores)| Some(speller.completion_entry(token, &scores?)))).await;
        out.key("text_offset");
        let advance = |(token, _)| std::mem::replace(text_offset, *text_offset + speller.characters(token));
        out.list(positions().map(advance)).await;
        out.raw("}");
    }

    fn finish_reason(&self) -> Option<&'static str> {
        self.end.map(|end| match end {
            End::Length => "length",
            _ if self.generation.reader(self.choice).calls > 0 => "tool_calls",
            _ => "stop",
        })
    }

    /// The stop string or token that the user gave. The model's own end of text is no reason.
    fn stop_reason(&self) -> Value {
        match self.end {
            Some(End::String(index)) => json!(self.generation.job.stops.strings[index]),
            Some(End::Token(token)) if !self.generation.state.text.eos_tokens.contains(&token) => json!(token),
            _ => Value::Null,
        }
    }

    fn is_first(&self) -> bool {
        self.tokens.start == 0
    }

    fn echoes(&self) -> bool {
        self.format.echo && self.is_first()
    }

    fn pieces(&self) -> impl Iterator<Item = Cow<'a, Piece>> {
        let replayed = self.pieces.is_none().then(|| self.generation.replay(self.choice).map(Cow::Owned));
        self.pieces.unwrap_or_default().iter().map(Cow::Borrowed).chain(replayed.into_iter().flatten())
    }

    fn prompt(&self) -> impl Iterator<Item = (u32, Option<Logprobs>)> {
        let tokens = self.generation.prompt(self.choice).request.prompt.len();
        (0..tokens).map(|position| self.generation.prompt_token(self.choice, position))
    }

    fn output(&self) -> impl Iterator<Item = (u32, Option<Logprobs>)> {
        self.tokens.clone().map(|position| self.generation.output_token(self.choice, position))
    }

    fn speller(&self, width: u32) -> Speller<'a> {
        let spellings = &self.generation.state.text.spellings;
        Speller { spellings, as_ids: self.format.tokens_as_ids, width: width as usize }
    }
}

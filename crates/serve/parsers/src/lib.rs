//! Reasoning and tool calls, read from a model's text as it comes.
//!
//! Text passes two stages: `reasoning` takes out the thoughts, and `calls` finds the calls in the rest. Both move one
//! character at a time, so how the text was cut into pieces cannot matter. A call is held until it is known to be well
//! formed. One that is not, or that outgrows its limit, comes back as content.

mod calls;
mod deepseek;
mod format;
mod gemma;
pub mod harmony;
mod json;
mod reasoning;
mod scanner;
mod tool;
mod xml;

use std::sync::Arc;

use self::calls::Finder;
pub use self::format::{Calls, ReasoningFormat, ToolFormat};
use self::reasoning::{Channel, Splitter};
pub use self::tool::Tool;

/// The state of both stages, and the few pieces that one token can complete.
const FIXED_BYTES: usize = 2048;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    Call(Call),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub name: String,
    /// A JSON object.
    pub arguments: String,
}

/// What to look for in an answer. By default, all is content.
#[derive(Debug, Default)]
pub struct Syntax {
    pub reasoning: Option<ReasoningFormat>,
    /// The prompt has opened the reasoning already.
    pub starts_in_reasoning: bool,
    pub calls: Option<Calls>,
    pub tools: Vec<Tool>,
    pub call_bytes_max: usize,
}

/// Reads one answer.
pub struct Parser {
    syntax: Arc<Syntax>,
    splitter: Splitter,
    finder: Finder,
}

impl Piece {
    /// The text, or a call's arguments.
    pub fn text(&self) -> &str {
        match self {
            Self::Reasoning(text) | Self::Content(text) | Self::Call(Call { arguments: text, .. }) => text,
        }
    }
}

impl Syntax {
    /// Whether the parser needs to see this token, although special tokens are hidden from users.
    pub fn is_marker(&self, token: &[u8]) -> bool {
        let reasoning = self.reasoning.map_or(&[][..], ReasoningFormat::markers);
        let calls = self.calls.iter().flat_map(|calls| calls.markers());
        reasoning.iter().copied().chain(calls).any(|marker| marker.as_bytes() == token)
    }

    /// The most that one parser and its latest pieces hold, beyond the text just pushed.
    pub fn parser_bytes(&self) -> usize {
        match (self.reasoning, self.calls) {
            (None, None) => 0,
            (_, None) => FIXED_BYTES,
            // A string that grows may have twice the room that it needs.
            (_, Some(_)) => FIXED_BYTES + 2 * self.call_bytes_max,
        }
    }

    pub fn heap_bytes(&self) -> usize {
        self.tools.iter().map(Tool::bytes).sum()
    }
}

impl Parser {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        Self { splitter: Splitter::new(&syntax), finder: Finder::default(), syntax }
    }

    /// Reads more of the answer, and returns what has become certain. With `is_last`, that is all that was held.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Piece> {
        let Self { syntax, splitter, finder } = self;
        let mut out = Output::default();
        let mut route = |channel, text: &str| match (channel, syntax.calls) {
            (Channel::Reasoning, _) => out.reasoning(text),
            (Channel::Answer, None) => out.content(text),
            (Channel::Answer, Some(calls)) => text.chars().for_each(|c| finder.push(c, calls, syntax, &mut out)),
        };
        text.chars().for_each(|c| splitter.push(c, syntax, &mut route));
        if is_last {
            splitter.finish(&mut route);
            finder.finish(&mut out);
        }
        out.0
    }
}

/// Pieces, of which none is empty and no two texts in a row are of one kind.
#[derive(Default)]
struct Output(Vec<Piece>);

impl Output {
    fn reasoning(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Piece::Reasoning(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(Piece::Reasoning(text.into())),
        }
    }

    fn content(&mut self, text: &str) {
        match self.0.last_mut() {
            Some(Piece::Content(last)) => last.push_str(text),
            _ if text.is_empty() => {}
            _ => self.0.push(Piece::Content(text.into())),
        }
    }
}

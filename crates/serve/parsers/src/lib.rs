//! Reasoning and tool calls, read from a model's text as it comes.
//!
//! Text passes two stages: `reasoning` takes out the thoughts, and `calls` finds the calls. Both move one character at
//! a time, so how the text was cut into pieces cannot matter. Neither holds a call: its arguments are given out as they
//! are read. Where the parser must know what comes later, such as a name after the arguments, it asks to be shown the
//! text twice. Its memory is therefore small and fixed.

mod argument;
mod calls;
pub mod deepseek;
mod envelope;
mod format;
pub mod gemma;
pub mod harmony;
mod json;
pub mod kimi;
mod lead;
pub mod markers;
mod output;
pub mod python;
mod reasoning;
mod scanner;
mod syntax;
pub mod tags;
mod tool;
mod xml;

pub use self::argument::Argument;
pub use self::calls::Ending;
use self::calls::Finder;
pub use self::format::{Calls, ReasoningFormat, ToolFormat};
pub use self::output::Piece;
use self::reasoning::Splitter;
pub use self::syntax::Syntax;
pub use self::tool::Tool;

/// The most heap that each stage holds, and the most text that the two can release at once.
const SPLITTER_BYTES: usize = 1024;
const FINDER_BYTES: usize = 1792;
const HELD_BYTES: usize = 384;

/// Reads one answer.
#[derive(Clone)]
pub struct Parser {
    stages: Stages,
    scout: Option<Box<Stages>>,
}

#[derive(Clone)]
struct Stages {
    splitter: Splitter,
    finder: Finder,
}

impl Syntax {
    /// The most heap that one parser holds between two pushes, if no text that it is given is over `text_bytes`.
    pub fn parser_bytes(&self, text_bytes: usize) -> usize {
        let splitter = if self.reasoning.is_some() { SPLITTER_BYTES } else { 0 };
        match self.calls {
            None => splitter,
            // A scout is a second parser, beside a first that waits between two calls with the rest of its text.
            Some(_) => 2 * (splitter + 2 * text_bytes) + FINDER_BYTES + size_of::<Stages>() + HELD_BYTES,
        }
    }

    /// The most heap that the pieces of one push take.
    pub fn pieces_bytes(&self, text_bytes: usize) -> usize {
        // A string that grows may have twice the room that it needs, and JSON spells a character in up to six bytes.
        2 * (text_bytes + HELD_BYTES) * if self.calls.is_some() { 6 } else { 1 }
    }
}

impl Parser {
    pub fn new(syntax: &Syntax) -> Self {
        Self { stages: Stages { splitter: Splitter::new(syntax), finder: Finder::default() }, scout: None }
    }

    /// Reads more of the answer, and returns what has become certain. With an `ending`, that is all that was left.
    /// The parser must not be waiting.
    pub fn push(&mut self, text: &str, ending: Option<Ending>, syntax: &Syntax) -> Vec<Piece> {
        debug_assert!(!self.is_waiting());
        self.stages.push(text, ending, syntax);
        let mut scout = self.scout.take();
        while self.stages.finder.is_waiting() {
            let ahead = scout.take().unwrap_or_else(|| self.stages.scout(syntax));
            let Some(verdict) = ahead.finder.verdict() else {
                self.scout = Some(ahead);
                break;
            };
            self.stages.finder.learn(verdict.clone());
            self.stages.run(syntax);
        }
        std::mem::take(&mut self.stages.finder.out.pieces)
    }

    /// Whether it must [`peek`](Self::peek) at what follows the text that it has read, before it can read on.
    pub fn is_waiting(&self) -> bool {
        self.scout.as_ref().is_some_and(|scout| scout.finder.verdict().is_none())
    }

    /// Looks at more of the answer. Once the parser no longer waits, all that it has looked at must be pushed.
    pub fn peek(&mut self, text: &str, ending: Option<Ending>, syntax: &Syntax) {
        if let Some(scout) = &mut self.scout {
            scout.push(text, ending, syntax);
        }
    }
}

impl Stages {
    fn push(&mut self, text: &str, ending: Option<Ending>, syntax: &Syntax) {
        let Self { splitter, finder } = self;
        finder.ending = ending;
        let mut route = |channel, text: &str| match syntax.calls {
            Some(_) => finder.enqueue(channel, text),
            None => finder.out.text(channel, text),
        };
        for c in text.chars() {
            splitter.push(c, syntax, &mut route);
        }
        if ending.is_some() {
            splitter.finish(&mut route);
        }
        self.run(syntax);
    }

    fn run(&mut self, syntax: &Syntax) {
        if let Some(calls) = syntax.calls {
            self.finder.run(calls, syntax);
        }
    }

    fn scout(&self, syntax: &Syntax) -> Box<Self> {
        let mut scout = Box::new(self.clone());
        scout.finder.start_scouting();
        scout.run(syntax);
        scout
    }
}

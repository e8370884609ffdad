//! One choice's tokens, read as sections of reasoning, content and calls, up to where the choice ends.

use std::ops::Range;

use plimsoll_parsers::{Argument, Ending, Parser, Piece};
use plimsoll_request::Request;

use super::stops::{StopScanner, StopSet};
use crate::parse::{Job, ToolKind};
use crate::text::{Spellings, Utf8Stream};

/// Why a choice has ended. Each API only spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Length,
    /// The model has called tools, and waits for their results.
    Calls,
    Token(u32),
    /// The stop string with this index.
    String(usize),
}

/// A choice's progress by one token, or its end.
pub struct Advance {
    pub choice: usize,
    /// Positions in the choice's output.
    pub tokens: Range<usize>,
    pub changes: Vec<Change>,
    pub end: Option<End>,
}

/// An answer is a run of sections. Each starts, gets its text, and ends before the next starts.
#[derive(Clone)]
pub struct Change {
    pub section: usize,
    pub kind: SectionKind,
    pub edit: Edit,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SectionKind {
    Reasoning,
    Content,
    /// Its text is the arguments as JSON, or a custom tool's input. `index` counts the choice's calls.
    Call {
        index: usize,
        tool: ToolKind,
    },
}

#[derive(Clone)]
pub enum Edit {
    /// With the name of a call's tool.
    Start(String),
    Text(String),
    /// A section that broke off has `cut`: for a call, the bytes of the arguments' whole members.
    End {
        cut: Option<usize>,
    },
}

/// All that decides a choice's sections, besides its tokens.
#[derive(Clone, Copy)]
pub struct TextRules<'a> {
    pub job: &'a Job,
    pub request: &'a Request,
    pub raw_stops: &'a StopSet,
    pub content_stops: &'a StopSet,
    pub spellings: &'a Spellings,
}

#[derive(Clone)]
pub struct ChoiceCursor {
    pub choice: usize,
    pub end: Option<End>,
    pub tally: Totals,
    decoder: Detokenizer,
    /// Runs ahead while the parser peeks. The log has the tokens, so no text needs to be kept for it.
    ahead: Option<Detokenizer>,
    parser: Parser,
    stops: StopScanner,
    open: Option<SectionKind>,
    /// Takes a custom tool's input out of the arguments.
    input: Option<Box<Argument>>,
}

/// What a choice has had so far.
#[derive(Clone, Copy, Default)]
pub struct Totals {
    pub tokens: usize,
    /// Tokens that have added to the reasoning's text, shown or not.
    pub reasoning_tokens: usize,
    pub has_reasoning: bool,
    pub has_content: bool,
    pub calls: usize,
    sections: usize,
}

/// From tokens to the text that the model wrote.
#[derive(Clone, Default)]
struct Detokenizer {
    tokens: usize,
    utf8: Utf8Stream,
    stops: StopScanner,
}

impl ChoiceCursor {
    pub fn new(choice: usize, job: &Job) -> Self {
        Self {
            choice,
            end: None,
            tally: Totals::default(),
            decoder: Detokenizer::default(),
            ahead: None,
            parser: Parser::new(&job.syntax),
            stops: StopScanner::default(),
            open: None,
            input: None,
        }
    }

    /// The position of the token that it takes next.
    pub fn position(&self) -> usize {
        self.ahead.as_ref().unwrap_or(&self.decoder).tokens
    }

    /// Takes that token, or `None` if the engine has finished the choice before it.
    pub fn push(&mut self, token: Option<u32>, rules: TextRules) -> Advance {
        let start = self.decoder.tokens;
        let mut changes = Vec::new();
        if let Some(ahead) = &mut self.ahead {
            let (text, end) = ahead.push(token, rules);
            self.parser.peek(&text, end.map(End::ending), &rules.job.syntax);
        } else {
            let (text, end) = self.decoder.push(token, rules);
            let pieces = self.parser.push(&text, end.map(End::ending), &rules.job.syntax);
            self.tally.tokens = self.decoder.tokens;
            self.tally.reasoning_tokens += usize::from(pieces.iter().any(|it| matches!(it, Piece::Reasoning(_))));
            let stop = pieces.into_iter().find_map(|piece| self.take(piece, rules, &mut changes));
            if let Some(end) = stop.or(end) {
                self.finish(end, &mut changes);
                // A replay takes over its memory.
                self.parser = Parser::new(&rules.job.syntax);
            }
        }
        self.ahead = self.parser.is_waiting().then(|| self.ahead.take().unwrap_or_else(|| self.decoder.clone()));
        Advance { choice: self.choice, tokens: start..self.decoder.tokens, changes, end: self.end }
    }

    /// Returns the choice's end, if this piece brings it.
    fn take(&mut self, piece: Piece, rules: TextRules, changes: &mut Vec<Change>) -> Option<End> {
        let TextRules { job, .. } = rules;
        if !matches!(piece, Piece::Content(_)) {
            self.release_content(changes);
        }
        match piece {
            Piece::Reasoning(_) if !job.format.reasoning => {}
            Piece::Reasoning(text) => self.add_text(SectionKind::Reasoning, text, changes),
            Piece::Content(text) => {
                let may_stop = self.decoder.may_stop(rules);
                let (text, stop) = self.stops.push(&text, rules.content_stops, &job.stops, may_stop);
                self.add_text(SectionKind::Content, text, changes);
                return stop.map(End::String);
            }
            // The model is stopped, rather than left to write calls that nobody gets.
            Piece::Call(_) if self.tally.calls > 0 && !job.format.parallel_calls => return Some(End::Calls),
            Piece::Call(name) => {
                let tool = job.format.settings.tool_kind(&name);
                self.input = (tool == ToolKind::Custom).then(|| Argument::text().into());
                self.start(SectionKind::Call { index: self.tally.calls, tool }, name, changes);
                self.tally.calls += 1;
            }
            Piece::Arguments(json) => {
                let text = self.input.as_mut().map(|input| input.push(&json)).unwrap_or(json);
                self.add_text(self.open?, text, changes);
            }
            Piece::CallEnd { cut } => self.close(cut, changes),
        }
        None
    }

    fn finish(&mut self, end: End, changes: &mut Vec<Change>) {
        self.release_content(changes);
        self.close((end == End::Length).then_some(0), changes);
        self.end = Some(if end != End::Length && self.tally.calls > 0 { End::Calls } else { end });
    }

    fn release_content(&mut self, changes: &mut Vec<Change>) {
        let held = self.stops.take();
        self.add_text(SectionKind::Content, held, changes);
    }

    fn add_text(&mut self, kind: SectionKind, text: String, changes: &mut Vec<Change>) {
        if text.is_empty() {
            return;
        }
        if self.open != Some(kind) {
            self.start(kind, String::new(), changes);
        }
        changes.push(Change { section: self.tally.sections, kind, edit: Edit::Text(text) });
    }

    fn start(&mut self, kind: SectionKind, name: String, changes: &mut Vec<Change>) {
        self.close(None, changes);
        self.tally.has_reasoning |= kind == SectionKind::Reasoning;
        self.tally.has_content |= kind == SectionKind::Content;
        self.open = Some(kind);
        changes.push(Change { section: self.tally.sections, kind, edit: Edit::Start(name) });
    }

    fn close(&mut self, cut: Option<usize>, changes: &mut Vec<Change>) {
        if let Some(kind) = self.open.take() {
            changes.push(Change { section: self.tally.sections, kind, edit: Edit::End { cut } });
            self.tally.sections += 1;
        }
    }
}

impl Detokenizer {
    /// Returns the text that has become certain, and whether that was all.
    fn push(&mut self, token: Option<u32>, rules: TextRules) -> (String, Option<End>) {
        let TextRules { job, request, spellings, .. } = rules;
        let (mut text, mut end) = (String::new(), Some(End::Length));
        if let Some(token) = token {
            self.tokens += 1;
            let (bytes, is_stop) = (spellings.bytes(token), request.sampling.stop_tokens.contains(&token));
            let is_special = spellings.is_special(token) && !job.syntax.markers().any(|it| it.as_bytes() == bytes);
            if !((is_stop && !job.stops.include) || (is_special && job.stops.skip_special_tokens)) {
                self.utf8.push(bytes, &mut text);
            }
            let is_full = self.tokens == request.max_tokens as usize;
            end = if is_stop { Some(End::Token(token)) } else { end.filter(|_| is_full) };
        }
        if end.is_some() {
            self.utf8.finish(&mut text);
        }
        let (mut text, stop) = self.stops.push(&text, rules.raw_stops, &job.stops, self.may_stop(rules));
        if end.is_some() {
            text += &self.stops.take();
        }
        (text, stop.map(End::String).or(end))
    }

    fn may_stop(&self, rules: TextRules) -> bool {
        self.tokens > rules.request.sampling.min_tokens as usize
    }
}

impl End {
    fn ending(self) -> Ending {
        if self == Self::Length { Ending::Cut } else { Ending::Finished }
    }
}

impl Change {
    /// Whether it shows in an API that has no sections.
    pub fn is_visible(&self) -> bool {
        !matches!(self.edit, Edit::End { .. })
    }

    pub fn into_text(self) -> String {
        if let Edit::Text(text) = self.edit { text } else { String::new() }
    }
}

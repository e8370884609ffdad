//! XML calls. Nothing in them is escaped or typed, so the tool's schema says what a value is.

use serde::de::IgnoredAny;

use crate::json::{self, Done, JsonEvent, Reader};
use crate::output::Output;
use crate::tags::Tags;
use crate::tool::{NAME_BYTES, Tool, Types};

/// The most that is held of tags that may end a value, and of a value whose type is in doubt.
const HELD_BYTES: usize = NAME_BYTES + 64;

/// Reads what is inside a function's tags.
#[derive(Clone, Default)]
pub(crate) struct Parameters {
    /// Text that may be tags.
    tail: String,
    value: Option<Parameter>,
}

#[derive(Clone)]
struct Parameter {
    types: Types,
    form: ValueKind,
    /// A line break after the opening tag is layout.
    is_new: bool,
}

#[derive(Clone)]
enum ValueKind {
    Undecided(String),
    Text,
    Json(Reader),
    /// Past the end of the JSON.
    Closed,
    Broken,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Match {
    No,
    Maybe,
    Yes,
}

impl Parameters {
    pub fn push(&mut self, c: char, tags: &Tags, tool: Option<&Tool>, out: &mut Output) -> Option<Done> {
        self.tail.push(c);
        self.advance(false, tags, tool, out)
    }

    /// The model has moved on, so the tags that are missing are taken as written.
    pub fn finish(&mut self, tags: &Tags, tool: Option<&Tool>, out: &mut Output) -> Done {
        self.advance(true, tags, tool, out).unwrap_or_else(|| self.done(self.tail.is_empty()))
    }

    fn advance(&mut self, is_last: bool, tags: &Tags, tool: Option<&Tool>, out: &mut Output) -> Option<Done> {
        let &Tags { call, call_end, function, function_end, parameter_end, .. } = tags;
        loop {
            if let Some(value) = &mut self.value {
                match ends_value(&self.tail, is_last, tags, tool) {
                    Match::Maybe if self.tail.len() <= HELD_BYTES => return None,
                    Match::Yes if value.finish(out) => self.value = None,
                    Match::Yes => return Some(self.done(false)),
                    _ => value.push(self.tail.remove(0), out),
                }
                continue;
            }
            self.tail.drain(..self.tail.len() - self.tail.trim_start().len());
            if let Some((key, rest)) = tags.key(&self.tail) {
                out.string(JsonEvent::Key, key, Some(JsonEvent::KeyEnd));
                let types = tool.map_or(Types::TEXT, |tool| tool.types(key));
                self.value = Some(Parameter {
                    types,
                    form: ValueKind::Undecided(String::new()),
                    is_new: tags.has_line_breaks(),
                });
                self.tail = rest.into();
            } else if let Some(rest) = self.tail.strip_prefix(parameter_end) {
                self.tail = rest.into();
            } else if [function_end, call_end, function, call].iter().any(|it| self.tail.starts_with(it)) {
                return Some(self.done(true));
            } else {
                let is_tag = self.tail.is_empty() || (self.tail.starts_with('<') && tags.is_unfinished(&self.tail));
                return (!is_tag || self.tail.len() > HELD_BYTES).then(|| self.done(false));
            }
        }
    }

    fn done(&mut self, is_whole: bool) -> Done {
        Done { is_whole, rest: std::mem::take(&mut self.tail) }
    }
}

/// Whether a value ends where `tail` starts. A value may hold tags, so a closing tag counts only before another tag or
/// if no tag follows it at all, and an opening tag only if the tool has such a parameter.
fn ends_value(tail: &str, is_last: bool, tags: &Tags, tool: Option<&Tool>) -> Match {
    let &Tags { call, call_end, function, function_end, parameter, parameter_end } = tags;
    let tail = tail.strip_prefix('\n').filter(|_| tags.has_line_breaks()).unwrap_or(tail);
    let starts = |text: &str, tag: &str| match text {
        _ if text.starts_with(tag) || (is_last && text.is_empty()) => Match::Yes,
        _ if tag.starts_with(text) && !is_last => Match::Maybe,
        _ => Match::No,
    };
    let closes = |closer, next: &[&str]| match tail.strip_prefix(closer) {
        Some(rest) if !rest.contains('<') => starts("", closer),
        Some(rest) => next.iter().map(|tag| starts(rest.trim_start(), tag)).fold(Match::No, Match::max),
        None => starts(tail, closer),
    };
    let opens = match tags.key(tail) {
        Some((key, _)) if tool.is_none_or(|tool| tool.declares(key)) => Match::Yes,
        _ if is_last || !tags.is_unfinished(tail) => Match::No,
        _ => starts(tail, parameter).min(Match::Maybe),
    };
    opens
        .max(closes(parameter_end, &[parameter, parameter_end, function_end, call_end, function, call]))
        .max(closes(function_end, &[call_end, function, call]))
        .max(closes(call_end, &[call]))
        .max(starts(tail, "<tool_call>\n<function="))
}

impl Parameter {
    fn push(&mut self, c: char, out: &mut Output) {
        match &mut self.form {
            _ if std::mem::take(&mut self.is_new) && c == '\n' => {}
            ValueKind::Undecided(held) => {
                held.push(c);
                let first = held.trim_start().chars().next();
                let found = match first {
                    None => Types::ANY,
                    Some('{' | '[') => Types::CONTAINER,
                    Some(_) if ["null", "None"].iter().any(|null| null.starts_with(held.trim())) => Types::NULL,
                    Some(_) => Types::SCALAR,
                };
                let is_declared = found == Types::CONTAINER && !self.types.has(Types::TEXT);
                if is_declared || held.len() > HELD_BYTES || (first.is_some() && !self.types.prefers(found)) {
                    self.decide(false, out);
                }
            }
            ValueKind::Text => out.argument(JsonEvent::Char(c), 1),
            ValueKind::Json(reader) => {
                if let Some(done) = reader.push(c, &mut |event, depth| out.argument(event, depth + 1)) {
                    self.form =
                        if done.is_whole && done.rest.is_empty() { ValueKind::Closed } else { ValueKind::Broken };
                }
            }
            ValueKind::Closed if c.is_whitespace() => {}
            ValueKind::Closed | ValueKind::Broken => self.form = ValueKind::Broken,
        }
    }

    /// Returns whether the value is whole.
    fn finish(&mut self, out: &mut Output) -> bool {
        self.decide(true, out);
        match &mut self.form {
            ValueKind::Text => out.argument(JsonEvent::TextEnd, 1),
            ValueKind::Json(reader) => {
                return reader.finish(&mut |event, depth| out.argument(event, depth + 1)).is_whole;
            }
            ValueKind::Broken => return false,
            ValueKind::Undecided(_) | ValueKind::Closed => {}
        }
        true
    }

    fn decide(&mut self, is_last: bool, out: &mut Output) {
        let ValueKind::Undecided(held) = &mut self.form else { return };
        let held = std::mem::take(held);
        let word = held.trim();
        let prefers = |literal: &&str| self.types.prefers(if *literal == "null" { Types::NULL } else { Types::SCALAR });
        if let Some(literal) = json::literal(word).filter(|it| is_last && prefers(it)) {
            out.argument(JsonEvent::Literal(literal), 1);
            self.form = ValueKind::Closed;
        } else if self.types.prefers(Types::CONTAINER) && is_container(word, is_last, self.types) {
            self.form = ValueKind::Json(Reader::default());
            for c in held.trim_start().chars() {
                self.push(c, out);
            }
        } else {
            let unquoted = serde_json::from_str::<String>(word).ok().filter(|_| self.types.prefers(Types::SCALAR));
            out.string(JsonEvent::Text, unquoted.as_ref().filter(|_| is_last).unwrap_or(&held), None);
            self.form = ValueKind::Text;
        }
    }
}

/// Whether `text` is an object or a list, or the start of one if more follows.
fn is_container(text: &str, is_last: bool, types: Types) -> bool {
    let mut reader = Reader::default();
    match is_last {
        _ if !text.starts_with(['{', '[']) => false,
        // Where a string would do, "[note]" is one, and no list that lacks its quotes.
        true => !types.has(Types::TEXT) || serde_json::from_str::<IgnoredAny>(text).is_ok(),
        false => text.chars().all(|c| reader.push(c, &mut |_, _| {}).is_none()),
    }
}

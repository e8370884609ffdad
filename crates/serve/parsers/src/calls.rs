//! The second stage: calls apart from content.

use crate::format::{MISTRAL_ARGUMENTS, MISTRAL_ID, XML_FUNCTION};
use crate::json::{self, Nesting, Progress};
use crate::scanner::{Scan, Scanner};
use crate::{Call, Calls, Output, Piece, Syntax, ToolFormat, deepseek, gemma, harmony, xml};

/// What may stand between a marker and its call: layout, a bracket, or a name and an id.
const LEAD_BYTES: usize = 512;

#[derive(Default)]
pub struct Finder {
    state: State,
    scanner: Scanner,
    /// All that would be content if no call came of it.
    held: String,
    /// Where `held` goes on after its marker.
    lead: usize,
    /// Without a marker, JSON is a call only if it names a tool.
    marked: bool,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Start,
    Text,
    /// Before a call's body.
    Lead,
    Json {
        start: usize,
        nesting: Nesting,
    },
    Xml {
        start: usize,
    },
    Gemma {
        start: usize,
        nesting: gemma::Nesting,
    },
    /// After a call: another may follow, or the end of their list or tag.
    After,
    /// Layout after that end.
    Closed,
}

impl Finder {
    pub fn push(&mut self, c: char, calls: Calls, syntax: &Syntax, out: &mut Output) {
        let taken = self.held.len() + c.len_utf8() <= syntax.call_bytes_max && self.advance(c, calls, syntax, out);
        if !taken {
            self.give_up(calls, out);
            self.scan(c, calls, out);
        }
    }

    pub fn finish(&mut self, out: &mut Output) {
        if !(matches!(self.state, State::After) && self.held.trim().is_empty()) {
            out.content(&self.held);
        }
        out.content(&self.scanner.take());
        *self = Self::default();
    }

    /// Whether `c` continues a call, or what surrounds one.
    fn advance(&mut self, c: char, calls: Calls, syntax: &Syntax, out: &mut Output) -> bool {
        match self.state {
            State::Start if calls.may_be_bare() => {
                self.state = State::Lead;
                return self.lead_on(c, calls);
            }
            State::Closed if c.is_whitespace() => {}
            State::Start | State::Text | State::Closed => return false,
            State::Lead => return self.lead_on(c, calls),
            State::After => return self.close(c, calls),
            State::Json { start, ref mut nesting } => match nesting.push(c) {
                Progress::Invalid => return false,
                Progress::Open => self.held.push(c),
                Progress::Closed => {
                    self.held.push(c);
                    self.conclude(self.json_call(start, calls, syntax), syntax, out);
                }
            },
            State::Xml { start } => {
                self.held.push(c);
                if xml::is_complete(&self.held[start..]) {
                    self.conclude(xml::call(&self.held[start..], syntax), syntax, out);
                }
            }
            State::Gemma { start, ref mut nesting } => {
                self.held.push(c);
                match nesting.push(&self.held) {
                    Progress::Open => {}
                    Progress::Invalid => self.conclude(None, syntax, out),
                    Progress::Closed => self.conclude(self.gemma_call(start), syntax, out),
                }
            }
        }
        true
    }

    fn scan(&mut self, c: char, calls: Calls, out: &mut Output) {
        match self.scanner.push(c, calls.openers()) {
            Scan::Text(text) => out.content(&text),
            Scan::Marker { text, space, marker } => {
                out.content(&text);
                self.state = if marker == XML_FUNCTION { State::Xml { start: space.len() } } else { State::Lead };
                self.held = space + marker;
                (self.lead, self.marked) = (self.held.len(), true);
            }
        }
    }

    fn lead_on(&mut self, c: char, calls: Calls) -> bool {
        let lead = self.held[self.lead..].trim();
        let fits = match calls {
            _ if self.held.len() - self.lead > LEAD_BYTES => false,
            Calls::Free(ToolFormat::QwenXml) => {
                let tag = self.held[self.lead..].trim_start();
                XML_FUNCTION.strip_prefix(tag).is_some_and(|rest| rest.starts_with(c))
                    || (tag.is_empty() && c.is_whitespace())
            }
            // The marker of the list is followed by that of its first call.
            Calls::Free(ToolFormat::DeepSeek { .. }) if deepseek::CALL.strip_suffix(c) == Some(lead) => {
                self.lead = self.held.len() + c.len_utf8();
                true
            }
            _ if calls.openers().iter().any(|opener| opener.strip_suffix(c).is_some_and(|it| lead.ends_with(it))) => {
                false
            }
            _ if calls.leads_with_name() => true,
            Calls::Free(ToolFormat::Mistral) if c.is_alphanumeric() || "_-.[]".contains(c) => true,
            _ => c.is_whitespace() || c == '{' || (c == '[' && lead.is_empty() && calls != Calls::Arguments),
        };
        if fits {
            self.held.push(c);
            if c == '{' && calls == Calls::Free(ToolFormat::Gemma) {
                self.state = State::Gemma { start: self.held.len() - 1, nesting: gemma::Nesting::opened() };
            } else if c == '{' {
                self.state = State::Json { start: self.held.len() - 1, nesting: Nesting::opened() };
            } else if calls == Calls::Free(ToolFormat::QwenXml) && self.held.ends_with(XML_FUNCTION) {
                self.state = State::Xml { start: self.held.len() - XML_FUNCTION.len() };
            }
        }
        fits
    }

    fn close(&mut self, c: char, calls: Calls) -> bool {
        let (tail, closers) = (self.held.trim_start(), calls.closers());
        let is_json =
            !(calls.leads_with_name() || matches!(calls, Calls::Arguments | Calls::Free(ToolFormat::QwenXml)));
        match c {
            _ if closers.iter().any(|closer| closer.strip_prefix(tail).is_some_and(|rest| rest.starts_with(c))) => {
                self.held.push(c);
                if let Some(index) = closers.iter().position(|closer| self.held.ends_with(closer)) {
                    self.state = if index + 1 == closers.len() { State::Closed } else { State::After };
                    self.held.clear();
                }
            }
            _ if !tail.is_empty() => return false,
            _ if c.is_whitespace() => self.held = c.into(),
            ',' | ';' | ']' if is_json => self.held.clear(),
            '{' if is_json => return self.lead_on(c, calls),
            _ => return false,
        }
        true
    }

    fn json_call(&self, start: usize, calls: Calls, syntax: &Syntax) -> Option<Call> {
        let (lead, object) = (self.held[self.lead..start].trim(), &self.held[start..]);
        let name = match calls {
            Calls::Arguments => return json::named_call(&syntax.tools.first()?.name, object),
            Calls::Free(ToolFormat::Harmony) => lead.strip_suffix(harmony::MESSAGE)?,
            Calls::Free(ToolFormat::DeepSeek { .. }) => deepseek::name(lead)?,
            _ if matches!(lead, "" | "[") => {
                let is_known = |call: &Call| syntax.tools.iter().any(|tool| tool.name == call.name);
                return json::call(object, self.marked).filter(|call| self.marked || is_known(call));
            }
            _ => {
                let name = lead.strip_suffix(MISTRAL_ARGUMENTS).unwrap_or(lead);
                name.split_once(MISTRAL_ID).map_or(name, |(name, _)| name)
            }
        };
        json::named_call(plain_name(name)?, object)
    }

    fn gemma_call(&self, start: usize) -> Option<Call> {
        let name = self.held[self.lead..start].trim_start().strip_prefix(gemma::NAME)?;
        json::named_call(plain_name(name)?, &gemma::to_json(&self.held[start..])?)
    }

    fn conclude(&mut self, call: Option<Call>, syntax: &Syntax, out: &mut Output) {
        // Escapes can make the arguments longer than their text.
        let call = call.filter(|call| call.name.len() + call.arguments.len() <= 2 * syntax.call_bytes_max);
        let held = std::mem::take(&mut self.held);
        self.lead = 0;
        self.state = if call.is_some() { State::After } else { State::Text };
        match call {
            Some(call) => out.0.push(Piece::Call(call)),
            None => out.content(&held),
        }
    }

    /// What was held is content, but a short tail may be the start of the next marker.
    fn give_up(&mut self, calls: Calls, out: &mut Output) {
        let held = std::mem::take(&mut self.held);
        let is_short = matches!(self.state, State::Lead | State::After);
        let (content, tail) = held.split_at(if is_short { self.lead } else { held.len() });
        out.content(content);
        (self.state, self.lead) = (State::Text, 0);
        tail.chars().for_each(|c| self.scan(c, calls, out));
    }
}

/// A name that has run on into a marker, or into another line, is none.
fn plain_name(name: &str) -> Option<&str> {
    Some(name.trim()).filter(|name| !name.contains(['<', '\n']))
}

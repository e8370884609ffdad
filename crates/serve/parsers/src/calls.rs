//! The second stage: calls apart from text.
//!
//! At whatever may start a call, the finder waits, and a copy of it scouts ahead. The scout keeps no text and gives out
//! nothing: it only finds whether this is a call, and of which function. The finder then reads the same text knowing that.

use std::collections::VecDeque;

use crate::envelope::{Envelope, Heading};
use crate::json::{Done, JsonEvent, Reader};
use crate::lead::{self, Lead};
use crate::output::{Channel, Output};
use crate::scanner::Scanner;
use crate::{Calls, Piece, Syntax, python, xml};

/// What a scout has rejected is not searched again, but for this many characters, which may hold the next marker.
const RESCANNED_CHARS: usize = 64;

/// How an answer has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// The model was done, so the brackets and tags that it left open are closed.
    Finished,
    Cut,
}

#[derive(Clone, Default)]
pub struct Finder {
    pub out: Output,
    pub ending: Option<Ending>,
    /// Text that has yet to be read.
    queue: VecDeque<(Channel, String)>,
    channel: Channel,
    state: CallState,
    scanner: Scanner,
    has_answered: bool,
    is_marked: bool,
    /// The marker at which the finder waits. It is text, if no call comes of it.
    doubt: Option<String>,
    heading: Option<Heading>,
    /// Characters to come that are known to start no call.
    plain_chars: usize,
    /// The calls in the reasoning are known to end the answer, so they are no drafts.
    trusts_reasoning: bool,
    mission: Option<Mission>,
}

#[derive(Clone, Default)]
enum CallState {
    #[default]
    Text,
    Lead(String),
    Arguments(Reader),
    Envelope(Reader, Box<Envelope>),
    /// With the index of the tool, if it is known.
    Xml(Box<xml::Parameters>, Option<usize>),
    /// After a call: another may follow, or the end of their list or tag, of which this is the start.
    After(String),
    /// Layout after that end.
    Closed,
}

/// What makes a finder a scout.
#[derive(Clone)]
struct Mission {
    /// It asks whether nothing but calls follows, and not only whether one call starts here.
    to_the_end: bool,
    chars: usize,
    verdict: Option<Verdict>,
}

#[derive(Clone)]
pub enum Verdict {
    Call(Heading),
    OnlyCallsFollow,
    Text { chars: usize },
}

impl Finder {
    pub fn enqueue(&mut self, channel: Channel, text: &str) {
        match self.queue.back_mut() {
            Some((last, queued)) if *last == channel => queued.push_str(text),
            _ if text.is_empty() => {}
            _ => self.queue.push_back((channel, text.into())),
        }
    }

    /// Reads until it runs out of text, must wait for a scout, or is a scout that has its verdict.
    pub fn run(&mut self, calls: Calls, syntax: &Syntax) {
        while self.doubt.is_none() && self.verdict().is_none() {
            match self.queue.front_mut() {
                Some((_, text)) if text.is_empty() => drop(self.queue.pop_front()),
                Some((channel, text)) if *channel == self.channel => {
                    let c = text.remove(0);
                    self.push(c, calls, syntax);
                }
                Some(&mut (channel, _)) => {
                    if self.settle(Ending::Finished, calls, syntax) {
                        (self.channel, self.plain_chars) = (channel, 0);
                    }
                }
                None => {
                    let Some(ending) = self.ending else { return };
                    if self.settle(ending, calls, syntax) {
                        self.check_output();
                        return self.conclude(Verdict::OnlyCallsFollow);
                    }
                }
            }
            self.check_output();
        }
    }

    pub fn is_waiting(&self) -> bool {
        self.doubt.is_some()
    }

    /// Makes a scout of a copy of a finder that waits.
    pub fn start_scouting(&mut self) {
        let to_the_end = self.channel == Channel::Reasoning && !self.trusts_reasoning;
        (self.doubt, self.mission) = (None, Some(Mission { to_the_end, chars: 0, verdict: None }));
        self.out.pieces = Vec::new();
    }

    pub fn verdict(&self) -> Option<&Verdict> {
        self.mission.as_ref()?.verdict.as_ref()
    }

    pub fn learn(&mut self, verdict: Verdict) {
        match verdict {
            Verdict::OnlyCallsFollow => self.trusts_reasoning = true,
            Verdict::Call(heading) => {
                self.out.start_call(heading.name.clone());
                (self.doubt, self.heading) = (None, Some(heading));
            }
            Verdict::Text { chars } => {
                self.out.text(self.channel, &self.doubt.take().unwrap_or_default());
                (self.state, self.plain_chars) = (CallState::Text, chars.saturating_sub(RESCANNED_CHARS));
            }
        }
    }

    fn push(&mut self, c: char, calls: Calls, syntax: &Syntax) {
        let is_answer = self.channel == Channel::Answer;
        if is_answer && !std::mem::replace(&mut self.has_answered, true) && calls.may_be_bare() {
            self.unread(c.into());
            return self.open(String::new(), false);
        }
        if let Some(mission) = &mut self.mission {
            mission.chars += 1;
            if mission.to_the_end && is_answer && !c.is_whitespace() {
                return self.reject();
            }
        }
        let out = &mut self.out;
        let done = match &mut self.state {
            CallState::Text => return self.scan(c, calls),
            CallState::Lead(lead) => {
                lead.push(c);
                return self.lead_on(calls, syntax);
            }
            CallState::Arguments(reader) => reader.push(c, &mut |event, depth| member(event, depth, out)),
            CallState::Envelope(reader, envelope) => {
                reader.push(c, &mut |it, depth| envelope.take(it, depth, syntax, out))
            }
            CallState::Xml(parameters, tool) => {
                parameters.push(c, calls.tags(), tool.map(|index| &syntax.tools[index]), out)
            }
            CallState::After(_) => return self.close(c, calls),
            CallState::Closed if c.is_whitespace() => return,
            CallState::Closed => return self.resume_text(c.into()),
        };
        self.advance_body(done);
    }

    fn scan(&mut self, c: char, calls: Calls) {
        let openers = if self.plain_chars > 0 { &[] } else { calls.openers() };
        self.plain_chars = self.plain_chars.saturating_sub(1);
        let (mut text, marker) = self.scanner.push(c, openers);
        if let Some(marker) = marker {
            self.open(text.split_off(text.trim_end().len()) + marker, true);
            if calls.is_function_tag(marker) {
                self.state = CallState::Lead(marker.into());
            }
        }
        self.out.text(self.channel, &text);
    }

    /// A call may start after `marker`.
    fn open(&mut self, marker: String, is_marked: bool) {
        (self.state, self.is_marked) = (CallState::Lead(String::new()), is_marked);
        self.doubt = self.mission.is_none().then_some(marker);
    }

    fn lead_on(&mut self, calls: Calls, syntax: &Syntax) {
        let CallState::Lead(lead) = &self.state else { return };
        let (state, name, start) = match lead::read(lead, self.is_marked, calls, syntax) {
            Lead::Unfinished => return,
            Lead::NoCall => return self.reject(),
            Lead::Envelope => {
                let envelope = Envelope::new(self.is_marked, self.heading.take());
                (CallState::Envelope(Reader::default(), envelope.into()), None, "{")
            }
            Lead::Json(name) => (CallState::Arguments(Reader::default()), Some(name), "{"),
            Lead::Python(name) => (CallState::Arguments(Reader::in_parentheses()), Some(name), ""),
            Lead::Xml(name, tag) => (
                CallState::Xml(Box::default(), syntax.tools.iter().position(|tool| tool.name == name)),
                Some(name),
                tag,
            ),
        };
        let heading = name.map(|name| Heading { name: name.into(), drafts: 0 });
        (self.state, self.heading) = (state, None);
        self.unread(start.into());
        if let Some(heading) = heading {
            self.conclude(Verdict::Call(heading));
        }
    }

    fn advance_body(&mut self, mut done: Option<Done>) {
        if let CallState::Envelope(_, envelope) = &self.state {
            let is_whole = envelope.is_whole() && done.as_ref().is_some_and(|done| done.is_whole);
            let verdict = self.mission.as_ref().and_then(|_| envelope.verdict(done.is_some(), is_whole));
            done = done.map(|done| Done { is_whole: envelope.is_whole(), ..done });
            match verdict {
                Some(Some(heading)) => self.conclude(Verdict::Call(heading)),
                Some(None) => self.reject(),
                None => {}
            }
        }
        if let Some(Done { is_whole, rest }) = done {
            self.out.end_call(is_whole);
            self.state = CallState::After(String::new());
            self.unread(rest);
        }
    }

    fn close(&mut self, c: char, calls: Calls) {
        let CallState::After(tail) = &mut self.state else { return };
        let closers = calls.closers();
        tail.push(c);
        let tail = std::mem::take(tail);
        match tail.as_str() {
            _ if closers.last() == Some(&tail.as_str()) => self.state = CallState::Closed,
            _ if closers.contains(&tail.as_str()) || tail.trim().is_empty() => {}
            _ if closers.iter().any(|closer| closer.starts_with(&tail)) => self.state = CallState::After(tail),
            "," | ";" | "]" | "}" => {}
            _ if (tail == "{" && calls.has_envelopes())
                || (calls.is_python() && tail.chars().all(python::is_in_name)) =>
            {
                self.unread(tail);
                self.open(String::new(), self.is_marked);
            }
            _ => self.resume_text(tail),
        }
    }

    /// Ends whatever is open, since its channel or the answer has ended. Returns whether nothing is left of it.
    fn settle(&mut self, ending: Ending, calls: Calls, syntax: &Syntax) -> bool {
        let out = &mut self.out;
        let done = match &mut self.state {
            CallState::Text | CallState::After(_) | CallState::Closed => {
                out.text(self.channel, &self.scanner.take());
                self.state = CallState::Text;
                return true;
            }
            CallState::Lead(lead) if ending == Ending::Finished && lead.trim_end().ends_with('>') => {
                lead.push_str(calls.tags().function_end);
                self.lead_on(calls, syntax);
                if matches!(self.state, CallState::Lead(_)) {
                    self.reject();
                }
                return false;
            }
            CallState::Lead(_) => {
                self.reject();
                return false;
            }
            _ if ending == Ending::Cut => Done { is_whole: false, rest: String::new() },
            CallState::Arguments(reader) => reader.finish(&mut |event, depth| member(event, depth, out)),
            CallState::Envelope(reader, envelope) => {
                reader.finish(&mut |it, depth| envelope.take(it, depth, syntax, out))
            }
            CallState::Xml(parameters, tool) => {
                parameters.finish(calls.tags(), tool.map(|index| &syntax.tools[index]), out)
            }
        };
        self.advance_body(Some(done));
        false
    }

    /// A scout gives out nothing. Text after a call in the reasoning shows that the call was a draft.
    fn check_output(&mut self) {
        let Some(mission) = &self.mission else { return };
        let goes_on = |piece: Piece| match piece {
            Piece::Reasoning(text) | Piece::Content(text) => !text.trim().is_empty(),
            piece => matches!(piece, Piece::CallEnd { cut: Some(_) }),
        };
        if self.out.pieces.drain(..).any(goes_on) && mission.to_the_end {
            self.reject();
        }
    }

    /// Only a scout comes here, since the finder reads as a call only what its scout has read as one.
    fn reject(&mut self) {
        self.state = CallState::Text;
        self.conclude(Verdict::Text { chars: self.mission.as_ref().map_or(0, |mission| mission.chars) });
    }

    fn conclude(&mut self, verdict: Verdict) {
        if let Some(mission) = &mut self.mission
            && !(mission.to_the_end && matches!(verdict, Verdict::Call(_)))
        {
            mission.verdict.get_or_insert(verdict);
        }
    }

    fn resume_text(&mut self, text: String) {
        self.state = CallState::Text;
        self.unread(text);
    }

    fn unread(&mut self, text: String) {
        if let Some(mission) = &mut self.mission {
            mission.chars = mission.chars.saturating_sub(text.chars().count());
        }
        self.queue.push_front((self.channel, text));
    }
}

/// The arguments' own braces are written when the call starts and ends.
fn member(event: JsonEvent, depth: usize, out: &mut Output) {
    if depth > 0 {
        out.argument(event, depth);
    }
}

//! JSON as models write it, read one character at a time and written again as valid JSON.
//!
//! The reader mends slips that have one plain meaning: other quotes, bare keys and words, Python's constants, raw line
//! breaks, bad escapes, comments, and missing or extra commas and brackets. It gives up at anything else, rather than
//! guess.

use std::fmt::Write;

use serde::de::IgnoredAny;

use crate::gemma::QUOTE;
use crate::markers::TOOL_CALL_END;

/// The longest number or bare word.
const WORD_BYTES: usize = 128;
const DEPTH_MAX: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum JsonEvent<'a> {
    Open(char),
    Close(char),
    Key,
    KeyEnd,
    Text,
    TextEnd,
    /// Of a key or a text, with its escape undone.
    Char(char),
    /// A number, a boolean or null.
    Literal(&'a str),
}

/// Takes each event, and the number of objects and lists around it.
pub type Emit<'a> = &'a mut dyn FnMut(JsonEvent, usize);

/// Reading has ended.
pub struct Done {
    pub is_whole: bool,
    /// What was read past the end.
    pub rest: String,
}

/// Reads one object or list.
#[derive(Clone, Default)]
pub struct Reader {
    /// The brackets that have yet to come, the innermost last.
    closers: Vec<char>,
    expects: Expect,
    lexeme: Lexeme,
    held: String,
    /// The string has an unescaped quote, whose partner therefore does not end it.
    has_stray_quote: bool,
    high_surrogate: Option<u16>,
    has_key: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expect {
    Key,
    Colon,
    #[default]
    Value,
    Comma,
}

/// What is being read. A string carries the quote that closes it.
#[derive(Clone, Copy, Default)]
enum Lexeme {
    #[default]
    None,
    Word,
    String(char),
    Escape(char),
    /// After a quote, which ends the string only if what follows it may follow a value.
    Closing(char),
    /// Gemma's quote, or the tag that ends the call.
    Tag,
    GemmaString,
    Comment,
}

/// Writes events as JSON.
#[derive(Clone, Default)]
pub struct Writer {
    needs_comma: bool,
}

impl JsonEvent<'_> {
    pub fn ends_value(self) -> bool {
        matches!(self, Self::Close(_) | Self::TextEnd | Self::Literal(_))
    }
}

impl Reader {
    /// Reads Python's keyword arguments, from after the opening parenthesis, as the members of an object.
    pub fn in_parentheses() -> Self {
        Self { closers: vec![')'], expects: Expect::Key, ..Self::default() }
    }

    pub fn push(&mut self, c: char, emit: Emit) -> Option<Done> {
        match self.lexeme {
            Lexeme::None => return self.between(c, emit),
            Lexeme::Word => return self.in_word(c, emit),
            Lexeme::Closing(quote) => return self.after_quote(c, quote, emit),
            Lexeme::Escape(quote) => return self.in_escape(c, quote, emit),
            Lexeme::String(quote) if c == '\\' => self.lexeme = Lexeme::Escape(quote),
            Lexeme::String(quote) if c == quote && self.expects == Expect::Key => self.end_string(emit),
            Lexeme::String(quote) if c == quote && !self.has_stray_quote => self.lexeme = Lexeme::Closing(quote),
            Lexeme::String(quote) => {
                self.has_stray_quote &= c != quote;
                self.emit_char(c, emit);
            }
            Lexeme::Comment if c == '\n' => self.lexeme = Lexeme::None,
            Lexeme::Comment => {}
            Lexeme::Tag => {
                self.held.push(c);
                if self.held == QUOTE {
                    self.start_string(Lexeme::GemmaString, emit);
                } else if !QUOTE.starts_with(&self.held) {
                    return Some(self.finish(emit));
                }
            }
            Lexeme::GemmaString => {
                self.held.push(c);
                while !QUOTE.starts_with(&self.held) {
                    let first = self.held.remove(0);
                    self.emit_char(first, emit);
                }
                if self.held == QUOTE {
                    self.end_string(emit);
                }
            }
        }
        None
    }

    /// The model has moved on. What is open is closed, unless a string or a member is unfinished.
    pub fn finish(&mut self, emit: Emit) -> Done {
        match self.lexeme {
            Lexeme::Closing(_) => self.end_string(emit),
            Lexeme::Word if self.expects == Expect::Value => self.end_word(emit),
            Lexeme::None | Lexeme::Tag => {}
            _ => return self.done(false),
        }
        let is_whole = self.may_close();
        while is_whole && let Some(closer) = self.closers.pop() {
            emit(JsonEvent::Close(closer), self.closers.len());
        }
        self.done(is_whole)
    }

    fn between(&mut self, c: char, emit: Emit) -> Option<Done> {
        match (c, self.expects) {
            _ if c.is_whitespace() => {}
            (':' | '=', Expect::Colon) => self.expects = Expect::Value,
            (',', Expect::Comma | Expect::Key) => self.expects = self.next_member(),
            ('}' | ']', _) if self.may_close() => return self.close(c, emit),
            // A tuple is a list.
            ('(', Expect::Value) if self.is_python() => return self.between('[', emit),
            (')', _) if self.is_python() && self.may_close() => {
                return self.close(if self.closers.last() == Some(&']') { ']' } else { c }, emit);
            }
            ('{' | '[', Expect::Value) if self.closers.len() < DEPTH_MAX => {
                emit(JsonEvent::Open(c), self.closers.len());
                self.closers.push(if c == '{' { '}' } else { ']' });
                self.expects = self.next_member();
            }
            // Some templates show the first brace twice, and their models copy that.
            ('{', Expect::Key) if !self.has_key && self.closers.len() == 1 => {}
            // The marker or the fence after a call that lacks its last brackets.
            ('`' | '[', Expect::Comma) => {
                self.held.push(c);
                return Some(self.finish(emit));
            }
            (_, Expect::Colon) => return self.fail(c),
            ('/', Expect::Comma) => self.lexeme = Lexeme::Comment,
            ('`', Expect::Value) if self.closers.last() == Some(&'}') => self.start_string(Lexeme::String(c), emit),
            ('<', _) => (self.lexeme, self.held) = (Lexeme::Tag, c.into()),
            _ if let Some(quote) = closing_quote(c) => self.start_string(Lexeme::String(quote), emit),
            (_, Expect::Comma) | ('{' | '}' | '[' | ']' | ',' | ':', _) => return self.fail(c),
            _ => (self.lexeme, self.held) = (Lexeme::Word, c.into()),
        }
        None
    }

    /// A bracket also closes all that is still open inside it.
    fn close(&mut self, bracket: char, emit: Emit) -> Option<Done> {
        self.expects = Expect::Comma;
        while let Some(closer) = self.closers.pop() {
            emit(JsonEvent::Close(closer), self.closers.len());
            if closer == bracket {
                break;
            }
        }
        self.closers.is_empty().then(|| self.done(true))
    }

    fn in_word(&mut self, c: char, emit: Emit) -> Option<Done> {
        if (self.expects, &*self.held, c) == (Expect::Key, "/", '/') {
            (self.lexeme, self.held) = (Lexeme::Comment, String::new());
            return None;
        }
        let is_full = self.held.len() >= WORD_BYTES;
        let ends = match self.expects {
            Expect::Key => c == ':' || (c == '=' && self.is_python()),
            _ if self.may_follow_value(c) => true,
            _ if c == '/' && self.held.ends_with(' ') => literal(self.held.trim_end()).is_some(),
            _ => ("<\"".contains(c) || (is_full && c.is_whitespace())) && literal(self.held.trim_end()).is_some(),
        };
        if ends {
            self.end_word(emit);
            return self.between(c, emit);
        }
        if "{}[],<\"\n".contains(c) || is_full {
            return self.fail(c);
        }
        self.held.push(c);
        None
    }

    fn end_word(&mut self, emit: Emit) {
        let word = std::mem::take(&mut self.held);
        if let Some(literal) = literal(word.trim_end()).filter(|_| self.expects == Expect::Value) {
            emit(JsonEvent::Literal(literal), self.closers.len());
            (self.lexeme, self.expects) = (Lexeme::None, Expect::Comma);
        } else {
            self.start_string(Lexeme::Word, emit);
            self.emit_chars(word.trim_end(), emit);
            self.end_string(emit);
        }
    }

    fn after_quote(&mut self, c: char, quote: char, emit: Emit) -> Option<Done> {
        let tag = self.held.trim_start();
        let may_follow =
            self.may_follow_value(c) || (c == quote && !self.held.is_empty()) || self.held.len() >= WORD_BYTES;
        if tag.is_empty() && may_follow {
            self.end_string(emit);
            return self.between(c, emit);
        }
        if (tag.is_empty() && c.is_whitespace()) || TOOL_CALL_END[tag.len()..].starts_with(c) {
            self.held.push(c);
            return self
                .held
                .ends_with(TOOL_CALL_END)
                .then(|| Done { rest: TOOL_CALL_END.into(), ..self.finish(emit) });
        }
        let held = std::mem::take(&mut self.held);
        self.emit_char(quote, emit);
        self.emit_chars(&held, emit);
        // Apostrophes do not come in pairs.
        (self.lexeme, self.has_stray_quote) = (Lexeme::String(quote), quote == '"');
        self.push(c, emit)
    }

    fn in_escape(&mut self, c: char, quote: char, emit: Emit) -> Option<Done> {
        self.lexeme = Lexeme::String(quote);
        match (self.held.len(), c) {
            (0, 'n') => self.emit_char('\n', emit),
            (0, 't') => self.emit_char('\t', emit),
            (0, 'r') => self.emit_char('\r', emit),
            (0, 'b') => self.emit_char('\u{8}', emit),
            (0, 'f') => self.emit_char('\u{c}', emit),
            (0, '"' | '\'' | '\\' | '/') => self.emit_char(c, emit),
            (0, 'u') | (1.., '0'..='9' | 'a'..='f' | 'A'..='F') => {
                self.held.push(c);
                match u16::from_str_radix(&self.held[1..], 16) {
                    Ok(unit) if self.held.len() == 5 => self.emit_utf16(unit, emit),
                    _ => self.lexeme = Lexeme::Escape(quote),
                }
            }
            // A path or a regex, whose backslash was meant as one.
            _ => {
                let unfinished = std::mem::take(&mut self.held);
                self.emit_char('\\', emit);
                self.emit_chars(&unfinished, emit);
                return self.push(c, emit);
            }
        }
        None
    }

    fn emit_utf16(&mut self, unit: u16, emit: Emit) {
        self.held.clear();
        let is_high = (0xd800..0xdc00).contains(&unit);
        let earlier = self.high_surrogate.take();
        for decoded in char::decode_utf16(earlier.into_iter().chain((!is_high).then_some(unit))) {
            self.emit_char(decoded.unwrap_or(char::REPLACEMENT_CHARACTER), emit);
        }
        self.high_surrogate = is_high.then_some(unit);
    }

    fn emit_char(&mut self, c: char, emit: Emit) {
        self.drop_surrogate(emit);
        emit(JsonEvent::Char(c), self.closers.len());
    }

    fn emit_chars(&mut self, text: &str, emit: Emit) {
        for c in text.chars() {
            self.emit_char(c, emit);
        }
    }

    fn drop_surrogate(&mut self, emit: Emit) {
        if self.high_surrogate.take().is_some() {
            emit(JsonEvent::Char(char::REPLACEMENT_CHARACTER), self.closers.len());
        }
    }

    fn start_string(&mut self, lexeme: Lexeme, emit: Emit) {
        if self.expects == Expect::Comma {
            self.expects = self.next_member();
        }
        emit(if self.expects == Expect::Key { JsonEvent::Key } else { JsonEvent::Text }, self.closers.len());
        self.lexeme = lexeme;
        self.held.clear();
    }

    fn end_string(&mut self, emit: Emit) {
        self.drop_surrogate(emit);
        let is_key = self.expects == Expect::Key;
        self.has_key |= is_key;
        emit(if is_key { JsonEvent::KeyEnd } else { JsonEvent::TextEnd }, self.closers.len());
        (self.lexeme, self.expects) = (Lexeme::None, if is_key { Expect::Colon } else { Expect::Comma });
        self.held.clear();
    }

    fn next_member(&self) -> Expect {
        if matches!(self.closers.last(), Some('}' | ')')) { Expect::Key } else { Expect::Value }
    }

    fn is_python(&self) -> bool {
        self.closers.first() == Some(&')')
    }

    fn may_follow_value(&self, c: char) -> bool {
        ",}]\n".contains(c) || (c == ')' && self.is_python())
    }

    fn may_close(&self) -> bool {
        self.expects == Expect::Comma || self.expects == self.next_member()
    }

    fn fail(&mut self, c: char) -> Option<Done> {
        self.held.push(c);
        Some(self.done(false))
    }

    fn done(&mut self, is_whole: bool) -> Done {
        Done { is_whole, rest: std::mem::take(&mut self.held) }
    }
}

impl Writer {
    pub fn write(&mut self, event: JsonEvent, json: &mut String) {
        if self.needs_comma && !matches!(event, JsonEvent::Close(_)) {
            json.push_str(", ");
        }
        self.needs_comma = event.ends_value();
        match event {
            JsonEvent::Key | JsonEvent::Text | JsonEvent::TextEnd => json.push('"'),
            JsonEvent::KeyEnd => json.push_str("\": "),
            JsonEvent::Literal(literal) => json.push_str(literal),
            JsonEvent::Char(c @ ('"' | '\\' | '\n' | '\r' | '\t')) => json.extend(c.escape_default()),
            JsonEvent::Char(c @ '\0'..' ') => write!(json, "\\u{:04x}", u32::from(c)).expect("a string takes any text"),
            JsonEvent::Open(c) | JsonEvent::Close(c) | JsonEvent::Char(c) => json.push(c),
        }
    }
}

/// A number, a boolean or null, as JSON spells it. Templates print Python's constants, so models write them too.
pub fn literal(word: &str) -> Option<&str> {
    match word {
        "null" | "None" => Some("null"),
        "true" | "True" | "TRUE" => Some("true"),
        "false" | "False" | "FALSE" => Some("false"),
        _ if word.starts_with(['"', '[', '{']) => None,
        _ => serde_json::from_str::<IgnoredAny>(word).ok().map(|_| word),
    }
}

fn closing_quote(c: char) -> Option<char> {
    match c {
        '"' | '\'' => Some(c),
        '“' => Some('”'),
        '‘' => Some('’'),
        _ => None,
    }
}

//! Gemma 4's calls: JSON with bare keys, and with strings that stand unescaped between two tokens.

use serde_json::{Deserializer, Value};

use crate::json::{self, Progress};

pub const CALL: &str = "<|tool_call>";
pub const CALL_END: &str = "<tool_call|>";
pub const QUOTE: &str = "<|\"|>";
pub const NAME: &str = "call:";
const PUNCTUATION: [char; 6] = ['{', '}', '[', ']', ',', ':'];

/// Finds where the arguments end.
#[derive(Clone, Copy)]
pub struct Nesting {
    depth: usize,
    in_string: bool,
}

impl Nesting {
    /// After the first brace.
    pub fn opened() -> Self {
        Self { depth: 1, in_string: false }
    }

    /// Reads the last character of `text`.
    pub fn push(&mut self, text: &str) -> Progress {
        match text.as_bytes().last() {
            _ if text.ends_with(QUOTE) => self.in_string = !self.in_string,
            _ if self.in_string => {}
            _ if text.ends_with(CALL_END) => return Progress::Invalid,
            Some(b'{') => self.depth += 1,
            Some(b'}') => self.depth -= 1,
            _ => {}
        }
        if self.depth == 0 { Progress::Closed } else { Progress::Open }
    }
}

/// The arguments word for word as JSON, which may yet be malformed. Models also slip into JSON's own quotes.
pub fn to_json(mut rest: &str) -> Option<String> {
    let mut json = String::new();
    while let Some(first) = rest.chars().next() {
        let word;
        (word, rest) = if let Some(quoted) = rest.strip_prefix(QUOTE) {
            quoted.split_once(QUOTE).map(|(text, rest)| (Value::from(text).to_string(), rest))?
        } else if first == '"' {
            let mut strings = Deserializer::from_str(rest).into_iter::<String>();
            (Value::from(strings.next()?.ok()?).to_string(), &rest[strings.byte_offset()..])
        } else if PUNCTUATION.contains(&first) {
            (format!("{first}{}", if matches!(first, ',' | ':') { " " } else { "" }), &rest[1..])
        } else {
            let (text, rest) = rest.split_at(rest.find(PUNCTUATION)?);
            (bare(text.trim_end(), rest.starts_with(':'))?, rest)
        };
        json += &word;
        rest = rest.trim_start();
    }
    Some(json)
}

/// The first templates print Python's `None`.
fn bare(text: &str, is_key: bool) -> Option<String> {
    match text {
        _ if text.contains(QUOTE) => None,
        "None" if !is_key => Some("null".into()),
        _ if !is_key && json::is_valid(text) => Some(text.into()),
        _ => Some(Value::from(text).to_string()),
    }
}

pub fn spell(name: &str, arguments: &Value) -> String {
    format!("{CALL}{NAME}{name}{}{CALL_END}", spell_value(arguments))
}

fn spell_value(value: &Value) -> String {
    match value {
        Value::String(text) => format!("{QUOTE}{text}{QUOTE}"),
        Value::Array(items) => format!("[{}]", Vec::from_iter(items.iter().map(spell_value)).join(",")),
        Value::Object(members) => {
            let members = members.iter().map(|(key, value)| format!("{key}:{}", spell_value(value)));
            format!("{{{}}}", Vec::from_iter(members).join(","))
        }
        scalar => scalar.to_string(),
    }
}

//! Every shape of constraint, as llguidance's Lark.

use llguidance::regex_to_lark;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Value, json};

use super::{Shape, cost, gbnf};

/// Between two JSON tokens: a space, or a new line and its indent. Left free, a model may write blanks for ever.
const WHITESPACE: &str = r" |\n[ \t]{0,20}";
/// The most that one value takes in a parsed tree.
const VALUE_BYTES: u64 = 640;
/// What a byte of a grammar takes while it is translated or weighed.
const LETTER_BYTES: u64 = 48;

/// Errors continue a sentence that starts with the field's name.
pub struct Source {
    pub lark: String,
    /// What compiling it will take.
    pub cost_bytes: u64,
    limit_bytes: u64,
}

impl Source {
    pub fn new(shape: Shape, limit_bytes: u64) -> Result<Self, String> {
        let mut source = Self { lark: String::new(), cost_bytes: 0, limit_bytes };
        match shape {
            Shape::Json(Value::String(json)) => {
                return Self::new(Shape::Json(parse_schema(&json, limit_bytes)?), limit_bytes);
            }
            Shape::Json(schema) => source.push_text("start: ").and_then(|()| source.push_schema(schema)),
            Shape::Regex(regex) if regex.is_empty() => source.push_text(r#"start: """#),
            Shape::Regex(regex) => source.push_text(&format!("start: /{}/", regex_to_lark(&regex, "dw"))),
            Shape::Choice(choices) if choices.is_empty() => Err("must have at least one choice".to_owned()),
            Shape::Choice(choices) => {
                let literals: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
                source.push_text(&format!("start: CHOICE\nCHOICE: {}", literals.join("|")))
            }
            Shape::Grammar(text) if gbnf::is_gbnf(&text) => {
                source.spend(LETTER_BYTES * text.len() as u64).and_then(|()| source.push_text(&gbnf::to_lark(&text)?))
            }
            Shape::Grammar(text) => source.push_lark(&text),
        }?;
        Ok(source)
    }

    fn push_text(&mut self, text: &str) -> Result<(), String> {
        self.lark += text;
        self.spend_on(text)
    }

    /// Translating and weighing take memory too, so a text that is plainly too long is refused unread.
    fn spend_on(&mut self, lark: &str) -> Result<(), String> {
        self.spend(LETTER_BYTES * lark.len() as u64).and_then(|()| self.spend(cost::lark_bytes(lark)))
    }

    /// Our options replace any that the schema brings.
    fn push_schema(&mut self, schema: Value) -> Result<(), String> {
        let mut schema = match schema {
            Value::Bool(true) => json!({}),
            Value::Object(_) => schema,
            _ => return Err("must have a JSON object as its schema".to_owned()),
        };
        self.spend(cost::schema_bytes(&schema))?;
        schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
        self.lark += &format!("%json {schema}");
        Ok(())
    }

    /// Finds the schemas in it, past its comments, strings, regexes and special tokens.
    fn push_lark(&mut self, mut rest: &str) -> Result<(), String> {
        let mut around = String::new();
        while let Some(first) = rest.chars().next() {
            if let Some(json) = rest.strip_prefix("%json") {
                let mut values = Deserializer::from_str(json).into_iter::<&RawValue>();
                let schema = values.next().ok_or("has a %json without a schema")?;
                self.push_schema(parse_schema(schema.map_err(bad_schema)?.get(), self.limit_bytes)?)?;
                rest = &json[values.byte_offset()..];
                continue;
            }
            let length = match first {
                '%' if rest.starts_with("%regex") => return Err("has %regex, which is not supported".to_owned()),
                _ if first == '#' || rest.starts_with("//") => rest.find('\n'),
                '"' | '/' => quoted_len(rest, first as u8),
                '<' => rest.find(|letter: char| letter == '>' || letter.is_whitespace()),
                _ => Some(first.len_utf8()),
            };
            let piece;
            (piece, rest) = rest.split_at(length.unwrap_or(rest.len()));
            self.lark += piece;
            around += piece;
        }
        self.spend_on(&around)
    }

    fn spend(&mut self, bytes: u64) -> Result<(), String> {
        self.cost_bytes = self.cost_bytes.saturating_add(bytes);
        if self.cost_bytes > self.limit_bytes { Err(too_large(self.limit_bytes)) } else { Ok(()) }
    }
}

/// A schema that came inside a string, where the limits on a body's values did not see it.
fn parse_schema(json: &str, limit_bytes: u64) -> Result<Value, String> {
    let values = json.bytes().filter(|byte| b",[{".contains(byte)).count() as u64;
    if values * VALUE_BYTES > limit_bytes {
        return Err(too_large(limit_bytes));
    }
    serde_json::from_str(json).map_err(bad_schema)
}

fn bad_schema(error: serde_json::Error) -> String {
    format!("has a schema that is not JSON: {error}")
}

fn too_large(limit_bytes: u64) -> String {
    format!(
        "would take more than the limit of {limit_bytes} bytes to compile; make it smaller or simpler, or raise --max-json-values"
    )
}

/// A Lark string.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

/// The length of the text from an opening mark up to and with `close`, past any escapes.
pub fn quoted_len(text: &str, close: u8) -> Option<usize> {
    let mut escaped = false;
    let end = text.bytes().skip(1).position(|byte| {
        let closes = byte == close && !escaped;
        escaped = byte == b'\\' && !escaped;
        closes
    });
    end.map(|inner| inner + 2)
}

pub fn is_in_name(letter: char) -> bool {
    letter.is_ascii_alphanumeric() || matches!(letter, '-' | '_')
}

//! The pieces of Lark that every kind of constraint is written with.

use serde_json::{Value, json};

use super::schema::simplify;

/// Between two JSON tokens: a space, or a new line and its indent. Left free, a model may write blanks for ever.
const WHITESPACE: &str = r" |\n[ \t]{0,20}";

/// A schema inside Lark. Our options replace any that it brings.
pub fn embedded(mut schema: Value, enforces_unique: bool) -> Result<String, String> {
    simplify(&mut schema, enforces_unique);
    let mut schema = match schema {
        Value::Bool(true) => json!({}),
        Value::Object(_) => schema,
        _ => return Err("must have a JSON object as its schema".to_owned()),
    };
    schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
    Ok(format!("%json {schema}"))
}

pub fn bad_schema(error: serde_json::Error) -> String {
    format!("has a schema that is not JSON: {error}")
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

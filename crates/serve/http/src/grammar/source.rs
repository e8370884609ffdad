//! Every shape of constraint, as llguidance's Lark.

use llguidance::regex_to_lark;
use serde_json::{Deserializer, Value, json};

use super::schema::simplify;
use super::{Shape, calls, gbnf};

/// Between two JSON tokens: a space, or a new line and its indent. Left free, a model may write blanks for ever.
const WHITESPACE: &str = r" |\n[ \t]{0,20}";

/// The first rule is `start`. An error continues a sentence that starts with the field's name.
pub fn to_lark(shape: Shape) -> Result<String, String> {
    let schema_to_lark = |schema| Ok(format!("start: {}", embedded(schema, true)?));
    match shape {
        Shape::Json(json) => schema_to_lark(serde_json::from_str(&json).map_err(bad_schema)?),
        Shape::Calls { functions, parallel } => schema_to_lark(calls::list_schema(&functions, parallel)?),
        Shape::Regex(regex) if regex.is_empty() => Ok(r#"start: """#.to_owned()),
        Shape::Regex(regex) => Ok(format!("start: /{}/", regex_to_lark(&regex, "dw"))),
        Shape::Choice(choices) if choices.is_empty() => Err("must have at least one choice".to_owned()),
        Shape::Choice(choices) => {
            let literals: Vec<_> = choices.iter().map(|choice| literal(choice)).collect();
            Ok(format!("start: CHOICE\nCHOICE: {}", literals.join("|")))
        }
        Shape::Grammar(text) if gbnf::is_gbnf(&text) => gbnf::to_lark(&text),
        Shape::Grammar(text) => with_our_options(&text),
    }
}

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

/// Finds the schemas in a user's Lark, past its comments, strings, regexes and special tokens.
fn with_our_options(mut rest: &str) -> Result<String, String> {
    let mut lark = String::new();
    while let Some(first) = rest.chars().next() {
        if let Some(json) = rest.strip_prefix("%json") {
            let mut values = Deserializer::from_str(json).into_iter();
            let schema = values.next().ok_or("has a %json without a schema")?.map_err(bad_schema)?;
            lark += &embedded(schema, false)?;
            rest = &json[values.byte_offset()..];
            continue;
        }
        let length = match first {
            _ if first == '#' || rest.starts_with("//") => rest.find('\n'),
            '"' | '/' => quoted_len(rest, first as u8),
            '<' => rest.find(|letter: char| letter == '>' || letter.is_whitespace()),
            _ => Some(first.len_utf8()),
        };
        let piece;
        (piece, rest) = rest.split_at(length.unwrap_or(rest.len()));
        lark += piece;
    }
    Ok(lark)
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

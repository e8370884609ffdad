//! Every shape of constraint, as llguidance's Lark.

use llguidance::regex_to_lark;
use serde_json::Deserializer;

use super::lark::{bad_schema, embedded, literal, quoted_len};
use super::{Shape, calls, gbnf};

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

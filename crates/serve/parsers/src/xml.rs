//! Qwen's XML calls. Nothing in them is escaped or typed, so the tool's schema says what a value is.

use serde_json::Value;

use crate::format::{TOOL_CALL, XML_FUNCTION};
use crate::tool::Kind;
use crate::{Call, Syntax, json};

const FUNCTION_END: &str = "</function>";
const PARAMETER: &str = "<parameter=";
const PARAMETER_END: &str = "</parameter>";

/// Whether the function has just closed. A value may hold its end tag, so that tag must follow another.
pub fn is_complete(text: &str) -> bool {
    let Some(body) = text.strip_suffix(FUNCTION_END).map(str::trim_end) else { return false };
    body.ends_with(PARAMETER_END) || body.find('>').is_none_or(|name_end| name_end + 1 == body.len())
}

pub fn call(text: &str, syntax: &Syntax) -> Option<Call> {
    let (name, mut rest) = tag(text.strip_suffix(FUNCTION_END)?, XML_FUNCTION)?;
    let tool = syntax.tools.iter().find(|tool| tool.name == name);
    let mut arguments = String::from("{");
    while !rest.trim_start().is_empty() {
        let (key, body) = tag(rest, PARAMETER)?;
        let mut ends =
            body.match_indices(PARAMETER_END).map(|(end, _)| (&body[..end], &body[end + PARAMETER_END.len()..]));
        let value;
        (value, rest) =
            ends.find(|(_, rest)| rest.trim_start().is_empty() || rest.trim_start().starts_with(PARAMETER))?;
        let kind = tool.map_or(Kind::Text, |tool| tool.kind(key));
        let comma = if arguments.len() > 1 { ", " } else { "" };
        arguments += &format!("{comma}{}: {}", Value::from(key), typed(value, kind));
    }
    arguments.push('}');
    json::named_call(name, &arguments)
}

pub fn spell(name: &str, arguments: &Value) -> String {
    let parameter = |(key, value): (&String, &Value)| {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        format!("{PARAMETER}{key}>\n{text}\n{PARAMETER_END}\n")
    };
    let parameters: String = arguments.as_object().into_iter().flatten().map(parameter).collect();
    format!("{TOOL_CALL}\n{XML_FUNCTION}{name}>\n{parameters}{FUNCTION_END}\n</tool_call>")
}

/// The name in a tag such as `<function=name>`, and what follows the tag.
fn tag<'a>(text: &'a str, opening: &str) -> Option<(&'a str, &'a str)> {
    let (name, rest) = text.trim_start().strip_prefix(opening)?.split_once('>')?;
    (!name.contains(['<', '\n'])).then_some((name.trim(), rest))
}

/// The value as JSON. Templates print Python's constants, so models write them too.
fn typed(value: &str, kind: Kind) -> String {
    let value = value.strip_prefix('\n').unwrap_or(value);
    let value = value.strip_suffix('\n').unwrap_or(value);
    match (kind, value.trim()) {
        (Kind::TextOrNull | Kind::Json, "None" | "null") => "null".into(),
        (Kind::Json, constant @ ("True" | "False")) => constant.to_lowercase(),
        (Kind::Json, json) if json::is_valid(json) => json.into(),
        _ => Value::from(value).to_string(),
    }
}

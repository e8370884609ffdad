//! Gemma 4's calls: JSON with bare keys, and with strings that stand unescaped between two tokens.

use serde_json::Value;

pub const CALL: &str = "<|tool_call>";
pub const CALL_END: &str = "<tool_call|>";
pub const QUOTE: &str = "<|\"|>";
pub const NAME: &str = "call:";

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

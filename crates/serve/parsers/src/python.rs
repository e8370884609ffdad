//! Calls as Python spells them, with keyword arguments. LFM2 writes a list of them, and OLMo 3 one on each line.

use serde_json::Value;

pub const LFM2_CALLS: &str = "<|tool_call_start|>";
pub const LFM2_CALLS_END: &str = "<|tool_call_end|>";
pub const OLMO_CALLS: &str = "<function_calls>";
pub const OLMO_CALLS_END: &str = "</function_calls>";

/// The function whose parenthesis ends `lead`.
pub fn name(lead: &str) -> Option<&str> {
    let name = lead.strip_suffix('(')?.trim_start_matches('[').trim_start();
    name.chars().all(is_in_name).then_some(name)
}

pub fn is_in_name(c: char) -> bool {
    c.is_alphanumeric() || "_-.".contains(c)
}

/// The values are JSON, which these models' templates write too.
pub fn spell(calls: &[(&str, &Value)], separator: &str) -> String {
    let spell = |(name, arguments): &(&str, &Value)| {
        let members = arguments.as_object().into_iter().flatten().map(|(key, value)| format!("{key}={value}"));
        format!("{name}({})", Vec::from_iter(members).join(", "))
    };
    Vec::from_iter(calls.iter().map(spell)).join(separator)
}

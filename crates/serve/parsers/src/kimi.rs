//! Kimi K2's calls, each of which starts with an id that holds its function's name.

use serde_json::Value;

pub const CALLS: &str = "<|tool_calls_section_begin|>";
pub const CALL: &str = "<|tool_call_begin|>";
pub const ARGUMENTS: &str = "<|tool_call_argument_begin|>";
pub const CALL_END: &str = "<|tool_call_end|>";
pub const CALLS_END: &str = "<|tool_calls_section_end|>";
pub const NAMESPACE: &str = "functions.";

/// Calls are counted through the whole conversation.
pub fn id(name: &str, index: usize) -> String {
    format!("{NAMESPACE}{name}:{index}")
}

/// The function that is named between a call's marker and its arguments.
pub fn name(lead: &str) -> Option<&str> {
    let id = lead.strip_suffix(ARGUMENTS)?.trim();
    let id = id.strip_prefix(NAMESPACE).unwrap_or(id);
    Some(id.rsplit_once(':').filter(|(_, index)| index.parse::<u64>().is_ok()).map_or(id, |(name, _)| name))
}

pub fn spell(calls: &[(&str, &Value)]) -> String {
    let spell = |(index, (name, arguments)): (usize, &(&str, &Value))| {
        format!("{CALL}{}{ARGUMENTS}{arguments}{CALL_END}", id(name, index))
    };
    format!("{CALLS}{}{CALLS_END}", String::from_iter(calls.iter().enumerate().map(spell)))
}

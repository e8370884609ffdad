//! DeepSeek's calls. V3 and R1 put the arguments in a code fence, and V3.1 does not. Either is read as the other.

use serde_json::Value;

use crate::markers::{FENCE, FENCE_END};

pub const CALLS: &str = "<｜tool▁calls▁begin｜>";
pub const CALL: &str = "<｜tool▁call▁begin｜>";
pub const SEPARATOR: &str = "<｜tool▁sep｜>";
pub const CALL_END: &str = "<｜tool▁call▁end｜>";
pub const CALLS_END: &str = "<｜tool▁calls▁end｜>";

/// The function that is named between a call's marker and its arguments.
pub fn name(lead: &str) -> Option<&str> {
    let (before, after) = lead.split_once(SEPARATOR)?;
    match (before.trim(), after.trim()) {
        (name, "") | ("function", name) => Some(name),
        _ => None,
    }
}

pub fn spell(calls: &[(&str, &Value)], fenced: bool) -> String {
    let spell = |(name, arguments): &(&str, &Value)| match fenced {
        true => format!("{CALL}function{SEPARATOR}{name}\n{FENCE}\n{arguments}\n{FENCE_END}{CALL_END}"),
        false => format!("{CALL}{name}{SEPARATOR}{arguments}{CALL_END}"),
    };
    let calls: Vec<_> = calls.iter().map(spell).collect();
    format!("{CALLS}{}{CALLS_END}", calls.join(if fenced { "\n" } else { "" }))
}

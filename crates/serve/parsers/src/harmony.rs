//! Harmony, the format of gpt-oss. An answer is a run of messages, whose headers name a channel and maybe a recipient.

use crate::{Calls, Syntax};

pub(crate) const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
pub(crate) const END: &str = "<|end|>";
pub(crate) const CALL_END: &str = "<|call|>";
pub(crate) const RETURN: &str = "<|return|>";
pub(crate) const RECIPIENT: &str = "to=";
pub(crate) const ANALYSIS: &str = "<|channel|>analysis<|message|>";
/// A call's header has several spellings, and reaches the second stage in this one.
pub(crate) const CALL: &str = "<|channel|>commentary to=functions.";

/// What may start an answer's first header, whose role is in the prompt.
pub(crate) const OPENINGS: &[&str] = &[RECIPIENT, START, CHANNEL, CONSTRAIN, MESSAGE, END, CALL_END, RETURN];
pub(crate) const MARKERS: &[&str] = OPENINGS.split_at(1).1;

/// How each of the model's messages starts.
pub const ROLE: &str = "<|start|>assistant";

pub(crate) enum MessageKind<'a> {
    Reasoning,
    Answer,
    /// The arguments of this function.
    Call(&'a str),
}

/// The rest of the header of a call of `function`, or else of the final answer.
pub fn header(function: Option<&str>) -> String {
    match function {
        Some(name) => format!("{CALL}{name} {CONSTRAIN}json{MESSAGE}"),
        None => format!("{CHANNEL}final{MESSAGE}"),
    }
}

/// What follows a header. The recipient stands before or after the channel, and outweighs it.
pub(crate) fn body<'a>(header: &'a str, syntax: &Syntax) -> MessageKind<'a> {
    let mut recipients =
        header.split(RECIPIENT).skip(1).filter_map(|rest| rest.split(|c: char| c == '<' || c.is_whitespace()).next());
    let Some(recipient) = recipients.find(|name| !matches!(*name, "" | "assistant" | "user")) else {
        let is_analysis =
            header.rsplit_once(CHANNEL).is_some_and(|(_, name)| name.trim_start().starts_with("analysis"));
        return if is_analysis { MessageKind::Reasoning } else { MessageKind::Answer };
    };
    match recipient.strip_prefix("functions.") {
        _ if syntax.calls == Some(Calls::Arguments) => MessageKind::Answer,
        Some(name) => MessageKind::Call(name),
        None if syntax.tools.iter().any(|tool| tool.name == recipient) => MessageKind::Call(recipient),
        // The tools that it was trained with, such as `python`, are part of its thinking.
        None => MessageKind::Reasoning,
    }
}

/// Whether text that no message came of was meant as a header, and so is no part of the answer.
pub(crate) fn is_header(text: &str) -> bool {
    OPENINGS.iter().any(|opening| text.trim_start().starts_with(opening))
}

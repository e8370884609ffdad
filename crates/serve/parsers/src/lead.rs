//! What stands between a call's marker and its body: layout, a bracket, a code fence, or the function's name.

use crate::markers::{FENCE, FENCE_END, MISTRAL_ARGUMENTS, MISTRAL_ID};
use crate::tags::{QWEN, tag};
use crate::tool::NAME_BYTES;
use crate::{Calls, Syntax, ToolFormat, deepseek, gemma, harmony, kimi, python};

const LEAD_BYTES: usize = NAME_BYTES + 128;
/// More words than this are prose that speaks of a marker.
const LEAD_WORDS: usize = 4;

/// What a lead has turned out to be.
pub enum Lead<'a> {
    Unfinished,
    NoCall,
    /// The brace at its end opens an object that has the name and the arguments.
    Envelope,
    /// The brace at its end opens the arguments of this function.
    Json(&'a str),
    /// The parenthesis at its end does.
    Python(&'a str),
    /// The body of this function starts with this tag, at its end.
    Xml(&'a str, &'static str),
}

pub fn read<'a>(lead: &'a str, is_marked: bool, calls: Calls, syntax: &'a Syntax) -> Lead<'a> {
    let is_long = lead.len() > LEAD_BYTES || lead.split_whitespace().count() > LEAD_WORDS;
    // The marker of DeepSeek's list, or Kimi's, is followed by that of its first call.
    let lead = lead.trim_start();
    let lead = lead.strip_prefix(deepseek::CALL).or(lead.strip_prefix(kimi::CALL)).unwrap_or(lead);
    if calls.is_python() && lead.ends_with('(') {
        return python::name(lead).filter(|name| is_name(name)).map_or(Lead::NoCall, Lead::Python);
    }
    if let Some(before) = lead.strip_suffix('{') {
        return before_brace(before.trim(), calls, syntax).unwrap_or(Lead::NoCall);
    }
    if let Some((name, tag)) = calls.tags().heading(lead).filter(|(name, _)| is_name(name)) {
        return Lead::Xml(name, tag);
    }
    let has_marker = !calls.is_function_tag(lead) && calls.openers().iter().any(|opener| lead.ends_with(opener));
    let is_prose = !is_marked && !matches!(lead.trim_end(), "" | "[");
    if is_long || has_marker || is_prose { Lead::NoCall } else { Lead::Unfinished }
}

fn before_brace<'a>(lead: &'a str, calls: Calls, syntax: &'a Syntax) -> Option<Lead<'a>> {
    let lead = lead.strip_suffix(FENCE).or(lead.strip_suffix(FENCE_END)).unwrap_or(lead).trim_end();
    let name = match calls {
        Calls::Arguments if lead.is_empty() => &syntax.tools.first()?.name,
        Calls::Arguments => return None,
        Calls::Free(ToolFormat::Harmony) => lead.strip_suffix(harmony::MESSAGE)?,
        Calls::Free(ToolFormat::DeepSeek { .. }) => deepseek::name(lead)?,
        Calls::Free(ToolFormat::Kimi) => kimi::name(lead)?,
        Calls::Free(ToolFormat::Gemma) => lead.strip_prefix(gemma::NAME)?,
        _ if matches!(lead.trim_start_matches(FENCE).trim_start(), "" | "[") => return Some(Lead::Envelope),
        Calls::Free(ToolFormat::Mistral) if !lead.contains(' ') || lead.ends_with(MISTRAL_ARGUMENTS) => {
            let name = lead.strip_suffix(MISTRAL_ARGUMENTS).unwrap_or(lead);
            name.split_once(MISTRAL_ID).map_or(name, |(name, _)| name)
        }
        _ => match tag(lead, QWEN.function) {
            Some((name, "")) => name,
            _ => &syntax.tool(lead)?.name,
        },
    };
    Some(name.trim()).filter(|name| is_name(name) || calls == Calls::Arguments).map(Lead::Json)
}

/// A name that has run on into a marker, or into another line, is none.
fn is_name(name: &str) -> bool {
    (1..=NAME_BYTES).contains(&name.len()) && !name.contains(['<', '\n'])
}

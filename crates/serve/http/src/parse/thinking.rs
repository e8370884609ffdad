//! Whether the model is to think, and where an answer's constraint starts if it does.

use plimsoll_parsers::{ReasoningFormat, ToolFormat, harmony};
use serde_json::Value;

use super::Fields;
use crate::ApiError;
use crate::grammar::Constraint;
use crate::text::{Habits, Object};

const SWITCH: &str = "enable_thinking";
const EFFORT: &str = "reasoning_effort";
/// In Gemma's system turn, this asks for thoughts.
const GEMMA_THINKS: &str = "<|think|>";

/// A request's variables for the template, over the server's.
pub fn variables(fields: &Fields, defaults: &Object, habits: &Habits) -> Result<Object, ApiError> {
    let mut variables: Object = fields.tree("chat_template_kwargs")?.unwrap_or_default();
    if let Some(effort) = fields.get::<String>(EFFORT)? {
        variables.entry(SWITCH).or_insert((effort != "none").into());
        variables.insert(EFFORT.into(), effort.into());
    }
    let switch = variables.get(SWITCH).or(defaults.get("thinking")).or(defaults.get(SWITCH)).cloned();
    if let (Some(ToolFormat::DeepSeek { .. }), Some(switch)) = (habits.tool_format, switch) {
        variables.entry("thinking").or_insert(switch);
    }
    for (name, value) in defaults {
        variables.entry(name).or_insert_with(|| value.clone());
    }
    if habits.reasoning_format == Some(ReasoningFormat::Harmony)
        && let Some(effort) = variables.get_mut(EFFORT)
    {
        *effort = harmony_effort(effort)?.into();
    }
    Ok(variables)
}

pub fn is_off(variables: &Object) -> bool {
    variables.get(SWITCH) == Some(&Value::Bool(false))
}

/// The nearest of the three that gpt-oss was trained on.
fn harmony_effort(effort: &Value) -> Result<&'static str, ApiError> {
    match effort.as_str() {
        Some("none" | "minimal" | "low") => Ok("low"),
        Some("medium") => Ok("medium"),
        Some("high" | "xhigh" | "max") => Ok("high"),
        _ => Err(ApiError::field(EFFORT, "must be \"none\", \"low\", \"medium\" or \"high\" for this model")),
    }
}

/// Harmony has no switch, so the prompt gives the model an empty thought.
pub fn skip(prompt: &mut String, format: ReasoningFormat) {
    if format == ReasoningFormat::Harmony && prompt.ends_with(harmony::ROLE) {
        prompt.extend([format.opener(), format.closer(), harmony::ROLE]);
    }
}

/// What is known of an answer that has not begun.
pub struct Outlook<'a> {
    pub format: ReasoningFormat,
    pub habits: &'a Habits,
    pub may_think: bool,
    pub is_forced_call: bool,
    /// The function that `tool_choice` names.
    pub function: Option<&'a str>,
}

impl Outlook<'_> {
    /// Makes a constraint wait for the end of the reasoning. One that waited for reasoning that never began would hold
    /// nothing, so where the model has the choice, the prompt makes it.
    pub fn settle(&self, prompt: &mut String, constraint: &mut Constraint) {
        let (opener, closer) = (self.format.opener(), self.format.closer());
        let ends_with = |marker| prompt.trim_end().ends_with(marker);
        let (lead, waits) = match self.format {
            // After its thoughts the model might open a call of its own instead of a text.
            ReasoningFormat::Inkling if self.is_forced_call => (closer.into(), false),
            ReasoningFormat::Inkling => (String::new(), true),
            ReasoningFormat::Harmony if !self.may_think => (harmony::header(self.function), false),
            ReasoningFormat::Harmony => {
                constraint.bridge = harmony::ROLE.to_owned() + &harmony::header(self.function);
                (opener.into(), true)
            }
            _ if ends_with(opener) => (String::new(), true),
            _ if ends_with(closer) => (String::new(), false),
            ReasoningFormat::Gemma if prompt.contains(GEMMA_THINKS) => (format!("{opener}\n"), true),
            ReasoningFormat::Gemma => (String::new(), false),
            _ if self.habits.opens_reasoning => (opener.into(), true),
            _ => (String::new(), false),
        };
        prompt.push_str(&lead);
        constraint.after = waits.then(|| closer.to_owned());
    }
}

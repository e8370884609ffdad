//! A conversation as a prompt, and what that prompt leads us to expect of the answer.

use plimsoll_parsers::{ReasoningFormat, Syntax, ToolFormat};
use serde_json::Value;

use super::prompt::{Input, encode, too_many_bytes};
use super::thinking::{self, Outlook};
use super::tools::Tools;
use super::{Fields, history, quirks};
use crate::grammar::{Constraint, Shape};
use crate::text::{Object, RenderError, Template};
use crate::{ApiError, Config, Limits, Text};

/// Room for a call: twice what its tokens would take as prose, up to a limit.
const CALL_BYTES_PER_TOKEN: usize = 8;
const CALL_BYTES: std::ops::RangeInclusive<usize> = (4 << 10)..=(256 << 10);

/// Marks the end of a message that is to be continued. Its own text may also occur in the template's.
const UNFINISHED: &str = "plimsoll_unfinished_message";

/// How answers are read. What is not chosen here is picked from the chat template.
#[derive(Clone, Copy, Debug, Default)]
pub struct Parsers {
    pub tool_calls: Option<ToolFormat>,
    pub reasoning: Option<ReasoningFormat>,
}

pub struct Chat {
    pub input: Input,
    pub syntax: Syntax,
    pub parallel_calls: bool,
}

/// `constraint` is what the request's other fields ask of the answer. A forced call takes its place, and either waits
/// for the end of the reasoning.
pub fn parse(
    fields: &Fields,
    text: &Text,
    config: &Config,
    constraint: &mut Option<Constraint>,
) -> Result<Chat, ApiError> {
    let template = text.template.as_ref();
    let template = template.map_err(|reason| ApiError::bad_request(format_args!("{reason}; use /v1/completions")))?;
    let habits = &template.habits;
    let format = config.parsers.tool_calls.or(habits.tool_format).unwrap_or(ToolFormat::Hermes);
    let reasoning = config.parsers.reasoning.or(habits.reasoning_format).or(format.reasoning());

    let mut tools = Tools::parse(fields)?;
    tools.parallel &= !habits.takes_one_call;
    let forced = tools.forced_schema();
    let is_forced_call = forced.is_some();
    if let Some(schema) = forced {
        *constraint = Some(Constraint::new("tools", Shape::Json(schema)));
    }
    let (calls, callable, parallel_calls) = (tools.calls(format), tools.callable(), tools.parallel);
    let messages = history::parse(fields, &tools, habits, format)?;
    let function = tools.named().map(str::to_owned);
    quirks::fit_tools(&mut tools.declared, habits);
    let variables = thinking::variables(fields, &text.template_defaults, habits)?;
    let may_think = !thinking::is_off(&variables);
    let mut prompt = render(fields, template, variables, messages, tools.declared, &config.limits)?;
    let is_reasoning = |prompt: &str| reasoning.is_some_and(|format| prompt.trim_end().ends_with(format.opener()));
    if let Some(format) = reasoning {
        if !may_think {
            thinking::skip(&mut prompt, format);
        }
        match constraint {
            Some(constraint) if opens_answer(fields)? => {
                let outlook = Outlook { format, habits, may_think, is_forced_call, function: function.as_deref() };
                outlook.settle(&mut prompt, constraint);
            }
            Some(constraint) => constraint.after = is_reasoning(&prompt).then(|| format.closer().to_owned()),
            None => {}
        }
    }
    let starts_in_reasoning = is_reasoning(&prompt);
    let syntax = Syntax { reasoning, starts_in_reasoning, calls, tools: callable, call_bytes_max: 0 };
    let input = encode("messages", prompt, fields.flag("add_special_tokens", false)?, text, &config.limits)?;
    Ok(Chat { input, syntax, parallel_calls })
}

pub fn call_bytes_max(max_tokens: u32) -> usize {
    (CALL_BYTES_PER_TOKEN * max_tokens as usize).clamp(*CALL_BYTES.start(), *CALL_BYTES.end())
}

fn continues(fields: &Fields) -> Result<bool, ApiError> {
    fields.flag("continue_final_message", false)
}

fn opens_answer(fields: &Fields) -> Result<bool, ApiError> {
    fields.flag("add_generation_prompt", !continues(fields)?)
}

fn render(
    fields: &Fields,
    template: &Template,
    mut variables: Object,
    mut messages: Vec<Object>,
    tools: Vec<Value>,
    limits: &Limits,
) -> Result<String, ApiError> {
    let (continues, opens_answer) = (continues(fields)?, opens_answer(fields)?);
    if continues && opens_answer {
        return Err(ApiError::field("continue_final_message", "needs `add_generation_prompt` to be false"));
    }
    if let Some(Value::String(content)) = messages.last_mut().filter(|_| continues).map(|last| &mut last["content"]) {
        content.extend([UNFINISHED, " "]);
    }
    variables.insert("messages".into(), messages.into());
    variables.insert("add_generation_prompt".into(), opens_answer.into());
    if !tools.is_empty() {
        variables.insert("tools".into(), tools.into());
    }
    for name in ["tools", "documents"] {
        variables.entry(name).or_insert(Value::Null);
    }
    let mut prompt = template.render(&variables, limits.prompt_bytes()).map_err(|error| match error {
        RenderError::TooLong => too_many_bytes(limits),
        RenderError::Failed(error) => {
            ApiError::field("messages", format_args!("cannot go into the model's template: {error}"))
        }
    })?;
    if continues {
        reopen(&mut prompt)?;
    }
    Ok(prompt)
}

/// Takes off whatever the template put after the last message, so that the model goes on with it.
fn reopen(prompt: &mut String) -> Result<(), ApiError> {
    let (before, after) = prompt.rsplit_once(UNFINISHED).ok_or_else(|| {
        ApiError::field("continue_final_message", "needs a last message with text that the template keeps")
    })?;
    // The space after the mark is gone where the template trims its messages.
    prompt.truncate(if after.starts_with(' ') { before.len() } else { before.trim_end().len() });
    Ok(())
}

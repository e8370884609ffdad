//! A conversation's messages, in a form of which the model's template drops nothing.

use plimsoll_parsers::ToolFormat;
use serde_json::{Value, json};

use super::body::Body;
use super::field::{Name, Named};
use super::quirks;
use super::quoting::Quoter;
use super::request::{ChatMessage, Role, append};
use super::tools::{ToolChoice, Tools};
use crate::ApiError;
use crate::text::{Capabilities, Template};

/// Each costs a trial of the template.
const OTHER_ROLES_MAX: usize = 8;

pub fn fit(
    Named { name, value: mut messages }: Named<Vec<ChatMessage>>,
    tools: &Tools,
    quoter: &Quoter,
    template: &Template,
    format: ToolFormat,
) -> Result<Vec<ChatMessage>, ApiError> {
    let (capabilities, body) = (&template.capabilities, quoter.body);
    messages.shrink_to_fit();
    refuse_unshown(name, &messages, template)?;
    if format == ToolFormat::Kimi {
        quirks::number_ids(&mut messages);
    }
    for message in &mut messages {
        if format == ToolFormat::Mistral {
            quirks::shorten_ids(message);
        }
        quoter.message(name, message)?;
        if !capabilities.shows_calls && !message.calls.is_empty() {
            spell_calls(name, message, body, format)?;
        }
    }
    if !capabilities.shows_tools && tools.choice != ToolChoice::None {
        instruct(&mut messages, &describe_tools(tools, format)?);
    }
    if !tools.hosted.is_empty() {
        instruct(&mut messages, &format!("These tools are not available here: {}.", tools.hosted.join(", ")));
    }
    quirks::fit_calls(name, fit_roles(messages, !tools.declared.is_empty(), capabilities), body, capabilities)
}

/// What no change of form would bring into the prompt.
fn refuse_unshown(name: Name, messages: &[ChatMessage], template: &Template) -> Result<(), ApiError> {
    let refuse = |complaint: &str| Err(ApiError::field(name, complaint));
    if messages.is_empty() {
        return refuse("must have at least one message");
    }
    if template.capabilities.drops_history && messages.iter().filter(|message| message.role != Role::System).count() > 1
    {
        return refuse("has several turns, and this model's chat template shows one; send only that");
    }
    let mut shown = Vec::new();
    for message in messages {
        if !message.calls.is_empty() && message.role != Role::Assistant {
            return refuse("has tool calls in a message that is not the assistant's; move them");
        }
        if let Role::Other(role) = &message.role
            && !shown.contains(&role)
        {
            if shown.len() == OTHER_ROLES_MAX || !template.shows_role(role) {
                let cure = "use \"system\", \"user\", \"assistant\" or \"tool\"";
                return refuse(&format!("has the role {role:?}, which this model lacks; {cure}"));
            }
            shown.push(role);
        }
    }
    Ok(())
}

fn spell_calls(name: Name, message: &mut ChatMessage, body: &Body, format: ToolFormat) -> Result<(), ApiError> {
    let calls = std::mem::take(&mut message.calls);
    let arguments = body.keep(&Vec::from_iter(calls.iter().map(|call| &call.arguments)), usize::MAX)?;
    let (sent_bytes, arguments) = (arguments.get().len(), body.tree::<Vec<Value>>(name, arguments.get())?);
    let text = format.spell(&Vec::from_iter(calls.iter().map(|call| &*call.name).zip(&arguments)));
    append(&mut message.content, "\n", &text);
    body.spend_on_text(text.len().saturating_sub(sent_bytes))
}

fn describe_tools(tools: &Tools, format: ToolFormat) -> Result<String, ApiError> {
    let mut text = "You can call these functions:\n".to_owned();
    for function in &tools.declared {
        text.extend([&serde_json::to_string(function).map_err(ApiError::internal)?, "\n"]);
    }
    let example = format.spell(&[("FUNCTION", &json!({"PARAMETER": "VALUE"}))]);
    Ok(text + "\nTo call one, write:\n" + &example)
}

/// Adds to the first system message.
fn instruct(messages: &mut Vec<ChatMessage>, text: &str) {
    if messages[0].role != Role::System {
        messages.reserve_exact(1);
        messages.insert(0, ChatMessage::new(Role::System, String::new()));
    }
    append(&mut messages[0].content, "\n\n", text);
}

/// A message whose role the template has no place for becomes the user's, and joins its neighbours so that turns
/// still alternate. It stays where it was, which keeps the cache of all that came before it.
fn fit_roles(messages: Vec<ChatMessage>, has_tools: bool, capabilities: &Capabilities) -> Vec<ChatMessage> {
    let Capabilities { shows_results, shows_lone_results, shows_later_system, needs_alternation, .. } = *capabilities;
    let is_user = |message: &ChatMessage| message.role == Role::User;
    let shows_first_system =
        capabilities.takes_first_system(has_tools, messages.iter().any(is_user), messages.last().is_some_and(is_user));
    let mut follows_calls = false;
    let (mut fitted, mut last_was_moved) = (Vec::<ChatMessage>::with_capacity(messages.len()), false);
    for mut message in messages {
        let is_result = message.role == Role::Tool && !(shows_results && (follows_calls || shows_lone_results));
        follows_calls = !message.calls.is_empty() || (follows_calls && message.role == Role::Tool);
        let shows_system = if fitted.is_empty() { shows_first_system } else { shows_later_system };
        let is_system = message.role == Role::System && !shows_system;
        let is_moved = is_result || is_system;
        if is_result {
            message.content = ["<tool_response>\n", &message.content, "\n</tool_response>"].concat();
        }
        if is_moved {
            message.role = Role::User;
        }
        let joins = |last: &ChatMessage| match last.role {
            Role::User => message.role == Role::User && (is_moved || last_was_moved || needs_alternation),
            Role::Assistant => message.role == Role::Assistant && needs_alternation && last.calls.is_empty(),
            Role::System | Role::Tool => is_system,
            Role::Other(_) => false,
        };
        match fitted.last_mut().filter(|last| joins(last)) {
            Some(last) => {
                append(&mut last.content, "\n\n", &message.content);
                if let Some(reasoning) = message.reasoning {
                    append(last.reasoning.get_or_insert_default(), "\n\n", &reasoning);
                }
                last.calls = message.calls;
            }
            None => fitted.push(message),
        }
        last_was_moved = is_moved;
    }
    fitted
}

//! Calls and tools in the shapes that particular templates need, lest they refuse, drop or misplace them.

use std::collections::{HashMap, VecDeque};
use std::mem::take;

use plimsoll_parsers::{ToolFormat, kimi};
use serde_json::Value;

use super::body::Body;
use super::field::Name;
use super::request::{ChatMessage, Role, append};
use super::tools::Function;
use crate::ApiError;
use crate::text::{Capabilities, dumps};

/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID_LETTERS: usize = 9;

/// Kimi's template shows a call's id and not its name, so the id must hold the name, as those that the model writes do.
pub fn number_ids(messages: &mut [ChatMessage]) {
    let (mut count, mut unanswered) = (0, HashMap::new());
    for message in messages {
        if let Some(id) = message.call_id.as_ref().and_then(|sent| unanswered.remove(sent)) {
            message.call_id = Some(id);
        }
        for call in &mut message.calls {
            let id = kimi::id(&call.name, count);
            unanswered.extend(call.id.replace(id.clone()).map(|sent| (sent, id)));
            count += 1;
        }
    }
}

pub fn fit_calls(
    name: Name,
    mut messages: Vec<ChatMessage>,
    body: &Body,
    capabilities: &Capabilities,
) -> Result<Vec<ChatMessage>, ApiError> {
    if capabilities.takes_one_call {
        let added_turns = messages.iter().map(|message| message.calls.len().saturating_sub(1)).sum();
        body.spend(added_turns)?;
        messages = one_call_a_turn(messages, added_turns);
    }
    let is_beside_calls = |message: &ChatMessage| !message.calls.is_empty() && !message.content.is_empty();
    let texts = messages.iter().filter(|message| is_beside_calls(message)).count();
    let mut fitted = Vec::<ChatMessage>::with_capacity(messages.len() + texts);
    for mut message in messages {
        if capabilities.takes_arguments_as_text {
            for call in &mut message.calls {
                let text = dumps(&body.tree(name, call.arguments.get())?);
                call.arguments = body.keep(&text, call.arguments.get().len())?;
            }
        }
        match capabilities.tool_format {
            _ if !is_beside_calls(&message) => {}
            // Beside a call the template takes thoughts or text, but not both, and shows either as thoughts.
            Some(ToolFormat::Harmony) => {
                let text = std::mem::replace(&mut message.content, message.reasoning.take().unwrap_or_default());
                append(&mut message.content, "\n\n", &text);
            }
            // The text would come after the results, and end the turn that the model is to go on with.
            Some(ToolFormat::Gemma) => fitted.push(text_before_calls(&mut message, capabilities)),
            _ if capabilities.shows_text_beside_calls => {}
            _ => match fitted.last_mut().filter(|_| !capabilities.shows_text_before_calls) {
                Some(last) => append(&mut last.content, "\n\n", &format!("Assistant: {}", take(&mut message.content))),
                None => fitted.push(text_before_calls(&mut message, capabilities)),
            },
        }
        fitted.push(message);
    }
    Ok(fitted)
}

/// Harmony's template adds descriptions and some defaults to strings, and so fails on anything else.
pub fn fit_tools(functions: &mut [Function], body: &Body, capabilities: &Capabilities) -> Result<(), ApiError> {
    if capabilities.tool_format != Some(ToolFormat::Harmony) {
        return Ok(());
    }
    for function in functions {
        function.description.get_or_insert_default();
        let mut parameters = function.schema(body)?;
        let properties = parameters.get_mut("properties").and_then(Value::as_object_mut);
        for schema in properties.into_iter().flat_map(|properties| properties.values_mut()) {
            let has_choices = schema.get("enum").or(schema.get("oneOf")).is_some();
            if let Some(default) = schema.get_mut("default").filter(|default| has_choices && !default.is_string()) {
                *default = dumps(default).into();
            }
        }
        if let Some(json) = &mut function.parameters {
            *json = body.keep(&parameters, json.get().len())?;
        }
    }
    Ok(())
}

pub fn shorten_ids(message: &mut ChatMessage) {
    for id in message.calls.iter_mut().map(|call| &mut call.id).chain([&mut message.call_id]).flatten() {
        id.retain(|c| c.is_ascii_alphanumeric());
        *id = format!("{:0>MISTRAL_ID_LETTERS$}", &id[id.len().saturating_sub(MISTRAL_ID_LETTERS)..]);
    }
}

/// Each call gets a turn of its own, followed by its result: the one with its id, or else the next.
fn one_call_a_turn(messages: Vec<ChatMessage>, added_turns: usize) -> Vec<ChatMessage> {
    let mut turns = Vec::with_capacity(messages.len() + added_turns);
    let mut messages = messages.into_iter().peekable();
    while let Some(mut message) = messages.next() {
        if message.calls.is_empty() {
            turns.push(message);
            continue;
        }
        let mut results = VecDeque::from_iter(std::iter::from_fn(|| messages.next_if(|next| next.role == Role::Tool)));
        let (calls, mut first) = (take(&mut message.calls), Some(message));
        for call in calls {
            let own = results.iter().position(|result| result.call_id == call.id);
            let mut turn = first.take().unwrap_or_else(|| ChatMessage::new(Role::Assistant, String::new()));
            turn.add_call(call);
            turns.push(turn);
            turns.extend(results.remove(own.unwrap_or(0)));
        }
        turns.extend(results);
    }
    turns
}

fn text_before_calls(message: &mut ChatMessage, capabilities: &Capabilities) -> ChatMessage {
    let reasoning = message.reasoning.take_if(|_| capabilities.shows_reasoning_without_calls);
    ChatMessage { reasoning, ..ChatMessage::new(Role::Assistant, take(&mut message.content)) }
}

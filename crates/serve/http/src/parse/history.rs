//! `messages`, in a form of which the model's template drops nothing.

use plimsoll_parsers::ToolFormat;
use serde_json::{Value, json};

use super::tools::{Choice, Tools};
use super::{Fields, quirks};
use crate::ApiError;
use crate::text::{Habits, Object};

const NAME: &str = "messages";
/// Mistral's templates refuse an id of any other length.
const MISTRAL_ID_LETTERS: usize = 9;
/// The strings, lists and objects of a turn that is added for a call.
const TURN_VALUES: usize = 7;

/// At least one message, each with a string for its role and its content.
pub fn parse(fields: &Fields, tools: &Tools, habits: &Habits, format: ToolFormat) -> Result<Vec<Object>, ApiError> {
    let mut messages: Vec<Object> = fields.tree(NAME)?.unwrap_or_default();
    if messages.is_empty() {
        return Err(ApiError::field(NAME, "must have at least one message"));
    }
    let mut values_left = fields.values_max();
    for message in &mut messages {
        standardise(message)?;
        read_calls(message, habits, &mut values_left)?;
        if format == ToolFormat::Mistral {
            shorten_ids(message);
        }
        if !habits.shows_calls {
            spell_calls(message, format);
        }
    }
    if !habits.shows_tools && tools.choice != Choice::None {
        describe_tools(&mut messages, tools, format);
    }
    Ok(quirks::fit_calls(fit_roles(messages, habits), habits))
}

/// A string, or the texts of a list of parts, which is what templates for text expect.
pub fn text_of(content: Value) -> Result<String, ApiError> {
    match content {
        Value::Null => Ok(String::new()),
        Value::String(text) => Ok(text),
        Value::Array(parts) => Ok(parts.iter().map(part_text).collect::<Result<Vec<_>, _>>()?.join("\n")),
        _ => Err(ApiError::field(NAME, "must have a string or a list of parts as `content`")),
    }
}

fn part_text(part: &Value) -> Result<&str, ApiError> {
    let text = match part["type"].as_str() {
        None => part.as_str().or(part["text"].as_str()),
        Some("text" | "input_text" | "output_text" | "reasoning_text") => part["text"].as_str(),
        Some("refusal") => part["refusal"].as_str(),
        Some("tool_reference") => part["tool_name"].as_str(),
        Some(kind) => return Err(ApiError::field(NAME, format_args!("has a part of type {kind:?}; send only text"))),
    };
    text.ok_or_else(|| ApiError::field(NAME, "has a content part without `text`"))
}

fn standardise(message: &mut Object) -> Result<(), ApiError> {
    match message.get_mut("role") {
        Some(role) if role == "developer" => *role = json!("system"),
        Some(Value::String(_)) => {}
        _ => return Err(ApiError::field(NAME, "must each have a `role`")),
    }
    // Clients send back the empty `tool_calls` of a reply, and templates only ask whether the key is there.
    message.retain(|_, value| !value.is_null() && *value != json!([]));
    if message.contains_key("function_call") {
        return Err(ApiError::field(NAME, "has a `function_call`; send it in `tool_calls`"));
    }
    let content = message.entry("content").or_insert(Value::Null);
    *content = text_of(content.take())?.into();
    // Templates know it by either name.
    if let Some(reasoning) = message.get("reasoning").or(message.get("reasoning_content")).cloned() {
        message.extend(["reasoning", "reasoning_content"].map(|key| (key.to_owned(), reasoning.clone())));
    }
    Ok(())
}

/// Clients send arguments as JSON in a string, and templates take an object.
fn read_calls(message: &mut Object, habits: &Habits, values_left: &mut usize) -> Result<(), ApiError> {
    let Some(calls) = message.get_mut("tool_calls") else { return Ok(()) };
    let unnamed = || ApiError::field(NAME, "has a tool call without a function's name");
    let too_many = || ApiError::field(NAME, "has too many values in its calls and their arguments; send fewer");
    let calls = calls.as_array_mut().ok_or_else(unnamed)?;
    if habits.takes_one_call {
        *values_left = values_left.checked_sub(TURN_VALUES * calls.len().saturating_sub(1)).ok_or_else(too_many)?;
    }
    for call in calls {
        let name = call["function"]["name"].as_str().ok_or_else(unnamed)?.to_owned();
        let arguments = &mut call["function"]["arguments"];
        match arguments.as_str().map(str::trim) {
            None if arguments.is_null() => *arguments = json!({}),
            None => {}
            Some("" | "null") => *arguments = json!({}),
            Some(json) => {
                *values_left = values_left.checked_sub(Fields::values_in(json)).ok_or_else(too_many)?;
                *arguments = serde_json::from_str(json).unwrap_or_default();
            }
        }
        if !arguments.is_object() {
            return Err(ApiError::field(
                NAME,
                format_args!("has a call of {name:?} whose arguments are no JSON object"),
            ));
        }
    }
    Ok(())
}

fn shorten_ids(message: &mut Object) {
    let shorten = |id: Option<&mut Value>| {
        if let Some(Value::String(id)) = id {
            id.retain(|c| c.is_ascii_alphanumeric());
            *id = format!("{:0>MISTRAL_ID_LETTERS$}", &id[id.len().saturating_sub(MISTRAL_ID_LETTERS)..]);
        }
    };
    shorten(message.get_mut("tool_call_id"));
    let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut);
    calls.into_iter().flatten().for_each(|call| shorten(call.get_mut("id")));
}

fn spell_calls(message: &mut Object, format: ToolFormat) {
    let Some(Value::Array(calls)) = message.shift_remove("tool_calls") else { return };
    let functions = calls.iter().map(|call| &call["function"]);
    let calls = Vec::from_iter(functions.map(|it| (it["name"].as_str().unwrap_or_default(), &it["arguments"])));
    append(message, "\n", &format.spell(&calls));
}

fn describe_tools(messages: &mut Vec<Object>, tools: &Tools, format: ToolFormat) {
    if messages[0]["role"] != "system" {
        messages.insert(0, Object::from_iter([("role".into(), json!("system")), ("content".into(), json!(""))]));
    }
    let functions: String = tools.declared.iter().map(|tool| format!("{}\n", tool["function"])).collect();
    let example = format.spell(&[("FUNCTION", &json!({"PARAMETER": "VALUE"}))]);
    let text = format!("You can call these functions:\n{functions}\nTo call one, write:\n{example}");
    append(&mut messages[0], "\n\n", &text);
}

/// A message whose role the template has no place for becomes the user's, and joins its neighbours so that turns
/// still alternate. It stays where it was, which keeps the cache of all that came before it.
fn fit_roles(messages: Vec<Object>, habits: &Habits) -> Vec<Object> {
    let (mut fitted, mut last_was_moved) = (Vec::<Object>::new(), false);
    for mut message in messages {
        let is_result = message["role"] == "tool" && !habits.shows_results;
        let shows_system = if fitted.is_empty() { habits.shows_first_system } else { habits.shows_later_system };
        let is_system = message["role"] == "system" && !shows_system;
        let is_moved = is_result || is_system;
        if is_result {
            message["content"] = format!("<tool_response>\n{}\n</tool_response>", content(&message)).into();
        }
        if is_moved {
            message["role"] = json!("user");
        }
        let joins = |last: &Object| match last["role"].as_str() {
            Some("user") => message["role"] == "user" && (is_moved || last_was_moved || habits.needs_alternation),
            Some("assistant") => {
                message["role"] == "assistant" && habits.needs_alternation && !last.contains_key("tool_calls")
            }
            Some("system" | "tool") => is_system,
            _ => false,
        };
        match fitted.last_mut().filter(|last| joins(last)) {
            Some(last) => {
                append(last, "\n\n", content(&message));
                last.extend(message.shift_remove_entry("tool_calls"));
            }
            None => fitted.push(message),
        }
        last_was_moved = is_moved;
    }
    fitted
}

pub fn content(message: &Object) -> &str {
    message["content"].as_str().unwrap_or_default()
}

pub fn append(message: &mut Object, gap: &str, text: &str) {
    if let Value::String(content) = &mut message["content"] {
        content.extend([if content.is_empty() { "" } else { gap }, text]);
    }
}

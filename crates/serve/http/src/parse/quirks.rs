//! Calls and tools in the shapes that particular templates need, lest they refuse, drop or misplace them.

use std::collections::VecDeque;

use plimsoll_parsers::ToolFormat;
use serde_json::{Value, json};

use super::history::{append, content};
use crate::text::{Habits, Object, dumps};

const CALLS: &str = "tool_calls";

pub fn fit_calls(mut messages: Vec<Object>, habits: &Habits) -> Vec<Object> {
    if habits.takes_one_call {
        messages = one_call_a_turn(messages);
    }
    let mut fitted = Vec::with_capacity(messages.len());
    for mut message in messages {
        if let Some(Value::Array(calls)) = message.get_mut(CALLS).filter(|_| habits.takes_arguments_as_text) {
            calls.iter_mut().map(|call| &mut call["function"]["arguments"]).for_each(|it| *it = dumps(it).into());
        }
        let (has_calls, has_text) = (message.contains_key(CALLS), !content(&message).is_empty());
        match habits.tool_format {
            // Any string would be a block of its own, which the model never wrote.
            Some(ToolFormat::Inkling) if has_calls && !has_text => message["content"] = Value::Null,
            Some(ToolFormat::Harmony) => name_thinking(&mut message),
            // The text would come after the results, and end the turn that the model is to go on with.
            Some(ToolFormat::Gemma) if has_calls && has_text => fitted.push(text_before_calls(&mut message, habits)),
            _ => {}
        }
        fitted.push(message);
    }
    fitted
}

/// Harmony's template adds descriptions and some defaults to strings, and so fails on anything else.
pub fn fit_tools(tools: &mut [Value], habits: &Habits) {
    if habits.tool_format != Some(ToolFormat::Harmony) {
        return;
    }
    for function in tools.iter_mut().map(|tool| &mut tool["function"]) {
        if function["description"].is_null() {
            function["description"] = json!("");
        }
        let properties = function.pointer_mut("/parameters/properties").and_then(Value::as_object_mut);
        for schema in properties.into_iter().flat_map(|properties| properties.values_mut()) {
            let has_choices = schema.get("enum").or(schema.get("oneOf")).is_some();
            if let Some(default) = schema.get_mut("default").filter(|default| has_choices && !default.is_string()) {
                *default = dumps(default).into();
            }
        }
    }
}

/// Each call gets a turn of its own, followed by its result: the one with its id, or else the next.
fn one_call_a_turn(messages: Vec<Object>) -> Vec<Object> {
    let (mut turns, mut messages) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = messages.next() {
        let Some(Value::Array(calls)) = message.get_mut(CALLS).map(Value::take) else {
            turns.push(message);
            continue;
        };
        let mut results = VecDeque::from_iter(std::iter::from_fn(|| messages.next_if(|next| next["role"] == "tool")));
        let mut first = Some(message);
        for call in calls {
            let own = results.iter().position(|result| result.get("tool_call_id") == call.get("id"));
            let mut turn = first.take().unwrap_or_else(|| assistant(json!("")));
            turn.insert(CALLS.into(), Value::Array(vec![call]));
            turns.push(turn);
            turns.extend(results.remove(own.unwrap_or(0)));
        }
        turns.extend(results);
    }
    turns
}

/// Beside a call the template takes thoughts or text, but not both, and shows either as thoughts.
fn name_thinking(message: &mut Object) {
    let Some(thoughts) = message.shift_remove("thinking").or(message.shift_remove("reasoning")) else { return };
    if message.contains_key(CALLS) && thoughts.is_string() && !content(message).is_empty() {
        let text = std::mem::replace(&mut message["content"], thoughts);
        append(message, "\n\n", text.as_str().unwrap_or_default());
    } else {
        message.insert("thinking".into(), thoughts);
    }
}

fn text_before_calls(message: &mut Object, habits: &Habits) -> Object {
    let mut text = assistant(std::mem::replace(&mut message["content"], json!("")));
    if habits.shows_reasoning_without_calls {
        text.extend(["reasoning", "reasoning_content"].into_iter().filter_map(|key| message.shift_remove_entry(key)));
    }
    text
}

fn assistant(content: Value) -> Object {
    Object::from_iter([("role".into(), json!("assistant")), ("content".into(), content)])
}

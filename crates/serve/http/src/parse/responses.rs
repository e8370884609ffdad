//! OpenAI's Responses API, without stored state.

use serde_json::{Value, json};

use super::Fields;
use super::dialect::{Names, Translation, add_call, function, take};
use super::history::text_of;
use crate::ApiError;

pub const NAMES: Names = &[
    ("messages", "input"),
    ("max_completion_tokens", "max_output_tokens"),
    ("max_tokens", "max_output_tokens"),
    ("response_format", "text.format"),
    ("reasoning_effort", "reasoning.effort"),
];
const STATEFUL: &[&str] = &["previous_response_id", "conversation"];
/// Joins the name of a namespace of tools to the name of one of them.
const NAMESPACE_MARK: &str = "__";

/// What a response repeats of its request.
#[derive(Default)]
pub struct Settings {
    /// Members of a JSON object, each after a comma.
    pub members: String,
    /// Names, each followed by a comma, which none of them has.
    namespaces: String,
}

impl Settings {
    /// The namespace and the name that the client knows a function by.
    pub fn split_name<'a>(&'a self, name: &'a str) -> (Option<&'a str>, &'a str) {
        let split = |namespace| Some((Some(namespace), name.strip_prefix(namespace)?.strip_prefix(NAMESPACE_MARK)?));
        self.namespaces.split_terminator(',').filter_map(split).max().unwrap_or((None, name))
    }

    pub fn heap_bytes(&self) -> usize {
        self.members.capacity() + self.namespaces.capacity()
    }
}

pub fn translate(fields: &Fields) -> Result<(Translation, Settings), ApiError> {
    refuse_unsupported(fields)?;
    let mut chat = Translation::new(fields, &["background", "prompt"])?;
    let mut settings = Settings { members: repeated(fields)?, namespaces: String::new() };
    let field = |name| fields.tree::<Value>(name).map(Option::unwrap_or_default);
    chat.set("messages", messages(fields)?.into());
    chat.set("tools", tools(fields, &mut settings.namespaces)?.into());
    let choice = field("tool_choice")?;
    if choice["type"] == "function" {
        chat.set("tool_choice", json!({"function": {"name": choice["name"]}}));
    }
    chat.set("max_completion_tokens", field("max_output_tokens")?);
    chat.set("reasoning_effort", take(&mut field("reasoning")?, "effort"));
    chat.set_format(&field("text")?["format"]);
    Ok((chat, settings))
}

fn refuse_unsupported(fields: &Fields) -> Result<(), ApiError> {
    if let Some(name) = STATEFUL.iter().find(|name| fields.is_set(name)) {
        return Err(ApiError::field(name, "needs stored responses, and none are kept; send all turns as `input`"));
    }
    if fields.get::<String>("truncation")?.is_some_and(|truncation| truncation != "disabled") {
        return Err(ApiError::field("truncation", "must be \"disabled\"; shorten `input` instead"));
    }
    if fields.strings("include")?.iter().any(|extra| extra.ends_with("logprobs")) {
        return Err(ApiError::field("include", "cannot have logprobs; use /v1/chat/completions for them"));
    }
    Ok(())
}

fn repeated(fields: &Fields) -> Result<String, ApiError> {
    let defaults = [("tools", json!([])), ("tool_choice", json!("auto")), ("parallel_tool_calls", json!(true))];
    let optional = ["instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p"];
    let mut members = String::new();
    for (name, default) in defaults.into_iter().chain(optional.map(|name| (name, Value::Null))) {
        members += &format!(",\"{name}\":{}", fields.tree(name)?.unwrap_or(default));
    }
    members.shrink_to_fit();
    Ok(members)
}

fn messages(fields: &Fields) -> Result<Vec<Value>, ApiError> {
    let items = match fields.tree("input")? {
        Some(Value::String(text)) => vec![json!({"role": "user", "content": text})],
        Some(Value::Array(items)) => items,
        _ => return Err(ApiError::field("input", "must be a string or a list of items")),
    };
    let instructions = fields.get::<String>("instructions")?.filter(|text| !text.is_empty());
    let mut messages = Vec::from_iter(instructions.map(|text| json!({"role": "system", "content": text})));
    for mut item in items {
        let (kind, name) = (take(&mut item, "type"), qualified(item["namespace"].as_str(), &item["name"]));
        let mut member = |key| take(&mut item, key);
        match kind.as_str().unwrap_or("message") {
            "message" => match member("role") {
                role if role == "assistant" => turn(&mut messages, &["content"])["content"] = member("content"),
                role => messages.push(json!({"role": role, "content": member("content")})),
            },
            "reasoning" => {
                let text = text_of(member("content"))?;
                if !text.is_empty() {
                    turn(&mut messages, &["reasoning"])["reasoning"] = text.into();
                }
            }
            "function_call" => add_call(turn(&mut messages, &[]), member("call_id"), name, member("arguments")),
            "function_call_output" => {
                messages.push(json!({"role": "tool", "tool_call_id": member("call_id"), "content": member("output")}));
            }
            // What a hosted tool did goes the way of the tool.
            "web_search_call" | "file_search_call" | "code_interpreter_call" => {}
            kind => return Err(ApiError::field("input", format_args!("has an item of type {kind:?}; leave it out"))),
        }
    }
    Ok(messages)
}

/// The assistant's message that an item belongs to: the last, if that still lacks these members.
fn turn<'a>(messages: &'a mut Vec<Value>, lacks: &[&str]) -> &'a mut Value {
    let goes_on = |last: &Value| last["role"] == "assistant" && lacks.iter().all(|key| last[key].is_null());
    if !messages.last().is_some_and(goes_on) {
        messages.push(json!({"role": "assistant"}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}

fn tools(fields: &Fields, namespaces: &mut String) -> Result<Vec<Value>, ApiError> {
    const NAMESPACE_BYTES: usize = 128;
    let nested = |mut tool: Value, namespace: Option<&str>| match tool["type"].as_str() {
        Some("function") => {
            let name = qualified(namespace, &tool["name"]);
            function(name, take(&mut tool, "description"), take(&mut tool, "parameters"))
        }
        _ => tool,
    };
    let mut tools = Vec::new();
    for mut tool in fields.tree::<Vec<Value>>("tools")?.unwrap_or_default() {
        if tool["type"] != "namespace" {
            tools.push(nested(tool, None));
            continue;
        }
        match (take(&mut tool, "name"), take(&mut tool, "tools")) {
            (Value::String(name), Value::Array(members)) if name.len() <= NAMESPACE_BYTES && !name.contains(',') => {
                tools.extend(members.into_iter().map(|member| nested(member, Some(&name))));
                namespaces.extend([&name, ","]);
            }
            _ => {
                return Err(ApiError::field(
                    "tools",
                    "has a namespace without a short plain `name`, or without `tools`",
                ));
            }
        }
    }
    Ok(tools)
}

fn qualified(namespace: Option<&str>, name: &Value) -> Value {
    match (namespace, name.as_str()) {
        (Some(namespace), Some(name)) => format!("{namespace}{NAMESPACE_MARK}{name}").into(),
        _ => name.clone(),
    }
}

//! Anthropic's Messages API.

use serde::Deserialize;
use serde_json::{Value, json};

use super::Fields;
use super::dialect::{Names, Translation, add_call, function, take};
use super::history::text_of;
use crate::ApiError;
use crate::text::Object;

pub const NAMES: Names = &[
    ("stop", "stop_sequences"),
    ("response_format", "output_config.format"),
    ("reasoning_effort", "output_config.effort"),
    ("parallel_tool_calls", "tool_choice.disable_parallel_tool_use"),
    ("continue_final_message", "messages"),
];
/// Starts a block of accounting that differs in every request, and would spoil the cache of all that follows it.
const BILLING_BLOCK: &str = "x-anthropic-billing-header";

#[derive(Deserialize)]
struct ToolChoice {
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

pub fn translate(fields: &Fields) -> Result<Translation, ApiError> {
    let mut chat = Translation::new(fields, &["container", "mcp_servers"])?;
    let field = |name| fields.tree::<Value>(name).map(Option::unwrap_or_default);
    let messages = messages(fields)?;
    let is_begun =
        |last: &Value| last["role"] == "assistant" && last["content"] != json!([]) && last["tool_calls"].is_null();
    chat.set("continue_final_message", messages.last().is_some_and(is_begun).into());
    chat.set("messages", messages.into());
    chat.set("stop", field("stop_sequences")?);

    let tools = fields.tree::<Vec<Value>>("tools")?.unwrap_or_default();
    chat.set("tools", tools.into_iter().map(tool).collect());
    if let Some(choice) = fields.get::<ToolChoice>("tool_choice")? {
        chat.set("parallel_tool_calls", choice.disable_parallel_tool_use.map(|single| !single).into());
        chat.set("tool_choice", tool_choice(choice));
    }

    let mut output = field("output_config")?;
    let thinks = field("thinking")?["type"].as_str().map(|kind| kind != "disabled");
    chat.set("reasoning_effort", if thinks == Some(false) { json!("none") } else { take(&mut output, "effort") });
    chat.set_format(&field("output_format")?);
    chat.set_format(&output["format"]);
    if let Some(thinks) = thinks {
        let mut variables: Object = fields.tree("chat_template_kwargs")?.unwrap_or_default();
        variables.insert("enable_thinking".into(), thinks.into());
        chat.set("chat_template_kwargs", variables.into());
    }
    Ok(chat)
}

fn messages(fields: &Fields) -> Result<Vec<Value>, ApiError> {
    let mut messages = Vec::new();
    if let Some(system) = fields.tree("system")? {
        let rename = |error: ApiError| error.renamed(&[("messages", "system")]);
        let text = text_of(blocks(system).map_err(rename)?.into()).map_err(rename)?;
        messages.extend((!text.is_empty()).then(|| json!({"role": "system", "content": text})));
    }
    for mut message in fields.tree::<Vec<Value>>("messages")?.unwrap_or_default() {
        add_message(&mut messages, take(&mut message, "role"), blocks(take(&mut message, "content"))?)?;
    }
    Ok(messages)
}

fn blocks(content: Value) -> Result<Vec<Value>, ApiError> {
    let mut blocks = match content {
        Value::String(text) => vec![json!({"type": "text", "text": text})],
        Value::Array(blocks) => blocks,
        _ => return Err(ApiError::field("messages", "must have a string or a list of blocks as its content")),
    };
    blocks
        .retain(|block| !block["text"].as_str().is_some_and(|text| text.is_empty() || text.starts_with(BILLING_BLOCK)));
    Ok(blocks)
}

/// Each result in the message becomes a message of its own, before it.
fn add_message(messages: &mut Vec<Value>, role: Value, blocks: Vec<Value>) -> Result<(), ApiError> {
    let (mut message, mut parts, mut thoughts, before) = (json!({"role": role}), vec![], vec![], messages.len());
    for mut block in blocks {
        let kind = block["type"].as_str().unwrap_or_default().to_owned();
        let mut member = |key| take(&mut block, key);
        match kind.as_str() {
            "thinking" => thoughts.push(member("thinking")),
            "tool_use" => add_call(&mut message, member("id"), member("name"), member("input")),
            "tool_result" => {
                let verdict = if member("is_error") == true { "Error: " } else { "" };
                let content = verdict.to_owned() + &text_of(member("content"))?;
                messages.push(json!({"role": "tool", "tool_call_id": member("tool_use_id"), "content": content}));
            }
            // Only Anthropic's servers can read the first, and hosted tools are skipped.
            "redacted_thinking" | "server_tool_use" | "web_search_tool_result" | "web_fetch_tool_result" => {}
            _ => parts.push(block),
        }
    }
    if !thoughts.is_empty() {
        message["reasoning"] = text_of(thoughts.into())?.into();
    }
    if !parts.is_empty() || messages.len() == before {
        message["content"] = parts.into();
        messages.push(message);
    }
    Ok(())
}

fn tool(mut tool: Value) -> Value {
    match tool["type"].as_str() {
        None | Some("custom") => {
            let [name, description, schema] = ["name", "description", "input_schema"].map(|key| take(&mut tool, key));
            function(name, description, schema)
        }
        Some(_) => tool,
    }
}

fn tool_choice(choice: ToolChoice) -> Value {
    match choice.r#type.as_str() {
        "any" => json!("required"),
        "tool" => json!({"function": {"name": choice.name}}),
        kind => kind.into(),
    }
}

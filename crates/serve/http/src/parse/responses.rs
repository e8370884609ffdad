//! OpenAI's Responses API, without stored state.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::{self, Body};
use super::client_tools::{self, CustomFormat};
use super::constraint::{ResponseFormat, add_format};
use super::field::{Integer, Lazy, Name, Named, TextOr};
use super::job::{NAMESPACE_MARK, ReplyTerms, ToolKind};
use super::options::{Options, UNSUPPORTED};
use super::request::{
    ApiRequest, ChatMessage, Content, Conversation, PastCall, PromptInput, Role, append, content_of, text_of,
};
use super::tools::{Function, Tools};
use crate::{ApiError, Object};

const NAME: Name = "input";
const NAMESPACE_BYTES: usize = 128;

#[derive(Deserialize, JsonSchema)]
pub struct ResponsesFields<'a> {
    #[serde(borrow)]
    #[schemars(required)]
    input: Option<TextOr<Vec<Lazy<'a, ItemParam<'a>>>>>,
    instructions: Option<String>,
    max_output_tokens: Option<Integer>,
    tools: Option<Vec<Lazy<'a, ResponsesToolParam<'a>>>>,
    tool_choice: Option<TextOr<ResponsesToolParam<'a>>>,
    reasoning: Option<ReasoningParam>,
    text: Option<TextParam<'a>>,
    truncation: Option<String>,
    include: Option<TextOr<Vec<String>>>,
}

#[derive(Deserialize, JsonSchema)]
struct ReasoningParam {
    effort: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct TextParam<'a> {
    #[serde(borrow)]
    format: Option<ResponseFormat<'a>>,
}

/// A message, some reasoning, a call or a call's output.
#[derive(Deserialize, JsonSchema)]
struct ItemParam<'a> {
    r#type: Option<String>,
    role: Option<Role>,
    #[serde(borrow)]
    content: Option<Content<'a>>,
    summary: Option<Content<'a>>,
    id: Option<String>,
    call_id: Option<String>,
    namespace: Option<String>,
    name: Option<String>,
    #[serde(alias = "action", alias = "operation")]
    arguments: Option<&'a RawValue>,
    input: Option<String>,
    output: Option<Lazy<'a, Content<'a>>>,
    status: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct ResponsesToolParam<'a> {
    r#type: Option<String>,
    name: Option<String>,
    /// In `tool_choice`, the namespace of the tool that it names.
    namespace: Option<String>,
    description: Option<String>,
    #[schemars(with = "Option<Object>")]
    parameters: Option<Box<RawValue>>,
    strict: Option<bool>,
    format: Option<CustomFormat>,
    /// The tools of a namespace.
    #[serde(borrow)]
    tools: Option<Vec<Lazy<'a, ResponsesToolParam<'a>>>>,
}

pub fn read(body: &Body, mut options: Options) -> Result<ApiRequest, ApiError> {
    let stateless = "needs stored responses, and none are kept; send all turns as `input`";
    body.refuse(&["previous_response_id", "conversation"], stateless)?;
    body.refuse(&["background", "prompt"], UNSUPPORTED)?;
    let fields: ResponsesFields = body.read()?;
    if fields.truncation.is_some_and(|truncation| truncation != "disabled") {
        return Err(ApiError::field("truncation", "must be \"disabled\"; shorten `input` instead"));
    }
    if fields.include.is_some_and(|include| include.into_list().iter().any(|extra| extra.ends_with("logprobs"))) {
        return Err(ApiError::field("include", "cannot have logprobs; use /v1/chat/completions for them"));
    }
    let value = fields.max_output_tokens.or(options.max_tokens.value);
    options.max_tokens = Named { name: "max_output_tokens", value };
    add_format(&mut options.constraint, "text.format", fields.text.and_then(|text| text.format))?;
    options.format.settings.repeated = repeated(body);

    let mut conversation = Conversation::new(body, NAME)?;
    if let Some(value) = fields.reasoning.and_then(|reasoning| reasoning.effort) {
        conversation.effort = Some(Named { name: "reasoning.effort", value });
    }
    let messages = &mut conversation.messages.value;
    messages
        .extend(fields.instructions.filter(|text| !text.is_empty()).map(|text| ChatMessage::new(Role::System, text)));
    match fields.input.ok_or_else(|| ApiError::field(NAME, "must be a string or a list of items"))? {
        TextOr::Text(text) => messages.push(ChatMessage::new(Role::User, text)),
        TextOr::Other(items) => items.iter().try_for_each(|item| add_item(body, messages, item.read(NAME)?))?,
    }
    let (tools, settings) = (&mut conversation.tools, &mut options.format.settings);
    for tool in fields.tools.unwrap_or_default() {
        match tool.read("tools")? {
            tool if tool.r#type.as_deref() == Some("namespace") => declare_namespace(body, tools, settings, tool)?,
            tool => declare(body, tools, settings, tool)?,
        }
    }
    match fields.tool_choice {
        None => {}
        Some(TextOr::Text(mode)) => tools.choose_mode(&mode)?,
        Some(TextOr::Other(choice)) => {
            let name = choice.name.or(choice.r#type).unwrap_or_default();
            tools.choose_function(&qualified(choice.namespace.as_deref(), name))?;
        }
    }
    Ok(ApiRequest { input: PromptInput::Conversation(conversation.into()), options })
}

fn repeated(body: &Body) -> Vec<(&'static str, Box<str>)> {
    let of_tools = ["tools", "tool_choice", "parallel_tool_calls"];
    let others = ["instructions", "max_output_tokens", "metadata", "reasoning", "temperature", "text", "top_p"];
    let mut fields = Vec::new();
    for name in of_tools.into_iter().chain(others) {
        let Some(json) = body.raw(name) else { continue };
        let completed = (name == "tools").then(|| complete_tools(json).ok()).flatten();
        // An event is one line. JSON has line breaks only between its tokens.
        fields.push((name, completed.as_deref().unwrap_or(json.get()).replace(['\n', '\r'], "").into()));
    }
    fields
}

/// In a response, a function has `parameters` and `strict` even if they are null.
fn complete_tools(tools: &RawValue) -> serde_json::Result<String> {
    let mut completed = Vec::new();
    for tool in serde_json::from_str::<Vec<&RawValue>>(tools.get())? {
        let mut members = body::members(tool.get()).map_err(serde::de::Error::custom)?;
        if members.get("type").is_some_and(|kind| kind.get() == "\"function\"") {
            for key in ["parameters", "strict"] {
                members.entry(key.into()).or_insert(RawValue::NULL);
            }
        }
        completed.push(serde_json::value::to_raw_value(&members)?);
    }
    serde_json::to_string(&completed)
}

fn add_item(body: &Body, messages: &mut Vec<ChatMessage>, item: ItemParam) -> Result<(), ApiError> {
    let kind = item.r#type.as_deref().unwrap_or("message");
    let lacks = |key| ApiError::field(NAME, format_args!("has an item of type {kind:?} without `{key}`"));
    let name = item.name.map(|name| qualified(item.namespace.as_deref(), name)).ok_or_else(|| lacks("name"));
    let id = item.call_id.or(item.id);
    match kind {
        "message" => match (item.role.ok_or_else(|| lacks("role"))?, content_of(body, NAME, item.content)?) {
            (Role::Assistant, text) => turn(messages, |last| last.content.is_empty()).content = text,
            (role, text) => messages.push(ChatMessage::new(role, text)),
        },
        "reasoning" => {
            let text = text_of(NAME, item.content)?;
            let text = if text.is_empty() { text_of(NAME, item.summary)? } else { text };
            if !text.is_empty() {
                turn(messages, |last| last.reasoning.is_none()).reasoning = Some(text);
            }
        }
        "function_call" => turn(messages, |_| true).add_call(PastCall::new(body, id, name?, item.arguments)?),
        "custom_tool_call" => {
            let input = item.input.ok_or_else(|| lacks("input"))?;
            turn(messages, |_| true).add_call(client_tools::custom_call(body, id, name?, &input)?);
        }
        "shell_call" | "local_shell_call" | "apply_patch_call" => {
            let name = kind.trim_end_matches("_call").to_owned();
            turn(messages, |_| true).add_call(PastCall::new(body, id, name, item.arguments)?);
        }
        "function_call_output" | "custom_tool_call_output" | "local_shell_call_output" | "apply_patch_call_output" => {
            let mut text = item.status.filter(|_| kind == "apply_patch_call_output").unwrap_or_default();
            append(&mut text, ": ", &content_of(body, NAME, item.output.map(|output| output.read(NAME)).transpose()?)?);
            messages.push(ChatMessage::result(id, text));
        }
        // A list of each command's output and exit code, which reads well as it is.
        "shell_call_output" => {
            messages.push(ChatMessage::result(id, item.output.ok_or_else(|| lacks("output"))?.json.get().into()));
        }
        _ => return Err(ApiError::field(NAME, format_args!("has an item of type {kind:?}; leave it out"))),
    }
    Ok(())
}

/// The assistant's message that an item belongs to: the last, if that has room for it.
fn turn(messages: &mut Vec<ChatMessage>, has_room: fn(&ChatMessage) -> bool) -> &mut ChatMessage {
    if !messages.last().is_some_and(|last| last.role == Role::Assistant && has_room(last)) {
        messages.push(ChatMessage::new(Role::Assistant, String::new()));
    }
    messages.last_mut().expect("one was there, or has been added")
}

fn declare(
    body: &Body,
    tools: &mut Tools,
    settings: &mut ReplyTerms,
    tool: ResponsesToolParam,
) -> Result<(), ApiError> {
    let ResponsesToolParam { description, parameters, strict, format, .. } = tool;
    let name = tool.name.unwrap_or_default();
    let (function, kind) = match tool.r#type.as_deref().unwrap_or("function") {
        "function" => {
            return tools.declare(body, Function { name, description, parameters, strict, is_built_in: false });
        }
        "custom" => (client_tools::custom(body, name, description, format)?, ToolKind::Custom),
        other => match client_tools::of_openai(body, other)? {
            Some(known) => known,
            None => return tools.declare_other(other),
        },
    };
    settings.tool_kinds.push((function.name.clone(), kind));
    tools.declare(body, function)
}

fn declare_namespace(
    body: &Body,
    tools: &mut Tools,
    settings: &mut ReplyTerms,
    mut namespace: ResponsesToolParam,
) -> Result<(), ApiError> {
    let name = namespace.name.filter(|name| name.len() <= NAMESPACE_BYTES && !name.contains(','));
    let (Some(name), Some(members)) = (name, namespace.tools) else {
        return Err(ApiError::field("tools", "has a namespace without a short plain `name`, or without `tools`"));
    };
    for member in members {
        let mut tool = member.read("tools")?;
        body.spend_on_text(name.len())?;
        tool.name = tool.name.map(|own| qualified(Some(&name), own));
        // Templates have no place for a namespace, so its first tool tells of it.
        if let Some(about) = namespace.description.take().filter(|about| !about.is_empty()) {
            append(tool.description.get_or_insert_default(), "\n\n", &format!("About the {name} tools: {about}"));
        }
        declare(body, tools, settings, tool)?;
    }
    settings.namespaces.extend([&name, ","]);
    Ok(())
}

fn qualified(namespace: Option<&str>, name: String) -> String {
    namespace.map_or(name.clone(), |namespace| format!("{namespace}{NAMESPACE_MARK}{name}"))
}

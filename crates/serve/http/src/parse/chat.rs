//! OpenAI's chat completions.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::{Body, is_set, members};
use super::client_tools::{self, CustomFormat};
use super::field::{Integer, Lazy, Name, TextOr, count};
use super::job::{ReplyTerms, ToolKind};
use super::options::Options;
use super::request::{ApiRequest, ChatMessage, Content, Conversation, PastCall, PromptInput, Role, append, content_of};
use super::tools::Function;
use crate::{ApiError, Limits};

const NAME: Name = "messages";
/// The members of [`MessageParam`].
const KNOWN: &[&str] =
    &["role", "content", "refusal", "reasoning", "reasoning_content", "thinking", "tool_calls", "tool_call_id"];

#[derive(Deserialize, JsonSchema)]
pub struct ChatFields<'a> {
    #[serde(borrow)]
    #[schemars(required)]
    messages: Option<Vec<Lazy<'a, MessageParam<'a>>>>,
    tools: Option<Vec<Lazy<'a, ToolParam>>>,
    tool_choice: Option<TextOr<ToolParam>>,
    logprobs: Option<bool>,
    top_logprobs: Option<Integer>,
}

/// Any other member goes to the chat template as it is.
#[derive(Deserialize, JsonSchema)]
struct MessageParam<'a> {
    role: Role,
    #[serde(borrow)]
    content: Option<Content<'a>>,
    refusal: Option<String>,
    reasoning: Option<String>,
    reasoning_content: Option<String>,
    thinking: Option<String>,
    tool_calls: Option<Vec<Lazy<'a, ToolCallParam<'a>>>>,
    tool_call_id: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct ToolCallParam<'a> {
    id: Option<String>,
    #[serde(borrow)]
    function: Option<FunctionCallParam<'a>>,
    custom: Option<CustomCallParam>,
}

#[derive(Deserialize, JsonSchema)]
struct FunctionCallParam<'a> {
    name: String,
    #[serde(borrow)]
    arguments: Option<&'a RawValue>,
}

#[derive(Deserialize, JsonSchema)]
struct CustomCallParam {
    name: String,
    input: String,
}

#[derive(Deserialize, JsonSchema)]
struct ToolParam {
    r#type: Option<String>,
    function: Option<Function>,
    custom: Option<CustomToolParam>,
}

#[derive(Deserialize, JsonSchema)]
struct CustomToolParam {
    name: String,
    description: Option<String>,
    format: Option<CustomFormat>,
}

pub fn read(body: &Body, mut options: Options, limits: &Limits) -> Result<ApiRequest, ApiError> {
    let fields: ChatFields = body.read()?;
    let top = count("top_logprobs", fields.top_logprobs, 0, limits.caps.logprobs)?;
    options.format.logprobs = match (fields.logprobs == Some(true), top) {
        (true, top) => top.or(Some(0)),
        (false, None | Some(0)) => None,
        (false, Some(_)) => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
    };
    let conversation = fields.conversation(body, &mut options.format.settings)?;
    Ok(ApiRequest { input: PromptInput::Conversation(conversation.into()), options })
}

impl ChatFields<'_> {
    pub fn conversation(self, body: &Body, settings: &mut ReplyTerms) -> Result<Conversation, ApiError> {
        let mut conversation = Conversation::new(body, NAME)?;
        for lazy in self.messages.unwrap_or_default() {
            conversation.messages.value.push(message(body, &lazy)?);
        }
        let tools = &mut conversation.tools;
        for lazy in self.tools.unwrap_or_default() {
            let tool = lazy.read("tools")?;
            match (tool.r#type.as_deref().unwrap_or("function"), tool.function, tool.custom) {
                ("function", Some(function), _) => tools.declare(body, function)?,
                ("custom", _, Some(CustomToolParam { name, description, format })) => {
                    settings.tool_kinds.push((name.clone(), ToolKind::Custom));
                    tools.declare(body, client_tools::custom(body, name, description, format)?)?;
                }
                (kind @ ("function" | "custom"), ..) => {
                    return Err(ApiError::field("tools", format_args!("must each have a `{kind}`")));
                }
                (kind, ..) => tools.declare_other(kind)?,
            }
        }
        match self.tool_choice {
            None => {}
            Some(TextOr::Text(mode)) => tools.choose_mode(&mode)?,
            Some(TextOr::Other(ToolParam { function: Some(function), .. })) => tools.choose_function(&function.name)?,
            Some(TextOr::Other(ToolParam { custom: Some(custom), .. })) => tools.choose_function(&custom.name)?,
            Some(TextOr::Other(choice)) => tools.choose_mode(&choice.r#type.unwrap_or_default())?,
        }
        Ok(conversation)
    }
}

fn message<'a>(body: &Body, lazy: &Lazy<'a, MessageParam<'a>>) -> Result<ChatMessage, ApiError> {
    let param = lazy.read(NAME)?;
    let mut message = ChatMessage::new(param.role, content_of(body, NAME, param.content)?);
    append(&mut message.content, "\n", &param.refusal.unwrap_or_default());
    let reasoning = [param.reasoning, param.reasoning_content, param.thinking];
    message.reasoning =
        reasoning.into_iter().flatten().reduce(|first, next| if first.is_empty() { next } else { first });
    message.call_id = param.tool_call_id;
    for lazy in param.tool_calls.unwrap_or_default() {
        let ToolCallParam { id, function, custom } = lazy.read(NAME)?;
        message.add_call(match (function, custom) {
            (Some(function), _) => PastCall::new(body, id, function.name, function.arguments)?,
            (None, Some(custom)) => client_tools::custom_call(body, id, custom.name, &custom.input)?,
            (None, None) => return Err(ApiError::field(NAME, "has a tool call without a `function`")),
        });
    }

    let mut others = members(lazy.json.get())?;
    // Clients send back the empty members of a reply, and templates only ask whether a key is there.
    others.retain(|key, value| !KNOWN.contains(&&**key) && !matches!(value.get(), "null" | "[]"));
    for (key, cure) in [("function_call", "send it in `tool_calls`"), ("audio", "send only text")] {
        if others.get(key).is_some_and(|value| is_set(value)) {
            return Err(ApiError::field(NAME, format_args!("has a message with `{key}`; {cure}")));
        }
    }
    if !others.is_empty() {
        message.others = Some(body.keep(&others, lazy.json.get().len())?);
    }
    Ok(message)
}

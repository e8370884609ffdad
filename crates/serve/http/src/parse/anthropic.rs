//! Anthropic's Messages API.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::Body;
use super::client_tools;
use super::constraint::{ResponseFormat, add_format};
use super::field::{Integer, Lazy, Name, Named, TextOr};
use super::images::{ImageParam, line_break};
use super::options::{Options, UNSUPPORTED, stop_strings};
use super::request::{
    ApiRequest, ChatMessage, Content, Conversation, PastCall, PromptInput, Role, append, content_of, texts,
};
use super::thinking::SWITCH;
use super::tools::{Function, Tools};
use crate::{ApiError, Limits, Object};

const NAME: Name = "messages";
const BILLING_HEADER: &str = "x-anthropic-billing-header:";

#[derive(Deserialize, JsonSchema)]
pub struct MessagesFields<'a> {
    #[serde(borrow)]
    #[schemars(required)]
    messages: Option<Vec<Lazy<'a, AnthropicMessageParam<'a>>>>,
    system: Option<Content<'a>>,
    stop_sequences: Option<TextOr<Vec<String>>>,
    tools: Option<Vec<Lazy<'a, AnthropicToolParam<'a>>>>,
    tool_choice: Option<ToolChoiceParam>,
    thinking: Option<ThinkingParam>,
    output_config: Option<OutputConfig<'a>>,
    output_format: Option<ResponseFormat<'a>>,
}

#[derive(Deserialize, JsonSchema)]
struct AnthropicMessageParam<'a> {
    role: Role,
    #[serde(borrow)]
    content: TextOr<Vec<Lazy<'a, TextOr<BlockParam<'a>>>>>,
}

/// Text, an image, thinking, a call or a call's result.
#[derive(Deserialize, JsonSchema)]
struct BlockParam<'a> {
    r#type: Option<String>,
    text: Option<String>,
    source: Option<TextOr<ImageParam>>,
    thinking: Option<String>,
    id: Option<String>,
    name: Option<String>,
    #[serde(borrow)]
    input: Option<&'a RawValue>,
    tool_use_id: Option<String>,
    content: Option<Lazy<'a, Content<'a>>>,
    is_error: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct AnthropicToolParam<'a> {
    r#type: Option<String>,
    name: Option<String>,
    description: Option<String>,
    #[schemars(with = "Option<Object>")]
    input_schema: Option<Box<RawValue>>,
    #[serde(borrow)]
    input_examples: Option<&'a RawValue>,
    strict: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct ToolChoiceParam {
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, JsonSchema)]
struct ThinkingParam {
    r#type: Option<String>,
    budget_tokens: Option<Integer>,
}

#[derive(Deserialize, JsonSchema)]
struct OutputConfig<'a> {
    effort: Option<String>,
    #[serde(borrow)]
    format: Option<ResponseFormat<'a>>,
}

pub fn read(body: &Body, mut options: Options, limits: &Limits) -> Result<ApiRequest, ApiError> {
    let mut fields: MessagesFields = body.read()?;
    if let Some(stop) = fields.stop_sequences.take() {
        options.stops.strings = stop_strings("stop_sequences", Some(stop), limits)?;
    }
    match fields.output_config.as_mut().and_then(|config| config.format.take()) {
        None => add_format(&mut options.constraint, "output_format", fields.output_format.take())?,
        format => add_format(&mut options.constraint, "output_config.format", format)?,
    }
    Ok(ApiRequest { input: PromptInput::Conversation(fields.conversation(body)?.into()), options })
}

impl MessagesFields<'_> {
    pub fn conversation(self, body: &Body) -> Result<Conversation, ApiError> {
        body.refuse(&["container", "mcp_servers"], UNSUPPORTED)?;
        let mut conversation = Conversation::new(body, NAME)?;
        let (messages, mut system) = (&mut conversation.messages.value, String::new());
        for text in texts("system", self.system)? {
            append(&mut system, "\n", without_billing_header(&text));
        }
        messages.extend((!system.is_empty()).then(|| ChatMessage::new(Role::System, system)));
        for message in self.messages.unwrap_or_default() {
            add_message(body, messages, message.read(NAME)?)?;
        }
        let last = messages.last().filter(|last| last.role == Role::Assistant);
        conversation.continued_by = last.filter(|last| !last.content.is_empty() && last.calls.is_empty()).map(|_| NAME);

        let tools = &mut conversation.tools;
        for tool in self.tools.unwrap_or_default() {
            declare(body, tools, tool.read("tools")?)?;
        }
        if let Some(choice) = self.tool_choice {
            tools.parallel &= choice.disable_parallel_tool_use != Some(true);
            match (&*choice.r#type, choice.name) {
                ("tool", Some(name)) => tools.choose_function(&name)?,
                (mode, _) => tools.choose_mode(mode)?,
            }
        }

        let mut effort = self.output_config.and_then(|config| config.effort);
        if let Some(ThinkingParam { r#type: Some(kind), budget_tokens }) = self.thinking {
            conversation.variables.insert(SWITCH.into(), (kind != "disabled").into());
            conversation.limit_thinking("thinking.budget_tokens", budget_tokens)?;
            if kind == "disabled" {
                effort = Some("none".into());
            }
        }
        if let Some(value) = effort {
            conversation.effort = Some(Named { name: "output_config.effort", value });
        }
        Ok(conversation)
    }
}

/// Claude Code starts its system text with a line of `key=value;` pairs for Anthropic's accounts. It differs in every
/// request, and would spoil the cache of all that follows it.
fn without_billing_header(text: &str) -> &str {
    let (line, rest) = text.split_once('\n').unwrap_or((text, ""));
    let are_pairs = |pairs: &str| pairs.split_whitespace().all(|pair| pair.contains('='));
    if line.strip_prefix(BILLING_HEADER).is_some_and(are_pairs) { rest } else { text }
}

/// Each result in the message becomes a message of its own, before it.
fn add_message(body: &Body, messages: &mut Vec<ChatMessage>, param: AnthropicMessageParam) -> Result<(), ApiError> {
    let (content, blocks) = match param.content {
        TextOr::Text(text) => (text, Vec::new()),
        TextOr::Other(blocks) => (String::new(), blocks),
    };
    let (mut message, before) = (ChatMessage::new(param.role, content), messages.len());
    for block in blocks {
        let block = match block.read(NAME)? {
            TextOr::Other(block) => block,
            TextOr::Text(text) => {
                add_part(&mut message.content, &text);
                continue;
            }
        };
        let kind = block.r#type.as_deref().unwrap_or("text");
        let lacks = |key| ApiError::field(NAME, format_args!("has a part of type {kind:?} without `{key}`"));
        match kind {
            "text" => add_part(&mut message.content, &block.text.ok_or_else(|| lacks("text"))?),
            "image" => add_part(&mut message.content, &body.images.tag(NAME, block.source, None)?),
            "thinking" => append(message.reasoning.get_or_insert_default(), "\n", &block.thinking.unwrap_or_default()),
            // It is encrypted, for Anthropic's servers alone.
            "redacted_thinking" => {}
            "tool_use" => {
                message.add_call(PastCall::new(body, block.id, block.name.ok_or_else(|| lacks("name"))?, block.input)?);
            }
            "tool_result" => {
                let verdict = if block.is_error == Some(true) { "Error: " } else { "" };
                let text = content_of(body, NAME, block.content.map(|content| content.read(NAME)).transpose()?)?;
                messages.push(ChatMessage::result(block.tool_use_id, [verdict, &text].concat()));
            }
            _ => return Err(body.images.other_part(NAME, kind)),
        }
    }
    let has_more = !message.content.is_empty() || !message.calls.is_empty() || message.reasoning.is_some();
    if has_more || messages.len() == before {
        messages.push(message);
    }
    Ok(())
}

fn add_part(content: &mut String, part: &str) {
    append(content, line_break(content, part), part);
}

fn declare(body: &Body, tools: &mut Tools, tool: AnthropicToolParam) -> Result<(), ApiError> {
    let name = tool.name.unwrap_or_default();
    let mut function = match tool.r#type.as_deref() {
        None | Some("custom") => Function {
            name,
            description: tool.description,
            parameters: tool.input_schema,
            strict: tool.strict,
            is_built_in: false,
        },
        Some(kind) => match client_tools::of_anthropic(body, kind, &name)? {
            Some(function) => Function { strict: tool.strict, ..function },
            None => return tools.declare_other(kind),
        },
    };
    if let Some(examples) = tool.input_examples {
        append(function.description.get_or_insert_default(), "\n\n", &format!("Examples of its input: {examples}"));
    }
    tools.declare(body, function)
}

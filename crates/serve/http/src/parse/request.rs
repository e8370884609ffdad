//! The one type that every dialect is read into.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::body::Body;
use super::field::{Integer, Lazy, Name, Named, TextOr, count};
use super::images::{BodyImages, ImageParam, line_break};
use super::options::Options;
use super::tools::Tools;
use crate::{ApiError, Object};

pub struct ApiRequest {
    pub input: PromptInput,
    pub options: Options,
}

pub enum PromptInput {
    Texts { texts: Vec<String>, add_special_tokens: bool },
    Tokens(Vec<Vec<u32>>),
    Conversation(Box<Conversation>),
}

impl PromptInput {
    pub fn prompts(&self) -> usize {
        match self {
            Self::Texts { texts, .. } => texts.len(),
            Self::Tokens(lists) => lists.len(),
            Self::Conversation(_) => 1,
        }
    }
}

pub struct Conversation {
    pub messages: Named<Vec<ChatMessage>>,
    pub tools: Tools,
    /// For the chat template.
    pub variables: Object,
    pub effort: Option<Named<String>>,
    /// The most tokens that the reasoning may have.
    pub thinking_budget: Option<Named<u32>>,
    /// The field that asks the model to go on with the last message, if one does.
    pub continued_by: Option<Name>,
    pub add_generation_prompt: Option<bool>,
    pub add_special_tokens: bool,
}

/// The fields that steer a chat template, in any dialect.
#[derive(Deserialize, JsonSchema)]
pub struct TemplateFields<'a> {
    #[serde(borrow)]
    #[schemars(with = "Option<Object>")]
    chat_template_kwargs: Option<&'a RawValue>,
    reasoning_effort: Option<String>,
    thinking_token_budget: Option<Integer>,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    add_special_tokens: Option<bool>,
    parallel_tool_calls: Option<bool>,
}

impl Conversation {
    /// With no messages or tools yet. `name` is the field that has the messages.
    pub fn new(body: &Body, name: Name) -> Result<Self, ApiError> {
        let fields: TemplateFields = body.read()?;
        let variables = fields.chat_template_kwargs.map(|json| body.kept_tree("chat_template_kwargs", json.get()));
        let mut conversation = Self {
            // Every message comes of an item, but for a system text, a plain input and a description of the tools.
            messages: Named { name, value: Vec::with_capacity(body.items + 3) },
            tools: Tools::new(fields.parallel_tool_calls != Some(false)),
            variables: variables.transpose()?.unwrap_or_default(),
            effort: fields.reasoning_effort.map(|value| Named { name: "reasoning_effort", value }),
            thinking_budget: None,
            continued_by: (fields.continue_final_message == Some(true)).then_some("continue_final_message"),
            add_generation_prompt: fields.add_generation_prompt,
            add_special_tokens: fields.add_special_tokens == Some(true),
        };
        conversation.limit_thinking("thinking_token_budget", fields.thinking_token_budget)?;
        Ok(conversation)
    }

    /// -1 sets no limit.
    pub fn limit_thinking(&mut self, name: Name, tokens: Option<Integer>) -> Result<(), ApiError> {
        if let Some(value) = count(name, tokens.filter(|tokens| tokens.0 != -1), 0, usize::MAX)? {
            self.thinking_budget = Some(Named { name, value });
        }
        Ok(())
    }
}

pub struct ChatMessage {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub calls: Vec<PastCall>,
    /// The call that a tool's result answers.
    pub call_id: Option<String>,
    /// A JSON object of its other members, such as `name`, which only the template knows.
    pub others: Option<Box<RawValue>>,
}

impl ChatMessage {
    pub fn new(role: Role, content: String) -> Self {
        Self { role, content, reasoning: None, calls: Vec::new(), call_id: None, others: None }
    }

    pub fn result(call_id: Option<String>, content: String) -> Self {
        Self { call_id, ..Self::new(Role::Tool, content) }
    }

    pub fn add_call(&mut self, call: PastCall) {
        // Most turns have one call, and a list would start with room for four.
        self.calls.reserve_exact(usize::from(self.calls.is_empty()));
        self.calls.push(call);
    }
}

#[derive(Clone, PartialEq, Eq, Deserialize, Serialize, JsonSchema)]
#[serde(from = "String", rename_all = "lowercase")]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
    /// Such as Llama's `ipython`, which only some templates know.
    #[serde(untagged)]
    Other(String),
}

impl From<String> for Role {
    fn from(role: String) -> Self {
        match &*role.to_ascii_lowercase() {
            "system" | "developer" => Self::System,
            "user" => Self::User,
            "assistant" => Self::Assistant,
            "tool" | "function" => Self::Tool,
            _ => Self::Other(role),
        }
    }
}

/// A call in an earlier turn.
pub struct PastCall {
    pub id: Option<String>,
    pub name: String,
    /// A JSON object.
    pub arguments: Box<RawValue>,
}

impl PastCall {
    /// `arguments` is an object, or a string that holds one. Anything else is what a model once wrote, perhaps cut
    /// short, and comes back with every later turn: it stays in the history as text.
    pub fn new(body: &Body, id: Option<String>, name: String, arguments: Option<&RawValue>) -> Result<Self, ApiError> {
        let sent = arguments.map_or("", RawValue::get);
        let held = serde_json::from_str::<String>(sent);
        let json = held.as_deref().unwrap_or(sent).trim();
        let json = if matches!(json, "" | "null") { "{}" } else { json };
        let arguments = match body.try_tree::<Object>(json)? {
            Ok(object) => body.keep(&object, sent.len().max(json.len()))?,
            Err(_) => body.keep(&serde_json::json!({"invalid_arguments": json}), sent.len())?,
        };
        Ok(Self { id, name, arguments })
    }
}

pub type Content<'a> = TextOr<Vec<Lazy<'a, TextOr<ContentPart>>>>;

/// A part that is text or an image, under any dialect's name for it.
#[derive(Deserialize, JsonSchema)]
pub struct ContentPart {
    r#type: Option<String>,
    text: Option<String>,
    refusal: Option<String>,
    tool_name: Option<String>,
    image_url: Option<TextOr<ImageParam>>,
    source: Option<TextOr<ImageParam>>,
    detail: Option<String>,
}

impl ContentPart {
    /// An image becomes its tag.
    fn into_text(self, name: Name, images: &BodyImages) -> Result<String, ApiError> {
        let image = self.image_url.or(self.source);
        let text = match self.r#type.as_deref() {
            None if image.is_some() => return images.tag(name, image, self.detail),
            Some("image_url" | "input_image" | "image") => return images.tag(name, image, self.detail),
            None | Some("text" | "input_text" | "output_text" | "reasoning_text" | "summary_text") => self.text,
            Some("refusal") => self.refusal,
            Some("tool_reference") => self.tool_name,
            Some(kind) => return Err(images.other_part(name, kind)),
        };
        text.ok_or_else(|| ApiError::field(name, "has a content part without `text`"))
    }
}

/// The texts of a content's parts, in a place that takes no images.
pub fn texts(name: Name, content: Option<Content>) -> Result<Vec<String>, ApiError> {
    parts(name, content, &BodyImages::refused("this place takes none; move it to a message"))
}

fn parts(name: Name, content: Option<Content>, images: &BodyImages) -> Result<Vec<String>, ApiError> {
    let text = |part: &Lazy<TextOr<ContentPart>>| match part.read(name)? {
        TextOr::Text(text) => Ok(text),
        TextOr::Other(part) => part.into_text(name, images),
    };
    match content {
        None => Ok(Vec::new()),
        Some(TextOr::Text(text)) => Ok(vec![text]),
        Some(TextOr::Other(parts)) => parts.iter().map(text).collect(),
    }
}

/// A line for each part.
pub fn text_of(name: Name, content: Option<Content>) -> Result<String, ApiError> {
    Ok(texts(name, content)?.join("\n"))
}

/// The same with images, as tags.
pub fn content_of(body: &Body, name: Name, content: Option<Content>) -> Result<String, ApiError> {
    let joined = parts(name, content, &body.images)?.into_iter().reduce(|mut whole, part| {
        whole.extend([line_break(&whole, &part), &part]);
        whole
    });
    Ok(joined.unwrap_or_default())
}

/// With a gap, unless either text is empty.
pub fn append(text: &mut String, gap: &str, more: &str) {
    text.extend([if text.is_empty() || more.is_empty() { "" } else { gap }, more]);
}

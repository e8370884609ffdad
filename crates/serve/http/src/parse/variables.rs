//! A conversation as chat templates expect to see it. It is written straight from the request, without a tree.

use plimsoll_parsers::ToolFormat;
use serde::ser::{Error, SerializeMap};
use serde::{Serialize, Serializer};
use serde_json::value::RawValue;

use super::body::members;
use super::images::{Segment, has_images, segments};
use super::request::{ChatMessage, Role};
use super::tools::Function;
use crate::Object;
use crate::text::Capabilities;

pub struct Variables<'a> {
    pub messages: &'a [ChatMessage],
    pub tools: &'a [Function],
    pub add_generation_prompt: bool,
    pub others: &'a Object,
    pub capabilities: &'a Capabilities,
}

struct ShownMessage<'a>(&'a ChatMessage, &'a Capabilities);

/// A tool, or a call of one.
#[derive(Serialize)]
struct Typed<'a, T> {
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a str>,
    r#type: &'static str,
    function: T,
}

#[derive(Serialize)]
struct ShownCall<'a> {
    name: &'a str,
    arguments: &'a RawValue,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum ShownPart<'a> {
    Text { text: &'a str },
    Image,
}

impl Serialize for Variables<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        let messages = self.messages.iter().map(|message| ShownMessage(message, self.capabilities));
        map.serialize_entry("messages", &Vec::from_iter(messages))?;
        map.serialize_entry("add_generation_prompt", &self.add_generation_prompt)?;
        if self.tools.is_empty() {
            map.serialize_entry("tools", &self.others.get("tools"))?;
        } else {
            let tools = self.tools.iter().map(|function| Typed { id: None, r#type: "function", function });
            map.serialize_entry("tools", &Vec::from_iter(tools))?;
        }
        map.serialize_entry("documents", &self.others.get("documents"))?;
        for (name, value) in self.others {
            if !matches!(&**name, "messages" | "add_generation_prompt" | "tools" | "documents") {
                map.serialize_entry(name, value)?;
            }
        }
        map.end()
    }
}

impl Serialize for ShownMessage<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let Self(ChatMessage { role, content, reasoning, calls, call_id, others }, capabilities) = self;
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("role", role)?;
        let parts = &capabilities.needs_parts;
        let needs_parts = match role {
            Role::System => parts.system,
            Role::User | Role::Other(_) => parts.user,
            Role::Assistant => parts.assistant,
            Role::Tool => parts.tool,
        };
        if capabilities.tool_format == Some(ToolFormat::Inkling) && !calls.is_empty() && content.is_empty() {
            // Any string would be a block of its own, which the model never wrote.
            map.serialize_entry("content", &())?;
        } else if has_images(content) {
            let parts = segments(content).map(|segment| match segment {
                Segment::Text(text) => ShownPart::Text { text },
                Segment::Image(_) => ShownPart::Image,
            });
            map.serialize_entry("content", &Vec::from_iter(parts))?;
        } else if needs_parts {
            map.serialize_entry("content", &[ShownPart::Text { text: content }])?;
        } else {
            map.serialize_entry("content", content)?;
        }
        if let Some(reasoning) = reasoning {
            map.serialize_entry(capabilities.reasoning_key, reasoning)?;
        }
        if !calls.is_empty() {
            let calls = calls.iter().map(|call| {
                let function = ShownCall { name: &call.name, arguments: &call.arguments };
                Typed { id: call.id.as_deref(), r#type: "function", function }
            });
            map.serialize_entry("tool_calls", &Vec::from_iter(calls))?;
        }
        if let Some(id) = call_id {
            map.serialize_entry("tool_call_id", id)?;
        }
        if let Some(others) = others {
            for (key, value) in members(others.get()).map_err(S::Error::custom)? {
                map.serialize_entry(&key, value)?;
            }
        }
        map.end()
    }
}

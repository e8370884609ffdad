//! The items of a response's output. Each is one section of the answer.

use std::iter;

use plimsoll_parsers::Argument;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::deferred::{Deferred, Holes};
use crate::generation::{Generation, Section, SectionKind};
use crate::parse::ToolKind;

#[derive(Serialize, JsonSchema)]
pub struct OutputItem {
    #[serde(flatten)]
    body: ItemBody,
    id: String,
    status: Status,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ItemBody {
    Reasoning {
        summary: [(); 0],
        content: Vec<OutputPart>,
    },
    Message {
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        #[serde(flatten)]
        callee: Callee,
        arguments: Deferred<String>,
    },
    CustomToolCall {
        #[serde(flatten)]
        callee: Callee,
        input: Deferred<String>,
    },
    ShellCall {
        call_id: String,
        action: ShellAction,
        environment: (),
    },
    LocalShellCall {
        call_id: String,
        action: ExecAction,
    },
    ApplyPatchCall {
        call_id: String,
        operation: Deferred<Map<String, Value>>,
    },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputPart {
    ReasoningText { text: Deferred<String> },
    OutputText { text: Deferred<String>, annotations: [(); 0], logprobs: [(); 0] },
}

#[derive(Serialize, JsonSchema)]
struct Callee {
    call_id: String,
    name: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    namespace: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct ShellAction {
    commands: Deferred<Vec<String>>,
    timeout_ms: Deferred<Option<u64>>,
    max_output_length: Deferred<Option<u64>>,
}

#[derive(Serialize, JsonSchema)]
struct ExecAction {
    r#type: &'static str,
    command: Deferred<Vec<String>>,
    env: Deferred<Map<String, Value>>,
    timeout_ms: Deferred<Option<u64>>,
    working_directory: Deferred<Option<String>>,
}

/// A section of one response.
#[derive(Clone, Copy)]
pub struct Item<'a, 'b> {
    pub generation: &'a Generation,
    pub response_id: u64,
    pub section: &'b Section,
    /// If not, its text is still empty.
    pub has_ended: bool,
}

impl<'a> Item<'a, '_> {
    pub fn id(self) -> String {
        self.id_with(match self.section.kind {
            SectionKind::Reasoning => "rs",
            SectionKind::Content => "msg",
            SectionKind::Call { tool: ToolKind::Function, .. } => "fc",
            SectionKind::Call { tool: ToolKind::Custom, .. } => "ctc",
            SectionKind::Call { tool: ToolKind::Shell, .. } => "sh",
            SectionKind::Call { tool: ToolKind::LocalShell, .. } => "lsh",
            SectionKind::Call { tool: ToolKind::ApplyPatch, .. } => "apc",
        })
    }

    pub fn output(self, holes: &Holes<'a>) -> OutputItem {
        let content = || Vec::from_iter(self.has_ended.then(|| self.part(holes)));
        let body = match self.section.kind {
            SectionKind::Reasoning => ItemBody::Reasoning { summary: [], content: content() },
            SectionKind::Content => ItemBody::Message { role: "assistant", content: content() },
            SectionKind::Call { tool, .. } => self.call(tool, holes),
        };
        let status = match self.section.cut {
            _ if !self.has_ended => Status::InProgress,
            Some(_) => Status::Incomplete,
            None => Status::Completed,
        };
        OutputItem { body, id: self.id(), status }
    }

    /// The only part of a text's item.
    pub fn part(self, holes: &Holes<'a>) -> OutputPart {
        match self.section.kind {
            SectionKind::Reasoning => OutputPart::ReasoningText { text: self.text(holes) },
            _ => OutputPart::OutputText { text: self.text(holes), annotations: [], logprobs: [] },
        }
    }

    pub fn text(self, holes: &Holes<'a>) -> Deferred<String> {
        holes.text(self.has_ended.then(|| self.section.text(self.generation)).into_iter().flatten())
    }

    fn call(self, tool: ToolKind, holes: &Holes<'a>) -> ItemBody {
        let (namespace, name) = self.generation.job.format.settings.split_name(&self.section.name);
        let call_id = self.id_with("call");
        let callee = Callee { call_id: call_id.clone(), name: name.into(), namespace: namespace.map(Into::into) };
        // A client would run half an action or half a patch, so those stay the unclosed arguments of a function.
        let is_whole = self.section.cut.is_none();
        match tool {
            ToolKind::Custom => ItemBody::CustomToolCall { callee, input: self.text(holes) },
            ToolKind::ApplyPatch if is_whole => {
                ItemBody::ApplyPatchCall { call_id, operation: holes.json(self.section.text(self.generation)) }
            }
            ToolKind::Shell if is_whole => {
                let action = ShellAction {
                    commands: self.argument("commands", "[]", holes),
                    timeout_ms: self.argument("timeout_ms", "null", holes),
                    max_output_length: self.argument("max_output_length", "null", holes),
                };
                ItemBody::ShellCall { call_id, action, environment: () }
            }
            ToolKind::LocalShell if is_whole => {
                let action = ExecAction {
                    r#type: "exec",
                    command: self.argument("command", "[]", holes),
                    env: self.argument("env", "{}", holes),
                    timeout_ms: self.argument("timeout_ms", "null", holes),
                    working_directory: self.argument("working_directory", "null", holes),
                };
                ItemBody::LocalShellCall { call_id, action }
            }
            _ => ItemBody::FunctionCall { callee, arguments: self.text(holes) },
        }
    }

    /// One of the call's arguments, or `default` if the model has left it out.
    fn argument<T>(self, key: &'static str, default: &'static str, holes: &Holes<'a>) -> Deferred<T> {
        let (mut argument, mut is_found) = (Argument::json(key), false);
        let parts = self.section.text(self.generation).map(Some).chain(iter::once(None));
        holes.json(parts.map(move |part| {
            let json = part.map_or_else(|| if is_found { "" } else { default }.into(), |part| argument.push(&part));
            is_found |= !json.is_empty();
            json
        }))
    }

    fn id_with(self, prefix: &str) -> String {
        format!("{prefix}_{:016x}{:02x}", self.response_id, self.section.index)
    }
}

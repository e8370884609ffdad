//! Replies of OpenAI's Responses API. Its events repeat each text four times, so texts are read again, never kept.

use std::cell::Cell;
use std::collections::VecDeque;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::Value;

use super::body::Out;
use super::deferred::{Deferred, Holes, parts};
use super::items::{Item, OutputItem, OutputPart, Status};
use crate::ApiError;
use crate::generation::{Edit, End, Generation, Section, SectionKind};
use crate::parse::ToolKind;
use crate::state::unix_seconds;

#[derive(Serialize, JsonSchema)]
pub struct ResponseReply {
    id: String,
    object: &'static str,
    created_at: u64,
    model: String,
    status: Status,
    error: Option<ResponseError>,
    incomplete_details: Option<IncompleteDetails>,
    output: Deferred<Vec<OutputItem>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<ResponseUsage>,
    store: bool,
    access_programs: (),
    // The rest is as the request had it.
    instructions: Deferred<Option<String>>,
    max_output_tokens: Deferred<Option<u64>>,
    metadata: Deferred<Value>,
    parallel_tool_calls: Deferred<bool>,
    reasoning: Deferred<Value>,
    temperature: Deferred<Option<f64>>,
    text: Deferred<Value>,
    tool_choice: Deferred<Value>,
    tools: Deferred<Vec<Value>>,
    top_p: Deferred<Option<f64>>,
}

#[derive(Serialize, JsonSchema)]
struct ResponseError {
    code: &'static str,
    message: String,
}

#[derive(Serialize, JsonSchema)]
struct IncompleteDetails {
    reason: &'static str,
}

#[derive(Serialize, JsonSchema)]
struct ResponseUsage {
    input_tokens: usize,
    input_tokens_details: InputTokens,
    output_tokens: usize,
    output_tokens_details: OutputTokens,
    total_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct InputTokens {
    cached_tokens: usize,
    cache_write_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
struct OutputTokens {
    reasoning_tokens: usize,
}

#[derive(Serialize, JsonSchema)]
pub struct ResponseEvent {
    r#type: String,
    sequence_number: usize,
    #[serde(flatten)]
    place: Option<EventPlace>,
    #[serde(flatten)]
    body: EventBody,
}

/// The item that an event is about, and the part of it.
#[derive(Serialize, JsonSchema)]
struct EventPlace {
    output_index: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    item_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    content_index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    logprobs: Option<[(); 0]>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
enum EventBody {
    Response { response: Box<ResponseReply> },
    Item { item: OutputItem },
    Part { part: OutputPart },
    Delta { delta: String },
    Text { text: Deferred<String> },
    Arguments { name: String, arguments: Deferred<String> },
    Input { input: Deferred<String> },
}

struct ResponseWriter {
    generation: Generation,
    out: Out,
    id: u64,
    created_at: u64,
    events: Cell<usize>,
}

pub async fn write_whole(generation: Generation, out: Out) {
    let writer = ResponseWriter::new(generation, out);
    writer.out.json(|holes| writer.response(writer.outcome(), None, holes)).await;
}

pub async fn write_stream(generation: Generation, out: Out) {
    let mut writer = ResponseWriter::new(generation, out);
    writer.write_state("created", Status::InProgress, None).await;
    writer.write_state("in_progress", Status::InProgress, None).await;
    match writer.write_items().await.map(|()| writer.outcome()) {
        Ok(Status::Completed) => writer.write_state("completed", Status::Completed, None).await,
        Ok(status) => writer.write_state("incomplete", status, None).await,
        Err(error) => writer.write_state("failed", Status::Failed, Some(error)).await,
    }
}

impl ResponseWriter {
    fn new(generation: Generation, out: Out) -> Self {
        Self { generation, out, id: fastrand::u64(..), created_at: unix_seconds(), events: Cell::new(0) }
    }

    fn outcome(&self) -> Status {
        if self.generation.cursor(0).end == Some(End::Length) { Status::Incomplete } else { Status::Completed }
    }

    fn response<'a>(&'a self, status: Status, error: Option<ApiError>, holes: &Holes<'a>) -> ResponseReply {
        let (usage, has_ended) = (self.generation.usage(), matches!(status, Status::Completed | Status::Incomplete));
        let sections = has_ended.then(|| self.generation.sections(0)).into_iter().flatten();
        let sent = |name, default| parts(self.generation.job.format.settings.repeated(name).unwrap_or(default));
        ResponseReply {
            id: format!("resp_{:016x}", self.id),
            object: "response",
            created_at: self.created_at,
            model: self.generation.model_name().into(),
            status,
            error: error.map(|error| ResponseError { code: "server_error", message: error.to_string() }),
            incomplete_details: (status == Status::Incomplete)
                .then_some(IncompleteDetails { reason: "max_output_tokens" }),
            output: holes.nested(sections, |section, holes| Some(self.item(&section?, true).output(holes))),
            usage: has_ended.then_some(ResponseUsage {
                input_tokens: usage.prompt_tokens,
                input_tokens_details: InputTokens { cached_tokens: usage.cached_tokens, cache_write_tokens: 0 },
                output_tokens: usage.completion_tokens,
                output_tokens_details: OutputTokens { reasoning_tokens: usage.reasoning_tokens },
                total_tokens: usage.prompt_tokens + usage.completion_tokens,
            }),
            store: false,
            access_programs: (),
            instructions: holes.json(sent("instructions", "null")),
            max_output_tokens: holes.json(sent("max_output_tokens", "null")),
            metadata: holes.json(sent("metadata", "null")),
            parallel_tool_calls: holes.json(sent("parallel_tool_calls", "true")),
            reasoning: holes.json(sent("reasoning", "null")),
            temperature: holes.json(sent("temperature", "null")),
            text: holes.json(sent("text", r#"{"format":{"type":"text"}}"#)),
            tool_choice: holes.json(sent("tool_choice", r#""auto""#)),
            tools: holes.json(sent("tools", "[]")),
            top_p: holes.json(sent("top_p", "null")),
        }
    }

    fn item<'a, 'b>(&'a self, section: &'b Section, has_ended: bool) -> Item<'a, 'b> {
        Item { generation: &self.generation, response_id: self.id, section, has_ended }
    }

    async fn write_state(&self, name: &str, status: Status, error: Option<ApiError>) {
        self.write(name, None, |holes| EventBody::Response { response: self.response(status, error, holes).into() })
            .await;
    }

    async fn write_items(&mut self) -> Result<(), ApiError> {
        let mut open = None;
        while let Some(step) = self.generation.next().await? {
            let mut changes = VecDeque::from(step.changes);
            while let Some(change) = changes.pop_front() {
                open = open.or_else(|| Section::started_by(&change, self.generation.cursor(0), &changes));
                let Some(section) = &mut open else { continue };
                match (change.edit, subject(section.kind)) {
                    (Edit::Start(_), Some(_)) => self.start_item(self.item(section, false)).await,
                    (Edit::Text(delta), Some(subject)) => {
                        let item = Some(self.item(section, false));
                        self.write(&format!("{subject}.delta"), item, |_| EventBody::Delta { delta }).await;
                    }
                    (Edit::End { cut }, _) => {
                        section.cut = cut;
                        self.end_item(self.item(section, true)).await;
                        open = None;
                    }
                    (_, None) => {}
                }
            }
        }
        Ok(())
    }

    async fn start_item(&self, item: Item<'_, '_>) {
        self.write("output_item.added", Some(item), |holes| EventBody::Item { item: item.output(holes) }).await;
        if !matches!(item.section.kind, SectionKind::Call { .. }) {
            self.write("content_part.added", Some(item), |holes| EventBody::Part { part: item.part(holes) }).await;
        }
    }

    async fn end_item(&self, item: Item<'_, '_>) {
        let kind = item.section.kind;
        if let Some(subject) = subject(kind) {
            self.write(&format!("{subject}.done"), Some(item), |holes| match kind {
                SectionKind::Reasoning | SectionKind::Content => EventBody::Text { text: item.text(holes) },
                SectionKind::Call { tool: ToolKind::Custom, .. } => EventBody::Input { input: item.text(holes) },
                SectionKind::Call { .. } => {
                    let name = self.generation.job.format.settings.split_name(&item.section.name).1.into();
                    EventBody::Arguments { name, arguments: item.text(holes) }
                }
            })
            .await;
        } else {
            self.start_item(item).await;
        }
        if !matches!(kind, SectionKind::Call { .. }) {
            self.write("content_part.done", Some(item), |holes| EventBody::Part { part: item.part(holes) }).await;
        }
        self.write("output_item.done", Some(item), |holes| EventBody::Item { item: item.output(holes) }).await;
    }

    async fn write<'a>(&self, name: &str, item: Option<Item<'_, '_>>, body: impl FnOnce(&Holes<'a>) -> EventBody) {
        let place = item.map(|item| {
            let is_inside = !name.starts_with("output_item");
            EventPlace {
                output_index: item.section.index,
                item_id: is_inside.then(|| item.id()),
                content_index: (is_inside && !matches!(item.section.kind, SectionKind::Call { .. })).then_some(0),
                logprobs: name.starts_with("output_text").then_some([]),
            }
        });
        let (name, sequence_number) = (format!("response.{name}"), self.events.replace(self.events.get() + 1));
        let event = |holes: &_| ResponseEvent { r#type: name.clone(), sequence_number, place, body: body(holes) };
        self.out.event(Some(&name), event).await;
    }
}

/// What the events of a section's text are named for. A call whose arguments are no text is sent once it has ended.
fn subject(kind: SectionKind) -> Option<&'static str> {
    match kind {
        SectionKind::Reasoning => Some("reasoning_text"),
        SectionKind::Content => Some("output_text"),
        SectionKind::Call { tool: ToolKind::Function, .. } => Some("function_call_arguments"),
        SectionKind::Call { tool: ToolKind::Custom, .. } => Some("custom_tool_call_input"),
        SectionKind::Call { .. } => None,
    }
}

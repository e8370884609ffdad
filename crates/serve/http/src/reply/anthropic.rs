//! Replies of Anthropic's Messages API. A member of type `()` is one that the API requires, and that is always null here.

use std::iter;

use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

use super::body::{Out, new_id};
use super::deferred::{Deferred, Holes};
use crate::ApiError;
use crate::generation::{Change, Edit, End, Generation, Section, SectionKind};

#[derive(Serialize, JsonSchema)]
pub struct MessageReply {
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    content: Deferred<Vec<ContentBlock>>,
    #[serde(flatten)]
    outcome: StopFields,
    usage: MessageUsage,
    diagnostics: (),
}

#[derive(Default, Serialize, JsonSchema)]
pub struct StopFields {
    /// `end_turn`, `max_tokens`, `stop_sequence` or `tool_use`.
    stop_reason: Option<&'static str>,
    stop_sequence: Option<String>,
    stop_details: (),
    container: (),
}

#[derive(Default, Serialize, JsonSchema)]
pub struct MessageUsage {
    /// Without the cached ones.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    cache_creation_input_tokens: usize,
    output_tokens: usize,
    cache_creation: (),
    inference_geo: (),
    output_tokens_details: (),
    server_tool_use: (),
    service_tier: (),
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentBlock {
    Thinking { thinking: Deferred<String>, signature: &'static str },
    Text { text: Deferred<String>, citations: () },
    ToolUse { id: String, name: String, input: Deferred<Map<String, Value>> },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type")]
pub enum BlockDelta {
    #[serde(rename = "thinking_delta")]
    Thinking { thinking: String },
    #[serde(rename = "text_delta")]
    Text { text: String },
    #[serde(rename = "input_json_delta")]
    InputJson { partial_json: String },
}

#[derive(Serialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum MessageEvent {
    MessageStart { message: MessageReply },
    ContentBlockStart { index: usize, content_block: ContentBlock },
    ContentBlockDelta { index: usize, delta: BlockDelta },
    ContentBlockStop { index: usize },
    MessageDelta { delta: StopFields, usage: MessageUsage },
    MessageStop,
}

pub async fn write_whole(generation: Generation, out: Out) {
    let generation = &generation;
    out.json(|holes| {
        let content = holes.nested(generation.sections(0), |section, holes| {
            let section: Section = section?;
            let text = section.text(generation);
            Some(ContentBlock::new(section.kind, section.name, text, section.cut, holes))
        });
        MessageReply::new(generation, content)
    })
    .await;
}

pub async fn write_stream(mut generation: Generation, out: Out) {
    if let Err(error) = write_events(&mut generation, &out).await {
        out.event(Some("error"), |_| error.to_anthropic_json()).await;
    }
}

async fn write_events(generation: &mut Generation, out: &Out) -> Result<(), ApiError> {
    let start = |holes: &Holes| MessageReply::new(generation, holes.list(iter::empty()));
    out.event(Some("message_start"), |holes| MessageEvent::MessageStart { message: start(holes) }).await;
    while let Some(step) = generation.next().await? {
        for change in step.changes {
            write_change(change, out).await;
        }
    }
    let (delta, usage) = (StopFields::new(generation), MessageUsage::new(generation));
    out.event(Some("message_delta"), |_| MessageEvent::MessageDelta { delta, usage }).await;
    out.event(Some("message_stop"), |_| MessageEvent::MessageStop).await;
    Ok(())
}

async fn write_change(Change { section: index, kind, edit }: Change, out: &Out) {
    match edit {
        Edit::Start(name) => {
            out.event(Some("content_block_start"), |holes| {
                let no_arguments = matches!(kind, SectionKind::Call { .. }).then(|| "{}".to_owned());
                let content_block = ContentBlock::new(kind, name, no_arguments.into_iter(), None, holes);
                MessageEvent::ContentBlockStart { index, content_block }
            })
            .await;
        }
        Edit::Text(text) => {
            let delta = match kind {
                SectionKind::Reasoning => BlockDelta::Thinking { thinking: text },
                SectionKind::Content => BlockDelta::Text { text },
                SectionKind::Call { .. } => BlockDelta::InputJson { partial_json: text },
            };
            out.event(Some("content_block_delta"), |_| MessageEvent::ContentBlockDelta { index, delta }).await;
        }
        Edit::End { .. } => out.event(Some("content_block_stop"), |_| MessageEvent::ContentBlockStop { index }).await,
    }
}

impl MessageReply {
    fn new(generation: &Generation, content: Deferred<Vec<ContentBlock>>) -> Self {
        Self {
            id: new_id("msg_"),
            r#type: "message",
            role: "assistant",
            model: generation.model_name().into(),
            content,
            outcome: StopFields::new(generation),
            usage: MessageUsage::new(generation),
            diagnostics: (),
        }
    }
}

impl ContentBlock {
    /// A call's `text` is its arguments, and `cut` is as in [`Edit::End`].
    fn new<'a>(
        kind: SectionKind,
        name: String,
        text: impl Iterator<Item = String> + 'a,
        cut: Option<usize>,
        holes: &Holes<'a>,
    ) -> Self {
        match kind {
            SectionKind::Reasoning => Self::Thinking { thinking: holes.text(text), signature: "" },
            SectionKind::Content => Self::Text { text: holes.text(text), citations: () },
            SectionKind::Call { .. } => Self::ToolUse { id: new_id("toolu_"), name, input: holes.object(text, cut) },
        }
    }
}

impl StopFields {
    fn new(generation: &Generation) -> Self {
        let (reason, stop_sequence) = match generation.cursor(0).end {
            None => return Self::default(),
            Some(End::Length) => ("max_tokens", None),
            Some(End::Calls) => ("tool_use", None),
            Some(End::Token(_)) => ("end_turn", None),
            Some(End::String(index)) => ("stop_sequence", Some(generation.job.stops.strings[index].clone())),
        };
        Self { stop_reason: Some(reason), stop_sequence, ..Self::default() }
    }
}

impl MessageUsage {
    fn new(generation: &Generation) -> Self {
        let usage = generation.usage();
        Self {
            input_tokens: usage.prompt_tokens.saturating_sub(usage.cached_tokens),
            cache_read_input_tokens: usage.cached_tokens,
            output_tokens: usage.completion_tokens,
            ..Self::default()
        }
    }
}

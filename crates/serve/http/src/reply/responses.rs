//! Replies of OpenAI's Responses API. Its events repeat each text four times, so texts are read again, never kept.

use plimsoll_parsers::{Call, Piece};
use serde_json::{Value, json};

use super::blocks::{Block, Blocks, Kind, Place};
use super::body::Out;
use super::message::write_text;
use crate::ApiError;
use crate::front_end::unix_seconds;
use crate::generation::{End, Generation};

pub struct Writer {
    generation: Generation,
    out: Out,
    id: u64,
    created_unix_s: u64,
    events: usize,
}

impl Writer {
    pub fn new(generation: Generation, out: Out) -> Self {
        Self { generation, out, id: fastrand::u64(..), created_unix_s: unix_seconds(), events: 0 }
    }

    pub async fn write_whole(&self) {
        let (out, usage) = (&self.out, self.generation.usage());
        let details = self.is_cut().then(|| json!({"reason": "max_output_tokens"}));
        let usage = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.generation.reader(0).reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        });
        self.open_response(json!({"status": self.status(), "incomplete_details": details, "usage": usage})).await;
        out.raw(",\"output\":[");
        let mut blocks = Blocks::default();
        for piece in self.generation.replay(0) {
            let Place { ended, block, is_new } = blocks.place(&piece);
            if ended.is_some() {
                out.raw(r#""}],"status":"completed"}"#);
            }
            out.raw(if is_new && block.index > 0 { "," } else { "" });
            match &piece {
                Piece::Call(call) => self.write_call(block, call, true).await,
                text if is_new => {
                    self.open_item(block);
                    self.open_part(block);
                    out.raw("\"");
                    out.string_part(text.text()).await;
                }
                text => out.string_part(text.text()).await,
            }
        }
        if blocks.open().is_some() {
            out.raw(&format!(r#""}}],"status":"{}"}}"#, self.status()));
        }
        out.raw("]}");
    }

    pub async fn write_stream(&mut self) {
        for name in ["response.created", "response.in_progress"] {
            self.write_state(name, json!({"status": "in_progress", "output": []})).await;
        }
        if let Err(error) = self.write_items().await {
            let error = json!({"code": "server_error", "message": error.to_string()});
            return self
                .write_state("response.failed", json!({"status": "failed", "error": error, "output": []}))
                .await;
        }
        self.open_event(&format!("response.{}", self.status()), json!({}), "response");
        self.write_whole().await;
        self.out.close_event();
    }

    async fn write_state(&mut self, name: &str, members: Value) {
        self.open_event(name, json!({}), "response");
        self.open_response(members).await;
        self.out.raw("}");
        self.out.close_event();
    }

    async fn write_items(&mut self) -> Result<(), ApiError> {
        let mut blocks = Blocks::default();
        while let Some(step) = self.generation.next().await? {
            for piece in &step.pieces {
                let Place { ended, block, is_new } = blocks.place(piece);
                if let Some(ended) = ended {
                    self.end_text(ended, "completed").await;
                }
                match piece {
                    Piece::Call(call) => self.stream_call(block, call).await,
                    text => self.stream_text(block, text, is_new).await,
                }
            }
        }
        if let Some(open) = blocks.open() {
            self.end_text(open, self.status()).await;
        }
        Ok(())
    }

    async fn stream_call(&mut self, block: Block, call: &Call) {
        self.open_item_event("added", block);
        self.write_call(block, call, false).await;
        self.out.close_event();
        for (stage, key) in [("delta", "delta"), ("done", "arguments")] {
            let name = self.generation.job.format.settings.split_name(&call.name).1;
            let members = json!({"item_id": self.item_id(block), "output_index": block.index, "name": name});
            self.open_event(&format!("response.function_call_arguments.{stage}"), members, key);
            self.out.string(&call.arguments).await;
            self.out.close_event();
        }
        self.open_item_event("done", block);
        self.write_call(block, call, true).await;
        self.out.close_event();
    }

    async fn stream_text(&mut self, block: Block, piece: &Piece, is_new: bool) {
        if is_new {
            self.open_item_event("added", block);
            self.open_item(block);
            self.out.raw(r#"],"status":"in_progress"}"#);
            self.out.close_event();
            self.open_part_event(block, "content_part", "added", "part");
            self.open_part(block);
            self.out.raw("\"\"}");
            self.out.close_event();
        }
        self.open_part_event(block, part_type(block), "delta", "delta");
        self.out.string(piece.text()).await;
        self.out.close_event();
    }

    async fn end_text(&mut self, block: Block, status: &str) {
        self.open_part_event(block, part_type(block), "done", "text");
        self.write_text_of(block, "").await;
        self.open_part_event(block, "content_part", "done", "part");
        self.open_part(block);
        self.write_text_of(block, "}").await;
        self.open_item_event("done", block);
        self.open_item(block);
        self.open_part(block);
        self.write_text_of(block, &format!(r#"}}],"status":"{status}"}}"#)).await;
    }

    /// Ends an event with the block's text, and the JSON that closes around it.
    async fn write_text_of(&self, block: Block, closing: &str) {
        let mut blocks = Blocks::default();
        let placed = self.generation.replay(0).map(|piece| (blocks.place(&piece).block.index, piece));
        let own = placed.take_while(|(index, _)| *index <= block.index).filter(|(index, _)| *index == block.index);
        write_text(&self.out, own.map(|(_, piece)| piece)).await;
        self.out.raw(closing);
        self.out.close_event();
    }

    async fn write_call(&self, block: Block, call: &Call, is_done: bool) {
        let (namespace, name) = self.generation.job.format.settings.split_name(&call.name);
        let (status, arguments) = if is_done { ("completed", &*call.arguments) } else { ("in_progress", "") };
        let (id, call_id) = (self.item_id(block), self.id_of("call", block));
        self.out.open(&json!({"type": "function_call", "id": id, "call_id": call_id, "name": name, "status": status}));
        if let Some(namespace) = namespace {
            self.out.member("namespace", namespace);
        }
        self.out.string_member("arguments", arguments).await;
        self.out.raw("}");
    }

    async fn open_response(&self, mut members: Value) {
        (members["id"], members["object"]) = (format!("resp_{:016x}", self.id).into(), json!("response"));
        (members["created_at"], members["store"]) = (self.created_unix_s.into(), json!(false));
        members["model"] = self.generation.state.model_name().into();
        self.out.open(&members);
        self.out.long(&self.generation.job.format.settings.members).await;
    }

    /// A text's item, up to its parts.
    fn open_item(&self, block: Block) {
        self.out.open(&match block.kind {
            Kind::Reasoning => json!({"type": "reasoning", "id": self.item_id(block), "summary": []}),
            _ => json!({"type": "message", "id": self.item_id(block), "role": "assistant"}),
        });
        self.out.raw(",\"content\":[");
    }

    /// A text's only part, up to the text.
    fn open_part(&self, block: Block) {
        self.out.open(&json!({"type": part_type(block)}));
        self.out.raw(if block.kind == Kind::Text { r#","annotations":[],"text":"# } else { r#","text":"# });
    }

    /// An event, up to the value of its last member.
    fn open_event(&mut self, name: &str, mut members: Value, last_key: &str) {
        members["sequence_number"] = self.events.into();
        self.events += 1;
        self.out.open_event(name, members);
        self.out.key(last_key);
    }

    fn open_item_event(&mut self, stage: &str, block: Block) {
        self.open_event(&format!("response.output_item.{stage}"), json!({"output_index": block.index}), "item");
    }

    fn open_part_event(&mut self, block: Block, subject: &str, stage: &str, last_key: &str) {
        let mut members = json!({"item_id": self.item_id(block), "output_index": block.index, "content_index": 0});
        if subject == "output_text" {
            members["logprobs"] = json!([]);
        }
        self.open_event(&format!("response.{subject}.{stage}"), members, last_key);
    }

    fn item_id(&self, block: Block) -> String {
        let prefix = match block.kind {
            Kind::Reasoning => "rs",
            Kind::Text => "msg",
            Kind::Call => "fc",
        };
        self.id_of(prefix, block)
    }

    fn id_of(&self, prefix: &str, block: Block) -> String {
        format!("{prefix}_{:016x}{:02x}", self.id, block.index)
    }

    fn is_cut(&self) -> bool {
        self.generation.cursor(0).end == Some(End::Length)
    }

    fn status(&self) -> &'static str {
        if self.is_cut() { "incomplete" } else { "completed" }
    }
}

fn part_type(block: Block) -> &'static str {
    if block.kind == Kind::Reasoning { "reasoning_text" } else { "output_text" }
}

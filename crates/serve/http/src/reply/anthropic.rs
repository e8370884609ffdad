//! Replies of Anthropic's Messages API.

use plimsoll_parsers::Piece;
use serde_json::{Value, json};

use super::blocks::{Block, Blocks, Kind, Place};
use super::body::Out;
use crate::ApiError;
use crate::generation::{End, Generation};

pub async fn write_whole(generation: &Generation, out: &Out) {
    out.open(&message(generation, stop(generation)));
    out.raw(",\"content\":[");
    let mut blocks = Blocks::default();
    for piece in generation.replay(0) {
        let Place { ended, block, is_new } = blocks.place(&piece);
        out.raw(if ended.is_some() { "\"}" } else { "" });
        if is_new {
            out.raw(if block.index > 0 { "," } else { "" });
            out.open(&heading(&piece));
            out.key(body_key(block));
            out.raw(if block.kind == Kind::Call { "" } else { "\"" });
        }
        if block.kind == Kind::Call {
            out.long(piece.text()).await;
            out.raw("}");
        } else {
            out.string_part(piece.text()).await;
        }
    }
    out.raw(if blocks.open().is_some() { "\"}]}" } else { "]}" });
}

pub async fn write_stream(generation: &mut Generation, out: &Out) {
    if let Err(error) = write_events(generation, out).await {
        out.raw(&format!("event: error\ndata: {}\n\n", error.to_anthropic_json()));
    }
}

async fn write_events(generation: &mut Generation, out: &Out) -> Result<(), ApiError> {
    let start = message(generation, json!({"stop_reason": null, "stop_sequence": null, "content": []}));
    event(out, "message_start", json!({"message": start}));
    let end_block = |block: Block| event(out, "content_block_stop", json!({"index": block.index}));
    let mut blocks = Blocks::default();
    while let Some(step) = generation.next().await? {
        for piece in &step.pieces {
            let Place { ended, block, is_new } = blocks.place(piece);
            ended.map(end_block);
            if is_new {
                let mut empty = heading(piece);
                empty[body_key(block)] = if block.kind == Kind::Call { json!({}) } else { json!("") };
                event(out, "content_block_start", json!({"index": block.index, "content_block": empty}));
            }
            write_delta(out, block, piece.text()).await;
            if block.kind == Kind::Call {
                end_block(block);
            }
        }
    }
    blocks.open().map(end_block);
    event(out, "message_delta", json!({"delta": stop(generation), "usage": usage(generation)}));
    event(out, "message_stop", json!({}));
    Ok(())
}

async fn write_delta(out: &Out, block: Block, text: &str) {
    let (kind, key) = match block.kind {
        Kind::Reasoning => ("thinking_delta", "thinking"),
        Kind::Text => ("text_delta", "text"),
        Kind::Call => ("input_json_delta", "partial_json"),
    };
    out.open_event("content_block_delta", json!({"index": block.index}));
    out.key("delta");
    out.open(&json!({"type": kind}));
    out.string_member(key, text).await;
    out.raw("}");
    out.close_event();
}

fn event(out: &Out, name: &str, members: Value) {
    out.open_event(name, members);
    out.close_event();
}

/// A block, less its body.
fn heading(piece: &Piece) -> Value {
    match piece {
        Piece::Reasoning(_) => json!({"type": "thinking", "signature": ""}),
        Piece::Content(_) => json!({"type": "text"}),
        Piece::Call(call) => {
            json!({"type": "tool_use", "id": format!("toolu_{:032x}", fastrand::u128(..)), "name": call.name})
        }
    }
}

fn body_key(block: Block) -> &'static str {
    match block.kind {
        Kind::Reasoning => "thinking",
        Kind::Text => "text",
        Kind::Call => "input",
    }
}

fn message(generation: &Generation, mut message: Value) -> Value {
    message["id"] = format!("msg_{:032x}", fastrand::u128(..)).into();
    (message["type"], message["role"]) = (json!("message"), json!("assistant"));
    (message["model"], message["usage"]) = (generation.state.model_name().into(), usage(generation));
    message
}

fn stop(generation: &Generation) -> Value {
    let (reason, sequence) = match generation.cursor(0).end {
        Some(End::Length) => ("max_tokens", None),
        _ if generation.reader(0).calls > 0 => ("tool_use", None),
        Some(End::String(index)) => ("stop_sequence", Some(&generation.job.stops.strings[index])),
        _ => ("end_turn", None),
    };
    json!({"stop_reason": reason, "stop_sequence": sequence})
}

/// Here the input's tokens do not include the cached ones.
fn usage(generation: &Generation) -> Value {
    let usage = generation.usage();
    json!({
        "input_tokens": usage.prompt_tokens.saturating_sub(usage.cached_tokens),
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    })
}

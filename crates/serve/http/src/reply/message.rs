//! A chat's `message`, or a `delta` of it.

use std::borrow::Borrow;

use plimsoll_parsers::Piece;
use serde_json::json;

use super::body::Out;

/// Writes the members that hold the pieces. Each member reads them anew. `first_call` numbers a delta's calls.
pub async fn write_members<I: Iterator<Item: Borrow<Piece>>>(
    out: &Out,
    pieces: impl Fn() -> I,
    first_call: Option<usize>,
) {
    let (mut has_reasoning, mut has_content, mut has_calls) = (false, false, false);
    for piece in pieces() {
        *match piece.borrow() {
            Piece::Reasoning(_) => &mut has_reasoning,
            Piece::Content(_) => &mut has_content,
            Piece::Call(_) => &mut has_calls,
        } = true;
    }
    out.raw("\"content\":");
    if has_content || !(has_reasoning || has_calls) {
        write_text(out, pieces().filter(|piece| matches!(piece.borrow(), Piece::Content(_)))).await;
    } else {
        out.raw("null");
    }
    if has_reasoning {
        out.key("reasoning");
        write_text(out, pieces().filter(|piece| matches!(piece.borrow(), Piece::Reasoning(_)))).await;
    }
    if has_calls {
        out.key("tool_calls");
        write_calls(out, pieces(), first_call).await;
    }
}

/// The pieces' texts, as one string.
pub async fn write_text(out: &Out, pieces: impl Iterator<Item: Borrow<Piece>>) {
    out.raw("\"");
    for piece in pieces {
        out.string_part(piece.borrow().text()).await;
    }
    out.raw("\"");
}

async fn write_calls(out: &Out, pieces: impl Iterator<Item: Borrow<Piece>>, first_call: Option<usize>) {
    let mut written = 0;
    for piece in pieces {
        let Piece::Call(call) = piece.borrow() else { continue };
        out.raw(if written == 0 { "[" } else { "," });
        out.open(&json!({"id": format!("call_{:032x}", fastrand::u128(..)), "type": "function"}));
        if let Some(first) = first_call {
            out.member("index", first + written);
        }
        out.key("function");
        out.open(&json!({"name": call.name}));
        out.string_member("arguments", &call.arguments).await;
        out.raw("}}");
        written += 1;
    }
    out.raw("]");
}

//! Images in the plan and in the scheduler.

mod invariance;
mod plans;

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use crate::harness::{Server, fixtures};

/// The first two have the same size.
const PICTURES: [&str; 3] = ["gemma3/0.png", "gemma3/1.png", "qwen3_vl/0.png"];

/// A chat that shows some of [`PICTURES`], and then asks.
pub fn question(pictures: &[usize], text: &str) -> Value {
    let part = |&picture: &usize| {
        let file = fs::read(fixtures().with_file_name("towers").join(PICTURES[picture])).unwrap();
        json!({ "type": "image_url", "image_url": { "url": format!("data:image/png;base64,{}", STANDARD.encode(file)) } })
    };
    let content = Vec::from_iter(pictures.iter().map(part).chain([json!({ "type": "text", "text": text })]));
    json!({
        "messages": [{ "role": "user", "content": content }],
        "max_tokens": 6, "ignore_eos": true, "temperature": 0, "logprobs": true, "return_tokens_as_token_ids": true,
    })
}

fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// All that the model has a say in.
pub fn answer(server: &Server, request: &Value) -> Value {
    let (status, reply) = server.ask("/v1/chat/completions", request);
    assert_eq!(status, 200, "{reply}");
    json!([reply["choices"], reply["prompt_logprobs"]])
}

/// What a request with an image is told.
fn refusal(server: &Server, pictures: &[usize]) -> String {
    let (status, reply) = server.ask("/v1/chat/completions", &question(pictures, "What?"));
    assert_eq!(status, 400, "{reply}");
    reply["error"]["message"].as_str().unwrap().into()
}

//! Images, as far as the engine's door.

mod limits;
mod origins;
mod prompts;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use plimsoll_http::{Caps, ImageLimits, Limits, MediaAccess, ModelConfig, ServerConfig};
use plimsoll_processor::Processor;
use plimsoll_request::{Image, Request};
use serde_json::{Value, json};

use crate::CHAT;
use crate::fixture::{LIMITS, Server, model_config, server_config, text_with};

/// From id 258 on.
const TOKENS: [&str; 3] = ["<image>", "<boi>", "<eoi>"];
const TEMPLATE: &str = "{% for m in messages %}{{ m.role }}:{% if m.content is string %}{{ m.content }}{% else %}\
    {% for p in m.content %}{{ p.text if p.type == 'text' else '(<image>)' }}{% endfor %}{% endif %};{% endfor %}";
/// A token is 8 by 8 pixels.
const IMAGES: ImageLimits = ImageLimits { tokens: 12, pixel_bytes: 12 * 192, per_prompt: 3, memory_bytes: 8 << 20 };

fn start(media: MediaAccess, caps: Caps) -> Server {
    let config = json!({"model_type": "qwen3_vl", "vision_config": {"patch_size": 4}, "image_token_id": 258,
        "vision_start_token_id": 259, "vision_end_token_id": 260, "image_processor": {"min_pixels": 64}});
    start_with(&config, TEMPLATE, media, Limits { images: Some(IMAGES), caps, ..LIMITS })
}

fn start_with(config: &Value, template: &str, media: MediaAccess, limits: Limits) -> Server {
    let (mut text, processor) = (text_with(false, &TOKENS), Ok(Processor::of(config).unwrap().unwrap()));
    text.set_template(template).unwrap();
    Server::with(text, (ModelConfig { processor, ..model_config(limits) }, ServerConfig { media, ..server_config() }))
}

fn server() -> Server {
    start(MediaAccess::default(), Caps::DEFAULT)
}

/// Each is 27 by 18 pixels, and so 3 by 2 tokens.
fn file(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/../../../tests/images/forms/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn data_url(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", STANDARD.encode(file))
}

fn part(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn asking(parts: impl IntoIterator<Item = Value>) -> Value {
    json!({"messages": [{"role": "user", "content": Value::from_iter(parts)}], "max_tokens": 1})
}

fn served(server: &Server, target: &str, body: &Value) -> Request {
    let (status, reply) = server.json(target, body);
    assert_eq!(status, 200, "{reply}");
    server.engine.last.lock().unwrap().take().unwrap()
}

/// The message, after its status.
fn refusal(server: &Server, body: &Value) -> String {
    let (status, reply) = server.json(CHAT, body);
    format!("{status} {}", reply["error"]["message"].as_str().unwrap_or_default())
}

fn pixels(image: &Image) -> Vec<Vec<u8>> {
    let (sender, crops) = std::sync::mpsc::channel();
    image.source.decode(Box::new(move |crops| sender.send(crops).unwrap()));
    crops.recv().unwrap().unwrap()
}

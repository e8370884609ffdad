//! LoRA, on the adapters that `scripts/make_adapters.py` had PEFT write.

mod accuracy;
mod bad_input;
mod serving;

use std::process::Command;

use serde_json::{Value, json};

use crate::harness::{BINARY, Folder, Server, random_prompt};

/// A copy that a test may damage.
pub fn saved(name: &str) -> Folder {
    Folder::new(&format!("../adapters/{name}"))
}

/// The flags that serve some adapters under their names.
pub fn lora(flags: &str, adapters: &[(&str, &Folder)]) -> String {
    let modules = adapters.iter().map(|(name, folder)| format!(" {name}={}", folder.path().display()));
    format!("--max-model-len 160 --enable-lora {flags} --lora-modules{}", String::from_iter(modules))
}

/// One whose clients may load adapters.
fn open_server(model: &Folder, flags: &str) -> Server {
    let arguments = model.serve_arguments(&format!("--max-model-len 160 --enable-lora {flags}"));
    Server::start(Command::new(BINARY).args(arguments).env("VLLM_ALLOW_RUNTIME_LORA_UPDATING", "True"))
}

fn load(server: &Server, name: &str, adapter: &Folder) -> (u16, String) {
    let body = json!({"lora_name": name, "lora_path": adapter.path(), "load_inplace": true});
    server.exchange("/v1/load_lora_adapter", Some(body))
}

/// Its prompt is long enough for the prefix cache.
fn request(model: &str) -> Value {
    json!({"model": model, "prompt": random_prompt(1, 40), "max_tokens": 8, "temperature": 0, "logprobs": 1})
}

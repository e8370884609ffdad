//! Ollama's routes are not served. Each says what to use instead.

use hyper::StatusCode;

use crate::ApiError;

pub const PREFIX: &str = "/api/";

/// `None` for a path that is not under Ollama's prefix. Routes are named under `root_path`.
pub fn advice(path: &str, root_path: &str) -> Option<ApiError> {
    let route = |method: &str, path: &str| format!("use {method} {root_path}{path}");
    let instead = match path.strip_prefix(PREFIX)?.split('/').next()? {
        "chat" => route("POST", "/v1/chat/completions"),
        "generate" => route("POST", "/v1/completions, or /v1/chat/completions for the model's chat template"),
        "embed" | "embeddings" => route("POST", "/v1/embeddings"),
        "tags" => route("GET", "/v1/models"),
        "show" => route("GET", "/v1/models and /tokenizer_info"),
        "ps" => route("GET", "/v1/models and /memory"),
        "version" => route("GET", "/version"),
        "pull" => "`plimsoll serve MODEL` downloads a model, and `ollama:NAME:TAG` names one in Ollama's store".into(),
        "create" | "copy" | "push" | "delete" | "blobs" => {
            "the server never changes a model's files, and takes its model from `plimsoll serve MODEL`".into()
        }
        _ => route("GET", "/openapi.json to list the routes"),
    };
    let message = format!(
        "this server is Plimsoll, which has OpenAI's API and not Ollama's; {instead}. \
         In your client, choose an OpenAI-compatible provider, with a base URL that ends in {root_path}/v1"
    );
    Some(ApiError::new(StatusCode::NOT_FOUND, message))
}

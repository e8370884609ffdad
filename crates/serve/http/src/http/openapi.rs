//! The OpenAPI document. Its schemas come from the types, and a test holds its paths to the router's.

use std::sync::LazyLock;

use schemars::generate::SchemaSettings;
use schemars::{Schema, SchemaGenerator};
use serde_json::{Value, json};

use crate::parse::{Lookup, Route};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub static DOCUMENT: LazyLock<String> = LazyLock::new(|| {
    let info = json!({"title": "Plimsoll", "version": VERSION, "description": "Null means the default. Unknown fields are ignored."});
    let schemes = json!({"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}});
    let settings = SchemaSettings::draft2020_12().with(|it| it.definitions_path = "/components/schemas".into());
    let mut types = settings.into_generator();
    let paths = paths(&mut types);
    let mut schemas = types.take_definitions(true);
    schemas.extend(replies().as_object().cloned().unwrap_or_default());
    json!({
        "openapi": "3.1.0",
        "info": info,
        "paths": paths,
        "security": [{}, {"bearer": []}, {"key": []}],
        "components": {"schemas": schemas, "securitySchemes": schemes},
    })
    .to_string()
});

fn paths(types: &mut SchemaGenerator) -> Value {
    let mut model = get("One served model", named("Model"));
    model["parameters"] = json!([{"name": "name", "in": "path", "required": true, "schema": string()}]);
    let mut metrics = get("Prometheus metrics, under vLLM's names", Value::Null);
    metrics["get"]["responses"]["200"]["content"] = json!({});
    for format in [crate::metrics::Exposition::OpenMetrics, crate::metrics::Exposition::Classic] {
        metrics["get"]["responses"]["200"]["content"][format.content_type()] = json!({"schema": string()});
    }
    let tokens = json!({"count": integer(0), "max_model_len": integer(1), "tokens": list(integer(0))});
    let mut messages = generate("Anthropic's Messages API", Route::Messages.body_schema(types), "AnthropicMessage");
    let mut count = post(
        "Count a prompt's tokens",
        Lookup::CountTokens.body_schema(types),
        object(json!({"input_tokens": integer(0)}), json!({})),
    );
    for route in [&mut messages, &mut count] {
        route["post"]["responses"]["default"] = reply("A refusal or a failure", named("AnthropicError"));
    }
    json!({
        "/v1/chat/completions": generate("Answer a conversation", Route::Chat.body_schema(types), "ChatCompletion"),
        "/v1/completions": generate("Continue a prompt", Route::Completion.body_schema(types), "Completion"),
        "/v1/responses": generate("OpenAI's Responses API, without stored state", Route::Responses.body_schema(types), "Response"),
        "/v1/messages": messages,
        "/v1/messages/count_tokens": count,
        "/tokenize": post("The tokens of a text or a conversation", Lookup::Tokenize.body_schema(types), object(tokens, json!({"token_strs": list(string())}))),
        "/detokenize": post("The text of tokens", Lookup::Detokenize.body_schema(types), object(json!({"prompt": string()}), json!({}))),
        "/v1/models": get("The served models", object(json!({"data": list(named("Model"))}), json!({}))),
        "/v1/models/{name}": model,
        "/health": get("Whether the engine runs", object(json!({"status": string()}), json!({}))),
        "/memory": get("The ledger, and what the process uses now", any_object()),
        "/metrics": metrics,
        "/version": get("The server's version", object(json!({"version": string()}), json!({}))),
        "/openapi.json": get("This document", any_object()),
    })
}

fn replies() -> Value {
    let counts = |names: &[&str]| object(names.iter().map(|&name| (name, integer(0))).collect(), json!({}));
    let completion = |key: &str, value: Value| {
        let choice =
            json!({"index": integer(0), key: value, "finish_reason": words(&["stop", "length", "tool_calls"])});
        let choices = list(object(choice, json!({"logprobs": any_object()})));
        let usage = counts(&["prompt_tokens", "completion_tokens", "total_tokens"]);
        object(
            json!({"id": string(), "created": integer(0), "model": string(), "choices": choices, "usage": usage}),
            json!({}),
        )
    };
    let message = json!({"content": string(), "reasoning": string(), "tool_calls": list(any_object())});
    let (error, usage) = (json!({"message": string(), "type": string()}), counts(&["input_tokens", "output_tokens"]));
    json!({
        "Completion": completion("text", string()),
        "ChatCompletion": completion("message", object(json!({"role": words(&["assistant"])}), message)),
        "Response": object(
            json!({"id": string(), "status": words(&["completed", "incomplete"]), "output": list(any_object()), "usage": usage}),
            json!({"incomplete_details": any_object()}),
        ),
        "AnthropicMessage": tagged("message", json!({
            "id": string(), "content": list(any_object()), "usage": usage,
            "stop_reason": words(&["end_turn", "max_tokens", "stop_sequence", "tool_use"]),
        })),
        "Model": object(json!({"id": string(), "root": string(), "max_model_len": integer(1)}), json!({})),
        "Error": object(json!({"error": object(error.clone(), json!({"param": string(), "code": string()}))}), json!({})),
        "AnthropicError": tagged("error", json!({"error": object(error, json!({}))})),
    })
}

fn generate(summary: &str, request: Schema, answer: &str) -> Value {
    let mut route = post(summary, request, named(answer));
    route["post"]["responses"]["200"]["content"]["text/event-stream"] = json!({});
    route
}

fn post(summary: &str, request: Schema, answer: Value) -> Value {
    let mut operation = get(summary, answer)["get"].take();
    operation["requestBody"] = json!({"required": true, "content": {"application/json": {"schema": request}}});
    json!({"post": operation})
}

fn get(summary: &str, answer: Value) -> Value {
    let responses = json!({"200": reply("Done", answer), "default": reply("A refusal or a failure", named("Error"))});
    json!({"get": {"summary": summary, "responses": responses}})
}

fn reply(description: &str, schema: Value) -> Value {
    json!({"description": description, "content": {"application/json": {"schema": schema}}})
}

/// Members that must be there, and members that may be absent or null.
fn object(required: Value, optional: Value) -> Value {
    let members = |object: Value| serde_json::from_value::<serde_json::Map<_, _>>(object).unwrap_or_default();
    let mut properties = members(required);
    let names: Vec<_> = properties.keys().cloned().collect();
    properties.extend(members(optional).into_iter().map(|(name, it)| (name, one_of([it, json!({"type": "null"})]))));
    json!({"type": "object", "properties": properties, "required": names})
}

fn tagged(kind: &str, mut required: Value) -> Value {
    required["type"] = words(&[kind]);
    object(required, json!({}))
}

fn named(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn one_of<const N: usize>(schemas: [Value; N]) -> Value {
    json!({"anyOf": schemas.as_slice()})
}

fn list(items: Value) -> Value {
    json!({"type": "array", "items": items})
}

fn words(words: &[&str]) -> Value {
    json!({"type": "string", "enum": words})
}

fn integer(minimum: i32) -> Value {
    json!({"type": "integer", "minimum": minimum})
}

fn string() -> Value {
    json!({"type": "string"})
}

fn any_object() -> Value {
    json!({"type": "object"})
}

//! The OpenAPI document. It is kept by hand, and a test holds its paths to the router's.

use std::sync::LazyLock;

use serde_json::{Value, json};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");

pub static DOCUMENT: LazyLock<String> = LazyLock::new(|| {
    let info = json!({"title": "Plimsoll", "version": VERSION, "description": "Null means the default. Unknown fields are ignored."});
    let schemes = json!({"bearer": {"type": "http", "scheme": "bearer"}, "key": {"type": "apiKey", "in": "header", "name": "x-api-key"}});
    json!({
        "openapi": "3.1.0",
        "info": info,
        "paths": paths(),
        "security": [{}, {"bearer": []}, {"key": []}],
        "components": {"schemas": schemas(), "securitySchemes": schemes},
    })
    .to_string()
});

fn paths() -> Value {
    let mut model = get("One served model", named("Model"));
    model["parameters"] = json!([{"name": "name", "in": "path", "required": true, "schema": string()}]);
    let mut metrics = get("Prometheus metrics, under vLLM's names", Value::Null);
    metrics["get"]["responses"]["200"]["content"] = json!({crate::metrics::CONTENT_TYPE: {"schema": string()}});
    let tokens = json!({"count": integer(0), "max_model_len": integer(1), "tokens": list(integer(0))});
    let mut messages = generate("Anthropic's Messages API", &["Conversation", "MessagesRequest"], "AnthropicMessage");
    let mut count =
        post("Count a prompt's tokens", named("Conversation"), object(json!({"input_tokens": integer(0)}), json!({})));
    for route in [&mut messages, &mut count] {
        route["post"]["responses"]["default"] = reply("A refusal or a failure", named("AnthropicError"));
    }
    json!({
        "/v1/chat/completions": generate("Answer a conversation", &["Choices", "Chat"], "ChatCompletion"),
        "/v1/completions": generate("Continue a prompt", &["Choices", "CompletionRequest"], "Completion"),
        "/v1/responses": generate("OpenAI's Responses API, without stored state", &["ResponsesRequest"], "Response"),
        "/v1/messages": messages,
        "/v1/messages/count_tokens": count,
        "/tokenize": post("The tokens of a text or a conversation", named("TokenizeRequest"), object(tokens, json!({"token_strs": list(string())}))),
        "/detokenize": post("The text of tokens", object(json!({"tokens": list(integer(0))}), json!({"model": string()})), object(json!({"prompt": string()}), json!({}))),
        "/v1/models": get("The served models", object(json!({"data": list(named("Model"))}), json!({}))),
        "/v1/models/{name}": model,
        "/health": get("Whether the engine runs", object(json!({"status": string()}), json!({}))),
        "/memory": get("The ledger, and what the process uses now", any_object()),
        "/metrics": metrics,
        "/version": get("The server's version", object(json!({"version": string()}), json!({}))),
        "/openapi.json": get("This document", any_object()),
    })
}

fn schemas() -> Value {
    let groups = [shared_requests(), chat_requests(), other_requests(), replies()];
    groups.iter().filter_map(Value::as_object).flatten().map(|(name, schema)| (name, schema.clone())).collect()
}

fn shared_requests() -> Value {
    let (ids, texts) = (list(integer(0)), one_of([string(), list(string())]));
    let schema = one_of([any_object(), string()]);
    let constraints = json!({"json": schema, "json_object": flag(), "regex": string(), "choice": list(string()), "grammar": string()});
    let format = json!({"type": words(&["text", "json_object", "json_schema"])});
    json!({
        "Sampling": object(json!({}), json!({
            "model": string(), "stream": flag(), "temperature": number(0., 1e6), "top_k": integer(-1),
            "top_p": number(0., 1.), "min_p": number(0., 1.), "seed": {"type": "integer"},
            "presence_penalty": number(-2., 2.), "frequency_penalty": number(-2., 2.),
            "repetition_penalty": number(1e-3, 1e3), "min_tokens": integer(0), "ignore_eos": flag(),
            "logit_bias": {"type": "object", "additionalProperties": {"type": "number"}},
            "allowed_token_ids": ids, "bad_words": texts, "stop_token_ids": ids, "cache_salt": string(),
        })),
        "Choices": object(json!({}), json!({
            "max_tokens": integer(0), "max_completion_tokens": integer(0), "n": integer(1), "stop": texts,
            "include_stop_str_in_output": flag(), "use_beam_search": flag(), "length_penalty": number(-100., 100.),
            "stream_options": object(json!({}), json!({"include_usage": flag(), "continuous_usage_stats": flag()})),
            "prompt_logprobs": integer(0), "return_token_ids": flag(), "return_tokens_as_token_ids": flag(),
            "skip_special_tokens": flag(), "add_special_tokens": flag(),
            "response_format": object(format, json!({"json_schema": object(json!({"schema": any_object()}), json!({}))})),
            "structured_outputs": object(json!({}), constraints),
            "guided_json": schema, "guided_regex": string(), "guided_choice": list(string()), "guided_grammar": string(),
        })),
        "Text": one_of([string(), list(object(json!({"type": words(&["text", "input_text", "output_text"]), "text": string()}), json!({})))]),
    })
}

fn chat_requests() -> Value {
    let function = object(json!({"name": string()}), json!({"description": string(), "parameters": any_object()}));
    let message = object(
        json!({"role": words(&["system", "developer", "user", "assistant", "tool"])}),
        json!({"content": named("Text"), "reasoning": string(), "tool_calls": list(named("ToolCall")), "tool_call_id": string()}),
    );
    let tool = tagged("function", json!({"function": function}));
    let prompt = object(json!({"prompt": string()}), json!({}));
    let options =
        object(json!({}), json!({"model": string(), "add_special_tokens": flag(), "return_token_strs": flag()}));
    json!({
        "Chat": object(json!({"messages": list(message)}), json!({
            "tools": list(tool.clone()), "tool_choice": one_of([words(&["auto", "none", "required"]), tool]),
            "parallel_tool_calls": flag(), "logprobs": flag(), "top_logprobs": integer(0),
            "reasoning_effort": string(), "include_reasoning": flag(), "chat_template_kwargs": any_object(),
            "add_generation_prompt": flag(), "continue_final_message": flag(),
        })),
        "ToolCall": tagged("function", json!({"id": string(), "function": object(json!({"name": string(), "arguments": string()}), json!({}))})),
        "CompletionRequest": object(
            json!({"prompt": one_of([string(), list(string()), list(integer(0)), list(list(integer(0)))])}),
            json!({"echo": flag(), "logprobs": integer(0)}),
        ),
        "TokenizeRequest": {"allOf": [options, one_of([prompt, named("Chat")])]},
    })
}

fn other_requests() -> Value {
    let format =
        object(json!({"type": words(&["text", "json_object", "json_schema"])}), json!({"schema": any_object()}));
    let function = object(
        json!({"type": string()}),
        json!({"name": string(), "description": string(), "parameters": any_object()}),
    );
    let result = tagged("tool_result", json!({"tool_use_id": string(), "content": named("Text")}));
    let content = one_of([string(), list(one_of([named("Block"), result]))]);
    json!({
        "Item": one_of([
            object(json!({"role": words(&["system", "developer", "user", "assistant"]), "content": named("Text")}), json!({})),
            tagged("reasoning", json!({"content": list(tagged("reasoning_text", json!({"text": string()})))})),
            tagged("function_call", json!({"call_id": string(), "name": string(), "arguments": string()})),
            tagged("function_call_output", json!({"call_id": string(), "output": named("Text")})),
        ]),
        "ResponsesRequest": object(json!({"input": one_of([string(), list(named("Item"))])}), json!({
            "instructions": string(), "max_output_tokens": integer(1), "tools": list(function), "parallel_tool_calls": flag(),
            "tool_choice": one_of([words(&["auto", "none", "required"]), tagged("function", json!({"name": string()}))]),
            "reasoning": object(json!({}), json!({"effort": string()})), "text": object(json!({}), json!({"format": format})),
        })),
        "Block": one_of([
            tagged("text", json!({"text": string()})),
            tagged("thinking", json!({"thinking": string()})),
            tagged("tool_use", json!({"id": string(), "name": string(), "input": any_object()})),
        ]),
        "Conversation": object(
            json!({"messages": list(object(json!({"role": words(&["user", "assistant", "system"]), "content": content}), json!({})))}),
            json!({
                "model": string(), "system": named("Text"), "thinking": object(json!({"type": string()}), json!({})),
                "tools": list(object(json!({"name": string()}), json!({"description": string(), "input_schema": any_object()}))),
                "tool_choice": object(
                    json!({"type": words(&["auto", "any", "tool", "none"])}),
                    json!({"name": string(), "disable_parallel_tool_use": flag()}),
                ),
            }),
        ),
        "MessagesRequest": object(json!({}), json!({
            "max_tokens": integer(1), "stop_sequences": list(string()),
            "output_config": object(json!({}), json!({"effort": string(), "format": format})),
        })),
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
    let message = json!({"content": string(), "reasoning": string(), "tool_calls": list(named("ToolCall"))});
    let (error, usage) = (json!({"message": string(), "type": string()}), counts(&["input_tokens", "output_tokens"]));
    json!({
        "Completion": completion("text", string()),
        "ChatCompletion": completion("message", object(json!({"role": words(&["assistant"])}), message)),
        "Response": object(
            json!({"id": string(), "status": words(&["completed", "incomplete"]), "output": list(named("Item")), "usage": usage}),
            json!({"incomplete_details": any_object()}),
        ),
        "AnthropicMessage": tagged("message", json!({
            "id": string(), "content": list(named("Block")), "usage": usage,
            "stop_reason": words(&["end_turn", "max_tokens", "stop_sequence", "tool_use"]),
        })),
        "Model": object(json!({"id": string(), "root": string(), "max_model_len": integer(1)}), json!({})),
        "Error": object(json!({"error": object(error.clone(), json!({"param": string(), "code": string()}))}), json!({})),
        "AnthropicError": tagged("error", json!({"error": object(error, json!({}))})),
    })
}

fn generate(summary: &str, request: &[&str], answer: &str) -> Value {
    let parts: Vec<_> = ["Sampling"].iter().chain(request).map(|name| named(name)).collect();
    let mut route = post(summary, json!({"allOf": parts}), named(answer));
    route["post"]["responses"]["200"]["content"]["text/event-stream"] = json!({});
    route
}

fn post(summary: &str, request: Value, answer: Value) -> Value {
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

fn number(minimum: f64, maximum: f64) -> Value {
    json!({"type": "number", "minimum": minimum, "maximum": maximum})
}

fn string() -> Value {
    json!({"type": "string"})
}

fn flag() -> Value {
    json!({"type": "boolean"})
}

fn any_object() -> Value {
    json!({"type": "object"})
}

//! The OpenAPI document. Its schemas come from the types, and a test holds its paths to the router's.

use schemars::generate::{Contract, SchemaSettings};
use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde_json::{Map, Value, json};

use super::sleep::{SleepState, Slept, Woken};
use crate::error::{AnthropicErrorReply, ErrorReply};
use crate::metrics::Exposition;
use crate::parse::{AdapterRoute, Api, Lookup, PoolRoute};
use crate::reply::{
    ChatChoice, ClassEntry, Completion, Detokenized, EmbeddingEntry, Health, MessageEvent, MessageReply, ModelCard,
    ModelList, PooledList, RerankReply, ResponseEvent, ResponseReply, ScoreEntry, ServerLoad, ServerVersion,
    TextChoice, TokenCount, Tokenized, TokenizerInfo,
};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const JSON: &str = "application/json";

pub fn document(root_path: &str) -> String {
    let generator = |contract| {
        let mut settings = SchemaSettings::draft2020_12();
        (settings.definitions_path, settings.contract) = ("/components/schemas".into(), contract);
        settings.into_generator()
    };
    let mut types = Generators { requests: generator(Contract::Deserialize), replies: generator(Contract::Serialize) };
    let paths = types.paths();
    let mut schemas = types.requests.take_definitions(true);
    for (name, schema) in types.replies.take_definitions(true) {
        assert!(schemas.insert(name, schema).is_none(), "a request's type and a reply's have one name");
    }
    let description = "Null means the default. Unknown fields are ignored.";
    let key = json!({"type": "apiKey", "in": "header", "name": "x-api-key"});
    let document = json!({
        "openapi": "3.1.0",
        "info": {"title": "Plimsoll", "version": VERSION, "description": description},
        "servers": [{"url": if root_path.is_empty() { "/" } else { root_path }}],
        "paths": paths,
        "security": [{}, {"bearer": []}, {"key": []}],
        "components": {"schemas": schemas, "securitySchemes": {"bearer": {"type": "http", "scheme": "bearer"}, "key": key}},
    });
    document.to_string()
}

/// A member that a request may leave out is one that a reply has as null, so each has a generator of its own.
struct Generators {
    requests: SchemaGenerator,
    replies: SchemaGenerator,
}

impl Generators {
    fn paths(&mut self) -> Value {
        type Chat = Completion<ChatChoice>;
        type Text = Completion<TextChoice>;
        type AnyObject = Map<String, Value>;
        let string = json!({"type": "string"});
        let mut model = self.get::<ModelCard>("One served model");
        model["parameters"] = json!([{"name": "name", "in": "path", "required": true, "schema": string}]);
        let mut metrics = self.get::<String>("Prometheus metrics, under vLLM's names");
        let formats = [Exposition::OpenMetrics, Exposition::Classic].into_iter();
        metrics["get"]["responses"]["200"]["content"] =
            Map::from_iter(formats.map(|format| (format.content_type().into(), json!({"schema": string})))).into();

        let mut messages = self.generate::<MessageReply, MessageEvent>("Anthropic's Messages API", Api::Messages);
        let mut count = self.look_up::<TokenCount>("Count a prompt's tokens", Lookup::CountTokens);
        for route in [&mut messages, &mut count] {
            route["post"]["responses"]["default"] = self.refusal::<AnthropicErrorReply>();
        }
        let rerank = self.pool::<RerankReply>("Order documents by their relevance to a query", PoolRoute::Rerank);
        let score = self.pool::<PooledList<ScoreEntry>>("Score pairs of texts", PoolRoute::Score);
        json!({
            "/v1/chat/completions": self.generate::<Chat, Chat>("Answer a conversation", Api::Chat),
            "/v1/completions": self.generate::<Text, Text>("Continue a prompt", Api::Completion),
            "/v1/responses": self.generate::<ResponseReply, ResponseEvent>("OpenAI's Responses API", Api::Responses),
            "/v1/messages": messages,
            "/v1/messages/count_tokens": count,
            "/v1/embeddings": self.pool::<PooledList<EmbeddingEntry>>("A vector for each input", PoolRoute::Embed),
            "/rerank": rerank,
            "/v1/rerank": rerank,
            "/v2/rerank": rerank,
            "/score": score,
            "/v1/score": score,
            "/classify": self.pool::<PooledList<ClassEntry>>("A label for each input", PoolRoute::Classify),
            "/tokenize": self.look_up::<Tokenized>("The tokens of a text or a conversation", Lookup::Tokenize),
            "/detokenize": self.look_up::<Detokenized>("The text of tokens", Lookup::Detokenize),
            "/v1/load_lora_adapter": self.change("Load an adapter, if the operator allows it", AdapterRoute::Load),
            "/v1/unload_lora_adapter": self.change("Unload an adapter, likewise", AdapterRoute::Unload),
            "/v1/models": self.get::<ModelList>("The served models"),
            "/v1/models/{name}": model,
            "/health": self.get::<Health>("Whether requests can be served"),
            "/ping": self.get::<Health>("The same as /health, also as a POST"),
            "/load": self.get::<ServerLoad>("How many requests are open"),
            "/tokenizer_info": self.get::<TokenizerInfo>("The tokenizer's settings, and the chat template"),
            "/sleep": self.order::<Slept>("Give the memory back, with --enable-sleep-mode", &["level", "mode"]),
            "/wake_up": self.order::<Woken>("Take it again, or stay asleep", &["tags"]),
            "/is_sleeping": self.get::<SleepState>("Whether the server sleeps"),
            "/memory": self.get::<AnyObject>("The ledger, and what the server uses now"),
            "/metrics": metrics,
            "/version": self.get::<ServerVersion>("The server's version"),
            "/openapi.json": self.get::<AnyObject>("This document"),
        })
    }

    fn generate<Reply: JsonSchema, Event: JsonSchema>(&mut self, summary: &str, route: Api) -> Value {
        let body = route.body_schema(&mut self.requests);
        let mut path = self.post::<Reply>(summary, body);
        let events = json!({"schema": self.replies.subschema_for::<Event>()});
        path["post"]["responses"]["200"]["content"]["text/event-stream"] = events;
        path
    }

    fn pool<Reply: JsonSchema>(&mut self, summary: &str, route: PoolRoute) -> Value {
        let body = route.body_schema(&mut self.requests);
        self.post::<Reply>(summary, body)
    }

    fn look_up<Reply: JsonSchema>(&mut self, summary: &str, lookup: Lookup) -> Value {
        let body = lookup.body_schema(&mut self.requests);
        self.post::<Reply>(summary, body)
    }

    fn order<Reply: JsonSchema>(&mut self, summary: &str, query: &[&str]) -> Value {
        let mut operation = self.get::<Reply>(summary)["get"].take();
        let parameter = |name| json!({"name": name, "in": "query", "schema": {"type": "string"}});
        operation["parameters"] = query.iter().map(parameter).collect();
        json!({"post": operation})
    }

    fn change(&mut self, summary: &str, route: AdapterRoute) -> Value {
        let body = route.body_schema(&mut self.requests);
        let mut path = self.post::<String>(summary, body);
        path["post"]["responses"]["200"]["content"] = json!({"text/plain": {"schema": {"type": "string"}}});
        path
    }

    fn post<Reply: JsonSchema>(&mut self, summary: &str, body: Schema) -> Value {
        let mut operation = self.get::<Reply>(summary)["get"].take();
        operation["requestBody"] = json!({"required": true, "content": {JSON: {"schema": body}}});
        json!({"post": operation})
    }

    fn get<Reply: JsonSchema>(&mut self, summary: &str) -> Value {
        let reply = self.replies.subschema_for::<Reply>();
        let done = json!({"description": "Done", "content": {JSON: {"schema": reply}}});
        json!({"get": {"summary": summary, "responses": {"200": done, "default": self.refusal::<ErrorReply>()}}})
    }

    fn refusal<Reply: JsonSchema>(&mut self) -> Value {
        json!({"description": "A refusal or a failure", "content": {JSON: {"schema": self.replies.subschema_for::<Reply>()}}})
    }
}

//! What the Responses and Messages APIs share: each is read as the chat request that means the same.

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::{Fields, refuse_first};
use crate::ApiError;

/// Chat's fields that have no place in these replies.
const CHAT_ONLY: &[&str] = &["logprobs", "prompt_logprobs", "return_token_ids", "use_beam_search"];

/// Pairs of names for one thing: chat's, and the other API's.
pub type Names = &'static [(&'static str, &'static str)];

/// Chat's fields, to stand in for the request's own. The rest of those mean the same in both.
pub struct Translation(Vec<(&'static str, Box<RawValue>)>);

impl Translation {
    pub fn new(fields: &Fields, unsupported: &[&'static str]) -> Result<Self, ApiError> {
        let counts = [("n", "1"), ("top_logprobs", "0")];
        let counts = counts.map(|(name, neutral)| (name, fields.raw(name).is_some_and(|json| json != neutral)));
        let asked = unsupported.iter().chain(CHAT_ONLY).map(|&name| (name, fields.is_set(name)));
        refuse_first(asked.chain(counts), "is not supported on this route; leave it out")?;
        Ok(Self(Vec::new()))
    }

    /// Null leaves the field as it is.
    pub fn set(&mut self, name: &'static str, value: Value) {
        if !value.is_null() {
            self.0.push((name, to_raw_value(&value).expect("a value has only strings for keys")));
        }
    }

    /// `format` is `{"type": "json_schema", "schema": …}`, or just a type.
    pub fn set_format(&mut self, format: &Value) {
        if !format.is_null() {
            self.set("response_format", json!({"type": format["type"], "json_schema": {"schema": format["schema"]}}));
        }
    }

    pub fn apply<'a>(&'a self, fields: Fields<'a>) -> Fields<'a> {
        fields.with(self.0.iter().map(|(name, value)| (*name, &**value)))
    }
}

pub fn function(name: Value, description: Value, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}})
}

pub fn add_call(message: &mut Value, id: Value, name: Value, arguments: Value) {
    let call = json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    match &mut message["tool_calls"] {
        Value::Array(calls) => calls.push(call),
        absent => *absent = json!([call]),
    }
}

/// A member of what may be no object.
pub fn take(object: &mut Value, key: &str) -> Value {
    object.get_mut(key).map(Value::take).unwrap_or_default()
}

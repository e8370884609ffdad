//! `tools`, `tool_choice` and `parallel_tool_calls`.

use plimsoll_parsers::{Calls, Tool, ToolFormat};
use serde_json::{Value, json};

use super::Fields;
use crate::ApiError;

const NAME_BYTES: usize = 256;

pub struct Tools {
    /// Functions, in the shape that templates expect.
    pub declared: Vec<Value>,
    pub choice: Choice,
    pub parallel: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Choice {
    None,
    Auto,
    Required,
    /// The declared function with this index.
    Named(usize),
}

impl Tools {
    pub fn parse(fields: &Fields) -> Result<Self, ApiError> {
        let (mut declared, mut hosted) = (Vec::new(), Vec::new());
        for mut tool in fields.tree::<Vec<Value>>("tools")?.unwrap_or_default() {
            match tool["type"].as_str() {
                None | Some("function") => declared.push(function(tool.get_mut("function").map(Value::take))?),
                Some("custom") => return Err(ApiError::field("tools", "has a custom tool; declare it as a function")),
                Some(kind) => hosted.push(kind.chars().take(64).collect::<String>()),
            }
        }
        if let Some(kind) = hosted.first() {
            tracing::warn!("skipping {} hosted tools, such as {kind:?}: only functions are served", hosted.len());
        }
        let choice = choice(fields, &declared)?;
        Ok(Self { declared, choice, parallel: fields.flag("parallel_tool_calls", true)? })
    }

    /// How the answer will hold calls, if it may have any.
    pub fn calls(&self, format: ToolFormat) -> Option<Calls> {
        match self.choice {
            Choice::None => None,
            Choice::Auto => Some(Calls::Free(format)),
            Choice::Required => Some(Calls::List),
            Choice::Named(_) => Some(Calls::Arguments),
        }
    }

    pub fn callable(&self) -> Vec<Tool> {
        self.functions().map(|(name, parameters)| Tool::new(name, parameters)).collect()
    }

    /// The one function that must be called.
    pub fn named(&self) -> Option<&str> {
        self.functions().next().filter(|_| matches!(self.choice, Choice::Named(_))).map(|(name, _)| name)
    }

    /// The schema of an answer that must be a call.
    pub fn forced_schema(&self) -> Option<Value> {
        match self.choice {
            Choice::None | Choice::Auto => None,
            Choice::Named(_) => self.functions().next().map(|(_, parameters)| arguments_schema(parameters)),
            Choice::Required => Some(self.list_schema()),
        }
    }

    /// The names and parameters of the functions that the choice allows.
    fn functions(&self) -> impl Iterator<Item = (&str, &Value)> {
        let allowed = match self.choice {
            Choice::None => &[],
            Choice::Named(index) => &self.declared[index..=index],
            Choice::Auto | Choice::Required => &self.declared[..],
        };
        allowed.iter().filter_map(|tool| Some((tool["function"]["name"].as_str()?, &tool["function"]["parameters"])))
    }

    fn list_schema(&self) -> Value {
        let call = |(index, (name, parameters))| {
            let mut arguments = arguments_schema(parameters);
            rebase_references(&mut arguments, &format!("#/items/anyOf/{index}/properties/arguments"));
            json!({
                "type": "object",
                "properties": {"name": {"const": name}, "arguments": arguments},
                "required": ["name", "arguments"],
                "additionalProperties": false,
            })
        };
        let calls: Vec<_> = self.functions().enumerate().map(call).collect();
        let mut schema = json!({"type": "array", "minItems": 1, "items": {"anyOf": calls}});
        if !self.parallel {
            schema["maxItems"] = json!(1);
        }
        schema
    }
}

fn function(function: Option<Value>) -> Result<Value, ApiError> {
    let Some(Value::Object(mut function)) = function else {
        return Err(ApiError::field("tools", "must each have a `function`"));
    };
    function.retain(|key, value| !value.is_null() && matches!(key.as_str(), "name" | "description" | "parameters"));
    if !function.get("name").and_then(Value::as_str).is_some_and(|name| (1..=NAME_BYTES).contains(&name.len())) {
        return Err(ApiError::field("tools", format_args!("must each have a `name` of 1 to {NAME_BYTES} bytes")));
    }
    if function.get("parameters").is_some_and(|parameters| !parameters.is_object()) {
        return Err(ApiError::field("tools", "must each have a JSON schema for their parameters"));
    }
    Ok(json!({"type": "function", "function": function}))
}

fn choice(fields: &Fields, declared: &[Value]) -> Result<Choice, ApiError> {
    const NAME: &str = "tool_choice";
    let choice: Value = fields.tree(NAME)?.unwrap_or(json!("auto"));
    match (choice.as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), _) if !declared.is_empty() => Ok(Choice::Auto),
        (Some("auto" | "none"), _) => Ok(Choice::None),
        (Some("required"), _) if !declared.is_empty() => Ok(Choice::Required),
        (Some("required"), _) => Err(ApiError::field(NAME, "requires a call, but `tools` has no function")),
        (_, Some(name)) => {
            let index = declared.iter().position(|tool| tool["function"]["name"] == name);
            let absent = || ApiError::field(NAME, format_args!("names {name:?}, which is no function in `tools`"));
            index.map(Choice::Named).ok_or_else(absent)
        }
        _ => Err(ApiError::field(NAME, "must allow any call, forbid or require one, or name a function")),
    }
}

/// Arguments are an object, and a function that declares none takes none.
fn arguments_schema(parameters: &Value) -> Value {
    let mut schema = match parameters.as_object() {
        Some(schema) if !schema.is_empty() => parameters.clone(),
        _ => json!({"properties": {}}),
    };
    schema["type"] = json!("object");
    if schema.get("properties").is_some() && schema.get("additionalProperties").is_none() {
        schema["additionalProperties"] = json!(false);
    }
    schema
}

/// A schema that moves into another must go on pointing into itself.
fn rebase_references(schema: &mut Value, base: &str) {
    if let Some(Value::String(reference)) = schema.get_mut("$ref")
        && let Some(pointer) = reference.strip_prefix('#').filter(|it| it.is_empty() || it.starts_with('/'))
    {
        *reference = format!("{base}{pointer}");
    }
    match schema {
        Value::Array(items) => items.iter_mut().for_each(|item| rebase_references(item, base)),
        Value::Object(members) => members.values_mut().for_each(|member| rebase_references(member, base)),
        _ => {}
    }
}

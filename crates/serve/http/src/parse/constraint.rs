//! The fields that ask for a structured output.

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::body::{is_set, members};
use super::field::{Lazy, Name};
use crate::ApiError;
use crate::grammar::{Constraint, Shape};

const ANY_OBJECT: &str = r#"{"type": "object"}"#;
const KEYS: &[&str] = &["json", "json_object", "regex", "choice", "grammar"];
/// Keys of `structured_outputs` that choose among vLLM's back ends, or that our bounded whitespace makes moot.
const IGNORED: &[&str] = &["disable_any_whitespace", "disable_fallback"];

/// OpenAI's field, vLLM's and its older ones, and llama.cpp's two. A request may have one.
#[derive(Deserialize, JsonSchema)]
pub struct ConstraintFields<'a> {
    #[serde(borrow)]
    response_format: Option<ResponseFormat<'a>>,
    structured_outputs: Option<Lazy<'a, StructuredOutputs<'a>>>,
    guided_json: Option<&'a RawValue>,
    guided_regex: Option<String>,
    guided_choice: Option<Vec<String>>,
    guided_grammar: Option<String>,
    json_schema: Option<&'a RawValue>,
    grammar: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
struct StructuredOutputs<'a> {
    #[serde(borrow)]
    json: Option<&'a RawValue>,
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    grammar: Option<String>,
}

/// The schema is in `schema`, or in `json_schema.schema`.
#[derive(Deserialize, JsonSchema)]
pub struct ResponseFormat<'a> {
    r#type: FormatType,
    #[serde(borrow)]
    schema: Option<&'a RawValue>,
    json_schema: Option<SchemaParam<'a>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
enum FormatType {
    Text,
    JsonObject,
    JsonSchema,
}

#[derive(Deserialize, JsonSchema)]
struct SchemaParam<'a> {
    #[serde(borrow)]
    schema: Option<&'a RawValue>,
}

impl ConstraintFields<'_> {
    pub fn check(self) -> Result<Option<Constraint>, ApiError> {
        const NAME: Name = "structured_outputs";
        let mut only = None;
        add_format(&mut only, "response_format", self.response_format)?;
        if let Some(lazy) = self.structured_outputs {
            let StructuredOutputs { json, json_object, regex, choice, grammar } = lazy.read(NAME)?;
            for (key, value) in members(lazy.json.get())? {
                if is_set(value) && !KEYS.contains(&&*key) && !IGNORED.contains(&&*key) {
                    return Err(ApiError::field(NAME, format!("has `{key}`, but this server takes only {KEYS:?}")));
                }
            }
            add(&mut only, NAME, json.map(schema))?;
            add(&mut only, NAME, (json_object == Some(true)).then(|| Shape::Json(ANY_OBJECT.into())))?;
            add(&mut only, NAME, regex.map(Shape::Regex))?;
            add(&mut only, NAME, choice.map(Shape::Choice))?;
            add(&mut only, NAME, grammar.map(Shape::Grammar))?;
        }
        add(&mut only, "guided_json", self.guided_json.map(schema))?;
        add(&mut only, "guided_regex", self.guided_regex.map(Shape::Regex))?;
        add(&mut only, "guided_choice", self.guided_choice.map(Shape::Choice))?;
        add(&mut only, "guided_grammar", self.guided_grammar.map(Shape::Grammar))?;
        add(&mut only, "json_schema", self.json_schema.map(schema))?;
        // llama.cpp's clients send an empty grammar for none.
        add(&mut only, "grammar", self.grammar.filter(|grammar| !grammar.is_empty()).map(Shape::Grammar))?;
        Ok(only)
    }
}

pub fn add_format(only: &mut Option<Constraint>, name: Name, format: Option<ResponseFormat>) -> Result<(), ApiError> {
    let Some(format) = format else { return Ok(()) };
    let shape = match (format.r#type, format.json_schema.and_then(|inner| inner.schema).or(format.schema)) {
        (FormatType::Text, _) => return Ok(()),
        (_, Some(json)) => schema(json),
        (FormatType::JsonObject, None) => Shape::Json(ANY_OBJECT.into()),
        (FormatType::JsonSchema, None) => return Err(ApiError::field(name, "needs a `schema`")),
    };
    add(only, name, Some(shape))?;
    if let Some(constraint) = only {
        constraint.allows_calls = true;
    }
    Ok(())
}

fn add(only: &mut Option<Constraint>, name: Name, shape: Option<Shape>) -> Result<(), ApiError> {
    match shape.and_then(|shape| only.replace(Constraint::new(name, shape))) {
        Some(first) => {
            Err(ApiError::field(name, format_args!("adds a constraint to the one in `{}`; send only one", first.field)))
        }
        None => Ok(()),
    }
}

/// A schema, or a string that holds one. It stays text, since only the grammar's compiler needs its tree.
fn schema(json: &RawValue) -> Shape {
    Shape::Json(serde_json::from_str(json.get()).unwrap_or_else(|_| json.get().to_owned()))
}

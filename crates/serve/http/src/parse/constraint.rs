//! The fields that ask for a structured output.

use serde_json::{Value, json};

use super::Fields;
use crate::ApiError;
use crate::grammar::{Constraint, Shape};
use crate::text::Object;

/// vLLM's older fields, and the keys of `structured_outputs` that took their place.
const GUIDED: [(&str, &str); 4] =
    [("guided_json", "json"), ("guided_regex", "regex"), ("guided_choice", "choice"), ("guided_grammar", "grammar")];

/// Keys of `structured_outputs` that choose among vLLM's back ends, or that our bounded whitespace makes moot.
const IGNORED: &[&str] = &["disable_any_whitespace", "disable_fallback"];

/// The one constraint that the request asks for, if any.
pub fn parse(fields: &Fields) -> Result<Option<Constraint>, ApiError> {
    let mut asked: Vec<_> =
        response_format(fields)?.into_iter().map(|it| ("response_format", "json".into(), it)).collect();
    let options: Object = fields.tree("structured_outputs")?.unwrap_or_default();
    let options = options
        .into_iter()
        .filter(|(key, value)| !matches!(value, Value::Null | Value::Bool(false)) && !IGNORED.contains(&key.as_str()));
    asked.extend(options.map(|(key, value)| ("structured_outputs", key, value)));
    for (field, key) in GUIDED {
        asked.extend(fields.tree(field)?.map(|value| (field, key.to_owned(), value)));
    }
    let mut constraints = asked.into_iter().map(|(field, key, value)| {
        let shape = shape(&key, value).map_err(|complaint| ApiError::field(field, complaint))?;
        Ok::<_, ApiError>(Constraint::new(field, shape))
    });
    match (constraints.next().transpose()?, constraints.next().transpose()?) {
        (Some(Constraint { field: first, .. }), Some(Constraint { field, .. })) => {
            Err(ApiError::field(field, format_args!("adds a constraint to the one in `{first}`; send only one")))
        }
        (constraint, _) => Ok(constraint),
    }
}

/// Its schema.
fn response_format(fields: &Fields) -> Result<Option<Value>, ApiError> {
    const NAME: &str = "response_format";
    let Some(format) = fields.tree::<Value>(NAME)? else { return Ok(None) };
    match (format["type"].as_str(), &format["json_schema"]["schema"]) {
        (Some("text"), _) => Ok(None),
        (Some("json_object"), _) => Ok(Some(any_object())),
        (Some("json_schema"), Value::Null) => Err(ApiError::field(NAME, "needs a schema in `json_schema.schema`")),
        (Some("json_schema"), schema) => Ok(Some(schema.clone())),
        _ => Err(ApiError::field(NAME, "must have \"text\", \"json_object\" or \"json_schema\" as its `type`")),
    }
}

fn shape(key: &str, value: Value) -> Result<Shape, String> {
    let shape = match (key, value) {
        ("json", schema) => Ok(Shape::Json(schema)),
        ("json_object", value) => serde_json::from_value::<bool>(value).map(|_| Shape::Json(any_object())),
        ("regex", value) => serde_json::from_value(value).map(Shape::Regex),
        ("choice", value) => serde_json::from_value(value).map(Shape::Choice),
        ("grammar", value) => serde_json::from_value(value).map(Shape::Grammar),
        _ => {
            return Err(format!("has `{key}`, but this server takes only json, json_object, regex, choice or grammar"));
        }
    };
    shape.map_err(|error| format!("has a bad {key}: {error}"))
}

fn any_object() -> Value {
    json!({"type": "object"})
}

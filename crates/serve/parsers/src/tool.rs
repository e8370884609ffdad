//! The little of a tool that reading its calls takes.

use serde_json::Value;

#[derive(Debug)]
pub struct Tool {
    pub(crate) name: String,
    /// The parameters that are not plain text.
    kinds: Vec<(String, Kind)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Text,
    TextOrNull,
    /// Text only if it is not JSON.
    Json,
}

impl Tool {
    /// `parameters` is the JSON schema of the arguments.
    pub fn new(name: &str, parameters: &Value) -> Self {
        let kind = |schema| match (allows(schema, "string"), allows(schema, "null")) {
            (true, false) => Kind::Text,
            (true, true) => Kind::TextOrNull,
            (false, _) => Kind::Json,
        };
        let properties = parameters["properties"].as_object().into_iter().flatten();
        let kinds = properties.map(|(key, schema)| (key.clone(), kind(schema)));
        Self { name: name.into(), kinds: kinds.filter(|(_, kind)| *kind != Kind::Text).collect() }
    }

    pub(crate) fn kind(&self, parameter: &str) -> Kind {
        self.kinds.iter().find(|(key, _)| key == parameter).map_or(Kind::Text, |&(_, kind)| kind)
    }

    pub(crate) fn bytes(&self) -> usize {
        const ENTRY_BYTES: usize = 128;
        2 * ENTRY_BYTES + self.name.len() + self.kinds.iter().map(|(key, _)| ENTRY_BYTES + key.len()).sum::<usize>()
    }
}

/// Whether a schema names this type, itself or in one of its alternatives.
fn allows(schema: &Value, name: &str) -> bool {
    let list = |key| schema[key].as_array().into_iter().flatten();
    schema["type"] == name
        || list("type").any(|kind| kind == name)
        || (name == "string" && list("enum").any(Value::is_string))
        || list("anyOf").chain(list("oneOf")).any(|schema| allows(schema, name))
}

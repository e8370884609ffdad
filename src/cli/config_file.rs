//! `--config FILE`: flags as a YAML mapping, as vLLM reads them.

use std::fmt;
use std::path::Path;

use serde::de::{DeserializeSeed, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::{Map, Value};
use serde_saphyr::{NonFiniteFloatPolicy, UserMessageFormatter};

/// The one key that is not a flag: a list of models, each with flags of its own.
pub const MODELS: &str = "models";
const FILE_BYTES_MAX: u64 = 1 << 20;

/// Each flag's name and value. A scalar, alone or in a list, is a string with the text as it was typed.
pub fn read(path: &Path) -> Result<Map<String, Value>, String> {
    let text = plimsoll_hub::read_text(path, FILE_BYTES_MAX).map_err(|error| error.to_string());
    text.and_then(|text| parse(&text)).map_err(|cause| format!("cannot read --config {path:?}: {cause}"))
}

fn parse(text: &str) -> Result<Map<String, Value>, String> {
    // A snippet of the file could put a key in the log.
    let options = || {
        serde_saphyr::options! {
            with_snippet: false,
            reject_unsupported_tags: true,
            leading_zero_numbers_as_strings: true,
            non_finite_float_policy: NonFiniteFloatPolicy::AsString,
        }
    };
    let explain = |error: serde_saphyr::Error| {
        format!("{}; correct it, or put the value in quotes", error.render_with_formatter(&UserMessageFormatter))
    };
    match serde_saphyr::from_str_with_options(text, options()).map_err(explain)? {
        // A secret that was never filled in is an empty file, and would start a server with no key.
        Value::Null => Err("it is empty; write the flags in it, or leave --config out".into()),
        Value::Object(flags) => serde_saphyr::with_deserializer_from_str_with_options(text, options(), |yaml| {
            yaml.deserialize_map(AsTyped(&flags))
        })
        .map_err(explain),
        _ => Err("it must be one mapping, with a line such as `max-model-len: 8192` for each flag".into()),
    }
}

/// A second reading, which asks for a string wherever the first found a scalar: the key 0x1F is not 31.
struct AsTyped<'a>(&'a Map<String, Value>);

/// The same for one value, of which the first reading found this.
struct ValueAsTyped<'a>(&'a Value);

/// A list whose mappings are flags too.
struct ListAsTyped<'a>(&'a [Value]);

impl<'de> Visitor<'de> for AsTyped<'_> {
    type Value = Map<String, Value>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a mapping of flags")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut entries: A) -> Result<Self::Value, A::Error> {
        let mut flags = Map::new();
        while let Some(name) = entries.next_key::<String>()? {
            let value = match self.0.get(&name) {
                Some(list @ Value::Array(items)) if name == MODELS || items.iter().all(is_scalar) => {
                    entries.next_value_seed(ValueAsTyped(list))?
                }
                Some(value) if is_scalar(value) => entries.next_value::<String>()?.into(),
                _ => entries.next_value()?,
            };
            flags.insert(name, value);
        }
        Ok(flags)
    }
}

impl<'de> DeserializeSeed<'de> for ValueAsTyped<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, yaml: D) -> Result<Value, D::Error> {
        match self.0 {
            Value::Object(flags) => yaml.deserialize_map(AsTyped(flags)).map(Value::Object),
            Value::Array(items) => yaml.deserialize_seq(ListAsTyped(items)),
            Value::Null => Value::deserialize(yaml),
            _ => String::deserialize(yaml).map(Value::String),
        }
    }
}

impl<'de> Visitor<'de> for ListAsTyped<'_> {
    type Value = Value;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Value, A::Error> {
        let mut list = Vec::new();
        while let Some(item) = items.next_element_seed(ValueAsTyped(self.0.get(list.len()).unwrap_or(&Value::Null)))? {
            list.push(item);
        }
        Ok(list.into())
    }
}

fn is_scalar(value: &Value) -> bool {
    value.is_string() || value.is_number() || value.is_boolean()
}

//! Sizes that no graph gives: those of the towers and the families that Plimsoll cannot serve. Unlike the families' reader,
//! this one takes any architecture, so it skips a setting of an unexpected type. A null counts as a missing key.

use plimsoll_families::Error;
use serde_json::Value;

/// With these, one tensor's count of values cannot overflow before the model as a whole is judged.
const SIZE_MAX: u64 = 1 << 22;
const LAYERS_MAX: u64 = 1 << 10;

#[derive(Clone, Copy)]
pub(super) struct SizeKeys<'a>(pub &'a Value);

impl<'a> SizeKeys<'a> {
    pub fn family(self) -> Result<&'a str, Error> {
        self.text("model_type").ok_or(Error::NoFamily)
    }

    /// The language model's part of a multimodal config, or else the config itself.
    pub fn text_config(self) -> Self {
        self.object("text_config").or(self.object("llm_config")).unwrap_or(self)
    }

    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.0.get(key).filter(|value| !value.is_null())
    }

    pub fn object(self, key: &str) -> Option<Self> {
        self.get(key).filter(|value| value.is_object()).map(Self)
    }

    pub fn text(self, key: &str) -> Option<&'a str> {
        self.get(key)?.as_str()
    }

    pub fn number(self, key: &str) -> Option<f64> {
        self.get(key)?.as_f64()
    }

    pub fn flag(self, key: &str, default: bool) -> bool {
        self.get(key).and_then(Value::as_bool).unwrap_or(default)
    }

    pub fn list(self, key: &str) -> &'a [Value] {
        self.get(key).and_then(Value::as_array).map_or(&[], Vec::as_slice)
    }

    /// A count that is 0 when it is missing.
    pub fn count(self, key: &str) -> Result<u64, Error> {
        Ok(self.whole(key, 0, SIZE_MAX)?.unwrap_or(0))
    }

    pub fn size_or(self, key: &str, default: u64) -> Result<u64, Error> {
        Ok(self.whole(key, 1, SIZE_MAX)?.unwrap_or(default))
    }

    pub fn size(self, key: &str) -> Result<u64, Error> {
        self.whole(key, 1, SIZE_MAX)?.ok_or_else(|| self.invalid(key, 1, SIZE_MAX))
    }

    pub fn layers(self, key: &str) -> Result<usize, Error> {
        Ok(self.whole(key, 1, LAYERS_MAX)?.ok_or_else(|| self.invalid(key, 1, LAYERS_MAX))? as usize)
    }

    /// Whether the head is the embedding table. As in transformers, the outer config decides if it says.
    pub fn is_tied(self, default: bool) -> bool {
        self.flag("tie_word_embeddings", self.text_config().flag("tie_word_embeddings", default))
    }

    /// Whether a layer attends to the whole context: as `layer_types` says, or else every `period`th layer does.
    pub fn is_full(self, layer: usize, period: u64) -> bool {
        self.list("layer_types")
            .get(layer)
            .map_or((layer as u64 + 1).is_multiple_of(period), |kind| kind == "full_attention")
    }

    fn whole(self, key: &str, least: u64, most: u64) -> Result<Option<u64>, Error> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let number = value.as_f64().filter(|n| n.fract() == 0.0 && (least as f64..=most as f64).contains(n));
        number.map(|number| Some(number as u64)).ok_or_else(|| self.invalid(key, least, most))
    }

    fn invalid(self, key: &str, least: u64, most: u64) -> Error {
        let found = self.get(key).map_or("missing".into(), |value| value.to_string().chars().take(60).collect());
        Error::Invalid { key: key.into(), found, expected: format!("a whole number from {least} to {most}") }
    }
}

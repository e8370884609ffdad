//! Generation configs. Each key that an operator gives is applied or refused.

use std::ops::RangeInclusive;

use plimsoll_request::limits;
use serde_json::Value;

use crate::Object;

/// With the ranges of the request's fields of the same names.
const NUMBERS: [(&str, RangeInclusive<f64>); 6] = [
    ("temperature", 0.0..=1e6),
    ("top_p", 0.0..=1.0),
    ("min_p", 0.0..=1.0),
    ("repetition_penalty", 1e-3..=1e3),
    ("presence_penalty", -2.0..=2.0),
    ("frequency_penalty", -2.0..=2.0),
];
/// transformers saves these, and none changes a completion.
const INERT: [&str; 6] =
    ["bos_token_id", "pad_token_id", "use_cache", "cache_implementation", "transformers_version", "_from_model_config"];
/// Features of transformers that we lack, with the value that turns each off.
const OFF: [(&str, f64); 6] = [
    ("num_beams", 1.0),
    ("num_return_sequences", 1.0),
    ("length_penalty", 1.0),
    ("typical_p", 1.0),
    ("no_repeat_ngram_size", 0.0),
    ("min_length", 0.0),
];
pub const EOS: &str = "eos_token_id";
pub const STOPS: &str = "stop_token_ids";

/// Checked keys. A null takes the model's own default away.
#[derive(Clone, Debug, Default)]
pub struct GenerationConfig(pub(super) Object);

impl GenerationConfig {
    pub fn new(mut keys: Object) -> Result<Self, String> {
        for (name, value) in &mut keys {
            read_numbers(value);
            match (name.as_str(), fits(name, value)) {
                (_, Some((false, kind))) => return Err(format!("{name:?} must be {kind}, not {value}")),
                (_, Some(_)) => {}
                _ if changes_nothing(name, value) => {}
                ("max_tokens", _) => return Err("\"max_tokens\" is a request's field; write max_new_tokens".into()),
                ("max_length", _) => {
                    return Err("\"max_length\" cannot be applied; give --max-model-len instead".into());
                }
                _ => {
                    return Err(format!(
                        "{name:?} cannot be applied; remove it. The keys are {}, top_k, do_sample, max_new_tokens, \
                         skip_special_tokens, {EOS} and {STOPS}",
                        NUMBERS.map(|(key, _)| key).join(", ")
                    ));
                }
            }
        }
        Ok(Self(keys))
    }

    pub fn update(&mut self, later: &Self) {
        // An earlier `do_sample: false` would turn the later temperature into 0.
        if later.0.contains_key("temperature") {
            self.0.remove("do_sample");
        }
        self.0.extend(later.0.clone());
    }

    /// Refuses stop tokens that a model with `vocab` tokens can never produce, or too many.
    pub fn check_stop_tokens(&self, vocab: usize) -> Result<(), String> {
        let ids: Vec<u32> = [EOS, STOPS].iter().filter_map(|name| token_ids(self.0.get(*name)?)).flatten().collect();
        // Requests need room for their own.
        let most = limits::STOP_TOKENS / 2;
        match ids.iter().find(|&&id| id as usize >= vocab) {
            Some(id) => Err(format!("has the stop token {id}, but the model's ids are below {vocab}; correct it")),
            None if ids.len() > most => Err(format!("has {} stop tokens; give at most {most}", ids.len())),
            None => Ok(()),
        }
    }
}

/// The model's own file. The operator may be unable to change it, so a wrong value is passed over with a warning.
pub(super) fn of_model(mut keys: Object) -> Object {
    keys.retain(|name, value| {
        read_numbers(value);
        let Some((false, kind)) = fits(name, value) else { return true };
        tracing::warn!("generation_config.json: {name:?} must be {kind}, not {value}, so it is not used; correct it");
        false
    });
    keys
}

/// For a key that we apply: whether the value is of its kind, and that kind in words.
fn fits(name: &str, value: &Value) -> Option<(bool, String)> {
    let (holds, kind) = match name {
        "top_k" => (value.as_i64().is_some_and(|k| k >= -1), "a whole number from -1".into()),
        "max_new_tokens" => (value.as_u64().is_some_and(|tokens| tokens > 0), "a whole number from 1".into()),
        "do_sample" | "skip_special_tokens" => (value.is_boolean(), "true or false".into()),
        EOS | STOPS => (token_ids(value).is_some(), "a token's id, or a list of ids".into()),
        _ => {
            let (_, range) = NUMBERS.iter().find(|(key, _)| *key == name)?;
            let holds = value.as_f64().is_some_and(|number| range.contains(&number));
            (holds, format!("a number from {} to {}", range.start(), range.end()))
        }
    };
    Some((holds || value.is_null(), kind))
}

pub(super) fn is_sampling(name: &str) -> bool {
    name == "top_k" || NUMBERS.iter().any(|(key, _)| *key == name)
}

fn changes_nothing(name: &str, value: &Value) -> bool {
    value.is_null() || INERT.contains(&name) || OFF.iter().any(|&(key, off)| key == name && value.as_f64() == Some(off))
}

/// Some tools save 40 as 40.0, or as "40".
fn read_numbers(value: &mut Value) {
    if let Some(number) = value.as_str().and_then(|text| text.parse().ok()) {
        *value = Value::Number(number);
    }
    if let Some(number) = value.as_f64().filter(|number| number.fract() == 0.0) {
        *value = (number as i64).into();
    }
    for item in value.as_array_mut().into_iter().flatten() {
        read_numbers(item);
    }
}

pub fn token_ids(value: &Value) -> Option<Vec<u32>> {
    let ids = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    ids.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_models_numbers_count_in_any_spelling_and_its_wrong_values_are_left_out() {
        let saved = json!({"top_k": 40.0, "eos_token_id": [2.0, "3"], "top_p": "0.5", "min_p": "low", "other": "x"});
        let read = Value::Object(of_model(serde_json::from_value(saved).unwrap()));
        assert_eq!(read, json!({"top_k": 40, "eos_token_id": [2, 3], "top_p": 0.5, "other": "x"}));
    }

    #[test]
    fn a_later_temperature_wins_over_an_earlier_greedy_config() {
        let config = |keys: Value| GenerationConfig::new(serde_json::from_value(keys).unwrap()).unwrap();
        let mut keys = config(json!({"do_sample": false, "top_k": 3}));
        keys.update(&config(json!({"temperature": 0.5})));
        assert_eq!(Value::Object(keys.0), json!({"top_k": 3, "temperature": 0.5}));
    }
}

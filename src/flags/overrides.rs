//! `--hf-overrides`: each key changes the model's config, or is refused.

use plimsoll_families::Model;
use serde_json::{Map, Value};

type Object = Map<String, Value>;

/// The front end reads this key, and the model does not.
pub const EOS: &str = "eos_token_id";
const TEXT: &str = "text_config";
const ROPE: &str = "rope_parameters";
const OLDER_ROPE: &str = "rope_scaling";
/// These may stand in a RoPE object or beside it.
const ROPE_BASICS: [&str; 2] = ["rope_theta", "partial_rotary_factor"];
const ORIGINAL: &str = "original_max_position_embeddings";

/// One object from several uses of the flag.
pub fn combine(given: &[Object]) -> Object {
    let mut all = Object::new();
    for changes in given {
        update(&mut all, changes, |_| true);
    }
    all
}

/// As in vLLM, a section such as `text_config` is updated at every depth, and any other value is replaced whole.
pub fn apply(saved: &Value, changes: &Object) -> Result<Value, String> {
    let mut config = saved.as_object().cloned().unwrap_or_default();
    make_way_for_rope(&mut config, changes);
    if let (Some(Value::Object(section)), Some(Value::Object(changes))) = (config.get_mut(TEXT), changes.get(TEXT)) {
        make_way_for_rope(section, changes);
    }
    update(&mut config, changes, |key| key.ends_with("_config"));
    let config = Value::Object(config);
    // The caller reports a config that gives no model.
    if !changes.is_empty()
        && let Ok(model) = Model::from_config(&config)
    {
        let differs = |path: &String| {
            let [before, after] = [saved, &config].map(|root| path.split('.').try_fold(root, Value::get));
            let numbers = before.and_then(Value::as_f64).zip(after.and_then(Value::as_f64));
            // A key with a dot in its name is at no such path.
            changes.contains_key(path) && path.contains('.')
                || numbers.map_or(before != after, |(before, after)| before != after)
        };
        let unread = model.unread_keys(&Value::Object(changes.clone()));
        if let Some(path) =
            unread.into_iter().filter(differs).find(|path| path.trim_start_matches("text_config.") != EOS)
        {
            let place = if saved[TEXT].is_object() { ", or move it into \"text_config\"" } else { "" };
            return Err(format!(
                "--hf-overrides: {path:?} would change nothing, because this model does not read it or another key \
                 overrules it; spell it as config.json does{place}, or remove it"
            ));
        }
    }
    Ok(config)
}

fn update(object: &mut Object, changes: &Object, is_section: fn(&str) -> bool) {
    for (key, change) in changes {
        match (object.get_mut(key), change) {
            (Some(Value::Object(inner)), Value::Object(change)) if is_section(key) => update(inner, change, |_| true),
            _ => drop(object.insert(key.clone(), change.clone())),
        }
    }
}

/// RoPE's settings have several spellings. An override in one must not lose to the config's value in another, and a
/// new scaling must not take the model's base away.
fn make_way_for_rope(section: &mut Object, changes: &Object) {
    if ![ROPE, OLDER_ROPE].iter().chain(&ROPE_BASICS).any(|key| changes.contains_key(*key)) {
        return;
    }
    for name in [ROPE, OLDER_ROPE] {
        for key in ROPE_BASICS {
            let inner = section.get_mut(name).and_then(|rope| rope.as_object_mut()?.remove(key));
            section.extend(inner.filter(|value| !value.is_null()).map(|value| (key.to_owned(), value)));
        }
        if let (Some(saved), Some(new)) = (section.get_mut(ORIGINAL), changes.get(name).and_then(|it| it.get(ORIGINAL)))
        {
            *saved = new.clone();
        }
    }
    // Where each kind of layer has its own settings, the older spelling is about full attention alone.
    let is_for_windows = |rope: &Value| rope.get("sliding_attention").is_some();
    if changes.get(ROPE).is_some_and(|new| !is_for_windows(new) || new.get("full_attention").is_some()) {
        section.remove(OLDER_ROPE);
    }
    if changes.contains_key(OLDER_ROPE) {
        match section.get_mut(ROPE) {
            Some(rope) if is_for_windows(rope) => {
                if let Some(Value::Object(full)) = rope.get_mut("full_attention") {
                    full.retain(|key, _| ROPE_BASICS.contains(&key.as_str()));
                }
            }
            _ => drop(section.remove(ROPE)),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn llama(more: Value) -> Value {
        let mut config = json!({"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1,
            "vocab_size": 32, "intermediate_size": 32, "max_position_embeddings": 64, "dtype": "bfloat16"});
        config.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        config
    }

    fn applied(saved: &Value, changes: Value) -> Result<Value, String> {
        apply(saved, changes.as_object().unwrap())
    }

    #[test]
    fn a_rope_override_wins_in_either_spelling_and_keeps_the_base() {
        let graph = |config: &Value| format!("{:?}", Model::from_config(config).unwrap().graph);
        let linear = |factor: u32| json!({"rope_type": "linear", "factor": factor});
        let older = |theta: u32, scaling: Value| llama(json!({"rope_theta": theta, "rope_scaling": scaling}));
        let newer = llama(json!({"rope_parameters": {"rope_type": "linear", "factor": 2, "rope_theta": 500}}));
        let cases = [
            (json!({"rope_parameters": linear(8)}), older(500, linear(8))),
            (json!({"rope_scaling": linear(8)}), older(500, linear(8))),
            (json!({"rope_scaling": null}), older(500, Value::Null)),
            (json!({"rope_theta": 900}), older(900, linear(2))),
        ];
        for saved in [older(500, linear(2)), newer] {
            for (changes, expected) in &cases {
                assert_ne!(graph(&saved), graph(expected));
                assert_eq!(graph(&applied(&saved, changes.clone()).unwrap()), graph(expected), "{changes} on {saved}");
            }
        }
    }

    #[test]
    fn a_key_that_would_change_nothing_is_refused() {
        let saved = llama(json!({}));
        for key in ["num_hiden_layers", "architectures", "dtype", "rope_scaling.factor", "a.eos_token_id"] {
            for value in [json!(2), Value::Null] {
                assert!(applied(&saved, json!({key: value})).unwrap_err().contains(key));
            }
        }
        assert!(applied(&saved, json!({"text_config": {"hidden_size": 32}})).unwrap_err().contains("text_config"));
        applied(&saved, json!({"num_hidden_layers": 2, "dtype": "bfloat16", "eos_token_id": 3})).unwrap();
        applied(&llama(json!({"pretraining_tp": 1.0})), json!({"pretraining_tp": 1})).unwrap();
    }

    #[test]
    fn sections_are_updated_and_other_values_are_replaced() {
        let given = [json!({"text_config": {"b": {"y": 3}}, "other": {"new": 1}}), json!({"other": {"newer": 2}})];
        let changes = combine(&given.map(|changes| serde_json::from_value(changes).unwrap()));
        let saved = json!({"other": {"old": 1}, "text_config": {"a": 1, "b": {"x": 2}}});
        let expected = json!({"other": {"new": 1, "newer": 2}, "text_config": {"a": 1, "b": {"x": 2, "y": 3}}});
        assert_eq!(apply(&saved, &changes), Ok(expected));
    }
}

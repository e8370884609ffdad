//! `--hf-overrides`: each key changes the model's config, or is refused.

use plimsoll_families::{CheckpointHints, Error, Model};
use plimsoll_http::Object;
use serde_json::Value;

/// The front end reads this key, and the model does not.
pub const EOS: &str = "eos_token_id";
const TEXT: &str = "text_config";
const ROPE: &str = "rope_parameters";
const OLDER_ROPE: &str = "rope_scaling";
/// These may stand in a RoPE object or beside it.
const ROPE_BASICS: [&str; 2] = ["rope_theta", "partial_rotary_factor"];
const ORIGINAL: &str = "original_max_position_embeddings";

pub fn object(text: &str) -> Result<Object, String> {
    serde_json::from_str(text).map_err(|error| format!("it is not a JSON object ({error})"))
}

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
    if !changes.is_empty() {
        check(saved, &config, changes).map_err(|fault| format!("--hf-overrides: {fault}"))?;
    }
    Ok(config)
}

fn check(saved: &Value, config: &Value, changes: &Object) -> Result<(), String> {
    let inner = changes.get(TEXT).and_then(Value::as_object).into_iter().flatten();
    if let Some((key, _)) = changes.iter().chain(inner).find(|(key, _)| key.contains('.')) {
        return Err(format!("{key:?} is no key of a config; nest the objects, or write --hf-overrides.KEY.KEY VALUE"));
    }
    let was_refused = Model::from_config(saved).is_err();
    let model = match Model::for_checkpoint(config, CheckpointHints { tower: true, ..CheckpointHints::default() }) {
        Ok(model) => model,
        Err(Error::Invalid { key, found, expected }) if !was_refused => {
            return Err(format!("{key:?} must now be {expected}, but is {found}"));
        }
        // `plan` may still size such a model, so the caller reports it.
        Err(_) => return Ok(()),
    };
    let is_dropped = |path: &String| match [saved, config].map(|root| path.split('.').try_fold(root, Value::get)) {
        _ if path.trim_start_matches("text_config.") == EOS => false,
        // That is how to take out a key for which the config is refused.
        [Some(_), Some(Value::Null)] if was_refused => false,
        [Some(Value::Number(before)), Some(Value::Number(after))] => before.as_f64() != after.as_f64(),
        [before, after] => before != after,
    };
    let Some(path) = model.unread_keys(&Value::Object(changes.clone())).into_iter().find(is_dropped) else {
        return Ok(());
    };
    let place = if saved[TEXT].is_object() { ", or move it into \"text_config\"" } else { "" };
    Err(format!(
        "{path:?} would change nothing, because this model does not read it or another key overrules it; spell it as \
         config.json does{place}, or remove it"
    ))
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
        let Some(new) = changes.get(name) else { continue };
        section.extend(new.get(ORIGINAL).map(|length| (ORIGINAL.to_owned(), length.clone())));
        if let (Some(Value::Object(rope)), Some(_)) = (section.get_mut(name), new.get("type")) {
            rope.remove("rope_type");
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
    fn a_dotted_key_does_not_pass_for_the_nested_one() {
        let saved = llama(json!({"rope_scaling": {"rope_type": "linear", "factor": 2}}));
        for changes in [json!({"rope_scaling.factor": 8}), json!({"text_config": {"rope_scaling.factor": 8}})] {
            assert!(applied(&saved, changes).unwrap_err().contains("nest the objects"));
        }
    }

    #[test]
    fn a_rope_type_wins_in_its_older_spelling_inside_a_section() {
        let gemma = |scaling: Value| json!({"model_type": "gemma3", "text_config": {"rope_scaling": scaling}});
        let changes = json!({"text_config": {"rope_scaling": {"type": "yarn"}}});
        let changed = applied(&gemma(json!({"rope_type": "linear", "factor": 8})), changes).unwrap();
        assert_eq!(changed, gemma(json!({"type": "yarn", "factor": 8})));
    }

    #[test]
    fn a_null_takes_out_a_key_for_which_the_config_is_refused() {
        let saved = llama(json!({"quantization_config": {"quant_method": "fp8", "new": 1, "newer": 2}}));
        let changed = applied(&saved, json!({"quantization_config": {"new": null, "newer": null}})).unwrap();
        assert!(Model::from_config(&saved).is_err() && Model::from_config(&changed).unwrap().quantization.is_some());
    }

    #[test]
    fn a_wrong_value_is_blamed_on_the_flag() {
        let message = applied(&llama(json!({})), json!({"rms_norm_eps": "0.1"})).unwrap_err();
        assert!(message.starts_with("--hf-overrides: \"rms_norm_eps\""), "{message}");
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

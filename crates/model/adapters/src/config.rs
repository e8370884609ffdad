//! `adapter_config.json`: what would make PEFT compute anything but `scale · B·A·x`, and each module's rank and scale.

use serde_json::Value;

use crate::names::ends_with;
use crate::pattern;

/// Each of these changes the answer where it is set.
const VARIANTS: [(&str, &str); 7] = [
    ("use_dora", "DoRA"),
    ("lora_bias", "a bias of its own"),
    ("modules_to_save", "whole modules"),
    ("trainable_token_indices", "trained tokens"),
    ("target_parameters", "adapters of routed experts, or of other parameters"),
    ("alora_invocation_tokens", "activated LoRA"),
    ("layer_replication", "replicated layers"),
];
/// PEFT's other variants have keys such as `use_qalora` and `arrow_config`. These look alike, and are plain LoRA.
const HARMLESS: [&str; 9] = [
    "use_rslora",
    "megatron_config",
    "runtime_config",
    "velora_config",
    "eva_config",
    "loftq_config",
    "corda_config",
    "astra_config",
    "lora_ga_config",
];
/// The ways to start an adapter that leave the model's weights as they were.
const PLAIN_STARTS: [&str; 4] = ["gaussian", "eva", "orthogonal", "mica"];
/// Of `r` and of `lora_alpha`.
const DEFAULT: f64 = 8.0;

pub(crate) const MERGE: &str = "merge it into the model, and serve that";

pub(crate) struct PeftConfig(pub Value);

impl PeftConfig {
    pub fn refuse_variants(&self) -> Result<(), String> {
        let config = &self.0;
        let refusal =
            |what: &str, key: &str| Err(format!("it has {what} (`{key}`), which Plimsoll does not support; {MERGE}"));
        if let Some(kind) = config["peft_type"].as_str().filter(|kind| !kind.eq_ignore_ascii_case("lora")) {
            return refusal(&format!("the method {kind:?} in place of LoRA"), "peft_type");
        }
        if let Some((key, what)) = VARIANTS.iter().find(|(key, _)| self.is_set(key)) {
            return refusal(what, key);
        }
        if self.is_set("bias") && config["bias"] != "none" {
            return refusal("trained biases", "bias");
        }
        let start = config["init_lora_weights"].as_str();
        if let Some(start) = start.filter(|start| !PLAIN_STARTS.contains(&start.to_lowercase().as_str())) {
            return Err(format!(
                "it was started with {start:?} (`init_lora_weights`), which changes the model's own weights; convert it \
                 to plain LoRA with PEFT, or {MERGE}"
            ));
        }
        let is_variant = |key: &&String| {
            (key.starts_with("use_") || key.ends_with("_config"))
                && !HARMLESS.contains(&key.as_str())
                && self.is_set(key)
        };
        match config.as_object().into_iter().flat_map(|keys| keys.keys()).find(is_variant) {
            Some(key) => refusal("a variant of LoRA", &key.escape_debug().to_string()),
            None => Ok(()),
        }
    }

    /// For each of `modules`, by their names in the model that was trained.
    pub fn ranks_and_scales(&self, modules: &[&str]) -> Result<Vec<(f64, f32)>, String> {
        let each = |key: &str, name: &str| {
            let default = self.0.get(key).map_or(Some(DEFAULT), Value::as_f64);
            let default =
                default.ok_or_else(|| format!("`{key}` in adapter_config.json is not a number; correct it"))?;
            pattern::values(name, &self.0[name], modules, default)
        };
        let (ranks, alphas) = (each("r", "rank_pattern")?, each("lora_alpha", "alpha_pattern")?);
        if ranks.iter().any(|rank| rank.fract() != 0.0) {
            return Err("`r` or `rank_pattern` in adapter_config.json is not a whole number; correct it".into());
        }
        let divisor = |rank: f64| if self.is_set("use_rslora") { rank.sqrt() } else { rank };
        Ok(ranks.into_iter().zip(alphas).map(|(rank, alpha)| (rank, (alpha / divisor(rank)) as f32)).collect())
    }

    /// The names of the modules that it changes in every layer, where the config says that it does.
    pub fn targets_in_every_layer(&self) -> Vec<&str> {
        let is_partial = self.is_set("exclude_modules") || !self.0["layers_to_transform"].is_null();
        let targets = self.0["target_modules"].as_array().filter(|_| !is_partial).into_iter().flatten();
        targets.filter_map(Value::as_str).filter(|name| !name.contains(|it: char| it.is_ascii_digit())).collect()
    }

    /// Only a list of targets rules a module out.
    pub fn may_target(&self, module: &str) -> bool {
        let names_it = |target: &Value| target.as_str().is_some_and(|target| ends_with(module, target));
        self.0["target_modules"].as_array().is_none_or(|targets| targets.iter().any(names_it))
    }

    /// The model that it was trained on, unless that could be `model`. A copy or a quantised form has a like name.
    pub fn other_base(&self, model: &str) -> Option<&str> {
        let base = self.0["base_model_name_or_path"].as_str()?;
        let last = base.trim_end_matches('/').rsplit('/').next()?.to_lowercase();
        (!model.to_lowercase().contains(&last)).then_some(base)
    }

    /// Whether Python would find it true.
    pub fn is_set(&self, key: &str) -> bool {
        match &self.0[key] {
            Value::Null => false,
            Value::Bool(flag) => *flag,
            Value::Number(number) => number.as_f64() != Some(0.0),
            Value::String(text) => !text.is_empty(),
            Value::Array(items) => !items.is_empty(),
            Value::Object(keys) => !keys.is_empty(),
        }
    }
}

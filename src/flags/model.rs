//! The flags that say where a model's files are, and what to change in them.

use std::path::PathBuf;

use clap::Args;
use plimsoll_http::Text;
use plimsoll_hub::{HubSettings, Source};
use serde_json::{Map, Value};

use crate::failure::Failure;

type Object = Map<String, Value>;

const GENERATION_CONFIG: &str = "generation_config.json";
const MAX_NEW_TOKENS: &str = "max_new_tokens";

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// With dummy, the weights are random, and none is downloaded
    #[arg(long, value_name = "FORMAT", value_parser = ["auto", "safetensors", "fastsafetensors", "dummy"])]
    load_format: Option<String>,
    /// Fixes the draws of requests that have no seed of their own, given their order [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Where models from the Hub are kept [default: Hugging Face's cache]
    #[arg(long, value_name = "FOLDER")]
    download_dir: Option<PathBuf>,
    /// Keys that replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object)]
    hf_overrides: Vec<Object>,
    /// Where sampling's defaults come from: auto (the model), vllm (nowhere), or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: String,
    /// Keys that replace those defaults
    #[arg(long, value_name = "JSON", value_parser = object)]
    override_generation_config: Vec<Object>,
    /// A Hugging Face id or a folder to take the tokenizer and the chat template from [default: MODEL]
    #[arg(long, value_name = "SOURCE")]
    tokenizer: Option<String>,
    /// A branch, tag or commit of --tokenizer
    #[arg(long, value_name = "REVISION", requires = "tokenizer")]
    tokenizer_revision: Option<String>,
}

impl ModelFlags {
    pub fn has_random_weights(&self) -> bool {
        self.load_format.as_deref() == Some("dummy")
    }

    pub fn open(&self, name: &str, revision: Option<&str>) -> Result<Source, Failure> {
        Ok(Source::open_with(name, revision, &HubSettings::from_env().with_cache(self.download_dir.clone()))?)
    }

    /// As in vLLM, a section such as `text_config` is updated, and any other value is replaced whole.
    pub fn config(&self, source: &Source) -> Result<Value, Failure> {
        let mut config = source.model_config()?;
        let mut overrides = Value::Object(Object::new());
        self.hf_overrides.iter().for_each(|more| merge(&mut overrides, more, |_| true));
        overrides.as_object().into_iter().for_each(|all| merge(&mut config, all, |key| key.ends_with("_config")));
        Ok(config)
    }

    pub fn text(&self, model: &Source, config: &Value) -> Result<Text, Failure> {
        let revision = self.tokenizer_revision.as_deref();
        let other = self.tokenizer.as_ref().map(|name| self.open(name, revision)).transpose()?;
        let file = |name: &str| {
            let source = other.as_ref().filter(|_| name != GENERATION_CONFIG);
            source.unwrap_or(model).optional_file(name).map_err(|error| error.to_string())
        };
        let mut text = Text::load(&file, config).map_err(Failure::bad_input)?;
        match self.generation_config.as_str() {
            "auto" => {}
            "vllm" => text.defaults_mut().clear(),
            folder => *text.defaults_mut() = generation_config(folder)?,
        }
        text.defaults_mut()
            .extend(self.override_generation_config.iter().flatten().map(|(k, v)| (k.clone(), v.clone())));
        // As in vLLM, the model's own length is only a default, and the operator's is a limit.
        let overridden = self.override_generation_config.iter().any(|keys| keys.contains_key(MAX_NEW_TOKENS));
        let tokens = text.defaults_mut().get(MAX_NEW_TOKENS).and_then(Value::as_u64);
        if let Some(tokens) = tokens.filter(|_| overridden || self.generation_config != "auto") {
            text.cap_answers(tokens as usize);
        }
        Ok(text)
    }
}

fn generation_config(folder: &str) -> Result<Object, Failure> {
    let path = PathBuf::from(folder).join(GENERATION_CONFIG);
    let text = std::fs::read_to_string(&path).map_err(|error| error.to_string());
    text.and_then(|text| object(text.trim_start_matches('\u{feff}'))).map_err(|cause| {
        Failure::BadInput(format!("cannot read {path:?}: {cause}; give --generation-config auto, vllm or its folder"))
    })
}

fn merge(into: &mut Value, changes: &Object, is_section: fn(&str) -> bool) {
    for (key, value) in changes {
        match value {
            Value::Object(inner) if is_section(key) && into[key].is_object() => {
                merge(&mut into[key], inner, is_section)
            }
            _ => into[key] = value.clone(),
        }
    }
}

pub fn object(text: &str) -> Result<Object, String> {
    serde_json::from_str(text).map_err(|error| format!("it is not a JSON object ({error})"))
}

//! The flags that say where a model's files are, and what to change in them.

use std::path::{Path, PathBuf};

use clap::Args;
use plimsoll_http::{GenerationConfig, Object, Text};
use plimsoll_hub::{HubSettings, Source};
use plimsoll_launch::DraftCheckpoint;
use plimsoll_recipe::{Runner, VERDICT_TOKENS};
use serde_json::Value;

use super::overrides::{self, EOS, object};
use super::pooling::PoolingFlags;
use crate::failure::Failure;

const GENERATION_CONFIG: &str = "generation_config.json";
/// vLLM's ways of reading files all give the same weights.
const LOAD_FORMATS: [&str; 9] =
    ["auto", "hf", "gguf", "mistral", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "dummy"];

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct ModelFlags {
    /// With dummy, the weights are random, and none is downloaded. With mistral, params.json is preferred to config.json
    #[arg(long, value_name = "FORMAT", value_parser = LOAD_FORMATS)]
    load_format: Option<String>,
    /// Fixes the draws of requests that have no seed of their own, given their order [default: random]
    #[arg(long, value_name = "N")]
    pub seed: Option<u64>,
    /// Where models from the Hub are kept [default: Hugging Face's cache]
    #[arg(long, value_name = "FOLDER")]
    pub download_dir: Option<PathBuf>,
    /// Keys that replace those of config.json
    #[arg(long, value_name = "JSON", value_parser = object)]
    hf_overrides: Vec<Object>,
    /// Where sampling's defaults come from: auto (the model), vllm (nowhere), or a folder
    #[arg(long, value_name = "SOURCE", default_value = "auto", value_parser = defaults_source)]
    generation_config: DefaultsSource,
    /// Keys that replace sampling's defaults
    #[arg(long, value_name = "JSON", value_parser = |text: &str| GenerationConfig::new(object(text)?))]
    override_generation_config: Vec<GenerationConfig>,
    /// A Hugging Face id, a folder or a GGUF file to take the tokenizer and the chat template from [default: MODEL]
    #[arg(long, value_name = "SOURCE")]
    pub tokenizer: Option<String>,
    /// A branch, tag or commit of --tokenizer
    #[arg(long, value_name = "REVISION", requires = "tokenizer")]
    tokenizer_revision: Option<String>,
    #[command(flatten)]
    pooling: PoolingFlags,
}

#[derive(Clone, Debug)]
enum DefaultsSource {
    Model,
    Nowhere,
    Folder(GenerationConfig),
}

impl ModelFlags {
    pub fn has_random_weights(&self) -> bool {
        self.load_format.as_deref() == Some("dummy")
    }

    pub fn open(&self, name: &str, revision: Option<&str>) -> Result<Source, Failure> {
        let source = Source::open_with(name, revision, &self.hub())?;
        Ok(if self.load_format.as_deref() == Some("mistral") { source.preferring_mistral()? } else { source })
    }

    pub fn hub(&self) -> HubSettings {
        HubSettings::from_env().with_cache(self.download_dir.clone())
    }

    /// With `--hf-overrides` applied, and all that a recipe depends on.
    pub fn config(&self, source: &Source) -> Result<Value, Failure> {
        if self.tokenizer.is_none() {
            source.check_tokenizer()?;
        }
        let (mut config, changes) = (source.model_config()?, overrides::combine(&self.hf_overrides));
        let mut inputs = self.pooling.inputs()?;
        if inputs.runner != Some(Runner::Generate) {
            let pools =
                inputs.runner.is_some() || inputs.conversion.is_some() || plimsoll_families::is_encoder(&config);
            inputs.files = source.sentence_files(pools)?;
            if let Some(tokens) = changes.get(VERDICT_TOKENS).unwrap_or(&config[VERDICT_TOKENS]).as_array() {
                let (other, tokens) =
                    (self.other_tokenizer()?, Vec::from_iter(tokens.iter().filter_map(Value::as_str)));
                let vocab = config["vocab_size"].as_u64().unwrap_or(0) as usize;
                inputs.token_ids = other.as_ref().unwrap_or(source).text_files(vocab).ids_of(&tokens)?;
            }
        }
        inputs.add_to(&mut config);
        overrides::apply(&config, &changes).map_err(Failure::BadInput)
    }

    /// Refuses a drafter whose tokens have other ids than the model's.
    pub fn check_vocabulary(&self, model: &Source, drafter: &DraftCheckpoint, vocab: usize) -> Result<(), Failure> {
        let (other, name) = (self.other_tokenizer()?, &drafter.name);
        let files = other.as_ref().unwrap_or(model).text_files(vocab);
        let tokens = drafter.config["vocab_size"].as_u64().map_or(vocab, |tokens| tokens as usize);
        match files.first_other_token(&drafter.source.text_files(tokens)) {
            Ok(None) => {}
            Ok(Some((id, [ours, theirs]))) => {
                let other = format!("another vocabulary, in which token {id} is {theirs:?} and not {ours:?}");
                return Err(drafter.refusal(other));
            }
            Err(fault) => tracing::warn!("the vocabulary of the drafter {name:?} cannot be checked: {fault}"),
        }
        Ok(())
    }

    pub fn text(
        &self,
        model: &Source,
        config: &Value,
        vocab: usize,
        helper: &plimsoll_http::TextHelper,
    ) -> Result<Text, Failure> {
        let other = self.other_tokenizer()?;
        let (own, other) = (model.text_files(vocab), other.as_ref().map(|it| it.text_files(vocab)));
        let file = |name: &str| {
            let files = other.as_ref().filter(|_| name != GENERATION_CONFIG);
            files.unwrap_or(&own).get(name).map_err(|error| error.to_string())
        };
        let mut text = Text::load(&file, config, helper).map_err(Failure::bad_input)?;
        if !matches!(self.generation_config, DefaultsSource::Model) {
            text.clear_defaults();
        }
        text.override_defaults(&self.generation(vocab)?);
        Ok(text)
    }

    fn other_tokenizer(&self) -> Result<Option<Source>, Failure> {
        self.tokenizer.as_ref().map(|name| self.open(name, self.tokenizer_revision.as_deref())).transpose()
    }

    /// All that the operator said about generation, from the weakest source to the strongest.
    fn generation(&self, vocab: usize) -> Result<GenerationConfig, Failure> {
        let sections =
            self.hf_overrides.iter().flat_map(|keys| [keys.get("text_config").and_then(Value::as_object), Some(keys)]);
        let eos = sections.flatten().filter_map(|keys| Some((EOS.to_owned(), keys.get(EOS)?.clone())));
        let mut keys = GenerationConfig::new(eos.collect())
            .map_err(|fault| Failure::BadInput(format!("--hf-overrides: {fault}")))?;
        if let DefaultsSource::Folder(saved) = &self.generation_config {
            keys.update(saved);
        }
        for later in &self.override_generation_config {
            keys.update(later);
        }
        keys.check_stop_tokens(vocab)
            .map_err(|fault| Failure::BadInput(format!("the generation config that the flags give {fault}")))?;
        Ok(keys)
    }
}

fn defaults_source(given: &str) -> Result<DefaultsSource, String> {
    let path = Path::new(given).join(GENERATION_CONFIG);
    match given {
        "auto" => Ok(DefaultsSource::Model),
        "vllm" => Ok(DefaultsSource::Nowhere),
        _ if !path.exists() => Err(format!("write auto, vllm, or a folder that holds {GENERATION_CONFIG}")),
        _ => {
            let keys = plimsoll_hub::read_object(&path).map_err(|error| error.to_string())?;
            GenerationConfig::new(keys).map(DefaultsSource::Folder)
        }
    }
}

//! sentence-transformers' files as types, with that library's defaults.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::Error;

pub(crate) const MODULES: &str = "modules.json";
pub(crate) const TRANSFORMER: &str = "sentence_bert_config.json";
pub(crate) const WHOLE_MODEL: &str = "config_sentence_transformers.json";
pub(crate) const TOKENIZER: &str = "tokenizer_config.json";

#[derive(Clone, Copy)]
pub(crate) struct SentenceFiles<'a>(pub &'a Map<String, Value>);

#[derive(Deserialize)]
pub(crate) struct ModuleEntry {
    #[serde(default)]
    pub path: String,
    #[serde(rename = "type")]
    pub class: String,
}

#[derive(Default, Deserialize)]
pub(crate) struct TransformerFile {
    pub max_seq_length: Option<usize>,
    pub do_lower_case: Option<bool>,
    pub transformer_task: Option<String>,
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

#[derive(Default, Deserialize)]
pub(crate) struct WholeModelFile {
    pub model_type: Option<String>,
    pub prompts: Option<BTreeMap<String, Option<String>>>,
    pub default_prompt_name: Option<String>,
    pub truncate_dim: Option<usize>,
    pub activation_fn: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct PoolingFile {
    pub pooling_mode: Option<Value>,
    pub include_prompt: Option<bool>,
    /// The older form has a switch for each mode.
    #[serde(flatten)]
    pub others: Map<String, Value>,
}

#[derive(Deserialize)]
pub(crate) struct DenseFile {
    pub out_features: usize,
    pub bias: Option<bool>,
    pub activation_function: Option<String>,
    pub use_residual: Option<bool>,
}

/// What a module after the pool reads and writes.
#[derive(Default, Deserialize)]
pub(crate) struct FeatureNames {
    pub module_input_name: Option<String>,
    pub module_output_name: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct LogitScoreFile {
    pub true_token_id: usize,
    pub false_token_id: Option<usize>,
}

impl SentenceFiles<'_> {
    pub fn optional<T: DeserializeOwned>(self, file: &str) -> Result<Option<T>, Error> {
        self.0.get(file).map(|value| T::deserialize(value).map_err(|cause| Error::invalid(file, cause))).transpose()
    }

    pub fn required<T: DeserializeOwned>(self, file: &str) -> Result<T, Error> {
        self.optional(file)?.ok_or_else(|| Error::invalid(MODULES, format!("it needs {file:?}, which is missing")))
    }
}

impl ModuleEntry {
    /// The library's classes have moved between its packages. Another package's class is itself, whatever it is called.
    pub fn kind(&self) -> &str {
        if self.class.starts_with("sentence_transformers.") { class_name(&self.class) } else { &self.class }
    }

    pub fn config_file(&self) -> String {
        format!("{}/config.json", self.path)
    }
}

/// Without its Python package.
pub(crate) fn class_name(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

//! All that a recipe depends on beside `config.json`. It travels inside the config, so that a model stays a function of
//! one value, which the ranks of a job can compare.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

/// Where the config has its [`RecipeInputs`].
pub const CONFIG_KEY: &str = "plimsoll_pooling";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RecipeInputs {
    /// sentence-transformers' files, by their paths.
    pub files: Map<String, Value>,
    /// Of the tokens that the config names.
    pub token_ids: BTreeMap<String, usize>,
    pub runner: Option<Runner>,
    pub conversion: Option<Conversion>,
    pub pooler: PoolerConfig,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Runner {
    Generate,
    Pooling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Conversion {
    Embed,
    #[serde(alias = "score")]
    Classify,
}

/// `--pooler-config`, with the keys of vLLM's releases.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolerConfig {
    pub(crate) task: Option<Conversion>,
    #[serde(alias = "seq_pooling_type")]
    pub(crate) pooling_type: Option<PoolingType>,
    #[serde(alias = "activation", alias = "softmax")]
    pub(crate) use_activation: Option<bool>,
    pub(crate) normalize: Option<bool>,
    pub(crate) dimensions: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "UPPERCASE")]
pub(crate) enum PoolingType {
    Cls,
    Last,
    Mean,
}

impl RecipeInputs {
    /// A config with nothing to add stays as it is.
    pub fn add_to(&self, config: &mut Value) {
        if *self != Self::default() {
            config[CONFIG_KEY] = serde_json::json!(self);
        }
    }
}

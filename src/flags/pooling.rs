//! The flags that say whether a model pools, and how.

use clap::{Args, ValueEnum};
use plimsoll_http::Object;
use plimsoll_recipe::{Conversion, PoolerConfig, RecipeInputs, Runner};

use super::overrides;
use crate::failure::Failure;

#[derive(Debug, Args)]
#[command(next_help_heading = "Model")]
pub struct PoolingFlags {
    /// Whether the model generates text, or pools each input into an embedding or scores
    #[arg(long, value_enum, default_value_t, value_name = "KIND")]
    runner: RunnerFlag,
    /// What to pool into, where the model's files do not say
    #[arg(long, value_enum, default_value_t, value_name = "KIND")]
    convert: ConvertFlag,
    /// Older releases of vLLM have this in place of those two
    #[arg(long, value_enum, hide = true, conflicts_with_all = ["runner", "convert"])]
    task: Option<TaskFlag>,
    /// Keys that overrule the model's recipe: pooling_type, use_activation, normalize, dimensions and task
    #[arg(long, alias = "override-pooler-config", value_name = "JSON", value_parser = overrides::object)]
    pooler_config: Vec<Object>,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
enum RunnerFlag {
    /// As the model's files say
    #[default]
    Auto,
    Generate,
    Pooling,
}

#[derive(Clone, Copy, Debug, Default, ValueEnum)]
enum ConvertFlag {
    #[default]
    #[value(alias = "none")]
    Auto,
    Embed,
    Classify,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum TaskFlag {
    Auto,
    Generate,
    #[value(alias = "embedding")]
    Embed,
    Classify,
    Score,
}

impl PoolingFlags {
    /// With nothing from the model's files yet.
    pub fn inputs(&self) -> Result<RecipeInputs, Failure> {
        let runner = match (self.runner, self.task) {
            (RunnerFlag::Generate, _) | (_, Some(TaskFlag::Generate)) => Some(Runner::Generate),
            (RunnerFlag::Pooling, _) | (_, Some(TaskFlag::Score)) => Some(Runner::Pooling),
            _ => None,
        };
        let conversion = match (self.convert, self.task) {
            (ConvertFlag::Embed, _) | (_, Some(TaskFlag::Embed)) => Some(Conversion::Embed),
            (ConvertFlag::Classify, _) | (_, Some(TaskFlag::Classify)) => Some(Conversion::Classify),
            _ => None,
        };
        let mut keys = overrides::combine(&self.pooler_config);
        keys.retain(|key, value| !(value.is_null() || (key == "enable_chunked_processing" && *value == false)));
        let pooler: PoolerConfig = serde_json::from_value(keys.into())
            .map_err(|fault| Failure::BadInput(format!("--pooler-config: {}", fault.to_string().escape_debug())))?;
        Ok(RecipeInputs { runner, conversion, pooler, ..RecipeInputs::default() })
    }
}

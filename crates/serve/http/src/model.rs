//! One of the server's models, as its front end knows it.

use std::sync::Arc;

use parking_lot::Mutex;
use plimsoll_request::Engine;

use crate::grammar::Grammars;
use crate::metrics::ModelMetrics;
use crate::{ModelConfig, Text};

/// What a front end is given of each model.
pub struct ModelParts {
    pub engine: Arc<dyn Engine>,
    pub text: Text,
    pub config: ModelConfig,
}

pub(crate) struct ServedModel {
    pub engine: Arc<dyn Engine>,
    pub text: Text,
    pub config: ModelConfig,
    /// A model that pools has none.
    pub grammars: Option<Grammars>,
    pub metrics: Arc<ModelMetrics>,
    seeds: Mutex<fastrand::Rng>,
}

impl ServedModel {
    /// Starts the grammar helper that they share.
    pub fn all(models: Vec<ModelParts>) -> std::io::Result<Vec<Arc<Self>>> {
        let tokens = Vec::from_iter(models.iter().map(|model| (&model.text.spellings, &model.text.own_eos_tokens[..])));
        let limits = Vec::from_iter(models.iter().map(|model| model.config.limits));
        let mut grammars = Grammars::start(&tokens, &limits)?.into_iter();
        let served = |ModelParts { engine, text, config }| {
            let name = config.served_names.first().unwrap_or(&config.root);
            Arc::new(Self {
                metrics: Arc::new(ModelMetrics::new(name, config.limits.max_model_len)),
                grammars: if config.limits.pools() { None } else { grammars.next() },
                seeds: Mutex::new(config.seed.map_or_else(fastrand::Rng::new, fastrand::Rng::with_seed)),
                engine,
                text,
                config,
            })
        };
        Ok(models.into_iter().map(served).collect())
    }

    pub fn name(&self) -> &str {
        &self.metrics.name
    }

    pub fn next_seed(&self) -> u64 {
        self.seeds.lock().u64(..)
    }
}

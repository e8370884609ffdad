//! How a model's hidden states become an embedding or scores, from sentence-transformers' files and its config.

mod choice;
mod error;
mod files;
mod inputs;
mod modules;
mod recipe;
mod scores;

pub use choice::read;
pub use error::Error;
pub use inputs::{CONFIG_KEY, Conversion, PoolerConfig, RecipeInputs, Runner};
pub use recipe::{HeadLayer, PoolHead, PooledModel, PooledOutput, Recipe, ScoreActivation};
pub use scores::{READ_KEYS, VERDICT_TOKENS};

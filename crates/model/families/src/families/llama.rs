//! Llama, and the many models that share its `model_type`.

use crate::blocks::Projections;
use crate::config::ModelConfig;
use crate::decoder::Decoder;
use crate::stack::Defaults;
use crate::{CheckpointHints, Error, Model, rope};

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab: 32000,
    hidden: 4096,
    width: 11008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_dim: None,
    eps: 1e-6,
    theta: 1e4,
    max_positions: 2048,
};

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    Ok(read(config)?.build(hints))
}

pub(crate) fn read(config: &ModelConfig) -> Result<Decoder, Error> {
    read_with(config, DEFAULTS)
}

pub(super) fn read_with(config: &ModelConfig, defaults: Defaults) -> Result<Decoder, Error> {
    let mut decoder = Decoder::read(config, defaults, rope::RopeOptions::default())?;
    decoder.attention_stored = Projections::ATTENTION.biased(config.flag("attention_bias", false)?);
    decoder.mlp.projections = Projections::MLP.biased(config.flag("mlp_bias", false)?);
    Ok(decoder)
}

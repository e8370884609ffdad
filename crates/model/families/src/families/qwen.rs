//! Qwen2 has biases on its queries, keys and values. Qwen3 has norms on its heads instead, and a variant with experts.

use super::llama;
use crate::blocks::{Mlp, Projections};
use crate::config::{ModelConfig, most};
use crate::decoder::{Decoder, Moe, read_sliding};
use crate::stack::Defaults;
use crate::{CheckpointHints, Error, Model, rope};

pub(super) const DEFAULTS: Defaults =
    Defaults { vocab: 151_936, width: 22016, kv_heads: Some(32), max_positions: 32768, ..llama::DEFAULTS };

pub(super) fn qwen2(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let mut decoder = read(config, DEFAULTS)?;
    decoder.attention_stored.up_bias = true;
    build_dense(config, decoder, hints)
}

pub(super) fn qwen3(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build_dense(config, read_qwen3(config)?, hints)
}

pub(crate) fn read_qwen3(config: &ModelConfig) -> Result<Decoder, Error> {
    read_third(config, Defaults { head_dim: Some(128), ..DEFAULTS })
}

pub(super) fn qwen3_moe(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let defaults = Defaults { hidden: 2048, width: 6144, layers: 24, kv_heads: Some(4), ..DEFAULTS };
    let mut decoder = read_third(config, defaults)?;
    decoder.slide(read_window(config)?, hints, |_| true);
    let width = config.size("moe_intermediate_size", 768, most::WIDTH)?;
    let mlp = Mlp { projections: Moe::layout(&decoder.stack, hints, "mlp.experts"), width, ..decoder.mlp };
    let moe = Moe::read(config, [128, 8], mlp, config.flag("norm_topk_prob", false)?)?;
    decoder.experts = sparse_layers(config, decoder.stack.layers, moe)?;
    Ok(decoder.build(hints))
}

/// For each layer, its experts if it has any.
pub(super) fn sparse_layers(config: &ModelConfig, layers: usize, moe: Moe) -> Result<Vec<Option<Moe>>, Error> {
    let every = config.size("decoder_sparse_step", 1, most::LAYERS)?;
    let dense = config.indices("mlp_only_layers")?.unwrap_or_default();
    Ok((0..layers).map(|layer| ((layer + 1).is_multiple_of(every) && !dense.contains(&layer)).then_some(moe)).collect())
}

fn build_dense(config: &ModelConfig, mut decoder: Decoder, hints: CheckpointHints) -> Result<Model, Error> {
    let window = read_window(config)?;
    if let Some(sliding) = read_sliding(config, decoder.stack.layers)? {
        decoder.slide(window, hints, |layer| sliding[layer]);
    } else {
        let first = config.index("max_window_layers", 28)?;
        decoder.slide(window, hints, |layer| layer >= first);
    }
    Ok(decoder.build(hints))
}

pub(super) fn read_third(config: &ModelConfig, defaults: Defaults) -> Result<Decoder, Error> {
    let attention_stored = Projections::ATTENTION.biased(config.flag("attention_bias", false)?);
    Ok(Decoder { head_norms: true, attention_stored, ..read(config, defaults)? })
}

fn read(config: &ModelConfig, defaults: Defaults) -> Result<Decoder, Error> {
    config.refuse("dual_chunk_attention_config", "remove the key, and keep to the model's original context")?;
    Decoder::read(config, defaults, rope::RopeOptions::default())
}

fn read_window(config: &ModelConfig) -> Result<Option<usize>, Error> {
    if config.flag("use_sliding_window", false)? { config.window(Some(4096)) } else { Ok(None) }
}

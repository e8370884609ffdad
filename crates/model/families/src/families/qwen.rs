//! Qwen2 has biases on its queries, keys and values. Qwen3 has norms on its heads instead, and a variant with experts.

use super::llama;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::{Config, most};
use crate::decoder::{Decoder, Defaults, Moe};
use crate::{Error, Hints, Model, rope};

const DEFAULTS: Defaults =
    Defaults { vocab: 151_936, width: 22016, kv_heads: Some(32), max_positions: 32768, ..llama::DEFAULTS };

pub(super) const EXPERTS: Projections =
    Projections::new(Stored::Apart(&["*.gate_proj.weight", "*.up_proj.weight"]), "*.down_proj.weight");

pub(super) fn qwen2(config: &Config, _: Hints) -> Result<Model, Error> {
    let mut decoder = read(config, DEFAULTS, config.index("max_window_layers", 28)?)?;
    decoder.attention_stored.up_bias = true;
    Ok(decoder.build())
}

pub(super) fn qwen3(config: &Config, _: Hints) -> Result<Model, Error> {
    let defaults = Defaults { head_dim: Some(128), ..DEFAULTS };
    Ok(read_third(config, defaults, config.index("max_window_layers", 28)?)?.build())
}

pub(super) fn qwen3_moe(config: &Config, hints: Hints) -> Result<Model, Error> {
    let mut decoder =
        read_third(config, Defaults { hidden: 2048, width: 6144, layers: 24, kv_heads: Some(4), ..DEFAULTS }, 0)?;
    let width = config.size("moe_intermediate_size", 768, most::WIDTH)?;
    let mlp = Mlp { projections: EXPERTS, width, ..decoder.mlp };
    let moe = Moe::read(config, [128, 8], mlp, config.flag("norm_topk_prob", false)?)?;
    let moe = moe.or_fused(hints, decoder.experts.len(), moe.router_name, moe.experts_name);
    decoder.experts = sparse_layers(config, decoder.experts.len(), moe)?;
    Ok(decoder.build())
}

/// For each layer, its experts if it has any.
pub(super) fn sparse_layers(config: &Config, layers: usize, moe: Moe) -> Result<Vec<Option<Moe>>, Error> {
    let every = config.size("decoder_sparse_step", 1, most::LAYERS)?;
    let dense = config.indices("mlp_only_layers")?.unwrap_or_default();
    Ok((0..layers).map(|layer| ((layer + 1).is_multiple_of(every) && !dense.contains(&layer)).then_some(moe)).collect())
}

fn read_third(config: &Config, defaults: Defaults, first_sliding: usize) -> Result<Decoder, Error> {
    let attention_stored = Projections::ATTENTION.biased(config.flag("attention_bias", false)?);
    Ok(Decoder { head_norms: true, attention_stored, ..read(config, defaults, first_sliding)? })
}

fn read(config: &Config, defaults: Defaults, first_sliding: usize) -> Result<Decoder, Error> {
    config.refuse("dual_chunk_attention_config", "remove the key, and keep to the model's original context")?;
    let mut decoder = Decoder::read(config, defaults, rope::Options::default())?;
    let window = if config.flag("use_sliding_window", false)? { config.window(Some(4096))? } else { None };
    decoder.slide(config, window, first_sliding)?;
    Ok(decoder)
}

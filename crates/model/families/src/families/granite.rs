//! Granite is Llama with four multipliers, and comes with experts too.

use super::llama;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::ModelConfig;
use crate::decoder::{Decoder, Moe};
use crate::{CheckpointHints, Error, Model};

pub(super) const EXPERTS: Projections =
    Projections::new(Stored::Stacked("input_linear.weight"), "output_linear.weight");

pub(super) fn dense(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    Ok(read(config)?.build(hints))
}

pub(super) fn sparse(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let mut decoder = read(config)?;
    let moe = read_experts(config, &decoder, hints)?;
    decoder.experts.fill(Some(moe));
    Ok(decoder.build(hints))
}

pub(super) fn read_experts(config: &ModelConfig, decoder: &Decoder, hints: CheckpointHints) -> Result<Moe, Error> {
    let moe = Moe::read(config, [8, 2], Mlp { projections: EXPERTS, ..decoder.mlp }, true)?;
    let moe = Moe { router_name: "block_sparse_moe.router.layer", experts_name: "block_sparse_moe", ..moe };
    Ok(moe.or_fused(&decoder.stack, hints, "block_sparse_moe.router", "block_sparse_moe.experts"))
}

pub(super) fn read(config: &ModelConfig) -> Result<Decoder, Error> {
    let read = |key: &str| config.positive(key, 1.0).map(|multiplier| multiplier as f32);
    let mut decoder = llama::read(config)?;
    decoder.attention.scale = read("attention_multiplier")?;
    decoder.residual_scale = read("residual_multiplier")?;
    decoder.stack.embedding_scale = read("embedding_multiplier")?;
    decoder.stack.logits_scale = read("logits_scaling")?.recip();
    Ok(decoder)
}

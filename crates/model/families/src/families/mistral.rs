//! Mistral is Llama with a sliding window, and Mixtral is Mistral with experts.

use super::llama;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::ModelConfig;
use crate::decoder::{Decoder, Moe, read_sliding};
use crate::stack::Defaults;
use crate::{CheckpointHints, Error, Model, rope};

pub(super) const DEFAULTS: Defaults =
    Defaults { width: 14336, kv_heads: Some(8), max_positions: 131_072, ..llama::DEFAULTS };

pub(super) const EXPERTS: Projections = Projections::new(Stored::Apart(&["*.w1.weight", "*.w3.weight"]), "*.w2.weight");

pub(super) fn dense(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    Ok(read_dense(config, hints)?.build(hints))
}

pub(super) fn read_dense(config: &ModelConfig, hints: CheckpointHints) -> Result<Decoder, Error> {
    let mut decoder = Decoder::read(config, DEFAULTS, rope::RopeOptions::default())?;
    let sliding = read_sliding(config, decoder.stack.layers)?;
    decoder.slide(config.window(Some(4096))?, hints, |layer| sliding.as_ref().is_none_or(|sliding| sliding[layer]));
    Ok(decoder)
}

pub(super) fn sparse(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let mut decoder =
        Decoder::read(config, Defaults { eps: 1e-5, theta: 1e6, ..DEFAULTS }, rope::RopeOptions::default())?;
    decoder.slide(config.window(None)?, hints, |_| true);
    let moe = Moe::read(config, [8, 2], Mlp { projections: EXPERTS, ..decoder.mlp }, true)?;
    let moe = Moe { router_name: "block_sparse_moe.gate", experts_name: "block_sparse_moe.experts", ..moe };
    decoder.experts.fill(Some(moe.or_fused(&decoder.stack, hints, "mlp.gate", "mlp.experts")));
    Ok(decoder.build(hints))
}

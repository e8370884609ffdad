//! Mistral is Llama with a sliding window, and Mixtral is Mistral with experts.

use super::llama;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::Config;
use crate::decoder::{Decoder, Defaults, Moe};
use crate::{Error, Hints, Model, rope};

const DEFAULTS: Defaults = Defaults { width: 14336, kv_heads: Some(8), max_positions: 131_072, ..llama::DEFAULTS };

const EXPERTS: Projections = Projections::new(Stored::Apart(&["*.w1.weight", "*.w3.weight"]), "*.w2.weight");

pub(super) fn dense(config: &Config, _: Hints) -> Result<Model, Error> {
    let mut decoder = Decoder::read(config, DEFAULTS, rope::Options::default())?;
    decoder.slide(config, config.window(Some(4096))?, 0)?;
    Ok(decoder.build())
}

pub(super) fn sparse(config: &Config, hints: Hints) -> Result<Model, Error> {
    let mut decoder = Decoder::read(config, Defaults { eps: 1e-5, theta: 1e6, ..DEFAULTS }, rope::Options::default())?;
    decoder.slide(config, config.window(None)?, 0)?;
    let moe = Moe::read(config, [8, 2], Mlp { projections: EXPERTS, ..decoder.mlp }, true)?;
    let moe = Moe { router_name: "block_sparse_moe.gate", experts_name: "block_sparse_moe.experts", ..moe };
    let layers = decoder.experts.len();
    decoder.experts.fill(Some(moe.or_fused(hints, layers, "mlp.gate", "mlp.experts")));
    Ok(decoder.build())
}

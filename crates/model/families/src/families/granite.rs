//! Granite is Llama with four multipliers, and comes with experts too.

use super::llama;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::Config;
use crate::decoder::{Decoder, Moe};
use crate::{Error, Hints, Model};

const EXPERTS: Projections = Projections::new(Stored::Stacked("input_linear.weight"), "output_linear.weight");

pub(super) fn dense(config: &Config, _: Hints) -> Result<Model, Error> {
    Ok(read(config)?.build())
}

pub(super) fn sparse(config: &Config, hints: Hints) -> Result<Model, Error> {
    let mut decoder = read(config)?;
    let moe = Moe::read(config, [8, 2], Mlp { projections: EXPERTS, ..decoder.mlp }, true)?;
    let moe = Moe { router_name: "block_sparse_moe.router.layer", experts_name: "block_sparse_moe", ..moe };
    let layers = decoder.experts.len();
    decoder.experts.fill(Some(moe.or_fused(hints, layers, "block_sparse_moe.router", "block_sparse_moe.experts")));
    Ok(decoder.build())
}

fn read(config: &Config) -> Result<Decoder, Error> {
    let read = |key: &str| config.positive(key, 1.0).map(|multiplier| multiplier as f32);
    let mut decoder = llama::read(config)?;
    decoder.attention.scale = read("attention_multiplier")?;
    decoder.multipliers =
        [read("embedding_multiplier")?, read("residual_multiplier")?, read("logits_scaling")?.recip()];
    Ok(decoder)
}

//! GLM-4.5 and later have DeepSeek-V3's experts and drafting layers, with grouped heads of which half rotates. Flash has
//! latent attention too.

use plimsoll_graph::{Attention, TensorId};

use super::deepseek::{DeepSeek, Mlps, build_with_mtp};
use crate::blocks::{Builder, Projections};
use crate::config::ModelConfig;
use crate::decoder::{Decoder, read_mlp};
use crate::latent::{Mla, MlaDefaults};
use crate::rope::{self, RopeOptions};
use crate::router::SigmoidRouter;
use crate::stack::{Defaults, Layer, LayerBlocks, Stack};
use crate::{CheckpointHints, Error, Model};

const DEFAULTS: Defaults = Defaults {
    vocab: 151_552,
    hidden: 4096,
    width: 10944,
    layers: 46,
    heads: 96,
    kv_heads: Some(8),
    head_dim: None,
    eps: 1e-5,
    theta: 1e4,
    max_positions: 131_072,
};
const FLASH: Defaults =
    Defaults { vocab: 154_880, hidden: 2048, width: 10240, layers: 47, max_positions: 202_752, ..DEFAULTS };
const LATENT: MlaDefaults = MlaDefaults { heads: 20, query_rank: 768, rank: 512, nope_dim: 192, value: 256 };

struct Glm {
    attention: Attention,
    stored: Projections,
    head_norms: bool,
    mlps: Mlps,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let Decoder { stack, context, attention, mlp, .. } =
        Decoder::read(config, DEFAULTS, RopeOptions { partial: Some(0.5), ..RopeOptions::default() })?;
    let stored = Projections { up_bias: config.flag("attention_bias", false)?, ..Projections::ATTENTION };
    let (head_norms, first) = (config.flag("use_qk_norm", false)?, config.index("first_k_dense_replace", 1)?);
    build_with_mtp(config, hints, stack, context, |stack| {
        let mlps = Mlps::read(config, hints, stack, mlp, (SigmoidRouter::new(128, 8), 1408), |layer| layer >= first)?;
        Ok(Glm { attention, stored, head_norms, mlps })
    })
}

pub(super) fn flash(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let mut stack = Stack::read(config, FLASH, config.flag("tie_word_embeddings", false)?)?;
    let mla = Mla::read(config, rope::score_scale(config)?, LATENT)?;
    let positions = rope::read(config, mla.rope_dim, FLASH, RopeOptions::default())?;
    stack.ropes.push(("rope_angles", positions.rope));
    let listed = config.layer_kinds("mlp_layer_types", stack.layers, ["dense", "sparse"])?;
    let (dense, first) = (read_mlp(config, FLASH, "hidden_act", "silu")?, config.index("first_k_dense_replace", 1)?);
    let is_sparse = |layer| listed.as_ref().map_or(layer >= first, |listed| listed.get(layer) != Some(&false));
    let experts = (SigmoidRouter { scale: 1.8, ..SigmoidRouter::new(64, 4) }, 1536);
    build_with_mtp(config, hints, stack, positions.context, |stack| {
        Ok(DeepSeek(mla, Mlps::read(config, hints, stack, dense, experts, is_sparse)?))
    })
}

impl LayerBlocks for Glm {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let block = layer.name("self_attn");
        let norms = self.head_norms.then(|| b.head_norms(&block, self.attention.head_dim));
        b.attention(&block, x, layer.angles[0], Attention { norms, ..self.attention }, self.stored)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.mlps.build(b, layer, x)
    }
}

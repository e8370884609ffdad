//! MiniMax M2: queries and keys that are normalised across their heads, and experts under a sigmoid router.

use plimsoll_graph::{Attention, TensorId};

use super::mistral::EXPERTS;
use crate::blocks::{Builder, Mlp, Projections};
use crate::config::{ModelConfig, most};
use crate::decoder::{Decoder, Moe, read_attention};
use crate::rope::RopeOptions;
use crate::router::SigmoidRouter;
use crate::stack::{Defaults, Layer, LayerBlocks};
use crate::{CheckpointHints, Error, Model};

const DEFAULTS: Defaults = Defaults {
    vocab: 200_064,
    hidden: 3072,
    width: 1536,
    layers: 62,
    heads: 48,
    kv_heads: Some(8),
    head_dim: Some(128),
    eps: 1e-6,
    theta: 5e6,
    max_positions: 196_608,
};

struct MiniMax {
    attention: Attention,
    router: SigmoidRouter,
    expert: Mlp,
    /// The module of the router and the experts.
    block: &'static str,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    config.require("use_qk_norm", true, "this family always normalises its queries and keys")?;
    config.require_text("qk_norm_type", "per_layer", "this family's norms run across all heads")?;
    config.require("use_routing_bias", true, "this family's router always has its bias")?;
    config.refuse("sliding_window", "this family's layers see the whole context")?;
    if config.index("shared_intermediate_size", 0)? != 0 {
        return Err(config.unsupported("shared_intermediate_size", "this family has no shared expert"));
    }
    if config.indices("attn_type_list")?.is_some_and(|kinds| kinds.iter().any(|&kind| kind != 1)) {
        return Err(config.unsupported("attn_type_list", "all of this family's layers have full attention, which is 1"));
    }
    let head_dim =
        read_attention(config, "", config.size("hidden_size", DEFAULTS.hidden, most::HIDDEN)?, DEFAULTS)?.head_dim;
    let partial = Some(config.size("rotary_dim", head_dim, head_dim)? as f64 / head_dim as f64);
    let Decoder { stack, context, attention, mlp, .. } =
        Decoder::read(config, DEFAULTS, RopeOptions { partial, ..RopeOptions::default() })?;
    let router = SigmoidRouter::read(config, ["num_experts", "num_local_experts"], SigmoidRouter::new(256, 8))?;
    let (block, projections) =
        if stack.has(hints, "mlp.experts.gate_up_proj") { ("mlp", Moe::FUSED) } else { ("block_sparse_moe", EXPERTS) };
    let mut model =
        stack.build(MiniMax { attention, router, expert: Mlp { projections, ..mlp }, block }, context, hints);
    let drafting = config.index("num_mtp_modules", 0)?.min(most::LAYERS);
    model.skipped_modules.extend((stack.layers..stack.layers + drafting).map(|layer| stack.name(layer, "")));
    Ok(model)
}

impl LayerBlocks for MiniMax {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        b.attention_normed_across_heads(
            &layer.name("self_attn"),
            x,
            layer.angles[0],
            self.attention,
            Projections::ATTENTION,
        )
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (router, name) = (self.router, |part| layer.name(&format!("{}.{part}", self.block)));
        let picks = router.build(b, &name("gate"), name("e_score_correction_bias"), x);
        b.experts(&name("experts"), [x, picks], self.expert, router.count, 0..router.chosen)
    }
}

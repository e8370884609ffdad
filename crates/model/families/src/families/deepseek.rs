//! DeepSeek-V3: latent attention, and then a dense block, or experts that are routed by groups beside shared ones. Kimi
//! K2 is the same model at other sizes.

use plimsoll_graph::TensorId;

use crate::blocks::{Builder, Mlp};
use crate::config::{ModelConfig, most};
use crate::decoder::{Moe, read_mlp};
use crate::latent::{Mla, MlaDefaults};
use crate::mtp::Mtp;
use crate::router::SigmoidRouter;
use crate::stack::{ContextLimits, Defaults, Layer, LayerBlocks, Names, Stack};
use crate::towers::VISION_TOWER;
use crate::{CheckpointHints, Error, Model, rope};

pub(super) const DEFAULTS: Defaults = Defaults {
    vocab: 129_280,
    hidden: 7168,
    width: 18432,
    layers: 61,
    heads: 128,
    kv_heads: None,
    head_dim: None,
    eps: 1e-6,
    theta: 1e4,
    max_positions: 4096,
};

pub(super) const LATENT: MlaDefaults =
    MlaDefaults { heads: DEFAULTS.heads, query_rank: 1536, rank: 512, nope_dim: 128, value: 128 };
pub(super) const ROUTER: SigmoidRouter =
    SigmoidRouter { groups: 8, kept_groups: 4, scale: 2.5, ..SigmoidRouter::new(256, 8) };

/// Latent attention in every layer, before these.
pub(super) struct DeepSeek(pub Mla, pub Mlps);

/// Each layer's second block.
pub(super) struct Mlps {
    dense: Mlp,
    /// For each layer, and for any drafting layer.
    is_sparse: Vec<bool>,
    sparse: Option<SparseMlp>,
}

struct SparseMlp {
    router: SigmoidRouter,
    expert: Mlp,
    shared: Mlp,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build_named(config, hints, config.flag("tie_word_embeddings", false)?, Names::USUAL)
}

pub(super) fn kimi_multimodal(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let text = config.section("text_config")?;
    if !matches!(text.text("model_type")?, None | Some("kimi_k2" | "deepseek_v3")) {
        return Err(text.unsupported("model_type", "this family's text model is kimi_k2 or deepseek_v3"));
    }
    let tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", true)?)?;
    let model = build_named(&text, hints, tied, Names::USUAL.nested(hints))?;
    Ok(model.without(VISION_TOWER, &["vision_tower.", "mm_projector."]))
}

fn build_named(config: &ModelConfig, hints: CheckpointHints, tied: bool, names: Names) -> Result<Model, Error> {
    let mut stack = Stack { names, ..Stack::read(config, DEFAULTS, tied)? };
    let mla = Mla::read(config, rope::score_scale(config)?, LATENT)?;
    let positions = rope::read(config, mla.rope_dim, DEFAULTS, rope::RopeOptions::default())?;
    stack.ropes.push(("rope_angles", positions.rope));
    let (dense, first) = (read_mlp(config, DEFAULTS, "hidden_act", "silu")?, config.index("first_k_dense_replace", 3)?);
    build_with_mtp(config, hints, stack, positions.context, |stack| {
        Ok(DeepSeek(mla, Mlps::read(config, hints, stack, dense, (ROUTER, 2048), |layer| layer >= first)?))
    })
}

/// For a checkpoint whose drafting layers follow its last, as DeepSeek's do.
pub(super) fn build_with_mtp<B: LayerBlocks>(
    config: &ModelConfig,
    hints: CheckpointHints,
    mut stack: Stack,
    context: ContextLimits,
    blocks: impl FnOnce(&Stack) -> Result<B, Error>,
) -> Result<Model, Error> {
    let drafting = config.index(config.spelling(["num_nextn_predict_layers", "num_mtp_layers"]), 1)?.min(most::LAYERS);
    let name = |part| stack.name(stack.layers, part);
    stack.mtp = (hints.drafts && drafting > 0).then(|| Mtp {
        layers: drafting,
        embedding_norm: name("enorm"),
        hidden_norm: name("hnorm"),
        projection: name("eh_proj"),
        is_hidden_first: false,
        prefix: name(""),
        final_norm: Some(name("shared_head.norm")),
    });
    let mut model = stack.build(blocks(&stack)?, context, hints);
    // Beside the drafting layers that go unused, these have copies of the embedding and the head.
    model.skipped_modules.extend((stack.layers..stack.layers + drafting).map(|layer| stack.name(layer, "")));
    Ok(model)
}

impl LayerBlocks for DeepSeek {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.0.build(b, &layer.name("self_attn"), x, layer.angles[0])
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.1.build(b, layer, x)
    }
}

impl Mlps {
    /// The defaults are the router, and an expert's width.
    pub fn read(
        config: &ModelConfig,
        hints: CheckpointHints,
        stack: &Stack,
        dense: Mlp,
        (router, width): (SigmoidRouter, usize),
        is_sparse: impl Fn(usize) -> bool,
    ) -> Result<Self, Error> {
        let is_sparse = Vec::from_iter((0..stack.layers + usize::from(stack.mtp.is_some())).map(is_sparse));
        if !is_sparse.contains(&true) {
            return Ok(Self { dense, is_sparse, sparse: None });
        }
        if config.index("moe_layer_freq", 1)? != 1 {
            return Err(config.unsupported("moe_layer_freq", "every layer after the dense ones must have experts"));
        }
        let router = SigmoidRouter::read(config, ["num_local_experts", "n_routed_experts"], router)?;
        let width = config.size("moe_intermediate_size", width, most::WIDTH)?;
        let expert = Mlp { projections: Moe::layout(stack, hints, "mlp.experts"), width, ..dense };
        let shared = Mlp { width: width * config.size("n_shared_experts", 1, most::PICKS)?, ..dense };
        Ok(Self { dense, is_sparse, sparse: Some(SparseMlp { router, expert, shared }) })
    }

    pub fn build(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let Some(&SparseMlp { router, expert, shared }) = self.sparse.as_ref().filter(|_| self.is_sparse[layer.index])
        else {
            return b.mlp(&layer.name("mlp"), x, self.dense);
        };
        let picks = router.build(b, &layer.name("mlp.gate"), layer.name("mlp.gate.e_score_correction_bias"), x);
        let routed = b.experts(&layer.name("mlp.experts"), [x, picks], expert, router.count, 0..router.chosen);
        let shared = b.mlp(&layer.name("mlp.shared_experts"), x, shared);
        b.add(routed, shared)
    }
}

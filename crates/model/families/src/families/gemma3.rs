//! Gemma 3's text model: local and global layers with rotations of their own, and a norm on each side of every block.

use plimsoll_graph::{Attention, TensorId};

use crate::blocks::{Builder, Mlp, Projections};
use crate::config::{ModelConfig, most};
use crate::decoder::{read_attention, read_mlp, read_sliding};
use crate::stack::{Defaults, Layer, LayerBlocks, Names, Stack};
use crate::towers::VISION_TOWER;
use crate::{CheckpointHints, Error, MAX_CONTEXT, Model, rope};

const DEFAULTS: Defaults = Defaults {
    vocab: 262_208,
    hidden: 2304,
    width: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    eps: 1e-6,
    theta: 1e6,
    max_positions: 131_072,
};

/// Gemma's `post_attention_layernorm` is on the attention's output.
pub(super) const NAMES: Names = Names { mlp_norm: "pre_feedforward_layernorm", ..Names::USUAL };

/// It makes the text model an encoder, as in EmbeddingGemma.
pub(crate) const BOTH_WAYS: &str = "use_bidirectional_attention";

struct Gemma3 {
    attention: Attention,
    attention_stored: Projections,
    window: usize,
    /// For each layer.
    local: Vec<bool>,
    mlp: Mlp,
}

pub(super) fn text(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build(config, hints, config.flag("tie_word_embeddings", true)?, NAMES)
}

pub(super) fn multimodal(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let names = match (hints.has)("model.language_model.norm.weight") {
        true => Names { body: "model.language_model", ..NAMES },
        false => Names { body: "language_model.model", head: "language_model.lm_head", ..NAMES },
    };
    let text = config.section("text_config")?;
    text.require(BOTH_WAYS, false, "only the text model may attend both ways")?;
    let model = build(&text, hints, config.flag("tie_word_embeddings", true)?, names)?;
    Ok(model.without(VISION_TOWER, &["vision_tower.", "multi_modal_projector."]))
}

fn build(config: &ModelConfig, hints: CheckpointHints, tied: bool, names: Names) -> Result<Model, Error> {
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        config.refuse(key, "the published Gemma 3 models have no soft cap")?;
    }
    let stack = Stack::read(config, DEFAULTS, tied)?;
    let scale = config.positive("query_pre_attn_scalar", 256.0)?.sqrt().recip() as f32;
    let blocks = Gemma3 {
        attention: Attention { scale, ..read_attention(config, "", stack.hidden, DEFAULTS)? },
        attention_stored: Projections::ATTENTION.biased(config.flag("attention_bias", false)?),
        window: config.size("sliding_window", 4096, MAX_CONTEXT)?,
        local: match read_sliding(config, stack.layers)? {
            Some(local) => local,
            None => {
                let period = config.size("sliding_window_pattern", 6, most::LAYERS)?;
                (1..=stack.layers).map(|layer| !layer.is_multiple_of(period)).collect()
            }
        },
        mlp: read_mlp(config, DEFAULTS, "hidden_activation", "gelu_pytorch_tanh")?,
    };
    // The older spelling changes only the global layers.
    let (kinds, head_dim) = (config.section("rope_parameters")?, blocks.attention.head_dim);
    let global = vec![config.section("rope_scaling")?, kinds.section("full_attention")?];
    let global = rope::read_nested(config, global, "rope_theta", head_dim, DEFAULTS)?;
    let local = vec![kinds.section("sliding_attention")?];
    let local =
        rope::read_nested(config, local, "rope_local_base_freq", head_dim, Defaults { theta: 1e4, ..DEFAULTS })?;
    rope::refuse_beside_kinds(&kinds)?;

    let ropes = vec![("global_rope_angles", global.rope), ("local_rope_angles", local.rope)];
    let stack = Stack { names, ropes, norm_offset: 1.0, embedding_scale: (stack.hidden as f32).sqrt(), ..stack };
    // Gemma 3's context already allows for the global layers' scaling.
    Ok(stack.build(blocks, local.context, hints))
}

impl LayerBlocks for Gemma3 {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (block, local) = (layer.name("self_attn"), self.local[layer.index]);
        let norms = Some(b.head_norms(&block, self.attention.head_dim));
        let op = Attention { window: local.then_some(self.window), norms, ..self.attention };
        let x = b.attention(&block, x, layer.angles[usize::from(local)], op, self.attention_stored);
        b.norm(&layer.name("post_attention_layernorm"), x)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let x = b.mlp(&layer.name("mlp"), x, self.mlp);
        b.norm(&layer.name("post_feedforward_layernorm"), x)
    }
}

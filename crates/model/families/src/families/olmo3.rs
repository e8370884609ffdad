//! OLMo 3 normalises each block's output in place of its input, and its queries and keys across their heads. Three
//! layers in four have a window, and only the others' rotations are scaled.

use plimsoll_graph::{Attention, TensorId};

use super::llama;
use crate::blocks::{Builder, Mlp, Projections};
use crate::config::ModelConfig;
use crate::decoder::{read_attention, read_mlp, read_sliding};
use crate::stack::{Defaults, Layer, Layers, Stack};
use crate::{CheckpointHints, Error, MAX_CONTEXT, Model, rope};

const DEFAULTS: Defaults = Defaults { vocab: 50304, eps: 1e-5, theta: 5e5, ..llama::DEFAULTS };

struct Olmo3 {
    attention: Attention,
    stored: Projections,
    window: usize,
    /// For each layer.
    local: Vec<bool>,
    mlp: Mlp,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    config.refuse("clip_qkv", "this family does not clamp its heads")?;
    let mut stack = Stack::read(config, DEFAULTS, config.flag("tie_word_embeddings", false)?)?;
    let local =
        read_sliding(config, stack.layers)?.unwrap_or_else(|| (1..=stack.layers).map(|it| it % 4 > 0).collect());
    let blocks = Olmo3 {
        attention: read_attention(config, "", stack.hidden, DEFAULTS)?,
        stored: Projections::ATTENTION.biased(config.flag("attention_bias", false)?),
        window: config.size("sliding_window", 4096, MAX_CONTEXT)?,
        local,
        mlp: read_mlp(config, DEFAULTS, "hidden_act", "silu")?,
    };
    let kinds = config.section("rope_parameters")?;
    let read = |objects| rope::read_nested(config, objects, "rope_theta", blocks.attention.head_dim, DEFAULTS);
    let global = read(vec![config.section("rope_scaling")?, kinds.section("full_attention")?])?;
    let local = read(vec![kinds.section("sliding_attention")?])?;
    rope::refuse_beside_kinds(&kinds)?;
    stack.ropes = vec![("global_rope_angles", global.rope), ("local_rope_angles", local.rope)];
    Ok(stack.build(blocks, global.context, hints))
}

impl Layers for Olmo3 {
    fn layer(&self, b: &mut Builder, layer: Layer) -> TensorId {
        let x = self.attention(b, &layer, layer.residual);
        let h = b.add(layer.residual, x);
        let x = self.mlp(b, &layer, h);
        b.add(h, x)
    }
}

impl Olmo3 {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (block, local) = (layer.name("self_attn"), self.local[layer.index]);
        let op = Attention { window: local.then_some(self.window), ..self.attention };
        let x = b.attention_normed_across_heads(&block, x, layer.angles[usize::from(local)], op, self.stored);
        b.norm(&layer.name("post_attention_layernorm"), x)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let x = b.mlp(&layer.name("mlp"), x, self.mlp);
        b.norm(&layer.name("post_feedforward_layernorm"), x)
    }
}

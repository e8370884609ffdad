//! LFM2: most layers mix their tokens by a short convolution between two gates, and a few by attention. The larger
//! models have experts.

use plimsoll_graph::{Activation, Attention, Conv, Elementwise, Form, Op, Part, Span, TensorId, Weight};

use super::mistral::EXPERTS;
use crate::blocks::{Builder, Mlp, Projections, Stored, parts};
use crate::config::{ModelConfig, most};
use crate::decoder::{Moe, read_attention};
use crate::router::SigmoidRouter;
use crate::stack::{ContextLimits, Defaults, Layer, LayerBlocks, Names, Stack};
use crate::{CheckpointHints, Error, Model, rope};

const DENSE: Defaults = Defaults {
    vocab: 65536,
    hidden: 2560,
    width: 12288,
    layers: 32,
    heads: 32,
    kv_heads: Some(8),
    head_dim: None,
    eps: 1e-5,
    theta: 1e6,
    max_positions: 128_000,
};
const SPARSE: Defaults = Defaults { hidden: 2048, width: 7168, ..DENSE };

const NAMES: Names =
    Names { attention_norm: "operator_norm", mlp_norm: "ffn_norm", final_norm: "embedding_norm", ..Names::USUAL };
const MIXER: Projections = Projections { down: "out_proj.weight", ..Projections::ATTENTION };
const MLP: Projections = Projections::new(Stored::Apart(&["w1.weight", "w3.weight"]), "w2.weight");

struct Lfm2 {
    attention: Attention,
    /// For each layer.
    convolves: Vec<bool>,
    taps: usize,
    mlp: Mlp,
    /// With the first layer that has them.
    experts: Option<(usize, SigmoidRouter, Mlp)>,
}

pub(super) fn dense(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let key = config.spelling(["block_ff_dim", "intermediate_size"]);
    let mut width = config.size(key, DENSE.width, most::WIDTH)?;
    if config.flag("block_auto_adjust_ff_dim", true)? {
        let scaled = config.positive("block_ffn_dim_multiplier", 1.0)? * (2 * width / 3) as f64;
        if !(1.0..=most::WIDTH as f64).contains(&scaled) {
            return Err(config
                .invalid("block_ffn_dim_multiplier", &format!("one that gives a width from 1 to {}", most::WIDTH)));
        }
        width = (scaled as usize).next_multiple_of(config.size("block_multiple_of", 256, most::WIDTH)?);
    }
    let (stack, blocks, context) = read(config, DENSE, width)?;
    Ok(stack.build(blocks, context, hints))
}

pub(super) fn sparse(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    config.require("use_expert_bias", true, "this family's published routers all have their bias")?;
    let (stack, blocks, context) = read(config, SPARSE, config.size("intermediate_size", SPARSE.width, most::WIDTH)?)?;
    let router = SigmoidRouter::read(config, ["num_experts", "num_local_experts"], SigmoidRouter::new(32, 4))?;
    let projections = if stack.has(hints, "feed_forward.experts.gate_up_proj") { Moe::FUSED } else { EXPERTS };
    let expert = Mlp { projections, width: config.size("moe_intermediate_size", 1792, most::WIDTH)?, ..blocks.mlp };
    let experts = Some((config.index("num_dense_layers", 2)?, router, expert));
    Ok(stack.build(Lfm2 { experts, ..blocks }, context, hints))
}

fn read(config: &ModelConfig, defaults: Defaults, width: usize) -> Result<(Stack, Lfm2, ContextLimits), Error> {
    config.require("conv_bias", false, "this family's published convolutions have no bias")?;
    config.require("block_use_swiglu", true, "this family's MLPs are always gated")?;
    let tied = config.flag(config.spelling(["tie_embedding", "tie_word_embeddings"]), true)?;
    let mut stack = Stack { names: NAMES, ..Stack::read_causal(config, defaults, tied, "norm_eps")? };
    let attention = read_attention(config, "", stack.hidden, defaults)?;
    let positions = rope::read(config, attention.head_dim, defaults, rope::RopeOptions::default())?;
    stack.ropes.push(("rope_angles", positions.rope));
    let convolves = match config.layer_kinds("layer_types", stack.layers, ["full_attention", "conv"])? {
        Some(listed) => listed,
        None => {
            let full = config.indices("full_attn_idxs")?;
            (0..stack.layers).map(|layer| full.as_ref().is_some_and(|full| !full.contains(&layer))).collect()
        }
    };
    let (taps, mlp) =
        (config.size("conv_L_cache", 3, most::TAPS)?, Mlp { projections: MLP, width, activation: Activation::Silu });
    Ok((stack, Lfm2 { attention, convolves, taps, mlp, experts: None }, positions.context))
}

impl Lfm2 {
    fn convolve(&self, b: &mut Builder, block: &str, x: TensorId) -> TensorId {
        let channels = Span::even(b.graph[x].width);
        let stored = parts(block, Stored::Stacked("in_proj.weight"), &[channels; 3], channels.len);
        let [before, after, values] = [(0, "input_gate"), (1, "output_gate"), (2, "values")]
            .map(|(part, name)| b.project(format!("{block}.{name}"), x, vec![stored[part].clone()], false));
        let x = b.graph.push(format!("{block}.gated"), Elementwise::Multiply, &[before, values]);
        let taps = Part::new(format!("{block}.conv.weight"), vec![channels.len, 1, self.taps], channels);
        let taps = b.graph.weight(Weight::new(Form::Taps, vec![taps], Span::replicated(self.taps)));
        let x = b.graph.push(block, Op::Conv(Conv::new(taps, None)), &[x]);
        let x = b.graph.push(format!("{block}.mixed"), Elementwise::Multiply, &[after, x]);
        b.row_parallel(block, x, channels, MIXER)
    }
}

impl LayerBlocks for Lfm2 {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        if self.convolves[layer.index] {
            return self.convolve(b, &layer.name("conv"), x);
        }
        let block = layer.name("self_attn");
        let norms =
            ["q_layernorm", "k_layernorm"].map(|name| b.norm_of(&format!("{block}.{name}"), self.attention.head_dim));
        b.attention(&block, x, layer.angles[0], Attention { norms: Some(norms), ..self.attention }, MIXER)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let Some((_, router, expert)) = self.experts.filter(|&(first, ..)| layer.index >= first) else {
            return b.mlp(&layer.name("feed_forward"), x, self.mlp);
        };
        let picks = router.build(b, &layer.name("feed_forward.gate"), layer.name("feed_forward.expert_bias"), x);
        b.experts(&layer.name("feed_forward.experts"), [x, picks], expert, router.count, 0..router.chosen)
    }
}

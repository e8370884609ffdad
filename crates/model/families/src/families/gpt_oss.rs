//! gpt-oss: a window on every other layer, attention sinks, and experts that have biases and a clamp.

use plimsoll_graph::{Activation, Attention, Experts, Form, Op, Part, Span, Split, TensorId, Weight, WeightId};
use serde_json::json;

use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::ModelConfig;
use crate::decoder::{Decoder, Moe, read_sliding};
use crate::stack::{Defaults, Layer, LayerBlocks};
use crate::{CheckpointHints, Error, Model, rope};

const DEFAULTS: Defaults = Defaults {
    vocab: 201_088,
    hidden: 2880,
    width: 2880,
    layers: 36,
    heads: 64,
    kv_heads: Some(8),
    head_dim: Some(64),
    eps: 1e-5,
    theta: 150_000.0,
    max_positions: 131_072,
};

const EXPERTS: Projections = Projections::new(Stored::Interleaved("gate_up_proj"), "down_proj");

struct GptOss<'a> {
    decoder: &'a Decoder,
    moe: Moe,
}

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    for (key, value) in [("swiglu_alpha", Activation::STEEPNESS), ("swiglu_limit", Activation::LIMIT)] {
        if config.number(key, value.into())? as f32 != value {
            return Err(config.unsupported(key, &format!("the published gpt-oss models have {value}")));
        }
    }
    let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
    let yarn = ModelConfig::new(&yarn);
    let rope = rope::RopeOptions { usual_scaling: Some(&yarn), ..rope::RopeOptions::default() };
    let mut decoder = Decoder::read(config, DEFAULTS, rope)?;
    decoder.attention_stored = Projections::ATTENTION.biased(config.flag("attention_bias", true)?);
    let sliding = read_sliding(config, decoder.stack.layers)?;
    decoder.slide(config.window(Some(128))?, hints, |layer| sliding.as_ref().map_or(layer % 2 == 0, |it| it[layer]));
    let mlp = Mlp { projections: EXPERTS, activation: Activation::ClampedSilu, ..decoder.mlp };
    let blocks = GptOss { decoder: &decoder, moe: Moe::read(config, [128, 4], mlp, true)? };
    Ok(decoder.stack.build(blocks, decoder.context, hints))
}

impl LayerBlocks for GptOss<'_> {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (op, block) = (self.decoder.attention, layer.name("self_attn"));
        let heads = Span::new(op.heads.queries, Split::Queries(op.heads));
        let sinks = b.graph.weight(Weight { form: Form::Table, ..Weight::vector([(format!("{block}.sinks"), heads)]) });
        let op = Attention { window: self.decoder.windows[layer.index], sinks: Some(sinks), ..op };
        b.attention(&block, x, layer.angles[0], op, self.decoder.attention_stored)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (moe, name) = (self.moe, layer.name("mlp.experts"));
        let bias = b.graph.weight(Weight::vector([(layer.name("mlp.router.bias"), Span::replicated(moe.count))]));
        let route = b.route(&layer.name("mlp.router"), x, moe.count, moe.route, Some(bias));
        let op = b.experts_of(&name, moe.mlp, moe.count, 0..moe.route.chosen);
        let biases =
            Some([(op.gate_up, Split::Even), (op.down, Split::FirstRank)].map(|(id, split)| bias_of(b, id, split)));
        for id in [op.gate_up, op.down] {
            for part in &mut b.graph.weights[id.0].parts {
                part.transposed = true;
                part.shape.swap(1, 2);
            }
        }
        b.graph.push(name, Op::Experts(Experts { biases, ..op }), &[x, route])
    }
}

/// Its tensor has a row for each expert, in the order of that expert's outputs.
fn bias_of(b: &mut Builder, matrix: WeightId, split: Split) -> WeightId {
    let Weight { parts, experts, .. } = &b.graph[matrix];
    let part = |part: &Part| Part {
        tensor: format!("{}_bias", part.tensor),
        shape: part.shape[..2].to_vec(),
        rows: Span::new(part.rows.len, split),
        transposed: true,
        ..*part
    };
    let bias = Weight::new(Form::Vector, parts.iter().map(part).collect(), Span::replicated(1));
    b.graph.weight(Weight { experts: *experts, ..bias })
}

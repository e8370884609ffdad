//! gpt-oss: a window on every other layer, attention sinks, and experts that have biases and a clamp.

use plimsoll_graph::{Activation, Attention, Experts, Form, Op, Part, Span, Split, TensorId, Weight, WeightId};
use serde_json::json;

use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::Config;
use crate::decoder::{Decoder, Defaults, Moe};
use crate::{Error, Hints, Model, rope};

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

pub(super) fn build(config: &Config, _: Hints) -> Result<Model, Error> {
    for (key, value) in [("swiglu_alpha", Activation::STEEPNESS), ("swiglu_limit", Activation::LIMIT)] {
        if config.number(key, value.into())? as f32 != value {
            return Err(config.unsupported(key, &format!("the published gpt-oss models have {value}")));
        }
    }
    let Decoder { vocab, hidden, eps, tied, mut positions, attention, mlp, windows, .. } =
        Decoder::read(config, DEFAULTS, rope::Options::default())?;
    if !config.has("rope_parameters") && !config.has("rope_scaling") {
        let yarn =
            json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
        let theta = config.positive("rope_theta", DEFAULTS.theta)?;
        positions = rope::read_from(config, Config::new(&yarn), attention.head_dim, Defaults { theta, ..DEFAULTS })?;
    }
    let moe =
        Moe::read(config, [128, 4], Mlp { projections: EXPERTS, activation: Activation::ClampedSilu, ..mlp }, true)?;
    let stored = Projections::ATTENTION.biased(config.flag("attention_bias", true)?);
    let window = config.window(Some(128))?.filter(|&window| window < positions.max_context);
    let local = config.layer_kinds("layer_types", windows.len(), ["full_attention", "sliding_attention"])?;
    let local = local.unwrap_or_else(|| (0..windows.len()).map(|layer| layer % 2 == 0).collect());

    let mut b = Builder::new(vocab, hidden, eps);
    let embedding = b.token_table("model.embed_tokens", vocab);
    let angles = b.angles("rope_angles", positions.rope);
    let mut h = b.embed(embedding);
    for (index, local) in local.into_iter().enumerate() {
        let name = |part: &str| format!("model.layers.{index}.{part}");
        let x = b.norm(&name("input_layernorm"), h);
        let heads = Span::new(attention.heads.queries, Split::Queries(attention.heads));
        let sinks = b.graph.weight(Weight { form: Form::Table, ..Weight::vector([(name("self_attn.sinks"), heads)]) });
        let op = Attention { window: window.filter(|_| local), sinks: Some(sinks), ..attention };
        let x = b.attention(&name("self_attn"), x, angles, op, stored);
        h = b.add(h, x);
        let x = b.norm(&name("post_attention_layernorm"), h);
        let x = experts(&mut b, &name("mlp"), x, moe);
        h = b.add(h, x);
    }
    let h = b.norm("model.norm", h);
    let head = if tied { embedding } else { b.token_table("lm_head", vocab) };
    Ok(Model::new(b.head(head, h), positions.max_context))
}

fn experts(b: &mut Builder, block: &str, x: TensorId, moe: Moe) -> TensorId {
    let bias = b.graph.weight(Weight::vector([(format!("{block}.router.bias"), Span::replicated(moe.count))]));
    let route = b.biased_route(&format!("{block}.router"), x, moe.count, moe.route, Some(bias));
    let name = format!("{block}.experts");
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

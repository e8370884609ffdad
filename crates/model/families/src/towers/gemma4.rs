//! Gemma 4's tower, whose layers are much like its decoder's. The small models clip what enters and leaves each projection.

use plimsoll_graph::{
    Attention, Elementwise, Form, Merge, Op, Part, PatchLayout, PatchMean, PixelScale, PlaceTable, Span, TensorId,
    Tower, Weight,
};

use super::{BuiltTower, MERGE_SIZE_MAX, PATCH_SIZE_MAX, SpanLayers, TowerShape, add_place, read_axial_rope};
use crate::blocks::{Builder, head_spans};
use crate::config::{ModelConfig, most};
use crate::decoder::{read_attention, read_mlp};
use crate::stack::Defaults;
use crate::{CheckpointHints, Error};

const ROOT: &str = "model.vision_tower";
/// The processor gives 0 to 1, and the model maps that to -1 to 1.
const SIGNED: PixelScale = PixelScale { factors: [2.0; 3], offsets: [-1.0; 3] };
const DEFAULTS: Defaults = Defaults {
    vocab: 0,
    hidden: 768,
    width: 3072,
    layers: 16,
    heads: 12,
    kv_heads: Some(12),
    head_dim: Some(64),
    eps: 1e-6,
    theta: 100.0,
    max_positions: 10240,
};

/// Builds the projections of one block of a layer.
struct BlockLinears<'a> {
    b: &'a mut Builder,
    block: String,
    clips: bool,
}

/// A projection's module, its outputs, and [`Part::swapped_quarters`].
type Projection = (&'static str, Span, Option<usize>);

pub(super) fn build(config: &ModelConfig, _: CheckpointHints, text_hidden: usize) -> Result<BuiltTower, Error> {
    let (vision, text) = (config.section("vision_config")?, config.section("text_config")?);
    vision.require("attention_bias", false, "the published models of this family have no such bias")?;
    let (hidden, eps) =
        (vision.size("hidden_size", DEFAULTS.hidden, most::HIDDEN)?, vision.positive("rms_norm_eps", DEFAULTS.eps)?);
    let usual = read_attention(&vision, "", hidden, DEFAULTS)?;
    let attention = Attention { scale: 1.0, both_ways: true, value_norm: Some(eps as f32), ..usual };
    let rope = read_axial_rope(&vision, attention.head_dim, "head_dim", DEFAULTS.theta, [2, 1])?;
    let mlp = read_mlp(&vision, DEFAULTS, "hidden_activation", "gelu_pytorch_tanh")?;
    let (clips, patch_size) =
        (vision.flag("use_clipped_linears", false)?, vision.size("patch_size", 16, PATCH_SIZE_MAX)?);
    let shape =
        TowerShape { hidden, eps, patch_size, merge_size: vision.size("pooling_kernel_size", 3, MERGE_SIZE_MAX)? };
    let places = PlaceTable::Axes { len: vision.size("position_embedding_size", DEFAULTS.max_positions, most::WIDTH)? };

    let (module, layout) = (format!("{ROOT}.patch_embedder.input_proj"), PatchLayout::Interleaved);
    let (mut b, x) = shape.begin(&module, layout, vec![hidden, layout.width(patch_size)], false);
    b.graph.tower = b.graph.tower.map(|tower| Tower { pixels: SIGNED, ..tower });
    let mut x = add_place(&mut b, format!("{ROOT}.patch_embedder.position_embedding_table"), places, x);
    let angles = b.graph.push(format!("{ROOT}.angles"), Op::Angles(rope), &[]);
    for layer in 0..vision.size("num_hidden_layers", DEFAULTS.layers, most::LAYERS)? {
        let name = |part: &str| format!("{ROOT}.encoder.layers.{layer}.{part}");
        let normed = b.norm(&name("input_layernorm"), x);
        let attended = BlockLinears { b: &mut b, block: name("self_attn"), clips }.attention(normed, angles, attention);
        let attended = b.norm(&name("post_attention_layernorm"), attended);
        x = b.add(x, attended);
        let (normed, width) = (b.norm(&name("pre_feedforward_layernorm"), x), Span::even(mlp.width));
        let mut linears = BlockLinears { b: &mut b, block: name("mlp"), clips };
        let both =
            linears.project(normed, &[("gate_proj", width, None), ("up_proj", width, None)], Span::replicated(hidden));
        let gated = linears.b.graph.push(name("mlp.gated"), Op::Gate(mlp.activation), &both);
        let mixed = linears.project(gated, &[("down_proj", Span::replicated(hidden), None)], width)[0];
        let mixed = b.norm(&name("post_feedforward_layernorm"), mixed);
        x = b.add(x, mixed);
    }
    let tables = || ["std_bias", "std_scale"].map(|name| b.table(format!("{ROOT}.{name}"), &[hidden]));
    let standardise = vision.flag("standardize", false)?.then(tables);
    let mean = PatchMean { factor: (hidden as f32).sqrt(), standardise, norm: Some(eps as f32) };
    let x = b.graph.push(format!("{ROOT}.pooled"), Op::Merge(Merge::Mean(mean)), &[x]);
    b.module("model.embed_vision.embedding_projection", x, Span::replicated(text_hidden), false);
    let spans = if text.has("use_bidirectional_attention") { SpanLayers::Sliding } else { SpanLayers::None };
    // An image token's embedding for each layer is that of the padding token.
    Ok(BuiltTower { spans, stand_in_token: text.index("pad_token_id", 0)?, ..BuiltTower::new(b) })
}

impl BlockLinears<'_> {
    /// Each half of a head rotates by itself, so queries, keys and their norms are read in another order.
    fn attention(mut self, x: TensorId, angles: TensorId, op: Attention) -> TensorId {
        let ([queries, keys, values], hidden) = (head_spans(op), Span::replicated(self.b.graph[x].width));
        let swapped = Some(op.head_dim);
        let qkv = match self.project(
            x,
            &[("q_proj", queries, swapped), ("k_proj", keys, swapped), ("v_proj", values, None)],
            hidden,
        )[..]
        {
            [whole] => whole,
            ref each => self.b.graph.push(format!("{}.qkv", self.block), Op::Join, each),
        };
        let norms = self.b.head_norms(&self.block, op.head_dim);
        for norm in norms {
            self.b.graph.weights[norm.weight.0].parts[0].swapped_quarters = swapped;
        }
        let mixed =
            self.b.graph.push(&self.block, Op::Attention(Attention { norms: Some(norms), ..op }), &[qkv, angles]);
        self.project(mixed, &[("o_proj", hidden, None)], queries)[0]
    }

    /// One product for all of them or, where each clips its input by its own bounds, one for each.
    fn project(&mut self, x: TensorId, projections: &[Projection], columns: Span) -> Vec<TensorId> {
        let (block, clips) = (self.block.clone(), self.clips);
        let part = |&(module, rows, swapped_quarters): &Projection| Part {
            swapped_quarters,
            ..Part::new(format!("{block}.{module}.linear.weight"), vec![rows.len, columns.len], rows)
        };
        let product = |together: &[Projection]| {
            let module = format!("{block}.{}", together[0].0);
            let x = self.clip(format!("{module}.input"), x);
            let weight = Weight::new(Form::Matrix, together.iter().map(part).collect(), columns);
            let out = self.b.linear(module.clone(), x, weight, None);
            self.clip(format!("{module}.output"), out)
        };
        let together = projections.chunks(if clips { 1 } else { projections.len() });
        together.map(product).collect()
    }

    fn clip(&mut self, name: String, x: TensorId) -> TensorId {
        if !self.clips {
            return x;
        }
        let bounds = ["min", "max"].map(|end| {
            let part = Part::new(format!("{name}_{end}"), Vec::new(), Span::replicated(1));
            self.b.graph.weight(Weight::new(Form::Table, vec![part], Span::replicated(1)))
        });
        self.b.graph.push(name, Elementwise::Clamp(bounds), &[x])
    }
}

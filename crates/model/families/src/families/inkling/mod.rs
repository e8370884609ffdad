//! Inkling's text model: no rotations but a learned bias by distance, four short convolutions in each layer, and
//! shared experts that take part in the routing.

mod names;
mod sizes;

use plimsoll_graph::{Attention, Factor, Op, Route, Scoring, Span, Split, TensorId};

use self::names::Names;
use self::sizes::Sizes;
use crate::blocks::{Builder, Mlp, head_spans};
use crate::config::Config;
use crate::{Error, Hints, Model};

pub(super) fn multimodal(config: &Config, hints: Hints) -> Result<Model, Error> {
    let model = build(Sizes::read(&config.section("text_config")?)?, Names::find(hints, names::RELEASED));
    Ok(model
        .without("vision tower", &["model.visual.", "model.vision_tower."])
        .without("audio tower", &["model.audio.", "model.audio_tower."]))
}

pub(super) fn text(config: &Config, hints: Hints) -> Result<Model, Error> {
    Ok(build(Sizes::read(config)?, Names::find(hints, names::TRANSFORMERS)))
}

fn build(sizes: Sizes, names: Names) -> Model {
    let mut b = Builder::new(sizes.vocab, sizes.hidden, sizes.eps);
    let outside = |part: &str| format!("{}.{part}", names.body);
    let embedding = b.token_table(&outside(names.embedding), sizes.stored_vocab);
    let x = b.embed(embedding);
    let mut h = b.norm(&outside(names.embedding_norm), x);
    for index in 0..sizes.local.len() {
        h = Layer { b: &mut b, sizes: &sizes, names, index }.build(h);
    }
    let h = b.norm(&outside("norm"), h);
    let h = b.scale(h, Factor::Constant(sizes.logits_divisor.recip()));
    let head = b.token_table(names.head, sizes.stored_vocab);
    let mut model = Model::new(b.head(head, h), sizes.max_context);
    // The layers that draft tokens for speculative decoding.
    model.skipped.push("model.mtp.");
    model
}

struct Layer<'a> {
    b: &'a mut Builder,
    sizes: &'a Sizes,
    names: Names,
    index: usize,
}

impl Layer<'_> {
    fn build(&mut self, h: TensorId) -> TensorId {
        let x = self.b.norm(&self.name(self.names.attention_norm), h);
        let x = self.attention(x);
        let x = self.conv("attn_sconv", x);
        let h = self.b.add(h, x);
        let x = self.b.norm(&self.name(self.names.mlp_norm), h);
        let x = if self.sizes.sparse[self.index] { self.experts(x) } else { self.dense(x) };
        let x = self.conv("mlp_sconv", x);
        self.b.add(h, x)
    }

    fn attention(&mut self, x: TensorId) -> TensorId {
        let (block, stored, sizes) = (self.name(self.names.attention), self.names.attention_stored, self.sizes);
        let (op, extent) = if sizes.local[self.index] { sizes.local_attention } else { sizes.global_attention };
        let [queries, keys, values] = head_spans(op);
        let relative = Span::new(op.heads.queries * sizes.relative, Split::Queries(op.heads));
        let x = self.b.widen(&block, "qkvr", x, &[queries, keys, values, relative], stored);
        let channels = ["k_sconv", "v_sconv"].map(|conv| (format!("{block}.{conv}.{}", self.names.taps), keys));
        let x = self.b.conv(x, queries, &channels, sizes.taps);
        let norms = Some(self.b.head_norms(&block, op.head_dim));
        let relative = Some(self.b.table(format!("{block}.rel_logits_proj.proj"), &[sizes.relative, extent]));
        let x = self.b.graph.push(&block, Op::Attention(Attention { norms, relative, ..op }), &[x]);
        self.b.narrow(&block, x, queries, stored)
    }

    fn dense(&mut self, x: TensorId) -> TensorId {
        let x = self.b.mlp(&self.name("mlp"), x, Mlp { projections: self.names.dense, ..self.sizes.dense });
        let global_scale = self.b.table(self.name("mlp.global_scale"), &[1]);
        self.b.scale(x, Factor::Learned(global_scale))
    }

    fn experts(&mut self, x: TensorId) -> TensorId {
        let Sizes { routed, chosen, shared, route_scale: scale, expert, .. } = *self.sizes;
        let bias = self.b.table(self.name(self.names.router_bias), &[routed]);
        let learned_scale = self.b.table(self.name("mlp.gate.global_scale"), &[1]);
        let route = Route { chosen, shared, scoring: Scoring::Sigmoid { bias, scale, learned_scale } };
        let inputs = [x, self.b.route(&self.name("mlp.gate"), x, routed, route)];
        let [mlp, sink] = [self.names.routed, self.names.shared].map(|projections| Mlp { projections, ..expert });
        let out = self.b.experts(&self.name("mlp.experts"), inputs, mlp, routed, 0..chosen);
        let sink_out = self.b.experts(&self.name("mlp.shared_experts"), inputs, sink, shared, chosen..chosen + shared);
        self.b.add(out, sink_out)
    }

    fn conv(&mut self, name: &str, x: TensorId) -> TensorId {
        let channels = (self.name(&format!("{name}.{}", self.names.taps)), Span::even(self.sizes.hidden));
        self.b.conv(x, Span::replicated(0), &[channels], self.sizes.taps)
    }

    fn name(&self, part: &str) -> String {
        format!("{}.layers.{}.{part}", self.names.body, self.index)
    }
}

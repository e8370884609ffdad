//! Inkling's text model: no rotations but a learned bias by distance, four short convolutions in each layer, and
//! shared experts that take part in the routing.

mod config;
mod names;

use plimsoll_graph::{Attention, Factor, Op, Route, Scoring, Span, Split, TensorId};

use self::config::InklingConfig;
use self::names::InklingNames;
use crate::blocks::{Builder, Mlp, head_spans};
use crate::config::ModelConfig;
use crate::stack::{Layer, LayerBlocks};
use crate::{CheckpointHints, Error, Model};

struct Inkling<'a> {
    config: &'a InklingConfig,
    names: InklingNames,
}

pub(super) fn multimodal(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    Ok(build(config, &config.section("text_config")?, hints, names::RELEASED)?
        .without("vision tower", &["model.visual.", "model.vision_tower."])
        .without("audio tower", &["model.audio.", "model.audio_tower."]))
}

pub(super) fn text(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build(config, config, hints, names::TRANSFORMERS)
}

fn build(outer: &ModelConfig, text: &ModelConfig, hints: CheckpointHints, usual: InklingNames) -> Result<Model, Error> {
    let names = InklingNames::find(hints, usual);
    let mut config = InklingConfig::read(text, names.stack)?;
    if hints.drafts {
        config.read_mtp(text, &outer.section("mtp_config")?)?;
    }
    let mut model = config.stack.build(Inkling { config: &config, names }, config.context, hints);
    // The drafting layers may go unused.
    model.skipped.push("model.mtp.");
    Ok(model)
}

impl LayerBlocks for Inkling<'_> {
    fn before_layers(&mut self, b: &mut Builder, embedded: TensorId) -> TensorId {
        b.norm(&format!("{}.{}", self.names.stack.body, self.names.embedding_norm), embedded)
    }

    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (block, stored, config) = (layer.name(self.names.attention), self.names.attention_stored, self.config);
        let (op, extent) = if config.local[layer.index] { config.local_attention } else { config.global_attention };
        let [queries, keys, values] = head_spans(op);
        let relative = Span::new(op.heads.queries * config.relative, Split::Queries(op.heads));
        let x = b.column_parallel(&block, "qkvr", x, &[queries, keys, values, relative], stored);
        let channels = ["k_sconv", "v_sconv"].map(|conv| (format!("{block}.{conv}.{}", self.names.taps), keys));
        let x = b.conv(x, queries, &channels, config.taps);
        let norms = Some(b.head_norms(&block, op.head_dim));
        let relative = Some(b.table(format!("{block}.rel_logits_proj.proj"), &[config.relative, extent]));
        let x = b.graph.push(&block, Op::Attention(Attention { norms, relative, ..op }), &[x]);
        let x = b.row_parallel(&block, x, queries, stored);
        self.conv(b, &layer.name("attn_sconv"), x)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let x = if self.config.sparse[layer.index] { self.experts(b, layer, x) } else { self.dense(b, layer, x) };
        self.conv(b, &layer.name("mlp_sconv"), x)
    }
}

impl Inkling<'_> {
    fn dense(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let x = b.mlp(&layer.name("mlp"), x, Mlp { projections: self.names.dense, ..self.config.dense });
        let global_scale = b.table(layer.name("mlp.global_scale"), &[1]);
        b.scale(x, Factor::Learned(global_scale))
    }

    fn experts(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let InklingConfig { routed, chosen, shared, route_scale: scale, expert, .. } = *self.config;
        let bias = b.table(layer.name(self.names.router_bias), &[routed]);
        let learned_scale = b.table(layer.name("mlp.gate.global_scale"), &[1]);
        let route = Route { chosen, shared, scoring: Scoring::Sigmoid { bias, scale, learned_scale } };
        let inputs = [x, b.route(&layer.name("mlp.gate"), x, routed, route, None)];
        let [mlp, sink] = [self.names.routed, self.names.shared].map(|projections| Mlp { projections, ..expert });
        let out = b.experts(&layer.name("mlp.experts"), inputs, mlp, routed, 0..chosen);
        let sink_out = b.experts(&layer.name("mlp.shared_experts"), inputs, sink, shared, chosen..chosen + shared);
        b.add(out, sink_out)
    }

    fn conv(&self, b: &mut Builder, name: &str, x: TensorId) -> TensorId {
        let channels = (format!("{name}.{}", self.names.taps), Span::even(self.config.stack.hidden));
        b.conv(x, Span::replicated(0), &[channels], self.config.taps)
    }
}

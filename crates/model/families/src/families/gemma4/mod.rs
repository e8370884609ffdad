//! Gemma 4's text model. Its global layers have larger heads than its local ones, and its last layers may read the
//! caches of earlier ones. The small models give each layer an embedding of its own, and one has experts too.

mod config;

use plimsoll_graph::{Attention, Experts, Factor, Form, KvSource, Norm, Op, Part, Span, TensorId, Weight};

pub(crate) use self::config::Gemma4Config;
use crate::blocks::Builder;
use crate::config::ModelConfig;
use crate::decoder::Moe;
use crate::stack::{Layer, LayerBlocks, Stack};
use crate::towers::VISION_TOWER;
use crate::{CheckpointHints, Error, Model};

pub(crate) struct Gemma4<'a> {
    config: &'a Gemma4Config,
    per_layer_inputs: Option<PerLayerInputs>,
}

#[derive(Clone, Copy)]
struct PerLayerInputs {
    width: usize,
    tokens: usize,
    embedded: TensorId,
    norm: Norm,
}

pub(super) fn text(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    Ok(build(&Gemma4Config::read(config, hints, config.flag("tie_word_embeddings", true)?, "model")?, hints))
}

pub(super) fn multimodal(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let (text, tied) = (config.section("text_config")?, config.flag("tie_word_embeddings", true)?);
    let mut model = build(&Gemma4Config::read(&text, hints, tied, "model.language_model")?, hints);
    if config.object("vision_config")?.is_some() {
        model = model.without(VISION_TOWER, &["model.vision_tower.", "model.embed_vision.", "model.vision_embedder."]);
    }
    if config.object("audio_config")?.is_some() {
        model = model.without("audio tower", &["model.audio_tower.", "model.embed_audio."]);
    }
    Ok(model)
}

fn build(config: &Gemma4Config, hints: CheckpointHints) -> Model {
    let mut model = config.stack.build(Gemma4::new(config), config.context, hints);
    // The published checkpoints have these even where nothing reads them.
    for layer in config.first_sharing..config.stack.layers {
        model.skipped_modules.extend(["self_attn.k_", "self_attn.v_"].map(|start| config.stack.name(layer, start)));
    }
    model
}

impl<'a> Gemma4<'a> {
    pub fn new(config: &'a Gemma4Config) -> Self {
        Self { config, per_layer_inputs: None }
    }
}

impl LayerBlocks for Gemma4<'_> {
    fn before_layers(&mut self, b: &mut Builder, embedded: TensorId) -> TensorId {
        let Stack { names, hidden, .. } = self.config.stack;
        if let Some([width, tokens]) = self.config.per_layer_inputs {
            // Its input is to be divided by the root of the hidden width, which is the same as this larger epsilon.
            let norm = b.norm_of(&format!("{}.per_layer_projection_norm", names.body), width);
            let norm = Norm { eps: norm.eps * hidden as f32, ..norm };
            self.per_layer_inputs = Some(PerLayerInputs { width, tokens, embedded, norm });
        }
        embedded
    }

    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let (block, kind) = (layer.name("self_attn"), usize::from(self.config.local[layer.index]));
        let op = self.config.attention[kind];
        let (source, norms) = match layer.index >= self.config.first_sharing {
            true => (KvSource::Earlier, [b.norm_of(&format!("{block}.q_norm"), op.head_dim); 2]),
            false => (op.source, b.head_norms(&block, op.head_dim)),
        };
        let op = Attention { source, norms: Some(norms), ..op };
        let x = b.attention(&block, x, layer.angles[kind], op, self.config.attention_stored);
        b.norm(&layer.name("post_attention_layernorm"), x)
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let mlp = self.config.mlp[usize::from(layer.index >= self.config.first_sharing)];
        let mut x = b.mlp(&layer.name("mlp"), x, mlp);
        if let Some(moe) = self.config.experts {
            let dense = b.norm(&layer.name("post_feedforward_layernorm_1"), x);
            let routed = experts(b, layer, moe);
            let routed = b.norm(&layer.name("post_feedforward_layernorm_2"), routed);
            x = b.add(dense, routed);
        }
        b.norm(&layer.name("post_feedforward_layernorm"), x)
    }

    fn end_layer(&self, b: &mut Builder, layer: &Layer) -> TensorId {
        let mut h = layer.residual;
        if let Some(inputs) = self.per_layer_inputs {
            let gates = b.module(&layer.name("per_layer_input_gate"), h, Span::replicated(inputs.width), false);
            let both = [gates, inputs.build(b, layer)];
            let x = b.graph.push(layer.name("per_layer_input.gated"), Op::Gate(self.config.mlp[0].activation), &both);
            let x = b.module(&layer.name("per_layer_projection"), x, Span::replicated(layer.stack.hidden), false);
            let x = b.norm(&layer.name("post_per_layer_input_norm"), x);
            h = b.add(h, x);
        }
        let scalar = b.table(layer.name("layer_scalar"), &[1]);
        b.scale(h, Factor::Learned(scalar))
    }
}

/// The router and the experts each normalise the hidden state for themselves.
fn experts(b: &mut Builder, layer: &Layer, moe: Moe) -> TensorId {
    let (hidden, name) = (layer.stack.hidden, layer.name(moe.experts_name));
    let weight = b.graph.weight(Weight::vector([(layer.name("router.scale"), Span::replicated(hidden))]));
    let norm = Norm { weight, eps: layer.stack.eps as f32, offset: 0.0 };
    let x = b.graph.push(layer.name("router.norm"), Op::Norm(norm), &[layer.residual]);
    let x = b.scale(x, Factor::Constant((hidden as f32).sqrt().recip()));
    let route = b.route(&layer.name(moe.router_name), x, moe.count, moe.route, None);
    let x = b.norm(&layer.name("pre_feedforward_layernorm_2"), layer.residual);
    let scales = Some(b.table(layer.name("router.per_expert_scale"), &[moe.count]));
    let op = Experts { scales, ..b.experts_of(&name, moe.mlp, moe.count, 0..moe.route.chosen) };
    b.graph.push(name, Op::Experts(op), &[x, route])
}

impl PerLayerInputs {
    /// Two tensors have a slice for each layer. Each layer reads only its own, so no activation holds them all.
    fn build(self, b: &mut Builder, layer: &Layer) -> TensorId {
        let Self { width, tokens, embedded, norm } = self;
        let (&Stack { vocab, hidden, layers, names, .. }, name) = (layer.stack, layer.name("per_layer_input"));
        let (all, first, slice) = (layers * width, layer.index * width, Span::replicated(width));
        let part =
            Part::new(format!("{}.embed_tokens_per_layer.weight", names.body), vec![tokens, all], Span::even(vocab));
        let table = b.graph.weight(Weight::new(Form::Matrix, vec![part], Span { start: first, ..slice }));
        let own = b.graph.push(format!("{name}.embedding"), Op::Embed { table }, &[]);
        let own = b.scale(own, Factor::Constant((width as f32).sqrt()));
        let part = Part::new(format!("{}.per_layer_model_projection.weight", names.body), vec![all, hidden], slice);
        let weight = Weight::new(Form::Matrix, vec![Part { first_row: first, ..part }], Span::replicated(hidden));
        let x = b.linear(format!("{name}.projected"), embedded, weight, None);
        let x = b.graph.push(format!("{name}.norm"), Op::Norm(norm), &[x]);
        let sum = b.add(own, x);
        b.scale(sum, Factor::Constant(std::f32::consts::FRAC_1_SQRT_2))
    }
}

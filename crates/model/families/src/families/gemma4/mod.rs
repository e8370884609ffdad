//! Gemma 4's text model. Its global layers have larger heads than its local ones, and its last layers may read the
//! caches of earlier ones. The small models give each layer an embedding of its own, and one has experts too.

mod sizes;

use plimsoll_graph::{Attention, Experts, Factor, Form, Norm, Op, Part, Source, Span, TensorId, Weight};

use self::sizes::Sizes;
use crate::blocks::Builder;
use crate::config::Config;
use crate::decoder::Moe;
use crate::{Error, Hints, Model};

pub(super) fn text(config: &Config, _: Hints) -> Result<Model, Error> {
    Ok(build(&Sizes::read(config)?, config.flag("tie_word_embeddings", true)?, "model"))
}

pub(super) fn multimodal(config: &Config, _: Hints) -> Result<Model, Error> {
    let sizes = Sizes::read(&config.section("text_config")?)?;
    let mut model = build(&sizes, config.flag("tie_word_embeddings", true)?, "model.language_model");
    if config.has("vision_config") {
        model = model.without("vision tower", &["model.vision_tower.", "model.embed_vision."]);
    }
    if config.has("audio_config") {
        model = model.without("audio tower", &["model.audio_tower.", "model.embed_audio."]);
    }
    Ok(model)
}

fn build(sizes: &Sizes, tied: bool, body: &str) -> Model {
    let mut b = Builder::new(sizes.vocab, sizes.hidden, sizes.eps);
    let embedding = b.token_table(&format!("{body}.embed_tokens"), sizes.vocab);
    let angles = [(0, "global_rope_angles"), (1, "local_rope_angles")]
        .map(|(kind, name)| b.angles(name, sizes.positions[kind].rope.clone()));
    let x = b.embed(embedding);
    let embedded = b.scale(x, Factor::Constant((sizes.hidden as f32).sqrt()));
    let own_inputs = sizes.own_inputs.map(|[width, tokens]| {
        // Its input is to be divided by the root of the hidden width, which is the same as this larger epsilon.
        let norm = b.norm_of(&format!("{body}.per_layer_projection_norm"), width);
        OwnInputs { width, tokens, embedded, norm: Norm { eps: norm.eps * sizes.hidden as f32, ..norm } }
    });
    let mut h = embedded;
    for index in 0..sizes.local.len() {
        h = Layer { b: &mut b, sizes, body, index }.build(h, angles, own_inputs);
    }
    let h = b.norm(&format!("{body}.norm"), h);
    let head = if tied { embedding } else { b.token_table("lm_head", sizes.vocab) };
    let mut model = Model::new(b.capped_head(head, h, sizes.cap), sizes.positions[0].max_context);
    // The published checkpoints have these even where nothing reads them.
    for layer in sizes.first_sharing..sizes.local.len() {
        model.skipped_modules.extend(["k_", "v_"].map(|start| format!("{body}.layers.{layer}.self_attn.{start}")));
    }
    model
}

#[derive(Clone, Copy)]
struct OwnInputs {
    width: usize,
    tokens: usize,
    embedded: TensorId,
    norm: Norm,
}

struct Layer<'a> {
    b: &'a mut Builder,
    sizes: &'a Sizes,
    body: &'a str,
    index: usize,
}

impl Layer<'_> {
    fn build(&mut self, h: TensorId, angles: [TensorId; 2], own_inputs: Option<OwnInputs>) -> TensorId {
        let x = self.norm("input_layernorm", h);
        let x = self.attention(x, angles);
        let h = self.add("post_attention_layernorm", h, x);
        let x = self.norm("pre_feedforward_layernorm", h);
        let mut x = self.b.mlp(&self.name("mlp"), x, self.sizes.mlp[usize::from(self.shares())]);
        if let Some(moe) = self.sizes.experts {
            let (dense, routed) = (self.norm("post_feedforward_layernorm_1", x), self.experts(h, moe));
            x = self.add("post_feedforward_layernorm_2", dense, routed);
        }
        let mut h = self.add("post_feedforward_layernorm", h, x);
        if let Some(inputs) = own_inputs {
            let gates = self.b.module(&self.name("per_layer_input_gate"), h, Span::replicated(inputs.width), false);
            let both = [gates, self.own_input(inputs)];
            let x = self.b.graph.push(self.name("own_input.gated"), Op::Gate(self.sizes.mlp[0].activation), &both);
            let x = self.b.module(&self.name("per_layer_projection"), x, Span::replicated(self.sizes.hidden), false);
            h = self.add("post_per_layer_input_norm", h, x);
        }
        let scalar = self.b.table(self.name("layer_scalar"), &[1]);
        self.b.scale(h, Factor::Learned(scalar))
    }

    fn attention(&mut self, x: TensorId, angles: [TensorId; 2]) -> TensorId {
        let (block, kind) = (self.name("self_attn"), usize::from(self.sizes.local[self.index]));
        let op = self.sizes.attention[kind];
        let (source, norms) = match self.shares() {
            true => (Source::Earlier, [self.b.norm_of(&format!("{block}.q_norm"), op.head_dim); 2]),
            false => (op.source, self.b.head_norms(&block, op.head_dim)),
        };
        let op = Attention { source, norms: Some(norms), ..op };
        self.b.attention(&block, x, angles[kind], op, self.sizes.attention_stored)
    }

    fn experts(&mut self, h: TensorId, moe: Moe) -> TensorId {
        let (hidden, name) = (self.sizes.hidden, self.name(moe.experts_name));
        let weight = self.b.graph.weight(Weight::vector([(self.name("router.scale"), Span::replicated(hidden))]));
        let norm = Norm { weight, eps: self.sizes.eps as f32, offset: 0.0 };
        let x = self.b.graph.push(self.name("router.norm"), Op::Norm(norm), &[h]);
        let x = self.b.scale(x, Factor::Constant((hidden as f32).sqrt().recip()));
        let route = self.b.route(&self.name(moe.router_name), x, moe.count, moe.route);
        let x = self.norm("pre_feedforward_layernorm_2", h);
        let scales = Some(self.b.table(self.name("router.per_expert_scale"), &[moe.count]));
        let op = Experts { scales, ..self.b.experts_of(&name, moe.mlp, moe.count, 0..moe.route.chosen) };
        self.b.graph.push(name, Op::Experts(op), &[x, route])
    }

    /// Two tensors have a slice for each layer. Each layer reads only its own, so no activation holds them all.
    fn own_input(&mut self, OwnInputs { width, tokens, embedded, norm }: OwnInputs) -> TensorId {
        let (&Sizes { vocab, hidden, .. }, name) = (self.sizes, self.name("own_input"));
        let (all, first, slice) = (self.sizes.local.len() * width, self.index * width, Span::replicated(width));
        let part =
            Part::new(format!("{}.embed_tokens_per_layer.weight", self.body), vec![tokens, all], Span::even(vocab));
        let table = self.b.graph.weight(Weight::new(Form::Matrix, vec![part], Span { start: first, ..slice }));
        let own = self.b.graph.push(format!("{name}.embedding"), Op::Embed { table }, &[]);
        let own = self.b.scale(own, Factor::Constant((width as f32).sqrt()));
        let part = Part::new(format!("{}.per_layer_model_projection.weight", self.body), vec![all, hidden], slice);
        let weight = Weight::new(Form::Matrix, vec![Part { first_row: first, ..part }], Span::replicated(hidden));
        let x = self.b.linear(format!("{name}.projected"), embedded, weight, None);
        let x = self.b.graph.push(format!("{name}.norm"), Op::Norm(norm), &[x]);
        let sum = self.b.add(own, x);
        self.b.scale(sum, Factor::Constant(std::f32::consts::FRAC_1_SQRT_2))
    }

    /// Adds `x`, through the norm of this name.
    fn add(&mut self, norm: &str, to: TensorId, x: TensorId) -> TensorId {
        let x = self.norm(norm, x);
        self.b.add(to, x)
    }

    fn norm(&mut self, name: &str, x: TensorId) -> TensorId {
        self.b.norm(&self.name(name), x)
    }

    fn shares(&self) -> bool {
        self.index >= self.sizes.first_sharing
    }

    fn name(&self, part: &str) -> String {
        format!("{}.layers.{}.{part}", self.body, self.index)
    }
}

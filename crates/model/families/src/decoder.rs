//! The decoder that most families are a variation of: a family reads one, changes what differs, and builds it.

use plimsoll_graph::{Activation, Attention, Factor, Heads, Route, Scoring, TensorId};

use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::{Config, most};
use crate::rope::{self, Positions};
use crate::{Error, Hints, Model};

/// A family's values in transformers, for keys that a config leaves out.
#[derive(Clone, Copy)]
pub(crate) struct Defaults {
    pub vocab: usize,
    pub hidden: usize,
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    /// `None` is one for each query head.
    pub kv_heads: Option<usize>,
    /// `None` divides the hidden width among the heads.
    pub head_dim: Option<usize>,
    pub eps: f64,
    pub theta: f64,
    pub max_positions: usize,
}

pub(crate) struct Decoder {
    pub vocab: usize,
    pub hidden: usize,
    pub eps: f64,
    pub tied: bool,
    pub positions: Positions,
    pub attention: Attention,
    pub attention_stored: Projections,
    pub head_norms: bool,
    pub mlp: Mlp,
    /// For each layer.
    pub windows: Vec<Option<usize>>,
    pub experts: Vec<Option<Moe>>,
    /// Of the embedding, of each block's output, and of the logits.
    pub multipliers: [f32; 3],
}

/// Routed experts in place of a layer's MLP.
#[derive(Clone, Copy)]
pub(crate) struct Moe {
    pub count: usize,
    pub route: Route,
    pub mlp: Mlp,
    /// Inside a layer.
    pub router_name: &'static str,
    pub experts_name: &'static str,
}

impl Decoder {
    /// With full attention and a plain MLP in every layer.
    pub fn read(config: &Config, defaults: Defaults, rope: rope::Options) -> Result<Self, Error> {
        let hidden = config.size("hidden_size", defaults.hidden, most::HIDDEN)?;
        let layers = config.size("num_hidden_layers", defaults.layers, most::LAYERS)?;
        let attention = read_attention(config, "", hidden, defaults)?;
        let width = config.size("intermediate_size", defaults.width, most::WIDTH)?;
        Ok(Self {
            vocab: config.size("vocab_size", defaults.vocab, most::VOCAB)?,
            hidden,
            eps: config.positive("rms_norm_eps", defaults.eps)?,
            tied: config.flag("tie_word_embeddings", false)?,
            positions: rope::read(config, attention.head_dim, defaults, rope)?,
            attention,
            attention_stored: Projections::ATTENTION,
            head_norms: false,
            mlp: Mlp {
                projections: Projections::MLP,
                width,
                activation: read_activation(config, "hidden_act", "silu")?,
            },
            windows: vec![None; layers],
            experts: vec![None; layers],
            multipliers: [1.0; 3],
        })
    }

    /// Gives `window` to the layers that `layer_types` calls sliding, or without that key to those from `first` on.
    pub fn slide(&mut self, config: &Config, window: Option<usize>, first: usize) -> Result<(), Error> {
        let layers = self.windows.len();
        let sliding = config.layer_kinds("layer_types", layers, ["full_attention", "sliding_attention"])?;
        // A window that holds the longest context is no window.
        let window = window.filter(|&window| window < self.positions.max_context);
        for (layer, slot) in self.windows.iter_mut().enumerate() {
            *slot = window.filter(|_| sliding.as_ref().map_or(layer >= first, |sliding| sliding[layer]));
        }
        Ok(())
    }

    pub fn build(self) -> Model {
        let [embedding_scale, block_scale, logits_scale] = self.multipliers.map(Factor::Constant);
        let mut b = Builder::new(self.vocab, self.hidden, self.eps);
        let embedding = b.token_table("model.embed_tokens", self.vocab);
        let angles = b.angles("rope_angles", self.positions.rope.clone());
        let x = b.embed(embedding);
        let mut h = b.scale(x, embedding_scale);
        for (index, (&window, &moe)) in self.windows.iter().zip(&self.experts).enumerate() {
            let name = |part: &str| format!("model.layers.{index}.{part}");
            let x = b.norm(&name("input_layernorm"), h);
            let norms = self.head_norms.then(|| b.head_norms(&name("self_attn"), self.attention.head_dim));
            let attention = Attention { window, norms, ..self.attention };
            let x = b.attention(&name("self_attn"), x, angles, attention, self.attention_stored);
            let x = b.scale(x, block_scale);
            h = b.add(h, x);
            let x = b.norm(&name("post_attention_layernorm"), h);
            let x = match moe {
                Some(moe) => moe.build(&mut b, name, x),
                None => b.mlp(&name("mlp"), x, self.mlp),
            };
            let x = b.scale(x, block_scale);
            h = b.add(h, x);
        }
        let h = b.norm("model.norm", h);
        let h = b.scale(h, logits_scale);
        let head = if self.tied { embedding } else { b.token_table("lm_head", self.vocab) };
        Model::new(b.head(head, h), self.positions.max_context)
    }
}

impl Moe {
    /// How transformers keeps experts in memory, and saves them when asked not to restore the published layout.
    pub const FUSED: Projections = Projections::new(Stored::Stacked("gate_up_proj"), "down_proj");

    /// A softmax router. `defaults` are the counts of all experts and of those chosen.
    pub fn read(config: &Config, defaults: [usize; 2], mlp: Mlp, renormalise: bool) -> Result<Self, Error> {
        let key = if config.has("num_experts") { "num_experts" } else { "num_local_experts" };
        let count = config.size(key, defaults[0], most::EXPERTS)?;
        let chosen = read_chosen(config, defaults[1], count)?;
        let route = Route { chosen, shared: 0, scoring: Scoring::Softmax { renormalise } };
        Ok(Self { count, route, mlp, router_name: "mlp.gate", experts_name: "mlp.experts" })
    }

    /// The fused layout under these names, if that is what the checkpoint has.
    pub fn or_fused(self, hints: Hints, layers: usize, router_name: &'static str, experts_name: &'static str) -> Self {
        let fused = (0..layers).any(|layer| (hints.has)(&format!("model.layers.{layer}.{experts_name}.gate_up_proj")));
        if fused {
            Self { mlp: Mlp { projections: Self::FUSED, ..self.mlp }, router_name, experts_name, ..self }
        } else {
            self
        }
    }

    pub fn build(self, b: &mut Builder, name: impl Fn(&str) -> String, x: TensorId) -> TensorId {
        let route = b.route(&name(self.router_name), x, self.count, self.route);
        b.experts(&name(self.experts_name), [x, route], self.mlp, self.count, 0..self.route.chosen)
    }
}

/// Reads the head counts and the head's size, from keys that start with `prefix`.
pub(crate) fn read_attention(
    config: &Config,
    prefix: &str,
    hidden: usize,
    defaults: Defaults,
) -> Result<Attention, Error> {
    let [queries_key, kv_key, dim_key] =
        ["num_attention_heads", "num_key_value_heads", "head_dim"].map(|key| format!("{prefix}{key}"));
    let queries = config.size(&queries_key, defaults.heads, most::HEADS)?;
    let kv = config.nullable_size(&kv_key, defaults.kv_heads, most::HEADS)?.unwrap_or(queries);
    if !queries.is_multiple_of(kv) {
        return Err(config.invalid(&kv_key, &format!("a divisor of the {queries} attention heads")));
    }
    let head_dim = config.size(&dim_key, defaults.head_dim.unwrap_or(hidden / queries), most::HEAD_DIM)?;
    if head_dim % 2 == 1 || !(2..=most::HEAD_DIM).contains(&head_dim) {
        let expected = format!("an even number from 2 to {} (it works out as {head_dim})", most::HEAD_DIM);
        return Err(config.invalid(&dim_key, &expected));
    }
    Ok(Attention::new(Heads { queries, kv }, head_dim))
}

pub(crate) fn read_activation(config: &Config, key: &str, default: &str) -> Result<Activation, Error> {
    match config.text(key)?.unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_new" => Ok(Activation::GeluTanh),
        _ => Err(config.unsupported(key, "the activations that work are silu and gelu_pytorch_tanh")),
    }
}

/// How many of the `count` routed experts a token takes.
pub(crate) fn read_chosen(config: &Config, default: usize, count: usize) -> Result<usize, Error> {
    let chosen = config.size("num_experts_per_tok", default, most::PICKS)?;
    if chosen > count {
        return Err(config.invalid("num_experts_per_tok", &format!("at most the {count} experts")));
    }
    Ok(chosen)
}

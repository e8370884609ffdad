//! The decoder that most families are a variation of: a family reads one, changes what differs, and builds it.

use plimsoll_graph::{Activation, Attention, Factor, Heads, Route, Scoring, TensorId};

use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::rope::{self, Positions};
use crate::stack::{ContextLimits, Defaults, Layer, LayerBlocks, Stack};
use crate::{CheckpointHints, Error, Model};

pub(crate) struct Decoder {
    pub stack: Stack,
    pub context: ContextLimits,
    pub attention: Attention,
    pub attention_stored: Projections,
    pub head_norms: bool,
    pub mlp: Mlp,
    /// For each layer.
    pub windows: Vec<Option<usize>>,
    pub rotates: Vec<bool>,
    pub experts: Vec<Option<Moe>>,
    /// Of each block's output.
    pub residual_scale: f32,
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
    pub fn read(config: &ModelConfig, defaults: Defaults, rope: rope::RopeOptions) -> Result<Self, Error> {
        let stack = Stack::read(config, defaults, config.flag("tie_word_embeddings", false)?)?;
        let attention = read_attention(config, "", stack.hidden, defaults)?;
        let Positions { rope, context } = rope::read(config, attention.head_dim, defaults, rope)?;
        Ok(Self {
            context,
            attention,
            attention_stored: Projections::ATTENTION,
            head_norms: false,
            mlp: read_mlp(config, defaults, "hidden_act", "silu")?,
            windows: vec![None; stack.layers],
            rotates: vec![true; stack.layers],
            experts: vec![None; stack.layers],
            residual_scale: 1.0,
            stack: Stack { ropes: vec![("rope_angles", rope)], ..stack },
        })
    }

    /// Gives `window` to the layers that `slides` picks.
    pub fn slide(&mut self, window: Option<usize>, hints: CheckpointHints, slides: impl Fn(usize) -> bool) {
        // A window that holds the longest context is no window.
        let window = window.filter(|&window| window < self.context.max.max(hints.context));
        for (layer, slot) in self.windows.iter_mut().enumerate() {
            *slot = window.filter(|_| slides(layer));
        }
    }

    pub fn build(&self, hints: CheckpointHints) -> Model {
        self.stack.build(self, self.context, hints)
    }
}

impl LayerBlocks for &Decoder {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let block = layer.name("self_attn");
        let norms = self.head_norms.then(|| b.head_norms(&block, self.attention.head_dim));
        let op = Attention { window: self.windows[layer.index], norms, ..self.attention };
        let angles = self.rotates[layer.index].then(|| layer.angles[0]);
        let x = b.attention(&block, x, angles, op, self.attention_stored);
        b.scale(x, Factor::Constant(self.residual_scale))
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let x = match self.experts[layer.index] {
            Some(moe) => moe.build(b, layer, x),
            None => b.mlp(&layer.name("mlp"), x, self.mlp),
        };
        b.scale(x, Factor::Constant(self.residual_scale))
    }
}

impl Moe {
    /// How transformers keeps experts in memory, and saves them when asked not to restore the published layout.
    pub const FUSED: Projections = Projections::new(Stored::Stacked("gate_up_proj"), "down_proj");

    /// How most checkpoints are published, with tensors for each expert.
    pub const APART: Projections =
        Projections::new(Stored::Apart(&["*.gate_proj.weight", "*.up_proj.weight"]), "*.down_proj.weight");

    /// Whichever of those two the checkpoint has, for the experts of this name in a layer.
    pub fn layout(stack: &Stack, hints: CheckpointHints, experts_name: &str) -> Projections {
        if stack.has(hints, &format!("{experts_name}.gate_up_proj")) { Self::FUSED } else { Self::APART }
    }

    /// A softmax router. `defaults` are the counts of all experts and of those chosen.
    pub fn read(config: &ModelConfig, defaults: [usize; 2], mlp: Mlp, renormalise: bool) -> Result<Self, Error> {
        Self::read_counted(config, ["num_experts", "num_local_experts"], defaults, mlp, renormalise)
    }

    /// The same, where the key that counts the experts has these two names.
    pub fn read_counted(
        config: &ModelConfig,
        count_keys: [&str; 2],
        defaults: [usize; 2],
        mlp: Mlp,
        renormalise: bool,
    ) -> Result<Self, Error> {
        let count = config.size(config.spelling(count_keys), defaults[0], most::EXPERTS)?;
        let chosen = read_chosen(config, defaults[1], count)?;
        let route = Route { chosen, shared: 0, scoring: Scoring::Softmax { renormalise } };
        Ok(Self { count, route, mlp, router_name: "mlp.gate", experts_name: "mlp.experts" })
    }

    /// The fused layout under these names, if that is what the checkpoint has.
    pub fn or_fused(
        self,
        stack: &Stack,
        hints: CheckpointHints,
        router_name: &'static str,
        experts_name: &'static str,
    ) -> Self {
        if stack.has(hints, &format!("{experts_name}.gate_up_proj")) {
            Self { mlp: Mlp { projections: Self::FUSED, ..self.mlp }, router_name, experts_name, ..self }
        } else {
            self
        }
    }

    pub fn build(self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        let route = b.route(&layer.name(self.router_name), x, self.count, self.route, None);
        b.experts(&layer.name(self.experts_name), [x, route], self.mlp, self.count, 0..self.route.chosen)
    }
}

/// Reads the head counts and the head's size, from keys that start with `prefix`.
pub(crate) fn read_attention(
    config: &ModelConfig,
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
    let head_dim = config.nullable_size(&dim_key, defaults.head_dim, most::HEAD_DIM)?.unwrap_or(hidden / queries);
    if head_dim % 2 == 1 || !(2..=most::HEAD_DIM).contains(&head_dim) {
        let expected = format!("an even number from 2 to {} (it works out as {head_dim})", most::HEAD_DIM);
        return Err(config.invalid(&dim_key, &expected));
    }
    Ok(Attention::new(Heads { queries, kv }, head_dim))
}

/// For each layer, whether `layer_types` gives it a window. `None` without that key.
pub(crate) fn read_sliding(config: &ModelConfig, layers: usize) -> Result<Option<Vec<bool>>, Error> {
    config.layer_kinds("layer_types", layers, ["full_attention", "sliding_attention"])
}

/// A layer's plain MLP. `key` names its activation.
pub(crate) fn read_mlp(config: &ModelConfig, defaults: Defaults, key: &str, default: &str) -> Result<Mlp, Error> {
    let width = config.size("intermediate_size", defaults.width, most::WIDTH)?;
    Ok(Mlp { projections: Projections::MLP, width, activation: read_activation(config, key, default)? })
}

pub(crate) fn read_activation(config: &ModelConfig, key: &str, default: &str) -> Result<Activation, Error> {
    match config.text(key)?.unwrap_or(default) {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu_pytorch_tanh" | "gelu_python_tanh" | "gelu_new" | "gelu_fast" | "gelu_accurate" => {
            Ok(Activation::GeluTanh)
        }
        _ => Err(config.unsupported(key, "the activations that work are silu and gelu_pytorch_tanh")),
    }
}

/// How many of the `count` routed experts a token takes.
pub(crate) fn read_chosen(config: &ModelConfig, default: usize, count: usize) -> Result<usize, Error> {
    let chosen = config.size("num_experts_per_tok", default, most::PICKS)?;
    if chosen > count {
        return Err(config.invalid("num_experts_per_tok", &format!("at most the {count} experts")));
    }
    Ok(chosen)
}

//! What a Gemma 4 config says.

use plimsoll_graph::{Attention, Heads, KvSource, Route, Scoring};
use serde_json::json;

use crate::blocks::{Mlp, Projections};
use crate::config::{ModelConfig, most};
use crate::decoder::{Moe, read_attention, read_mlp, read_sliding};
use crate::families::gemma3;
use crate::rope::{self, Positions};
use crate::stack::{ContextLimits, Defaults, Names, Stack};
use crate::{CheckpointHints, Error, MAX_CONTEXT};

const DEFAULTS: Defaults = Defaults {
    vocab: 262_144,
    hidden: 2304,
    width: 9216,
    layers: 30,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    eps: 1e-6,
    theta: 1e4,
    max_positions: 131_072,
};

pub(crate) struct Gemma4Config {
    pub stack: Stack,
    pub context: ContextLimits,
    /// For each layer.
    pub local: Vec<bool>,
    /// Of global layers, and of local ones.
    pub attention: [Attention; 2],
    pub attention_stored: Projections,
    /// From this layer on, keys and values are those of earlier layers.
    pub first_sharing: usize,
    /// Of the layers before that one, and of the others.
    pub mlp: [Mlp; 2],
    pub experts: Option<Moe>,
    /// The width of each layer's own embedding, and the rows of their table.
    pub per_layer_inputs: Option<[usize; 2]>,
}

impl Gemma4Config {
    pub fn read(config: &ModelConfig, hints: CheckpointHints, tied: bool, body: &'static str) -> Result<Self, Error> {
        let this = Self::read_keys(config, hints, tied, body)?;
        let (own, sharing) = this.local.split_at(this.first_sharing);
        if sharing.iter().any(|kind| !own.contains(kind)) {
            return Err(config.invalid("num_kv_shared_layers", "few enough to leave each kind a layer to share from"));
        }
        Ok(this)
    }

    /// All of an assistant's layers share the keys and values of the model that it drafts for.
    pub fn read_assistant(config: &ModelConfig, hints: CheckpointHints) -> Result<Self, Error> {
        Ok(Self { first_sharing: 0, ..Self::read_keys(config, hints, true, "model")? })
    }

    fn read_keys(config: &ModelConfig, hints: CheckpointHints, tied: bool, body: &'static str) -> Result<Self, Error> {
        config.require_text(
            "use_bidirectional_attention",
            "vision",
            "this family's text attends only to earlier tokens",
        )?;
        // The 12B model's type has other defaults, and neither experts nor embeddings for each layer.
        let is_unified = config.text("model_type")? == Some("gemma4_unified_text");
        let mut stack = Stack { names: Names { body, ..gemma3::NAMES }, ..Stack::read(config, DEFAULTS, tied)? };
        let Stack { vocab, hidden, layers, eps, .. } = stack;
        let mut local = read_sliding(config, layers)?.unwrap_or_else(|| (1..=layers).map(|it| it % 6 > 0).collect());
        local[layers - 1] = false;
        let first_sharing = layers.saturating_sub(config.index("num_kv_shared_layers", 0)?);
        let usual =
            Attention { scale: 1.0, value_norm: Some(eps as f32), ..read_attention(config, "", hidden, DEFAULTS)? };
        let attention = read_kinds(config, usual, &local, if is_unified { 1024 } else { 512 })?;
        let mlp = read_mlp(config, DEFAULTS, "hidden_activation", "gelu_pytorch_tanh")?;
        let [global_positions, local_positions] = read_positions(
            config,
            attention,
            Defaults { max_positions: DEFAULTS.max_positions << u8::from(is_unified), ..DEFAULTS },
        )?;
        stack.ropes = vec![("global_rope_angles", global_positions.rope), ("local_rope_angles", local_positions.rope)];
        stack.embedding_scale = (hidden as f32).sqrt();
        stack.logits_cap = config.optional_positive("final_logit_softcapping")?.map(|cap| cap as f32);
        let expert = Mlp { projections: Moe::layout(&stack, hints, "experts"), ..mlp };
        Ok(Self {
            stack,
            context: global_positions.context,
            local,
            attention,
            attention_stored: Projections::ATTENTION.biased(config.flag("attention_bias", false)?),
            first_sharing,
            mlp: [mlp, Mlp { width: mlp.width << u8::from(config.flag("use_double_wide_mlp", false)?), ..mlp }],
            experts: config.flag("enable_moe_block", false)?.then(|| read_experts(config, expert)).transpose()?,
            per_layer_inputs: read_per_layer_inputs(config, vocab, (!is_unified).then_some(256))?,
        })
    }
}

/// The published configs have keys for the global layers' heads, and transformers saves them layer by layer.
fn read_kinds(config: &ModelConfig, usual: Attention, local: &[bool], window: usize) -> Result<[Attention; 2], Error> {
    let keys_are_values = config.flag("attention_k_eq_v", false)?;
    let [global, sliding] = match config.sets("per_layer_config") {
        true => read_by_layer(config, &config.section("per_layer_config")?, usual, local)?,
        false => {
            let kv_key = keys_are_values.then_some("num_global_key_value_heads");
            [resized(config, Attention { head_dim: 512, ..usual }, "global_head_dim", kv_key)?, usual]
        }
    };
    let source = if keys_are_values { KvSource::Keys } else { KvSource::Apart };
    let window = Some(config.size("sliding_window", window, MAX_CONTEXT)?);
    Ok([Attention { source, ..global }, Attention { window, ..sliding }])
}

fn read_by_layer(
    config: &ModelConfig,
    layers: &ModelConfig,
    usual: Attention,
    local: &[bool],
) -> Result<[Attention; 2], Error> {
    const KEYS: [&str; 2] = ["head_dim", "num_key_value_heads"];
    let mut each = vec![usual; local.len()];
    for key in layers.keys() {
        let (own, slot) = (layers.section(key)?, key.parse().ok().and_then(|layer: usize| each.get_mut(layer)));
        if let Some(other) = own.keys().find(|key| !KEYS.contains(key)) {
            return Err(own.unsupported(other, "only head_dim and num_key_value_heads may differ by layer"));
        }
        *slot.ok_or_else(|| config.invalid("per_layer_config", "keyed by the layers' numbers"))? =
            resized(&own, usual, KEYS[0], Some(KEYS[1]))?;
    }
    let kinds = [false, true].map(|kind| local.iter().position(|&it| it == kind).map_or(usual, |layer| each[layer]));
    if each.iter().zip(local).any(|(&own, &kind)| own != kinds[usize::from(kind)]) {
        return Err(config.unsupported("per_layer_config", "layers of one kind must have the same heads"));
    }
    Ok(kinds)
}

fn resized(config: &ModelConfig, usual: Attention, dim_key: &str, kv_key: Option<&str>) -> Result<Attention, Error> {
    let (Heads { queries, mut kv }, head_dim) = (usual.heads, config.size(dim_key, usual.head_dim, most::HEAD_DIM)?);
    if head_dim % 2 == 1 {
        return Err(config.invalid(dim_key, "an even number"));
    }
    if let Some(key) = kv_key {
        kv = config.size(key, kv, most::HEADS)?;
        if !queries.is_multiple_of(kv) {
            return Err(config.invalid(key, &format!("a divisor of the {queries} attention heads")));
        }
    }
    Ok(Attention { heads: Heads { queries, kv }, head_dim, ..usual })
}

fn read_positions(
    config: &ModelConfig,
    [global, local]: [Attention; 2],
    defaults: Defaults,
) -> Result<[Positions; 2], Error> {
    config.refuse("rope_scaling", "Gemma 4 takes its rotations from rope_parameters")?;
    let usual =
        json!({"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}});
    let kinds = config.object("rope_parameters")?.unwrap_or(ModelConfig::new(&usual));
    let read = |kind, op: Attention| {
        rope::read_nested(config, vec![kinds.section(kind)?], "rope_theta", op.head_dim, defaults)
    };
    let positions = [read("full_attention", global)?, read("sliding_attention", local)?];
    rope::refuse_beside_kinds(&kinds)?;
    if !kinds.has("full_attention") {
        return Err(kinds.invalid("full_attention", "the global layers' parameters"));
    }
    Ok(positions)
}

fn read_experts(config: &ModelConfig, mlp: Mlp) -> Result<Moe, Error> {
    let size = |key, most| config.optional_size(key, most)?.ok_or_else(|| config.invalid(key, "a whole number"));
    let count = size("num_experts", most::EXPERTS)?;
    let chosen = size("top_k_experts", count.min(most::PICKS))?;
    Ok(Moe {
        count,
        route: Route { chosen, shared: 0, scoring: Scoring::Softmax { renormalise: true } },
        mlp: Mlp { width: size("moe_intermediate_size", most::WIDTH)?, ..mlp },
        router_name: "router.proj",
        experts_name: "experts",
    })
}

fn read_per_layer_inputs(
    config: &ModelConfig,
    vocab: usize,
    usual: Option<usize>,
) -> Result<Option<[usize; 2]>, Error> {
    const WIDTH: &str = "hidden_size_per_layer_input";
    const TOKENS: &str = "vocab_size_per_layer_input";
    if config.index(WIDTH, usual.unwrap_or(0))? == 0 {
        return Ok(None);
    }
    let tokens = config.size(TOKENS, DEFAULTS.vocab, most::VOCAB)?;
    if tokens < vocab {
        return Err(config.invalid(TOKENS, &format!("at least the {vocab} tokens of the vocabulary")));
    }
    Ok(config.nullable_size(WIDTH, usual, most::HIDDEN)?.map(|width| [width, tokens]))
}

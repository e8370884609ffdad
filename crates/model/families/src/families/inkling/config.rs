//! Inkling's config, in the release's spelling or that of transformers.

use plimsoll_graph::{Attention, LogScaling};

use crate::blocks::{Mlp, Projections};
use crate::config::{ModelConfig, most};
use crate::decoder::{read_activation, read_attention, read_chosen};
use crate::mtp::Mtp;
use crate::stack::{ContextLimits, Defaults, Names, Stack};
use crate::{Error, MAX_CONTEXT};

const DEFAULTS: Defaults = Defaults {
    vocab: 201_024,
    hidden: 6144,
    width: 24576,
    layers: 66,
    heads: 64,
    kv_heads: Some(8),
    head_dim: Some(128),
    eps: 1e-6,
    theta: 0.0,
    max_positions: 131_072,
};

/// The release's configs spell out switches that have only ever had one value.
const ALWAYS_ON: [&str; 6] =
    ["use_embed_norm", "use_global_scale", "use_gate_bias", "use_sconv", "shared_expert_sink", "norm_after_topk"];
const ALWAYS_OFF: [&str; 2] = ["q_bias", "o_bias"];
const CURE: &str = "no released Inkling is built that way";

pub(super) struct InklingConfig {
    pub stack: Stack,
    pub context: ContextLimits,
    pub taps: usize,
    /// For each layer, and then for the drafting one.
    pub local: Vec<bool>,
    pub sparse: Vec<bool>,
    /// Each with the count of distances that have a bias.
    pub local_attention: (Attention, usize),
    pub global_attention: (Attention, usize),
    /// Values for each query head that the bias is made from.
    pub relative: usize,
    pub dense: Mlp,
    pub expert: Mlp,
    pub routed: usize,
    pub chosen: usize,
    pub shared: usize,
    pub route_scale: f32,
}

impl InklingConfig {
    pub fn read(config: &ModelConfig, names: Names) -> Result<Self, Error> {
        check_switches(config)?;
        let stack = Stack::read(config, DEFAULTS, false)?;
        let routed = config.size(config.spelling(["num_local_experts", "n_routed_experts"]), 256, most::EXPERTS)?;
        let [local, sparse] = read_layers(config, stack.layers)?;
        let [local_attention, global_attention] = read_attentions(config, stack.hidden)?;
        // The two spellings give `intermediate_size` different meanings.
        let [dense_key, expert_key] = match config.has("dense_intermediate_size") {
            true => ["dense_intermediate_size", "intermediate_size"],
            false => ["intermediate_size", "moe_intermediate_size"],
        };
        let activation = read_activation(config, "hidden_act", "silu")?;
        let mlp = |width| Mlp { projections: Projections::MLP, width, activation };
        let context_key = config.spelling(["model_max_length", "max_position_embeddings"]);
        let max = config.size(context_key, DEFAULTS.max_positions, most::POSITIONS)?.min(MAX_CONTEXT);
        let divisor =
            config.positive(config.spelling(["embedding_multiplier", "logits_mup_width_multiplier"]), 24.0)?;
        let vocab = config.size("unpadded_vocab_size", stack.vocab, stack.vocab)?;
        Ok(Self {
            stack: Stack { vocab, names, logits_scale: (divisor as f32).recip(), ..stack },
            context: ContextLimits { max, short: None },
            taps: config.size(config.spelling(["sconv_kernel_size", "conv_kernel_size"]), 4, most::TAPS)?,
            local,
            sparse,
            local_attention,
            global_attention,
            relative: config.size("d_rel", 16, most::HEAD_DIM)?,
            dense: mlp(config.size(dense_key, DEFAULTS.width, most::WIDTH)?),
            expert: mlp(config.size(expert_key, 3072, most::WIDTH)?),
            routed,
            chosen: read_chosen(config, 6, routed)?,
            shared: config.size("n_shared_experts", 2, most::PICKS)?,
            route_scale: config.positive("route_scale", 8.0)? as f32,
        })
    }

    /// The release has these keys in a `section` of their own, and transformers saves them with the text model's.
    pub fn read_mtp(&mut self, text: &ModelConfig, section: &ModelConfig) -> Result<(), Error> {
        let (config, [count_key, local_key]) = match text.has("num_mtp_layers") {
            true => (text, ["num_mtp_layers", "mtp_local_layer_ids"]),
            false => (section, ["num_nextn_predict_layers", "local_layer_ids"]),
        };
        let (layers, name) = (config.index(count_key, 0)?, |part| format!("model.mtp.layers.0.{part}"));
        let mtp = Mtp {
            layers,
            embedding_norm: name("embed_norm"),
            hidden_norm: name("hidden_norm"),
            projection: name("input_proj"),
            is_hidden_first: text.flag("mtp_hidden_states_first", true)?,
            prefix: name("transformer_block."),
            final_norm: config.flag("chain_hidden_post_norm", false)?.then(|| "model.mtp.chain_norm".into()),
        };
        self.stack.mtp = (layers > 0).then_some(mtp);
        self.local.push(config.indices(local_key)?.is_some_and(|ids| ids.contains(&0)));
        self.sparse.push(false);
        Ok(())
    }
}

fn check_switches(config: &ModelConfig) -> Result<(), Error> {
    ALWAYS_ON.iter().try_for_each(|key| config.require(key, true, CURE))?;
    ALWAYS_OFF.iter().try_for_each(|key| config.require(key, false, CURE))?;
    config.require_text("gate_activation", "sigmoid", CURE)?;
    config.refuse("final_logit_softcapping", CURE)
}

/// Which layers are local, and which have experts.
fn read_layers(config: &ModelConfig, layers: usize) -> Result<[Vec<bool>; 2], Error> {
    let (ids, dense) = (config.indices("local_layer_ids")?, config.index("dense_mlp_idx", 0)?);
    let is_local = |layer: usize| ids.as_ref().map_or(layer % 6 != 5, |ids| ids.contains(&layer));
    let local = config.layer_kinds("layer_types", layers, ["hybrid", "hybrid_sliding"])?;
    let sparse = config.layer_kinds("mlp_layer_types", layers, ["dense", "sparse"])?;
    Ok([
        local.unwrap_or_else(|| (0..layers).map(is_local).collect()),
        sparse.unwrap_or_else(|| (0..layers).map(|layer| layer >= dense).collect()),
    ])
}

/// Local, then global. Both scale by the head's size, not by its root.
fn read_attentions(config: &ModelConfig, hidden: usize) -> Result<[(Attention, usize); 2], Error> {
    let read = |prefix, kv_heads| {
        let attention = read_attention(config, prefix, hidden, Defaults { kv_heads, ..DEFAULTS })?;
        Ok::<_, Error>(Attention { scale: (attention.head_dim as f32).recip(), ..attention })
    };
    let window = config.size(config.spelling(["sliding_window", "sliding_window_size"]), 512, MAX_CONTEXT)?;
    let rate = config.number("log_scaling_alpha", 0.1)? as f32;
    let log_scaling = config.optional_positive("log_scaling_n_floor")?.map(|from| LogScaling {
        from: from as f32,
        rate,
        is_stepped: false,
    });
    Ok([
        (Attention { window: Some(window), ..read("swa_", Some(16))? }, window),
        (Attention { log_scaling, ..read("", DEFAULTS.kv_heads)? }, config.size("rel_extent", 1024, MAX_CONTEXT)?),
    ])
}

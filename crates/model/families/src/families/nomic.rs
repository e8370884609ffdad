//! Nomic's BERT has rotary positions, a gated MLP and no biases. Its first configs have GPT-2's keys.

use super::bert;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::encoder::{Encoder, EncoderNames, read_both_ways, read_encoder_activation};
use crate::pooled::PooledBody;
use crate::stack::{Defaults, Stack};
use crate::{Error, rope};

const NAMES: EncoderNames = EncoderNames {
    prefix: "nomic_bert.",
    embedding_norm: "emb_ln",
    layers: "encoder.layers",
    attention: "attn",
    projections: Projections::new(Stored::Stacked("Wqkv.weight"), "out_proj.weight"),
    norms: ["norm1", "norm2"],
    ..bert::NAMES
};
const MLP: Projections = Projections::new(Stored::Apart(&["mlp.fc12.weight", "mlp.fc11.weight"]), "mlp.fc2.weight");
const CURE: &str = "only the layout of nomic-embed-text-v1.5 works";

pub(super) fn build(config: &ModelConfig) -> Result<PooledBody, Error> {
    refuse_variants(config)?;
    let usual = bert::DEFAULTS;
    let defaults = Defaults {
        vocab: 30528,
        hidden: config.size("n_embd", usual.hidden, most::HIDDEN)?,
        width: config.size("n_inner", usual.width, most::WIDTH)?,
        layers: config.size("n_layer", usual.layers, most::LAYERS)?,
        heads: config.size("n_head", usual.heads, most::HEADS)?,
        eps: config.positive("layer_norm_epsilon", usual.eps)?,
        theta: config.positive("rotary_emb_base", 1e3)?,
        max_positions: config.size("max_trained_positions", 2048, most::POSITIONS)?,
        ..usual
    };
    let stack = Stack::read_sizes(config, defaults, "layer_norm_eps")?;
    let attention = read_both_ways(config, stack.hidden, defaults)?;
    let positions = rope::read(config, attention.head_dim, defaults, rope::RopeOptions::default())?;
    let width = config.size("intermediate_size", defaults.width, most::WIDTH)?;
    // With this key, the rotations of an input longer than those in training depend on its length.
    let is_stretched = config.optional_positive("rotary_scaling_factor")?.is_some();
    let encoder = Encoder {
        stack: Stack { ropes: vec![("rope_angles", positions.rope)], ..stack },
        names: NAMES,
        attention,
        mlp: Mlp { projections: MLP, width, activation: read_encoder_activation(config, "hidden_act", "silu")? },
        is_gated: true,
        context: positions.context.max.min(if is_stretched { defaults.max_positions } else { usize::MAX }),
        first_position: None,
        segments: Some(bert::read_segments(config)?),
        buckets: None,
    };
    Ok(encoder.build())
}

fn refuse_variants(config: &ModelConfig) -> Result<(), Error> {
    let biases = ["qkv_proj_bias", "mlp_fc1_bias", "mlp_fc2_bias"];
    for key in ["causal", "prenorm", "parallel_block", "use_rms_norm", "rotary_emb_interleaved"].iter().chain(&biases) {
        config.require(key, false, CURE)?;
    }
    config.require_text("activation_function", "swiglu", CURE)?;
    config.refuse("rotary_emb_scale_base", CURE)?;
    for (key, usual) in [("rotary_emb_fraction", 1.0), ("moe_every_n_layers", 0.0)] {
        if config.number(key, usual)? != usual {
            return Err(config.unsupported(key, CURE));
        }
    }
    Ok(())
}

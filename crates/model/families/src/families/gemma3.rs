//! Gemma 3's text model: local and global layers with rotations of their own, and a norm on each side of every block.

use plimsoll_graph::{Attention, Factor};

use crate::blocks::{Builder, Mlp, Projections};
use crate::config::{Config, most};
use crate::decoder::{Defaults, read_activation, read_attention};
use crate::{Error, Hints, MAX_CONTEXT, Model, rope};

const DEFAULTS: Defaults = Defaults {
    vocab: 262_208,
    hidden: 2304,
    width: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_dim: Some(256),
    eps: 1e-6,
    theta: 1e6,
    max_positions: 131_072,
};

pub(super) fn text(config: &Config, _: Hints) -> Result<Model, Error> {
    build(config, config.flag("tie_word_embeddings", true)?, "model", "lm_head")
}

pub(super) fn multimodal(config: &Config, hints: Hints) -> Result<Model, Error> {
    let (body, head) = match (hints.has)("model.language_model.norm.weight") {
        true => ("model.language_model", "lm_head"),
        false => ("language_model.model", "language_model.lm_head"),
    };
    let model = build(&config.section("text_config")?, config.flag("tie_word_embeddings", true)?, body, head)?;
    Ok(model.without("vision tower", &["vision_tower.", "multi_modal_projector."]))
}

fn build(config: &Config, tied: bool, body: &str, head: &str) -> Result<Model, Error> {
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        config.refuse(key, "the published Gemma 3 models have no soft cap")?;
    }
    config.require("use_bidirectional_attention", false, "only models that generate text are served")?;
    let vocab = config.size("vocab_size", DEFAULTS.vocab, most::VOCAB)?;
    let hidden = config.size("hidden_size", DEFAULTS.hidden, most::HIDDEN)?;
    let layers = config.size("num_hidden_layers", DEFAULTS.layers, most::LAYERS)?;
    let scale = config.positive("query_pre_attn_scalar", 256.0)?.sqrt().recip() as f32;
    let attention = Attention { scale, ..read_attention(config, "", hidden, DEFAULTS)? };
    let stored = Projections::ATTENTION.biased(config.flag("attention_bias", false)?);
    let mlp = Mlp {
        projections: Projections::MLP,
        width: config.size("intermediate_size", DEFAULTS.width, most::WIDTH)?,
        activation: read_activation(config, "hidden_activation", "gelu_pytorch_tanh")?,
    };
    let window = config.size("sliding_window", 4096, MAX_CONTEXT)?;
    let period = config.size("sliding_window_pattern", 6, most::LAYERS)?;
    let local = config.layer_kinds("layer_types", layers, ["full_attention", "sliding_attention"])?;
    let local = local.unwrap_or_else(|| (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect());
    let [global_positions, local_positions] = rope::read_global_and_local(config, attention.head_dim, DEFAULTS)?;

    let mut b = Builder::new(vocab, hidden, config.positive("rms_norm_eps", DEFAULTS.eps)?);
    b.norm_offset = 1.0;
    let embedding = b.token_table(&format!("{body}.embed_tokens"), vocab);
    let global_angles = b.angles("global_rope_angles", global_positions.rope);
    let local_angles = b.angles("local_rope_angles", local_positions.rope);
    let x = b.embed(embedding);
    let mut h = b.scale(x, Factor::Constant((hidden as f32).sqrt()));
    for (index, local) in local.into_iter().enumerate() {
        let name = |part: &str| format!("{body}.layers.{index}.{part}");
        let (window, angles) = if local { (Some(window), local_angles) } else { (None, global_angles) };
        let x = b.norm(&name("input_layernorm"), h);
        let norms = Some(b.head_norms(&name("self_attn"), attention.head_dim));
        let x = b.attention(&name("self_attn"), x, angles, Attention { window, norms, ..attention }, stored);
        let x = b.norm(&name("post_attention_layernorm"), x);
        h = b.add(h, x);
        let x = b.norm(&name("pre_feedforward_layernorm"), h);
        let x = b.mlp(&name("mlp"), x, mlp);
        let x = b.norm(&name("post_feedforward_layernorm"), x);
        h = b.add(h, x);
    }
    let h = b.norm(&format!("{body}.norm"), h);
    let head = if tied { embedding } else { b.token_table(head, vocab) };
    Ok(Model::new(b.head(head, h), global_positions.max_context))
}

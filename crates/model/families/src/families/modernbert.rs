//! ModernBERT: a norm before each block, a gated MLP, and local and global layers with rotations of their own.

use plimsoll_graph::{Attention, PoolMode};
use plimsoll_recipe::HeadLayer;

use super::bert;
use crate::blocks::{Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::decoder::read_sliding;
use crate::encoder::{self, read_both_ways, read_encoder_activation};
use crate::pooled::{ClassifierHead, PooledBody};
use crate::stack::{Defaults, Stack};
use crate::{Error, MAX_CONTEXT, rope};

const DEFAULTS: Defaults =
    Defaults { vocab: 50368, width: 1152, layers: 22, eps: 1e-5, max_positions: 8192, ..bert::DEFAULTS };

pub(super) fn build(config: &ModelConfig) -> Result<PooledBody, Error> {
    let mut stack = Stack::read_sizes(config, DEFAULTS, "norm_eps")?;
    let (attention, norm_bias) = (read_both_ways(config, stack.hidden, DEFAULTS)?, config.flag("norm_bias", false)?);
    let stored =
        |up, key| Ok::<_, Error>(Projections::new(Stored::Stacked(up), "Wo.weight").biased(config.flag(key, false)?));
    let attention_stored = stored("Wqkv.weight", "attention_bias")?;
    let mlp = Mlp {
        projections: stored("Wi.weight", "mlp_bias")?,
        width: config.size("intermediate_size", DEFAULTS.width, most::WIDTH)?,
        activation: read_encoder_activation(config, "hidden_activation", "gelu")?,
    };
    let window = config.size("local_attention", 128, MAX_CONTEXT)? / 2 + 1;
    let period = config.size("global_attn_every_n_layers", 3, most::LAYERS)?;
    let local = read_sliding(config, stack.layers)?;
    let local = local.unwrap_or_else(|| (0..stack.layers).map(|layer| !layer.is_multiple_of(period)).collect());

    let kinds = config.section("rope_parameters")?;
    let read_rope = |kind, key, theta| {
        let objects = vec![config.section("rope_scaling")?, kinds.section(kind)?];
        rope::read_nested(config, objects, key, attention.head_dim, Defaults { theta, ..DEFAULTS })
    };
    let global = read_rope("full_attention", "global_rope_theta", 1.6e5)?;
    let near = read_rope("sliding_attention", "local_rope_theta", 1e4)?;
    rope::refuse_beside_kinds(&kinds)?;
    stack.ropes = vec![("global_rope_angles", global.rope), ("local_rope_angles", near.rope)];

    let (mut b, x) = encoder::begin(&stack, "embeddings.tok_embeddings.weight");
    let angles = stack.angles(&mut b, 0);
    let mut h = b.layer_norm("embeddings.norm", x, norm_bias);
    for (layer, &is_local) in local.iter().enumerate() {
        let name = |part: &str| format!("layers.{layer}.{part}");
        let x = if layer == 0 { h } else { b.layer_norm(&name("attn_norm"), h, norm_bias) };
        let op = Attention { window: is_local.then_some(window), ..attention };
        let x = b.attention(&name("attn"), x, angles[usize::from(is_local)], op, attention_stored);
        h = b.add(h, x);
        let x = b.layer_norm(&name("mlp_norm"), h, norm_bias);
        let x = b.mlp(&name("mlp"), x, mlp);
        h = b.add(h, x);
    }
    b.layer_norm("final_norm", h, norm_bias);
    Ok(encoder::finish(b, &stack, global.context.max, "model.", read_classifier(config, &stack, norm_bias)?))
}

fn read_classifier(config: &ModelConfig, stack: &Stack, norm_bias: bool) -> Result<ClassifierHead, Error> {
    let mode = match config.text("classifier_pooling")? {
        None | Some("cls") => PoolMode::First,
        Some("mean") => PoolMode::Mean,
        Some(_) => return Err(config.invalid("classifier_pooling", "cls or mean")),
    };
    let dense = HeadLayer::Dense {
        module: "head.dense".into(),
        width: stack.hidden,
        bias: config.flag("classifier_bias", false)?,
        activation: Some(read_encoder_activation(config, "classifier_activation", "gelu")?),
    };
    let norm = HeadLayer::LayerNorm { module: "head.norm".into(), bias: norm_bias, eps: stack.eps as f32 };
    Ok(ClassifierHead { mode, layers: vec![dense, norm], out: "classifier", bias: true })
}

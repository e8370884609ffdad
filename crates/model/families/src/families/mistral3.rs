//! Ministral 3 is Mistral whose attention sharpens with each original context's length. Mistral 4 adds latent attention,
//! and experts beside a shared one. `mistral3` is any of the three with a vision tower.

use plimsoll_graph::{Factor, LogScaling, TensorId};
use serde_json::{Value, json};

use super::mistral;
use crate::blocks::{Builder, Mlp};
use crate::config::{ModelConfig, most};
use crate::decoder::{Decoder, Moe, read_mlp};
use crate::latent::{Mla, MlaDefaults};
use crate::rope::{self, RopeOptions};
use crate::stack::{Defaults, Layer, LayerBlocks, Names, Stack};
use crate::towers::VISION_TOWER;
use crate::{CheckpointHints, Error, Model};

const MINISTRAL: Defaults = Defaults {
    vocab: 131_072,
    layers: 34,
    head_dim: Some(128),
    eps: 1e-5,
    max_positions: 262_144,
    ..mistral::DEFAULTS
};
const FOURTH: Defaults = Defaults { width: 12288, layers: 36, eps: 1e-6, max_positions: 1 << 20, ..MINISTRAL };
const LATENT: MlaDefaults = MlaDefaults { heads: 32, query_rank: 1024, rank: 256, nope_dim: 64, value: 128 };

struct Mistral4 {
    mla: Mla,
    dense: Mlp,
    first_sparse: usize,
    experts: Moe,
    experts_scale: f32,
    shared: Mlp,
}

pub(super) fn text(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    build(config, hints, config.flag("tie_word_embeddings", false)?, Names::USUAL)
}

pub(super) fn multimodal(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let text = config.object("text_config")?.ok_or_else(|| config.invalid("text_config", "an object"))?;
    // Mistral Small 3.1 has neither key, and a head of its own. transformers assumes a tie until it finds that head.
    let tied = config.flag("tie_word_embeddings", text.flag("tie_word_embeddings", false)?)?;
    Ok(build(&text, hints, tied, Names::USUAL.nested(hints))?
        .without(VISION_TOWER, &["vision_tower.", "multi_modal_projector."]))
}

fn build(config: &ModelConfig, hints: CheckpointHints, tied: bool, names: Names) -> Result<Model, Error> {
    let decoder = match config.text("model_type")?.unwrap_or("mistral") {
        "mistral" => mistral::read_dense(config, hints)?,
        "ministral3" => read_ministral(config, hints)?,
        "mistral4" => return fourth(config, hints, Stack { names, ..Stack::read(config, FOURTH, tied)? }),
        _ => {
            return Err(config.unsupported("model_type", "this family's text model is mistral, ministral3 or mistral4"));
        }
    };
    Ok(Decoder { stack: Stack { names, tied, ..decoder.stack }, ..decoder }.build(hints))
}

fn read_ministral(config: &ModelConfig, hints: CheckpointHints) -> Result<Decoder, Error> {
    config.refuse("layer_types", "all of this family's layers have the same window")?;
    let usual = usual_rope(1e6, 16.0, 16384);
    let usual = ModelConfig::new(&usual);
    let log_scaling = read_sharpening(&rope::object_or(config, Some(&usual))?)?;
    let mut decoder =
        Decoder::read(config, MINISTRAL, RopeOptions { usual_scaling: Some(&usual), ..RopeOptions::default() })?;
    decoder.attention.log_scaling = log_scaling;
    decoder.slide(config.window(None)?, hints, |_| true);
    Ok(decoder)
}

fn fourth(config: &ModelConfig, hints: CheckpointHints, mut stack: Stack) -> Result<Model, Error> {
    config.refuse("sliding_window", "this family's layers see the whole context")?;
    config.require_text("scoring_func", "softmax", "this family's router scores with softmax")?;
    if config.index("topk_group", 1)? != config.index("n_group", 1)? {
        return Err(config.unsupported("topk_group", "this family's router picks from all its `n_group` groups"));
    }
    let usual = usual_rope(1e4, 128.0, 8192);
    let usual = ModelConfig::new(&usual);
    let object = rope::object_or(config, Some(&usual))?;
    // `mscale_all_dim` only cancels YaRN's factor here. transformers also scales the scores by it, as for DeepSeek, but
    // Mistral's own config says not to.
    let mut mla = Mla::read(config, 1.0, LATENT)?;
    mla.log_scaling = read_sharpening(&object)?;
    // Its configs give the rotated values again, as a share of a head.
    let (share, key) = (mla.rope_dim as f64 / (mla.nope_dim + mla.rope_dim) as f64, "partial_rotary_factor");
    let options = RopeOptions { usual_scaling: Some(&usual), partial: Some(share), ..RopeOptions::default() };
    let positions = rope::read(config, mla.nope_dim + mla.rope_dim, FOURTH, options)?;
    if 2 * positions.rope.frequencies.len() != mla.rope_dim {
        return Err(object.invalid(key, &format!("{share}, which is the share of `qk_rope_head_dim` in a head")));
    }
    stack.ropes.push(("rope_angles", positions.rope));
    let (dense, width) =
        (read_mlp(config, FOURTH, "hidden_act", "silu")?, config.size("moe_intermediate_size", 2048, most::WIDTH)?);
    // These checkpoints are published with their experts fused.
    let projections = if stack.has(hints, "mlp.experts.0.down_proj.weight")
        || stack.has(hints, "mlp.experts.0.down_proj.weight_packed")
    {
        Moe::APART
    } else {
        Moe::FUSED
    };
    let (expert, renormalise) = (Mlp { projections, width, ..dense }, config.flag("norm_topk_prob", true)?);
    let blocks = Mistral4 {
        mla,
        dense,
        first_sparse: config.index("first_k_dense_replace", 0)?,
        experts: Moe::read_counted(config, ["num_local_experts", "n_routed_experts"], [128, 4], expert, renormalise)?,
        experts_scale: config.positive("routed_scaling_factor", 1.0)? as f32,
        shared: Mlp { width: width * config.size("n_shared_experts", 1, most::PICKS)?, ..dense },
    };
    Ok(stack.build(blocks, positions.context, hints))
}

fn usual_rope(theta: f64, factor: f64, original: usize) -> Value {
    json!({"rope_type": "yarn", "rope_theta": theta, "factor": factor, "original_max_position_embeddings": original,
        "mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1})
}

/// From the object with the rotations' settings.
fn read_sharpening(object: &ModelConfig) -> Result<Option<LogScaling>, Error> {
    object.accept(["max_position_embeddings"]);
    let rate = object.number("llama_4_scaling_beta", 0.0)? as f32;
    if rate == 0.0 {
        return Ok(None);
    }
    let from = object.required_positive("original_max_position_embeddings")? as f32;
    Ok(Some(LogScaling { from, rate, is_stepped: true }))
}

impl LayerBlocks for Mistral4 {
    fn attention(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        self.mla.build(b, &layer.name("self_attn"), x, layer.angles[0])
    }

    fn mlp(&self, b: &mut Builder, layer: &Layer, x: TensorId) -> TensorId {
        if layer.index < self.first_sparse {
            return b.mlp(&layer.name("mlp"), x, self.dense);
        }
        let routed = self.experts.build(b, layer, x);
        let routed = b.scale(routed, Factor::Constant(self.experts_scale));
        let shared = b.mlp(&layer.name("mlp.shared_experts"), x, self.shared);
        b.add(routed, shared)
    }
}

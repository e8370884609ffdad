//! SigLIP, which takes squares of one size. Idefics3 folds its patches into tokens, and Gemma 3 takes their mean.

use plimsoll_graph::{Form, Merge, Norm, Op, Part, PatchLayout, PatchMean, PlaceTable, Span, TensorId, Weight};

use super::{BuiltTower, MERGE_SIZE_MAX, PATCH_SIZE_MAX, SIDE_MAX, SpanLayers, TowerShape};
use super::{add_place, read_plain_attention, require_rgb};
use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::encoder::read_encoder_activation;
use crate::{CheckpointHints, Error};

const ATTENTION: Projections = Projections { down: "out_proj.weight", ..Projections::ATTENTION }.biased(true);
const MLP: Projections = Projections::new(Stored::Stacked("fc1.weight"), "fc2.weight").biased(true);

/// The keys whose defaults differ between the families.
struct Siglip<'a> {
    vision: ModelConfig<'a>,
    hidden: usize,
    default_heads: usize,
    patch_size: usize,
    /// In patches.
    side: usize,
}

pub(super) fn idefics3(config: &ModelConfig, _: CheckpointHints, text_hidden: usize) -> Result<BuiltTower, Error> {
    for place in [config, &config.section("text_config")?] {
        place.require("use_resampler", false, "the published models of this family fold their patches instead")?;
    }
    let (siglip, merge_size) = (Siglip::read(config, [1152, 16, 32])?, config.size("scale_factor", 2, MERGE_SIZE_MAX)?);
    if !siglip.side.is_multiple_of(merge_size) {
        return Err(config.invalid("scale_factor", &format!("a divisor of the {} patches on a side", siglip.side)));
    }
    let (mut b, x) = siglip.build("model.vision_model", merge_size)?;
    let x = b.graph.push("model.connector.folded", Op::Merge(Merge::Concatenate), &[x]);
    b.module("model.connector.modality_projection.proj", x, Span::replicated(text_hidden), false);
    Ok(BuiltTower::new(b))
}

pub(super) fn gemma3(config: &ModelConfig, hints: CheckpointHints, text_hidden: usize) -> Result<BuiltTower, Error> {
    const TOKENS: &str = "mm_tokens_per_image";
    let (siglip, tokens) = (Siglip::read(config, [768, 12, 16])?, config.size(TOKENS, 256, most::WIDTH)?);
    let merge_size = siglip.side / tokens.isqrt();
    if tokens * merge_size * merge_size != siglip.side * siglip.side || merge_size > MERGE_SIZE_MAX {
        return Err(
            config.invalid(TOKENS, &format!("the square of a divisor of the {} patches on a side", siglip.side))
        );
    }
    // transformers has moved both modules, and then dropped a level from the first.
    let outer = if (hints.has)("model.multi_modal_projector.mm_soft_emb_norm.weight") { "model." } else { "" };
    let inner = if (hints.has)(&format!("{outer}vision_tower.post_layernorm.weight")) { "" } else { ".vision_model" };
    let (mut b, x) = siglip.build(&format!("{outer}vision_tower{inner}"), merge_size)?;
    let name = |part: &str| format!("{outer}multi_modal_projector.{part}");
    let mean = Merge::Mean(PatchMean { factor: 1.0, standardise: None, norm: None });
    let x = b.graph.push(name("pooled"), Op::Merge(mean), &[x]);
    let norm = Norm { offset: 1.0, ..b.norm_of(&name("mm_soft_emb_norm"), siglip.hidden) };
    let x = b.graph.push(name("mm_soft_emb_norm"), Op::Norm(norm), &[x]);
    let (shape, rows) = (vec![siglip.hidden, text_hidden], Span::replicated(text_hidden));
    let part = Part { transposed: true, ..Part::new(name("mm_input_projection_weight"), shape, rows) };
    b.linear(name("projected"), x, Weight::new(Form::Matrix, vec![part], Span::replicated(siglip.hidden)), None);
    Ok(BuiltTower { spans: SpanLayers::All, ..BuiltTower::new(b) })
}

impl<'a> Siglip<'a> {
    fn read(config: &ModelConfig<'a>, [hidden, default_heads, patch_size]: [usize; 3]) -> Result<Self, Error> {
        let vision = config.section("vision_config")?;
        require_rgb(&vision, "num_channels")?;
        let patch_size = vision.size("patch_size", patch_size, PATCH_SIZE_MAX)?;
        let side = vision.size("image_size", 224, SIDE_MAX)? / patch_size;
        if side == 0 {
            return Err(vision.invalid("image_size", &format!("at least the patch's size of {patch_size}")));
        }
        Ok(Self { hidden: vision.size("hidden_size", hidden, most::HIDDEN)?, default_heads, patch_size, side, vision })
    }

    /// As far as its last norm.
    fn build(&self, root: &str, merge_size: usize) -> Result<(Builder, TensorId), Error> {
        let Self { ref vision, hidden, patch_size, side, .. } = *self;
        let attention = read_plain_attention(vision, "num_attention_heads", self.default_heads, hidden)?;
        let mlp = Mlp {
            projections: MLP,
            width: vision.size("intermediate_size", 3072, most::WIDTH)?,
            activation: read_encoder_activation(vision, "hidden_act", "gelu_pytorch_tanh")?,
        };
        let shape = TowerShape { hidden, eps: vision.positive("layer_norm_eps", 1e-6)?, patch_size, merge_size };
        let (module, kernel) = (format!("{root}.embeddings.patch_embedding"), vec![hidden, 3, patch_size, patch_size]);
        let (mut b, x) = shape.begin(&module, PatchLayout::Planar { frames: 1 }, kernel, true);
        let mut x =
            add_place(&mut b, format!("{root}.embeddings.position_embedding.weight"), PlaceTable::Grid { side }, x);
        for layer in 0..vision.size("num_hidden_layers", 12, most::LAYERS)? {
            let name = |part: &str| format!("{root}.encoder.layers.{layer}.{part}");
            let normed = b.layer_norm(&name("layer_norm1"), x, true);
            let attended = b.attention(&name("self_attn"), normed, None, attention, ATTENTION);
            x = b.add(x, attended);
            let normed = b.layer_norm(&name("layer_norm2"), x, true);
            let mixed = b.plain_mlp(&name("mlp"), normed, mlp);
            x = b.add(x, mixed);
        }
        let x = b.layer_norm(&format!("{root}.post_layernorm"), x, true);
        Ok((b, x))
    }
}

//! The tower of Qwen3.5 and Qwen3-VL, which takes a picture of any shape. Qwen3-VL's also gives deep features.

use plimsoll_graph::{Activation, Elementwise, Merge, Op, PatchLayout, PlaceTable, Span, Split, TensorId, Weight};

use super::{BuiltTower, MERGE_SIZE_MAX, PATCH_SIZE_MAX, TowerShape};
use super::{add_place, read_axial_rope, read_plain_attention, require_rgb};
use crate::blocks::{Builder, Mlp, Projections, Stored};
use crate::config::{ModelConfig, most};
use crate::encoder::read_encoder_activation;
use crate::{CheckpointHints, Error, rope};

const ATTENTION: Projections = Projections::new(Stored::Stacked("qkv.weight"), "proj.weight").biased(true);
const MLP: Projections = Projections::new(Stored::Stacked("linear_fc1.weight"), "linear_fc2.weight").biased(true);
/// As it is published, in the older layout, and as some releases of transformers save a fine-tune.
const ROOTS: [&str; 3] = ["model.visual", "visual", "model.language_model.visual"];
const FRAMES_MAX: usize = 8;

pub(super) fn qwen3_5(config: &ModelConfig, hints: CheckpointHints, text_hidden: usize) -> Result<BuiltTower, Error> {
    let axis_pairs = Some(read_axis_pairs(config, [11, 10])?);
    Ok(BuiltTower { axis_pairs, ..build(&config.section("vision_config")?, hints, text_hidden, &[])? })
}

pub(super) fn qwen3_vl(config: &ModelConfig, hints: CheckpointHints, text_hidden: usize) -> Result<BuiltTower, Error> {
    let (vision, axis_pairs) = (config.section("vision_config")?, Some(read_axis_pairs(config, [20, 20])?));
    let deep_layers = vision.indices("deepstack_visual_indexes")?.unwrap_or(vec![8, 16, 24]);
    Ok(BuiltTower { axis_pairs, ..build(&vision, hints, text_hidden, &deep_layers)? })
}

fn read_axis_pairs(config: &ModelConfig, default: [usize; 2]) -> Result<[usize; 2], Error> {
    let parameters = rope::flat_object(&config.section("text_config")?)?;
    parameters.require("mrope_interleaved", true, "this family's axes take the frequencies in turn")?;
    match parameters.indices("mrope_section")?.as_deref() {
        None => Ok(default),
        Some(&[_, rows, columns]) => Ok([rows, columns]),
        Some(_) => Err(parameters.invalid("mrope_section", "a list of three whole numbers")),
    }
}

fn build(
    vision: &ModelConfig,
    hints: CheckpointHints,
    text_hidden: usize,
    deep_layers: &[usize],
) -> Result<BuiltTower, Error> {
    require_rgb(vision, "in_channels")?;
    if vision.size("out_hidden_size", 3584, most::HIDDEN)? != text_hidden {
        return Err(vision.invalid("out_hidden_size", &format!("the text model's hidden size of {text_hidden}")));
    }
    let (hidden, heads_key) =
        (vision.size("hidden_size", 1152, most::HIDDEN)?, vision.spelling(["num_attention_heads", "num_heads"]));
    let attention = read_plain_attention(vision, heads_key, 16, hidden)?;
    let rope = read_axial_rope(vision, attention.head_dim, heads_key, 1e4, [1, 2])?;
    let mlp = Mlp {
        projections: MLP,
        width: vision.size("intermediate_size", 4304, most::WIDTH)?,
        activation: read_encoder_activation(vision, "hidden_act", "gelu_pytorch_tanh")?,
    };
    let places = vision.size("num_position_embeddings", 2304, most::WIDTH)?;
    if places.isqrt().pow(2) != places {
        return Err(vision.invalid("num_position_embeddings", "a square"));
    }
    let (patch_size, frames) =
        (vision.size("patch_size", 16, PATCH_SIZE_MAX)?, vision.size("temporal_patch_size", 2, FRAMES_MAX)?);
    let shape =
        TowerShape { hidden, eps: 1e-6, patch_size, merge_size: vision.size("spatial_merge_size", 2, MERGE_SIZE_MAX)? };

    let root = ROOTS.into_iter().find(|root| (hints.has)(&format!("{root}.pos_embed.weight"))).unwrap_or(ROOTS[0]);
    let kernel = vec![hidden, 3, frames, patch_size, patch_size];
    let (mut b, x) = shape.begin(&format!("{root}.patch_embed.proj"), PatchLayout::Planar { frames }, kernel, true);
    let mut x = add_place(&mut b, format!("{root}.pos_embed.weight"), PlaceTable::Grid { side: places.isqrt() }, x);
    let (angles, mut features) = (b.graph.push(format!("{root}.angles"), Op::Angles(rope), &[]), Vec::new());
    for layer in 0..vision.size(vision.spelling(["num_hidden_layers", "depth"]), 27, most::LAYERS)? {
        let name = |part: &str| format!("{root}.blocks.{layer}.{part}");
        let normed = b.layer_norm(&name("norm1"), x, true);
        let attended = b.attention(&name("attn"), normed, angles, attention, ATTENTION);
        x = b.add(x, attended);
        let normed = b.layer_norm(&name("norm2"), x, true);
        let mixed = b.plain_mlp(&name("mlp"), normed, mlp);
        x = b.add(x, mixed);
        if let Some(index) = deep_layers.iter().position(|&deep| deep == layer) {
            let merger = format!("{root}.deepstack_merger_list.{index}");
            let merged = b.graph.push(format!("{merger}.merged"), Op::Merge(Merge::Concatenate), &[x]);
            let normed = b.layer_norm(&format!("{merger}.norm"), merged, true);
            features.push(project(&mut b, &merger, normed, text_hidden));
        }
    }
    let merger = format!("{root}.merger");
    let normed = b.layer_norm(&format!("{merger}.norm"), x, true);
    let merged = b.graph.push(format!("{merger}.merged"), Op::Merge(Merge::Concatenate), &[normed]);
    features.insert(0, project(&mut b, &merger, merged, text_hidden));
    if features.len() > 1 {
        b.graph.push(format!("{root}.features"), Op::Join, &features);
    }
    Ok(BuiltTower::new(b))
}

/// A merger's MLP, which ends in the decoder's width.
fn project(b: &mut Builder, merger: &str, x: TensorId, text_hidden: usize) -> TensorId {
    let (width, name) = (Span::even(b.graph[x].width), format!("{merger}.linear_fc2"));
    let up = b.column_parallel(merger, "up", x, &[width], MLP);
    let activated = b.graph.push(format!("{merger}.activated"), Elementwise::Activate(Activation::Gelu), &[up]);
    let weight = Weight::matrix([(format!("{name}.weight"), Span::replicated(text_hidden))], width);
    let bias = vec![(format!("{name}.bias"), Span::new(text_hidden, Split::FirstRank))];
    b.linear(name, activated, weight, Some(bias))
}

//! The sizes of towers.

use super::config::SizeKeys;
use super::{Dim, Home, LanguageModel, SizeError, WeightRole, WeightSizes, graph};

/// What the processors of the towers that take any resolution allow by default.
const FREE_IMAGE_TOKENS: u64 = 16384;
/// A layer of the audio tower beside it, in square matrices: two feed-forward blocks, attention and a convolution.
const CONFORMER_MATRICES: u64 = 2 * 8 + 5 + 3;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tower {
    pub hidden: u64,
    pub width: u64,
    /// The largest image: its patches, and the tokens that it becomes.
    pub image_patches: u64,
    pub image_tokens: u64,
    /// Vectors of the decoder's width for each token: the last layer's, and those of some inner layers.
    pub outputs: u64,
    pub video: Option<Video>,
}

/// How a tower's processor bounds a video.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Video {
    /// Every frame may be as large as an image, as in Qwen2-VL.
    Frames,
    /// The frames are scaled down to a total, as in Qwen3-VL.
    Scaled,
}

/// Adds the weights of the model's towers to the decoder's, and gives the sizes of the one for images.
pub(super) fn read(config: SizeKeys, decoder: &mut LanguageModel) -> Result<Option<Tower>, SizeError> {
    let tower = match graph::tower(config, decoder) {
        Some(tower) => Some(tower),
        None => by_formula(config, decoder)?,
    };
    let audio =
        config.object("audio_config").filter(|audio| tower.is_some() && audio.get("conv_kernel_size").is_some());
    if let Some(audio) = audio {
        let hidden = audio.size("hidden_size")?;
        let rows = [Dim::whole(CONFORMER_MATRICES * hidden)];
        let layer = WeightSizes::new("audio".into(), WeightRole::Tower, Home::First, &rows, Dim::whole(hidden));
        decoder.tensors.extend(std::iter::repeat_n(layer, audio.layers("num_hidden_layers")?));
    }
    Ok(tower)
}

/// For a tower that Plimsoll cannot serve. All are transformers over patches, with a projector after them.
fn by_formula(config: SizeKeys, decoder: &mut LanguageModel) -> Result<Option<Tower>, SizeError> {
    let Some(vision) = config.object("vision_config") else { return Ok(None) };
    let Some(depth) = ["depth", "num_hidden_layers"].into_iter().find(|key| vision.get(key).is_some()) else {
        return Ok(None);
    };
    let hidden = vision.size(if vision.get("embed_dim").is_some() { "embed_dim" } else { "hidden_size" })?;
    let width = vision.size_or("intermediate_size", 4 * hidden)?;
    let mut add = |rows: &[Dim], columns| {
        decoder.tensors.push(WeightSizes::new("vision".into(), WeightRole::Tower, Home::First, rows, columns));
    };
    // SiLU towers gate their feed-forward block, and so does Pixtral's.
    let is_gated = vision.text("hidden_act") == Some("silu") || vision.text("model_type") == Some("pixtral");
    for _ in 0..vision.layers(depth)? {
        add(&[Dim::even(3 * hidden)], Dim::whole(hidden));
        add(&[Dim::whole(hidden)], Dim::even(hidden));
        add(&[Dim::even(if is_gated { 2 * width } else { width })], Dim::whole(hidden));
        add(&[Dim::whole(hidden)], Dim::even(width));
        add(&[Dim::whole(9 * hidden + width)], Dim::whole(1));
    }
    let patch = vision.size_or("patch_size", 14)?.min(256);
    let merged = vision.size_or("spatial_merge_size", config.size_or("spatial_merge_size", 1)?)?.min(16).pow(2);
    let grid = (vision.count("image_size")? / patch).pow(2);
    add(&[Dim::whole(3 * patch * patch * vision.size_or("temporal_patch_size", 1)? + grid)], Dim::whole(hidden));
    let inner = if merged > 1 { merged * hidden } else { 0 };
    add(&[Dim::even(inner + decoder.hidden)], Dim::whole(merged * hidden));
    let (image_patches, image_tokens) =
        if grid == 0 { (FREE_IMAGE_TOKENS * merged, FREE_IMAGE_TOKENS) } else { (grid, grid.div_ceil(merged)) };
    let video = (vision.get("temporal_patch_size").is_some() && grid == 0).then_some(Video::Frames);
    Ok(Some(Tower { hidden, width, image_patches, image_tokens, outputs: 1, video }))
}

//! From a model's config to its processor. Where the processor's files are missing, each family has the values that
//! its checkpoints are published with.

use serde_json::Value;

use crate::processor::Rule;
use crate::settings::Settings;
use crate::sizing::TILED_EDGE_MAX;
use crate::{Error, Filter, PixelScaling, Processor};

/// Where a config holds the keys of the processor's files, or else the reason why they could not be read.
pub const CONFIG_KEY: &str = "image_processor";
/// In the order of Pillow's numbers.
const FILTERS: [Filter; 6] =
    [Filter::Nearest, Filter::Lanczos, Filter::Bilinear, Filter::Bicubic, Filter::Box, Filter::Hamming];
const SIDE_MAX: u32 = TILED_EDGE_MAX;
const FACTOR_MAX: u32 = 64;

/// What differs among the families.
struct Family {
    rule: Rule,
    filter: Filter,
    patch: u32,
    merge: u32,
    image_token: u32,
    normalises: bool,
}

impl Processor {
    /// `None` for a model that has no tower, or whose processor we lack.
    pub fn of(config: &Value) -> Result<Option<Processor>, Error> {
        let model = Settings { json: config, owner: "config.json's " };
        let saved = Settings { json: &config[CONFIG_KEY], owner: "the image processor's " };
        let family = match config["model_type"].as_str() {
            _ if !config["vision_config"].is_object() => return Ok(None),
            Some("idefics3" | "smolvlm") => idefics3,
            Some("qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe") => qwen,
            Some("gemma4") => gemma4,
            Some("gemma3") => gemma3,
            _ => return Ok(None),
        };
        if let Value::String(reason) = saved.json {
            return Err(Error::Unreadable(reason.clone()));
        }
        let Family { rule, filter, patch, merge, image_token, normalises } = family(model, saved)?;
        saved.require("do_resize", true)?;
        saved.require("do_center_crop", false)?;
        let filter = saved.number("resample", 0..=5)?.map_or(filter, |number| FILTERS[number as usize]);
        let scaling = scaling(saved, normalises)?;
        let mut processor = Processor { rule, filter, patch, merge, scaling, image_token, cap: usize::MAX };
        processor.take_sizes(saved)?;
        Ok(Some(processor))
    }
}

fn scaling(saved: Settings, normalises: bool) -> Result<PixelScaling, Error> {
    let factor = match (saved.flag("do_rescale")?, saved.get("rescale_factor")) {
        (Some(false), _) => 1.0,
        (_, Value::Null) => 1.0 / 255.0,
        (_, factor) => {
            let finite = factor.as_f64().filter(|&factor| (factor as f32).is_normal());
            finite.ok_or_else(|| saved.invalid("rescale_factor", "a finite number other than zero"))?
        }
    };
    let (mut mean, mut deviation) = if normalises { ([0.5; 3], [0.5; 3]) } else { ([0.0; 3], [1.0; 3]) };
    if saved.flag("do_normalize")?.unwrap_or(normalises) {
        mean = saved.channels("image_mean")?.unwrap_or(mean);
        deviation = saved.channels("image_std")?.unwrap_or(deviation);
    } else {
        (mean, deviation) = ([0.0; 3], [1.0; 3]);
    }
    if deviation.iter().any(|&deviation| deviation <= 0.0) {
        return Err(saved.invalid("image_std", "above zero"));
    }
    Ok(PixelScaling {
        scale: deviation.map(|deviation| (factor / deviation) as f32),
        offset: std::array::from_fn(|channel| (-mean[channel] / deviation[channel]) as f32),
    })
}

/// Checkpoints name a token's key `NAME_id` or `NAME_index`.
fn token(model: Settings, name: &str, default: u32) -> Result<u32, Error> {
    let under = |ending: &str| model.number(&format!("{name}_{ending}"), 0..=u32::MAX);
    Ok(under("id")?.or(under("index")?).unwrap_or(default))
}

fn factor(model: Settings, key: &str, default: u32) -> Result<u32, Error> {
    Ok(model.number(key, 1..=FACTOR_MAX)?.unwrap_or(default))
}

/// The side of the square that a tower with learned positions takes.
fn side(model: Settings, default: u32, patch: u32, merge: u32) -> Result<u32, Error> {
    const KEY: &str = "vision_config.image_size";
    let side = model.number(KEY, 1..=SIDE_MAX)?.unwrap_or(default);
    if side < patch || !(side / patch).is_multiple_of(merge) {
        return Err(model.invalid(KEY, format!("room for a multiple of {merge} patches of {patch}")));
    }
    Ok(side)
}

fn idefics3(model: Settings, saved: Settings) -> Result<Family, Error> {
    let (patch, merge) = (factor(model, "vision_config.patch_size", 32)?, factor(model, "scale_factor", 2)?);
    let tile = side(model, 224, patch, merge)?;
    saved.require("max_image_size.longest_edge", tile)?;
    let rule = Rule::Tiles { tile, longest_edge: (4 * tile).min(TILED_EDGE_MAX), split: true };
    let image_token = token(model, "image_token", 128_257)?;
    Ok(Family { rule, filter: Filter::Lanczos, patch, merge, image_token, normalises: true })
}

fn qwen(model: Settings, saved: Settings) -> Result<Family, Error> {
    let patch = factor(model, "vision_config.patch_size", 16)?;
    let merge = factor(model, "vision_config.spatial_merge_size", 2)?;
    saved.require("patch_size", patch)?;
    saved.require("merge_size", merge)?;
    let token_pixels = u64::from(patch * merge).pow(2);
    let is_vl = model.get("model_type").as_str().is_some_and(|name| name.starts_with("qwen3_vl"));
    let [begin, end, image_token] = if is_vl { [151_652, 151_653, 151_655] } else { [248_053, 248_054, 248_056] };
    let (begin, end) = (token(model, "vision_start_token", begin)?, token(model, "vision_end_token", end)?);
    let image_token = token(model, "image_token", image_token)?;
    let rule = Rule::Area { pixels_min: 64 * token_pixels, pixels_max: 16_384 * token_pixels, begin, end };
    Ok(Family { rule, filter: Filter::Bicubic, patch, merge, image_token, normalises: true })
}

fn gemma4(model: Settings, saved: Settings) -> Result<Family, Error> {
    let patch = factor(model, "vision_config.patch_size", 16)?;
    let merge = factor(model, "vision_config.pooling_kernel_size", 3)?;
    saved.require("patch_size", patch)?;
    saved.require("pooling_kernel_size", merge)?;
    let (begin, end) = (token(model, "boi_token", 255_999)?, token(model, "eoi_token", 258_882)?);
    let image_token = token(model, "image_token", 258_880)?;
    let rule = Rule::Budget { tokens: 280, begin, end };
    Ok(Family { rule, filter: Filter::Bicubic, patch, merge, image_token, normalises: false })
}

fn gemma3(model: Settings, saved: Settings) -> Result<Family, Error> {
    const TOKENS: &str = "mm_tokens_per_image";
    let patch = factor(model, "vision_config.patch_size", 16)?;
    let side = side(model, 224, patch, 1)?;
    let tokens = model.number(TOKENS, 1..=SIDE_MAX)?.unwrap_or(256);
    let (patches, across) = (side / patch, tokens.isqrt());
    if across * across != tokens || !patches.is_multiple_of(across) {
        return Err(model.invalid(TOKENS, format!("the square of a divisor of {patches}")));
    }
    saved.require("size.height", side)?;
    saved.require("size.width", side)?;
    let (begin, end) = (token(model, "boi_token", 255_999)?, token(model, "eoi_token", 256_000)?);
    let image_token = token(model, "image_token", 262_144)?;
    let rule = Rule::Square { side, begin, end };
    Ok(Family { rule, filter: Filter::Bilinear, patch, merge: patches / across, image_token, normalises: true })
}

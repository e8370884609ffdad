//! The flags for images. All but `--image-memory` are vLLM's.

use std::path::PathBuf;

use clap::Args;
use plimsoll_http::{MediaAccess, Object};
use plimsoll_launch::ImageSettings;
use serde_json::Value;

use super::numbers::within;
use super::overrides::{combine, object};
use crate::failure::Failure;

const IMAGE: &str = "image";
const IMAGES_MAX: u64 = 1 << 20;

#[derive(Debug, Args)]
#[command(next_help_heading = "Images")]
pub struct ImageFlags {
    /// Leave out the vision tower, and all memory for images
    #[arg(long, overrides_with = "no_language_model_only")]
    language_model_only: bool,
    #[arg(long, hide = true)]
    no_language_model_only: bool,
    /// The most images in a prompt, as {"image": N}; 0 leaves out the vision tower [default: 999]
    #[arg(long, value_name = "JSON", value_parser = media_limits)]
    limit_mm_per_prompt: Vec<Object>,
    /// Keys that replace those of the image processor; {"max_pixels": N} sets the cap on an image's tokens
    #[arg(long, value_name = "JSON", value_parser = object)]
    mm_processor_kwargs: Vec<Object>,
    /// For bodies with images, the files that wait, and decoding [default: 384MiB, or down to 48MiB where memory is short]
    #[arg(long, value_name = "SIZE", value_parser = within::<{ 8 << 20 }, { 1 << 32 }>)]
    image_memory: Option<usize>,
    /// The hosts that images may be fetched from [default: none]
    #[arg(long, value_name = "HOST", num_args = 1..)]
    allowed_media_domains: Vec<String>,
    /// The folder that file: URLs may read from [default: none]
    #[arg(long, value_name = "FOLDER")]
    allowed_local_media_path: Option<String>,
}

impl ImageFlags {
    pub fn settings(&self) -> ImageSettings {
        let limit = self.limit_mm_per_prompt.iter().rev().find_map(|limits| count_in(limits.get(IMAGE)?).as_u64());
        ImageSettings {
            language_model_only: self.language_model_only,
            per_prompt: limit.map(|count| count.min(IMAGES_MAX) as usize),
            processor_options: combine(&self.mm_processor_kwargs),
            memory_bytes: self.image_memory.map(|bytes| bytes as u64),
        }
    }

    /// With no model that takes images, the two flags have no say.
    pub fn access(&self, takes_images: bool) -> Result<MediaAccess, Failure> {
        if !takes_images {
            return Ok(MediaAccess::default());
        }
        // vLLM's default for the folder is an empty string.
        let folder = self.allowed_local_media_path.as_ref().filter(|path| !path.is_empty()).map(PathBuf::from);
        MediaAccess::new(&self.allowed_media_domains, folder.as_deref()).map_err(Failure::BadInput)
    }
}

/// Older releases of vLLM write `image=2,video=0`. Audio and video are refused whatever their limits.
fn media_limits(text: &str) -> Result<Object, String> {
    const CURE: &str = r#"write {"image": N}, with a whole number"#;
    let pair = |pair: &str| {
        let (kind, count) = pair.split_once('=')?;
        Some((kind.trim().to_lowercase(), Value::from(count.trim().parse::<u64>().ok()?)))
    };
    let limits = match text.trim_start().starts_with('{') {
        true => object(text)?,
        false => text.split(',').map(pair).collect::<Option<_>>().ok_or(CURE)?,
    };
    let is_sound = |limit: &Value| count_in(limit).is_u64() || (limit.is_object() && count_in(limit).is_null());
    if limits.values().all(is_sound) { Ok(limits) } else { Err(CURE.into()) }
}

/// Beside its count, an object has sizes for vLLM's trial run.
fn count_in(limit: &Value) -> &Value {
    if limit.is_object() { &limit["count"] } else { limit }
}

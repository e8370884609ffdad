//! vLLM's flags for LoRA.

use std::path::PathBuf;

use clap::Args;
use plimsoll_launch::AdapterOptions;

use super::numbers::count;
use super::overrides::object;

#[derive(Debug, Args)]
#[command(next_help_heading = "Adapters")]
pub struct AdapterFlags {
    /// Plan slots for LoRA adapters; with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, clients may load and unload them
    #[arg(long)]
    enable_lora: bool,
    /// Adapters to serve, each as NAME=PATH or as JSON with a name and a path; PATH is a folder or a Hugging Face id
    #[arg(long, value_name = "NAME=PATH", num_args = 1.., value_parser = named_adapter)]
    lora_modules: Vec<(String, String)>,
    /// Slots: the most adapters in a step; others wait, and are swapped in
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = count::<1024>)]
    max_loras: usize,
    /// The highest rank that a slot has room for
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = count::<512>)]
    max_lora_rank: usize,
    /// The only modules that a slot has room for, such as q_proj [default: all]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    lora_target_modules: Vec<String>,
}

impl AdapterFlags {
    pub fn is_asked_for(&self) -> bool {
        self.enable_lora || !self.lora_modules.is_empty()
    }

    pub fn names(&self) -> impl Iterator<Item = &String> {
        self.lora_modules.iter().map(|(name, _)| name)
    }

    pub fn check(&self) -> Result<(), String> {
        let is_amiss = !self.enable_lora && !self.lora_modules.is_empty();
        if is_amiss { Err("--lora-modules needs --enable-lora; add that".into()) } else { Ok(()) }
    }

    pub fn options(&self, download_dir: Option<PathBuf>) -> Option<AdapterOptions> {
        let is_true = |value: String| ["1", "true"].contains(&value.trim().to_lowercase().as_str());
        self.enable_lora.then(|| AdapterOptions {
            slots: self.max_loras,
            rank: self.max_lora_rank,
            modules: self.lora_target_modules.clone(),
            named: self.lora_modules.clone(),
            may_load: std::env::var(plimsoll_http::ADAPTER_LOADING_VARIABLE).is_ok_and(is_true),
            download_dir,
        })
    }
}

/// vLLM's JSON may have other keys, such as `base_model_name`, which change no answer.
fn named_adapter(text: &str) -> Result<(String, String), String> {
    let keys = text.trim_start().starts_with('{').then(|| object(text)).transpose()?;
    let pair = match &keys {
        Some(keys) => keys.get("name").and_then(|it| it.as_str()).zip(keys.get("path").and_then(|it| it.as_str())),
        None => text.split_once('='),
    };
    let (name, path) = pair
        .filter(|(name, path)| !name.is_empty() && !path.is_empty())
        .ok_or(r#"write NAME=PATH, or {"name": "NAME", "path": "PATH"}"#)?;
    Ok((name.into(), path.into()))
}

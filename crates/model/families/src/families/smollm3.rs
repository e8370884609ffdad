//! SmolLM3 is Llama in which every fourth layer has no rotations.

use super::llama;
use crate::config::{ModelConfig, most};
use crate::decoder::read_sliding;
use crate::stack::Defaults;
use crate::{CheckpointHints, Error, Model};

const DEFAULTS: Defaults = Defaults {
    vocab: 128_256,
    hidden: 2048,
    layers: 36,
    heads: 16,
    kv_heads: Some(4),
    theta: 2e6,
    max_positions: 32768,
    ..llama::DEFAULTS
};

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let mut decoder = llama::read_with(config, DEFAULTS)?;
    decoder.stack.tied = config.flag("tie_word_embeddings", true)?;
    let (layers, period) = (decoder.stack.layers, config.size("no_rope_layer_interval", 4, most::LAYERS)?);
    // Despite its name, this list has 1 for a layer that does rotate.
    decoder.rotates = match config.indices("no_rope_layers")? {
        Some(listed) if listed.len() < layers => {
            return Err(
                config.invalid("no_rope_layers", &format!("a list with 0 or 1 for each of the {layers} layers"))
            );
        }
        Some(listed) => listed.iter().map(|&rotates| rotates != 0).collect(),
        None => (1..=layers).map(|layer| !layer.is_multiple_of(period)).collect(),
    };
    let window = if config.flag("use_sliding_window", false)? { config.window(None)? } else { None };
    let sliding = read_sliding(config, layers)?.unwrap_or_else(|| decoder.rotates.iter().map(|it| !it).collect());
    decoder.slide(window, hints, |layer| sliding[layer]);
    Ok(decoder.build(hints))
}

//! The text model of Idefics3 and SmolVLM, which is a Llama under other names.

use super::llama;
use crate::config::ModelConfig;
use crate::towers::VISION_TOWER;
use crate::{CheckpointHints, Error, Model};

pub(super) fn build(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let text = config.section("text_config")?;
    text.require_text("model_type", "llama", "the published models of this family have a Llama as their decoder")?;
    text.require("qk_layer_norms", false, "the published models of this family have no such norms")?;
    let mut decoder = llama::read(&text)?;
    decoder.stack.names.body = "model.text_model";
    decoder.stack.tied = config.flag("tie_word_embeddings", false)?;
    Ok(decoder.build(hints).without(VISION_TOWER, &["model.vision_model.", "model.connector."]))
}

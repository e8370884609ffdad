//! Qwen3-VL's text model, which is Qwen3 with no windows.

use super::qwen::{self, read_third, sparse_layers};
use crate::blocks::Mlp;
use crate::config::{ModelConfig, most};
use crate::decoder::{Decoder, Moe};
use crate::stack::Defaults;
use crate::towers::VISION_TOWER;
use crate::{CheckpointHints, Error, Model};

const DENSE: Defaults = Defaults { head_dim: Some(128), theta: 5e5, max_positions: 128_000, ..qwen::DEFAULTS };
const SPARSE: Defaults =
    Defaults { hidden: 2048, width: 5632, layers: 24, heads: 16, kv_heads: Some(16), head_dim: None, ..DENSE };

pub(super) fn dense(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    Ok(build(&read(config, hints, DENSE)?, hints))
}

pub(super) fn sparse(config: &ModelConfig, hints: CheckpointHints) -> Result<Model, Error> {
    let (mut decoder, text) = (read(config, hints, SPARSE)?, config.section("text_config")?);
    text.require("norm_topk_prob", true, "this family always renormalises its experts' weights")?;
    let width = text.size("moe_intermediate_size", 1408, most::WIDTH)?;
    let mlp = Mlp { projections: Moe::layout(&decoder.stack, hints, "mlp.experts"), width, ..decoder.mlp };
    decoder.experts = sparse_layers(&text, decoder.stack.layers, Moe::read(&text, [60, 4], mlp, true)?)?;
    let mut model = Model { may_transpose_experts: true, ..build(&decoder, hints) };
    if hints.findings.transposed_experts {
        for part in model.graph.weights.iter_mut().flat_map(|weight| &mut weight.parts).filter(|it| it.shape.len() == 3)
        {
            part.transposed = true;
            part.shape.swap(1, 2);
        }
    }
    Ok(model)
}

fn read(config: &ModelConfig, hints: CheckpointHints, defaults: Defaults) -> Result<Decoder, Error> {
    let mut decoder = read_third(&config.section("text_config")?, defaults)?;
    decoder.stack.names.body = if (hints.has)("model.norm.weight") { "model" } else { "model.language_model" };
    decoder.stack.tied = config.flag("tie_word_embeddings", decoder.stack.tied)?;
    Ok(decoder)
}

fn build(decoder: &Decoder, hints: CheckpointHints) -> Model {
    decoder.build(hints).without(VISION_TOWER, &["visual."])
}
